"""Fit the constants to measured times with lmfit, and test the fit on set-ups that it has not seen."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import lmfit
import numpy as np

from cachecliff.documents import Row, read_table
from cachecliff.errors import InputError, unknown_name
from cachecliff.files import six_digits
from cachecliff.hardware.calibration import Calibration, Constants
from cachecliff.hardware.specs import Tier
from cachecliff.serving.analytic.retrieval import level_of
from cachecliff.serving.server import MAX_TOKENS, Server, build_server

MAX_POINTS, MAX_SETUPS = 20_000, 100
MAX_FIT_ERROR = 0.5
# A weak pull toward the starting values settles what a few points leave open. Halving an efficiency,
# or adding 70 ms, costs as much as missing one point by 1.4%.
PULL, DELAY_SCALE_S = 0.02, 0.1

_PATHS = ("recompute", "cpu_load")
# Passing over a column like these would fit the points as something that they are not.
_MEANINGFUL_COLUMN = re.compile("parallel|^tp_|gpus$|gpu_count|concurren|batch|cached|precision|quant")
_UNFITTED = Calibration(Constants(), 0, 0, None, None, 0, 0.0)
_HOST = Tier.parse({"kind": "ddr", "capacity": 0}, "")


@dataclass(frozen=True, eq=False)
class Series:
    """The points of one set-up: a model, GPUs, an engine and a path."""

    server: Server
    engine: str
    path: str
    prompt_tokens: tuple[float, ...]
    ttft_s: tuple[float, ...]

    @property
    def setup(self) -> str:
        return ", ".join(filter(None, (self.server.title, self.engine)))

    def predicted_s(self, constants: Constants) -> list[float]:
        server = replace(self.server, calibration=replace(_UNFITTED, constants=constants))
        prompt = np.array(self.prompt_tokens)
        if self.path == "recompute":
            return list(np.asarray(server.prefill(prompt).total_s).tolist())
        host = level_of(server, _HOST)
        load_s = host.delay_s + server.kv_bytes(prompt - 1) / host.delivered_bytes_per_s
        return list(np.asarray(load_s + server.prefill(prompt, prompt).total_s).tolist())

    def errors(self, constants: Constants) -> list[float]:
        return [
            ours / theirs - 1 for ours, theirs in zip(self.predicted_s(constants), self.ttft_s, strict=True)
        ]


def _whole(row: Row, column: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", row.text(column)):
        raise row.error(f"{column} {row.text(column)!r} is ambiguous. Write it with no digit grouping.")
    grouped = row.separator == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", row.text(column))
    value = float(row.text(column).replace(",", "")) if grouped else row.number(column)
    if not 1 <= value <= MAX_TOKENS or value % 1:
        raise row.error(f"{column} is {row.text(column)}. Write a whole number from 1 to {MAX_TOKENS:,}.")
    return int(value)


def read_points(path: Path) -> list[Series]:
    """A CSV of single requests on an idle server, grouped by set-up."""
    rows = read_table(path, ("model", "gpu", "input_tokens", "ttft_ms"))
    if len(rows) > MAX_POINTS:
        raise InputError(
            f"{path}: {len(rows):,} points, and the limit is {MAX_POINTS:,}. Average the repeats."
        )
    if column := next(filter(_MEANINGFUL_COLUMN.search, rows[0].cells), None):
        raise InputError(
            f"{path}: the column {column} is not read, and may matter. Rename it to tp, dtype or path if it is "
            "one of those. Otherwise keep only the rows of single requests, and remove it."
        )
    points: dict[tuple[Server, str, str], list[tuple[float, float]]] = {}
    servers: dict[tuple[object, ...], Server] = {}
    for row in rows:
        tokens, ttft_ms = _whole(row, "input_tokens"), row.number("ttft_ms")
        tp = _whole(row, "tp") if "tp" in row.cells else 1
        if ttft_ms <= 0:
            raise row.error(f"ttft_ms is {ttft_ms:g}. Write the measured time, above zero.")
        route = (row.cells.get("path") or "recompute").lower()
        names = (
            row.text("model"),
            row.text("gpu"),
            tp,
            row.cells.get("dtype"),
            row.cells.get("kv_dtype") or "bf16",
        )
        try:
            if route not in _PATHS:
                raise unknown_name("path", route, _PATHS)
            if names not in servers:
                servers[names] = build_server(*names, calibration=_UNFITTED, folder=path.parent)
            servers[names].kv_room_bytes(tokens)
        except InputError as error:
            raise row.error(str(error)) from None
        key = (servers[names], " ".join(row.cells.get("engine", "").split()), route)
        points.setdefault(key, []).append((float(tokens), ttft_ms / 1e3))
    if len(points) > MAX_SETUPS:
        raise InputError(f"{path}: {len(points)} set-ups, and the limit is {MAX_SETUPS}. Split the file.")
    return [Series(*key, *zip(*pairs, strict=True)) for key, pairs in points.items()]


def _fit(series: Sequence[Series], start: Constants, names: Sequence[str]) -> Constants:
    """Least squares on the logarithm, so that every point counts by its relative error."""
    initial = asdict(start)
    parameters = lmfit.Parameters()
    for name in names:
        parameters.add(
            name, initial[name], *((True, 0.0, 60.0) if name.endswith("_s") else (True, 0.01, 1.0))
        )

    def residuals(trial: lmfit.Parameters) -> list[float]:
        values = trial.valuesdict()
        constants = replace(start, **values)
        pulls = [
            (value - initial[name]) / DELAY_SCALE_S if name.endswith("_s") else np.log(value / initial[name])
            for name, value in values.items()
        ]
        return [*np.log1p([e for one in series for e in one.errors(constants)]), *(PULL * np.array(pulls))]

    tight = {"xtol": 1e-12, "ftol": 1e-12, "gtol": 1e-12}
    found = lmfit.minimize(residuals, parameters, method="least_squares", calc_covar=False, **tight)
    # Four places are more than the points support, and are the same on every machine.
    return replace(
        start, **{name: round(float(value), 4) for name, value in found.params.valuesdict().items()}
    )


def _fit_recompute(series: Sequence[Series], start: Constants) -> Constants:
    names = {"attention", "request_overhead_s"}
    names |= {"gemm_fp8" if one.server.dtype == "fp8" else "gemm_16bit" for one in series}
    names |= {"all_reduce" for one in series if one.server.tp > 1}
    return _fit(series, start, sorted(names))


@dataclass(frozen=True)
class Prediction:
    """`held_out_s` comes from a fit that never saw this set-up."""

    setup: str
    path: str
    prompt_tokens: int
    measured_s: float
    predicted_s: float
    held_out_s: float | None = None


def predictions(series: Series, constants: Constants, held_out: Constants | None = None) -> list[Prediction]:
    unseen = series.predicted_s(held_out) if held_out else [0.0] * len(series.ttft_s)
    columns = zip(series.prompt_tokens, series.ttft_s, series.predicted_s(constants), unseen, strict=True)
    return [
        Prediction(
            series.setup, series.path, int(n), six_digits(theirs), six_digits(ours), six_digits(out) or None
        )
        for n, theirs, ours, out in columns
    ]


def fit_calibration(series: Sequence[Series], start: Constants) -> tuple[Calibration, list[Prediction]]:
    """A constant that no point depends on keeps its value in `start`."""
    recomputed = [one for one in series if one.path == "recompute"]
    loaded = [one for one in series if one.path != "recompute"]
    constants = _fit_recompute(recomputed, start) if recomputed else start
    if loaded:
        constants = _fit(loaded, constants, ["transfer", "load_latency_s"])
    table = []
    for one in series:
        others = [other for other in recomputed if other is not one]
        held_out = _fit_recompute(others, start) if others and one in recomputed else None
        table += predictions(one, constants, held_out)
    unseen = [abs(row.held_out_s / row.measured_s - 1) for row in table if row.held_out_s]
    calibration = Calibration(
        constants=constants,
        points=sum(len(one.ttft_s) for one in recomputed),
        setups=len(recomputed),
        held_out_error=round(float(np.mean(unseen)), 4) if unseen else None,
        worst_held_out_error=round(max(unseen), 4) if unseen else None,
        load_points=sum(len(one.ttft_s) for one in loaded),
        fit_error=round(mean_error(table), 4),
    )
    if calibration.fit_error > MAX_FIT_ERROR:
        raise InputError(
            f"no efficiencies up to 100% explain these points: the best fit is off by "
            f"{calibration.fit_error:.0%}. Check that ttft_ms is in milliseconds, and that each request ran "
            "alone with the prefix cache off."
        )
    return calibration, table


def checked_on(calibration: Calibration, series: Sequence[Series]) -> tuple[Calibration, list[Prediction]]:
    """Record the error on points that the fit did not use."""
    table = [row for one in series for row in predictions(one, calibration.constants)]
    return replace(calibration, check_points=len(table), check_error=round(mean_error(table), 4)), table


def mean_error(table: Sequence[Prediction]) -> float:
    return float(np.mean([abs(row.predicted_s / row.measured_s - 1) for row in table]))
