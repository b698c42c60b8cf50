"""Routers that keep a conversation on one engine, whatever that engine's queue.

With session ids, each new session goes to the engine with the fewest, as under vllm-router's `sticky_least_loaded` and
sglang-router's `manual`. Without them, the prefixes stand in: a request goes where its longest known prefix last went.
"""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.tree import Forest
from cachecliff.simulator.kernel.state import AnySim, Record, Records, Request, Setup, Values, records

FOLLOWED_SHARE = 0.25
"""A shorter part of the prompt is not followed, so that one system prompt does not draw every request."""
OVERLOAD, SLACK_REQUESTS = 1.25, 8
"""Nor is a prefix followed to an engine that is this far past an even share of the requests."""


class Sent(Record):
    requests: int
    weight: int
    """Its sessions, or without session ids its prompt tokens."""


class Affinity(NamedTuple):
    sessions: Values[int]
    """A number below the count of requests, for each request. Empty if prefixes stand in."""
    prefixes: Forest
    homes: Values[int]
    """One more than the engine of each session or request in the first pool, and then in the second."""
    sent: Records[Sent]

    def pick(self, sim: AnySim, request: Request, first: int, count: int, now_s: float) -> int:
        pool, best, total = min(first, 1), first, 0
        for index in range(first, first + count):
            total += self.sent[index].requests
            if self.sent[index].weight < self.sent[best].weight:
                best = index
        homes, nodes = pool * sim.fleet[0].twins, self.prefixes.nodes
        row = request.index - homes
        if len(self.sessions):
            place = homes + self.sessions[row]
            if not self.homes[place]:
                self.homes[place] = best + 1
                self.sent[best].weight += 1
            return self.homes[place] - 1
        at, agreed = tree.match(sim, self.prefixes, pool, request, request.prompt - 1)
        if agreed and agreed >= FOLLOWED_SHARE * request.prompt:
            last = self.homes[homes + nodes[at].owner] - 1
            if self.sent[last].requests < OVERLOAD * total / count + SLACK_REQUESTS:
                best = last
        self.homes[homes + row] = best + 1
        self.sent[best].requests += 1
        self.sent[best].weight += request.prompt
        at = tree.insert(sim, self.prefixes, pool + 1, request, min(request.prompt, request.named_tokens) + 0)
        while nodes[at].parent:
            nodes[at].owner, at = row, nodes[at].parent
        return best

    def hear(self, sim: AnySim, request: Request, finished: bool) -> None:
        pass


def start(by_session: bool, setup: Setup, chosen: bool) -> Affinity:
    workload, sessions = setup.workload, np.zeros(0, np.int64)
    places = workload.requests * len(setup.deployment.pools) * chosen
    if chosen and by_session and workload.trace.conversations is not None:
        conversations = np.unique(workload.trace.conversations, return_inverse=True)[1]
        names = conversations[workload.rows] + workload.copies.astype(np.int64) * len(conversations)
        sessions = np.unique(names, return_inverse=True)[1].astype(np.int64)
    prefixes = tree.forest_of(2, 1, 2 * places * (not len(sessions)))
    return Affinity(sessions, prefixes, np.zeros(places, np.int64), records(Sent, len(setup.sim.engines)))
