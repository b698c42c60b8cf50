"""The competing laws. Each predicts the pollution at which a blob is half gone. To add one, add it to LAWS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean
from typing import Literal

from cachecliff.cliff.seal import Estimator

# In an L2 of two partitions, half of all accesses go to the far one and leave a copy in the near one.
COPIED = 1.5


@dataclass(frozen=True)
class Training:
    """All that a law may know: the refit, the (cache, blob) sizes behind it, and the publication's own fit."""

    x_half: float
    sizes_bytes: Sequence[tuple[int, int]]
    published_x_half: float
    published_null_bytes: float

    @property
    def effective_share(self) -> float:
        """α: the share of the cache that blob and pollution fill together at half-survival."""
        return self.x_half + fmean(blob / l2 for l2, blob in self.sizes_bytes)


@dataclass(frozen=True)
class Law:
    title: str
    # Where its constants come from, which decides its evidence class.
    basis: Literal["fit", "publication", "none"]
    formula: Callable[[Training, int, int], float]
    # The publication timed whole reads. A fitted law is about whichever gave its training points.
    estimator: Estimator = "whole-read"

    def half_survival_bytes(self, training: Training, l2_bytes: int, blob_bytes: int) -> float:
        return max(0.0, self.formula(training, l2_bytes, blob_bytes))


LAWS = {
    "ratio-published": Law(
        "Ratio law, as published", "publication", lambda t, l2, blob: t.published_x_half * l2
    ),
    "ratio": Law("Ratio law, x½·L", "fit", lambda t, l2, blob: t.x_half * l2),
    "bytes-published": Law(
        "Absolute bytes, as published", "publication", lambda t, l2, blob: t.published_null_bytes
    ),
    "bytes": Law(
        "Absolute bytes", "fit", lambda t, l2, blob: t.x_half * fmean(size for size, _ in t.sizes_bytes)
    ),
    "capacity": Law("Capacity, L − b", "none", lambda t, l2, blob: l2 - blob),
    "effective-capacity": Law(
        "Effective capacity, αL − b", "fit", lambda t, l2, blob: t.effective_share * l2 - blob
    ),
    # Under LRU the older half of a blob leaves when it no longer fits beside the pollution.
    "lru": Law("LRU, L − b/2", "none", lambda t, l2, blob: l2 - blob / 2, "sampled"),
    "lru-copied-reads": Law(
        "LRU with reads copied, (L − b/2) ÷ 1.5",
        "none",
        lambda t, l2, blob: (l2 - blob / 2) / COPIED,
        "sampled",
    ),
    "lru-copied": Law(
        "LRU with all copied, L ÷ 1.5 − b/2", "none", lambda t, l2, blob: l2 / COPIED - blob / 2, "sampled"
    ),
    # A whole read evicts the lines that it is about to need, so it falls as soon as the first line has left.
    "lru-whole": Law("LRU, L − b", "none", lambda t, l2, blob: l2 - blob),
    "lru-copied-reads-whole": Law(
        "LRU with reads copied, (L − b) ÷ 1.5", "none", lambda t, l2, blob: (l2 - blob) / COPIED
    ),
    "lru-copied-whole": Law(
        "LRU with all copied, L ÷ 1.5 − b", "none", lambda t, l2, blob: l2 / COPIED - blob
    ),
}
WHOLE_READ_FORMS = ("lru-whole", "lru-copied-reads-whole", "lru-copied-whole")


def rmse(predicted: Sequence[float], observed: Sequence[float | None]) -> float | None:
    """Over every blob, scored or not, as the publication takes it. None if one never crossed one half."""
    squares = [(p - o) ** 2 for p, o in zip(predicted, observed, strict=False) if o is not None]
    return sqrt(fmean(squares)) if squares and None not in observed else None
