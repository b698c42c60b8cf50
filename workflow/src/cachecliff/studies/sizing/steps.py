"""The tier steps that compute: fit and validate the model, and size each scenario."""

import json
from pathlib import Path
from typing import Any

from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.files import json_bytes, six_digits
from cachecliff.hardware.calibration import Constants
from cachecliff.planning.sizing import demand_of
from cachecliff.records import document
from cachecliff.report.sizing import text as tiers_text
from cachecliff.report.sizing.result import sizing_of
from cachecliff.serving.analytic.request import NEVER_VALIDATED
from cachecliff.serving.scenario import load_scenario
from cachecliff.studies.headroom.logs import read_logs


def _write_rounded(path: Path, result: dict[str, Any]) -> None:
    path.write_bytes(
        json_bytes(json.loads(json_bytes(result), parse_float=lambda text: six_digits(float(text))))
    )


def validate(
    *,
    measurements: Path,
    further_points: Path,
    platform: Path,
    slides: Path,
    calibration: Path,
    validation: Path,
) -> None:
    from cachecliff.planning import talk
    from cachecliff.serving import fit

    fitted, points = fit.fit_calibration(fit.read_points(measurements), Constants())
    fitted, further = fit.checked_on(fitted, fit.read_points(further_points))
    calibration.write_bytes(fitted.to_json())
    reported = talk.Slides.parse(read_yaml(slides), str(slides))
    lengths = sorted({row.prompt_tokens for row in further})
    result = document(
        "tier-validation",
        calibration=fitted,
        never_validated=NEVER_VALIDATED,
        points=points,
        further_points=further,
        further_errors=[
            {"prompt_tokens": n, "error": fit.mean_error([row for row in further if row.prompt_tokens == n])}
            for n in lengths
        ],
        reported=reported.model_dump(),
        talk=talk.check_talk(load_scenario(platform, calibration=calibration), reported),
    )
    _write_rounded(validation, result)


def size_scenario(
    *,
    name: str,
    has_file: bool,
    keys: dict[str, Any],
    read: dict[str, Any],
    source: str | None,
    calibration: Path,
    files: list[Path],
    sizing: Path,
    logs: list[Path] | None = None,
) -> None:
    """`files` starts with the scenario's own, if it has one. `logs` is empty if `source` could not be had."""
    if source and not logs:
        sizing.write_bytes(json_bytes(document("tier-scenario", id=name, source=source, sizing=None)))
        return
    try:
        path = files[0] if has_file else None
        own = read_yaml(path) if path else {}
        defaults = {"name": name, "calibration": calibration}
        scenario = load_scenario(path, **{k: v for k, v in defaults.items() if k not in own} | keys)
        found = sizing_of(scenario, demand_of(scenario, read_logs(logs, read) if logs else None))
    except InputError as error:
        raise InputError(f"tiers.scenarios.{name}: {error}") from None
    words = {
        "tiers": tiers_text.tier_table(found),
        "outcomes": tiers_text.outcome_table(found),
        "memory": tiers_text.memory_in_words(found),
        "reuse": tiers_text.reuse_in_words(found),
        "tail": tiers_text.tail_in_words(found),
        "collapse": tiers_text.collapse_in_words(found),
    }
    _write_rounded(
        sizing, document("tier-scenario", id=name, source=source, sizing=found.as_dict(), words=words)
    )
