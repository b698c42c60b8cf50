"""Build the sdist, a wheel from that, and use it far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from cachecliff import __version__
from cachecliff.runner.home import HOME, PACKAGE
from small_configs import only
from test_docs import blocks

UV = Path(sys.executable).with_name("uv")
EVERY_STEP = "from cachecliff.runner.step_ids import STEPS, resolve; [resolve(step) for step in STEPS]"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("CI") != "true", reason="installs packages; set CI=true to run it"),
]


def run(*command, cwd=HOME, programs=UV.parent):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    environment["PATH"] = f"{programs}{os.pathsep}{os.defpath}"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend_compiled_code(venv, with_machine_code):
    """Saves compiling it all again. Bytecode and machine code are ignored if they are not those of the source."""
    here = Path(sysconfig.get_path("purelib"))
    there = venv / here.relative_to(sys.prefix)
    copies = {
        there / compiled: here / compiled
        for source in there.rglob("*.py")
        if (here / (compiled := cache_from_source(source.relative_to(there)))).exists()
    }
    if with_machine_code:
        copies |= {there / kept.relative_to(PACKAGE.parent): kept for kept in PACKAGE.rglob("*.nbc")}
    for copy, original in copies.items():
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(original, copy)


@pytest.fixture(scope="module")
def programs(tmp_path_factory, soak):
    """The `bin` of an environment that holds the wheel, and only what that asks for."""
    folder = tmp_path_factory.mktemp("wheel")
    venv, locked = folder / "an env", folder / "locked.txt"
    run(UV, "build", "--out-dir", folder)
    run(UV, "venv", "--python", sys.executable, venv)
    # The lock only bounds the versions.
    run(UV, "export", "--frozen", "--no-hashes", "--no-emit-project", "--output-file", locked)
    run(
        UV,
        "pip",
        "install",
        "--python",
        venv / "bin" / "python",
        "--constraint",
        locked,
        *folder.glob("*.whl"),
    )
    lend_compiled_code(venv, with_machine_code=not soak)
    return venv / "bin"


def test_the_readmes_commands_run_in_an_empty_folder(programs, tmp_path):
    said = ""
    for language, shell in (("sh", ["bash", "-euo", "pipefail"]), ("python", ["python"])):
        said += run(
            *shell, "-c", "\n".join(blocks(HOME / "README.md", language)), cwd=tmp_path, programs=programs
        )
    assert "Run published verified" in said and "headroom.mooncake.headroom" in said
    assert (tmp_path / "run.html").exists()


def test_it_runs_and_verifies_a_study_in_an_empty_folder(programs, tmp_path, soak):
    def cachecliff(*arguments):
        return run(programs / "cachecliff", *arguments, cwd=tmp_path)

    assert __version__ in cachecliff("--version")
    (config := tmp_path / "small.json").write_text(json.dumps({} if soak else only("l40s-reported")))
    assert "Against the published run: agrees" in cachecliff("run", "--config", config)
    cachecliff("verify")
    run(programs / "python", "-c", EVERY_STEP, cwd=tmp_path)
    # The dry run plans the whole study, which needs every shipped file.
    cachecliff("init", "own", "--publications")
    cachecliff("run", "--dir", "own", "-n")
