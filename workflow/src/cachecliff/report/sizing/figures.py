"""The figures of a sizing: reuse against capacity and concurrency, and capacity against bandwidth."""

from dataclasses import asdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter

from cachecliff.planning.sizing.options import Sized
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture
from cachecliff.units import show_bytes, show_seconds

_BINDING_COLOURS = {"capacity": PALETTE[3], "bandwidth": PALETTE[5], "both": PALETTE[4], "neither": "#cccccc"}


def plain_log_axis(plot: Axes, which: str) -> None:
    """Powers of ten are set as mathematics, which the house style leaves unparsed."""
    plot.set(**{f"{which}scale": "log"})
    axis = getattr(plot, f"{which}axis")
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def reuse_figure(sizing: Sized) -> Picture:
    curve = sizing.reuse_curve
    sizes_gb = [point.capacity_bytes / 1e9 for point in curve]
    random, oracle = [100 * p.random for p in curve], [100 * p.oracle for p in curve]
    with axes() as (plot,):
        plot.fill_between(sizes_gb, random, oracle, color=PALETTE[5], alpha=0.25, linewidth=0)
        plot.plot(sizes_gb, oracle, "--", color=PALETTE[2], label="oracle bound")
        plot.plot(sizes_gb, random, ":", color=PALETTE[1], linewidth=2, label="random bound")
        if sizing.log:
            exact = [100 * (point.exact or 0) for point in curve]
            plot.plot(
                sizes_gb,
                exact,
                color=PALETTE[0],
                linewidth=2,
                label=f"the log, exact ({sizing.reuse_evidence})",
            )
        if sizes_gb[0] <= (given_gb := sizing.shown.bounds.capacity_bytes / 1e9) <= sizes_gb[-1]:
            plot.axvline(
                given_gb, color=GREY, linewidth=1, label="recommended" if sizing.recommended else "as given"
            )
        plain_log_axis(plot, "x")
        plot.set(xlabel="Cache capacity (GB)", ylabel="Effective reuse (% of prompt tokens)", ylim=(0, None))
        plot.legend(loc="upper left")
        return picture(plot, [asdict(point) for point in curve])


def concurrency_figure(sizing: Sized) -> Picture:
    curve = sizing.concurrency_curve
    counts = [point.concurrency for point in curve]
    with axes(2, 5.2) as (reuse, ttft):
        reuse.plot(counts, [100 * point.reuse for point in curve], color=PALETTE[0])
        reuse.set(ylabel="Effective reuse (%)", ylim=(0, 105))
        ttft.plot(counts, [point.ttft_s or np.nan for point in curve], color=PALETTE[1])
        ttft.set(xlabel="Live conversations", ylabel="TTFT (s)", ylim=(0, None))
        if lost := [point.concurrency for point in curve if point.ttft_s is None]:
            ttft.axvspan(lost[0], counts[-1], color=GREY, alpha=0.2, label="not sustainable")
            ttft.legend(loc="upper left")
        for plot in (reuse, ttft):
            plain_log_axis(plot, "x")
            plot.set_xlim(counts[0], counts[-1])
        return picture(reuse, [asdict(point) for point in curve])


def _cases_figure(sizing: Sized) -> Picture:
    """The map is the closed form's, so for a log its place is taken by the cases that were simulated."""
    cases = {"HBM alone": sizing.gpu_only, "as given": sizing.outcome, "unlimited": sizing.unlimited}
    cases |= {"recommended": sizing.recommended.outcome} if sizing.recommended else {}
    with axes(height_in=2.4) as (plot,):
        bars = plot.barh(list(cases), [one.ttft_s or 0 for one in cases.values()], color=PALETTE[0])
        plot.bar_label(
            bars,
            [show_seconds(one.ttft_s) if one.ttft_s else "overloaded" for one in cases.values()],
            padding=4,
        )
        plot.set(xlabel="Mean TTFT (s)")
        plot.margins(x=0.15)
        return picture(plot, [{"case": name, "ttft_s": one.ttft_s} for name, one in cases.items()])


def map_figure(sizing: Sized) -> Picture:
    if not (cells := sizing.capacity_bandwidth_map):
        return _cases_figure(sizing)
    sizes = sorted({cell.capacity_bytes for cell in cells})
    rates = sorted({cell.delivered_bytes_per_s for cell in cells})
    kinds = np.reshape([list(_BINDING_COLOURS).index(cell.binds) for cell in cells], (len(sizes), len(rates)))
    colours = [to_rgba(colour, 0.6) for colour in _BINDING_COLOURS.values()]
    with axes(height_in=4.6) as (plot,):
        plot.pcolormesh(
            kinds.T,
            cmap=ListedColormap(colours),
            vmin=0,
            vmax=len(colours) - 1,
            edgecolors="white",
            linewidth=1,
        )
        for index, cell in enumerate(cells):
            column, row = divmod(index, len(rates))
            plot.text(
                column + 0.5, row + 0.5, show_seconds(cell.unqueued_ttft_s), ha="center", va="center", size=8
            )
        plot.set_xticks(np.arange(len(sizes)) + 0.5, [show_bytes(size) for size in sizes], size=9)
        plot.set_yticks(np.arange(len(rates)) + 0.5, [f"{rate / 1e9:,.0f}" for rate in rates])
        plot.set(xlabel="Tier capacity", ylabel="Delivered bandwidth (GB/s)")
        plot.grid(visible=False)
        keys = [
            Patch(color=colour, label=kind) for kind, colour in zip(_BINDING_COLOURS, colours, strict=True)
        ]
        plot.legend(
            handles=keys, title="What binds", ncols=len(keys), loc="lower center", bbox_to_anchor=(0.5, 1)
        )
        return picture(plot, [asdict(cell) for cell in cells])
