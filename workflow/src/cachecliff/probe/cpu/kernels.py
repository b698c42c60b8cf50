"""One CPU trial, compiled by numba so that no Python runs inside it.

Everything works on one array of 64-bit words. Positions and sizes are in words.
"""

import time
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled

Words = NDArray[np.int64]

WRITE_BLOB, READ_BLOB, WRITE_SAMPLE = range(3)

_CLOCK = time.CLOCK_MONOTONIC
_clock_gettime = numba.types.ExternalFunction("clock_gettime", numba.int32(numba.int32, numba.types.voidptr))


class CpuTrial(NamedTuple):
    line: int
    flush_at: int
    flush: int
    producer: int
    blob_at: int
    blob: int
    pollution_at: int
    pollution: int
    writes: bool
    delay_ns: int
    passes: int


@compiled
def _now_ns(scratch: Words) -> int:
    # The call may read `scratch`, so the compiler finishes whatever is stored there before it.
    _clock_gettime(_CLOCK, scratch.ctypes)
    return int(scratch[0] * 1_000_000_000 + scratch[1])


@compiled
def _read(memory: Words, start: int, size: int, line: int) -> int:
    total = 0
    for at in range(start, start + size, line):
        total += memory[at]
    return total


@compiled
def run_trial(
    trial: CpuTrial, memory: Words, hops: Words, stamp: int, scratch: Words, each_ns: Words
) -> tuple[int, int]:
    """Flush, produce, pollute, then time the chase and the whole read, in nanoseconds.

    Every word of the blob's pool holds `stamp`, and `hops` holds the sampled positions XOR `stamp`. So each
    address needs the previous load, and no prefetcher can work it out. `scratch` is three words.
    Unless `each_ns` is empty, it takes the time of each hop, with that of reading the clock.
    """
    line, blob_at = trial.line, trial.blob_at
    total = _read(memory, trial.flush_at, trial.flush, line)
    span = trial.blob // trial.passes
    if trial.producer == READ_BLOB:
        total += _read(memory, blob_at, span, line)
    else:
        for at in range(blob_at, blob_at + span, line):
            memory[at] = stamp
    if trial.producer == WRITE_SAMPLE:
        for hop in hops:
            memory[hop ^ stamp] = stamp
    if trial.writes:
        for at in range(trial.pollution_at, trial.pollution_at + trial.pollution, line):
            memory[at] = at
    else:
        total += _read(memory, trial.pollution_at, trial.pollution, line)

    # Bring the list of hops and the clock's own code back in before the timing starts.
    scratch[2] = total + _read(hops, 0, hops.size, 1) + _read(each_ns, 0, each_ns.size, 1)
    until = _now_ns(scratch) + trial.delay_ns
    while _now_ns(scratch) < until:
        pass

    loaded = stamp
    started = _now_ns(scratch)
    if each_ns.size:
        for index in range(hops.size):
            before = _now_ns(scratch)
            # The shift gives 0, and makes the load wait for the clock.
            scratch[2] = loaded = memory[(hops[index] ^ loaded) + (before >> 62)]
            each_ns[index] = _now_ns(scratch) - before
    else:
        for hop in hops:
            loaded = memory[hop ^ loaded]
    scratch[2] = loaded
    chased = _now_ns(scratch)
    for _ in range(trial.passes):
        scratch[2] += _read(memory, blob_at, span, line)
    return chased - started, _now_ns(scratch) - chased
