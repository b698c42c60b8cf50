"""From a user's bytes to text, JSON values or a table's rows. Every reader of a user's file comes through here."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from cachecliff.errors import InputError

ZIP_MAGIC = b"PK\x03\x04"
MAX_DOCUMENT_BYTES = 16 << 20
MAX_LINE_BYTES = 256 << 20
MAX_VALUE_BYTES = 2 << 30
# A spreadsheet may save all of its 1,048,576 rows, however few are filled.
MAX_BLANK_LINES = 1 << 21
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_JSON_WINDOW, _LARGE_VALUE = 1 << 21, 1 << 26
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# Unlike faster parsers, this one keeps integers beyond 64 bits exact and takes the NaN that Python logs.
JSON = json.JSONDecoder()

HeaderScore = Callable[[list[str]], int]
"""How much a line's cells look like the header that is wanted, or 0 if they cannot be it."""


@contextmanager
def uncompressed(file: IO[bytes], name: object) -> Iterator[IO[bytes]]:
    """The content of a file that may be gzip, bz2, xz or zstd. `file` itself if it is none of them."""
    from xopen import xopen

    data = xopen(file, "rb", threads=0)
    try:
        yield data
    except Exception as error:
        # Each of the codecs behind xopen has an exception of its own.
        is_codec = isinstance(error, EOFError | OSError | zlib.error | lzma.LZMAError) or type(
            error
        ).__name__ in ("IsalError", "ZstdError", "error")
        if data is file or not is_codec or getattr(error, "errno", None):
            raise
        raise InputError(f"{name}: the compressed data is cut off or damaged. Copy it again.") from error


def encoding_of(sample: bytes, name: object) -> str:
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match)[:64]:
        raise InputError(f"{name}: is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return match.encoding


def read_bytes(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) <= limit:
        # xopen believes a file's name before its content, and a browser may unpack a download and keep its name.
        with uncompressed(io.BytesIO(content), path) as data:
            content = data.read(limit + 1)
    if len(content) > limit:
        raise InputError(f"{path}: larger than {limit >> 20} MiB, the limit for a file of this kind.")
    return content


def as_text(content: bytes, name: object) -> str:
    return content.decode(encoding_of(content, name)).removeprefix("\ufeff")


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A file that a person saved, in any usual encoding, and compressed or not."""
    return as_text(read_bytes(path, limit), path)


def json_values(file: IO[str], name: object) -> Iterator[tuple[Any, str, int]]:
    """Values one after another, or the items of top-level arrays, each with its place and its length.

    Only the value being parsed is held, so an array may be of any size.
    """
    text, at, line, counted, item, in_array, ended = "", 0, 1, 0, 0, False, False

    def read_on() -> None:
        nonlocal text, at, line, counted, ended
        line, parts = line + text.count("\n", counted, at), [text[at:]]
        # Each failed try parses the value again, so past a size the rest of the file is taken at once.
        size = len(parts[0])
        wanted = MAX_VALUE_BYTES if size > _LARGE_VALUE else 4 * size + _JSON_WINDOW
        while size < wanted and not ended:
            parts.append(file.read(_JSON_WINDOW))
            size, ended = size + len(parts[-1]), not parts[-1]
        if size >= MAX_VALUE_BYTES:
            raise InputError(f"{name}, line {line}: over 2 GiB in one JSON value. Write it as JSON Lines.")
        text, at, counted = "".join(parts), 0, 0

    values = parsed_lines = 0
    while (at := _SPACE.match(text, at).end()) < len(text) or not ended:  # type: ignore[union-attr]
        if at == len(text):
            read_on()
            refuse_blank_lines(line - parsed_lines, values, name)
        elif text[at] == ("]" if in_array else "["):
            at, in_array, item = at + 1, not in_array, 0
        elif text[at] == "," and values:
            at += 1
        else:
            line, counted = line + text.count("\n", counted, at), at
            place = f"{name}, line {line}" + (f", item {item + 1}" if in_array else "")
            try:
                value, end = JSON.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if ended or not is_cut_off(error):
                    raise not_json(place, error, line - text.count("\n", 0, at)) from None
                end = len(text)
            if end == len(text) and not ended:
                read_on()
                continue
            yield value, place, end - at
            parsed_lines += text.count("\n", at, end)
            at, item, values = end, item + 1, values + 1
    if in_array:
        line += text.count("\n", counted, at)
        raise InputError(
            f"{name}, line {line}: the JSON array is cut off before its closing ]. Export it again."
        )


def is_cut_off(error: Exception) -> bool:
    """Whether more text could have made the JSON whole. It may end inside a word, a number or an escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated")
        or bool(re.compile(r"[-+.\w\\]{0,12}\s*").fullmatch(error.doc, error.pos))
    )


def not_json(place: str, error: Exception, first_line: int = 0) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "has an endless number"
    elif error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        cause = "is cut off"
    else:
        further = f" of line {first_line + error.lineno - 1}" if first_line else ""
        cause = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}{further})"
    return InputError(f"{place}: this record {cause}. Fix or remove it.")


def refuse_blank_lines(blank: int, filled: int, name: object) -> None:
    if blank > MAX_BLANK_LINES + 4 * filled:
        raise InputError(f"{name}: has over {MAX_BLANK_LINES:,} empty lines. Remove them.")


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table under its header. `rows` gives the line on which each row that is not empty starts, and its cells.

    A last row that has no line end and breaks off inside its quotes comes with no cells.
    """

    header: list[str]
    header_line: int
    has_title: bool
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    ends_in_mid_line: Callable[[], bool]


def find_sheet(lines: Iterable[str], name: object, score: HeaderScore, within: int) -> Sheet | None:
    """The header is the first of the top `within` lines that scores best, with any of the usual separators."""
    csv.field_size_limit(MAX_LINE_BYTES)
    rest = iter(lines)
    top = list(islice(rest, within))
    scores = {
        (at, separator): score(
            next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
        )
        for at, line in enumerate(top)
        for separator in ",;\t|"
    }
    if not any(scores.values()):
        return None
    above, separator = max(scores, key=scores.__getitem__)
    last = "\n"

    def remembered() -> Iterator[str]:
        nonlocal last
        for last in chain(top[above:], rest):  # noqa: UP028
            yield last

    def ends_in_mid_line() -> bool:
        return not last.endswith(("\n", "\r"))

    def rows() -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
        line, filled, blank = above + 1, 0, 0
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    filled += 1
                    yield line, cells
                else:
                    refuse_blank_lines(blank := blank + 1, filled, name)
                line = above + reader.line_num + 1
        except csv.Error as error:
            if not (
                filled and ends_in_mid_line() and line == above + reader.line_num and "end of" in str(error)
            ):
                raise InputError(f"{name}, line {line}: not valid CSV ({error}). Check its quotes.") from None
            yield line, []

    below = rows()
    header = next(below)[1]
    while not header[-1].strip():
        header.pop()
    return Sheet(header, above + 1, any(map(str.strip, top[:above])), separator, below, ends_in_mid_line)


def find_workbook_sheet(file: IO[bytes], name: object, score: HeaderScore, within: int) -> Sheet | None:
    """The one sheet of an .xlsx workbook that has the header."""
    from openpyxl import load_workbook

    def lines(sheet: Any) -> Iterator[str]:
        text, width = io.StringIO(), 0
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        sheet.reset_dimensions()  # Some writers state too few rows.
        with _workbook_faults(name):
            for cells in sheet.values:
                # A workbook leaves out the empty cells at the end of a row.
                width = max(width, len(cells))
                writer.writerow([*cells, *[None] * (width - len(cells))])
                yield text.getvalue()
                text.seek(text.truncate(0))

    with _workbook_faults(name):
        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
    found = {each.title: sheet for each in sheets if (sheet := find_sheet(lines(each), name, score, within))}
    if len(found) > 1:
        raise InputError(
            f"{name}: the sheets {' and '.join(found)} each hold such a table. Save one on its own."
        )
    return next(iter(found.values()), None)


@contextmanager
def _workbook_faults(name: object) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, SyntaxError, OSError):
        raise InputError(
            f"{name}: is a zip archive but no whole workbook. Unpack it, or copy it again."
        ) from None
