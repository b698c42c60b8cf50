"""Find the files of a log, and open each as plain bytes while taking its digest."""

import gzip
import hashlib
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import IO, Any

import numpy as np

from cachecliff.errors import InputError

STANDARD_INPUT = Path("-")
LOG_SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".csv", ".tsv", ".parquet", ".cctrace", ".gz", ".zst"}
HEAD_BYTES = 1 << 16
MAX_WHOLE_BYTES = 4 << 30


def list_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, a folder's in name order, and those in a folder that are no log."""
    logs: list[Path] = []
    strays: list[Path] = []
    for path in paths:
        if not path.is_dir():
            if path != STANDARD_INPUT and not path.exists():
                raise InputError(f"{path}: no such file or folder.")
            logs.append(path)
            continue
        before = len(logs)
        for file in sorted(path.rglob("*")):
            if file.is_dir() or any(part.startswith(".") for part in file.relative_to(path).parts):
                continue
            # Any suffix counts, because rotation adds its own: lookups.jsonl.1.
            is_log = LOG_SUFFIXES.intersection(map(str.lower, file.suffixes)) and file.stat().st_size
            (logs if is_log else strays).append(file)
        if len(logs) == before:
            raise InputError(f"{path}: no log in this folder. Looked for {', '.join(sorted(LOG_SUFFIXES))}.")
    if not logs:
        raise InputError("no log was named.")
    return logs, strays


class Counting(io.RawIOBase):
    """Gives `head`, which was already taken from `file`, and then the rest. `digest` sees all that passes."""

    def __init__(self, file: Any, head: bytes, digest: Any = None) -> None:
        self._file, self._head, self._digest = file, io.BytesIO(head), digest
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._head.readinto(buffer) or self._file.readinto(buffer)
        self.bytes_read += size
        if self._digest:
            self._digest.update(memoryview(buffer)[:size])
        return size


def _sha256_of_start(path: Path, size: int, stop: Event) -> str:
    digest, buffer = hashlib.sha256(), np.empty(min(size, 1 << 24), np.uint8).data
    with path.open("rb", buffering=0) as file:
        while not stop.is_set() and (got := file.readinto(buffer[:size])):
            digest.update(buffer[:got])
            size -= got
    return digest.hexdigest()


@contextmanager
def _stored_bytes(path: Path) -> Iterator[tuple[bytes, Counting, Callable[[], str]]]:
    """The first bytes, all the bytes, and a function for the digest of those that were read."""
    is_input = path == STANDARD_INPUT
    with (
        nullcontext(sys.stdin.buffer) if is_input else path.open("rb") as file,
        ThreadPoolExecutor(1) as other,
    ):
        head = file.read(HEAD_BYTES)
        if is_input or not path.is_file():
            digest = hashlib.sha256()
            yield head, Counting(file, head, digest), digest.hexdigest
            return
        # Hashing takes longer than parsing, so a file is hashed alongside. A live log may grow meanwhile.
        stored, size, stop = Counting(file, head), path.stat().st_size, Event()
        early = other.submit(_sha256_of_start, path, size, stop)

        def sha256() -> str:
            return (
                early.result()
                if stored.bytes_read == size
                else _sha256_of_start(path, stored.bytes_read, stop)
            )

        try:
            yield head, stored, sha256
        finally:
            stop.set()


@dataclass(frozen=True)
class Stream:
    """`data` gives the uncompressed bytes from the start, and `head` is a copy of the first of them."""

    name: str
    head: bytes
    data: IO[bytes]
    stored: Counting
    sha256: Callable[[], str]

    def whole(self) -> bytes:
        parts = io.BytesIO()
        while part := self.data.read(1 << 24):
            if parts.write(part) and parts.tell() > MAX_WHOLE_BYTES:
                raise InputError(
                    f"{self.name}: over 4 GiB in one piece. Split it, or write it as JSON Lines."
                )
        return parts.getvalue()


@contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    name = "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")
    with _stored_bytes(path) as (head, stored, sha256):
        data: Any = io.BufferedReader(stored)
        packed = data
        if head.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=packed)
        elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
            import pyarrow

            data = pyarrow.CompressedInputStream(packed, "zstd")
        try:
            if data is not packed:
                head = data.read(HEAD_BYTES)
                data = io.BufferedReader(Counting(data, head))
            yield Stream(name, head, data, stored, sha256)
        except (EOFError, zlib.error, OSError) as error:
            if data is packed or getattr(error, "errno", None):
                raise
            raise InputError(f"{name}: the compressed data is cut off or damaged. Copy it again.") from error
