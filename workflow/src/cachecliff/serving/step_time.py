"""The time of one step of a server: one forward pass over a batch of prefill chunks and decodes.

All that is not linear in a step depends on its token count alone. So a step takes a time that is looked
up by its tokens, plus a time for each of the `SUMS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.files import read_as
from cachecliff.hardware.calibration import Constants
from cachecliff.models.architecture import Numbers
from cachecliff.records import Document, RecordError
from cachecliff.serving.variation import Variation
from cachecliff.serving.work import Work, overlapped

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

Floats = NDArray[np.float64]
MAX_STEP_S = 3600
DECODE_TOKENS = 256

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

    def varied(self, by: Variation) -> "StepTime":
        """A step's first `DECODE_TOKENS` tokens are taken to be decodes."""

        def by_tokens(tokens: Floats) -> Numbers:
            decoding_s = self.by_tokens(np.minimum(tokens, DECODE_TOKENS))
            return by.decode * decoding_s + by.prefill * (self.by_tokens(tokens) - decoding_s)

        factors = [by.prefill if "prefill" in name or "pairs" in name else by.decode for name in SUMS]
        delays_s = by.front_end * self.request_delay_s, by.front_end * self.prompt_token_delay_s
        return StepTime(by_tokens, self.per_sum * factors, self.clip_tokens, *delays_s)


@dataclass(frozen=True)
class OperatorTimes:
    """One forward pass. `memory_s` is the part of the HBM traffic that arithmetic does not hide."""

    gemm_s: Numbers
    attention_s: Numbers
    communication_s: Numbers
    memory_s: Numbers
    overhead_s: Numbers

    @property
    def total_s(self) -> Numbers:
        return self.gemm_s + self.attention_s + self.communication_s + self.memory_s + self.overhead_s


def _exponent(overlap: Numbers, constants: Constants) -> Numbers:
    return np.maximum(overlap * constants.overlap, 1.0)


def token_times(work: Work, constants: Constants, tokens: Numbers) -> OperatorTimes:
    """The part of a step that depends only on its number of tokens."""
    c = constants
    multiplying = 1 / np.array([c.gemm_16bit, c.gemm_16bit * c.widened_gemm, c.gemm_fp8, c.gemm_fp4])
    reading = 1 / np.array([1, c.widened_read, 1, c.fp4_read])
    dense_s = tokens * (work.dense_s @ multiplying)
    experts_s = tokens * (work.experts_s @ multiplying) / c.expert_gemm
    # Tokens favour the same experts, so a batch touches fewer than independent choices would.
    touched = 1 - (1 - work.active_share) ** ((tokens * work.ranks) ** c.routing_spread)
    dense_read_s = (work.dense_read_s @ reading) / c.weight_read
    experts_read_s = touched * (work.experts_read_s @ reading) / c.expert_read
    weights_s = overlapped(dense_s, dense_read_s, _exponent(work.dense_overlap, c))
    weights_s += overlapped(experts_s, experts_read_s, _exponent(work.experts_overlap, c))
    side_s = work.dense_side_s @ multiplying + (work.experts_side_s @ multiplying) / c.expert_gemm
    passes_s = work.activations_s / c.activation_traffic + work.dispatch_s * c.dispatch_passes
    activations_s = tokens * (passes_s + side_s)
    communication_s = (
        (tokens * work.link_s + np.sqrt(tokens) * work.link_side_s) / c.all_reduce
        + work.collectives * c.collective_s
        + work.hops * c.hop_s
    )
    kernels_s = (
        work.launches_s * c.kernel_launch
        + work.layers * c.layer_s
        + work.expert_layers * c.expert_layer_s
        + work.latent_layers * c.latent_layer_s
        + work.quantised_layers * c.quantised_layer_s
        + work.recurrent_layers * c.recurrent_layer_s
        + work.wide_norms * c.wide_norm_s
    )
    busy_s = weights_s + activations_s + communication_s + kernels_s
    # A step too large for a CUDA graph is launched kernel by kernel, and the GPU may wait for the host.
    launching_s = work.layers * c.launch_layer_s + work.expert_layers * c.launch_expert_layer_s
    waiting_s = (tokens > work.graph_tokens) * (overlapped(busy_s, launching_s, 4) - busy_s)
    return OperatorTimes(
        gemm_s=dense_s + experts_s,
        attention_s=tokens * work.scan_s / c.attention,
        communication_s=communication_s,
        memory_s=weights_s - dense_s - experts_s + activations_s,
        overhead_s=kernels_s + waiting_s + work.synchronous * c.host_step_s,
    )


def sum_times(work: Work, constants: Constants) -> tuple[OperatorTimes, ...]:
    """The time for one more of each of the `SUMS`."""
    c = constants
    read = c.kv_read * c.fp8_kv_read**work.fp8_cache

    def times(
        attention_s: Numbers = 0.0, memory_s: Numbers = 0.0, overhead_s: Numbers = 0.0
    ) -> OperatorTimes:
        return OperatorTimes(0.0, attention_s, 0.0, memory_s, overhead_s)

    def decoding(pair_s: Numbers, read_s: Numbers, overlap: Numbers) -> OperatorTimes:
        attention_s = pair_s / c.attention
        return times(attention_s, overlapped(attention_s, read_s / read, _exponent(overlap, c)) - attention_s)

    state_s, sequence_s = 2 * work.state_s / c.kv_read, c.sequence_s + work.synchronous * c.host_sequence_s
    return (
        times(0.0, state_s, sequence_s),
        times(work.query_s / c.attention),
        times(work.pair_s / c.attention),
        times(memory_s=work.context_read_s / read),
        times(work.decode_query_s, state_s, sequence_s),
        decoding(work.decode_pair_s, work.context_read_s, work.overlap),
        times(work.near_pair_s / c.attention),
        times(memory_s=work.near_context_read_s / read),
        decoding(work.near_decode_pair_s, work.near_context_read_s, work.near_overlap),
    )


def step_time_of(
    server: "Server", scheduling: str = "async", tiered: bool = False, role: str = "both"
) -> StepTime:
    work, constants = replace(server.work, synchronous=float(scheduling == "sync")), server.constants
    step = StepTime(
        by_tokens=lambda tokens: token_times(work, constants, tokens).total_s,
        per_sum=np.array([times.total_s for times in sum_times(work, constants)], dtype=np.float64),
        clip_tokens=int(work.clip_tokens),
        request_delay_s=max(constants.request_overhead_s, constants.front_end_s),
        prompt_token_delay_s=constants.front_end_token_s,
    )
    by, upkeep = server.variation, 1 + tiered * constants.tier_step * server.variation.tier_step
    upkeep = 1 / constants.decode_pool if role == "decode" else upkeep
    by = replace(by, decode=by.decode * upkeep, prefill=by.prefill * upkeep)
    return step if by == Variation() else step.varied(by)


def prefill_sums(work: Work, prompt_tokens: Numbers, cached_tokens: Numbers) -> dict[str, Numbers]:
    """The first `cached_tokens` are in HBM already. The last token is always computed."""
    cached = np.minimum(cached_tokens, prompt_tokens - 1)

    def pairs(tokens: Numbers, span: Numbers) -> Numbers:
        inside: Numbers = np.minimum(tokens, span)
        return inside * (inside + 1) / 2 + (tokens - inside) * span

    return {
        "prefills": 1.0,
        "prefill_tokens": prompt_tokens - cached,
        "prefill_pairs": pairs(prompt_tokens, prompt_tokens) - pairs(cached, prompt_tokens),
        "prefill_context": prompt_tokens,
        "near_pairs": pairs(prompt_tokens, work.clip_tokens) - pairs(cached, work.clip_tokens),
        "near_prefill_context": np.minimum(prompt_tokens, work.clip_tokens),
    }


def decode_sums(work: Work, batch: Numbers, context_tokens: Numbers) -> dict[str, Numbers]:
    return {
        "decodes": batch,
        "decode_context": batch * context_tokens,
        "near_decode_context": batch * np.minimum(context_tokens, work.clip_tokens),
    }


def _step(server: "Server", sums: dict[str, Numbers], extra_s: float, factor: float) -> OperatorTimes:
    work, constants = server.work, server.constants
    step = token_times(work, constants, sums.get("prefill_tokens", 0.0) + sums.get("decodes", 0.0))
    attention_s, memory_s, overhead_s = step.attention_s, step.memory_s, step.overhead_s + extra_s
    each = dict(zip(SUMS, sum_times(work, constants), strict=True))
    for name, count in sums.items():
        attention_s = attention_s + count * each[name].attention_s
        memory_s = memory_s + count * each[name].memory_s
        overhead_s = overhead_s + count * each[name].overhead_s
    parts_s = step.gemm_s, attention_s, step.communication_s, memory_s, overhead_s
    return OperatorTimes(*(factor * part_s for part_s in parts_s))


def prefill(server: "Server", prompt_tokens: Numbers, cached_tokens: Numbers = 0.0) -> OperatorTimes:
    """One request alone, in one pass, from when the engine has its tokens."""
    sums = prefill_sums(server.work, prompt_tokens, cached_tokens)
    return _step(server, sums, server.constants.request_overhead_s, server.variation.prefill)


def decode(server: "Server", batch: Numbers, context_tokens: Numbers) -> OperatorTimes:
    """One step, which gives each request of the batch one token."""
    return _step(server, decode_sums(server.work, batch, context_tokens), 0.0, server.variation.decode)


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
        step = read_as(LinearStep, path)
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
