"""Exact hit counts at every capacity, from one pass."""

from dataclasses import dataclass

import numpy as np

from cachecliff.jit import compiled
from cachecliff.reuse.distances import NEVER, Distances, engine_touch_distances, flat_distances
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class Curve:
    """`hits[c]` of `total` hit in a cache of `c` blocks. Past the end of `hits` the curve is level.

    The flat curve counts lookups and the engine curve counts tokens.
    """

    hits: Ints
    total: int

    @property
    def reachable(self) -> int:
        """The hits of a cache with no size limit."""
        return int(self.hits[-1])

    def hits_at(self, capacity_blocks: int) -> int:
        return int(self.hits[min(capacity_blocks, len(self.hits) - 1)])

    def capacity_for(self, hits: int) -> int:
        """The smallest cache, in blocks, that gives this many hits. `hits` is at most `reachable`."""
        return int(np.searchsorted(self.hits, hits))


def flat_curve(trace: Trace, warmup_requests: int = 0) -> Curve:
    """Every id is one lookup of a plain LRU cache. Warm-up requests fill the cache and are not counted."""
    distances = flat_distances(trace)[trace.offsets[warmup_requests] :]
    return Curve(_cumulative(distances, trace.block_count, 1), len(distances))


def engine_curve(trace: Trace, warmup_requests: int = 0) -> Curve:
    """Hit tokens of an engine that reuses the longest cached prefix and evicts tails first."""
    return curve_of(trace, *engine_touch_distances(trace), warmup_requests)


def curve_of(trace: Trace, distances: Distances, offsets: Ints, warmup_requests: int = 0) -> Curve:
    """The engine curve, from `engine_touch_distances`."""
    hits = _cumulative(distances[offsets[warmup_requests] :], trace.block_count, trace.block_tokens)
    return Curve(hits, int(trace.prompt_tokens[warmup_requests:].sum()))


def _cumulative(distances: Distances, block_count: int, weight: int) -> Ints:
    histogram = np.zeros(block_count + 1, np.int64)
    hits = histogram[: _tally(distances, weight, histogram) + 1]
    return np.cumsum(hits, out=hits)


@compiled
def _tally(distances: Distances, weight: int, histogram: Ints) -> int:
    longest = 0
    for distance in distances:
        if distance != NEVER:
            histogram[distance] += weight
            if distance > longest:
                longest = distance
    return longest
