"""LRU stack distances: for each lookup, the smallest cache, in blocks, in which it hits."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import BlockIds, Trace

Distances = NDArray[np.int32]
NEVER = 2**31 - 1
"""The distance of a lookup that misses in a cache of any size."""


def flat_distances(trace: Trace) -> Distances:
    """One distance for each of `trace.blocks`, each a lookup of a plain LRU cache."""
    return _lru_distances(trace.blocks, trace.block_count, np.empty_like(trace.blocks))


def engine_distances(trace: Trace) -> Distances:
    """One distance for each of `trace.blocks`, as an engine sees it when the request arrives.

    A block is a hit of `block_tokens` tokens in a cache of C blocks exactly if its distance is at most C
    (for C < NEVER). Distances rise along a request, so the hits are always a prefix. A partial block, and the
    block that holds the last token, are NEVER.
    """
    by_touch, offsets = engine_touch_distances(trace)
    reusable, distances = reusable_blocks(trace), np.full(len(trace.blocks), NEVER, np.int32)
    _reverse(by_touch, offsets[1:] - reusable, reusable, trace.offsets[:-1] + reusable, distances)
    return distances


def engine_touch_distances(trace: Trace) -> tuple[Distances, Ints]:
    """The same distances in the layout of `engine_touches`, which a curve can use without a copy."""
    touches, offsets = engine_touches(trace)
    distances = _lru_distances(touches, trace.block_count, touches)
    _at_arrival(distances, offsets, reusable_blocks(trace))
    return distances, offsets


def reusable_blocks(trace: Trace) -> Ints:
    """How many blocks of each request can come from the cache: an engine always computes the last token."""
    return np.maximum(trace.prompt_tokens - 1, 0) // trace.block_tokens


def engine_touches(trace: Trace) -> tuple[BlockIds, Ints]:
    """The blocks that each request leaves in the cache, tail first, and each request's offset in them."""
    full = trace.prompt_tokens // trace.block_tokens
    if full.any() and not trace.block_count:
        raise InputError("the log has lengths alone, so reuse cannot be known from it. Use simulate or plan.")
    generated_offsets, generated = trace.generated_offsets, trace.generated_blocks
    if generated_offsets is None or generated is None:
        generated_offsets, generated = np.zeros_like(trace.offsets), np.empty(0, np.int32)
    offsets = offsets_of(full) + generated_offsets
    touches = np.empty(offsets[-1], np.int32)
    _reverse(trace.blocks, trace.offsets, full, offsets[1:], touches)
    _reverse(generated, generated_offsets, np.diff(generated_offsets), offsets[1:] - full, touches)
    return touches, offsets


@compiled
def _reverse(blocks: BlockIds, starts: Ints, counts: Ints, ends: Ints, touches: BlockIds) -> None:
    for request in range(len(counts)):
        for depth in range(counts[request]):
            touches[ends[request] - 1 - depth] = blocks[starts[request] + depth]


@compiled
def _at_arrival(distances: Distances, offsets: Ints, reusable: Ints) -> None:
    # A block is always more recent than those after it in its request. So replaying the request tail first
    # moved exactly those blocks ahead of it, and taking them off gives its distance on arrival.
    for request in range(len(reusable)):
        own = distances[offsets[request] : offsets[request + 1]]
        computed = len(own) - reusable[request]
        for ahead in range(len(own)):
            own[ahead] = NEVER if ahead < computed or own[ahead] == NEVER else own[ahead] - ahead


def _lru_distances(blocks: BlockIds, block_count: int, distances: Distances) -> Distances:
    """`distances` may be `blocks` itself."""
    words = len(blocks) // 64 + 1
    last = np.full(block_count, -1, np.int32)
    _replay(blocks, last, np.zeros(words, np.uint64), np.zeros(words + 1, np.int32), distances)
    return distances


@compiled
def _replay(
    blocks: BlockIds, last: BlockIds, stale: NDArray[np.uint64], tree: BlockIds, distances: Distances
) -> None:
    # A distance is the span back to the block's last lookup, less the lookups in it that were repeated since.
    # `stale` has a bit for each of those, and `tree` is a Fenwick tree over its words. Prefixes come back as
    # runs, whose lookups share one distance and mostly one word, so the tree is rarely read or written.
    stale_count = unposted = word = distance = 0
    run_next = -1
    for at in range(len(blocks)):
        before = np.int64(last[blocks[at]])
        last[blocks[at]] = at
        if before < 0:
            distances[at] = NEVER
            run_next = -1
            continue
        if before != run_next or before >> 6 != word:
            node = word + 1
            while node < len(tree):
                tree[node] += unposted
                node += node & -node
            word, unposted = int(before >> 6), 0
        bit = np.uint64(1) << np.uint64(before & 63)
        if before != run_next:
            earlier = _count_bits(stale[word] & (bit - np.uint64(1)))
            node = word
            while node:
                earlier += tree[node]
                node &= node - 1
            distance = int(at - before - (stale_count - earlier))
        distances[at] = distance
        stale[word] |= bit
        stale_count += 1
        unposted += 1
        run_next = int(before + 1)


@compiled
def _count_bits(bits: np.uint64) -> int:
    count = 0
    while bits:  # LLVM turns this loop into one instruction.
        bits &= bits - np.uint64(1)
        count += 1
    return count
