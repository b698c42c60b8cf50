"""The steps that gather all parts: the claims table and the report."""

from pathlib import Path

from cachecliff.evidence import Claim, Finding
from cachecliff.files import json_bytes, read_json, sha256_file
from cachecliff.records import Json, decode
from cachecliff.report import claims as claim_words
from cachecliff.report.page import render
from cachecliff.report.residency.experiments import QUESTIONS
from cachecliff.runner.closing import PARTS


def gather_claims(*, summaries: list[Path], claims: Path) -> None:
    claims.write_bytes(json_bytes([claim for path in summaries for claim in read_json(path)["claims"]]))


def _is_gpu_measurement(result: Json) -> bool:
    is_measurement = isinstance(result, dict) and result.get("format") == "cachecliff.measurement"
    return is_measurement and result["evidence"] == "measured" and result["protocol"].get("device") == "cuda"


def write_report(*, results: list[Path], names: list[str], page: Path, own: bool = False) -> None:
    """`own` is for a study that checks no publication."""
    files = dict(zip(names, results, strict=True))
    parts = {part: title for part, title in PARTS.items() if f"{part}/summary.json" in files}
    summaries = {part: read_json(files[f"{part}/summary.json"]) for part in parts}
    claims = {part: decode(list[Claim], one["claims"], part) for part, one in summaries.items()}
    contents = {name: read_json(path) for name, path in files.items() if name.endswith(".json")}
    page.write_bytes(
        render(
            "study.html.j2",
            parts=parts,
            own_study=own,
            words=claim_words,
            claims=claims,
            by_id={claim.id: claim for own in claims.values() for claim in own},
            questions=QUESTIONS,
            on_gpu=any(map(_is_gpu_measurement, contents.values())),
            findings={part: decode(list[Finding], one["findings"], part) for part, one in summaries.items()},
            results=contents,
            svg={
                name.removesuffix(".svg"): path.read_bytes()
                for name, path in files.items()
                if name.endswith(".svg")
            },
            digests={name: sha256_file(path) for name, path in files.items()},
        )
    )
