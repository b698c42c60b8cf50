"""The exactly-once protocol: attach to an attempt if there is one, and start one only if there is none."""

import fcntl
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cachecliff.errors import CachecliffError, InputError, naming, unknown_name
from cachecliff.files import json_bytes, read_json, write_whole
from cachecliff.receipts import ledger, seal, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry, MeasurementEntry, News, Request, RequestEntry, SealEntry
from cachecliff.records import Digest, Json, encode
from cachecliff.runner.dispatch import local, slurm
from cachecliff.runner.dispatch.checks import require_ready
from cachecliff.runner.dispatch.job import (
    CLAIM,
    JOB,
    MEASUREMENT,
    PROTOCOL,
    REFUSAL,
    Attempt,
    Instrument,
    Job,
    Sighting,
    claim,
    instrument_of,
)

UNDER_WAY = ("started", "submitted")
_GIVEN_UP = "given up"
_LONGEST_POLL_S = {"local": 0.1, "slurm": 10.0}
# A controller that restarts is silent for minutes, and its jobs go on.
_SILENCE_LIMIT_S = 900
_ENDING_LIMIT_S = 40
# How long a shared file system may take to show what a compute node wrote.
_FILE_LATENCY_S = 45


def measure_once(
    run: StudyRun, request: Request, job: Json, inputs: Mapping[str, Path] | None = None
) -> Digest:
    """The digest of the request's stored measurement.

    `job` holds the campaign's settings from the config. The job gets its own copy of `inputs`, by those names.
    """
    with request_lock(run, request.digest):
        with ledger.writing(run) as book:
            _require_seal(book, request)
            last = ledger.latest_news(book.entries).get(request.digest)
        try:
            if isinstance(last, AttemptEntry) and last.state in UNDER_WAY:
                last = follow(run, last)
            if last is None or (isinstance(last, AttemptEntry) and (last.state == "retry" or last.resumable)):
                number = last.attempt + 1 if last else 1
                last = follow(run, _start(run, request, Job.from_config(job), number, inputs or {}))
        except KeyboardInterrupt:
            raise CachecliffError(f"stopped waiting for {request.subject!r}. Its job goes on.") from None
    if isinstance(last, AttemptEntry):
        raise CachecliffError(failure_message(run, last))
    return last.measurement


@contextmanager
def request_lock(run: StudyRun, request_digest: str, wait: bool = True) -> Iterator[None]:
    """Held by whoever submits, follows or retries a request. It dies with its holder."""
    (run.work / "jobs").mkdir(parents=True, exist_ok=True)
    with (run.work / "jobs" / f"{request_digest}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _require_seal(book: ledger.Writer, request: Request) -> None:
    if request.seal is None and not ledger.select(book.entries, SealEntry, subject=request.subject):
        return
    sealed = seal.require(book.run, book.entries, request.subject, request.seal or "none")
    if sealed["protocol"] != request.protocol:
        raise CachecliffError(f"test {request.subject!r}: the protocol to be run is not the sealed one.")


def _start(
    run: StudyRun, request: Request, job: Job, number: int, inputs: Mapping[str, Path]
) -> AttemptEntry:
    device = instrument_of(request.protocol).device(request.protocol)
    with naming(f"cannot measure {request.subject!r}"):
        require_ready(run.root, job, request.protocol)
    name = f"cachecliff-{request.subject.replace('/', '-')}-{request.digest[:8]}-{secrets.token_hex(4)}"
    attempt = Attempt(run, name, job.executor)
    write_whole(attempt.folder / PROTOCOL, json_bytes(request.protocol))
    write_whole(attempt.folder / JOB, json_bytes(encode(job)))
    for file_name, path in inputs.items():
        shutil.copyfile(path, attempt.folder / file_name)
    attempt.log.parent.mkdir(parents=True, exist_ok=True)
    # The job imports this very copy of the library, which a conda environment does not hold.
    (attempt.folder / "library").mkdir()
    (attempt.folder / "library" / "cachecliff").symlink_to(Path(__file__).resolve().parents[2])

    with ledger.writing(run) as book:
        _require_seal(book, request)
        started = book.add(
            AttemptEntry(
                subject=request.subject,
                seal=request.seal,
                request=request.digest,
                attempt=number,
                executor=job.executor,
                device=device,
                job_name=name,
                state="started",
            )
        )
    sealed = store.path_of(run, request.seal).absolute() if request.seal else None
    if job.executor == "local":
        return _record(run, started, state="submitted", job=local.submit(attempt, job, sealed, request.seal))
    try:
        job_id = slurm.submit(attempt, job, device, sealed, request.seal)
    except slurm.SlurmError as error:
        # sbatch may time out after the controller has taken the job.
        if slurm.look(attempt, None).alive or not claim(attempt.folder, _GIVEN_UP):
            return started
        attempt.log.write_text(f"{error}\n")
        raise CachecliffError(
            failure_message(run, _fail(attempt, started, "Slurm refused the job", resumable=False))
        ) from None
    return _record(run, started, state="submitted", job=job_id)


def _record(run: StudyRun, earlier: AttemptEntry, **news: Any) -> AttemptEntry:
    """The next entry of the attempt that `earlier` belongs to."""
    with ledger.writing(run) as book:
        return book.add(replace(earlier, **news))


def look(attempt: Attempt, entry: RequestEntry) -> Sighting:
    find = slurm.look if attempt.executor == "slurm" else local.look
    return find(attempt, entry.job)


def follow(run: StudyRun, entry: AttemptEntry) -> News:
    """Wait for an attempt that is under way, and enter how it ended. The caller holds the request's lock."""
    attempt = Attempt.of(run, entry)
    if attempt is None:
        return _record(run, entry, state="failed", reason="the import was interrupted", resumable=True)
    seen = Sighting(None, "ended")
    for seen in _watch(attempt, entry):
        if entry.state == "started" and (job_id := seen.job_id or _claimant(attempt)):
            if attempt.executor == "slurm":
                slurm.finish_submission(attempt, job_id)
            entry = _record(run, entry, state="submitted", job=job_id)
    if (attempt.folder / MEASUREMENT).exists():
        return _collect(attempt, entry)
    if not attempt.folder.is_dir():
        return _fail(attempt, entry, "the job's folder is gone", resumable=_is_free(entry))

    # Taking the claim proves that the work never started, and stops a job that turns up late.
    never_started = claim(attempt.folder, _GIVEN_UP) or _text(attempt.folder / CLAIM) == _GIVEN_UP
    if never_started and entry.state == "started":
        return _fail(attempt, entry, "the run was stopped before it submitted the job", resumable=True)
    if refusal := _text(attempt.folder / REFUSAL):
        told = "an error" if "/" in refusal else refusal
        return _fail(attempt, entry, f"the {_instrument(attempt).name} stopped: {told}", resumable=False)
    resumable = _is_free(entry) or (never_started and attempt.executor == "local")
    return _fail(attempt, entry, f"the job {seen.detail}", resumable)


def _is_free(entry: AttemptEntry) -> bool:
    """A local CPU job costs nothing, so one that gave no data is attempted again without being asked for."""
    return (entry.executor, entry.device) == ("local", "cpu")


def _text(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.exists() else ""


def _claimant(attempt: Attempt) -> str:
    return _text(attempt.folder / CLAIM).replace(_GIVEN_UP, "")


def _watch(attempt: Attempt, entry: AttemptEntry) -> Iterator[Sighting]:
    """Each sighting of the job, until there is nothing more to wait for."""
    pause_s, output = 0.25, attempt.folder / MEASUREMENT
    heard_s = working_s = time.monotonic()
    while True:
        try:
            seen = look(attempt, entry)
        except slurm.SlurmError as error:
            if time.monotonic() - heard_s > _SILENCE_LIMIT_S or not shutil.which("squeue"):
                raise CachecliffError(
                    f"{error} The job for {entry.subject!r} may still be running: run again to attach to it."
                ) from None
        else:
            heard_s = time.monotonic()
            working_s = working_s if seen.state == "ending" else heard_s
            yield seen
            # A local job is waited out, so that its last moments do not fall in the next measurement.
            if attempt.executor == "slurm" and output.exists():
                return
            if seen.doomed:
                slurm.cancel(attempt)
            if seen.doomed or not seen.alive or heard_s - working_s > _ENDING_LIMIT_S:
                break
        pause_s = min(pause_s * 1.2, _LONGEST_POLL_S[attempt.executor])
        time.sleep(pause_s)
    while seen.detail == slurm.COMPLETED and time.monotonic() - heard_s < _FILE_LATENCY_S:
        # Listing the folder makes an NFS client look again.
        if not attempt.folder.is_dir() or output in attempt.folder.iterdir():
            return
        time.sleep(1)


def _instrument(attempt: Attempt) -> Instrument:
    return instrument_of(read_json(attempt.folder / PROTOCOL))


def _collect(attempt: Attempt, entry: AttemptEntry) -> News:
    path = attempt.folder / MEASUREMENT
    try:
        found = _instrument(attempt).read(path)
    except InputError as error:
        write_whole(attempt.folder / REFUSAL, str(error).encode())
        return _fail(attempt, entry, "the job's measurement is damaged or incomplete", resumable=False)
    measured = Request(entry.subject, found.protocol)
    if found.seal != entry.seal or measured.digest != entry.request:
        return _fail(attempt, entry, "the job's measurement names another seal or protocol", resumable=False)
    digest, *raw = (store.put(attempt.run, one.read_bytes()) for one in (path, *found.attachments))
    same = {one.name: getattr(entry, one.name) for one in fields(RequestEntry) if one.name != "kind"}
    with ledger.writing(attempt.run) as book:
        done = book.add(
            MeasurementEntry(**same, measurement=digest, evidence=found.evidence, attachments=tuple(raw))
        )
    _unlink_library(attempt)
    return done


def _fail(attempt: Attempt, entry: AttemptEntry, reason: str, resumable: bool) -> AttemptEntry:
    failed = _record(attempt.run, entry, state="failed", reason=reason, resumable=resumable)
    _unlink_library(attempt)
    return failed


def _unlink_library(attempt: Attempt) -> None:
    with suppress(FileNotFoundError):
        (attempt.folder / "library" / "cachecliff").unlink()


def retry_command(run: StudyRun, subject: str) -> str:
    return f"cachecliff retry {subject}" + ("" if run.name == "local" else f" --name {run.name}")


def failure_message(run: StudyRun, failed: AttemptEntry) -> str:
    subject, job, reason = failed.subject, failed.job, failed.reason or ""
    lines = [
        f"attempt {failed.attempt} to measure {subject!r}{f' (job {job})' if job else ''} failed: "
        f"{reason.rstrip('.')}."
    ]
    if attempt := Attempt.of(run, failed):
        said = [
            line for line in _text(attempt.log).splitlines() if not re.match(r"submitit (INFO|WARN)", line)
        ]
        detail = _text(attempt.folder / REFUSAL) or "".join(said[-1:])
        lines += [detail[:500]] if detail and detail not in reason else []
        lines += [f"Log: {attempt.log}"] if attempt.log.exists() else []
    if failed.resumable:
        lines.append("The attempt is in the ledger. Run again to make a new one.")
    else:
        lines.append(f"The attempt is in the ledger. To allow another: {retry_command(run, subject)}")
    return "\n  ".join(lines)


def allow_retry(run: StudyRun, subject: str) -> int:
    """The number of the attempt that the next run makes. `subject` is a test or a training campaign."""
    ledger.require(run)
    entries = ledger.read(run)
    if subject not in (known := {entry.subject for entry in entries}):
        unknown = unknown_name("test or training campaign", subject, known)
        raise InputError(f"{unknown} A test enters the ledger once its training gives a prediction to seal.")
    own = [entry for entry in ledger.latest_news(entries).values() if entry.subject == subject]
    if not own:
        raise InputError(f"{subject!r} has had no attempt, so there is nothing to retry.")
    request, attempt = own[-1].request, Attempt.of(run, own[-1])
    if own[-1].state in UNDER_WAY and attempt and (seen := look(attempt, own[-1])).alive:
        raise CachecliffError(
            f"job {seen.job_id} for {subject!r} is still {seen.state}. Let it finish, or cancel it first: "
            f"{attempt.how_to_cancel(seen.job_id)}"
        )
    try:
        with request_lock(run, request, wait=False):
            return _enter_retry(run, subject, request)
    except BlockingIOError:
        raise CachecliffError(f"a run is attending to {subject!r}. Try again when it has ended.") from None


def _enter_retry(run: StudyRun, subject: str, request: str) -> int:
    last = ledger.latest_news(ledger.read(run))[request]
    if isinstance(last, AttemptEntry) and last.state in UNDER_WAY:
        # The job ended while no run was watching. It may have left a measurement.
        last = follow(run, last)
    if isinstance(last, MeasurementEntry) and not store.get_json(run, last.measurement)["inconclusive"]:
        raise CachecliffError(
            f"{subject!r} has a conclusive measurement, which is never taken again. "
            "To measure afresh, give it a new id in the config, or run with a new --name."
        )
    if last.state != "retry":
        with ledger.writing(run) as book:
            book.add(
                AttemptEntry(
                    subject=subject, seal=last.seal, request=last.request, attempt=last.attempt, state="retry"
                )
            )
    return last.attempt + 1
