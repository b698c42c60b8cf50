"""SGLang's cache-aware router, as of sglang-router 0.3.2 with its default thresholds.

It keeps one tree of the prompts that it has sent, and cannot see evictions. A request follows its longest match to the
engine that first got that text, if the match is enough of the prompt and the engines' loads are near each other.
Otherwise it goes to the first of the engines with the fewest unfinished requests.
"""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.tree import Forest
from cachecliff.simulator.kernel.state import AnySim, Request, Setup, Values

MATCH_SHARE = 0.3
BALANCE_REQUESTS, BALANCE_RATIO = 64, 1.5
"""The loads are apart once the largest passes the smallest by both."""
TREE_TOKENS = 2**26 // 4
"""For each engine. The router counts characters, of which a token has about four."""


class CacheAware(NamedTuple):
    sent: Forest
    """A tree for each pool."""
    engines: Values[int]
    """Where each request went in the first pool, and then in the second."""

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        best, most, pool = first, 0, min(first, 1)
        for index in range(first, first + count):
            most = max(most, sim.engines[index].outstanding)
            if sim.engines[index].outstanding < sim.engines[best].outstanding:
                best = index
        least, chosen = sim.engines[best].outstanding, pool * len(sim.requests)
        if most - least <= BALANCE_REQUESTS or most <= least * BALANCE_RATIO:
            at, agreed = tree.match(sim, self.sent, pool, request, request.prompt + 0)
            if agreed > MATCH_SHARE * request.prompt:
                best = self.engines[chosen + self.sent.nodes[at].owner]
        self.engines[chosen + request.index] = best
        tree.insert(sim, self.sent, pool + 1, request, request.prompt + 0)
        tree.trim(self.sent, pool, count * TREE_TOKENS)
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(setup: Setup, chosen: bool) -> CacheAware:
    places = len(setup.sim.requests) * len(setup.deployment.pools) * chosen
    return CacheAware(tree.forest_of(2, 1, 2 * places), np.zeros(places, np.int64))
