"""Belady's optimum: the most hits that any eviction policy could get from a cache of one size."""

import heapq

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.reuse.distances import cached_blocks, reusable_blocks
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockIds


def flat_optimum(trace: Trace, capacity_blocks: int, warmup_requests: int = 0) -> int:
    """Hits of a cache that must take in every block it misses, as the flat LRU does."""
    if not capacity_blocks:
        return 0
    counted = np.arange(len(trace.blocks)) >= trace.offsets[warmup_requests]
    steps = np.arange(len(trace.blocks) + 1)
    return _hits(trace.blocks, counted, steps, trace.block_count, capacity_blocks, True)


def engine_optimum(trace: Trace, capacity_blocks: int, warmup_requests: int = 0) -> int:
    """Hit tokens of an engine that chooses, after each request, which blocks to keep.

    A block is needed no later than those after it, so what this keeps can always be used as a prefix.
    """
    lengths, reusable = cached_blocks(trace), reusable_blocks(trace)
    reusable[:warmup_requests] = 0
    head_first, offsets = trace.tree.expanded(np.zeros_like(lengths), lengths), offsets_of(lengths)
    counted = np.arange(len(head_first)) < np.repeat(offsets[:-1] + reusable, lengths)
    return trace.block_tokens * _hits(head_first, counted, offsets, trace.block_count, capacity_blocks, False)


def _hits(
    blocks: BlockIds,
    counted: NDArray[np.bool_],
    steps: Ints,
    block_count: int,
    capacity: int,
    must_admit: bool,
) -> int:
    upcoming, next_use = np.zeros(block_count, np.int32), np.empty(len(blocks), np.int32)
    kept = np.zeros(len(blocks), np.bool_)
    _keep_soonest(blocks, counted, steps, min(capacity, block_count), must_admit, upcoming, next_use, kept)
    return int(kept.sum())


@compiled
def _keep_soonest(
    blocks: BlockIds,
    counted: NDArray[np.bool_],
    steps: Ints,
    capacity: int,
    must_admit: bool,
    upcoming: BlockIds,
    next_use: BlockIds,
    kept: NDArray[np.bool_],
) -> None:
    # A lookup that is not counted brings its block in anyway, so nothing is gained by keeping it until then.
    for at in range(len(blocks) - 1, -1, -1):
        next_use[at] = upcoming[blocks[at]]
        upcoming[blocks[at]] = at if counted[at] else 0
    # The cache is the set of future lookups that will hit. Past ones sink to the bottom of the heap.
    latest = [0]
    held = 0
    for step in range(len(steps) - 1):
        for at in range(steps[step], steps[step + 1]):
            held -= kept[at]
        while must_admit and held >= capacity:
            kept[-heapq.heappop(latest)] = False
            held -= 1
        for at in range(steps[step], steps[step + 1]):
            if next_use[at]:
                kept[next_use[at]] = True
                heapq.heappush(latest, -np.int64(next_use[at]))  # type: ignore[misc]
                held += 1
        while held > capacity:
            kept[-heapq.heappop(latest)] = False
            held -= 1
