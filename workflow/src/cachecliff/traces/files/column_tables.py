"""CSV, workbooks, Parquet and DataFrames as tables."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.decoding import ZIP_MAGIC, HeaderScore, find_sheet, find_workbook_sheet
from cachecliff.errors import InputError
from cachecliff.traces.files.streams import Stream
from cachecliff.traces.files.table import Column, IdLists, NotALogError, Table, numbered, plain
from cachecliff.traces.options import COLUMN_NAMES

if TYPE_CHECKING:
    import pandas

HEADER_WITHIN_LINES = 50
# Columns that have no role, but may hold a whole request.
_HOLDERS = ("input", "body", "params", "request", "payload", "attributes", "resourceSpans", "data")
_PATH = re.compile(r"^\s*\w[\w.]*\.(?=\w+\s*$)")
_TABLE_ROWS, _TABLE_BYTES = 1 << 13, 1 << 23


def _header_score(renamed: Iterable[str], least: int) -> HeaderScore:
    """How many known column names a line has, above the first that is JSON."""
    known = set(map(plain, (*" ".join(COLUMN_NAMES.values()).split(), *renamed, *_HOLDERS))) - {""}
    in_json = False

    def score(cells: list[str]) -> int:
        nonlocal in_json
        in_json |= bool(cells and re.match(r'\s*(\{"|[{[]\s*$)', cells[0]))
        names = {cell for cell in cells if len(cell) < 100}
        found = sum(plain(name) in known or plain(_PATH.sub("", name)) in known for name in names)
        return found if found >= least and not in_json else 0

    return score


def has_header(head: bytes) -> bool:
    lines = head.decode(errors="replace").splitlines(keepends=True)
    return find_sheet(lines, "", _header_score((), 2), HEADER_WITHIN_LINES) is not None


def sheet_tables(stream: Stream, renamed: Mapping[str, str]) -> Iterator[Table]:
    """Of a CSV file or a workbook."""
    score = _header_score(renamed.values(), 1)
    if stream.head.startswith(ZIP_MAGIC):
        sheet = find_workbook_sheet(stream.seekable(), stream.name, score, HEADER_WITHIN_LINES)
    else:
        sheet = find_sheet(stream.lines(), stream.name, score, HEADER_WITHIN_LINES)
    if sheet is None:
        raise NotALogError(
            f"{stream.name}, line 1: not JSON or Parquet, and no CSV header with a known column is in the first "
            f"{HEADER_WITHIN_LINES} lines. Remove what is above the first JSON record, or name the columns, "
            "such as --column input=NAME --column conversation=NAME."
        )
    header, width = sheet.header, len(sheet.header)
    if sheet.has_title:
        stream.notes.append(f"The header is on line {sheet.header_line}, and what is above it was not read.")
    for name in {name for name in header if name and header.count(name) > 1}:
        raise InputError(
            f"{stream.name}, line {sheet.header_line}: two columns are called {name!r}. Rename one."
        )
    rows: list[list[str]] = []
    numbers: list[int] = []
    size = 0
    for line, row in sheet.rows:
        if len(row) < width and sheet.ends_in_mid_line():
            stream.cut_row = f"line {line}"
            break
        if len(row) != width and (len(row) < width or any(map(str.strip, row[width:]))):
            raise InputError(
                f"{stream.name}, line {line}: has {len(row)} cells under a header of {width}. "
                f"The line is cut off, or a cell that holds {sheet.separator!r} needs quotes."
            )
        rows.append(row)
        numbers.append(line)
        if (size := size + sum(map(len, row))) > _TABLE_BYTES or len(rows) == _TABLE_ROWS:
            yield _csv_table(header, rows, stream.name, numbers)
            rows, numbers, size = [], [], 0
    if rows:
        yield _csv_table(header, rows, stream.name, numbers)


def _csv_table(header: list[str], rows: list[list[str]], name: str, numbers: list[int]) -> Table:
    def fetch(column: str) -> Column:
        index = header.index(column)
        return [row[index] for row in rows]

    return Table(len(rows), filter(None, header), fetch, numbered(f"{name}, line", np.array(numbers)))


def parquet_tables(stream: Stream) -> Iterator[Table]:
    import pyarrow
    import pyarrow.parquet

    row = 1
    try:
        file = pyarrow.parquet.ParquetFile(stream.seekable(), buffer_size=1 << 20, pre_buffer=False)
        size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        rows = min(_TABLE_ROWS, 1 + _TABLE_BYTES * file.metadata.num_rows // (size + 1))
        for batch in file.iter_batches(rows, use_threads=False):
            place = numbered(f"{stream.name}, row", range(row, row + batch.num_rows))
            row += batch.num_rows
            stream.share_read = row / (file.metadata.num_rows + 1)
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
