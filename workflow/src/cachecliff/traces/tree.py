"""The blocks of a log's requests as a prefix tree, whose size follows the requests and not their blocks."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.ragged import Ints, offsets_of

BlockIds = NDArray[np.int32]
Int32s = NDArray[np.int32]
MAX_EXPANDED_BLOCKS = 2_000_000_000


@dataclass(frozen=True, eq=False, repr=False)
class BlockTree:
    """A run is a stretch of blocks with consecutive ids. A request's blocks lie along a few runs from a root.

    Run `n` has the ids from `firsts[n]` up to `firsts[n + 1]`. Its first block stands at `depths[n]` in its
    prompts, behind a block of run `parents[n]`, which is -1 at depth 0. Request `r` has `counts[r]` blocks on the
    way to run `tips[r]`, and then the `generated_counts[r]` blocks that its reply completes, if those were read.
    """

    parents: Int32s
    depths: Int32s
    firsts: Ints
    tips: Int32s
    counts: Ints
    generated_counts: Ints | None = None

    def take(self, requests: Ints | slice) -> "BlockTree":
        generated = None if self.generated_counts is None else self.generated_counts[requests]
        return replace(
            self, tips=self.tips[requests], counts=self.counts[requests], generated_counts=generated
        )

    @cached_property
    def offsets(self) -> Ints:
        return offsets_of(self.counts)

    @cached_property
    def blocks(self) -> BlockIds:
        return self.expanded(np.zeros_like(self.counts), self.counts)

    @cached_property
    def generated_blocks(self) -> BlockIds | None:
        if self.generated_counts is None:
            return None
        return self.expanded(self.counts, self.counts + self.generated_counts)

    def expanded(self, starts: Ints, ends: Ints) -> BlockIds:
        """The ids of each request's blocks from depth `starts[r]` up to `ends[r]`, one request after another."""
        total = int((ends - starts).sum())
        if max(total, self.firsts[-1]) > MAX_EXPANDED_BLOCKS:
            raise InputError(
                f"the log has {max(total, self.firsts[-1]):,} blocks, and this command lists each of "
                f"them, up to {MAX_EXPANDED_BLOCKS:,}. Use a part of the log, or larger blocks."
            )
        blocks = np.empty(total, np.int32)
        _expand(self.parents, self.depths, self.firsts, self.tips, starts, ends, blocks)
        return blocks

    def regrouped(self, group: int, partial_blocks: bool) -> "BlockTree":
        """Blocks that are `group` times as large. An id names a whole prefix, so a group is named by its last."""
        lengths = (self.depths + np.diff(self.firsts)) // group - self.depths // group
        parents, depths, tips = self.parents, self.depths // np.int32(group), self.tips
        counts, generated = self.counts // group, self.generated_counts
        if generated is not None:
            generated = (self.counts + generated) // group - counts
        if partial_blocks and len(short := np.flatnonzero(self.counts % group)):
            # A group that is not full is a run of its own, which only prompts with the same last block share.
            last_ids = self.firsts[tips[short]] + self.counts[short] - 1 - self.depths[tips[short]]
            _, chosen, leaves = np.unique(last_ids, return_index=True, return_inverse=True)
            parents = np.append(parents, tips[short[chosen]])
            depths = np.append(depths, counts[short[chosen]].astype(np.int32))
            tips = tips.copy()
            tips[short] = len(lengths) + leaves
            lengths = np.append(lengths, np.ones_like(chosen))
            counts[short] += 1
        return BlockTree(parents, depths, offsets_of(lengths), tips, counts, generated)


@compiled
def _expand(
    parents: Int32s, depths: Int32s, firsts: Ints, tips: Int32s, starts: Ints, ends: Ints, blocks: BlockIds
) -> None:
    offset = 0
    for request in range(len(tips)):
        run, start, end = tips[request], starts[request], ends[request]
        while end > start:
            for depth in range(max(depths[run], start), end):
                blocks[offset + depth - start] = firsts[run] + depth - depths[run]
            run, end = parents[run], min(end, depths[run])
        offset += ends[request] - start
