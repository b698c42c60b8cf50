"""Requests that are listed inside other records: a page of an export, a batch, a session or a scope of spans."""

from typing import Any

from cachecliff.errors import InputError
from cachecliff.traces.cells import decoded
from cachecliff.traces.clock import find_clock
from cachecliff.traces.columns import plain
from cachecliff.traces.options import CONTENT_ROLES, SPLITS
from cachecliff.traces.table import Table

_LISTS = (
    *("resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans", "observations"),
    *("payloads", "data", "requests", "records", "rows", "results", "items", "entries", "logs"),
)
MAX_DEPTH = 8


def unnested(table: Table, by: str | None) -> Table:
    """The innermost rows. They take the time, conversation and model of the record round them if they lack them."""
    for _ in range(MAX_DEPTH):
        name = next((name for name in _LISTS if _lists_requests(table, name)), None)
        if name is None:
            break
        table = _items(table, name, by)
        table.listed_under = name
    return table


def _lists_requests(table: Table, name: str) -> bool:
    if plain(name) not in table.names:
        return False
    # A WEKA record is a whole conversation, which its format takes apart. An agent's events have a type.
    is_own = table.has("hash_id_scope") or table.has("requests", "block_size") or table.has("type", "uuid")
    if is_own or any(map(table.has, CONTENT_ROLES)) or table.has("input", "conversation"):
        return False
    lists = [cell for cell in map(decoded, table.cells(name)) if isinstance(cell, list) and cell]
    return bool(lists) and all(isinstance(cell[0], dict) for cell in lists)


def _items(table: Table, name: str, by: str | None) -> Table:
    records: list[Any] = []
    places: list[tuple[int, int]] = []
    for row, cell in enumerate(map(decoded, table.cells(name))):
        if cell and not isinstance(cell, list):
            raise InputError(f"{table.place(row)}: {name} must be a list, as in the other rows. Fix the row.")
        records += cell or []
        places += [(row, number) for number in range(1, len(cell or []) + 1)]
    place = table.place  # Places outlive their tables, and must not keep them in memory.
    inner = Table.of_records(records, lambda at: f"{place(places[at][0])}, item {places[at][1]}")
    inner.renamed = table.renamed
    handed_down = {}
    for role in ("time", "conversation", *SPLITS, "synthetic", *([by] if by else [])):
        own = inner.has(role) or (role == "time" and table.has(role) and find_clock(inner))
        if not own and (column := table.name_of(role)):
            handed_down[column] = table.cells(role)
    if not handed_down:
        return inner
    for record, (row, _) in zip(records, places, strict=True):
        record.update({column: cells[row] for column, cells in handed_down.items()})
    inner = Table.of_records(records, inner.place)
    inner.renamed = table.renamed
    return inner
