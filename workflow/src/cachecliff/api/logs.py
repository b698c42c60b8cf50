"""A log as the functions of the API take it: its paths, with the keywords that read them, or a `Trace`."""

from collections.abc import Collection
from typing import Any, TypeAlias

from cachecliff import settings
from cachecliff.errors import InputError
from cachecliff.settings import Keys
from cachecliff.traces import Trace, read_trace
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.read import Paths

Log: TypeAlias = "Paths | Trace"
READING: Collection[str] = (*ReadOptions.__dataclass_fields__, "progress")


def without_reading(keys: Keys) -> dict[str, object]:
    return {key: value for key, value in keys.items() if key not in READING}


def read_log(log: Log, keys: Keys, *records: type, lengths_only: bool = True) -> Trace:
    """If `records` are given, a key that neither they nor the reader know is refused."""
    if records:
        settings.refuse_unknown(without_reading(keys), *records)
    reading: dict[str, Any] = {
        key: value for key, value in keys.items() if key in READING and value is not None
    }
    if not isinstance(log, Trace):
        reading["lengths_only"] = lengths_only
        return read_trace(log, **reading)
    for key in sorted(reading.keys() - {"progress"}):
        raise InputError(
            f"`{key}` says how to read a log, and this one has been read. Give it to read_trace."
        )
    return log
