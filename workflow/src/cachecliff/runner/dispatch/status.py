"""Where each test and training campaign stands, by the ledger and the scheduler. Looking changes nothing."""

import sys
import time
from dataclasses import dataclass
from typing import Literal

from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import MeasurementEntry, News, SealEntry
from cachecliff.records import Document, always
from cachecliff.runner.dispatch import local, slurm
from cachecliff.runner.dispatch.job import MEASUREMENT, Attempt
from cachecliff.runner.dispatch.once import UNDER_WAY, look, retry_command

State = Literal["sealed", "queued", "running", "finished", "done", "failed", "retry", "unknown"]


@dataclass(frozen=True)
class SubjectStatus:
    """`subject` is a test or a training campaign. `cancel` is the command that ends its job, while one lives."""

    subject: str
    state: State
    detail: str
    seal: str | None
    attempt: int | None = always(None)
    executor: str | None = always(None)
    job: str | None = always(None)
    log: str | None = always(None)
    cancel: str | None = always(None)


@dataclass(frozen=True)
class RunStatus(Document):
    KIND = "status"
    run: str
    subjects: tuple[SubjectStatus, ...]
    logs: str


def read_status(run: StudyRun) -> list[SubjectStatus]:
    """A row for each subject, and one more for a job that is left from before an amendment."""
    ledger.require(run)
    entries = ledger.read(run)
    seals = {entry.subject: entry.seal for entry in ledger.select(entries, SealEntry)}
    attempts = list(ledger.latest_news(entries).values())
    rows = []
    for subject in sorted({entry.subject for entry in entries}):
        own = [entry for entry in attempts if entry.subject == subject]
        shown = [entry for entry in own[:-1] if entry.state in UNDER_WAY] + own[-1:]
        rows += [_row(run, entry, seals.get(subject)) for entry in shown]
        rows += [] if own else [SubjectStatus(subject, "sealed", "", seals.get(subject))]
    return rows


def _row(run: StudyRun, entry: News, seal: str | None) -> SubjectStatus:
    subject, attempt, job_id = entry.subject, Attempt.of(run, entry), entry.job
    state: State
    cancel = None
    retry = f"To allow another attempt: {retry_command(run, subject)}"
    if isinstance(entry, MeasurementEntry):
        noise = store.get_json(run, entry.measurement)["inconclusive"]
        state, detail = "done", f"inconclusive: {noise}. {retry}" if noise else entry.evidence
    elif entry.state == "failed":
        advice = "The next run attempts it again." if entry.resumable else retry
        state, detail = "failed", f"{(entry.reason or '').rstrip('.')}. {advice}"
    elif entry.state == "retry" or attempt is None:
        state, detail = "retry", "the next run makes a new attempt"
    else:
        try:
            seen = look(attempt, entry)
        except slurm.SlurmError as error:
            state, detail = "unknown", str(error)
        else:
            job_id = seen.job_id
            if seen.alive:
                state = "queued" if seen.state == "queued" else "running"
                detail, cancel = seen.detail, attempt.how_to_cancel(job_id)
            elif (attempt.folder / MEASUREMENT).exists():
                state, detail = "finished", "the next run collects it"
            elif job_id is None:
                state, detail = "unknown", "not submitted yet. If no run is going, the next one submits it."
            else:
                state, detail = "failed", f"the job {seen.detail}. The next run records that."
    log = str(attempt.log) if attempt and (cancel or attempt.log.exists()) else None
    return SubjectStatus(subject, state, detail, seal, entry.attempt, entry.executor, job_id, log, cancel)


def still_running(run: StudyRun) -> str:
    """What to tell someone whose run has just stopped. Empty if it left no job."""
    waiting = [e for e in ledger.latest_news(ledger.read(run)).values() if e.state in UNDER_WAY]
    lines = [
        f"  {row.subject}: job {row.job} is {row.state}. To cancel it: {row.cancel}"
        for row in (_row(run, entry, None) for entry in waiting)
        if row.cancel
    ]
    return "\n".join(["These measurements go on, and the next run collects them:", *lines]) if lines else ""


def wait_for_local_jobs(run: StudyRun) -> None:
    """A probe left running by a stopped run needs this machine quiet, so nothing starts until it has ended."""
    for entry in ledger.latest_news(ledger.read(run)).values():
        attempt = Attempt.of(run, entry)
        if attempt and attempt.executor == "local" and (seen := local.look(attempt, None)).alive:
            print(f"Waiting for job {seen.job_id}, which is measuring {entry.subject}.", file=sys.stderr)
            while local.look(attempt, None).alive:
                time.sleep(0.2)
