"""The measuring steps. Each takes its measurement from the ledger, and makes it only if it is not there."""

import json
from pathlib import Path
from typing import Any

from cachecliff.cliff.reported import read_reported
from cachecliff.errors import CachecliffError, InputError
from cachecliff.evidence import Evidence
from cachecliff.files import json_bytes, read_json, sha256_file
from cachecliff.probe.measurement import read_measurement
from cachecliff.probe.protocol import Protocol
from cachecliff.receipts import ledger, rule, store
from cachecliff.receipts.attempts import Request, standing
from cachecliff.receipts.formats import document
from cachecliff.receipts.layout import PUBLISHED, Run
from cachecliff.receipts.seal import require
from cachecliff.runner.dispatch import measure_once


def _refuse_synthetic(run: Run, data: bytes, place: object) -> None:
    if run.name == PUBLISHED and json.loads(data)["evidence"] == Evidence.SYNTHETIC:
        raise CachecliffError(f"{place}: it is synthetic, so it cannot be published.")


def _enter(run: Run, request: Request, data: bytes, source: Path) -> str:
    """Record data that no job of ours produced: an imported file, or reported figures."""
    _refuse_synthetic(run, data, source)
    given = json.loads(data)
    with ledger.writing(run) as book:
        now = standing(book.entries, request.digest)
        if now.state == "done" and now.entry:
            if store.get_json(run, now.entry["measurement"])["curves"] != given["curves"]:
                raise CachecliffError(
                    f"{source}: test {request.subject!r} already has other held-out data, which cannot be "
                    "swapped. Undo the change, or give the test a new id."
                )
            return str(now.entry["measurement"])
        details = {"request": request.digest, "attempt": now.attempt + 1, "seal": request.seal}
        book.append("attempt", request.subject, state="started", **details)
        digest = store.put(run, data)
        book.append("measurement", request.subject, measurement=digest, evidence=given["evidence"], **details)
        return digest


def _copy_out(run: Run, digest: str, measurement: Path) -> None:
    data = store.get(run, digest)
    _refuse_synthetic(run, data, f"measurement {digest[:12]}")
    measurement.write_bytes(data)


def measure_training(
    *,
    run: Run,
    imported: list[Path],
    campaign: str,
    protocol: dict[str, Any],
    job: dict[str, Any],
    measurement: Path,
) -> None:
    if not imported:
        _copy_out(run, measure_once(run, Request(campaign, protocol), job), measurement)
        return
    path, found = imported[0], read_measurement(imported[0])
    if found.seal and ledger.select(ledger.read(run), "seal", seal=found.seal):
        raise InputError(f"{path}: this is held-out data of this run, so it cannot train a fit.")
    if (found.protocol.device, found.protocol.kind) != (protocol["device"], protocol["kind"]):
        raise InputError(f"{path}: campaign {campaign!r} needs a {protocol['device']} survival measurement.")
    if (blobs := found.protocol.to_json()["blobs"]) != protocol["blobs"]:
        raise InputError(
            f"{path}: it measured the blobs {blobs}, but campaign {campaign!r} has {protocol['blobs']}. A fit "
            f"uses the whole file, so write `blobs: {blobs}` in the protocol, or measure only the campaign's."
        )
    Protocol.from_json(protocol).require_device(found.name, found.l2_bytes)
    request = Request(campaign, {"imported": sha256_file(path)})
    _copy_out(run, _enter(run, request, path.read_bytes(), path), measurement)


def _import_held_out(run: Run, request: Request, path: Path) -> str:
    found = read_measurement(path)
    seals = [entry["seal"] for entry in ledger.select(ledger.read(run), "seal", subject=request.subject)]
    if found.seal not in seals or found.protocol.to_json() != request.protocol:
        raise InputError(
            f"{path}: it was not measured under the seal of test {request.subject!r}. Seal first, with "
            f"`seal_only: true`, then measure with `cachecliff probe --seal {store.path_of(run, seals[-1])}`."
        )
    return _enter(run, Request(request.subject, request.protocol, found.seal), path.read_bytes(), path)


def _take_reported(run: Run, request: Request, sealed: dict[str, Any], path: Path) -> str:
    figures = document(
        "reported",
        evidence=Evidence.REPORTED,
        seal=request.seal,
        device={"name": request.protocol["model"], "l2_bytes": request.protocol["l2_bytes"]},
        inconclusive=None,
        curves=read_reported(path),
    )
    try:
        rule.observations(sealed, figures)
    except CachecliffError as error:
        raise InputError(f"{path}: {error} Add a row for it.") from error
    return _enter(run, request, json_bytes(figures), path)


def measure_held_out(
    *,
    run: Run,
    seal: Path,
    imported: list[Path],
    reported: list[Path],
    test: str,
    job: dict[str, Any],
    measurement: Path,
) -> None:
    if read_json(seal).get("format") == "cachecliff.inconclusive":
        # Training gave no prediction. Nothing is sealed, so nothing is measured.
        measurement.write_bytes(seal.read_bytes())
        return
    seal_sha256 = sha256_file(seal)
    sealed = require(run, ledger.read(run), test, seal_sha256)
    request = Request(test, sealed["protocol"], seal_sha256)
    if reported:
        digest = _take_reported(run, request, sealed, reported[0])
    elif imported:
        digest = _import_held_out(run, request, imported[0])
    else:
        digest = measure_once(run, request, job)
    _copy_out(run, digest, measurement)
