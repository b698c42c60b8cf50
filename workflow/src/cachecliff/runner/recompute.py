"""`verify --recompute`: rerun each pure step on its stored inputs in a scratch folder, and compare."""

import csv
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePosixPath
from typing import Any

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import read_json, sha256_file
from cachecliff.process import tuned_python
from cachecliff.receipts.checks import Check
from cachecliff.receipts.history import History
from cachecliff.receipts.manifest import StepInput, StepOutput, StepRecord
from cachecliff.runner.closing import PICTURES, RELATIVE_TOLERANCE, close, numbers_in
from cachecliff.runner.home import HOME, PACKAGE, code_digest
from cachecliff.runner.places import FILE_KEYS, OUTSIDE
from cachecliff.runner.sources import Pin, mirror_folders
from cachecliff.runner.step_ids import STEPS
from cachecliff.wording import counted


class _CannotRerun(Exception):
    """The step needs something that the receipts do not hold. That shows nothing either way."""


class _Traces:
    """Finds a request log by digest: beside the study, in the source cache or in a mirror. Never downloads."""

    def __init__(self, root: Path | None) -> None:
        self._homes = [home for home in (root, HOME) if home]
        self._digest = cache(sha256_file)
        self._mirrored = cache(lambda: [path for mirror in mirror_folders([]) for path in mirror.rglob("*")])

    def _candidates(self, file: StepInput) -> Iterator[Path]:
        yield from Pin("", file.sha256, 0, "any").cached.parent.glob("*")
        for home in self._homes:
            if (home / file.name).resolve().is_relative_to(home.resolve()):
                yield home / file.name
        yield from sorted(self._mirrored(), key=lambda path: path.name != PurePosixPath(file.name).name)

    def find(self, file: StepInput) -> Path:
        for path in self._candidates(file):
            if path.is_file() and self._digest(path) == file.sha256:
                return path.resolve()
        raise _CannotRerun(
            f"the log {file.name} ({file.sha256[:12]}) is not here, or has changed. "
            "Name its folder in CACHECLIFF_MIRROR"
        )


def _require_self_contained(value: Any, inputs: set[str], key: str = "") -> None:
    """A parameter that names a file outside the study cannot be followed here. Other text is only text."""
    if key == "tokenizer" and value:
        raise _CannotRerun(f"it needs the tokenizer {value!r:.80}, which receipts do not hold")
    if isinstance(value, str) and (key in FILE_KEYS or PurePosixPath(value).name in inputs):
        if value.startswith(("/", "~", OUTSIDE)) or ".." in value.split("/"):
            raise _CannotRerun(f"its parameter {key} points outside the study, to {value:.80}")
    elif isinstance(value, dict) and key != "columns":
        for name, child in value.items():
            _require_self_contained(child, inputs, name)
    elif isinstance(value, list):
        for child in value:
            _require_self_contained(child, inputs, key)


def copy_checked(history: History, name: str, digest: str, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    with history.files.open(name) as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    if sha256_file(target) != digest:
        raise CachecliffError(f"{name}: changed while it was being checked.")
    return target


def _prepare(history: History, step: StepRecord, folder: Path, traces: _Traces) -> dict[str, Any]:
    """Lay out one step's inputs under their own names, which steps go by. Returns the worker's job."""
    _require_self_contained(step.parameters, {file.name for file in step.inputs if file.origin == "outside"})
    logs = {file: traces.find(file) for file in step.inputs if file.origin == "trace"}
    (folder / "project").mkdir(parents=True)
    paths: dict[str, list[str]] = {argument: [] for argument in step.lists}
    for index, file in enumerate(step.inputs):
        path = folder / file.origin / file.name
        if os.path.lexists(path):
            path = folder / str(index) / file.name
        if file in logs:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(logs[file])
        else:
            kept = history.files.stored(file.sha256) if file.is_stored else history.files.result(file.name)
            copy_checked(history, kept, file.sha256, path)
        paths.setdefault(file.argument, []).append(str(path))
    for output in step.outputs:
        (path := folder / "output" / output.name).parent.mkdir(parents=True, exist_ok=True)
        paths.setdefault(output.argument, []).append(str(path))
    return {
        "function": step.function,
        "parameters": step.parameters,
        "files": {
            argument: found if argument in step.lists else found[0] for argument, found in paths.items()
        },
        "folder": str(folder),
        "logs": list(map(str, logs.values())),
    }


def _run_worker(scratch: Path, jobs: list[dict[str, Any]]) -> None:
    """In a process of its own, because its guard on files cannot be taken off again."""
    settings = {
        "PYTHONPATH": str(PACKAGE.parent),
        "TMPDIR": str(scratch),
        "HF_HUB_OFFLINE": "1",
        "MPLBACKEND": "agg",
    }
    subprocess.run(
        tuned_python("cachecliff.runner.recompute_worker"),
        input=json.dumps(jobs),
        text=True,
        cwd=scratch,
        env=os.environ | settings,
        capture_output=True,
    )


def _same_software(history: History, step: StepRecord) -> bool:
    recorded = history.manifest.predicate.environment.packages
    try:
        alike = all(version(name) == recorded.get(name) for name in ("matplotlib", "numpy", "pandas"))
    except PackageNotFoundError:
        return False
    return alike and step.code_sha256 == code_digest()


def _within_tolerance(history: History, output: StepOutput, folder: Path) -> bool:
    stored = copy_checked(
        history, history.files.result(output.name), output.sha256, folder / "stored" / output.name
    )
    try:
        return output.mark != "exact" and close(
            numbers_in(folder / "output" / output.name), numbers_in(stored)
        )
    except (InputError, ValueError, csv.Error):
        return False


def _compare(check: Check, history: History, step: StepRecord, folder: Path) -> Iterator[str]:
    shown = history.files.result(step.outputs[0].name)
    left = folder / "outcome.json"
    outcome = read_json(left) if left.exists() else {"failed": "its process died"}
    if needed := outcome.get("needs"):
        check.unknown.append(f"{shown}: not rerun, because it needs {needed}, which is not among its inputs.")
        return
    if outcome["failed"]:
        check.failures.append(f"{shown}: {step.function} could not make it: {outcome['failed']}")
        return
    moved = [out for out in step.outputs if sha256_file(folder / "output" / out.name) != out.sha256]
    yield from ["identical"] * (len(step.outputs) - len(moved))
    tables = [output for output in moved if not output.name.endswith(PICTURES)]
    for output in moved:
        shown = history.files.result(output.name)
        if output in tables and _within_tolerance(history, output, folder):
            check.notes.append(f"{shown}: within tolerance.")
            yield "close"
        elif output not in tables and (tables or not _same_software(history, step)):
            check.unknown.append(f"{shown}: drawn otherwise, as other software or other last digits would.")
        else:
            later = " The code has changed since the run." * (step.code_sha256 != code_digest())
            check.failures.append(f"{shown}: different from what {step.function} gives now.{later}")


def _check_steps(
    check: Check, history: History, scratch: Path, checked_otherwise: Callable[[str], bool]
) -> None:
    traces, planned = _Traces(history.files.root), []
    for index, step in enumerate(history.manifest.steps):
        shown = history.files.result(step.outputs[0].name)
        with check.reading(shown):
            if step.function not in STEPS:
                raise CachecliffError(
                    f"{shown}: refused, because {step.function!r} is no step of the workflow."
                )
            # By what it wrote, not by its `stateful` flag, which would be a way to be let off.
            if all(checked_otherwise(output.name) for output in step.outputs):
                continue
            try:
                planned.append((step, _prepare(history, step, scratch / str(index), traces)))
            except _CannotRerun as reason:
                check.unknown.append(f"{shown}: not rerun, because {reason}.")
    _run_worker(scratch, [job for _, job in planned])
    tally: Counter[str] = Counter()
    for step, job in planned:
        with check.reading(history.files.result(step.outputs[0].name)):
            tally.update(_compare(check, history, step, Path(job["folder"])))
    check.summary = (
        f"{counted(len(planned), 'step')} rerun. Files identical: {tally['identical']}; "
        f"within a relative tolerance of {RELATIVE_TOLERANCE:g}: {tally['close']}."
    )


def check_by_recomputing(check: Check, history: History, checked_otherwise: Callable[[str], bool]) -> None:
    """Each step gets the run's own inputs, not another rerun's outputs, so a difference is that step's alone.

    `checked_otherwise` picks the results that are copies from the ledger, which no rerun could make.
    """
    with tempfile.TemporaryDirectory(prefix="cachecliff-") as name:
        _check_steps(check, history, Path(name).resolve(), checked_otherwise)
