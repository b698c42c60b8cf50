"""What runs inside the job."""

import os
import signal
import sys
from pathlib import Path

from cachecliff.errors import CachecliffError
from cachecliff.files import read_json, write_whole
from cachecliff.runner.dispatch.instrument import instrument_of
from cachecliff.runner.dispatch.job import CLAIM, PROTOCOL, REFUSAL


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
