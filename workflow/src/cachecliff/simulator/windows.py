"""The windows of a run, in each of which a target must hold. A whole day's figures would hide its peak."""

import math
from dataclasses import dataclass

import numpy as np

from cachecliff.simulator.result import Latency, Run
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
    bounds, start = [], 0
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
            Latency.of(run.each_tpot_s[part]).mean,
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
