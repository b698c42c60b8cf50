"""llm-d's router, as of 0.10.0 with the scorers and weights of its chart.

It takes the engine with the highest score: 3 for the share of the prompt that it believes cached, 2 for a short
queue, and 2 for a cache that is little in use. It cannot see into the caches, and remembers the prompts that it sent
to each engine, up to the size of that engine's cache. It reads queues and cache use every 50 ms.
"""

from math import inf
from typing import TYPE_CHECKING, NamedTuple

from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.tree import Forest
from cachecliff.simulator.kernel.routers.balancers import drawn, used_share
from cachecliff.simulator.kernel.state import AnySim, Record, Records, Request, Setup, records

if TYPE_CHECKING:
    from cachecliff.simulator.layout import Layout

PREFIX_WEIGHT, QUEUE_WEIGHT, USE_WEIGHT = 3.0, 2.0, 2.0
REFRESH_S = 0.05
BLOCK_TOKENS, MOST_MATCHED_TOKENS = 64, 131_072


class Metrics(Record):
    """What the router last read of an engine."""

    tick: int = -1
    waiting: int
    used_share: float
    remembered_tokens: int
    """The most that the router remembers of what it sent there."""


class LlmD(NamedTuple):
    sent: Forest
    metrics: Records[Metrics]

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        shortest, longest, tick = len(sim.requests), 0, int(now_s / REFRESH_S)
        for index in range(first, first + count):
            metric, engine = self.metrics[index], sim.engines[index]
            if metric.tick != tick:
                metric.tick, metric.waiting = tick, engine.waiting.count + engine.loading.count
                metric.used_share = used_share(sim, engine)
            shortest, longest = min(shortest, metric.waiting), max(longest, metric.waiting)
        tokens = min(request.prompt + 0, MOST_MATCHED_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS
        most, best = -inf, first
        for turn in range(count):
            index = first + (drawn(request) + turn) % count
            metric = self.metrics[index]
            score = USE_WEIGHT * (1 - metric.used_share)
            score += QUEUE_WEIGHT * (longest - metric.waiting) / max(longest - shortest, 1)
            if score + PREFIX_WEIGHT > most:
                score += (
                    PREFIX_WEIGHT * tree.match(sim, self.sent, index, request, tokens)[1] / max(tokens, 1)
                )
            if score > most:
                most, best = score, index
        tree.insert(sim, self.sent, best + 1, request, tokens)
        tree.trim(self.sent, best, self.metrics[best].remembered_tokens)
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def remembered_tokens(layout: "Layout", tiered: bool) -> int:
    """By default it is what HBM holds. It can be raised to a larger tier of the replica's own."""
    lane = layout.lanes[0]
    tiers = (
        depth.capacity_bytes // lane.tier_bytes for depth in layout.depths[1:] if tiered and not depth.shared
    )
    return min(
        max(layout.depths[0].capacity_bytes // lane.hbm_bytes, 0, *tiers) * layout.block_tokens, 1 << 60
    )


def start(tiered: bool, setup: Setup, chosen: bool) -> LlmD:
    pools = zip(setup.deployment.pools, setup.layouts, strict=True)
    sizes = [
        remembered_tokens(layout, tiered) for pool, layout in pools for _ in range(pool.replicas * pool.ranks)
    ]
    sent = tree.forest_of(len(sizes), BLOCK_TOKENS, 4 * len(setup.sim.requests) * chosen)
    return LlmD(sent, records(Metrics, len(sizes), remembered_tokens=sizes))
