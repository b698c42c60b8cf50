"""A latency target, and what it takes to meet it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cachecliff import settings
from cachecliff.planning.figures import Figures
from cachecliff.settings import setting
from cachecliff.simulator import Deployment, Workload, simulate
from cachecliff.units import duration_s, share

_POSITIVE = (1e-9, math.inf)
CLEAR_TPOT_MISS = 1.3


@dataclass(frozen=True)
class Goal:
    """It holds in the worst window of the load, and across the range unless a `margin` is given."""

    target_p99: float | None = setting(
        None, duration_s, "The 99th percentile of the TTFT, such as 5s.", metavar="TIME", within=_POSITIVE
    )
    target_tpot: float | None = setting(
        None,
        duration_s,
        "The mean time for each output token, such as 50ms.",
        metavar="TIME",
        within=_POSITIVE,
    )
    margin: float | None = setting(
        None, share, "Add this to each prediction. [default: meet the target at the slow end of the range]"
    )

    def __post_init__(self) -> None:
        settings.check(self)

    @property
    def ttft_limit_s(self) -> float:
        return (self.target_p99 or math.inf) / (1 + (self.margin or 0))

    @property
    def tpot_limit_s(self) -> float:
        return (self.target_tpot or math.inf) / (1 + (self.margin or 0))

    def excess(self, seen: Figures) -> float:
        """The larger of the two times, as a multiple of its limit."""
        return max(seen.worst_ttft_p99_s / self.ttft_limit_s, (seen.worst_tpot_s or 0) / self.tpot_limit_s)

    def stops(self, workload: Workload, context_tokens: int) -> dict[str, Any]:
        """The keywords with which `simulate` stops at a clear miss.

        That is when the late requests pass 1% by three standard deviations and a few more.
        """
        late = workload.counted_requests / 100
        refused = int(np.sum(workload.prompt_tokens + workload.output_tokens > (context_tokens or math.inf)))
        return {
            "ttft_bound_s": self.ttft_limit_s,
            "allowed_misses": math.ceil(late + 3 * math.sqrt(late)) + 8 + refused,
            "tpot_bound_s": CLEAR_TPOT_MISS * self.tpot_limit_s,
        }

    def misses(self, runs: Sequence[Figures]) -> tuple[str, ...]:
        """What any of these runs fails on, gravest first."""
        failed = {
            "memory": any(seen.rejected for seen in runs),
            "overloaded": any(seen.overloaded for seen in runs),
            "ttft": any(not seen.worst_ttft_p99_s <= self.ttft_limit_s for seen in runs),
            "tpot": any((seen.worst_tpot_s or 0) > self.tpot_limit_s for seen in runs),
        }
        return tuple(name for name, fails in failed.items() if fails)


def users_held(
    deployment: Deployment, loads: Callable[[float], Workload], goal: Goal, steps: Sequence[float]
) -> float:
    """The largest of these multiples of the users that meets the goal, by bisection. It is 0 if none does."""

    def misses(factor: float) -> bool:
        workload = loads(factor)
        run = simulate(deployment, workload, **goal.stops(workload, deployment.context_tokens))
        return run.stopped_early or bool(goal.misses([Figures.of(run)]))

    return (0, *steps)[bisect_left(steps, True, key=misses)]


def with_users(workload: Workload, factor: float) -> Workload:
    """Clients come whole, so their number is rounded up."""
    clients = workload.clients
    return workload.scaled(math.ceil(round(clients * factor, 6)) / clients if clients else factor)
