"""The fleets worth simulating. The exact hit curve and the closed form rule out the rest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from cachecliff.errors import InputError
from cachecliff.models.catalog import find_model
from cachecliff.planning.fleet.candidates import BoughtTier, Exclusion, Fleet, Latency, Limits, Shape, Trial
from cachecliff.planning.fleet.offers import TierOffer, gpu_offer, tier_offer
from cachecliff.planning.fleet.question import Question
from cachecliff.reuse import NEVER, engine_distances
from cachecliff.serving.accuracy import error_of
from cachecliff.serving.server import Server, build_server, valid_tps
from cachecliff.serving.step_time import step_time_of
from cachecliff.serving.storage import NODE_GPUS
from cachecliff.simulator import Deployment, Workload, simulate
from cachecliff.simulator.layout import layout_of
from cachecliff.units import round_up

Tiers = tuple[BoughtTier, ...]
SPLITS = (1, 2, 4, 8, 16, 32, 64)
TIER_SIZES = 6
"""Each is half of the one above."""
# The closed form and the simulator differ a little, so a bound rules a fleet out only with this much to spare.
IDLE_SLACK, BOUND_SLACK = 1.05, 1.15


@dataclass(frozen=True, eq=False)
class Line:
    """Fleets of one shape, router and set of tiers. `tier_choices` ends with the largest of every tier."""

    shape: Shape
    routing: str
    tier_choices: tuple[Tiers, ...]
    replicas: range
    likely_replicas: int
    replica_cost: float
    byte_costs: tuple[float, ...]

    @property
    def smallest(self) -> Tiers:
        return self.tier_choices[0]

    @property
    def largest(self) -> Tiers:
        return self.tier_choices[-1]

    def fleet(self, replicas: int, tiers: Tiers) -> Fleet:
        bought = zip(tiers, self.byte_costs, strict=True)
        cost = sum(tier.capacity_bytes * each * (1 if tier.shared else replicas) for tier, each in bought)
        total = round(replicas * self.replica_cost + cost, 6)
        return Fleet(self.shape.gpu, self.shape.tp, self.shape.dp, replicas, self.routing, tiers, total)

    def holds(self, fleet: Fleet) -> bool:
        same_servers = fleet.routing == self.routing and fleet.shape == self.shape
        return same_servers and _kinds(fleet.tiers) == _kinds(self.largest)


def _kinds(tiers: Tiers) -> list[tuple[str, bool]]:
    return [(tier.kind, tier.shared) for tier in tiers]


class Space:
    def __init__(self, question: Question, workload: Workload) -> None:
        self.question, self.workload = question, workload
        gpus = [gpu_offer(text, question.amortise) for text in question.gpus]
        tiers = [tier_offer(text, question.amortise) for text in question.tiers]
        self.gpus = {offer.name: offer for offer in gpus}
        # Memory is never put below a disk, in whatever order the two were typed.
        tiers.sort(key=lambda offer: offer.tier.kind == "storage")
        self.tiers = {offer.tier.kind: offer for offer in tiers}
        self.model = find_model(question.model)
        self.servers = {shape: self._server(shape) for name in self.gpus for shape in self._shapes(name)}
        if not self.servers:
            raise InputError(
                f"no replica of {self.model.name} can be built from that --tp, --dp and --max-gpus. "
                f"It takes a tp of {', '.join(map(str, valid_tps(self.model)))}."
            )
        first = next(iter(self.servers.values()))
        self.routings = tuple(
            dict.fromkeys(Deployment(first, routing=name).routing for name in question.routing)
        )
        self._lengths = workload.prompt_tokens + workload.output_tokens
        self._within_context = self._lengths <= (self.model.context_tokens or np.inf)
        self.past_context = int(np.sum(~self._within_context))
        if not self._within_context.any():
            raise InputError(f"every request is past {self.model.name}'s context. Choose another model.")

    def _server(self, shape: Shape) -> Server:
        keys = self.question
        names = (keys.model, self.gpus[shape.gpu].gpu, shape.tp, keys.dtype, keys.kv_dtype, keys.calibration)
        return build_server(*names, engine=keys.engine, dp=shape.dp)

    def _shapes(self, gpu: str) -> Iterator[Shape]:
        """Up to a node, or up to twice the GPUs that the weights need. A size that was asked for is tried too."""
        question = self.question
        tps = question.tp or [tp for tp in SPLITS if tp in valid_tps(self.model)]
        dps = question.dp or (SPLITS if self.model.experts else (1,))
        weights = self._server(Shape(gpu, 1, 1)).weight_bytes / self.gpus[gpu].gpu.memory_bytes
        most = max(NODE_GPUS, 4 * weights, max(question.tp, default=1) * max(question.dp, default=1))
        return (Shape(gpu, tp, dp) for tp, dp in product(tps, dps) if tp * dp <= min(most, question.max_gpus))

    @cached_property
    def _reuse(self) -> tuple[np.ndarray, int]:
        """The tokens that each request could find cached, and the tokens of cache with which all of them do."""
        trace = self.workload.trace
        if not trace.block_count:
            return np.zeros(int(self._within_context.sum())), 0
        distances = engine_distances(trace)
        hits = np.flatnonzero(distances != NEVER)
        cached = np.diff(np.searchsorted(hits, trace.offsets)) * trace.block_tokens
        # A closed load reorders the log, so only a cache of every block is sure to be enough.
        enough = (
            trace.block_count * self.workload.load.repeat
            if self.workload.clients
            else distances[hits].max(initial=0)
        )
        return cached[self.workload.rows][self._within_context], int(enough) * trace.block_tokens

    def limits(self, shape: Shape) -> Limits:
        question, error = self.question, error_of(self.servers[shape])
        ttft, tpot = (error.ttft, error.tpot) if question.margin is None else (question.margin,) * 2
        tpot_s = question.target_tpot and question.target_tpot / (1 + tpot)
        return Limits(question.target_p99 / (1 + ttft), tpot_s, ttft, tpot)

    def _idle_prefills_s(self, server: Server) -> np.ndarray:
        prompts = np.maximum(self.workload.prompt_tokens[self._within_context], 1)
        return np.asarray(server.prefill(prompts * 1.0, self._reuse[0] * 1.0).total_s)

    def _exclusion(self, shape: Shape) -> Exclusion | None:
        server, limits, trace = self.servers[shape], self.limits(shape), self.workload.trace
        prompts, longest = (
            self.workload.prompt_tokens[self._within_context],
            self._lengths[self._within_context],
        )
        for binds, tokens in (("weights", 1), ("memory", int(longest.max()))):
            try:
                server.kv_room_bytes(tokens, Deployment(server).pools[0].gpu_memory_share)
                # The simulator also sets HBM aside for the engine's buffers, and these may leave no block.
                layout_of(Deployment(server), trace.block_tokens if trace.block_count else None)
            except InputError:
                return Exclusion(shape, binds, prompt_tokens=tokens)
        step = step_time_of(server)
        idle_s = self._idle_prefills_s(server) + step.request_delay_s + step.prompt_token_delay_s * prompts
        slow = np.argsort(idle_s)[math.floor(0.99 * (len(idle_s) - 1))]
        if idle_s[slow] > IDLE_SLACK * limits.ttft_p99_s:
            return Exclusion(shape, "ttft", float(idle_s[slow]), int(prompts[slow]))
        step_s = float(server.decode(1, float(prompts.min())).total_s)
        if step_s > IDLE_SLACK * (limits.tpot_s or math.inf):
            return Exclusion(shape, "tpot", step_s)
        return None

    @cached_property
    def excluded(self) -> dict[Shape, Exclusion]:
        return {shape: found for shape in self.servers if (found := self._exclusion(shape))}

    def _sizes(self, offer: TierOffer, server: Server) -> list[int]:
        """Halves of the most on offer, from the first that holds everything that is ever reused."""
        enough = BOUND_SLACK * self._reuse[1] * server.storage.tier_bytes_per_token * server.dp
        most = offer.tier.capacity_bytes
        if not (enough and most):
            return []
        skipped = max(0, math.floor(math.log2(most / enough)))
        return [min(most, round_up(most >> halved)) for halved in range(skipped, skipped + TIER_SIZES)][::-1]

    def _tier_choices(self, server: Server) -> Iterator[tuple[Tiers, ...]]:
        """For each set of tiers. A tier copies those above it, so it is of use only if it is the larger."""
        for sharings in product(*((None, *offer.sharings) for offer in self.tiers.values())):
            ladders = [
                [BoughtTier(kind, size, shared) for size in self._sizes(offer, server)]
                for (kind, offer), shared in zip(self.tiers.items(), sharings, strict=True)
                if shared is not None
            ]
            useful = [
                tiers
                for tiers in product(*ladders)
                if all(
                    a.capacity_bytes < b.capacity_bytes or b.shared != a.shared for a, b in pairwise(tiers)
                )
            ]
            if useful:
                yield tuple(useful)

    def _replicas_for_prefill(self, shape: Shape) -> float:
        """What prefill alone would keep busy, with every reusable token cached. A closed load sets no rate."""
        if self.workload.clients:
            return 0.0
        server = self.servers[shape]
        # A step that serves many short prompts pays its fixed time only once.
        work_s = np.maximum(self._idle_prefills_s(server) - server.prefill(1.0).total_s, 0)
        timely_s = np.sort(work_s)[: math.floor(0.99 * len(work_s))].sum()
        return float(timely_s / (self.workload.starts_s.max() + self.question.target_p99) / shape.dp)

    def lines(self) -> list[Line]:
        lines = []
        for shape, server in self.servers.items():
            if shape in self.excluded:
                continue
            busy = self._replicas_for_prefill(shape)
            for choices, routing in product(self._tier_choices(server), self.routings):
                # With one scheduler there is nothing to route or to share.
                alone = routing == self.routings[0] or shape.dp > 1
                alone &= not any(t.shared and False in self.tiers[t.kind].sharings for t in choices[0])
                least = max(1 if alone else 2, math.ceil(busy / BOUND_SLACK))
                costs = tuple(self.tiers[tier.kind].cost_per_byte_hour for tier in choices[0])
                replicas = range(least, self.question.max_gpus // server.gpus + 1)
                replica_cost = server.gpus * self.gpus[shape.gpu].cost_per_hour
                lines.append(
                    Line(shape, routing, choices, replicas, math.ceil(2 * busy), replica_cost, costs)
                )
        return lines

    def deployment(self, fleet: Fleet) -> Deployment:
        tiers = tuple(
            self.tiers[one.kind].tier.model_copy(
                update={"capacity_bytes": one.capacity_bytes, "shared": one.shared}
            )
            for one in fleet.tiers
        )
        return Deployment(
            self.servers[fleet.shape], replicas=fleet.replicas, routing=fleet.routing, tiers=tiers
        )

    def evaluate(self, fleet: Fleet, traffic: float = 1.0, to_the_end: bool = False) -> Trial:
        """The simulation stops once the late requests pass 1% by three standard deviations and a few more."""
        limits, workload = (
            self.limits(fleet.shape),
            self.workload if traffic == 1 else self.workload.scaled(traffic),
        )
        late = workload.requests / 100
        allowed = workload.requests if to_the_end else math.ceil(late + 3 * math.sqrt(late)) + 8
        run = simulate(
            self.deployment(fleet), workload, ttft_bound_s=limits.ttft_p99_s, allowed_misses=allowed
        )
        if run.stopped_early or not run.served.any():
            return Trial(fleet, None, run.rejected, meets=False, clear_miss=True)
        tpot_s = run.tpot_s.mean if math.isfinite(run.tpot_s.mean) else None
        tpot_share = (tpot_s or 0) / (limits.tpot_s or math.inf)
        latency = Latency(run.ttft_s.mean, run.ttft_s.p99, tpot_s, run.hit_rate, run.overloaded)
        meets = latency.ttft_p99_s <= limits.ttft_p99_s and tpot_share <= 1 and not run.rejected
        return Trial(fleet, latency, run.rejected, meets, clear_miss=bool(run.rejected) or tpot_share > 1.05)
