"""The `size` page, laid out as the talk's reporting template: inputs, working sets, reuse, tiers, outputs."""

from dataclasses import replace
from itertools import product

import numpy as np

from cachecliff.closed_form.demand import Demand
from cachecliff.planning.answer import Outcome
from cachecliff.planning.least_cost import holds, resized
from cachecliff.planning.search import all_of_it_bytes, outcome_of, round_steps
from cachecliff.report.page import Readout, Slider, render
from cachecliff.report.sizing import text
from cachecliff.report.sizing.advice import has_no_arrivals, plan_command
from cachecliff.report.sizing.figures import concurrency_figure, map_figure, reuse_figure
from cachecliff.report.sizing.result import Sizing
from cachecliff.units import round_up, show_bytes

TIER_POSITIONS = 320
"""Over all tiers together, since each slider multiplies the grid."""
NEAR_THE_ADVICE = (0.9, 1.1, 0.5, 1.5, 0.75, 1.25, 0.98)


def _tier_stops(sizing: Sizing, demand: Demand, depth: int, advised: int) -> dict[int, str]:
    """Sizes of three digits, so that a label typed after --tier is the very size that was computed."""
    tier, everything = sizing.tiers[depth], all_of_it_bytes(demand)
    named = {tier.capacity_bytes: " (default)" if sizing.default_tiers else " (as given)"}
    named |= {advised: " (recommended)"} if sizing.recommended else {}
    near = advised or tier.smallest_bytes or 0
    steps = round_steps(everything / 100, everything)[-2::-1]
    closer = [round_up(round(near * share)) for share in NEAR_THE_ADVICE]
    wanted = dict.fromkeys([*named, 0, everything, near, *closer[:2], *steps, *closer[2:]])
    count = max(3, int(TIER_POSITIONS ** (1 / (len(sizing.tiers) - 1))))
    return {size: show_bytes(size) + named.get(size, "") for size in sorted(list(wanted)[:count])}


def _sliders(sizing: Sizing, demand: Demand) -> tuple[list[Slider], list[list[int]]]:
    """They start at the recommendation. The GPU's stops at what the running requests leave."""
    free = min(sizing.tiers[0].capacity_bytes, round(demand.running.room_bytes))
    smaller = [size for size in round_steps(free / 5, free) if size < free][-2:]
    stops = [
        {size: show_bytes(size) for size in (0, *smaller)} | {free: f"{show_bytes(free)} (all that is free)"}
    ]
    starts = [free, *(tier.capacity_bytes for tier in sizing.tiers[1:])]
    if sizing.recommended:
        bought = {tier.depth: tier.capacity_bytes for tier in sizing.recommended.tiers}
        starts[1:] = [bought.get(depth, 0) for depth in range(1, len(starts))]
    stops += [_tier_stops(sizing, demand, depth, starts[depth]) for depth in range(1, len(starts))]
    labels = ["GPU cache", *(tier.kind for tier in sizing.tiers[1:])]
    prices = [None, *(tier.price_per_byte and tier.price_per_byte * 1e9 for tier in demand.scenario.tiers)]
    sliders = [
        Slider(label, list(sizes.values()), list(sizes).index(start), [size / 1e9 for size in sizes], price)
        for label, sizes, start, price in zip(labels, stops, starts, prices, strict=True)
    ]
    return sliders, [list(sizes) for sizes in stops]


def _readouts(sizing: Sizing, demand: Demand, stops: list[list[int]]) -> list[Readout]:
    known: dict[tuple[float, ...], tuple[Outcome, bool]] = {}
    target = sizing.closed_form_target if sizing.target.given else sizing.target
    rows = []
    for gpu_cache, *sizes in product(*stops):
        hierarchy = replace(resized(demand.hierarchy, sizes), gpu_cache_bytes=gpu_cache)
        reach = tuple(map(float, hierarchy.reach_bytes(demand.server.kv_copies)))
        if reach not in known:
            known[reach] = outcome_of(demand, hierarchy), holds(demand, hierarchy, target)
        one, met = known[reach]
        row = {"Target": "met" if met else "not met", "Hit rate": f"{one.reuse:.1%}"}
        if has_no_arrivals(sizing):
            row |= {"TTFT without waiting": text.ttft_in_words(one.unqueued_ttft_s)}
        else:
            row |= {"Mean TTFT": text.ttft_in_words(one.ttft_s)}
            row |= {"p99 TTFT": text.ttft_in_words(one.ttft_p99_s)} if sizing.log else {}
        row["Headroom left"] = f"{100 * max(0, sizing.workload_reuse - one.reuse):.1f} points"
        rows.append(row | {"Most throughput": text.throughput_in_words(one)})
    shape = [len(sizes) for sizes in stops]
    grids = {label: np.reshape([row[label] for row in rows], shape).tolist() for label in rows[0]}
    return [
        Readout(label, grid, "too close to call" if label == "Target" else "")
        for label, grid in grids.items()
    ]


def sizing_page(sizing: Sizing, demand: Demand) -> bytes:
    sliders, stops = _sliders(sizing, demand)
    prices = [one.price_per_gb for one in sliders[1:]]
    cost = sum((one.price_per_gb or 0) * one.sizes_gb[one.start] for one in sliders)
    command = plan_command(demand, ["LOG"], demand.server.model.name)
    return render(
        "size.html.j2",
        sizing=sizing,
        words=text,
        command=command if text.needs_a_fleet(sizing) else None,
        sliders=sliders,
        readouts=_readouts(sizing, demand, stops),
        cost=None if None in prices else f"{cost:,.0f}",
        reuse_svg=reuse_figure(sizing).svg,
        map_svg=map_figure(sizing).svg,
        concurrency_svg=concurrency_figure(sizing).svg if sizing.concurrency_curve else None,
    )
