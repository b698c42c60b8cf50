"""Which column tells a request's time, where its name alone would miss it or mislead."""

import re
from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import Any, Literal

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.cells import is_blank
from cachecliff.traces.columns import IdLists, plain
from cachecliff.traces.table import Table
from cachecliff.traces.times import UNIT_WORDS, may_be_spreadsheet_dates, parse_date, parse_number

Kind = Literal["moment", "day", "hour", "number", "other"]
_SAMPLE = 20
_MAY_BE_A_DURATION = ("t", "time", "time_s", "time_ms", "request_time")
_NAMED_LIKE_A_TIME = re.compile(r"(?i:time|date|created|stamp|[\W_](at|ts)$)|At$")
_HOUR = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?", re.IGNORECASE)
# What is left of a clock's name without its unit, where its values are too small to show that it is one.
_ARRIVAL = re.compile(
    r"(request|relative)?(arriv(al|ed?)|start(ed)?|sen[dt]|submit(ted)?|received|issued?|created"
    r"|recv|(en)?queued?|dispatch(ed)?|begin|timestamp|ts|time|t)"
    r"(time|timestamp|at|ts|offset|sincestart)?|offset"
)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def unit_in(name: str) -> str:
    """The unit that a name such as `arrival_ms`, `Sent (s)` or `startTimeUnixNano` states, or ""."""
    words = _words(name.rpartition(".")[2] or name)
    stated = [word for word in words if len(word) > 1] + words[1:][-1:]
    return next((UNIT_WORDS[word] for word in reversed(stated) if word in UNIT_WORDS), "")


def _is_arrival(name: str) -> bool:
    stem = "".join(word for word in _words(name) if word not in (*UNIT_WORDS, "unix", "epoch", "in"))
    return bool(_ARRIVAL.fullmatch(stem)) and bool(unit_in(name) or "arriv" in stem)


def find_clock(table: Table) -> str | None:
    """A name for `--column time=`, or None to go by the usual names."""
    named = table.name_of("time")
    usual = _kind_of_column(table, named) if named else None
    doubtful = usual == "number" and plain(named or "") in map(plain, _MAY_BE_A_DURATION)
    if usual not in (None, "day", "hour") and not doubtful:
        return None
    found: dict[Kind | None, list[str]] = {"moment": [], "day": [], "hour": []}
    for name in _names(table):
        found.setdefault(_kind_of_column(table, name), []).append(name)
    arrivals = [name for name in found.get("number", []) if name != named and _is_arrival(name)]
    if not found["moment"]:
        found["moment"] = [name for name in arrivals if "arriv" in name.lower()] or arrivals
    # One time may stand in two places, such as an object's key that is also offered as a column.
    found["moment"] = list({str(_sample(table, name)): name for name in reversed(found["moment"])}.values())[
        ::-1
    ]
    rivals = [*([named] if named and doubtful else []), *found["moment"]]
    if len(rivals) > 1:
        raise InputError(
            f"{table.place(0)}: a request's time may be in {' or in '.join(rivals[:5])}. Say which with "
            "--column time=NAME, or ignore times with --column time="
        )
    if found["moment"]:
        return found["moment"][0]
    if not doubtful and len(found["day"]) == len(found["hour"]) == 1:
        return f"{found['day'][0]}+{found['hour'][0]}"
    return None


def _sample(table: Table, name: str) -> list[Any]:
    column = table.named(name)
    if isinstance(column, IdLists):
        return []
    cells = column if isinstance(column, list) else column[:_SAMPLE].tolist()
    return list(islice(filterfalse(is_blank, cells), _SAMPLE))


def _names(table: Table) -> Iterator[str]:
    """Columns and the keys of objects in them. A long name could be prose, which no message may show."""
    for name, *_ in table.names.values():
        objects = [cell for cell in _sample(table, name)[:1] if isinstance(cell, dict)]
        names = [f"{name}.{key}" for key in objects[0]] if objects else [name]
        yield from (each for each in names if len(each) <= 60)


def _kind_of_column(table: Table, name: str) -> Kind | None:
    cells = _sample(table, name)
    kinds = set(map(_kind, cells))
    if kinds == {"number"} and _NAMED_LIKE_A_TIME.search(name):
        numbers = np.array([parse_number(cell) for cell in cells], object)
        # From 2014 to 2039, in any unit. A wider range would take a duration in nanoseconds for a date.
        is_unix = any(
            1.4 * unit <= numbers.min() and numbers.max() < 2.2 * unit for unit in (1e9, 1e12, 1e15, 1e18)
        )
        return "moment" if is_unix or may_be_spreadsheet_dates(numbers) else "number"
    # A spreadsheet writes midnight as the day alone.
    kinds -= {"day"} if "moment" in kinds else set()
    return "other" if len(kinds) > 1 else next(iter(kinds), None)


def _kind(cell: Any) -> Kind:
    if parse_number(cell) is not None:
        return "number"
    text = "" if isinstance(cell, list | dict) else str(cell).strip()
    if _HOUR.fullmatch(text):
        return "hour"
    if len(text) > 80 or len(re.findall(r"\d+", text)) < 2 or parse_date(text, False) is None:
        return "other"
    return "moment" if ":" in text else "day"
