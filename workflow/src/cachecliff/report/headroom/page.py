"""The page that `cachecliff headroom --report` writes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.report.headroom import figures
from cachecliff.report.headroom import text as words
from cachecliff.report.page import render
from cachecliff.reuse import Curve

if TYPE_CHECKING:
    from cachecliff.api.headroom import Headroom

_MOST_CORNERS = 20_000


def headroom_page(answer: "Headroom") -> bytes:
    gpu_tokens, controls = answer.gpu_blocks * answer.block_tokens, answer.controls
    curve, rows = list(map(vars, answer.curve_points)), list(map(vars, controls))
    series = [
        figures.Series(f"{count.title()} count", answer.evidence, count, curve, rows)
        for count in ("engine", "flat")
    ]
    curves = {"engine": answer.engine_curve, "flat": answer.flat_curve}
    return render(
        "headroom.html.j2",
        answer=answer,
        words=words,
        controls=controls,
        curves={"block_tokens": answer.block_tokens} | {name: _drawn(each) for name, each in curves.items()},
        is_exact=all(len(each.corners) <= _MOST_CORNERS for each in curves.values()),
        doublings=max(*(each.level_blocks + 1 for each in curves.values()), answer.gpu_blocks).bit_length(),
        curve_svg=figures.curves(series, gpu_tokens).svg,
        controls_svg=figures.controls(series).svg,
    )


def _drawn(curve: Curve) -> dict[str, Any]:
    corners = curve.corners
    if len(corners) > _MOST_CORNERS:
        # Both sides of each step of 0.01% of the hits, so that no line between two corners rises by more.
        steps = [curve.capacity_for(curve.reachable * step // 10_000) for step in range(10_001)]
        corners = np.unique([*steps, *(max(step - 1, 0) for step in steps)])
    return {"blocks": corners.tolist(), "hits": curve.hits_in(corners).tolist(), "total": curve.total}
