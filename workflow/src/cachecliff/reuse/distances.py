"""LRU stack distances: for each block that a request finds, the smallest cache, in blocks, that still has it.

Blocks that were last used together stay together in the stack. So distances are taken for whole stretches of a
prompt, and the work follows the requests, however many blocks they have.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockTree, Int32s


@dataclass(frozen=True, eq=False, repr=False)
class Stretches:
    """In the order of the requests and head first, the stretches of their prompts that an earlier request had.

    The blocks of request `requests[n]` from depth `starts[n]` up to `ends[n]` were last used by request
    `owners[n]`. Since then `others[n]` distinct blocks were used that are not in this prompt. An engine keeps a
    request's head most recent, so it finds the block at depth d in a cache of `others[n] + d + 1` blocks.
    """

    requests: Int32s
    starts: Int32s
    ends: Int32s
    owners: Int32s
    others: Ints

    def where(self, chosen: NDArray[np.bool_] | slice) -> "Stretches":
        return Stretches(*(column[chosen] for column in vars(self).values()))

    def since(self, request: int) -> "Stretches":
        return self.where(slice(np.searchsorted(self.requests, np.int32(request)), None))

    def found_blocks(self, capacity_blocks: int | None = None) -> NDArray[np.integer]:
        """Of each stretch, by an engine with a cache of this size, or of no limit."""
        if capacity_blocks is None:
            return self.ends - self.starts
        return np.clip(min(capacity_blocks, 2**62) - self.others, self.starts, self.ends) - self.starts

    def by_request(self, blocks: NDArray[np.integer], requests: int) -> Ints:
        return np.bincount(self.requests, blocks, requests).astype(np.int64)


def flat_stretches(trace: Trace) -> Stretches:
    return _stretches(trace.tree, trace.tree.counts, trace.tree.counts)


def engine_stretches(trace: Trace) -> Stretches:
    """Without a partial block, and without the block that holds a prompt's last token."""
    return _stretches(trace.tree, cached_blocks(trace), reusable_blocks(trace))


def hit_tokens(trace: Trace, capacity_blocks: int | None = None) -> Ints:
    """What each request finds in an engine's cache of this size, or of no limit."""
    stretches = engine_stretches(trace)
    return stretches.by_request(stretches.found_blocks(capacity_blocks), trace.requests) * trace.block_tokens


def reusable_blocks(trace: Trace) -> Ints:
    """How many blocks of each request can come from the cache: an engine always computes the last token."""
    return np.maximum(trace.prompt_tokens - 1, 0) // trace.block_tokens


def cached_blocks(trace: Trace) -> Ints:
    """How many blocks each request leaves in an engine's cache."""
    full, generated = trace.prompt_tokens // trace.block_tokens, trace.tree.generated_counts
    if (full > trace.tree.counts).any():
        raise InputError("the log has lengths alone, so reuse cannot be known from it. Use simulate or plan.")
    return full if generated is None else full + generated


def _stretches(tree: BlockTree, used: Ints, looked_up: Ints) -> Stretches:
    runs, requests = len(tree.parents), len(used)
    # A request finds at most one stretch more in a run than it covers, and a use is covered only once.
    uses = _count_uses(tree.parents, tree.tips, np.zeros(runs + 1, np.int32))
    found, others = np.empty((4, 2 * uses), np.int32), np.empty(2 * uses, np.int64)
    stacks = np.full(runs, -1, np.int32), np.empty((uses + 1, 3), np.int32)
    scratch = np.empty(runs, np.int32), np.zeros(requests + 1, np.int64)
    count = _replay(tree.parents, tree.depths, tree.tips, used, looked_up, *stacks, *scratch, found, others)
    return Stretches(found[0, :count], found[1, :count], found[2, :count], found[3, :count], others[:count])


@compiled
def _count_uses(parents: Int32s, tips: Int32s, heights: Int32s) -> int:
    for run in range(len(parents)):
        heights[run] = heights[parents[run]] + 1
    uses = 0
    for tip in tips:
        uses += heights[tip]
    return uses


@compiled
def _replay(
    parents: Int32s,
    depths: Int32s,
    tips: Int32s,
    used: Ints,
    looked_up: Ints,
    tops: Int32s,
    uses: Int32s,
    way: Int32s,
    held: Ints,
    found: Int32s,
    others: Ints,
) -> int:
    # Every use of a run starts at its head. So the uses that are not yet covered form a stack, latest and shortest
    # on top. A row of `uses` is a request, the depth at which it ends and the use below. `held` is a Fenwick tree
    # over the requests so far, of how many blocks each was the last to use.
    count = made = total = 0
    free = -1
    for request in range(len(tips)):
        run, end, steps = tips[request], used[request], 0
        while end > 0:
            if depths[run] < end:
                way[steps], end, steps = run, depths[run], steps + 1
            run = parents[run]
        for step in range(steps - 1, -1, -1):
            run = way[step]
            start, end = np.int64(depths[run]), np.int64(depths[way[step - 1]]) if step else used[request]
            while start < end and tops[run] >= 0:
                use = tops[run]
                owner, stop = uses[use, 0], min(uses[use, 1], end)
                if start < looked_up[request]:
                    if not (start and found[3, count - 1] == owner):
                        others[count], node = total, owner + 1
                        while node:
                            others[count] -= held[node]
                            node &= node - 1
                        found[0, count], found[1, count], found[3, count] = request, start, owner
                        count += 1
                    found[2, count - 1] = min(stop, looked_up[request])
                node = owner + 1
                while node <= request:
                    held[node] -= stop - start
                    node += node & -node
                total, start = total - int(stop - start), stop
                if uses[use, 1] == stop:
                    tops[run], uses[use, 2], free = uses[use, 2], free, use
            if free < 0:
                free, uses[made, 2], made = made, -1, made + 1
            use, free = free, uses[free, 2]
            uses[use, 0], uses[use, 1], uses[use, 2], tops[run] = request, end, tops[run], use
        node, total = request + 1, total + used[request]
        held[node], below = used[request], request
        while below > node & request:
            held[node] += held[below]
            below &= below - 1
    return count
