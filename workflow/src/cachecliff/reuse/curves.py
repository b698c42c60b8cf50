"""Exact hit counts at every capacity, from one pass."""

from dataclasses import dataclass

import numpy as np

from cachecliff.jit import compiled
from cachecliff.reuse.distances import Stretches, engine_stretches, flat_stretches
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import Int32s

# A capacity and a change of slope are sorted as one number. No change is larger than a request's blocks.
_CHANGE_BITS = 27
_NO_CHANGE = 1 << (_CHANGE_BITS - 1)


@dataclass(frozen=True, eq=False)
class Curve:
    """In a cache of `corners[n]` blocks, `corner_hits[n]` of `total` hit. The curve is straight between corners,
    and level past the last. The flat curve counts lookups and the engine curve counts tokens.
    """

    corners: Ints
    corner_hits: Ints
    total: int

    @property
    def reachable(self) -> int:
        """The hits of a cache with no size limit."""
        return int(self.corner_hits[-1])

    @property
    def level_blocks(self) -> int:
        """The smallest cache that is as good as one with no size limit."""
        return int(self.corners[-1])

    def hits_in(self, capacities_blocks: Ints) -> Ints:
        # Each slope is a whole number and each count is below 2^53, so floats are exact.
        return np.interp(capacities_blocks, self.corners, self.corner_hits).astype(np.int64)

    def hits_at(self, capacity_blocks: int) -> int:
        if capacity_blocks >= self.level_blocks:
            return self.reachable
        at = int(np.searchsorted(self.corners, capacity_blocks, "right"))
        return int(self.corner_hits[at] - (self.corners[at] - capacity_blocks) * self._slope_before(at))

    def capacity_for(self, hits: int) -> int:
        """The smallest cache, in blocks, that gives this many hits. `hits` is at most `reachable`."""
        at = int(np.searchsorted(self.corner_hits, hits))
        return at and int(self.corners[at] - (self.corner_hits[at] - hits) // self._slope_before(at))

    def _slope_before(self, corner: int) -> int:
        rise = self.corner_hits[corner] - self.corner_hits[corner - 1]
        return int(rise // (self.corners[corner] - self.corners[corner - 1]))


def flat_curve(trace: Trace, warmup_requests: int = 0) -> Curve:
    """Every id is one lookup of a plain LRU cache. Warm-up requests fill the cache and are not counted."""
    stretches, counts = flat_stretches(trace).since(warmup_requests), trace.tree.counts
    # Each block that is looked up passes one of those that its owner used after it, so a stretch hits all at once.
    distances = stretches.others + counts[stretches.owners]
    changes = _changes(distances - 1, distances, stretches.ends - stretches.starts)
    return _curve(changes, 1, int(counts[warmup_requests:].sum()))


def engine_curve(trace: Trace, warmup_requests: int = 0) -> Curve:
    """Hit tokens of an engine that reuses the longest cached prefix and evicts tails first."""
    total = int(trace.prompt_tokens[warmup_requests:].sum())
    return curve_of(engine_stretches(trace).since(warmup_requests), trace.block_tokens, total)


def curve_of(stretches: Stretches, block_tokens: int, total: int) -> Curve:
    """The engine curve of these `engine_stretches`."""
    changes = _changes(stretches.others + stretches.starts, stretches.others + stretches.ends, 1)
    return _curve(changes, block_tokens, total)


def _changes(starts: Ints, ends: Ints, slopes: Int32s | int) -> Ints:
    """For hits that rise by `slopes` for each block of capacity from `starts` to `ends`."""
    changes = np.empty((2, len(starts)), np.int64)
    for row, capacities, change in zip(changes, (starts, ends), (slopes, -slopes), strict=True):
        np.left_shift(capacities, _CHANGE_BITS, out=row)
        row += _NO_CHANGE + change
    return changes.ravel()


def _curve(changes: Ints, weight: int, total: int) -> Curve:
    changes.sort()
    corners, hits = np.empty(len(changes) + 1, np.int64), np.empty(len(changes) + 1, np.int64)
    count = _sum_changes(changes, weight, corners, hits)
    return Curve(corners[:count], hits[:count], total)


@compiled
def _sum_changes(changes: Ints, weight: int, corners: Ints, hits: Ints) -> int:
    corners[0] = hits[0] = slope = change = 0
    count = 1
    for at in range(len(changes)):
        capacity = changes[at] >> _CHANGE_BITS
        change += (changes[at] & (2 * _NO_CHANGE - 1)) - _NO_CHANGE
        if change and (at + 1 == len(changes) or changes[at + 1] >> _CHANGE_BITS != capacity):
            if capacity:
                corners[count] = capacity
                hits[count] = hits[count - 1] + (capacity - corners[count - 1]) * slope * weight
                count += 1
            slope, change = slope + change, 0
    return count
