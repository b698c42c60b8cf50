"""What `verify` checks of this study's tests: their copies in the results, what fed them, and each verdict."""

import re
from collections.abc import Iterator
from dataclasses import replace

from cachecliff.cliff import verdict as verdicts
from cachecliff.cliff.seal import Seal, changed_parts, is_inconclusive
from cachecliff.cliff.verdict import ShownVerdict, Verdict, latest_measurement, shares_data
from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check
from cachecliff.receipts.history import Checks, History
from cachecliff.receipts.ledger import AttemptEntry, MeasurementEntry, SealEntry, VerdictEntry
from cachecliff.receipts.seal import is_bound
from cachecliff.records import decode
from cachecliff.wording import counted

# Results are told apart by where a reader finds them. A step's name is whatever the manifest says it is.
_TEST_FILE = re.compile(r"residency/tests/([^/]+)/(prediction|seal|measurement|verdict)\.json")
_TRAINING_FILE = re.compile(r"residency/training/([^/]+)\.json")
Names = dict[str, str]
"""The names of one test's prediction, seal, measurement and verdict among the results."""


def is_ledger_copy(result: str) -> bool:
    """Whether a result is one of those that the checks here hold to the ledger."""
    of_test = _TEST_FILE.fullmatch(result)
    return of_test[2] != "prediction" if of_test else bool(_TRAINING_FILE.fullmatch(result))


def tests_in(history: History) -> dict[str, Names]:
    found: dict[str, Names] = {}
    for name in history.manifest.makers:
        if match := _TEST_FILE.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = name
    return found


def _seal(history: History, digest: str) -> Seal:
    return decode(Seal, history.stored(digest), history.files.stored(digest))


def _differences(due: object, given: object) -> str:
    return ", ".join(key for key, value in vars(due).items() if value != getattr(given, key))


def _check_test_copies(check: Check, history: History, test: str, names: Names) -> None:
    shown = {part: history.files.result(name) for part, name in names.items()}
    entries = [entry for entry in history.covered if entry.subject == test]
    if is_inconclusive(unsealed := history.result(names["seal"])):
        for part, name in names.items():
            same = history.digest(name) == history.digest(names["seal"])
            check.require(same, shown[part], f"nothing was sealed for {test!r}, so it can have no {part}")
        check.require(not is_bound(entries, test), shown["seal"], "it hides a seal that was attempted")
        check.notes.append(f"{test}: nothing was sealed. {unsealed['inconclusive']}")
        return
    digest, seals = history.digest(names["seal"]), ledger.select(entries, SealEntry)
    if not seals or seals[-1].seal != digest:
        check.failures.append(f"{shown['seal']}: not the ledger's current seal of {test!r}.")
        return
    sealed = _seal(history, digest)
    changed = changed_parts(sealed, decode(Seal, history.result(names["prediction"]), shown["prediction"]))
    check.require(not changed, shown["prediction"], f"it differs from the seal in {', '.join(changed)}")
    if "measurement" in names:
        digest, latest = history.digest(names["measurement"]), latest_measurement(entries, sealed)
        failed = is_inconclusive(history.result(names["measurement"]))
        same = latest == (None if failed else digest)
        check.require(same, shown["measurement"], f"not the ledger's measurement of {test!r}")
        if failed and "verdict" in names:
            check.require(history.digest(names["verdict"]) == digest, shown["verdict"], "it judges no data")


def _notes_on_gaps(history: History, tests: dict[str, Names]) -> Iterator[str]:
    attempted = dict.fromkeys(
        e.subject for e in ledger.select(history.covered, AttemptEntry, study="") if e.seal
    )
    measured = {entry.subject for entry in ledger.select(history.covered, MeasurementEntry)}
    if waiting := [test for test, names in tests.items() if "verdict" not in names and test not in measured]:
        yield f"{', '.join(waiting)}: sealed, and not measured yet."
    for test in attempted:
        if "verdict" not in tests.get(test, {}):
            yield f"{test}: the ledger shows an attempt, but the results show no verdict file for it."


def check_copies(check: Check, history: History) -> None:
    tests = tests_in(history)
    for test, names in tests.items():
        with check.reading(history.files.result(f"residency/tests/{test}")):
            _check_test_copies(check, history, test, names)
    for name in history.manifest.makers:
        if match := _TRAINING_FILE.fullmatch(name):
            with check.reading(history.files.result(name)):
                digest = history.digest(name)
                entered = ledger.select(
                    history.covered, MeasurementEntry, subject=match[1], measurement=digest
                )
                check.require(entered, history.files.result(name), "not the ledger's measurement")
    check.notes += _notes_on_gaps(history, tests)
    check.summary = f"The seals and measurements of {counted(len(tests), 'test')} are the ledger's."


def _held_out_digests(history: History, tests: dict[str, Names]) -> set[str]:
    """All held-out data, the files that it came from, and the verdicts on it."""
    entered = ledger.select(history.entries, MeasurementEntry, study="")
    held_out = [entry.measurement for entry in entered if entry.seal]
    digests: set[str] = {
        *held_out,
        *(entry.verdict for entry in ledger.select(history.entries, VerdictEntry)),
    }
    for names in tests.values():
        for part in names.keys() & {"measurement", "verdict"}:
            if not is_inconclusive(history.result(names[part])):
                given = history.manifest.makers[names[part]].inputs
                digests |= {history.digest(names[part]), *(f.sha256 for f in given if f.origin != "result")}
    seals = {entry.seal for entry in ledger.select(history.entries, SealEntry)}
    # A held-out file stays held out when it is saved anew, or loses the name of its seal.
    for digest in (entry.measurement for entry in entered if not entry.seal):
        measured = history.stored(digest)
        if measured["seal"] in seals or any(shares_data(measured, history.stored(one)) for one in held_out):
            digests.add(digest)
    return digests


def _check_training(check: Check, history: History, names: Names) -> None:
    """The seal's training digests are what the recorded steps read, no more and no less."""
    step, shown = history.manifest.makers[names["prediction"]], history.files.result(names["seal"])
    fitted = {
        source.sha256
        for file in step.inputs
        if file.origin == "result"
        for source in history.manifest.makers[file.name].inputs
    }
    direct = {file.sha256 for file in step.inputs if file.origin != "result"}
    sealed = set(history.result(names["seal"])["training"].values())
    check.require(
        fitted <= sealed <= fitted | direct, shown, "its training digests are not what the fit read"
    )


def check_ancestry(check: Check, history: History) -> None:
    tests = tests_in(history)
    with check.reading(history.files.receipt("ledger")):
        digests = _held_out_digests(history, tests)
        for test, names in tests.items():
            with check.reading(history.files.result(f"residency/tests/{test}")):
                prediction = history.files.result(names["prediction"])
                for step in history.manifest.lineage(names["prediction"]):
                    for file in step.inputs:
                        shown = history.files.result(file.name) if file.origin == "result" else file.name
                        fault = f"held-out data, yet {step.function} read it on the way to {prediction}"
                        check.require(file.sha256 not in digests, shown, fault)
                if not is_inconclusive(history.result(names["seal"])):
                    _check_training(check, history, names)
    check.summary = f"No held-out data is an ancestor of any of {counted(len(tests), 'prediction')}."


def _verdict(history: History, entry: VerdictEntry) -> Verdict:
    return decode(Verdict, history.stored(entry.verdict), history.files.stored(entry.verdict))


def _check_verdict_entry(check: Check, history: History, entry: VerdictEntry) -> None:
    place, earlier = history.place(entry), history.before(entry)
    seal = ledger.select(earlier, SealEntry)[-1].seal
    check.require(seal == entry.seal, place, "it judges a seal that was not the current one")
    same = latest_measurement(earlier, _seal(history, entry.seal)) == entry.measurement
    check.require(same, place, "it judges data that is not this test's measurement")
    given = _verdict(history, entry)
    due = verdicts.give(history.entries[: entry.index], entry.seal, entry.measurement, history.stored)
    if due.first_seen and not given.first_seen:
        # Release 0.1.0 looked for seen data under the test's own id alone, and its ledgers must still open.
        check.unknown.append(
            f"{place}: this verdict on {entry.subject!r} is exploratory, and does not say why: "
            f"its data was first seen under {due.first_seen!r}."
        )
        due = verdicts.give(earlier, entry.seal, entry.measurement, history.stored)
    wrong = _differences(due, given)
    fault = f"the verdict of {place} does not follow from its seal and the ledger, in {wrong}"
    check.require(not wrong, history.files.stored(entry.verdict), fault)


def _check_verdict_copy(check: Check, history: History, test: str, names: Names) -> None:
    place = history.files.result(names["verdict"])
    shown = decode(ShownVerdict, history.result(names["verdict"]), place)
    links = {part: history.digest(names[part]) for part in ("seal", "measurement")}
    entered = ledger.select(history.covered, VerdictEntry, subject=test, **links)
    if not entered:
        check.failures.append(f"{place}: the ledger has no verdict on this seal and this measurement.")
        return
    due = verdicts.show(_verdict(history, entered[-1]), history.before(entered[-1]), history.stored)
    due = replace(
        due,
        # Titles are wording, which later code may change. An amendment may have come after the verdict.
        laws=tuple(replace(law, title=its.title) for law, its in zip(due.laws, shown.laws, strict=True)),
        amendments=due.amendments + shown.amendments[len(due.amendments) :],
        other_verdicts=due.other_verdicts + shown.other_verdicts[len(due.other_verdicts) :],
    )
    wrong = _differences(due, shown)
    check.require(not wrong, place, f"it differs from the ledger in {wrong}")
    if due.exploratory:
        under = f"the id {due.first_seen}" if due.first_seen else "another seal"
        check.notes.append(f"{test}: exploratory. Its held-out data was first sought under {under}.")
    if due.replay:
        check.notes.append(f"{test}: not blind. It judges figures that were reported before it was sealed.")
    if due.evidence == "synthetic":
        check.notes.append(f"{test}: its data is synthetic, and supports no claim.")


def check_verdicts(check: Check, history: History) -> None:
    entered = ledger.select(history.entries, VerdictEntry, study="")
    for entry in entered:
        with check.reading(history.place(entry)):
            _check_verdict_entry(check, history, entry)
    for test, names in tests_in(history).items():
        if "verdict" in names:
            with check.reading(history.files.result(names["verdict"])):
                if not is_inconclusive(history.result(names["measurement"])):
                    _check_verdict_copy(check, history, test, names)
    check.summary = f"{counted(len(entered), 'verdict')}, each as its sealed rule gives it."


CHECKS: Checks = {"copies": check_copies, "held-out": check_ancestry, "verdicts": check_verdicts}
