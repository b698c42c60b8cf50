"""The study's figures of a sizing: reuse against capacity, and capacity against bandwidth."""

from dataclasses import asdict

import numpy as np
from matplotlib.colors import ListedColormap, to_rgba

from cachecliff.planning.sizing.options import Sized
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture
from cachecliff.report.sizing.text import shown_as
from cachecliff.units import show_bytes, show_seconds

_BINDING_COLOURS = {"capacity": PALETTE[3], "bandwidth": PALETTE[5], "both": PALETTE[4], "neither": "#cccccc"}


def reuse_figure(sizing: Sized) -> Picture:
    curve = sizing.reuse_curve
    sizes_gb = [point.capacity_bytes / 1e9 for point in curve]
    random, oracle = [100 * point.random for point in curve], [100 * point.oracle for point in curve]
    with axes() as (plot,):
        plot.fill_between(sizes_gb, random, oracle, color=PALETTE[5], alpha=0.25, linewidth=0)
        plot.plot(sizes_gb, oracle, "--", color=PALETTE[2], label="oracle bound")
        plot.plot(sizes_gb, random, ":", color=PALETTE[1], label="random bound")
        if sizing.log:
            exact = [100 * (point.exact or 0) for point in curve]
            plot.plot(sizes_gb, exact, color=PALETTE[0], label=f"the log, exact ({sizing.reuse_evidence})")
        if sizes_gb[0] <= (shown_gb := sizing.shown.bounds.capacity_bytes / 1e9) <= sizes_gb[-1]:
            plot.axvline(shown_gb, color=GREY, linewidth=1, label=shown_as(sizing))
        plot.set(xscale="log", xlabel="HBM and tiers of one replica (GB)")
        plot.set(ylabel="Effective reuse (% of prompt tokens)", ylim=(0, None))
        return picture(plot, [asdict(point) for point in curve])


def map_figure(sizing: Sized) -> Picture:
    import seaborn

    cells = sizing.capacity_bandwidth_map
    sizes = [show_bytes(size) for size in sorted({cell.capacity_bytes for cell in cells})]
    rates = [f"{rate / 1e9:,.0f}" for rate in sorted({cell.delivered_bytes_per_s for cell in cells})]
    shape = len(sizes), len(rates)
    kinds = np.reshape([list(_BINDING_COLOURS).index(cell.binds) for cell in cells], shape).T
    times = np.reshape([show_seconds(cell.unqueued_ttft_s) for cell in cells], shape).T
    colours = {kind: to_rgba(colour, 0.6) for kind, colour in _BINDING_COLOURS.items()}
    with axes(height_in=1.2 + 0.45 * len(rates)) as (plot,):
        scale = {"cmap": ListedColormap(list(colours.values())), "vmin": 0, "vmax": len(colours) - 1}
        words = {"annot": times, "fmt": "", "annot_kws": {"size": 8, "color": "black"}}
        ticks = {"xticklabels": sizes, "yticklabels": rates}
        seaborn.heatmap(kinds, cbar=False, linewidths=1, ax=plot, **scale, **words, **ticks)
        plot.invert_yaxis()
        plot.grid(visible=False)
        plot.tick_params(labelrotation=0, labelsize=9)
        plot.set(xlabel="Tier capacity", ylabel="Delivered (GB/s)")
        for kind in dict.fromkeys(cell.binds for cell in cells):
            plot.fill([], [], color=colours[kind], label=f"bound by {kind}")
        return picture(plot, [asdict(cell) for cell in cells])
