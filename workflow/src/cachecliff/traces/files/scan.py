"""The fast path for JSON Lines whose rows are all spelt alike and hold scalars and lists of integers.

Block traces are nearly all digits, and a general parser spends its time making an object of each. This reads
them straight into arrays. It accepts a subset of JSON and never reports an error: at anything else it
declines, and the general parser reads the same lines.
"""

import json
import re

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.traces.chain import RawIds
from cachecliff.traces.files.cells import NEGATIVE_SALT
from cachecliff.traces.files.table import Column, IdLists, Table, numbered
from cachecliff.traces.ragged import Ints, gather, offsets_of

Bytes = NDArray[np.uint8]
_FIELD = re.compile(rb'([{,] ?"([\w .-]+)" ?: ?)(\[[-\d, ]*\]|"[^"\\\n]*"|[-+.\w]+)')
_NEWLINE, _RETURN, _SPACE, _QUOTE, _COMMA, _MINUS, _ZERO, _OPEN, _BACKSLASH, _CLOSE, _END = b'\n\r ",-0[\\]}'
SCRATCH_VALUES = 1 << 25
_NOT_AN_INTEGER = -1
_TEN_TO_19 = 10**19


def scan_lines(chunk: bytes, name: str, first_line: int, scratch: Ints) -> tuple[Table, int] | None:
    """The rows of `chunk`, which ends with a newline, and its number of lines.

    `scratch` is kept between chunks, because mapping fresh memory costs more than the scan does. It has room
    for the worst case, of which only the pages written are ever mapped.
    """
    fields, at = [], 0
    while field := _FIELD.match(chunk, at):
        fields.append(field)
        at = field.end()
    is_list = np.array([field[3].startswith(b"[") for field in fields], np.bool_)
    if not is_list.any() or not all(field[1].startswith(b"," if field.start() else b"{") for field in fields):
        return None
    keys = b"".join(field[1] for field in fields)
    key_offsets = offsets_of(np.array([len(field[1]) for field in fields]))
    most_ids, most_rows = len(chunk) // 2 + 1, len(chunk) // len(keys) + 1
    needed = most_ids + (3 * len(fields) + 1) * most_rows
    if needed > len(scratch):
        return None
    ids = scratch[:most_ids].view(np.uint64)
    spans = scratch[most_ids:needed].reshape(-1, most_rows)
    lines, (starts, ends, values) = spans[0], np.split(spans[1:], 3)
    text = np.frombuffer(chunk, np.uint8)
    rows, line_count = _scan(
        text, np.frombuffer(keys, np.uint8), key_offsets, is_list, starts, ends, values, lines, ids
    )
    if not rows:
        return None
    columns: dict[str, Column] = {}
    for index, field in enumerate(fields):
        start, end, value = starts[index, :rows], ends[index, :rows], values[index, :rows]
        if is_list[index]:
            own = ids[: end[-1]].copy() if is_list.sum() == 1 else gather(ids, start, end - start)
            columns[field[2].decode()] = IdLists(own, end - start)
        elif value.min() != _NOT_AN_INTEGER:
            columns[field[2].decode()] = value.copy()
        else:
            scalars = b",".join(map(chunk.__getitem__, map(slice, start.tolist(), end.tolist())))
            try:
                columns[field[2].decode()] = json.loads(f"[{scalars.decode()}]")
            except ValueError:
                return None
    place = numbered(f"{name}, line", lines[:rows] + first_line)
    return Table(rows, columns, columns.__getitem__, place), line_count


@compiled
def _scan(
    text: Bytes,
    keys: Bytes,
    key_offsets: Ints,
    is_list: NDArray[np.bool_],
    starts: Ints,
    ends: Ints,
    values: Ints,
    lines: Ints,
    ids: RawIds,
) -> tuple[int, int]:
    # No rule below steps over a newline, and the text ends with one, so no index can run past the end.
    # Unsigned indices spare numba's test for a negative one at every byte.
    one, ten, zero = np.uint64(1), np.uint64(10), np.uint64(_ZERO)
    at = np.uint64(0)
    rows = line = id_count = 0
    while at < len(text):
        if text[at] != _NEWLINE and text[at] != _RETURN:
            for field in range(len(is_list)):
                for key_at in range(key_offsets[field], key_offsets[field + 1]):
                    if text[at] != keys[np.uint64(key_at)]:
                        return 0, 0
                    at += one
                if is_list[field]:
                    if text[at] != _OPEN:
                        return 0, 0
                    at += one
                    starts[field, rows] = id_count
                    more = text[at] != _CLOSE
                    while more:
                        negative = text[at] == _MINUS
                        at += np.uint64(negative)
                        first, value = at, np.uint64(0)
                        while text[at] - zero < ten:
                            value = value * ten + (text[at] - zero)
                            at += one
                        digits = at - first
                        if digits == 0 or (digits > 1 and text[first] == _ZERO):
                            return 0, 0
                        # Twenty digits fit in 64 bits only as 1…, and then a wrapped value is below 10^19.
                        if digits >= 20 and (
                            digits > 20 or text[first] != _ZERO + 1 or value < np.uint64(_TEN_TO_19)
                        ):
                            return 0, 0
                        if negative and value:
                            value = (~value + one) ^ np.uint64(NEGATIVE_SALT)
                        ids[np.uint64(id_count)] = value
                        id_count += 1
                        more = text[at] == _COMMA
                        if more:
                            at += one
                            if text[at] == _SPACE:
                                at += one
                    if text[at] != _CLOSE:
                        return 0, 0
                    at += one
                    ends[field, rows] = id_count
                    continue
                first, value = at, np.uint64(0)
                while text[at] - zero < ten:
                    value = value * ten + (text[at] - zero)
                    at += one
                digits = at - first
                if digits == 0 and text[at] == _QUOTE:
                    at += one
                    while text[at] != _QUOTE:
                        if text[at] == _NEWLINE or text[at] == _BACKSLASH:
                            return 0, 0
                        at += one
                    at += one
                else:
                    while text[at] != _COMMA and text[at] != _END:
                        if text[at] <= _QUOTE or text[at] | 32 == _END - 2:  # Space, quote, [ or {.
                            return 0, 0
                        at += one
                if at == first:
                    return 0, 0
                plain = at - first == digits and digits < 19 and (digits == 1 or text[first] != _ZERO)
                values[field, rows] = np.int64(value) if plain else _NOT_AN_INTEGER
                starts[field, rows], ends[field, rows] = first, at
            if text[at] != _END:
                return 0, 0
            at += one
            lines[rows] = line
            rows += 1
        if text[at] == _RETURN:
            at += one
        if text[at] != _NEWLINE:
            return 0, 0
        at += one
        line += 1
    return rows, line
