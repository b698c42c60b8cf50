"""The `size` page, laid out as the talk's reporting template: inputs, working sets, reuse, tiers, outputs."""

from dataclasses import replace
from itertools import product

import numpy as np

from cachecliff.planning.answer import Outcome, Sizing
from cachecliff.planning.search import outcome_of, round_steps
from cachecliff.report.page import Readout, Slider, render
from cachecliff.report.sizing import text as tiers_text
from cachecliff.report.sizing.figures import concurrency_figure, map_figure, reuse_figure
from cachecliff.serving.analytic.demand import Demand
from cachecliff.units import show_bytes

MAX_TIER_SLIDERS = 2
"""Each slider multiplies the grid. Deeper tiers stay as given."""


def _stops(given_bytes: int, steps: list[int]) -> dict[int, str]:
    """Round sizes, so that a label typed after --gpu-cache or --tier is the very size that was computed."""
    labels = {size: show_bytes(size) for size in (0, *steps)} | {
        given_bytes: f"{show_bytes(given_bytes)} (as given)"
    }
    return dict(sorted(labels.items()))


def explorer(sizing: Sizing, demand: Demand) -> tuple[list[Slider], list[Readout]]:
    room, everything = demand.running.room_bytes, max(demand.working_set_bytes, 1e6)
    hbm, *below = sizing.tiers[: 1 + MAX_TIER_SLIDERS]
    stops = [_stops(hbm.capacity_bytes, round_steps(room / 10, room))]
    mantissas = (1, 2, 5) if len(below) == 1 else (1, 3)
    stops += [
        _stops(tier.capacity_bytes, round_steps(everything / 100, everything, mantissas)) for tier in below
    ]
    outcomes: list[Outcome] = []
    known: dict[tuple[float, ...], Outcome] = {}
    for gpu_cache, *sizes in product(*stops):
        levels = demand.hierarchy.levels
        resized = tuple(
            replace(level, capacity_bytes=size) for level, size in zip(levels, sizes, strict=False)
        )
        hierarchy = replace(
            demand.hierarchy, gpu_cache_bytes=gpu_cache, levels=resized + levels[len(resized) :]
        )
        reach = tuple(map(float, hierarchy.reach_bytes(demand.server.kv_copies)))
        if reach not in known:
            known[reach] = outcome_of(demand, hierarchy)
        outcomes.append(known[reach])
    texts = {
        "Hit rate": [f"{one.reuse:.1%}" for one in outcomes],
        "Headroom left": [
            f"{100 * max(0, sizing.workload_reuse - one.reuse):.1f} points" for one in outcomes
        ],
        "TTFT": [tiers_text.ttft_in_words(one) for one in outcomes],
        "Most throughput": [tiers_text.throughput_in_words(one) for one in outcomes],
    }
    sliders = [
        Slider(label, list(sizes.values()), list(sizes).index(tier.capacity_bytes))
        for label, tier, sizes in zip(
            ["GPU cache", *(tier.kind for tier in below)], [hbm, *below], stops, strict=True
        )
    ]
    shape = [len(sizes) for sizes in stops]
    return sliders, [Readout(label, np.reshape(values, shape).tolist()) for label, values in texts.items()]


def sizing_page(sizing: Sizing, demand: Demand) -> bytes:
    sliders, readouts = explorer(sizing, demand)
    return render(
        "size.html.j2",
        sizing=sizing,
        words=tiers_text,
        sliders=sliders,
        readouts=readouts,
        reuse_svg=reuse_figure(sizing).svg,
        map_svg=map_figure(sizing).svg,
        concurrency_svg=concurrency_figure(sizing).svg if sizing.concurrency_curve else None,
    )
