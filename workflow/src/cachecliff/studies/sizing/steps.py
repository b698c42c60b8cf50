"""The tier steps that compute: validate the model, check it against real servers, and size each scenario."""

from dataclasses import replace
from pathlib import Path

from cachecliff.api.sizing import size
from cachecliff.documents import read_yaml
from cachecliff.errors import naming
from cachecliff.files import json_bytes, read_as, rounded_json_bytes, sha256_file
from cachecliff.hardware.calibration import shipped_calibration
from cachecliff.records import Json, encode
from cachecliff.report.calibration import CONSTANTS, constant_in_words
from cachecliff.report.sizing import text as tiers_text
from cachecliff.report.sizing.stored import ErrorAtLength, SizedScenario, TierValidation
from cachecliff.simulator.scenario import load_scenario
from cachecliff.studies.inputs import read_logs
from cachecliff.studies.sizing import slides as talk

NEVER_VALIDATED = (
    "storage (calibrated only)",
    "CXL",
    "AMD GPUs",
    "speculative decoding",
    "hybrid and sparse-attention models under vLLM",
    "models under 6B",
)


def validate(
    *,
    measurements: Path,
    further_points: Path,
    folds: Path,
    platform: Path,
    slides: Path,
    calibration: Path,
    validation: Path,
) -> None:
    """The shipped constants were fitted to the shipped `measurements`. Any others are fitted here, from them."""
    from cachecliff.calibration import own
    from cachecliff.calibration.files import read_measurements
    from cachecliff.calibration.points import mean_error, predictions
    from cachecliff.calibration.scores import Folds

    measured, long_fit = read_measurements([measurements]), read_as(Folds, folds)
    if shipped := long_fit.measurements_sha256 == sha256_file(measurements):
        fitted, unseen_s = shipped_calibration(), iter(long_fit.single_requests_s)
        points = [
            replace(row, held_out_s=next(unseen_s)) if row.path == "recompute" else row
            for row in predictions(measured.points, fitted.constants)
        ]
    else:
        fitted, points = own.fit_calibration(measured, own.starting_constants(measured))
    fitted, further = own.checked_on(fitted, read_measurements([further_points]))
    calibration.write_bytes(fitted.to_json())
    reported = talk.Slides.parse(read_yaml(slides), str(slides))
    lengths = sorted({row.prompt_tokens for row in further})
    generations = [fitted.constants, *(one.constants for one in fitted.generations)]
    found = TierValidation(
        calibration=fitted,
        shipped=shipped,
        constants=[
            [meaning, *(constant_in_words(name, vars(constants)[name]) for constants in generations)]
            for name, meaning in CONSTANTS.items()
        ],
        never_validated=NEVER_VALIDATED,
        points=points,
        further_points=further,
        further_errors=[
            ErrorAtLength(n, mean_error([row for row in further if row.prompt_tokens == n])) for n in lengths
        ],
        reported=reported.model_dump(),
        talk=talk.check_talk(load_scenario(platform, calibration=calibration), reported),
    )
    validation.write_bytes(rounded_json_bytes(encode(found, every_field=True)))


def check_servers(
    *, closed_loops: Path, split: Path, predictions: Path, folds: Path, stages: Path, servers: Path
) -> None:
    from cachecliff.calibration import validation

    found = validation.check_servers(closed_loops, split, predictions, folds, stages)
    servers.write_bytes(rounded_json_bytes(encode(found, every_field=True)))


def size_scenario(
    *,
    name: str,
    has_file: bool,
    keys: Json,
    read: Json,
    source: str | None,
    calibration: Path,
    files: list[Path],
    sizing: Path,
    logs: list[Path] | None = None,
) -> None:
    """`files` starts with the scenario's own, if it has one. `logs` is empty if `source` could not be had."""
    if source and not logs:
        sizing.write_bytes(json_bytes(encode(SizedScenario(name, source, None))))
        return
    with naming(f"tiers.scenarios.{name}"):
        path = files[0] if has_file else None
        own = read_yaml(path) if path else {}
        defaults = {"name": name, "calibration": calibration}
        scenario = load_scenario(path, **{k: v for k, v in defaults.items() if k not in own} | keys)
        found = size(scenario, read_logs(logs, read) if logs else None)
    words = {
        "tiers": tiers_text.tier_table(found, found.shown),
        "outcomes": tiers_text.outcome_table(found),
        "memory": tiers_text.memory_in_words(found),
        "reuse": tiers_text.reuse_in_words(found, found.shown),
        "tail": tiers_text.limits_in_words(found),
        "collapse": tiers_text.collapse_in_words(found.shown),
    }
    sizing.write_bytes(rounded_json_bytes(encode(SizedScenario(name, source, found.as_dict(), words))))
