"""The few lines that end a run."""

import textwrap

from cachecliff.errors import CachecliffError
from cachecliff.files import read_json, sha256_file
from cachecliff.receipts import store
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.report.claims import tally
from cachecliff.runner.compare import compare, read_claims
from cachecliff.runner.home import HOME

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
