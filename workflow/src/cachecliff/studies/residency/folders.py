"""Match what `probe --all` left in its folders to the tests that it ran."""

from collections.abc import Collection, Iterable
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.probe.batch import Failure, read_folder
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.ledger import SealEntry
from cachecliff.records import Json
from cachecliff.runner.home import HOME, find_file


def _for_the_ledger(failure: Failure) -> Json:
    # Receipts are shared, so they hold no path of the machine that failed.
    told = "an error" if "/" in failure.error else failure.error
    reason = f"the probe, started elsewhere at {failure.started}, stopped: {told}"
    return {"test": failure.test, "seal": failure.seal, "reason": reason}


def collect(
    run: StudyRun, folders: Iterable[str], tests: Collection[str]
) -> tuple[dict[str, str], list[Json]]:
    """Each test's measurement, and the attempts that gave none. A file that fits no test is an error."""
    measured: dict[str, Path] = {}
    failures: list[Json] = []
    for name in folders:
        found = read_folder(find_file(name, run.root))
        if not found.measured and not found.failed:
            raise InputError(
                f"{name}: it holds nothing of `cachecliff probe --all`. Name the folder given to -o."
            )
        # A fresh run has sealed nothing yet, and will make the published seals again.
        sealings = ledger.select([*ledger.read(StudyRun(HOME, PUBLISHED)), *ledger.read(run)], SealEntry)
        subjects: dict[str, str] = {entry.seal: entry.subject for entry in sealings}
        for seal, path in found.measured.items():
            if (test := subjects.get(seal, path.name.partition(".")[0])) not in tests:
                raise InputError(
                    f"{path}: it was measured for the test {test!r}, which this config does not have. "
                    "Use the config that made its seal, or move the file out of the folder."
                )
            if (first := measured.setdefault(test, path)) != path and first.read_bytes() != path.read_bytes():
                raise InputError(f"{first} and {path} are both of the test {test!r}. Keep the first made.")
        failures += map(_for_the_ledger, found.failed)
    return {test: str(path) for test, path in measured.items()}, failures
