"""A publication's tables: the anchors that train a fit, and the half-survival points that test it."""

import re
from dataclasses import dataclass
from pathlib import Path

from cachecliff.documents import Row, read_table
from cachecliff.evidence import Evidence
from cachecliff.probe.protocol import UNPROTECTED
from cachecliff.records import Document

# The publication's "MB" are taken as written. Our own sizes are bytes.
MB = 1e6
# The name of the table among a test's training inputs.
ANCHORS = "anchors"
_COLUMNS = ("device", "l2_mb", "blob_mb", "pollution_share", "survival", "evidence")
_TABLE_CLASSES = (Evidence.REPORTED, Evidence.RECONSTRUCTED, Evidence.SYNTHETIC)
_MAX_POLLUTION_SHARE = 16


@dataclass(frozen=True)
class Anchor:
    """Survival, normalised at zero pollution, after pollution of `pollution_share` × the cache."""

    device: str
    l2_bytes: int
    blob_bytes: int
    pollution_share: float
    survival: float
    evidence: str


def _anchor(row: Row) -> Anchor:
    l2_mb, blob_mb, share, survival = (row.number(column) for column in _COLUMNS[1:5])
    evidence = row.text("evidence").lower()
    if min(l2_mb, blob_mb) * MB < 1:
        raise row.error("l2_mb and blob_mb must be above zero.")
    if not 0 <= share <= _MAX_POLLUTION_SHARE:
        raise row.error(
            f"pollution_share is {share:g}. Give pollution ÷ cache size, from 0 to {_MAX_POLLUTION_SHARE}."
        )
    if not 0 <= survival <= 1:
        raise row.error(f"survival is {survival:g}. Give a share from 0 to 1.")
    if evidence not in _TABLE_CLASSES:
        raise row.error(
            f"evidence is {evidence!r}. Use one of {', '.join(_TABLE_CLASSES)}; "
            "measured points come in through a training campaign, with their raw timings."
        )
    return Anchor(row.text("device"), round(l2_mb * MB), round(blob_mb * MB), share, survival, evidence)


def read_anchors(path: Path) -> list[Anchor]:
    anchors: dict[tuple[str, int, float], Anchor] = {}
    cache_sizes: dict[str, int] = {}
    for row in read_table(path, _COLUMNS):
        anchor = _anchor(row)
        device = anchor.device.upper()
        if cache_sizes.setdefault(device, anchor.l2_bytes) != anchor.l2_bytes:
            raise row.error(
                f"{anchor.device} has another l2_mb in an earlier row. Give each device one size."
            )
        if anchors.setdefault((device, anchor.blob_bytes, anchor.pollution_share), anchor) is not anchor:
            raise row.error(
                f"an earlier row has the same device, blob and pollution as this {anchor.device} row."
            )
    return list(anchors.values())


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", name.upper())


def replace_measured(frozen: list[Anchor], measured: list[Anchor]) -> list[Anchor]:
    """A measured "NVIDIA A100-SXM4-80GB" takes the place of the frozen "A100-80": the chip's name decides."""
    words = {word for anchor in measured for word in _words(anchor.device)}

    def chip(anchor: Anchor) -> str:
        return next((word for word in _words(anchor.device) if re.search(r"\d", word)), anchor.device)

    return [anchor for anchor in frozen if chip(anchor) not in words] + measured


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
