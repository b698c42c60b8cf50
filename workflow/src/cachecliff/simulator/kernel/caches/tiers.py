"""The tiers below a paged cache, by the rules of vLLM's offloading connector: what goes down, and what stays.

A transfer is over for the scheduler only once a step's result has reported it. Until then its blocks are
*pending*: they cannot be evicted, and a request that would hit one waits.
"""

from math import inf

from cachecliff.simulator.kernel import transfer
from cachecliff.simulator.kernel.caches.blocks import Slot, SlotTable, create, discard, enlist, find, unlist
from cachecliff.simulator.kernel.caches.holds import PagedEngine, PagedRequest, PagedSim, key_of
from cachecliff.simulator.kernel.caches.lanes import is_kept
from cachecliff.simulator.kernel.transfer import cache_of

RANK = 1 << 32
"""A request's blocks rank just below a multiple of this, the later ones lower, so that tails leave first."""


def is_pending(slot: Slot, engine: PagedEngine, now_s: float) -> bool:
    return slot.busy_until_s > now_s or (slot.mover == engine.index and slot.step > engine.reported)


def _is_behind(sim: PagedSim, engine: PagedEngine, depth: int, now_s: float) -> bool:
    """The first tier holds the engine up instead."""
    return depth > 1 and transfer.is_behind(sim, engine, depth, now_s)


def _bit(sim: PagedSim, request: PagedRequest, index: int) -> int:
    """Of `Paged.seen`. An `index` counts a request's blocks over all lanes."""
    return (request.first_private - sim.requests[0].first_private) * sim.fleet[0].lanes + index


def _marker(table: SlotTable, cache: int, request: PagedRequest) -> int:
    """A slot of no bytes, made when the request first uses the tier, below which its blocks rank."""
    at = find(table, cache, -1 - request.index, 0.0)
    if not at:
        at = create(table, cache, -1 - request.index, 0, 0)
        table.caches[cache].clock += 1
        table.slots[at].rank = table.caches[cache].clock * RANK
        enlist(table, at, cache)
    return at


def _place(table: SlotTable, at: int, rank: int, newer: int) -> None:
    """Put a slot where its rank belongs, which is somewhere before `newer`."""
    while table.slots[table.slots[newer].older].rank > rank:
        newer = table.slots[newer].older
    table.slots[at].rank = rank
    enlist(table, at, newer)


def use(sim: PagedSim, request: PagedRequest, at: int, index: int, newer: int, now_s: float) -> int:
    """Give a block the request's rank, unless a later request's is on it.

    Pass 0 as `newer` for the first block, and then what the call before gave.
    """
    table, bit = sim.memory.table, _bit(sim, request, index)
    slot = table.slots[at]
    slot.used_s = now_s
    if sim.depths[1].native and sim.memory.seen[bit >> 3] >> (bit & 7) & 1:
        return newer
    sim.memory.seen[bit >> 3] |= 1 << (bit & 7)
    if not newer or table.slots[newer].cache != slot.cache:
        newer = _marker(table, slot.cache, request)
    rank = (table.slots[newer].rank + RANK - 1) // RANK * RANK - 1 - index
    if slot.rank >= rank:
        return newer
    unlist(table, at)
    _place(table, at, rank, newer)
    return at


def _evict(sim: PagedSim, engine: PagedEngine, cache: int, kept: int, wanted: int, now_s: float) -> int:
    """Free `wanted` bytes if it can, from just after slot `kept` on. Gives the last slot that had to stay."""
    table = sim.memory.table
    while table.caches[cache].empty < wanted and table.slots[kept].newer != cache:
        at = table.slots[kept].newer
        slot = table.slots[at]
        if slot.key < 0 or slot.offer == table.caches[cache].offer or is_pending(slot, engine, now_s):
            kept = at
        else:
            discard(table, at)
    return kept


def _offer(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, depth: int, end: int, now_s: float
) -> int:
    """Store those of the request's blocks from `stored_blocks` to `end` that the tier lacks. Gives how far it got."""
    fleet, table, cache = sim.fleet[0], sim.memory.table, cache_of(sim, engine, depth)
    first, room, lanes = request.stored_blocks + 0, table.caches[cache], fleet.lanes
    room.offer += 1
    newer, missing = 0, end * lanes
    for index in range(first * lanes, end * lanes):
        if is_kept(sim.lanes[index % lanes], request, index // lanes, fleet.block_tokens):
            at = find(table, cache, key_of(sim, request, index // lanes, index % lanes), now_s)
            if not at:
                missing = min(missing, index)
                continue
            table.slots[at].offer = room.offer
            if table.slots[at].loading or not is_pending(table.slots[at], engine, now_s):
                newer = use(sim, request, at, index, newer, now_s)
    if missing == end * lanes or _is_behind(sim, engine, depth, now_s):
        return end

    newer, kept, tier_bytes, link_bytes, count = _marker(table, cache, request), cache, 0, 0, 0
    top, made, reached = table.slots[newer].rank - 1, sim.memory.scratch, end
    for index in range(missing, end * lanes):
        lane, key = sim.lanes[index % lanes], key_of(sim, request, index // lanes, index % lanes)
        if not is_kept(lane, request, index // lanes, fleet.block_tokens) or find(table, cache, key, now_s):
            continue
        if lane.reach_tokens and not find(table, engine.index, key, now_s):
            continue
        bit = _bit(sim, request, index)
        sim.memory.seen[bit >> 3] |= 1 << (bit & 7)
        expired = find(table, cache, key, 0.0) if room.ttl_s < inf else 0
        if expired:
            discard(table, expired)
            kept = cache
        if room.empty < lane.tier_bytes:
            kept = _evict(
                sim, engine, cache, kept, max(lane.tier_bytes, sim.depths[depth].freed_bytes), now_s
            )
            if room.empty < lane.tier_bytes:
                reached = min(reached, index // lanes) if room.capacity >= lane.tier_bytes else end
                continue
        at = made[count] = create(table, cache, key, index % lanes, lane.tier_bytes)
        table.slots[at].offer, table.slots[at].used_s = room.offer, now_s
        _place(table, at, top - index, newer)
        room.empty -= lane.tier_bytes
        newer, count = at, count + 1
        tier_bytes, link_bytes = tier_bytes + lane.tier_bytes, link_bytes + lane.link_bytes
    if count:
        # It is sent with the next step, and so that one's result is the first that can report it.
        end_s = transfer.store(sim, engine, depth, tier_bytes, link_bytes, now_s, engine.busy_until_s)
        step = engine.step + (engine.link_bytes_per_s < inf)
        for place in range(count):
            slot = table.slots[made[place]]
            slot.busy_until_s, slot.mover, slot.step = end_s, engine.index, step
            # Whichever step reuses the block in HBM must wait for the whole store.
            at = find(table, engine.index, slot.key, now_s) if depth == 1 else 0
            while at:
                if table.slots[at].key == slot.key and table.slots[at].cache == engine.index:
                    table.slots[at].busy_until_s = end_s
                at = table.slots[at].chained
        if depth == 1:
            request.moved_s, request.moved_step = end_s, step
    return reached


def copy_down(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, now_s: float) -> bool:
    """Offer every tier the new prompt blocks among the first `tokens`. False if some must be offered again."""
    fleet = sim.fleet[0]
    end = reached = min(tokens, request.prompt) // fleet.block_tokens
    if request.stored_blocks < end and not fleet.demoting:
        for depth in range(engine.depths - 1, 0, -1):
            reached = _offer(sim, engine, request, depth, end, now_s)
        request.stored_blocks = reached
    return reached == end


def refresh(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    """A finished request's blocks become the newest. vLLM's own tier knows only those that it stored or loaded."""
    fleet, table = sim.fleet[0], sim.memory.table
    blocks = request.prompt // fleet.block_tokens
    for depth in range(1, 1 if fleet.demoting else engine.depths):
        cache = newer = cache_of(sim, engine, depth)
        marker = find(table, cache, -1 - request.index, 0.0)
        if marker:
            discard(table, marker)
        table.caches[cache].clock += 1
        for index in range(blocks * fleet.lanes):
            bit = _bit(sim, request, index)
            if sim.depths[depth].native and not sim.memory.seen[bit >> 3] >> (bit & 7) & 1:
                continue
            at = find(table, cache, key_of(sim, request, index // fleet.lanes, index % fleet.lanes), now_s)
            if at:
                unlist(table, at)
                table.slots[at].rank, table.slots[at].used_s = table.caches[cache].clock * RANK, now_s
                enlist(table, at, newer)
                newer = at


def _demote(sim: PagedSim, engine: PagedEngine, slot: Slot, depth: int, now_s: float) -> None:
    """Move a block that is being evicted to the tier at `depth`."""
    table, lane, cache = sim.memory.table, sim.lanes[slot.lane], cache_of(sim, engine, depth)
    if slot.key < 0 or now_s - slot.used_s > sim.fleet[0].ttl_s or _is_behind(sim, engine, depth, now_s):
        return
    at = find(table, cache, slot.key, 0.0)
    if at:
        unlist(table, at)
    else:
        at = create(table, cache, slot.key, slot.lane, lane.tier_bytes)
        table.caches[cache].empty -= lane.tier_bytes
        end_s = transfer.store(sim, engine, depth, lane.tier_bytes, lane.link_bytes, now_s, now_s)
        table.slots[at].busy_until_s = end_s
        if depth == 1:
            engine.fence_s = max(engine.fence_s, end_s)
    table.slots[at].used_s = max(table.slots[at].used_s, slot.used_s)
    enlist(table, at, cache)


def make_room(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """Evict until HBM is within its size. Tiers that add take what the one above them evicts."""
    table, depths = sim.memory.table, engine.depths if sim.fleet[0].demoting else 1
    for depth in range(depths):
        cache = cache_of(sim, engine, depth)
        while table.caches[cache].empty < 0:
            at = table.slots[cache].newer
            if depth + 1 < depths:
                _demote(sim, engine, table.slots[at], depth + 1, now_s)
            elif depth == 0:
                engine.flush_s = max(engine.flush_s, table.slots[at].busy_until_s)
            discard(table, at)
