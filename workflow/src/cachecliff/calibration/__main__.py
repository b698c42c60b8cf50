"""Refit the shipped constants, from the repository's root: `make calibration`. It takes a few minutes."""

import logging
from dataclasses import replace
from pathlib import Path

from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.published import read_closed_loops
from cachecliff.calibration.scores import predicted_csv
from cachecliff.calibration.shipped import ShippedFit
from cachecliff.files import json_bytes, sha256_file, write_whole
from cachecliff.hardware.calibration import SHIPPED, shipped_calibration
from cachecliff.records import encode


def refit(resources: Path) -> None:
    points, further = (
        read_measurements([resources / name]).points
        for name in ("ttft-measurements.csv", "reported/tiers.further-points.csv")
    )
    fit = ShippedFit(read_closed_loops(resources / "serving/closed-loop.csv")[0], points)
    write_whole(SHIPPED, fit.calibration(further).to_json())
    shipped_calibration.cache_clear()
    write_whole(resources / "serving/left-out-predictions.csv", predicted_csv(fit.predicted(ranged=True)))
    folds = replace(fit.folds(), measurements_sha256=sha256_file(resources / "ttft-measurements.csv"))
    write_whole(resources / "serving/left-out-fits.json", json_bytes(encode(folds)))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    refit(Path("resources"))
