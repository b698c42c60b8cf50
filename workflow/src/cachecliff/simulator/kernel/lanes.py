"""Which blocks each kind of layer needs, as vLLM's hybrid cache manager has it.

Lane 0 attends to the whole context and needs every block. A window needs only its last blocks, and a recurrent
layer only its state. Those are kept for reuse only at *checkpoints*: the prompt's end, and the junction at which
the request left a cached prefix that had none.
"""

from cachecliff.jit import part
from cachecliff.simulator.kernel.state import Memory, Record


@part
def first_needed(lane: Record, tokens: int, block_tokens: int) -> int:
    """The first block that is still read once this many tokens are computed."""
    return max(tokens - lane.reach_tokens, 0) // block_tokens if lane.reach_tokens else 0


@part
def _most_states(memory: Memory) -> int:
    """The state that a request starts from, and one for each step under way."""
    states: int = 2 + memory.fleet[0].lookahead
    return states


@part
def footprint_bytes(memory: Memory, settled: int, tokens: int) -> int:
    """The HBM of a request that has computed `settled` tokens and is computing up to `tokens`."""
    size, total = memory.fleet[0].block_tokens, 0
    for index in range(len(memory.lanes)):
        lane = memory.lanes[index]
        blocks = (tokens + size - 1) // size - first_needed(lane, settled, size)
        if lane.recurrent:
            blocks = min(blocks, _most_states(memory))
        total += blocks * lane.hbm_bytes
    return total


@part
def peak_bytes(memory: Memory, cached: int, tokens: int) -> int:
    """The most HBM that a request takes on its way from `cached` tokens to `tokens`."""
    fleet, total = memory.fleet[0], 0
    size, in_flight = fleet.block_tokens, fleet.budget * (1 + fleet.lookahead)
    for index in range(len(memory.lanes)):
        lane = memory.lanes[index]
        blocks = (tokens + size - 1) // size - first_needed(lane, cached, size)
        if lane.reach_tokens:
            blocks = min(
                blocks,
                _most_states(memory)
                if lane.recurrent
                else (lane.reach_tokens + in_flight + size - 1) // size + 1,
            )
        total += blocks * lane.hbm_bytes
    return total


@part
def is_kept(memory: Memory, request: Record, block: int, index: int) -> bool:
    lane, size = memory.lanes[index], memory.fleet[0].block_tokens
    if not lane.reach_tokens:
        return True
    for end in ((request.prompt - 1) // size, request.prompt // size, request.junction + 0):
        if first_needed(lane, end * size, size) <= block < end:
            return True
    return False


@part
def chunk_tokens(memory: Memory, request: Record, tokens: int) -> int:
    """A state exists only where a chunk ends, so with recurrent layers a chunk stops at a checkpoint."""
    size = memory.fleet[0].block_tokens
    if memory.lanes[len(memory.lanes) - 1].recurrent and memory.fleet[0].caching:
        for end in ((request.prompt - 1) // size * size, request.junction * size):
            if request.computed < end:
                tokens = min(tokens, end - request.computed)
    return tokens
