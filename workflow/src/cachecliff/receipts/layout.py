"""Where a named run keeps its files."""

import re
from dataclasses import dataclass
from pathlib import Path

from cachecliff.errors import InputError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
PUBLISHED, LOCAL = "published", "local"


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
    def incoming_results(self) -> Path:
        return self.results.with_name(f".{self.name}.incoming")

    @property
    def incoming_receipts(self) -> Path:
        """A finished run's manifest and sums. While this folder exists, they and its results are the run."""
        return self.receipts.with_name(f".{self.name}.incoming")

    @property
    def logs(self) -> Path:
        return self.root / "logs" / self.name

    @property
    def work(self) -> Path:
        """Locks, step records, job folders and staged outputs. Nothing here is evidence."""
        return self.root / "work" / self.name

    @property
    def shards(self) -> Path:
        return self.work / "shards"

    @property
    def staged(self) -> "StudyRun":
        """Where steps write, so that a failed run leaves the earlier results as they were."""
        return StudyRun(self.work, self.name)


def runs_in(root: Path) -> list[str]:
    """The names of the finished runs in a study's folder."""
    folders = (path.parent.name for path in root.glob("receipts/*/manifest.json"))
    names = {re.sub(r"^\.(.+)\.incoming$", r"\1", name) for name in folders}
    return sorted(name for name in names if re.fullmatch(NAME_PATTERN, name))


def default_run(root: Path) -> str:
    """The run that a check means when it names none: `published`, else `local`, else the only one."""
    names = runs_in(root)
    usual = [name for name in (PUBLISHED, LOCAL) if name in names]
    return usual[0] if usual else names[0] if len(names) == 1 else PUBLISHED
