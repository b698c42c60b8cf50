"""`verify --recompute` for this study: each summary and verdict follows from its raw data."""

import json
import tempfile
from pathlib import Path
from typing import Any

from cachecliff.cliff.reported import read_reported
from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes
from cachecliff.probe.measurement import parse_measurement
from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check, Verification, count
from cachecliff.receipts.history import History, is_ledger_copy
from cachecliff.runner.compare import close
from cachecliff.runner.recompute import check_by_recomputing, copy_checked
from cachecliff.studies.residency.prereg import verdict_figures


def _as_json(value: Any) -> Any:
    return json.loads(json_bytes(value))


def _check_test(check: Check, history: History, names: dict[str, str], scratch: Path) -> None:
    files, sealed = history.files, history.result(names["seal"])
    measured = history.result(names["measurement"])
    if measured["format"] == "cachecliff.reported":
        (table,) = [file for file in history.manifest.makers[names["measurement"]].inputs if file.is_stored]
        curves = read_reported(
            copy_checked(history, files.stored(table.sha256), table.sha256, scratch / "reported.csv")
        )
        same = _as_json(curves) == measured["curves"]
        check.require(same, files.result(names["measurement"]), f"its figures are not those of {table.name}")
    if "verdict" in names:
        digest, shown = history.digest(names["measurement"]), history.result(names["verdict"])
        due = verdict_figures(
            sealed, copy_checked(history, files.stored(digest), digest, scratch / "measurement.json")
        )
        # Titles are wording, which later code may change.
        for law in [*due["laws"], *shown["laws"]]:
            law.pop("title")
        wrong = [key for key, value in _as_json(due).items() if not close(value, shown.get(key))]
        check.require(not wrong, files.result(names["verdict"]), f"different in {', '.join(wrong)}")


def _check_measurements(check: Check, history: History, scratch: Path) -> None:
    raw = 0
    for entry in ledger.select(history.entries, "measurement"):
        with check.reading(name := history.files.stored(entry["measurement"])):
            measured = history.files.stored_json(entry["measurement"])
            if measured["format"] == "cachecliff.reported":
                check.require(
                    measured["evidence"] == "reported", name, "reported figures are called otherwise"
                )
                continue
            raw += 1
            try:
                parse_measurement(measured)
            except InputError as error:
                raise CachecliffError(f"{name}, the measurement of {entry['subject']!r}: {error}") from error
    for names in history.tests.values():
        if "measurement" in names:
            with check.reading(history.files.result(names["measurement"])):
                if not history.is_inconclusive(names["seal"]):
                    _check_test(check, history, names, scratch)
    check.summary = f"The summary of each of {count(raw, 'raw measurement')} follows from its cells."


def recheck(found: Verification, history: History) -> None:
    with tempfile.TemporaryDirectory(prefix="cachecliff-") as scratch:
        _check_measurements(found.begin("raw-data"), history, Path(scratch))
    check_by_recomputing(found.begin("recompute"), history, is_ledger_copy)
