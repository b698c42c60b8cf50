"""From files to a Trace: bytes, then tables, then a format's requests, then chained blocks."""

import os
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff.errors import InputError, unknown_name
from cachecliff.traces import converted
from cachecliff.traces.chain import chain
from cachecliff.traces.column_tables import csv_tables, parquet_tables
from cachecliff.traces.formats import FORMATS
from cachecliff.traces.json_tables import json_tables
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.ragged import dense, gather, offsets_of
from cachecliff.traces.recognise import recognised
from cachecliff.traces.requests import Reading, Requests, refuse_too_many
from cachecliff.traces.streams import Stream, list_files, open_stream
from cachecliff.traces.table import Table
from cachecliff.traces.times import resolve_times
from cachecliff.traces.trace import SourceFile, Trace

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[int, int, int], None]
"""Called with the bytes read, the bytes in all (0 for a pipe) and the requests so far."""


@dataclass(frozen=True)
class Log:
    """A log that has been read and checked, before its ids are chained."""

    format: str
    requests: Requests
    reading: Reading
    sources: tuple[SourceFile, ...]


def read_trace(paths: Paths, *, progress: Progress | None = None, **options: Any) -> Trace:
    """Read files, folders or `-` (standard input) as one log, in time order. `options` are ReadOptions."""
    return as_trace(read_log(paths, ReadOptions(**options), progress))


def as_trace(log: Log) -> Trace:
    """Uses up the log's ids."""
    requests, reading = log.requests, log.reading
    blocks, block_count = chain(requests.ids, requests.counts, requests.scopes)
    requests.ids = requests.ids[:0].copy()  # The largest array of all, and no longer needed.
    counts = requests.counts - requests.generated_counts
    generated_offsets = generated_blocks = None
    if reading.options.cache_generated:
        starts = offsets_of(requests.counts)[:-1]
        generated_offsets = offsets_of(requests.generated_counts)
        generated_blocks = gather(blocks, starts + counts, requests.generated_counts)
        blocks = gather(blocks, starts, counts)
    rows = np.arange(len(counts))
    named, known = requests.conversations != 0, requests.output_tokens >= 0
    unknown = [f"Requests with no output length, which is taken as 0: {(~known).sum():,}."]
    return Trace(
        offsets=offsets_of(counts),
        blocks=blocks,
        block_count=block_count,
        block_tokens=reading.block_tokens,
        partial_blocks=reading.partial_blocks,
        prompt_tokens=requests.prompt_tokens,
        file_positions=rows,
        output_tokens=np.maximum(requests.output_tokens, 0) if known.any() else None,
        times_ns=reading.times_ns,
        conversations=dense(np.where(named, requests.conversations, -1 - rows)) if named.any() else None,
        generated_offsets=generated_offsets,
        generated_blocks=generated_blocks,
        format=log.format,
        evidence=reading.evidence,
        sources=log.sources,
        assumptions=(
            *reading.assumptions(),
            *(unknown if known.any() and not known.all() else ()),
            *reading.private_notes,
        ),
        think_s=requests.extras.get("think_s"),
        durations_s=requests.extras.get("durations_s"),
    ).in_time_order()


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def read_log(
    paths: Paths,
    options: ReadOptions,
    progress: Progress | None = None,
    *,
    detail: bool = False,
    by: str | None = None,
) -> Log:
    if options.format not in (None, *FORMATS):
        raise unknown_name("format", options.format or "", FORMATS)
    reading = Reading(options, detail, by)
    files, strays = list_files(as_paths(paths))
    if strays:
        names = ", ".join(map(str, strays[:5])) + (f" and {len(strays) - 5} more" if strays[5:] else "")
        reading.private_notes.append(f"Not read, being empty or not named like a log: {names}.")
    total_bytes = sum(file.stat().st_size for file in files if file.is_file())
    log_format = ""
    parts: list[Requests] = []
    sources: list[SourceFile] = []
    ids = bytearray()
    done_bytes = rows = 0
    for file in files:
        rows_before = rows
        with open_stream(file) as stream:
            for format, part in _read_stream(stream, reading):
                log_format = log_format or format
                if format != log_format:
                    raise InputError(
                        f"{stream.name}: is in the {format} format, but {files[0]} is in the {log_format} "
                        "format. Their blocks cannot be compared: read them apart."
                    )
                # One growing buffer, because joining the parts later would hold every id twice.
                ids += part.ids.data
                parts.append(replace(part, ids=part.ids[:0].copy()))
                rows += len(part.counts)
                refuse_too_many(len(ids) // part.ids.itemsize, stream.name)
                if progress:
                    progress(done_bytes + stream.stored.bytes_read, total_bytes, rows)
            sources.append(SourceFile(stream.name, stream.sha256(), rows - rows_before))
        if rows == rows_before:
            raise InputError(
                f"{stream.name}: is empty: it holds no request. Leave it out, or export it again."
            )
        done_bytes += stream.stored.bytes_read
    reading.note(
        "Files that are exact copies of another, and whose requests count again: {}.",
        len(sources) - len({source.sha256 for source in sources}),
    )

    requests, times = Requests.joined(parts), [part.times for part in parts]
    requests.ids = np.frombuffer(ids, np.uint64)
    if log_format == converted.NAME:
        converted.finish_converted(requests, times, sources, reading)
    else:
        usual_unit = FORMATS[log_format].time_unit
        unit = options.time_unit or reading.named_time_unit or None
        reading.times_ns, how = resolve_times(times, requests.place, usual_unit, unit, options.day_first)
        reading.note(how)
        FORMATS[log_format].finish(requests, reading)
    if len(reading.models) > 1:
        reading.note(
            "Models in the log: {}. They share the cache but no block (--column model= merges them).",
            len(reading.models),
        )
    return Log(log_format, requests, reading, tuple(sources))


def _read_stream(stream: Stream, reading: Reading) -> Iterator[tuple[str, Requests]]:
    if stream.head.startswith(converted.MAGIC):
        yield converted.NAME, converted.read_converted(stream, reading)
        return
    for format, table in recognised(_tables(stream, reading), reading):
        yield format.name, format.read(table, reading)


def _tables(stream: Stream, reading: Reading) -> Iterator[Table]:
    start = stream.head.removeprefix(BOM_UTF8).lstrip()
    if start.startswith(b"PAR1"):
        return parquet_tables(stream)
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in start[:64]:
        raise InputError(
            f"{stream.name}, line 1: not UTF-8 text, Parquet, gzip or zstd. Save the log as UTF-8."
        )
    if re.match(rb"\{|\[\s*[][{\"\d]|\[?\s*$", start):
        return json_tables(stream)
    return csv_tables(stream, reading.options.columns, reading.private_notes)
