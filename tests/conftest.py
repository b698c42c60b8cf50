import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

import cachecliff
from cachecliff.cli import main
from cachecliff.process import tune
from cachecliff.runner.home import HOME

tune()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Each of these starts Snakemake, Slurm, a browser or a job, or reads a large file.
SLOW_FIXTURES = {"study", "study_in", "finished", "slurm", "start", "browser", "tiny", "real_file"}
# The other tests that take over 0.35 s. `make slow-list` measures them.
SLOW_LIST = Path(__file__).with_name("slow.txt")
# A worker takes a whole file. The long ones go first, so that none is left with one at the end. The first makes
# the `study`, and the last three wait until it is made.
FIRST = (
    *(
        "workflow/test_study",
        "workflow/test_conda",
        "slurm/test_jobs",
        "test_wheel",
        "workflow/",
        "servers/test_study",
    ),
    *("receipts/test_interruption", "slurm/test_restarts", "servers/test_jobs", "release/"),
    *("receipts/test_recompute", "slurm/test_study", "report/"),
)


def pytest_addoption(parser):
    parser.addoption("--list-slow", action="store_true", help="write the tests that took long to slow.txt")
    parser.addoption("--soak", action="store_true", help="run the tests that have a long form in that form")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    listed = set() if config.getoption("--list-slow") else set(SLOW_LIST.read_text().split())
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or item.nodeid.partition("[")[0] in listed:
            item.add_marker("slow")
        if "soak" in item.fixturenames:
            item.add_marker("soak")
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{name}") for name in FIRST])


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--list-slow") and not hasattr(config, "workerinput"):
        took_s = Counter()
        for report in terminalreporter.getreports("passed") + terminalreporter.getreports(""):
            if "slow" not in report.keywords:
                took_s[report.nodeid.partition("[")[0]] += report.duration
        SLOW_LIST.write_text("".join(f"{name}\n" for name in sorted(took_s) if took_s[name] > 0.35))


@pytest.fixture(scope="session")
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture(scope="session")
def only_in_soak(soak):
    """For a long test of parts that other tests cover one by one."""
    if not soak:
        pytest.skip("`make soak` runs it")


@pytest.fixture(scope="session")
def with_plans(soak):
    return soak or os.environ.get("CI") == "true"


@pytest.fixture(scope="session")
def unavailable():
    """Skip for want of a file or a program. CI provides them all, so there it is a failure."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def real_file(unavailable):
    """A public trace, by its path inside a mirror folder."""

    def find(name):
        for mirror in filter(None, os.environ.get("CACHECLIFF_MIRROR", "").split(os.pathsep)):
            if (path := Path(mirror, name).resolve()).exists():
                return path
        return unavailable(f"needs {name} in a folder named by CACHECLIFF_MIRROR")

    return find


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run the command line in this process."""

    def call(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["cachecliff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def study(tmp_path_factory, with_plans):
    """The default study, run once for all workers in an empty folder. Copy it before changing it.

    Its fleet plans, which search over simulations, run in CI and under --soak.
    """
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root, printed, config = shared / "the study", shared / "study.out", shared / "offline.yaml"
    with FileLock(shared / "study.lock"):
        if not printed.exists():
            config.write_text("download: false\n" + ("" if with_plans else "tiers: {plans: null}\n"))
            # Compiled here, or else two of the study's steps would each compile the simulator.
            cachecliff.simulate(
                cachecliff.read_trace(HOME / "resources/examples/chat.jsonl"),
                model="llama-3.1-8b",
                gpu="h100",
            )
            command = [sys.executable, "-m", "cachecliff", "run", "--dir", root, "--config", config]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            printed.write_text(done.stdout)
    return SimpleNamespace(root=root, out=printed.read_text(), config=config)
