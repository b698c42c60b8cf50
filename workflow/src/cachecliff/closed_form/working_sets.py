"""Stages 2 and 3 for an assumed workload: two working sets, and the reuse that a capacity lets through."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cachecliff.closed_form.assumptions import Assumptions
from cachecliff.closed_form.retrieval import Hierarchy, Prefix, effective_tier, serve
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
    decode_s_per_token: float = 0.0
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


def effective_reuse(bound: str, reuse: float, capacity_bytes: Numbers, working_set_bytes: float) -> Numbers:
    """The talk's bounds: random is γ · min(1, S/W), and oracle is min(γ, S/W)."""
    fits = np.minimum(1.0, capacity_bytes / working_set_bytes) if working_set_bytes else 1.0
    return reuse * fits if bound == "random" else np.minimum(reuse, fits)


class WorkingSets:
    """A request finds its whole conversation, or else its system prompt, or else nothing.

    Conversations need the bandwidth, so they take the fastest memory and system prompts get what is left.
    """

    def __init__(self, scenario: Assumptions, server: Server) -> None:
        if (workload := scenario.workload) is None:
            raise InputError("the scenario has no `workload`. Add one, or give a request log with --trace.")
        self.scenario, self.workload, self.server = scenario, workload, server
        self.requests_per_s, self.output_tokens = workload.requests_per_s, float(workload.output_tokens)
        self._prompt = float(workload.prompt_tokens)
        system, session = workload.system_prompt, workload.session
        storage, system_tokens = server.storage, float(system.tokens if system else 0)
        self._system_tokens = storage.hit(system_tokens)
        self._session_tokens = storage.hit(system_tokens + (session.tokens if session else 0))
        self._system_reuse, self._session_reuse = (part.reuse if part else 0.0 for part in (system, session))
        self.concurrency = (session.concurrency or workload.batch or 0) if session else 0

        prompts = max(1.0, (self.requests_per_s or 0) * (system.window_s or 0)) if system else 0.0
        self.system_bytes = float(
            (system and system.working_set_bytes) or prompts * storage.cached_bytes(self._system_tokens)
        )
        self.session_bytes = float(
            (session and session.working_set_bytes)
            or self.concurrency * storage.cached_bytes(self._session_tokens)
        )
        self.working_set_bytes = self.system_bytes + self.session_bytes

        chances = (self._session_reuse, (1 - self._session_reuse) * self._system_reuse)
        cached = np.array([self._session_tokens, self._system_tokens, 0], float)
        weights = np.array([*chances, 1 - sum(chances)])
        self.workload_reuse = float(weights @ cached) / self._prompt
        self._prefixes = [Prefix.of(server, self._prompt, float(tokens)) for tokens in cached]
        self.running = running_requests(
            server,
            scenario.gpu_memory_share,
            self._prompt,
            self.output_tokens,
            batch=workload.batch or 1,
            requests_per_s=self.requests_per_s or 0.0,
            best_prefill_s=float(weights @ [prefix.prefill_s for prefix in self._prefixes]),
        )
        free = self.running.free_bytes if scenario.gpu_cache_bytes is None else scenario.gpu_cache_bytes
        tiers = tuple(effective_tier(server, tier) for tier in scenario.tiers)
        self.hierarchy = Hierarchy(float(free), tiers, scenario.placement, storage.tier_copies)

    def at_concurrency(self, concurrency: int) -> "WorkingSets":
        """With this many live conversations. A closed batch grows in step with them."""
        workload, session, scale = self.workload, self.workload.session, concurrency / self.concurrency
        assert session is not None
        session = session.model_copy(
            update={"concurrency": concurrency, "working_set_bytes": self.session_bytes * scale}
        )
        batch = workload.batch and max(1, round(workload.batch * scale))
        workload = workload.model_copy(update={"session": session, "batch": batch})
        return WorkingSets(self.scenario.model_copy(update={"workload": workload}), self.server)

    def _hit_chances(self, reach_bytes: list[Numbers]) -> tuple[list[Numbers], list[Numbers]]:
        """The chance that the conversation is held down to each depth, and that only the system prompt is."""
        bound = self.scenario.bound
        taken = self.session_bytes * (self._session_reuse if bound == "oracle" else 1)
        session = [
            effective_reuse(bound, self._session_reuse, size, self.session_bytes) for size in reach_bytes
        ]
        left = [np.maximum(size - taken, 0) for size in reach_bytes]
        system = [effective_reuse(bound, self._system_reuse, size, self.system_bytes) for size in left]
        return session, [(1 - session[-1]) * chance for chance in system]

    def measure(self, hierarchy: Hierarchy) -> Outcomes:
        """Capacities and bandwidths may be arrays, for a sweep."""
        server, depths = self.server, range(len(hierarchy.tiers) + 1)
        session, system = self._hit_chances(hierarchy.reach_bytes(server.kv_copies))
        *prefixes, nothing = self._prefixes
        cases = [(1 - session[-1] - system[-1], serve([nothing], []))]
        for prefix, chances in zip(prefixes, (session, system), strict=True):
            for depth, (above, chance) in enumerate(pairwise([0.0, *chances])):
                held = [prefix if other >= depth else nothing for other in depths]
                cases.append((chance - above, serve(held, hierarchy.tiers)))
        mean_s = sum(chance * case.seconds for chance, case in cases)
        square_s = sum(chance * case.seconds**2 for chance, case in cases)
        ttft_s, most_per_s = (
            self._in_a_batch(mean_s) if self.workload.batch else self._arriving(mean_s, square_s)
        )
        return Outcomes(
            held_shares=tuple(
                (whole * self._session_tokens + part * self._system_tokens) / self._prompt
                for whole, part in zip(session, system, strict=True)
            ),
            reused_share=sum(chance * case.reused_tokens for chance, case in cases) / self._prompt,
            service_s=mean_s,
            ttft_s=ttft_s,
            max_requests_per_s=most_per_s,
        )

    def _in_a_batch(self, service_s: Numbers) -> tuple[Numbers, Numbers]:
        """A rank's prefills run in a row. A batch too large for HBM runs in waves, each decoding before the next."""
        batch = self.workload.batch or 1
        waves = math.ceil(batch / self.running.max_requests)
        each = math.ceil(batch / self.server.dp)
        step = self.server.decode(each / waves, self._prompt + self.output_tokens / 2)
        wave_s = self.output_tokens * step.total_s
        ttft_s = each * service_s + (waves - 1) * wave_s
        return ttft_s, batch / (ttft_s + wave_s)

    def _arriving(self, service_s: Numbers, square_s: Numbers) -> tuple[Numbers, Numbers]:
        """Poisson arrivals queue for prefill (Pollaczek–Khinchine), and decoding gets the rest."""
        rate = (self.requests_per_s or 0.0) / self.server.dp
        most_per_s = 1 / (service_s + self.output_tokens * self.running.decode_s_per_token)
        wait_s = rate * square_s / (2 * np.maximum(1 - rate * service_s, 1e-300))
        return np.where(rate < most_per_s, service_s + wait_s, np.inf), most_per_s * self.server.dp
