"""Allow another attempt at a measurement. The ledger keeps the decision and everything before it."""

from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.receipts import ledger, store
from cachecliff.receipts.entries import AttemptEntry, MeasurementEntry
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.dispatch.job import Attempt
from cachecliff.runner.dispatch.once import UNDER_WAY, follow, look, request_lock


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
