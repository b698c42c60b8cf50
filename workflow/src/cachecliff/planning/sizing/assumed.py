"""An assumed workload, answered by the talk's closed form."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from cachecliff.closed_form.assumptions import MAX_CONCURRENCY
from cachecliff.closed_form.retrieval import Hierarchy
from cachecliff.closed_form.working_sets import WorkingSets
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.planning.figures import Figures
from cachecliff.planning.sizing.least_cost import Sizes, round_steps
from cachecliff.planning.sizing.options import Collapse, ConcurrencyPoint, Outcome, ReusePoint, TierTarget
from cachecliff.planning.sizing.sizer import COLLAPSED_SHARE, HOLDS_SHARE, Sizer
from cachecliff.simulator import Deployment, Workload
from cachecliff.simulator.assumed import assumed_workload
from cachecliff.simulator.scenario import Scenario
from cachecliff.units import round_up


def outcome_of(sets: WorkingSets, hierarchy: Hierarchy) -> Outcome:
    measured = sets.measure(hierarchy)
    sustainable = bool(np.isfinite(measured.ttft_s))
    return Outcome(
        reuse=float(measured.reuse),
        hit_shares=tuple(float(held - above) for above, held in pairwise((0.0, *measured.held_shares))),
        recomputed_share=max(0.0, round(float(measured.reuse - measured.reused_share), 12)),
        sustainable=sustainable,
        ttft_s=float(measured.ttft_s) if sustainable else None,
        ttft_p99_s=None,
        unqueued_ttft_s=float(measured.service_s),
        max_requests_per_s=float(measured.max_requests_per_s),
        max_output_tokens_per_s=float(measured.max_requests_per_s) * sets.output_tokens,
    )


class WorkloadSizer(Sizer):
    evidence = Evidence.SYNTHETIC
    """Nothing was counted or published, so an assumed workload supports no claim."""

    def __init__(self, scenario: Scenario, deployment: Deployment) -> None:
        if deployment.ttl_s or deployment.replicas > 1 or scenario.target.ttft_p99_s:
            raise InputError(
                "a ttl, replicas and a p99 target need a request log. Give one with --trace, or leave them out."
            )
        if (
            deployment.prefill_replicas
            or deployment.draft_tokens
            or deployment.gpu_blocks
            or deployment.step_time
        ):
            raise InputError(
                "the closed form has no prefill pool, speculation, --gpu-blocks or step times of your own. Give a "
                "request log with --trace, or run `cachecliff simulate`."
            )
        super().__init__(scenario, deployment)
        self.sets = sets = WorkingSets(scenario, self.server)
        self.running, self.workload_reuse = sets.running, sets.workload_reuse
        self.requests_per_s = sets.requests_per_s
        self.working_set_bytes = {
            "system_prompts": round(sets.system_bytes),
            "sessions": round(sets.session_bytes),
        }
        copies = max(self.server.storage.hbm_copies, self.server.storage.tier_copies)
        self.everything_bytes = round_up(math.ceil(sets.working_set_bytes * copies) + 1)
        self._figures = cache(lambda sizes: Figures.of(self.run(sizes)))
        self._at_concurrency = cache(sets.at_concurrency)
        self._under = {
            bound: WorkingSets(scenario.model_copy(update={"bound": bound}), self.server)
            for bound in ("random", "oracle")
        }

    @cached_property
    def workload(self) -> Workload | None:  # type: ignore[override]
        with suppress(InputError):
            return assumed_workload(self.sets.workload, self.server)
        return None

    def outcome(self, sizes: Sizes, with_throughput: bool = True) -> Outcome:
        return outcome_of(self.sets, self.hierarchy(sizes))

    def simulated(self, sizes: Sizes) -> Figures | None:
        return self._figures(sizes) if self.workload else None

    def _confirmed(self, sizes: Sizes, target: TierTarget) -> bool:
        return not target.timed or (seen := self.simulated(sizes)) is None or target.met_by(seen)

    def _is_timely(self, sizes: Sizes, target: TierTarget) -> bool:
        in_closed_form = (self.outcome(sizes).ttft_s or math.inf) <= (target.ttft_s or math.inf)
        return in_closed_form and (not self.simulates or self._confirmed(sizes, target))

    def ways(self, target: TierTarget) -> list[Sizes]:
        """If a simulation does not bear the closed form out, every size must pass both from then on."""
        ways = super().ways(target)
        self.simulates = not all(self._confirmed(sizes, target) for sizes in ways)
        return super().ways(target) if self.simulates else ways

    def reuse_at(self, cache_bytes: int) -> ReusePoint:
        flat = Hierarchy(float(cache_bytes * self.server.kv_copies), (), "copy")
        random, oracle = (float(sets.measure(flat).reuse) for sets in self._under.values())
        return ReusePoint(cache_bytes, random, oracle, None)

    def _busier(self, sizes: Sizes, concurrency: int) -> ConcurrencyPoint:
        sets = self._at_concurrency(concurrency)
        free = sets.hierarchy.gpu_cache_bytes if sizes[0] == self.given[0] else sizes[0]
        outcome = outcome_of(sets, replace(self.hierarchy(sizes), gpu_cache_bytes=free))
        return ConcurrencyPoint(concurrency, outcome.reuse, outcome.ttft_s)

    def _collapse(self, sizes: Sizes) -> Collapse | None:
        if not (self.sets.concurrency and self.workload_reuse):
            return None

        def first_below(share: float) -> int | None:
            def lost(concurrency: int) -> bool:
                return self._busier(sizes, concurrency).reuse < share * self.workload_reuse

            top = next((4**n for n in range(15) if lost(min(4**n, MAX_CONCURRENCY))), None)
            return top and bisect_left(range(top), True, top // 4 + 1, key=lost)

        dips_at = first_below(HOLDS_SHARE)
        return Collapse("conversations", dips_at and dips_at - 1, first_below(COLLAPSED_SHARE))

    def concurrency_curve(self, sizes: Sizes) -> tuple[ConcurrencyPoint, ...]:
        if not (collapse := self.collapse(sizes)):
            return ()
        top = 2 * max(collapse.collapses_at or 0, self.sets.concurrency)
        steps = round_steps(min(self.sets.concurrency, top / 100), top, (1, 2, 3, 4, 6, 8))
        return tuple(self._busier(sizes, step) for step in steps)

    def _unqueued_ttft_s(self, depth: int, capacity_bytes: int, delivered_bytes_per_s: float | None) -> float:
        rate = delivered_bytes_per_s or self.sets.hierarchy.tiers[depth - 1].delivered_bytes_per_s
        changed = self.sets.hierarchy.down_to(
            depth, capacity_bytes=capacity_bytes, delivered_bytes_per_s=rate
        )
        return float(self.sets.measure(changed).service_s)

    def variants(self, sizes: Sizes) -> Iterator[tuple[dict[str, Any], Outcome]]:
        hierarchy, bound = self.hierarchy(sizes), "oracle" if self.scenario.bound == "random" else "random"
        yield {"bound": bound}, outcome_of(self._under[bound], hierarchy)
        placed = replace(hierarchy, placement="add" if hierarchy.placement == "copy" else "copy")
        yield {"placement": placed.placement}, outcome_of(self.sets, placed)
