"""Measured times in JSON: the results of `vllm bench serve`, and the probe's step times."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff.calibration.loads import LoadRun, check_size
from cachecliff.calibration.measurements import Measurements, Servers
from cachecliff.calibration.points import decode_point, pass_point, request_point
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.serving.server import MAX_TOKENS, Server
from cachecliff.serving.step_time import Floats
from cachecliff.simulator import Deployment, generated

MAX_BYTES = 512 * 2**20
_NOT_MODELLED = {
    "spec_decode_acceptance_rate": "speculative decoding",
    "ramp_up_strategy": "a rate that ramps up",
}
_METADATA = ("gpu", "tp", "dp", "dtype", "kv_dtype")
"""What `vllm bench serve --metadata KEY=VALUE` can add to a result."""

Result = dict[str, Any]


def _documents(path: Path) -> list[Any]:
    """One JSON value, or several in a row, as `--append-result` writes them."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES // 2**20} MiB. Save it without --save-detailed.")
    found, decoder, at = [], json.JSONDecoder(), 0
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
        while at < len(text):
            while text[at].isspace():
                at += 1
            value, at = decoder.raw_decode(text, at)
            found += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    return found


def _numbers(result: Result, key: str, most: float = MAX_TOKENS) -> Floats:
    given = result.get(key)
    values: list[Any] = given if isinstance(given, list) else [given]
    if not all(type(value) in (int, float) and 0 <= value <= most for value in values):
        raise InputError(f"{key} is {'missing' if given is None else 'not made of numbers from 0 up'}.")
    return np.array(values, dtype=np.float64)


def _positive(result: Result, key: str) -> float:
    values = _numbers(result, key, math.inf)
    if len(values) != 1 or not 0 < values[0] < math.inf:
        raise InputError(f"{key} must be one number above 0.")
    return float(values[0])


def _answered(result: Result) -> dict[str, Floats]:
    """The columns of `--save-detailed`, without the requests that failed. `request` counts from 1."""
    keys: list[str] = [key for key in ("input_lens", "output_lens", "ttfts", "start_times") if key in result]
    columns = {key: _numbers(result, key, 1e12 if key == "start_times" else MAX_TOKENS) for key in keys}
    errors = result.get("errors") or [""] * len(columns["ttfts"])
    if not isinstance(errors, list) or len({len(errors), *map(len, columns.values())}) > 1:
        raise InputError(f"{', '.join(keys)} and errors do not have one entry for each request.")
    answered = (
        (columns["ttfts"] > 0) & (columns["input_lens"] >= 1) & ~np.array([bool(e) for e in errors], bool)
    )
    if not answered.any():
        raise InputError("no request succeeded.")
    return {key: column[answered] for key, column in columns.items()} | {
        "request": np.flatnonzero(answered).astype(np.float64) + 1
    }


def _lengths(result: Result, detail: dict[str, Floats], kind: str) -> Floats:
    if f"{kind}_lens" in detail:
        return np.maximum(detail[f"{kind}_lens"], 1)
    completed = len(detail["ttfts"]) if detail else math.ceil(_positive(result, "completed"))
    check_size(completed, 0)
    return np.full(
        completed, min(max(round(_positive(result, f"total_{kind}_tokens") / completed), 1), MAX_TOKENS)
    )


def _arrivals(result: Result, detail: dict[str, Floats], requests: int) -> tuple[int | None, Floats | None]:
    """The clients of a closed loop, or else the times at which the requests were sent."""
    clients = math.ceil(_positive(result, "max_concurrency")) if result.get("max_concurrency") else None
    if result.get("request_rate", "inf") in ("inf", math.inf, None):
        return min(clients or requests, requests), None
    if "start_times" in detail:
        return None, detail["start_times"] - detail["start_times"].min()
    if clients:
        raise InputError("it limits both the rate and the concurrency. Run it again with --save-detailed.")
    shape = _positive(result, "burstiness") if "burstiness" in result else 1.0
    gaps = np.random.default_rng(0).gamma(shape, 1.0, requests)
    return None, np.cumsum(gaps) * requests / (gaps.sum() * _positive(result, "request_rate"))


def _add_bench(found: Measurements, result: Result, server: Server, place: str) -> None:
    detail = _answered(result) if {"ttfts", "input_lens"} <= result.keys() else {}
    prompts = _lengths(result, detail, "input")
    server.kv_room_bytes(prompts.max())
    if result.get("max_concurrency") == 1 and (detail or not result.get("mean_tpot_ms")):
        times = (
            zip(*(detail[key] for key in ("request", "input_lens", "ttfts")), strict=True)
            if detail
            else [(0, prompts[0], _positive(result, "mean_ttft_ms") / 1e3)]
        )
        for request, tokens, ttft_s in times:
            at = f"{place}, request {request:.0f}" if request else place
            found.points.append(request_point(server, "vllm", at, "recompute", int(tokens), float(ttft_s)))
        if result.get("mean_tpot_ms"):
            context = round(float(np.mean(prompts + _lengths(result, detail, "output") / 2)))
            found.points.append(
                decode_point(server, "vllm", place, 1, context, _positive(result, "mean_tpot_ms") / 1e3)
            )
        return
    if result.get("failed") or (detail and len(prompts) < len(result["ttfts"])):
        raise InputError("some requests failed, so the load on the server is unknown. Run it again.")
    if not result.get("mean_tpot_ms"):
        raise InputError("a run under load needs mean_tpot_ms.")
    outputs = _lengths(result, detail, "output")
    check_size(len(outputs), int(outputs.sum()))
    ttft_s, tpot_s = (_positive(result, f"mean_{name}_ms") / 1e3 for name in ("ttft", "tpot"))
    clients, times_s = _arrivals(result, detail, len(prompts))
    order = np.arange(len(prompts)) if times_s is None else np.argsort(times_s, kind="stable")
    prompts_in_order, outputs_in_order = (lengths[order].astype(np.int64) for lengths in (prompts, outputs))
    times_s = None if times_s is None else times_s[order]
    found.loads.append(
        LoadRun(
            Deployment(server),
            generated(prompts_in_order, outputs_in_order, times_s, clients),
            place,
            ttft_s,
            tpot_s,
        )
    )


def _bench_server(result: Result, servers: Servers, folder: Path) -> Server:
    if cause := next((words for key, words in _NOT_MODELLED.items() if result.get(key)), None):
        raise InputError(f"it was run with {cause}, which is not modelled. Run it again without.")
    stated: dict[str, Any] = {key: str(result[key]) for key in _METADATA if result.get(key)}
    if result.get("model_id"):
        stated["model"] = str(result["model_id"])
    if missing := [f"--{key}" for key in servers.unnamed if key not in stated]:
        raise InputError(
            f"this JSON result of `vllm bench serve` does not say what it ran on. Add {' and '.join(missing)}, "
            "and --tp, --dtype or --kv-dtype if the server had them."
        )
    for key in {"tp", "dp"} & stated.keys():
        if not (stated[key].isascii() and stated[key].isdecimal() and len(stated[key]) < 6):
            raise InputError(f"{key} is {stated[key]!r:.40}. Write a whole number.")
        stated[key] = int(stated[key])
    return servers.named(folder, **stated)


def _probe_times(path: Path, servers: Servers) -> Measurements:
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


def read_results(path: Path, servers: Servers) -> Measurements:
    documents, found = _documents(path), Measurements()
    keys = set(documents[0]) if documents and isinstance(documents[0], dict) else set()
    if "rows" in keys or {"format", "protocol"} <= keys:
        return _probe_times(path, servers)
    for number, result in enumerate(documents or [None], start=1):
        place = path.name if len(documents) < 2 else f"{path.name}, result {number}"
        try:
            if not (isinstance(result, dict) and {"mean_ttft_ms", "ttfts"} & result.keys()):
                raise InputError(
                    "this JSON is neither a result of `vllm bench serve --save-result` nor the probe's step times."
                )
            _add_bench(found, result, _bench_server(result, servers, path.parent), place)
        except InputError as error:
            raise InputError(f"{path.parent / place}: {error}") from None
    return found
