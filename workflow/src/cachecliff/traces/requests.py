"""What a format gives, and what it is given."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.traces.cells import label
from cachecliff.traces.chain import RawIds
from cachecliff.traces.options import SPLITS, ReadOptions
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.table import IdLists, Place, Table
from cachecliff.traces.times import Times

if TYPE_CHECKING:
    from cachecliff.traces.tokenizer import ChatTokenizer

DEFAULT_BLOCK_TOKENS = 16
Message = dict[str, Any]
Chat = tuple[list[Message], dict[str, Any]]
MAX_LOOKUPS = 2_000_000_000
# Each optional array, and its value for the rows of a table that lacks it.
_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("think_s", "durations_s"), np.nan),
    **dict.fromkeys((*SPLITS, "group"), ""),
    **dict.fromkeys(("tokens", "chat"), None),
    "space": 0,
    "cached": -1,
}


@dataclass
class Requests:
    """Requests in file order, with their ids as the log gave them. Every array but `ids` has one value each.

    `counts` of the ids belong to each request, and the last `generated_counts` of those to its reply. Blocks
    are shared only within a scope. Scopes, conversations and parents are labels. 0 stands for no label and
    for a block size that the row does not state, and -1 for an unknown output length.
    """

    place: Place
    times: Times
    prompt_tokens: Ints
    output_tokens: Ints
    ids: RawIds
    counts: Ints
    generated_counts: Ints
    block_sizes: Ints
    scopes: Ints
    conversations: Ints
    parents: Ints
    # Arrays that only some logs or some readings have, by the names of _ABSENT.
    extras: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of_table(
        cls, table: Table, reading: "Reading", prompt_tokens: Ints, blocks: IdLists | None = None
    ) -> "Requests":
        """With the columns that mean the same in every format."""
        times = table.column("time")
        models, adapters, salts = map(table.labels, SPLITS)
        extras = {}
        if reading.detail:
            extras = {role: table.texts(role) for role in SPLITS} | {"space": np.zeros(table.rows, np.int64)}
            reading.split_names |= {role: name for role in SPLITS if (name := table.name_of(role))}
            extras["cached"] = table.token_counts("cache_read", required=False)
        if reading.by:
            extras["group"] = table.texts(reading.by)
        for role, name in (("think", "think_s"), ("duration", "durations_s")):
            if table.has(role):
                extras[name] = np.array(table.cells(role), float) / (
                    1000 if table.name_of(role) == "delay" else 1
                )
        reading.models.update(models.tolist() if models.any() else [0])
        return cls(
            place=table.place,
            times=table.cells("time") if isinstance(times, IdLists) else times,
            prompt_tokens=prompt_tokens,
            output_tokens=table.token_counts("output", required=False),
            ids=blocks.ids if blocks else np.empty(0, np.uint64),
            counts=blocks.counts if blocks else np.zeros(table.rows, np.int64),
            generated_counts=np.zeros(table.rows, np.int64),
            block_sizes=np.zeros(table.rows, np.int64),
            scopes=within(models, within(adapters, salts)),
            conversations=table.labels("conversation"),
            parents=table.labels("parent"),
            extras=extras,
        )

    def confine(self, labels: Ints) -> None:
        """Ids mean nothing outside their label, so no change of model or salt could make them match."""
        self.scopes = within(self.scopes, labels)
        if "space" in self.extras:
            self.extras["space"] = within(self.extras["space"], labels)

    @classmethod
    def joined(cls, parts: Sequence["Requests"]) -> "Requests":
        """All but the times, which are settled apart."""
        offsets = offsets_of(np.array([len(part.counts) for part in parts]))
        places = [part.place for part in parts]

        def place(row: int) -> str:
            part = int(np.searchsorted(offsets, row, "right")) - 1
            return places[part](int(row - offsets[part]))

        arrays = vars(parts[0]).keys() - {"place", "times", "extras"}
        columns = {name: np.concatenate([vars(part)[name] for part in parts]) for name in arrays}
        extras = {
            name: np.concatenate([part.extras.get(name, np.full(len(part.counts), absent)) for part in parts])
            for name, absent in _ABSENT.items()
            if any(name in part.extras for part in parts)
        }
        return cls(place, [], **columns, extras=extras)


def within(scopes: Ints, labels: Ints | int) -> Ints:
    """A narrower scope for each label. The product wraps round, as a hash should."""
    return scopes * (label("scope") | 1) + labels


@dataclass
class Reading:
    """The state of one read. A format adds its assumptions here."""

    options: ReadOptions
    detail: bool = False
    by: str | None = None
    evidence: Evidence = Evidence.MEASURED
    block_tokens: int = 0
    partial_blocks: bool = False
    times_ns: Ints | None = None
    named_time_unit: str | None = None
    models: set[int] = field(default_factory=set)
    split_names: dict[str, str] = field(default_factory=dict)
    key_id: str | None = None
    # A note may hold {}, for the number of rows that it is about.
    notes: Counter[str] = field(default_factory=Counter)
    # These name files or models, so a converted trace leaves them out.
    private_notes: list[str] = field(default_factory=list)

    def note(self, text: str, count: int = 1) -> None:
        if count:
            self.notes[text] += int(count)

    def assumptions(self) -> list[str]:
        return [text.replace("{}", f"{count:,}") for text, count in self.notes.items()]

    def cut_blocks(self) -> int:
        """The block size for a log that is not yet cut into blocks."""
        self.block_tokens = self.options.block_tokens or DEFAULT_BLOCK_TOKENS
        why = "" if self.options.block_tokens else " (--block-tokens changes it)"
        self.note(f"Prompts were cut into blocks of {self.block_tokens} tokens{why}. Only full blocks count.")
        return self.block_tokens

    @cached_property
    def tokenizer(self) -> "ChatTokenizer":
        from cachecliff.traces.tokenizer import ChatTokenizer

        tokenizer = ChatTokenizer(self.options.tokenizer or "")
        self.private_notes.append(
            f"The tokenizer is that of {self.options.tokenizer}, for every model in the log."
        )
        self.note(f"The tokenizer and chat template have SHA-256 {tokenizer.sha256}.")
        return tokenizer


@dataclass(frozen=True)
class Format:
    """`read` sees each table as it comes, and `finish` all requests at the end."""

    name: str
    matches: Callable[[Table], bool]
    read: Callable[[Table, Reading], Requests]
    finish: Callable[[Requests, Reading], None] = lambda requests, reading: None
    time_unit: str = "s"


def refuse_too_many(lookups: int, place: str) -> None:
    if lookups > MAX_LOOKUPS:
        raise InputError(
            f"{place}: the log has over {MAX_LOOKUPS:,} blocks. Use a part of it, or larger blocks."
        )
