"""The study's figure of a plan: each fleet's cost, and its times against their limits."""

import re
from typing import TYPE_CHECKING

from cachecliff.report.figures import GREY, PALETTE, Picture, axes, name_rows, nothing, picture
from cachecliff.report.plan.text import short_name, standing, tiers_of, times_of, verdict_in_words

if TYPE_CHECKING:
    from cachecliff.api.planning import Plan

_LOOKS = {
    "the plan": (PALETTE[0], "D"),
    "meets the target": (PALETTE[2], "o"),
    "misses the target": (PALETTE[1], "X"),
}
_UNITS = {"ttft": ("s", 1), "tpot": ("ms", 1000)}


def cost_figure(plan: "Plan") -> Picture:
    """A row for each fleet of the frontier, at the times that it really gives, with their ranges."""
    if not (fleets := plan.frontier):
        return nothing("No fleet could be simulated")
    times = [times_of(fleet, plan.limits) for fleet in fleets]
    names = [", ".join(filter(None, (short_name(fleet, plan.plan), tiers_of(fleet)))) for fleet in fleets]
    with axes(len(times[0]), 1 + 0.62 * len(fleets), beside=True) as plots:
        for plot, (miss, first) in zip(plots, times[0].items(), strict=True):
            unit, scale = _UNITS[miss]
            own = {at: each[miss] for at, each in enumerate(times) if miss in each}
            for at, time in own.items():
                colour, marker = _LOOKS[label := standing(fleets[at])]
                plot.hlines(at, scale * time.low_s, scale * time.high_s, color=colour)
                plot.plot(scale * time.value_s, at, marker, color=colour, markersize=7, label=label)
            if first.limit_s:
                plot.axvline(scale * first.limit_s, color=GREY, linestyle="--", label="the limit")
            wide = max(one.high_s for one in own.values()) > 20 * min(one.low_s for one in own.values())
            plot.set(xlabel=f"{first.label} ({unit})", **{"xscale": "log"} if wide else {"xlim": (0, None)})
        # A line breaks only after a comma.
        labels = (re.sub("(?<!,) ", "\u00a0", name) for name in names)
        name_rows(
            plots[0],
            [f"{text}\n{one.cost_per_hour:,.2f} an hour" for text, one in zip(labels, fleets, strict=True)],
        )
        rows = [
            {
                "fleet": name,
                "target": standing(fleet),
                "verdict": verdict_in_words(fleet.misses, fleet.only_range),
                "cost_per_hour": fleet.cost_per_hour,
                "figure": time.label,
                "value_s": time.value_s,
                "low_s": time.low_s,
                "high_s": time.high_s,
            }
            for name, fleet, each in zip(names, fleets, times, strict=True)
            for time in each.values()
        ]
        return picture(plots[0], rows)
