"""One GPU trial: its buffers, its launches and its readings. This has not run on hardware."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import CachecliffError, InputError
from cachecliff.probe.cuda.driver import (
    LINE_BYTES,
    PAGE_BYTES,
    UNTIMED_LINES,
    AccessWindow,
    CudaDevice,
)
from cachecliff.probe.protocol import (
    EVICT_FIRST,
    GRAIN_BYTES,
    PROTECTED,
    SHARED_READS,
    UNPROTECTED,
    WRITES,
    Protocol,
)
from cachecliff.probe.sweeps import (
    CLEAN_BLOB,
    DELAY_ONLY,
    FLUSH_L2S,
    HIT,
    MISS,
    NEEDS_SET_ASIDE,
    Step,
    Sweep,
)

LINES = 2048
HIT_BYTES = (LINES + UNTIMED_LINES) * LINE_BYTES
MISS_BYTES = 4 * PAGE_BYTES
# A millisecond or two, in which the host queues the rest of the trial.
GATE_CYCLES = 3_000_000
# The delay control waits longer than a polluter on any GPU with 250 GB/s or more.
POLLUTER_BYTES_PER_CYCLE = 100
# Published L2 latencies are about twice this or more, so a faster load was not waited for.
MIN_HIT_CYCLES = 100
MIX = 2654435761
_READERS = {SHARED_READS: "pollute_shared", EVICT_FIRST: "pollute_evict_first"}


class Bench:
    """The buffers of a campaign, each starting on a page, and the trials that use them."""

    def __init__(self, gpu: CudaDevice, protocol: Protocol, rng: np.random.Generator) -> None:
        self._gpu, self._rng = gpu, rng
        l2_bytes = gpu.card.l2_bytes
        blobs = protocol.blob_bytes(l2_bytes)
        if blobs[0] < HIT_BYTES:
            raise InputError(f"a blob of {blobs[0]:,} bytes has under {LINES:,} lines. Use a larger share.")
        self._sizes = {
            "blob": max(*blobs, PAGE_BYTES),
            "pollution": protocol.pollution_bytes(l2_bytes)[-1],
            "flush": FLUSH_L2S * l2_bytes,
            "hit": HIT_BYTES,
            "miss": MISS_BYTES,
            "addresses": 3 * LINES * 8,
            "cycles": 3 * LINES * 4 + LINE_BYTES,
            "checksum": LINE_BYTES,
        }
        self._at = gpu.buffers(self._sizes)
        self._stamp = self.late_trials = 0
        wanted = PROTECTED in protocol.arms
        self.set_aside_bytes, self.baseline_set_aside_bytes, reason = gpu.try_set_aside(wanted)
        self.protected_unavailable = reason if wanted else None
        self._set_aside_stands = False

    def self_check(self) -> dict[str, Any]:
        """Refuse to go on unless the kernels do what the analysis assumes. This also warms the clocks."""
        size = self._sizes["blob"]
        checksum = np.zeros(1, np.uint32)
        self._gpu.upload(self._at["checksum"], checksum)
        self._produce("blob", size)
        self._gpu.launch("pollute", self._at["blob"], size, 1, self._at["checksum"], 1)
        self._gpu.download(checksum, self._at["checksum"])
        words = size // 4
        if int(checksum[0]) != (MIX * (words * (words - 1) // 2) + self._stamp * words) % 2**32:
            raise CachecliffError("self-check failed: the reader does not see what the producer wrote.")
        self._read("flush", self._sizes["flush"], passes=500)
        self._gpu.wait()
        cycles, _ = self.sampled_lines(Sweep(UNPROTECTED, 0, PAGE_BYTES, ()), 0)
        blob, hit, miss = (int(np.median(column)) for column in cycles)
        if hit < MIN_HIT_CYCLES:
            raise CachecliffError(f"self-check failed: a load took {hit} cycles, so it was not waited for.")
        return {"fresh_blob_cycles": blob, "hit_cycles": hit, "miss_cycles": miss}

    def sampled_lines(self, sweep: Sweep, pollution_bytes: int) -> tuple[NDArray[np.uint32], int]:
        """The cycles of each timed load, as rows for the blob, the hit and the miss reference, and the SM."""
        regions = {"blob": sweep.blob_bytes, "hit": HIT_BYTES, "miss": MISS_BYTES}
        interleaved = np.column_stack([self._random_lines(*region) for region in regions.items()])
        self._gpu.upload(self._at["addresses"], np.ascontiguousarray(interleaved, np.uint64))
        window = self._queue_up_to_consumer(sweep, pollution_bytes)
        # Written, not read: a read would leave a copy in the reader's own partition of the L2.
        self._produce("hit", HIT_BYTES)
        self._gpu.launch("sample", self._at["addresses"], 3 * LINES, self._at["cycles"], window=window)
        self._finish()
        cycles = np.zeros(3 * LINES + 1, np.uint32)
        self._gpu.download(cycles, self._at["cycles"])
        return cycles[:-1].reshape(LINES, 3).T, int(cycles[-1])

    def whole_read_ns(self, sweep: Sweep, step: Step) -> int:
        size, passes = sweep.blob_bytes, 1
        if step == HIT:
            # A large blob never fits, so read as many bytes from a part of it that does.
            passes = -(-4 * size // self._gpu.card.l2_bytes)
            size = size // passes // GRAIN_BYTES * GRAIN_BYTES
        window = self._queue_up_to_consumer(sweep, step, size)
        self._gpu.record("start")
        self._gpu.launch("consume", self._at["blob"], size, passes, self._at["checksum"], 0, window=window)
        self._gpu.record("stop")
        self._finish()
        return self._gpu.elapsed_ns()

    def _queue_up_to_consumer(self, sweep: Sweep, step: Step, size: int | None = None) -> AccessWindow | None:
        gpu, size = self._gpu, size or sweep.blob_bytes
        if self._set_aside_stands:
            # No flush evicts the last trial's persisting lines.
            gpu.demote_persisting_lines()
        if self._set_aside_stands != (sweep.arm in NEEDS_SET_ASIDE):
            self._set_aside_stands = not self._set_aside_stands
            gpu.set_aside(gpu.card.max_set_aside_bytes if self._set_aside_stands else 0)
        window = None
        if sweep.arm == PROTECTED and isinstance(step, int):
            covered = min(size, gpu.card.max_window_bytes)
            window = AccessWindow(self._at["blob"], covered, min(1.0, self.set_aside_bytes / covered))

        gpu.launch("spin", GATE_CYCLES)
        gpu.record("gate")
        self._read("flush", self._sizes["flush"])
        if sweep.arm == CLEAN_BLOB:
            self._read("blob", size)
        else:
            self._produce("blob", size, window)
        if step == MISS:
            # A miss costs more when it must first write a dirty line back. No other polluter is sure to evict.
            self._pollute(WRITES if sweep.arm == WRITES else UNPROTECTED, "flush", self._sizes["flush"])
        elif isinstance(step, int) and sweep.arm == DELAY_ONLY:
            gpu.launch("spin", step // POLLUTER_BYTES_PER_CYCLE)
        elif isinstance(step, int):
            # Launched for no bytes too, so that every cell has the same sequence of kernels.
            self._pollute(sweep.arm, "pollution", step)
        return window

    def _pollute(self, arm: str, name: str, size: int) -> None:
        if arm == WRITES:
            self._produce(name, size)
        else:
            self._gpu.launch(_READERS.get(arm, "pollute"), self._at[name], size, 1, self._at["checksum"], 0)

    def _finish(self) -> None:
        self.late_trials += self._gpu.reached("gate")
        self._gpu.wait()

    def _produce(self, name: str, size: int, window: AccessWindow | None = None) -> None:
        self._stamp += 1
        self._gpu.launch("produce", self._at[name], size, self._stamp, window=window)

    def _read(self, name: str, size: int, passes: int = 1) -> None:
        self._gpu.launch("pollute", self._at[name], size, passes, self._at["checksum"], 0)

    def _random_lines(self, name: str, size: int) -> NDArray[np.int64]:
        per_page = PAGE_BYTES // LINE_BYTES - UNTIMED_LINES
        pages, rest = divmod(size, PAGE_BYTES)
        eligible = pages * per_page + max(rest // LINE_BYTES - UNTIMED_LINES, 0)
        page, line = np.divmod(self._rng.choice(eligible, LINES, replace=False), per_page)
        return np.asarray(self._at[name] + page * PAGE_BYTES + (line + UNTIMED_LINES) * LINE_BYTES)
