"""The state of the paged cache, and which of its blocks a request holds."""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.caches.blocks import SlotTable, check_size, enlist, table_of
from cachecliff.simulator.kernel.names import name_of
from cachecliff.simulator.kernel.state import (
    Engine,
    Queue,
    Record,
    Records,
    Request,
    Setup,
    Sim,
    Small,
    Values,
    columns,
    records,
)

MAX_LOADS = 4096
"""At a time on one engine. vLLM sets no limit, but the arrays need one."""


class Hold(Record):
    """A request's use of a slot. Entry 0 is the allocator: the first free entry, and how many were ever used."""

    slot: Small
    block: Small
    earlier: Small


class PagedRequest(Request):
    held_bytes: int
    loose_bytes: int
    """The blocks that it has in HBM and that nobody can look up."""
    reserved_bytes: int
    """While it fetches: what the rest of its prompt will take."""
    moved_s: float
    moved_step: Small
    """Its latest transfer ends at `moved_s`, and no step before this one can report that."""
    last_step: Small
    gained: Small
    rejected: Small
    """Like `gained`, which is the outputs, the drafts that its latest step rejected."""
    room_tokens: Small
    """It has blocks for this many."""
    quiet_until: Small
    """Up to this many computed tokens, it begins, fills and leaves behind no block."""
    cached_blocks: Small
    """How far its blocks can be looked up."""
    stored_blocks: Small
    """How far the tiers have been offered them."""
    local_blocks: Small
    local_full_blocks: Small
    """Like `local_blocks`, what its latest lookup found in HBM. This is of full attention alone."""
    junction: Small
    """The block at which it left a cached prefix that had no checkpoint."""
    full_holds: Small
    sparse_holds: Small
    """Like `full_holds`, the latest of a chain. These are of the window and recurrent lanes."""
    drafted: bool
    """Its prefill has ended, so it has a token to decode from, and any drafts."""
    fetching: bool
    pinned: bool
    """It has left a prefill engine, which keeps its blocks until they are `pulled`."""
    pulled: bool


class PagedEngine(Engine):
    connected: bool
    """Whether it has a KV connector, to a tier or to another pool."""
    finished: Queue
    """Requests that have left, and that the tiers have yet to hear of."""
    freeing: Queue
    """Those whose blocks it keeps for one more turn: it had counted on fewer drafts, and gave them another step."""
    reported: int
    """The latest step whose result it has."""
    reserved_bytes: int
    flush_s: float
    """The next step starts no sooner, because it reuses a block that is being stored."""
    retry_s: float
    """The earliest end of a transfer for which the latest turn passed a request over."""
    budget: int
    """The tokens that are left of the step being chosen."""
    preempted: bool
    prefilling: bool
    """Like `preempted`, of the step being chosen: whether it goes on with a prefill."""
    next_loaded: int
    next_waiting: int
    """Like `next_loaded`, how far the turn has come through a queue."""


class Paged(NamedTuple):
    table: SlotTable
    holds: Records[Hold]
    seen: Values[int]
    """A bit for each block of each request: whether it has offered the block to a tier, or loaded it."""
    scratch: Values[int]
    """The slots of one transfer."""


PagedSim = Sim[PagedRequest, PagedEngine, Paged]


def memory_of(setup: Setup) -> Paged:
    """The arrays are as long as a run could need."""
    sim, fleet, engines = setup.sim, setup.sim.fleet[0], columns(setup.sim.engines)
    engines["connected"] = (engines["depths"] > 1) | (fleet.twins > 0)
    blocks = columns(sim.requests)["final"] // fleet.block_tokens + 1
    total, longest = int(blocks.sum() * fleet.lanes), int(blocks.max() * fleet.lanes)
    holders = 2 * setup.workload.clients + len(engines) if fleet.closed else len(blocks)
    if not fleet.twins:  # A prefill engine has no limit on the requests that wait to be pulled.
        holders = min(holders, int(np.sum(engines["max_seqs"] + MAX_LOADS * engines["connected"])))
    count = 0
    for pool, layout in zip(setup.deployment.pools, setup.layouts, strict=True):
        copies, hbm, sizes = (
            pool.replicas * pool.ranks,
            layout.depths[0],
            [one.hbm_bytes for one in layout.lanes],
        )
        # Duplicates outlast their request only where preemption can make them, and a tier has none.
        in_hbm = hbm.capacity_bytes // min(sizes) + longest
        count += total if hbm.capacity_bytes >= total * max(sizes) else copies * in_hbm
        for tier in layout.depths[1:]:
            each = tier.capacity_bytes // min(one.tier_bytes for one in layout.lanes) + in_hbm
            count += min(total, each * (1 if tier.shared else copies)) + len(blocks)
    held = min(total, 2 * holders * longest)
    return Paged(
        table_of(sim.caches, count),
        records(Hold, check_size(1 + held)),
        np.zeros((total // 8 + 1) * (len(sim.depths) > 1), np.uint8),
        np.zeros(longest, np.int32),
    )


def key_of(sim: PagedSim, request: Request, block: int, lane: int) -> int:
    """Equal keys mean equal KV. Those of outputs that the log does not name are negative."""
    fleet = sim.fleet[0]
    key = name_of(fleet, sim.ids, request, block) * fleet.lanes + lane
    return key if (block + 1) * fleet.block_tokens <= max(request.named_tokens, request.prompt) else -1 - key


def hold(memory: Paged, request: PagedRequest, at: int, block: int) -> None:
    """Count the request as a user of a slot that is not in the list."""
    allocator, slot = memory.holds[0], memory.table.slots[at]
    node = allocator.earlier
    if node:
        allocator.earlier = memory.holds[node].earlier
    else:
        allocator.block += 1
        node = allocator.block
    held = memory.holds[node]
    held.slot, held.block = at, block
    if slot.lane:
        held.earlier, request.sparse_holds = request.sparse_holds, node
    else:
        held.earlier, request.full_holds = request.full_holds, node
    slot.users += 1
    request.held_bytes += slot.bytes


def let_go(memory: Paged, request: PagedRequest, node: int, now_s: float) -> int:
    """Undo one `hold`, and give the one before it."""
    held = memory.holds[node]
    slot = memory.table.slots[held.slot]
    slot.users -= 1
    request.held_bytes -= slot.bytes
    if not slot.users:
        slot.used_s = now_s
        enlist(memory.table, held.slot, slot.cache)
    earlier = held.earlier
    held.earlier, memory.holds[0].earlier = memory.holds[0].earlier, node
    return earlier
