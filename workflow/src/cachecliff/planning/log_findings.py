"""What only a log can say: the exact curve against the bounds, the tail, expiry and routing."""

import math
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
from humanfriendly import format_timespan

from cachecliff.planning.answer import Collapse, LogFacts, Percentiles, ReusePoint, Variant
from cachecliff.planning.findings import (
    COLLAPSED_SHARE,
    HOLDS_SHARE,
    Findings,
    curve_capacities,
    placement_variant,
)
from cachecliff.planning.search import first_true, outcome_of
from cachecliff.reuse.controls import order_in_words
from cachecliff.serving.analytic.log_demand import Floats, LogDemand, has_clock
from cachecliff.serving.analytic.working_sets import effective_reuse
from cachecliff.units import show_bytes, show_number

BAND_TOLERANCE = 0.005
EXAMPLE_TTLS_S = (60.0, 300.0)
EXAMPLE_REPLICAS = 4


def _point(demand: LogDemand, capacity_bytes: int) -> ReusePoint:
    random, oracle = (
        float(effective_reuse(bound, demand.workload_reuse, capacity_bytes, demand.working_set_bytes))
        for bound in ("random", "oracle")
    )
    return ReusePoint(capacity_bytes, random, oracle, demand.reuse_at(capacity_bytes))


def _band(curve: tuple[ReusePoint, ...]) -> str:
    def span(points: list[ReusePoint]) -> str:
        return (
            f"at sizes from {show_bytes(points[0].capacity_bytes)} to {show_bytes(points[-1].capacity_bytes)}"
        )

    words = []
    if above := [point for point in curve if (point.exact or 0) > point.oracle + BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band above the oracle bound {span(above)}: the bounds take every "
            "block to be equally likely to return, and here recent blocks return more often."
        )
    if below := [point for point in curve if (point.exact or 0) < point.random - BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band below the random bound {span(below)}: LRU evicts blocks "
            "before they return, as in a cyclic scan."
        )
    return " ".join(words) or "The log's exact curve stays between the two bounds."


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


def _variants(demand: LogDemand) -> tuple[Variant, ...]:
    scenario = demand.scenario
    changes: dict[str, dict[str, Any]] = {}
    if scenario.ttl_s:
        changes["no time-to-live"] = {"ttl_s": None}
    elif has_clock(demand.trace):
        changes |= {
            f"a time-to-live of {format_timespan(ttl_s)}": {"ttl_s": ttl_s} for ttl_s in EXAMPLE_TTLS_S
        }
    replicas = scenario.replicas if scenario.replicas > 1 else EXAMPLE_REPLICAS
    for routing in ("round-robin", "prefix-affinity"):
        if (replicas, routing) != (scenario.replicas, scenario.routing):
            changes[f"{replicas} replicas, {routing}"] = {"replicas": replicas, "routing": routing}
    variants = [placement_variant(demand)]
    for label, change in changes.items():
        other = LogDemand(scenario.model_copy(update=change), demand.server, demand.trace)
        variants.append(Variant(label, outcome_of(other, other.hierarchy)))
    return tuple(variants)


def _percentiles(seconds: Floats) -> Percentiles:
    return Percentiles(*np.percentile(seconds, [50, 95, 99]).tolist())


def _notes(demand: LogDemand) -> tuple[str, ...]:
    trace, model, oversized = demand.trace, demand.server.model, demand.oversized_requests
    notes = {
        "The replay has no usable times, so it has no arrival rate and no waiting.": not has_clock(trace),
        "The log has no output lengths, so decoding takes no time or memory.": trace.output_tokens is None,
        f"{oversized:,} requests would not fit in HBM even alone. They are timed as if they did.": oversized,
        "With window or recurrent layers, an engine can resume only where it kept their state, "
        "so it may reuse less than is counted here.": model.window_layers or model.state_bytes,
        "The log takes the place of the scenario's workload.": demand.scenario.workload,
    }
    return (*trace.assumptions, order_in_words(trace), *(note for note, holds in notes.items() if holds))


def log_findings(demand: LogDemand) -> Findings:
    trace, scenario, hierarchy = demand.trace, demand.scenario, demand.hierarchy
    curve = tuple(_point(demand, size) for size in curve_capacities(demand.working_set_bytes))
    reach_bytes = round(float(hierarchy.reach_bytes(demand.server.kv_copies)[-1]))
    held = [round(float(np.sum(prefix.tokens))) for prefix in demand.held(hierarchy)]
    unqueued_s, ttft_s = demand.request_times_s(hierarchy)
    parts = [
        f"{trace.requests:,} requests from a log",
        demand.requests_per_s and f"{show_number(demand.requests_per_s)} requests/s",
        f"a mean of {trace.prompt_tokens.mean():,.0f} tokens in and {demand.output_tokens:,.0f} out",
        scenario.replicas > 1 and f"over {scenario.replicas} replicas by {scenario.routing}",
        scenario.ttl_s and f"a time-to-live of {format_timespan(scenario.ttl_s)}",
    ]
    return Findings(
        load=", ".join(part for part in parts if isinstance(part, str)),
        working_set_bytes={"distinct_blocks": round(demand.working_set_bytes)},
        bounds=_point(demand, reach_bytes),
        reuse_curve=curve,
        collapse=_collapse(demand, reach_bytes),
        variants=_variants(demand),
        evidence=trace.evidence,
        notes=_notes(demand),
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
            band=_band(curve),
        ),
    )
