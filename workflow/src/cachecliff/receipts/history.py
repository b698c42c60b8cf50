"""A run's ledger beside its results, and the check that each held-out measurement stands behind a seal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check
from cachecliff.receipts.integrity import entry_name
from cachecliff.receipts.ledger import AttemptEntry, Entry, MeasurementEntry, Request, SealEntry
from cachecliff.receipts.manifest import Manifest
from cachecliff.receipts.seal import is_bound
from cachecliff.receipts.snapshot import Snapshot
from cachecliff.records import Json, current
from cachecliff.wording import counted


@dataclass
class History:
    """A run whose ledger is a sound chain."""

    files: Snapshot
    manifest: Manifest
    entries: list[Entry]
    _parsed: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def covered(self) -> list[Entry]:
        return self.entries[: self.manifest.ledger_entries]

    @cached_property
    def by_subject(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self.entries:
            found.setdefault(entry.subject, []).append(entry)
        return found

    def before(self, entry: Entry) -> list[Entry]:
        """The earlier entries of the same test or campaign."""
        return [other for other in self.by_subject[entry.subject] if other.index < entry.index]

    def place(self, entry: Entry) -> str:
        return entry_name(self.files, entry.index)

    def digest(self, result: str) -> str:
        return self.manifest.subjects[self.files.result(result)]

    def result(self, name: str) -> Any:
        return self._json(self.files.result(name), self.digest(name))

    def stored(self, digest: str) -> Any:
        return self._json(self.files.stored(digest), digest)

    def _json(self, name: str, digest: str) -> Any:
        """Raw timings are megabytes, and several checks read them. Callers share the value, and leave it as it is."""
        self.files.require(name, digest)
        if digest not in self._parsed:
            self._parsed[digest] = self.files.json(name)
        return self._parsed[digest]

    def seal(self, digest: str) -> Json:
        return current(self.stored(digest), "seal", self.files.stored(digest))


Checks = Mapping[str, Callable[[Check, History], None]]
"""A study's own checks on a run, by their ids. They know what its seals predict and how they are judged."""


def _check_measurement(check: Check, history: History, entry: MeasurementEntry) -> None:
    place, test, earlier = history.place(entry), entry.subject, history.before(entry)
    started = ledger.select(earlier, AttemptEntry, request=entry.request, attempt=entry.attempt)
    check.require(started, place, "a measurement without an attempt before it")
    for before in ledger.select(earlier, MeasurementEntry, request=entry.request)[-1:]:
        unusable = history.stored(before.measurement)["inconclusive"]
        check.require(unusable, place, "it repeats a measurement that was conclusive")
    stored = history.stored(entry.measurement)
    kind = "reported" if stored["format"] == "cachecliff.reported" else "measurement"
    kind = f"{entry.study}-measurement" if entry.study else kind
    measured = current(stored, kind, history.files.stored(entry.measurement))
    check.require(measured["evidence"] == entry.evidence, place, "its measurement has other evidence")
    if not entry.seal or not started:
        return
    seals = [sealing.seal for sealing in ledger.select(history.before(started[0]), SealEntry)]
    if entry.seal not in seals or measured["seal"] not in seals:
        check.failures.append(f"{place}: its held-out data names no seal of {test!r} older than the attempt.")
        return
    check.require(measured["seal"] == started[0].seal, place, "its data and its attempt name different seals")
    protocol = history.seal(measured["seal"])["protocol"]
    followed = kind == "reported" or measured["protocol"] == protocol
    asked = entry.request == Request(test, protocol).digest
    check.require(followed and asked, place, "it was not measured under the sealed protocol")


def check_order(check: Check, history: History) -> None:
    for entry in history.entries:
        place, test, earlier = history.place(entry), entry.subject, history.before(entry)
        with check.reading(place):
            if isinstance(entry, SealEntry):
                check.require(history.seal(entry.seal)["test"] == test, place, "its seal is another test's")
                check.require(not is_bound(earlier, test), place, "a new seal after an attempt, unamended")
            elif entry.seal:
                sealed = ledger.select(earlier, SealEntry, seal=entry.seal)
                check.require(sealed, place, f"it names no earlier seal of {test!r}")
            elif not isinstance(entry, AttemptEntry) or entry.state == "started":
                is_test = ledger.select(earlier, SealEntry)
                check.require(not is_test, place, f"it names no seal, but {test!r} is a test")
            if isinstance(entry, MeasurementEntry):
                _check_measurement(check, history, entry)
    held_out = [entry for entry in ledger.select(history.entries, MeasurementEntry) if entry.seal]
    check.summary = (
        f"{counted(len(held_out), 'held-out measurement')}, each behind an earlier seal of its test."
    )
