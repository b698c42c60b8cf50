"""Sealed runs, and real processes to kill, for the tests of local and Slurm dispatch."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

from cachecliff.probe.kinds import parse_protocol
from cachecliff.receipts import ledger
from cachecliff.receipts.ledger import AttemptEntry, Request, RequestEntry
from cachecliff.receipts.seal import register
from cachecliff.records import document
from cachecliff.runner.dispatch.job import Attempt
from small_configs import SHORT_CPU, only

SMALL_CPU = {"device": "cpu"} | SHORT_CPU
SMALL_GPU = {
    "device": "cuda",
    "model": "NVIDIA L40S",
    "l2_bytes": 100663296,
    "blobs": [0.5],
    "levels": [0, 0.2, 0.4, 0.5, 0.6, 0.8, 1.2],
    "repeats": 5,
    "arms": ["unprotected"],
}
PATIENCE_S = 180

_DISPATCH = """
import json, os, signal, sys
from pathlib import Path
from cachecliff.runner.dispatch import local, slurm
from cachecliff.runner.dispatch.once import measure_once
from cachecliff.errors import CachecliffError
from cachecliff.receipts.ledger import Request
from cachecliff.receipts.layout import StudyRun

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

root, request, job, fault = json.loads(sys.argv[1])
exec(fault)
try:
    print(measure_once(StudyRun(Path(root), "local"), Request(*request), job))
except CachecliffError as error:
    sys.exit(str(error))
"""


def wait_until(condition, what, limit_s=PATIENCE_S):
    deadline_s = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"waited {limit_s} s for {what}"
        time.sleep(0.1)
    return value


def sealed(run, protocol=SMALL_GPU, test="l40s", prediction=1):
    full = parse_protocol(protocol).to_json()
    seal = document(
        "seal", test=test, training={}, protocol=full, predictions={"ratio": [prediction * 10**7]}
    )
    return Request(test, full, register(run, seal))


def training(protocol=SMALL_CPU):
    return Request("training", parse_protocol(protocol).to_json())


def history(run, subject=None):
    """The state of each entry about an attempt, in order."""
    entries = ledger.select(ledger.read(run), RequestEntry)
    return [entry.state for entry in entries if subject in (None, entry.subject)]


def submitted(run, subject=None, number=1):
    """Wait for that attempt's job. Returns its id and its files."""

    def find():
        entries = ledger.select(ledger.read(run), AttemptEntry, state="submitted", attempt=number)
        return [entry for entry in entries if subject in (None, entry.subject)]

    entry = wait_until(find, "a submission")[0]
    return entry.job, Attempt.of(run, entry)


class Gate:
    """Set-up lines that count each start of a job, and hold it until `open` is called."""

    def __init__(self, folder):
        self._starts, self._open = folder / "starts", folder / "open"
        starts, opened = shlex.quote(str(self._starts)), shlex.quote(str(self._open))
        self.setup = [
            f"echo >> {starts}",
            f"for _ in $(seq {5 * PATIENCE_S}); do [ -e {opened} ] && break; sleep 0.2; done",
        ]

    @property
    def starts(self):
        return len(self._starts.read_text()) if self._starts.exists() else 0

    @property
    def is_open(self):
        return self._open.exists()

    def open(self):
        self._open.touch()


class Process:
    """A command in a process group of its own, as a shell would start it."""

    def __init__(self, command, **options):
        # A test run that was started in the background ignores Ctrl-C, and would pass that on.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self._output = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )
        signal.signal(signal.SIGINT, before)

    @property
    def said(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    @property
    def pid(self):
        return self._process.pid

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        if self._process.returncode is None:
            self.send(signal.SIGKILL)
            self._process.wait()

    def finish(self, expected=0, limit_s=PATIENCE_S):
        assert self._process.wait(limit_s) == expected, self.said
        assert "Traceback" not in self.said, self.said
        return self.said


class Starter:
    def __init__(self, **environment):
        self._environment, self.started = environment, []

    def python(self, *command, **options):
        self.started.append(Process(command, env=os.environ | self._environment, **options))
        return self.started[-1]

    def dispatcher(self, run, request, job, fault=""):
        """`fault` is Python that runs first, and may put `die` in a function's place."""
        given = [str(run.root), [request.subject, request.protocol, request.seal], job, fault]
        return self.python("-c", _DISPATCH, json.dumps(given))

    def workflow(self, run, config, *arguments):
        run.root.mkdir(exist_ok=True)
        (run.root / "mine.json").write_text(json.dumps(config))
        return self.python(
            "-m", "cachecliff", "run", "--dir", run.root, "--config", run.root / "mine.json", *arguments
        )


@contextmanager
def starting(**environment):
    starter = Starter(**environment)
    try:
        yield starter
    finally:
        for process in starter.started:
            process.kill()


def one_gpu_test(job):
    """A config with a small live test."""
    residency = {
        "campaigns": {"l40s": {"role": "held-out", "protocol": SMALL_GPU, "job": job}},
        "tests": {"l40s": {"training": ["anchors"], "held_out": "l40s"}},
    }
    return only("l40s-reported", residency=residency)


def result(name, test="l40s"):
    """As a target for Snakemake, which then does only what that file needs."""
    return f"work/local/results/local/residency/tests/{test}/{name}.json"
