"""What only a log can say: the exact curve against the bounds, and the tail of the TTFT."""

import math
from dataclasses import asdict
from itertools import pairwise

import numpy as np

from cachecliff.closed_form.log_demand import LogDemand
from cachecliff.closed_form.working_sets import effective_reuse
from cachecliff.planning.answer import Collapse, LogFacts, Percentiles, ReusePoint
from cachecliff.planning.findings import (
    COLLAPSED_SHARE,
    HOLDS_SHARE,
    Findings,
    curve_capacities,
)
from cachecliff.planning.search import first_true
from cachecliff.serving.step_time import Floats


def _point(demand: LogDemand, capacity_bytes: int) -> ReusePoint:
    random, oracle = (
        float(effective_reuse(bound, demand.workload_reuse, capacity_bytes, demand.working_set_bytes))
        for bound in ("random", "oracle")
    )
    return ReusePoint(capacity_bytes, random, oracle, demand.reuse_at(capacity_bytes))


def _collapse(demand: LogDemand, reach_bytes: int) -> Collapse | None:
    if not demand.workload_reuse:
        return None

    def multiple(share: float) -> float:
        everything = math.ceil(demand.working_set_bytes) + 1
        needed = first_true(
            lambda size: demand.reuse_at(size) >= share * demand.workload_reuse, everything, 4
        )
        return reach_bytes / (needed or everything)

    return Collapse("times this traffic", multiple(HOLDS_SHARE), multiple(COLLAPSED_SHARE))


def _percentiles(seconds: Floats) -> Percentiles:
    return Percentiles(*np.percentile(seconds, [50, 95, 99]).tolist())


def log_findings(demand: LogDemand) -> Findings:
    trace, scenario, hierarchy = demand.trace, demand.scenario, demand.hierarchy
    curve = tuple(_point(demand, size) for size in curve_capacities(demand.working_set_bytes))
    reach_bytes = round(float(hierarchy.reach_bytes(demand.server.kv_copies)[-1]))
    held = [round(float(np.sum(prefix.tokens))) for prefix in demand.held(hierarchy)]
    unqueued_s, ttft_s = demand.request_times_s(hierarchy)
    return Findings(
        working_set_bytes={"distinct_blocks": round(demand.working_set_bytes)},
        bounds=_point(demand, reach_bytes),
        reuse_curve=curve,
        collapse=_collapse(demand, reach_bytes),
        evidence=trace.evidence,
        log=LogFacts(
            files=tuple(map(asdict, trace.sources)),
            requests=trace.requests,
            prompt_tokens=int(trace.prompt_tokens.sum()),
            block_tokens=trace.block_tokens,
            replicas=scenario.replicas,
            routing=scenario.routing,
            ttl_s=scenario.ttl_s,
            hit_tokens=tuple(tokens - above for above, tokens in pairwise([0, *held])),
            ttft=None if ttft_s is None else _percentiles(ttft_s),
            unqueued_ttft=_percentiles(unqueued_s),
        ),
    )
