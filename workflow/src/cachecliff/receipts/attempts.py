"""The identity of a measurement in the ledger, by which it is made only once."""

from dataclasses import dataclass

from cachecliff.files import json_bytes, sha256_bytes
from cachecliff.receipts import ledger
from cachecliff.receipts.entries import AmendmentEntry, AttemptEntry, Entry
from cachecliff.records import Digest, Json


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
    return len(ledger.select(entries, AmendmentEntry)) + len(
        ledger.select(entries, AttemptEntry, state="retry")
    )
