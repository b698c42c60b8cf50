"""RFC 3161 timestamps on seals: an outside authority's word that a seal existed by a certain time."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from cachecliff.errors import CachecliffError, InputError
from cachecliff.receipts import ledger, store
from cachecliff.receipts.checks import Check
from cachecliff.receipts.history import History
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry, SealEntry, TimestampEntry
from cachecliff.records import Digest
from cachecliff.wording import counted

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

TIMEOUT_S = 30
MAX_RESPONSE_BYTES = 2**20
# How far the authority's clock may be ahead of the one that dated an attempt.
CLOCK_SLACK = timedelta(minutes=5)


def _elements(data: bytes) -> list[tuple[bytes, bytes]]:
    """The header and the content of each ASN.1 element in a row of them."""
    found, at = [], 0
    while at + 1 < len(data):
        start = at + 2 + (data[at + 1] - 128) * (long := data[at + 1] > 127)
        end = start + (int.from_bytes(data[at + 2 : start]) if long else data[at + 1])
        found.append((data[at:start], data[start:end]))
        at = end
    return found


def _in_der_order(data: bytes, depth: int = 0) -> bytes:
    """A response with the sets of its SignedData sorted, as the library demands and `openssl ts` does not.

    SignedData's members lie four levels down. No signature covers the order of its certificates.
    """
    parts = []
    for header, content in _elements(data):
        if depth == 4 and header[0] in (0x31, 0xA0, 0xA1):
            content = b"".join(sorted(map(b"".join, _elements(content))))
        elif depth < 4 and header[0] in (0x30, 0xA0):
            content = _in_der_order(content, depth + 1)
        parts.append(header + content)
    return whole if len(whole := b"".join(parts)) == len(data) else data


def _ask(url: str, sealed: bytes, digest: str) -> bytes:
    """Only the seal's digest and a nonce are sent."""
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    from rfc3161_client import HashAlgorithm, TimestampRequestBuilder, decode_timestamp_response

    query = TimestampRequestBuilder(sealed, HashAlgorithm.SHA256).build()
    try:
        request = Request(url, query.as_bytes(), {"Content-Type": "application/timestamp-query"})
        with urlopen(request, timeout=TIMEOUT_S) as reply:
            token: bytes = reply.read(MAX_RESPONSE_BYTES)
        response = decode_timestamp_response(_in_der_order(token))
        if response.status != 0:
            raise ValueError(f"it answered with status {response.status}")
        if (response.tst_info.message_imprint.message.hex(), response.tst_info.nonce) != (
            digest,
            query.nonce,
        ):
            raise ValueError("its answer is to another request")
    except (OSError, HTTPException, ValueError) as error:
        raise CachecliffError(
            f"{url} gave no timestamp for the seal {digest[:12]} ({error}), so its held-out step has not "
            "started. Run again, or change receipts.timestamp_url."
        ) from error
    return token


def stamp(run: StudyRun, test: str, digest: Digest, url: str) -> None:
    """Enter a token for a seal, unless it has one, or has been attempted and a token would come too late."""
    entries = ledger.read(run)
    if any(isinstance(entry, TimestampEntry | AttemptEntry) and entry.seal == digest for entry in entries):
        return
    token = _ask(url, store.get(run, digest), digest)
    with ledger.writing(run) as book:
        book.add(TimestampEntry(subject=test, seal=digest, token=store.put(run, token)))


def read_roots(paths: Sequence[Path]) -> "list[Certificate]":
    from cryptography.x509 import load_pem_x509_certificates

    roots = []
    for path in paths:
        try:
            roots += load_pem_x509_certificates(path.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{path}: no certificate in it. Give the authority's root in PEM form."
            ) from error
    return roots


def _attested_time(history: History, entry: TimestampEntry, roots: "list[Certificate]") -> datetime:
    """The library checks the certificates as of the token's own time, so a token outlives them."""
    from rfc3161_client import VerificationError, VerifierBuilder, decode_timestamp_response

    name = history.files.require(history.files.stored(entry.token), entry.token)
    try:
        response = decode_timestamp_response(_in_der_order(history.files.read(name)))
        VerifierBuilder(roots=roots).build().verify(response, bytes.fromhex(entry.seal))
    except (VerificationError, ValueError) as error:
        raise CachecliffError(
            f"{name}: not a timestamp on the seal of {entry.subject!r} from a root that you trust ({error})."
        ) from error
    return response.tst_info.gen_time


def check_timestamps(check: Check, history: History, roots: "list[Certificate]") -> None:
    """A seal needs a token if it is a test's current one or was ever used. One replaced unused does not."""
    seals = ledger.select(history.entries, SealEntry)
    current = {entry.subject: entry.seal for entry in seals}
    used = {entry.seal for entry in history.entries if entry.kind in ("attempt", "verdict")}
    wanted = {entry.seal: entry for entry in seals if entry.seal in used | set(current.values())}
    if not roots:
        stamped = wanted.keys() & {entry.seal for entry in ledger.select(history.entries, TimestampEntry)}
        check.unknown.append(
            f"Tokens are stored for {len(stamped)} of {counted(len(wanted), 'seal')}. --timestamp-root checks them."
            if stamped
            else "No seal has a timestamp, so the ledger shows order but not when a prediction was made."
        )
        return
    check.require(wanted, history.files.receipt("ledger"), "it holds no seal to timestamp")
    for digest, sealing in wanted.items():
        test = sealing.subject
        tokens = ledger.select(history.by_subject[test], TimestampEntry, seal=digest)
        if not tokens:
            check.failures.append(f"{history.place(sealing)}: the seal of {test!r} has no timestamp.")
            continue
        with check.reading(place := history.place(tokens[0])):
            attested = _attested_time(history, tokens[0], roots)
            for attempt in ledger.select(history.by_subject[test], AttemptEntry, seal=digest)[:1]:
                started = datetime.fromisoformat(attempt.time)
                in_time = tokens[0].index < attempt.index and attested <= started + CLOCK_SLACK
                check.require(in_time, place, f"the seal of {test!r} was timestamped after its attempt")
            check.notes.append(f"{test}: the seal {digest[:12]} existed by {attested.isoformat()}.")
    check.summary = (
        f"{counted(len(wanted), 'seal')}, each timestamped by a trusted authority before any attempt."
    )
