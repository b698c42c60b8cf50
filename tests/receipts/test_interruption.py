"""Real `cachecliff run` processes that are killed, starved of disk, or started twice."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from cachecliff.probe.cpu.campaign import cpu_name, find_l2
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry, SealEntry, VerdictEntry
from cachecliff.runner.dispatch import local
from cachecliff.runner.dispatch.job import Attempt
from dispatch.scenes import Gate, result, wait_until
from small_configs import SHORT_CPU, only

PATIENCE_S = 300
# For where no small file system can be mounted: while the flag exists, no file can be flushed to disk.
FULL_DISK = """
import errno, os
def fsync(descriptor, flush=os.fsync):
    if os.path.exists(os.environ["FULL_DISK_FLAG"]):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    flush(descriptor)
os.fsync = fsync
"""


class Study:
    """The reported L40S, and a short test on this CPU. That trains on the anchors, so noise cannot unseal it."""

    def __init__(self, root, scratch, receipts=None, setup=()):
        cpu = max(os.sched_getaffinity(0))
        protocol = {"model": cpu_name(cpu), "l2_bytes": find_l2(cpu).size_bytes} | SHORT_CPU
        residency = {
            "campaigns": {"cpu-held-out": {"protocol": protocol, "job": {"setup": setup}}},
            "tests": {"cpu": {"training": ["anchors"]}},
        }
        config = only("l40s-reported", "cpu", "cpu-held-out", residency=residency, receipts=receipts)
        self.run, self.config, self.environment = (
            StudyRun(root, "local"),
            scratch / "config.yaml",
            dict(os.environ),
        )
        self.config.write_text(json.dumps(config))
        self.evidence, self.started = {}, []

    def start(self, *arguments):
        command = [sys.executable, "-m", "cachecliff", "run", "--dir", self.run.root, "--config", self.config]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.started.append(
            subprocess.Popen([*command, *arguments], env=self.environment, start_new_session=True, **pipes)
        )
        return self.started[-1]

    def files(self):
        """Every file that the run has finished."""
        folders = (self.run.staged.results, self.run.staged.receipts, self.run.results, self.run.receipts)
        found = [(place, name) for folder in folders for place, _, names in os.walk(folder) for name in names]
        return {(place, name) for place, name in found if not name.startswith(".")}

    def wait(self, process, reached):
        deadline = time.monotonic() + PATIENCE_S
        while process.poll() is None and not reached():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def kill(self, process, with_its_measurement):
        """A measurement has a session of its own, and outlives the run unless the whole machine goes down."""
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = psutil.Process(process.pid).children(recursive=True) if with_its_measurement else []
            os.killpg(process.pid, signal.SIGKILL)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.communicate()

    def kill_its_job(self):
        """Also one that an earlier run left, and one whose id never reached the ledger."""
        attempt = Attempt.of(self.run, ledger.select(ledger.read(self.run), AttemptEntry, subject="cpu")[-1])
        with suppress(ProcessLookupError):
            os.killpg(int(local.look(attempt, None).job_id), signal.SIGKILL)
        wait_until(lambda: not local.look(attempt, None).alive, "the job to die")

    def nothing_is_lost(self):
        for path, data in self.evidence.items():
            assert path.read_bytes() == data
        entries = ledger.read(self.run)
        for entry in entries:
            for digest in entry.objects:
                store.get(self.run, digest)
        kept = [*self.run.ledger.glob("[!.]*"), *self.run.objects.glob("[!.]*")]
        self.evidence = {path: path.read_bytes() for path in kept}
        return entries

    def finish(self, process, verify, *required):
        said, _ = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == 0, said
        kinds = Counter((entry.subject, entry.kind) for entry in self.nothing_is_lost())
        for test in ("cpu", "l40s-reported"):
            assert [kinds[test, kind] for kind in ("seal", "measurement", "verdict")] == [1, 1, 1]
        done = verify(self.run.root, *required)
        assert (done.failed, done.notes["ledger"]) == ({}, "")
        return said, done


@pytest.fixture
def study_in(tmp_path, unavailable):
    if not hasattr(os, "sched_getaffinity") or not find_l2(max(os.sched_getaffinity(0))):
        unavailable("needs a CPU whose L2 Linux describes")
    made = []
    yield lambda root, **options: made.append(Study(root, tmp_path, **options)) or made[-1]
    for study in made:
        for process in study.started:
            if process.poll() is None:
                study.kill(process, with_its_measurement=True)


def test_a_run_killed_at_random_points_loses_nothing(study_in, tmp_path, verify, soak):
    # The first job waits at a gate until it has gone down with the run, so a lost job is always among the cases.
    gate, chance, kills = Gate(tmp_path), random.Random(20), 0
    study = study_in(tmp_path / "study", setup=gate.setup)
    least_kills, strides = (20, [0, 1, 1, 2]) if soak else (3, [4, 5, 6])

    def first_job_waits():
        return gate.starts and not gate.is_open

    def kill_after(new_files):
        """Counted in files rather than seconds, so that the kills spread over the run on any machine."""
        seen, process = study.files(), study.start()
        target = len(seen) + new_files
        study.wait(process, lambda: seen.update(study.files()) or len(seen) >= target or first_job_waits())
        time.sleep(chance.choice([0, chance.uniform(0, 0.3)]) if new_files else chance.uniform(0, 3))
        study.kill(process, with_its_measurement=chance.random() < 0.5)
        if first_job_waits():
            study.kill_its_job()
            gate.open()
        study.nothing_is_lost()
        return process.returncode

    while kills < least_kills or not ledger.select(ledger.read(study.run), VerdictEntry, subject="cpu"):
        if (code := kill_after(chance.choice(strides))) == 0:
            # It finished first. Go on as in a fresh clone, which has only the receipts.
            shutil.rmtree(study.run.work)
        else:
            assert code == -signal.SIGKILL
            kills += 1
    process = study.start()
    study.wait(process, lambda: not study.run.manifest.exists() and any(study.run.results.rglob("*.json")))
    study.kill(process, with_its_measurement=True)
    study.nothing_is_lost()
    attempts = study.finish(study.start(), verify)[1].report["attempts"]
    assert {attempt["state"] for attempt in attempts if attempt["subject"] == "cpu"} == {"failed", "measured"}


@pytest.fixture
def small_disk(tmp_path):
    """A folder, which is a file system of 16 MiB if this user may mount one."""
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    mounted = (
        shutil.which("mount") and subprocess.run(command, capture_output=True, check=False).returncode == 0
    )
    yield folder
    if mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_loses_nothing(small_disk, study_in, tmp_path, verify, authority):
    study = study_in(small_disk / "study", receipts={"timestamp_url": authority.url})
    flag, ballast = tmp_path / "full", small_disk / "ballast"
    (tmp_path / "sitecustomize.py").write_text(FULL_DISK)
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    study.environment |= {"PYTHONPATH": os.pathsep.join(paths), "FULL_DISK_FLAG": str(flag)}

    def fill():
        with suppress(OSError), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def entered(kind, **details):
        return lambda: ledger.select(ledger.read(study.run), kind, **details)

    really_fill = fill if small_disk.is_mount() else flag.touch
    for reached, starve in (
        (entered(SealEntry), flag.touch),
        (entered(AttemptEntry, subject="cpu", state="submitted"), really_fill),
        (study.run.staged.manifest.exists, really_fill),
    ):
        study.wait(process := study.start(), reached)
        starve()
        # A step that fails frees its files, so the disk is kept full.
        study.wait(process, starve)
        said, _ = process.communicate()
        assert (process.returncode, said.count("error: ") > 0) == (1, True), said
        study.nothing_is_lost()
        flag.unlink(missing_ok=True)
        ballast.unlink(missing_ok=True)
    study.finish(study.start(), verify, "--timestamp-root", authority.root)


def test_two_runs_at_once_seal_stamp_and_measure_once(study_in, tmp_path, authority):
    study = study_in(tmp_path / "study", receipts={"timestamp_url": authority.url})
    both = [study.start("--", result("verdict", "cpu")) for _ in range(2)]
    said = [process.communicate(timeout=PATIENCE_S)[0] for process in both]
    assert [process.returncode for process in both] == [0, 0], said
    assert sum("Another run is using this folder" in one for one in said) == 1
    kinds = [entry.kind for entry in study.nothing_is_lost()]
    assert kinds == ["seal", "timestamp", "attempt", "attempt", "measurement", "verdict"]
