"""One cache of blocks, in HBM or in a tier: a hash table, and a list from least to most recently used.

vLLM puts a freed block that has no hash at the front of its free queue, so such blocks are all alike. Here they
are only a count of `empty` bytes, and a slot is made for a block when it becomes full.
"""

from cachecliff.jit import part
from cachecliff.simulator.kernel.state import Memory, Record


@part
def key_of(memory: Memory, request: Record, block: int, lane: int) -> int:
    """Equal keys mean equal KV. A block is named by the log's block that it ends in. Outputs are negative."""
    fleet = memory.fleet[0]
    end = (block + 1) * fleet.block_tokens
    if end > request.named_tokens:
        name = request.first_private + block
    elif fleet.block_tokens == fleet.log_block_tokens:
        name = memory.ids[request.first_id + block] + request.id_shift
    else:
        logged = memory.ids[request.first_id + (end - 1) // fleet.log_block_tokens] + request.id_shift
        name = logged * fleet.split + (end - 1) % fleet.log_block_tokens // fleet.block_tokens
    key: int = name * len(memory.lanes) + lane
    return key if end <= request.storable_tokens else -1 - key


@part
def cache_of(memory: Memory, engine: Record, depth: int) -> int:
    cache: int = memory.depths[depth].first_cache + engine.index * memory.depths[depth].stride
    return cache


@part
def _bucket(memory: Memory, cache: int, key: int) -> int:
    # A request's new blocks have consecutive keys, which so stay side by side in memory.
    return (key + cache * 2654435761) & (len(memory.buckets) - 1)


@part
def find(memory: Memory, cache: int, key: int, now_s: float) -> int:
    """The slot of the block, or 0. Of duplicates, which vLLM does not merge, it is the first made."""
    at: int = memory.buckets[_bucket(memory, cache, key)]
    while at:
        slot = memory.slots[at]
        if slot.key == key and slot.cache == cache:  # noqa: SIM102
            if slot.users or now_s - slot.used_s <= memory.fleet[0].ttl_s:
                break
        at = slot.chained
    return at


@part
def create(memory: Memory, cache: int, key: int, lane: int, size: int) -> int:
    """A slot that is in the table and not yet in the list. The caller accounts for its bytes."""
    fleet, slots = memory.fleet[0], memory.slots
    at: int = fleet.free_slot
    if at:
        fleet.free_slot = slots[at].chained
    else:
        at = fleet.slot_count
        fleet.slot_count += 1
    slot = slots[at]
    slot.key, slot.cache, slot.lane, slot.bytes = key, cache, lane, size
    slot.users = slot.chained = 0
    slot.used_s = slot.ready_s = slot.busy_until_s = 0.0
    bucket = _bucket(memory, cache, key)
    last = memory.buckets[bucket]
    if not last:
        memory.buckets[bucket] = at
        return at
    while slots[last].chained:
        last = slots[last].chained
    slots[last].chained = at
    return at


@part
def enlist(memory: Memory, at: int, newer: int) -> None:
    """Put a slot just before `newer` in the order of eviction. Before the sentinel is most recent."""
    slots = memory.slots
    slot = slots[at]
    slot.older, slot.newer = slots[newer].older, newer
    slots[slot.older].newer = slots[newer].older = at
    memory.caches[slot.cache].idle += slot.bytes


@part
def unlist(memory: Memory, at: int) -> None:
    slot = memory.slots[at]
    memory.slots[slot.older].newer = slot.newer
    memory.slots[slot.newer].older = slot.older
    memory.caches[slot.cache].idle -= slot.bytes


@part
def discard(memory: Memory, at: int) -> None:
    """Forget an idle block."""
    slots, slot = memory.slots, memory.slots[at]
    unlist(memory, at)
    memory.caches[slot.cache].empty += slot.bytes
    bucket = _bucket(memory, slot.cache, slot.key)
    before = memory.buckets[bucket]
    if before == at:
        memory.buckets[bucket] = slot.chained
    else:
        while slots[before].chained != at:
            before = slots[before].chained
        slots[before].chained = slot.chained
    slot.chained = memory.fleet[0].free_slot
    memory.fleet[0].free_slot = at


@part
def hold(memory: Memory, request: Record, at: int, block: int) -> None:
    """Count the request as a user of a slot that is not in the list."""
    fleet, slot = memory.fleet[0], memory.slots[at]
    node = fleet.free_hold
    if node:
        fleet.free_hold = memory.holds[node].earlier
    else:
        node = fleet.hold_count
        fleet.hold_count += 1
    held = memory.holds[node]
    held.slot, held.block = at, block
    if slot.lane:
        held.earlier, request.sparse_holds = request.sparse_holds, node
    else:
        held.earlier, request.full_holds = request.full_holds, node
    slot.users += 1
    request.held_bytes += slot.bytes


@part
def let_go(memory: Memory, request: Record, node: int, now_s: float) -> int:
    """Undo one `hold`, and give the one before it."""
    fleet, held = memory.fleet[0], memory.holds[node]
    slot = memory.slots[held.slot]
    slot.users -= 1
    request.held_bytes -= slot.bytes
    if not slot.users:
        slot.used_s = now_s
        enlist(memory, held.slot, slot.cache)
    earlier: int = held.earlier
    held.earlier, fleet.free_hold = fleet.free_hold, node
    return earlier
