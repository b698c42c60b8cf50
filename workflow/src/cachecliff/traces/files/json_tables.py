"""JSON Lines, and whole JSON documents, as tables."""

import json
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.scan import SCRATCH_VALUES, scan_lines
from cachecliff.traces.files.table import Table, numbered
from cachecliff.traces.streams import Stream

CHUNK_BYTES = 1 << 21
MAX_LINE_BYTES = 1 << 28
_CHUNKS_AHEAD = 2
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# Unlike faster parsers, this one keeps integers beyond 64 bits exact and takes the NaN that Python logs.
_DECODER = json.JSONDecoder()


def json_tables(stream: Stream) -> Iterator[Table]:
    first_line = stream.head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].rstrip()
    is_document = first_line.startswith(b"[") or first_line.endswith((b"{", b"[", b","))
    if is_document and (first_line.startswith(b"[") or b"\n" in stream.head.strip()):
        yield from _document(_decode(stream.whole(), stream.name, 1), stream.name)
        return
    yield from (table for table in _line_tables(stream) if table.rows)


def _line_tables(stream: Stream) -> Iterator[Table]:
    """Another thread parses each chunk, in order, while this one reads the next and hands on the last."""
    line, scratch = 1, np.empty(SCRATCH_VALUES, np.int64)

    def parse(chunk: bytes) -> Table:
        nonlocal line
        table, lines = scan_lines(chunk, stream.name, line, scratch) or _parse_lines(chunk, stream.name, line)
        line += lines
        return table

    pending: deque[Future[Table]] = deque()
    with ThreadPoolExecutor(1) as other:
        while chunk := stream.data.read(CHUNK_BYTES) + stream.data.readline(MAX_LINE_BYTES):
            if len(chunk) >= CHUNK_BYTES + MAX_LINE_BYTES:
                raise InputError(f"{stream.name}: has a line of over 256 MiB. Write one request a line.")
            pending.append(
                other.submit(parse, chunk.removeprefix(BOM_UTF8) + (b"" if chunk.endswith(b"\n") else b"\n"))
            )
            if len(pending) > _CHUNKS_AHEAD:
                yield pending.popleft().result()
        yield from (table.result() for table in pending)


def _parse_lines(chunk: bytes, name: str, first_line: int) -> tuple[Table, int]:
    records, numbers = [], []
    lines = _decode(chunk, name, first_line).split("\n")
    for number, line in enumerate(lines, first_line):
        if line := line.rstrip().lstrip("\ufeff"):
            try:
                records.append(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                raise _not_json(f"{name}, line {number}", error) from None
            numbers.append(number)
    return Table.of_records(records, numbered(f"{name}, line", numbers)), len(lines) - 1


def _document(text: str, name: str) -> Iterator[Table]:
    records: list[Any] = []
    places: list[str] = []
    table_start = 0
    for record, place, end in _values(text, name):
        records.append(record)
        places.append(place)
        if end - table_start > CHUNK_BYTES:
            yield Table.of_records(records, places.__getitem__)
            records, places, table_start = [], [], end
    if records:
        yield Table.of_records(records, places.__getitem__)


def _values(text: str, name: str) -> Iterator[tuple[Any, str, int]]:
    """The items of a top-level array, or top-level values one after another, each with its place and end."""

    def after_space(at: int) -> int:
        return space.end() if (space := _SPACE.match(text, at)) else at

    at = after_space(0)
    in_array = text.startswith("[", at)
    at = after_space(at + in_array)
    line, counted, item = 1, 0, 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted, item = line + text.count("\n", counted, at), at, item + 1
        place = f"{name}, line {line}" + (f", item {item}" if in_array else "")
        try:
            record, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _not_json(place, error) from None
        yield record, place, at
        at = after_space(at)
        at = after_space(at + text.startswith(",", at))
    if in_array and (at == len(text) or after_space(at + 1) < len(text)):
        cause = "is cut off before its closing ]" if at == len(text) else "is followed by more text"
        line += text.count("\n", counted, at)
        raise InputError(f"{name}, line {line}: the JSON array {cause}. Export the log again.")


def _decode(data: bytes, name: str, first_line: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise InputError(f"{name}, line {line}: not UTF-8 text, or cut off. Save the log as UTF-8.") from None


def _not_json(place: str, error: Exception) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has an endless number"
    elif error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        cause = "is cut off"
    else:
        further = f" of line {error.lineno}" if error.lineno > 1 else ""
        cause = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}{further})"
    return InputError(f"{place}: this record {cause}. Fix or remove it.")
