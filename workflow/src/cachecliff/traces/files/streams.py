"""Find the files of a log, and open each as plain bytes while taking its digest."""

import codecs
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from cachecliff.decoding import MAX_LINE_BYTES, ZIP_MAGIC, encoding_of, uncompressed
from cachecliff.errors import InputError
from cachecliff.traces.files.table import NotALogError

STANDARD_INPUT = Path("-")
PARQUET_MAGIC = b"PAR1"
COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz")
HEAD_BYTES = 1 << 16
# Rotation adds to a name: lookups.jsonl.1, access.log-20250106.
_LOG_NAME = re.compile(
    r"\.(jsonl?|ndjson|log|csv|tsv|parquet|xlsx|cctrace|gz|zst|bz2|xz)(?![a-z])", re.IGNORECASE
)
# Up to a space, comma or line end that starts a character in each of the encodings.
_WHOLE_CHARACTERS = re.compile(rb"(?:....)+(?=\0{0,3}[ ,\n])", re.DOTALL)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """A folder gives all that is not hidden, in name order. Only a file's content can show that it is no log."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            if path != STANDARD_INPUT and not path.exists():
                raise InputError(f"{path}: no such file or folder.")
            files.append(path)
            continue
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not inside:
            raise InputError(f"{path}: no log in this folder.")
        files += inside
    if not files:
        raise InputError("no log was named.")
    return files


def is_named_like_a_log(path: Path) -> bool:
    return bool(_LOG_NAME.search(path.name))


def short_names(files: Sequence[Path]) -> dict[Path, str]:
    """Relative to the files' common folder. Where that folder lies is the user's own business."""
    whole = {file: os.path.normpath(file.absolute()) for file in files if file != STANDARD_INPUT}
    common = os.path.commonpath(list(map(os.path.dirname, whole.values())) or ["."])
    names = {file: _shown(os.path.relpath(path, common)) for file, path in whole.items()}
    return names | {STANDARD_INPUT: "standard input"}


def _shown(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="replace")


class _Bytes(io.RawIOBase):
    """Gives `head`, which was already taken from `file`, and then the rest. `digest` sees all that passes."""

    def __init__(self, file: Any, head: bytes = b"", digest: Any = None) -> None:
        self._file, self._head, self._digest = file, io.BytesIO(head), digest
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._head.readinto(buffer) or self._file.readinto(buffer)
        if not size:
            self._file = self._head  # A live log ends where it was first seen to end.
        self.bytes_read += size
        if self._digest:
            self._digest.update(memoryview(buffer)[:size])
        return size


class _AsUtf8:
    def __init__(self, file: IO[bytes], encoding: str, name: str) -> None:
        self._file, self._name, self._ready = file, name, io.BytesIO()
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def readinto(self, buffer: Any) -> int:
        while not (size := self._ready.readinto(buffer)) and (more := self._file.read(1 << 20)):
            try:
                self._ready = io.BytesIO(self._decoder.decode(more).encode())
            except UnicodeError:
                raise InputError(f"{self._name}: changes its encoding partway. Save it as UTF-8.") from None
        return size


@dataclass(eq=False, repr=False)
class Stream:
    """`data` gives a file's content from the start, with text as UTF-8, and `head` is a copy of its first bytes."""

    name: str
    head: bytes
    data: IO[bytes]
    # For a format that is not read in order. It takes the place of `data`.
    seekable: Callable[[], IO[bytes]]
    stored_bytes_read: Callable[[], int]
    sha256: Callable[[], str]
    # What its reader had to assume, and the place of a last row that was half written.
    notes: list[str] = field(default_factory=list)
    cut_row: str = ""
    # For progress, where the bytes that were read in order do not show it.
    share_read: float = 0.0

    def text(self) -> IO[str]:
        """Only ASCII matters in most cells, and stray bytes in a label still tell one label from another."""
        return io.TextIOWrapper(self.data, "utf-8-sig", "surrogateescape", newline="")

    def lines(self) -> Iterator[str]:
        for line in iter(partial(self.text().readline, MAX_LINE_BYTES), ""):
            if len(line) == MAX_LINE_BYTES:
                raise self.line_too_long()
            yield line

    def line_too_long(self) -> InputError:
        return InputError(f"{self.name}: has a line of over 256 MiB. Write one request a line.")


@contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    """The file is opened once, so its digest is that of the bytes that were parsed, even if it is rotated."""
    name = "standard input" if path == STANDARD_INPUT else _shown(path)
    with ExitStack() as stack:
        file = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        digest, opened, is_sought = hashlib.sha256(), _version(file, path), False
        stored = _Bytes(file, digest=digest)
        packed = io.BufferedReader(stored)
        content = stack.enter_context(uncompressed(packed, name))
        head, notes = content.read(HEAD_BYTES), []
        data = io.BufferedReader(_Bytes(content, head))
        if not head.startswith((PARQUET_MAGIC, ZIP_MAGIC)):
            sample = _WHOLE_CHARACTERS.match(head) if head[1 << 10 :] else None
            try:
                encoding = encoding_of(sample[0] if sample else head, name)
            except InputError as error:
                raise NotALogError(str(error)) from None
            if encoding != "utf_8":
                notes.append(f"The text was read as {encoding.replace('_', '-')}.")
                recoded = io.BufferedReader(_Bytes(_AsUtf8(data, encoding, name)))
                head = recoded.read(HEAD_BYTES)
                data = io.BufferedReader(_Bytes(recoded, head))

        def seekable() -> IO[bytes]:
            nonlocal is_sought
            if is_sought := opened is not None and content is packed:
                return file
            shutil.copyfileobj(data, copy := stack.enter_context(tempfile.TemporaryFile()))
            return copy

        def sha256() -> str:
            if is_sought:
                file.seek(stored.bytes_read)
            while stored.read(1 << 20):
                pass
            if is_sought and _version(file, path) != opened:
                raise InputError(f"{name}: changed while it was being read. Read a copy of it.")
            return digest.hexdigest()

        yield Stream(name, head, data, seekable, lambda: stored.bytes_read, sha256, notes)


def _version(file: IO[bytes], path: Path) -> tuple[int, int] | None:
    """None for a pipe."""
    if path == STANDARD_INPUT or not file.seekable():
        return None
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
