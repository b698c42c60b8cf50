"""Routers that need not look at the engines."""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.state import AnySim, Request, Setup, Values


class Given(NamedTuple):
    engines: Values[int]
    """One for each request of the workload. With none, the engines take turns."""

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        if not len(self.engines):
            return first + request.order % count
        return first + self.engines[request.index % len(self.engines)] % count

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def round_robin(setup: Setup, chosen: bool) -> Given:
    return Given(np.zeros(0, np.int64))


def random(setup: Setup, chosen: bool) -> Given:
    count = np.prod([pool.replicas * pool.ranks for pool in setup.deployment.pools])
    return Given(np.random.default_rng(0).integers(count, size=setup.workload.requests * chosen))


def prefix_affinity(setup: Setup, chosen: bool) -> Given:
    if not chosen:
        return round_robin(setup, chosen)
    workload, count = setup.workload, int(setup.sim.fleet[0].front_engines)
    return Given(np.asarray(workload.affinities(count)[workload.rows] + workload.copies, np.int64))
