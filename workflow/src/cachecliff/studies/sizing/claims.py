"""The step that gathers the tier study's claims and findings."""

from dataclasses import dataclass
from pathlib import Path

from cachecliff.evidence import Claim, Finding
from cachecliff.files import json_bytes, read_json
from cachecliff.records import Document, decode, encode
from cachecliff.report.sizing.study import claims, findings
from cachecliff.runner.sources import how_to_supply, read_pins
from cachecliff.serving.fitting.records import ServersCheck


@dataclass(frozen=True)
class Summary(Document):
    KIND = "summary"
    findings: list[Finding]
    not_run: list[str]
    claims: list[Claim]
    scenarios: list[str]


def summarise(
    *, validation: Path, servers: Path, sizings: list[Path], pins: list[Path], summary: Path
) -> None:
    """`pins` is the list of sources, if a scenario names one."""
    results = [read_json(path) for path in sizings]
    found = read_json(validation), decode(ServersCheck, read_json(servers), servers), results
    not_run = [
        f"The {one['id']} sizing was not run. "
        f"{how_to_supply(one['source'], read_pins(pins[0])[one['source']])}"
        for one in results
        if not one["sizing"]
    ]
    gathered = Summary(findings(*found), not_run, claims(*found), [one["id"] for one in results])
    summary.write_bytes(json_bytes(encode(gathered)))
