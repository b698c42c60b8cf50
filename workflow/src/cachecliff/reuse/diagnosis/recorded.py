"""Set the hits that a server recorded beside the replay's, and find what explains a shortfall."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cachecliff.evidence import Evidence
from cachecliff.reuse.curves import curve_of
from cachecliff.reuse.diagnosis.breaks import Misses
from cachecliff.reuse.distances import Stretches
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace

# Totals within this share of the prompt tokens agree. Servers cut blocks of other sizes, and keep replies.
_AGREEMENT = 0.03
# A rule explains a shortfall if it removes this share of the error of guessing which requests missed.
_EXPLAINS = 0.6
# Where the log does not show the prompts, a rule must be right about nearly every request that missed.
_MOST_EXCEPTIONS = 0.02
# Providers cache no prefix under this many tokens, and count in steps of up to four times as many.
_LEAST_CACHED = 1024


class Explanation(StrEnum):
    # The server cached all that any cache could, or more than the log shows to repeat.
    NO_SHORTFALL = "no shortfall"
    ABOVE_CEILING = "above the ceiling"
    NOTHING_CACHED = "nothing cached"
    CAPACITY = "capacity"
    EXPIRY = "expiry"
    OTHER = "something else"
    # The log has only lengths, and a prompt that changes would miss as the server did.
    UNSETTLED = "a changing prompt or the server"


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
    # Whether the log shows what each prompt repeats, which rules out that a miss came of a change in it.
    shows_prompts: bool = True


def compare_recorded(trace: Trace, recorded: Ints, misses: Misses, stretches: Stretches) -> Recorded:
    """A cache that is too small misses the prompts that were used longest ago. Wrong routing misses any."""
    known = recorded >= 0
    prompts, seen = trace.prompt_tokens[known], recorded[known]
    reachable = prompts - misses.unlimited[known]
    shows_prompts = trace.format not in ("lengths", "turns") and trace.evidence is not Evidence.RECONSTRUCTED
    totals = int(prompts.sum()), int(seen.sum()), int(misses.hits[known].sum()), int(reachable.sum())
    found = partial(Recorded, len(prompts), *totals, shows_prompts=shows_prompts)
    if not seen.any() and reachable.any():
        return found(Explanation.NOTHING_CACHED)
    # What a server finds beyond the ceiling, such as replies, must not hide what it misses elsewhere.
    served, tolerance = np.minimum(seen + _uncounted(seen, reachable), reachable), _AGREEMENT * prompts.sum()
    if (reachable - served).sum() <= tolerance:
        above = (seen - reachable).sum() > tolerance
        return found(Explanation.ABOVE_CEILING if above else Explanation.NO_SHORTFALL)

    stretches = stretches.where(known[stretches.requests])
    size, lengths = trace.block_tokens, stretches.found_blocks()

    def error_of(blocks: NDArray[np.integer]) -> float:
        """How far these hits are from the server's, request by request."""
        errors = np.abs(stretches.by_request(blocks, trace.requests)[known] * size - served)
        exceptions, missed = ((2 * each > reachable).sum() for each in (errors, reachable - served))
        is_sure = shows_prompts or (missed >= 3 and exceptions <= _MOST_EXCEPTIONS * missed)
        return float(errors.sum()) if is_sure else np.inf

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
            return found(Explanation.EXPIRY, expiry_s=limit_ms / 1e3)
    if error <= bound:
        return found(Explanation.CAPACITY, capacity_tokens=blocks * trace.block_tokens)
    return found(Explanation.OTHER if shows_prompts else Explanation.UNSETTLED)


def _uncounted(seen: Ints, reachable: Ints) -> Ints:
    """What each request may lack only because the server counts in steps, or keeps no short prefix."""
    values = np.unique(seen[seen > 0])
    step = int(np.gcd.reduce(values))
    if not (len(values) > 1 + bool(step & (step - 1)) and step <= 4 * _LEAST_CACHED):
        step = 1
    # A server that found more in all than the log can show may still be a step behind now and then.
    slack = reachable % step + step * (seen.sum() >= reachable.sum())
    is_short = (reachable < _LEAST_CACHED) & (values >= _LEAST_CACHED).all()
    return np.where(is_short | (reachable - seen <= slack), reachable, 0)
