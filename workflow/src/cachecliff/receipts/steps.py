"""What a step read and wrote, recorded at the time it wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cachecliff.records import Digest, Json

# How a second run's copy of a file may differ: not at all, in fitted floats, or with the machine.
Mark = Literal["exact", "tolerance", "machine"]
MARKS: tuple[Mark, ...] = ("exact", "tolerance", "machine")

# result: another step's output. project: a small file in the study's folder. package: one that came with
# cachecliff. outside: one from elsewhere. trace: a request log, which alone is never copied into the store.
Origin = Literal["result", "project", "package", "outside", "trace"]


@dataclass(frozen=True)
class StepInput:
    """A result's name is relative to `results/<run>/`. No name holds a path outside the study's folder."""

    argument: str
    name: str
    sha256: Digest
    origin: Origin
    unread: bool = False
    """It lay among the logs, and its reader found that it is none."""

    @property
    def is_stored(self) -> bool:
        return self.origin not in ("result", "trace")


@dataclass(frozen=True)
class StepOutput:
    argument: str
    name: str
    sha256: Digest
    mark: Mark


@dataclass(frozen=True)
class StepRecord:
    """`lists` names the arguments that are lists of files. A `stateful` step reads or extends the ledger."""

    function: str
    parameters: Json
    code_sha256: Digest
    stateful: bool
    lists: tuple[str, ...]
    inputs: tuple[StepInput, ...]
    outputs: tuple[StepOutput, ...]


def parsed_logs(result: object) -> Iterator[tuple[str, Digest]]:
    """The name and digest of each log that a JSON result was computed from, as its reader hashed it."""
    if isinstance(result, dict) and result.keys() >= {"name", "sha256", "requests"}:
        yield result["name"], result["sha256"]
    elif isinstance(result, dict | list):
        for child in result.values() if isinstance(result, dict) else result:
            yield from parsed_logs(child)
