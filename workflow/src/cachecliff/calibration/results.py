"""Measured times in JSON, as a fit takes them: the results of benchmarks, and the probe's step times."""

from pathlib import Path

import numpy as np

from cachecliff.calibration.benchmarks import Benchmark
from cachecliff.calibration.loads import LoadRun, check_size
from cachecliff.calibration.measurements import Described, Measurements
from cachecliff.calibration.points import decode_point, pass_point, request_point
from cachecliff.calibration.sent import joined_with, require_usable, sent_workload
from cachecliff.calibration.verdict import Tolerances, doubts_of
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.serving.server import MAX_TOKENS, Server
from cachecliff.simulator import Deployment
from cachecliff.traces import Trace

MOST_CACHED_SHARE = 0.05
"""A request with more of its prompt in the cache was not recomputed."""


def _add_singles(found: Measurements, benchmark: Benchmark, server: Server) -> None:
    sent, figures = benchmark.sent.take(benchmark.sent.counted), benchmark.figures
    times = [(benchmark.place, sent.prompt_tokens.mean(), figures["ttft_mean_s"])]
    if sent.has_times:
        places = (f"{benchmark.place}, request {number}" for number in sent.place)
        times = list(zip(places, sent.prompt_tokens, sent.ttft_s, strict=True))
    server.kv_room_bytes(sent.prompt_tokens.max())
    for place, tokens, ttft_s in times:
        found.points.append(
            request_point(server, server.engine, place, "recompute", round(tokens), float(ttft_s))
        )
    if tpot_s := figures.get("tpot_mean_s"):
        context = round(float(np.mean(sent.prompt_tokens + sent.output_tokens / 2)))
        found.points.append(decode_point(server, server.engine, benchmark.place, 1, context, tpot_s))


def add_benchmark(
    found: Measurements, benchmark: Benchmark, deployment: Deployment, log: Trace | None
) -> None:
    """One client on an empty cache times each prefill alone. Any other run is simulated as `check` does it."""
    require_usable(benchmark)
    sent, figures = benchmark.sent, benchmark.figures
    check_size(len(sent), int(sent.output_tokens.sum()))
    if not deployment.server or "ttft_mean_s" not in figures:
        raise InputError("a fit needs --model, --gpu and the run's TTFT.")
    hits = (sent.cached_tokens > MOST_CACHED_SHARE * sent.prompt_tokens).any() or (
        benchmark.hit_rate or 0
    ) > MOST_CACHED_SHARE
    plain = not (
        hits or log or benchmark.shared_prefixes or deployment.draft_tokens or deployment.prefill_replicas
    )
    if benchmark.clients == 1 and plain and (sent.has_times or "tpot_mean_s" not in figures):
        _add_singles(found, benchmark, deployment.server)
        return
    joined = joined_with(benchmark, log) if log else None
    if "failures" in doubts_of(benchmark, joined, None, Tolerances(), sealed=False):
        raise InputError("some requests failed, so the load on the server is unknown. Run it again.")
    if "tpot_mean_s" not in figures:
        raise InputError("a run under load needs replies of several tokens, to give a TPOT.")
    workload, _ = sent_workload(deployment, benchmark, log, joined)
    found.loads.append(
        LoadRun(deployment, workload, benchmark.place, figures["ttft_mean_s"], figures["tpot_mean_s"])
    )


def read_probe_times(path: Path, servers: Described) -> Measurements:
    from cachecliff.probe.measurement import read_step_times

    times, evidence = read_step_times(path)
    if evidence != Evidence.MEASURED:
        raise InputError(f"{path}: these step times are {evidence}. Calibrate with times that a GPU gave.")
    if extra := servers.given.keys() - {"gpu"}:
        raise InputError(
            f"{path}: the probe times its own models in bf16 on one GPU. Leave out --{min(extra)}."
        )
    found = Measurements()
    for number, row in enumerate(times.rows, start=1):
        if row.kind not in ("prefill", "load", "decode") or not (row.model and row.steady_ms):
            continue
        try:
            server = servers.named(path.parent, model=row.model, gpu=times.gpu, dtype="bf16")
        except InputError as error:
            raise InputError(f"{path}: {error} Name the GPU with --gpu.") from None
        place, seconds = f"{path.name}, row {number}", row.steady_ms / 1e3
        sizes = (
            (row.batch, row.context_tokens) if row.kind == "decode" else (row.new_tokens, row.cached_tokens)
        )
        first, second = (size or 0 for size in sizes)
        if not (1 <= first <= MAX_TOKENS and 0 <= second <= MAX_TOKENS):
            raise InputError(f"{path}, row {number}: its tokens or its batch are missing or out of range.")
        if row.kind == "decode":
            found.points.append(decode_point(server, "probe", place, first, second, seconds))
        else:
            found.points.append(pass_point(server, place, first, second, row.kind == "load", seconds))
    if not found.points:
        raise InputError(f"{path}: no forward pass in it was timed steadily. Run the probe on an idle GPU.")
    return found
