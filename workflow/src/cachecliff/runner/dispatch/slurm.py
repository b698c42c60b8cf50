"""A job on Slurm: submitted through submitit, and followed with `squeue`, which needs no accounting."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cachecliff.errors import CachecliffError
from cachecliff.runner.dispatch.job import Attempt, Job, Sighting, work

SUSPENDED = "was pre-empted by suspension, which spoils its timings"
COMPLETED = "completed without leaving a measurement"
ENDINGS = {
    "COMPLETED": COMPLETED,
    "CANCELLED": "was cancelled",
    "TIMEOUT": "timed out",
    "DEADLINE": "missed its deadline",
    "PREEMPTED": "was pre-empted",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "FAILED": "failed or was killed",
}
# With these reasons Slurm keeps a job in the queue for ever.
_HOPELESS = re.compile(
    r"Partition(Time|Node)Limit|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|"
    r"PartitionConfig|ReservationDeleted|DependencyNeverSatisfied|MaxMemPerLimit|"
    r"(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)"
)
# Every command goes to the cluster of this login node: a later run would not find a job that went elsewhere.
OTHER_CLUSTER = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")
_ANSWER_WITHIN_S = 45


class SlurmError(CachecliffError):
    """A Slurm command failed or gave no answer."""


def ask(*command: str) -> str:
    # A user's SQUEUE_PARTITION and the like would hide jobs, and a hidden job looks finished.
    hiding = ("SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_", *OTHER_CLUSTER)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(hiding)}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_ANSWER_WITHIN_S, check=False
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH. Run this on the cluster's login node.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {_ANSWER_WITHIN_S} s.") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout


def options(job: Job, device: str) -> dict[str, str | float]:
    """The resource request, by sbatch's names."""
    gpus = job.gpus_for(device)
    gres = ":".join(filter(None, ["gpu", job.gpu_type, str(gpus)])) if gpus else None
    wanted: dict[str, str | float | None] = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "constraint": job.constraint,
        "gres": gres,
        "time": job.time_limit_min,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": job.cpus,
        "mem": job.memory_mb,
    }
    return {key: value for key, value in wanted.items() if value is not None}


@contextmanager
def submitting(job: Job) -> Iterator[None]:
    """Drop what an enclosing job left in the environment, but not the cluster's address or a site's defaults."""
    from submitit.helpers import clean_env

    defaults = [f"SBATCH_{key.upper()}" for key in ("partition", "account", "qos") if not getattr(job, key)]
    kept = {
        key: os.environ[key] for key in ("SLURM_CONF", "SLURM_CONF_SERVER", *defaults) if key in os.environ
    }
    with clean_env():
        os.environ.update(kept)
        yield


def submit(attempt: Attempt, job: Job, device: str, seal: Path | None, seal_sha256: str | None) -> str:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    folder = attempt.folder.absolute()
    executor = submitit.SlurmExecutor(folder, max_num_timeout=0, python=f"{shlex.quote(sys.executable)} -P")
    # sbatch reads directives only as far as the first command.
    directives = [line for line in job.setup if line.startswith("#SBATCH ")]
    executor.update_parameters(
        job_name=attempt.name,
        setup=directives + [line for line in attempt.script_lines(job) if line not in directives],
        additional_parameters=options(job, device) | {"no-requeue": True, "output": attempt.log.absolute()},
        stderr_to_stdout=True,
        signal_delay_s=0,
        use_srun=False,
        wckey=None,
    )
    try:
        with submitting(job):
            return executor.submit(work, folder, seal, seal_sha256).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise SlurmError(" ".join(str(error).split())) from None


def finish_submission(attempt: Attempt, job_id: str) -> None:
    """submitit names the job's pickle only after sbatch returns. A run killed in between has left that undone."""
    for pickled in attempt.folder.glob("?" * 32 + ".pkl"):
        pickled.rename(attempt.folder / f"{job_id}_submitted.pkl")


def look(attempt: Attempt, job_id: str | None) -> Sighting:
    """By name, which finds a job whose id was never recorded, and never another's after ids start again."""
    rows = ask("squeue", "--all", "--noheader", "--states=all", f"--name={attempt.name}", "--format=%i|%T|%r")
    if not rows.strip():
        return Sighting(
            job_id, "ended", _from_accounting(attempt, job_id) or "ended, and Slurm has forgotten how"
        )
    return sighting(rows.splitlines()[0])


def sighting(row: str) -> Sighting:
    """From squeue's `%i|%T|%r`."""
    found_id, state, reason = row.split("|", 2)
    if state in ENDINGS:
        return Sighting(found_id, "ended", ENDINGS[state])
    if state == "SUSPENDED":
        return Sighting(found_id, "running", SUSPENDED, True)
    if state == "COMPLETING":
        return Sighting(found_id, "ending", "was stopped, and its node has not let go of it")
    if state != "PENDING":
        return Sighting(found_id, "running")
    # The rest of a reason may list hosts.
    reason = re.split(r"\W", reason)[0]
    if _HOPELESS.fullmatch(reason):
        return Sighting(found_id, "queued", f"could never start ({reason})", True)
    return Sighting(found_id, "queued", "" if reason == "None" else reason)


def _from_accounting(attempt: Attempt, job_id: str | None) -> str | None:
    if job_id:
        with suppress(SlurmError):
            words = ask(
                "sacct", "-nXP", f"--jobs={job_id}", f"--name={attempt.name}", "--format=State"
            ).split()
            return ENDINGS.get(words[0]) if words else None
    return None


def cancel(attempt: Attempt) -> None:
    ask("scancel", f"--name={attempt.name}")


# As `slurm-jobname-prefix` in profiles/slurm/config.yaml.
_PREFIX = "cachecliff-rule_"
_GONE_WITHIN_S = 60


def rule_jobs(root: Path) -> list[Sighting]:
    """The jobs of Snakemake's plugin for the study in `root`, with those that ended in the last few minutes."""
    rows = ask("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%j|%Z|%i|%T|%r")
    ours = f"|{root.resolve()}|"
    return [
        sighting(row.partition(ours)[2])
        for row in rows.splitlines()
        if row.startswith(_PREFIX) and ours in row
    ]


def cancel_rule_jobs(root: Path, wait: bool) -> None:
    """A job left by a killed run would delete its outputs when it starts, under the next run's feet."""
    deadline_s = time.monotonic() + _GONE_WITHIN_S
    if left := [str(seen.job_id) for seen in rule_jobs(root) if seen.alive]:
        ask("scancel", "--quiet", *left)
        while wait and time.monotonic() < deadline_s and any(seen.alive for seen in rule_jobs(root)):
            time.sleep(1)
