"""What a format gives, and what it is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.traces.chain import IdTree, RawIds, chain
from cachecliff.traces.files.cells import is_true, label, name_in, name_label, whole_number
from cachecliff.traces.files.table import UNKNOWN, IdLists, Place, Table, plain
from cachecliff.traces.options import SPLITS, ReadOptions
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.times import UNIT_NS, Times, parse_number, unit_in
from cachecliff.traces.trace import SourceFile
from cachecliff.traces.tree import BlockTree

if TYPE_CHECKING:
    from cachecliff.traces.formats.tokenizer import ChatTokenizer

DEFAULT_BLOCK_TOKENS = 16
MAX_REPLIES = 1024
NO_PROMPT = 2
# How the status of a call that failed begins.
FAILED = ("4", "5", "fail", "err", "time", "abort", "cancel")
Message = dict[str, Any]
Chat = tuple[list[Message], dict[str, Any]]
_MAIN_AGENT = [0, *map(name_label, ("false", "False", "FALSE"))]
_REPLY_IDS = ("chatcmpl-", "cmpl-", "msg_", "resp_")
# Each optional array, and its value for the rows of a table that lacks it.
_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("think_s", "durations_s"), np.nan),
    # The row's own account of its tokens, which usage.py settles.
    **dict.fromkeys(("stated", "cached", "written", "total", "adds_cached"), UNKNOWN),
    # A hash of the request's id, its file's number, and whether its text is known to be incomplete.
    **dict.fromkeys(("id", "file", "lacks_text"), 0),
    # Its place among the log's rows. Whether it was turned away (1, or NO_PROMPT), and whether it is a later try.
    **dict.fromkeys(("row", "rejected", "retry"), 0),
    # How many tries came before it by its own account, and its limit on each of its replies.
    **dict.fromkeys(("attempt", "max_tokens"), UNKNOWN),
    "replies": 1,
    # What a row of block ids may state: their size, and the label of the turn before.
    **dict.fromkeys(("block_size", "parent"), 0),
    # Where the row's ids are in `Reading.logged` and how many it has there, and the id of all its other blocks.
    **dict.fromkeys(("tip", "kept", "fill", "reply_fill"), 0),
    # For Details only. The space is the scope without the splits.
    **dict.fromkeys((*SPLITS, "group"), ""),
    **dict.fromkeys(("tokens", "chat", "reply"), None),
    "space": 0,
}


@dataclass(eq=False, repr=False)
class Requests:
    """Requests in file order. Every array but `ids` has one value each.

    A table's `ids` are as the log gave them, until `store_ids` moves them into the reading's tree. A request has
    `counts` blocks, and the last `generated_counts` of those are its reply's. Blocks
    are shared only within a scope. Scopes and conversations are labels, and 0 stands for none. An unknown
    output length is -1.
    """

    place: Place
    times: Times
    prompt_tokens: Ints
    output_tokens: Ints
    ids: RawIds
    counts: Ints
    generated_counts: Ints
    scopes: Ints
    conversations: Ints
    # Arrays that only some logs or some readings have, by the names of _ABSENT.
    extras: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of_table(
        cls, table: Table, reading: "Reading", prompt_tokens: Ints, blocks: IdLists | None = None
    ) -> "Requests":
        """With the columns that mean the same in every format."""
        times = table.column("time")
        models, adapters, salts = map(table.labels, SPLITS)
        conversations = table.labels("conversation")
        if table.has("agent"):
            agents = table.labels("agent")
            conversations = np.where(
                ~np.isin(agents, _MAIN_AGENT) & (conversations != 0),
                within(conversations, agents),
                conversations,
            )
        extras: dict[str, NDArray[Any]] = {}
        reading.has_delays |= plain(table.name_of("think") or "").startswith("delay")
        if reading.detail:
            extras = {role: table.texts(role) for role in SPLITS} | {"space": np.zeros(table.rows, np.int64)}
            extras["cached"] = table.token_counts("cache_read", required=False, lenient=True)
            reading.split_names |= {role: name for role in SPLITS if (name := table.name_of(role))}
        if reading.by:
            extras["group"] = table.texts(reading.by)
        for role, name in (("think", "think_s"), ("duration", "durations_s")):
            if table.has(role):
                extras[name] = _seconds(table, role)
        if table.name_of("request") not in (None, table.name_of("conversation")):
            extras["id"] = _request_ids(table, reading)
        extras |= {"row": table.numbers} | _demand(table)
        reading.note(
            "Requests with an adapter, each of which has its own blocks: {}.", np.count_nonzero(adapters)
        )
        reading.models.update(models.tolist() if models.any() else [0])
        return cls(
            place=table.place,
            times=table.cells("time") if isinstance(times, IdLists) else times,
            prompt_tokens=prompt_tokens,
            output_tokens=_outputs(table),
            ids=blocks.ids if blocks else np.empty(0, np.uint64),
            counts=blocks.counts if blocks else np.zeros(table.rows, np.int64),
            generated_counts=np.zeros(table.rows, np.int64),
            scopes=within(models, within(adapters, salts)),
            conversations=conversations,
            extras=extras,
        )

    def store_ids(self, reading: "Reading") -> None:
        if "tip" not in self.extras:
            self.extras["tip"], self.extras["kept"] = reading.logged.add(self.ids, self.counts), self.counts
            self.ids = np.empty(0, np.uint64)

    def logged_ids(self, reading: "Reading", rows: Ints | slice) -> RawIds:
        return reading.logged.ids_of(self.extras["tip"][rows], self.extras["kept"][rows])

    def tree(self, reading: "Reading", scopes: Ints | None = None) -> BlockTree:
        return chain(
            reading.logged,
            self.extras["tip"],
            self.counts,
            self.scopes if scopes is None else scopes,
            generated_counts=self.generated_counts if reading.options.cache_generated else None,
            kept=self.extras["kept"],
            fills=self.extras.get("fill"),
            reply_fills=self.extras.get("reply_fill"),
        )

    def keep(self, rows: Ints) -> None:
        place = self.place
        self.place = lambda row: place(int(rows[row]))
        for name in vars(self).keys() - {"place", "times", "extras", "ids"}:
            setattr(self, name, getattr(self, name)[rows])
        self.extras = {name: values[rows] for name, values in self.extras.items()}

    def extra(self, name: str) -> NDArray[Any]:
        return self.extras[name] if name in self.extras else np.full(len(self.counts), _ABSENT[name])

    def private_labels(self) -> Ints:
        """A label of its own for each request, which no log that is converted separately will have."""
        return label(self.prompt_tokens.tobytes(), self.output_tokens.tobytes()) ^ np.arange(len(self.counts))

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
            name: np.concatenate([part.extra(name) for part in parts])
            for name in _ABSENT
            if any(name in part.extras for part in parts)
        }
        return cls(place, [], **columns, extras=extras)


def _outputs(table: Table) -> Ints:
    """A call that failed logs 0 tokens, which is not what its client wanted."""
    outputs = table.token_counts("output", required=False)
    failed = np.zeros(table.rows, bool) if table.rejected is None else table.rejected > 0
    if table.has("status") and not outputs.all():
        failed |= [str(cell).lower().startswith(FAILED) for cell in table.cells("status")]
    return np.where(failed & (outputs == 0), UNKNOWN, outputs)


def _demand(table: Table) -> dict[str, Ints]:
    found = {
        role: table.token_counts(role, required=False, lenient=True)
        for role in ("max_tokens", "replies")
        if table.has(role)
    }
    if "replies" in found:
        found["replies"] = np.maximum(found["replies"], 1)
        for row in np.flatnonzero(found["replies"] > MAX_REPLIES)[:1].tolist():
            raise table.refusal(
                row, "replies", int(found["replies"][row]), f"at most {MAX_REPLIES:,} replies"
            )
    if name := table.name_of("attempt"):
        cells = [
            int(is_true(cell)) if str(cell).lower() in ("true", "false") else cell
            for cell in table.cells("attempt")
        ]
        # Attempts count from 1, and retries from 0.
        first = "retr" not in name.lower() and 0 not in map(whole_number, cells)
        found["attempt"] = np.array(
            [UNKNOWN if (n := whole_number(cell)) is None else n - first for cell in cells]
        )
    if table.rejected is not None:
        found["rejected"] = table.rejected
    return found


def _seconds(table: Table, role: str) -> NDArray[np.float64]:
    """NaN where a cell is no length of time. aiperf's `delay` is in milliseconds."""
    name = table.name_of(role) or ""
    unit = unit_in(name) or ("ms" if plain(name) == "delay" else "s")
    numbers = map(parse_number, table.cells(role))
    values = [number if number is not None and 0 <= number < 1e18 else np.nan for number in numbers]
    return np.divide(values, 1e9 / UNIT_NS[unit])


def _request_ids(table: Table, reading: "Reading") -> Ints:
    """A short id may be a counter that starts again in the next file, unless its export says otherwise."""
    column, file = table.column("request"), 0 if reading.export else reading.file_number
    # A column called id may name anything, so it counts only where a provider made it or the time agrees too.
    is_bare = plain(table.name_of("request") or "") == "id" and not (
        reading.export or "request" in table.renamed
    )
    if isinstance(column, np.ndarray):
        return within(column + 1, file) * (not is_bare)
    names: Iterable[str] = map(name_in, table.cells("request"))
    if is_bare:
        names = (
            name if name.startswith(_REPLY_IDS) else f"{name} {time}" if name and name_in(time) else ""
            for name, time in zip(names, table.cells("time"), strict=True)
        )
    return np.array([label(name) // 2 + file * (len(name) < 16) if name else 0 for name in names], np.int64)


def within(scopes: Ints, labels: Ints | int) -> Ints:
    """A narrower scope for each label. The product wraps round, as a hash should."""
    return scopes * (label("scope") | 1) + labels


@dataclass(eq=False, repr=False)
class Reading:
    """The state of one read. A format adds its assumptions here."""

    options: ReadOptions
    detail: bool = False
    by: str | None = None
    logged: IdTree = field(default_factory=IdTree)
    evidence: Evidence = Evidence.MEASURED
    block_tokens: int = 0
    partial_blocks: bool = False
    times_ns: Ints | None = None
    named_time_unit: str | None = None
    models: set[int] = field(default_factory=set)
    split_names: dict[str, str] = field(default_factory=dict)
    file_number: int = 0
    # The program that wrote the file being read, if it is known, and all such programs so far.
    export: str = ""
    exports: set[str] = field(default_factory=set)
    usual_time_unit: str = ""
    media_tokens: dict[str, int] = field(default_factory=dict)
    # How to make an engine log whole prompts, if the log is an engine's.
    recipe: str = ""
    # Prompt tokens that the file states outside the columns that are read, by the field that states them.
    stated_elsewhere: Counter[str] = field(default_factory=Counter)
    # What a reader keeps from one file to the next, such as the session that another was forked from.
    links: dict[Any, Any] = field(default_factory=dict)
    # The names that the user gave, and that no row has had yet.
    unseen: dict[str, str] = field(init=False)
    first_table: str = ""
    has_unread_text: bool = False
    has_delays: bool = False
    key_id: str | None = None
    # A note may hold {}, for the number of rows that it is about.
    notes: Counter[str] = field(default_factory=Counter)
    # These name files or models, so a converted trace leaves them out.
    private_notes: list[str] = field(default_factory=list)
    private_warnings: list[str] = field(default_factory=list)
    # The rows so far, whether they are requests or not, and what was left out of them, by a singular noun phrase.
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    time_unit_guessed: bool = False
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.unseen = {
            role: f"{name!r} to use as {role}" for role, name in self.options.columns.items() if name
        }
        if self.by:
            self.unseen.setdefault(self.by, f"{self.by!r} to group by")

    def see(self, table: Table) -> None:
        if self.unseen:
            self.unseen = {role: use for role, use in self.unseen.items() if not table.has(role)}
            self.first_table = self.first_table or f"{table.place(0)}: has no column {{}}. {table.fields()}"

    def refuse_unseen(self) -> None:
        for use in self.unseen.values():
            raise InputError(use.join(self.first_table.rsplit("{}", 1)))

    def note(self, text: str, count: SupportsInt = 1) -> None:
        if count:
            self.notes[text] += int(count)

    def warn(self, text: str, count: SupportsInt = 1) -> None:
        """A note that changes what the answer means."""
        self.note(text, count)
        self._warned.add(text)

    def assumptions(self, *, only_warnings: bool = False) -> list[str]:
        notes = (note for note in self.notes.items() if not only_warnings or note[0] in self._warned)
        return [text.replace("{}", f"{count:,}") for text, count in notes]

    def reconstructed(self) -> None:
        self.evidence = weakest([self.evidence, Evidence.RECONSTRUCTED])

    def cut_blocks(self) -> int:
        """The block size for a log that is not yet cut into blocks."""
        self.block_tokens = self.options.block_tokens or DEFAULT_BLOCK_TOKENS
        why = "" if self.options.block_tokens else " (--block-tokens changes it)"
        self.note(f"Prompts were cut into blocks of {self.block_tokens} tokens{why}. Only full blocks count.")
        return self.block_tokens

    @cached_property
    def tokenizer(self) -> "ChatTokenizer":
        from cachecliff.traces.formats.tokenizer import ChatTokenizer

        tokenizer = ChatTokenizer(self.options.tokenizer or "", self.media_tokens)
        name = self.options.tokenizer or ""
        name = Path(name).resolve().name if Path(name).exists() else name
        self.private_notes.append(f"The tokenizer is that of {name}, for every model in the log.")
        self.note(f"The tokenizer and chat template have SHA-256 {tokenizer.sha256}.")
        return tokenizer


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A log that has been read and checked, before its ids are chained."""

    format: str
    requests: Requests
    reading: Reading
    sources: tuple[SourceFile, ...]

    @property
    def assumptions(self) -> tuple[str, ...]:
        return *self.reading.assumptions(), *self.reading.private_notes, *self.reading.private_warnings


@dataclass(frozen=True, eq=False, repr=False)
class LogFormat:
    """`read` sees each table as it comes, and `finish` all requests at the end."""

    name: str
    matches: Callable[[Table], bool]
    read: Callable[[Table, Reading], Requests]
    finish: Callable[[Requests, Reading], None] = lambda requests, reading: None
    # Of times that are numbers, where the format fixes it.
    time_unit: str = ""
