"""Which engine gets a request. A router knows each prompt, but not how long its reply will be."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from cachecliff.simulator.kernel.routers import affinity, balancers, cache_aware, dynamo, llm_d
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
    "kv-aware": dynamo.start,
    "dynamo": dynamo.start,
    "llm-d": partial(llm_d.start, True),
    "llm-d-hbm": partial(llm_d.start, False),
    "sglang": partial(cache_aware.start, False),
    "vllm": partial(cache_aware.start, True),
    "session": partial(affinity.start, True),
    "prefix-affinity": partial(affinity.start, False),
    "least-load": partial(balancers.start, balancers.LEAST_LOAD),
    "round-robin": partial(balancers.start, balancers.ROUND_ROBIN),
    "random": partial(balancers.start, balancers.RANDOM),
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
