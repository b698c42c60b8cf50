"""Set the hits that a server recorded beside the replay's, and find what explains a shortfall."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from cachecliff.reuse.curves import curve_of
from cachecliff.reuse.diagnosis.mending import Misses
from cachecliff.reuse.distances import Stretches
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace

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


def compare_recorded(trace: Trace, recorded: Ints, misses: Misses, stretches: Stretches) -> Recorded:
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

    stretches = stretches.where(known[stretches.requests])
    size, lengths = trace.block_tokens, stretches.found_blocks()

    def error_of(blocks: NDArray[np.integer]) -> int:
        """How far these hits are from the server's, request by request."""
        return int(np.abs(stretches.by_request(blocks, trace.requests)[known] * size - served).sum())

    # Every prompt may find a common system prompt wherever it is sent, so a guess is allowed that much.
    floor = np.minimum(reachable, np.quantile(served[served < reachable], 0.5))
    share = np.clip((served - floor).sum() / max((reachable - floor).sum(), 1), 0, 1)
    guess = (share * np.abs(reachable - served) + (1 - share) * np.abs(floor - served)).sum()
    bound = (1 - _EXPLAINS) * guess
    # Each rule takes the limit that gives the server's total.
    total = max(served.sum() // size, 1)
    blocks = curve_of(stretches, 1, 0).capacity_for(total)
    error = min(error_of(stretches.found_blocks(each)) for each in (blocks, blocks - 1))
    if trace.times_ns is not None and trace.order == "time":
        times_ms = (trace.times_ns - trace.times_ns[0]) // 10**6
        idle_ms = times_ms[stretches.requests] - times_ms[stretches.owners]
        order = np.argsort(idle_ms)
        limit_ms = int(idle_ms[order[np.searchsorted(np.cumsum(lengths[order]), total)]])
        expiry_error = min(error_of(lengths * (idle_ms <= each)) for each in (limit_ms, limit_ms - 1))
        if expiry_error <= bound and expiry_error < 0.8 * error:
            return Recorded(*counts, Explanation.EXPIRY, expiry_s=limit_ms / 1e3)
    if error <= bound:
        return Recorded(*counts, Explanation.CAPACITY, capacity_tokens=blocks * trace.block_tokens)
    return Recorded(*counts, Explanation.OTHER)
