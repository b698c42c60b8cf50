"""The chain from a claim or a result back to its sources, as the receipts record it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.evidence import Claim
from cachecliff.files import sha256_file, six_digits
from cachecliff.receipts.checks import printable
from cachecliff.receipts.history import History
from cachecliff.receipts.ledger import Entry, MeasurementEntry, SealEntry, TimestampEntry, select
from cachecliff.receipts.manifest import Mark, StepInput
from cachecliff.records import Document, Json, decode
from cachecliff.report.claims import MEANINGS, numbers_in, rounds_to, states
from cachecliff.runner.home import HOME
from cachecliff.runner.sources import read_pins
from cachecliff.wording import counted

_MOST_LOGS, _MOST_FILES = 3, 12
_NUMBER = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?)(\s*%|\s+[A-Za-z/ ]+|[KMGT]B|m?s)?")
# Percent, milliseconds, KiB, MB, GB and TB.
_PAGE_SCALES = (100, 1e3, 2**-10, 1e-6, 1e-9, 1e-12)
_ORIGINS = {
    "project": "from the study's folder",
    "package": "shipped with cachecliff",
    "outside": "from elsewhere",
}


@dataclass(frozen=True, kw_only=True)
class Source(StepInput):
    """An input, with its place in the store, and its address if it is a public trace."""

    stored: str | None
    url: str | None


@dataclass(frozen=True)
class Link:
    """A result and the step that wrote it."""

    sha256: str
    mark: Mark
    evidence: str | None
    function: str
    parameters: Json
    ledger: list[Entry]
    inputs: list[Source]


@dataclass(frozen=True)
class Provenance(Document):
    """`results` holds the subject's file and each that it rests on, by name."""

    KIND = "explanation"
    run: str
    claim: Claim | None
    result: str
    results: dict[str, Link]


def _claims(history: History) -> dict[str, Claim]:
    listed = history.result("claims.json") if "claims.json" in history.manifest.makers else []
    return {claim.id: claim for claim in decode(list[Claim], listed, history.files.result("claims.json"))}


def _result_named(history: History, subject: str) -> str:
    """A file on disk goes by its digest, so that an altered copy is not explained as if it were the result."""
    names, inside = list(history.manifest.makers), subject.removeprefix(history.files.result(""))
    if Path(subject).is_file():
        digest = sha256_file(Path(subject))
        if alike := [name for name in names if history.digest(name) == digest]:
            return min(alike, key=lambda name: not Path(subject).absolute().as_posix().endswith(f"/{name}"))
        raise InputError(
            f"{subject}: these bytes are no result of the run {history.files.run!r}. Check --name."
        )
    if inside in names:
        return inside
    if len(ending := [name for name in names if name.endswith(f"/{inside}")]) == 1:
        return ending[0]
    if re.fullmatch("[0-9a-f]{6,64}", start := subject.lower().rstrip("…")):
        starting = [name for name in names if history.digest(name).startswith(start)]
        if len({history.digest(name) for name in starting}) == 1:
            return starting[0]
        ending = starting
    near = ending or get_close_matches(inside.lower(), [*_claims(history), *names], cutoff=0.5)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise InputError(
        f"{subject!r} is no claim, value, result or digest of the run {history.files.run!r}.{hint} "
        f"The claims are listed in {history.files.result('claims.json')}."
    )


def _ledger_entries(history: History, digest: str) -> list[Entry]:
    """The entries that brought this seal or measurement into the ledger, or that timestamp it."""
    keys: dict[type[Entry], str] = {
        SealEntry: "seal",
        TimestampEntry: "seal",
        MeasurementEntry: "measurement",
    }
    found = [entry for kind, key in keys.items() for entry in select(history.covered, kind, **{key: digest})]
    return sorted(found, key=lambda entry: entry.index)


def _claim_named(history: History, subject: str) -> Claim | None:
    """By its id, or by its value to as many places as were typed. Our value comes before a published one."""
    claims = _claims(history)
    if claim := claims.get(subject) or claims.get(subject.lower()):
        return claim
    if not (number := _NUMBER.fullmatch(subject)):
        return None
    # An exact value comes before one in another unit.
    tries = (
        [claim for claim in claims.values() if rounds_to(claim.reproduced, number[1])],
        [claim for claim in claims.values() if rounds_to(claim.published, number[1])],
        [claim for claim in claims.values() if states(claim, claim.reproduced, number[1])],
    )
    found = next(filter(None, tries), [])
    if unit := (number[2] or "").strip():
        alike = ([claim for claim in one if claim.unit[-1:] == unit[-1]] for one in tries)
        found = next(filter(None, alike), found)
    if len(found) > 1:
        listed = "".join(f"\n  {printable(f'{claim.id}: {claim.title}')}" for claim in found)
        raise InputError(
            f"{len(found)} claims have the value {number[1]}. Give more digits, or an id:{listed}"
        )
    return next(iter(found), None)


def _values(content: object) -> Iterator[float]:
    if isinstance(content, dict | list):
        for one in content.values() if isinstance(content, dict) else content:
            yield from _values(one)
    elif isinstance(content, int | float) and not isinstance(content, bool):
        yield content


def _result_holding(history: History, subject: str) -> str | None:
    """For a number that is no claim: the summary whose findings print it, or else the result that holds it."""
    if not (number := _NUMBER.fullmatch(subject)):
        return None
    results = {name: history.result(name) for name in history.manifest.makers if name.endswith(".json")}
    for name, content in results.items():
        findings = content.get("findings", ()) if name.endswith("/summary.json") else ()
        if any(number[1] in numbers_in(finding["text"]) for finding in findings):
            return name
    for scales in ((1,), _PAGE_SCALES):
        holding = [
            name
            for name, content in results.items()
            if any(rounds_to(value * scale, number[1]) for value in _values(content) for scale in scales)
        ]
        if len(holding) > 1:
            listed = "".join(f"\n  {printable(name)}" for name in holding[:_MOST_FILES])
            raise InputError(
                f"{number[1]} is no claim, and {len(holding)} results hold it. Name one:{listed}"
            )
        if holding:
            return holding[0]
    return None


def explain(history: History, subject: str) -> Provenance:
    claim = _claim_named(history, subject.strip())
    try:
        start = claim.source if claim else _result_named(history, subject)
    except InputError:
        if not (start := _result_holding(history, subject.strip()) or ""):
            raise
    pins = read_pins(HOME / "resources" / "sources.yaml")
    urls = {pin.sha256: pin.url for files in pins.values() for pin in files}

    def described(file: StepInput) -> Source:
        stored = history.files.stored(file.sha256) if file.is_stored else None
        return Source(**vars(file), stored=stored, url=urls.get(file.sha256))

    steps = history.manifest.lineage(start)
    wanted = {start, *(file.name for step in steps for file in step.inputs if file.origin == "result")}
    results = {}
    for step in steps:
        for output in (output for output in step.outputs if output.name in wanted):
            content = history.result(output.name) if output.name.endswith(".json") else None
            evidence = content.get("evidence") if isinstance(content, dict) else None
            results[output.name] = Link(
                output.sha256,
                output.mark,
                evidence if isinstance(evidence, str) else None,
                step.function,
                step.parameters,
                _ledger_entries(history, output.sha256) if step.stateful else [],
                list(map(described, step.inputs)),
            )
    return Provenance(history.files.run, claim, start, results)


def _source_line(file: Source) -> str:
    if file.origin == "trace":
        where = f"request log from {file.url}" if file.url else "request log, known by digest only"
    else:
        where = f"{_ORIGINS[file.origin]}; a copy is in the store"
    return f"{file.name}  {file.sha256[:12]}  {where}"


def _tree(results: dict[str, Link], name: str, seen: set[str]) -> Iterator[str]:
    result = results[name]
    if name in seen:
        yield f"{name}  (see above)"
        return
    seen.add(name)
    yield f"{name}  {result.sha256[:12]}" + (f"  [{result.evidence}]" if result.evidence else "")
    short = {key: json.dumps(value, ensure_ascii=False) for key, value in result.parameters.items()}
    given = ", ".join(f"{key}={text if len(text) <= 40 else '…'}" for key, text in short.items())
    yield f"│ by {result.function}({given})"
    for entry in result.ledger:
        under = f", under seal {entry.seal[:12]}" if entry.kind == "measurement" and entry.seal else ""
        yield f"│ ledger entry {entry.index}: {entry.kind} at {entry.time}{under}"
    logs = [file for file in result.inputs if file.origin == "trace"]
    branches = [
        _tree(results, file.name, seen) if file.origin == "result" else iter([_source_line(file)])
        for file in result.inputs
        if file not in logs[_MOST_LOGS:]
    ]
    if len(logs) > _MOST_LOGS:
        branches.append(iter([f"{counted(len(logs) - _MOST_LOGS, 'more log')}, which --json lists"]))
    for branch in branches:
        last = branch is branches[-1]
        yield ("└─ " if last else "├─ ") + next(branch)
        yield from (("   " if last else "│  ") + line for line in branch)


def _figure(value: object, unit: str) -> str:
    shown = six_digits(value) if isinstance(value, float) else value
    return "none" if value is None else f"{shown} {unit}".strip()


def as_text(explanation: Provenance) -> str:
    lines = []
    if claim := explanation.claim:
        published, here = _figure(claim.published, claim.unit), _figure(claim.reproduced, claim.unit)
        standing = MEANINGS.get(claim.standing, "a figure of our own")
        lines += [
            f"{claim.id}: {claim.title}",
            f"Published: {published}. Here: {here} [{claim.evidence}]: {standing}. {claim.note}".strip(),
            "",
        ]
    return "\n".join(map(printable, [*lines, *_tree(explanation.results, explanation.result, set())]))
