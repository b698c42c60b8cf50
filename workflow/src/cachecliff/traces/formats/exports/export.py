"""What is known of one program's logs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cachecliff.traces.files.cells import name_in
from cachecliff.traces.files.table import Table


@dataclass(eq=False, repr=False)
class File:
    """What a mapping remembers from one table of a file to the next, and in `links` from file to file."""

    name: str
    links: dict[Any, Any]
    state: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Export:
    """`map` offers the table's columns for their roles, and says which rows are requests."""

    name: str
    matches: Callable[[Table], bool]
    map: Callable[[Table, File], list[bool]]
    time_unit: str = ""
    # Whether the keys of `request`, `usage` and the like count as columns.
    opens_objects: bool = True
    # For an engine's own log: how to make it hold whole prompts.
    recipe: str = ""
    # It logs others' calls, whose rows have text, counts, both or neither, as each client chose.
    is_gateway: bool = False


def words(table: Table, *paths: str) -> list[str]:
    """For each row, the first of these in lower case, or ""."""
    return [name_in(cell).lower() for cell in table.first(*paths)]


def has_prompt(table: Table) -> list[bool]:
    """A call that failed before it reached a model has no tokens, and most other rows have no count at all."""
    counts = (table.cells(role) for role in ("input", "cache_read", "cache_write"))
    counted = [any(name_in(cell) not in ("", "0") for cell in cells) for cells in zip(*counts, strict=True)]
    return [known or bool(text) for known, text in zip(counted, table.cells("messages"), strict=True)]
