"""The append-only ledger: one small file per entry, each naming the digest of the one before."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TypeVar

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, sha256_bytes, write_whole
from cachecliff.receipts.entries import Entry, News, parse_entry
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.records import Digest, encode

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
