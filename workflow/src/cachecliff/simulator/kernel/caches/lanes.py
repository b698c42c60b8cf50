"""Which blocks each kind of layer needs, as vLLM's hybrid cache manager has it.

Lane 0 attends to the whole context and needs every block. A window needs only its last blocks, and a recurrent
layer only its state. Those are kept for reuse only at *checkpoints*: the prompt's end, and the junction at which
the request left a cached prefix that had none.
"""

from cachecliff.simulator.kernel.caches.holds import PagedRequest, PagedSim
from cachecliff.simulator.kernel.state import Lane


def first_needed(lane: Lane, tokens: int, block_tokens: int) -> int:
    """The first block that is still read once this many tokens are computed."""
    return max(tokens - lane.reach_tokens, 0) // block_tokens if lane.reach_tokens else 0


def _most_states(sim: PagedSim) -> int:
    """The state that a request starts from, and one for each step under way."""
    states: int = 2 + sim.engines[0].overlap
    return states


def footprint_bytes(sim: PagedSim, settled: int, tokens: int) -> int:
    """The HBM of a request that has computed `settled` tokens and is computing up to `tokens`."""
    size, total = sim.fleet[0].block_tokens, 0
    for index in range(len(sim.lanes)):
        lane = sim.lanes[index]
        blocks = (tokens + size - 1) // size - first_needed(lane, settled, size)
        if lane.recurrent:
            blocks = min(blocks, _most_states(sim))
        total += blocks * lane.hbm_bytes
    return total


def peak_bytes(sim: PagedSim, cached: int, tokens: int) -> int:
    """The most HBM that a request takes on its way from `cached` tokens to `tokens`."""
    fleet, total = sim.fleet[0], 0
    size, in_flight = fleet.block_tokens, sim.engines[0].step_tokens * (1 + sim.engines[0].overlap)
    for index in range(len(sim.lanes)):
        lane = sim.lanes[index]
        blocks = (tokens + size - 1) // size - first_needed(lane, cached, size)
        if lane.reach_tokens:
            blocks = min(
                blocks,
                _most_states(sim)
                if lane.recurrent
                else (lane.reach_tokens + in_flight + size - 1) // size + 1,
            )
        total += blocks * lane.hbm_bytes
    return total


def is_kept(sim: PagedSim, request: PagedRequest, block: int, index: int) -> bool:
    lane, size = sim.lanes[index], sim.fleet[0].block_tokens
    if not lane.reach_tokens:
        return True
    for end in ((request.prompt - 1) // size, request.prompt // size, request.junction + 0):
        if first_needed(lane, end * size, size) <= block < end:
            return True
    return False


def chunk_tokens(sim: PagedSim, request: PagedRequest, tokens: int) -> int:
    """A state exists only where a chunk ends, so with recurrent layers a chunk stops at a checkpoint."""
    size = sim.fleet[0].block_tokens
    if sim.lanes[len(sim.lanes) - 1].recurrent and sim.fleet[0].caching:
        for end in ((request.prompt - 1) // size * size, request.junction * size):
            if request.computed < end:
                tokens = min(tokens, end - request.computed)
    return tokens
