"""Start Snakemake for `cachecliff run`, watch it, and turn what it leaves behind into a message and an exit status.

Left alone, Snakemake reports a failure only after every other job has ended, which in a GPU queue can be days,
and its Slurm plugin waits for ever on a job that was pre-empted or can never start.
"""

import fcntl
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, NoReturn

import psutil

from cachecliff.documents import read_yaml
from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import json_bytes, write_whole
from cachecliff.process import tuned_python
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry
from cachecliff.runner.dispatch import slurm
from cachecliff.runner.dispatch.checks import require_tools
from cachecliff.runner.dispatch.status import still_running, wait_for_local_jobs
from cachecliff.runner.home import HOME
from cachecliff.runner.step import DRIVEN, ERRORS, PROGRESS_FD, errors_left, leave_error

Snakemake = subprocess.Popen[bytes]
_LOOK_EVERY_S = 0.2
_ASK_SLURM_EVERY_S = 5
_WIND_DOWN_S = 3
_LAST_LINES = 30


def _say(text: str) -> None:
    # A closed terminal must not stop the run.
    with suppress(OSError):
        sys.stderr.write(f"{text}\n")


def _family(snakemake: Snakemake) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        if snakemake.poll() is None:
            head = psutil.Process(snakemake.pid)
            return [head, *head.children(recursive=True)]
    return []


class Supervisor:
    """`log` holds Snakemake's output, unless the user sees it."""

    def __init__(
        self, run: StudyRun, errors: Path, log: Path | None, on_slurm: bool, stop_at_failure: bool
    ) -> None:
        self._run, self._log, self._on_slurm, self._stop_at_failure = run, log, on_slurm, stop_at_failure
        self._errors, self._entries_seen = errors, len(ledger.read(run))
        try:
            self._earlier_jobs = {seen.job_id for seen in slurm.rule_jobs(run.root)} if on_slurm else set()
        except slurm.SlurmError as error:
            raise CachecliffError(
                f"no cluster answers. Run on its login node, or leave out `--profile slurm`. {error}"
            ) from None
        self._asked_s = time.monotonic()
        self._lost_job = ""
        self._signals: list[int] = []

    def see_through(self, start: Callable[[], Snakemake]) -> None:
        # A signal is only noted, so that a second one, as `timeout` sends, cannot cut the stopping short.
        heeded = [one for one in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(one) != signal.SIG_IGN]
        before = {one: signal.signal(one, lambda number, _: self._signals.append(number)) for one in heeded}
        try:
            snakemake = start()
            try:
                self._wait(snakemake)
                # Taken first: jobs that are cut short below must not be blamed.
                failure = self._failure(snakemake.returncode) if snakemake.returncode != 0 else None
            finally:
                if snakemake.returncode != 0:
                    self._stop(snakemake)
        finally:
            for one, handler in before.items():
                signal.signal(one, handler)
        if self._signals:
            _say(f"\nInterrupted. {self._jobs_left() or 'No job is left running. Run again to go on.'}")
            sys.exit(128 + self._signals[0])
        if failure:
            raise type(failure)(f"{failure}\n{self._jobs_left()}".strip())

    def _wait(self, snakemake: Snakemake) -> None:
        """Until Snakemake ends, or there is a reason to end it."""
        while not self._signals:
            with suppress(subprocess.TimeoutExpired):
                snakemake.wait(_LOOK_EVERY_S)
                return
            if self._on_slurm:
                self._announce_submissions()
            if self._stop_at_failure:
                if time.monotonic() - self._asked_s > _ASK_SLURM_EVERY_S:
                    self._look_for_lost_job()
                if self._lost_job or errors_left(self._errors):
                    return

    def _announce_submissions(self) -> None:
        if (self._run.ledger / ledger.file_name(self._entries_seen + 1)).exists():
            entries = ledger.read(self._run)
            for entry in ledger.select(entries[self._entries_seen :], AttemptEntry, state="submitted"):
                _say(f"Slurm job {entry.job}: measure {entry.subject}, attempt {entry.attempt}")
            self._entries_seen = len(entries)

    def _look_for_lost_job(self) -> None:
        self._asked_s = time.monotonic()
        with suppress(slurm.SlurmError):
            for seen in slurm.rule_jobs(self._run.root):
                # A suspended rule resumes unharmed.
                harmless = seen.detail in (slurm.COMPLETED, slurm.SUSPENDED)
                if seen.job_id not in self._earlier_jobs and (seen.doomed or not seen.alive) and not harmless:
                    self._lost_job = f"Slurm job {seen.job_id} {seen.detail}"

    def _stop(self, snakemake: Snakemake) -> None:
        """End Snakemake, its steps and its rule jobs. Measurements go on: each has a session of its own."""
        family = _family(snakemake)
        if signal.SIGTERM in self._signals:
            # Snakemake answers SIGTERM by waiting for its jobs. A terminal's Ctrl-C reaches it by itself.
            snakemake.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            snakemake.wait(_WIND_DOWN_S)
        # Every write is whole or absent, and the next run clears Snakemake's lock.
        for process in [*family, *_family(snakemake)]:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == os.getsid(0):
                    process.kill()
        snakemake.wait()
        if self._on_slurm:
            with suppress(slurm.SlurmError):
                slurm.cancel_rule_jobs(self._run.root, wait=False)

    def _failure(self, exit_code: int | None) -> CachecliffError:
        left = errors_left(self._errors)
        if left:
            kind = InputError if any(e.exit_code == InputError.exit_code for e in left) else CachecliffError
            return kind("\nerror: ".join(dict.fromkeys(error.message for error in left)))
        if self._on_slurm and not self._signals:
            self._look_for_lost_job()
        if self._lost_job:
            return CachecliffError(
                f"{self._lost_job}. It ran a repeatable step, so run again. Its log is under "
                f"{self._run.root / 'logs' / 'slurm'}, and the step's under {self._run.logs}."
            )
        said = self._log.read_text(errors="replace").splitlines()[-_LAST_LINES:] if self._log else []
        tail = "".join(f"\n{textwrap.shorten(line, 300)}" for line in said)
        if exit_code == InputError.exit_code:
            return InputError(
                f"Snakemake refused its arguments. Check the profile, and what follows `--`.{tail}"
            )
        return CachecliffError(f"the run failed. Its logs are in {self._run.logs}.{tail}")

    def _jobs_left(self) -> str:
        try:
            return still_running(self._run)
        except CachecliffError:
            # A broken ledger is then the failure itself, and has been named.
            return ""


# Keys that say where this machine finds things and sends jobs. They do not change a result.
_MACHINE_KEYS = ("mirrors", "download", "cluster")
# With these the user has told Snakemake to go on past a failed job.
_GO_ON = ("-k", "--keep-going", "-T", "--retries", "--restart-times")
_STAGED_FILE = re.compile(rb"^work/([^/\n]+)/((results|receipts)/\1/|shards/|placed$)", re.MULTILINE)


def recorded_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _MACHINE_KEYS}


def stop_planning(error: CachecliffError) -> NoReturn:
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
