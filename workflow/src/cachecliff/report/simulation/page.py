"""The page that `cachecliff simulate --report` writes: latency, queue, cache use and hits over time."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from cachecliff.report.figures import axes, picture
from cachecliff.report.page import render
from cachecliff.report.simulation import text
from cachecliff.report.simulation.study_figures import plain_log_ticks
from cachecliff.simulator import Run
from cachecliff.simulator.workload import Floats
from cachecliff.traces.ragged import Ints

if TYPE_CHECKING:
    from cachecliff.api.simulation import Simulation

MOST_GROUPS, LEAST_IN_GROUP = 60, 10


def _groups(run: Run) -> list[Ints]:
    """Served requests, in equal groups by arrival."""
    served = np.flatnonzero(run.served)
    return np.array_split(served, max(1, min(MOST_GROUPS, len(served) // LEAST_IN_GROUP)))


def _draw(panel: Axes, times_s: Floats, lines: Mapping[str, Floats], label: str) -> None:
    for name, values in lines.items():
        panel.plot(times_s, values, label=name, linewidth=1.4, marker="." if len(times_s) < 5 else None)
    panel.set(xlabel="Time (s)", ylabel=label)
    panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)


def _latency(run: Run, groups: list[Ints], times_s: Floats) -> bytes:
    each = {"TTFT (s)": run.first_token_s - run.arrival_s, "TPOT (ms)": run.each_tpot_s * 1e3}
    each = {label: values for label, values in each.items() if np.isfinite(values).any()}
    with axes(len(each), 2.7 * len(each)) as panels:
        for panel, (label, values) in zip(panels, each.items(), strict=True):
            known = [values[group][np.isfinite(values[group])] for group in groups]
            marks = np.array(
                [np.percentile(one, (50, 90, 99)) if len(one) else [np.nan] * 3 for one in known]
            )
            _draw(panel, times_s, dict(zip(("p50", "p90", "p99"), marks.T, strict=True)), label)
            if np.nanmax(marks) > 30 * np.nanmin(marks):
                panel.set_yscale("log")
                plain_log_ticks(panel.yaxis)
            else:
                panel.set_ylim(bottom=0)
        return picture(panels[0], []).svg


def _over_time(times_s: Floats, lines: Mapping[str, Floats], label: str, *, shares: bool) -> bytes:
    with axes(height_in=3.0) as (panel,):
        _draw(panel, times_s, lines, label)
        panel.set_ylim(bottom=0)
        if shares:
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        return picture(panel, []).svg


def _figures(run: Run) -> dict[str, bytes]:
    groups = _groups(run)
    times_s = np.array([run.arrival_s[group].mean() for group in groups])
    hits = np.array([run.cached_tokens[group].sum() / run.prompt_tokens[group].sum() for group in groups])
    so_far = np.cumsum([run.cached_tokens[group].sum() for group in groups])
    so_far = so_far / np.cumsum([run.prompt_tokens[group].sum() for group in groups])
    sampled_s, waiting, running, pinned, *filled = run.samples[run.samples[:, 0] >= run.arrival_s[0]].T
    schedulers = run.deployment.replicas * run.deployment.ranks
    sizes = [
        float(depth.capacity_bytes) * (1 if depth.shared else schedulers) or 1.0
        for depth in run.layout.depths
    ]
    use = {"hbm in use": pinned / sizes[0]}
    use |= {
        f"{name} filled": held / size for name, held, size in zip(run.hit_shares, filled, sizes, strict=True)
    }
    figures = {
        "latency": _latency(run, groups, times_s),
        "queue": _over_time(sampled_s, {"running": running, "waiting": waiting}, "Requests", shares=False),
        "hits": _over_time(
            times_s, {"each group": hits, "so far": so_far}, "Prompt tokens that hit", shares=True
        ),
    }
    if run.layout.gpu_cache_tokens is not None:
        figures["use"] = _over_time(sampled_s, use, "Share of the cache", shares=True)
    return figures


def simulation_page(simulation: "Simulation") -> bytes:
    run, sources = simulation.run, simulation.run.workload.trace.sources
    return render(
        "simulation.html.j2",
        answer=simulation,
        headline=text.headline(run),
        setting=text.fleet_in_words(run.deployment),
        words=text,
        sources=[(Path(source.name).name, source) for source in sources],
        figures=_figures(run) if run.served.any() else {},
        group_requests=len(_groups(run)[0]),
    )
