"""Size a memory hierarchy for a scenario's assumed workload, or for a request log."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cachecliff.closed_form.demand import Demand
from cachecliff.closed_form.request import Validation
from cachecliff.closed_form.retrieval import effective_tier
from cachecliff.closed_form.scenario import Scenario
from cachecliff.closed_form.working_sets import AssumedDemand
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.hardware.specs import Tier
from cachecliff.planning.answer import Outcome, Sized, Target
from cachecliff.planning.findings import assumed_findings
from cachecliff.planning.least_cost import priced, ways_to_meet
from cachecliff.planning.search import capacity_bandwidth_map, outcome_of, size_tier

if TYPE_CHECKING:
    from cachecliff.closed_form.log_demand import LogDemand
    from cachecliff.traces import Trace

DEFAULT_TARGET_SHARE = 0.95
WORTHWHILE_GAIN = 0.05
"""Without a target, a tier is worth buying if it cuts the TTFT by this share."""


def with_default_tiers(scenario: Scenario) -> Scenario:
    if scenario.tiers:
        return scenario
    sizes = {"ddr": f"{256 * scenario.tp} GB", "storage": "16 TB"}
    tiers = tuple(Tier.parse({"kind": kind, "capacity": size}, "") for kind, size in sizes.items())
    return scenario.model_copy(update={"tiers": tiers})


def demand_of(scenario: Scenario, trace: "Trace | None" = None) -> Demand:
    scenario = with_default_tiers(scenario)
    if trace is not None:
        from cachecliff.closed_form.log_demand import LogDemand
        from cachecliff.traces import Trace

        if not isinstance(trace, Trace):
            raise InputError("size takes a Trace. Read the log first: size(scenario, read_trace(path)).")
        return LogDemand(scenario, scenario.server(), trace)
    if scenario.ttl_s or scenario.replicas > 1 or scenario.target.ttft_p99_s:
        raise InputError(
            "a ttl, replicas and a p99 target need a request log. Give one with --trace, or leave them out."
        )
    return AssumedDemand(scenario, scenario.server())


def trace_of(demand: Demand) -> "Trace | None":
    return None if isinstance(demand, AssumedDemand) else cast("LogDemand", demand).trace


def _target(demand: Demand, unlimited: Outcome) -> Target:
    keys = demand.scenario.target
    given = any(value is not None for value in keys.model_dump().values())
    reuse = keys.reuse if given else DEFAULT_TARGET_SHARE * (unlimited.reuse - unlimited.recomputed_share)
    return Target(reuse, keys.ttft_s, keys.ttft_p99_s, given)


def worthwhile(gpu_only: Outcome, unlimited: Outcome) -> bool:
    """Whether a tier could cut the TTFT enough to matter, or sustain a load that HBM alone cannot."""
    rescues = unlimited.sustainable and not gpu_only.sustainable
    return rescues or unlimited.unqueued_ttft_s <= (1 - WORTHWHILE_GAIN) * gpu_only.unqueued_ttft_s


def size_demand(scenario: Scenario, demand: Demand) -> Sized:
    hierarchy, running = demand.hierarchy, demand.running
    gpu_only = outcome_of(demand, hierarchy.down_to(0))
    unlimited = outcome_of(demand, hierarchy.down_to(1, capacity_bytes=np.inf))
    target = _target(demand, unlimited)
    bar: Target | None = target
    if not (target.given or worthwhile(gpu_only, unlimited)):
        bar = replace(target, reuse=None)
    if isinstance(demand, AssumedDemand):
        found = assumed_findings(demand)
        ways, simulated = ways_to_meet(demand, bar), None
    else:
        from cachecliff.planning.confirmation import confirmed_ways
        from cachecliff.planning.log_findings import log_findings

        logged = cast("LogDemand", demand)
        found = log_findings(logged)
        ways, simulated, bar = confirmed_ways(logged, bar or target)
    tiers = [None, *demand.scenario.tiers]
    return Sized(
        server=demand.server.title,
        placement=hierarchy.placement,
        requests_per_s=demand.requests_per_s,
        weight_bytes=demand.server.weight_bytes,
        running_requests=running.requests,
        max_running_requests=running.max_requests,
        running_bytes=round(running.requests * running.request_bytes),
        workload_reuse=demand.workload_reuse,
        working_set_bytes=found.working_set_bytes,
        target=target,
        outcome=outcome_of(demand, hierarchy),
        gpu_only=gpu_only,
        unlimited=unlimited,
        bounds=found.bounds,
        tiers=tuple(
            size_tier(demand, bar if target.given else target, depth, tier)
            for depth, tier in enumerate(tiers)
        ),
        collapse=found.collapse,
        log=found.log,
        recommended=priced(demand, ways[0]) if ways else None,
        alternatives=tuple(priced(demand, sizes) for sizes in ways[1:]),
        simulated=simulated,
        closed_form_target=bar,
        default_tiers=not scenario.tiers,
        reuse_evidence=found.evidence,
        time_evidence=weakest([found.evidence, Evidence.MODELLED]),
        validation=Validation.of(demand.server),
        reuse_curve=found.reuse_curve,
        concurrency_curve=found.concurrency_curve,
        capacity_bandwidth_map=capacity_bandwidth_map(demand),
    )


def sweep_ttft(
    scenario: Scenario, capacity_bytes: ArrayLike, bandwidth_bytes_per_s: ArrayLike
) -> NDArray[np.float64]:
    """The workload's TTFT in seconds as the first tier's capacity and nominal bandwidth vary.

    The two broadcast. The TTFT is infinite where the load cannot be sustained.
    """
    capacities, bandwidths = np.broadcast_arrays(
        np.asarray(capacity_bytes, float), np.asarray(bandwidth_bytes_per_s, float)
    )
    if not (np.all(capacities >= 0) and np.all(bandwidths > 0)):
        raise InputError("a sweep needs capacities of zero or more, and bandwidths above zero.")
    demand = demand_of(scenario)
    first = effective_tier(demand.server, with_default_tiers(scenario).tiers[0], bandwidths)
    tiers = (replace(first, capacity_bytes=capacities), *demand.hierarchy.tiers[1:])
    return np.asarray(demand.measure(replace(demand.hierarchy, tiers=tiers)).ttft_s)
