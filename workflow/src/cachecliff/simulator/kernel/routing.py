"""Which engine gets a request. A router knows each prompt, but not how long its reply will be."""

from cachecliff.jit import part
from cachecliff.simulator.kernel.allocation import longest_hit
from cachecliff.simulator.kernel.state import Memory, Record, Records

ROUND_ROBIN, LEAST_LOAD, GIVEN, KV_AWARE = range(4)

# The KV-aware router counts in prompt tokens that the engine has yet to compute. These weights are ours.
MISSED_WEIGHT = 4.0
"""A token computed again also delays every request behind it, and takes room twice."""
LOADED_WEIGHT = 0.5
HELD_WEIGHT = 0.1
"""For each prompt token of an unfinished request, which takes room and slows every decode."""


@part
def route(memory: Memory, engines: Records, request: Record, now_s: float) -> None:
    """Set the request's engine, and the tokens that it is expected to compute there."""
    fleet = memory.fleet[0]
    if fleet.routing == GIVEN:
        return
    request.engine = request.order % len(engines)
    if fleet.routing == ROUND_ROBIN or len(engines) == 1:
        return
    least = 1e300
    # Starting where round-robin would spreads the ties.
    for turn in range(request.order, request.order + len(engines)):
        engine = engines[turn % len(engines)]
        cost, missed = float(engine.outstanding), 0
        if fleet.routing == KV_AWARE:
            cost = engine.owed_tokens + fleet.held_weight * engine.held_tokens
            if cost >= least:
                continue
            hit, _, near = longest_hit(memory, engine, request, now_s)
            missed = request.prompt - hit * fleet.block_tokens
            cost += fleet.missed_weight * missed + fleet.loaded_weight * (hit - near) * fleet.block_tokens
        if cost < least:
            least, request.engine, request.owed_tokens = cost, engine.index, missed
