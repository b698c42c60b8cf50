"""Finding the lines of one cache set, and counting how many of them can persist."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import CachecliffError
from cachecliff.probe.cuda.campaign import inspect_card
from cachecliff.probe.cuda.driver import (
    LINE_BYTES,
    PAGE_BYTES,
    UNTIMED_LINES,
    AccessWindow,
    CudaDevice,
    open_gpu,
)
from cachecliff.probe.cuda.trials import LINES, MIN_HIT_CYCLES
from cachecliff.probe.experiments.set_conflict import ConflictSet, Scatter, SetConflict, Tries
from cachecliff.probe.measurement import Stored, evidence_of
from cachecliff.probe.protocol import Protocol
from cachecliff.probe.sweeps import BINS, FLUSH_L2S, latency_counts

Cycles = NDArray[np.uint32]

# A pool of n L2s holds about n times W lines of each set, and the rule asks for 4W.
POOL_L2S = 8
PAGE_LINES = PAGE_BYTES // LINE_BYTES
# Enough passes over 3W other lines to evict an unprotected one, even if victims are picked at random.
EVICTING_ROUNDS = 16


def timeable(lines: NDArray[np.int64]) -> NDArray[np.int64]:
    return lines[lines % PAGE_LINES >= UNTIMED_LINES]


class Rig:
    """One more page follows the pool. It is never searched, and holds the targets."""

    def __init__(self, gpu: CudaDevice) -> None:
        self.card, self._gpu, self._launches = gpu.card, gpu, 0
        self.pool_lines = -(-POOL_L2S * gpu.card.l2_bytes // PAGE_BYTES) * PAGE_LINES
        self._flush_bytes = FLUSH_L2S * gpu.card.l2_bytes // LINE_BYTES * LINE_BYTES
        pool_bytes = self.pool_lines * LINE_BYTES
        sizes = {"list": PAGE_BYTES, "out": PAGE_BYTES, "cycles": PAGE_BYTES, "flush": self._flush_bytes}
        self._at = gpu.buffers(sizes | {"pool": pool_bytes + PAGE_BYTES})
        self.window_lines = min(gpu.card.max_window_bytes - 1, pool_bytes) // PAGE_BYTES * PAGE_LINES
        gpu.upload(self._at["out"], np.zeros(2, np.uint32))
        # This warms the clocks too.
        self.flush(passes=500)
        # SM numbers need not start at 0 or be contiguous, so take one that a kernel has run on.
        self.sm = int(self._sample(0)[0])

    def flush(self, passes: int = 1) -> None:
        """No flush evicts persisting lines, so this empties the cache only after `demote`."""
        self._gpu.launch("pollute", self._at["flush"], self._flush_bytes, passes, self._at["cycles"], 0)

    def demote(self) -> None:
        self._gpu.wait()
        self._gpu.demote_persisting_lines()

    def set_aside(self, size_bytes: int) -> int:
        self.demote()
        return self._gpu.set_aside(min(size_bytes, self.card.max_set_aside_bytes))

    def watch(self, target: int, lines: Sequence[int], span: range, rounds: int) -> Cycles:
        """The target's latency after each round of reads of the lines and the span."""
        self._put([target, *lines])
        self._launch(rounds, range(1, 1 + len(lines)), span, timed=1)
        return self._results(rounds)

    def after(self, timed: Sequence[int], others: Sequence[int] = (), persisting: bool = False) -> Cycles:
        """From an empty cache, read `timed` and then the others, and time `timed`. With no others, time it cold."""
        # The first timing may wait for the kernel's own code, so it goes to a line that means nothing.
        self._put([self.pool_lines + UNTIMED_LINES, *timed, *others])
        self.demote()
        self.flush()
        if others:
            at = 1
            for part, lines in groupby(timed, lambda line: line // self.window_lines):
                listed = range(at, at := at + len(list(lines)))
                self._launch(1, listed, window=self._window(part) if persisting else None)
            self._launch(EVICTING_ROUNDS, range(at, at + len(others)))
        self._launch(1, timed=1 + len(timed))
        return self._results(1 + len(timed))[1:]

    def scattered(
        self, lines: int, salt: int, bound: int, timed: Sequence[int], protect: bool, flush: bool
    ) -> Cycles:
        """Write those of the first lines whose hash is under the bound, and time some of them."""
        self._put(timed)
        self.demote()
        self.flush()
        window = self._window(0) if protect else None
        self._gpu.launch("scatter", self._at["pool"], lines * LINE_BYTES, salt, bound, window=window)
        if flush:
            self.flush()
        return self._sample(len(timed))[:-1]

    def _window(self, part: int) -> AccessWindow:
        first = part * self.window_lines
        lines = min(self.window_lines, self.pool_lines - first)
        return AccessWindow(self._at["pool"] + first * LINE_BYTES, lines * LINE_BYTES, 1.0)

    def _put(self, lines: Sequence[int]) -> None:
        self._gpu.upload(self._at["list"], self._at["pool"] + LINE_BYTES * np.array(lines, np.uint64))

    def _sample(self, count: int) -> Cycles:
        cycles = np.zeros(count + 1, np.uint32)
        self._gpu.launch("sample", self._at["list"], count, self._at["cycles"])
        self._gpu.download(cycles, self._at["cycles"])
        return cycles

    def _launch(
        self,
        rounds: int,
        listed: range = range(0),
        span: range = range(0),
        timed: int = 0,
        window: AccessWindow | None = None,
    ) -> None:
        """`listed` are places in the uploaded list, whose first `timed` lines are timed."""
        self._launches += 1
        at = self._at
        self._gpu.launch(
            "conflict",
            *(at["out"], self._launches, self.sm, rounds),
            *(at["list"] + 8 * listed.start, len(listed)),
            *(at["pool"] + LINE_BYTES * span.start, len(span)),
            *(at["list"], timed),
            window=window,
        )

    def _results(self, count: int) -> Cycles:
        out = np.zeros(2 + count, np.uint32)
        self._gpu.download(out, self._at["out"])
        if out[1] != self._launches:
            raise CachecliffError(f"a launch never reached SM {self.sm}. Is another process on the card?")
        return out[2:]


# Rounds in one try. Under LRU one is enough. If victims are picked at random, W + 1 lines of a set lose
# one of their number in each round, and it takes about this many to be sure of losing the target.
PATIENCE = 32
MAX_SEARCHED_LINES = 96
TARGETS_PER_REPEAT = 3


class NotFoundError(Exception):
    """This target gives no set. The message is the reason."""


def run(protocol: Protocol) -> Stored:
    card, device = inspect_card(protocol)
    rng = np.random.default_rng(protocol.seed)
    with open_gpu(card) as gpu:
        *_, unavailable = gpu.try_set_aside(wanted=True)
        if unavailable:
            return Stored(evidence_of(device), None, protocol, device, unavailable, unavailable)
        rig = Rig(gpu)
        asked = range(0, card.max_set_aside_bytes + 1, card.l2_bytes // 256)
        steps = tuple(sorted({rig.set_aside(size) for size in asked}))
        granted = tuple(rig.set_aside(round(share * card.l2_bytes)) for share in protocol.set_asides)
        scatter = tuple(_scatter_test(rig, protocol, rng))
        found = SetConflict(rig.sm, granted, steps, scatter, *EvictionSearch(rig, protocol).sets(rng))
    return Stored(
        evidence_of(device), None, protocol, device, found.why_inconclusive(protocol), set_conflict=found
    )


def _scatter_test(rig: Rig, protocol: Protocol, rng: np.random.Generator) -> Iterator[Scatter]:
    granted_lines = rig.set_aside(round(protocol.set_asides[0] * rig.card.l2_bytes)) // LINE_BYTES
    if not 64 <= granted_lines <= rig.window_lines // 2:
        return
    for load, scattered in ((0.5, False), (0.5, True), (1.0, False), (1.0, True)):
        size = round(load * granted_lines)
        lines = rig.window_lines if scattered else size
        counts, bound = np.zeros((3, BINS), np.int64), 2**32 * size // lines
        for salt in rng.integers(2**31, size=protocol.tries).tolist():
            # The hash of the `scatter` kernel.
            mixed = np.arange(salt, salt + lines, dtype=np.uint32)
            mixed = (mixed ^ mixed >> 16) * np.uint32(0x85EBCA6B)
            mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
            written = timeable(np.flatnonzero((mixed ^ mixed >> 16).astype(np.int64) < bound))
            timed = rng.permutation(written)[:LINES].tolist()
            # The hit reference is unprotected, since a cap in each set would lose lines as they are written.
            for row, (protect, flush) in enumerate(((False, False), (True, True), (False, True))):
                counts[row] += latency_counts(rig.scattered(lines, salt, bound, timed, protect, flush))
        yield Scatter(load, scattered, *map(tuple, counts.tolist()))


class EvictionSearch:
    def __init__(self, rig: Rig, protocol: Protocol) -> None:
        self._rig, self._protocol = rig, protocol
        self._deadline_s = time.monotonic() + (protocol.time_limit_s or 0)
        self._searched_lines = int((protocol.pool or 0) * rig.card.l2_bytes) // LINE_BYTES
        self._span_patience, self._target, self._threshold_cycles = 1, 0, 0

    def sets(self, rng: np.random.Generator) -> tuple[tuple[ConflictSet, ...], tuple[str, ...]]:
        """The sets that were found, and the reason for each target that gave none."""
        wanted = TARGETS_PER_REPEAT * self._protocol.repeats
        places = np.arange(UNTIMED_LINES + 1, PAGE_LINES) + self._rig.pool_lines
        sets, given_up = [], []
        for target in self._nearest(rng.choice(places, 4 * wanted, replace=False).tolist(), wanted):
            try:
                sets.append(self._one_set(target))
            except NotFoundError as reason:
                given_up.append(str(reason))
            if len(sets) == self._protocol.repeats or time.monotonic() > self._deadline_s:
                break
        return tuple(sets), tuple(given_up)

    def _tries(self, timed: Sequence[int], others: Sequence[int] = (), persisting: bool = False) -> Tries:
        return tuple(
            tuple(self._rig.after(timed, others, persisting).tolist()) for _ in range(self._protocol.tries)
        )

    def _nearest(self, lines: list[int], count: int) -> list[int]:
        """Those with the quickest misses. Where the L2 has two partitions, their home is this SM's own.

        A line from the other one is only a copy here, and would outlive its eviction from this set.
        """
        lines = timeable(np.array(lines)).tolist()
        return [lines[at] for at in np.argsort(np.median(self._tries(lines), axis=0), kind="stable")[:count]]

    def _one_set(self, target: int) -> ConflictSet:
        self._rig.set_aside(0)
        miss, hit = (
            np.median(self._tries([target])),
            np.median(self._rig.watch(target, [], range(0), PATIENCE)),
        )
        if not MIN_HIT_CYCLES <= hit <= 0.8 * miss:
            raise NotFoundError(f"a hit took {hit:.0f} cycles and a miss {miss:.0f}")
        self._target, self._threshold_cycles = target, round((hit + miss) / 2)
        minimal = self._minimal()
        lines = self._gather(minimal, 4 * len(minimal))
        chosen = self._nearest(lines, len(minimal))
        others = [line for line in lines if line not in chosen]
        unmarked = self._tries(chosen, others)
        marked = []
        for share in self._protocol.set_asides:
            self._rig.set_aside(round(share * self._rig.card.l2_bytes))
            marked.append(
                tuple(self._tries(sorted(chosen[:m]), others, True) for m in range(1, len(chosen) + 1))
            )
        found = ConflictSet(self._threshold_cycles, unmarked, tuple(marked))
        if found.survivors(unmarked):
            raise NotFoundError("lines outlived the rest of their set with no protection")
        return found

    def _evicts(self, lines: Sequence[int], span: range = range(0), patience: int = PATIENCE) -> bool:
        """Whether the target is lost in most tries. The first lets the lines settle, so no flush is needed."""
        if time.monotonic() > self._deadline_s:
            raise NotFoundError("the time limit was reached")
        tries = self._protocol.tries
        cycles = self._rig.watch(self._target, lines, span, (1 + tries) * patience)
        return bool(
            2 * (cycles[patience:] >= self._threshold_cycles).reshape(tries, -1).any(axis=1).sum() > tries
        )

    def _tipping_line(self, lines: list[int], span: range, patience: int) -> int:
        """The last line of the shortest start of the span that, with the lines, evicts the target."""
        ends = range(1, len(span))
        return span[bisect_left(ends, True, key=lambda end: self._evicts(lines, span[:end], patience))]

    def _minimal(self) -> list[int]:
        """Group elimination by halves: each tipping line is of the set, and all that follows it can go."""
        pool = span = range(self._searched_lines)
        found: list[int] = []
        while not self._evicts(found):
            if len(found) == MAX_SEARCHED_LINES:
                if self._span_patience == PATIENCE:
                    raise NotFoundError(f"{MAX_SEARCHED_LINES} candidate lines did not evict the target")
                self._span_patience, found, span = PATIENCE, [], pool
            if not span or not self._evicts(found, span, self._span_patience):
                span = pool
            found.append(self._tipping_line(found, span, self._span_patience))
            span = range(found[-1])
        found = sorted(set(found))
        for line in list(found):
            if self._evicts(rest := [other for other in found if other != line]):
                found = rest
        if len(found) < 2 or not self._evicts(found) or self._evicts(found[1:]):
            raise NotFoundError("the same lines evicted the target at one time and not at another")
        return found

    def _gather(self, minimal: list[int], count: int) -> list[int]:
        """A line is of the set if it can stand in for one of the minimal lines."""
        lines, rest = list(minimal), minimal[1:]
        start, step = minimal[-1] + 1, self._rig.card.l2_bytes // LINE_BYTES // len(minimal)
        while len(lines) < count:
            span = range(start, min(start + step, self._rig.pool_lines))
            if not span:
                raise NotFoundError(f"the pool gave only {len(lines)} lines of the set")
            start = span.stop
            if self._evicts(rest, span):
                line = self._tipping_line(rest, span, PATIENCE)
                start = line + 1
                if self._evicts([*rest, line]):
                    lines.append(line)
        return lines
