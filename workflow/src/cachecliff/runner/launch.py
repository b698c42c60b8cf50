"""Start Snakemake for `cachecliff run`, and turn what it leaves behind into a message and an exit status."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, NoReturn

from cachecliff.documents import read_yaml
from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import json_bytes, write_whole
from cachecliff.process import tuned_python
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.dispatch.checks import require_tools
from cachecliff.runner.dispatch.status import wait_for_local_jobs
from cachecliff.runner.home import HOME
from cachecliff.runner.step import DRIVEN, ERRORS, PROGRESS_FD, leave_error
from cachecliff.runner.supervision import Snakemake, Supervisor

# Keys that say where this machine finds things and sends jobs. They do not change a result.
_MACHINE_KEYS = ("mirrors", "download", "cluster")
# With these the user has told Snakemake to go on past a failed job.
_GO_ON = ("-k", "--keep-going", "-T", "--retries", "--restart-times")
_STAGED_FILE = re.compile(rb"^work/([^/\n]+)/((results|receipts)/\1/|shards/|placed$)", re.MULTILINE)


def recorded_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _MACHINE_KEYS}


def stop_planning(run: StudyRun, error: CachecliffError) -> NoReturn:
    """Snakemake wraps an exception from an input function in a traceback; an exit passes through."""
    leave_error(error)
    if DRIVEN not in os.environ:
        print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)


@contextmanager
def folder_lock(root: Path, wait: bool = True) -> Iterator[FileIO]:
    """A lock that dies with its holders, and whose file names them. Snakemake inherits it, and may outlive us."""
    (root / ".snakemake").mkdir(exist_ok=True)
    with FileIO(root / ".snakemake" / "cachecliff.lock", "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            holders = os.pread(file.fileno(), 500, 0).decode(errors="replace") or "it has only just started"
            print(f"Another run is using this folder: {holders}. Waiting for it.", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate(0)
        file.write(f"on {platform.node()}, process {os.getpid()}".encode())
        _clear_own_locks(root / ".snakemake" / "locks")
        yield file


def _clear_own_locks(folder: Path) -> None:
    """A study that left one is dead, or we would not hold the folder. Any other workflow's lock stays."""
    locks = []
    for path in folder.glob("*.lock"):
        with suppress(FileNotFoundError):
            locks += [path] if _STAGED_FILE.search(path.read_bytes()) else []
    # Another workflow may read a study's files, but only a study writes them.
    if any(path.name.endswith(".output.lock") for path in locks):
        for path in locks:
            path.unlink(missing_ok=True)


def require_writable(run: StudyRun) -> None:
    """Before the first job, so that hours of work do not end at a folder that cannot take them."""
    if run.results.is_symlink() or run.results.is_mount():
        raise InputError(
            f"{run.results}: each run replaces this folder. Link or mount {run.results.parent} instead."
        )
    for place in (run.work, run.logs, run.results, run.results.parent, run.receipts, run.receipts.parent):
        folder = next(path for path in (place, *place.absolute().parents) if path.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(
                f"{folder}: the run must write here, and cannot. Allow that, or run in another folder with --dir."
            )


def _profile_folder(root: Path, profile: str) -> Path:
    for folder in (root / "profiles" / profile, HOME / "profiles" / profile, Path(profile)):
        if (folder / "config.yaml").exists():
            return folder.resolve()
    raise unknown_name("profile", profile, [folder.name for folder in (HOME / "profiles").iterdir()])


def launch(
    run: StudyRun,
    overrides: dict[str, Any],
    profile: str,
    cores: int | None,
    dry_run: bool,
    extra: Sequence[str],
) -> None:
    """`overrides` is what the command line adds to the config. Snakemake's own arguments bring its own output."""
    config_file = run.work / ("dry-run.json" if dry_run else "config.json")
    if any(argument.startswith("--configfile") for argument in extra):
        raise InputError("give the config file as `--config FILE`, before the `--`.")
    profile_folder = _profile_folder(run.root, profile)
    settings = read_yaml(profile_folder / "config.yaml")
    on_slurm = settings.get("executor") == "slurm" and not dry_run
    if on_slurm:
        require_tools()
    go_on = any(
        word.partition("=")[0] in _GO_ON for word in [*extra, *(f"--{k}" for k in settings if settings[k])]
    )
    command = [
        *tuned_python("snakemake.cli"),
        *("--configfile", str(config_file.resolve())),
        *("--logger", "cachecliff", "--profile", str(profile_folder), "--snakefile", str(HOME / "Snakefile")),
        # The folder is held already, and a Snakemake that locks it ends by deleting every workflow's lock.
        "--nolock",
        *(["--cores", str(cores)] if cores else []),
        *(["--dry-run"] if dry_run else []),
        *(["--quiet", "rules"] if dry_run and not extra else []),
        *extra,
    ]
    if not dry_run:
        require_writable(run)
    with ExitStack() as stack:
        if lock := None if dry_run else stack.enter_context(folder_lock(run.root)):
            wait_for_local_jobs(run)
        # A dry run takes no lock, so it must not touch the files of a run that is under way.
        errors = run.work / ("dry-run-errors" if dry_run else "errors")
        shutil.rmtree(errors, ignore_errors=True)
        write_whole(config_file, json_bytes(overrides))
        environment = os.environ | {DRIVEN: run.name, ERRORS: str(errors.absolute())}
        handed = [lock.fileno()] if lock else []
        log, output = None if dry_run or extra else run.logs / "snakemake.log", None
        supervisor = Supervisor(run, errors, log, on_slurm, stop_at_failure=on_slurm and not go_on)
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            output, terminal = (
                stack.enter_context(log.open("wb")),
                stack.enter_context(FileIO(os.dup(2), "w")),
            )
            environment[PROGRESS_FD] = str(terminal.fileno())
            handed.append(terminal.fileno())

        def start() -> Snakemake:
            snakemake = subprocess.Popen(
                command,
                cwd=run.root,
                env=environment,
                pass_fds=handed,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            if lock:
                with suppress(OSError):
                    lock.write(f" and its Snakemake, process {snakemake.pid}".encode())
            return snakemake

        supervisor.see_through(start)
