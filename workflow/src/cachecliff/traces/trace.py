"""The one shape that every log is read into."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.traces.chain import chain_ids
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.times import UNIX_2001_NS, find_tick_ns, spread_s
from cachecliff.traces.tree import BlockIds, BlockTree

if TYPE_CHECKING:
    import pandas

Seconds = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class SourceFile:
    """One input, with the digest of its bytes as stored (so `sha256sum` agrees)."""

    name: str
    sha256: str
    requests: int


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Trace:
    """Requests in replay order. Request `r` looks up `blocks[offsets[r]:offsets[r + 1]]`, head first.

    A block id lies in `range(block_count)` and names the block's whole prefix, model and id scope, so equal
    ids mean equal KV. A request has `prompt_tokens // block_tokens` full blocks, and, if `partial_blocks`,
    one more id for what is left over. `tree` holds them all, and `blocks` lists them only when it is asked for.
    The other arrays hold one value a request, or are None where the log has none.
    """

    tree: BlockTree
    block_tokens: int
    partial_blocks: bool
    prompt_tokens: Ints
    file_positions: Ints
    output_tokens: Ints | None = None
    times_ns: Ints | None = None
    conversations: Ints | None = None
    format: str = ""
    order: str = "file"
    evidence: Evidence = Evidence.MEASURED
    sources: tuple[SourceFile, ...] = ()
    assumptions: tuple[str, ...] = ()
    # Those of the assumptions that change what an answer means, and so should always be shown.
    warnings: tuple[str, ...] = ()
    # The wait since the conversation's last reply ended, and the time that the logged server took. NaN if unknown.
    think_s: Seconds | None = None
    durations_s: Seconds | None = None
    # The request's place among the log's rows, from 0, counting those that were left out.
    rows: Ints | None = None
    # Turned away for want of capacity. Such a request is demand, but it touched no cache: see `served`.
    rejected: Flags | None = None
    # A later try of a request that was turned away. As demand, only the first try counts.
    retries: Flags | None = None
    # Where the log does not say how long the reply was, and `output_tokens` is 0.
    blank_outputs: Flags | None = None
    # How many replies were asked for (`n`), each of `output_tokens`.
    replies: Ints | None = None
    # The client's limit on each reply, or -1.
    max_tokens: Ints | None = None
    # Nothing in the log settles the unit of its times. Their order is right whatever it is.
    time_unit_guessed: bool = False
    # What the log holds beside its requests, as a singular noun phrase and a count.
    left_out: tuple[tuple[str, int], ...] = ()
    # The paths as typed and the flags that read this trace again. They are for the terminal, and never stored.
    arguments: tuple[str, ...] = ()

    def __init__(
        self,
        offsets: Ints | None = None,
        blocks: BlockIds | None = None,
        block_count: int = 0,
        *in_order: Any,
        generated_offsets: Ints | None = None,
        generated_blocks: BlockIds | None = None,
        **others: Any,
    ) -> None:
        """From a `tree`, or from the arrays that it stands for, whose ids are then numbered and counted afresh."""
        if blocks is not None or generated_blocks is not None:
            offsets = others["tree"].offsets if offsets is None else offsets
            ids = others["tree"].blocks if blocks is None else blocks
            counts, generated = np.diff(offsets), None
            if generated_offsets is not None and generated_blocks is not None:
                generated = np.diff(generated_offsets)
                ids = np.insert(ids, np.repeat(offsets[1:], generated), generated_blocks)
                counts = counts + generated
            others["tree"] = chain_ids(np.asarray(ids).astype(np.uint64), counts, generated)
        names = [field.name for field in fields(self)]
        if unknown := others.keys() - names:
            raise TypeError(f"a Trace has no {', '.join(unknown)}")
        vars(self).update(zip(names[1:], in_order, strict=False), **others)

    def __repr__(self) -> str:
        span = "no times" if self.times_s is None else f"over {self.times_s.max():,.0f} s"
        return (
            f"<Trace of {self.requests:,} requests ({span}): {self.prompt_tokens.sum():,} prompt tokens in "
            f"blocks of {self.block_tokens}, {self.format or 'no'} format, {self.evidence}>"
        )

    @property
    def requests(self) -> int:
        return len(self.prompt_tokens)

    @property
    def block_count(self) -> int:
        return int(self.tree.firsts[-1])

    @property
    def offsets(self) -> Ints:
        return self.tree.offsets

    @property
    def blocks(self) -> BlockIds:
        return self.tree.blocks

    @property
    def generated_offsets(self) -> Ints | None:
        return None if self.tree.generated_counts is None else offsets_of(self.tree.generated_counts)

    @property
    def generated_blocks(self) -> BlockIds | None:
        """The blocks that each reply completes, which follow the prompt's. Only read on request."""
        return self.tree.generated_blocks

    @property
    def times_s(self) -> Seconds | None:
        """Seconds since the earliest request."""
        return None if self.times_ns is None else (self.times_ns - self.times_ns.min()) / 1e9

    @property
    def is_dated(self) -> bool:
        """Whether the times count from 1970, and not from the log's own start."""
        return self.times_ns is not None and bool(self.times_ns.min() >= UNIX_2001_NS)

    @cached_property
    def tick_s(self) -> float:
        """The tick of a clock so coarse that requests tie, or 0."""
        return 0.0 if self.times_ns is None else find_tick_ns(self.times_ns, self.conversations) / 1e9

    @cached_property
    def spread_times_s(self) -> Seconds | None:
        """`times_s` for timing: requests that a coarse clock made tie arrive evenly over its tick, in order."""
        if self.times_ns is None or not self.tick_s:
            return self.times_s
        return spread_s(self.times_ns, round(self.tick_s * 1e9))

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each request, in replay order, with the columns that the log has."""
        import pandas

        columns = {
            "time_s": self.times_s,
            "conversation": self.conversations,
            "prompt_tokens": self.prompt_tokens,
            "output_tokens": self.output_tokens,
            "blocks": self.tree.counts,
            "think_s": self.think_s,
            "duration_s": self.durations_s,
            "file_position": self.file_positions,
        }
        present = {name: column for name, column in columns.items() if column is not None}
        return pandas.DataFrame(present).rename_axis("request")

    def take(self, requests: Ints) -> "Trace":
        """These requests, in this order."""
        if np.array_equal(requests, np.arange(self.requests)):
            return self
        columns: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        columns = {name: each[requests] for name, each in columns.items() if isinstance(each, np.ndarray)}
        return replace(self, tree=self.tree.take(requests), **columns)

    def served(self) -> "Trace":
        """Without the requests that were turned away. Hits are counted on these."""
        if self.rejected is None:
            return self
        if self.rejected.all():
            raise InputError("every request in the log was turned away, so none of them touched a cache.")
        return replace(self.take(np.flatnonzero(~self.rejected)), rejected=None, retries=None)

    def in_file_order(self) -> "Trace":
        return replace(self.take(np.argsort(self.file_positions, kind="stable")), order="file")

    def in_time_order(self) -> "Trace":
        """Ties keep the order of the files. So does a log without times."""
        if self.times_ns is None:
            return self.in_file_order()
        if (np.diff(self.times_ns) >= 0).all() and (np.diff(self.file_positions) > 0).all():
            return replace(self, order="time")
        return replace(self.take(np.lexsort((self.file_positions, self.times_ns))), order="time")
