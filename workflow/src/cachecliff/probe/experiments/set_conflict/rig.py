"""The set-conflict probe's launches. Lines are numbered from the start of its own pool of memory."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import CachecliffError
from cachecliff.probe.backends.cuda.driver import (
    LINE_BYTES,
    PAGE_BYTES,
    UNTIMED_LINES,
    AccessWindow,
    CudaDevice,
)
from cachecliff.probe.experiments.survival.sweeps import FLUSH_L2S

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
