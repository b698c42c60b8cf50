"""Pre-registration: seal a prediction, demand the seal, amend it. What a seal predicts is its study's affair."""

from collections.abc import Callable

from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import json_bytes
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AmendmentEntry, AttemptEntry, Entry, SealEntry, VerdictEntry
from cachecliff.records import Digest, Json, current


def is_bound(entries: list[Entry], test: str) -> bool:
    """Whether a test is held to its current seal: it has been attempted, and not amended since it was sealed."""
    turns = [e.kind for e in entries if e.subject == test and isinstance(e, SealEntry | AmendmentEntry)]
    return turns[-1:] == ["seal"] and bool(ledger.select(entries, AttemptEntry, subject=test))


def require_free(run: StudyRun, entries: list[Entry], test: str, change: str) -> None:
    if is_bound(entries, test):
        digest = ledger.select(entries, SealEntry, subject=test)[-1].seal
        raise CachecliffError(
            f"test {test!r} was sealed ({digest[:12]}) and attempted, and now {change}. "
            "Undo the change, give the test a new id to measure anew, or mark what follows as exploratory with "
            f"`cachecliff amend {test} --name {run.name} --reason TEXT`."
        )


def _originals(run: StudyRun, sealed: Json, proposed: Json) -> str:
    """A file that was only saved again has other bytes, and its owner may have no other copy."""
    return "".join(
        f". The sealed {name} file is kept as {path}"
        for name, digest in sealed["training"].items()
        if proposed["training"].get(name) != digest and (path := store.path_of(run, digest)).exists()
    )


def _unequal_parts(sealed: Json, proposed: Json) -> list[str]:
    return [key for key in sealed | proposed if sealed.get(key) != proposed.get(key)]


def register(
    run: StudyRun, proposed: Json, changes: Callable[[Json, Json], list[str]] = _unequal_parts
) -> Digest:
    """The digest of the test's seal. One is made only if `changes` finds the proposal unlike the ledger's."""
    test = proposed["test"]
    with ledger.writing(run) as book:
        for sealing in ledger.select(book.entries, SealEntry, subject=test)[-1:]:
            sealed = load(run, sealing.seal)
            if not (changed := changes(sealed, proposed)):
                return sealing.seal
            change = f"these differ: {', '.join(changed)}{_originals(run, sealed, proposed)}"
            require_free(run, book.entries, test, change)
        return book.add(SealEntry(subject=test, seal=store.put(run, json_bytes(proposed)))).seal


def load(run: StudyRun, digest: str) -> Json:
    sealed: Json = store.get_json(run, digest)
    current(sealed, "seal", store.path_of(run, digest))
    return sealed


def require(run: StudyRun, entries: list[Entry], test: str, digest: str) -> Json:
    """The gate before held-out data: `digest` is the test's current seal, and its stored bytes are intact."""
    seals = ledger.select(entries, SealEntry, subject=test)
    if not seals:
        raise CachecliffError(
            f"test {test!r} has no seal in {run.ledger}, so its held-out step cannot start."
        )
    if seals[-1].seal != digest:
        raise CachecliffError(
            f"the seal given for test {test!r} ({digest[:12]}) is not the one in the ledger "
            f"({seals[-1].seal[:12]}), so its held-out step cannot start."
        )
    return load(run, digest)


def enter_verdict(book: ledger.Writer, test: str, seal: Digest, measurement: Digest, verdict: Json) -> None:
    """The same verdict is entered only once."""
    digest = store.put(book.run, json_bytes(verdict))
    if not ledger.select(book.entries, VerdictEntry, verdict=digest):
        book.add(VerdictEntry(subject=test, seal=seal, measurement=measurement, verdict=digest))


def is_exploratory(entries: list[Entry], test: str, digest: str) -> bool:
    """Whether the held-out data was first sought under another seal.

    That a seal is older than the attempt is not enough: one could seal many and pick among them afterwards,
    or measure elsewhere under one seal and import the data under the next.
    """
    attempts = ledger.select(entries, AttemptEntry, subject=test)
    return bool(attempts) and attempts[0].seal != digest


def amend(run: StudyRun, test: str, reason: str) -> None:
    """Allow one new seal for a test that has been attempted. Its earlier verdicts stay."""
    if not reason.strip():
        raise InputError("--reason is empty. Say what changed and why: the ledger keeps it.")
    ledger.require(run)
    with ledger.writing(run) as book:
        seals = {entry.subject: entry.seal for entry in ledger.select(book.entries, SealEntry)}
        if test not in seals:
            raise unknown_name("test", test, seals)
        if not ledger.select(book.entries, AttemptEntry, subject=test):
            raise InputError(
                f"test {test!r} has had no attempt, so it may change freely. Run the study again."
            )
        book.add(AmendmentEntry(subject=test, seal=seals[test], reason=reason))
