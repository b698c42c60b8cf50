"""The few lines that end a run, and its comparison with the published one, claim by claim and file by file."""

import csv
import json
import math
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachecliff.errors import CachecliffError
from cachecliff.evidence import Claim, Status
from cachecliff.files import read_as, read_json, sha256_file
from cachecliff.receipts import store
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.report.claims import tally
from cachecliff.runner.home import HOME

RELATIVE_TOLERANCE = 1e-4
PICTURES = (".svg", ".png", ".html")
"""These only show the numbers of other results."""


def close(ours: Any, theirs: Any) -> bool:
    """Equal but for the last digits of fitted floats, and for digests, which those digits change."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(close(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(close, ours, theirs))
    if {type(ours), type(theirs)} <= {int, float}:
        return math.isclose(ours, theirs, rel_tol=RELATIVE_TOLERANCE, abs_tol=1e-9)
    digests = all(isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text) for text in (ours, theirs))
    return digests or bool(ours == theirs)


def _cell(text: str) -> float | str:
    try:
        return text if math.isnan(float(text)) else float(text)
    except ValueError:
        return text


def numbers_in(path: Path) -> Any:
    """The contents of a result that is no picture: CSV, JSON or lines of JSON."""
    if path.suffix == ".json":
        return read_json(path)
    lines = path.read_text(encoding="utf-8").splitlines()
    if path.suffix == ".csv":
        return [list(map(_cell, row)) for row in csv.reader(lines)]
    return list(map(json.loads, lines))


@dataclass
class RunComparison:
    agreeing_claims: int = 0
    identical_files: int = 0
    close_files: int = 0
    # Claims that only one of the runs made, and results that depend on the machine.
    claims_set_apart: int = 0
    files_set_apart: int = 0
    disagreements: list[str] = field(default_factory=list)


def read_claims(run: StudyRun) -> list[Claim]:
    return read_as(list[Claim], run.results / "claims.json")


def _files(run: StudyRun) -> dict[str, tuple[str, str, set[str]]]:
    """Each result's digest, its mark, and the names of the results that it gathers."""
    return {
        file.name: (file.sha256, file.mark, {read.name for read in step.inputs if read.origin == "result"})
        for step in read_manifest(run).steps
        for file in step.outputs
    }


def compare(run: StudyRun, published: StudyRun) -> RunComparison:
    found = RunComparison()
    files, published_files = _files(run), _files(published)
    theirs = {claim.id: claim for claim in read_claims(published)}
    for claim in read_claims(run):
        other = theirs.get(claim.id)
        of_machine = claim.source in files and files[claim.source][1] == "machine"
        if other is None or of_machine or Status.NOT_RUN in (claim.status, other.status):
            found.claims_set_apart += 1
        elif close(*([c.published, c.reproduced, c.evidence, c.status] for c in (claim, other))):
            found.agreeing_claims += 1
        else:
            ours, its = (f"{c.reproduced} ({c.evidence}, {c.status})" for c in (claim, other))
            found.disagreements.append(f"claim {claim.id}: {ours} here, {its} there")
    for name, (digest, mark, gathered) in files.items():
        other_digest, other_mark, other_gathered = published_files.get(name, (None, "machine", set()))
        # A figure of all traces differs once a study adds one of its own, and that is no disagreement.
        if "machine" in (mark, other_mark) or gathered != other_gathered:
            found.files_set_apart += 1
        elif digest == other_digest:
            found.identical_files += 1
        elif mark == "tolerance" and name.endswith(PICTURES):
            found.files_set_apart += 1
        elif mark == "tolerance" and close(*(numbers_in(one.results / name) for one in (run, published))):
            found.close_files += 1
        else:
            found.disagreements.append(f"file {name}")
    return found


PARTS = {
    "residency": "L2 residency",
    "headroom": "Offload headroom",
    "tiers": "Tiered memory",
    "simulation": "The simulator",
    "plans": "Fleet plans",
    "servers": "Server tests",
}
_MOST_DISAGREEMENTS = 8


def _bullet(text: str) -> str:
    return textwrap.fill(
        text,
        108,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _against_published(run: StudyRun) -> list[str]:
    published = StudyRun(HOME, PUBLISHED)
    if run.name == PUBLISHED or not published.manifest.exists():
        return []
    found = compare(run, published)
    counts = (
        f"{found.agreeing_claims} claims agree, {found.identical_files} files are identical and "
        f"{found.close_files} within tolerance. Set apart: {found.claims_set_apart} claims that one run or "
        f"both did not compute, and {found.files_set_apart} files that depend on the machine or the config. "
        "Verdicts on this machine's own cache are not compared, and may differ from the published ones."
    )
    word = f"DISAGREES in {len(found.disagreements)} places" if found.disagreements else "agrees"
    if not (found.disagreements or found.agreeing_claims or found.identical_files or found.close_files):
        word = "nothing to compare"
    return [
        f"Against the published run: {word}",
        *map(_bullet, [counts, *found.disagreements[:_MOST_DISAGREEMENTS]]),
    ]


def closing_summary(run: StudyRun) -> str:
    made = read_manifest(run)
    for name, digest in made.subjects.items():
        if sha256_file(run.root / name) != digest:
            raise CachecliffError(
                f"{run.root / name} no longer matches its receipt. Delete it and run again."
            )
    lines = []
    for part, title in PARTS.items():
        if (path := run.results / part / "summary.json").exists():
            summary = read_json(path)
            findings = [f"{finding['text']} [{finding['evidence']}]" for finding in summary["findings"]]
            lines += [title, *map(_bullet, [*findings, *summary.get("not_run", [])])]
    if store.get_json(run, made.predicate.config).get("publications", True):
        lines += ["Claims", _bullet(tally(read_claims(run))), *_against_published(run)]
    return "\n".join(["", *lines, f"Report: {run.results / 'report.html'}"])
