"""The results of `vllm bench serve` and of SGLang's benchmark, which began as one script and share most keys."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cachecliff.calibration.benchmarks.benchmark import (
    Benchmark,
    Floats,
    SentRequests,
    at,
    closed_loop,
    drawn,
    numbers,
    positive,
)
from cachecliff.errors import InputError
from cachecliff.records import Json

_FIGURES = {
    "ttft_mean_s": ("mean_ttft_ms", 1e-3),
    "ttft_p99_s": ("p99_ttft_ms", 1e-3),
    "tpot_mean_s": ("mean_tpot_ms", 1e-3),
    "output_tokens_per_s": ("output_throughput", 1.0),
}
_LISTS = ("input_lens", "output_lens", "ttfts", "itls", "start_times", "cached_tokens", "errors")
_METADATA = ("gpu", "tp", "dp", "dtype", "kv_dtype")
"""What `vllm bench serve --metadata KEY=VALUE` can add to a result."""
_SGLANG_KEYS = {"server_info", "dataset_name", "mean_e2e_latency_ms"}
_LONGEST_REPLIES = 20
"""No request is taken to last more than this many times the mean."""


def is_result(value: Any) -> bool:
    return isinstance(value, dict) and bool({"mean_ttft_ms", "ttfts"} & value.keys())


def _mean_length(result: Json, kind: str, requests: float) -> float:
    return positive(result.get(f"total_{kind}_tokens"), f"total_{kind}_tokens") / requests


def _detailed(result: Json) -> SentRequests:
    lists = {key: result[key] for key in _LISTS if result.get(key) is not None}
    if not all(isinstance(one, list) for one in lists.values()) or len(set(map(len, lists.values()))) > 1:
        raise InputError(f"{', '.join(lists)} do not have one entry for each request.")

    def column(key: str) -> Floats | None:
        return numbers(lists[key], key) if key in lists else None

    prompts, ttft_s = numbers(lists["input_lens"], "input_lens"), numbers(lists["ttfts"], "ttfts")
    answered = (ttft_s > 0) & (prompts >= 1)
    if (outputs := column("output_lens")) is None:
        stated = result.get("total_output_tokens") and _mean_length(result, "output", max(answered.sum(), 1))
        outputs = np.full(len(prompts), float(round(stated or 1)))
    tpot_s = None
    if "itls" in lists:
        # A gap is between two chunks, and a chunk may hold several tokens.
        decoding_s = [
            numbers(gaps if isinstance(gaps, list) else [""], "itls").sum() for gaps in lists["itls"]
        ]
        tpot_s = np.where(
            (outputs > 1) & (np.array(decoding_s) > 0), decoding_s / np.maximum(outputs - 1, 1), np.nan
        )
    errors = lists.get("errors", [""] * len(prompts))
    # A traceback ends with its cause.
    errors = ["".join(str(one or "").strip().splitlines()[-1:]) for one in errors]
    return SentRequests.of(
        prompts,
        outputs,
        start_s=column("start_times"),
        ttft_s=ttft_s,
        tpot_s=tpot_s,
        cached_tokens=column("cached_tokens"),
        errors=[one or ("" if ok else "no token came") for one, ok in zip(errors, answered, strict=True)],
    )


def _summarised(result: Json) -> SentRequests:
    completed = positive(result.get("completed"), "completed")
    share: Any = (
        result.get("random_range_ratio") if str(result.get("dataset_name")).startswith("random") else 1
    )
    prompt_tokens, output_tokens = (_mean_length(result, kind, completed) for kind in ("input", "output"))
    return drawn(
        completed,
        prompt_tokens,
        output_tokens,
        share if type(share) in (int, float) and 0 <= share <= 1 else 1,
    )


def _server(result: Json) -> Json:
    stated: Json = {key: str(result[key]) for key in _METADATA if result.get(key)}
    info = at(result, "server_info")
    if model := result.get("model_id") or at(info, "model_path"):
        stated["model"] = str(model)
    if at(info, "tp_size"):
        # With data-parallel attention, SGLang's tp_size counts the GPUs of all ranks.
        ranks = positive(at(info, "dp_size") or 1, "dp_size")
        gpus, split = positive(info["tp_size"], "tp_size"), bool(info.get("enable_dp_attention"))
        stated |= {"engine": "sglang", "tp": round(gpus / ranks if split else gpus)}
        stated["dp" if split else "replicas"] = round(ranks)
    return stated


def _arrivals(result: Json, sent: SentRequests, figures: dict[str, float]) -> tuple[int | None, float | None]:
    """The clients of a closed loop, or else the span of an open one whose times were not kept."""
    limit, rate = result.get("max_concurrency"), result.get("request_rate")
    clients = min(math.ceil(positive(limit, "max_concurrency")), len(sent)) if limit else None
    unpaced = rate in ("inf", math.inf, None)
    if sent.has_starts and sent.counted.any() and not (unpaced and clients):
        if np.isnan(sent.tpot_s).all():
            sent = replace(sent, tpot_s=np.full(len(sent), figures.get("tpot_mean_s", 0)))
        return closed_loop(sent, clients) if clients else None, None
    reply_s = figures.get("ttft_mean_s", 0) + figures.get("tpot_mean_s", 0) * (sent.output_tokens.mean() - 1)
    duration_s = positive(result["duration"], "duration") if result.get("duration") else math.nan
    if unpaced and not clients:
        # A trace that keeps its own times states no rate either. In a burst, some request lasts the whole run.
        each_s = (sent.ttft_s + sent.tpot_s * sent.output_tokens)[sent.counted]
        longest_s = np.nanmax(each_s) if np.isfinite(each_s).any() else _LONGEST_REPLIES * reply_s
        return None if longest_s < duration_s / 2 else len(sent), None
    if unpaced or rate == "trace":
        return clients if unpaced else None, None
    span_s = len(sent) / positive(rate, "request_rate")
    if clients and len(sent) * reply_s / duration_s >= 0.85 * clients:
        return clients, None
    if clients and not len(sent) * reply_s / duration_s <= 0.6 * clients:
        raise InputError(
            "it limits both the rate and the concurrency, and does not say when requests were sent. Run it again "
            "with one limit, or with vLLM's --save-detailed."
        )
    if _SGLANG_KEYS & result.keys() and duration_s > 0:
        # vLLM scales its drawn gaps to the rate. SGLang does not, so its span varies from run to run.
        chance = 2 / math.sqrt(len(sent))
        span_s = float(np.clip(duration_s - reply_s, span_s / (1 + chance), span_s * (1 + chance)))
    return None, span_s


def read_result(result: Json, place: str) -> Benchmark:
    sent = _detailed(result) if result.get("ttfts") and result.get("input_lens") else _summarised(result)
    figures = sent.figures | {
        key: positive(result[name], name) * unit for key, (name, unit) in _FIGURES.items() if result.get(name)
    }
    asked, completed, failed = np.nan_to_num(
        numbers([result.get(key) for key in ("num_prompts", "completed", "failed")], "the count of requests")
    )
    hits = at(result, "cache_report", "cache_hit_rate_pct")
    shared = [result.get(key) for key in ("gsp_num_groups", "gsp_system_prompt_len")]
    features = {
        "speculation": result.get("spec_decode_acceptance_rate") or result.get("accept_length"),
        "ramp": result.get("ramp_up_strategy"),
        "sglang": result.get("backend") in ("sglang", "sglang-native"),
    }
    groups, tokens = (math.ceil(positive(one, "a gsp_ key")) for one in shared) if all(shared) else (0, 0)
    return Benchmark(
        "SGLang's benchmark" if _SGLANG_KEYS & result.keys() else "vllm bench serve",
        place,
        sent,
        figures,
        *_arrivals(result, sent, figures),
        burstiness=1e6
        if result.get("burstiness") == math.inf
        else positive(result.get("burstiness", 1), "burstiness"),
        failures=int(max(sent.failed.sum(), failed, asked - completed if completed else 0)),
        hit_rate=None if hits is None else float(numbers([hits], "cache_hit_rate_pct")[0]) / 100,
        shared_prefixes=(groups, tokens) if groups else None,
        server=_server(result),
        features=tuple(name for name, seen in features.items() if seen),
    )
