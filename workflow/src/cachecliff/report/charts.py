"""The one way in which a command's page draws. A page describes a `Chart`, and plotly.js draws it in the browser.

Every label is finished here, so the chart, its hover text and its table cannot disagree.
"""

import base64
import gzip
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from cachecliff.report.terminal import Table
from cachecliff.units import show_number, show_span

Colour = Literal["blue", "red", "green", "amber", "violet", "soft", "ink", "line"]
COLOURS: tuple[Colour, ...] = ("blue", "red", "green", "amber", "violet", "soft", "ink")
MOST_TICKS, ROW_PX = 6, 16
_PARTS_OF_SIXTY = (1, 2, 5, 10, 15, 30)
_TIME_STEPS_S = (
    *_PARTS_OF_SIXTY,
    *(60 * minutes for minutes in _PARTS_OF_SIXTY),
    *(3600 * hours for hours in (1, 2, 3, 6, 12, 24)),
)


def show_share(share: float) -> str:
    return f"{100 * share:.3g}%"


def show_count(count: float) -> str:
    """As a flag reads it, to three digits."""
    scale, unit = next((one for one in ((1e6, "M"), (1e3, "k")) if count >= one[0]), (1, ""))
    return f"{show_number(count / scale)}{unit}"


@dataclass(frozen=True)
class Axis:
    label: str
    show: Callable[[float], str] = show_number
    log: bool | None = False
    """None chooses a logarithmic scale if the values are more than 30 times apart."""
    ends: tuple[float, float] | None = None
    """Left out, it covers the values, and zero unless it is logarithmic."""
    ticks: Sequence[float] = ()


@dataclass(frozen=True)
class Series:
    """A value that is NaN is not drawn."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    kind: Literal["line", "dashed", "points", "rings", "stack"] = "line"
    colour: Colour | None = None
    ranges: Sequence[tuple[float, float]] = ()
    """The low and high end of each y."""
    labels: Sequence[str] = ()
    """What each point is, where its two values do not say."""
    picks: Sequence[str] = ()
    """For each point, the id of the page's card that choosing it shows."""


@dataclass(frozen=True)
class Mark:
    """A line at `x`, named above the chart, a line at `y`, named in the legend, or a band from `x` to `x_end`."""

    label: str
    x: float | None = None
    y: float | None = None
    x_end: float | None = None


def _ticks(low: float, high: float, axis: Axis, log: bool) -> list[float]:
    if log:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            ticks = [tick for power in powers for d in digits if low <= (tick := d * 10.0**power) <= high]
            if len(ticks) <= MOST_TICKS:
                break
        if len(ticks) > 1:
            return ticks[:: math.ceil(len(ticks) / MOST_TICKS)]
    least = (high - low) / (MOST_TICKS - 1)
    steps = [digit * 10.0 ** math.floor(math.log10(least)) for digit in (1, 2, 5, 10)]
    step = next(
        one for one in (*_TIME_STEPS_S * (axis.show is show_span and least > 1), *steps) if one >= least
    )
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _scale(axis: Axis, values: Iterable[float | None], *, padded: bool) -> dict[str, Any]:
    known = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
    positive = [value for value in known if value > 0] or [1.0]
    log = max(positive) > 30 * min(positive) if axis.log is None else axis.log
    if axis.ends and axis.ends[0] < axis.ends[1]:
        low, high = axis.ends
    elif log:
        low, high = min(positive) / 1.3, max(positive) * 1.3
    else:
        low, high = min(0, *known), max(0, *known)
        room = 0.06 * (high - low) * padded
        low, high = low - room * (low < 0), high + room if high > low else 1
    ticks = list(axis.ticks) or _ticks(low, high, axis, log)
    return {
        "label": axis.label,
        "log": log,
        "ends": [low, high],
        "ticks": ticks,
        "words": [axis.show(tick) if tick or axis.ticks else "0" for tick in ticks],
    }


def _shown(axis: Axis, value: float) -> str:
    return axis.show(value) if math.isfinite(value) else "–"


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    marks: Sequence[Mark] = ()
    height_px: int = 300

    def _values(self, one: Series) -> list[str]:
        ends = [f" ({_shown(self.y, low)} to {_shown(self.y, high)})" for low, high in one.ranges]
        return [_shown(self.y, y) + (ends[at] if ends else "") for at, y in enumerate(one.y)]

    @property
    def table(self) -> Table:
        first = list(self.series[0].x)
        if all(list(one.x) == first and not one.labels for one in self.series):
            rows = zip(map(self.x.show, first), *map(self._values, self.series), strict=True)
            return [[self.x.label, *(one.name for one in self.series)], *map(list, rows)]
        return [
            ["", self.x.label, self.y.label],
            *(
                [one.labels[at] if one.labels else one.name, _shown(self.x, x), value]
                for one in self.series
                for at, (x, value) in enumerate(zip(one.x, self._values(one), strict=True))
            ),
        ]

    @property
    def drawing(self) -> dict[str, Any]:
        """What `charts.js` reads."""

        def plain(values: Iterable[float]) -> list[float | None]:
            return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]

        stacked = [one.y for one in self.series if one.kind == "stack"]
        xs = [*(x for one in self.series for x in one.x), *(mark.x for mark in self.marks)]
        if stacked:
            starts = self.series[0].x
            xs.append(starts[-1] + (starts[-1] - starts[0]) / max(len(starts) - 1, 1))
        ys = [y for one in self.series for y in (*one.y, *(end for ends in one.ranges for end in ends))]
        series = [
            {
                "name": one.name,
                "kind": one.kind,
                "colour": one.colour or COLOURS[index % len(COLOURS)],
                "x": plain(one.x),
                "y": plain(one.y),
                "ranges": [plain(ends) for ends in one.ranges],
                "picks": list(one.picks),
                "words": [
                    f"{one.labels[at] if one.labels else one.name}: {value} at {_shown(self.x, x)}"
                    for at, (x, value) in enumerate(zip(one.x, self._values(one), strict=True))
                ],
            }
            for index, one in enumerate(self.series)
            if len(one.x)
        ]
        flagged = [mark for mark in self.marks if mark.label and mark.x is not None]
        tops = [*map(sum, zip(*stacked, strict=True)), *(mark.y for mark in self.marks)]
        return {
            "x": _scale(self.x, xs, padded=any(one.kind in ("points", "rings") for one in self.series)),
            "y": _scale(self.y, [*ys, *tops], padded=True),
            "series": series,
            "marks": [vars(mark) for mark in self.marks],
            "flagged": [vars(mark) for mark in sorted(flagged, key=lambda mark: mark.x or 0)],
            "row_px": ROW_PX,
        }


@cache
def library() -> str:
    """plotly.js with its licence, packed to under half of its size."""
    source = files("plotly").joinpath("package_data", "plotly.min.js").read_bytes()
    return base64.b64encode(gzip.compress(source, 3, mtime=0)).decode()
