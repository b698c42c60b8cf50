"""The kinds of ledger entry. `subject` is the id of a test, or of a training campaign."""

from dataclasses import dataclass
from typing import Any, Literal

from cachecliff.records import Digest, Document, RecordError, always, current, decode


@dataclass(frozen=True, kw_only=True)
class Entry(Document):
    """The writer fills in `index`, `previous` (the digest of the entry before) and `time`."""

    KIND = "ledger-entry"
    index: int = always(0)
    previous: Digest | None = always(None)
    time: str = always("")
    kind: str = always("")
    subject: str
    seal: Digest | None

    @property
    def study(self) -> str:
        """What comes before a slash in the subject, as in `server/rented`. The L2 study's subjects have none."""
        return self.subject.partition("/")[0] if "/" in self.subject else ""

    @property
    def objects(self) -> tuple[Digest, ...]:
        """The stored objects that this entry brings into the run."""
        return ()


@dataclass(frozen=True, kw_only=True)
class SealEntry(Entry):
    kind: str = always("seal")
    seal: Digest

    @property
    def objects(self) -> tuple[Digest, ...]:
        return (self.seal,)


@dataclass(frozen=True, kw_only=True)
class TimestampEntry(Entry):
    """`token` is an RFC 3161 response for the seal."""

    kind: str = always("timestamp")
    seal: Digest
    token: Digest

    @property
    def objects(self) -> tuple[Digest, ...]:
        return (self.seal, self.token)


@dataclass(frozen=True, kw_only=True)
class RequestEntry(Entry):
    """News of a request's `attempt` (1, 2, ...). Training has no seal, and an imported file no job."""

    request: Digest
    attempt: int
    executor: Literal["local", "slurm"] | None = None
    device: str | None = None
    job_name: str | None = None
    job: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttemptEntry(RequestEntry):
    """`started` is entered before submission. A `resumable` failure is attempted again without `retry`."""

    kind: str = always("attempt")
    state: Literal["started", "submitted", "failed", "retry"]
    reason: str | None = None
    resumable: bool | None = None


@dataclass(frozen=True, kw_only=True)
class MeasurementEntry(RequestEntry):
    """`attachments` are the raw files that the measurement names, such as a load generator's export."""

    kind: str = always("measurement")
    measurement: Digest
    evidence: str
    attachments: tuple[Digest, ...] = ()

    @property
    def state(self) -> Literal["measured"]:
        return "measured"

    @property
    def objects(self) -> tuple[Digest, ...]:
        return (self.measurement, *self.attachments, *([self.seal] if self.seal else []))


@dataclass(frozen=True, kw_only=True)
class VerdictEntry(Entry):
    kind: str = always("verdict")
    seal: Digest
    measurement: Digest
    verdict: Digest

    @property
    def objects(self) -> tuple[Digest, ...]:
        return (self.seal, self.measurement, self.verdict)


@dataclass(frozen=True, kw_only=True)
class AmendmentEntry(Entry):
    """`seal` is the one given up."""

    kind: str = always("amendment")
    seal: Digest
    reason: str


News = AttemptEntry | MeasurementEntry
KINDS: dict[str, type[Entry]] = {
    kind.kind: kind
    for kind in (SealEntry, TimestampEntry, AttemptEntry, MeasurementEntry, VerdictEntry, AmendmentEntry)
}


def parse_entry(value: Any, file: object) -> Entry:
    given = current(value, Entry.KIND, file, Entry.UPGRADES)
    if missing := {"index", "previous", "time", "kind"} - given.keys():
        raise RecordError(f"{file}: {min(missing)} is missing.")
    if str(given["kind"]) not in KINDS:
        raise RecordError(f"{file}: kind cannot be {given['kind']!r:.80}.")
    return decode(KINDS[given["kind"]], value, file)
