"""The windows of a run, in each of which a target must hold. A whole day's figures would hide its peak."""

import math
from dataclasses import dataclass

import numpy as np

from cachecliff.simulator.result import Latency, Run, mean_of
from cachecliff.simulator.spec import Load
from cachecliff.simulator.workload import Floats

WINDOW_S = 300.0
WINDOW_REQUESTS = 500
"""A window grows until it has this many, so that its p99 rests on more than a request or two."""
LEAST_REQUESTS = 100
"""The same for a window whose length was given."""
OVERLAP = 4


@dataclass(frozen=True)
class Window:
    """The requests that arrived from `start_s` to `end_s`. A figure that none of them has is NaN."""

    start_s: float
    end_s: float
    requests: int
    ttft_p99_s: float
    tpot_mean_s: float


def window_bounds(arrival_s: Floats, load: Load) -> list[slice]:
    """Overlapping stretches of the arrivals, which are in order. A closed load has no peak, and so one by default."""
    count, span_s = len(arrival_s), load.window_s or (math.inf if load.clients else WINDOW_S)
    least = LEAST_REQUESTS if load.window_s else WINDOW_REQUESTS
    bounds, start = list[slice](), 0
    while start < count:
        stop = max(int(np.searchsorted(arrival_s, arrival_s[start] + span_s)), start + least)
        if stop >= count:
            last = min(int(np.searchsorted(arrival_s, arrival_s[-1] - span_s, "right")), count - least)
            return [*bounds, slice(max(last, 0), count)]
        bounds.append(slice(start, stop))
        start += (stop - start) // OVERLAP
    return bounds


def windows_of(run: Run) -> list[Window]:
    ttft_s = run.first_token_s - run.arrival_s
    return [
        Window(
            float(run.arrival_s[part.start]),
            float(run.arrival_s[part.stop - 1]),
            part.stop - part.start,
            Latency.of(ttft_s[part]).p99,
            mean_of(run.each_tpot_s[part]),
        )
        for part in window_bounds(run.arrival_s, run.workload.load)
    ]


def worst_windows(run: Run) -> tuple[Window, Window]:
    """The window with the worst p99 TTFT, and the one with the worst mean TPOT."""
    windows = windows_of(run)
    return (
        max(windows, key=lambda one: np.nan_to_num(one.ttft_p99_s)),
        max(windows, key=lambda one: np.nan_to_num(one.tpot_mean_s)),
    )


@dataclass(frozen=True)
class Peak(Window):
    """The window with the worst p99 TTFT, and what sets it apart. A ratio is to the whole run."""

    waiting_share: float = math.nan
    """Of the TTFT of its slowest twentieth, the part spent before the request began to run."""
    slow_prompt_ratio: float = math.nan
    """The uncached prompt tokens of those requests."""
    rate_ratio: float = math.nan
    uncached_ratio: float = math.nan
    """Prompt tokens that had to be computed, for each second."""
    hit_rate: float = math.nan
    preemptions: int = 0


def peak_of(run: Run, window: Window) -> Peak:
    inside = np.flatnonzero((run.arrival_s >= window.start_s) & (run.arrival_s <= window.end_s) & run.served)
    if not len(inside):
        return Peak(**vars(window))
    ttft_s, uncached = run.first_token_s - run.arrival_s, np.maximum(run.prompt_tokens - run.cached_tokens, 1)
    slow = inside[ttft_s[inside] >= np.percentile(ttft_s[inside], 95)]
    waits_s = run.admitted_s - run.arrival_s
    if run.handover:
        waits_s = waits_s + run.handover.pulled_from_s - run.handover.prefilled_s
    whole_s = float(run.arrival_s[-1] - run.arrival_s[0])
    share = (window.end_s - window.start_s) / whole_s if window.end_s > window.start_s else 1.0
    return Peak(
        **vars(window),
        waiting_share=float(waits_s[slow].sum() / ttft_s[slow].sum()),
        slow_prompt_ratio=float(uncached[slow].mean() / uncached[run.served].mean()),
        rate_ratio=window.requests / run.requests / share,
        uncached_ratio=float(uncached[inside].sum() / uncached[run.served].sum()) / share,
        hit_rate=float(run.cached_tokens[inside].sum() / max(run.prompt_tokens[inside].sum(), 1)),
        preemptions=int(run.preemptions[inside].sum()),
    )


@dataclass(frozen=True)
class Given:
    """The load that a run was given and counted."""

    requests: int
    span_s: float
    requests_per_s: float | None
    """None if all arrived at once."""
    turned_away: int
    """Requests of the log that its server turned away, and that were run all the same."""
    left_out: dict[str, int]
    """What was not run or not counted, by its singular noun."""

    @classmethod
    def of(cls, run: Run) -> "Given":
        workload, span_s = run.workload, float(run.arrival_s[-1] - run.arrival_s[0])
        left_out = dict(workload.demand.left_out) | {
            "warm-up request": workload.counted.start if workload.counted else workload.warmup,
            "overlong request": run.past_context + run.rejected,
        }
        rate = (run.requests - 1) / span_s if span_s else None
        return cls(
            run.requests, span_s, rate, workload.demand.rejected, {k: v for k, v in left_out.items() if v}
        )
