"""One look for every figure, and the same bytes each time it is drawn."""

import csv
import io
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

from cachecliff.evidence import Evidence
from cachecliff.files import six_digits

# Okabe and Ito's palette, which stays distinct under the common colour-vision deficiencies.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
# Narrow enough that the text can be read where the figure spans a phone.
WIDTH_IN = 5.6
GREY = "#666666"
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


def draw_lines(plot: Axes, rows: Sequence[Mapping[str, Any]], x: str, y: str, by: str, **looks: Any) -> None:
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


@contextmanager
def axes(panels: int = 1, height_in: float = 4.2) -> Iterator[list[Axes]]:
    """Axes in the house style, one above the other so that they stay legible on a phone."""
    import seaborn

    with matplotlib.style.context([seaborn.axes_style("whitegrid"), _STYLE], after_reset=True):
        figure = Figure(figsize=(WIDTH_IN, height_in), layout="constrained")
        yield list(figure.subplots(panels, 1, squeeze=False)[:, 0])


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


def picture(drawn: Axes, rows: Sequence[Mapping[str, Any]]) -> Picture:
    """Finish the figure that holds `drawn`. Call it inside `axes()`."""
    figure = drawn.get_figure(root=True)
    assert figure is not None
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


def not_run_figure() -> Picture:
    with axes(height_in=1) as (plot,):
        plot.text(0.5, 0.5, "Not run: the log was not at hand.", ha="center", va="center")
        plot.set_axis_off()
        return picture(plot, [{"status": "not run"}])
