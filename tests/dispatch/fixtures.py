"""Fixtures that the tests of local and of Slurm dispatch share."""

import shlex

import pytest

from cachecliff.receipts.layout import StudyRun
from dispatch import scenes
from probe import fake_driver


@pytest.fixture(scope="session")
def on_driver(tmp_path_factory, unavailable):
    """Set-up lines that put the CUDA test driver in a job's reach."""
    if reason := fake_driver.missing():
        unavailable(reason)
    environment = fake_driver.build(tmp_path_factory.mktemp("driver"))
    return [f"export {key}={shlex.quote(value)}" for key, value in environment.items()]


@pytest.fixture
def run(tmp_path):
    return StudyRun(tmp_path / "a study", "local")


@pytest.fixture
def gate(tmp_path):
    gate = scenes.Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def start():
    with scenes.starting() as starter:
        yield starter
