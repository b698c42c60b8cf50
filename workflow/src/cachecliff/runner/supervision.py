"""Watch a running Snakemake, and stop it promptly on Ctrl-C, on SIGTERM or when a cluster job has failed.

Left alone, Snakemake reports a failure only after every other job has ended, which in a GPU queue can be days,
and its Slurm plugin waits for ever on a job that was pre-empted or can never start.
"""

import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from cachecliff.errors import CachecliffError, InputError
from cachecliff.receipts import ledger
from cachecliff.receipts.entries import AttemptEntry
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.dispatch import rule_jobs, slurm
from cachecliff.runner.dispatch.status import still_running
from cachecliff.runner.step import errors_left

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
            self._earlier_jobs = {seen.job_id for seen in rule_jobs.find(run.root)} if on_slurm else set()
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
            for seen in rule_jobs.find(self._run.root):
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
                rule_jobs.cancel(self._run.root, wait=False)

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
