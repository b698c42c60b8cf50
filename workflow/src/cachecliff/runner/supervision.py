"""Watch a running Snakemake: show progress, and stop it promptly on Ctrl-C or when a cluster job has failed.

Left alone, Snakemake reports a failure only after every other job has ended, which in a GPU queue can be days,
and its Slurm plugin waits for ever on a job that was pre-empted or can never start.
"""

import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import read_json
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import Run
from cachecliff.runner.dispatch import rule_jobs, slurm
from cachecliff.runner.dispatch.status import still_running

_LOOK_EVERY_S = 2
_ASK_SLURM_EVERY_S = 15
_WIND_DOWN_S = 3


def _say(text: str) -> None:
    # One write, so that two threads' lines do not mix. A closed terminal must not stop the run.
    with suppress(OSError):
        sys.stderr.write(f"{text}\n")


class Supervisor:
    def __init__(self, run: Run, on_slurm: bool, stop_at_failure: bool) -> None:
        self._run, self._on_slurm, self._stop_at_failure = run, on_slurm, stop_at_failure
        self._last_lines: deque[str] = deque(maxlen=30)
        self._entries_seen = len(ledger.read(run))
        try:
            self._earlier_jobs = {seen.job_id for seen in rule_jobs.find(run.root)} if on_slurm else set()
        except slurm.SlurmError as error:
            raise CachecliffError(
                f"no cluster answers. Run on its login node, or leave out `--profile slurm`. {error}"
            ) from None
        self._asked_s = time.monotonic()
        self._lost_job = ""

    def see_through(self, snakemake: "subprocess.Popen[str]") -> None:
        reader = threading.Thread(target=self._read, args=[snakemake.stdout], daemon=True)
        reader.start()
        try:
            succeeded = self._wait(snakemake)
        except KeyboardInterrupt:
            self._stop(snakemake)
            _say(
                f"\nInterrupted. {still_running(self._run) or 'No job is left running. Run again to go on.'}"
            )
            raise
        if not succeeded:
            # Taken first: jobs that are cut short below must not be blamed.
            left = self._errors_left()
            if self._on_slurm:
                self._look_for_lost_job()
            self._stop(snakemake)
        reader.join(_WIND_DOWN_S)
        if not succeeded:
            raise self._failure(left, snakemake.returncode)

    def _wait(self, snakemake: "subprocess.Popen[str]") -> bool:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return snakemake.wait(_LOOK_EVERY_S if self._on_slurm else None) == 0
            self._announce_submissions()
            if self._stop_at_failure:
                if time.monotonic() - self._asked_s > _ASK_SLURM_EVERY_S:
                    self._look_for_lost_job()
                if self._lost_job or self._errors_left():
                    return False

    def _read(self, output: Iterable[str] | None) -> None:
        """Keep Snakemake's output in a log, and show a line per finished step."""
        if output is None:
            return
        rule = ""
        for number, line in enumerate(output):
            # Even with a full disk the pipe must be emptied, or Snakemake would block on it.
            with suppress(OSError):
                self._run.logs.mkdir(parents=True, exist_ok=True)
                with (self._run.logs / "snakemake.log").open("a" if number else "w") as log:
                    log.write(line)
            self._last_lines.append(textwrap.shorten(line, 300))
            if finished := re.match(r"Finished jobid: \d+ \(Rule: (\w+)", line):
                rule = finished[1]
            elif steps := re.match(r"(\d+) of (\d+) steps", line):
                _say(f"[{steps[1]}/{steps[2]}] {rule}")
            elif job := re.match(r"Job \d+ has been submitted with SLURM jobid (\d+) .*/rule_(\w+)/", line):
                _say(f"Slurm job {job[1]}: {job[2]}")
            elif re.match(r"Nothing to be done|Creating conda", line):
                _say(line.rstrip())

    def _announce_submissions(self) -> None:
        entries = ledger.read(self._run)
        for entry in ledger.select(entries[self._entries_seen :], "attempt", state="submitted"):
            _say(f"Slurm job {entry['job']}: measure {entry['subject']}, attempt {entry['attempt']}")
        self._entries_seen = len(entries)

    def _look_for_lost_job(self) -> None:
        self._asked_s = time.monotonic()
        with suppress(slurm.SlurmError):
            for seen in rule_jobs.find(self._run.root):
                # A suspended rule resumes unharmed.
                harmless = seen.detail in (slurm.COMPLETED, slurm.SUSPENDED)
                if seen.job_id not in self._earlier_jobs and (seen.doomed or not seen.alive) and not harmless:
                    self._lost_job = f"Slurm job {seen.job_id} {seen.detail}"

    def _errors_left(self) -> list[dict[str, str | int]]:
        return [read_json(path) for path in sorted((self._run.work / "errors").glob("*.json"))]

    def _stop(self, snakemake: "subprocess.Popen[str]") -> None:
        """End Snakemake, its steps and its rule jobs. Measurements go on: each has a session of its own."""
        try:
            # A terminal's Ctrl-C has reached it too, and it may end by itself.
            snakemake.wait(_WIND_DOWN_S)
        except subprocess.TimeoutExpired:
            import psutil

            # Every write is whole or absent, and the next run clears Snakemake's lock.
            for pid in [
                snakemake.pid,
                *(p.pid for p in psutil.Process(snakemake.pid).children(recursive=True)),
            ]:
                with suppress(ProcessLookupError):
                    if os.getsid(pid) == os.getsid(0):
                        os.kill(pid, signal.SIGKILL)
            snakemake.wait()
        if self._on_slurm:
            with suppress(slurm.SlurmError):
                rule_jobs.cancel(self._run.root, wait=False)

    def _failure(self, left: list[dict[str, str | int]], exit_code: int) -> CachecliffError:
        kind = InputError if any(e["exit_code"] == InputError.exit_code for e in left) else CachecliffError
        if left:
            message = "\nerror: ".join(dict.fromkeys(str(error["message"]) for error in left))
        elif self._lost_job:
            message = (
                f"{self._lost_job}. It ran a repeatable step, so run again. Its log is under "
                f"{self._run.root / 'logs' / 'slurm'}, and the step's under {self._run.logs}."
            )
        elif exit_code == InputError.exit_code:
            kind = InputError
            message = "\n".join(
                [
                    "Snakemake refused its arguments. Check the profile, and what follows `--`.",
                    *self._last_lines,
                ]
            )
        else:
            message = "\n".join([f"the run failed. Its logs are in {self._run.logs}.", *self._last_lines])
        return kind("\n".join([message, self._jobs_left()]).strip())

    def _jobs_left(self) -> str:
        try:
            return still_running(self._run)
        except CachecliffError:
            # A broken ledger is then the failure itself, and has been named.
            return ""
