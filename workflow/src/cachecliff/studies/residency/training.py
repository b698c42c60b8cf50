"""The fit step. It is given training inputs and nothing else."""

from pathlib import Path
from typing import Any

from cachecliff.cliff.anchors import Anchor, read_anchors, replace_measured
from cachecliff.cliff.fit import FitError, fit_cliff
from cachecliff.evidence import weakest
from cachecliff.files import json_bytes, sha256_file, six_digits
from cachecliff.probe.measurement import Measurement, read_measurement
from cachecliff.receipts.formats import document
from cachecliff.studies.residency.design import ANCHORS


def _anchors_of(measurement: Measurement) -> list[Anchor]:
    l2_bytes = measurement.l2_bytes or 0
    return [
        Anchor(
            measurement.name,
            l2_bytes,
            curve.blob_bytes,
            six_digits(p / l2_bytes),
            six_digits(s),
            measurement.evidence,
        )
        for curve in measurement.unprotected
        if curve.sampled and not curve.low_confidence
        for p, s in zip(curve.pollution_bytes, curve.sampled.normalised, strict=True)
    ]


def _why_unusable(measured: dict[str, Measurement]) -> str | None:
    for name, measurement in measured.items():
        if measurement.inconclusive:
            return f"training campaign {name}: {measurement.inconclusive}"
        if not _anchors_of(measurement):
            return f"training campaign {name}: every curve is low-confidence"
    return None


def fit_training(*, anchors: list[Path], measurements: list[Path], fit: Path) -> None:
    """A table that gives no cliff is an error. A machine that gives none is a finding: `inconclusive`."""
    measured = {path.stem: read_measurement(path) for path in measurements}
    fields: dict[str, Any] = {
        "training": ({ANCHORS: sha256_file(anchors[0])} if anchors else {})
        | {p.stem: sha256_file(p) for p in measurements},
        "devices": [
            {"device": m.protocol.device, "model": m.name, "l2_bytes": m.l2_bytes} for m in measured.values()
        ],
        "inconclusive": _why_unusable(measured),
    }
    if not fields["inconclusive"]:
        points = replace_measured(
            [anchor for path in anchors for anchor in read_anchors(path)],
            [anchor for measurement in measured.values() for anchor in _anchors_of(measurement)],
        )
        try:
            fields |= {
                "fit": fit_cliff(points),
                "evidence": weakest(a.evidence for a in points),
                "anchors": points,
            }
        except FitError as error:
            if not measured:
                raise FitError(
                    f"{anchors[0]}: {error}. Give points on both sides of half-survival."
                ) from error
            fields["inconclusive"] = str(error)
    fit.write_bytes(json_bytes(document("fit", **fields)))
