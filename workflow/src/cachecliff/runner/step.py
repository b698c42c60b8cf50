"""Call one library function for a rule, put its outputs in place whole, and record what it read and wrote."""

import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, read_as, read_json, replacing, sha256_bytes, sha256_file, write_whole
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import MARKS, Mark, Origin, StepInput, StepOutput, StepRecord, parsed_logs
from cachecliff.records import Digest, Json, encode
from cachecliff.runner.home import HOME, code_digest
from cachecliff.runner.places import remove_places, without_places
from cachecliff.runner.step_ids import resolve

Files = Mapping[str, str | list[str]]
# The argument whose files are request logs. They may hold prompts, so only their digests are kept.
TRACES_ARGUMENT = "logs"
# Holds the run's name while `cachecliff run` drives Snakemake, and so prints the errors and the summary itself.
DRIVEN = "CACHECLIFF_DRIVEN"
# Holds the run's name within a step.
RUN_NAME = "CACHECLIFF_RUN"
# The folder in which steps leave their errors for it.
ERRORS = "CACHECLIFF_ERRORS"
# The descriptor that takes the progress lines. It is not set when the user sees Snakemake's own output.
PROGRESS_FD = "CACHECLIFF_PROGRESS_FD"


@dataclass(frozen=True)
class Call:
    """`function` is a step's id. Its function takes files and parameters by keyword."""

    function: str
    parameters: Json
    mark: Mark


@dataclass(frozen=True)
class _Kept:
    step: StepRecord
    paths: tuple[str, ...]


@dataclass(frozen=True)
class LeftError:
    message: str
    exit_code: int


def _each(files: Files) -> Iterator[tuple[str, Path]]:
    for argument, names in files.items():
        for name in [names] if isinstance(names, str) else names:
            yield argument, Path(name)


def as_arguments(files: Files, to_path: Callable[[Path], Path]) -> dict[str, Path | list[Path]]:
    return {
        argument: to_path(Path(names)) if isinstance(names, str) else [to_path(Path(name)) for name in names]
        for argument, names in files.items()
    }


def record_path(run: StudyRun, name: str) -> Path:
    return run.work / "records" / f"{name}.json"


def read_record(run: StudyRun, name: str) -> tuple[StepRecord, list[tuple[StepInput, Path]]]:
    """The record of the step that wrote a result, and where on this machine each of its inputs was."""
    kept = read_as(_Kept, record_path(run, name))
    return kept.step, list(zip(kept.step.inputs, map(Path, kept.paths), strict=True))


def file_version(path: Path) -> tuple[int, ...]:
    """It changes with the file's bytes. Unlike the time of modification, the time of change cannot be set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def log_digest(run: StudyRun, path: Path) -> Digest:
    """A log may be hundreds of gigabytes, so it is hashed once for each version."""
    kept, version = run.work / "digests" / sha256_bytes(os.fsencode(path)), list(file_version(path))
    if kept.exists() and (known := read_json(kept))["version"] == version:
        return Digest(known["sha256"])
    # A file system's clock is coarse, so a file that has only just changed could change again unseen.
    settled, digest = time.time_ns() - version[2] > 2 * 10**9, sha256_file(path)
    if settled and list(file_version(path)) == version:
        write_whole(kept, json_bytes({"version": version, "sha256": digest}))
    return digest


def _digest(run: StudyRun, argument: str, path: Path) -> Digest:
    return log_digest(run, path) if argument == TRACES_ARGUMENT else sha256_file(path)


def stale_results(run: StudyRun) -> list[Path]:
    """Snakemake goes by modification time, so it would miss an input that an older file has replaced."""
    digest, records = cache(_digest), run.work / "records"
    names = (path.relative_to(records).as_posix().removesuffix(".json") for path in records.rglob("*.json"))
    return [
        run.staged.results / name
        for name in sorted(names)
        if (run.staged.results / name).exists()
        and any(
            file.origin != "result" and path.is_file() and digest(run, file.argument, path) != file.sha256
            for file, path in read_record(run, name)[1]
        )
    ]


def _describe(run: StudyRun, argument: str, path: Path) -> StepInput:
    places: list[tuple[Path, Origin]] = [
        (run.staged.results, "result"),
        (run.root, "project"),
        (HOME, "package"),
    ]
    absolute = Path(os.path.normpath(path.absolute()))
    name: str = path.name
    origin: Origin = "outside"
    for folder, kind in places:
        # `verify` follows no link out of the study's folder, so what lies behind one is not the project's.
        if absolute.is_relative_to(folder.absolute()) and path.resolve().is_relative_to(folder.resolve()):
            name, origin = absolute.relative_to(folder.absolute()).as_posix(), kind
            break
    return StepInput(
        argument, name, _digest(run, argument, path), "trace" if argument == TRACES_ARGUMENT else origin
    )


def _inherited_mark(run: StudyRun, file: StepInput) -> Mark:
    """Also catches a staged result that was edited after its step wrote it."""
    written = next(output for output in read_record(run, file.name)[0].outputs if output.name == file.name)
    if written.sha256 != file.sha256:
        path = run.staged.results / file.name
        raise CachecliffError(f"{path} was altered after its step wrote it. Delete it and run again.")
    return written.mark


def _as_read(read: list[tuple[StepInput, Path]], results: list[Path]) -> tuple[StepInput, ...]:
    """The inputs under the digests of the bytes that the step parsed.

    A log may grow while it is read, and its reader reports the digest of what it took. Any other input must
    be as it was before the step.
    """
    logs = {(path.name, file.sha256) for file, path in read if file.origin == "trace"}
    parsed = {log for result in results for log in parsed_logs(read_json(result))} if logs else set()
    digests, grown = {digest for _, digest in parsed}, parsed - logs
    files = []
    for file, path in read:
        if file.origin == "trace" and parsed:
            later = [digest for name, digest in grown if name == path.name]
            found = [file.sha256] if file.sha256 in digests or not later else later
        else:
            found = [file.sha256] if sha256_file(path) == file.sha256 else []
        if len(found) != 1:
            raise CachecliffError(f"{path} changed while it was being read. Run again, or on a copy of it.")
        files.append(
            replace(
                file,
                sha256=found[0],
                unread=file.origin == "trace" and bool(parsed) and found[0] not in digests,
            )
        )
    return tuple(files)


def run_step(run: StudyRun, call: Call, inputs: Files, outputs: Files) -> None:
    function = resolve(call.function)
    stateful = "run" in inspect.signature(function).parameters
    read = [(_describe(run, argument, path), path) for argument, path in _each(inputs)]
    marks = [call.mark, *(_inherited_mark(run, file) for file, _ in read if file.origin == "result")]
    if inputs.get(TRACES_ARGUMENT) == []:
        marks.append("machine")
    mark = max(marks, key=MARKS.index)

    with ExitStack() as stack:
        partial = {path: stack.enter_context(replacing(path)) for _, path in _each(outputs)}
        arguments = as_arguments(inputs, Path) | as_arguments(outputs, partial.__getitem__)
        function(**arguments, **call.parameters, **({"run": run} if stateful else {}))
        tables = [partial[path] for path in partial if path.suffix == ".json"]
        # A stateful step's results are copies from the ledger, which must keep their bytes.
        for table in () if stateful else tables:
            remove_places(table, [call.parameters, dict(inputs)], run.root)
        written = tuple(
            StepOutput(
                argument,
                path.relative_to(run.staged.results).as_posix(),
                sha256_file(partial[path]),
                # A picture's bytes follow the plotting library. The CSV beside it carries the numbers.
                max(mark, "tolerance", key=MARKS.index) if path.suffix in {".svg", ".png"} else mark,
            )
            for argument, path in _each(outputs)
        )
        lists = tuple(key for key, names in {**inputs, **outputs}.items() if not isinstance(names, str))
        files, parameters = _as_read(read, tables), without_places(call.parameters, run.root)
        record = StepRecord(call.function, parameters, code_digest(), stateful, lists, files, written)
        saved = json_bytes(encode(_Kept(record, tuple(str(path) for _, path in read))))
        for output in written:
            write_whole(record_path(run, output.name), saved)


def leave_error(error: CachecliffError) -> None:
    """Keep a failure's message where `cachecliff run` finds it: Snakemake passes on only that a job failed."""
    left = encode(LeftError(str(error), error.exit_code))
    if ERRORS in os.environ:
        write_whole(Path(os.environ[ERRORS], f"{os.getpid()}.json"), json_bytes(left))


def errors_left(folder: Path) -> list[LeftError]:
    return [read_as(LeftError, path) for path in sorted(folder.glob("*.json"))]


def main(call_json: str, files_json: str) -> None:
    """The entry point of every rule. `record` is false for the steps that write the receipts themselves."""
    spec, files = json.loads(call_json), json.loads(files_json)
    run = StudyRun(Path(), spec["run"])
    os.environ[RUN_NAME] = run.name
    call = Call(spec["function"], spec["parameters"], spec["mark"])
    try:
        try:
            if spec["record"]:
                run_step(run, call, files["inputs"], files["outputs"])
            else:
                resolve(call.function)(run=run, **as_arguments(files["inputs"], Path), **call.parameters)
        except OSError as error:
            kind = InputError if isinstance(error, FileNotFoundError | IsADirectoryError) else CachecliffError
            raise kind(f"{error.filename or call.function}: {error.strerror or error}") from error
    except CachecliffError as error:
        print(f"error: {error}", file=sys.stderr)
        leave_error(error)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit("interrupted")
