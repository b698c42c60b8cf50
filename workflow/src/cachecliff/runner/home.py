"""Where the workflow, the default config and the resources are: in the checkout, or inside the wheel."""

from functools import cache
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.files import json_bytes, sha256_bytes, sha256_file
from cachecliff.records import Digest

PACKAGE = Path(__file__).resolve().parents[1]
HOME = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[2]


def find_file(name: str, root: Path = Path()) -> Path:
    """A path from the config: in the study's folder if it is there, else the copy that ships with cachecliff."""
    for path in (root / Path(name).expanduser(), HOME / name):
        if path.exists():
            return path
    raise InputError(
        f"{name}: no such file. Paths in the config start from the study's folder, {root.resolve()}."
    )


@cache
def code_digest() -> Digest:
    """One digest of the library's source. The command line only parses and prints, so it is left out."""
    names = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.is_file())
    skipped = {"__pycache__", "bundled", "cli"}
    digests = {
        name.as_posix(): sha256_file(PACKAGE / name) for name in names if skipped.isdisjoint(name.parts)
    }
    return sha256_bytes(json_bytes(digests))
