"""Digests, stable JSON and writes that are whole or absent. Standard library only."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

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
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False, default=asdict) + "\n").encode()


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
