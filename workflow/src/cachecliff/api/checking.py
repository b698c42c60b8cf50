"""`check`: was the prediction right on a real server?"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff import settings
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.calibration.benchmarks import Benchmark, prometheus, read_benchmarks
from cachecliff.calibration.ranges import untested
from cachecliff.calibration.replay import as_trace
from cachecliff.calibration.sent import deployment_for, joined_with, predict_sent, require_usable
from cachecliff.calibration.verdict import Metric, Outcome, RunCheck, compare
from cachecliff.decoding import read_text
from cachecliff.errors import InputError, naming
from cachecliff.evidence import Evidence
from cachecliff.records import Json
from cachecliff.report import checking as words
from cachecliff.settings import Keys
from cachecliff.simulator import Deployment, Load, workload_of
from cachecliff.simulator.spec import SERVERS
from cachecliff.traces import Trace

__all__ = ["Checked", "CheckedRun", "check"]
File = str | os.PathLike[str]
_WORST_FIRST = ("disagrees", "inconclusive", "agrees")


@dataclass(frozen=True, eq=False, repr=False)
class CheckedRun:
    """`found.benchmark.sent` and `found.forecast` have each request's measured and predicted values, in one order."""

    found: RunCheck
    deployment: Deployment
    untested: tuple[str, ...]
    answer: tuple[str, ...]
    """The verdict, why, and where a miss lies."""
    load: str
    warnings: tuple[str, ...]

    def as_dict(self) -> Json:
        found, benchmark, joined = self.found, self.found.benchmark, self.found.joined
        return {
            "verdict": found.verdict,
            "metrics": {key: asdict(one) for key, one in found.metrics.items()},
            "result": benchmark.place,
            "tool": benchmark.tool,
            "requests": int(benchmark.sent.counted.sum()),
            "failed": benchmark.failures,
            "clients": benchmark.clients,
            "doubts": list(found.doubts),
            "misses": list(found.misses),
            "parts": {
                one.name: {"predicted": one.predicted, "measured": one.measured} for one in found.parts
            },
            "log": joined and {key: value for key, value in vars(joined).items() if key != "rows"},
            "server": found.scraped and asdict(found.scraped),
            "predicted": {
                key: getattr(found.forecast, key) for key in ("refused", "preemptions", "cache_tokens")
            },
            "untested": list(self.untested),
            "evidence": {"predicted": Evidence.MODELLED, "measured": Evidence.MEASURED},
            "answer": list(self.answer),
            "load": self.load,
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True, eq=False, repr=False)
class Checked:
    """Of several runs, the worst gives the verdict and the metrics."""

    runs: tuple[CheckedRun, ...]

    def __repr__(self) -> str:
        return f"<Checked: {self.worst.answer[0]}>"

    def __str__(self) -> str:
        return self.in_words()

    @property
    def worst(self) -> CheckedRun:
        return min(self.runs, key=lambda run: _WORST_FIRST.index(run.found.verdict))

    @property
    def verdict(self) -> Outcome:
        return self.worst.found.verdict

    @property
    def metrics(self) -> dict[str, Metric]:
        return dict(self.worst.found.metrics)

    def as_dict(self) -> Json:
        return self.worst.as_dict() | {"runs": [run.as_dict() for run in self.runs]}

    def in_words(self, verbose: bool = False) -> str:
        shown = self.runs if verbose else [self.worst]
        details = [words.run_in_words(run.found, run.answer, run.load, run.warnings) for run in shown]
        return "\n".join([*words.overview([run.found for run in self.runs], verbose), *details])


def as_replayed(read: Trace, load: Load) -> Trace:
    """The log's requests as a load generator sends them, with the flags that shaped them applied."""
    if read.times_ns is None or load.concurrency:
        return read
    lengths = load.output_tokens or (1 if read.output_tokens is None else None)
    shaped = Load(load.users, load.rate_scale, requests=load.requests, ties=load.ties, output_tokens=lengths)
    return as_trace(workload_of(read, shaped))


def _check_one(
    benchmark: Benchmark, keys: Keys, load: Load, log: Trace | None, scraped: prometheus.Scraped | None
) -> CheckedRun:
    require_usable(benchmark)
    deployment = deployment_for(benchmark, keys)
    if load.concurrency:
        benchmark = replace(benchmark, clients=load.concurrency)
    if load.warmup:
        benchmark = benchmark.after(load.warmup)
    joined = joined_with(benchmark, log) if log else None
    hit_rate = scraped.hit_rate if scraped else None
    forecast, workload = predict_sent(deployment, benchmark, log, joined, hit_rate, load.max_tokens)
    found = compare(benchmark, forecast, joined, scraped)
    return CheckedRun(
        found,
        deployment,
        untested(deployment, workload),
        words.answer_of(found),
        words.sent_line(benchmark, float(np.ptp(workload.starts_s))),
        words.warnings_of(found, deployment, log, untested(deployment, workload)),
    )


def check(
    results: File | Sequence[File],
    log: "Log | None" = None,
    *,
    metrics: tuple[File, File] | None = None,
    **keys: Any,
) -> Checked:
    """Simulate the load that a benchmark sent, and set what it measured beside the prediction and its range.

    `results` are files of aiperf, GuideLLM, `vllm bench serve` or SGLang's benchmark. `log` is the trace that was
    replayed, and `metrics` are the server's Prometheus metrics from before and after the run. The other keywords are
    those of `simulate`: `check("run1", "replay.jsonl", model="llama-3.1-70b", gpu="h100", tp=4)`.
    """
    settings.refuse_unknown(without_reading(keys), *SERVERS, Load)
    load = settings.build(Load, keys)
    paths = [Path(one) for one in ([results] if isinstance(results, str | os.PathLike) else results)]
    if not (benchmarks := read_benchmarks(paths)):
        raise InputError("give at least one result.")
    scraped = None
    if metrics:
        if len(benchmarks) > 1:
            raise InputError(f"--metrics spans one run, and these results hold {len(benchmarks)}. Give one.")
        before, after = map(Path, metrics)
        scraped = prometheus.between(read_text(before), read_text(after), (str(before), str(after)))
    replayed, runs = None if log is None else as_replayed(read_log(log, keys), load), []
    for benchmark in benchmarks:
        with naming(benchmark.place):
            runs.append(_check_one(benchmark, keys, load, replayed, scraped))
    return Checked(tuple(runs))
