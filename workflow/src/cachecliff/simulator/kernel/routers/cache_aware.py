"""The cache-aware policy of sglang-router 0.3.2 and of its fork vllm-router 0.1.17, with their default thresholds.

It remembers the prompts that it has sent to each engine, and cannot see evictions. A request follows its longest match
if that is enough of the prompt and the engines' loads are near each other. Otherwise it goes to the first of the
engines with the fewest unfinished requests.
"""

from typing import NamedTuple

from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.tree import Forest
from cachecliff.simulator.kernel.state import AnySim, Request, Setup

MATCH_SHARE = 0.3
BALANCE_REQUESTS, BALANCE_RATIO = 64, 1.5
"""The loads are apart once the largest passes the smallest by both."""
TREE_TOKENS = 2**26 // 4
"""For each engine. sglang-router counts characters, of which a token has about four."""


class CacheAware(NamedTuple):
    sent: Forest
    by_load: bool
    """Of equal matches, vllm-router takes the least loaded. sglang-router takes the one that had the text first."""

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        best, most, prompt = first, 0, request.prompt + 0
        for index in range(first, first + count):
            most = max(most, sim.engines[index].outstanding)
            if sim.engines[index].outstanding < sim.engines[best].outstanding:
                best = index
        least, longest, lowest = sim.engines[best].outstanding, int(MATCH_SHARE * prompt), -1
        is_balanced = most - least <= BALANCE_REQUESTS or most <= least * BALANCE_RATIO
        for index in range(first, first + count * is_balanced):
            at, agreed = tree.match(sim, self.sent, index, request, prompt)
            rank = (
                sim.engines[index].outstanding
                if self.by_load
                else sim.requests[self.sent.nodes[at].owner].order
            )
            if agreed > longest or (agreed == longest and rank < lowest):
                best, longest, lowest = index, agreed, rank
        tree.insert(sim, self.sent, best + 1, request, prompt)
        tree.trim(self.sent, best, TREE_TOKENS + 0)
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(by_load: bool, setup: Setup, chosen: bool) -> CacheAware:
    return CacheAware(
        tree.forest_of(len(setup.sim.engines), 1, 2 * len(setup.sim.requests) * chosen), by_load
    )
