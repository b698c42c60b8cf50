"""Rows of unequal length, held as one flat array and its offsets."""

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


def dense(labels: Ints) -> Ints:
    """Equal labels as equal numbers from 0 up."""
    if (labels == labels[0]).all():
        return np.zeros(len(labels), np.int64)
    return np.unique(labels, return_inverse=True)[1]


def gather(values: NDArray[_Item], starts: Ints, counts: Ints, step: int = 1) -> NDArray[_Item]:
    """For each row, `counts[row]` values from `starts[row]` on, `step` apart."""
    picked = np.empty(int(counts.sum()), values.dtype)
    _gather(values, starts, counts, step, picked)
    return picked


def padded(
    values: NDArray[_Item], starts: Ints, kept: Ints, counts: Ints, fill: NDArray[_Item]
) -> NDArray[_Item]:
    """For each row, `kept[row]` values from `starts[row]` on, and then its `fill` up to `counts[row]`."""
    rows = np.repeat(fill, counts)
    shifts = np.repeat(offsets_of(counts)[:-1] - offsets_of(kept)[:-1], kept)
    rows[np.arange(len(shifts)) + shifts] = gather(values, starts, kept)
    return rows


@compiled
def _gather(values: NDArray[Any], starts: Ints, counts: Ints, step: int, picked: NDArray[Any]) -> None:
    at = 0
    for row in range(len(counts)):
        for index in range(counts[row]):
            picked[at + index] = values[starts[row] + index * step]
        at += counts[row]
