"""Measured times as weighted sums of steps, and the constants that explain them best."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array

from cachecliff.hardware.calibration import MOST_FACTOR, Constants
from cachecliff.models.architecture import Numbers
from cachecliff.serving.step_time import SUMS, Floats, sum_times, token_times
from cachecliff.serving.work import Work

ROBUST_SCALE = 0.05
"""Past this relative error, a robust loss stops growing with the square."""


@dataclass(frozen=True)
class Freedom:
    """A constant stays within its limits, and moving it by `scale` costs as much as the fit's `pull`."""

    scale: float
    lowest: float = 0.0
    highest: float = 60.0
    relative: bool = False
    """`scale` applies to the logarithm."""


_FACTOR = Freedom(0.5, 0.01, MOST_FACTOR, relative=True)
FREEDOMS = {
    **dict.fromkeys(("weight_read", "expert_read", "kv_read"), Freedom(0.5, 0.01, 1.12, relative=True)),
    "transfer": Freedom(1.0, 0.01, 1.0, relative=True),
    "request_overhead_s": Freedom(0.1),
    "load_latency_s": Freedom(0.1),
    "activation_traffic": Freedom(0.5, 0.1, 4.0, relative=True),
    "overlap": Freedom(0.5, 0.2, 5.0, relative=True),
    "kernel_launch": Freedom(0.5, 0.2, 4.0, relative=True),
    "routing_spread": Freedom(0.3, 0.5, 1.0, relative=True),
    **dict.fromkeys(("layer_s", "expert_layer_s", "latent_layer_s", "quantised_layer_s"), Freedom(30e-6)),
    **dict.fromkeys(("launch_layer_s", "launch_expert_layer_s"), Freedom(1e-3)),
    **dict.fromkeys(("sequence_s", "host_sequence_s"), Freedom(20e-6)),
    **dict.fromkeys(("wide_norm_s", "recurrent_layer_s"), Freedom(30e-6)),
    "host_step_s": Freedom(2e-3),
    "collective_s": Freedom(10e-6),
    "front_end_s": Freedom(0.03),
    "front_end_token_s": Freedom(5e-6),
}


@dataclass(frozen=True, eq=False)
class Observation:
    """A time that is `steps[i]` steps of `tokens[i]` tokens each, with these `sums` in all, and some delays."""

    work: Work
    measured_s: float
    tokens: Floats
    steps: Floats
    sums: Floats
    delay: Literal["none", "request", "front end"] = "none"
    prompt_tokens: float = 0.0
    """What the front end handles."""
    nominal_load_s: float = 0.0
    rest_s: float = 0.0
    """What no constant changes."""
    weight: float = 1.0


def one_step(work: Work, sums: Mapping[str, Numbers], measured_s: float) -> Observation:
    tokens = sums.get("prefill_tokens", 0.0) + sums.get("decodes", 0.0)
    ordered = np.array([sums.get(name, 0.0) for name in SUMS], dtype=np.float64)
    return Observation(work, measured_s, np.array([tokens]), np.ones(1), ordered)


class Predictor:
    """Predicts many observations in one pass, timing each distinct step of each server once."""

    def __init__(self, seen: Sequence[Observation]) -> None:
        works: dict[Work, int] = {}
        self._server = np.array([works.setdefault(one.work, len(works)) for one in seen])
        self._works = Work.stacked(list(works))
        row = np.repeat(np.arange(len(seen)), [len(one.tokens) for one in seen])
        pairs = np.column_stack([self._server[row], np.concatenate([one.tokens for one in seen])])
        distinct, column = np.unique(pairs, axis=0, return_inverse=True)
        self._steps = csr_array((np.concatenate([one.steps for one in seen]), (row, column.ravel())))
        self._step_works = Work(*(each[distinct[:, 0].astype(int)] for each in vars(self._works).values()))
        self._tokens = distinct[:, 1]
        self._sums = np.array([one.sums for one in seen]).T
        self._delayed = np.array([one.delay != "none" for one in seen])
        self._front_end = np.array([one.delay == "front end" for one in seen])
        self._prompt_tokens, self._load_s, self._rest_s = np.array(
            [(one.prompt_tokens, one.nominal_load_s, one.rest_s) for one in seen]
        ).T

    def __call__(self, constants: Constants) -> Floats:
        seconds: Floats = self._steps @ token_times(self._step_works, constants, self._tokens).total_s
        for count, each in zip(self._sums, sum_times(self._works, constants), strict=True):
            seconds += count * np.broadcast_to(each.total_s, np.shape(self._works.layers))[self._server]
        seconds += self._delayed * np.maximum(
            constants.request_overhead_s, self._front_end * constants.front_end_s
        )
        seconds += self._prompt_tokens * constants.front_end_token_s
        seconds += self._load_s / constants.transfer + (self._load_s > 0) * constants.load_latency_s
        seconds += self._rest_s
        return seconds


Loss = Literal["squares", "absolute", "outliers"]
_LOSSES: dict[Loss, Callable[[Floats], Floats]] = {
    "squares": lambda error: error,
    "absolute": lambda error: error * np.sqrt(2 / (np.hypot(1, error / ROBUST_SCALE) + 1)),
    "outliers": lambda error: error / (1 + (error / (4 * ROBUST_SCALE)) ** 2) ** 0.4,
}


def fit_constants(
    observations: Sequence[Observation],
    prior: Constants,
    names: Sequence[str],
    pull: float,
    loss: Loss = "squares",
    start: Constants | None = None,
) -> Constants:
    """Least squares on the logarithm, so that every time counts by its relative error.

    The pull toward the `prior` settles what the times leave open. `start` only shortens the search.
    """
    predict, freedoms = Predictor(observations), [FREEDOMS.get(name, _FACTOR) for name in names]
    measured_s, weights = np.array([(one.measured_s, one.weight) for one in observations]).T
    relative, scale = np.array([f.relative for f in freedoms]), np.array([f.scale for f in freedoms])

    def scaled(values: Sequence[float]) -> Floats:
        return np.asarray(np.where(relative, np.log(np.maximum(values, 1e-300)), values) / scale)

    def constants_at(point: Floats, digits: int = 17) -> Constants:
        values = np.where(relative, np.exp(relative * point * scale), point * scale)
        return replace(
            prior, **{name: float(f"{x:.{digits}g}") for name, x in zip(names, values, strict=True)}
        )

    centre, first = (scaled([getattr(given, name) for name in names]) for given in (prior, start or prior))
    lowest, highest = scaled([f.lowest for f in freedoms]), scaled([f.highest for f in freedoms])

    def residuals(point: Floats) -> Floats:
        errors = np.log(np.maximum(predict(constants_at(point)), 1e-9) / measured_s)
        return np.concatenate([weights * _LOSSES[loss](errors), pull * (point - centre)])

    inside = np.clip(first, lowest + 1e-3, highest - 1e-3)
    tolerance = 1e-12 if loss == "squares" else 1e-5
    found = least_squares(
        residuals, inside, bounds=(lowest, highest), ftol=tolerance, xtol=1e-12, gtol=1e-12
    ).x
    for exact in (lowest, centre):
        found = np.where(np.abs(found - exact) < 1e-5, exact, found)
    # Four digits are more than the times support, and are the same on every machine.
    return constants_at(np.clip(found, lowest, highest), digits=4)
