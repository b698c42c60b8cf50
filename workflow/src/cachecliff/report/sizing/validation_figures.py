"""The tier model beside the talk's slides and other published times."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from cachecliff.calibration.records import Prediction, RunPoint, StageFigure
from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, draw_points, picture, point_style
from cachecliff.report.sizing.stored import Capacity, Concurrency, MissRate
from cachecliff.serving.engines import TITLES as ENGINE_NAMES

_OURS = point_style(Evidence.MODELLED, PALETTE[0])
_FORMULA = point_style(Evidence.MODELLED, GREY) | {"linestyle": ":", "markersize": 4}


def _theirs(colour: str = PALETTE[1]) -> dict[str, Any]:
    """A square is hollow, so that our own point shows through it."""
    return point_style(Evidence.REPORTED, colour) | {
        "linestyle": "",
        "markersize": 9,
        "markerfacecolor": "none",
    }


def points_figure(fitted: Sequence[Prediction], further: Sequence[Prediction]) -> Picture:
    groups = {
        "set-up left out of the fit": [(row, row.held_out_s) for row in fitted if row.held_out_s],
        "older models (never fitted)": [(row, row.predicted_s) for row in further],
        "host loads (fitted)": [(row, row.predicted_s) for row in fitted if row.path != "recompute"],
    }
    rows = [
        {"group": label, **asdict(row), "error_percent": 100 * (ours / row.measured_s - 1)}
        for label, pairs in groups.items()
        for row, ours in pairs
    ]
    with axes() as (plot,):
        plot.axhspan(-10, 10, color=GREY, alpha=0.12, linewidth=0, label="within 10%")
        draw_points(plot, rows, "measured_s", "error_percent", "group")
        plot.set(xscale="log", xlabel="Reported TTFT (s)", ylabel="Error of the prediction (%)")
        return picture(plot, rows)


def load_figure(points: Sequence[RunPoint]) -> Picture:
    with axes(2, 6.4) as plots:
        for plot, name, band in zip(plots, ("ttft", "tpot"), (20, 10), strict=True):
            plot.axhspan(-band, band, color=GREY, alpha=0.15, linewidth=0)
            rows = [
                {
                    "runs": f"{ENGINE_NAMES[row['engine']]}, {row['generation'].capitalize()}",
                    "ms": 1e3 * row[f"measured_{name}_s"],
                    "error": min(100 * (row[f"{name}_s"] / row[f"measured_{name}_s"] - 1), 100),
                }
                for row in map(vars, points)
            ]
            draw_points(plot, rows, "ms", "error", "runs", s=12)
            plot.set(xscale="log", xlabel=f"Reported mean {name.upper()} (ms)")
            plot.set(ylabel="Error (%)", ylim=(-105, 105))
        return picture(plots[0], [asdict(point) for point in points])


def ladders_figure(stages: Sequence[StageFigure]) -> Picture:
    """Two models under vLLM, each with the CPU tier on and off."""
    tails = [row for row in stages if row.figure == "ttft_p90_s"]
    with axes(2, 6.6) as plots:
        for plot, source in zip(plots, ("llmd-tier-vllm", "llmd-gpt-oss"), strict=True):
            for arm, colour in zip(("off", "on"), PALETTE, strict=False):
                rows = [row for row in tails if (row.source, row.arm) == (source, arm)]
                rates, ours, low, high, real = (
                    [getattr(row, key) for row in rows]
                    for key in ("stage", "predicted", "low", "high", "measured")
                )
                plot.plot(
                    rates, ours, label=f"tier {arm}, simulated", **point_style(Evidence.MODELLED, colour)
                )
                plot.fill_between(rates, low, high, color=colour, alpha=0.15, linewidth=0)
                plot.plot(rates, real, label=f"tier {arm}, reported", **_theirs(colour))
            plot.set(
                xlabel=f"Requests a second ({source})", yscale="log", ylabel="90th percentile of TTFT (s)"
            )
        return picture(plots[0], [asdict(row) for row in tails])


def gains_figure(stages: Sequence[StageFigure]) -> Picture:
    rows = [
        {"source": row.source.split("-lustre")[0] + "-lustre" * ("lustre" in row.source), "arm": row.arm}
        | {name: 100 * vars(row)[name] for name in ("measured", "predicted", "low", "high")}
        for row in stages
        if row.figure == "gain"
    ]
    with axes(height_in=4.6) as (plot,):
        plot.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        measured, low, high = ([row[name] for row in rows] for name in ("measured", "low", "high"))
        plot.vlines(measured, low, high, color=GREY, alpha=0.4)
        draw_points(plot, rows, "measured", "predicted", "source", s=50)
        plot.set(xlabel="Reported gain in throughput (%)", ylabel="Predicted gain (%)")
        return picture(plot, rows)


def miss_rate_figure(slide: MissRate) -> Picture:
    reuse, micron = [100 * bar.setting for bar in slide.bars], dict(enumerate(slide.micron_ttft_s))
    reported = [bar.reported_ttft_s or 0 for bar in slide.bars]
    with axes() as (plot,):
        plot.plot(reuse, [bar.ttft_s for bar in slide.bars], label="our model (modelled)", **_OURS)
        plot.plot(reuse, reported, label="Micron's measurement (reported)", **_theirs())
        plot.plot(
            reuse[: len(micron)],
            slide.micron_ttft_s,
            label="Micron's model (reported)",
            **_theirs(PALETTE[2]),
        )
        plot.set(xlabel="Effective reuse (%)", ylabel="TTFT of the batch (s)", ylim=(0, None))
        rows = [asdict(bar) | {"micron_ttft_s": micron.get(at)} for at, bar in enumerate(slide.bars)]
        return picture(plot, rows)


def _two_working_sets(slide: Capacity | Concurrency, label: str, scale: str) -> Picture:
    settings = [bar.setting for bar in slide.bars]
    rows: list[dict[str, Any]] = []
    with axes(2, 5.6) as (reuse, ttft):
        for name, bars, style in (
            ("W by the talk's formula", slide.formula_bars, _FORMULA),
            ("W fitted", slide.bars, _OURS),
        ):
            reuse.plot(settings, [100 * bar.reuse for bar in bars], label=f"our model, {name}", **style)
            ttft.plot(settings, [bar.ttft_s for bar in bars], **style)
            rows += [{"working_set": name, **asdict(bar)} for bar in bars]
        if reported := [bar.reported_ttft_s for bar in slide.bars if bar.reported_ttft_s]:
            ttft.plot(settings, reported, label="Micron's measurement (reported)", **_theirs())
        reuse.set(xscale=scale, ylabel="Effective reuse (%)", ylim=(0, 108))
        ttft.set(xscale=scale, yscale=scale, xlabel=label, ylabel="TTFT of the batch (s)")
        for plot in (reuse, ttft):
            plot.set_xticks(settings, [f"{setting:g}" for setting in settings])
            plot.minorticks_off()
        return picture(reuse, rows)


def capacity_figure(slide: Capacity) -> Picture:
    return _two_working_sets(slide, "KV tier capacity (GB)", "linear")


def pressure_figure(slide: Concurrency) -> Picture:
    return _two_working_sets(slide, "Concurrency (requests)", "log")
