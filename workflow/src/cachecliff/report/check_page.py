"""The page that `cachecliff check --report` writes: predicted against measured."""

from typing import TYPE_CHECKING

import numpy as np

from cachecliff.calibration.verdict import RunCheck
from cachecliff.report import checking as words
from cachecliff.report.charts import Axis, Chart, Mark, Series, show_share
from cachecliff.report.page import render
from cachecliff.simulator.workload import Floats
from cachecliff.units import show_number, show_seconds

if TYPE_CHECKING:
    from cachecliff.api.checking import Checked

_SHARES = np.concatenate((np.arange(1, 20) / 20, (0.98, 0.99)))


def _figures_chart(found: RunCheck) -> Chart:
    names, metrics = [words.TITLES[key] for key in found.metrics], list(found.metrics.values())
    places = [float(at) for at in range(len(names))]
    ranges = [(one.low / one.predicted, one.high / one.predicted) for one in metrics]
    series = [
        Series("predicted, with its range", places, [1.0] * len(names), "rings", ranges=ranges),
        Series("measured", places, [one.measured / one.predicted for one in metrics], "points"),
    ]
    short = [
        name.replace("Output tokens", "Out").replace("Mean ", "").replace("p99 TTFT", "p99") for name in names
    ]
    across = Axis("Figure", lambda at: short[round(at)], ends=(-0.5, len(names) - 0.5), ticks=places)
    upward = Axis("Multiple of the prediction", lambda ratio: f"{show_number(ratio)}×", log=True)
    return Chart("Each figure against its prediction", across, upward, series, [Mark("", y=1)])


def _spread_chart(name: str, measured_s: Floats, predicted_s: Floats) -> Chart | None:
    each = {"predicted": predicted_s, "measured": measured_s}
    known = {label: seconds[np.isfinite(seconds)] for label, seconds in each.items()}
    if not all(map(len, known.values())):
        return None
    series = [
        Series(
            label, _SHARES.tolist(), np.quantile(seconds, _SHARES).tolist(), "dashed" if at == 0 else "line"
        )
        for at, (label, seconds) in enumerate(known.items())
    ]
    across = Axis("Share of requests that were this fast", show_share, ends=(0, 1))
    return Chart(
        f"{name}, over all requests", across, Axis(name, show_seconds, log=None), series, height_px=260
    )


def _charts(found: RunCheck) -> list[Chart]:
    sent, forecast = found.benchmark.sent, found.forecast
    charts = [
        _figures_chart(found) if found.metrics else None,
        _spread_chart("TTFT", sent.ttft_s[sent.counted], forecast.ttft_s[sent.counted]),
        _spread_chart("TPOT", sent.tpot_s[sent.counted], forecast.tpot_s[sent.counted]),
    ]
    return [chart for chart in charts if chart]


def check_page(checked: "Checked") -> bytes:
    runs = [(run, words.metrics_table(run.found), _charts(run.found)) for run in checked.runs]
    return render(
        "check.html.j2", checked=checked, runs=sorted(runs, key=lambda one: one[0] is not checked.worst)
    )
