"""Hit curves, controls and headroom by trace. A series is a trace in the study, and a count on the page."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture, point_style

_CONTROLS = {
    "regroup": "Block size (tokens)",
    "requests": "Requests replayed",
    "interleave": "Conversations interleaved",
}


@dataclass(frozen=True)
class Series:
    """`count` is flat or engine. The rows are `CurvePoint`s and `ControlPoint`s as dicts."""

    label: str
    evidence: str
    count: str
    curve: Sequence[Mapping[str, Any]]
    controls: Sequence[Mapping[str, Any]]

    @property
    def legend(self) -> str:
        return f"{_short(self.label)} ({self.evidence})"


@dataclass(frozen=True)
class Bar:
    label: str
    evidence: str
    gpu_hit_rate: float
    headroom_pp: float


def _short(label: str) -> str:
    # matplotlib leaves a label that starts with an underscore out of the legend.
    return textwrap.shorten(label, 60, placeholder="…").lstrip("_")


def _legend(panel: Axes, columns: int = 2) -> None:
    figure = panel.get_figure(root=True)
    assert figure is not None
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=columns)


def curves(series: Sequence[Series], gpu_tokens: int) -> Picture:
    rows = []
    with axes() as (panel,):
        for each, colour in zip(series, cycle(PALETTE)):
            tokens = [point["capacity_tokens"] for point in each.curve]
            rates = [100 * point[f"{each.count}_hit_rate"] for point in each.curve]
            style = point_style(each.evidence, colour)
            dashes = "-" if each.evidence == Evidence.MEASURED else "--"
            panel.plot(
                tokens, rates, linestyle=dashes, markevery=0.12, markersize=5, label=each.legend, **style
            )
            panel.axhline(rates[-1], color=colour, linestyle=":", linewidth=1)
            rows += [
                {"series": each.label, "evidence": each.evidence, "capacity_tokens": x, "hit_rate_percent": y}
                for x, y in zip(tokens, rates, strict=True)
            ]
        if gpu_tokens:
            panel.axvline(gpu_tokens, color=GREY, linewidth=1.2, label=f"GPU cache, {gpu_tokens:,} tokens")
        panel.set(xscale="log", xlabel="LRU capacity (tokens)", ylabel="Hit rate (%)", ylim=(0, None))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        _legend(panel)
        return picture(panel, rows)


def controls(series: Sequence[Series]) -> Picture:
    shown = [
        name for name in _CONTROLS if any(row["control"] == name for each in series for row in each.controls)
    ]
    top = max(row[f"{each.count}_pp"] for each in series for row in each.controls) or 1
    with axes(len(shown), 0.6 + 2.3 * len(shown)) as panels:
        for panel, control in zip(panels, shown, strict=True):
            for each, colour in zip(series, cycle(PALETTE)):
                own = [row for row in each.controls if row["control"] == control]
                values = [row[f"{each.count}_pp"] for row in own]
                style = point_style(each.evidence, colour)
                panel.plot([row["setting"] for row in own], values, label=each.legend, **style)
                for row in each.controls if control == "interleave" and own else ():
                    if row["setting"] == "time":
                        panel.axhline(row[f"{each.count}_pp"], color=colour, linestyle=":", linewidth=1.4)
            panel.set(
                xscale="log",
                xlabel=_CONTROLS[control],
                ylabel="Headroom (points)",
                ylim=(-0.05 * top, 1.1 * top),
            )
            panel.xaxis.set_major_locator(LogLocator(2, numticks=9))
            panel.xaxis.set_minor_locator(NullLocator())
            panel.xaxis.set_major_formatter(
                FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else "")
            )
        _legend(panels[0])
        rows = [
            {
                "series": each.label,
                "evidence": each.evidence,
                "control": row["control"],
                "setting": row["setting"],
            }
            | {"headroom_pp": row[f"{each.count}_pp"]}
            for each in series
            for row in each.controls
        ]
        return picture(panels[0], rows)


def by_trace(bars: Sequence[Bar]) -> Picture:
    with axes(height_in=1.3 + 0.52 * len(bars)) as (panel,):
        for at, bar in enumerate(bars):
            hatch = "" if bar.evidence == Evidence.MEASURED else "///"
            gpu = 100 * bar.gpu_hit_rate
            panel.barh(at, gpu, color="#b8c2cc", hatch=hatch, height=0.7)
            drawn = panel.barh(at, bar.headroom_pp, left=gpu, color=PALETTE[1], hatch=hatch, height=0.7)
            panel.bar_label(drawn, [f"{bar.headroom_pp:.1f}"], padding=4, fontweight="bold", fontsize=10)
        panel.barh(0, 0, color="#b8c2cc", label="GPU hit rate")
        panel.barh(0, 0, color=PALETTE[1], label="Headroom (points)")
        panel.set_yticks(
            range(len(bars)), [f"{_short(bar.label)}\n({bar.evidence})" for bar in bars], fontsize=9.5
        )
        panel.set(xlabel="Share of lookups (%)", xlim=(0, 112), xticks=range(0, 101, 20))
        panel.invert_yaxis()
        panel.grid(False, axis="y")
        _legend(panel)
        return picture(panel, list(map(vars, bars)))
