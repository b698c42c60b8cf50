"""The write-once store: each object is a file named by its SHA-256."""

import json
import re
from pathlib import Path
from typing import Any

from cachecliff.errors import CachecliffError
from cachecliff.files import sha256_bytes, write_whole
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import Digest


def path_of(run: StudyRun, digest: str) -> Path:
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise CachecliffError(f"{digest!r} is not a SHA-256 digest.")
    return run.objects / digest


def digests(run: StudyRun) -> tuple[Digest, ...]:
    return tuple(sorted(Digest(path.name) for path in run.objects.glob("[0-9a-f]" * 64)))


def put(run: StudyRun, data: bytes) -> Digest:
    digest = sha256_bytes(data)
    if path_of(run, digest).exists():
        get(run, digest)
    else:
        write_whole(path_of(run, digest), data)
    return digest


def get(run: StudyRun, digest: str) -> bytes:
    path = path_of(run, digest)
    if not path.is_file():
        raise CachecliffError(
            f"{path}: this stored object is missing. Restore it from a copy of the receipts."
        )
    data = path.read_bytes()
    if sha256_bytes(data) != digest:
        raise CachecliffError(
            f"{path}: this stored object was altered. Restore it from a copy of the receipts."
        )
    return data


def get_json(run: StudyRun, digest: str) -> Any:
    return json.loads(get(run, digest))
