"""Which blocks each kind of layer needs, as vLLM's hybrid cache manager has it.

Lane 0 attends to the whole context and needs every block. A window needs only its last blocks, and a recurrent
layer only its state. Those are kept for reuse only at *checkpoints*: the prompt's end, and the junction at which
the request left a cached prefix that had none.
"""

from cachecliff.simulator.kernel.caches.holds import PagedRequest
from cachecliff.simulator.kernel.state import AnySim, Engine, Lane


def first_needed(lane: Lane, tokens: int, block_tokens: int) -> int:
    """The first block that is still read once this many tokens are computed."""
    return max(tokens - lane.reach_tokens, 0) // block_tokens if lane.reach_tokens else 0


def footprint_bytes(sim: AnySim, engine: Engine, settled: int, tokens: int, in_flight: int) -> int:
    """The most HBM that a request takes from `settled` tokens up to `tokens`, with `in_flight` at a time."""
    size, total = sim.fleet[0].block_tokens, 0
    for index in range(sim.fleet[0].lanes):
        lane = sim.lanes[engine.first_lane + index]
        blocks = (tokens + size - 1) // size - first_needed(lane, settled, size)
        if lane.recurrent:
            # The state that it starts from, one for each step under way, and one for each draft.
            blocks = min(blocks, 2 + engine.overlap) + engine.drafts
        elif lane.reach_tokens:
            blocks = min(blocks, (lane.reach_tokens + in_flight + size - 1) // size + 1)
        total += blocks * lane.hbm_bytes
    return total


def peak_bytes(sim: AnySim, engine: Engine, cached: int, tokens: int) -> int:
    """The most HBM that a request takes on its way from `cached` tokens to `tokens`."""
    in_flight = engine.step_tokens * (1 + engine.overlap) + engine.lookahead_tokens + engine.drafts
    return footprint_bytes(sim, engine, cached, tokens, in_flight)


def is_kept(lane: Lane, request: PagedRequest, block: int, size: int) -> bool:
    if not lane.reach_tokens:
        return True
    for end in ((request.prompt - 1) // size, request.prompt // size, request.junction + 0):
        if first_needed(lane, end * size, size) <= block < end:
            return True
    return False


def chunk_tokens(sim: AnySim, request: PagedRequest, tokens: int) -> int:
    """A state exists only where a chunk ends, so with recurrent layers a chunk stops at a checkpoint."""
    fleet = sim.fleet[0]
    if sim.lanes[fleet.lanes - 1].recurrent and fleet.caching:
        size = fleet.block_tokens
        for end in ((request.prompt - 1) // size * size, request.junction * size):
            if request.computed < end:
                tokens = min(tokens, end - request.computed)
    return tokens
