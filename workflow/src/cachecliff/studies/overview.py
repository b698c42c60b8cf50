"""The steps that gather all parts: the claims table and the report."""

from pathlib import Path

from cachecliff.evidence import Claim, Finding
from cachecliff.files import json_bytes, read_json, sha256_file
from cachecliff.records import decode
from cachecliff.report import claims as claim_words
from cachecliff.report.page import render
from cachecliff.runner.closing import PARTS


def gather_claims(*, summaries: list[Path], claims: Path) -> None:
    claims.write_bytes(json_bytes([claim for path in summaries for claim in read_json(path)["claims"]]))


def write_report(*, results: list[Path], names: list[str], page: Path) -> None:
    files = dict(zip(names, results, strict=True))
    parts = {part: title for part, title in PARTS.items() if f"{part}/summary.json" in files}
    summaries = {part: read_json(files[f"{part}/summary.json"]) for part in parts}
    page.write_bytes(
        render(
            "study.html.j2",
            parts=parts,
            words=claim_words,
            claims={part: decode(list[Claim], one["claims"], part) for part, one in summaries.items()},
            findings={part: decode(list[Finding], one["findings"], part) for part, one in summaries.items()},
            results={name: read_json(path) for name, path in files.items() if name.endswith(".json")},
            svg={
                name.removesuffix(".svg"): path.read_bytes()
                for name, path in files.items()
                if name.endswith(".svg")
            },
            digests={name: sha256_file(path) for name, path in files.items()},
        )
    )
