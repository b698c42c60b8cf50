"""What `size`, `plan` and `compare` keep of a simulation, and how they run many."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from cachecliff.calibration.ranges import FIGURES, Interval
from cachecliff.serving.server import Server
from cachecliff.simulator import Run, Workload, starts_together
from cachecliff.simulator.windows import window_bounds, worst_windows

COARSE_BLOCKS = 64
"""A mean request has at least this many coarse blocks."""
MANY_BLOCKS = 3_000_000
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Figures:
    """The very figures that `simulate` prints. A TPOT is a mean, and None if no reply has a second token."""

    ttft_mean_s: float
    ttft_p99_s: float
    tpot_s: float | None
    worst_ttft_mean_s: float
    worst_ttft_p99_s: float
    worst_tpot_s: float | None
    """These three are each that of the window in which it is highest. Targets are held to them."""
    hit_rate: float
    tokens_per_s: float
    output_tokens_per_s: float
    overloaded: bool
    rejected: int

    @classmethod
    def of(cls, run: Run) -> Self:
        slowest, busiest = worst_windows(run)
        ttft_s = run.first_token_s - run.arrival_s
        windows = (ttft_s[part][run.served[part]] for part in window_bounds(run.arrival_s, run.workload.load))
        prompts_per_s = int(run.prompt_tokens[run.served].sum()) / (run.duration_s or math.inf)
        return cls(
            ttft_mean_s=run.ttft_s.mean,
            ttft_p99_s=run.ttft_s.p99,
            tpot_s=_if_known(run.tpot_s.mean),
            worst_ttft_mean_s=max((float(one.mean()) for one in windows if len(one)), default=math.nan),
            worst_ttft_p99_s=slowest.ttft_p99_s,
            worst_tpot_s=_if_known(busiest.tpot_mean_s),
            hit_rate=run.hit_rate,
            tokens_per_s=prompts_per_s + run.output_tokens_per_s,
            output_tokens_per_s=run.output_tokens_per_s,
            overloaded=run.overloaded,
            rejected=run.rejected,
        )


def _if_known(seconds: float) -> float | None:
    return seconds if math.isfinite(seconds) else None


def range_of(runs: Sequence[Figures]) -> dict[str, Interval]:
    """Under the keys of `simulate`'s range, and those of the worst window."""
    names = {"tpot_mean_s": "tpot_s"}
    return {
        key: Interval.around([getattr(seen, names.get(key, key)) or math.nan for seen in runs])
        for key in (*FIGURES, "worst_ttft_mean_s", "worst_ttft_p99_s", "worst_tpot_s")
    }


def is_one_burst(workload: Workload) -> bool:
    """Such a load has no rate to multiply."""
    return not workload.clients and (starts_together(workload.trace) or not workload.starts_s.max())


def coarse_block_tokens(workload: Workload, servers: Iterable[Server]) -> int | None:
    """A larger block, for a load whose long prompts are slow to simulate in small ones. It costs a few hits."""
    own = max([workload.trace.block_tokens, *(server.storage.block_tokens for server in servers)])
    blocks = float(workload.prompt_tokens.mean()) / own
    factor = 2 ** math.floor(math.log2(max(1, blocks / COARSE_BLOCKS)))
    return int(own * factor) if factor >= 4 and blocks * workload.counted_requests > MANY_BLOCKS else None


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Threads are enough, because a simulation releases the interpreter's lock."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
