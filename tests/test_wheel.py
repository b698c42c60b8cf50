"""Build the sdist, a wheel from that, and use it far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cachecliff import __version__
from cachecliff.runner.home import HOME
from small_configs import only

UV = Path(sys.executable).with_name("uv")


def run(*command, cwd=HOME):
    # Bytecode is written as it is needed, which is a fraction of compiling all that is installed.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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

    folder.mkdir()
    cachecliff = venv / "bin" / "cachecliff"
    assert __version__ in run(cachecliff, "--version", cwd=folder)
    # An entry of each part, so that every library and every shipped file of a part is needed.
    small = only("l40s-reported", "example", "chat")
    (config := tmp_path / "small.json").write_text(json.dumps({} if soak else small))
    assert "Against the published run: agrees" in run(cachecliff, "run", "--config", config, cwd=folder)
    run(cachecliff, "verify", "--name", "local", cwd=folder)
    run(cachecliff, "init", "own", cwd=folder)
    run(cachecliff, "run", "--dir", "own", "-n", cwd=folder)
    log, served = "chat.jsonl", ("--model", "llama-3.1-8b", "--json")
    shutil.copy(HOME / "resources/examples" / log, folder)
    assert json.loads(run(cachecliff, "simulate", log, "--gpu", "h100", *served, cwd=folder))["hit_rate"] > 0
    asked = ("--gpu", "h100=2/h", "--tp", "1", "--target-p99", "5s")
    assert json.loads(run(cachecliff, "plan", log, *asked, *served, cwd=folder))["plan"]["replicas"] == 1
    assert json.loads(run(cachecliff, "diagnose", log, "--json", cwd=folder))["hit_tokens"] > 0
