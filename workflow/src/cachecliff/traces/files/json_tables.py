"""JSON Lines, and whole JSON documents, as tables."""

from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cachecliff.decoding import JSON, MAX_LINE_BYTES, is_cut_off, json_values, not_json, refuse_blank_lines
from cachecliff.errors import InputError
from cachecliff.traces.files.scan import SCRATCH_VALUES, scan_lines
from cachecliff.traces.files.streams import Stream
from cachecliff.traces.files.table import Table, numbered

CHUNK_BYTES = 1 << 22
_CHUNKS_AHEAD, _EARLY_CHUNKS = 3, 32


def json_tables(stream: Stream) -> Iterator[Table]:
    first_line = stream.head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].rstrip()
    is_document = first_line.startswith(b"[") or first_line.endswith((b"{", b"[", b","))
    if is_document and (first_line.startswith(b"[") or b"\n" in stream.head.strip()):
        return record_tables(json_values(stream.text(), stream.name))
    return (table for table in _line_tables(stream) if table.rows)


def record_tables(values: Iterable[tuple[Any, str, int]]) -> Iterator[Table]:
    """From records, each with its place and its length in the file."""
    records: list[Any] = []
    places: list[str] = []
    size = 0
    for record, place, length in values:
        records.append(record)
        places.append(place)
        if (size := size + length) > CHUNK_BYTES:
            yield Table.of_records(records, places.__getitem__)
            records, places, size = [], [], 0
    if records:
        yield Table.of_records(records, places.__getitem__)


def _line_tables(stream: Stream) -> Iterator[Table]:
    """Another thread reads, hashes and parses each chunk, in order, while this one hands on the last."""
    line, rows, scratch = 1, 0, np.empty(SCRATCH_VALUES, np.int64)

    def read() -> tuple[bytes, bytes]:
        """A chunk and the rest of its last line. Joining them holds the interpreter, so it is left for later."""
        return stream.data.read(CHUNK_BYTES), stream.data.readline(MAX_LINE_BYTES)

    def parse(start: bytes, rest: bytes) -> Table | None:
        nonlocal line, rows
        if len(rest) >= MAX_LINE_BYTES:
            raise stream.line_too_long()
        if not (chunk := (start + rest).removeprefix(BOM_UTF8)):
            return None
        if not chunk.endswith(b"\n"):
            whole, _, last = chunk.rpartition(b"\n")
            if _is_half_written(last):
                number = line + chunk.count(b"\n")
                chunk, stream.cut_row = whole, f"line {number}"
            chunk += b"\n"
        table, lines = scan_lines(chunk, stream.name, line, scratch) or _parse_lines(chunk, stream.name, line)
        line, rows = line + lines, rows + table.rows
        refuse_blank_lines(line - rows, rows, stream.name)
        return table

    def next_table() -> Table | None:
        return parse(*(early.popleft() if early else read()))

    with ThreadPoolExecutor(1) as other:
        pending, early = deque([other.submit(parse, *read())]), deque[tuple[bytes, bytes]]()
        # The first scan waits for numba to start, and meanwhile reading and hashing need no interpreter.
        while not pending[0].done() and len(early) < _EARLY_CHUNKS:
            early.append(read())
            if not 0 < len(early[-1][1]) < CHUNK_BYTES:
                break  # The file has ended, or its lines are too long to hold many.
        pending.extend(other.submit(next_table) for _ in range(_CHUNKS_AHEAD - 1))
        while table := pending.popleft().result():
            pending.append(other.submit(next_table))
            yield table


def _is_half_written(line: bytes) -> bool:
    try:
        JSON.decode(line.decode(errors="ignore"))
    except (ValueError, RecursionError) as error:
        return line.lstrip().startswith(b"{") and is_cut_off(error)
    return False


def _parse_lines(chunk: bytes, name: str, first_line: int) -> tuple[Table, int]:
    try:
        lines = chunk.decode().split("\n")
    except UnicodeDecodeError as error:
        number = first_line + chunk.count(b"\n", 0, error.start)
        raise InputError(
            f"{name}, line {number}: not UTF-8 text, or cut off. Save the log as UTF-8."
        ) from None
    records, numbers = [], []
    for number, line in enumerate(lines, first_line):
        if line := line.rstrip().lstrip("\ufeff"):
            try:
                records.append(JSON.decode(line))
            except (ValueError, RecursionError) as error:
                raise not_json(f"{name}, line {number}", error) from None
            numbers.append(number)
    return Table.of_records(records, numbered(f"{name}, line", numbers)), len(lines) - 1
