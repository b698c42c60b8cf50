"""Where a measurement runs, what it measures with, the files of one attempt, and what runs inside the job."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import read_json, write_whole
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import RequestEntry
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


# By the protocol's `kind`. Every other kind is an experiment of the L2 probe.
_INSTRUMENTS = {"server": "server:SERVER"}


@dataclass(frozen=True)
class Taken:
    """What a job's measurement says of itself. `attachments` are the raw files that it names by digest."""

    protocol: Json
    seal: str | None
    evidence: str
    attachments: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Instrument:
    name: str
    device: Callable[[Json], str]
    """Of a protocol."""
    require_ready: Callable[[Job, Json, bool], None]
    """Names what a job would lack. The flag is false if the job will run under another Python than this one."""
    measure: Callable[[Path, Path | None, str | None], None]
    """Runs inside the job, given its folder, its seal and the seal's digest. It publishes by rename."""
    read: Callable[[Path], Taken]


def instrument_of(protocol: Json) -> Instrument:
    name = _INSTRUMENTS.get(protocol.get("kind", ""), "probe:PROBE")
    found: Instrument = resolve_name(f"cachecliff.runner.dispatch.{name}")
    return found


def claim(folder: Path, job_id: str) -> bool:
    """True for the first caller only, on any node. Whatever the scheduler repeats, the work starts once."""
    try:
        with (folder / CLAIM).open("x") as file:
            file.write(job_id)
    except FileExistsError:
        return False
    return True


def work(folder: Path, seal: Path | None, seal_sha256: str | None) -> None:
    # submitit's handlers ignore a cancellation, and answer its own early warning by requeueing the job.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    on_slurm = os.environ.get("SUBMITIT_EXECUTOR") == "slurm"
    if not claim(folder, os.environ["SLURM_JOB_ID"] if on_slurm else str(os.getsid(0))):
        sys.exit("error: this attempt has already been started or given up, so it is not run again.")
    try:
        instrument_of(read_json(folder / PROTOCOL)).measure(folder, seal, seal_sha256)
    except CachecliffError as error:
        write_whole(folder / REFUSAL, str(error).encode())
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}")
