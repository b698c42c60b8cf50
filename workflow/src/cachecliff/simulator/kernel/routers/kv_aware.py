"""The engine with the least cost, in prompt tokens that it has yet to compute. The weights are ours."""

from math import inf
from typing import NamedTuple

from cachecliff.simulator.kernel.state import AnySim, Request, Setup

MISSED_WEIGHT = 4.0
"""A token computed again also delays every request behind it, and takes room twice."""
LOADED_WEIGHT = 0.5
HELD_WEIGHT = 0.1
"""For each prompt token of an unfinished request, which takes room and slows every decode."""


class KvAware(NamedTuple):
    unused: bool = False

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        if count == 1:
            return first
        least, best = inf, first
        # Starting where round-robin would spreads the ties.
        for turn in range(request.order, request.order + count):
            engine = sim.engines[first + turn % count]
            cost = engine.owed_tokens + HELD_WEIGHT * engine.held_tokens
            if cost >= least:
                continue
            near, hit = sim.scheduler.cached(sim, engine, request, now_s)
            cost += MISSED_WEIGHT * (request.prompt - hit) + LOADED_WEIGHT * (hit - near)
            if cost < least:
                least, best, request.owed_tokens = cost, engine.index, request.prompt - hit
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(setup: Setup, chosen: bool) -> KvAware:
    return KvAware()
