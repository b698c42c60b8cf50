"""What `verify` checks of server tests: their copies in the results, what fed each prediction, and each verdict."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check
from cachecliff.receipts.history import Checks, History
from cachecliff.receipts.ledger import AttemptEntry, MeasurementEntry, Request, SealEntry, VerdictEntry
from cachecliff.records import Digest, decode
from cachecliff.wording import counted

if TYPE_CHECKING:
    from cachecliff.calibration.verdict import RunCheck
    from cachecliff.studies.servers.sealed import ServerSeal

_COPY = re.compile(
    r"servers/([^/]+)/(?:training/([^/]+)/)?(seal\.json|measurement\.json|export\.jsonl|verdict\.json)"
)


def is_ledger_copy(result: str) -> bool:
    return bool(_COPY.fullmatch(result))


def _copies(history: History) -> Iterator[tuple[str, str, str]]:
    """The name, the subject and the part of each result that is a copy from the ledger."""
    for name in history.manifest.makers:
        if match := _COPY.fullmatch(name):
            yield name, "/".join(filter(None, ("server", match[1], match[2]))), match[3].partition(".")[0]


def _in_ledger(history: History, subject: str, part: str) -> list[Digest]:
    """The digests that such a copy may have."""
    entries = [entry for entry in history.covered if entry.subject == subject]
    seals = [entry.seal for entry in ledger.select(entries, SealEntry)][-1:]
    taken = ledger.select(entries, MeasurementEntry)
    if seals:
        request = Request(subject, history.seal(seals[0])["protocol"]).digest
        taken = ledger.select(taken, MeasurementEntry, request=request)[-1:]
    verdicts = [
        entry.verdict
        for entry in ledger.select(entries, VerdictEntry)
        if entry.seal in seals and entry.measurement in [one.measurement for one in taken]
    ]
    measurements = [one.measurement for one in taken]
    exports = [digest for one in taken for digest in one.attachments]
    return {"seal": seals, "measurement": measurements, "export": exports, "verdict": verdicts}[part]


def check_copies(check: Check, history: History) -> None:
    copies = list(_copies(history))
    for name, subject, part in copies:
        with check.reading(shown := history.files.result(name)):
            same = history.digest(name) in _in_ledger(history, subject, part)
            check.require(same, shown, f"not the ledger's {part} of {subject!r}")
    for entry in ledger.select(history.entries, MeasurementEntry, study="server"):
        with check.reading(history.place(entry)):
            named = (history.stored(entry.measurement)["export"],)
            check.require(
                named == entry.attachments, history.place(entry), "its export is not the measurement's"
            )
    judged = {subject for _, subject, part in copies if part == "verdict"}
    attempts = ledger.select(history.covered, AttemptEntry, study="server")
    for test in sorted({entry.subject for entry in attempts if entry.seal} - judged):
        check.notes.append(
            f"{test}: the ledger shows an attempt, but the results show no verdict file for it."
        )
    if tests := sum(part == "seal" for _, _, part in copies):
        check.summary += f" So are those of {counted(tests, 'server test')}."


def check_ancestry(check: Check, history: History) -> None:
    taken = ledger.select(history.entries, MeasurementEntry, study="server")
    held_out = {digest for entry in taken if entry.seal for digest in (entry.measurement, *entry.attachments)}
    seals = [name for name, _, part in _copies(history) if part == "seal"]
    for name in seals:
        with check.reading(shown := history.files.result(name)):
            sealed, prediction = history.result(name), name.replace("seal.json", "prediction.json")
            read = {file.sha256 for step in history.manifest.lineage(prediction) for file in step.inputs}
            check.require(not read & held_out, shown, "held-out data was read on the way to its prediction")
            trained, stated = read & {entry.measurement for entry in taken}, set(sealed["training"].values())
            check.require(
                trained <= stated <= read, shown, "its training digests are not what the prediction read"
            )
            loads = {history.stored(digest)["protocol"]["load"] for digest in trained}
            check.require(
                sealed["protocol"]["load"] not in loads, shown, "it was trained on its held-out load"
            )
            if history.result(prediction)["figures"] != sealed["figures"]:
                check.notes.append(
                    f"{sealed['test']}: later code predicts otherwise. The verdict is on the seal."
                )
    if seals:
        check.summary += f" Nor of {counted(len(seals), 'prediction')} for a server."


def _judged(history: History, seal: str, measurement: str) -> "tuple[ServerSeal, RunCheck]":
    from cachecliff.runner.dispatch.server import ServerMeasurement
    from cachecliff.studies.servers.sealed import ServerSeal, judged

    sealed = decode(ServerSeal, history.stored(seal), history.files.stored(seal))
    measured = decode(ServerMeasurement, history.stored(measurement), history.files.stored(measurement))
    history.files.require(export := history.files.stored(measured.export), measured.export)
    with history.files.open(export) as file:
        return sealed, judged(sealed, measured, file.read())


def _check_verdict(check: Check, history: History, entry: VerdictEntry) -> None:
    from cachecliff.studies.servers.sealed import ServerVerdict, verdict_of

    place, earlier = history.place(entry), history.before(entry)
    sealed, found = _judged(history, entry.seal, entry.measurement)
    taken = ledger.select(earlier, MeasurementEntry, request=Request(entry.subject, sealed.protocol).digest)
    current = ledger.select(earlier, SealEntry)[-1].seal, taken[-1].measurement
    check.require(
        current == (entry.seal, entry.measurement), place, "it judges another seal or run than the last"
    )
    due = verdict_of(history.entries[: entry.index], sealed, entry.seal, entry.measurement, found)
    given = decode(ServerVerdict, history.stored(entry.verdict), history.files.stored(entry.verdict))
    # A mean's last digit may differ between machines.
    close = due.metrics.keys() == given.metrics.keys() and all(
        math.isclose(one.measured, given.metrics[key].measured, rel_tol=1e-4)
        and vars(one) | {"measured": 0} == vars(given.metrics[key]) | {"measured": 0}
        for key, one in due.metrics.items()
    )
    same = close and vars(due) | {"metrics": 0} == vars(given) | {"metrics": 0}
    check.require(
        same,
        history.files.stored(entry.verdict),
        f"the verdict of {place} does not follow from its seal and its export",
    )
    if due.exploratory:
        check.notes.append(
            f"{entry.subject}: exploratory. Its held-out load was first sought under another seal or id."
        )


def check_verdicts(check: Check, history: History) -> None:
    for taken in ledger.select(history.entries, MeasurementEntry, study="server"):
        with check.reading(place := history.place(taken)):
            # Only an inconclusive run may be repeated, so an unwelcome one must not pass for that.
            if taken.seal and history.stored(taken.measurement)["inconclusive"]:
                doubts = set(_judged(history, taken.seal, taken.measurement)[1].doubts) - {"hits", "near"}
                check.require(doubts, place, "its export is sound, yet it is called inconclusive")
    entered = ledger.select(history.entries, VerdictEntry, study="server")
    for entry in entered:
        with check.reading(history.place(entry)):
            _check_verdict(check, history, entry)
    if entered:
        check.summary += f" So are {len(entered):,} on servers."


CHECKS: Checks = {"copies": check_copies, "held-out": check_ancestry, "verdicts": check_verdicts}
