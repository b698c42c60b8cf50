"""The dispatcher on a real Slurm: what it asks for, what it refuses, and every way that a job can end."""

import os
import re
import shlex
import signal
import sys
from datetime import datetime

import psutil
import pytest

from cachecliff.errors import CachecliffError, InputError
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.dispatch import once
from cachecliff.runner.dispatch.job import CLAIM, EXECUTOR_VARIABLE, MEASUREMENT
from cachecliff.runner.dispatch.once import measure_once
from dispatch.scenes import (
    SMALL_CPU,
    SMALL_GPU,
    history,
    sealed,
    starting,
    submitted,
    training,
    wait_until,
)

ONCE = ["started", "submitted", "measured"]
FAILED = ["started", "submitted", "failed"]
# Long enough to be caught in the middle.
LONG_CPU = SMALL_CPU | {"repeats": 200, "tries": 99}


@pytest.fixture(scope="module", autouse=True)
def timing_out(slurm, tmp_path_factory):
    """Slurm's shortest limit is a minute, so this job sleeps through the other tests."""
    run = StudyRun(tmp_path_factory.mktemp("timing-out"), "local")
    with pytest.MonkeyPatch.context() as patch, starting() as start:
        patch.setenv(EXECUTOR_VARIABLE, "slurm")
        job = {"partition": "urgent", "time_limit_min": 1, "setup": ["sleep 600"]}
        dispatcher = start.dispatcher(run, training(), job)
        submitted(run)
        yield run, dispatcher


def shown(slurm, job_id):
    return dict(re.findall(r"(\S+?)=(\S*)", slurm("scontrol", "show", "job", job_id)))


def test_the_request_is_the_configs_and_the_script_holds_nothing_else(slurm, run, on_driver, monkeypatch):
    # As inside another job, whose settings must not leak into this one.
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")
    monkeypatch.setenv("SBATCH_PARTITION", "cpu")
    monkeypatch.setenv("SQUEUE_PARTITION", "cpu")
    monkeypatch.setenv("SLURM_CLUSTERS", "another")
    job = {
        "partition": "gpu",
        "account": "lab",
        "qos": "high",
        "gpu_type": "l40s",
        "constraint": "fast&big",
        "time_limit_min": 7,
        "setup": [*on_driver, "#SBATCH --comment=mine"],
    }
    digest = measure_once(run, sealed(run), job)
    monkeypatch.delenv("SLURM_CLUSTERS")
    job_id, attempt = submitted(run)
    assert (history(run), store.get_json(run, digest)["evidence"]) == (ONCE, "synthetic")
    assert shown(slurm, job_id).items() >= {
        ("Partition", "gpu"),
        ("Account", "lab"),
        ("Features", "fast&big"),
        ("TimeLimit", "00:07:00"),
        ("Requeue", "0"),
        ("Comment", "mine"),
    }
    assert shown(slurm, job_id)["TresPerNode"].endswith("gpu:l40s:1")
    lines = (attempt.folder / f"{job_id}_submission.sh").read_text().splitlines()
    assert "#SBATCH --qos=high" in lines
    commands = [shlex.split(line)[0] for line in lines if line and not line.startswith("#")]
    assert commands == ["set", "export", "export", "export", sys.executable]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"partition": "gpus"}, "unknown partition 'gpus'. Did you mean 'gpu'?"),
        ({"gpu_type": "L40S"}, "unknown GPU type 'L40S'. Did you mean 'l40s'?"),
        ({"gpu_type": "l40s", "partition": "empty"}, "These have: cpu, gpu"),
        ({"constraint": "slow"}, "Invalid feature"),
        ({"partition": "short"}, "allows 5 min, and the job asks for 30"),
        ({"account": "lab\n#SBATCH --requeue"}, "not a Slurm name"),
        ({"setup": ["#SBATCH --clusters=another"]}, "`#SBATCH --clusters=another` is not allowed"),
        ({"setup": ["#SBATCH -J mine"]}, "`#SBATCH -J` is not allowed"),
    ],
)
def test_a_request_that_cannot_be_met_uses_no_attempt(slurm, run, on_driver, job, message):
    before = slurm.jobs("")
    with pytest.raises(InputError, match=re.escape(message)):
        measure_once(run, sealed(run), job)
    assert (history(run), slurm.jobs("").keys()) == ([], before.keys())


def test_a_refusal_that_the_check_missed_is_a_recorded_failure(run, monkeypatch):
    monkeypatch.setattr(once, "require_ready", lambda *_: None)
    with pytest.raises(CachecliffError, match=r"(?s)Slurm refused the job.*sbatch: error"):
        measure_once(run, sealed(run), {"gpu_type": "h100"})
    assert history(run) == ["started", "failed"]


@pytest.mark.parametrize("fault", ["missing", "altered", "not in the ledger"])
def test_nothing_is_submitted_without_the_seal(slurm, run, fault):
    request, before = sealed(run), slurm.jobs("")
    stored = store.path_of(run, request.seal)
    if fault == "altered":
        stored.write_text(stored.read_text().replace("10000000", "20000000"))
    else:
        (stored if fault == "missing" else run.ledger / "000001.json").unlink()
    with pytest.raises(CachecliffError, match="has no seal" if "ledger" in fault else fault):
        measure_once(run, request, {})
    assert (history(run), slurm.jobs("").keys()) == ([], before.keys())


def test_a_run_killed_as_sbatch_returns_leaves_a_job_that_the_next_adopts(slurm, run, start, on_driver):
    request, job = sealed(run, test="adopted"), {"setup": [*on_driver, "#SBATCH --hold"]}
    fault = "import submitit; submitit.SlurmExecutor._write_job_id = die"
    start.dispatcher(run, request, job, fault).finish(-signal.SIGKILL)
    assert history(run) == ["started"]
    second = start.dispatcher(run, request, job)
    slurm("scontrol", "release", submitted(run)[0])
    second.finish()
    assert (history(run), len(slurm.jobs("cachecliff-adopted"))) == (ONCE, 1)


def _preempt(slurm, _):
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=15", "--mem=100", "--wrap=true")


@pytest.mark.parametrize(
    ("stop", "reason"),
    [
        (lambda slurm, job_id: slurm("scancel", job_id), "was cancelled"),
        (lambda slurm, job_id: os.kill(_probe_pid(slurm, job_id), signal.SIGKILL), "failed or was killed"),
        (_preempt, "was pre-empted"),
        (lambda slurm, job_id: slurm("scontrol", "suspend", job_id), "pre-empted by suspension"),
    ],
    ids=["cancelled", "killed", "pre-empted", "suspended"],
)
def test_a_job_stopped_in_the_middle_is_a_recorded_failure(slurm, run, start, stop, reason):
    request = training(LONG_CPU)
    dispatcher = start.dispatcher(run, request, {"setup": [f"echo $$ > {slurm.home}/$SLURM_JOB_ID.pid"]})
    job_id, attempt = submitted(run)
    wait_until((attempt.folder / CLAIM).exists, "the probe")
    stop(slurm, job_id)
    said = dispatcher.finish(1, limit_s=60)
    assert reason in said
    assert "cachecliff retry training" in said
    wait_until(
        lambda: slurm.jobs(attempt.name)[job_id] in {"CANCELLED", "FAILED", "PREEMPTED"}, "the job's end"
    )

    with pytest.raises(CachecliffError, match=reason):
        measure_once(run, request, {})
    assert (history(run), ledger.read(run)[-1].job) == (FAILED, job_id)
    assert not (attempt.folder / MEASUREMENT).exists()


def _probe_pid(slurm, job_id):
    (probe,) = psutil.Process(int((slurm.home / f"{job_id}.pid").read_text())).children()
    return probe.pid


def test_a_job_that_can_never_start_is_cancelled(slurm, run, start):
    dispatcher = start.dispatcher(run, training(), {"partition": "short", "qos": "any"})
    # Slurm gives the general reason until its scheduler has passed over the job, and then the exact one.
    assert re.search(r"could never start \(Partition(Config|TimeLimit)\)", dispatcher.finish(1, limit_s=60))
    assert list(slurm.jobs(submitted(run)[1].name).values()) == ["CANCELLED"]


def test_retry_records_a_job_that_was_cancelled_with_no_run_watching(slurm, run, start, on_driver, cli):
    request = sealed(run, SMALL_GPU)
    dispatcher = start.dispatcher(run, request, {"setup": ["#SBATCH --hold"]})
    job_id, _ = submitted(run)
    dispatcher.kill()
    assert re.search(rf"l40s +queued .* slurm {job_id}", cli("status", "--dir", run.root).out)
    assert f"scancel {job_id}" in cli("retry", "l40s", "--dir", run.root).err
    slurm("scancel", job_id)
    assert "the job was cancelled" in cli("status", "--dir", run.root).out
    assert cli("retry", "l40s", "--dir", run.root).code == 0
    measure_once(run, request, {"setup": on_driver})
    assert history(run) == [*FAILED, "retry", *ONCE]


def test_a_job_past_its_limit_is_a_failure_within_a_minute(slurm, timing_out):
    run, dispatcher = timing_out
    assert "the job timed out" in dispatcher.finish(1)
    failed = ledger.read(run)[-1]
    ended = datetime.fromisoformat(shown(slurm, failed.job)["EndTime"]).astimezone()
    assert history(run) == FAILED
    assert (datetime.fromisoformat(failed.time) - ended).total_seconds() < 60
