"""The append-only ledger: one small file per entry, each naming the digest of the one before."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, sha256_bytes, write_whole
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.records import Digest, Document, Json, RecordError, always, current, decode, encode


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


E = TypeVar("E", bound=Entry)
_RESTORE = "Restore the ledger from a copy, or start afresh under another --name."


def file_name(index: int) -> str:
    return f"{index:06}.json"


def _chain(run: StudyRun) -> dict[Digest, Entry]:
    """Each entry by its digest."""
    chain: dict[Digest, Entry] = {}
    for index, path in enumerate(sorted(run.ledger.glob("[0-9]*.json")), start=1):
        if path.name != file_name(index):
            raise CachecliffError(f"{run.ledger / file_name(index)}: this entry is missing. {_RESTORE}")
        data = path.read_bytes()
        try:
            entry = parse_entry(json.loads(data), path)
        except (ValueError, RecursionError) as error:
            raise CachecliffError(f"{path}: this entry is damaged. {_RESTORE}") from error
        if (entry.index, entry.previous) != (index, next(reversed(chain), None)):
            before = file_name(index - 1) if chain else "the start"
            raise CachecliffError(f"{path}: the link to {before} is broken. {_RESTORE}")
        chain[sha256_bytes(data)] = entry
    return chain


def require(run: StudyRun) -> None:
    if not run.ledger.is_dir():
        raise InputError(f"{run.ledger}: run {run.name!r} has no ledger. Check --dir and --name.")


def read(run: StudyRun) -> list[Entry]:
    """Every entry, oldest first. A broken chain is an error."""
    return list(_chain(run).values())


def select(entries: Iterable[Entry], kind: type[E], **wanted: object) -> list[E]:
    of_kind = (entry for entry in entries if isinstance(entry, kind))
    return [entry for entry in of_kind if all(getattr(entry, key) == value for key, value in wanted.items())]


def latest_news(entries: Iterable[Entry]) -> dict[str, News]:
    """The last word on each request, in the order in which those words were entered."""
    latest: dict[str, News] = {entry.request: entry for entry in entries if isinstance(entry, News)}
    return dict(sorted(latest.items(), key=lambda item: item[1].index))


@dataclass
class Writer:
    run: StudyRun
    entries: list[Entry]
    head: Digest | None

    def add(self, news: E) -> E:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = replace(news, index=len(self.entries) + 1, previous=self.head, time=now)
        data = json_bytes(encode(entry))
        write_whole(self.run.ledger / file_name(entry.index), data)
        self.entries.append(entry)
        self.head = sha256_bytes(data)
        return entry


@contextmanager
def writing(run: StudyRun) -> Iterator[Writer]:
    """Hold the ledger's lock, so that reading it and appending to it are one step."""
    from filelock import FileLock  # Readers need the standard library alone.

    run.work.mkdir(parents=True, exist_ok=True)
    with FileLock(run.work / "ledger.lock"):
        chain = _chain(run)
        # A chain cut short is still a valid chain, and would let a finished measurement run again.
        if run.manifest.exists() and read_manifest(run).predicate.ledger.head not in (None, *chain):
            raise CachecliffError(f"{run.ledger}: the head that the manifest names is gone. {_RESTORE}")
        yield Writer(run, list(chain.values()), next(reversed(chain), None))


@dataclass(frozen=True)
class Request:
    """A measurement that is wanted once. `subject` is a test's id, or a training campaign's."""

    subject: str
    protocol: Json
    seal: Digest | None = None

    @property
    def digest(self) -> Digest:
        """The seal is left out: an amended prediction is scored on the data already paid for."""
        return sha256_bytes(json_bytes([self.subject, self.protocol]))


def decisions(entries: list[Entry]) -> int:
    """How many amendments and retries a person has entered. Each is a reason to look at the ledger again."""
    return len(select(entries, AmendmentEntry)) + len(select(entries, AttemptEntry, state="retry"))
