"""What a server's Prometheus metrics say happened between two scrapes."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from cachecliff.errors import InputError

_ENGINES = ("vllm:", "sglang:", "llamacpp:")
_RANKS = ("tp_rank", "pp_rank")


@dataclass(frozen=True)
class Scraped:
    """None stands for what the server does not publish. `cache_tokens` is for one scheduler."""

    requests: float | None = None
    cache_tokens: float | None = None
    block_tokens: float | None = None
    hit_rate: float | None = None
    preemptions: float | None = None
    queue_mean_s: float | None = None


def _samples(text: str, place: str) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = {}
    try:
        for family in text_string_to_metric_families(text):
            # Each rank of one scheduler may publish the same figures.
            for sample in (s for s in family.samples if all(s.labels.get(r, "0") == "0" for r in _RANKS)):
                found.setdefault(sample.name.removesuffix("_total"), []).append(sample)
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{place}: not Prometheus metrics ({error!s:.80}). Save the server's /metrics."
        ) from None
    if not any(name.startswith(_ENGINES) for name in found):
        raise InputError(
            f"{place}: it has no metric of vLLM, SGLang or llama.cpp. Save the server's /metrics."
        )
    return found


def _cache(samples: dict[str, list[Sample]]) -> tuple[float | None, float | None]:
    for labels in (one.labels for one in samples.get("vllm:cache_config_info", ())):
        if labels.get("num_gpu_blocks", "").isdecimal() and labels.get("block_size", "").isdecimal():
            return (int(labels["num_gpu_blocks"]) - 1) * int(labels["block_size"]), int(labels["block_size"])
    return next((one.value for one in samples.get("sglang:max_total_num_tokens", ())), 0) or None, None


def between(before: str, after: str, places: tuple[str, str] = ("before", "after")) -> Scraped:
    first, last = _samples(before, places[0]), _samples(after, places[1])

    def rise(*names: str) -> float | None:
        """Of the first of these counters that the server has. One that has not yet counted may be absent."""
        for name in (name for name in names if name in last):
            old, new = (sum(one.value for one in samples.get(name, ())) for samples in (first, last))
            if not new >= old:
                raise InputError(
                    f"{places[1]}: {name} is lower than in {places[0]}. The two are swapped, or the server restarted."
                )
            return new - old
        return None

    prompts = rise("vllm:prefix_cache_queries", "sglang:prompt_tokens")
    hits = (rise("vllm:prefix_cache_hits", "sglang:cached_tokens") or 0) + (
        rise("vllm:external_prefix_cache_hits") or 0
    )
    waited_s, waits = (
        rise(f"vllm:request_queue_time_seconds_{part}", f"sglang:queue_time_seconds_{part}")
        for part in ("sum", "count")
    )
    return Scraped(
        rise("vllm:request_success", "sglang:num_requests"),
        *_cache(last),
        hit_rate=min(hits / prompts, 1) if prompts else None,
        preemptions=rise("vllm:num_preemptions", "sglang:num_retracted_requests"),
        queue_mean_s=(waited_s or 0) / waits if waits else None,
    )
