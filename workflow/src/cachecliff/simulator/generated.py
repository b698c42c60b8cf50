"""Workloads from lengths that the caller chose, as a benchmark sends them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cachecliff.evidence import Evidence
from cachecliff.simulator.workload import Workload, workload_of
from cachecliff.traces.ragged import offsets_of
from cachecliff.traces.trace import Trace

BLOCK_TOKENS = 16


def generated(
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    times_s: ArrayLike | None = None,
    concurrency: int | None = None,
    prefixes: Sequence[tuple[ArrayLike, int]] = (),
    block_tokens: int = BLOCK_TOKENS,
    max_tokens: str | None = None,
) -> Workload:
    """Each of `prefixes` is a group for every request, and the leading tokens that a group has in common.

    They are nested, outermost first: requests share a prefix only if they share those before it too.
    """
    prompts = np.asarray(prompt_tokens, np.int64)
    counts = prompts // block_tokens if prefixes else np.zeros_like(prompts)
    offsets, depths = offsets_of(counts), int(counts.max())
    blocks, named, start = np.empty(offsets[-1], np.int32), 0, 0
    groups = np.zeros_like(prompts)
    for labels, tokens in (*prefixes, (np.arange(len(prompts)), depths * block_tokens)):
        own = np.unique(np.asarray(labels), return_inverse=True)[1]
        groups = np.unique(groups * len(prompts) + own, return_inverse=True)[1]
        end = max(start, min(tokens // block_tokens, depths))
        for depth in range(start, end):
            long_enough = counts > depth
            blocks[offsets[:-1][long_enough] + depth] = (
                named + groups[long_enough] * (end - start) + depth - start
            )
        named, start = named + (int(groups.max()) + 1) * (end - start), end
    trace = Trace(
        offsets,
        blocks,
        named,
        block_tokens,
        partial_blocks=False,
        prompt_tokens=prompts,
        file_positions=np.arange(len(prompts)),
        output_tokens=np.broadcast_to(np.asarray(output_tokens, np.int64), prompts.shape),
        times_ns=None if times_s is None else np.rint(np.asarray(times_s) * 1e9).astype(np.int64),
        format="generated",
        evidence=Evidence.SYNTHETIC,
    )
    return workload_of(trace, concurrency=concurrency, ties="keep", max_tokens=max_tokens)
