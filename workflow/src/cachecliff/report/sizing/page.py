"""The `size` page, laid out as the talk's reporting template: inputs, working sets, reuse, tiers, outputs."""

from typing import TYPE_CHECKING

import numpy as np

from cachecliff.report.page import Readout, Slider, render
from cachecliff.report.sizing import text
from cachecliff.report.sizing.figures import concurrency_figure, map_figure, reuse_figure
from cachecliff.units import show_bytes

if TYPE_CHECKING:
    from cachecliff.api.sizing import Sizing


def _slider(sizing: "Sizing", depth: int) -> Slider:
    """It starts at the recommendation."""
    sizes, tier = sorted({one.sizes_bytes[depth] for one in sizing.grid}), sizing.tiers[depth]
    start = sizing.shown.sizes_bytes[depth]
    named = {tier.capacity_bytes: " (default)" if sizing.default_tiers else " (as given)"}
    named |= {start: " (recommended)"} if sizing.recommended else {}
    labels = [show_bytes(size) + named.get(size, "") for size in sizes]
    price = tier.price and tier.price / tier.capacity_bytes * 1e9
    return Slider(tier.kind, labels, sizes.index(start), [size / 1e9 for size in sizes], price)


def sizing_page(sizing: "Sizing") -> bytes:
    sliders = [_slider(sizing, depth) for depth in range(1, len(sizing.tiers))]
    rows = [
        {"Target": "met" if one.meets else "not met", "Hit rate": f"{one.outcome.reuse:.1%}"}
        | {"Mean TTFT": text.ttft_in_words(one.outcome.ttft_s)}
        | (
            {"p99 TTFT": text.ttft_in_words(one.outcome.ttft_p99_s)}
            if sizing.log and sizing.log.queued
            else {}
        )
        for one in sizing.grid
    ]
    shape = [len(slider.stops) for slider in sliders]
    readouts = [
        Readout(
            label,
            np.reshape([row[label] for row in rows], shape).tolist(),
            "too close to call" * (label == "Target"),
        )
        for label in rows[0]
    ]
    priced = all(slider.price_per_gb is not None for slider in sliders)
    return render(
        "size.html.j2",
        sizing=sizing,
        words=text,
        command=sizing.shared_command,
        sliders=sliders,
        readouts=readouts,
        cost=f"{sizing.shown.cost or 0:,.0f}" if priced else None,
        reuse_svg=reuse_figure(sizing).svg,
        map_svg=map_figure(sizing).svg,
        concurrency_svg=concurrency_figure(sizing).svg if sizing.concurrency_curve else None,
    )
