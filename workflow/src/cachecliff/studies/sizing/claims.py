"""The step that gathers the tier study's claims and findings."""

from dataclasses import dataclass
from pathlib import Path

from cachecliff.calibration.records import ServersCheck
from cachecliff.evidence import Summary
from cachecliff.files import json_bytes, read_as
from cachecliff.records import encode
from cachecliff.report.sizing.stored import SizedScenario, TierValidation
from cachecliff.report.sizing.study import claims, findings
from cachecliff.runner.sources import how_to_supply, read_pins


@dataclass(frozen=True)
class SizingSummary(Summary):
    scenarios: list[str]


def summarise(
    *, validation: Path, servers: Path, sizings: list[Path], pins: list[Path], summary: Path
) -> None:
    """`pins` is the list of sources, if a scenario names one."""
    results = [read_as(SizedScenario, path) for path in sizings]
    found = read_as(TierValidation, validation), read_as(ServersCheck, servers), results
    not_run = tuple(
        f"The {one.id} sizing was not run. {how_to_supply(one.source, read_pins(pins[0])[one.source])}"
        for one in results
        if one.source and not one.sizing
    )
    gathered = SizingSummary(
        tuple(findings(*found)), not_run, tuple(claims(*found)), [one.id for one in results]
    )
    summary.write_bytes(json_bytes(encode(gathered)))
