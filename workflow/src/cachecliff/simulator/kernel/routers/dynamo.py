"""Dynamo's KV router, as of 1.6.1 with its default weights.

It takes the engine with the least cost, in tokens: the prefill that the engine owes and that this request would add,
plus the distinct prompt tokens of its unfinished requests and this one. Engines tell it of each block that they cache
or evict. It counts the rest itself: a prefill is owed until its first token, and outputs are not counted.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.tree import Forest
from cachecliff.simulator.kernel.routers.balancers import drawn
from cachecliff.simulator.kernel.state import AnySim, Request, Setup, Values

HOST_CREDIT, DISK_CREDIT = 0.75, 0.25
"""What a token in a tier is worth, beside one in HBM."""


class Dynamo(NamedTuple):
    active: Forest
    """The prompts of each engine's unfinished requests."""
    nodes: Values[int]
    """Where each request's ends."""
    tier_credit: float

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        """In a split fleet it weighs only the prefill for the first pool, and only the prompts for the second."""
        is_split, least, best = count < len(sim.engines), inf, first
        for turn in range(count if count > 1 else 0):
            engine = sim.engines[first + (drawn(request) + turn) % count]
            if first:
                cost, owed = float(engine.held_tokens), 0
            else:
                cost = float(engine.owed_tokens + self.active.trees[engine.index].device_tokens)
                if cost >= least:
                    continue
                near, hit = sim.scheduler.cached(sim, engine, request, now_s)
                owed = request.prompt - near - int(self.tier_credit * (hit - near))
                cost += owed
                if cost < least and not is_split:
                    cost += (
                        request.prompt
                        - tree.match(sim, self.active, engine.index, request, request.prompt + 0)[1]
                    )
            if cost < least:
                least, best, request.owed_tokens = cost, engine.index, owed
        if count > 1 and not is_split:
            self.nodes[request.index] = tree.insert(sim, self.active, best + 1, request, request.prompt + 0)
            tree.lock(self.active, self.nodes[request.index], 1, now_s)
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        if finished and self.nodes[request.index]:
            tree.lock(self.active, self.nodes[request.index], -1, 0.0)
            tree.trim(self.active, request.engine + 0, 0)


def start(setup: Setup, chosen: bool) -> Dynamo:
    requests = len(setup.sim.requests) * chosen
    in_memory = any(tier.kind != "storage" for tier in setup.deployment.tiers)
    active = tree.forest_of(len(setup.sim.engines), 1, 2 * requests)
    return Dynamo(active, np.zeros(requests, np.int64), HOST_CREDIT if in_memory else DISK_CREDIT)
