"""The study's figure of a plan: cost against latency."""

from typing import TYPE_CHECKING

from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture
from cachecliff.report.plan.text import short_name, verdict_in_words
from cachecliff.report.sizing.figures import plain_log_axis

if TYPE_CHECKING:
    from cachecliff.api.planning import Plan


def cost_figure(plan: "Plan") -> Picture:
    """Each fleet of the frontier at the p99 that it really gives, with its range."""
    import pandas as pd
    import seaborn as sns

    rows = [
        {
            "fleet": short_name(fleet, plan.plan),
            "target": "the plan" if fleet.role == "plan" else "missed" if fleet.misses else "met",
            "verdict": verdict_in_words(fleet.misses, fleet.only_range),
            "cost_per_hour": fleet.cost_per_hour,
            "ttft_p99_s": fleet.latency.worst_ttft_p99_s,
            **fleet.range["worst_ttft_p99_s"]._asdict(),
        }
        for fleet in plan.frontier
    ]
    frame, colours = pd.DataFrame(rows), {"the plan": PALETTE[0], "met": PALETTE[2], "missed": PALETTE[3]}
    with axes() as (plot,):
        plot.vlines(frame["cost_per_hour"], frame["low"], frame["high"], color=frame["target"].map(colours))
        marks = {"the plan": "D", "met": "o", "missed": "X"}
        style = {
            "hue": "target",
            "style": "target",
            "palette": colours,
            "markers": marks,
            "s": 70,
            "zorder": 3,
        }
        sns.scatterplot(frame, x="cost_per_hour", y="ttft_p99_s", ax=plot, **style)
        plot.axhline(plan.limits.ttft_p99_s, color=GREY, linestyle="--", label="the limit")
        if frame["high"].max() > 20 * frame["low"].min():
            plain_log_axis(plot, "y")
        plot.set(xlabel="Cost an hour", ylabel="p99 TTFT in the worst window (s)")
        plot.legend()
        return picture(plot, rows)
