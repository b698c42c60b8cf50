"""aiperf's exports, which are a record for each request and a summary, and its flags for replaying a trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cachecliff.calibration.benchmarks.benchmark import (
    Benchmark,
    Floats,
    SentRequests,
    at,
    drawn,
    numbers,
    of_requests,
    positive,
)
from cachecliff.errors import InputError
from cachecliff.records import Json

RECORDS, SUMMARY = "profile_export.jsonl", "profile_export_aiperf.json"
_READ = (
    "usage_",
    "input_",
    "output_sequence",
    "output_token_count",
    "time_to_first_token",
    "request_",
    "inter_token",
)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, None: 1e-3}


def is_record(value: Any) -> bool:
    return at(value, "metadata", "request_start_ns") is not None


def trimmed(value: Any) -> Any:
    """A record less what is not read, such as the time of each chunk, which is most of an export."""
    if is_record(value) and isinstance(metrics := value.get("metrics"), dict):
        value["metrics"] = {name: one for name, one in metrics.items() if name.startswith(_READ)}
    return value


def is_summary(value: Any) -> bool:
    return bool(at(value, "aiperf_version") or at(value, "time_to_first_token", "avg"))


def _unit_s(metric: Any) -> float:
    if not isinstance(unit := at(metric, "unit"), str | None) or unit not in _SECONDS:
        raise InputError(f"{unit!r:.40} is no unit of time.")
    return _SECONDS[unit]


def _column(records: Sequence[Json], *names: str) -> Floats:
    """Each record's value of the first of these metrics that it has."""
    values = ([at(record, "metrics", name, "value") for name in names] for record in records)
    return numbers([next((one for one in row if one is not None), None) for row in values], names[0])


def _seconds(records: Sequence[Json], name: str) -> Floats:
    return np.asarray(_column(records, name) * [_unit_s(at(record, "metrics", name)) for record in records])


def _error(record: Json) -> str:
    if not (error := record.get("error")):
        return ""
    return " ".join(str(at(error, key)) for key in ("code", "message") if at(error, key)) or str(error)


def _profiling(summary: Any) -> Any:
    phases = at(summary, "input_config", "phases")
    named = [one for one in phases if at(one, "kind") != "warmup"] if isinstance(phases, list) else []
    return at(named, 0) or at(summary, "input_config", "loadgen")


def _clients(summary: Any) -> int | None:
    stated = at(_profiling(summary), "concurrency")
    return None if stated is None else round(positive(stated, "concurrency")) or 1


def _server(summary: Any) -> Json:
    config = at(summary, "input_config")
    name = at(config, "models", "items", 0, "name") or at(config, "endpoint", "model_names", 0)
    return {"model": str(name)} if name else {}


def read_records(records: Sequence[Json], place: str, summary: Any = None) -> Benchmark:
    """Records are written as requests end. `session_num` counts them as they are issued."""

    def noted(key: str) -> list[Any]:
        return [at(record, "metadata", key) for record in records]

    start_ns = numbers(noted("request_start_ns"), "request_start_ns")
    issued = numbers(noted("session_num"), "session_num")
    outputs = _column(records, "usage_completion_tokens", "output_sequence_length", "output_token_count")
    ttft_s, gaps = _seconds(records, "time_to_first_token"), np.where(outputs > 1, outputs - 1, np.nan)
    tpot_s = (_seconds(records, "request_latency") - ttft_s) / gaps
    tpot_s = np.where(np.isnan(tpot_s), _seconds(records, "inter_token_latency"), tpot_s)
    warms_up = np.array([phase == "warmup" for phase in noted("benchmark_phase")])
    # Sampling may send one conversation several times, and each sending has its own correlation id.
    names = [
        f"{one}/{other}"
        for one, other in zip(noted("conversation_id"), noted("x_correlation_id"), strict=True)
    ]
    errors = list(map(_error, records))
    if np.isfinite(outputs).any():
        # A stream that is closed in good order before its end has no error, and no count of its tokens.
        errors = [
            one or "the reply broke off" * bool(np.isnan(n)) for one, n in zip(errors, outputs, strict=True)
        ]
    sent = SentRequests.of(
        _column(records, "usage_prompt_tokens", "input_sequence_length"),
        outputs,
        order=None if np.isnan(issued).any() else issued - warms_up * len(records),
        start_s=(start_ns - np.nanmin(start_ns)) / 1e9,
        ttft_s=ttft_s,
        tpot_s=tpot_s,
        cached_tokens=_column(records, "usage_prompt_cache_read_tokens"),
        errors=errors,
        counted=~warms_up & ~np.array([one is True for one in noted("was_cancelled")]),
        session=np.unique(names, return_inverse=True)[1] if any(noted("turn_index")) else None,
    )
    unpaced = at(_profiling(summary), "type") == "concurrency"
    found = of_requests("aiperf", place, sent, _clients(summary), unpaced, server=_server(summary))
    is_scheduled = any(str(one).startswith("fixed-schedule") for one in noted("x_correlation_id"))
    return replace(found, clients=None) if is_scheduled else found


def read_summary(summary: Json, place: str) -> Benchmark:
    def mean(name: str) -> float:
        return positive(at(summary, name, "avg"), name)

    phase, requests = _profiling(summary), mean("request_count")
    rate, clients = at(phase, "rate") or at(phase, "request_rate"), _clients(summary)
    if bool(rate) == bool(clients):
        raise InputError(f"this summary does not say when its requests were sent. Give the run's {RECORDS}.")
    figures = {
        key: positive(value, name) * (1 if key.endswith("per_s") else _unit_s(summary[name]))
        for key, name, statistic in (
            ("ttft_mean_s", "time_to_first_token", "avg"),
            ("ttft_p99_s", "time_to_first_token", "p99"),
            ("tpot_mean_s", "inter_token_latency", "avg"),
            ("output_tokens_per_s", "output_token_throughput", "avg"),
        )
        if (value := at(summary, name, statistic))
    }
    sent = drawn(requests, mean("input_sequence_length"), mean("output_sequence_length"))
    cached = at(summary, "usage_prompt_cache_read_tokens", "avg")
    return Benchmark(
        "aiperf",
        place,
        sent,
        figures,
        clients and min(clients, len(sent)),
        span_s=requests / positive(rate, "rate") if rate else None,
        burstiness=1e6 if "constant" in (at(phase, "type"), at(phase, "request_rate_mode")) else 1.0,
        failures=round(mean("error_request_count")) if at(summary, "error_request_count", "avg") else 0,
        hit_rate=positive(cached, "cached tokens") / mean("input_sequence_length") if cached else cached,
        server=_server(summary),
    )


def replay_arguments(
    file: str, block_tokens: int | None, clients: int | None = None, turns: bool = False
) -> list[str]:
    """Those of `aiperf profile` that replay a mooncake trace, less the server and its model.

    The completions endpoint adds no template to a prompt, but takes no turns. Left to itself, aiperf also looks for
    metrics on ports and hosts that are not the server's.
    """
    return [
        *("--input-file", file, "--custom-dataset-type", "mooncake_trace"),
        *(["--isl-block-size", str(block_tokens)] if block_tokens else []),
        *(["--concurrency", str(clients)] if clients else ["--fixed-schedule"]),
        *("--endpoint-type", "chat" if turns else "completions", "--streaming", "--use-server-token-count"),
        *("--extra-inputs", "ignore_eos:true", "--no-gpu-telemetry", "--no-server-metrics"),
    ]
