"""Call one library function for a rule, put its outputs in place whole, and record what it read and wrote."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, read_json, replacing, sha256_file, write_whole
from cachecliff.receipts.layout import Run
from cachecliff.receipts.steps import MARKS, Input, Mark, Origin, Output, StepRecord
from cachecliff.runner.home import HOME, code_digest
from cachecliff.runner.step_ids import resolve

Files = Mapping[str, str | list[str]]
# The argument whose files are request logs. They may hold prompts, so only their digests are kept.
TRACES_ARGUMENT = "logs"


@dataclass(frozen=True)
class Call:
    """`function` is a step's id. Its function takes files and parameters by keyword."""

    function: str
    parameters: dict[str, Any]
    mark: Mark


def _each(files: Files) -> Iterator[tuple[str, Path]]:
    for argument, names in files.items():
        for name in [names] if isinstance(names, str) else names:
            yield argument, Path(name)


def as_arguments(files: Files, to_path: Callable[[Path], Path]) -> dict[str, Path | list[Path]]:
    return {
        argument: to_path(Path(names)) if isinstance(names, str) else [to_path(Path(name)) for name in names]
        for argument, names in files.items()
    }


def record_path(run: Run, name: str) -> Path:
    return run.work / "records" / f"{name}.json"


def read_record(run: Run, name: str) -> tuple[StepRecord, list[tuple[Input, Path]]]:
    """The record of the step that wrote a result, and where on this machine each of its inputs was."""
    saved = read_json(record_path(run, name))
    step = StepRecord.from_json(saved["step"])
    return step, list(zip(step.inputs, map(Path, saved["paths"]), strict=True))


def forget_stale_results(run: Run) -> None:
    """Snakemake goes by modification time, so it would miss an input that an older file has replaced."""
    digest, records = cache(sha256_file), run.work / "records"
    for record in records.rglob("*.json"):
        name = record.relative_to(records).as_posix().removesuffix(".json")
        for file, path in read_record(run, name)[1]:
            if file.origin != "result" and path.is_file() and digest(path) != file.sha256:
                (run.staged.results / name).unlink(missing_ok=True)


def _describe(run: Run, argument: str, path: Path) -> Input:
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
    return Input(argument, name, sha256_file(path), "trace" if argument == TRACES_ARGUMENT else origin)


def _inherited_mark(run: Run, file: Input) -> Mark:
    """Also catches a staged result that was edited after its step wrote it."""
    written = next(output for output in read_record(run, file.name)[0].outputs if output.name == file.name)
    if written.sha256 != file.sha256:
        path = run.staged.results / file.name
        raise CachecliffError(f"{path} was altered after its step wrote it. Delete it and run again.")
    return written.mark


def run_step(run: Run, call: Call, inputs: Files, outputs: Files) -> None:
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
        written = [
            Output(
                argument,
                path.relative_to(run.staged.results).as_posix(),
                sha256_file(partial[path]),
                # A picture's bytes follow the plotting library. The CSV beside it carries the numbers.
                max(mark, "tolerance", key=MARKS.index) if path.suffix in {".svg", ".png"} else mark,
            )
            for argument, path in _each(outputs)
        ]
        lists = [argument for argument, names in {**inputs, **outputs}.items() if not isinstance(names, str)]
        files = [file for file, _ in read]
        record = StepRecord(call.function, call.parameters, code_digest(), stateful, lists, files, written)
        saved = json_bytes({"step": record, "paths": [str(path) for _, path in read]})
        for output in written:
            write_whole(record_path(run, output.name), saved)


def leave_error(run: Run, error: CachecliffError) -> None:
    """Keep a failure's message where `cachecliff run` finds it: Snakemake passes on only that a job failed."""
    left = {"message": str(error), "exit_code": error.exit_code}
    write_whole(run.work / "errors" / f"{os.getpid()}.json", json_bytes(left))


def main(call_json: str, files_json: str) -> None:
    """The entry point of every rule. `record` is false for the steps that write the receipts themselves."""
    spec, files = json.loads(call_json), json.loads(files_json)
    run = Run(Path(), spec["run"])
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
        leave_error(run, error)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit("interrupted")
