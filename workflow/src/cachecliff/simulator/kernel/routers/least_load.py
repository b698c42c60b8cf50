"""The engine with the fewest unfinished requests."""

from typing import NamedTuple

from cachecliff.simulator.kernel.state import AnySim, Request, Setup


class LeastLoad(NamedTuple):
    unused: bool = False

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        # Starting where round-robin would spreads the ties.
        best = first + request.order % count
        for turn in range(request.order, request.order + count):
            if sim.engines[first + turn % count].outstanding < sim.engines[best].outstanding:
                best = first + turn % count
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(setup: Setup, chosen: bool) -> LeastLoad:
    return LeastLoad()
