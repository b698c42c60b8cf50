"""Size a memory hierarchy for a scenario's assumed workload, or for a request log."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.hardware.specs import Tier
from cachecliff.planning.answer import Goal, LogFacts, Sizing
from cachecliff.planning.findings import assumed_findings
from cachecliff.planning.search import capacity_bandwidth_map, outcome_of, size_tier
from cachecliff.serving.analytic.demand import Demand
from cachecliff.serving.analytic.request import Validation
from cachecliff.serving.analytic.retrieval import level_of
from cachecliff.serving.analytic.working_sets import AssumedDemand
from cachecliff.serving.scenario import Scenario
from cachecliff.units import show_bytes

if TYPE_CHECKING:
    from cachecliff.serving.analytic.log_demand import LogDemand
    from cachecliff.traces import Trace

DEFAULT_TARGET_SHARE = 0.95


def with_default_tiers(scenario: Scenario) -> Scenario:
    if scenario.tiers:
        return scenario
    sizes = {"ddr": f"{256 * scenario.tp} GB", "storage": "16 TB"}
    tiers = tuple(Tier.parse({"kind": kind, "capacity": size}, "") for kind, size in sizes.items())
    return scenario.model_copy(update={"tiers": tiers})


def demand_of(scenario: Scenario, trace: "Trace | None" = None) -> Demand:
    scenario = with_default_tiers(scenario)
    if trace is not None:
        from cachecliff.serving.analytic.log_demand import LogDemand
        from cachecliff.traces import Trace

        if not isinstance(trace, Trace):
            raise InputError("size takes a Trace. Read the log first: size(scenario, read_trace(path)).")
        return LogDemand(scenario, scenario.server(), trace)
    if scenario.ttl_s or scenario.replicas > 1 or scenario.target.ttft_p99_s:
        raise InputError(
            "a ttl, replicas and a p99 target need a request log. Give one with --trace, or leave them out."
        )
    return AssumedDemand(scenario, scenario.server())


def _hierarchy_notes(scenario: Scenario, demand: Demand) -> list[str]:
    notes = []
    if not scenario.tiers:
        tiers = " and ".join(
            f"{show_bytes(t.capacity_bytes)} of {t.kind}" for t in with_default_tiers(scenario).tiers
        )
        notes.append(
            f"No tiers were given, so this takes {tiers}. Give your own with --tier or in a scenario."
        )
    rates = [float(level.delivered_bytes_per_s) for level in demand.hierarchy.levels]
    if rates != sorted(rates, reverse=True):
        notes.append(
            "A tier is faster than one above it, and is held to that one's rate. List the fastest first."
        )
    if (scenario.gpu_cache_bytes or 0) > demand.running.room_bytes:
        room = show_bytes(demand.running.room_bytes)
        notes.append(f"The GPU cache given is more than the {room} left after the weights.")
    return notes


def _name_of(log: LogFacts | None) -> str:
    if not (log and log.files):
        return "scenario"
    first, others = Path(log.files[0]["name"]).name, len(log.files) - 1
    return f"{first} and {others:,} more" if others else first


def size_demand(scenario: Scenario, demand: Demand) -> Sizing:
    if isinstance(demand, AssumedDemand):
        found, longest_prompt_tokens = assumed_findings(demand), demand.workload.prompt_tokens
    else:
        from cachecliff.planning.log_findings import log_findings

        logged = cast("LogDemand", demand)
        found, longest_prompt_tokens = log_findings(logged), int(logged.trace.prompt_tokens.max())
    target = scenario.target
    given = any(value is not None for value in target.model_dump().values())
    hierarchy, running = demand.hierarchy, demand.running
    unlimited = outcome_of(demand, hierarchy.down_to(1, capacity_bytes=np.inf))
    reuse = target.reuse if given else DEFAULT_TARGET_SHARE * (unlimited.reuse - unlimited.recomputed_share)
    goal = Goal(reuse, target.ttft_s, target.ttft_p99_s, given)
    tiers = [None, *with_default_tiers(scenario).tiers]
    return Sizing(
        name=scenario.name or _name_of(found.log),
        server=demand.server.title,
        load=found.load,
        placement=hierarchy.placement,
        requests_per_s=demand.requests_per_s,
        weight_bytes=demand.server.weight_bytes,
        running_requests=running.requests,
        max_running_requests=running.max_requests,
        running_bytes=round(running.requests * running.request_bytes),
        workload_reuse=demand.workload_reuse,
        working_set_bytes=found.working_set_bytes,
        target=goal,
        outcome=outcome_of(demand, hierarchy),
        gpu_only=outcome_of(demand, hierarchy.down_to(0)),
        unlimited=unlimited,
        bounds=found.bounds,
        tiers=tuple(size_tier(demand, goal, depth, tier) for depth, tier in enumerate(tiers)),
        collapse=found.collapse,
        variants=found.variants,
        log=found.log,
        recommendation="",
        reuse_evidence=found.evidence,
        time_evidence=weakest([found.evidence, Evidence.REPORTED]),
        validation=Validation.of(demand.server, longest_prompt_tokens),
        notes=(*found.notes, *_hierarchy_notes(scenario, demand)),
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
    first = level_of(demand.server, with_default_tiers(scenario).tiers[0], bandwidths)
    levels = (replace(first, capacity_bytes=capacities), *demand.hierarchy.levels[1:])
    return np.asarray(demand.measure(replace(demand.hierarchy, levels=levels)).ttft_s)
