"""A request's blocks in HBM: the prefix that it finds or fetches, the blocks that it adds, and giving them back."""

from math import inf

from cachecliff.simulator.kernel import transfer
from cachecliff.simulator.kernel.caches.blocks import create, discard, enlist, find, unlist
from cachecliff.simulator.kernel.caches.holds import PagedEngine, PagedRequest, PagedSim, hold, key_of, let_go
from cachecliff.simulator.kernel.caches.lanes import first_needed, footprint_bytes, is_kept
from cachecliff.simulator.kernel.caches.tiers import is_pending, make_room, use
from cachecliff.simulator.kernel.transfer import cache_of


def free_bytes(sim: PagedSim, engine: PagedEngine) -> int:
    return sim.caches[engine.index].empty + sim.caches[engine.index].idle


def _in_tiers(sim: PagedSim, engine: PagedEngine, key: int, now_s: float) -> tuple[int, int]:
    """The nearest tier's slot for the block, and its depth. Both are 0 if none has it."""
    for depth in range(1, engine.depths):
        at = find(sim.memory.table, cache_of(sim, engine, depth), key, now_s)
        if at:
            return at + 0, depth
    return 0, 0


def _agreed(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, local: int, hit: int, now_s: float
) -> int:
    """The longest prefix within `hit` blocks that the other lanes have too: in HBM, or past `local` in a tier."""
    fleet, lane, block = sim.fleet[0], 1, hit - 1
    while lane < fleet.lanes and fleet.checkpoints:
        if block < max(first_needed(sim.lanes[lane], hit * fleet.block_tokens, fleet.block_tokens), local):
            lane, block = lane + 1, hit - 1
            continue
        key = key_of(sim, request, block, lane)
        if (
            _in_tiers(sim, engine, key, now_s)[0]
            if local >= 0
            else find(sim.memory.table, engine.index, key, now_s)
        ):
            block -= 1
        else:
            # No longer prefix can do without this block, and the other lanes must agree to the shorter one.
            hit, lane, block = block, 1, block - 1
    return hit


def look_up(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float
) -> tuple[int, int, int, int]:
    """In blocks: the hit in HBM and that of full attention alone there, and then the same with the tiers."""
    fleet = sim.fleet[0]
    # Whoever holds a block holds those before it, and frees them later. So HBM has no block without its prefix.
    near, most = 0, (request.length - 1) // fleet.block_tokens * fleet.caching
    while near < most:
        middle = (near + most) // 2
        if find(sim.memory.table, engine.index, key_of(sim, request, middle, 0), now_s):
            near = middle + 1
        else:
            most = middle
    local, far = _agreed(sim, engine, request, -1, near, now_s), near
    if engine.depths == 1:
        return local, near, local, near
    # vLLM asks its tier for the last token too, unless there are window layers.
    while far < (request.length - (fleet.lanes > 1)) // fleet.block_tokens:
        if not _in_tiers(sim, engine, key_of(sim, request, far, 0), now_s)[0]:
            break
        far += 1
    return local, near, _agreed(sim, engine, request, local, far, now_s), far


def _local_end(request: PagedRequest, lane: int) -> int:
    """The blocks before this come from HBM."""
    return request.local_blocks if lane else request.local_full_blocks


def pending_until_s(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, hit: int, now_s: float
) -> float:
    """When a transfer ends for which a load of the hit has to wait, or `inf` if there is none."""
    size = sim.fleet[0].block_tokens
    for lane in range(sim.fleet[0].lanes):
        for block in range(
            max(first_needed(sim.lanes[lane], hit * size, size), _local_end(request, lane)), hit
        ):
            slot = sim.memory.table.slots[_in_tiers(sim, engine, key_of(sim, request, block, lane), now_s)[0]]
            if is_pending(slot, engine, now_s) and (slot.mover == engine.index or not slot.loading):
                return slot.busy_until_s
    return inf


def shares(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, short: int, now_s: float
) -> bool:
    """Whether others hold `short` bytes of its hit in HBM, which it then need not find among the free blocks."""
    table, size = sim.memory.table, sim.fleet[0].block_tokens
    for lane in range(sim.fleet[0].lanes - 1, -1, -1):
        end = _local_end(request, lane)
        for block in range(first_needed(sim.lanes[lane], tokens, size), end):
            if short <= 0 or (lane == 0 and short > (end - block) * sim.lanes[engine.first_lane].hbm_bytes):
                break
            slot = table.slots[find(table, engine.index, key_of(sim, request, block, lane), now_s)]
            short -= slot.bytes if slot.users else 0
    return short <= 0


def adopt(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, now_s: float) -> None:
    """Hold what HBM has of the first `tokens`."""
    table, size = sim.memory.table, sim.fleet[0].block_tokens
    for lane in range(sim.fleet[0].lanes):
        for block in range(first_needed(sim.lanes[lane], tokens, size), _local_end(request, lane)):
            at = find(table, engine.index, key_of(sim, request, block, lane), now_s)
            if at:
                if not table.slots[at].users:
                    unlist(table, at)
                hold(sim.memory, request, at, block)
    request.computed, request.cached_blocks = tokens, tokens // size
    request.last_step = request.quiet_until = request.stored_blocks = request.room_tokens = 0


def take(
    sim: PagedSim, engine: PagedEngine, request: PagedRequest, settled: int, tokens: int, now_s: float
) -> bool:
    """Have blocks for up to `tokens`, if there is room. Those that it has stay with it."""
    tokens = max(tokens, request.room_tokens)
    more = footprint_bytes(sim, engine, settled, tokens, tokens) - request.held_bytes - request.loose_bytes
    if more > free_bytes(sim, engine):
        return False
    request.loose_bytes += more
    request.room_tokens = tokens
    sim.caches[engine.index].empty -= more
    if sim.caches[engine.index].empty < 0:
        make_room(sim, engine, now_s)
    return True


def claim_load(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    """Pin the tiers' blocks that the request is going to load, and count them as its hits."""
    fleet, size = sim.fleet[0], sim.fleet[0].block_tokens
    request.stored_blocks, counts = request.cached_blocks, request.counted and not request.preemptions
    for lane in range(fleet.lanes):
        newer, first = (
            0,
            max(first_needed(sim.lanes[lane], request.computed, size), _local_end(request, lane)),
        )
        for block in range(first, request.cached_blocks):
            at, depth = _in_tiers(sim, engine, key_of(sim, request, block, lane), now_s)
            if not at:
                continue
            slot = sim.memory.table.slots[at]
            slot.loading, slot.mover, slot.step = True, engine.index, engine.step + 1
            if not fleet.demoting:
                newer = use(sim, request, at, block * fleet.lanes + lane, newer, now_s)
            elif sim.depths[depth].stride:
                # It moves up, so what it displaces from HBM can have its room.
                unlist(sim.memory.table, at)
                sim.caches[slot.cache].empty += slot.bytes
                slot.bytes = 0
                enlist(sim.memory.table, at, slot.cache)
            if depth > 1 and sim.depths[1].promotes:
                request.stored_blocks = min(request.stored_blocks, block)
            if lane == 0 and counts:
                sim.depths[depth].hit_tokens += min(size, request.length - 1 - block * size)


def send_load(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> float:
    """Time the load that was claimed for the step just launched. It starts when that step ends."""
    fleet, size, made = sim.fleet[0], sim.fleet[0].block_tokens, sim.memory.scratch
    end_s, count = engine.busy_until_s, 0
    for tier in range(1, engine.depths):
        tier_bytes = link_bytes = 0
        for index in range(fleet.lanes):
            lane = sim.lanes[index]
            for block in range(
                max(first_needed(lane, request.computed, size), _local_end(request, index)),
                request.cached_blocks,
            ):
                at, depth = _in_tiers(sim, engine, key_of(sim, request, block, index), now_s)
                if depth == tier:
                    made[count] = at
                    count, tier_bytes, link_bytes = (
                        count + 1,
                        tier_bytes + lane.tier_bytes,
                        link_bytes + lane.link_bytes,
                    )
        if tier_bytes:
            end_s = max(
                end_s, transfer.load(sim, engine, tier, tier_bytes, link_bytes, now_s, engine.busy_until_s)
            )
    for place in range(count):
        slot = sim.memory.table.slots[made[place]]
        slot.busy_until_s = max(slot.busy_until_s, end_s)
    return end_s


def pulled_bytes(sim: PagedSim, engine: PagedEngine, request: PagedRequest) -> int:
    """What each GPU of a decode engine has to read of a prompt: the blocks after its own hit."""
    size, total = sim.fleet[0].block_tokens, 0
    for index in range(sim.fleet[0].lanes):
        lane = sim.lanes[engine.first_lane + index]
        first = max(first_needed(lane, request.prompt, size), _local_end(request, index))
        total += ((request.prompt + size - 1) // size - first) * lane.link_bytes
    return total


def _name(sim: PagedSim, engine: PagedEngine, request: PagedRequest, block: int, index: int) -> int:
    """Let one of the request's loose blocks be looked up, and give its key."""
    key, size = key_of(sim, request, block, index), sim.lanes[engine.first_lane + index].hbm_bytes
    hold(sim.memory, request, create(sim.memory.table, engine.index, key, index, size), block)
    request.loose_bytes -= size
    return key


def receive(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    """The fetched blocks can be hit from now on. The last token is always computed."""
    fleet, size = sim.fleet[0], sim.fleet[0].block_tokens
    for index in range(fleet.lanes * fleet.caching):
        first = max(first_needed(sim.lanes[index], request.computed, size), _local_end(request, index))
        for block in range(first, request.cached_blocks):
            key = _name(sim, engine, request, block, index)
            for depth in range(1, engine.depths if fleet.demoting else 1):
                at = find(sim.memory.table, cache_of(sim, engine, depth), key, 0.0)
                if at and not sim.memory.table.slots[at].bytes:
                    discard(sim.memory.table, at)
    request.computed = min(request.computed, request.length - 1)


def _name_full_blocks(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int) -> None:
    fleet, size = sim.fleet[0], sim.fleet[0].block_tokens
    for block in range(request.cached_blocks, tokens // size * fleet.caching):
        for index in range(fleet.lanes):
            lane = sim.lanes[index]
            if is_kept(lane, request, block, size) and (not lane.recurrent or tokens == (block + 1) * size):
                _name(sim, engine, request, block, index)
    request.cached_blocks = max(request.cached_blocks, tokens // size)


def _leave_windows(sim: PagedSim, request: PagedRequest, settled: int, now_s: float) -> None:
    node, later, holds = request.sparse_holds + 0, 0, sim.memory.holds
    while node:
        lane = sim.lanes[sim.memory.table.slots[holds[node].slot].lane]
        if holds[node].block >= first_needed(lane, settled, sim.fleet[0].block_tokens):
            later, node = node, holds[node].earlier
            continue
        node = let_go(sim.memory, request, node, now_s)
        if later:
            holds[later].earlier = node
        else:
            request.sparse_holds = node


def extend(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, now_s: float) -> bool:
    """Take the blocks for the next `tokens`, if there is room. One that known tokens fill can be hit at once."""
    fleet, flying = sim.fleet[0], request.last_step > engine.reported
    size, end = fleet.block_tokens, request.computed + tokens
    settled = request.computed - request.last_chunk * flying
    _leave_windows(sim, request, settled, now_s)
    # The scheduler does not know yet which drafts of the step under way are rejected.
    if not take(
        sim, engine, request, settled, end + request.rejected * flying + engine.lookahead_tokens, now_s
    ):
        return False
    _name_full_blocks(sim, engine, request, min(end, request.length - request.gained * flying))

    quiet = min(
        (request.cached_blocks + 1) * size - 1, (end + size - 1) // size * size - engine.lookahead_tokens
    )
    for index in range(1, fleet.lanes):
        lane = sim.lanes[index]
        leaves = (first_needed(lane, settled, size) + 1) * size + lane.reach_tokens
        quiet = min(quiet, leaves + flying if request.computed >= request.length - 1 else 0)
        quiet *= request.last_chunk == 1
    request.quiet_until = quiet - engine.drafts * engine.overlap
    return True


def release(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    """Tails go first, so that they are evicted first."""
    settled = request.computed - request.last_chunk * (request.last_step > engine.reported)
    _name_full_blocks(sim, engine, request, min(settled, request.final - 1))
    while request.full_holds:
        request.full_holds = let_go(sim.memory, request, request.full_holds, now_s)
    while request.sparse_holds:
        request.sparse_holds = let_go(sim.memory, request, request.sparse_holds, now_s)
    sim.caches[engine.index].empty += request.loose_bytes
    request.loose_bytes = request.computed = 0
