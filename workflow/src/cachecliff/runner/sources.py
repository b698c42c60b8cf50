"""Find a pinned public trace: in the user's cache, then in a mirror folder, then at its URL. Also `fetch`."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from cachecliff.documents import read_yaml
from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import replacing, sha256_file, write_whole
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.runner.home import HOME

DOWNLOAD_TIMEOUT_S = 10
EXAMPLE, EXAMPLE_LOG = "example", "resources/examples/chat.jsonl"


class UnavailableError(CachecliffError):
    """A source is in no cache or mirror, and could not be downloaded."""


@dataclass(frozen=True)
class Pin:
    url: str
    sha256: str
    bytes: int
    # Its usual place in a mirror. A file there with another hash is an error rather than a stranger.
    mirror_path: str

    @property
    def cached(self) -> Path:
        cache = Path(os.environ.get("CACHECLIFF_CACHE") or user_cache_path("cachecliff")).absolute()
        # Readers order files by name, so the name is kept.
        return cache / "sha256" / self.sha256 / PurePosixPath(self.mirror_path).name


def read_pins(path: Path) -> dict[str, list[Pin]]:
    try:
        return {name: [Pin(**file) for file in source["files"]] for name, source in read_yaml(path).items()}
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path}: each source needs `files`, each with url, sha256, bytes and mirror_path."
        ) from error


def mirror_folders(configured: Sequence[str]) -> list[Path]:
    names = [*configured, *os.environ.get("CACHECLIFF_MIRROR", "").split(os.pathsep)]
    return [Path(name).expanduser() for name in names if name]


def _check(path: Path, pin: Pin, shown: object) -> None:
    if (found := sha256_file(path)) != pin.sha256:
        raise InputError(
            f"{shown}: wrong hash. Its SHA-256 is {found}, but {pin.mirror_path} is pinned to {pin.sha256}. "
            "Remove that copy or replace it with the pinned file."
        )


def _in_mirrors(pin: Pin, mirrors: Sequence[Path]) -> Path | None:
    for mirror in mirrors:
        for path in mirror.rglob("*"):
            if path.is_file() and path.stat().st_size == pin.bytes and sha256_file(path) == pin.sha256:
                return path
    for mirror in mirrors:
        for path in (mirror / pin.mirror_path, mirror / pin.cached.name):
            if path.is_file():
                _check(path, pin, path)
    return None


def _download(pin: Pin, destination: Path) -> None:
    from pooch import HTTPDownloader

    try:
        HTTPDownloader(timeout=DOWNLOAD_TIMEOUT_S)(pin.url, str(destination), None)
    except OSError as error:
        raise UnavailableError(
            f"{urlsplit(pin.url).hostname} did not serve it ({type(error).__name__})"
        ) from error


def locate(pin: Pin, mirrors: Sequence[Path], download: bool) -> Path:
    """The checked copy in the user's cache."""
    if pin.cached.exists():
        _check(pin.cached, pin, pin.cached)
        return pin.cached
    mirrored = _in_mirrors(pin, mirrors)
    if not mirrored and not download:
        raise UnavailableError("it is in no mirror, and downloads are off")
    with replacing(pin.cached) as partial:
        if mirrored:
            shutil.copyfile(mirrored, partial)
        else:
            _download(pin, partial)
        _check(partial, pin, mirrored or pin.url)
    return pin.cached


def how_to_supply(name: str, pins: Sequence[Pin]) -> str:
    more = f" and the {len(pins) - 1} other files of it in resources/sources.yaml" if len(pins) > 1 else ""
    return f"To supply {name}, save {pins[0].url}{more} in a folder, name it in CACHECLIFF_MIRROR, and run again."


def supply(
    name: str, pins: Sequence[Pin], mirrors: Sequence[Path], download: bool, strict: bool
) -> list[Path]:
    """All the files of a source, or none."""
    try:
        return [locate(pin, mirrors, download) for pin in pins]
    except UnavailableError as error:
        if strict:
            message = f"a strict run needs the source {name!r}, but {error}. {how_to_supply(name, pins)}"
            raise UnavailableError(message) from error
        return []


def save_log(name: str, folder: Path) -> Path:
    """Copy the example or a public log into `folder / name`. A file there with other bytes is never replaced."""
    if name == EXAMPLE:
        _copy_shipped({folder / name / Path(EXAMPLE_LOG).name: HOME / EXAMPLE_LOG})
        return folder / name
    pins = read_pins(HOME / "resources" / "sources.yaml")
    if name not in pins:
        raise unknown_name("log", name, [*pins, EXAMPLE, PUBLISHED])
    for pin in pins[name]:
        if (copy := folder / name / pin.cached.name).exists():
            _check(copy, pin, copy)
            continue
        try:
            write_whole(copy, locate(pin, mirror_folders([]), download=True).read_bytes())
        except UnavailableError as error:
            raise UnavailableError(f"{error}. {how_to_supply(name, pins[name])}") from error
    return folder / name


def save_published(folder: Path) -> StudyRun:
    """Copy the published run into a folder, as a clone has it."""
    run = StudyRun(HOME, PUBLISHED)
    files = [path for part in (run.results, run.receipts) for path in part.rglob("*") if path.is_file()]
    if (folder / "resources").is_dir():
        # `verify` then looks there for what the run read.
        read = (file for step in read_manifest(run).steps for file in step.inputs)
        files += [HOME / file.name for file in read if file.origin == "project"]
    _copy_shipped({folder / path.relative_to(HOME): path for path in files})
    return StudyRun(folder, PUBLISHED)


def _copy_shipped(originals: dict[Path, Path]) -> None:
    """`originals` has the file for each copy. Nothing is written if another file is in the place of any."""
    for copy, original in originals.items():
        if os.path.lexists(copy) and copy.read_bytes() != original.read_bytes():
            raise InputError(
                f"{copy}: exists, and is not the file that comes with this cachecliff. "
                "Move it, or name another folder with -o."
            )
    for copy, original in originals.items():
        if not copy.exists():
            write_whole(copy, original.read_bytes())
