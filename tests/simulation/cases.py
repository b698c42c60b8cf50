"""Small seeded logs and servers for the simulator's tests."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cachecliff.hardware.specs import Tier, tier_fields
from cachecliff.serving.step_time import LinearStep, StepTime
from cachecliff.simulator import Deployment
from cachecliff.simulator.layout import layout_of
from cachecliff.traces import Trace
from cachecliff.traces.ragged import offsets_of

REFERENCES = Path(__file__).parents[2] / "resources/serving/vllm-scheduler"
TEN_MS = LinearStep(0.01, 0, 0, 0).step_time()


def trace_of(ids, prompts, outputs, times_s, size, **more):
    return Trace(
        offsets_of(np.array([len(row) for row in ids])),
        np.array([one for row in ids for one in row], np.int32),
        1 + max(max(row, default=0) for row in ids),
        size,
        False,
        np.array(prompts),
        np.arange(len(ids)),
        np.array(outputs),
        np.rint(np.array(times_s) * 1e9).astype(np.int64),
        **more,
    )


def random_trace(rng, size, requests=40, gap_s=0.05, most_outputs=40):
    """Each prompt takes some or all of an earlier one, and adds blocks of its own."""
    ids, named = [[]], 0
    for _ in range(requests):
        earlier, new = ids[rng.integers(len(ids))], int(rng.integers(5))
        ids.append([*earlier[: rng.integers(2 * len(earlier) + 1)], *range(named, named + new)])
        named += new
    prompts = [max(1, len(row) * size + rng.integers(size) * rng.integers(2)) for row in ids[1:]]
    times_s = np.cumsum(rng.exponential(gap_s, requests) * (rng.random(requests) < 0.8))
    return trace_of(ids[1:], prompts, rng.integers(1, most_outputs + 1, requests), times_s - times_s[0], size)


def random_step(rng):
    delays = rng.random(2) * (0.02, 0.001) * rng.integers(2)
    return StepTime(
        lambda tokens: 0.003 + 1e-4 * tokens**0.8, rng.random(9) * 1e-5, int(rng.choice([0, 20])), *delays
    )


def tier(text):
    return Tier.parse(tier_fields(text), "")


def with_tiers(deployment: Deployment, block_tokens, *blocks, keys=""):
    """Tiers that hold so many blocks each."""
    size = layout_of(deployment, block_tokens).lanes[0].tier_bytes
    return replace(deployment, tiers=tuple(tier(f"ddr={count * size}B{keys}") for count in blocks))
