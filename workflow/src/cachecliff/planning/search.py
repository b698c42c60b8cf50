"""Questions put to any demand: the smallest tier that meets a target, and what binds it."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from cachecliff.closed_form.demand import Demand, Outcomes
from cachecliff.closed_form.retrieval import Hierarchy
from cachecliff.hardware.specs import Tier
from cachecliff.models.architecture import Numbers
from cachecliff.planning.answer import MapCell, Outcome, Target, TierSizing
from cachecliff.units import round_up

BINDING_GAIN = 0.02
"""Capacity or bandwidth binds if lifting it cuts the TTFT by this share."""


def first_true(holds: Callable[[int], bool], highest: int, digits: int = 20) -> int | None:
    """Bisect 0 to `highest` for where a condition starts to hold, to this many significant digits."""
    if holds(0):
        return 0
    if not holds(highest):
        return None
    low, high = 0, highest
    while high - low > max(1, high // 10**digits):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def round_steps(low: float, high: float, mantissas: Sequence[int] = (1, 2, 5)) -> list[int]:
    """Round numbers that span a range, for an axis or a slider."""
    steps = [m * 10**power for power in range(math.ceil(math.log10(max(high, 1))) + 2) for m in mantissas]
    first = max([0, *(index for index, step in enumerate(steps) if step <= low)])
    return steps[first : next(index for index, step in enumerate(steps) if step >= high) + 1]


def _finite(value: Numbers | None) -> float | None:
    return None if value is None or math.isinf(value) else float(value)


def outcome_of(demand: Demand, hierarchy: Hierarchy) -> Outcome:
    measured = demand.measure(hierarchy)
    ttft_s = _finite(measured.ttft_s)
    return Outcome(
        reuse=float(measured.reuse),
        hit_shares=tuple(float(held - above) for above, held in pairwise((0.0, *measured.held_shares))),
        recomputed_share=max(0.0, round(float(measured.reuse - measured.reused_share), 12)),
        sustainable=ttft_s is not None,
        ttft_s=ttft_s,
        ttft_p99_s=_finite(measured.ttft_p99_s),
        unqueued_ttft_s=float(measured.service_s),
        max_requests_per_s=float(measured.max_requests_per_s),
        max_output_tokens_per_s=float(measured.max_requests_per_s) * demand.output_tokens,
    )


def meets(measured: Outcomes, target: Target | None) -> bool:
    """Reuse counts only if loading it beats recomputing it. Nothing meets a target that cannot be judged."""
    return target is not None and bool(
        measured.reused_share >= (target.reuse or 0) - 1e-12
        and measured.ttft_s <= (target.ttft_s or np.inf)
        and (measured.ttft_p99_s or 0) <= (target.ttft_p99_s or np.inf)
    )


def _service_by_size_and_rate(demand: Demand, depth: int) -> Callable[[float, float], float]:
    @cache
    def service_s(capacity_bytes: float, bytes_per_s: float) -> float:
        changed = demand.hierarchy.down_to(
            depth, capacity_bytes=capacity_bytes, delivered_bytes_per_s=bytes_per_s
        )
        return float(demand.measure(changed).service_s)

    return service_s


def _binds(service_s: Callable[[float, float], float], capacity_bytes: float, bytes_per_s: float) -> str:
    now_s = service_s(capacity_bytes, bytes_per_s)
    larger_s, faster_s = service_s(np.inf, bytes_per_s), service_s(capacity_bytes, np.inf)
    if min(larger_s, faster_s) <= now_s * (1 - BINDING_GAIN):
        return "capacity" if larger_s < faster_s else "bandwidth"
    return "both" if service_s(np.inf, np.inf) <= now_s * (1 - 2 * BINDING_GAIN) else "neither"


def all_of_it_bytes(demand: Demand) -> int:
    """A size at which any tier, or HBM, holds the whole working set."""
    storage = demand.server.storage
    return round_up(math.ceil(demand.working_set_bytes * max(storage.hbm_copies, storage.tier_copies)) + 1)


def size_tier(demand: Demand, target: Target | None, depth: int, tier: Tier | None) -> TierSizing:
    """Depth 0 is HBM, which has no `tier`."""

    def with_capacity(capacity_bytes: int) -> Hierarchy:
        return demand.hierarchy.down_to(depth, capacity_bytes=float(capacity_bytes))

    smallest = first_true(
        lambda size: meets(demand.measure(with_capacity(size)), target), all_of_it_bytes(demand), digits=4
    )
    smallest = smallest and round_up(smallest)
    at_smallest = None if smallest is None else outcome_of(demand, with_capacity(smallest))
    if tier is None:
        free = round(float(demand.hierarchy.gpu_cache_bytes))
        return TierSizing("hbm", free, None, None, None, None, smallest, None, at_smallest)
    effective, unit_price = demand.hierarchy.tiers[depth - 1], tier.price_per_byte
    rate = float(effective.delivered_bytes_per_s)
    return TierSizing(
        kind=tier.kind,
        capacity_bytes=tier.capacity_bytes,
        delivered_bytes_per_s=rate,
        delay_s=effective.delay_s,
        price=None if unit_price is None else unit_price * tier.capacity_bytes,
        binds=_binds(_service_by_size_and_rate(demand, depth), tier.capacity_bytes, rate),
        smallest_bytes=smallest,
        smallest_price=None if unit_price is None or smallest is None else unit_price * smallest,
        at_smallest=at_smallest,
    )


def capacity_bandwidth_map(demand: Demand) -> tuple[MapCell, ...]:
    top = max(demand.working_set_bytes, 1e6)
    capacities = round_steps(top / 100, top)
    bandwidths = [step * 1e9 for step in (1, 3, 10, 30, 100, 300, 1000)]
    service_s = _service_by_size_and_rate(demand, 1)
    return tuple(
        MapCell(size, rate, service_s(size, rate), _binds(service_s, size, rate))
        for size in capacities
        for rate in bandwidths
    )
