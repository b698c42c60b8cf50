"""One logistic cliff in log(pollution ÷ cache), fitted jointly over all training devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachecliff.cliff.anchors import Anchor
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.files import six_digits
from cachecliff.records import Digest, Document


class FitError(InputError):
    """The training points do not pin down a cliff."""


@dataclass(frozen=True)
class CliffFit:
    k: float
    k_error: float
    x_half: float
    x_half_error: float
    correlation: float
    r_squared: float
    rmse: float


@dataclass(frozen=True)
class TrainedDevice:
    device: str
    model: str
    l2_bytes: int | None


@dataclass(frozen=True)
class Fit(Document):
    """`devices` are the measured ones. If `inconclusive` gives a reason, there is no fit."""

    KIND = "fit"
    training: Mapping[str, Digest]
    devices: tuple[TrainedDevice, ...]
    inconclusive: str | None
    fit: CliffFit | None = None
    evidence: Evidence | None = None
    anchors: tuple[Anchor, ...] = ()

    @property
    def sizes(self) -> list[tuple[str, int, int]]:
        """Each trained device with its cache and blob in bytes."""
        return sorted({(anchor.device, anchor.l2_bytes, anchor.blob_bytes) for anchor in self.anchors})

    def found(self) -> tuple[CliffFit, Evidence]:
        if self.fit is None or self.evidence is None:
            raise FitError(f"the training inputs give no fit: {self.inconclusive}")
        return self.fit, self.evidence


def survival(share: NDArray[np.float64], k: float, x_half: float) -> NDArray[np.float64]:
    """1 / (1 + exp(k · ln(x / x½))), written so that zero pollution is defined."""
    return 1 / (1 + (share / x_half) ** k)


def fit_cliff(anchors: Sequence[Anchor]) -> CliffFit:
    from lmfit import Model  # It takes a second to load, and the steps that only read a fit need none of it.

    # Sorted, so that the order of a table's rows cannot move the last digits.
    shares, observed = np.array(sorted((a.pollution_share, a.survival) for a in anchors), dtype=float).T
    if len(set(shares[shares > 0])) < 2 or len(shares) < 3:
        raise FitError("the fit cannot converge: it needs three points, with two pollution levels above zero")
    model = Model(survival)
    start = model.make_params(
        k={"value": 2, "min": 0}, x_half={"value": np.median(shares[shares > 0]), "min": 0}
    )
    with np.errstate(all="ignore"):
        try:
            result = model.fit(observed, start, share=shares, max_nfev=2000)
        except ValueError as error:
            raise FitError("the fit did not converge: the cliff left the range of numbers") from error
    k, x_half = result.params["k"], result.params["x_half"]
    if not (result.success and result.errorbars and k.stderr < k.value and x_half.stderr < x_half.value):
        raise FitError(
            "the fit did not converge: the points do not determine the cliff's place and sharpness"
        )
    if x_half.value > shares.max() or result.rsquared <= 0:
        raise FitError("the fit did not converge on a cliff: survival does not fall through one half")
    rmse = np.sqrt(np.mean(result.residual**2))
    values = (k.value, k.stderr, x_half.value, x_half.stderr, k.correl["x_half"], result.rsquared, rmse)
    return CliffFit(*map(six_digits, values))
