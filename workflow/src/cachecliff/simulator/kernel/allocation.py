"""A request's blocks in HBM: the prefix that it finds, the blocks that it adds, and giving them back."""

from cachecliff.jit import part
from cachecliff.simulator.kernel.blocks import create, find, hold, key_of, let_go, unlist
from cachecliff.simulator.kernel.lanes import first_needed, footprint_bytes, is_kept, peak_bytes
from cachecliff.simulator.kernel.state import Memory, Record
from cachecliff.simulator.kernel.tiers import copy_down, depth_of, load, make_room


@part
def free_bytes(memory: Memory, engine: Record) -> int:
    free: int = memory.caches[engine.index].empty + memory.caches[engine.index].idle
    return free


@part
def longest_hit(memory: Memory, engine: Record, request: Record, now_s: float) -> tuple[int, int, int]:
    """In blocks: the prefix that can be reused, the prefix of full attention alone, and that part in HBM."""
    size = memory.fleet[0].block_tokens
    most = (request.length - 1) // size * memory.fleet[0].caching
    full = near = 0
    while full < most:
        depth = depth_of(memory, engine, key_of(memory, request, full, 0), now_s)
        if depth < 0:
            break
        full += 1
        near += depth == 0
    hit, lane, block = full, 1, full - 1
    while lane < len(memory.lanes):
        if block < first_needed(memory.lanes[lane], hit * size, size):
            lane, block = lane + 1, hit - 1
        elif depth_of(memory, engine, key_of(memory, request, block, lane), now_s) < 0:
            # No longer prefix can do without this block, and the other lanes must agree to the shorter one.
            hit, lane, block = block, 1, block - 1
        else:
            block -= 1
    return hit, full, min(near, hit)


@part
def adopt_prefix(memory: Memory, engine: Record, request: Record, reserved: int, now_s: float) -> bool:
    """Take the cached prefix if the whole prompt fits. A load must also leave `reserved` bytes to others."""
    size = memory.fleet[0].block_tokens
    hit, full, _ = longest_hit(memory, engine, request, now_s)
    need, loads = peak_bytes(memory, hit * size, request.length), False
    for lane in range(len(memory.lanes)):
        for block in range(first_needed(memory.lanes[lane], hit * size, size), hit):
            at = find(memory, engine.index, key_of(memory, request, block, lane), now_s)
            loads = loads or not at or memory.slots[at].ready_s > now_s
            if memory.slots[at].users:
                need -= memory.slots[at].bytes
    if need + reserved * loads > free_bytes(memory, engine):
        return False
    request.loaded_s = now_s
    for lane in range(len(memory.lanes)):
        for block in range(first_needed(memory.lanes[lane], hit * size, size), hit):
            key = key_of(memory, request, block, lane)
            at, depth = find(memory, engine.index, key, now_s), 0
            if not at:
                depth = depth_of(memory, engine, key, now_s)
                at = load(memory, engine, depth, key, lane, now_s)
            elif not memory.slots[at].users:
                unlist(memory, at)
            hold(memory, request, at, block)
            request.loaded_s = max(request.loaded_s, memory.slots[at].ready_s)
            if lane == 0 and request.counted and not request.preemptions:
                memory.depths[depth].hit_tokens += size
    request.computed, request.cached_blocks = hit * size, hit
    request.junction = full if full > hit else 0
    request.last_chunk = request.quiet_until = request.stored_blocks = 0
    if not request.preemptions:
        request.cached_tokens, request.admitted_s = request.computed, now_s
    if loads:
        step_fence_s, engine.fence_s = engine.fence_s, now_s
        make_room(memory, engine, now_s)
        request.loaded_s, engine.fence_s = max(request.loaded_s, engine.fence_s), step_fence_s
        copy_down(memory, engine, request, now_s, now_s)
    return True


@part
def _leave_windows(memory: Memory, request: Record, settled: int, now_s: float) -> None:
    node, later = request.sparse_holds + 0, 0
    while node:
        held = memory.holds[node]
        lane = memory.lanes[memory.slots[held.slot].lane]
        if held.block >= first_needed(lane, settled, memory.fleet[0].block_tokens):
            later, node = node, held.earlier
            continue
        node = let_go(memory, request, node, now_s)
        if later:
            memory.holds[later].earlier = node
        else:
            request.sparse_holds = node


@part
def extend(memory: Memory, engine: Record, request: Record, tokens: int, now_s: float) -> bool:
    """Take the blocks for the next `tokens`, if there is room. A full one can be hit from now on."""
    fleet = memory.fleet[0]
    size, end = fleet.block_tokens, request.computed + tokens
    settled = request.computed - request.last_chunk * fleet.lookahead
    _leave_windows(memory, request, settled, now_s)
    more = footprint_bytes(memory, settled, end) - request.held_bytes - request.loose_bytes
    if more > free_bytes(memory, engine):
        return False
    request.loose_bytes += more
    memory.caches[engine.index].empty -= more
    make_room(memory, engine, now_s)
    for block in range(request.cached_blocks, end // size * fleet.caching):
        for index in range(len(memory.lanes)):
            lane = memory.lanes[index]
            if is_kept(memory, request, block, index) and (not lane.recurrent or end == (block + 1) * size):
                key = key_of(memory, request, block, index)
                hold(memory, request, create(memory, engine.index, key, index, lane.hbm_bytes), block)
                request.loose_bytes -= lane.hbm_bytes
    request.cached_blocks = end // size

    # Up to `quiet_until` tokens no block is begun, filled or left behind, so there is nothing to do here.
    quiet = (end + size - 1) // size * size - 1
    for index in range(1, len(memory.lanes)):
        lane = memory.lanes[index]
        leaves = (first_needed(lane, settled, size) + 1) * size + lane.reach_tokens
        quiet = min(quiet, leaves + fleet.lookahead if request.computed >= request.length - 1 else 0)
        quiet *= request.last_chunk == 1
    request.quiet_until = quiet
    return True


@part
def release(memory: Memory, engine: Record, request: Record, now_s: float) -> None:
    """Tails go first, so that they are evicted first."""
    while request.full_holds:
        request.full_holds = let_go(memory, request, request.full_holds, now_s)
    while request.sparse_holds:
        request.sparse_holds = let_go(memory, request, request.sparse_holds, now_s)
    memory.caches[engine.index].empty += request.loose_bytes
    request.loose_bytes = request.computed = 0
