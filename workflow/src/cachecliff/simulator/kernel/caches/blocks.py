"""Caches of blocks, in HBM or in a tier: one hash table, and for each a list from least to most recently used.

vLLM puts a freed block that has no hash at the front of its free queue, so such blocks are all alike. Here they
are only a count of `empty` bytes, and a slot is made for a block when it becomes full.
"""

from typing import Any, NamedTuple

import numpy as np

from cachecliff.errors import InputError
from cachecliff.simulator.kernel.state import Cache, Record, Records, Small, Tiny, Values, records

MAX_SLOTS = 400_000_000


class Slot(Record):
    """A block that can be looked up. Slot `c` is the sentinel of cache `c`'s list, and 0 also means none."""

    key: int
    bytes: int
    used_s: float
    busy_until_s: float
    """The end of its latest transfer."""
    rank: int
    """In a tier, the list is in this order."""
    cache: Small
    users: Small
    older: Small
    newer: Small
    chained: Small
    """The next slot of its bucket, or of the free ones."""
    mover: Small
    step: Small
    """Engine `mover` learns that the transfer has ended from this step's result at the soonest."""
    offer: Small
    """The latest of its cache's offers that had it."""
    lane: Tiny
    loading: bool
    """Whether its latest transfer is a load."""


class SlotTable(NamedTuple):
    caches: Records[Cache]
    slots: Records[Slot]
    buckets: Values[int]


def check_size(blocks: int) -> int:
    if blocks > MAX_SLOTS:
        raise InputError(
            f"the caches could come to {blocks:,} blocks, and at most {MAX_SLOTS:,} are simulated. "
            "Use a larger --block-size or fewer --requests."
        )
    return blocks


def table_of(caches: Any, blocks: int) -> SlotTable:
    """For caches that never hold more than `blocks` together."""
    count = len(caches)
    slots = records(Slot, check_size(count + blocks))
    slots["older"][:count] = slots["newer"][:count] = np.arange(count)
    caches["slot_count"][:1] = count
    return SlotTable(caches, slots, np.zeros(2 << blocks.bit_length(), np.int32))


def _bucket(table: SlotTable, cache: int, key: int) -> int:
    # A request's new blocks have consecutive keys, which so stay side by side in memory.
    return (int(key) + int(cache) * 2654435761) & (len(table.buckets) - 1)


def find(table: SlotTable, cache: int, key: int, now_s: float) -> int:
    """The slot of the block, or 0. Of duplicates, which vLLM does not merge, it is the first made."""
    at = table.buckets[_bucket(table, cache, key)]
    while at:
        slot = table.slots[at]
        if slot.key == key and slot.cache == cache:  # noqa: SIM102
            if slot.users or now_s - slot.used_s <= table.caches[cache].ttl_s:
                break
        at = slot.chained
    return at


def create(table: SlotTable, cache: int, key: int, lane: int, size: int) -> int:
    """A slot that is in the table and not yet in the list. The caller accounts for its bytes."""
    allocator, slots = table.caches[0], table.slots
    at = allocator.free_slot
    if at:
        allocator.free_slot = slots[at].chained
    else:
        at = allocator.slot_count
        allocator.slot_count += 1
    slot = slots[at]
    slot.key, slot.cache, slot.lane, slot.bytes = key, cache, lane, size
    slot.users = slot.chained = slot.rank = slot.step = slot.offer = 0
    slot.used_s, slot.busy_until_s, slot.loading = 0.0, 0.0, False
    bucket = _bucket(table, cache, key)
    last = table.buckets[bucket]
    if not last:
        table.buckets[bucket] = at
        return at
    while slots[last].chained:
        last = slots[last].chained
    slots[last].chained = at
    return at


def enlist(table: SlotTable, at: int, newer: int) -> None:
    """Put a slot just before `newer` in the order of eviction. Before the sentinel is most recent."""
    slots = table.slots
    slot = slots[at]
    slot.older, slot.newer = slots[newer].older, newer
    slots[slot.older].newer = slots[newer].older = at
    table.caches[slot.cache].idle += slot.bytes


def unlist(table: SlotTable, at: int) -> None:
    slot = table.slots[at]
    table.slots[slot.older].newer = slot.newer
    table.slots[slot.newer].older = slot.older
    table.caches[slot.cache].idle -= slot.bytes


def discard(table: SlotTable, at: int) -> None:
    """Forget an idle block."""
    slots, slot = table.slots, table.slots[at]
    unlist(table, at)
    table.caches[slot.cache].empty += slot.bytes
    bucket = _bucket(table, slot.cache, slot.key)
    before = table.buckets[bucket]
    if before == at:
        table.buckets[bucket] = slot.chained
    else:
        while slots[before].chained != at:
            before = slots[before].chained
        slots[before].chained = slot.chained
    slot.chained = table.caches[0].free_slot
    table.caches[0].free_slot = at
