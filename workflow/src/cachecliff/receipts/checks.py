"""What `verify` reports: each check, the history in the ledger, and the same as text or JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from cachecliff.errors import CachecliffError
from cachecliff.receipts import ledger
from cachecliff.receipts.ledger import AmendmentEntry, AttemptEntry, Entry, News
from cachecliff.records import Document

Status = Literal["passed", "failed", "not established"]
_LABELS: dict[Status, str] = {"passed": "ok", "failed": "FAILED", "not established": "unknown"}
_MOST_LINES = 20
# What code raises on a document that parses, but does not hold what its format promises.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def printable(text: str) -> str:
    """A name or a reason from someone else's run must not drive the terminal, or forge a line of the report."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@dataclass(frozen=True)
class CheckResult:
    id: str
    status: Status
    summary: str
    failures: list[str]
    not_established: list[str]
    notes: list[str]


@dataclass
class Check:
    """`summary` says what holds if nothing failed. `unknown` lists what could not be established."""

    id: str
    summary: str = ""
    failures: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return "failed" if self.failures else "not established" if self.unknown else "passed"

    def require(self, holds: object, file: str, fault: str) -> None:
        if not holds:
            self.failures.append(f"{file}: {fault}.")

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Make damage a failure that names the file, and go on with the next."""
        try:
            yield
        except CachecliffError as error:
            self.failures.append(str(error))
        except OSError as error:
            self.failures.append(f"{file}: cannot be read ({error.strerror or error}).")
        except MALFORMED as error:
            self.failures.append(f"{file}: malformed, or names something that is ({error!r:.120}).")

    def result(self) -> CheckResult:
        summary, failures = "" if self.failures else self.summary, list(dict.fromkeys(self.failures))
        return CheckResult(self.id, self.status, summary, failures, self.unknown, self.notes)

    def lines(self) -> list[str]:
        details = list(dict.fromkeys(self.failures)) or ([self.summary] if self.summary else [])
        details += self.unknown + [f"Note: {note}" for note in self.notes]
        if len(details) > _MOST_LINES:
            details[_MOST_LINES:] = [f"... and {len(details) - _MOST_LINES:,} more; --json lists all."]
        heads = [f"{_LABELS[self.status]:8}{self.id}", *[""] * len(details)]
        return [f"{head:22}{detail}" for head, detail in zip(heads, details, strict=False)]


@dataclass(frozen=True)
class AttemptLine:
    """`state` is the last that the ledger knows: started, submitted, failed or measured."""

    subject: str
    number: int
    held_out: bool
    started: str
    state: str
    reason: str | None


@dataclass(frozen=True)
class Amendment:
    test: str
    time: str
    reason: str


@dataclass(frozen=True)
class Report(Document):
    KIND = "verification"
    run: str | None
    ok: bool
    manifest_sha256: str | None
    checks: list[CheckResult]
    attempts: list[AttemptLine]
    amendments: list[Amendment]


def _attempts(entries: list[Entry]) -> list[AttemptLine]:
    found: dict[tuple[str, int], list[News]] = {}
    for entry in entries:
        # Leave to retry is no outcome. The next attempt shows it.
        if isinstance(entry, News) and entry.state != "retry":
            found.setdefault((entry.request, entry.attempt), []).append(entry)
    return [
        AttemptLine(
            steps[0].subject,
            number,
            bool(steps[0].seal),
            steps[0].time,
            steps[-1].state,
            next((step.reason for step in ledger.select(steps, AttemptEntry) if step.reason), None),
        )
        for (_, number), steps in found.items()
    ]


@dataclass
class Verification:
    """`run` is None for a bundle that was refused before its run was found."""

    run: str | None
    checks: list[Check] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    manifest_sha256: str | None = None

    @property
    def ok(self) -> bool:
        return not any(check.failures for check in self.checks)

    def begin(self, check_id: str) -> Check:
        self.checks.append(Check(check_id))
        return self.checks[-1]

    def report(self) -> Report:
        amended = [
            Amendment(e.subject, e.time, e.reason) for e in ledger.select(self.entries, AmendmentEntry)
        ]
        checks = [check.result() for check in self.checks]
        return Report(self.run, self.ok, self.manifest_sha256, checks, _attempts(self.entries), amended)

    def text(self) -> str:
        lines = [line for check in self.checks for line in check.lines()]
        if self.entries:
            tried, amended = _attempts(self.entries), ledger.select(self.entries, AmendmentEntry)
            lines += ["", f"Attempts: {len(tried) or 'none'}"]
            for one in tried:
                role, why = (
                    "held out" if one.held_out else "training",
                    f" ({one.reason})" if one.reason else "",
                )
                lines.append(
                    f"  {one.started}  {one.subject}, {role}, attempt {one.number}: {one.state}{why}"
                )
            lines.append(f"Amendments: {len(amended) or 'none'}")
            lines += [f"  {entry.time}  {entry.subject}: {entry.reason}" for entry in amended]
        failed = [check.id for check in self.checks if check.failures]
        unknown = [check.id for check in self.checks if check.status == "not established"]
        subject = f"Run {self.run}" if self.run else "The bundle"
        if any(check.id == "file" for check in self.checks):
            subject = f"This one file of {subject[0].lower()}{subject[1:]}"
        if failed:
            closing = f"{subject} FAILED: {', '.join(failed)}."
        else:
            closing = f"{subject} verified." + (f" Not established: {', '.join(unknown)}." if unknown else "")
        lines += [
            "",
            *([f"Manifest SHA-256: {self.manifest_sha256}"] if self.manifest_sha256 else []),
            closing,
        ]
        return "\n".join(map(printable, lines))
