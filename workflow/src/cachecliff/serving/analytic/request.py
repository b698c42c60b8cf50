"""The time to first token of one request on an idle server."""

from dataclasses import asdict, dataclass
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.hardware.specs import HBM_NAMES, Tier, tier_fields
from cachecliff.serving.analytic.retrieval import Prefix, level_of, serve
from cachecliff.serving.server import MAX_TOKENS, Server, build_server
from cachecliff.units import count, show_bytes

NEVER_VALIDATED = (
    "storage",
    "CXL",
    "mixture-of-experts and hybrid models",
    "models under 6B",
    "loads from host memory (calibrated only)",
    "decode",
    "queueing",
)


@dataclass(frozen=True)
class Validation:
    """How far a predicted time can be trusted. `mean_error` is a share."""

    mean_error: float | None
    statement: str
    never_validated: tuple[str, ...]
    caveats: tuple[str, ...]

    @classmethod
    def of(cls, server: Server, longest_prompt_tokens: float) -> "Validation":
        calibration = server.calibration
        statement = (
            f"{calibration.accuracy} The model's form was chosen with the published points in view. "
            f"Never validated: {', '.join(NEVER_VALIDATED)}."
        )
        caveats = server.model.context_caveats(longest_prompt_tokens) + server.caveats()
        return cls(calibration.held_out_error, statement, NEVER_VALIDATED, caveats)


@dataclass(frozen=True)
class FirstToken:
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
    evidence: Evidence
    validation: Validation


def predict_ttft(
    model: str,
    gpu: str,
    prompt_tokens: int | str,
    *,
    tp: int = 1,
    dp: int = 1,
    engine: str = "vllm",
    dtype: str | None = None,
    kv_dtype: str | None = None,
    cached_tokens: int | str = 0,
    tier: str | None = None,
    calibration: Path | str | None = None,
) -> FirstToken:
    """Predict one request whose first `cached_tokens` are in `tier`. See `cachecliff ttft --help`."""
    prompt_tokens, cached_tokens = (
        count(n) if isinstance(n, str) else n for n in (prompt_tokens, cached_tokens)
    )
    if not 1 <= prompt_tokens <= MAX_TOKENS:
        raise InputError(f"--prompt-tokens is {prompt_tokens:,}. Give 1 to {MAX_TOKENS:,}.")
    if not 0 <= cached_tokens <= prompt_tokens:
        raise InputError(f"--cached-tokens is {cached_tokens:,}. Give 0 to the prompt's {prompt_tokens:,}.")
    if cached_tokens and not tier:
        raise InputError(
            "--cached-tokens needs --tier, to say where they are: hbm, ddr, lpddr, cxl or storage."
        )
    calibration = Path(calibration) if isinstance(calibration, str) else calibration
    server = build_server(model, gpu, tp, dtype, kv_dtype, calibration, engine=engine, dp=dp)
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
        tier, path, service = below.kind, "load", serve([nothing, prefix], [level_of(server, below)])
    else:
        tier, path, service = tier and "hbm", "hbm", serve([prefix], [])
    operators = server.prefill(prompt, service.reused_tokens)
    breakdown = asdict(operators) | {"load_s": service.seconds - operators.total_s}
    return FirstToken(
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
        evidence=Evidence.REPORTED,
        validation=Validation.of(server, prompt),
    )
