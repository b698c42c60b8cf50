"""What an assumed workload and a log have in common: running requests, and the measures of a hierarchy."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cachecliff.closed_form.retrieval import Hierarchy, effective_tier
from cachecliff.closed_form.scenario import Scenario
from cachecliff.errors import InputError
from cachecliff.models.architecture import Numbers
from cachecliff.serving.server import Server


@dataclass(frozen=True)
class Outcomes:
    """The outcome of a hierarchy, or of each point of a sweep.

    Shares are of prompt tokens. A TTFT is infinite when the load cannot be sustained.
    """

    held_shares: tuple[Numbers, ...]
    """Cached down to each depth, HBM first. The last is the effective reuse."""
    reused_share: Numbers
    """Cached, and not faster to recompute."""
    service_s: Numbers
    """Mean TTFT with no waiting."""
    ttft_s: Numbers
    max_requests_per_s: Numbers
    ttft_p99_s: float | None = None

    @property
    def reuse(self) -> Numbers:
        return self.held_shares[-1]


@dataclass(frozen=True)
class Running:
    """The requests that hold HBM while they decode, over all the ranks of one replica."""

    requests: float
    max_requests: int
    request_bytes: float
    room_bytes: float
    free_bytes: float
    """Left for cached prefixes. Nothing is, while a request waits for room."""
    decode_s_per_token: float
    """A rank's time for one output token when the batch is as large as fits."""


def running_requests(
    server: Server,
    memory_share: float,
    prompt_tokens: float,
    output_tokens: float,
    batch: float = 1.0,
    requests_per_s: float = 0.0,
    best_prefill_s: float = 0.0,
) -> Running:
    """A closed batch runs whole if it fits. Arrivals follow Little's law, with one more request in prefill.

    Prefill is taken at the workload's full reuse, so that the share of HBM does not depend on the tiers.
    """
    room = server.kv_room_bytes(prompt_tokens + output_tokens, memory_share)
    each = float(server.storage.running_bytes(prompt_tokens + output_tokens))
    most, ranks = math.floor(room / each), server.dp
    batch, requests_per_s = batch / ranks, requests_per_s / ranks

    def step_s(requests: Numbers) -> Numbers:
        return server.decode(requests, prompt_tokens + output_tokens / 2).total_s

    if requests_per_s:
        decode_share = 1 - requests_per_s * best_prefill_s
        low, high = 0.0, float(most)
        for _ in range(5):
            tried = np.linspace(low, high, 257)
            keeps_up = requests_per_s * output_tokens * step_s(tried[1:-1]) <= tried[1:-1] * decode_share
            first = np.append(keeps_up, True).argmax()
            low, high = float(tried[first]), float(tried[first + 1])
        batch = high + 1
    free = max(0.0, room - batch * each)
    return Running(
        ranks * min(batch, most), ranks * most, each, ranks * room, ranks * free, float(step_s(most)) / most
    )


def hierarchy_of(scenario: Scenario, server: Server, running: Running) -> Hierarchy:
    if scenario.replicas > 1 and any(tier.shared for tier in scenario.tiers):
        raise InputError(
            "`size` gives each replica its own tiers. For a tier that they share, run `cachecliff simulate`."
        )
    gpu_cache = running.free_bytes if scenario.gpu_cache_bytes is None else scenario.gpu_cache_bytes
    tiers = tuple(effective_tier(server, tier) for tier in scenario.tiers)
    return Hierarchy(float(gpu_cache), tiers, scenario.placement, server.storage.tier_copies)


class Demand(Protocol):
    """Traffic that can say how any hierarchy would serve it."""

    scenario: Scenario
    server: Server
    running: Running
    hierarchy: Hierarchy
    """The scenario's own."""
    workload_reuse: float
    """γ: the reuse with no limit on capacity."""
    working_set_bytes: float
    output_tokens: float
    requests_per_s: float | None

    def measure(self, hierarchy: Hierarchy) -> Outcomes: ...
