"""A job on this machine. It has a session of its own, so it outlives the run that started it.

The job's id is that session's, and the job lives for as long as its lock file is held.
"""

import fcntl
import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

from cachecliff.files import write_whole
from cachecliff.runner.dispatch.job import REFUSAL, Attempt, Job, Sighting, work

_ALIVE = "alive.lock"
_KEEP = "import sys; from cachecliff.runner.dispatch.local import keep; keep(*sys.argv[1:])"


def submit(attempt: Attempt, job: Job, seal: Path | None, seal_sha256: str | None) -> str:
    folder = attempt.folder.absolute()
    keeper = [sys.executable, "-P", "-c", _KEEP, str(folder), str(job.time_limit_min)]
    keeper += [str(seal), str(seal_sha256)] if seal else []
    note_id = f"echo $$ > {shlex.quote(str(folder / _ALIVE))}"
    with (folder / _ALIVE).open("w") as lock, attempt.log.open("a") as log:
        # Taken here and inherited, so that there is no moment when the job exists and looks dead.
        fcntl.flock(lock, fcntl.LOCK_SH)
        # The lock is closed for the set-up lines: a daemon that they start must not keep the job alive.
        lines = [
            note_id,
            "{",
            *attempt.script_lines(job),
            f"}} {lock.fileno()}>&-",
            f"exec {shlex.join(keeper)}",
        ]
        process = subprocess.Popen(
            ["bash", "-c", "\n".join(lines)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return str(process.pid)


def look(attempt: Attempt, job_id: str | None) -> Sighting:
    try:
        with (attempt.folder / _ALIVE).open("r+") as lock:
            job_id = job_id or lock.read().strip() or None
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return Sighting(job_id, "running")
    except FileNotFoundError:
        pass
    return Sighting(job_id, "ended", "was stopped before it gave any data")


def keep(folder_name: str, time_limit_min: str, seal: str | None = None, digest: str | None = None) -> None:
    """The session's leader. It hands the work to submitit's local executor and waits."""
    import submitit

    folder, started_s = Path(folder_name), time.monotonic()
    executor = submitit.LocalExecutor(folder, max_num_timeout=0, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(timeout_min=float(time_limit_min), signal_delay_s=0, stderr_to_stdout=True)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    submitted = executor.submit(_work_here, folder, Path(seal) if seal else None, digest, devices)
    os.waitpid(int(submitted.job_id), 0)
    print(submitted.paths.stdout.read_text(errors="replace"), end="")
    if time.monotonic() - started_s >= 60 * float(time_limit_min):
        write_whole(
            folder / REFUSAL, f"it timed out after {time_limit_min} min. Raise time_limit_min.".encode()
        )


def _work_here(folder: Path, seal: Path | None, seal_sha256: str | None, devices: str | None) -> None:
    # submitit hides every GPU from a local job, or picks the first whatever the user chose.
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices
    # Held here too, so that a probe whose leader was killed still counts as running.
    with (folder / _ALIVE).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        work(folder, seal, seal_sha256)
