"""The time of one step of a server: one forward pass over a batch of prefill chunks and decodes.

All that is not linear in a step depends on its token count alone. So a step takes a time that is looked
up by its tokens, plus a time for each of the `SUMS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.files import read_json
from cachecliff.hardware.calibration import Constants
from cachecliff.models.architecture import Numbers
from cachecliff.records import Document, RecordError
from cachecliff.records import decode as decode_record
from cachecliff.serving.work import Work, work_of

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

Floats = NDArray[np.float64]
MAX_STEP_S = 3600

SUMS = (
    "prefills",
    "prefill_tokens",
    "prefill_pairs",
    "prefill_context",
    "decodes",
    "decode_context",
    "near_pairs",
    "near_prefill_context",
    "near_decode_context",
)
"""Over the requests of a step. A chunk of n tokens that ends at context c has n · (c − n/2) pairs of a
query and a key. In the `near` sums a query sees no further back than `clip_tokens`."""


@dataclass(frozen=True, eq=False)
class StepTime:
    """A request reaches the scheduler `request_delay_s` after it arrives, plus a delay for each token."""

    by_tokens: Callable[[Floats], Numbers]
    per_sum: Floats
    clip_tokens: int = 0
    request_delay_s: float = 0.0
    prompt_token_delay_s: float = 0.0

    def table(self, most_tokens: int) -> Floats:
        return np.asarray(self.by_tokens(np.arange(most_tokens + 1, dtype=np.float64)))

    def seconds(self, sums: Floats) -> Numbers:
        """The last axis holds the `SUMS`."""
        tokens = sums[..., SUMS.index("prefill_tokens")] + sums[..., SUMS.index("decodes")]
        return self.by_tokens(tokens) + sums @ self.per_sum


def _by_tokens(work: Work, constants: Constants, tokens: Numbers) -> Numbers:
    gemm = (work.dense_16bit_s + work.experts_16bit_s) / constants.gemm_16bit
    gemm = gemm + (work.dense_fp8_s + work.experts_fp8_s) / constants.gemm_fp8
    read = work.dense_read_s + work.experts_read_s * (1 - (1 - work.active_share) ** tokens)
    each = gemm + work.activations_s / 0.8 + work.link_s / constants.all_reduce
    return each * tokens + read / 0.8 + work.layers * 48e-6 + work.collectives * 10e-6


def step_time_of(server: "Server") -> StepTime:
    work, constants = work_of(server), server.constants
    pair, near_pair = work.pair_s / constants.attention, work.near_pair_s / constants.attention
    read, near_read, state = work.context_read_s / 0.8, work.near_context_read_s / 0.8, work.state_s / 0.8
    per_sum = [state, 0, pair, read, state, read + pair, near_pair, near_read, near_read + near_pair]
    return StepTime(
        lambda tokens: _by_tokens(work, constants, tokens),
        np.array(per_sum, dtype=np.float64),
        int(work.clip_tokens),
        constants.request_overhead_s,
    )


@dataclass(frozen=True)
class LinearStep(Document):
    """The `--step-time` file."""

    KIND = "step-time"
    step_s: float
    token_s: float
    attended_pair_s: float
    context_token_s: float

    def step_time(self) -> StepTime:
        pair_s, context_s = self.attended_pair_s, self.context_token_s
        each = {
            "prefill_pairs": pair_s,
            "prefill_context": context_s,
            "decodes": -pair_s / 2,
            "decode_context": pair_s + context_s,
        }
        per_sum = np.array([each.get(name, 0.0) for name in SUMS], dtype=np.float64)
        return StepTime(lambda tokens: self.step_s + self.token_s * tokens, per_sum)


def read_step_time(path: Path) -> StepTime:
    try:
        step = decode_record(LinearStep, read_json(path), path)
    except RecordError as error:
        raise InputError(
            f'{error} A step-time file has "format": "cachecliff.step-time", "version": 1, and step_s, '
            "token_s, attended_pair_s and context_token_s in seconds."
        ) from None
    for name, seconds in vars(step).items():
        if not 0 <= seconds <= MAX_STEP_S:
            raise InputError(f"{path}: {name} is {seconds}. Give seconds, from 0 to {MAX_STEP_S:,}.")
    if not any(vars(step).values()):
        raise InputError(f"{path}: every time is 0, so no step would take any. Give step_s a time.")
    return step.step_time()
