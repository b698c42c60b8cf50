"""The tiers below HBM: what goes down, what comes back, and how long each takes.

A tier moves one block at a time, loads and stores alike. An engine's host links move one in each direction.
"""

from cachecliff.jit import part
from cachecliff.simulator.kernel.blocks import cache_of, create, discard, enlist, find, key_of, unlist
from cachecliff.simulator.kernel.lanes import is_kept
from cachecliff.simulator.kernel.state import Memory, Record

MAX_BACKLOG_S = 5.0
"""A tier below the first takes no store while it is this far behind. The first holds the engine up instead."""


@part
def _pass_through(memory: Memory, engine: Record, depth: int, lane: int, now_s: float) -> float:
    cache = memory.caches[cache_of(memory, engine, depth)]
    took_s = memory.lanes[lane].tier_bytes / memory.depths[depth].bytes_per_s
    done_s: float = max(cache.busy_until_s, now_s) + took_s
    cache.busy_until_s = done_s
    memory.depths[depth].worked_s += took_s
    return done_s


@part
def _is_behind(memory: Memory, engine: Record, depth: int, now_s: float) -> bool:
    return depth > 1 and memory.caches[cache_of(memory, engine, depth)].busy_until_s > now_s + MAX_BACKLOG_S


@part
def _store(
    memory: Memory, engine: Record, depth: int, key: int, lane: int, now_s: float, after_s: float
) -> int:
    """Start to write a block that exists from `after_s` on, and give its slot."""
    cache, size = cache_of(memory, engine, depth), memory.lanes[lane].tier_bytes
    expired = find(memory, cache, key, 0.0)
    if expired:
        discard(memory, expired)
    at = create(memory, cache, key, lane, size)
    memory.caches[cache].empty -= size
    if depth == 1:
        link_s = memory.lanes[lane].link_bytes / memory.fleet[0].link_bytes_per_s
        after_s = engine.outbound_s = max(engine.outbound_s, after_s) + link_s
    slot = memory.slots[at]
    slot.ready_s = slot.busy_until_s = max(after_s, _pass_through(memory, engine, depth, lane, now_s))
    return at


@part
def make_room(memory: Memory, engine: Record, now_s: float) -> None:
    """Evict until HBM is within its size. Tiers that add take what the one above them evicts."""
    fleet = memory.fleet[0]
    depths = len(memory.depths) if fleet.demoting else 1
    for depth in range(depths):
        cache = cache_of(memory, engine, depth)
        while memory.caches[cache].empty < 0:
            at = memory.slots[cache].newer
            slot = memory.slots[at]
            stored_s, alive = slot.busy_until_s, now_s - slot.used_s <= fleet.ttl_s
            if (
                depth + 1 < depths
                and slot.key >= 0
                and alive
                and not _is_behind(memory, engine, depth + 1, now_s)
            ):
                below = cache_of(memory, engine, depth + 1)
                copy = find(memory, below, slot.key, now_s)
                if copy:
                    unlist(memory, copy)
                else:
                    copy = _store(
                        memory, engine, depth + 1, slot.key, slot.lane, now_s, max(now_s, slot.ready_s)
                    )
                    stored_s = memory.slots[copy].ready_s
                memory.slots[copy].used_s = max(memory.slots[copy].used_s, slot.used_s)
                enlist(memory, copy, below)
            if depth == 0:
                # The step or load that overwrites the block cannot end before its store does.
                engine.fence_s = max(engine.fence_s, stored_s)
            discard(memory, at)


@part
def copy_down(memory: Memory, engine: Record, request: Record, now_s: float, after_s: float) -> None:
    """Copy the request's new prompt blocks to every tier, and refresh those there already.

    Each block goes just before the one that it follows in the order of eviction, so tails leave first.
    """
    fleet = memory.fleet[0]
    first, end = request.stored_blocks, min(request.computed, request.storable_tokens) // fleet.block_tokens
    if fleet.demoting or first >= end:
        return
    request.stored_blocks = end
    for depth in range(1, len(memory.depths)):
        cache = newer = cache_of(memory, engine, depth)
        if first:
            newer = max(cache, find(memory, cache, key_of(memory, request, first - 1, 0), now_s))
        for index in range(first * len(memory.lanes), end * len(memory.lanes)):
            block, lane = divmod(index, len(memory.lanes))
            if not is_kept(memory, request, block, lane):
                continue
            key = key_of(memory, request, block, lane)
            at = find(memory, cache, key, now_s)
            if at:
                unlist(memory, at)
            else:
                source = find(memory, engine.index, key, now_s)
                if not source or _is_behind(memory, engine, depth, now_s):
                    continue
                oldest = memory.slots[cache].newer
                while memory.caches[cache].empty < memory.lanes[lane].tier_bytes:
                    if oldest in (cache, newer) or memory.slots[oldest].busy_until_s > now_s:
                        break
                    discard(memory, oldest)
                    oldest = memory.slots[cache].newer
                if memory.caches[cache].empty < memory.lanes[lane].tier_bytes:
                    break
                held = memory.slots[source]
                at = _store(memory, engine, depth, key, lane, now_s, max(after_s, held.ready_s))
                if depth == 1:
                    held.busy_until_s = memory.slots[at].ready_s
            memory.slots[at].used_s = now_s
            enlist(memory, at, newer)
            newer = at


@part
def depth_of(memory: Memory, engine: Record, key: int, now_s: float) -> int:
    """Where the block is nearest, or -1."""
    for depth in range(len(memory.depths)):
        if find(memory, cache_of(memory, engine, depth), key, now_s):
            return depth
    return -1


@part
def load(memory: Memory, engine: Record, depth: int, key: int, lane: int, now_s: float) -> int:
    """Start to read a block into HBM, through the tiers above its own, and give its slot there."""
    fleet = memory.fleet[0]
    source = find(memory, cache_of(memory, engine, depth), key, now_s)
    engine.inbound_s = max(engine.inbound_s, now_s) + memory.lanes[lane].link_bytes / fleet.link_bytes_per_s
    ready_s = max(engine.inbound_s, memory.slots[source].ready_s)
    for above in range(1, depth + 1):
        ready_s = max(ready_s, _pass_through(memory, engine, above, lane, now_s))
    ready_s += memory.depths[depth].delay_s
    memory.slots[source].busy_until_s = ready_s
    if fleet.demoting and memory.depths[depth].stride:
        discard(memory, source)
    at = create(memory, engine.index, key, lane, memory.lanes[lane].hbm_bytes)
    memory.caches[engine.index].empty -= memory.lanes[lane].hbm_bytes
    memory.slots[at].ready_s = ready_s
    return at
