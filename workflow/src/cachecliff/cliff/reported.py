"""Half-survival points that a publication states, in the shape of a measurement's curves."""

from dataclasses import dataclass
from pathlib import Path

from cachecliff.cliff.anchors import MB
from cachecliff.documents import Row, read_table
from cachecliff.evidence import Evidence
from cachecliff.probe.protocol import UNPROTECTED
from cachecliff.records import Document


@dataclass(frozen=True)
class ReportedPoint:
    """A point without a stated bracket is low-confidence."""

    arm: str
    blob_bytes: int
    half_survival_bytes: int
    interval_bytes: tuple[int, int] | None
    low_confidence: bool


@dataclass(frozen=True)
class ReportedDevice:
    name: str | None
    l2_bytes: int


@dataclass(frozen=True)
class Reported(Document):
    KIND = "reported"
    evidence: Evidence
    seal: str
    device: ReportedDevice
    inconclusive: None
    curves: tuple[ReportedPoint, ...]


def _point(row: Row) -> ReportedPoint:
    blob_mb, half_mb = row.number("blob_mb"), row.number("half_survival_mb")
    if blob_mb <= 0 or half_mb < 0:
        raise row.error("blob_mb must be above zero, and half_survival_mb not below it.")
    bracket = None
    if row.cells.get("low_mb") or row.cells.get("high_mb"):
        low_mb, high_mb = row.number("low_mb"), row.number("high_mb")
        if not low_mb <= half_mb <= high_mb:
            raise row.error("half_survival_mb must lie between low_mb and high_mb.")
        bracket = round(low_mb * MB), round(high_mb * MB)
    return ReportedPoint(UNPROTECTED, round(blob_mb * MB), round(half_mb * MB), bracket, bracket is None)


def read_reported(path: Path) -> tuple[ReportedPoint, ...]:
    points: dict[int, ReportedPoint] = {}
    for row in read_table(path, ("blob_mb", "half_survival_mb", "low_mb", "high_mb")):
        point = _point(row)
        if points.setdefault(point.blob_bytes, point) is not point:
            raise row.error("an earlier row has the same blob_mb. Keep one.")
    return tuple(points[size] for size in sorted(points))
