"""Hold a log's sizing to the simulator, since the closed form does not know what decoding does to a queue."""

import math
from dataclasses import replace
from functools import cache, partial

from cachecliff.closed_form.log_demand import LogDemand
from cachecliff.planning.answer import Outcome, Simulated, Target
from cachecliff.planning.least_cost import Sizes, priced, ways_to_meet
from cachecliff.planning.search import all_of_it_bytes
from cachecliff.serving.server import MAX_TOKENS
from cachecliff.simulator import Deployment, Workload, simulate, workload_of

MAX_ROUNDS = 5
# Each round asks this much more than the last gap suggests, so that it does not creep up on the target.
OVERSHOOT = 0.98


def _simulated(demand: LogDemand, workload: Workload, sizes: Sizes) -> Simulated | None:
    scenario = demand.scenario
    bought = zip(scenario.tiers, sizes, strict=True)
    deployment = Deployment(
        server=demand.server,
        replicas=scenario.replicas,
        routing=scenario.routing,
        tiers=tuple(tier.model_copy(update={"capacity_bytes": size}) for tier, size in bought if size),
        placement=scenario.placement,
        ttl_s=scenario.ttl_s,
        gpu_memory_share=scenario.gpu_memory_share,
        # As in the closed form, a prompt past the context is served, and the answer warns of it.
        max_model_len=MAX_TOKENS,
    )
    run = simulate(deployment, workload)
    if not run.served.any():
        return None
    tpot_s = run.tpot_s.mean if math.isfinite(run.tpot_s.mean) else None
    return Simulated(run.ttft_s.mean, run.ttft_s.p99, tpot_s, run.hit_rate, run.rejected, run.overloaded)


def _moved(target: Target, closed: Outcome, seen: Simulated, best: Outcome) -> Target:
    """By the gap between the two models, but no further than unlimited tiers reach."""
    moved = {
        name: max(
            wanted * OVERSHOOT * getattr(closed, name) / getattr(seen, name), getattr(best, name) * 1.0001
        )
        for name in ("ttft_s", "ttft_p99_s")
        if (wanted := getattr(target, name))
    }
    return replace(target, **moved)


def confirmed_ways(demand: LogDemand, target: Target) -> tuple[list[Sizes], Simulated | None, Target | None]:
    """The ways to meet the target, the simulation of the first, and the target that the closed form was held to.

    Where the two disagree on a TTFT target, the closed form's is moved and the tiers are sized again.
    """
    timed = bool(target.ttft_s or target.ttft_p99_s)
    if timed and not demand.requests_per_s:
        return [], None, None
    ways, bar = ways_to_meet(demand, target), target
    # The simulator has one pool for running requests and cached prefixes, so it cannot honour a `gpu_cache`.
    if not demand.requests_per_s or demand.scenario.gpu_cache_bytes is not None:
        return ways, None, target
    workload = workload_of(demand.trace, output_tokens=1 if demand.trace.output_tokens is None else None)
    simulated = cache(partial(_simulated, demand, workload))
    everything = (all_of_it_bytes(demand),) * len(demand.scenario.tiers)
    if not timed:
        return ways, simulated(ways[0] if ways else everything), target
    best = priced(demand, everything).outcome
    for _ in range(MAX_ROUNDS):
        seen = simulated(sizes := ways[0] if ways else everything)
        if ways and seen and seen.meets(target):
            return ways, seen, bar
        if not (seen and best.sustainable and (most := simulated(everything)) and most.meets(target)):
            break
        bar = _moved(target, priced(demand, sizes).outcome, seen, best)
        ways = ways_to_meet(demand, bar)
    return [], simulated(everything), None
