"""Rows of unequal length, held as one flat array and its offsets."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled

Ints = NDArray[np.int64]
_Item = TypeVar("_Item", bound=np.generic)


def offsets_of(counts: Ints) -> Ints:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def batches(counts: Ints, size: int = 1 << 21) -> Iterator[slice]:
    """The rows in turn, about `size` values at a time."""
    cuts = np.flatnonzero(np.diff(offsets_of(counts)[:-1] // size)) + 1
    return (slice(start, end) for start, end in pairwise([0, *cuts.tolist(), len(counts)]))


def dense(labels: Ints) -> Ints:
    """Equal labels as equal numbers from 0 up."""
    if (labels == labels[0]).all():
        return np.zeros(len(labels), np.int64)
    return np.unique(labels, return_inverse=True)[1]


def gather(values: NDArray[_Item], starts: Ints, counts: Ints) -> NDArray[_Item]:
    """For each row, `counts[row]` values from `starts[row]` on."""
    picked = np.empty(int(counts.sum()), values.dtype)
    _gather(values, starts, counts, picked)
    return picked


@compiled
def _gather(values: NDArray[Any], starts: Ints, counts: Ints, picked: NDArray[Any]) -> None:
    at = 0
    for row in range(len(counts)):
        for index in range(counts[row]):
            picked[at + index] = values[starts[row] + index]
        at += counts[row]
