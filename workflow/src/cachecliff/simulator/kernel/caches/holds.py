"""The state of the paged cache, and which of its blocks a request holds."""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.caches.blocks import Table, check_size, enlist, table_of
from cachecliff.simulator.kernel.names import name_of
from cachecliff.simulator.kernel.state import (
    Engine,
    Record,
    Records,
    Request,
    Setup,
    Sim,
    Small,
    columns,
    records,
)


class Hold(Record):
    """A request's use of a slot. Entry 0 is the allocator: the first free entry, and how many were ever used."""

    slot: Small
    block: Small
    earlier: Small


class PagedRequest(Request):
    held_bytes: int
    loose_bytes: int
    """The blocks that it has in HBM and that nobody can look up."""
    loaded_s: float
    quiet_until: Small
    """Up to this many computed tokens, it begins, fills and leaves behind no block."""
    cached_blocks: Small
    stored_blocks: Small
    junction: Small
    """The block at which it left a cached prefix that had no checkpoint."""
    full_holds: Small
    sparse_holds: Small
    """Like `full_holds`, the latest of a chain. These are of the window and recurrent lanes."""


class PagedEngine(Engine):
    preempted: bool
    """Whether the step being chosen has preempted."""


class Paged(NamedTuple):
    table: Table
    holds: Records[Hold]


PagedSim = Sim[PagedRequest, PagedEngine, Paged]


def memory_of(setup: Setup) -> Paged:
    """The arrays are as long as a run could need."""
    sim, layout = setup.sim, setup.layouts[0]
    lanes, engines = columns(sim.lanes), len(sim.engines)
    blocks = columns(sim.requests)["final"] // layout.block_tokens + 1
    total, longest = int(blocks.sum()) * len(lanes), int(blocks.max()) * len(lanes)
    # Duplicates outlast their request only where preemption can make them, and a tier has none.
    in_hbm = layout.depths[0].capacity_bytes // int(lanes["hbm_bytes"].min())
    never_full = layout.depths[0].capacity_bytes >= total * int(lanes["hbm_bytes"].max())
    count = total if never_full else engines * (in_hbm + longest)
    for depth in layout.depths[1:]:
        each = depth.capacity_bytes // int(lanes["tier_bytes"].min()) + in_hbm + longest
        count += min(total, each) if depth.shared else min(total, engines * each)
    held = 1 + min(total, engines * 2 * int(np.max(columns(sim.engines)["max_seqs"])) * longest)
    return Paged(table_of(sim.caches, count), records(Hold, check_size(held)))


def key_of(sim: PagedSim, request: Request, block: int, lane: int) -> int:
    """Equal keys mean equal KV. Those of outputs that the log does not name are negative."""
    fleet = sim.fleet[0]
    key = name_of(fleet, sim.ids, request, block) * fleet.lanes + lane
    return key if (block + 1) * fleet.block_tokens <= max(request.named_tokens, request.prompt) else -1 - key


def cache_of(sim: PagedSim, engine: Engine, depth: int) -> int:
    return sim.depths[depth].first_cache + engine.index * sim.depths[depth].stride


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
