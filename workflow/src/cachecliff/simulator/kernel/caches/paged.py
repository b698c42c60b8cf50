"""A request's blocks in HBM: the prefix that it finds, the blocks that it adds, and giving them back."""

from cachecliff.simulator.kernel.caches.blocks import create, find, unlist
from cachecliff.simulator.kernel.caches.holds import PagedEngine, PagedRequest, PagedSim, hold, key_of, let_go
from cachecliff.simulator.kernel.caches.lanes import first_needed, footprint_bytes, is_kept, peak_bytes
from cachecliff.simulator.kernel.caches.tiers import copy_down, depth_of, load, make_room


def free_bytes(sim: PagedSim, engine: PagedEngine) -> int:
    free: int = sim.caches[engine.index].empty + sim.caches[engine.index].idle
    return free


def longest_hit(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float
) -> tuple[int, int, int]:
    """In blocks: the prefix that can be reused, the prefix of full attention alone, and that part in HBM."""
    size = sim.fleet[0].block_tokens
    most = (request.length - 1) // size * sim.fleet[0].caching
    full = near = 0
    while full < most:
        depth = depth_of(sim, engine, key_of(sim, request, full, 0), now_s)
        if depth < 0:
            break
        full += 1
        near += depth == 0
    hit, lane, block = full, 1, full - 1
    while lane < len(sim.lanes):
        if block < first_needed(sim.lanes[lane], hit * size, size):
            lane, block = lane + 1, hit - 1
        elif depth_of(sim, engine, key_of(sim, request, block, lane), now_s) < 0:
            # No longer prefix can do without this block, and the other lanes must agree to the shorter one.
            hit, lane, block = block, 1, block - 1
        else:
            block -= 1
    return hit, full, min(near, hit)


def adopt_prefix(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, reserved: int, now_s: float
) -> bool:
    """Take the cached prefix if the whole prompt fits. A load must also leave `reserved` bytes to others."""
    size = sim.fleet[0].block_tokens
    hit, full, _ = longest_hit(sim, engine, request, now_s)
    need, loads = peak_bytes(sim, hit * size, request.length), False
    for lane in range(len(sim.lanes)):
        for block in range(first_needed(sim.lanes[lane], hit * size, size), hit):
            at = find(sim.memory.table, engine.index, key_of(sim, request, block, lane), now_s)
            loads = loads or not at or sim.memory.table.slots[at].ready_s > now_s
            if sim.memory.table.slots[at].users:
                need -= sim.memory.table.slots[at].bytes
    if need + reserved * loads > free_bytes(sim, engine):
        return False
    request.loaded_s = now_s
    for lane in range(len(sim.lanes)):
        for block in range(first_needed(sim.lanes[lane], hit * size, size), hit):
            key = key_of(sim, request, block, lane)
            at, depth = find(sim.memory.table, engine.index, key, now_s), 0
            if not at:
                depth = depth_of(sim, engine, key, now_s)
                at = load(sim, engine, depth, key, lane, now_s)
            elif not sim.memory.table.slots[at].users:
                unlist(sim.memory.table, at)
            hold(sim.memory, request, at, block)
            request.loaded_s = max(request.loaded_s, sim.memory.table.slots[at].ready_s)
            if lane == 0 and request.counted and not request.preemptions:
                sim.depths[depth].hit_tokens += size
    request.computed, request.cached_blocks = hit * size, hit
    request.junction = full if full > hit else 0
    request.last_chunk = request.quiet_until = request.stored_blocks = 0
    if not request.preemptions:
        request.cached_tokens, request.admitted_s = request.computed, now_s
    if loads:
        step_fence_s, engine.fence_s = engine.fence_s, now_s
        make_room(sim, engine, now_s)
        request.loaded_s, engine.fence_s = max(request.loaded_s, engine.fence_s), step_fence_s
        copy_down(sim, engine, request, now_s, now_s)
    return True


def _leave_windows(sim: PagedSim, request: PagedRequest, settled: int, now_s: float) -> None:
    node, later = request.sparse_holds + 0, 0
    while node:
        held = sim.memory.holds[node]
        lane = sim.lanes[sim.memory.table.slots[held.slot].lane]
        if held.block >= first_needed(lane, settled, sim.fleet[0].block_tokens):
            later, node = node, held.earlier
            continue
        node = let_go(sim.memory, request, node, now_s)
        if later:
            sim.memory.holds[later].earlier = node
        else:
            request.sparse_holds = node


def extend(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, now_s: float) -> bool:
    """Take the blocks for the next `tokens`, if there is room. A full one can be hit from now on."""
    fleet = sim.fleet[0]
    size, end = fleet.block_tokens, request.computed + tokens
    settled = request.computed - request.last_chunk * sim.engines[0].overlap
    _leave_windows(sim, request, settled, now_s)
    more = footprint_bytes(sim, settled, end) - request.held_bytes - request.loose_bytes
    if more > free_bytes(sim, engine):
        return False
    request.loose_bytes += more
    sim.caches[engine.index].empty -= more
    make_room(sim, engine, now_s)
    for block in range(request.cached_blocks, end // size * fleet.caching):
        for index in range(len(sim.lanes)):
            lane = sim.lanes[index]
            if is_kept(sim, request, block, index) and (not lane.recurrent or end == (block + 1) * size):
                key = key_of(sim, request, block, index)
                hold(
                    sim.memory,
                    request,
                    create(sim.memory.table, engine.index, key, index, lane.hbm_bytes),
                    block,
                )
                request.loose_bytes -= lane.hbm_bytes
    request.cached_blocks = end // size

    # Up to `quiet_until` tokens no block is begun, filled or left behind, so there is nothing to do here.
    quiet = (end + size - 1) // size * size - 1
    for index in range(1, len(sim.lanes)):
        lane = sim.lanes[index]
        leaves = (first_needed(lane, settled, size) + 1) * size + lane.reach_tokens
        quiet = min(quiet, leaves + sim.engines[0].overlap if request.computed >= request.length - 1 else 0)
        quiet *= request.last_chunk == 1
    request.quiet_until = quiet
    return True


def release(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    """Tails go first, so that they are evicted first."""
    while request.full_holds:
        request.full_holds = let_go(sim.memory, request, request.full_holds, now_s)
    while request.sparse_holds:
        request.sparse_holds = let_go(sim.memory, request, request.sparse_holds, now_s)
    sim.caches[engine.index].empty += request.loose_bytes
    request.loose_bytes = request.computed = 0
