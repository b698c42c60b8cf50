"""Stages 2 and 3 for a log: the reuse is counted, and its own requests arrive at their own times."""

from itertools import pairwise

import numpy as np

from cachecliff.closed_form.checkpoints import Checkpoints
from cachecliff.closed_form.demand import Outcomes, hierarchy_of, running_requests
from cachecliff.closed_form.replay import replay
from cachecliff.closed_form.retrieval import Hierarchy, Prefix, serve
from cachecliff.closed_form.scenario import Scenario
from cachecliff.errors import InputError
from cachecliff.serving.server import Server
from cachecliff.serving.step_time import Floats
from cachecliff.simulator.workload import starts_together
from cachecliff.traces import Trace

RECENT_CAPACITIES = 4


def has_clock(trace: Trace) -> bool:
    """Whether the requests have times that advance in the order of the replay."""
    times = trace.times_ns
    return times is not None and bool(times[-1] > times[0]) and bool(np.all(np.diff(times) >= 0))


class LogDemand:
    """Each replica has the whole hierarchy to itself, and every tier evicts the least recently used block.

    A replica's data-parallel ranks divide its tiers evenly, and are routed to as if they were replicas.
    """

    def __init__(self, scenario: Scenario, server: Server, trace: Trace) -> None:
        if scenario.ttl_s and not has_clock(trace):
            raise InputError(
                "a time-to-live needs a log with times, replayed in time order. Leave out the ttl."
            )
        if not trace.prompt_tokens.any():
            raise InputError("every prompt in the log is empty, so there is nothing to size.")
        self.scenario, self.server, self.trace = scenario, server, trace
        self.replay = replay(trace, scenario.replicas * server.dp, scenario.routing, scenario.ttl_s)
        self._recent: dict[float, Prefix] = {}
        order = self.replay.requests
        self._prompts = np.maximum(trace.prompt_tokens[order], 1).astype(float)
        self._total_tokens = int(trace.prompt_tokens.sum())
        self._outputs = (
            np.zeros(len(order)) if trace.output_tokens is None else trace.output_tokens[order] * 1.0
        )
        times_s = trace.spread_times_s if has_clock(trace) and not starts_together(trace) else None
        self._times_s = None if times_s is None else times_s[order]
        self._duration_s = 0.0 if self._times_s is None else float(self._times_s.max())

        storage = server.storage
        self._checkpoints = Checkpoints.of(trace, self.replay, storage) if storage.checkpoints else None
        # An ideal engine keeps one window or state for a prompt, so a token's share of it is the log's mean.
        token_bytes = float(np.sum(storage.cached_bytes(self._prompts)) / self._prompts.sum())
        self.block_bytes = token_bytes * trace.block_tokens
        self.working_set_bytes = server.dp * (
            self._checkpoints.replay(np.inf)[1]
            if self._checkpoints
            else self.replay.distinct_blocks * self.block_bytes
        )
        reachable = self._held_tokens(np.inf)
        self.workload_reuse = float(reachable.sum()) / self._total_tokens
        self.output_tokens = float(self._outputs.mean())
        self.requests_per_s = trace.requests / self._duration_s if self._duration_s else None
        self.running = running_requests(
            server,
            scenario.gpu_memory_share,
            # A request with a long reply is in the decoding batch for longer.
            float(np.average(self._prompts, weights=self._outputs + 1)),
            self.output_tokens,
            requests_per_s=(self.requests_per_s or 0.0) / scenario.replicas,
            best_prefill_s=float(np.mean(server.prefill(self._prompts, reachable).total_s)),
        )
        self.hierarchy = hierarchy_of(scenario, server, self.running)

    @property
    def oversized_requests(self) -> int:
        """Those whose KV alone would overflow HBM."""
        needs = self.server.storage.running_bytes(self._prompts + self._outputs)
        return int(np.sum(needs > self.running.room_bytes / self.server.dp))

    def _held_tokens(self, capacity_bytes: float) -> Floats:
        capacity_bytes /= self.server.dp
        if self._checkpoints:
            return (self._checkpoints.replay(capacity_bytes)[0] * self.trace.block_tokens).astype(float)
        blocks = self.replay.held_blocks(np.floor(capacity_bytes / self.block_bytes + 1e-9))
        tokens, step = blocks * self.trace.block_tokens, self.server.storage.hit_tokens
        return (tokens // step * step).astype(float)

    def reuse_at(self, capacity_bytes: float) -> float:
        return float(self._held_tokens(capacity_bytes).sum()) / self._total_tokens

    def _prefix(self, capacity_bytes: float) -> Prefix:
        # A search asks for the same few capacities again and again.
        prefix = self._recent.pop(capacity_bytes, None) or Prefix.of(
            self.server, self._prompts, self._held_tokens(capacity_bytes)
        )
        self._recent = dict(list(self._recent.items())[-RECENT_CAPACITIES:]) | {capacity_bytes: prefix}
        return prefix

    def held(self, hierarchy: Hierarchy) -> list[Prefix]:
        """For each depth, the prefix of each request that is cached down to there."""
        held = [self._prefix(float(size)) for size in hierarchy.reach_bytes(self.server.kv_copies)]
        for depth in range(1, len(held) if self._checkpoints else 0):
            # A smaller cache can have left a checkpoint that a larger one had no need of.
            if np.any(held[depth].tokens < held[depth - 1].tokens):
                tokens = np.maximum(held[depth].tokens, held[depth - 1].tokens)
                held[depth] = Prefix.of(self.server, self._prompts, tokens)
        return held

    def _ttft_s(self, service_s: Floats) -> tuple[Floats | None, float]:
        """Prefills take turns on each rank. No TTFT if the busiest has more work than the log has time."""
        work_s = service_s + self._outputs * self.running.decode_s_per_token
        spans = [slice(start, end) for start, end in pairwise(self.replay.bounds)]
        busiest_s = max(float(work_s[span].sum()) for span in spans)
        if self._times_s is None:
            return service_s, busiest_s
        if busiest_s >= self._duration_s:
            return None, busiest_s
        ttft_s = np.empty_like(service_s)
        for span in spans:
            # Lindley's recursion: the wait is the backlog's rise since its lowest point.
            backlog_s = np.cumsum(service_s[span]) - service_s[span] - self._times_s[span]
            ttft_s[span] = backlog_s - np.minimum.accumulate(backlog_s) + service_s[span]
        return ttft_s, busiest_s

    def request_times_s(self, hierarchy: Hierarchy) -> tuple[Floats, Floats | None]:
        """Each request's TTFT without waiting, and with it."""
        service_s = np.asarray(serve(self.held(hierarchy), hierarchy.tiers).seconds)
        return service_s, self._ttft_s(service_s)[0]

    def measure(self, hierarchy: Hierarchy) -> Outcomes:
        held = self.held(hierarchy)
        service = serve(held, hierarchy.tiers)
        ttft_s, busiest_s = self._ttft_s(np.asarray(service.seconds))
        p99_s = np.inf if ttft_s is None else float(np.percentile(ttft_s, 99))
        return Outcomes(
            held_shares=tuple(float(np.sum(prefix.tokens)) / self._total_tokens for prefix in held),
            reused_share=float(np.sum(service.reused_tokens)) / self._total_tokens,
            service_s=float(np.mean(service.seconds)),
            ttft_s=np.inf if ttft_s is None else float(ttft_s.mean()),
            max_requests_per_s=self.trace.requests / busiest_s,
            ttft_p99_s=None if self._times_s is None else p99_s,
        )
