"""The page that `cachecliff size --report` writes. Every figure and sentence on it names its setting."""

import math
from typing import TYPE_CHECKING, Any

from cachecliff.planning.sizing.options import TierOption
from cachecliff.report.charts import Axis, Chart, Mark, Series, show_share
from cachecliff.report.page import render
from cachecliff.report.sizing import text
from cachecliff.units import show_bytes, show_number, show_seconds, typed_bytes

if TYPE_CHECKING:
    from cachecliff.api.sizing import Sizing


def _mean_name(sizing: "Sizing") -> str:
    return "Mean TTFT" if sizing.log else "TTFT, closed form"


def _option(sizing: "Sizing", one: TierOption) -> dict[str, Any]:
    figures = {
        "Target": "met" if one.meets else "not met",
        "Hit rate": f"{one.outcome.reuse:.1%}",
        _mean_name(sizing): text.ttft_in_words(one.outcome.ttft_s),
    }
    if sizing.log and sizing.log.queued:
        figures["p99 TTFT"] = text.ttft_in_words(one.outcome.ttft_p99_s)
        # A target is judged by these, which the whole load's figures can flatter.
        if one.simulated and sizing.target.ttft_s:
            figures["Mean, worst window"] = show_seconds(one.simulated.worst_ttft_mean_s)
        if one.simulated and sizing.target.ttft_p99_s:
            figures["p99, worst window"] = show_seconds(one.simulated.worst_ttft_p99_s)
    name = text.tiers_in_words(one)
    role = " This is the recommendation." * bool(
        sizing.recommended and one.sizes_bytes == sizing.shown.sizes_bytes
    )
    words = f"Shown: {name}.{role} {text.reuse_in_words(sizing, one)} {text.collapse_in_words(one)}"
    return {"figures": figures, "name": name, "words": words.strip()}


def _tier(sizing: "Sizing", depth: int) -> dict[str, Any]:
    sizes, tier = sorted({one.sizes_bytes[depth] for one in sizing.grid}), sizing.tiers[depth]
    return {
        "kind": tier.kind,
        "sizes": sizes,
        "labels": [typed_bytes(size) for size in sizes],
        "start": sizes.index(sizing.shown.sizes_bytes[depth]),
        "price": tier.price and tier.price / tier.capacity_bytes,
    }


def _ttft_chart(sizing: "Sizing", depth: int) -> Chart:
    """One tier's size varies, and the others are as shown."""
    shown = sizing.shown.sizes_bytes
    line = [
        one
        for one in sizing.grid
        if (*one.sizes_bytes[:depth], shown[depth], *one.sizes_bytes[depth + 1 :]) == shown
    ]
    sizes = [one.sizes_bytes[depth] for one in line]
    series = [Series(_mean_name(sizing), sizes, [one.outcome.ttft_s or math.nan for one in line])]
    if sizing.log and sizing.log.queued:
        series.append(Series("p99 TTFT", sizes, [one.outcome.ttft_p99_s or math.nan for one in line]))
    kind, marks = sizing.tiers[depth].kind, [Mark(text.shown_as(sizing), x=shown[depth])] * bool(shown[depth])
    across = Axis(f"Size of {kind}", show_bytes, log=False)
    return Chart(
        f"TTFT against the size of {kind}", across, Axis("TTFT", show_seconds, log=None), series, marks, 240
    )


def _reuse_chart(sizing: "Sizing") -> Chart:
    curve = sizing.reuse_curve
    sizes = [point.capacity_bytes for point in curve]
    series = [
        Series("oracle bound", sizes, [point.oracle for point in curve], "dashed", "green"),
        Series("random bound", sizes, [point.random for point in curve], "dashed", "red"),
    ]
    if sizing.log:
        series.insert(0, Series("the log, exact", sizes, [point.exact or 0 for point in curve]))
    marks = [Mark(text.shown_as(sizing), x=size) for size in [sizing.shown.bounds.capacity_bytes] if size]
    across = Axis("HBM and tiers of one replica", show_bytes, log=True)
    return Chart("Reuse against capacity", across, Axis("Prompt tokens that hit", show_share), series, marks)


def _closed_form_charts(sizing: "Sizing") -> list[tuple[Chart, str]]:
    charts = []
    if cells := sizing.capacity_bandwidth_map:
        series = []
        for rate in sorted({cell.delivered_bytes_per_s for cell in cells}):
            own = [cell for cell in cells if cell.delivered_bytes_per_s == rate]
            name = f"{show_bytes(rate)}/s"
            sizes, times_s = [cell.capacity_bytes for cell in own], [cell.unqueued_ttft_s for cell in own]
            series.append(
                Series(name, sizes, times_s, labels=[f"{name}, bound by {cell.binds}" for cell in own])
            )
        axes = Axis("Tier capacity", show_bytes, log=True), Axis("TTFT without waiting", show_seconds)
        caption = (
            "One tier below HBM, at each delivered bandwidth. Where lines meet, bandwidth does not matter."
        )
        charts.append((Chart("Capacity against bandwidth", *axes, series), caption))
    if curve := sizing.concurrency_curve:
        counts, across = (
            [point.concurrency for point in curve],
            Axis("Live conversations", show_number, log=True),
        )
        reuse = Series("reuse", counts, [point.reuse for point in curve])
        ttft = Series("TTFT", counts, [point.ttft_s or math.nan for point in curve])
        caption = f"With {text.tiers_in_words(sizing.shown)}."
        charts += [
            (
                Chart("Reuse against concurrency", across, Axis("Reuse", show_share), [reuse], (), 200),
                caption,
            ),
            (
                Chart("TTFT against concurrency", across, Axis("TTFT", show_seconds), [ttft], (), 200),
                f"{caption} The line ends where the load cannot be sustained.",
            ),
        ]
    return charts


def sizing_page(sizing: "Sizing") -> bytes:
    depths = range(1, len(sizing.tiers))
    grid = {
        "tiers": [_tier(sizing, at) for at in depths],
        "options": [_option(sizing, one) for one in sizing.grid],
    }
    return render(
        "size.html.j2",
        sizing=sizing,
        words=text,
        grid=grid,
        start=_option(sizing, sizing.shown),
        reuse_chart=_reuse_chart(sizing),
        ttft_charts=[_ttft_chart(sizing, depth) for depth in depths],
        closed_form_charts=_closed_form_charts(sizing),
    )
