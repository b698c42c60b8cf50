"""A read-only view of one run's files, in a folder or in a bundle. Nothing in it is trusted."""

import hashlib
import json
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import sha256_bytes
from cachecliff.receipts.layout import NAME_PATTERN, StudyRun, default_run, runs_in

MAX_FILES = 100_000
MAX_TOTAL_BYTES = 16 * 2**30
# For a file that is parsed rather than only hashed: the manifest, a ledger entry, a measurement.
MAX_DOCUMENT_BYTES = 64 * 2**20
_UNREADABLE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


def stays_inside(name: str) -> bool:
    """Whether a name is a plain relative path, which means the same to every program and leads nowhere else."""
    return {"", ".", ".."}.isdisjoint(name.split("/")) and not re.search(r"[\\\x00-\x1f\ud800-\udfff]", name)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated, so programs would disagree on what it says")
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


@dataclass
class Snapshot:
    """Names are relative to the study's folder. `root` is None for a bundle.

    Only the regular files in `sizes` are ever opened. `links` holds whatever else was found.
    """

    run: str
    root: Path | None
    opener: Callable[[str], IO[bytes]]
    sizes: dict[str, int] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    _digests: dict[str, str] = field(default_factory=dict)

    def result(self, name: str) -> str:
        return f"results/{self.run}/{name}"

    def receipt(self, name: str) -> str:
        return f"receipts/{self.run}/{name}"

    def stored(self, digest: str) -> str:
        return self.receipt(f"objects/sha256/{digest}")

    def under(self, folder: str) -> list[str]:
        return sorted(name for name in self.sizes if name.startswith(folder))

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if name not in self.sizes:
            raise CachecliffError(f"{name}: missing.")
        try:
            file = self.opener(name)
        except _UNREADABLE as error:
            raise CachecliffError(f"{name}: cannot be read ({error}).") from error
        with file:
            try:
                yield file
            except (EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise CachecliffError(f"{name}: cannot be read ({error}).") from error

    def sha256(self, name: str) -> str:
        if name not in self._digests:
            with self.open(name) as file:
                self._digests[name] = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        return self._digests[name]

    def read(self, name: str) -> bytes:
        if self.sizes.get(name, 0) > MAX_DOCUMENT_BYTES:
            raise CachecliffError(f"{name}: past the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a document.")
        with self.open(name) as file:
            data = file.read(self.sizes[name] + 1)
        # What is parsed, or signed, must be what was hashed.
        digest = sha256_bytes(data)
        if self._digests.setdefault(name, digest) != digest:
            raise CachecliffError(f"{name}: changed while it was being checked.")
        return data

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name), object_pairs_hook=_unique_keys, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            raise CachecliffError(f"{name}: not valid JSON: {error}.") from error

    def require(self, name: str, digest: str) -> str:
        """The name again, once its bytes are known to have this digest."""
        if (found := self.sha256(name)) != digest:
            raise CachecliffError(f"{name}: altered. Its SHA-256 is {found[:12]}, not {digest[:12]}.")
        return name


def _refuse_past_limits(place: Path, files: int, total_bytes: int) -> None:
    if files > MAX_FILES or total_bytes > MAX_TOTAL_BYTES:
        raise CachecliffError(
            f"{place}: past the limit of {MAX_FILES:,} files and {MAX_TOTAL_BYTES >> 30} GiB for a run."
        )


def _in_folder(run: StudyRun) -> Snapshot:
    paths: dict[str, Path] = {}
    found = Snapshot(run.name, run.root, lambda name: paths[name].open("rb"))
    results, receipts = f"results/{run.name}", f"receipts/{run.name}"
    places = {results: run.results, receipts: run.receipts}
    if run.incoming_receipts.is_dir() and not run.incoming_receipts.is_symlink():
        # A kill came while a finished run was being swapped in. It is whole, though not all in its place.
        tops = [*filter(Path.is_dir, run.receipts.glob("*")), *run.incoming_receipts.iterdir()]
        places = {f"{receipts}/{path.name}": path for path in tops}
        places[results] = run.incoming_results if run.incoming_results.exists() else run.results
    if not (waiting := [(name, path) for name, path in places.items() if os.path.lexists(path)]):
        others = runs_in(run.root)
        way_out = f"Give --name {' or --name '.join(others)}." if others else "Check --dir and --name."
        raise InputError(f"{run.root.resolve()} holds no run named {run.name!r}. {way_out}")
    while waiting:
        name, path = waiting.pop()
        if stat.S_ISDIR((status := path.lstat()).st_mode):
            waiting += [(f"{name}/{child.name}", child) for child in path.iterdir()]
        elif stat.S_ISREG(status.st_mode):
            found.sizes[name], paths[name] = status.st_size, path
        else:
            found.links.append(name)
        _refuse_past_limits(run.root, len(found.sizes) + len(waiting), 0)
    _refuse_past_limits(run.root, 0, sum(found.sizes.values()))
    return found


def _in_bundle(path: Path, archive: zipfile.ZipFile, name: str | None) -> Snapshot:
    members = archive.infolist()
    _refuse_past_limits(path, len(members), sum(member.file_size for member in members))
    sizes: dict[str, int] = {}
    for member in members:
        fault = None
        if not stays_inside(member.orig_filename.removesuffix("/")):
            fault = "leaves the bundle's folder"
        elif stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            fault = "is a link or a special file"
        elif member.filename in sizes:
            fault = "is in it twice"
        elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # The other methods unpack without a bound on memory.
            fault = "is neither stored nor deflated"
        if fault:
            raise CachecliffError(f"{path}: refused, because {member.orig_filename!r} {fault}.")
        if not member.is_dir():
            sizes[member.filename] = member.file_size
    runs = {found[1] for one in sizes if (found := re.match(f"(?:results|receipts)/({NAME_PATTERN})/", one))}
    if len(runs) != 1:
        raise CachecliffError(f"{path}: a bundle holds one run, and this holds {len(runs)}.")
    if name and name not in runs:
        raise InputError(f"{path} holds the run {runs.pop()!r}, not {name!r}. Leave out --name.")
    return Snapshot(runs.pop(), None, archive.open, sizes)


@contextmanager
def opened(place: Path, name: str | None = None) -> Iterator[Snapshot]:
    """`place` is a study's folder or a bundle."""
    if not place.is_file():
        yield _in_folder(StudyRun(place, name or default_run(place)))
        return
    try:
        archive = zipfile.ZipFile(place)
    except _UNREADABLE as error:
        raise CachecliffError(f"{place}: not a readable bundle ({error}).") from error
    with archive:
        yield _in_bundle(place, archive, name)
