"""Name each block by its whole prefix, in memory that follows what is distinct in a log.

While a log is read, the ids that it gives go into an `IdTree`. What keeps requests apart, and which of their blocks
the log gives no id for, is only known at its end. `chain` then makes the `BlockTree`.
"""

import mmap
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.spool import temporary_file
from cachecliff.traces.tree import BlockTree, Int32s

RawIds = NDArray[np.uint64]
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""The step of SplitMix64, which keeps the inputs of `scramble` far apart."""
_HELD_IDS = 7 << 20


@compiled
def scramble(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection that spreads every input bit over the output."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


class IdTree:
    """Sequences of raw ids, with each distinct prefix held once. A sequence is named by its tip and its length.

    A node holds what one sequence added: the ids from `firsts[n]` up to `firsts[n + 1]`, which stand from `depths[n]`
    on, behind an id of node `parents[n]`. Equal sequences have one tip, and an empty one has -1. The latest ids are
    in memory, and the older ones in a temporary file.
    """

    def __init__(self, *arrays: NDArray[Any]) -> None:
        """Empty, or from the `arrays` of another."""
        ids, lengths, parents, depths = arrays or [np.empty(0, np.int32)] * 4
        self._older, self._latest = np.empty(0, np.uint64), ids.astype(np.uint64)
        self._firsts, self._nodes = offsets_of(lengths.astype(np.int64)), len(lengths)
        self._heads, self._slots = self._latest[self._firsts[:-1]], np.empty(0, np.int32)
        self._parents, self._depths = parents.copy(), depths.copy()
        self._passed = 0

    def arrays(self) -> tuple[RawIds, Ints, Int32s, Int32s]:
        """The ids, and each node's length, parent and depth."""
        ids = np.concatenate((self._older, self._latest[: self._held]))
        return ids, np.diff(self._firsts[: self._nodes + 1]), *self.shape

    @property
    def _held(self) -> int:
        return int(self._firsts[self._nodes]) - len(self._older)

    @property
    def shape(self) -> tuple[Int32s, Int32s]:
        """Each node's parent and depth, as views that the next `add` leaves dangling."""
        return self._parents[: self._nodes], self._depths[: self._nodes]

    def add(self, ids: RawIds, counts: Ints) -> Int32s:
        """The tips of these sequences, which lie one after another in `ids`."""
        tips = np.full(len(counts), -1, np.int32)
        if not len(ids):
            return tips
        nodes, placed = self._nodes + len(counts), self._nodes
        self._make_room(len(ids))
        for column in (self._firsts, self._heads, self._parents, self._depths):
            _grow(column, nodes + 1)
        if 2 * nodes > len(self._slots):
            self._slots, placed = np.full(2 << nodes.bit_length(), -1, np.int32), 0
        tree = self._older, self._latest, self._firsts, self._heads, self._parents, self._depths
        self._nodes = _add(ids, counts, tips, *tree, self._slots, placed, self._nodes)
        return tips

    def ids_of(self, tips: NDArray[Any], counts: Ints) -> RawIds:
        """The first `counts` ids of each sequence, one sequence after another."""
        ids = np.empty(int(counts.sum()), np.uint64)
        _spell(tips.astype(np.int32), counts, self._older, self._latest, self._firsts, *self.shape, ids)
        return ids

    @cached_property
    def _file(self) -> IO[bytes]:
        return temporary_file(self)

    def _make_room(self, ids: int) -> None:
        self._passed += ids
        if self._passed > _HELD_IDS and (len(self._older) or self._held > _HELD_IDS):
            # Mapping the file afresh lets go of the pages that were read. With no room for it, all stays in memory.
            with suppress(OSError):
                self._passed = 0
                self._file.seek(self._older.nbytes)
                self._file.write(self._latest[: self._held].data)
                self._file.flush()
                self._older = np.frombuffer(mmap.mmap(self._file.fileno(), self._file.tell()), np.uint64)
        if (needed := self._held + ids) > len(self._latest):
            # Memory that is never written costs nothing, and a large array gets large pages.
            held, self._latest = self._latest[: self._held], np.empty(max(2 * needed, _HELD_IDS), np.uint64)
            self._latest[: len(held)] = held


def _grow(array: NDArray[Any], size: int) -> None:
    """In place, which for a large array moves no bytes and never holds them twice."""
    if size > len(array):
        array.resize(size + size // 16, refcheck=False)


@compiled
def _home(parent: int, depth: int, first_id: np.uint64, last_slot: int) -> int:
    return int(np.int64(scramble(first_id ^ scramble(np.uint64((parent + 1) << 32 | depth)))) & last_slot)


@compiled
def _add(
    given: RawIds,
    counts: Ints,
    tips: Int32s,
    older: RawIds,
    latest: RawIds,
    firsts: Ints,
    heads: RawIds,
    parents: Int32s,
    depths: Int32s,
    slots: Int32s,
    placed: int,
    nodes: int,
) -> int:
    # This is the hottest loop of a read. A slice would count references, and a signed index be tested for its sign.
    last_slot, offset = len(slots) - 1, 0
    for node in range(placed, nodes):
        slot = _home(int(parents[node]), int(depths[node]), heads[node], last_slot)
        while slots[slot] >= 0:
            slot = (slot + 1) & last_slot
        slots[slot] = node
    for request in range(len(counts)):
        tip, depth = -1, 0
        while depth < counts[request]:
            start, rest, head = offset + depth, counts[request] - depth, given[offset + depth]
            slot = _home(tip, depth, head, last_slot)
            while True:
                node = slots[slot]
                if node < 0 or (heads[node] == head and parents[node] == tip and depths[node] == depth):
                    break
                slot = (slot + 1) & last_slot
            if node < 0:
                slots[slot], heads[nodes], parents[nodes], depths[nodes] = nodes, head, tip, depth
                first, firsts[nodes + 1] = firsts[nodes] - len(older), firsts[nodes] + rest
                for at in range(rest):
                    latest[np.uint64(first + at)] = given[np.uint64(start + at)]
                tip, depth, nodes = nodes, depth + rest, nodes + 1
                continue
            first, shared = firsts[node], 1
            while shared < min(rest, firsts[node + 1] - first):
                at = first + shared
                held = older[np.uint64(at)] if at < len(older) else latest[np.uint64(at - len(older))]
                if held != given[np.uint64(start + shared)]:
                    break
                shared += 1
            tip, depth = node, depth + shared
        tips[request] = tip
        offset += counts[request]
    return nodes


@compiled
def _spell(
    tips: Int32s,
    counts: Ints,
    older: RawIds,
    latest: RawIds,
    firsts: Ints,
    parents: Int32s,
    depths: Int32s,
    spelt: RawIds,
) -> None:
    offset = 0
    for request in range(len(tips)):
        node, end = tips[request], counts[request]
        while end > 0:
            for depth in range(depths[node], end):
                at = firsts[node] + depth - depths[node]
                spelt[offset + depth] = older[at] if at < len(older) else latest[at - len(older)]
            node, end = parents[node], min(end, depths[node])
        offset += counts[request]


def chain(
    logged: IdTree,
    tips: NDArray[Any],
    counts: Ints,
    scopes: Ints,
    *,
    generated_counts: Ints | None = None,
    kept: Ints | None = None,
    fills: Ints | None = None,
    reply_fills: Ints | None = None,
) -> BlockTree:
    """Two blocks get one id if their scopes and all raw ids up to them agree.

    A request has `counts` blocks, of which the last `generated_counts` are its reply's. The first `kept` have the
    ids of its tip, and all of the rest have its fill as their id. If its reply's fill is not 0, the reply has that.
    """
    none = np.zeros_like(counts)
    prompts = counts if generated_counts is None else counts - generated_counts
    tips, kept = tips.astype(np.int32), counts if kept is None else kept
    if fills is None and (scopes == scopes[:1]).all() and np.array_equal(kept, counts):
        return _in_runs(*logged.shape, tips, prompts, generated_counts)
    labels = none if fills is None else fills, none if reply_fills is None else reply_fills
    ends, done, nodes, room = np.empty(len(counts), np.int32), 0, 0, len(logged.shape[0]) + 4096
    keys, parents, depths = np.empty(0, np.uint64), np.empty(0, np.int32), np.empty(0, np.int32)
    while done < len(counts):
        for column in (keys, parents, depths):
            _grow(column, room)
        slots = np.full(2 << len(keys).bit_length(), -1, np.int32)
        done, nodes = _scope(
            *logged.shape,
            tips,
            kept,
            prompts,
            counts,
            scopes,
            *labels,
            ends,
            keys,
            parents,
            depths,
            slots,
            done,
            nodes,
        )
        room *= 2
    return _in_runs(parents[:nodes], depths[:nodes], ends, prompts, generated_counts)


def chain_ids(ids: RawIds, counts: Ints, generated_counts: Ints | None = None) -> BlockTree:
    """Of requests in one scope, whose ids are all at hand."""
    logged = IdTree()
    tips = logged.add(ids, counts)
    return chain(logged, tips, counts, np.zeros_like(counts), generated_counts=generated_counts)


@compiled
def _slot_of(key: np.uint64, keys: RawIds, slots: Int32s) -> int:
    slot = int(np.int64(key) & (len(slots) - 1))
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compiled
def _scope(
    logged_parents: Int32s,
    logged_depths: Int32s,
    tips: Int32s,
    kept: Ints,
    prompts: Ints,
    counts: Ints,
    scopes: Ints,
    fills: Ints,
    reply_fills: Ints,
    ends: Int32s,
    keys: RawIds,
    parents: Int32s,
    depths: Int32s,
    slots: Int32s,
    done: int,
    nodes: int,
) -> tuple[int, int]:
    """Gives each scope its own copy of the logged nodes that it uses, and adds a node for each fill.

    Stops before a request for which there may be no room, and gives the requests done and the nodes made.
    """
    step = np.uint64(GOLDEN_RATIO)
    for node in range(nodes):
        slots[_slot_of(keys[node], keys, slots)] = node
    for request in range(done, len(counts)):
        logged, scope = tips[request], scramble(np.uint64(scopes[request]) + step)
        while logged >= 0 and logged_depths[logged] >= kept[request]:
            logged = logged_parents[logged]
        if nodes + (min(logged, logged_depths[logged]) if logged >= 0 else 0) + 3 > len(keys):
            return request, nodes
        end = below = -1
        while logged >= 0:
            key = scramble(scope ^ np.uint64(logged))
            slot = _slot_of(key, keys, slots)
            is_new = slots[slot] < 0
            if is_new:
                slots[slot], keys[nodes], parents[nodes], depths[nodes] = (
                    nodes,
                    key,
                    -1,
                    logged_depths[logged],
                )
                nodes += 1
            if below < 0:
                end = slots[slot]
            else:
                parents[below] = slots[slot]
            below, logged = slots[slot], logged_parents[logged] if is_new else -1
        reply = max(prompts[request], kept[request]) if reply_fills[request] else counts[request]
        for start, stop, fill in (
            (kept[request], reply, fills[request]),
            (reply, counts[request], reply_fills[request]),
        ):
            if start < stop:
                above = scope if end < 0 else keys[end]
                key = scramble(scramble(above + np.uint64(start + 1) * step) ^ np.uint64(fill))
                slot = _slot_of(key, keys, slots)
                if slots[slot] < 0:
                    slots[slot], keys[nodes], parents[nodes], depths[nodes] = nodes, key, end, start
                    nodes += 1
                end = slots[slot]
        ends[request] = end
    return len(counts), nodes


def _in_runs(
    parents: Int32s, depths: Int32s, ends: Int32s, prompts: Ints, generated: Ints | None
) -> BlockTree:
    """The longest request takes all its blocks as one run, the next longest all that it has left, and so on.

    A conversation is then one run however many turns added to it. Runs are numbered as the requests first use them.
    """
    counts = prompts if generated is None else prompts + generated
    tips, runs = np.empty_like(ends), np.empty((len(counts), 3), np.int32)
    # NumPy sorts 16-bit keys in linear time, and the order of longer requests hardly matters.
    order = np.argsort(~np.minimum(counts, 2**16 - 1).astype(np.uint16), kind="stable")
    runs = runs[
        : _claim(parents, depths, ends, counts, order, depths.copy(), np.empty_like(depths), runs, tips)
    ]
    numbered = np.empty((3, len(runs)), np.int32)
    _renumber(runs, tips, np.full(len(runs) + 1, -1, np.int32), numbered)
    return BlockTree(numbered[0], numbered[1], offsets_of(numbered[2]), tips, prompts, generated)


@compiled
def _claim(
    parents: Int32s,
    depths: Int32s,
    ends: Int32s,
    counts: Ints,
    order: Ints,
    claimed: Int32s,
    last_runs: Int32s,
    runs: Int32s,
    tips: Int32s,
) -> int:
    """A node is in runs up to depth `claimed`, where `last_runs` has it. A run's row is parent, depth and length."""
    made = 0
    for request in order:
        node, start, above = ends[request], counts[request], -1
        while node >= 0:
            taken, above = claimed[node], last_runs[node]
            if taken < start:
                claimed[node], last_runs[node], start = start, made, taken
            if taken > depths[node]:
                break
            node, above = parents[node], -1
        while above >= 0 and runs[above, 1] >= start:
            above = runs[above, 0]
        tips[request] = above
        if start < counts[request]:
            runs[made, 0], runs[made, 1], runs[made, 2] = above, start, counts[request] - start
            tips[request], made = made, made + 1
    return made


@compiled
def _renumber(runs: Int32s, tips: Int32s, numbers: Int32s, numbered: Int32s) -> None:
    """The last of `numbers` stays -1, so that no run keeps that number."""
    count = 0
    for request in range(len(tips)):
        run, first = tips[request], count
        while run >= 0 and numbers[run] < 0:
            run, count = runs[run, 0], count + 1
        run, above = tips[request], numbers[run]
        for number in range(count - 1, first - 1, -1):
            numbers[run], numbered[0, number] = number, number - 1 if number > first else above
            numbered[1, number], numbered[2, number] = runs[run, 1], runs[run, 2]
            run = runs[run, 0]
        tips[request] = numbers[tips[request]]
