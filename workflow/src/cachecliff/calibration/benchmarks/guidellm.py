"""GuideLLM's report, which holds a run for each rate or concurrency of its profile."""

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

_STATES = ("successful", "errored", "incomplete")


def _column(requests: list[Any], *paths: str) -> Floats:
    """Each request's value at the first of these paths that it has. Releases have moved some of them."""
    values = ([at(request, *path.split(".")) for path in paths] for request in requests)
    return numbers([next((one for one in row if one is not None), None) for row in values], paths[0])


def _clients(strategy: Any) -> int | None:
    stated = 1 if at(strategy, "type_") == "synchronous" else at(strategy, "streams")
    stated = stated or at(strategy, "max_concurrency")
    return max(round(positive(stated, "the strategy's concurrency")), 1) if stated else None


def _summary(run: Json, place: str, strategy: Any, server: Json) -> Benchmark:
    def measured(name: str, *statistic: str) -> float:
        return positive(at(run, "metrics", name, "successful", *(statistic or ["mean"])), name)

    totals = at(run, "metrics", "request_totals") or at(run, "request_totals")
    sent = drawn(
        positive(at(totals, "successful"), "the count of successful requests"),
        measured("prompt_token_count"),
        measured("output_token_count"),
    )
    rate = at(strategy, "rate")
    figures = {
        "ttft_mean_s": measured("time_to_first_token_ms") / 1e3,
        "ttft_p99_s": measured("time_to_first_token_ms", "percentiles", "p99") / 1e3,
        "tpot_mean_s": measured("inter_token_latency_ms") / 1e3,
        "output_tokens_per_s": measured("output_tokens_per_second"),
    }
    return Benchmark(
        "GuideLLM",
        place,
        sent,
        figures,
        None if rate else min(_clients(strategy) or len(sent), len(sent)),
        span_s=len(sent) / positive(rate, "rate") if rate else None,
        burstiness=1e6 if at(strategy, "type_") == "constant" else 1.0,
        failures=int(np.nan_to_num(numbers([at(totals, "errored")], "errored"))[0]),
        server=server,
    )


def read_run(run: Json, place: str) -> Benchmark:
    """GuideLLM's time per output token includes the first. What others call TPOT is its inter-token latency."""
    config = at(run, "config") or at(run, "args")
    model = at(config, "backend", "model") or at(run, "worker", "backend_model")
    strategy, server = at(config, "strategy"), {"model": str(model)} if model else {}
    lists = [at(run, "requests", state) or [] for state in _STATES]
    if not all(isinstance(one, list) for one in lists):
        raise InputError("its requests are not lists.")
    totals = at(run, "metrics", "request_totals") or at(run, "request_totals")
    if not any(lists) or at(totals, "successful") not in (None, len(lists[0])):
        return _summary(run, place, strategy, server)
    # One that the run's end cut off before its first token put no load to speak of on the server.
    lists[2] = [one for one in lists[2] if at(one, "time_to_first_token_ms")]
    requests, states = [one for part in lists for one in part], np.repeat(_STATES, list(map(len, lists)))
    start_s = _column(requests, "request_start_time", "info.timings.request_start", "start_time")
    outputs = _column(requests, "output_tokens")
    clients, counted = _clients(strategy), states == "successful"
    if clients and at(run, "warmup_duration") and 2 * clients < counted.sum():
        # The report leaves out the warm-up, so its first requests met a running server and ours meet an idle one.
        counted[np.argsort(start_s)[:clients]] = False
    errors = [at(one, "info", "error") or at(one, "error") or "failed" for one in requests]
    sent = SentRequests.of(
        _column(requests, "prompt_tokens"),
        outputs,
        start_s=start_s - np.nanmin(start_s, initial=np.inf),
        ttft_s=_column(requests, "time_to_first_token_ms") / 1e3,
        tpot_s=np.where(outputs > 1, _column(requests, "inter_token_latency_ms") / 1e3, np.nan),
        cached_tokens=_column(requests, "cached_tokens"),
        errors=[error if state == "errored" else "" for error, state in zip(errors, states, strict=True)],
        counted=counted,
    )
    waits = at(strategy, "rampup_duration") or any(at(one, "info", "turn_index") for one in requests)
    unpaced = at(strategy, "type_") in ("concurrent", "synchronous") and not waits
    return of_requests("GuideLLM", place, sent, clients, unpaced, server=server)
