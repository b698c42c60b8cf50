"""The study's figures of the simulator: beside vLLM's scheduler, and beside the talk's closed form."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, draw_points, picture, point_style

MOST_POINTS = 60
WIDE_SWEEPS = ("slide 13", "rate")
SWEEPS = {
    "slide 11": "Slide 11: the share of requests that reuse",
    "slide 12": "Slide 12: the tier's capacity (GB)",
    "slide 13": "Slide 13: concurrent requests",
    "rate": "An invented chat service: requests a second",
}


@dataclass(frozen=True, eq=False)
class Agreement:
    """One run of vLLM's own scheduler, and how many of its requests the simulator gave alike."""

    name: str
    requests: int
    equal: int
    preemptions: int
    worst_ms: float
    vllm_ttft_s: NDArray[np.float64]
    ttft_s: NDArray[np.float64]


@dataclass(frozen=True)
class SweepPoint:
    """One setting of a sweep. The closed form has no TTFT where it finds the server overloaded."""

    sweep: str
    setting: float
    closed_form_reuse: float
    closed_form_ttft_s: float | None
    reuse: float
    ttft_s: float
    reported_ttft_s: float | None


def agreement_figure(runs: list[Agreement]) -> Picture:
    rows = []
    for run in runs:
        shown = np.argsort(run.vllm_ttft_s, kind="stable")[
            np.linspace(0, run.requests - 1, MOST_POINTS, dtype=int)
        ]
        pairs = zip(run.vllm_ttft_s[shown].round(4), run.ttft_s[shown].round(4), strict=True)
        rows += [{"run": run.name, "vllm_ttft_s": x, "ttft_s": y} for x, y in pairs]
    with axes() as (plot,):
        draw_points(plot, rows, "vllm_ttft_s", "ttft_s")
        plot.set(xscale="log", yscale="log")
        plot.axline((1, 1), (10, 10), color=GREY, linewidth=0.8)
        plot.set(xlabel="TTFT under vLLM's scheduler (s)", ylabel="Simulated TTFT (s)")
        return picture(plot, rows)


def comparison_figure(rows: list[SweepPoint]) -> Picture:
    lines = (
        ("Closed form", "closed_form_ttft_s", Evidence.MODELLED),
        ("Simulated mean", "ttft_s", Evidence.MODELLED),
        ("The talk", "reported_ttft_s", Evidence.REPORTED),
    )
    with axes(len(SWEEPS), 10) as plots:
        for plot, (sweep, label) in zip(plots, SWEEPS.items(), strict=True):
            for (name, key, evidence), colour in zip(lines, PALETTE, strict=False):
                if known := [row for row in rows if row.sweep == sweep and getattr(row, key)]:
                    joined = "-" if evidence == Evidence.MODELLED else ""
                    settings, times_s = [row.setting for row in known], [getattr(row, key) for row in known]
                    plot.plot(
                        settings, times_s, label=name, linestyle=joined, **point_style(evidence, colour)
                    )
            plot.set(xlabel=label, ylabel="TTFT (s)", yscale="log" if sweep in WIDE_SWEEPS else "linear")
        return picture(plots[0], [vars(row) for row in rows])
