"""The folder that `probe --all` fills: a measurement for each seal, and a note of each attempt that gave none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.probe.protocol import Sealed, read_document
from cachecliff.records import Digest, Document, RecordError, decode

FAILED = "failed"


@dataclass(frozen=True)
class Failure(Document):
    """Written before an attempt starts and removed when it succeeds, so that a kill leaves one too."""

    KIND = "probe-failure"
    test: str
    seal: Digest
    started: str
    error: str


@dataclass(frozen=True)
class Folder:
    """`measured` has each seal's file, which `read_measurement` has yet to check. Failures are oldest first."""

    measured: Mapping[str, Path]
    failed: tuple[Failure, ...]


def file_stem(seal: Sealed) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', seal.test)[:80]}.{seal.digest[:12]}"


def json_files(folder: Path, pattern: str = "*.json") -> list[Path]:
    """Hidden files are left out: a copy made on a Mac has a `._` twin of each file."""
    return sorted(path for path in folder.glob(pattern) if path.is_file() and not path.name.startswith("."))


def read_folder(folder: Path) -> Folder:
    """Files are known by what they hold, so they may be renamed, and other JSON may lie among them."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that `cachecliff probe --all` wrote.")
    measured: dict[str, tuple[Path, object]] = {}
    for path in json_files(folder):
        found, _ = read_document(path)
        if isinstance(found, dict) and found.get("format") == "cachecliff.measurement" and found.get("seal"):
            first, held = measured.setdefault(str(found["seal"]), (path, found))
            if held != found:
                raise InputError(
                    f"{first} and {path} are two measurements under one seal. Keep the first made."
                )
    try:
        failed = [decode(Failure, read_document(path)[0], path) for path in json_files(folder / FAILED)]
    except RecordError as error:
        raise InputError(str(error)) from None
    return Folder(
        {seal: path for seal, (path, _) in measured.items()},
        tuple(sorted(failed, key=lambda one: one.started)),
    )
