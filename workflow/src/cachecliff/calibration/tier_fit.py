"""Fit what a tier costs to the gains that real servers had from one, and predict every published stage."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from itertools import product

from cachecliff.calibration.ladders import Arm
from cachecliff.calibration.loads import calibration_of, fitted_as
from cachecliff.calibration.ranges import Change, Interval, variations, varied
from cachecliff.calibration.records import StageFigure
from cachecliff.hardware.calibration import Constants
from cachecliff.simulator import Deployment

Costs = dict[str, float]
CANDIDATES: list[Costs] = [
    {"storage_bytes_per_s": rate, "tier_step": step, "copy_stall": 5 * step}
    for rate, step in product((4e9, 3e9, 6e9, 2e9, 9e9), (0.02, 0.01, 0.04))
]
"""Of those that do equally well, the earlier is taken. The runs cannot tell a copy's stall from a step's upkeep."""
RATE, GAIN = "tokens_per_s", "gain"


def _deployment(arm: Arm, constants: Constants) -> Deployment:
    return fitted_as(arm.deployment, calibration_of(constants))


def _pairs(arms: Sequence[Arm]) -> Iterator[tuple[Arm, Arm]]:
    named = {(arm.source, arm.name): arm for arm in arms}
    return ((named[arm.source, arm.base], arm) for arm in arms if arm.base)


def fit_costs(arms: Sequence[Arm], constants_of: Callable[[Arm], Constants]) -> dict[str, Costs]:
    """For each source, the costs that fit the others' gains best. Those for the empty name fit them all."""
    # Against the source's barest arm: a ratio of two arms that both read storage says little of its rate.
    barest = {arm.source: arm for arm in arms if not arm.base}
    pairs = [(barest[arm.source], arm) for arm in arms if arm.base]
    rates: dict[tuple[Arm, object], dict[float, dict[str, float]]] = {}

    def rate(arm: Arm, costs: Costs, stage: float) -> float:
        kinds = {tier.kind for tier in arm.deployment.tiers}
        key = arm, (bool(kinds) and costs["tier_step"], "storage" in kinds and costs["storage_bytes_per_s"])
        if key not in rates:
            constants = replace(constants_of(arm), **costs)
            rates[key] = arm.predicted(_deployment(arm, constants))
        return rates[key][stage][RATE] / arm.measured[stage][RATE]

    def miss(costs: Costs, without: str) -> float:
        each = (
            abs(math.log(rate(arm, costs, stage) / rate(base, costs, stage))) / len(arm.measured)
            for base, arm in pairs
            for stage in arm.measured
            if arm.source != without
        )
        return round(sum(each), 2)

    sources = ("", *dict.fromkeys(arm.source for arm in arms))
    return {source: min(CANDIDATES, key=lambda costs: miss(costs, source)) for source in sources}


def predicted_stages(arms: Sequence[Arm], constants_of: Callable[[Arm], Constants]) -> Iterator[StageFigure]:
    """The times of every stage with their range, and the gain in throughput from each tier with its own."""
    each = {}
    for arm in arms:
        peers = [one.deployment for one in arms if one.source == arm.source and one.draws is arm.draws]
        compared = any(one.base for one in arms if one.source == arm.source)
        by = variations(arm.draws[0], *peers if compared else [arm.deployment], crossed=compared)
        central = _deployment(arm, constants_of(arm))
        each[arm] = [arm.predicted(one) for one in (central, *(varied(central, one) for one in by))]
        for stage, measured in arm.measured.items():
            for name in (name for name in measured if name != RATE):
                values = [each[arm][n][stage][name] for n in (0, 1, -1)]
                yield StageFigure(
                    arm.source, arm.name, stage, name, measured[name], values[0], *Interval.around(values)
                )
    for base, arm in _pairs(arms):
        for stage, measured in arm.measured.items():
            ratios = [a[stage][RATE] / b[stage][RATE] for a, b in zip(each[arm], each[base], strict=True)]
            real = measured[RATE] / base.measured[stage][RATE] - 1
            yield StageFigure(
                arm.source, arm.name, stage, GAIN, real, *astuple(Change.of(ratios, of_a_tier=True))
            )
