"""The fit that gives the shipped constants, and its predictions for all that it leaves out in turn."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from cachecliff.calibration.least_squares import Observation, fit_constants
from cachecliff.calibration.loads import LoadRun, observed
from cachecliff.calibration.points import Point, mean_error, predicted_s, predictions
from cachecliff.calibration.published import ClosedLoop
from cachecliff.calibration.scores import LEFT_OUT, Fold, Folds, Predicted, load_errors
from cachecliff.files import six_digits
from cachecliff.hardware.calibration import Calibration, Constants, Generation
from cachecliff.serving.server import Server

# Round figures that the fit is pulled toward. They, the weights below and the model's form were chosen with the
# published runs in view, so a left-out error tests the constants and not those choices.
PRIOR = Constants(
    gemm_16bit=0.7,
    gemm_fp8=0.63,
    attention=0.56,
    all_reduce=0.68,
    transfer=0.72,
    load_latency_s=0.008,
    widened_gemm=0.6,
    expert_gemm=0.7,
    weight_read=0.9,
    expert_read=0.7,
    widened_read=0.8,
    fp4_read=0.8,
    kv_read=0.85,
    fp8_kv_read=0.8,
    overlap=1.5,
    routing_spread=0.85,
    dispatch_passes=6.0,
    latent_layer_s=20e-6,
    launch_layer_s=400e-6,
    sequence_s=10e-6,
    collective_s=6e-6,
    hop_s=2e-6,
    front_end_s=0.01,
    front_end_token_s=2e-6,
)
PULL = {"hopper": 0.4, "blackwell": 0.2}
TTFT_WEIGHT, SINGLE_WEIGHT = 0.6, 2.0
MAX_FOLDS = 12
_HELD = {
    # Hopper's runs do not tell these from the time of a layer, and have no FP4 arithmetic.
    "hopper": ("expert_layer_s", "quantised_layer_s", "gemm_fp4", "fp4_read"),
    # Blackwell's have no dense model at 16 bits, no single request and no load from a tier.
    "blackwell": ("gemm_16bit", "request_overhead_s", "transfer", "load_latency_s"),
}
_log = logging.getLogger(__name__)

T = TypeVar("T")
Keep = Callable[[Server], bool]


@dataclass(frozen=True, eq=False)
class _Evidence:
    """One generation's runs, as the steps that `near` constants schedule, and its single requests."""

    generation: str
    seen: dict[ClosedLoop, tuple[Observation, Observation]]
    points: Sequence[Point]
    near: Constants

    def fit(self, prior: Constants, keep: Keep = lambda _: True) -> Constants:
        kept = [loop for loop in self.seen if keep(loop.load.server)]
        rows = Counter(loop.load.server.model.name for loop in kept)
        observations = [
            replace(one.observation, weight=SINGLE_WEIGHT) for one in self.points if keep(one.server)
        ]
        for loop in kept:
            # A model with many rows counts for more than one with few, but not in proportion.
            weight = (len(kept) / len(rows) / rows[loop.load.server.model.name]) ** 0.25
            first, later = self.seen[loop]
            observations += [replace(first, weight=TTFT_WEIGHT * weight), replace(later, weight=weight)]
        names = [one.name for one in fields(Constants) if one.name not in _HELD[self.generation]]
        return fit_constants(observations, prior, names, PULL[self.generation], "absolute", self.near)


def _each(answer: Callable[[LoadRun], T], loops: Sequence[ClosedLoop]) -> dict[object, T]:
    """One answer for each distinct `request`. The simulator lets other threads run."""
    distinct: dict[object, LoadRun] = {one.request: one.load for one in loops}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(distinct, pool.map(answer, distinct.values()), strict=True))


def _steps(near: Constants, load: LoadRun) -> tuple[Observation, Observation]:
    return observed(load, near)[:2]


def _means(constants: Constants, load: LoadRun) -> tuple[float, float]:
    """To the five digits that are stored, so that the study recomputes the same errors."""
    run = load.simulated(constants)
    return float(f"{run.ttft_s.mean:.5g}"), float(f"{run.tpot_s.mean:.5g}")


def _recorded(
    generation: str, loops: Sequence[ClosedLoop], points: Sequence[Point], prior: Constants
) -> _Evidence:
    """A fit to a sixth of the runs brings the steps near enough to record them all."""
    fitted = [
        one
        for one in loops
        if one.engine == "vllm" and not one.set_aside and one.load.server.gpu.generation == generation
    ]
    evidence = _Evidence(generation, {}, points, prior)
    for stride in (6, 1):
        near = evidence.fit(prior) if evidence.seen else prior
        recorded = _each(partial(_steps, near), fitted[::stride])
        seen = {
            one: (replace(first, measured_s=one.load.ttft_s), replace(later, measured_s=one.load.tpot_s))
            for one in fitted[::stride]
            for first, later in [recorded[one.request]]
        }
        evidence = _Evidence(generation, seen, points, near)
        _log.info("%s: recorded %d runs", generation, len(recorded))
    return evidence


def _folds(evidence: _Evidence, name_of: Callable[[Server], str]) -> list[frozenset[str]]:
    names = sorted({name_of(loop.load.server) for loop in evidence.seen})
    return [frozenset(names[start::MAX_FOLDS]) for start in range(min(len(names), MAX_FOLDS))]


def _simulated(loops: Sequence[ClosedLoop], left_out: str, constants: Constants) -> list[Predicted]:
    means = _each(partial(_means, constants), loops)
    return [Predicted(one, left_out, *means[one.request]) for one in loops]


@dataclass(frozen=True)
class ShippedFit:
    calibration: Calibration
    predicted: list[Predicted]
    folds: Folds


def fit_shipped(loops: Sequence[ClosedLoop], points: Sequence[Point], further: Sequence[Point]) -> ShippedFit:
    """Hopper's constants also serve every GPU that has no runs. Blackwell's are pulled toward them.

    Only vLLM's runs are fitted, because the simulated scheduler is vLLM's. Every left-out run is simulated anew.
    """
    hopper = _recorded("hopper", loops, points, PRIOR)
    base = hopper.fit(PRIOR)
    blackwell = _recorded("blackwell", loops, (), base)
    full = {"hopper": base, "blackwell": blackwell.fit(base)}
    _log.info("fitted: %s", full)

    @cache
    def without(generation: str, left_out: str, names: frozenset[str]) -> Constants:
        def keep(server: Server) -> bool:
            return LEFT_OUT[left_out](server) not in names

        if generation == "hopper":
            return hopper.fit(PRIOR, keep)
        return blackwell.fit(without("hopper", left_out, names) if left_out == "model" else base, keep)

    predicted, folds = _simulated(list(blackwell.seen), "generation", base), []
    for evidence in (hopper, blackwell):
        own = [one for one in loops if one.load.server.gpu.generation == evidence.generation]
        for left_out, name_of in LEFT_OUT.items():
            due = own if left_out == "set-up" else list(evidence.seen)
            for names in _folds(evidence, name_of):
                constants = without(evidence.generation, left_out, names)
                inside = [one for one in due if name_of(one.load.server) in names]
                due = [one for one in due if name_of(one.load.server) not in names]
                predicted += _simulated(inside, left_out, constants)
                if evidence is hopper and left_out == "set-up":
                    folds.append(Fold(next(one.line for one in inside if one in hopper.seen), constants))
            predicted += _simulated(due, left_out, full[evidence.generation])
            _log.info("%s: left out each %s", evidence.generation, left_out)

    recomputed = [one for one in points if one.path == "recompute"]
    unseen_s = [
        predicted_s([one], without("hopper", "set-up", frozenset([LEFT_OUT["set-up"](one.server)])))[0]
        for one in recomputed
    ]
    unseen = np.abs(np.array(unseen_s) / [one.observation.measured_s for one in recomputed] - 1)
    calibration = Calibration(
        constants=base,
        points=len(recomputed),
        setups=len({one.setup for one in recomputed}),
        held_out_error=round(float(unseen.mean()), 4),
        worst_held_out_error=round(float(unseen.max()), 4),
        load_points=len(points) - len(recomputed),
        fit_error=round(mean_error(predictions(points, base)), 4),
        check_points=len(further),
        check_error=round(mean_error(predictions(further, base)), 4),
        generations=(Generation("blackwell", full["blackwell"]),),
        runs=len(hopper.seen) + len(blackwell.seen),
        load_errors=load_errors(predicted),
    )
    return ShippedFit(calibration, predicted, Folds(tuple(folds), tuple(map(six_digits, unseen_s))))
