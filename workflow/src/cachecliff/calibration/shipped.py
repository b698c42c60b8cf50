"""The fit that gives the shipped constants, and its predictions for all that it leaves out in turn."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cachecliff.calibration.least_squares import Observation, fit_constants
from cachecliff.calibration.loads import calibration_of, fitted_as, observed
from cachecliff.calibration.points import Point, mean_error, predicted_s, predictions
from cachecliff.calibration.published import ClosedLoop
from cachecliff.calibration.ranges import simulate_range
from cachecliff.calibration.scores import LEFT_OUT, Fold, Folds, Predicted, load_errors
from cachecliff.files import six_digits
from cachecliff.hardware.calibration import KERNELS_ALONE, Calibration, Constants, Generation
from cachecliff.serving.server import Server

# Round figures that the fit is pulled toward. They, the weights below and the model's form were chosen with the
# published runs in view, so a left-out error tests the constants and not those choices.
PRIOR = replace(
    KERNELS_ALONE,
    gemm_16bit=0.85,
    attention=0.85,
    kv_read=0.9,
    routing_spread=0.85,
    layer_s=15e-6,
    wide_norm_s=15e-6,
    sequence_s=5e-6,
    launch_layer_s=300e-6,
    front_end_s=0.01,
    front_end_token_s=2e-6,
    host_step_s=1.5e-3,
    host_sequence_s=15e-6,
    transfer=0.72,
    load_latency_s=0.008,
)
PULL, TTFT_WEIGHT, SINGLE_WEIGHT = 0.3, 0.7, 1.0
MAX_FOLDS = 8
_SPEEDS = ("gemm_fp8", "attention", "kv_read", "all_reduce", "routing_spread")
_DELAYS = ("layer_s", "sequence_s", "launch_layer_s", "front_end_s", "front_end_token_s")
_HOPPER_VLLM = ("gemm_16bit", "widened_gemm", "fp8_kv_read", "wide_norm_s", "host_step_s", "host_sequence_s")
_SGLANG_LAYERS = ("expert_layer_s", "recurrent_layer_s", "launch_expert_layer_s")
FREED = {
    ("hopper", "vllm"): (
        *_SPEEDS,
        *_DELAYS,
        *_HOPPER_VLLM,
        "launch_expert_layer_s",
        "transfer",
        "load_latency_s",
    ),
    ("blackwell", "vllm"): (
        *_SPEEDS,
        *_DELAYS,
        "gemm_fp4",
        "expert_gemm",
        "wide_norm_s",
        "launch_expert_layer_s",
    ),
    ("hopper", "sglang"): ("gemm_16bit", "kv_read", "sequence_s", "expert_gemm", *_SGLANG_LAYERS),
    ("blackwell", "sglang"): _SGLANG_LAYERS,
}
"""What each generation's runs under each engine can show. A later group starts from the nearest earlier one."""
_log = logging.getLogger(__name__)

Group = tuple[str, str]


@dataclass(frozen=True, eq=False)
class _Evidence:
    """One group's runs, as the steps that `near` constants schedule, and its single requests."""

    freed: Sequence[str]
    seen: dict[ClosedLoop, tuple[Observation, Observation]]
    points: Sequence[Point]
    near: Constants

    def fit(self, prior: Constants, keep: Callable[[Server], bool] = lambda _: True) -> Constants:
        kept = [loop for loop in self.seen if keep(loop.load.server)]
        rows = Counter(loop.load.server.model.name for loop in kept)
        observations = [
            replace(one.observation, weight=SINGLE_WEIGHT) for one in self.points if keep(one.server)
        ]
        for loop in kept:
            # A model with many rows counts for more than one with few, but not in proportion.
            weight = (len(kept) / len(rows) / rows[loop.load.server.model.name]) ** 0.25
            first, later = self.seen[loop]
            # SGLang's runs of large models batch their arrivals and their replies, by flags that the table omits.
            batched = loop.load.server.engine == "sglang" and loop.load.server.model.experts
            first = replace(first, weight=first.weight * TTFT_WEIGHT * weight / (2 if batched else 1))
            observations += [first, replace(later, weight=weight)]
        return fit_constants(observations, prior, self.freed, PULL, "absolute", self.near)


def _group(loop: ClosedLoop) -> Group:
    return loop.load.server.gpu.generation, loop.load.server.engine


def _recorded(
    group: Group, loops: Sequence[ClosedLoop], points: Sequence[Point], prior: Constants
) -> _Evidence:
    """A fit to a sixth of the runs brings the steps near enough to record them all."""
    fitted = [one for one in loops if _group(one) == group and not one.set_aside]
    evidence = _Evidence(FREED[group], {}, points, prior)
    for stride in (6, 1):
        near = evidence.fit(prior) if evidence.seen else prior
        seen = {one: observed(one.load, near)[:2] for one in fitted[::stride]}
        evidence = replace(evidence, seen=seen, near=near)
    _log.info("%s: recorded %d runs", group, len(fitted))
    return evidence


@dataclass
class ShippedFit:
    """Hopper's constants also serve every GPU that has no runs. Every left-out run is simulated anew."""

    loops: Sequence[ClosedLoop]
    points: Sequence[Point]
    _evidence: dict[Group, _Evidence] = field(default_factory=dict)
    _fits: dict[tuple[Group, str, frozenset[str]], Constants] = field(default_factory=dict)

    def without(
        self, group: Group, left_out: str = "set-up", names: frozenset[str] = frozenset()
    ) -> Constants:
        """The constants of a fit that lacks these set-ups or models, as do the fits that it starts from."""
        if (group, left_out, names) not in self._fits:
            start = (group[0], "vllm") if group[1] != "vllm" else ("hopper", "vllm")
            prior = PRIOR if group == start else self.without(start, left_out, names)
            if group not in self._evidence:
                self._evidence[group] = _recorded(
                    group, self.loops, self.points if group == start else (), prior
                )
            self._fits[group, left_out, names] = self._evidence[group].fit(
                prior, lambda server: LEFT_OUT[left_out](server) not in names
            )
        return self._fits[group, left_out, names]

    def _folds(self) -> Iterator[tuple[str, Constants, list[ClosedLoop]]]:
        for group in FREED:
            self.without(group)
            for left_out, name_of in LEFT_OUT.items():
                own = [one for one in self.loops if _group(one) == group]
                own = [one for one in own if left_out == "set-up" or not (one.set_aside or one.split)]
                names = sorted({name_of(one.load.server) for one in own})
                for fold in (
                    frozenset(names[first::MAX_FOLDS]) for first in range(min(len(names), MAX_FOLDS))
                ):
                    inside = [one for one in own if name_of(one.load.server) in fold]
                    yield left_out, self.without(group, left_out, fold), inside
                _log.info("%s: left out each %s", group, left_out)

    def predicted(self, ranged: bool) -> list[Predicted]:
        """To the five digits that are stored. The range's widths are those of the shipped errors."""
        found, answers = [], dict[object, list[float]]()
        for left_out, constants, loops in self._folds():

            def unseen(server: Server, new: bool = left_out == "model") -> Server:
                return replace(server, model=replace(server.model, name="")) if new else server

            for loop in loops:
                if (key := (left_out, loop.request)) not in answers:
                    deployment = fitted_as(loop.load.deployment, calibration_of(constants)).with_servers(
                        unseen
                    )
                    runs = simulate_range(deployment, loop.load.workload, None if ranged else ())
                    ends_s = *runs.range["ttft_mean_s"], *runs.range["tpot_mean_s"]
                    answers[key] = [
                        float(f"{x:.5g}") for x in (runs.run.ttft_s.mean, runs.run.tpot_s.mean, *ends_s)
                    ]
                found.append(
                    Predicted(loop, left_out, answers[key][0], answers[key][1], tuple(answers[key][2:]))
                )
        return found

    def folds(self) -> Folds:
        """One run of each fold of set-ups, for the study to simulate again."""
        kept = (
            Fold(next(one for one in loops if not one.split).place, constants)
            for left_out, constants, loops in self._folds()
            if left_out == "set-up"
        )
        return Folds(tuple(kept)[::2], tuple(map(six_digits, self._unseen_s())))

    def _unseen_s(self) -> list[float]:
        return [
            predicted_s(
                [one], self.without(("hopper", "vllm"), "set-up", frozenset([LEFT_OUT["set-up"](one.server)]))
            )[0]
            for one in self.points
            if one.path == "recompute"
        ]

    def calibration(self, further: Sequence[Point]) -> Calibration:
        (_, base), *others = ((group, self.without(group)) for group in FREED)
        recomputed = [one for one in self.points if one.path == "recompute"]
        unseen = np.abs(np.array(self._unseen_s()) / [one.observation.measured_s for one in recomputed] - 1)
        return Calibration(
            constants=base,
            points=len(recomputed),
            setups=len({one.setup for one in recomputed}),
            held_out_error=round(float(unseen.mean()), 4),
            worst_held_out_error=round(float(unseen.max()), 4),
            load_points=len(self.points) - len(recomputed),
            fit_error=round(mean_error(predictions(self.points, base)), 4),
            check_points=len(further),
            check_error=round(mean_error(predictions(further, base)), 4),
            generations=tuple(
                Generation(name * (name != "hopper"), own, engine) for (name, engine), own in others
            ),
            runs=sum(len(evidence.seen) for evidence in self._evidence.values()),
            load_errors=load_errors(self.predicted(ranged=False)),
            kernel_curves=True,
        )
