"""The fit that gives the shipped constants, and its predictions for all that it leaves out in turn."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cachecliff.calibration.ladders import Arm
from cachecliff.calibration.least_squares import Observation, fit_constants
from cachecliff.calibration.loads import calibration_of, fitted_as, observed, observed_in
from cachecliff.calibration.points import Point, mean_error, predicted_s, predictions
from cachecliff.calibration.published import ClosedLoop
from cachecliff.calibration.ranges import Interval, variations, varied
from cachecliff.calibration.records import StageFigure
from cachecliff.calibration.scores import LEFT_OUT, Fold, Folds, Predicted, load_errors
from cachecliff.calibration.tier_fit import Costs, fit_costs, predicted_stages
from cachecliff.files import six_digits
from cachecliff.hardware.calibration import KERNELS_ALONE, Calibration, Constants, Generation
from cachecliff.serving.server import Server
from cachecliff.simulator import Deployment, simulate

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
    request_overhead_s=1.5e-3,  # An idle server has no step behind which to hide the host's.
    host_sequence_s=15e-6,
    transfer=0.72,
    load_latency_s=0.008,
    storage_bytes_per_s=4e9,
    copy_stall=0.1,
    tier_step=0.02,
)
PULL, TTFT_WEIGHT, STAGE_WEIGHT, ALONE_WEIGHT = 0.3, 0.7, 2.0, 1.4
"""The few stages of open loops are the only runs with long contexts and a recent engine, and the few single requests
the only ones that time a prefill by itself. So each counts for more."""
MAX_FOLDS = 6
_SPEEDS = ("gemm_fp8", "attention", "kv_read", "all_reduce", "routing_spread")
_DELAYS = ("layer_s", "sequence_s", "launch_layer_s", "front_end_token_s")
"""The front end's fixed delay is not among them: it moves a closed loop by whole steps, which a fit cannot see."""
_HOPPER_VLLM = ("gemm_16bit", "weight_read", "wide_norm_s", "host_step_s", "host_sequence_s")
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
    """One group's runs, as the steps that `near` constants schedule, and its other times."""

    freed: Sequence[str]
    seen: dict[ClosedLoop, tuple[Observation, Observation]]
    others: Sequence[tuple[Server, Observation]]
    near: Constants

    def fit(self, prior: Constants, keep: Callable[[Server], bool] = lambda _: True) -> Constants:
        kept = [loop for loop in self.seen if keep(loop.load.server)]
        rows = Counter(loop.load.server.model.name for loop in kept)
        observations = [one for server, one in self.others if keep(server)]
        for loop in kept:
            # A model with many rows counts for more than one with few, but not in proportion.
            server, (first, later) = loop.load.server, self.seen[loop]
            weight = (len(kept) / len(rows) / rows[server.model.name]) ** 0.25
            # TTFT scatters most for SGLang's large models, and under an old vLLM whose budget is not stated.
            unsure = (
                server.engine == "sglang" and server.model.experts
            ) or loop.load.deployment.scheduling == "sync"
            first = replace(first, weight=first.weight * TTFT_WEIGHT * weight / (2 if unsure else 1))
            observations += [first, replace(later, weight=weight)]
        return fit_constants(observations, prior, self.freed, PULL, "absolute", self.near)


def _stages(arm: Arm, constants: Constants) -> Iterator[tuple[Server, Observation]]:
    """Past saturation a stage's TTFT measures a backlog, and its TPOT still measures steps."""
    run = simulate(fitted_as(arm.deployment, calibration_of(constants)), arm.draws[0], record_steps=True)
    for stage in arm.fitted:
        ttft_s, tpot_s = (arm.measured[stage][name] for name in ("ttft_mean_s", "tpot_mean_s"))
        first, later = observed_in(run, arm.stages[run.source] == stage, ttft_s, tpot_s)
        yield arm.server, replace(later, weight=STAGE_WEIGHT)
        if ttft_s < 1 and not arm.deployment.tiers:
            yield arm.server, replace(first, weight=STAGE_WEIGHT * TTFT_WEIGHT)


def _group(server: Server) -> Group:
    return "blackwell" if server.gpu.generation == "blackwell" else "hopper", server.engine


def _means(loop: ClosedLoop, deployment: Deployment) -> tuple[float, float]:
    """To the five digits that are stored, so that the study recomputes the same errors."""
    run = simulate(deployment, loop.load.workload)
    return float(f"{run.ttft_s.mean:.5g}"), float(f"{run.tpot_s.mean:.5g}")


@dataclass
class ShippedFit:
    """Hopper's constants also serve every GPU that has no runs. Every left-out run is simulated anew."""

    loops: Sequence[ClosedLoop]
    arms: Sequence[Arm]
    points: Sequence[Point]
    _evidence: dict[Group, _Evidence] = field(default_factory=dict)
    _fits: dict[tuple[Group, str, frozenset[str]], Constants] = field(default_factory=dict)

    def _recorded(self, group: Group, prior: Constants) -> _Evidence:
        """A fit to a sixth of the runs brings the steps near enough to record them all."""
        fitted = [one for one in self.loops if _group(one.load.server) == group and one.fitted]
        arms = [arm for arm in self.arms if arm.fitted and _group(arm.server) == group]
        alone = [
            (one.server, replace(one.observation, weight=ALONE_WEIGHT))
            for one in self.points
            if _group(one.server) == group
        ]
        evidence = _Evidence(FREED[group], {}, alone, prior)
        for stride in (6, 1):
            near = evidence.fit(prior) if evidence.seen else prior
            seen = {one: observed(one.load, near)[:2] for one in fitted[::stride]}
            stages = [one for arm in arms for one in _stages(arm, near)]
            evidence = _Evidence(FREED[group], seen, alone + stages, near)
        _log.info("%s: recorded %d runs", group, len(fitted))
        return evidence

    def without(
        self, group: Group, left_out: str = "set-up", names: frozenset[str] = frozenset()
    ) -> Constants:
        """The constants of a fit that lacks these set-ups or models, as do the fits that it starts from."""
        if (group, left_out, names) not in self._fits:
            start = (group[0], "vllm") if group[1] != "vllm" else ("hopper", "vllm")
            prior = PRIOR if group == start else self.without(start, left_out, names)
            if group not in self._evidence:
                self._evidence[group] = self._recorded(group, prior)
            self._fits[group, left_out, names] = self._evidence[group].fit(
                prior, lambda server: LEFT_OUT[left_out](server) not in names
            )
        return self._fits[group, left_out, names]

    @cached_property
    def _folds(self) -> list[tuple[str, Constants, list[ClosedLoop]]]:
        folds = []
        for group in FREED:
            self.without(group)
            for left_out, name_of in LEFT_OUT.items():
                own = [one for one in self.loops if _group(one.load.server) == group and not one.split]
                own = [one for one in own if left_out == "set-up" or one.fitted]
                names = sorted({name_of(one.load.server) for one in own})
                for first in range(min(len(names), MAX_FOLDS)):
                    fold = frozenset(names[first::MAX_FOLDS])
                    inside = [one for one in own if name_of(one.load.server) in fold]
                    folds.append((left_out, self.without(group, left_out, fold), inside))
            _log.info("%s: fitted the folds", group)
        return folds

    @cached_property
    def _split(self) -> list[Predicted]:
        """With decode pools as fast as other servers. No fit has seen these runs."""
        loops = [one for one in self.loops if one.split]
        return [Predicted(one, "set-up", *_means(one, self._deployment(one))) for one in loops]

    def _deployment(self, loop: ClosedLoop, constants: Constants | None = None) -> Deployment:
        constants = constants or self.without(_group(loop.load.server))
        return fitted_as(loop.load.deployment, calibration_of(constants))

    def _decode_pool(self, group: Group, without: str = "") -> float:
        """The median speed of the generation's decode pools, against the group's other servers."""
        speeds = []
        for row in self._split:
            server, pools = row.loop.load.server, row.loop.load.deployment
            if _group(server)[0] == group[0] and LEFT_OUT["set-up"](server) != without:
                batch = row.loop.load.workload.clients / (pools.replicas * server.dp)
                simulated_s, own_s = (
                    replace(
                        server, engine=engine, calibration=calibration_of(self.without((group[0], engine)))
                    )
                    .decode(batch, row.loop.longest_tokens[0])
                    .total_s
                    for engine in ("vllm", group[1])
                )
                speeds.append(float(row.tpot_s * own_s / simulated_s / row.loop.load.tpot_s))
        return round(float(np.median(speeds)), 3)

    @cached_property
    def _predicted(self) -> list[Predicted]:
        found, answers = [], dict[object, tuple[float, float]]()
        for left_out, constants, loops in self._folds:
            for loop in loops:
                if (key := (left_out, loop.request)) not in answers:
                    answers[key] = _means(loop, self._deployment(loop, constants))
                found.append(Predicted(loop, left_out, *answers[key]))
        _log.info("simulated the closed loops that each fit left out")
        speeds: dict[str, float] = {}
        for row in self._split:
            name = LEFT_OUT["set-up"](server := row.loop.load.server)
            speeds[name] = speeds.get(name) or self._decode_pool(_group(server), name)
            found.append(replace(row, tpot_s=float(f"{row.tpot_s / speeds[name]:.5g}")))
        return found

    def predicted(self) -> Iterator[Predicted]:
        """With the range, whose widths come from the errors in the shipped calibration."""
        folds = {loop: own for left_out, own, loops in self._folds for loop in loops if left_out == "set-up"}
        for row in self._predicted:
            if row.left_out == "set-up" and row.loop.fitted:
                deployment = self._deployment(row.loop, folds[row.loop])
                ends = (
                    _means(row.loop, varied(deployment, by))
                    for by in variations(row.loop.load.workload, deployment)
                )
                ttft_s, tpot_s = map(Interval.around, zip((row.ttft_s, row.tpot_s), *ends, strict=True))
                row = replace(row, ends_s=(*ttft_s, *tpot_s))
            yield row

    @cached_property
    def _costs(self) -> dict[str, Costs]:
        return fit_costs(self.arms, lambda arm: self.without(_group(arm.server)))

    def stages(self) -> Iterator[StageFigure]:
        """Each by constants that lack its set-up, and by costs of a tier that lack its source."""

        def constants_of(arm: Arm) -> Constants:
            unseen = self.without(_group(arm.server), "set-up", frozenset([LEFT_OUT["set-up"](arm.server)]))
            return replace(unseen, **self._costs[arm.source])

        return predicted_stages(self.arms, constants_of)

    def folds(self) -> Folds:
        """One run of every other fold of set-ups, for the study to simulate again."""
        kept = [Fold(loops[0].place, own) for left_out, own, loops in self._folds if left_out == "set-up"]
        return Folds(tuple(kept[::2]), tuple(map(six_digits, self._unseen_s())))

    def _unseen_s(self) -> list[float]:
        return [
            predicted_s(
                [one], self.without(("hopper", "vllm"), "set-up", frozenset([LEFT_OUT["set-up"](one.server)]))
            )[0]
            for one in self.points
            if one.path == "recompute"
        ]

    def calibration(self, further: Sequence[Point]) -> Calibration:
        (_, base), *others = (
            (group, replace(self.without(group), decode_pool=self._decode_pool(group), **self._costs[""]))
            for group in FREED
        )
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
            load_errors=load_errors(self._predicted),
            kernel_curves=True,
        )
