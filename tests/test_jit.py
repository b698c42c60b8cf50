"""Keeping machine code: on a small program of the simulator's kind, in processes of its own."""

import os
import subprocess
import sys

import pytest

MAIN = """
from cachecliff.jit import program
from toy.part import Adder

@program
def run(adder, value):
    return adder.add(value)
"""
PART = """
from typing import NamedTuple

def _twice(value):
    return {} * value

class Adder(NamedTuple):
    more: int

    def add(self, value):
        return _twice(value) + self.more
"""


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / "tmp").mkdir()
    (tmp_path / "toy/main.py").write_text(MAIN)
    (tmp_path / "toy/part.py").write_text(PART.format(2))

    def run(**more):
        """The answer, and whether it had to compile. Not even root can make a folder inside a file."""
        names = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
        names |= {"HOME": str(tmp_path / "toy/main.py"), "TMPDIR": str(tmp_path / "tmp")} | more
        code = "from toy.main import *; print(run(Adder(1), 20))"
        done = subprocess.run(
            [sys.executable, "-B", "-c", code], cwd=tmp_path, env=names, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return int(done.stdout), "Compiling" in done.stderr

    return run


def test_code_is_compiled_again_only_if_damaged_or_stale(toy, tmp_path):
    assert (toy(), toy()) == ((41, True), (41, False))
    (kept,) = tmp_path.glob("toy/__pycache__/*.nbc")
    kept.write_bytes(kept.read_bytes()[:1000])
    assert toy() == (41, True)
    (tmp_path / "toy/part.py").write_text(PART.format(3))
    assert toy() == (61, True) and not kept.exists()


def test_an_install_and_a_home_that_cannot_be_written(toy, tmp_path):
    (tmp_path / "toy/__pycache__").touch()
    assert (toy(), toy()) == ((41, True), (41, False))
    # Code in a folder that others can write to is never run.
    next(tmp_path.glob("tmp/cachecliff-*")).chmod(0o777)
    assert toy() == (41, True)


def test_the_simulator_runs_without_the_compiler():
    code = (
        "from cachecliff.serving.step_time import LinearStep; from cachecliff.simulator import *; "
        "fleet = Deployment(step_time=LinearStep(0.5, 0, 0, 0).step_time(), replicas=2); "
        "print(simulate(fleet, generated([40] * 4, 3, concurrency=2)).finish_s.tolist())"
    )
    names = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=names, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[1.5, 1.5, 3.0, 3.0]\n", "")
