"""The steps that use the ledger: the seal, the measurements and the verdict.

Each takes its result from the ledger, and makes it only if it is not there.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from cachecliff.cliff import rule
from cachecliff.cliff.anchors import Reported, ReportedDevice, read_reported
from cachecliff.cliff.seal import Inconclusive, Seal, changed_parts, is_inconclusive, seal_of
from cachecliff.cliff.verdict import data_of, give, latest_measurement, show
from cachecliff.errors import CachecliffError, InputError
from cachecliff.evidence import Evidence
from cachecliff.files import json_bytes, read_as, read_json, sha256_file
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import read_measurement
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.ledger import AttemptEntry, MeasurementEntry, Request, SealEntry
from cachecliff.receipts.seal import enter_verdict, load, register, require, require_free
from cachecliff.receipts.timestamp import stamp
from cachecliff.records import Digest, Json, decode, encode
from cachecliff.runner.dispatch.once import measure_once


def _refuse_synthetic(run: StudyRun, data: bytes, place: object) -> None:
    if run.name == PUBLISHED and json.loads(data)["evidence"] == Evidence.SYNTHETIC:
        raise CachecliffError(f"{place}: it is synthetic, so it cannot be published.")


def _start(book: ledger.Writer, request: Request) -> AttemptEntry:
    last = ledger.latest_news(book.entries).get(request.digest)
    number = last.attempt + 1 if last else 1
    return book.add(
        AttemptEntry(
            subject=request.subject,
            seal=request.seal,
            request=request.digest,
            attempt=number,
            state="started",
        )
    )


def _enter(run: StudyRun, request: Request, data: bytes, source: Path) -> Digest:
    """Record data that no job of ours produced: an imported file, or reported figures."""
    _refuse_synthetic(run, data, source)
    given = json.loads(data)
    with ledger.writing(run) as book:
        if isinstance(last := ledger.latest_news(book.entries).get(request.digest), MeasurementEntry):
            held = store.get_json(run, last.measurement)
            if (held["curves"], data_of(held)) != (given["curves"], data_of(given)):
                way_out = f"run `cachecliff retry {request.subject} --name {run.name}`"
                raise CachecliffError(
                    f"{source}: test {request.subject!r} already has other held-out data, which cannot be "
                    f"swapped. Undo the change, or {way_out if held['inconclusive'] else 'give the test a new id'}."
                )
            return last.measurement
        started = _start(book, request)
        return book.add(
            MeasurementEntry(
                subject=request.subject,
                seal=request.seal,
                request=request.digest,
                attempt=started.attempt,
                measurement=store.put(run, data),
                evidence=given["evidence"],
            )
        ).measurement


def enter_failures(run: StudyRun, test: str, failures: Sequence[Json]) -> None:
    """Each is entered once, under the seal that it names, unless the ledger already holds that test's data."""
    for failure in (one for one in failures if one["test"] == test):
        with ledger.writing(run) as book:
            if not ledger.select(book.entries, SealEntry, subject=test, seal=failure["seal"]):
                continue
            request = Request(test, load(run, failure["seal"])["protocol"], failure["seal"])
            last = ledger.latest_news(book.entries).get(request.digest)
            known = ledger.select(book.entries, AttemptEntry, subject=test, reason=failure["reason"])
            if not known and (last is None or last.state in ("failed", "retry")):
                book.add(
                    replace(_start(book, request), state="failed", reason=failure["reason"], resumable=True)
                )


def _copy_out(run: StudyRun, digest: str, measurement: Path) -> None:
    data = store.get(run, digest)
    _refuse_synthetic(run, data, f"measurement {digest[:12]}")
    measurement.write_bytes(data)


def measure_training(
    *, run: StudyRun, imported: list[Path], campaign: str, protocol: Json, job: Json, measurement: Path
) -> None:
    if not imported:
        _copy_out(run, measure_once(run, Request(campaign, protocol), job), measurement)
        return
    path, found, wanted = imported[0], read_measurement(imported[0]), parse_protocol(protocol)
    if found.seal and ledger.select(ledger.read(run), SealEntry, seal=found.seal):
        raise InputError(f"{path}: this is held-out data of this run, so it cannot train a fit.")
    if (found.protocol.device, found.protocol.kind) != (wanted.device, wanted.kind):
        raise InputError(f"{path}: campaign {campaign!r} needs a {wanted.device} survival measurement.")
    if (blobs := list(found.protocol.blobs)) != list(wanted.blobs):
        raise InputError(
            f"{path}: it measured the blobs {blobs}, but campaign {campaign!r} has {list(wanted.blobs)}. A fit "
            f"uses the whole file, so write `blobs: {blobs}` in the protocol, or measure only the campaign's."
        )
    if (timing := found.protocol.timing) != wanted.timing:
        raise InputError(
            f"{path}: its timing is {timing!r}, and that of campaign {campaign!r} is {wanted.timing!r}. The two give "
            f"other curves, so write `timing: {timing}` in this protocol and in the held-out one."
        )
    wanted.require_device(found.name, found.l2_bytes)
    request = Request(campaign, {"imported": sha256_file(path)})
    _copy_out(run, _enter(run, request, path.read_bytes(), path), measurement)


def _import_held_out(run: StudyRun, sealed: Seal, path: Path) -> Digest:
    found = read_measurement(path)
    seals = [entry.seal for entry in ledger.select(ledger.read(run), SealEntry, subject=sealed.test)]
    named = next((seal for seal in seals if seal == found.seal), None)
    if named is None or found.protocol.to_json() != sealed.protocol.to_json():
        raise InputError(
            f"{path}: it was not measured under the seal of test {sealed.test!r} in run {run.name!r}. Import it "
            "into the run that made its seal, with that run's config and --name. Or seal first, with "
            f"`seal_only: true`, then measure with `cachecliff probe --seal {store.path_of(run, seals[-1])}`."
        )
    return _enter(run, sealed.request(named), path.read_bytes(), path)


def _take_reported(run: StudyRun, sealed: Seal, seal: Digest, path: Path) -> Digest:
    device = ReportedDevice(sealed.protocol.model, sealed.l2_bytes)
    figures = encode(Reported(Evidence.REPORTED, seal, device, None, read_reported(path)))
    try:
        rule.observations(sealed, figures)
    except CachecliffError as error:
        raise InputError(f"{path}: {error} Add a row for it.") from error
    return _enter(run, sealed.request(seal), json_bytes(figures), path)


def measure_held_out(
    *,
    run: StudyRun,
    seal: Path,
    imported: list[Path],
    reported: list[Path],
    test: str,
    job: Json,
    measurement: Path,
    go_on: bool = False,
) -> None:
    """With `go_on`, a job that fails leaves its reason in place of a measurement, and the run finishes."""
    if is_inconclusive(read_json(seal)):
        measurement.write_bytes(seal.read_bytes())
        return
    seal_sha256 = sha256_file(seal)
    sealed = decode(Seal, require(run, ledger.read(run), test, seal_sha256), seal)
    digest: str
    if reported:
        digest = _take_reported(run, sealed, seal_sha256, reported[0])
    elif imported:
        digest = _import_held_out(run, sealed, imported[0])
    else:
        try:
            digest = measure_once(run, sealed.request(seal_sha256), job)
        except CachecliffError:
            last = ledger.latest_news(ledger.read(run)).get(sealed.request().digest)
            if not (go_on and isinstance(last, AttemptEntry) and last.reason and not last.resumable):
                raise
            measurement.write_bytes(json_bytes(encode(Inconclusive(test, last.reason))))
            return
    _copy_out(run, digest, measurement)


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
