"""Some rows of a log, whatever held them, with columns found by name or by a path into nested objects."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import chain
from typing import Any

import numpy as np

from cachecliff.traces.cells import as_object, is_blank
from cachecliff.traces.chain import RawIds
from cachecliff.traces.ragged import Ints


@dataclass(frozen=True, eq=False, repr=False)
class IdLists:
    ids: RawIds
    counts: Ints

    def rows(self) -> list[RawIds]:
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

    def add_column(self, name: str, value: Any) -> None:
        """The same value in every row, unless the log has a column of this name."""
        if plain(name) not in self.names:
            outer, rows, self.names[plain(name)] = self._fetch, self.rows, [name]
            self._fetch = lambda key: [value] * rows if key == name else outer(key)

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
