"""The tier model beside the talk's slides and other published times."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from cachecliff.evidence import Evidence
from cachecliff.planning.talk import Bar, Capacity, Concurrency, MissRate
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture, point_style
from cachecliff.report.sizing.figures import plain_log_axis
from cachecliff.serving.fit import Prediction

_OURS = point_style(Evidence.RECONSTRUCTED, PALETTE[0])
_FORMULA = point_style(Evidence.RECONSTRUCTED, GREY) | {"linestyle": ":", "markersize": 4}
_THEIRS: dict[str, Any] = point_style(Evidence.REPORTED, PALETTE[1]) | {"linestyle": "none", "markersize": 8}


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


def miss_rate_figure(slide: MissRate) -> Picture:
    reuse = [100 * bar.setting for bar in slide.bars]
    with axes() as (plot,):
        plot.plot(reuse, [bar.ttft_s for bar in slide.bars], label="our model (reconstructed)", **_OURS)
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
