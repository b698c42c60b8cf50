"""Build the sdist, a wheel from that, and use it far from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cachecliff import __version__
from cachecliff.runner.home import HOME

UV = Path(sys.executable).with_name("uv")


def run(*command, cwd=HOME):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(os.environ.get("CI") != "true", reason="installs packages; set CI=true to run it")
def test_the_wheel_runs_and_verifies_a_study_in_an_empty_folder(tmp_path):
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
        # As pip does. Where bytecode may not be written later, every step would compile its imports again.
        "--compile-bytecode",
        "--python",
        venv / "bin" / "python",
        "--constraint",
        tmp_path / "locked.txt",
        wheel,
    )

    folder.mkdir()
    cachecliff = venv / "bin" / "cachecliff"
    assert __version__ in run(cachecliff, "--version", cwd=folder)
    assert "Against the published run: agrees" in run(cachecliff, "run", cwd=folder)
    run(cachecliff, "verify", "--name", "local", cwd=folder)
    run(cachecliff, "init", "own", cwd=folder)
    run(cachecliff, "run", "--dir", "own", "-n", cwd=folder)
