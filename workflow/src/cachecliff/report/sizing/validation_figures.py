"""The tier model beside the talk's slides and other published times."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from matplotlib.axes import Axes

from cachecliff.calibration.records import Prediction, RunPoint, StageFigure
from cachecliff.evidence import Evidence
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, draw_lines, picture, point_style
from cachecliff.report.sizing.figures import plain_log_axis
from cachecliff.report.sizing.stored import Bar, Capacity, Concurrency, MissRate
from cachecliff.serving.engines import TITLES as ENGINE_NAMES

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


def _scatter(plot: Axes, rows: Sequence[dict[str, Any]], x: str, y: str, by: str, size: float = 36) -> None:
    import pandas
    import seaborn

    frame = pandas.DataFrame(rows)
    colours = list(PALETTE[: frame[by].nunique()])
    seaborn.scatterplot(frame, x=x, y=y, hue=by, palette=colours, marker="^", s=size, linewidth=0, ax=plot)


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
        _scatter(plot, rows, "measured_s", "error_percent", "group")
        plain_log_axis(plot, "x")
        plot.set(xlabel="Reported TTFT (s)", ylabel="Error of the prediction (%)")
        plot.legend(loc="lower right")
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
            _scatter(plot, rows, "ms", "error", "runs", 12)
            plain_log_axis(plot, "x")
            plot.set(xlabel=f"Reported mean {name.upper()} (ms)", ylabel="Error (%)", ylim=(-105, 105))
            plot.legend(**_ABOVE | {"ncols": 2})
        return picture(plots[0], [asdict(point) for point in points])


def ladders_figure(stages: Sequence[StageFigure]) -> Picture:
    """Two models under vLLM, each with the CPU tier on and off."""
    tails = [row for row in stages if row.figure == "ttft_p90_s"]
    with axes(2, 7) as plots:
        for plot, source in zip(plots, ("llmd-tier-vllm", "llmd-gpt-oss"), strict=True):
            for arm, colour in zip(("off", "on"), PALETTE, strict=False):
                rows = [vars(row) for row in tails if (row.source, row.arm) == (source, arm)]
                lines = [row | {"tier": f"tier {arm}", "evidence": Evidence.MODELLED} for row in rows]
                draw_lines(plot, lines, "stage", "predicted", "tier", palette={f"tier {arm}": colour})
                rates, low, high, real = (
                    [row[key] for row in rows] for key in ("stage", "low", "high", "measured")
                )
                plot.fill_between(rates, low, high, color=colour, alpha=0.15, linewidth=0)
                plot.plot(rates, real, **_THEIRS | point_style(Evidence.REPORTED, colour))
            plain_log_axis(plot, "y")
            plot.set(xlabel=f"Requests a second ({source})", ylabel="90th percentile of TTFT (s)")
            plot.legend(**_ABOVE)
        return picture(plots[0], [asdict(row) for row in tails])


def gains_figure(stages: Sequence[StageFigure]) -> Picture:
    rows = [
        {"source": row.source.split("-lustre")[0] + "-lustre" * ("lustre" in row.source), "arm": row.arm}
        | {name: 100 * vars(row)[name] for name in ("measured", "predicted", "low", "high")}
        for row in stages
        if row.figure == "gain"
    ]
    with axes(height_in=5) as (plot,):
        plot.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        measured, low, high = ([row[name] for row in rows] for name in ("measured", "low", "high"))
        plot.vlines(measured, low, high, color=GREY, alpha=0.4)
        _scatter(plot, rows, "measured", "predicted", "source", 50)
        plot.set(xlabel="Reported gain in throughput (%)", ylabel="Predicted gain (%)")
        plot.legend(loc="lower right")
        return picture(plot, rows)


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
