"""Digests, stable JSON, whole writes, and the guard on outputs that a user names. Standard library only."""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from cachecliff.errors import InputError
from cachecliff.records import Digest, decode

PARTIAL_SUFFIX = ".partial"
_Record = TypeVar("_Record")


def sha256_bytes(data: bytes) -> Digest:
    return Digest(hashlib.sha256(data).hexdigest())


def sha256_file(path: Path) -> Digest:
    with path.open("rb") as file:
        return Digest(hashlib.file_digest(file, "sha256").hexdigest())


def six_digits(value: float) -> float:
    """Round a fitted value, whose last digits differ between machines, before it is written or drawn."""
    return float(f"{value:.6g}")


def json_bytes(value: Any) -> bytes:
    """Equal values give equal bytes. Dataclasses become objects; NaN and infinity are refused."""
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False, default=asdict)
    # A file name that is no UTF-8 holds lone surrogates, whose escapes are valid JSON.
    return f"{text}\n".encode(errors="backslashreplace")


def rounded_json_bytes(value: Any) -> bytes:
    """For a result that holds fitted or simulated floats."""
    return json_bytes(json.loads(json_bytes(value), parse_float=lambda text: six_digits(float(text))))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error


def read_as(record: type[_Record], path: Path) -> _Record:
    return decode(record, read_json(path), path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


@dataclass(frozen=True)
class OutputKind:
    title: str
    start: bytes | None
    """A pattern for the first bytes of such an output. None where a user's own file could look the same."""
    is_log: bool = False
    """Whether a command that is given its folder would read it."""

    def wrote(self, path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(1 << 16)
        return not head or bool(self.start and re.match(self.start, head, re.DOTALL))


def json_kind(name: str) -> OutputKind:
    """A JSON document that begins with `"format": "cachecliff.NAME"`."""
    return OutputKind(name, rb'\{\s*"format":\s*"cachecliff\.%b"' % name.encode())


PAGE = OutputKind("page", "<!doctype html>.*? · cachecliff</title>".encode())
REQUEST_TIMES = OutputKind(
    "table of requests' times", rb"request,[\w,]*arrival_s,first_token_s,", is_log=True
)
CONVERTED_TRACE = OutputKind("converted trace", rb"PK\x03\x04.{26}header\.npy", is_log=True)
EXPORTED_LOG = OutputKind("exported log", None, is_log=True)
BUNDLE = OutputKind("bundle", rb'PK\x03\x04.{26}ro-crate-metadata\.json.*?"urn:cachecliff:bundle:')
CALIBRATION = json_kind("calibration")
MEASUREMENT = json_kind("measurement")


@dataclass(frozen=True)
class Output:
    """A place that `claim_output` has cleared. A failure before the end leaves the earlier file as it was."""

    path: Path
    kind: OutputKind
    force: bool

    def write(self, data: bytes) -> None:
        with self.writing() as partial:
            partial.write_bytes(data)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an ordinary file to fill, whose bytes become the output if the block finishes."""
        target, old = Path(os.path.realpath(self.path)), self.path.stat() if self.path.exists() else None
        if old is None or _can_be_swapped(target, old):
            with replacing(target) as partial:
                if old:
                    partial.touch(0o600)
                yield partial
                self._refuse_loss()  # Something may have come here during the work.
                if old:
                    with suppress(PermissionError):
                        os.chown(partial, -1, old.st_gid)
                    partial.chmod(stat.S_IMODE(old.st_mode))
            return
        with tempfile.NamedTemporaryFile() as spool:
            yield Path(spool.name)
            self._refuse_loss()
            stream = _own_stream(old)
            with os.fdopen(os.dup(stream), "wb") if stream else self.path.open("wb") as file:
                shutil.copyfileobj(spool, file)

    def _refuse_loss(self) -> None:
        if self.force or not self.path.is_file() or _own_stream(self.path.stat()):
            return
        if not self.path.stat().st_mode & 0o222:
            raise InputError(f"{self.path}: is read-only. Name another file, or replace it with --force.")
        if not self.kind.wrote(self.path):
            why = f"is no {self.kind.title} that cachecliff wrote" if self.kind.start else "may be your own"
            raise InputError(f"{self.path}: exists and {why}. Name a new file, or replace it with --force.")


@overload
def claim_output(path: Path, kind: OutputKind, inputs: Iterable[object], force: bool) -> Output: ...
@overload
def claim_output(path: None, kind: OutputKind, inputs: Iterable[object], force: bool) -> None: ...
def claim_output(path: Path | None, kind: OutputKind, inputs: Iterable[object], force: bool) -> Output | None:
    """Clear a place for an output that the user named. Call it before the long work starts.

    The output may replace an empty file or an earlier output of its kind, and with `force` any file but an input.
    `inputs` are files, folders and `-`. Any that names no file, such as None or a preset, is passed over.
    """
    if path is None:
        return None
    if path == Path("-"):
        raise InputError("this cannot go to standard output. Name a file to write.")
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Name a file to write.")
    if path.is_file() and any(_holds(Path(one), path, kind) for one in inputs if isinstance(one, str | Path)):
        raise InputError(f"{path}: is also an input. Write to another file.")
    output, target = Output(path, kind, force), Path(os.path.realpath(path))
    output._refuse_loss()
    if not (path.exists() and os.access(path, os.W_OK)):
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{path}: {folder} is not a folder that can be written to. Name another place.")
        if path.exists() and not _can_be_swapped(target, path.stat()):
            raise InputError(f"{path}: you may not write to it. Name another file.")
    return output


def _holds(source: Path, output: Path, kind: OutputKind) -> bool:
    if source == Path("-"):
        return _is_open_as(0, output.stat())
    if source.is_dir() and not kind.is_log and kind.wrote(output):
        return False  # An earlier page among the logs is not read as one.
    files = source.rglob("*") if source.is_dir() else [source]
    return any(file.exists() and output.samefile(file) for file in files)


def _is_open_as(descriptor: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file)
    except OSError:
        return False


def _own_stream(file: os.stat_result) -> int | None:
    """Standard output or error, if that is this file, as with /dev/stdout."""
    return next((descriptor for descriptor in (1, 2) if _is_open_as(descriptor, file)), None)


def _can_be_swapped(target: Path, old: os.stat_result) -> bool:
    """Whether a new file could take its place unnoticed: not so for a pipe, a hard link or another's file."""
    is_plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1 and old.st_uid == os.geteuid()
    return is_plain and not _own_stream(old) and os.access(target.parent, os.W_OK)
