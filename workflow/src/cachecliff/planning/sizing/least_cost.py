"""The sizes of all tiers together that are enough for the least cost. Each size that is tried has three digits."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cachecliff.hardware.specs import Tier
from cachecliff.planning.figures import in_parallel
from cachecliff.units import round_up

Sizes = tuple[int, ...]
# Without prices, each tier is taken to cost this much less than the one above it.
UNPRICED_RATIO = 1000.0


def with_size(sizes: Sizes, index: int, size: int) -> Sizes:
    return (*sizes[:index], size, *sizes[index + 1 :])


def round_steps(low: float, high: float, mantissas: Sequence[int] = (1, 2, 5)) -> list[int]:
    """Round numbers that span a range, for an axis or a slider."""
    steps = [m * 10**power for power in range(math.ceil(math.log10(max(high, 1))) + 2) for m in mantissas]
    first = max([0, *(index for index, step in enumerate(steps) if step <= low)])
    return steps[first : next(index for index, step in enumerate(steps) if step >= high) + 1]


@dataclass(frozen=True)
class SizeSearch:
    """Whatever it returns was itself found to be `enough`, so noise can cost a little but never mislead."""

    enough: Callable[[Sizes], bool]
    tolerance: float = 0.002
    most_boxes: int = 1000
    least_bytes: int = 0
    """Beside another tier, a size is 0 or at least this."""

    def shrunk(self, sizes: Sizes, index: int) -> Sizes:
        """Bisect one of these sizes, which are enough."""
        high = sizes[index]
        low = min(self.least_bytes, high) * any(with_size(sizes, index, 0))
        for size in sorted({0, low}):
            if self.enough(with_size(sizes, index, size)):
                return with_size(sizes, index, size)
        while low < (middle := round_up((low + high) // 2)) < high and high - low > self.tolerance * high / 2:
            low, high = (low, middle) if self.enough(with_size(sizes, index, middle)) else (middle, high)
        return with_size(sizes, index, high)

    def least_cost(self, prices: Sequence[float], top: Sizes, starts: Sequence[Sizes]) -> Sizes:
        """Branch and bound over boxes of sizes up to `top`. `starts` are enough.

        A box is dropped if its top corner is not enough, or if its bottom corner costs as much as the best answer.
        """

        def cost(sizes: Sizes) -> float:
            return float(np.dot(prices, sizes))

        best = start = min(starts, key=cost)
        least = tuple(min(self.least_bytes, size) for size in top)
        boxes = [(cost(least), least, top)]
        for _ in range(self.most_boxes * (len(prices) > 1)):
            if not boxes or boxes[0][0] >= cost(best) * (1 - self.tolerance):
                break
            floor, low, high = heapq.heappop(boxes)
            spare = cost(best) - floor
            high = tuple(
                round_up(min(most, int(fewest + spare / price)))
                for fewest, most, price in zip(low, high, prices, strict=True)
            )
            if self.enough(high):
                best = min(best, high, key=cost)
                axis = int(np.argmax(np.multiply(prices, np.subtract(high, low))))
                if (middle := round_up((low[axis] + high[axis]) // 2)) < high[axis]:
                    heapq.heappush(boxes, (floor, low, with_size(high, axis, middle)))
                    heapq.heappush(boxes, (cost(upper := with_size(low, axis, middle + 1)), upper, high))
        for index in np.argsort(prices)[::-1] if np.count_nonzero(best) > 1 or best != start else ():
            best = self.shrunk(best, int(index))
        return best

    def ways(self, tiers: Sequence[Tier], everything_bytes: int) -> list[Sizes]:
        """The cheapest sizes, and then each other tier that would do alone.

        Unless every tier has a price, the first is the fastest tier that does it alone within its own capacity.
        """
        nothing, everything = (0,) * len(tiers), (everything_bytes,) * len(tiers)
        if self.enough(nothing):
            return [nothing]
        given = tuple(tier.capacity_bytes for tier in tiers)
        together = tuple(max(size, self.least_bytes) for size in given)
        alone = list(
            filter(None, in_parallel(partial(self.alone, given, everything_bytes), range(len(tiers))))
        )
        if not (starts := [*alone, *(sizes for sizes in (everything, together) if self.enough(sizes))]):
            return []
        if all(tier.price_per_byte is not None for tier in tiers):
            # A tier that costs nothing is still bought no larger than needed.
            first = self.least_cost([tier.price_per_byte or 1e-30 for tier in tiers], everything, starts)
        elif fitting := [sizes for sizes in alone if all(np.less_equal(sizes, given))]:
            first = fitting[0]
        else:
            first = self.least_cost([UNPRICED_RATIO**-n for n in range(len(tiers))], everything, starts)
        return [first, *(sizes for sizes in alone if sizes != first)]

    def alone(self, given: Sizes, everything_bytes: int, index: int) -> Sizes | None:
        """The least of one tier that is enough, with none of the others.

        An engine loads whatever a tier holds, so a slow tier can do harm, and the given size may do better than all.
        """
        tops = (
            with_size((0,) * len(given), index, size) for size in sorted((given[index], everything_bytes))
        )
        return next((self.shrunk(sizes, index) for sizes in tops if self.enough(sizes)), None)
