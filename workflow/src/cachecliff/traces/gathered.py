"""The requests of a log's files, one file after another."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces import converted
from cachecliff.traces.files.column_tables import csv_tables, frame_table, parquet_tables
from cachecliff.traces.files.json_tables import json_tables
from cachecliff.traces.files.table import NotALogError, Table
from cachecliff.traces.formats.dead_ends import refuse_other_text
from cachecliff.traces.formats.recognise import recognised
from cachecliff.traces.repeats import Copies
from cachecliff.traces.requests import Reading, Requests
from cachecliff.traces.streams import Stream, list_files, open_stream
from cachecliff.traces.trace import SourceFile

if TYPE_CHECKING:
    import pandas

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
        for format, part in self._read([table] if table.rows else [], name):
            self._add(format, part, name)
        if not self._rows:
            raise _empty(name)
        self.sources.append(SourceFile(name, sha256, self._rows))

    def add_files(self, paths: list[Path], progress: Progress | None) -> None:
        reading, copies = self._reading, Copies(paths)
        files, strays = list_files(paths)
        total_bytes, done_bytes = sum(file.stat().st_size for file in files if file.is_file()), 0
        no_logs: dict[Path, NotALogError] = {}
        for file in files:
            rows, parts, notes = self._rows, len(self.parts), reading.notes.copy()
            reading.file_number, reading.export = len(self.sources), ""
            with open_stream(file) as stream:
                try:
                    for format, part in self._read_stream(stream):
                        self._add(format, part, stream.name)
                        if progress:
                            progress(done_bytes + stream.stored.bytes_read, total_bytes, self._rows)
                    if self._rows == rows:
                        raise _empty(stream.name, reading.export)
                except NotALogError as error:
                    if self._rows > rows:
                        raise
                    no_logs[file] = error
                    continue
                source = SourceFile(stream.name, stream.sha256(), self._rows - rows)
            done_bytes += stream.stored.bytes_read
            if files[1:] and (original := copies.original_of(file, source.sha256, self.parts[parts:])):
                del self.parts[parts:]
                self._rows, reading.notes = rows, notes
                reading.private_notes.append(f"Not read, being a copy of {original.name}: {file.name}.")
            else:
                self.sources.append(source)
        # Agents and gateways keep indexes, scores and sessions with no request beside their logs.
        if no_logs and not (reading.exports and self.sources):
            raise next(iter(no_logs.values()))
        self._note_unread("being empty or not named like a log", strays)
        self._note_unread("holding no request", list(no_logs))
        reading.warn(
            "Files that are exact copies of another, and whose requests count again: {}.",
            len(self.sources) - len({source.sha256 for source in self.sources}),
        )

    def _note_unread(self, why: str, files: list[Path]) -> None:
        if files:
            names = ", ".join(file.name for file in files[:5]) + (
                f" and {len(files) - 5} more" if files[5:] else ""
            )
            self._reading.private_notes.append(f"Not read, {why}: {names}.")

    def _add(self, format: str, part: Requests, name: str) -> None:
        self.format = self.format or format
        if format != self.format:
            raise InputError(
                f"{name}: is in the {format} format, but {self.sources[0].name} is in the {self.format} "
                "format. Their blocks cannot be compared: read them apart."
            )
        part.store_ids(self._reading)
        self.parts.append(part)
        self._rows += len(part.counts)

    def _read_stream(self, stream: Stream) -> Iterable[tuple[str, Requests]]:
        if stream.head.startswith(converted.MAGIC):
            return [(converted.NAME, converted.read_converted(stream, self._reading))]
        return self._read(_tables(stream, self._reading), stream.name)

    def _read(self, tables: Iterable[Table], name: str) -> Iterator[tuple[str, Requests]]:
        for format, table in recognised(tables, name, self._reading):
            yield format.name, format.read(table, self._reading)


def _empty(name: str, export: str = "") -> NotALogError:
    if export:
        return NotALogError(
            f"{name}: was written by {export}, but holds no call to a model with its token counts or messages. "
            "Export the calls themselves: the generations, the GenAI spans, or a session that has replies."
        )
    return NotALogError(f"{name}: is empty: it holds no request. Leave it out, or export it again.")


def _tables(stream: Stream, reading: Reading) -> Iterator[Table]:
    start = stream.head.removeprefix(BOM_UTF8).lstrip()
    if start.startswith(b"PAR1"):
        return parquet_tables(stream)
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in start[:64]:
        raise InputError(
            f"{stream.name}, line 1: not UTF-8 text, Parquet, gzip or zstd. Save the log as UTF-8."
        )
    is_json = bool(re.match(rb"\{|\[\s*([][{\"]|\d(?!\d{3}-))|\[?\s*$", start))
    refuse_other_text(start, stream.name, is_json=is_json)
    return (
        json_tables(stream) if is_json else csv_tables(stream, reading.options.columns, reading.private_notes)
    )
