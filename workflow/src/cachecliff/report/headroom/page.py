"""The page that `cachecliff headroom --report` writes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.report.charts import Axis, Chart, Mark, Series, show_count, show_share
from cachecliff.report.headroom import text as words
from cachecliff.report.page import render
from cachecliff.reuse import Curve
from cachecliff.reuse.sweeps import ControlPoint

if TYPE_CHECKING:
    from cachecliff.api.headroom import Headroom

CONTROLS = {
    "regroup": "Block size (tokens)",
    "requests": "Requests replayed",
    "interleave": "Conversations interleaved",
}
_MOST_CORNERS = 20_000


def headroom_page(answer: "Headroom") -> bytes:
    gpu_tokens, controls = answer.gpu_blocks * answer.block_tokens, answer.controls
    curves = {"engine": answer.engine_curve, "flat": answer.flat_curve}
    return render(
        "headroom.html.j2",
        answer=answer,
        words=words,
        controls=controls,
        curves={"block_tokens": answer.block_tokens} | {name: _drawn(each) for name, each in curves.items()},
        is_exact=all(len(each.corners) <= _MOST_CORNERS for each in curves.values()),
        doublings=max(*(each.level_blocks + 1 for each in curves.values()), answer.gpu_blocks).bit_length(),
        curve_chart=_curve_chart(answer, gpu_tokens),
        control_charts=_control_charts(controls),
    )


def _curve_chart(answer: "Headroom", gpu_tokens: int) -> Chart:
    points = answer.curve_points
    tokens = [point.capacity_tokens for point in points]
    return Chart(
        "Hit rate against capacity",
        Axis("Capacity in tokens", show_count, log=True),
        Axis("Hit rate", show_share),
        [
            Series("Engine count", tokens, [point.engine_hit_rate for point in points]),
            Series("Flat count", tokens, [point.flat_hit_rate for point in points], "dashed"),
        ],
        [Mark("GPU cache", x=gpu_tokens)] * bool(gpu_tokens),
    )


def _control_charts(controls: Sequence[ControlPoint]) -> dict[str, Chart]:
    charts = {}
    for control, label in CONTROLS.items():
        if own := [point for point in controls if point.control == control]:
            settings = [float(point.setting) for point in own]
            series = [
                Series("Engine count", settings, [point.engine_pp for point in own]),
                Series("Flat count", settings, [point.flat_pp for point in own], "dashed"),
            ]
            axes = Axis(label, show_count, log=True), Axis("Points")
            charts[control] = Chart(f"Headroom against {label.lower()}", *axes, series, height_px=200)
    return charts


def _drawn(curve: Curve) -> dict[str, Any]:
    corners = curve.corners
    if len(corners) > _MOST_CORNERS:
        # Both sides of each step of 0.01% of the hits, so that no line between two corners rises by more.
        steps = [curve.capacity_for(curve.reachable * step // 10_000) for step in range(10_001)]
        corners = np.unique([*steps, *(max(step - 1, 0) for step in steps)])
    return {"blocks": corners.tolist(), "hits": curve.hits_in(corners).tolist(), "total": curve.total}
