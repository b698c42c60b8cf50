"""Inside Snakemake, as its logger plug-in: a line for each finished step, and the cause of a refused target."""

import logging
import os
import re
from contextlib import suppress

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from cachecliff.errors import InputError
from cachecliff.runner.step import PROGRESS_FD, leave_error

_NO_SUCH_TARGET = ("MissingRuleException", "UnknownRuleException", "InputFunctionException")


class LogHandler(LogHandlerBase):
    writes_to_stream = writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    def __post_init__(self) -> None:
        self._rules: dict[int, str] = {}
        self._finished = ""

    def emit(self, record: logging.LogRecord) -> None:
        given, text = vars(record), record.getMessage()
        event = given.get("event")
        # A closed terminal or a full disk must not stop the run.
        with suppress(OSError):
            if event == LogEvent.JOB_INFO:
                self._rules[given["jobid"]] = given["rule_name"]
            elif event == LogEvent.JOB_FINISHED:
                self._finished = self._rules.get(given["job_id"], "")
            elif event == LogEvent.PROGRESS:
                _say(f"[{given['done']}/{given['total']}] {self._finished}")
            elif given.get("exception") in _NO_SUCH_TARGET and PROGRESS_FD not in os.environ:
                cause = (
                    "Snakemake has no rule for a target. Check what follows `--`: `-- --list-rules` helps."
                )
                leave_error(InputError(cause))
            # The last three have no event of their own.
            elif job := re.match(r"Job (\d+) has been submitted with SLURM jobid (\d+)", text):
                _say(f"Slurm job {job[2]}: {self._rules.get(int(job[1]), 'a rule')}")
            elif text.startswith(("Nothing to be done", "Creating conda")):
                _say(text)


def _say(text: str) -> None:
    if PROGRESS_FD in os.environ:
        os.write(int(os.environ[PROGRESS_FD]), f"{text}\n".encode())
