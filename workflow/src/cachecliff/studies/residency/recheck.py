"""`verify --recompute` for this study: each stored summary follows from its raw data."""

import tempfile
from pathlib import Path

from cachecliff.cliff.anchors import read_reported
from cachecliff.cliff.audit import tests_in
from cachecliff.cliff.rule import is_reported
from cachecliff.errors import CachecliffError, InputError
from cachecliff.probe.measurement import parse_measurement
from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check, Verification
from cachecliff.receipts.history import History
from cachecliff.receipts.ledger import MeasurementEntry
from cachecliff.records import encode
from cachecliff.runner.recompute import check_by_recomputing, copy_checked
from cachecliff.studies.audit import is_ledger_copy
from cachecliff.wording import counted


def _check_reported(check: Check, history: History, name: str, scratch: Path) -> None:
    if is_reported(measured := history.result(name)):
        (table,) = [file for file in history.manifest.makers[name].inputs if file.is_stored]
        copy = copy_checked(
            history, history.files.stored(table.sha256), table.sha256, scratch / "reported.csv"
        )
        same = encode(read_reported(copy)) == measured["curves"]
        check.require(same, history.files.result(name), f"its figures are not those of {table.name}")


def _check_measurements(check: Check, history: History, scratch: Path) -> None:
    raw = 0
    for entry in ledger.select(history.entries, MeasurementEntry, study=""):
        with check.reading(name := history.files.stored(entry.measurement)):
            if is_reported(measured := history.stored(entry.measurement)):
                check.require(
                    measured["evidence"] == "reported", name, "reported figures are called otherwise"
                )
                continue
            raw += 1
            try:
                parse_measurement(measured)
            except InputError as error:
                raise CachecliffError(f"{name}, the measurement of {entry.subject!r}: {error}") from error
    for names in tests_in(history).values():
        if "measurement" in names:
            with check.reading(history.files.result(names["measurement"])):
                _check_reported(check, history, names["measurement"], scratch)
    check.summary = f"The summary of each of {counted(raw, 'raw measurement')} follows from its cells."


def recheck(found: Verification, history: History) -> None:
    with tempfile.TemporaryDirectory(prefix="cachecliff-") as scratch:
        _check_measurements(found.begin("raw-data"), history, Path(scratch))
    check_by_recomputing(found.begin("recompute"), history, is_ledger_copy)
