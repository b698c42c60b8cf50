"""The design that both back ends share: which trials there are, and the order in which they run."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.probe.protocol import PROTECTED, Protocol

# Controls are curves of their own, for the middle blob, at every second level.
CLEAN_BLOB = "clean-blob"
DELAY_ONLY = "delay-only"
SET_ASIDE_ONLY = "set-aside-only"
NEEDS_SET_ASIDE = (PROTECTED, SET_ASIDE_ONLY)

HIT = "hit"
MISS = "miss"
# What it takes to empty the L2, as before a miss reference.
FLUSH_L2S = 4

# The raw columns. Both back ends time the whole read. Sampled lines are timed as one chase through all
# of them, or each alone and then counted in bins of latency, of which the last is open.
WHOLE_NS = "whole_ns"
CHASE_NS = "chase_ns"
LATENCY_COUNTS = "latency_counts"
BIN_CYCLES = 16
CPU_BIN_NS = 2
BINS = 96
# The byte-true check adds what a profiler counted.
DRAM_READ_BYTES = "dram_read_bytes"


# A trial pollutes by so many bytes, or is the HIT or the MISS reference.
Step = int | str


@dataclass(frozen=True)
class Sweep:
    """The trials of one curve."""

    arm: str
    blob: float
    blob_bytes: int
    pollution_bytes: tuple[int, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.pollution_bytes, HIT, MISS)


Reading = dict[str, Any]
Columns = dict[str, NDArray[np.int64]]
Readings = dict[Sweep, dict[Step, Columns]]


def plan(protocol: Protocol, l2_bytes: int, set_aside: bool = True) -> tuple[list[Sweep], list[Sweep]]:
    """The curves and the controls. Without a set-aside, those that need one are left out."""
    blobs = list(zip(protocol.blobs, protocol.blob_bytes(l2_bytes), strict=True))
    levels, middle = protocol.pollution_bytes(l2_bytes), blobs[(len(blobs) - 1) // 2]
    arms = [arm for arm in protocol.arms if set_aside or arm != PROTECTED]
    controls = [CLEAN_BLOB, DELAY_ONLY] + [SET_ASIDE_ONLY] * (PROTECTED in arms)
    return (
        [Sweep(arm, *blob, levels) for arm in arms for blob in blobs],
        [Sweep(arm, *middle, levels[::2]) for arm in controls],
    )


def latency_counts(cycles: NDArray[np.uint32]) -> NDArray[np.int64]:
    return np.bincount(np.minimum(cycles // BIN_CYCLES, BINS - 1), minlength=BINS)


def shuffled(sweeps: Iterable[Sweep], rng: np.random.Generator) -> list[tuple[Sweep, Step]]:
    """One round: every cell and reference once, so that drift falls on all of them alike."""
    trials = [(sweep, step) for sweep in sweeps for step in sweep.steps]
    return [trials[index] for index in rng.permutation(len(trials))]


def collect(repeats: int, one_repeat: Callable[[], dict[tuple[Sweep, Step], Reading]]) -> Readings:
    """Run the repeats and stack their readings into columns, one row a repeat."""
    rounds = [one_repeat() for _ in range(repeats)]
    readings: Readings = defaultdict(dict)
    for (sweep, step), first in rounds[0].items():
        readings[sweep][step] = {
            column: np.array([one[sweep, step][column] for one in rounds], np.int64) for column in first
        }
    return dict(readings)
