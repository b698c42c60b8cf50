"""From files to a Trace: bytes, then tables, then a format's requests, then chained blocks."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from cachecliff.errors import InputError, unknown_name
from cachecliff.settings import as_flags
from cachecliff.traces import converted
from cachecliff.traces.formats import FORMATS
from cachecliff.traces.formats.lengths import time_by_delays
from cachecliff.traces.formats.usage import check_against_file
from cachecliff.traces.gathered import Gathered
from cachecliff.traces.gathered import Progress as Progress
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.ragged import dense
from cachecliff.traces.rejections import finish_with_rejected
from cachecliff.traces.repeats import drop_totals, merge_repeated_rows
from cachecliff.traces.requests import Log, LogFormat, Reading, Requests
from cachecliff.traces.times import Times, resolve_times
from cachecliff.traces.trace import Flags, Trace

if TYPE_CHECKING:
    import pandas

Paths: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | pandas.DataFrame"

_UNLIKELY_RATE, _IMPOSSIBLE_RATE = 200, 5_000  # Requests a second.
_FORMATS_WITH_IDS = {
    "turn": ["mooncake", "tokens", "openai", "prompts", "lengths"],
    "start": ["mooncake"],
    "separate": ["mooncake", "bailian", "lmcache"],
}


def read_trace(paths: Paths, *, progress: Progress | None = None, **options: Any) -> Trace:
    """Read files, folders, `-` (standard input) or a DataFrame as one log, in time order.

    `options` are ReadOptions.
    """
    trace = as_trace(read_log(paths, ReadOptions.of(**options), progress))
    return replace(
        trace, arguments=(*(list(map(str, as_paths(paths))) or ["LOG"]), *as_flags(options, ReadOptions))
    )


def as_trace(log: Log) -> Trace:
    requests, reading = log.requests, log.reading
    rows = np.arange(len(requests.counts))
    named, known = requests.conversations != 0, requests.output_tokens >= 0
    extras, replies = requests.extras, requests.extra("replies")

    def flags(name: str) -> Flags | None:
        return extras[name] > 0 if name in extras and extras[name].any() else None

    return Trace(
        tree=requests.tree(reading),
        block_tokens=reading.block_tokens,
        partial_blocks=reading.partial_blocks,
        prompt_tokens=requests.prompt_tokens,
        file_positions=rows,
        output_tokens=-(-np.maximum(requests.output_tokens, 0) // replies) if known.any() else None,
        times_ns=reading.times_ns,
        conversations=dense(np.where(named, requests.conversations, -1 - rows)) if named.any() else None,
        format=log.format,
        evidence=reading.evidence,
        sources=log.sources,
        assumptions=log.assumptions,
        warnings=(*reading.assumptions(only_warnings=True), *reading.private_warnings),
        rows=extras.get("row"),
        rejected=flags("rejected"),
        retries=flags("retry"),
        blank_outputs=~known if known.any() and not known.all() else None,
        replies=replies if (replies > 1).any() else None,
        max_tokens=extras.get("max_tokens"),
        time_unit_guessed=reading.time_unit_guessed,
        left_out=tuple((+reading.left_out).items()),
        think_s=requests.extras.get("think_s"),
        durations_s=requests.extras.get("durations_s"),
    ).in_time_order()


def as_paths(paths: Paths) -> list[Path]:
    """A DataFrame has none."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [] if is_frame(paths) else [Path(cast(str, path)) for path in paths]


def is_frame(paths: object) -> "TypeGuard[pandas.DataFrame]":
    """Without importing pandas, which would double the time to start."""
    return "pandas" in sys.modules and isinstance(paths, sys.modules["pandas"].DataFrame)


def read_log(
    paths: Paths,
    options: ReadOptions,
    progress: Progress | None = None,
    *,
    detail: bool = False,
    by: str | None = None,
    gathering: Callable[[Reading], Gathered] = Gathered,
) -> Log:
    if options.format not in (None, *FORMATS):
        raise unknown_name("format", options.format or "", FORMATS)
    reading = Reading(options, detail, by)
    gathered = gathering(reading)
    if is_frame(paths):
        gathered.add_frame(paths)
    else:
        gathered.add_files(as_paths(paths), progress)
    if not gathered.format:
        raise InputError(
            f"{gathered.sources[0].name}: every request was turned away, and none shows its prompt."
        )
    if gathered.format not in _FORMATS_WITH_IDS.get(options.ids or "", [gathered.format]):
        raise InputError(
            f"--ids {options.ids} has no meaning for a log in the {gathered.format} format. Leave it out."
        )
    requests, times = gathered.requests(), [part.times for part in gathered.parts]
    if gathered.format == converted.NAME:
        if by == "file":
            requests.extras["group"] = np.array([each.name for each in gathered.sources], object)[
                requests.extras["file"]
            ]
        elif by:
            raise InputError(
                f"a converted trace has no column {by!r} to group by. Use the log that it came from."
            )
        converted.finish_converted(requests, times, gathered.sources, reading)
    else:
        reading.refuse_unseen()
        format = FORMATS[gathered.format]
        _settle_times(requests, drop_totals(requests, times, reading), format, reading)
        merge_repeated_rows(requests, reading)
        finish_with_rejected(requests, reading, format.finish)
        check_against_file(requests, reading)
    if len(reading.models) > 1:
        reading.note(
            "Models in the log: {}. They share the cache but no block (--column model= merges them).",
            len(reading.models),
        )
    counts = np.bincount(requests.extras["file"], minlength=len(gathered.sources)).tolist()
    sources = tuple(
        replace(each, requests=count) for each, count in zip(gathered.sources, counts, strict=True)
    )
    return Log(gathered.format, requests, reading, sources)


def _settle_times(requests: Requests, times: list[Times], format: LogFormat, reading: Reading) -> None:
    options = reading.options
    waits_ns: Any = 0
    if reading.has_delays:
        times, waits_ns = time_by_delays(requests, times, reading)
    unit = options.time_unit or reading.named_time_unit or None
    usual_unit = reading.usual_time_unit or format.time_unit or "s"
    times_ns, how, is_usual = resolve_times(times, requests.place, usual_unit, unit, options.day_first)
    if is_usual and times_ns is not None and (span_s := int(np.ptp(times_ns)) / 1e9):
        rate = (len(times_ns) - 1) / span_s
        if format.name == "mooncake":
            # Fractions that come so fast are more likely of seconds.
            is_fast = bool((times_ns % 10**6).any()) and rate > _UNLIKELY_RATE
            reading.time_unit_guessed = is_fast or not reading.usual_time_unit
        elif not (reading.usual_time_unit or format.time_unit):
            # Seconds are the only unit left if milliseconds would make more requests than any service has.
            reading.time_unit_guessed = 1000 * rate < _IMPOSSIBLE_RATE
    reading.times_ns = times_ns + waits_ns if times_ns is not None and reading.has_delays else times_ns
    reading.note(how)
