"""Headroom: how far the GPU cache falls short of a cache with no size limit."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.reuse.controls import Replay
from cachecliff.reuse.curves import Curve, engine_curve, flat_curve
from cachecliff.reuse.optimum import engine_optimum, flat_optimum
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import SourceFile, Trace

CAPTURED_PERCENT = (50, 90, 99)


@dataclass(frozen=True)
class Capture:
    """The smallest LRU capacity, GPU included, that wins this much of the headroom."""

    percent: int
    total_blocks: int
    total_tokens: int


@dataclass(frozen=True)
class Rates:
    """Rates run from 0 to 1. `reachable_share` is None if nothing repeats. The last two come on request."""

    ceiling: float
    gpu_hit_rate: float
    reachable_share: float | None
    headroom_pp: float
    captures: tuple[Capture, ...]
    tier_hit_rate: float | None
    optimal_hit_rate: float | None


@dataclass(frozen=True)
class FlatCount(Rates):
    """Every block id is one lookup. After a warm-up, `distinct_blocks` are those not seen during it."""

    lookups: int
    distinct_blocks: int
    first_lookup_share: float
    gpu_hits: int
    optimal_hits: int | None


@dataclass(frozen=True)
class EngineCount(Rates):
    """Prompt tokens that an engine does not compute again."""

    prompt_tokens: int
    reachable_tokens: int
    gpu_hit_tokens: int
    optimal_hit_tokens: int | None


@dataclass(frozen=True)
class Oversized:
    """The prompts that are longer than the GPU cache, and their share of all prompt tokens."""

    requests: int
    token_share: float
    longest_tokens: int


@dataclass(frozen=True, repr=False)
class Offload:
    """Both counts of one replay."""

    requests: int
    warmup_requests: int
    block_tokens: int
    gpu_blocks: int
    tier_blocks: int | None
    order: str
    log_format: str
    evidence: Evidence
    flat: FlatCount
    engine: EngineCount
    sources: tuple[SourceFile, ...]
    assumptions: tuple[str, ...]
    flat_curve: Curve = field(repr=False, compare=False)
    engine_curve: Curve = field(repr=False, compare=False)
    oversized: Oversized | None


def offload_of(trace: Trace, replay: Replay) -> Offload:
    """Both counts of a trace to which the replay's controls have been applied."""
    size, gpu_blocks, warmup = trace.block_tokens, replay.blocks(trace), replay.warmup
    tier_blocks = None if replay.tier_tokens is None else replay.tier_tokens // size
    name = trace.sources[0].name if trace.sources else "the trace"
    if warmup >= trace.requests:
        raise InputError(
            f"{name}: a warm-up of {warmup:,} leaves none of its {trace.requests:,} requests to count."
        )
    with ThreadPoolExecutor(1) as other:
        pending = other.submit(flat_curve, trace, warmup)
        engine, flat = engine_curve(trace, warmup), pending.result()
    if not flat.total:
        raise InputError(f"{name}: no counted prompt fills a block of {size} tokens. Use smaller blocks.")
    best_flat = flat_optimum(trace, gpu_blocks, warmup) if replay.optimal else None
    best_engine = engine_optimum(trace, gpu_blocks, warmup) if replay.optimal else None
    return Offload(
        requests=trace.requests,
        warmup_requests=warmup,
        block_tokens=size,
        gpu_blocks=gpu_blocks,
        tier_blocks=tier_blocks,
        order=trace.order,
        log_format=trace.format,
        evidence=trace.evidence,
        flat=FlatCount(
            **vars(rates_at(flat, gpu_blocks, size, tier_blocks, best_flat)),
            lookups=flat.total,
            distinct_blocks=flat.total - flat.reachable,
            first_lookup_share=(flat.total - flat.reachable) / flat.total,
            gpu_hits=flat.hits_at(gpu_blocks),
            optimal_hits=best_flat,
        ),
        engine=EngineCount(
            **vars(rates_at(engine, gpu_blocks, size, tier_blocks, best_engine)),
            prompt_tokens=engine.total,
            reachable_tokens=engine.reachable,
            gpu_hit_tokens=engine.hits_at(gpu_blocks),
            optimal_hit_tokens=best_engine,
        ),
        sources=trace.sources,
        assumptions=trace.assumptions,
        flat_curve=flat,
        engine_curve=engine,
        oversized=oversized_prompts(trace.prompt_tokens[warmup:], gpu_blocks * size),
    )


def oversized_prompts(prompt_tokens: Ints, cache_tokens: int) -> Oversized | None:
    over = prompt_tokens[prompt_tokens > min(cache_tokens, 2**62)]
    return (
        Oversized(len(over), float(over.sum() / prompt_tokens.sum()), int(over.max())) if len(over) else None
    )


def rates_at(
    curve: Curve,
    gpu_blocks: int,
    block_tokens: int,
    tier_blocks: int | None = None,
    optimum: int | None = None,
) -> Rates:
    gpu = curve.hits_at(gpu_blocks)
    room = curve.reachable - gpu
    sizes = {p: max(gpu_blocks, curve.capacity_for(gpu - (-room * p // 100))) for p in CAPTURED_PERCENT}
    return Rates(
        ceiling=curve.reachable / curve.total,
        gpu_hit_rate=gpu / curve.total,
        reachable_share=gpu / curve.reachable if curve.reachable else None,
        headroom_pp=100 * room / curve.total,
        captures=tuple(Capture(percent, blocks, blocks * block_tokens) for percent, blocks in sizes.items()),
        tier_hit_rate=None if tier_blocks is None else curve.hits_at(gpu_blocks + tier_blocks) / curve.total,
        optimal_hit_rate=None if optimum is None else optimum / curve.total,
    )
