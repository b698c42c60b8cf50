"""The steps on either side of held-out data: the seal before it, and the verdict after."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from cachecliff.cliff.seal import Inconclusive, Seal, changed_parts, is_inconclusive, seal_of
from cachecliff.cliff.verdict import give, latest_measurement, show
from cachecliff.errors import CachecliffError
from cachecliff.files import json_bytes, read_as, read_json, sha256_file
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.seal import enter_verdict, register, require, require_free
from cachecliff.receipts.timestamp import stamp
from cachecliff.records import Json, decode, encode
from cachecliff.studies.residency.campaigns import enter_failures


def _changes(sealed: Json, proposed: Json) -> list[str]:
    return changed_parts(decode(Seal, sealed, "the ledger's seal"), decode(Seal, proposed, "the prediction"))


def seal_prediction(
    *, run: StudyRun, prediction: Path, timestamp_url: str | None, seal: Path, failures: Sequence[Json] = ()
) -> None:
    """The held-out step needs this step's output, so it also waits for the timestamp.

    `failures` are the attempts that `probe --all` made elsewhere, and that gave no measurement.
    """
    proposed = seal_of(read_json(prediction), prediction)
    if isinstance(proposed, Inconclusive):
        # Or worse training data would be a way to make a verdict vanish.
        require_free(run, ledger.read(run), proposed.test, "its training gives no prediction")
        seal.write_bytes(prediction.read_bytes())
        return
    digest = register(run, encode(proposed), _changes)
    if timestamp_url:
        stamp(run, proposed.test, digest, timestamp_url)
    enter_failures(run, proposed.test, failures)
    seal.write_bytes(store.get(run, digest))


def seal_each(
    *,
    run: StudyRun,
    predictions: list[Path],
    timestamp_url: str | None,
    failures: list[Json],
    seals: list[Path],
) -> None:
    for prediction, seal in zip(predictions, seals, strict=True):
        seal_prediction(
            run=run, prediction=prediction, timestamp_url=timestamp_url, seal=seal, failures=failures
        )


def give_verdict(*, run: StudyRun, seal: Path, measurement: Path, verdict: Path) -> None:
    """The ledger keeps the bare verdict. The result adds what a reader needs beside it."""
    if is_inconclusive(read_json(measurement)):
        verdict.write_bytes(measurement.read_bytes())
        return
    sealed = read_as(Seal, seal)
    of_seal, of_data, load = sha256_file(seal), sha256_file(measurement), cache(partial(store.get_json, run))
    with ledger.writing(run) as book:
        require(run, book.entries, sealed.test, of_seal)
        if latest_measurement(book.entries, sealed) != of_data:
            raise CachecliffError(f"{measurement} is not the ledger's measurement of test {sealed.test!r}.")
        given = give(book.entries, of_seal, of_data, load)
        enter_verdict(book, sealed.test, of_seal, of_data, encode(given))
    verdict.write_bytes(json_bytes(encode(show(given, book.entries, load))))
