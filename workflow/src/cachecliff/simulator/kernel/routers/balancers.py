"""Load balancers, which know nothing of prompts. They pick a replica, and its engine picks the data-parallel rank."""

from math import inf
from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.state import AnySim, Engine, Request, Setup, Values

ROUND_ROBIN, LEAST_LOAD, RANDOM = range(3)
QUEUE_PENALTY, CALM_SHARE = 6.0, 0.5
"""vLLM counts a waiting request this much more, times the share of the cache in use above the calm one."""


def drawn(request: Request) -> int:
    """A number that is as good as random, and the same in every run. Routers break ties with it."""
    mixed = (int(request.order) + 1) * 2654435761 % (1 << 31)
    mixed = (mixed ^ mixed >> 15) * 2246822519 % (1 << 31)
    return mixed ^ mixed >> 13


def used_share(sim: AnySim, engine: Engine) -> float:
    """Of the engine's HBM cache, as its metrics report it. Blocks that nobody uses count as free."""
    cache = sim.caches[engine.index]
    return (cache.capacity - cache.empty - cache.idle) / cache.capacity


class Balancer(NamedTuple):
    policy: int
    by_load: bool
    """vLLM picks the least loaded rank. SGLang takes its ranks in turn."""
    ranks: Values[int]
    """Of a replica of the first pool, and of the last."""
    turns: Values[int]
    """The requests that each replica has had, at its first engine's place. Each pool's total follows."""

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        pool = min(first, 1)
        ranks, turn = self.ranks[pool], self.turns[len(sim.engines) + pool]
        self.turns[len(sim.engines) + pool] += 1
        replicas, least = count // ranks, inf
        replica = first + (drawn(request) if self.policy == RANDOM else turn) % replicas * ranks
        # Starting where round-robin would spreads the ties.
        for step in range(replicas if self.policy == LEAST_LOAD else 0):
            start, load = first + (turn + step) % replicas * ranks, 0.0
            for index in range(start, start + ranks):
                load += sim.engines[index].outstanding
            if load < least:
                least, replica = load, start

        turn, least = self.turns[replica], inf
        self.turns[replica] += 1
        best = replica + turn % ranks
        for step in range(ranks if self.by_load else 0):
            engine = sim.engines[replica + (turn + step) % ranks]
            pressure = QUEUE_PENALTY * max(0.0, used_share(sim, engine) - CALM_SHARE)
            load = engine.outstanding + pressure * (engine.waiting.count + engine.loading.count)
            if load < least:
                least, best = load, engine.index
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(policy: int, setup: Setup, chosen: bool) -> Balancer:
    pools = setup.deployment.pools
    ranks = np.array([pools[0].ranks, pools[-1].ranks], np.int64)
    return Balancer(
        policy, setup.deployment.engine != "sglang", ranks, np.zeros(len(setup.sim.engines) + 2, np.int64)
    )
