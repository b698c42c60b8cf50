"""Which engine gets a request. A router knows each prompt, but not how long its reply will be."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from cachecliff.simulator.kernel.routers import given, kv_aware, least_load
from cachecliff.simulator.kernel.state import AnySim, Request, Setup


class Router(Protocol):
    """A named tuple of the router's own arrays and settings, with these methods."""

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float, /) -> int:
        """One of the `count` engines from `first` on, which are a pool.

        It may set the request's `owed_tokens` and `held_tokens`, which the loop then sums for each engine.
        """

    def hear(self, sim: AnySim, request: Request, finished: bool, /) -> None:
        """A request has had its first token, or its last. All that happened before a `pick` is told, in order."""


ROUTERS: dict[str, Callable[[Setup, bool], Router]] = {
    "round-robin": given.round_robin,
    "least-load": least_load.start,
    "prefix-affinity": given.prefix_affinity,
    "kv-aware": kv_aware.start,
    "random": given.random,
}
"""Each is told whether it is the run's router. If not, it gives arrays of the same types with nothing in them."""


class Either(NamedTuple):
    """Chains all the routers, so that trying another needs no new compile."""

    chosen: bool
    router: Router
    others: Router

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        if self.chosen:
            return self.router.pick(sim, request, first, count, now_s)
        return self.others.pick(sim, request, first, count, now_s)

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        if self.chosen:
            self.router.hear(sim, request, finished)
        else:
            self.others.hear(sim, request, finished)


def router_of(setup: Setup) -> Router:
    name = setup.deployment.routing
    routers = {one: start(setup, one == name) for one, start in ROUTERS.items()}
    # Routers of one class share a place in the chain.
    *rest, chain = (
        {type(one): one for one in routers.values()} | {type(routers[name]): routers[name]}
    ).values()
    for router in rest:
        chain = Either(router is routers[name], router, chain)
    return chain
