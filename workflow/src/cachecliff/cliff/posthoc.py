"""Questions asked after the held-out points were seen. None of them is a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import linear_regression

from cachecliff.cliff.laws import LAWS, WHOLE_READ_FORMS, Training
from cachecliff.cliff.rule import ObservedHalf, Outcome, judge
from cachecliff.evidence import Evidence
from cachecliff.files import six_digits
from cachecliff.records import Document


@dataclass(frozen=True)
class CapacityFit:
    """half-survival = slope · (L − b) + offset"""

    slope: float
    offset_bytes: float
    residual_freedom: int


@dataclass(frozen=True)
class BackTest:
    """Where the capacity forms put a trained device's cliff, as shares of its cache."""

    device: str
    blob_share: float
    capacity_share: float
    post_hoc_share: float
    within_band: bool


@dataclass(frozen=True)
class SweepPoint:
    x_half: float
    predicted_bytes: float
    outcome: Outcome


@dataclass(frozen=True)
class PostHoc(Document):
    """What the publication did after seeing its held-out points, and our sweep over its anchors' range."""

    KIND = "replay"
    test: str
    published_x_half: float
    null_from_published_bytes: float
    refit_prediction_bytes: float
    effective_share: float
    capacity_fit: CapacityFit
    back_test: tuple[BackTest, ...]
    sweep: tuple[SweepPoint, ...]
    evidence: Mapping[str, Evidence]


@dataclass(frozen=True)
class PublishedPoint:
    """Where the publication puts one blob's half-survival, and each whole-read form beside it. All are ÷ L.

    `miss` is how far a form lies outside the stated range. A point that states no range has none.
    """

    device: str
    blob_share: float
    stated: tuple[float, float]
    predicted: Mapping[str, float]
    miss: Mapping[str, float]


@dataclass(frozen=True)
class Mechanisms(Document):
    KIND = "mechanisms"
    trained: tuple[PublishedPoint, ...]
    held_out: tuple[PublishedPoint, ...]
    evidence: Evidence


def published_point(
    training: Training, device: str, l2_bytes: int, blob_bytes: int, stated: tuple[float, float], ranged: bool
) -> PublishedPoint:
    predicted = {
        law: LAWS[law].half_survival_bytes(training, l2_bytes, blob_bytes) / l2_bytes
        for law in WHOLE_READ_FORMS
    }
    miss = {law: max(0.0, stated[0] - share, share - stated[1]) for law, share in predicted.items() if ranged}
    rounded = ({law: six_digits(share) for law, share in shares.items()} for shares in (predicted, miss))
    ends = six_digits(stated[0]), six_digits(stated[1])
    return PublishedPoint(device, six_digits(blob_bytes / l2_bytes), ends, *rounded)


def fit_capacity(l2_bytes: int, observed: Sequence[ObservedHalf]) -> CapacityFit:
    points = [
        (l2_bytes - o.blob_bytes, o.half_survival_bytes)
        for o in observed
        if o.half_survival_bytes is not None
    ]
    slope, offset = linear_regression([free for free, _ in points], [half for _, half in points])
    return CapacityFit(six_digits(slope), six_digits(offset), len(points) - 2)


def back_test(
    device: str, l2_bytes: int, blob_bytes: int, form: CapacityFit, x_half: float, band_share: float
) -> BackTest:
    free = 1 - blob_bytes / l2_bytes
    post_hoc = form.slope * free + form.offset_bytes / l2_bytes
    return BackTest(
        device, six_digits(1 - free), six_digits(free), six_digits(post_hoc), abs(free - x_half) <= band_share
    )


def sweep_band(
    low_share: float,
    high_share: float,
    l2_bytes: int,
    band_bytes: float,
    observed: Sequence[ObservedHalf],
    steps: int = 25,
) -> tuple[SweepPoint, ...]:
    """The ratio law's outcome for every x½ that the anchors' source allows."""
    shares = [six_digits(low_share + (high_share - low_share) * step / steps) for step in range(steps + 1)]
    return tuple(
        SweepPoint(x, six_digits(x * l2_bytes), judge([x * l2_bytes] * len(observed), band_bytes, observed))
        for x in shares
    )
