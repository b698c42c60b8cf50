"""A log. Its exact hit curve says what a cache of any size could hold, and every time comes from the simulator."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from cachecliff.closed_form.working_sets import Running, effective_reuse
from cachecliff.errors import InputError
from cachecliff.planning.figures import Figures, in_parallel
from cachecliff.planning.sizing.least_cost import Sizes
from cachecliff.planning.sizing.options import Collapse, LogFacts, Outcome, ReusePoint, TierTarget
from cachecliff.planning.sizing.sizer import COLLAPSED_SHARE, HOLDS_SHARE, Sizer
from cachecliff.reuse import engine_curve
from cachecliff.simulator import Deployment, Load, Run, Workload, simulate, starts_together, workload_of
from cachecliff.simulator.scenario import Scenario
from cachecliff.traces import Trace
from cachecliff.units import round_up

EXAMPLE_TTLS_S = (60.0, 300.0)
EXAMPLE_REPLICAS = 4
HARMLESS = 1.05
"""Looking after a tier adds a little to every step, so a TTFT within this multiple is no worse."""


class LogSizer(Sizer):
    """Unless it is `queued`, the workload sends one request at a time, and no TTFT target can be judged."""

    workload: Workload
    is_log = simulates = True

    def __init__(self, scenario: Scenario, deployment: Deployment, trace: Trace, load: Load) -> None:
        super().__init__(scenario, deployment)
        timed = (
            trace.times_ns is not None
            and trace.times_ns[-1] > trace.times_ns[0]
            and not starts_together(trace)
        )
        self.queued = queued = bool(
            timed or load != Load(requests=load.requests, output_tokens=load.output_tokens)
        )
        if trace.output_tokens is None and not (
            load.output_tokens or scenario.target.ttft_s or scenario.target.ttft_p99_s
        ):
            load = replace(load, output_tokens=1)
        self.workload = workload = workload_of(trace, load if queued else replace(load, concurrency=1))
        trace = workload.trace
        if deployment.ttl_s and not queued:
            raise InputError(
                "a time-to-live needs a log with times, replayed in time order. Leave out the ttl."
            )
        if not trace.prompt_tokens.any():
            raise InputError("every prompt in the log is empty, so there is nothing to size.")
        self.evidence, self._curve, storage = trace.evidence, engine_curve(trace), self.server.storage
        # A window or a state is counted once for each prompt, so a token's share of it is the log's mean.
        prompts = np.maximum(trace.prompt_tokens, 1).astype(float)
        token_bytes = float(np.sum(storage.cached_bytes(prompts)) / prompts.sum())
        self._block_bytes = token_bytes * trace.block_tokens / self.replicas
        self.workload_reuse = self._curve.reachable / self._curve.total
        self.working_set_bytes = {"distinct_blocks": round(trace.block_count * self._block_bytes)}
        tokens = (
            trace.block_count * trace.block_tokens * (int(workload.copies.max()) + 1)
            + workload.output_tokens.sum()
        )
        stored = token_bytes * float(tokens) * max(storage.hbm_copies, storage.tier_copies)
        # Replies' last blocks and the checkpoints of window and recurrent layers come on top.
        self.everything_bytes = round_up(math.ceil(stored * (8 if storage.checkpoints else 1.25)))
        unlimited = (deployment.tiers[0].model_copy(update={"capacity_bytes": self.everything_bytes}),)
        self.first_run = run = simulate(replace(deployment, tiers=unlimited), workload)
        if not run.served.any():
            raise InputError(
                f"{self.server.title} can serve none of these requests: each is past its context or its memory. "
                "Give --max-model-len, or a higher --tp."
            )
        self.running, self._past_context = self._running_in(run), run.past_context
        self.requests_per_s = run.requests / (np.ptp(run.arrival_s) or run.duration_s) if queued else None
        self._results = cache(lambda sizes: self._summed_up(self.run(sizes), sizes))
        self._most_per_s = cache(self._saturated)

    def _running_in(self, run: Run) -> Running:
        """By Little's law, for one replica."""
        stays_s = (run.finish_s - run.admitted_s)[run.served]
        sizes = self.server.storage.running_bytes((run.prompt_tokens + run.output_tokens)[run.served] * 1.0)
        requests = float(stays_s.sum()) / run.duration_s / self.replicas
        each = float(np.average(sizes, weights=stays_s))
        room = run.layout.depths[0].capacity_bytes * self.server.dp
        return Running(requests, math.floor(room / each), each, room, max(0.0, room - requests * each))

    def _summed_up(self, run: Run, sizes: Sizes) -> tuple[Outcome, Figures]:
        seen, shares = Figures.of(run), iter(run.hit_shares.values())
        outcome = Outcome(
            reuse=run.hit_rate,
            hit_shares=(next(shares), *(next(shares) if size else 0.0 for size in sizes[1:])),
            recomputed_share=0.0,
            sustainable=not run.overloaded,
            ttft_s=None if run.overloaded else seen.ttft_mean_s,
            ttft_p99_s=seen.ttft_p99_s if self.queued and not run.overloaded else None,
            unqueued_ttft_s=float(np.nanmean(run.first_token_s - run.admitted_s)),
            max_requests_per_s=None,
            max_output_tokens_per_s=None,
        )
        return outcome, seen

    def _saturated(self, sizes: Sizes) -> float:
        """With as many clients as HBM has room for, or a quarter of a short log."""
        trace = self.workload.trace
        clients = max(1, min(self.running.max_requests * self.replicas, trace.requests // 4))
        closed = workload_of(trace, concurrency=clients, output_tokens=self.workload.load.output_tokens)
        run = simulate(self.deployment_at(sizes), closed)
        return float(run.served.sum() / run.duration_s)

    def outcome(self, sizes: Sizes, with_throughput: bool = True) -> Outcome:
        outcome = self._results(sizes)[0]
        if not with_throughput:
            return outcome
        most = max(self._most_per_s(sizes), (self.requests_per_s or 0) * outcome.sustainable)
        outputs = float(self.workload.output_tokens.mean())
        return replace(outcome, max_requests_per_s=most, max_output_tokens_per_s=most * outputs)

    def simulated(self, sizes: Sizes) -> Figures | None:
        return self._results(sizes)[1] if self.queued else None

    def meets(self, sizes: Sizes, target: TierTarget) -> bool:
        """An engine loads whatever a tier holds. So unless a time is the target, the tiers must not slow it down."""
        if not super().meets(sizes, target):
            return False
        with_tiers, alone = (self._results(one)[0] for one in (sizes, self.down_to(0, sizes[0])))
        return target.timed or (with_tiers.ttft_s or 0) <= HARMLESS * (alone.ttft_s or math.inf)

    def _is_timely(self, sizes: Sizes, target: TierTarget) -> bool:
        return self.queued and target.met_by(self._results(sizes)[1])

    def _hit_tokens(self, cache_bytes: int) -> int:
        return self._curve.hits_at(math.floor(cache_bytes / self._block_bytes + 1e-9))

    def reuse_at(self, cache_bytes: int) -> ReusePoint:
        working_set = self.working_set_bytes["distinct_blocks"]
        random, oracle = (
            float(effective_reuse(bound, self.workload_reuse, cache_bytes, working_set))
            for bound in ("random", "oracle")
        )
        return ReusePoint(cache_bytes, random, oracle, self._hit_tokens(cache_bytes) / self._curve.total)

    def _collapse(self, sizes: Sizes) -> Collapse | None:
        """The curve is that of the log's own order, which says nothing of another load."""
        if (
            not self.workload_reuse
            or (self.queued and self.workload.clients)
            or self.workload.load.users != 1
        ):
            return None
        blocks = self.reach_bytes(sizes)[-1] / self._block_bytes
        needs = (math.ceil(share * self._curve.reachable) for share in (HOLDS_SHARE, COLLAPSED_SHARE))
        return Collapse("times this traffic", *(blocks / self._curve.capacity_for(hits) for hits in needs))

    def _unqueued_ttft_s(self, depth: int, capacity_bytes: int, delivered_bytes_per_s: float | None) -> float:
        deployment = self.deployment_at(self.down_to(depth, max(1, capacity_bytes)))
        *above, tier = deployment.tiers
        if delivered_bytes_per_s:
            tier = tier.model_copy(update={"bandwidth_bytes_per_s": delivered_bytes_per_s, "efficiency": 1.0})
        one_by_one = workload_of(self.workload.trace, concurrency=1, output_tokens=1)
        return simulate(replace(deployment, tiers=(*above, tier)), one_by_one).ttft_s.mean

    def variants(self, sizes: Sizes) -> Iterator[tuple[dict[str, Any], Outcome]]:
        now = self.deployment
        changes: list[dict[str, Any]] = [{"placement": "add" if now.placement == "copy" else "copy"}]
        changes += [{"ttl_s": ttl_s} for ttl_s in ([None] if now.ttl_s else EXAMPLE_TTLS_S) if self.queued]
        replicas = now.replicas if now.replicas > 1 else EXAMPLE_REPLICAS
        changes += [
            {"replicas": replicas, "routing": routing}
            for routing in ("round-robin", "prefix-affinity", "kv-aware")
            if (replicas, routing) != (now.replicas, now.routing)
        ]
        outcomes = in_parallel(lambda keys: self._summed_up(self.run(sizes, **keys), sizes)[0], changes)
        return zip(changes, outcomes, strict=True)

    def facts(self) -> LogFacts:
        trace, deployment = self.workload.trace, self.deployment
        held = [0, *map(self._hit_tokens, self.reach_bytes(self.given))]
        return LogFacts(
            files=trace.sources,
            requests=trace.requests,
            prompt_tokens=self._curve.total,
            block_tokens=trace.block_tokens,
            replicas=self.replicas,
            routing=deployment.routing,
            ttl_s=deployment.ttl_s,
            hit_tokens=tuple(tokens - above for above, tokens in pairwise(held)),
            queued=self.queued,
            past_context=self._past_context,
        )
