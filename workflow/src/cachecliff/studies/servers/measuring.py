"""The steps that touch the ledger: measure a load once, seal the prediction, and give the verdict."""

import math
from pathlib import Path

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, read_as, read_json, sha256_file
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry, MeasurementEntry, Request
from cachecliff.receipts.seal import enter_verdict, is_bound, register, require, require_free
from cachecliff.receipts.timestamp import stamp
from cachecliff.records import Json, decode, encode
from cachecliff.runner.dispatch.once import UNDER_WAY, follow, measure_once, request_lock
from cachecliff.runner.dispatch.server import LOAD, ServerMeasurement, load_rows
from cachecliff.studies.servers.sealed import ServerSeal, judged, verdict_of

DESIGN = ("protocol", "training")
"""The parts of a seal that its owner chose. The rest follows from them by the code of the day."""
_CLIENT_MIN = 20


def protocol_of(load: Path, keys: Json) -> Json:
    """What is measured: this load on a server of this description."""
    described = {key: value for key, value in sorted(keys.items()) if key != "calibration"}
    # A file may move. Its digest is among the seal's.
    files = {
        key: Path(value).name
        for key, value in described.items()
        if isinstance(value, str) and Path(value).exists()
    }
    return {"kind": "server", "load": sha256_file(load), "server": described | files}


def _measure(run: StudyRun, request: Request, job: Json, load: Path, measurement: Path, export: Path) -> None:
    connection = job["instrument"]
    waits_s = connection["request_timeout_s"] + connection["start_timeout_s"] * bool(connection["start"])
    span_min = load_rows(load)[-1]["timestamp"] / 60e3
    if span_min >= job.get("time_limit_min", math.inf):
        raise CachecliffError(
            f"{request.subject}: its load lasts {span_min:,.0f} min. Raise `job.time_limit_min`."
        )
    job = {"time_limit_min": math.ceil(span_min + waits_s / 60) + _CLIENT_MIN} | job
    # Two loads on one server would spoil each other, so a job that a stopped run left is waited for too.
    with request_lock(run, "servers"):
        for digest, last in ledger.latest_news(ledger.read(run)).items():
            if isinstance(last, AttemptEntry) and last.study == "server" and last.state in UNDER_WAY:
                with request_lock(run, digest):
                    if ledger.latest_news(ledger.read(run))[digest] == last:
                        follow(run, last)
        found = store.get(run, measure_once(run, request, job, {LOAD: load}))
    measurement.write_bytes(found)
    export.write_bytes(store.get(run, read_as(ServerMeasurement, measurement).export))


def measure_training(
    *,
    run: StudyRun,
    load: Path,
    held_out: Path,
    subject: str,
    test: str,
    keys: Json,
    job: Json,
    measurement: Path,
    export: Path,
) -> None:
    if sha256_file(load) == sha256_file(held_out):
        raise InputError(
            f"{subject} is the same load as `held_out`. Give one of them another `start` or `users`."
        )
    request, entries = Request(subject, protocol_of(load, keys)), ledger.read(run)
    if request.digest not in ledger.latest_news(entries):
        # The seal would be refused anyway, and by then the server's time would have been paid for.
        require_free(run, entries, test, f"it has a new training load, {subject}")
    _measure(run, request, job, load, measurement, export)


def seal_prediction(*, run: StudyRun, prediction: Path, timestamp_url: str | None, seal: Path) -> None:
    """Once a test has been attempted, its seal stands even if later code would predict otherwise."""
    proposed = read_json(prediction)
    parts = DESIGN if is_bound(ledger.read(run), proposed["test"]) else proposed
    digest = register(run, proposed, lambda old, new: [part for part in parts if old.get(part) != new[part]])
    if timestamp_url:
        stamp(run, proposed["test"], digest, timestamp_url)
    seal.write_bytes(store.get(run, digest))


def measure_held_out(
    *, run: StudyRun, seal: Path, load: Path, test: str, job: Json, measurement: Path, export: Path
) -> None:
    digest = sha256_file(seal)
    sealed = decode(ServerSeal, require(run, ledger.read(run), test, digest), seal)
    _measure(run, Request(test, sealed.protocol, digest), job, load, measurement, export)


def give_verdict(*, run: StudyRun, seal: Path, measurement: Path, export: Path, verdict: Path) -> None:
    sealed, of_seal, of_data = read_as(ServerSeal, seal), sha256_file(seal), sha256_file(measurement)
    found = judged(sealed, read_as(ServerMeasurement, measurement), export.read_bytes())
    with ledger.writing(run) as book:
        require(run, book.entries, sealed.test, of_seal)
        request = Request(sealed.test, sealed.protocol).digest
        taken = ledger.select(book.entries, MeasurementEntry, request=request)
        if not taken or (taken[-1].measurement, *taken[-1].attachments) != (of_data, sha256_file(export)):
            raise CachecliffError(f"{measurement} is not the ledger's measurement of test {sealed.test!r}.")
        given = encode(verdict_of(book.entries, sealed, of_seal, of_data, found))
        enter_verdict(book, sealed.test, of_seal, of_data, given)
    verdict.write_bytes(json_bytes(given))
