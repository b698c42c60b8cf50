"""The study's figures: hit curves, controls and headroom by trace."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, draw_lines, name_rows, picture
from cachecliff.report.headroom.page import CONTROLS


@dataclass(frozen=True)
class TraceCurves:
    """The rows are `CurvePoint`s and `ControlPoint`s as dicts."""

    label: str
    evidence: str
    curve: Sequence[Mapping[str, Any]]
    controls: Sequence[Mapping[str, Any]]

    @property
    def legend(self) -> str:
        return f"{_short(self.label)} ({self.evidence})"


@dataclass(frozen=True)
class TraceBar:
    label: str
    evidence: str
    gpu_hit_rate: float
    headroom_pp: float


def _short(label: str) -> str:
    # matplotlib leaves a label that starts with an underscore out of the legend.
    return textwrap.shorten(label, 60, placeholder="…").lstrip("_")


def curves(series: Sequence[TraceCurves], gpu_tokens: int) -> Picture:
    rows = [
        {
            "series": each.legend,
            "evidence": each.evidence,
            "capacity_tokens": point["capacity_tokens"],
            "hit_rate_percent": 100 * point["flat_hit_rate"],
        }
        for each in series
        for point in each.curve
    ]
    with axes() as (panel,):
        draw_lines(panel, rows, "capacity_tokens", "hit_rate_percent", "series", markevery=0.12, markersize=5)
        for each, colour in zip(series, cycle(PALETTE)):
            panel.axhline(100 * each.curve[-1]["flat_hit_rate"], color=colour, linestyle=":", linewidth=1)
        if gpu_tokens:
            panel.axvline(gpu_tokens, color=GREY, linewidth=1.2, label=f"GPU cache, {gpu_tokens:,} tokens")
        panel.set(xscale="log", xlabel="LRU capacity (tokens)", ylabel="Hit rate (%)", ylim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        return picture(panel, rows)


def controls(series: Sequence[TraceCurves]) -> Picture:
    rows = [
        {
            "series": each.legend,
            "evidence": each.evidence,
            "control": row["control"],
            "setting": row["setting"],
        }
        | {"headroom_pp": row["flat_pp"]}
        for each in series
        for row in each.controls
    ]
    shown = {name: own for name in CONTROLS if (own := [row for row in rows if row["control"] == name])}
    palette = dict(zip((each.legend for each in series), cycle(PALETTE)))
    top = max(row["headroom_pp"] for row in rows) or 1
    with axes(len(shown), 0.6 + 2.3 * len(shown)) as panels:
        for panel, (control, own) in zip(panels, shown.items(), strict=True):
            draw_lines(panel, own, "setting", "headroom_pp", "series", palette=palette)
            for row in rows if control == "interleave" else ():
                if row["setting"] == "time" and any(one["series"] == row["series"] for one in own):
                    panel.axhline(
                        row["headroom_pp"], color=palette[row["series"]], linestyle=":", linewidth=1.4
                    )
            panel.set(xscale="log", xlabel=CONTROLS[control], ylabel="Headroom (points)")
            panel.set_ylim(-0.05 * top, 1.1 * top)
            panel.xaxis.set_major_locator(LogLocator(2, numticks=9))
            panel.xaxis.set_minor_locator(NullLocator())
            panel.xaxis.set_major_formatter(
                FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else "")
            )
        return picture(panels[0], rows)


def by_trace(bars: Sequence[TraceBar]) -> Picture:
    places, hits = range(len(bars)), [100 * bar.gpu_hit_rate for bar in bars]
    hatches = ["" if bar.evidence == Evidence.MEASURED else "///" for bar in bars]
    with axes(height_in=1 + 0.6 * len(bars)) as (panel,):
        panel.barh(places, hits, color="#b8c2cc", hatch=hatches)
        gains = panel.barh(
            places, [bar.headroom_pp for bar in bars], left=hits, color=PALETTE[1], hatch=hatches
        )
        panel.bar_label(
            gains, [f"{bar.headroom_pp:.1f}" for bar in bars], padding=3, fontweight="bold", fontsize=10
        )
        # Keys of their own, since those of the bars would take the first one's hatching.
        panel.fill([], [], color="#b8c2cc", label="GPU hit rate")
        panel.fill([], [], color=PALETTE[1], label="Headroom (points)")
        name_rows(panel, [f"{_short(bar.label)} ({bar.evidence})" for bar in bars])
        panel.set(xlabel="Share of lookups (%)", xlim=(0, 112), xticks=range(0, 101, 20))
        return picture(panel, list(map(vars, bars)))
