"""The study's figures of a sizing: reuse against capacity, and capacity against bandwidth."""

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
    import pandas as pd
    import seaborn as sns

    curve = sizing.reuse_curve
    sizes_gb = [point.capacity_bytes / 1e9 for point in curve]
    names = {
        "oracle": "oracle bound",
        "random": "random bound",
        "exact": f"the log, exact ({sizing.reuse_evidence})",
    }
    frame = pd.DataFrame(map(asdict, curve)).assign(size_gb=sizes_gb)
    tidy = frame.melt("size_gb", list(names), "curve", "reuse").dropna().replace({"curve": names})
    colours = dict(zip(names.values(), (PALETTE[2], PALETTE[1], PALETTE[0]), strict=True))
    dashes = dict(zip(names.values(), ((4, 2), (1, 1), ""), strict=True))
    with axes() as (plot,):
        plot.fill_between(
            sizes_gb, 100 * frame["random"], 100 * frame["oracle"], color=PALETTE[5], alpha=0.25, linewidth=0
        )
        lines = tidy.assign(reuse=100 * tidy["reuse"].astype(float))
        sns.lineplot(
            lines, x="size_gb", y="reuse", hue="curve", style="curve", palette=colours, dashes=dashes, ax=plot
        )
        if sizes_gb[0] <= (given_gb := sizing.shown.bounds.capacity_bytes / 1e9) <= sizes_gb[-1]:
            plot.axvline(
                given_gb, color=GREY, linewidth=1, label="recommended" if sizing.recommended else "as given"
            )
        plain_log_axis(plot, "x")
        plot.set(xlabel="Cache capacity (GB)", ylabel="Effective reuse (% of prompt tokens)", ylim=(0, None))
        plot.legend(loc="upper left")
        return picture(plot, [asdict(point) for point in curve])


def map_figure(sizing: Sized) -> Picture:
    import pandas as pd
    import seaborn as sns

    cells = sizing.capacity_bandwidth_map
    sizes = sorted({cell.capacity_bytes for cell in cells})
    rates = sorted({cell.delivered_bytes_per_s for cell in cells})
    kinds = np.reshape(
        [list(_BINDING_COLOURS).index(cell.binds) for cell in cells], (len(sizes), len(rates))
    ).T
    times = np.reshape([show_seconds(cell.unqueued_ttft_s) for cell in cells], (len(sizes), len(rates))).T
    colours = [to_rgba(colour, 0.6) for colour in _BINDING_COLOURS.values()]
    frame = pd.DataFrame(
        kinds, [f"{rate / 1e9:,.0f}" for rate in rates], [show_bytes(size) for size in sizes]
    )
    with axes(height_in=4.6) as (plot,):
        looks = {
            "vmin": 0,
            "vmax": len(colours) - 1,
            "cbar": False,
            "linewidths": 1,
            "annot_kws": {"size": 8, "color": "black"},
        }
        sns.heatmap(frame[::-1], cmap=ListedColormap(colours), annot=times[::-1], fmt="", ax=plot, **looks)
        plot.tick_params(labelrotation=0, labelsize=9)
        plot.set(xlabel="Tier capacity", ylabel="Delivered bandwidth (GB/s)")
        plot.grid(visible=False)
        keys = [
            Patch(color=colour, label=kind) for kind, colour in zip(_BINDING_COLOURS, colours, strict=True)
        ]
        plot.legend(
            handles=keys, title="What binds", ncols=len(keys), loc="lower center", bbox_to_anchor=(0.5, 1)
        )
        return picture(plot, [asdict(cell) for cell in cells])
