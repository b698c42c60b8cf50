"""Fit the constants to a user's own times, and test the fit on what it leaves out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cachecliff.calibration.least_squares import Observation, fit_constants
from cachecliff.calibration.loads import LoadRun, observed
from cachecliff.calibration.measurements import Measurements
from cachecliff.calibration.points import Point, mean_error, predicted_s, predictions
from cachecliff.calibration.records import Prediction
from cachecliff.errors import InputError
from cachecliff.hardware.calibration import Calibration, Constants, LoadError, Scope, shipped_calibration

MAX_FIT_ERROR = 0.5
HIT_SHARE = 0.6
"""A recomputed request that takes less than this share of what the other times predict is a cache hit."""
# A weak pull toward the starting values settles what a few points leave open. Halving a factor, or adding 140 ms,
# costs as much as missing one point by 2.8%. Runs under load are noisier, and free more constants.
PULL, LOAD_PULL, NOISE_PULL = 0.02, 0.1, 5.0
ROUNDS, MAX_FOLDS = 4, 5

_PREFILL = ("attention", "request_overhead_s", "gemm_16bit", "gemm_fp8", "gemm_fp4", "all_reduce")
_DECODE = (
    "weight_read",
    "expert_read",
    "expert_gemm",
    "kv_read",
    "kernel_launch",
    "layer_s",
    "sequence_s",
    "collective_s",
)
_SERVING = ("launch_layer_s", "front_end_s", "front_end_token_s", "host_step_s", "host_sequence_s")
_LOADING = ("transfer", "load_latency_s")

Steps = dict[LoadRun, tuple[Observation, Observation]]


def starting_constants(measured: Measurements) -> Constants:
    """The shipped ones of the generation and the engine that most times are of."""
    servers = [one.server for one in measured.points] + [one.server for one in measured.loads]
    kinds = Counter((server.gpu.generation, server.engine) for server in servers)
    return shipped_calibration().constants_for(*kinds.most_common(1)[0][0] if kinds else [""])


def _scopes(points: Sequence[Point], loads: Sequence[LoadRun]) -> tuple[Scope, ...]:
    lengths: dict[tuple[str, str, str], list[int]] = {}
    measured = [(one.server, one.prompt_tokens) for one in points]
    for load in loads:
        servers = (pool.server for pool in load.deployment.pools if pool.server)
        measured += [(server, round(load.workload.typical_prompt_tokens)) for server in servers]
    for server, tokens in measured:
        lengths.setdefault((server.gpu.name, server.engine, server.family), []).append(tokens)
    return tuple(Scope(*key, min(each), max(each)) for key, each in lengths.items())


def _fit(points: Sequence[Point], steps: Steps, start: Constants) -> Constants:
    observations = [one.observation for one in points] + [one for pair in steps.values() for one in pair]
    if steps:
        names = [name for name in (*_PREFILL, *_DECODE, *_SERVING) if points or name != "request_overhead_s"]
        return fit_constants(observations, start, names, LOAD_PULL, "absolute")
    decodes = any(one.path == "decode" for one in points)
    names = [*_PREFILL, *_DECODE * decodes, *["overlap"] * any(one.engine == "probe" for one in points)]
    if not points:
        return start
    # The scatter that the best fit leaves is noise, and the noisier the times, the more the start is trusted.
    closest_s = predicted_s(points, fit_constants(observations, start, names, PULL))
    noise = float(np.std(np.log(closest_s) - np.log([one.measured_s for one in observations])))
    return fit_constants(observations, start, names, min(max(PULL, NOISE_PULL * noise), 10 * PULL))


def _cache_hits(points: Sequence[Point], start: Constants) -> list[Point]:
    """A fit that gives up on a few far points shows which they are."""
    suspects = [one for one in points if one.path == "recompute" and one.engine != "probe"]
    if not suspects:
        return []
    robust = fit_constants([one.observation for one in suspects], start, _PREFILL, PULL, "outliers")
    expected_s = np.minimum(predicted_s(suspects, robust), np.multiply(predicted_s(suspects, start), 1.5))
    hits = [
        one for one, s in zip(suspects, expected_s, strict=True) if one.observation.measured_s < HIT_SHARE * s
    ]
    # Times that are all too short are in the wrong unit, and the fit's error says so.
    return hits if len(hits) < len(suspects) else []


def _settled(
    points: Sequence[Point], loads: Sequence[LoadRun], start: Constants
) -> tuple[Constants, Steps, list[float]]:
    """Simulate and fit in turn. The errors are those of the best round's simulation."""
    rounds, constants = [], start
    for _ in range(ROUNDS + 1):
        steps: Steps = {}
        errors: list[float] = []
        for load in loads:
            first, later, run = observed(load, constants)
            # In a backlog, TTFT follows the work ahead of a request and not the steps that it waits through.
            steps[load] = (
                replace(first, weight=0.0 if run.overloaded else 0.6 * first.weight),
                later,
            )
            errors += load.errors(run)
        alone = [row.predicted_s / row.measured_s - 1 for row in predictions(points, constants)]
        rounds.append((float(np.mean(np.abs(errors + alone))), constants, steps, errors))
        if len(rounds) > 1 and abs(rounds[-1][0] - rounds[-2][0]) < 0.002:
            break
        constants = _fit(points, steps, start)
    return min(rounds, key=lambda one: one[0])[1:]


def _left_out_runs(points: Sequence[Point], steps: Steps, start: Constants) -> tuple[LoadError, ...]:
    """Leaves out whole set-ups if there are several, and otherwise single runs if there are two."""
    by_setup = len({load.server.title for load in steps}) > 1
    if not by_setup and len(steps) < 2:
        return ()
    name_of = {load: load.server.title if by_setup else str(index) for index, load in enumerate(steps)}
    names, errors = list(dict.fromkeys(name_of.values())), []
    for fold in (names[first::MAX_FOLDS] for first in range(min(MAX_FOLDS, len(names)))):
        others = {load: pair for load, pair in steps.items() if name_of[load] not in fold}
        constants = _fit([one for one in points if one.server.title not in fold], others, start)
        errors += [load.errors(load.simulated(constants)) for load in steps if load not in others]
    ttft, tpot = np.abs(errors).mean(axis=0).round(4).tolist()
    return (
        LoadError(
            next(iter(steps)).server.engine, "", "", "set-up" if by_setup else "run", len(errors), ttft, tpot
        ),
    )


def fit_calibration(measured: Measurements, start: Constants) -> tuple[Calibration, list[Prediction]]:
    """A constant that no time depends on keeps its value in `start`."""
    hits = dict.fromkeys(_cache_hits(measured.points, start))
    points = [one for one in measured.points if one not in hits]
    computed = [one for one in points if one.path != "cpu_load"]
    loaded = [one.observation for one in points if one.path == "cpu_load"]
    constants, steps, errors = (
        _settled(computed, measured.loads, start) if measured.loads else (_fit(computed, {}, start), {}, [])
    )
    if loaded:
        constants = fit_constants(loaded, constants, _LOADING, PULL)
    setups: dict[tuple[str, str], list[Point]] = {}
    for one in points:
        setups.setdefault((one.setup, one.path), []).append(one)
    table = []
    for (setup, path), own in setups.items():
        others = [one for one in computed if one.setup != setup]
        unseen = {load: pair for load, pair in steps.items() if load.server != own[0].server}
        testable = path == "recompute" and any(one.path == path for one in others)
        table += predictions(own, constants, _fit(others, unseen, start) if testable else None)
    held_out = [abs(row.held_out_s / row.measured_s - 1) for row in table if row.held_out_s]
    errors += [row.predicted_s / row.measured_s - 1 for row in table]
    if (fit_error := round(float(np.mean(np.abs(errors))), 4)) > MAX_FIT_ERROR:
        raise InputError(
            f"no efficiencies up to 100% explain these points: the best fit is off by {fit_error:.0%}. Check that "
            "the times are in milliseconds, that the prefix cache was off, and that the GPUs, the types and the "
            "concurrency are the ones that ran."
        )
    calibration = Calibration(
        constants=constants,
        points=sum(one.path == "recompute" for one in points),
        setups=sum(path == "recompute" for _, path in setups),
        held_out_error=round(float(np.mean(held_out)), 4) if held_out else None,
        worst_held_out_error=round(max(held_out), 4) if held_out else None,
        load_points=len(loaded),
        fit_error=fit_error,
        decode_points=sum(one.path == "decode" for one in points),
        runs=len(steps),
        load_errors=_left_out_runs(computed, steps, start),
        cache_hits=tuple(
            f"{one.place} ({one.prompt_tokens:,} tokens in {1e3 * one.observation.measured_s:g} ms)"
            for one in hits
        ),
        kernel_curves=True,
        scopes=_scopes(points, measured.loads),
    )
    return calibration, table


def checked_on(calibration: Calibration, measured: Measurements) -> tuple[Calibration, list[Prediction]]:
    """Record the error on times that the fit did not use. A run under load gives two: its TTFT and its TPOT."""
    table = predictions(measured.points, calibration.constants)
    for load in measured.loads:
        run, tokens = load.simulated(calibration.constants), round(float(load.workload.prompt_tokens.mean()))
        table += [
            Prediction(load.server.title, "mean TTFT", tokens, load.ttft_s, run.ttft_s.mean),
            Prediction(load.server.title, "mean TPOT", tokens, load.tpot_s, run.tpot_s.mean),
        ]
    return replace(calibration, check_points=len(table), check_error=round(mean_error(table), 4)), table
