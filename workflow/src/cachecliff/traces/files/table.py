"""Some rows of a log, whatever held them. A column is found by its name or its role, and checked as it is taken."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import (
    all_spelt,
    as_object,
    exact_scientific,
    ids_in_text,
    is_blank,
    is_rounded,
    name_in,
    name_label,
    raw_id,
    shown,
    significant_digits,
    whole_number,
)
from cachecliff.traces.options import COLUMN_NAMES, MAX_TOKENS
from cachecliff.traces.ragged import Ints

Place = Callable[[int], str]
"""From a row's index to its file and line, for a message."""
UNKNOWN = -1
_NAME = re.compile(r"[\w.-]{1,40}")
_TELLING = re.compile("hash|token|prompt|input|message|session|conv|time", re.IGNORECASE)
# A log may rename one of these partway. A blank is no error in them, so it must not hide the other name.
_OPTIONAL_ROLES = {
    "model",
    "conversation",
    "output",
    "block_size",
    "system",
    "tools",
    "cache_read",
    "cache_write",
    "adapter",
    "agent",
    "status",
    "max_tokens",
}


@dataclass(frozen=True, eq=False, repr=False)
class IdLists:
    ids: NDArray[np.uint64]
    counts: Ints

    def rows(self) -> list[NDArray[np.uint64]]:
        return np.split(self.ids, np.cumsum(self.counts)[:-1])


Column = list[Any] | Ints | IdLists


@lru_cache(1 << 12)
def plain(name: str) -> str:
    """`Input Length`, `inputLength`, `input_length` and `input.length` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


class Columns:
    def __init__(self, rows: int, names: Iterable[str], fetch: Callable[[str], Column]) -> None:
        self.rows, self._fetch = rows, fetch
        self.names: dict[str, list[str]] = {}
        self._insides: dict[str, Columns] = {}
        for name in sorted(names):
            self.names.setdefault(plain(name), []).append(name)

    def holds(self, path: str) -> bool:
        return self._locate(path) is not None

    def spelling(self, path: str) -> str:
        """The log's own spelling of a column that it holds."""
        return self._spellings(path)[0] if plain(path) in self.names else path

    def named(self, path: str) -> Column:
        """A column in any spelling. `a.b` reaches into the objects in `a`, whose keys may hold dots too."""
        if not (found := self._locate(path)):
            return [None] * self.rows
        owner, name = found
        return reduce(filled, map(owner._fetch, owner._spellings(name)))

    def first(self, *paths: str) -> list[Any]:
        """For each row, the first of these that is not blank."""
        columns = [self.named(path) for path in paths if self.holds(path)]
        return listed(reduce(filled, columns)) if columns else [None] * self.rows

    def summed(self, *paths: str) -> list[Any]:
        """For each row, the sum of these counts. It is blank if they all are."""
        return list(map(_sum, zip(*map(self.first, paths), strict=True)))

    def open_object(self, path: str) -> None:
        """Offer the keys of this object as columns too, whether it is nested or flattened to `path.key`."""
        start = plain(path.partition(".")[0])
        if f" {start}" not in " " + " ".join(self.names):
            return
        outer, prefix = self._fetch, f"{path}.".casefold()
        sources: dict[str, Callable[[], Column]] = {}
        if found := self._locate(path):
            inside = found[0]._inside(found[1])
            sources = {key: lambda key=key: inside.named(key) for key in chain(*inside.names.values())}  # type: ignore[misc]
        for name in chain(*self.names.values()):
            if name.casefold().startswith(prefix):
                sources[name[len(prefix) :]] = lambda name=name: outer(name)  # type: ignore[misc]
        if not sources:
            return
        own = set(chain(*self.names.values()))
        for key in sorted(sources):
            self._insides.pop(plain(key), None)
            if plain(key) not in self.names:
                self.names[plain(key)] = [key]

        def fetch(key: str) -> Column:
            if key not in sources:
                return outer(key)
            return filled(outer(key), sources[key]()) if key in own else sources[key]()

        self._fetch = fetch

    def add_column(self, name: str, cells: list[Any]) -> None:
        """Unless the log has a column of this name."""
        if plain(name) not in self.names:
            outer, self.names[plain(name)] = self._fetch, [name]
            self._fetch = lambda key: list(cells) if key == name else outer(key)

    def _spellings(self, name: str) -> list[str]:
        """The exact one first: a log shipper adds its own `@timestamp` beside the request's `timestamp`."""
        return sorted(self.names[plain(name)], key=lambda spelling: spelling != name)

    def _locate(self, path: str) -> "tuple[Columns, str] | None":
        if plain(path) in self.names:
            return self, path
        at = len(path)
        while (at := path.rfind(".", 0, at)) > 0:
            if plain(path[:at]) in self.names and (found := self._inside(path[:at])._locate(path[at + 1 :])):
                return found
        return None

    def _inside(self, name: str) -> "Columns":
        if plain(name) not in self._insides:
            column = self.named(name)
            objects = list(map(as_object, column)) if isinstance(column, list) else []
            self._insides[plain(name)] = Columns(self.rows, *of_objects(objects))
        return self._insides[plain(name)]


def of_objects(objects: Sequence[dict[str, Any]]) -> tuple[set[str], Callable[[str], Column]]:
    """The names of the columns that these rows make, and a way to fetch each."""
    return set().union(*objects), lambda name: [each.get(name) for each in objects]


def filled(column: Column, other: Column) -> Column:
    pairs = zip(listed(column), listed(other), strict=True)
    return [spare if is_blank(cell) else cell for cell, spare in pairs]


def listed(column: Column) -> list[Any]:
    if isinstance(column, IdLists):
        return [row.tolist() for row in column.rows()]
    return column if isinstance(column, list) else list(column.tolist())


class NotALogError(InputError):
    """The file holds no requests. An agent's or a gateway's folder has such files beside its logs."""


def numbered(prefix: str, numbers: Sequence[int] | Ints) -> Place:
    return lambda row: f"{prefix} {numbers[row]}"


@lru_cache(1 << 10)
def _names_by_start(role: str) -> dict[str, list[tuple[int, str]]]:
    """A role's usual names with their ranks, under each column that could be or hold one."""
    names: dict[str, list[tuple[int, str]]] = {}
    for rank, name in enumerate(COLUMN_NAMES[role].split() if role in COLUMN_NAMES else [role]):
        for start in accumulate(map(plain, name.split("."))):
            names.setdefault(start, []).append((rank, name))
    return names


class Table(Columns):
    """A role goes to the column that the user names, else to one on offer, else to one of a usual name."""

    def __init__(self, rows: int, names: Iterable[str], fetch: Callable[[str], Column], place: Place) -> None:
        super().__init__(rows, names, fetch)
        self.place = place
        # The key of the list that held these rows, if one did.
        self.listed_under = ""
        # Each row's place among all rows of the log.
        self.numbers: Ints = np.arange(rows)
        # Not 0 for a row that the server turned away for want of capacity.
        self.rejected: Ints | None = None
        self.renamed: Mapping[str, str] = {}
        self._offered: dict[str, tuple[str, list[Any]]] = {}

    @classmethod
    def of_records(cls, records: list[Any], place: Place) -> "Table":
        for row, record in enumerate(records):
            if not isinstance(record, dict):
                raise NotALogError(
                    f"{place(row)}: a request must be a JSON object, but this is {shown(record)}."
                )
            if isinstance(record.get("body"), dict):
                records[row] = record | record["body"]
        return cls(len(records), *of_objects(records), place)

    def inner(self, records: list[Any], place: Place) -> "Table":
        """Of records that stand inside these rows. The user's names hold for them too."""
        table = Table.of_records(records, place)
        table.renamed = self.renamed
        return table

    def take(self, rows: Sequence[int]) -> "Table":
        """These rows. One may be taken more than once."""

        def pick(column: Column) -> list[Any]:
            return list(map(listed(column).__getitem__, rows))

        fetch, place = self._fetch, self.place
        names = chain(*self.names.values())
        taken = Table(len(rows), names, lambda name: pick(fetch(name)), lambda row: place(rows[row]))
        taken.renamed, taken.numbers = self.renamed, self.numbers[list(rows)]
        taken.rejected = None if self.rejected is None else self.rejected[list(rows)]
        taken._offered = {role: (name, pick(cells)) for role, (name, cells) in self._offered.items()}
        return taken

    def offer(self, role: str, *paths: str) -> None:
        """Give the role to the first of these that a row has."""
        if held := list(filter(self.holds, paths)):
            self.derive(role, held[0], self.first(*held))

    def offer_sum(self, role: str, *paths: str) -> None:
        if held := list(filter(self.holds, paths)):
            self.derive(role, held[0], self.summed(*held))

    def derive(self, role: str, name: str, cells: list[Any]) -> None:
        self._offered[role] = name, cells

    def derive_rows(self, names: Mapping[str, str], rows: list[tuple[Any, ...]]) -> None:
        """Each row has a cell for each of the roles in `names`."""
        for (role, name), cells in zip(names.items(), zip(*rows, strict=True), strict=True):
            self.derive(role, name, list(cells))

    def name_of(self, role: str) -> str | None:
        """The column that plays this role. A name that is no role stands for itself."""
        if role in self.renamed:
            name = self.renamed[role]
            return name if name and (self.holds(name) or all(map(self.holds, name.split("+")))) else None
        if role in self._offered:
            return self._offered[role][0]
        return next(map(self.spelling, self._usual(role)), None)

    def _usual(self, role: str) -> list[str]:
        # Every role is looked up in every table, so only the names that start with one of its columns are tried.
        likely = _names_by_start(role)
        found = sorted({each for key in likely.keys() & self.names.keys() for each in likely[key]})
        return [name for _, name in found if self.holds(name)]

    def has(self, *roles: str) -> bool:
        return all(map(self.name_of, roles))

    def column(self, role: str) -> Column:
        if (name := self.name_of(role)) is None:
            return [None] * self.rows
        if role in self.renamed:
            if "+" not in name or name in self.names.get(plain(name), ()):
                return self.named(name)
            if role == "input":
                return self.summed(*name.split("+"))
            return list(map(_joined, zip(*map(self.first, name.split("+")), strict=True)))
        if role in self._offered:
            return list(self._offered[role][1])
        if role == "salt" and len(salts := [listed(self.named(each)) for each in self._usual(role)]) > 1:
            return ["|".join(filter(None, map(name_in, cells))) for cells in zip(*salts, strict=True)]
        if role in _OPTIONAL_ROLES:
            return reduce(filled, map(self.named, self._usual(role)))
        return self.named(name)

    def cells(self, role: str) -> list[Any]:
        return listed(self.column(role))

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

    def fields(self) -> str:
        """For a message. A key or a header cell could be prose, so only those that look like names are shown."""

        def paths(cell: Any, path: str) -> Iterator[str]:
            keys = [key for key in as_object(cell) if _NAME.fullmatch(key)] if path.count(".") < 4 else []
            yield from (
                (each for key in keys for each in paths(as_object(cell)[key], f"{path}.{key}"))
                if keys
                else [path]
            )

        tops = [names[0] for names in self.names.values() if _NAME.fullmatch(names[0])]
        names = [each for top in tops for each in paths(next(filter(None, self.first(top)), None), top)]
        names = names if len(names) <= 30 else sorted(names, key=lambda name: not _TELLING.search(name))
        return f"Its fields are: {', '.join([name for name in names if name != 'file'][:30]) or 'none'}."

    def refusal(self, row: int, role: str, cell: Any, wanted: str) -> InputError:
        name = self.name_of(role) or self.renamed.get(role) or COLUMN_NAMES.get(role, role).split()[0]
        way_out = f", or name another column with --column {role}=NAME" if role in COLUMN_NAMES else ""
        return InputError(
            f"{self.place(row)}: {name} is {shown(cell)} but must be {wanted}. Fix the row{way_out}."
        )

    def token_counts(self, role: str, *, required: bool = True, lenient: bool = False) -> Ints:
        """Whole numbers of tokens. UNKNOWN stands for a blank that is allowed, and if lenient for any other."""
        if not required and not self.has(role):
            return np.full(self.rows, UNKNOWN)
        column = self.column(role)
        if isinstance(column, np.ndarray) and column.min() >= 0 and column.max() <= MAX_TOKENS:
            return column
        cells, counts, digits = listed(column), np.full(self.rows, UNKNOWN), 0
        if all_spelt(cells, r"\d{1,7}"):
            return np.fromiter(map(int, cells), np.int64, len(cells))
        for row, cell in enumerate(cells):
            count = cell if type(cell) is int else whole_number(cell)
            if count is None and significant_digits(cell):
                count = exact_scientific(cell, digits := digits or max(map(significant_digits, cells)))
                if count is None and not lenient:
                    raise self.refusal(
                        row, role, cell, "a count with all its digits, which a spreadsheet drops"
                    )
            if count is not None and 0 <= count <= MAX_TOKENS:
                counts[row] = count
            elif required or not (lenient or not name_in(cell)):
                raise self.refusal(row, role, cell, f"a whole number of tokens from 0 to {MAX_TOKENS:,}")
        return counts

    def texts(self, role: str) -> NDArray[Any]:
        return np.array(list(map(name_in, self.cells(role))), object)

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
        rows = listed(column)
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


def _joined(cells: Sequence[Any]) -> str | None:
    return None if any(map(is_blank, cells)) else " ".join(map(str, cells))


def _sum(cells: Sequence[Any]) -> Any:
    """The first cell that is no count stands for the sum, so that it is refused as itself."""
    given = [cell for cell in cells if not is_blank(cell)]
    others = [cell for cell in given if whole_number(cell) is None]
    return others[0] if others else sum(whole_number(cell) or 0 for cell in given) if given else None
