"""The range of a prediction: the same load on servers as much slower and faster as real ones have turned out."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cachecliff.serving.accuracy import slow_end, untested_of
from cachecliff.serving.engines import reserve_bytes
from cachecliff.serving.server import Server
from cachecliff.serving.variation import Variation
from cachecliff.simulator import Deployment, Run, Workload, simulate

FIGURES: dict[str, Callable[[Run], float]] = {
    "ttft_mean_s": lambda run: run.ttft_s.mean,
    "ttft_p99_s": lambda run: run.ttft_s.p99,
    "tpot_mean_s": lambda run: run.tpot_s.mean,
    "output_tokens_per_s": lambda run: run.output_tokens_per_s,
}
TIER_SCATTER = 1.1
"""Real gains from a tier lay this much outside what the variations give, for the router and the run's own chance."""


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Interval":
        """NaN if no value is known."""
        known = [value for value in values if not math.isnan(value)] or [math.nan]
        return cls(min(known), max(known))


@dataclass(frozen=True)
class Change:
    """Relative: −0.2 is a fifth less."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float], of_a_tier: bool) -> "Change":
        """From after ÷ before, on the predicted server and then on each variation."""
        (low, high), scatter = Interval.around(ratios), TIER_SCATTER if of_a_tier else 1
        return cls(ratios[0] - 1, low / scatter - 1, high * scatter - 1)


@dataclass(frozen=True, eq=False)
class Ranged:
    """`run` is the prediction. `varied` has the same load on each variation, in their order."""

    run: Run
    varied: tuple[Run, ...]

    def interval(self, figure: Callable[[Run], float]) -> Interval:
        return Interval.around([figure(run) for run in (self.run, *self.varied)])

    @cached_property
    def range(self) -> dict[str, Interval]:
        return {key: self.interval(figure) for key, figure in FIGURES.items()}


def _servers(deployment: Deployment) -> list[Server]:
    return [server for server in (deployment.server, deployment.prefill_server) if server]


def _untested_fleet(deployment: Deployment) -> list[str]:
    found = {
        "the step times that you gave": deployment.step_time,
        "speculative decoding": deployment.draft_tokens,
    }
    return [phrase for phrase, holds in found.items() if holds]


def untested(deployment: Deployment, workload: Workload) -> tuple[str, ...]:
    """What no measurement covers in this set-up, as phrases that can follow "No measurement covers"."""
    found = _untested_fleet(deployment)
    if deployment.prefill_replicas and deployment.engine == "vllm":
        found.append(
            "a split fleet under vLLM itself"
        )  # The split fleets that set its range ran other engines.
    for server in _servers(deployment):
        found += untested_of(server, workload.typical_prompt_tokens, deployment.tiers)
    return tuple(dict.fromkeys(found))


def variations(workload: Workload, *deployments: Deployment, crossed: bool = False) -> tuple[Variation, ...]:
    """The slow end first and the fast end last, wide enough for each of the deployments.

    A tier gains most where HBM is small and transfers are quick, and least the other way round. Neither end is
    such a server, so a comparison asks for those two as well, with `crossed`.
    """
    each = [
        slow_end(
            server,
            workload.typical_prompt_tokens,
            one.tiers,
            bool(_untested_fleet(one)),
            bool(one.prefill_replicas),
        )
        for one in deployments
        for server in (one.server, one.prefill_server or one.server)
    ]
    widest = (
        max(factors, key=lambda x: abs(math.log(x)))
        for factors in zip(*(vars(one).values() for one in each), strict=True)
    )
    slow = Variation(*widest)
    fast = slow.inverse
    between = (
        replace(slow, transfer=fast.transfer, tier_step=fast.tier_step),
        replace(fast, transfer=slow.transfer, tier_step=slow.tier_step),
    )
    return (slow, *between * crossed, fast)


def varied(deployment: Deployment, by: Variation) -> Deployment:
    def vary(server: Server) -> Server:
        """An error in the engine's reserve counts for more where the weights leave little else."""
        left = server.gpu.memory_bytes - server.weight_bytes_per_gpu - (reserve := reserve_bytes(server.gpu))
        cache = by.cache * max(1 - (by.reserve - 1) * reserve / max(left, reserve), 0.5)
        return replace(server, variation=replace(by, cache=cache))

    step_time = deployment.step_time and deployment.step_time.varied(by)
    return replace(deployment.with_servers(vary), step_time=step_time)


def simulate_range(
    deployment: Deployment, workload: Workload, by: Sequence[Variation] | None = None, **options: Any
) -> Ranged:
    """`by` is left out for a deployment's own range, and is empty for none. `options` go to the central run."""
    by = variations(workload, deployment) if by is None else by
    with ThreadPoolExecutor(max(len(by), 1)) as pool:
        others = [pool.submit(simulate, varied(deployment, one), workload) for one in by]
        return Ranged(simulate(deployment, workload, **options), tuple(one.result() for one in others))


def changes(
    base: Ranged, option: Ranged, figures: Mapping[str, Callable[[Run], float]] = FIGURES
) -> dict[str, Change]:
    """Both sides must have run on the same `variations`."""
    pairs = list(zip((base.run, *base.varied), (option.run, *option.varied), strict=True))
    found = {}
    for key, figure in figures.items():
        ratios = [figure(after) / figure(before) if figure(before) else math.nan for before, after in pairs]
        found[key] = Change.of(ratios, base.run.deployment.tiers != option.run.deployment.tiers)
    return found
