"""Refit the shipped constants, from the repository's root: `make calibration`. It takes a few minutes."""

import logging
from dataclasses import replace
from pathlib import Path

from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.ladders import llmd_arms, logged_arms, offload_arms
from cachecliff.calibration.published import read_closed_loops, read_split_loops
from cachecliff.calibration.scores import predicted_csv, stages_csv
from cachecliff.calibration.shipped import ShippedFit
from cachecliff.files import json_bytes, sha256_file, write_whole
from cachecliff.hardware.calibration import SHIPPED, shipped_calibration
from cachecliff.records import encode


def evidence_in(resources: Path) -> ShippedFit:
    folder = resources / "serving"
    loops = (
        read_closed_loops(folder / "closed-loop.csv")[0] + read_split_loops(folder / "disaggregated.csv")[0]
    )
    arms = [
        *llmd_arms(folder / "open-loop.csv"),
        *offload_arms(folder / "offload.csv"),
        *logged_arms(folder / "per-request.csv", folder / "requests.csv"),
    ]
    return ShippedFit(loops, arms, read_measurements([resources / "ttft-measurements.csv"]).points)


def refit(resources: Path, fit: ShippedFit) -> None:
    further = read_measurements([resources / "reported/tiers.further-points.csv"]).points
    write_whole(SHIPPED, fit.calibration(further).to_json())
    shipped_calibration.cache_clear()
    write_whole(resources / "serving/left-out-predictions.csv", predicted_csv(fit.predicted()))
    write_whole(resources / "serving/left-out-stages.csv", stages_csv(fit.stages()))
    folds = replace(fit.folds(), measurements_sha256=sha256_file(resources / "ttft-measurements.csv"))
    write_whole(resources / "serving/left-out-fits.json", json_bytes(encode(folds)))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    refit(Path("resources"), evidence_in(Path("resources")))
