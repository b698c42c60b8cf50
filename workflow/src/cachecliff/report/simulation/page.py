"""The page that `cachecliff simulate --report` writes: latency, queue, cache use and hits over time."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from cachecliff.report.charts import Axis, Chart, Mark, Series, show_share
from cachecliff.report.load import load_line
from cachecliff.report.page import render
from cachecliff.report.simulation import text
from cachecliff.simulator import Latency
from cachecliff.simulator.workload import Floats
from cachecliff.units import show_number, show_seconds, show_span

if TYPE_CHECKING:
    from cachecliff.api.simulation import Simulation

MOST_GROUPS, LEAST_IN_GROUP, MOST_SAMPLES = 60, 10, 200
BUSY_SHARE, IDLE_SHARE = 0.95, 0.3
"""If this share of the requests leaves that share of the run idle at its ends, the axis shows only the former."""


def range_tiles(simulation: "Simulation") -> list[tuple[str, str, str]]:
    figures: dict[str, tuple[str, float, Callable[[float], str]]] = {
        "ttft_mean_s": ("Mean TTFT", simulation.ttft_s.mean, show_seconds),
        "ttft_p99_s": ("p99 TTFT", simulation.ttft_s.p99, show_seconds),
        "tpot_mean_s": ("Mean TPOT", simulation.tpot_s.mean, show_seconds),
        "output_tokens_per_s": ("Output tokens a second", simulation.output_tokens_per_s, show_number),
    }
    ends = simulation.range
    return [
        (label, show(value), f"Range: {show(ends[key].low)} to {show(ends[key].high)}" if ends else "")
        for key, (label, value, show) in figures.items()
        if not math.isnan(value)
    ]


def _busy_part(arrival_s: Floats, worst_s: float) -> tuple[float, float]:
    """The shortest stretch with nearly every arrival, and the worst moment. A few stragglers can double a run."""
    count = math.ceil(BUSY_SHARE * len(arrival_s))
    first = int(np.argmin(arrival_s[count - 1 :] - arrival_s[: len(arrival_s) - count + 1]))
    start_s, end_s = min(arrival_s[first], worst_s), max(arrival_s[first + count - 1], worst_s)
    if end_s - start_s > (1 - IDLE_SHARE) * (arrival_s[-1] - arrival_s[0]):
        return float(arrival_s[0]), float(arrival_s[-1])
    return float(start_s), float(end_s)


def _charts(simulation: "Simulation") -> tuple[list[tuple[Chart, str]], str]:
    """The charts with their captions, and a sentence on what they show of the run."""
    run, peak = simulation.run, simulation.worst_window
    ttft_s = run.first_token_s - run.arrival_s
    start_s, end_s = _busy_part(run.arrival_s, float(run.arrival_s[np.nanargmax(ttft_s)]))
    shown = np.flatnonzero(run.served & (run.arrival_s >= start_s) & (run.arrival_s <= end_s))
    if start_s == end_s:
        end_s = float(np.nanmax(run.finish_s))
    groups = np.array_split(shown, max(1, min(MOST_GROUPS, len(shown) // LEAST_IN_GROUP)))
    grouped_s = [float(run.arrival_s[group].mean()) for group in groups]
    time = Axis("Time since the start", show_span, ends=(start_s, end_s))
    band = [Mark("", peak.start_s, x_end=peak.end_s)] * (peak.requests < run.requests)

    def chart(title: str, y: Axis, times_s: list[float], lines: Mapping[str, list[float]]) -> Chart:
        return Chart(title, time, y, [Series(name, times_s, one) for name, one in lines.items()], band, 220)

    def latency(title: str, name: str, seconds: Floats) -> Chart:
        each = [Latency.of(seconds[group]) for group in groups]
        lines = {"median": [one.p50 for one in each], "p99": [one.p99 for one in each]}
        return chart(title, Axis(name, show_seconds, log=None), grouped_s, lines)

    samples = run.samples[(run.samples[:, 0] >= start_s) & (run.samples[:, 0] <= end_s)]
    parts = np.array_split(samples, min(MOST_SAMPLES, len(samples))) if len(samples) else []
    means = np.array([part.mean(axis=0) for part in parts]).reshape(-1, samples.shape[1])
    sampled_s, waiting, running, pinned, *filled = means.T.tolist()
    hits = [run.cached_tokens[group].sum() / run.prompt_tokens[group].sum() for group in groups]
    charts = [
        (latency("Time to the first token", "TTFT", ttft_s), "By the time at which the requests arrived."),
        (
            chart("The queue", Axis("Requests"), sampled_s, {"running": running, "waiting": waiting}),
            "Summed over the replicas. A request that is loading from a tier counts as waiting.",
        ),
        (
            chart("Cache hits", Axis("Prompt tokens that hit", show_share), grouped_s, {"hit rate": hits}),
            "HBM and the tiers together. If the rate still rises at the end, the run is too short to fill the caches.",
        ),
    ]
    if not math.isnan(run.tpot_s.mean):
        each_token = latency("Time for each later token", "TPOT", run.each_tpot_s)
        charts.insert(
            1, (each_token, "It rises with the running requests, and with the prefill beside them.")
        )
    if run.layout.gpu_cache_tokens is not None:
        counts = [pool.replicas * pool.ranks for pool in run.deployment.pools]
        sizes = [
            depth.capacity_bytes * (1 if depth.shared else counts[0]) or 1 for depth in run.layout.depths
        ]
        sizes[0] = sum(
            count * one.depths[0].capacity_bytes for count, one in zip(counts, run.layouts, strict=True)
        )
        names = ["hbm in use", *(f"{name} filled" for name in run.hit_shares)]
        use = {
            name: [one / size for one in held]
            for name, held, size in zip(names, [pinned, *filled], [sizes[0], *sizes], strict=True)
        }
        caption = "Running requests have the HBM that is in use. The rest holds prefixes that later requests can hit."
        charts.append((chart("Cache use", Axis("Share of the cache", show_share), sampled_s, use), caption))
    cut = f"It shows the busy part, with {len(shown):,} of {run.requests:,} requests. " * (
        len(shown) < int(run.served.sum())
    )
    said = f"{cut}{'The shaded band is the worst window. ' * bool(band)}"
    return charts, f"{said}A point of latency or hits stands for about {len(groups[0]):,} requests in a row."


def simulation_page(simulation: "Simulation") -> bytes:
    charts, groups = _charts(simulation) if simulation.run.served.any() else ([], "")
    return render(
        "simulation.html.j2",
        answer=simulation,
        words=text,
        figures=range_tiles(simulation),
        load_line=load_line(simulation.run),
        charts=charts,
        groups=groups,
    )
