"""What aiperf, GuideLLM, `vllm bench serve` and SGLang's benchmark write, read into one `Benchmark`."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cachecliff.calibration.benchmarks import aiperf, bench_serve, guidellm
from cachecliff.calibration.benchmarks.benchmark import Benchmark, at
from cachecliff.decoding import json_values, read_text
from cachecliff.errors import InputError, naming

__all__ = ["Benchmark", "benchmarks_in", "documents_in", "read_benchmarks", "result_files"]
MAX_BYTES = 1 << 30
TOOLS = "aiperf, GuideLLM, `vllm bench serve --save-result` or SGLang's benchmark"


def result_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the runs of aiperf below it, and aiperf's CSV for the export beside it."""
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            folders = sorted(
                {one.parent for name in (aiperf.RECORDS, aiperf.SUMMARY) for one in path.rglob(name)}
            )
            if not folders:
                raise InputError(f"{path}: this folder has no {aiperf.RECORDS}. Name the result's own file.")
            found += [
                one / (aiperf.RECORDS if (one / aiperf.RECORDS).exists() else aiperf.SUMMARY)
                for one in folders
            ]
        elif path.name.endswith("_aiperf.csv") and path.with_suffix(".json").exists():
            found.append(path.with_suffix(".json"))
        else:
            found.append(path)
    return list(dict.fromkeys(found))


def documents_in(text: str, name: object) -> list[Any] | None:
    """One JSON value, or several in a row. None if the text is no JSON."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    return [aiperf.trimmed(value) for value, _, _ in json_values(io.StringIO(text), name)]


def _beside(path: Path, name: str) -> list[Any]:
    other = path.with_name(name)
    return (documents_in(read_text(other, MAX_BYTES), other) or []) if other.is_file() else []


def _aiperf(documents: list[Any], path: Path) -> Benchmark:
    """The records have the times and the summary has the settings. One counts only if it is of the same run."""
    stem = path.name.removesuffix(".jsonl").removesuffix("_aiperf.json")
    place = f"{path.resolve().parent.name}/{path.name}" if stem == "profile_export" else path.name
    has_records = aiperf.is_record(documents[0])
    records = documents if has_records else _beside(path, f"{stem}.jsonl")
    summary = at(_beside(path, f"{stem}_aiperf.json") if has_records else documents, 0)
    if records and all(map(aiperf.is_record, records)):
        found = aiperf.read_records(records, place, summary)
        stated_ms = at(summary, "time_to_first_token", "avg")
        if type(stated_ms) in (int, float) and math.isclose(
            stated_ms / 1e3, found.figures.get("ttft_mean_s", 0), rel_tol=1e-3
        ):
            return found
    if has_records:
        if not all(map(aiperf.is_record, records)):
            raise InputError("not all of its records are requests. Give the export as aiperf wrote it.")
        return aiperf.read_records(records, place)
    return aiperf.read_summary(summary, place)


def _readers(documents: list[Any], path: Path) -> Iterator[Callable[[str], Benchmark]]:
    if documents and (
        aiperf.is_record(documents[0]) or (len(documents) == 1 and aiperf.is_summary(documents[0]))
    ):
        yield lambda _: _aiperf(documents, path)
        return
    for document in documents or [None]:
        if bench_serve.is_result(document):
            yield partial(bench_serve.read_result, document)
        elif isinstance(runs := at(document, "benchmarks"), list) and runs:
            yield from (partial(guidellm.read_run, run) for run in runs)
        else:
            raise InputError(f"{path}: this is no result of {TOOLS}.")


def benchmarks_in(documents: list[Any], path: Path) -> list[Benchmark]:
    readers, found = list(_readers(documents, path)), []
    for number, read in enumerate(readers, start=1):
        place = path.name if len(readers) == 1 else f"{path.name}, result {number}"
        with naming(path.parent / place):
            found.append(read(place))
    return found


def without_repeats(benchmarks: Sequence[Benchmark]) -> list[Benchmark]:
    """A run that was named twice, as by both of aiperf's exports, counts once."""
    distinct = {
        (one.tool, one.clients, one.span_s, *one.figures.values(), *one.server.values()): one
        for one in reversed(benchmarks)
    }
    return list(distinct.values())[::-1]


def read_benchmarks(paths: Sequence[Path]) -> list[Benchmark]:
    found = []
    for path in result_files(paths):
        if not (documents := documents_in(read_text(path, MAX_BYTES), path)):
            raise InputError(f"{path}: this is empty or is not JSON. Give the file that {TOOLS} wrote.")
        found += benchmarks_in(documents, path)
    return without_repeats(found)
