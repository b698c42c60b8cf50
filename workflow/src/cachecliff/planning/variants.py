"""The scenario with one thing changed: its bound, its placement, a time-to-live, or its replicas."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cachecliff.closed_form.demand import Demand
from cachecliff.planning.answer import Outcome
from cachecliff.planning.search import outcome_of
from cachecliff.planning.sizing import demand_of, trace_of

EXAMPLE_TTLS_S = (60.0, 300.0)
EXAMPLE_REPLICAS = 4


def variants_of(demand: Demand) -> Iterator[tuple[dict[str, Any], Outcome]]:
    """The scenario's keys that change, and the outcome. For a log, each change replays it again."""
    scenario, trace = demand.scenario, trace_of(demand)

    def changed(**keys: Any) -> tuple[dict[str, Any], Outcome]:
        other = demand_of(scenario.model_copy(update=keys), trace)
        return keys, outcome_of(other, other.hierarchy)

    if trace is None:
        yield changed(bound="oracle" if scenario.bound == "random" else "random")
    placed = replace(demand.hierarchy, placement="add" if scenario.placement == "copy" else "copy")
    yield {"placement": placed.placement}, outcome_of(demand, placed)
    if trace is None:
        return
    if demand.requests_per_s:
        yield from (changed(ttl_s=ttl_s) for ttl_s in ([None] if scenario.ttl_s else EXAMPLE_TTLS_S))
    replicas = scenario.replicas if scenario.replicas > 1 else EXAMPLE_REPLICAS
    for routing in ("round-robin", "prefix-affinity"):
        if (replicas, routing) != (scenario.replicas, scenario.routing):
            yield changed(replicas=replicas, routing=routing)
