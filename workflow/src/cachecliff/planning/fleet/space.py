"""The fleets worth simulating, and their simulation. The exact hit curve and an idle server rule out the rest."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np

from cachecliff import settings
from cachecliff.calibration.ranges import variations, varied
from cachecliff.errors import InputError
from cachecliff.files import six_digits
from cachecliff.planning.deploy import routers_for
from cachecliff.planning.figures import Figures, in_parallel
from cachecliff.planning.fleet.fleets import (
    BoughtTier,
    Exclusion,
    FleetSpec,
    PrefillPool,
    ReplicaShape,
    Trial,
)
from cachecliff.planning.fleet.question import USUAL_MAX_GPUS, Question, TierOffer
from cachecliff.reuse import engine_curve, hit_tokens
from cachecliff.serving.server import MAX_GPUS, Server, valid_tps
from cachecliff.serving.storage import NODE_GPUS
from cachecliff.simulator import Deployment, Run, Workload, simulate
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import Machine, deployment_of
from cachecliff.units import round_up

Tiers = tuple[BoughtTier, ...]
SPLITS = (1, 2, 4, 8, 16, 32, 64)
BUDGETS = (2048, 8192, 16_384)
PREFILL_SHARES = (0.5, 0.25, 0.75)
"""Of a split fleet's replicas."""
TIER_SIZES = 6
"""Each is half of the one above."""
# An idle server's sums and the simulator differ a little, so a bound rules a fleet out only with this to spare.
IDLE_SLACK, BOUND_SLACK = 1.05, 1.15
ROOM = 2
"""The search goes up to this many times the first guess for the type of GPU that takes the most."""
ENDS = ("slow", "kind", "unkind", "fast")
"""The servers of the range, in the order of `variations`. Two are as kind and as unkind to a tier as can be."""
SETUP_S, STEP_S, BLOCK_S = 3e-3, 4e-8, 1.5e-7
"""What a simulation, each of its steps, and each block of its prompts in each cache take on one core."""


def routers_to_try(deployment: Deployment) -> tuple[str, ...]:
    """The default of `simulate` comes second, so that no cheaper fleet is there for the asking."""
    first, *others = routers_for(deployment)
    return tuple(dict.fromkeys((first, Deployment.routing, *others)))


@dataclass(frozen=True)
class FleetKind:
    """Fleets that differ only in their number of servers and the sizes of their tiers."""

    shape: ReplicaShape
    tiers: tuple[tuple[str, bool], ...]
    """Each one's kind, and whether it is shared."""
    routing: str
    budget: int
    prefill: tuple[ReplicaShape, float] | None = None
    """The prefill pool's shape, and its share of the servers."""

    @property
    def tuning(self) -> tuple[object, ...]:
        return self.routing, self.budget, self.prefill


class Space:
    def __init__(
        self, question: Question, workload: Workload, tell: Callable[[Trial], None] | None = None
    ) -> None:
        """`tell` is called after each simulation."""
        self.question, self.workload, self.goal, self.tell = question, workload, question.goal, tell
        self.market = market = question.market
        self._machine = settings.build(Machine, question.fixed)
        self.servers = dict(pair for name in market.gpu_offers for pair in self._servers(name))
        first = self._server(next(iter(market.gpu_offers)), 1, 1, None)
        self.model = first.model
        if not self.servers:
            raise InputError(
                f"no replica of {self.model.name} can be built from that --tp, --dp and --max-gpus. "
                f"It takes a tp of {', '.join(map(str, valid_tps(self.model)))}."
            )
        bare = settings.build(Deployment, question.fixed, server=first)
        self.routings = tuple(
            replace(bare, routing=name).routing for name in market.routing or routers_to_try(bare)
        )
        self.context_tokens, self.block_tokens = bare.context_tokens, bare.block_tokens
        self._lengths = workload.prompt_tokens + workload.output_tokens
        self._served = self._lengths <= (self.context_tokens or np.inf)
        self.longest_tokens = int(self._lengths.max())
        self.past_context = len(np.unique(workload.rows[~self._served]))
        """Of the log's own requests."""
        self.can_plan = bool(self._served.all() or (market.drop_past_context and self._served.any()))
        self._trials: dict[tuple[FleetSpec, str], Trial] = {}
        self._runs: dict[FleetSpec, Run] = {}
        self._started, self._at, self._idle_s = (
            cache(self._start),
            cache(self._on_end),
            cache(self._idle_ttfts_s),
        )
        self.choices, self.counts = cache(self._choices), cache(self._counts)
        self.likely_servers, self._busy = cache(self._likely_servers), cache(self._prefill_servers)

    def changed(self, workload: Workload | None = None, **keys: object) -> "Space":
        """With other settings for every fleet. Those of the load must be the `workload`'s."""
        question = replace(self.question, fixed={**self.question.fixed, **keys})
        return Space(question, workload or self.workload, self.tell)

    def _server(self, gpu: str, tp: int, dp: int, kv_dtype: str | None) -> Server:
        return replace(
            self._machine, gpu=self.market.gpu_offers[gpu].gpu, tp=tp, dp=dp, kv_dtype=kv_dtype
        ).server()

    def _servers(self, gpu: str) -> Iterator[tuple[ReplicaShape, Server]]:
        """Up to a node, or up to four times the GPUs that the weights need. A size that was asked for is tried too."""
        market, one = self.market, self._server(gpu, 1, 1, None)
        tps = market.tp or [tp for tp in SPLITS if tp in valid_tps(one.model)]
        dps = market.dp or (SPLITS if one.model.experts else (1,))
        asked = max(market.tp, default=1) * max(market.dp, default=1)
        most = min(
            max(NODE_GPUS, 4 * one.weight_bytes / one.gpu.memory_bytes, asked), market.max_gpus or MAX_GPUS
        )
        for tp, dp, kv_dtype in product(tps, dps, market.kv_dtype or (None,)):
            if tp * dp <= most:
                server = self._server(gpu, tp, dp, kv_dtype)
                yield ReplicaShape(gpu, tp, dp, server.kv_dtype), server

    def keys(self, fleet: FleetSpec) -> dict[str, Any]:
        """The fleet as settings of `simulate`."""
        pool = fleet.prefill
        keys = {
            "gpu": fleet.gpu,
            "tp": fleet.tp,
            "dp": fleet.dp if fleet.dp > 1 else None,
            "kv_dtype": fleet.kv_dtype if self.market.kv_dtype else None,
            "replicas": fleet.replicas,
            "routing": fleet.routing,
            "max_num_batched_tokens": fleet.max_num_batched_tokens or None,
            "tiers": [self.market.tier_offers[tier.kind].typed(tier) for tier in fleet.tiers],
            **self.question.fixed,
        }
        if not pool:
            return keys | {"kv_link": None}
        return keys | {"prefill_replicas": pool.replicas, "prefill_tp": pool.tp, "prefill_dp": pool.dp}

    def _start(
        self, shape: ReplicaShape, budget: int = 0, prefill: ReplicaShape | None = None, tiers: Tiers = ()
    ) -> Deployment | Exclusion:
        """One replica, or why there can be none. A `budget` of 0 is the engine's own."""
        pool = PrefillPool(prefill.tp, prefill.dp, 1) if prefill else None
        trace, longest = self.workload.trace, int(self._lengths[self._served].max(initial=1))
        try:
            deployment = deployment_of(
                self.keys(FleetSpec(*shape.parts, 1, self.routings[0], budget, pool, tiers, 0, 0))
            )
            layout_of(deployment, trace.block_tokens if trace.block_count else None)
        except InputError as error:
            return Exclusion(shape, "start", reason=str(error))
        if any((one.limits.longest_tokens or longest) < longest for one in deployment.pools):
            return Exclusion(shape, "memory", prompt_tokens=longest)
        return deployment

    def deployment(self, fleet: FleetSpec) -> Deployment:
        pool = fleet.prefill
        prefill = pool and replace(fleet.shape, tp=pool.tp, dp=pool.dp)
        one = self._started(fleet.shape, fleet.max_num_batched_tokens, prefill, fleet.tiers)
        assert isinstance(one, Deployment)
        prefills = pool.replicas if pool else 0
        return replace(one, replicas=fleet.replicas, prefill_replicas=prefills, routing=fleet.routing)

    def _varied(self, deployment: Deployment, end: str) -> Deployment:
        if end == "predicted":
            return deployment
        return varied(deployment, variations(self.workload, deployment, crossed=True)[ENDS.index(end)])

    @cached_property
    def _cached_tokens(self) -> np.ndarray:
        """The most that each request that is served could find cached."""
        workload, trace = self.workload, self.workload.trace
        if not trace.block_count:
            return np.zeros(int(self._served.sum()))
        found = np.maximum(hit_tokens(trace, trace.block_count), workload.common_blocks * trace.block_tokens)
        return found[workload.rows][self._served].astype(float)

    def _idle_prefills_s(self, server: Server) -> np.ndarray:
        prompts = np.maximum(self.workload.prompt_tokens[self._served], 1.0)
        return np.asarray(server.prefill(prompts, np.minimum(self._cached_tokens, prompts - 1)).total_s)

    def _on_end(self, shape: ReplicaShape, end: str) -> Deployment:
        one = self._started(shape)
        assert isinstance(one, Deployment)
        return self._varied(
            one.with_servers(lambda server: server.at(self.workload.typical_prompt_tokens)), end
        )

    @property
    def ends(self) -> tuple[str, ...]:
        """Those on which a fleet must meet the target. The search goes by the first."""
        return ("slow", "predicted", "fast") if self.goal.margin is None else ("predicted",)

    def _idle_ttfts_s(self, shape: ReplicaShape, end: str) -> np.ndarray:
        """The least that each request can take, or NaN for one that is not served."""
        pool, idle_s = self._at(shape, end).pools[0], np.full(self.workload.requests, np.nan)
        assert pool.server
        delays_s = (
            pool.step_time.request_delay_s + pool.step_time.prompt_token_delay_s * self.workload.prompt_tokens
        )
        idle_s[self._served] = self._idle_prefills_s(pool.server) + delays_s[self._served]
        return idle_s

    def _exclusions(self, shape: ReplicaShape) -> Iterator[Exclusion]:
        if isinstance(refused := self._started(shape), Exclusion):
            yield refused
            return
        pool, load = self._at(shape, self.ends[0]).pools[0], self.workload.load
        assert pool.server
        prompts, idle_s = self.workload.prompt_tokens, self._idle_s(shape, self.ends[0])
        counted = np.flatnonzero(self._served & (np.arange(len(prompts)) >= self.workload.warmup))
        # A steady state counts a sample of the log's requests, which can have fewer of the slow ones.
        place = math.floor((0.985 if load.steady else 0.99) * (len(counted) - 1))
        slow = counted[np.argsort(idle_s[counted])][place] if len(counted) else 0
        if idle_s[slow] > IDLE_SLACK * self.goal.ttft_limit_s:
            yield Exclusion(shape, "ttft", float(idle_s[slow]), int(prompts[slow]))
        step_s = float(pool.server.decode(1, float(prompts[self._served].min())).total_s) / (
            refused.draft_tokens + 1
        )
        if step_s > IDLE_SLACK * self.goal.tpot_limit_s:
            yield Exclusion(shape, "tpot", step_s)

    @cached_property
    def excluded(self) -> dict[ReplicaShape, list[Exclusion]]:
        return {shape: list(self._exclusions(shape)) for shape in self.servers}

    def refuse_what_cannot_start(self) -> None:
        """If the engine refuses every split that the user named, though the weights fit, the flags are at fault."""
        refusals = [why[0].reason for why in self.excluded.values() if why and why[0].binds == "start"]
        roomy = all(
            server.weight_bytes_per_gpu < 0.8 * server.gpu.memory_bytes for server in self.servers.values()
        )
        if self.market.tp and roomy and len(refusals) == len(self.servers):
            raise InputError(refusals[0])

    @cached_property
    def _enough_tokens(self) -> float:
        """A cache this large gives every hit. A closed load reorders the log, so there only all of it is sure to."""
        workload, trace = self.workload, self.workload.trace
        if not trace.block_count:
            return 0
        if workload.clients or workload.load.users != 1:
            return float(trace.block_count * (workload.copies.max() + 1)) * trace.block_tokens
        curve = engine_curve(trace)
        return float(curve.capacity_for(curve.reachable)) * trace.block_tokens

    def _sizes(self, offer: TierOffer, server: Server) -> list[int]:
        """Halves of the most on offer, from the first that holds everything that is ever reused."""
        enough = BOUND_SLACK * self._enough_tokens * server.storage.tier_bytes_per_token * server.dp
        if not (enough and (most := offer.tier.capacity_bytes)):
            return []
        skipped = max(0, math.floor(math.log2(most / enough)))
        return [min(most, round_up(most >> halved)) for halved in range(skipped, skipped + TIER_SIZES)][::-1]

    def _choices(self, shape: ReplicaShape, tiers: tuple[tuple[str, bool], ...]) -> list[Tiers]:
        """The smallest first and the largest last. A tier copies those above it, so it must be the larger."""
        offers, server = self.market.tier_offers, self.servers[shape]
        ladders = [
            [BoughtTier(kind, size, shared) for size in self._sizes(offers[kind], server)]
            for kind, shared in tiers
        ]
        return [
            sizes
            for sizes in product(*ladders)
            if all(a.capacity_bytes < b.capacity_bytes or b.shared != a.shared for a, b in pairwise(sizes))
        ]

    def _prefill_servers(self, shape: ReplicaShape) -> float:
        """What prefill alone would keep busy, at best. A closed load sets no rate."""
        workload = self.workload
        if workload.clients or workload.warmup:
            return 0.0
        server = self._at(shape, "fast").server
        assert server
        # A step that serves many short prompts pays its fixed time only once.
        work_s = np.maximum(self._idle_prefills_s(server) - server.prefill(1.0).total_s, 0)
        timely_s = np.sort(work_s)[: math.floor(0.99 * len(work_s))].sum()
        return float(timely_s / (workload.starts_s.max() + self.goal.ttft_limit_s) / shape.dp)

    def _likely_servers(self, shape: ReplicaShape) -> int:
        """A first guess, from the time to prefill with every hit and to decode in the largest batch that is allowed."""
        workload, server, pool = self.workload, self.servers[shape], self._at(shape, "predicted").pools[0]
        context, outputs = float(self._lengths.mean()), float(workload.output_tokens.mean())
        fits = layout_of(self._at(shape, "predicted"), None).depths[0].capacity_bytes / float(
            server.storage.running_bytes(context)
        )
        batches = np.geomspace(1, max(1, min(fits, pool.max_num_seqs)), 24)
        steps_s = np.asarray(server.decode(batches, context).total_s)
        best = max(0, int(np.searchsorted(steps_s, self.goal.tpot_limit_s / 2)) - 1)
        prefill_s = float(self._idle_prefills_s(server).mean())
        if workload.clients:
            rate = workload.clients / (workload.think_s.mean() + prefill_s + outputs * steps_s[best])
        else:
            rate = workload.requests / (workload.starts_s.max() + self.goal.ttft_limit_s)
        return math.ceil(float(2 * rate * (prefill_s + outputs * steps_s[best] / batches[best]) / shape.dp))

    @cached_property
    def max_gpus(self) -> int:
        """Left out, it grows with the load, so that it rules out no cheaper fleet of more and lesser GPUs."""
        shapes = [shape for shape, why in self.excluded.items() if not why]
        likely = (
            min(self.likely_servers(shape) * shape.gpus for shape in shapes if shape.gpu == gpu)
            for gpu in {shape.gpu for shape in shapes}
        )
        return self.market.max_gpus or min(max(USUAL_MAX_GPUS, ROOM * max(likely, default=0)), MAX_GPUS)

    def fleet(self, kind: FleetKind, servers: int, tiers: Tiers) -> FleetSpec:
        shape, pool, gpus = kind.shape, None, servers * kind.shape.gpus
        if kind.prefill:
            first, share = kind.prefill
            pool = PrefillPool(
                first.tp, first.dp, min(max(1, math.floor(share * servers + 0.5)), servers - 1)
            )
            gpus += pool.replicas * (first.gpus - shape.gpus)
        offers, cost = self.market.tier_offers, gpus * self.market.gpu_offers[shape.gpu].cost_per_hour
        for tier in tiers:
            copies = 1 if tier.shared else pool.replicas if pool else servers
            cost += tier.capacity_bytes * offers[tier.kind].cost_per_byte_hour * copies
        replicas = servers - (pool.replicas if pool else 0)
        return FleetSpec(*shape.parts, replicas, kind.routing, kind.budget, pool, tiers, gpus, round(cost, 6))

    def _counts(self, kind: FleetKind) -> list[int]:
        """The numbers of servers that could do. With one scheduler there is nothing to route or to share."""
        prefill = kind.prefill[0] if kind.prefill else None
        # LMCache takes memory of its own, so a tier can stop a server that starts without one.
        largest = self.choices(kind.shape, kind.tiers)[-1]
        if isinstance(self._started(kind.shape, kind.budget, prefill, largest), Exclusion):
            return []
        routed = kind.routing != self.routings[0] and kind.shape.dp == 1
        shares = any(
            shared and False in self.market.tier_offers[name].sharings for name, shared in kind.tiers
        )
        least = math.ceil(self._busy(prefill or kind.shape) / BOUND_SLACK)
        smallest = min(kind.shape.gpus, (prefill or kind.shape).gpus)
        counts = range(max(2 if prefill or routed or shares else 1, least), self.max_gpus // smallest + 1)
        if not prefill:
            return list(counts)
        fleets = (self.fleet(kind, servers, ()) for servers in counts)
        return [f.servers for f in fleets if f.gpus <= self.max_gpus and f.servers - f.replicas >= least]

    def _budgets(self, shape: ReplicaShape) -> list[int]:
        """The engine's own first."""
        wanted = self.market.max_num_batched_tokens
        own = self._at(shape, "predicted").pools[0].max_num_batched_tokens
        budgets = dict.fromkeys(wanted or (own, *BUDGETS))
        return [budget for budget in budgets if isinstance(self._started(shape, budget), Deployment)]

    @cached_property
    def kinds(self) -> list[tuple[int, FleetKind]]:
        """Each after the number of ways in which it departs from the first router, the first budget and one pool."""
        offers, found = self.market.tier_offers, []
        sharings = product(*((None, *offer.sharings) for offer in offers.values()))
        tier_sets = [
            tuple((k, s) for k, s in zip(offers, one, strict=True) if s is not None) for one in sharings
        ]
        unfit = {shape: {one.binds for one in why} for shape, why in self.excluded.items()}
        for shape, tiers in product(self.servers, tier_sets):
            if unfit[shape] - {"ttft"} or not self.choices(shape, tiers):
                continue
            tunings = product(enumerate(self.routings), enumerate(self._budgets(shape)))
            found += [
                (bool(r) + bool(b), FleetKind(shape, tiers, routing, budget))
                for (r, routing), (b, budget) in tunings
                if not unfit[shape]
            ]
            found += [
                (1 + bool(n), FleetKind(shape, tiers, self.routings[0], budget, (first, share)))
                for first in self.servers
                if self.market.split_prefill and not unfit[first] - {"tpot"}
                if (first.gpu, first.kv_dtype) == (shape.gpu, shape.kv_dtype)
                for budget in self._budgets(shape)[:1]
                for n, share in enumerate(PREFILL_SHARES)
            ]
        return found

    def work_s(self, share: float = 1.0, steps: int = 0, tiers: int = 0) -> float:
        """For this share of the load."""
        return SETUP_S + STEP_S * steps + BLOCK_S * share * self._blocks * (1 + tiers)

    @cached_property
    def _sent(self) -> int:
        return self.workload.counted.stop if self.workload.counted else self.workload.requests

    @cached_property
    def _blocks(self) -> float:
        block_tokens = self.block_tokens or max(self.workload.trace.block_tokens, 64)
        return self._sent * (10 + float(self._lengths.mean()) / block_tokens)

    def recall(self, trials: Iterable[Trial]) -> None:
        self._trials |= {(replace(trial.fleet, cost_per_hour=0), trial.end): trial for trial in trials}

    def run_of(self, fleet: FleetSpec) -> Run:
        """The prediction."""
        plain = FleetSpec(**{one.name: getattr(fleet, one.name) for one in fields(FleetSpec)})
        return self._runs.get(plain) or simulate(self.deployment(plain), self.workload)

    def trials(self, jobs: Iterable[tuple[FleetSpec, str]], to_the_end: bool = False) -> list[Trial]:
        """Each fleet on its end of the range, side by side."""
        return in_parallel(lambda job: self.trial(*job, to_the_end), jobs)

    def trial(self, fleet: FleetSpec, end: str, to_the_end: bool = False) -> Trial:
        """The simulation stops once it has clearly missed, unless it is to run `to_the_end`."""
        if not (fleet.tiers or fleet.prefill):
            end = {"kind": "slow", "unkind": "fast"}.get(end, end)
        key = replace(fleet, cost_per_hour=0), end  # A trial that was stored has its cost rounded.
        if (known := self._trials.get(key)) and (known.latency or not to_the_end):
            return replace(known, fleet=fleet)
        workload, counted = self.workload, self.workload.counted_requests
        stops = {} if to_the_end else self.goal.stops(workload, self.context_tokens)
        run = simulate(self._varied(self.deployment(fleet), end), workload, **stops)
        work_s = self.work_s(1 - (counted - run.requests) / self._sent, run.step_count, len(fleet.tiers))
        if run.stopped_early or not run.served.any():
            trial = Trial(fleet, end, None, False, 1.1 * counted / max(run.requests, 1), work_s)
        else:
            seen = Figures.of(run)
            trial = Trial(fleet, end, seen, not self.goal.misses([seen]), self.goal.excess(seen), work_s)
            if end == "predicted" and (trial.meets or to_the_end):
                self._runs[fleet] = run
        if workload.load.steady and not (trial.meets or fleet.prefill) and 2 * run.requests > counted:
            floor_s = np.nanquantile(
                self._idle_s(fleet.shape, end)[run.source], 0.99 if trial.latency else 0.988
            )
            trial = replace(trial, too_slow=bool(floor_s > IDLE_SLACK * self.goal.ttft_limit_s))
        self._trials[key] = trial = replace(trial, excess=six_digits(trial.excess), work_s=six_digits(work_s))
        if self.tell:
            self.tell(trial)
        return trial
