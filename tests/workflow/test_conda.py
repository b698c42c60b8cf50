"""The study in `.test/`, as the Snakemake catalog runs it: each step in an environment that conda builds."""

import shutil
import subprocess
import sys

import pytest

from cachecliff.runner.home import HOME


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("conda"), reason="needs conda on PATH, and installs packages")
def test_the_small_study_runs_in_its_conda_environment(cli, tmp_path, monkeypatch):
    # Compiling every library takes longer than all the rest, and the steps import few of their modules.
    monkeypatch.setenv("PIP_COMPILE", "0")
    shutil.copytree(HOME / ".test" / "config", tmp_path / "config")
    command = [sys.executable, "-m", "snakemake", "--directory", tmp_path, "--cores", "2", "--sdm", "conda"]
    done = subprocess.run(command, cwd=HOME, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Against the published run: agrees" in done.stdout
    assert list(tmp_path.glob(".snakemake/conda/*/lib/python3.12/site-packages/lmfit"))
    assert '"python": "3.12.' in (tmp_path / "receipts/local/manifest.json").read_text()
    assert cli("verify", "--dir", tmp_path).code == 0
