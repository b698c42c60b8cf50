"""One look for every figure, and the same bytes each time it is drawn."""

import csv
import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogFormatter, LogLocator

from cachecliff.evidence import Evidence
from cachecliff.files import six_digits

# Okabe and Ito's palette, which stays distinct under the common colour-vision deficiencies.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
# Narrow enough that the text can be read where the figure spans a phone.
WIDTH_IN = 5.6
GREY = "#666666"
Rows = Sequence[Mapping[str, Any]]
_LEGEND_CHARACTERS, _KEY_CHARACTERS, _LEGEND_ROW_IN = 76, 8, 0.2
_MARKERS = {
    Evidence.MEASURED: "o",
    Evidence.REPORTED: "s",
    Evidence.RECONSTRUCTED: "D",
    Evidence.MODELLED: "^",
    Evidence.SYNTHETIC: "X",
}
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.titlesize": 12,
    "font.family": "DejaVu Sans",
    "font.size": 12,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 9.5,
    "legend.frameon": False,
    "patch.edgecolor": "white",
    "patch.force_edgecolor": True,
    "svg.hashsalt": "cachecliff",
    "text.hinting": "no_hinting",  # Text is then as wide in the PNG as in the SVG, which share a layout.
    "text.parse_math": False,  # A user's name with a dollar sign is text.
    "xtick.labelsize": 11,
    "ytick.labelsize": 11,
    "xtick.major.pad": 9,
    "ytick.major.pad": 5,
}


@dataclass(frozen=True)
class Picture:
    """A drawn figure and the numbers in it."""

    svg: bytes
    png: bytes
    csv: bytes

    def write(self, paths: Sequence[Path]) -> None:
        """`paths` are the SVG, the PNG and the CSV, as `figure()` in the rules lists them."""
        for path, data in zip(paths, (self.svg, self.png, self.csv), strict=True):
            path.write_bytes(data)


def point_style(evidence: str, colour: str) -> dict[str, Any]:
    """Keywords for `plot` and `errorbar`. Only measured points are filled."""
    face = colour if evidence == Evidence.MEASURED else "white"
    return {
        "marker": _MARKERS[Evidence(evidence)],
        "color": colour,
        "markerfacecolor": face,
        "markeredgewidth": 1.5,
    }


def draw_lines(plot: Axes, rows: Rows, x: str, y: str, by: str, **looks: Any) -> None:
    """From tidy rows, one line for each value of `by`, whose markers show the rows' `evidence`."""
    import pandas
    import seaborn

    frame = pandas.DataFrame(rows)
    evidence = frame.groupby(by, sort=False)["evidence"].first()
    palette = looks.pop("palette", None) or dict(zip(evidence.index, cycle(PALETTE)))
    before = len(plot.lines)
    seaborn.lineplot(
        frame, x=x, y=y, hue=by, palette=palette, estimator=None, sort=False, legend=False, ax=plot, **looks
    )
    for line, (name, its_class) in zip(plot.lines[before:], evidence.items(), strict=True):
        line.set(label=name, markeredgecolor=palette[name], **point_style(its_class, palette[name]))


def draw_points(plot: Axes, rows: Rows, x: str, y: str, by: str | None = None, **looks: Any) -> None:
    """From tidy rows, in one colour for each value of `by`. The marker is that of a modelled figure."""
    import pandas
    import seaborn

    looks = {"marker": _MARKERS[Evidence.MODELLED], "linewidth": 0} | looks
    seaborn.scatterplot(pandas.DataFrame(rows), x=x, y=y, hue=by, ax=plot, **looks)


def name_rows(plot: Axes, names: Sequence[str]) -> None:
    """For a figure with one row for each thing, from the top down."""
    wrapped = ["\n".join(textwrap.fill(line, 28) for line in name.splitlines()) for name in names]
    plot.set_yticks(range(len(names)), wrapped, fontsize=9.5)
    plot.set_ylim(len(names) - 0.5, -0.5)
    plot.grid(False, axis="y")


@contextmanager
def axes(panels: int = 1, height_in: float = 4, beside: bool = False) -> Iterator[list[Axes]]:
    """Axes in the house style, one above the other so that they stay legible on a phone.

    Those that are `beside` each other share their rows.
    """
    import seaborn

    with matplotlib.style.context([seaborn.axes_style("whitegrid"), _STYLE], after_reset=True):
        figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
        shape = (1, panels) if beside else (panels, 1)
        yield list(figure.subplots(*shape, sharey=beside, squeeze=False).flat)


def _write_out_powers(figure: Figure) -> None:
    """Powers of ten are set as mathematics, which the house style leaves unparsed."""
    for axis in (axis for plot in figure.axes for axis in (plot.xaxis, plot.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            low, high = axis.get_view_interval()
            if high < 100 * low:
                axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:,.10g}")
            axis.set_minor_formatter("")


def _add_legend(figure: Figure) -> None:
    """One for all panels, and above them, where its keys neither hide the data nor pass for it."""
    keys: dict[str, Any] = {}
    for plot in figure.axes:
        handles, labels = plot.get_legend_handles_labels()
        keys |= dict(zip(labels, handles, strict=True))
        plot.legend_ = None
    if keys:
        columns = max(1, _LEGEND_CHARACTERS // (max(map(len, keys)) + _KEY_CHARACTERS))
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_IN * math.ceil(len(keys) / columns))
        figure.legend(list(keys.values()), list(keys), loc="outside upper center", ncols=columns)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else six_digits(value)
    # A spreadsheet would run such a cell as a formula.
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def _settle_layout(figure: Figure) -> None:
    """Solve the layout once for both formats, and round it: its last digits would reach the SVG's bytes."""
    engine = figure.get_layout_engine()
    assert engine is not None
    engine.execute(figure)
    figure.set_layout_engine(None)
    for plot in figure.axes:
        left, bottom, width, height = (round(edge, 5) for edge in plot.get_position(original=True).bounds)
        plot.set_position((left, bottom, width, height))


def picture(drawn: Axes, rows: Rows) -> Picture:
    """Finish the figure that holds `drawn`, with a legend of what has a label. Call it inside `axes()`."""
    figure = drawn.get_figure(root=True)
    assert figure is not None
    _write_out_powers(figure)
    _add_legend(figure)
    _settle_layout(figure)
    svg, png, table = io.BytesIO(), io.BytesIO(), io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    writer = csv.DictWriter(
        table, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return Picture(svg.getvalue(), png.getvalue(), table.getvalue().encode())


def nothing(why: str) -> Picture:
    with axes(height_in=1.2) as (plot,):
        plot.set_axis_off()
        plot.text(0.5, 0.5, why, ha="center", va="center", color=GREY)
        return picture(plot, [{"note": why}])


def not_run_figure() -> Picture:
    return nothing("Not run: the log was not at hand")
