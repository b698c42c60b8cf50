"""What runs inside the job, and the files through which it reports."""

import os
import signal
import sys
from pathlib import Path

from cachecliff.errors import CachecliffError
from cachecliff.files import write_whole

CLAIM = "claim"
MEASUREMENT = "measurement.json"
PROTOCOL = "protocol.json"
REFUSAL = "refusal.txt"


def claim(folder: Path, job_id: str) -> bool:
    """True for the first caller only, on any node. Whatever the scheduler repeats, the probe starts once."""
    try:
        with (folder / CLAIM).open("x") as file:
            file.write(job_id)
    except FileExistsError:
        return False
    return True


def work(folder: Path, seal: Path | None, seal_sha256: str | None) -> None:
    """Run the probe as `python -m cachecliff.probe` does. It checks the seal, and publishes by rename."""
    # submitit's handlers ignore a cancellation, and answer its own early warning by requeueing the job.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    on_slurm = os.environ.get("SUBMITIT_EXECUTOR") == "slurm"
    if not claim(folder, os.environ["SLURM_JOB_ID"] if on_slurm else str(os.getsid(0))):
        sys.exit("error: this attempt has already been started or given up, so it is not run again.")
    from cachecliff.probe.command import probe_command

    try:
        probe_command(None, seal, seal_sha256, None if seal else folder / PROTOCOL, folder / MEASUREMENT)
    except CachecliffError as error:
        write_whole(folder / REFUSAL, str(error).encode())
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}")
