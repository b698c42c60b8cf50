"""Set the hits that a server recorded beside the replay's, and find what explains a shortfall."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from cachecliff.jit import compiled
from cachecliff.reuse.diagnosis.mending import Misses, hit_blocks
from cachecliff.reuse.distances import NEVER, Distances, engine_touches
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import BlockIds, Trace

# Totals within this share of the prompt tokens agree. Servers cut blocks of other sizes, and keep replies.
_AGREEMENT = 0.03
# A rule explains a shortfall if it removes this share of the error of guessing which requests missed.
_EXPLAINS = 0.6


class Explanation(StrEnum):
    # The server cached all that any cache could, or more than the log shows to repeat.
    NO_SHORTFALL = "no shortfall"
    ABOVE_CEILING = "above the ceiling"
    NOTHING_CACHED = "nothing cached"
    CAPACITY = "capacity"
    EXPIRY = "expiry"
    OTHER = "something else"


@dataclass(frozen=True)
class Recorded:
    """Of the requests that state their cached tokens. `capacity_tokens` and `expiry_s` are those that fit best."""

    requests: int
    prompt_tokens: int
    recorded_hit_tokens: int
    hit_tokens: int
    reachable_tokens: int
    explanation: Explanation
    capacity_tokens: int | None = None
    expiry_s: float | None = None


def compare_recorded(
    trace: Trace, recorded: Ints, misses: Misses, distances: Distances, offsets: Ints
) -> Recorded:
    """A cache that is too small misses the prompts that were used longest ago. Wrong routing misses any."""
    known = recorded >= 0
    prompts, seen = trace.prompt_tokens[known], recorded[known]
    reachable = prompts - misses.unlimited[known]
    counts = (
        len(prompts),
        int(prompts.sum()),
        int(seen.sum()),
        int((prompts - misses.gpu[known]).sum()),
        int(reachable.sum()),
    )
    # What a server finds beyond the ceiling, such as replies, must not hide what it misses elsewhere.
    served, tolerance = np.minimum(seen, reachable), _AGREEMENT * prompts.sum()
    if not seen.any() and reachable.any():
        return Recorded(*counts, Explanation.NOTHING_CACHED)
    if (reachable - served).sum() <= tolerance:
        above = (seen - reachable).sum() > tolerance
        return Recorded(*counts, Explanation.ABOVE_CEILING if above else Explanation.NO_SHORTFALL)

    def fit(ranks: Distances) -> tuple[float, int]:
        """The limit that gives the server's total, and how far its hits are from the server's, request by request."""
        own = np.sort(ranks[np.repeat(known, np.diff(offsets)) & (ranks != NEVER)])
        limit = int(own[min(max(served.sum() // trace.block_tokens - 1, 0), len(own) - 1)])
        errors = (
            np.abs(hit_blocks(ranks, offsets, each)[known] * trace.block_tokens - served).sum()
            for each in (limit, limit - 1)
        )
        return float(min(errors)), limit

    # Every prompt may find a common system prompt wherever it is sent, so a guess is allowed that much.
    floor = np.minimum(reachable, np.quantile(served[served < reachable], 0.5))
    share = np.clip((served - floor).sum() / max((reachable - floor).sum(), 1), 0, 1)
    guess = (share * np.abs(reachable - served) + (1 - share) * np.abs(floor - served)).sum()
    bound = (1 - _EXPLAINS) * guess
    error, blocks = fit(distances)
    if trace.times_ns is not None and trace.order == "time":
        idle_ms = distances.copy()
        last_ms = np.zeros(trace.block_count, np.int64)
        _idle_times(
            engine_touches(trace)[0], offsets, (trace.times_ns - trace.times_ns[0]) // 10**6, last_ms, idle_ms
        )
        expiry_error, limit_ms = fit(idle_ms)
        if expiry_error <= bound and expiry_error < 0.8 * error:
            return Recorded(*counts, Explanation.EXPIRY, expiry_s=limit_ms / 1e3)
    if error <= bound:
        return Recorded(*counts, Explanation.CAPACITY, capacity_tokens=blocks * trace.block_tokens)
    return Recorded(*counts, Explanation.OTHER)


@compiled
def _idle_times(touches: BlockIds, offsets: Ints, times_ms: Ints, last_ms: Ints, idle_ms: Distances) -> None:
    for request in range(len(times_ms)):
        for at in range(offsets[request], offsets[request + 1]):
            if idle_ms[at] != NEVER:
                idle_ms[at] = min(times_ms[request] - last_ms[touches[at]], NEVER - 1)
            last_ms[touches[at]] = times_ms[request]
