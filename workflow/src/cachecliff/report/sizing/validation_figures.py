"""The tier model beside the talk's slides and other published times."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from cachecliff.calibration.records import Ladder, Prediction, RunPoint
from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture, point_style
from cachecliff.report.sizing.figures import plain_log_axis
from cachecliff.report.sizing.stored import Bar, Capacity, Concurrency, MissRate

_OURS = point_style(Evidence.MODELLED, PALETTE[0])
_FORMULA = point_style(Evidence.MODELLED, GREY) | {"linestyle": ":", "markersize": 4}
_THEIRS: dict[str, Any] = point_style(Evidence.REPORTED, PALETTE[1]) | {"linestyle": "none", "markersize": 8}
_ABOVE: dict[str, Any] = {
    "loc": "lower center",
    "bbox_to_anchor": (0.46, 1),
    "ncols": 3,
    "columnspacing": 1,
    "handlelength": 1.2,
}


def points_figure(fitted: Sequence[Prediction], further: Sequence[Prediction]) -> Picture:
    groups = {
        "set-up left out of the fit": [(row, row.held_out_s) for row in fitted if row.held_out_s],
        "host loads (fitted)": [(row, row.predicted_s) for row in fitted if row.path != "recompute"],
        "older models (never fitted)": [(row, row.predicted_s) for row in further],
    }
    with axes() as (plot,):
        plot.axhspan(-10, 10, color=GREY, alpha=0.12, linewidth=0, label="within 10%")
        for (label, pairs), colour in zip(groups.items(), (PALETTE[0], PALETTE[2], PALETTE[1]), strict=True):
            errors = [100 * (ours / row.measured_s - 1) for row, ours in pairs]
            times_ms = [1e3 * row.measured_s for row, _ in pairs]
            plot.plot(
                times_ms, errors, linestyle="none", label=label, **point_style(Evidence.REPORTED, colour)
            )
        plain_log_axis(plot, "x")
        plot.set(xlabel="Reported TTFT (ms)", ylabel="Error of the prediction (%)")
        plot.legend(loc="lower right")
        return picture(
            plot, [{"group": label, **asdict(row)} for label, pairs in groups.items() for row, _ in pairs]
        )


def load_figure(points: Sequence[RunPoint]) -> Picture:
    generations = {"blackwell": ("B200 and B300", PALETTE[1]), "hopper": ("H100 and H200", PALETTE[0])}
    with axes(2, 6.4) as plots:
        for plot, name, band in zip(plots, ("ttft", "tpot"), (20, 10), strict=True):
            plot.axhspan(-band, band, color=GREY, alpha=0.15, linewidth=0, label=f"within {band}%")
            for generation, (label, colour) in generations.items():
                own = [vars(point) for point in points if point.generation == generation]
                errors = [100 * (row[f"{name}_s"] / row[f"measured_{name}_s"] - 1) for row in own]
                style: dict[str, Any] = point_style(Evidence.MODELLED, colour) | {
                    "markersize": 3.5,
                    "markeredgewidth": 0.7,
                }
                times_ms = [1e3 * row[f"measured_{name}_s"] for row in own]
                plot.plot(times_ms, np.minimum(errors, 100), linestyle="none", label=label, **style)
            plain_log_axis(plot, "x")
            plot.set(xlabel=f"Reported mean {name.upper()} (ms)", ylabel="Error (%)", ylim=(-105, 105))
            plot.legend(**_ABOVE)
        return picture(plots[0], [asdict(point) for point in points])


def ladders_figure(ladders: Sequence[Ladder]) -> Picture:
    """One ladder for each of three routers, and the two of vLLM with and without the CPU tier."""
    routers = {one.routing: one for one in ladders if one.source == "llmd-route73"}
    tiers = {
        "with the CPU tier" if one.cpu_tier else "without it": one
        for one in ladders
        if (one.source, one.engine) == ("llmd-tier", "vLLM")
    }
    routers.pop("least-load", None)  # It lies on top of random routing.
    with axes(2, 7) as plots:
        for plot, shown in zip(plots, (routers, tiers), strict=True):
            for (label, ladder), colour in zip(shown.items(), PALETTE, strict=False):
                rates = [stage.requests_per_s for stage in ladder.stages]
                plot.plot(
                    rates, [stage.simulated_p90_s for stage in ladder.stages], color=colour, label=label
                )
                style: dict[str, Any] = _THEIRS | point_style(Evidence.REPORTED, colour) | {"markersize": 5}
                plot.plot(rates, [stage.measured_p90_s for stage in ladder.stages], **style)
            plain_log_axis(plot, "y")
            plot.set(xlabel="Requests a second", ylabel="90th percentile of TTFT (s)")
            plot.legend(**_ABOVE)
        names = ("source", "engine", "router", "routing", "cpu_tier")
        rows = [
            {name: vars(one)[name] for name in names} | asdict(stage)
            for one in ladders
            for stage in one.stages
        ]
        return picture(plots[0], rows)


def miss_rate_figure(slide: MissRate) -> Picture:
    reuse = [100 * bar.setting for bar in slide.bars]
    with axes() as (plot,):
        plot.plot(reuse, [bar.ttft_s for bar in slide.bars], label="our model (modelled)", **_OURS)
        plot.plot(
            reuse,
            [bar.reported_ttft_s or 0 for bar in slide.bars],
            label="Micron's measurement (reported)",
            **_THEIRS,
        )
        style = _THEIRS | point_style(Evidence.REPORTED, PALETTE[2])
        plot.plot(
            reuse[: len(slide.micron_ttft_s)], slide.micron_ttft_s, label="Micron's model (reported)", **style
        )
        plot.set(xlabel="Effective reuse (%)", ylabel="TTFT of the batch (s)", ylim=(0, None))
        plot.legend()
        micron = dict(enumerate(slide.micron_ttft_s))
        return picture(
            plot, [asdict(bar) | {"micron_ttft_s": micron.get(n)} for n, bar in enumerate(slide.bars)]
        )


def _two_working_sets(fitted: Sequence[Bar], formula: Sequence[Bar], label: str, log_scale: bool) -> Picture:
    settings = [bar.setting for bar in fitted]
    rows: list[dict[str, Any]] = []
    with axes(2, 5.6) as (reuse, ttft):
        for name, bars, style in (
            ("W by the talk's formula", formula, _FORMULA),
            ("W fitted", fitted, _OURS),
        ):
            reuse.plot(settings, [100 * bar.reuse for bar in bars], label=f"our model, {name}", **style)
            ttft.plot(settings, [bar.ttft_s for bar in bars], **style)
            rows += [{"working_set": name, **asdict(bar)} for bar in bars]
        if reported := [bar.reported_ttft_s for bar in fitted if bar.reported_ttft_s]:
            ttft.plot(settings, reported, label="Micron's measurement (reported)", **_THEIRS)
            ttft.legend()
        if log_scale:
            for plot, which in ((reuse, "x"), (ttft, "x"), (ttft, "y")):
                plain_log_axis(plot, which)
        reuse.set(ylabel="Effective reuse (%)", ylim=(0, 108), xticks=settings)
        ttft.set(xlabel=label, ylabel="TTFT of the batch (s)", xticks=settings)
        reuse.legend(loc="lower left" if log_scale else "lower right")
        return picture(reuse, rows)


def capacity_figure(slide: Capacity) -> Picture:
    return _two_working_sets(slide.bars, slide.formula_bars, "KV tier capacity (GB)", log_scale=False)


def pressure_figure(slide: Concurrency) -> Picture:
    return _two_working_sets(slide.bars, slide.formula_bars, "Concurrency (requests)", log_scale=True)
