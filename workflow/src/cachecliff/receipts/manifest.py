"""The manifest, an in-toto Statement v1 with a record of each step, and the lists that `sha256sum -c` reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from cachecliff.errors import CachecliffError
from cachecliff.files import read_as
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.snapshot import Snapshot, stays_inside
from cachecliff.records import Digest, Document, Json, always, decode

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


# The files at the top of `receipts/<run>/`. OWN_SUMS covers the manifest and its signature.
MANIFEST = "manifest.json"
SIGNATURE = "manifest.json.sig"
OWN_SUMS = "manifest.sha256"
RESULT_SUMS = "SHA256SUMS"


@dataclass(frozen=True, kw_only=True)
class Environment:
    time: str
    code_sha256: Digest
    git_revision: str | None = always(None)
    git_dirty: bool | None = always(None)
    study_config_sha256: Digest | None = always(None)
    packages: Mapping[str, str]


@dataclass(frozen=True)
class LedgerHead:
    entries: int
    head: Digest | None


@dataclass(frozen=True)
class Predicate(Document):
    """`objects` is the whole store, so that the loss of one that nothing else names is seen too."""

    KIND = "manifest"
    run: str
    config: Digest
    environment: Environment
    ledger: LedgerHead
    objects: tuple[Digest, ...]
    steps: tuple[StepRecord, ...]


@dataclass(frozen=True)
class DigestSet:
    sha256: Digest


@dataclass(frozen=True)
class Subject:
    name: str
    digest: DigestSet
    annotations: Mapping[str, Mark] | None = None


@dataclass(frozen=True)
class Manifest:
    _type: Literal["https://in-toto.io/Statement/v1"]
    subject: tuple[Subject, ...]
    predicateType: Literal["urn:cachecliff:run:v1"]
    predicate: Predicate

    @classmethod
    def of(cls, predicate: Predicate) -> "Manifest":
        outputs = sorted((file for step in predicate.steps for file in step.outputs), key=lambda f: f.name)
        subject = tuple(
            Subject(f"results/{predicate.run}/{file.name}", DigestSet(file.sha256), {"mark": file.mark})
            for file in outputs
        )
        return cls("https://in-toto.io/Statement/v1", subject, "urn:cachecliff:run:v1", predicate)

    @property
    def steps(self) -> tuple[StepRecord, ...]:
        return self.predicate.steps

    @property
    def ledger_entries(self) -> int:
        return self.predicate.ledger.entries

    @cached_property
    def subjects(self) -> dict[str, Digest]:
        return {subject.name: subject.digest.sha256 for subject in self.subject}

    @cached_property
    def makers(self) -> dict[str, StepRecord]:
        """Each result's step, by the result's name."""
        return {file.name: step for step in self.steps for file in step.outputs}

    def lineage(self, result: str) -> list[StepRecord]:
        """The step that wrote a result, then every step that it rests on."""
        found = {id(self.makers[result]): self.makers[result]}
        waiting = [self.makers[result]]
        while waiting:
            for file in waiting.pop().inputs:
                step = self.makers.get(file.name) if file.origin == "result" else None
                if step and id(step) not in found:
                    found[id(step)] = step
                    waiting.append(step)
        return list(found.values())


def checksum_list(digests: Mapping[str, str]) -> bytes:
    return "".join(f"{digest}  {name}\n" for name, digest in digests.items()).encode()


def read_manifest(run: StudyRun) -> Manifest:
    """For a run of one's own. `load` reads one that is not trusted."""
    return read_as(Manifest, run.manifest)


def load(files: Snapshot) -> Manifest:
    """Refuse a manifest that is malformed, or that names any path outside its run."""
    place = files.receipt(MANIFEST)
    manifest = decode(Manifest, files.json(place), place)
    if manifest.predicate.run != files.run:
        raise CachecliffError(f"{place}: it is the manifest of the run {manifest.predicate.run!r}.")
    listed, steps = manifest.subjects, manifest.steps
    written = [file.name for step in steps for file in step.outputs]
    read = [file.name for step in steps for file in step.inputs]
    for name in [*listed, *written, *read]:
        if not stays_inside(name):
            raise CachecliffError(f"{place}: refused, because the path {name} leaves its folder.")
    for name in listed:
        if not name.startswith(files.result("")):
            raise CachecliffError(f"{place}: refused, because {name} is not in {files.result('')}.")
    if len(listed) < len(manifest.subject) or len(manifest.makers) < len(written):
        raise CachecliffError(f"{place}: it lists a result twice.")
    if not listed or not all(step.outputs for step in steps):
        raise CachecliffError(f"{place}: it lists no results, or a step without any.")
    return manifest
