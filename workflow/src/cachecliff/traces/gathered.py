"""The requests of a log's files, one file after another."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cachecliff.decoding import ZIP_MAGIC
from cachecliff.errors import InputError
from cachecliff.traces import converted
from cachecliff.traces.files.column_tables import frame_table, has_header, parquet_tables, sheet_tables
from cachecliff.traces.files.console import console_tables
from cachecliff.traces.files.json_tables import json_tables
from cachecliff.traces.files.streams import (
    PARQUET_MAGIC,
    Stream,
    is_named_like_a_log,
    list_files,
    open_stream,
    short_names,
)
from cachecliff.traces.files.table import NotALogError, Table
from cachecliff.traces.formats.dead_ends import refuse_other_text
from cachecliff.traces.formats.recognise import read_tables
from cachecliff.traces.repeats import Copies
from cachecliff.traces.requests import Reading, Requests
from cachecliff.traces.trace import SourceFile

if TYPE_CHECKING:
    import pandas

# With fewer whole rows, one that is cut off is too much of the log to leave out.
_ROWS_BESIDE_A_CUT = 3
# What a file adds to a reading, and takes back if it turns out to be no log, or a copy.
_UNDONE = (
    "notes",
    "rows",
    "left_out",
    "stated_elsewhere",
    "evidence",
    "recipe",
    "named_time_unit",
    "usual_time_unit",
)
Progress = Callable[[int, int, int], None]
"""Called with the bytes read, the bytes in all (0 for a pipe) and the requests so far."""


class Gathered:
    def __init__(self, reading: Reading) -> None:
        self.format = ""
        self.parts: list[Requests] = []
        self.sources: list[SourceFile] = []
        self._reading = reading
        self._rows = 0

    def requests(self) -> Requests:
        requests = Requests.joined(self.parts)
        counts = [source.requests for source in self.sources]
        requests.extras["file"] = np.repeat(np.arange(len(counts)), counts)
        return requests

    def add_frame(self, frame: "pandas.DataFrame") -> None:
        name, (table, sha256) = "the DataFrame", frame_table(frame)
        for format, part in read_tables([table] if table.rows else [], name, self._reading):
            self.add(format, part, name)
        if not self._rows:
            raise _empty(name)
        self.sources.append(SourceFile(name, sha256, self._rows))

    def add_files(self, paths: list[Path], progress: Progress | None) -> None:
        reading, copies, files = self._reading, Copies(paths), list_files(paths)
        names, named = short_names(files), set(paths)
        sizes = {file: file.stat().st_size if file.is_file() else 0 for file in files}
        total_bytes, done_bytes = sum(sizes.values()), 0
        unread: dict[Path, InputError] = {}
        cut_rows = []
        for file in files:
            rows, parts = self._rows, len(self.parts)
            before = {name: copy(getattr(reading, name)) for name in _UNDONE}
            reading.file_number, reading.export = len(self.sources), ""
            try:
                with self.open(file, names[file]) as stream:
                    for format, part in self.read_stream(stream, names[file]):
                        self.add(format, part, stream.name)
                        if progress:
                            done = max(stream.stored_bytes_read(), int(stream.share_read * sizes[file]))
                            progress(done_bytes + done, total_bytes, self._rows)
                    cut_rows += [(stream.name, names[file], stream.cut_row)] if stream.cut_row else []
                    if self._rows == rows:
                        raise _empty(stream.name, reading.export)
                    source = SourceFile(names[file], stream.sha256(), self._rows - rows)
            except InputError as error:
                # A folder holds other things beside its logs. One that is named like a log must be a sound one.
                is_stray = file not in named and not is_named_like_a_log(file)
                if self._rows > rows or not (is_stray or isinstance(error, NotALogError)):
                    raise
                unread[file] = error
                vars(reading).update(before)
                continue
            finally:
                done_bytes += sizes[file]
            reading.private_notes += [f"{names[file]}: {note[0].lower()}{note[1:]}" for note in stream.notes]
            if files[1:] and (original := copies.original_of(file, source.sha256, self.parts[parts:])):
                del self.parts[parts:]
                self._rows = rows
                vars(reading).update(before)
                reading.private_notes.append(f"Not read, being a copy of {names[original]}: {names[file]}.")
            else:
                self.sources.append(source)
        for place, name, line in cut_rows:
            if self._rows < _ROWS_BESIDE_A_CUT:
                raise InputError(f"{place}, {line}: this record is cut off. Fix or remove it.")
            reading.left_out["half-written row"] += 1
            reading.private_warnings.append(
                f"The last row is half written, and was left out: {name}, {line}."
            )
        # Agents and gateways keep indexes, scores and sessions with no request beside their logs.
        for file in sorted(unread, key=is_named_like_a_log, reverse=True):
            if not self.sources or (file in named and is_named_like_a_log(file) and not reading.exports):
                raise unread[file]
        if passed_over := [names[file] for file in unread if sizes[file]]:
            reading.left_out["unread file"] += len(passed_over)
            reading.private_warnings.append(f"Not read, being no part of this log: {_some(passed_over)}.")
        if empty := [names[file] for file in unread if not sizes[file]]:
            reading.private_notes.append(f"Not read, being empty: {_some(empty)}.")
        reading.warn(
            "Files that are exact copies of another, and whose requests count again: {}.",
            len(self.sources) - len({source.sha256 for source in self.sources}),
        )

    def add(self, format: str, part: Requests, name: str) -> None:
        self.format = self.format or format
        if format not in ("", self.format):
            raise InputError(
                f"{name}: is in the {format} format, but {self.sources[0].name} is in the {self.format} "
                "format. Their blocks cannot be compared: read them apart."
            )
        part.store_ids(self._reading)
        self.parts.append(part)
        self._rows += len(part.counts)

    def open(self, file: Path, short_name: str) -> AbstractContextManager[Stream]:
        return open_stream(file)

    def read_stream(self, stream: Stream, short_name: str) -> Iterable[tuple[str, Requests]]:
        if stream.head.startswith(ZIP_MAGIC) and b".npy" in stream.head[:100]:
            return [(converted.NAME, converted.read_converted(stream, self._reading))]
        return read_tables(_tables(stream, self._reading), short_name, self._reading)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _empty(name: str, export: str = "") -> NotALogError:
    if export:
        return NotALogError(
            f"{name}: was written by {export}, but holds no call to a model with its token counts or messages. "
            "Export the calls themselves: the generations, the GenAI spans, or a session that has replies."
        )
    return NotALogError(f"{name}: is empty: it holds no request. Leave it out, or export it again.")


def _tables(stream: Stream, reading: Reading) -> Iterator[Table]:
    start = stream.head.removeprefix(BOM_UTF8).lstrip()
    if stream.head.startswith(PARQUET_MAGIC):
        return parquet_tables(stream)
    is_json = bool(re.match(rb"\{|\[\s*([][{\"]|\d(?!\d{3}-))|\[?\s*$", start))
    printed = console_tables(stream, reading.links, is_json=is_json)
    # A table's prompts may quote an engine's log.
    if printed and (is_json or not has_header(stream.head)):
        return printed
    refuse_other_text(start, stream.name, is_json=is_json)
    return json_tables(stream) if is_json else sheet_tables(stream, reading.options.columns)
