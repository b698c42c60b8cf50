"""The page that `cachecliff compare --report` writes: each change against today, with its range."""

import math
from typing import TYPE_CHECKING

from cachecliff.report.charts import Axis, Chart, Mark, Series
from cachecliff.report.comparison import text
from cachecliff.report.page import render
from cachecliff.report.plan.page import Choice, commands_of
from cachecliff.report.simulation.page import range_tiles
from cachecliff.report.simulation.text import fleet_in_words, untested_in_words

if TYPE_CHECKING:
    from cachecliff.api.comparison import Compared, Comparison

_TIMES = {"ttft_p99_s": "p99 TTFT", "tpot_mean_s": "mean TPOT"}


def _card(at: int, one: "Compared", row: list[str]) -> Choice:
    """`row` is that of the terminal's table, which ends with the flags."""
    name, *figures, flags = row
    said = f"{fleet_in_words(one.simulation.run.deployment)} {untested_in_words(one.simulation.untested)}"
    tiles = [*range_tiles(one.simulation), ("Users that it holds", text.users_in_words(one.users_held), "")]
    cells = [f"{at}. {name}" if at else name, flags, *figures]
    return Choice(
        f"option-{at}", cells, text.label(one), said, tiles, *commands_of(one.settings, one.simulate)
    )


def _chart(comparison: "Comparison", key: str) -> Chart | None:
    options = {
        at: (one, one.change[key])
        for at, one in enumerate(comparison.options, 1)
        if one.change and not math.isnan(one.change[key].value)
    }
    if not options:
        return None
    series = Series(
        _TIMES[key],
        list(options),
        [1 + change.value for _, change in options.values()],
        "points",
        ranges=[(1 + change.low, 1 + change.high) for _, change in options.values()],
        labels=[text.label(one) for one, _ in options.values()],
        picks=[f"option-{at}" for at in options],
    )
    across = Axis(
        "The change's number in the table", "{:.0f}".format, ends=(0.5, max(options) + 0.5), ticks=[*options]
    )
    upward = Axis("Multiple of today's", "{:.3g}×".format, log=True)
    return Chart(
        f"What each change does to the {_TIMES[key]}", across, upward, [series], [Mark("today", y=1)], 260
    )


def comparison_page(comparison: "Comparison") -> bytes:
    sides, (headings, *rows) = (comparison.base, *comparison.options), text.comparison_table(comparison)
    return render(
        "compare.html.j2",
        comparison=comparison,
        headings=headings[:-1],
        cards=[_card(at, one, row) for at, (one, row) in enumerate(zip(sides, rows, strict=True))],
        charts=[chart for key in _TIMES if (chart := _chart(comparison, key))],
    )
