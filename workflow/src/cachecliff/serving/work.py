"""What a step asks of one GPU, in seconds at its nominal rates. No fitted constant enters here."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

import numpy as np

from cachecliff.models.architecture import Numbers

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

HIDDEN_PASSES_PER_LAYER = 8  # Two norms, each reading and writing both the stream and the residual.
ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class Work:
    """A fit stacks the work of many servers, so every field can be an array.

    Arithmetic is for one token, by the units that do it. `widened` weights are stored in fewer bits than they
    are multiplied in. A read is of all the weights of its kind.
    """

    ranks: Numbers
    layers: Numbers
    expert_layers: Numbers
    latent_layers: Numbers
    dense_16bit_s: Numbers
    dense_widened_s: Numbers
    dense_fp8_s: Numbers
    dense_fp4_s: Numbers
    dense_read_s: Numbers
    experts_16bit_s: Numbers
    experts_widened_s: Numbers
    experts_fp8_s: Numbers
    experts_fp4_s: Numbers
    experts_read_s: Numbers
    active_share: Numbers
    activations_s: Numbers
    dispatch_s: Numbers
    """One pass over the copies of a token that go to its experts."""
    collectives: Numbers
    hops: Numbers
    link_s: Numbers
    pair_s: Numbers
    near_pair_s: Numbers
    decode_pair_s: Numbers
    near_decode_pair_s: Numbers
    context_read_s: Numbers
    near_context_read_s: Numbers
    state_s: Numbers
    scan_s: Numbers
    clip_tokens: Numbers
    fp8_cache: Numbers

    @classmethod
    def stacked(cls, works: Sequence["Work"]) -> "Work":
        return cls(*np.array([astuple(work) for work in works], dtype=np.float64).T)


def _arithmetic(server: "Server", experts: bool) -> dict[str, float]:
    """An expert serves the tokens of every rank, so a GPU does as much for each of its own as with one rank."""
    seconds = dict.fromkeys(("16bit", "widened", "fp8", "fp4"), 0.0)
    share = server.model.active_expert_share if experts else 1.0
    for weights in server.weights:
        if weights.part in (("experts",) if experts else ("attention", "mlp")):
            units = server.arithmetic(weights)
            kind = "widened" if units == "16bit" and weights.bits < 16 else units
            seconds[kind] += 2 * weights.params * share / (server.tp * server.gpu.flop_per_s(units))
    return {f"{'experts' if experts else 'dense'}_{kind}_s": each for kind, each in seconds.items()}


def _collectives(server: "Server") -> dict[str, float]:
    """Attention and each feed-forward end in an all-reduce. Ranks also gather their tokens for the experts."""
    model, gpu = server.model, server.gpu
    spread = model.experts.layers if model.experts else 0
    count = hops = link_s = 0.0
    for layers, gpus, ranks in ((2 * model.layers - spread, server.tp, 1), (spread, server.gpus, server.dp)):
        if gpus > 1:
            leaves_node = gpus > max(gpu.domain_gpus, 8)
            rate = gpu.network_bytes_per_s * gpu.domain_gpus if leaves_node else math.inf
            ring_bytes = ACTIVATION_BYTES * model.hidden_size * ranks * 2 * (gpus - 1) / gpus
            calls = layers * min(ranks, 2)
            count, hops = count + calls, hops + calls * math.log2(gpus)
            link_s += layers * ring_bytes / min(rate, gpu.gpu_link_bytes_per_s)
    return {"collectives": count, "hops": hops, "link_s": link_s}


def _attention(server: "Server") -> dict[str, float]:
    """A step's sums know one limited span, the longest. A shorter one counts as its share of that."""
    clip = max((one.span_tokens for one in server.attention_work if one.span_tokens < math.inf), default=0)
    rate, bandwidth = server.gpu.flop_per_s_16bit, server.gpu.memory_bytes_per_s
    seconds = {
        f"{near}{name}_s": 0.0 for near in ("", "near_") for name in ("pair", "decode_pair", "context_read")
    }
    for one in server.attention_work:
        near, share = ("near_", one.span_tokens / clip) if one.span_tokens < math.inf else ("", 1.0)
        seconds[f"{near}pair_s"] += share * one.prefill_flop_per_pair / rate
        seconds[f"{near}decode_pair_s"] += share * one.decode_flop_per_pair / rate
        seconds[f"{near}context_read_s"] += share * one.read_bytes_per_token / bandwidth
    return seconds | {"clip_tokens": clip}


def work_of(server: "Server") -> Work:
    model, tp, bandwidth = server.model, server.tp, server.gpu.memory_bytes_per_s
    experts, recurrent = model.experts, model.recurrent

    def stored(*parts: str) -> float:
        return sum(weights.total_bytes for weights in server.weights if weights.part in parts)

    # Every GPU passes over the whole hidden state, but only its share of the feed-forward's.
    activations = HIDDEN_PASSES_PER_LAYER * model.layers * model.hidden_size + model.mlp_activations / tp
    copies = experts.layers * experts.active * experts.input_size if experts else 0
    scan_flop = recurrent.layers * recurrent.flop_per_token if recurrent else 0
    return Work(
        ranks=server.dp,
        layers=model.layers,
        expert_layers=experts.layers if experts else 0,
        latent_layers=sum(group.layers for group in model.attention if group.latent),
        dense_read_s=stored("attention", "mlp", "head") / (tp * bandwidth),
        experts_read_s=stored("experts") / (server.gpus * bandwidth),
        active_share=model.active_expert_share,
        activations_s=ACTIVATION_BYTES * activations / bandwidth,
        dispatch_s=ACTIVATION_BYTES * copies / bandwidth,
        state_s=server.state_bytes_per_gpu / bandwidth,
        scan_s=scan_flop / (tp * server.gpu.flop_per_s_16bit),
        fp8_cache=float(server.kv_dtype == "fp8"),
        **_arithmetic(server, experts=False),
        **_arithmetic(server, experts=True),
        **_collectives(server),
        **_attention(server),
    )
