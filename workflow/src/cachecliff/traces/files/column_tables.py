"""CSV, Parquet and DataFrames as tables."""

import csv
import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.table import Column, IdLists, NotALogError, Table, numbered, plain
from cachecliff.traces.options import COLUMN_NAMES
from cachecliff.traces.streams import Stream

if TYPE_CHECKING:
    import pandas

HEADER_WITHIN_LINES = 50
# Columns that have no role, but may hold a whole request.
_HOLDERS = ("input", "body", "params", "request", "payload", "attributes", "resourceSpans", "data")
_TABLE_ROWS = 1 << 13


def csv_tables(stream: Stream, renamed: Mapping[str, str], notes: list[str]) -> Iterator[Table]:
    csv.field_size_limit(1 << 30)
    # Only ASCII matters in most cells, and stray bytes in a label still tell one label from another.
    text = io.TextIOWrapper(stream.data, "utf-8-sig", "surrogateescape", newline="")
    top = list(islice(text, HEADER_WITHIN_LINES))
    header_at, separator = _find_header(top, renamed, stream.name)
    if any(line.strip() for line in top[:header_at]):
        notes.append(
            f"{Path(stream.name).name}: the header is on line {header_at + 1}, and what is above it was not read."
        )
    reader = csv.reader(chain(top[header_at:], text), delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    numbers: list[int] = []
    line = header_at + 1
    try:
        header = next(reader)
        while not header[-1].strip():
            header.pop()
        for name in {name for name in header if name and header.count(name) > 1}:
            raise InputError(f"{stream.name}, line {line}: two columns are called {name!r}. Rename one.")
        line += 1
        for row in reader:
            if any(map(str.strip, row)):
                if len(row) < len(header) or any(map(str.strip, row[len(header) :])):
                    raise InputError(
                        f"{stream.name}, line {line}: has {len(row)} cells under a header of {len(header)}. "
                        f"The line is cut off, or a cell that holds {separator!r} needs quotes."
                    )
                rows.append(row)
                numbers.append(line)
            line = header_at + reader.line_num + 1
            if len(rows) == _TABLE_ROWS:
                yield _csv_table(header, rows, stream.name, numbers)
                rows, numbers = [], []
    except csv.Error as error:
        raise InputError(f"{stream.name}, line {line}: not valid CSV ({error}). Check its quotes.") from None
    if rows:
        yield _csv_table(header, rows, stream.name, numbers)


def _csv_table(header: list[str], rows: list[list[str]], name: str, numbers: list[int]) -> Table:
    def fetch(column: str) -> Column:
        index = header.index(column)
        return [row[index] for row in rows]

    return Table(len(rows), filter(None, header), fetch, numbered(f"{name}, line", np.array(numbers)))


def _find_header(lines: list[str], renamed: Mapping[str, str], name: str) -> tuple[int, str]:
    """The first line, and the separator, that give the most known column names."""
    names = (*" ".join(COLUMN_NAMES.values()).split(), *renamed.values(), *_HOLDERS)
    known = set(map(plain, names)) - {""}

    def is_known(cell: str) -> bool:
        path = re.fullmatch(r'\s*"?\w[\w.]*\.(\w+)"?\s*', cell)
        return plain(cell) in known or bool(path and plain(path[1]) in known)

    json_at = next((at for at, line in enumerate(lines) if re.match(r'\s*(\{"|[{[]\s*$)', line)), len(lines))
    scores = {
        (index, separator): len(
            {cell for cell in line[:100_000].split(separator) if len(cell) < 100 and is_known(cell)}
        )
        for index, line in enumerate(lines[:json_at] or [""])
        for separator in ",;\t|"
    }
    best = max(scores, key=scores.__getitem__)
    if not scores[best]:
        raise NotALogError(
            f"{name}, line 1: not JSON or Parquet, and no CSV header with a known column is in the first "
            f"{HEADER_WITHIN_LINES} lines. Remove what is above the first JSON record, or name the columns, "
            "such as --column input=NAME --column conversation=NAME."
        )
    return best


def parquet_tables(stream: Stream) -> Iterator[Table]:
    import pyarrow
    import pyarrow.parquet

    data, row = stream.whole(), 1
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(_TABLE_ROWS):
            place = numbered(f"{stream.name}, row", range(row, row + batch.num_rows))
            row += batch.num_rows
            if batch.num_rows:
                yield Table(batch.num_rows, batch.schema.names, partial(_arrow_column, batch), place)
    except (pyarrow.ArrowException, OSError):
        raise InputError(
            f"{stream.name}, row {row}: the Parquet file is cut off or damaged. Copy it again."
        ) from None


def _arrow_column(batch: Any, name: str) -> Column:
    import pyarrow
    from pyarrow import types

    column = batch.column(batch.schema.names.index(name))
    if types.is_timestamp(column.type):
        # As text, a time keeps its nanoseconds and its zone.
        column = column.cast(pyarrow.string())
    elif (types.is_list(column.type) or types.is_large_list(column.type)) and not column.null_count:
        ids = column.flatten()
        if (
            types.is_integer(ids.type)
            and not ids.null_count
            and (values := np.from_dlpack(ids)).min(initial=0) >= 0
        ):
            return IdLists(values.astype(np.uint64), np.diff(np.from_dlpack(column.offsets)).astype(np.int64))
    return list(column.to_pylist())


def frame_table(frame: "pandas.DataFrame") -> tuple[Table, str]:
    """The table, and a digest of its cells. A named index counts as a column."""
    if not frame.columns.is_unique:
        raise InputError("the DataFrame has two columns of one name. Rename one.")
    if frame.index.dtype.kind == "M" and frame.index.name is None:
        frame = frame.rename_axis("timestamp")
    frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame.columns)])
    columns = {
        str(name): [
            None if missing else _plain_cell(cell)
            for cell, missing in zip(column, column.isna(), strict=True)
        ]
        for name, column in frame.items()
    }
    digest = hashlib.sha256()
    for item in columns.items():
        digest.update(ascii(item).encode())
    place = numbered("the DataFrame, row", range(len(frame)))
    return Table(len(frame), columns, lambda name: list(columns[name]), place), digest.hexdigest()


def _plain_cell(cell: Any) -> Any:
    """As JSON would give it. pandas reads a Parquet list as an array, at any depth."""
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist() if cell.dtype != object else _plain_cell(cell.tolist())
    if isinstance(cell, list | tuple):
        return [each if type(each) is int else _plain_cell(each) for each in cell]
    if isinstance(cell, dict):
        return {str(key): _plain_cell(value) for key, value in cell.items()}
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return cell.isoformat() if isinstance(cell, date) else cell
