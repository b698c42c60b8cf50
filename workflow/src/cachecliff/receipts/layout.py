"""Where a named run keeps its files."""

import re
from dataclasses import dataclass
from pathlib import Path

from cachecliff.errors import InputError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
PUBLISHED = "published"


@dataclass(frozen=True)
class StudyRun:
    root: Path
    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_PATTERN, self.name):
            raise InputError(
                f"{self.name!r} cannot name a run. Use up to 64 letters, digits, '-', '_' and '.'."
            )

    @property
    def results(self) -> Path:
        return self.root / "results" / self.name

    @property
    def receipts(self) -> Path:
        return self.root / "receipts" / self.name

    @property
    def manifest(self) -> Path:
        return self.receipts / "manifest.json"

    @property
    def ledger(self) -> Path:
        return self.receipts / "ledger"

    @property
    def objects(self) -> Path:
        return self.receipts / "objects" / "sha256"

    @property
    def logs(self) -> Path:
        return self.root / "logs" / self.name

    @property
    def work(self) -> Path:
        """Locks, step records, job folders and staged outputs. Nothing here is evidence."""
        return self.root / "work" / self.name

    @property
    def staged(self) -> "StudyRun":
        """Where steps write, so that a failed run leaves the earlier results as they were."""
        return StudyRun(self.work, self.name)
