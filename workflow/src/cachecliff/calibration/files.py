"""The files that `calibrate` takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachecliff.calibration.benchmarks import (
    MAX_BYTES,
    Benchmark,
    benchmarks_in,
    documents_in,
    result_files,
    without_repeats,
)
from cachecliff.calibration.measurements import Described, Measurements
from cachecliff.calibration.results import add_benchmark, read_probe_times
from cachecliff.calibration.sent import deployment_for
from cachecliff.calibration.tables import read_times
from cachecliff.decoding import ZIP_MAGIC, as_text, read_bytes
from cachecliff.errors import InputError, naming
from cachecliff.traces import Trace

MAX_SETUPS, MAX_LOADS = 100, 500


def _is_probes(document: Any) -> bool:
    return isinstance(document, dict) and ("rows" in document or {"format", "protocol"} <= document.keys())


def read_measurements(paths: Sequence[Path], log: Trace | None = None, **given: Any) -> Measurements:
    """Each file is a table, a benchmark's result, or the probe's step times. `given` are settings of the server."""
    servers, found = (
        Described({key: value for key, value in given.items() if value is not None}),
        Measurements(),
    )
    benchmarks: list[Benchmark] = []
    for path in result_files(paths):
        content = read_bytes(path, MAX_BYTES)
        documents = None if content.startswith(ZIP_MAGIC) else documents_in(as_text(content, path), path)
        if documents is not None and not any(map(_is_probes, documents[:1])):
            benchmarks += benchmarks_in(documents, path)
            continue
        read = read_probe_times(path, servers) if documents else read_times(path, servers)
        found.points.extend(read.points)
        found.loads.extend(read.loads)
    if (runs := len(benchmarks) + len(found.loads)) > MAX_LOADS:
        raise InputError(f"{runs:,} runs are too many. Give at most {MAX_LOADS}.")
    for benchmark in without_repeats(benchmarks):
        with naming(benchmark.place):
            add_benchmark(found, benchmark, deployment_for(benchmark, servers.given), log)
    if (setups := len({point.setup for point in found.points})) > MAX_SETUPS:
        raise InputError(f"{setups} set-ups are too many, and the limit is {MAX_SETUPS}. Split the file.")
    return found
