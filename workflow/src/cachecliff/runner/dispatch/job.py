"""Where a measurement runs, and the files of one attempt at it."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cachecliff.errors import InputError, unknown_name
from cachecliff.receipts.entries import RequestEntry
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import Json, decode

# The workflow sets this to `slurm`. As a rule's parameter it would rerun steps whenever the profile changed.
EXECUTOR_VARIABLE = "CACHECLIFF_EXECUTOR"
Executor = Literal["local", "slurm"]
# The files in an attempt's folder.
CLAIM = "claim"
JOB = "job.json"
MEASUREMENT = "measurement.json"
PROTOCOL = "protocol.json"
REFUSAL = "refusal.txt"

# Each value lands on an #SBATCH line. submitit quotes it for a shell, where a newline would start a new line.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+@/-]{0,127}"
SLURM_NAMES = {
    "partition": r"[A-Za-z0-9_][A-Za-z0-9_.+@/,-]{0,255}",
    "account": _NAME,
    "qos": _NAME,
    "gpu_type": _NAME,
    "constraint": r"[A-Za-z0-9_\[(][A-Za-z0-9_.:=+&|,*()\[\]-]{0,255}",
}


@dataclass(frozen=True)
class Job:
    """What the scheduler is asked for. None of it is part of a seal or of a request's identity."""

    executor: Executor = "local"
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    gpu_type: str | None = None
    constraint: str | None = None
    time_limit_min: float = 30
    setup: tuple[str, ...] = ()
    gpus: int | None = None
    cpus: int = 1
    memory_mb: int = 4000
    instrument: Json | None = None
    """The instrument's own settings, such as the address of a server."""

    def __post_init__(self) -> None:
        for key, pattern in SLURM_NAMES.items():
            if (value := getattr(self, key)) is not None and not re.fullmatch(pattern, value):
                raise InputError(
                    f"{key}: {value!r} is not a Slurm name. It cannot hold spaces, quotes or line breaks."
                )

    def gpus_for(self, device: str) -> int:
        return int(device == "cuda") if self.gpus is None else self.gpus

    @classmethod
    def from_config(cls, settings: Json) -> "Job":
        executor = os.environ.get(EXECUTOR_VARIABLE, "local")
        if executor not in ("local", "slurm"):
            raise unknown_name(EXECUTOR_VARIABLE, executor, ["local", "slurm"])
        return decode(cls, settings | {"executor": executor}, "the job's settings")


@dataclass(frozen=True)
class Sighting:
    """What a scheduler says of a job. `detail` is why it waits, or how it ended; it names no host or path."""

    job_id: str | None
    state: Literal["queued", "running", "ending", "ended"]
    detail: str = ""
    # It will never give a sound measurement, though the scheduler keeps it.
    doomed: bool = False

    @property
    def alive(self) -> bool:
        return self.state != "ended"


@dataclass(frozen=True)
class Attempt:
    """One attempt, as its `started` entry names it. `name` is unique, and is the name of its Slurm job."""

    run: StudyRun
    name: str
    executor: Executor

    @classmethod
    def of(cls, run: StudyRun, entry: RequestEntry) -> "Attempt | None":
        """None for an imported file, which had no job."""
        return cls(run, entry.job_name, entry.executor) if entry.job_name and entry.executor else None

    @property
    def folder(self) -> Path:
        return self.run.work / "jobs" / self.name

    @property
    def log(self) -> Path:
        return self.run.logs / "jobs" / f"{self.name}.log"

    def script_lines(self, job: Job) -> list[str]:
        """The shell lines before the worker starts. A set-up line that fails ends the job."""
        library = shlex.quote(str(self.folder.absolute() / "library"))
        return ["set -e", *job.setup, f"export PYTHONPATH={library}${{PYTHONPATH:+:$PYTHONPATH}}"]

    def how_to_cancel(self, job_id: str | None) -> str:
        return f"scancel {job_id}" if self.executor == "slurm" else f"kill -- -{job_id}"
