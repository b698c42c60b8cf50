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
from cachecliff.runner.home import HOME
from small_configs import only

UV = Path(sys.executable).with_name("uv")
EVERY_STEP = "from cachecliff.runner.step_ids import STEPS, resolve; [resolve(step) for step in STEPS]"


def run(*command, cwd=HOME):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend_bytecode(venv):
    """Saves compiling the libraries again. Python ignores bytecode that has no source, or another one."""
    here = Path(sysconfig.get_path("purelib"))
    there = venv / here.relative_to(sys.prefix)
    for source in there.rglob("*.py"):
        compiled = Path(cache_from_source(source.relative_to(there)))
        if (here / compiled).exists():
            (there / compiled).parent.mkdir(exist_ok=True)
            shutil.copyfile(here / compiled, there / compiled)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("CI") != "true", reason="installs packages; set CI=true to run it")
def test_the_wheel_runs_and_verifies_a_study_in_an_empty_folder(tmp_path, soak):
    venv, folder = tmp_path / "an env", tmp_path / "my study"
    run(UV, "build", "--out-dir", tmp_path / "dist")
    run(UV, "venv", "--python", sys.executable, venv)
    # The lock only bounds the versions. What gets installed is what the wheel asks for.
    run(
        UV, "export", "--frozen", "--no-hashes", "--no-emit-project", "--output-file", tmp_path / "locked.txt"
    )
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    run(
        UV,
        "pip",
        "install",
        "--python",
        venv / "bin" / "python",
        "--constraint",
        tmp_path / "locked.txt",
        wheel,
    )

    lend_bytecode(venv)

    folder.mkdir()
    cachecliff = venv / "bin" / "cachecliff"
    assert __version__ in run(cachecliff, "--version", cwd=folder)
    # The dry run below plans the whole study, which needs every shipped file.
    small = only("l40s-reported")
    (config := tmp_path / "small.json").write_text(json.dumps({} if soak else small))
    assert "Against the published run: agrees" in run(cachecliff, "run", "--config", config, cwd=folder)
    run(cachecliff, "verify", "--name", "local", cwd=folder)
    run(venv / "bin" / "python", "-c", EVERY_STEP, cwd=folder)
    run(cachecliff, "init", "own", cwd=folder)
    run(cachecliff, "run", "--dir", "own", "-n", cwd=folder)
    assert "ms" in run(
        cachecliff, "ttft", "--model", "qwen3-32b", "--gpu", "h100", "--prompt-tokens", "1k", cwd=folder
    )
    log, served = "chat.jsonl", ("--model", "llama-3.1-8b", "--json")
    shutil.copy(HOME / "resources/examples" / log, folder)
    assert json.loads(run(cachecliff, "simulate", log, "--gpu", "h100", *served, cwd=folder))["hit_rate"] > 0
    asked = ("--gpu", "h100=2/h", "--tp", "1", "--target-p99", "5s")
    assert json.loads(run(cachecliff, "plan", log, *asked, *served, cwd=folder))["plan"]["replicas"] == 1
    assert json.loads(run(cachecliff, "diagnose", log, "--json", cwd=folder))["hit_tokens"] > 0
