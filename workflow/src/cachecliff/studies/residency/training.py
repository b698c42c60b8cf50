"""The fit step. It is given training inputs and nothing else."""

from dataclasses import replace
from pathlib import Path

from cachecliff.cliff.anchors import ANCHORS, Anchor, read_anchors, replace_measured
from cachecliff.cliff.fit import Fit, FitError, TrainedDevice, fit_cliff
from cachecliff.evidence import weakest
from cachecliff.files import json_bytes, sha256_file, six_digits
from cachecliff.probe.measurement import Measurement, read_measurement
from cachecliff.records import encode


def _anchors_of(measurement: Measurement) -> list[Anchor]:
    name, l2_bytes, evidence = measurement.name, measurement.l2_bytes or 0, measurement.evidence
    return [
        Anchor(name, l2_bytes, curve.blob_bytes, six_digits(p / l2_bytes), six_digits(s), evidence)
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
    fitted = Fit(
        ({ANCHORS: sha256_file(anchors[0])} if anchors else {})
        | {p.stem: sha256_file(p) for p in measurements},
        tuple(TrainedDevice(m.protocol.device, m.name, m.l2_bytes) for m in measured.values()),
        _why_unusable(measured),
    )
    if not fitted.inconclusive:
        points = replace_measured(
            [anchor for path in anchors for anchor in read_anchors(path)],
            [anchor for measurement in measured.values() for anchor in _anchors_of(measurement)],
        )
        try:
            evidence = weakest(point.evidence for point in points)
            fitted = replace(fitted, fit=fit_cliff(points), evidence=evidence, anchors=tuple(points))
        except FitError as error:
            if not measured:
                raise FitError(
                    f"{anchors[0]}: {error}. Give points on both sides of half-survival."
                ) from error
            fitted = replace(fitted, inconclusive=str(error))
    fit.write_bytes(json_bytes(encode(fitted)))
