"""Refit the shipped constants, from the repository's root: `make calibration`. It takes a few minutes."""

import logging
from dataclasses import replace
from pathlib import Path

from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.published import read_closed_loops
from cachecliff.calibration.scores import predicted_csv
from cachecliff.calibration.shipped import fit_shipped
from cachecliff.files import json_bytes, sha256_file, write_whole
from cachecliff.hardware.calibration import SHIPPED
from cachecliff.records import encode


def refit(resources: Path) -> None:
    points, further = (
        read_measurements([resources / name]).points
        for name in ("ttft-measurements.csv", "reported/tiers.further-points.csv")
    )
    fit = fit_shipped(read_closed_loops(resources / "serving/closed-loop.csv")[0], points, further)
    folds = replace(fit.folds, measurements_sha256=sha256_file(resources / "ttft-measurements.csv"))
    write_whole(SHIPPED, fit.calibration.to_json())
    write_whole(resources / "serving/left-out-predictions.csv", predicted_csv(fit.predicted))
    write_whole(resources / "serving/left-out-fits.json", json_bytes(encode(folds)))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    refit(Path("resources"))
