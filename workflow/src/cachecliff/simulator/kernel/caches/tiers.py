"""The tiers below HBM: what goes down, what comes back, and how long each takes.

A tier moves one block at a time, loads and stores alike. An engine's host links move one in each direction.
"""

from cachecliff.simulator.kernel.caches.blocks import create, discard, enlist, find, unlist
from cachecliff.simulator.kernel.caches.holds import (
    PagedEngine,
    PagedRequest,
    PagedSim,
    cache_of,
    key_of,
)
from cachecliff.simulator.kernel.caches.lanes import is_kept

MAX_BACKLOG_S = 5.0
"""A tier below the first takes no store while it is this far behind. The first holds the engine up instead."""


def _pass_through(sim: PagedSim, engine: PagedEngine, depth: int, lane: int, now_s: float) -> float:
    cache = sim.caches[cache_of(sim, engine, depth)]
    took_s = sim.lanes[lane].tier_bytes / sim.depths[depth].bytes_per_s
    done_s: float = max(cache.busy_until_s, now_s) + took_s
    cache.busy_until_s = done_s
    sim.depths[depth].worked_s += took_s
    return done_s


def _is_behind(sim: PagedSim, engine: PagedEngine, depth: int, now_s: float) -> bool:
    return depth > 1 and sim.caches[cache_of(sim, engine, depth)].busy_until_s > now_s + MAX_BACKLOG_S


def _store(
    sim: PagedSim, engine: PagedEngine, depth: int, key: int, lane: int, now_s: float, after_s: float
) -> int:
    """Start to write a block that exists from `after_s` on, and give its slot."""
    cache, size = cache_of(sim, engine, depth), sim.lanes[lane].tier_bytes
    expired = find(sim.memory.table, cache, key, 0.0)
    if expired:
        discard(sim.memory.table, expired)
    at = create(sim.memory.table, cache, key, lane, size)
    sim.caches[cache].empty -= size
    if depth == 1:
        link_s = sim.lanes[lane].link_bytes / engine.link_bytes_per_s
        after_s = engine.outbound_s = max(engine.outbound_s, after_s) + link_s
    slot = sim.memory.table.slots[at]
    slot.ready_s = slot.busy_until_s = max(after_s, _pass_through(sim, engine, depth, lane, now_s))
    return at


def make_room(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """Evict until HBM is within its size. Tiers that add take what the one above them evicts."""
    fleet = sim.fleet[0]
    depths = len(sim.depths) if fleet.demoting else 1
    for depth in range(depths):
        cache = cache_of(sim, engine, depth)
        while sim.caches[cache].empty < 0:
            at = sim.memory.table.slots[cache].newer
            slot = sim.memory.table.slots[at]
            stored_s, alive = slot.busy_until_s, now_s - slot.used_s <= fleet.ttl_s
            if (
                depth + 1 < depths
                and slot.key >= 0
                and alive
                and not _is_behind(sim, engine, depth + 1, now_s)
            ):
                below = cache_of(sim, engine, depth + 1)
                copy = find(sim.memory.table, below, slot.key, now_s)
                if copy:
                    unlist(sim.memory.table, copy)
                else:
                    copy = _store(
                        sim, engine, depth + 1, slot.key, slot.lane, now_s, max(now_s, slot.ready_s)
                    )
                    stored_s = sim.memory.table.slots[copy].ready_s
                sim.memory.table.slots[copy].used_s = max(sim.memory.table.slots[copy].used_s, slot.used_s)
                enlist(sim.memory.table, copy, below)
            if depth == 0:
                # The step or load that overwrites the block cannot end before its store does.
                engine.fence_s = max(engine.fence_s, stored_s)
            discard(sim.memory.table, at)


def copy_down(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float, after_s: float
) -> None:
    """Copy the request's new prompt blocks to every tier, and refresh those there already.

    Each block goes just before the one that it follows in the order of eviction, so tails leave first.
    """
    fleet = sim.fleet[0]
    first, end = (
        request.stored_blocks,
        min(request.computed, max(request.named_tokens, request.prompt)) // fleet.block_tokens,
    )
    if fleet.demoting or first >= end:
        return
    request.stored_blocks = end
    for depth in range(1, len(sim.depths)):
        cache = newer = cache_of(sim, engine, depth)
        if first:
            newer = max(cache, find(sim.memory.table, cache, key_of(sim, request, first - 1, 0), now_s))
        for index in range(first * len(sim.lanes), end * len(sim.lanes)):
            block, lane = divmod(index, len(sim.lanes))
            if not is_kept(sim, request, block, lane):
                continue
            key = key_of(sim, request, block, lane)
            at = find(sim.memory.table, cache, key, now_s)
            if at:
                unlist(sim.memory.table, at)
            else:
                source = find(sim.memory.table, engine.index, key, now_s)
                if not source or _is_behind(sim, engine, depth, now_s):
                    continue
                oldest = sim.memory.table.slots[cache].newer
                while sim.caches[cache].empty < sim.lanes[lane].tier_bytes:
                    if oldest in (cache, newer) or sim.memory.table.slots[oldest].busy_until_s > now_s:
                        break
                    discard(sim.memory.table, oldest)
                    oldest = sim.memory.table.slots[cache].newer
                if sim.caches[cache].empty < sim.lanes[lane].tier_bytes:
                    break
                held = sim.memory.table.slots[source]
                at = _store(sim, engine, depth, key, lane, now_s, max(after_s, held.ready_s))
                if depth == 1:
                    held.busy_until_s = sim.memory.table.slots[at].ready_s
            sim.memory.table.slots[at].used_s = now_s
            enlist(sim.memory.table, at, newer)
            newer = at


def depth_of(sim: PagedSim, engine: PagedEngine, key: int, now_s: float) -> int:
    """Where the block is nearest, or -1."""
    for depth in range(len(sim.depths)):
        if find(sim.memory.table, cache_of(sim, engine, depth), key, now_s):
            return depth
    return -1


def load(sim: PagedSim, engine: PagedEngine, depth: int, key: int, lane: int, now_s: float) -> int:
    """Start to read a block into HBM, through the tiers above its own, and give its slot there."""
    fleet = sim.fleet[0]
    source = find(sim.memory.table, cache_of(sim, engine, depth), key, now_s)
    engine.inbound_s = max(engine.inbound_s, now_s) + sim.lanes[lane].link_bytes / engine.link_bytes_per_s
    ready_s = max(engine.inbound_s, sim.memory.table.slots[source].ready_s)
    for above in range(1, depth + 1):
        ready_s = max(ready_s, _pass_through(sim, engine, above, lane, now_s))
    ready_s += sim.depths[depth].delay_s
    sim.memory.table.slots[source].busy_until_s = ready_s
    if fleet.demoting and sim.depths[depth].stride:
        discard(sim.memory.table, source)
    at = create(sim.memory.table, engine.index, key, lane, sim.lanes[lane].hbm_bytes)
    sim.caches[engine.index].empty -= sim.lanes[lane].hbm_bytes
    sim.memory.table.slots[at].ready_s = ready_s
    return at
