"""The request logs and the other files that an entry of the config names. The rules import this, so it loads little.

A log of many files is converted ahead, by jobs that each take a few files and leave a shard for each. A shard is a
cache and no evidence. It is named for all that it depends on, and a file that has none is simply read.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.files import json_bytes, read_json, replacing, sha256_bytes, write_whole
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import Json
from cachecliff.runner.home import code_digest, find_file
from cachecliff.runner.places import FILE_KEYS
from cachecliff.runner.step import RUN_NAME, file_version, log_digest

if TYPE_CHECKING:
    from cachecliff.traces import Trace

# Each file of a log is a job of its own. Past this many, files share a job until it has JOB_BYTES to read.
FEW_FILES = 32
JOB_BYTES = 64 * 2**20


def gpu_name(offer: object) -> str:
    return str(offer).rpartition("=")[0].strip()


def described_files(keys: Json, folder: Path = Path()) -> list[str]:
    """The files that a server's settings name, so that the receipts hold them and a change to one reruns its steps."""
    from cachecliff.models.precision import SIDECAR
    from cachecliff.planning.fleet.question import listed

    offers = (gpu_name(offer) for offer in listed(keys.get("gpus")) or ())
    files = []
    for name in (*map(keys.get, FILE_KEYS), *offers):
        if not isinstance(name, str):
            continue
        if (path := folder / name).is_dir():
            files += sorted(path.glob("*config.json"))
        else:
            files += [path, path.parent / (path.name.removesuffix("config.json") + SIDECAR)]
    return [str(file) for file in files if file.is_file()]


def scenario_files(entry: Json, resource: Callable[[str], str]) -> list[str]:
    """The scenario's own file, if it has one, and then those that it names. `resource` is the rules' look-up."""
    named = described_files(entry["with"])
    if "file" not in entry:
        return named
    path = Path(resource(entry["file"]))
    with suppress(InputError):  # The step reads the file again, and reports it.
        named += described_files(read_yaml(path), path.parent)
    return [str(path), *named]


def log_files(entry: Json, source: Callable[[str], list[str]], run: StudyRun) -> list[str]:
    """The logs that a job reads, found while the jobs are planned."""
    if "logs" not in entry:
        return source(entry["source"])
    from cachecliff.runner.launch import stop_planning
    from cachecliff.traces.files.streams import list_files

    try:
        paths = list(map(find_file, entry["logs"]))
        for path in paths:
            if run.logs.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"{path}: the study writes its own logs in this folder. "
                    "Move your request logs to another, such as traffic/, or name each file."
                )
        return list(map(str, list_files(paths)))
    except InputError as error:
        stop_planning(error)


def _key(*parts: object) -> str:
    return sha256_bytes(json_bytes(parts))[:20]


def _shards(run: StudyRun, logs: list[Path], options: Json) -> dict[Path, tuple[str, Path]]:
    """Each file's name within the log, and where its shard would be. A folder holds one version of a shard."""
    from cachecliff.traces.files.streams import short_names

    tokenizer, names = Path(options.get("tokenizer") or "?").expanduser(), short_names(logs)
    vocabulary = [file_version(path) for path in sorted(tokenizer.glob("*")) or [tokenizer] if path.is_file()]
    shards = {}
    for log in logs:
        version = _key(names[log], file_version(log), vocabulary, code_digest())
        shards[log] = names[log], run.shards / _key(str(log), sorted(options.items())) / f"{version}.npz"
    return shards


def plan_shards(run: StudyRun, logs: list[str], options: Json) -> list[str]:
    """The ids of the jobs that convert these files. Each job's list is saved, for a compute node to find."""
    if len(logs) < 2:
        return []
    jobs: list[list[tuple[str, str, str]]] = []
    held_bytes = JOB_BYTES
    for log, (name, shard) in _shards(run, list(map(Path, logs)), options).items():
        if held_bytes >= JOB_BYTES or len(logs) <= FEW_FILES:
            jobs.append([])
            held_bytes = 0
        jobs[-1].append((str(log), name, str(shard)))
        held_bytes += log.stat().st_size
    for job in jobs:
        if not (path := run.shards / f"{_key(job)}.json").exists():
            write_whole(path, json_bytes({"files": job, "options": options}))
    return [_key(job) for job in jobs]


def files_of_job(run: StudyRun, job: str) -> list[str]:
    return [log for log, _, _ in read_json(run.shards / f"{job}.json")["files"]]


def convert_shards(*, run: StudyRun, job: str) -> None:
    from cachecliff.traces.shards import write_shard

    planned = read_json(run.shards / f"{job}.json")
    for log, name, path in planned["files"]:
        if not (shard := Path(path)).exists():
            print(f"Reading {name}", flush=True)
            log_digest(run, Path(log))  # Kept, so that no later step need open the file.
            with replacing(shard) as partial:
                write_shard(Path(log), partial, name, **planned["options"])
            for older in set(shard.parent.glob("*.npz")) - {shard}:
                older.unlink(missing_ok=True)


def read_logs(logs: list[Path], options: Json) -> "Trace":
    """With no folder in it: where a file lies differs between machines, and equal inputs must give equal bytes."""
    from cachecliff.settings import as_flags
    from cachecliff.traces import read_trace
    from cachecliff.traces.options import ReadOptions
    from cachecliff.traces.shards import read_shards, write_shard

    known = _shards(StudyRun(Path(), os.environ[RUN_NAME]), logs, options) if RUN_NAME in os.environ else {}
    if ready := {log: shard for log, (_, shard) in known.items() if shard.exists()}:
        print(f"Took {len(ready)} of {len(logs)} files from their shards.")
        with tempfile.NamedTemporaryFile() as blank:
            write_shard(Path(os.devnull), Path(blank.name), "")
            trace = read_shards({log: ready.get(log, Path(blank.name)) for log in logs}, **options)
    else:
        trace = read_trace(logs, **options)

    def placeless(notes: tuple[str, ...]) -> tuple[str, ...]:
        for path in logs:
            notes = tuple(note.replace(str(path), path.name) for note in notes)
        return notes

    return replace(
        trace,
        sources=tuple(replace(source, name=Path(source.name).name) for source in trace.sources),
        assumptions=placeless(trace.assumptions),
        warnings=placeless(trace.warnings),
        arguments=("LOG", *as_flags(options, ReadOptions)),
    )
