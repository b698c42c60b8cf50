"""The time to first token of one request on an idle server."""

from dataclasses import asdict, dataclass

from cachecliff.closed_form.retrieval import Prefix, effective_tier, serve
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.hardware.specs import HBM_NAMES, Tier, tier_fields
from cachecliff.serving.server import MAX_TOKENS, Server
from cachecliff.serving.step_time import step_time_of
from cachecliff.settings import count, setting
from cachecliff.units import show_bytes


@dataclass(frozen=True)
class Prompt:
    """Its first `cached_tokens` are in `tier`."""

    prompt_tokens: int = setting(0, count, "The length of the prompt.")
    cached_tokens: int = setting(0, count, "How much of the prompt is cached.")
    tier: str | None = setting(
        None,
        str,
        "Where it is cached: hbm, ddr, lpddr, cxl or storage. Add your own figures like "
        "nvme,bandwidth=7GB/s,latency=1ms.",
    )

    def __post_init__(self) -> None:
        if not 1 <= self.prompt_tokens <= MAX_TOKENS:
            raise InputError(f"give the prompt's length with --prompt-tokens, from 1 to {MAX_TOKENS:,}.")
        if not 0 <= self.cached_tokens <= self.prompt_tokens:
            raise InputError(
                f"--cached-tokens is {self.cached_tokens:,}. Give 0 to the prompt's {self.prompt_tokens:,}."
            )
        if self.cached_tokens and not self.tier:
            raise InputError(
                "--cached-tokens needs --tier, to say where they are: hbm, ddr, lpddr, cxl or storage."
            )


@dataclass(frozen=True)
class RequestTimes:
    """`kv_bytes` is one copy of the whole prompt's KV, summed over the GPUs that share it.

    `kv_hbm_bytes` and `kv_tier_bytes` are what the engine holds of it in HBM and loads from a tier, with the
    copies that arise when there are more GPUs than key-value heads.
    """

    ttft_s: float
    kv_bytes: int
    kv_hbm_bytes: int
    kv_tier_bytes: int
    weight_bytes: int
    server: str
    engine: str
    dtype: str
    kv_dtype: str
    prompt_tokens: int
    cached_tokens: int
    tier: str | None
    path: str
    """`recompute`, `hbm` or `load`."""
    recompute_s: float
    breakdown: dict[str, float]
    decode_step_s: float
    front_end_s: float
    """What a client waits besides `ttft_s`, for HTTP and tokenising. `simulate` includes it."""
    evidence: Evidence


def first_token(server: Server, asked: Prompt) -> RequestTimes:
    prompt_tokens, cached_tokens, tier = asked.prompt_tokens, asked.cached_tokens, asked.tier
    prompt, cached = float(prompt_tokens), float(min(cached_tokens, prompt_tokens - 1))
    server.kv_room_bytes(prompt)
    nothing, prefix = (Prefix.of(server, prompt, tokens) for tokens in (0.0, cached))
    if tier and tier.strip().lower() not in HBM_NAMES:
        fields, needed = tier_fields(tier), float(server.storage.load_bytes(cached))
        below = Tier.parse({"capacity": 0} | fields, "--tier")
        if "capacity" in fields and below.capacity_bytes < needed:
            raise InputError(
                f"--tier {tier} cannot hold {cached_tokens:,} cached tokens, which take {show_bytes(needed)}. "
                "Give a larger size, or none."
            )
        tier, path, service = below.kind, "load", serve([nothing, prefix], [effective_tier(server, below)])
    else:
        tier, path, service = tier and "hbm", "hbm", serve([prefix], [])
    operators = server.prefill(prompt, service.reused_tokens)
    breakdown = asdict(operators) | {"load_s": service.seconds - operators.total_s}
    front_end = step_time_of(server)
    return RequestTimes(
        ttft_s=float(service.seconds),
        kv_bytes=round(float(server.kv_bytes(prompt))),
        kv_hbm_bytes=round(float(server.storage.running_bytes(prompt))),
        kv_tier_bytes=round(float(server.storage.load_bytes(prompt))),
        weight_bytes=server.weight_bytes,
        server=server.title,
        engine=server.engine,
        dtype=server.dtype,
        kv_dtype=server.kv_dtype,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        tier=tier,
        path=path if service.reused_tokens else "recompute",
        recompute_s=float(nothing.prefill_s),
        breakdown={name: float(seconds) for name, seconds in breakdown.items()},
        decode_step_s=float(server.decode(1.0, prompt).total_s),
        front_end_s=front_end.request_delay_s
        - server.constants.request_overhead_s
        + front_end.prompt_token_delay_s * prompt,
        evidence=Evidence.MODELLED,
    )
