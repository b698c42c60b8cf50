"""The page that `cachecliff headroom --report` writes."""

from typing import Any

import numpy as np

from cachecliff.report.headroom import figures
from cachecliff.report.headroom import text as words
from cachecliff.report.page import render
from cachecliff.reuse import Curve, Headroom
from cachecliff.reuse.sweeps import control_points, curve_points
from cachecliff.traces import Trace
from cachecliff.traces.ragged import Ints

_MOST_CORNERS = 20_000


def headroom_page(trace: Trace, answer: Headroom) -> bytes:
    """`trace` is the one that `answer` counted, with its controls already applied."""
    gpu_tokens = answer.gpu_blocks * answer.block_tokens
    controls = control_points(trace, gpu_tokens)
    curve, rows = list(map(vars, curve_points(answer))), list(map(vars, controls))
    series = [
        figures.Series(f"{count.title()} count", answer.evidence, count, curve, rows)
        for count in ("engine", "flat")
    ]
    curves = {"engine": answer.engine_curve, "flat": answer.flat_curve}
    corners = {name: _corners(each) for name, each in curves.items()}
    return render(
        "headroom.html.j2",
        answer=answer,
        words=words,
        controls=controls,
        curves={"block_tokens": answer.block_tokens}
        | {name: _drawn(curves[name], own) for name, own in corners.items()},
        is_exact=all(len(own) <= _MOST_CORNERS for own in corners.values()),
        doublings=max(*(len(each.hits) for each in curves.values()), answer.gpu_blocks).bit_length(),
        curve_svg=figures.curves(series, gpu_tokens).svg,
        controls_svg=figures.controls(series).svg,
    )


def _corners(curve: Curve) -> Ints:
    """The capacities at which the curve's slope changes, and its two ends."""
    return np.unique([0, *(np.flatnonzero(np.diff(curve.hits, 2)) + 1).tolist(), len(curve.hits) - 1])


def _drawn(curve: Curve, corners: Ints) -> dict[str, Any]:
    if len(corners) > _MOST_CORNERS:
        # Both sides of each step of 0.01% of the hits, so that no line between two corners rises by more.
        steps = np.searchsorted(curve.hits, np.linspace(0, curve.reachable, 10_001))
        corners = np.unique([0, *steps.tolist(), *np.maximum(steps - 1, 0).tolist()])
    return {"blocks": corners.tolist(), "hits": curve.hits[corners].tolist(), "total": curve.total}
