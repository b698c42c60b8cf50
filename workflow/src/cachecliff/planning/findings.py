"""The part of a sizing that depends on where its reuse comes from, and that part for an assumed workload."""

from dataclasses import dataclass

import numpy as np

from cachecliff.closed_form.retrieval import Hierarchy
from cachecliff.closed_form.scenario import MAX_CONCURRENCY
from cachecliff.closed_form.working_sets import AssumedDemand
from cachecliff.evidence import Evidence
from cachecliff.planning.answer import Collapse, ConcurrencyPoint, LogFacts, ReusePoint
from cachecliff.planning.search import first_true, outcome_of, round_steps

HOLDS_SHARE, COLLAPSED_SHARE = 0.99, 0.5


@dataclass(frozen=True)
class Findings:
    working_set_bytes: dict[str, int]
    bounds: ReusePoint
    reuse_curve: tuple[ReusePoint, ...]
    collapse: Collapse | None
    evidence: Evidence
    concurrency_curve: tuple[ConcurrencyPoint, ...] = ()
    log: LogFacts | None = None


def curve_capacities(working_set_bytes: float) -> list[int]:
    top = max(working_set_bytes, 1e6)
    return [round(size) for size in top * 2 ** (np.arange(-36, 5) / 4)]


def _concurrency(demand: AssumedDemand) -> tuple[Collapse | None, tuple[ConcurrencyPoint, ...]]:
    if not demand.concurrency or not demand.workload_reuse:
        return None, ()

    def point(concurrency: int) -> ConcurrencyPoint:
        busier = demand.at_concurrency(concurrency)
        outcome = outcome_of(busier, busier.hierarchy)
        return ConcurrencyPoint(concurrency, outcome.reuse, outcome.ttft_s)

    def first_below(share: float) -> int | None:
        return first_true(lambda n: n > 0 and point(n).reuse < share * demand.workload_reuse, MAX_CONCURRENCY)

    dips_at, collapses_at = first_below(HOLDS_SHARE), first_below(COLLAPSED_SHARE)
    top = 2 * max(collapses_at or 0, demand.concurrency)
    steps = round_steps(min(demand.concurrency, top / 100), top, (1, 2, 3, 4, 6, 8))
    return Collapse("conversations", dips_at and dips_at - 1, collapses_at), tuple(map(point, steps))


def assumed_findings(demand: AssumedDemand) -> Findings:
    scenario, server = demand.scenario, demand.server
    under = {b: AssumedDemand(scenario.model_copy(update={"bound": b}), server) for b in ("random", "oracle")}

    def point(capacity_bytes: int) -> ReusePoint:
        flat = Hierarchy(float(capacity_bytes * server.kv_copies), (), "copy")
        random, oracle = (float(one.measure(flat).reuse) for one in under.values())
        return ReusePoint(capacity_bytes, random, oracle, None)

    collapse, by_concurrency = _concurrency(demand)
    return Findings(
        working_set_bytes={
            "system_prompts": round(demand.system_bytes),
            "sessions": round(demand.session_bytes),
        },
        bounds=point(round(float(demand.hierarchy.reach_bytes(server.kv_copies)[-1]))),
        reuse_curve=tuple(map(point, curve_capacities(demand.working_set_bytes))),
        collapse=collapse,
        # Nothing was counted or published: an assumed workload supports no claim.
        evidence=Evidence.SYNTHETIC,
        concurrency_curve=by_concurrency,
    )
