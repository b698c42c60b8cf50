"""The sizes of all tiers together that meet a target for the least cost."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from cachecliff.closed_form.demand import Demand
from cachecliff.closed_form.retrieval import Hierarchy
from cachecliff.planning.answer import Purchase, Recommended, Target
from cachecliff.planning.search import all_of_it_bytes, first_true, meets, outcome_of
from cachecliff.units import round_up

Sizes = tuple[int, ...]
TOLERANCE = 0.002
MAX_BOXES = 1000
# Without prices, each tier is taken to cost this much less than the one above it.
UNPRICED_RATIO = 1000.0


def resized(hierarchy: Hierarchy, sizes: Sequence[float]) -> Hierarchy:
    tiers = zip(hierarchy.tiers, sizes, strict=True)
    return replace(hierarchy, tiers=tuple(replace(one, capacity_bytes=float(size)) for one, size in tiers))


def _with(sizes: Sizes, index: int, size: int) -> Sizes:
    return (*sizes[:index], size, *sizes[index + 1 :])


def _shrunk(enough: Callable[[Sizes], bool], sizes: Sizes, index: int) -> Sizes:
    least = first_true(lambda size: enough(_with(sizes, index, size)), sizes[index], digits=4)
    return sizes if least is None else _with(sizes, index, round_up(least))


def least_cost(enough: Callable[[Sizes], bool], prices: Sequence[float], starts: Sequence[Sizes]) -> Sizes:
    """Branch and bound over boxes of sizes. `starts` are enough, and the first has every tier at its largest.

    More of a tier never hurts. So a box is dropped if its top corner is not enough, or if its bottom corner
    already costs as much as the best answer.
    """

    def cost(sizes: Sizes) -> float:
        return float(np.dot(prices, sizes))

    best = start = min(starts, key=cost)
    boxes = [(0.0, (0,) * len(prices), starts[0])]
    for _ in range(MAX_BOXES):
        if not boxes or boxes[0][0] >= cost(best) * (1 - TOLERANCE):
            break
        floor, low, high = heapq.heappop(boxes)
        spare = cost(best) - floor
        high = tuple(
            min(top, int(least + spare / price)) for least, top, price in zip(low, high, prices, strict=True)
        )
        if enough(high):
            best = min(best, high, key=cost)
            axis = int(np.argmax(np.multiply(prices, np.subtract(high, low))))
            middle = (low[axis] + high[axis]) // 2
            heapq.heappush(boxes, (floor, low, _with(high, axis, middle)))
            heapq.heappush(boxes, (cost(upper := _with(low, axis, middle + 1)), upper, high))
    for index in np.argsort(prices)[::-1]:
        best = _shrunk(enough, best, int(index))
    return min(start, best, key=cost)


def holds(demand: Demand, hierarchy: Hierarchy, target: Target | None) -> bool:
    """Whether the hierarchy meets the target and sustains the load."""
    measured = demand.measure(hierarchy)
    return bool(np.isfinite(measured.ttft_s)) and meets(measured, target)


def priced(demand: Demand, sizes: Sizes) -> Recommended:
    bought = tuple(
        Purchase(tier.kind, size, None if tier.price_per_byte is None else tier.price_per_byte * size, depth)
        for depth, (tier, size) in enumerate(zip(demand.scenario.tiers, sizes, strict=True), 1)
        if size
    )
    costs = [one.cost for one in bought]
    cost = None if None in costs else float(sum(one or 0 for one in costs))
    return Recommended(bought, cost, outcome_of(demand, resized(demand.hierarchy, sizes)))


def ways_to_meet(demand: Demand, target: Target | None) -> list[Sizes]:
    """The cheapest sizes that meet the target and sustain the load, then each other tier that would alone.

    Unless every tier has a price, the first is the fastest tier that does it alone within its own capacity.
    """
    tiers = demand.scenario.tiers
    enough = cache(lambda sizes: holds(demand, resized(demand.hierarchy, sizes), target))
    nothing, everything = (0,) * len(tiers), (all_of_it_bytes(demand),) * len(tiers)
    if enough(nothing):
        return [nothing]
    if not enough(everything):
        return []
    only = {index: _with(nothing, index, most) for index, most in enumerate(everything)}
    alone = [_shrunk(enough, sizes, index) for index, sizes in only.items() if enough(sizes)]
    if all(tier.price_per_byte is not None for tier in tiers):
        # A tier that costs nothing is still bought no larger than needed.
        first = least_cost(enough, [tier.price_per_byte or 1e-30 for tier in tiers], [everything, *alone])
    elif fitting := [s for s in alone if all(np.less_equal(s, [tier.capacity_bytes for tier in tiers]))]:
        first = fitting[0]
    else:
        first = least_cost(
            enough, [UNPRICED_RATIO**-depth for depth in range(len(tiers))], [everything, *alone]
        )
    return [first, *(sizes for sizes in alone if sizes != first)]
