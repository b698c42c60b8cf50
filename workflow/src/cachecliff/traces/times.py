"""A log's times: which column holds them, what they mean in nanoseconds, and how coarse their clock is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from itertools import chain, filterfalse, islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import all_spelt, is_blank, shown, significant_digits
from cachecliff.traces.files.table import Column, IdLists, Place, Table, listed, plain
from cachecliff.traces.options import NANOSECONDS
from cachecliff.traces.ragged import Ints

Times = list[Any] | Ints
_MAX_SPAN_YEARS = 20
_SPREADSHEET_DAYS = (36_526, 73_050)  # From 2000 to 2100.
_UNIT_NAMES = {
    "days": "days",
    "h": "hours",
    "min": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "h": "hours hrs",
        "min": "min mins minutes",
        "s": "s sec secs seconds",
        "ms": "ms msec msecs milli millis milliseconds",
        "us": "us µs μs usec micro micros microseconds",
        "ns": "ns nsec nano nanos nanoseconds",
    }.items()
    for word in words.split()
}
UNIT_NS = NANOSECONDS | {"h": 3_600 * 10**9, "min": 60 * 10**9}
_ISO = r"20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_ONE_ZONE = ", all in one zone with no clock change"
_NUMBER = re.compile(r"\s*[-+]?(\d{1,30})(?:([.,])(\d*))?([eE][-+]?\d+)?\s*")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")
_COMPACT = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d([01]\d|2[0-3])([0-5]\d){1,2}")
_PAST_MICROSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")
_RESPELLINGS = {
    r"(?:GMT|UTC)(?=[-+]\d)": " ",  # dateutil reads GMT+1 the POSIX way, as an hour behind.
    r"^\[?(\d\d/[A-Za-z]{3}/\d{4}):([^]]*)\]?$": r"\1 \2",  # nginx and Apache
    " @ ": " ",  # Kibana
    r"( [-+]\d{4}) [A-Z]{3,5}( m=[-+\d.]+)?$": r"\1",  # Go
}
_USUAL = ", as is usual in this format (--time-unit changes it)"
_NO_CLOCK = "The log has no times, or none that were found (--column time=NAME names them)."
_NO_TIMES = "or ignore times with --column time="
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
_SECOND = 10**9
_CALENDAR_TICKS = (86_400 * _SECOND, 3_600 * _SECOND, 60 * _SECOND)
UNIX_2001_NS = 10**18
# A logger that samples a timer is a little early or late: Mooncake's ticks are 2,998 to 3,002 ms apart.
_JITTER = 0.02


def joined_cells(columns: Iterable[Times]) -> list[Any]:
    """The times of several tables, as they were written."""
    return [cell for column in columns for cell in listed(column)]


def resolve_times(
    columns: Sequence[Times], place: Place, usual_unit: str, unit: str | None, day_first: bool | None
) -> tuple[Ints | None, str, bool]:
    """The times, or None if no row has one, how they were read, and whether that rests on `usual_unit`."""
    # 20240317093000 is no Unix time in any unit.
    if unit is None and all(_COMPACT.fullmatch(str(cell)) for cell in chain(*columns)):
        columns = [[f"{text[:8]}T{text[8:]}" for text in map(str, chain(*columns))]]
    if all(isinstance(column, np.ndarray) for column in columns):
        times, note = _from_numbers(np.concatenate(columns), place, usual_unit, unit)
    else:
        cells = joined_cells(columns)
        blank = list(map(is_blank, cells))
        if all(blank):
            return None, _NO_CLOCK, False
        if any(blank):
            raise InputError(
                f"{place(blank.index(True))}: has no time, though other rows do. Add it, {_NO_TIMES}"
            )
        if parse_number(cells[0]) is None:
            times, note = _from_dates(cells, place, day_first)
        else:
            times, note = _from_numbers(_numbers(cells, place), place, usual_unit, unit)
    first, last = int(times.argmin()), int(times.argmax())
    span_s = (int(times[last]) - int(times[first])) / 1e9
    if span_s > _MAX_SPAN_YEARS * 365 * 86400:
        raise InputError(
            f"{place(last)}: is over {_MAX_SPAN_YEARS} years after {place(first)}, so the log mixes clocks "
            f"or has another unit. Correct the times, give --time-unit, {_NO_TIMES}"
        )
    span = timedelta(seconds=round(span_s)) if span_s >= 60 else f"{span_s:.3g} s"
    return times, f"{note} They span {span}.", _USUAL in note


def parse_number(cell: Any) -> int | float | None:
    if type(cell) in (int, float):
        return cell  # type: ignore[no-any-return]
    if match := _NUMBER.fullmatch(str(cell)):
        return float(match[0].replace(",", ".")) if match[2] or match[4] else int(match[0])
    return None


def _numbers(cells: list[Any], place: Place) -> NDArray[Any]:
    for pattern, kind in ((r"\d{1,18}", int), (r"\d{1,15}(?:\.\d*)?", float)):
        if all_spelt(cells, pattern):
            return np.fromiter(map(kind, cells), kind, len(cells))
    numbers = list(map(parse_number, cells))
    for row, number in enumerate(numbers):
        if number is None or not abs(number) < 2**63:
            raise InputError(
                f"{place(row)}: the time is {shown(cells[row])} but must be a number of at most 19 digits, "
                f"as on the first row. Correct it, {_NO_TIMES}"
            )
    _refuse_rounded(cells, numbers, place)
    commas = [row for row, cell in enumerate(cells) if isinstance(cell, str) and "," in cell]
    if commas and all(re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", cells[row]) for row in commas):
        raise InputError(
            f"{place(commas[0])}: the comma in the time {shown(cells[commas[0]])} may mark thousands or "
            "decimals. Save the times without it."
        )
    return np.array(numbers)


def _refuse_rounded(cells: list[Any], numbers: list[Any], place: Place) -> None:
    """A time in a spreadsheet's scientific notation is whole only if it still shows its seconds."""
    digits = max(map(significant_digits, cells))
    short = [
        row
        for row, cell in enumerate(cells)
        if digits and significant_digits(cell) and numbers[row] >= 10**digits
    ]
    is_unix = bool(short) and numbers[short[0]] >= 1e9
    if (digits < 10 and is_unix) or (not is_unix and len({numbers[row] for row in short}) < len(short)):
        raise _rounded(place(short[0]), f"the time {shown(cells[short[0]])} has lost its last digits")


def _rounded(place: str, sign: str) -> InputError:
    return InputError(
        f"{place}: {sign}, because a spreadsheet rounded the times. Use the log as it was exported, or import "
        "the column as text before you save it."
    )


def may_be_spreadsheet_dates(numbers: NDArray[Any]) -> bool:
    first, last = _SPREADSHEET_DAYS
    return bool(first <= numbers.min() and numbers.max() < last and (numbers % 1).any())


def _from_numbers(numbers: NDArray[Any], place: Place, usual_unit: str, unit: str | None) -> tuple[Ints, str]:
    if unit is None and may_be_spreadsheet_dates(numbers):
        raise InputError(
            f"{place(0)}: the time {numbers[0]} may be a spreadsheet's date. Give --time-unit days if it "
            "is, or else s or ms."
        )
    # From 2001 to 2103, a Unix time shows its unit by its size.
    is_unix = unit is None and numbers.min() >= 1e9
    fits = {
        name: (numbers >= 1e18 / ns) & (numbers < 4.2e18 / ns) for name, ns in NANOSECONDS.items() if is_unix
    }
    scale: Any = sum(fits[name] * NANOSECONDS[name] for name in fits)
    if np.all(scale):
        names = " and ".join(_UNIT_NAMES[name] for name in fits if fits[name].any())
        note = f"Times were read as Unix {names}, by their size."
        # No clock ticks every 1,000 s. These are times such as 1.73615E+12, written out in full again.
        if not (numbers % (10**12 // scale)).any() and 1 < len(np.unique(numbers)) <= len(numbers) / 2:
            raise _rounded(place(0), "the times all end in zeros")
    else:
        scale, name = UNIT_NS[unit or usual_unit], _UNIT_NAMES[unit or usual_unit]
        why = "" if unit else _USUAL
        note = f"Times were read as {name}{why}."
        for row in (int(numbers.argmax()), int(numbers.argmin())):
            if abs(numbers[row].item()) * scale > 9e18:
                raise InputError(
                    f"{place(row)}: the time {numbers[row]} is too large for {name}. Give its unit with "
                    "--time-unit s, ms, us or ns."
                )
    if numbers.dtype == np.int64:
        return numbers * scale, note
    whole = numbers.astype(np.int64)
    return whole * scale + np.rint((numbers - whole) * scale).astype(np.int64), note


def _from_dates(cells: list[Any], place: Place, day_first: bool | None) -> tuple[Ints, str]:
    for zone in ("Z", "+00:00", ""):
        if all_spelt(cells[:1], _ISO + re.escape(zone)) and all_spelt(cells, _ISO + re.escape(zone)):
            with suppress(ValueError):  # A day that does not exist is named below.
                moments = np.array([cell.removesuffix(zone) for cell in cells], "datetime64[ns]")
                return moments.view(np.int64), f"Times were read as dates{'' if zone else _ONE_ZONE}."
    texts = [cell.isoformat() if isinstance(cell, date) else str(cell).strip() for cell in cells]
    spelt = {row: match for row, text in enumerate(texts) if (match := _DAY_AND_MONTH.search(text))}
    day_first = _settle_day_first(spelt, place, day_first)
    times = np.empty(len(texts), np.int64)
    zoned = None
    for row, text in enumerate(texts):
        moment = parse_date(text, day_first and row in spelt)
        if re.fullmatch(r"\d\d:\d\d[.,]\d", text):
            raise _rounded(place(row), f"the time {shown(text)} has lost its day and hour")
        if moment is None:
            raise InputError(
                f"{place(row)}: the time is {shown(cells[row])} but must be a date, with an offset if it "
                f"has a zone, such as 2024-03-17T09:30:00+01:00. Correct it, {_NO_TIMES}"
            )
        if zoned not in (None, zoned := moment.tzinfo is not None):
            raise InputError(
                f"{place(row)}: some times have a zone and some do not. Give all or none of them one."
            )
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        finer = _PAST_MICROSECONDS.search(text)
        times[row] = since // timedelta(microseconds=1) * 1000 + (int(finer[1].ljust(3, "0")) if finer else 0)
    order = f", {'day' if day_first else 'month'} first" if spelt else ""
    return times, f"Times were read as dates{order}{'' if zoned else _ONE_ZONE}."


def _settle_day_first(spelt: dict[int, re.Match[str]], place: Place, day_first: bool | None) -> bool:
    if day_first is None:
        # Nobody writes the month first with dots.
        shows_day = any(int(match[1]) > 12 or match[2] == "." for match in spelt.values())
        shows_month = any(int(match[3]) > 12 for match in spelt.values())
        # Within a single day, either reading gives the same order and the same gaps.
        if not (shows_day or shows_month) and len({match[0] for match in spelt.values()}) > 1:
            for row in (row for row, match in spelt.items() if int(match[1]) != int(match[3])):
                raise InputError(
                    f"{place(row)}: {spelt[row][0]} may have the day or the month first, and no row settles "
                    "it. Say which with --day-first or --month-first."
                )
        day_first = shows_day
    for row, match in spelt.items():
        if int(match[3 if day_first else 1]) > 12:
            raise InputError(
                f"{place(row)}: {match[0]} cannot have the {'day' if day_first else 'month'} first, as the "
                "log's other dates or the flag say. Write all dates one way."
            )
    return day_first


def parse_date(text: str, day_first: bool) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        for spelling, usual in _RESPELLINGS.items():
            text = re.sub(spelling, usual, text)
        try:
            # The year 1 marks a time with no date.
            moment = parser.parse(text, default=datetime(1, 1, 1), dayfirst=day_first, tzinfos=_zone)
        except (ValueError, OverflowError):
            return None
    return moment if 1900 < moment.year < 2200 else None


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError("a zone's abbreviation, such as CST, does not fix its offset")
    return offset_s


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
    usual = _kind_of_column(table.column("time"), named) if named else None
    doubtful = usual == "number" and plain(named or "") in map(plain, _MAY_BE_A_DURATION)
    if usual not in (None, "day", "hour") and not doubtful:
        return None
    found: dict[Kind | None, list[str]] = {"moment": [], "day": [], "hour": []}
    for name in _names(table):
        found.setdefault(_kind_of_column(table.named(name), name), []).append(name)
    arrivals = [name for name in found.get("number", []) if name != named and _is_arrival(name)]
    if not found["moment"]:
        found["moment"] = [name for name in arrivals if "arriv" in name.lower()] or arrivals
    # One time may stand in two places, such as an object's key that is also offered as a column.
    distinct = {str(_sample(table.named(name))): name for name in reversed(found["moment"])}
    found["moment"] = [name for name in found["moment"] if name in distinct.values()]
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


def _sample(column: Column) -> list[Any]:
    if isinstance(column, IdLists):
        return []
    cells = column if isinstance(column, list) else column[:_SAMPLE].tolist()
    return list(islice(filterfalse(is_blank, cells), _SAMPLE))


def _names(table: Table) -> Iterator[str]:
    """Columns and the keys of objects in them. A long name could be prose, which no message may show."""
    for name, *_ in table.names.values():
        objects = [cell for cell in _sample(table.named(name))[:1] if isinstance(cell, dict)]
        names = [f"{name}.{key}" for key in objects[0]] if objects else [name]
        yield from (each for each in names if len(each) <= 60)


def _kind_of_column(column: Column, name: str) -> Kind | None:
    cells = _sample(column)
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


def find_tick_ns(times_ns: Ints, conversations: Ints | None) -> int:
    """The tick that explains the ties, or 0 if there are none or the clock is too fine to have made them."""
    instants, counts = np.unique(times_ns, return_counts=True)
    tied = int((counts[1:] > 1).sum())
    if not tied or _start_together(times_ns, conversations):
        return 0
    gaps = np.diff(instants)
    # Evenly spaced requests also fit a grid. Only ties all along the log show that the grid is the clock's.
    if tied >= max(3, len(instants) / 5):
        step = int(np.median(gaps[gaps < 1.5 * gaps.min()]))
        off_grid = np.abs(gaps / step - np.rint(gaps / step))
        if step >= _SECOND // 10 and np.mean(off_grid <= _JITTER) >= 0.95:
            return step
    usual = (*(_CALENDAR_TICKS if instants[0] >= UNIX_2001_NS else ()), _SECOND)
    return next((tick for tick in usual if not (instants % tick).any()), 0)


def _start_together(times_ns: Ints, conversations: Ints | None) -> bool:
    """Sessions that are each timed from their own start tie by design."""
    if conversations is None or times_ns.min() != 0:
        return False
    return 1 < len(np.unique(conversations[times_ns == 0])) == len(np.unique(conversations))


def spread_s(times_ns: Ints, tick_ns: int) -> NDArray[np.float64]:
    """Seconds since the first request, with each tie's requests evenly over its tick in the order given."""
    order = np.argsort(times_ns, kind="stable")
    instants, firsts, counts = np.unique(times_ns[order], return_index=True, return_counts=True)
    widths = np.minimum(np.diff(instants, append=instants[-1] + tick_ns), tick_ns)
    ranks = np.arange(len(order)) - np.repeat(firsts, counts)
    spread = np.empty(len(order))
    spread[order] = (times_ns[order] - instants[0] + ranks * np.repeat(widths / counts, counts)) / 1e9
    return spread
