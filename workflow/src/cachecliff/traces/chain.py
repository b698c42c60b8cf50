"""Name each block by its whole prefix."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.trace import BlockIds

RawIds = NDArray[np.uint64]
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""The step of SplitMix64, which keeps the inputs of `scramble` far apart."""


def chain(raw: RawIds, counts: Ints, scopes: Ints) -> tuple[BlockIds, int]:
    """Dense ids, and how many there are: two blocks get one id if scope and all raw ids up to them agree.

    The blocks form a trie. A request's new blocks get consecutive ids, so a node's usual child is simply the
    next id, and only the first new block of a request needs a slot in the hash table. That table is then a
    few bytes a request, and the walk reads memory in order. `raw` is overwritten: to save memory, its
    front, which the walk has passed, takes the raw id of each node.
    """
    blocks = np.empty(len(raw), np.int32)
    slots = np.full((1 << (2 * len(counts)).bit_length(), 2), -1, np.int32)
    follows = np.zeros(len(raw) + 1, np.bool_)
    return blocks, _walk(raw, counts, dense(scopes), blocks, slots, follows)


@compiled
def scramble(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection that spreads every input bit over the output."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@compiled
def _walk(
    raw: RawIds,
    counts: Ints,
    scopes: Ints,
    blocks: BlockIds,
    slots: BlockIds,
    follows: NDArray[np.bool_],
) -> int:
    labels, mask = raw, len(slots) - 1
    nodes = end = 0
    for request in range(len(counts)):
        at, end = end, end + counts[request]
        parent = -1 - scopes[request]
        while at < end:
            if parent >= 0 and follows[parent + 1] and labels[parent + 1] == raw[at]:
                parent += 1
            else:
                slot = np.int64(scramble(raw[at] ^ scramble(np.uint64(parent)))) & mask
                while slots[slot, 1] >= 0 and (slots[slot, 0] != parent or labels[slots[slot, 1]] != raw[at]):
                    slot = (slot + 1) & mask
                if slots[slot, 1] < 0:
                    slots[slot, 0], slots[slot, 1] = parent, nodes
                    new_blocks, new_raw, new_labels = blocks[at:end], raw[at:end], labels[nodes:]
                    new_follows = follows[nodes:]
                    for new in range(len(new_blocks)):
                        new_blocks[new], new_labels[new], new_follows[new] = (
                            nodes + new,
                            new_raw[new],
                            new > 0,
                        )
                    nodes += end - at
                    break
                parent = slots[slot, 1]
            blocks[at] = parent
            at += 1
    return nodes
