"""The controls of any trace, and the points at which its curves are drawn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cachecliff.reuse.controls import Replay, arrange
from cachecliff.reuse.offload import Offload, offload_of
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.trace import Trace

_POINTS_PER_DOUBLING = 6


@dataclass(frozen=True)
class ControlPoint:
    """The headroom with one flag changed: `regroup`, `requests`, `order` or `interleave`."""

    control: str
    setting: int | str
    flat_pp: float
    engine_pp: float


@dataclass(frozen=True)
class CurvePoint:
    capacity_tokens: int
    flat_hit_rate: float
    engine_hit_rate: float


def control_points(trace: Trace, gpu_tokens: int) -> list[ControlPoint]:
    """Each from a cold start, with the GPU cache held at the same number of tokens."""
    points = []
    for control, setting in _settings(trace, gpu_tokens):
        changed = arrange(trace, **{control: setting})  # type: ignore[arg-type]
        if changed.tree.counts.any():
            answer = offload_of(changed, Replay(gpu_tokens))
            points.append(ControlPoint(control, setting, answer.flat.headroom_pp, answer.engine.headroom_pp))
    return points


def _settings(trace: Trace, gpu_tokens: int) -> Iterator[tuple[str, int | str]]:
    largest = max(min(gpu_tokens, MAX_TOKENS), trace.block_tokens)
    yield from (("regroup", size) for bits in range(4) if (size := trace.block_tokens << bits) <= largest)
    yield from (("requests", n) for n in sorted({max(trace.requests >> bits, 1) for bits in range(6)}))
    yield from (("order", order) for order in (("file",) if trace.times_ns is None else ("time", "file")))
    if trace.conversations is not None:
        total = len(np.unique(trace.conversations))
        # The change comes early, where the conversations in flight first outgrow the cache.
        steps = {*(1 << bits for bits in range(9)), *(1 << bits for bits in range(10, 32, 2))}
        yield from (("interleave", n) for n in sorted({min(step, total) for step in steps}))


def curve_points(answer: Offload) -> list[CurvePoint]:
    """Exact hit rates from well below the GPU cache to past where both curves are level."""
    flat, engine, gpu_blocks = answer.flat_curve, answer.engine_curve, max(answer.gpu_blocks, 1)
    level = max(flat.level_blocks, engine.level_blocks) + 1
    low, high = max(min(gpu_blocks, level) // 32, 1), 2 * max(gpu_blocks, level)
    steps = range(_POINTS_PER_DOUBLING * high.bit_length())
    capacities = {gpu_blocks, *(round(2 ** (step / _POINTS_PER_DOUBLING)) for step in steps)}
    return [
        CurvePoint(
            blocks * answer.block_tokens,
            flat.hits_at(blocks) / flat.total,
            engine.hits_at(blocks) / engine.total,
        )
        for blocks in sorted(capacities)
        if low <= blocks <= high
    ]
