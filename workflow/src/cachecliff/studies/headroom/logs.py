"""The request logs of a trace or a scenario in the config. The rules import this, so it loads little."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachecliff.errors import InputError
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.home import find_file

if TYPE_CHECKING:
    from cachecliff.traces import Trace


def log_files(entry: dict[str, Any], source: Callable[[str], list[str]], run: StudyRun) -> list[str]:
    """The logs that a job reads, found while the jobs are planned."""
    if "logs" not in entry:
        return source(entry["source"]) if "source" in entry else []
    from cachecliff.runner.launch import stop_planning
    from cachecliff.traces.files.streams import list_files

    try:
        paths = list(map(find_file, entry["logs"]))
        for path in paths:
            if run.logs.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"{path}: the study writes its own logs in this folder. "
                    "Move your request logs to another, such as traffic/, or name each file."
                )
        return list(map(str, list_files(paths)))
    except InputError as error:
        stop_planning(run, error)


def read_logs(logs: list[Path], options: dict[str, Any]) -> "Trace":
    """With no folder in it: where a file lies differs between machines, and equal inputs must give equal bytes."""
    from cachecliff.traces import read_trace

    trace = read_trace(logs, **options)
    assumptions = trace.assumptions
    for path in logs:
        assumptions = tuple(note.replace(str(path), path.name) for note in assumptions)
    sources = tuple(replace(source, name=Path(source.name).name) for source in trace.sources)
    return replace(trace, sources=sources, assumptions=assumptions)
