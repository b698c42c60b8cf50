"""Some rows of a log, whatever held them, with columns found by role and checked as they are taken."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.cells import ids_in_text, is_blank, is_rounded, name_label, raw_id, shown, whole_number
from cachecliff.traces.chain import RawIds
from cachecliff.traces.options import COLUMN_NAMES, MAX_TOKENS
from cachecliff.traces.ragged import Ints

Place = Callable[[int], str]
"""From a row's index to its file and line, for a message."""
UNKNOWN = -1
_OPTIONAL_ROLES = ("model", "conversation", "output", "block_size", "system")


@dataclass(frozen=True)
class IdLists:
    ids: RawIds
    counts: Ints

    def rows(self) -> list[RawIds]:
        return np.split(self.ids, np.cumsum(self.counts)[:-1])


Column = list[Any] | Ints | IdLists


def plain(name: str) -> str:
    """`Input Length`, `inputLength` and `input_length` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def numbered(prefix: str, numbers: Sequence[int] | Ints) -> Place:
    return lambda row: f"{prefix} {numbers[row]}"


class Table:
    def __init__(self, rows: int, names: Iterable[str], fetch: Callable[[str], Column], place: Place) -> None:
        self.rows, self.place, self._fetch = rows, place, fetch
        self.renamed: Mapping[str, str] = {}
        self.names: dict[str, list[str]] = {}
        for name in sorted(names):
            self.names.setdefault(plain(name), []).append(name)

    @classmethod
    def of_records(cls, records: list[Any], place: Place) -> "Table":
        for row, record in enumerate(records):
            if not isinstance(record, dict):
                raise InputError(
                    f"{place(row)}: a request must be a JSON object, but this is {shown(record)}."
                )
            if isinstance(record.get("body"), dict):
                records[row] = record | record["body"]
        names: set[str] = set().union(*records)
        return cls(len(records), names, lambda name: [record.get(name) for record in records], place)

    def name_of(self, role: str) -> str | None:
        """The column that plays this role. A name that is no role stands for itself."""
        if role in self.renamed:
            name = self.renamed[role]
            found = plain(name) in self.names or all(map(self._holds, name.split("+")))
            return name if name and found else None
        known = COLUMN_NAMES.get(role, role).split()
        return next((self._spellings(name)[0] for name in known if plain(name) in self.names), None)

    def _holds(self, name: str) -> bool:
        """Whether this is a column, or a path into one."""
        return plain(name) in self.names or plain(name.split(".")[0]) in self.names

    def _spellings(self, name: str) -> list[str]:
        """The exact one first: a log shipper adds its own `@timestamp` beside the request's `timestamp`."""
        return sorted(self.names[plain(name)], key=lambda spelling: spelling != name)

    def has(self, *roles: str) -> bool:
        return all(map(self.name_of, roles))

    def column(self, role: str) -> Column:
        if (name := self.name_of(role)) is None:
            return [None] * self.rows
        if role == "time" and "+" in name and name not in self.names.get(plain(name), ()):
            parts = zip(*(_listed(self.named(part)) for part in name.split("+")), strict=True)
            return [None if any(map(is_blank, cells)) else " ".join(map(str, cells)) for cells in parts]
        column = self.named(name)
        if role in _OPTIONAL_ROLES and role not in self.renamed:
            # A log may rename a field partway. A blank here is no error, so it must not hide the other name.
            present = [other for other in COLUMN_NAMES[role].split() if plain(other) in self.names]
            column = reduce(_filled, map(self.named, present[1:]), column)
        return column

    def named(self, name: str) -> Column:
        """A column by its own name, in any spelling. `a.b` reaches into the objects in `a`."""
        if not self._holds(name):
            return [None] * self.rows
        head, *path = [name] if plain(name) in self.names else name.split(".")
        column = reduce(_filled, map(self._fetch, self._spellings(head)))
        for key in path:
            column = [cell.get(key) if isinstance(cell, dict) else None for cell in _listed(column)]
        return column

    def open_object(self, name: str) -> None:
        """Offer the keys of this object as columns too, whether it is nested or flattened to `name.key`."""
        outer, prefix = self._fetch, f"{name}.".casefold()
        flat = [each for each in chain(*self.names.values()) if each.casefold().startswith(prefix)]
        sources = {each[len(prefix) :]: each for each in flat}
        objects = _listed(self.named(name)) if self._holds(name) else []
        keys = set(sources).union(*(cell for cell in objects if isinstance(cell, dict)))
        inner = {key for key in keys if plain(key) not in self.names}
        for key in sorted(inner):
            self.names.setdefault(plain(key), []).append(key)

        def fetch(key: str) -> Column:
            if key not in inner or key in sources:
                return outer(sources[key] if key in inner else key)
            return [cell.get(key) if isinstance(cell, dict) else None for cell in objects]

        self._fetch = fetch

    def cells(self, role: str) -> list[Any]:
        return _listed(self.column(role))

    def nested(self, role: str) -> list[Any]:
        """Cells that hold lists, which a CSV or a database export writes as JSON in a string."""
        cells = self.cells(role)
        for row, cell in enumerate(cells):
            try:
                if isinstance(cell, str) and cell.strip():
                    cells[row] = json.loads(cell)
            except (ValueError, RecursionError):
                raise self.refusal(row, role, cell, "a JSON list") from None
        return cells

    def refusal(self, row: int, role: str, cell: Any, wanted: str) -> InputError:
        name = self.name_of(role) or self.renamed.get(role) or COLUMN_NAMES.get(role, role).split()[0]
        way_out = f", or name another column with --column {role}=NAME" if role in COLUMN_NAMES else ""
        return InputError(
            f"{self.place(row)}: {name} is {shown(cell)} but must be {wanted}. Fix the row{way_out}."
        )

    def token_counts(self, role: str, *, required: bool = True) -> Ints:
        """Whole numbers of tokens, or UNKNOWN for a blank that is allowed."""
        if not required and not self.has(role):
            return np.full(self.rows, UNKNOWN)
        column = self.column(role)
        if isinstance(column, np.ndarray) and column.min() >= 0 and column.max() <= MAX_TOKENS:
            return column
        counts = np.full(self.rows, UNKNOWN)
        for row, cell in enumerate(_listed(column)):
            count = cell if type(cell) is int else whole_number(cell)
            if count is not None and 0 <= count <= MAX_TOKENS:
                counts[row] = count
            elif required or not is_blank(cell):
                raise self.refusal(row, role, cell, f"a whole number of tokens from 0 to {MAX_TOKENS:,}")
        return counts

    def texts(self, role: str) -> NDArray[Any]:
        return np.array(["" if is_blank(cell) else str(cell).strip() for cell in self.cells(role)], object)

    def labels(self, role: str) -> Ints:
        """Equal names give equal numbers, and a blank gives 0."""
        if not self.has(role):
            return np.zeros(self.rows, np.int64)
        cells = [str(cell) if isinstance(cell, list | dict) else cell for cell in self.cells(role)]
        known = {cell: name_label(cell) for cell in set(cells)}
        if any(map(is_rounded, known)):
            row = next(row for row, cell in enumerate(cells) if is_rounded(cell))
            raise self.refusal(row, role, cells[row], "an id with all its digits, which a float has lost")
        return np.array([known[cell] for cell in cells], np.int64)

    def id_lists(self, role: str) -> IdLists:
        column = self.column(role)
        if isinstance(column, IdLists):
            return column
        rows = _listed(column)
        for row, cell in enumerate(rows):
            rows[row] = ids_in_text(cell, only_numbers=role != "hashes") if isinstance(cell, str) else cell
            if not isinstance(rows[row], list):
                raise self.refusal(row, role, cell, "a whole list of ids")
        counts = np.fromiter(map(len, rows), np.int64, self.rows)
        ids = list(chain.from_iterable(rows))
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 2**64:
            return IdLists(np.array(ids, np.uint64), counts)
        packed = array("Q")
        for row, cell in enumerate(rows):
            try:
                packed.extend(map(raw_id, cell))
            except TypeError:
                wanted = "a list of integers or strings only (a float has lost an id's last digits)"
                raise self.refusal(row, role, cell, wanted) from None
        return IdLists(np.array(packed, np.uint64), counts)


def _filled(column: Column, other: Column) -> Column:
    pairs = zip(_listed(column), _listed(other), strict=True)
    return [spare if is_blank(cell) else cell for cell, spare in pairs]


def _listed(column: Column) -> list[Any]:
    if isinstance(column, IdLists):
        return [row.tolist() for row in column.rows()]
    return column if isinstance(column, list) else list(column.tolist())
