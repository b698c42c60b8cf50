"""What a step asks of one GPU, in seconds at its nominal rates. No fitted constant enters here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cachecliff.models.architecture import Numbers

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

HIDDEN_PASSES_PER_LAYER = 8  # Two norms, each reading and writing both the stream and the residual.
ACTIVATION_BYTES = 2
KINDS = ("16bit", "widened", "fp8", "fp4")
"""The units that multiply a weight. A widened one is stored in fewer bits, and multiplied in 16."""

ByKind = tuple[float, ...] | NDArray[np.float64]


@dataclass(frozen=True)
class Work:
    """A fit stacks the work of many servers, so every field can be an array.

    Arithmetic is for one token, and a read is of all the weights. Both are split over the `KINDS`.
    """

    ranks: Numbers
    layers: Numbers
    launches: Numbers
    """The layers that the host launches one by one when a step is too large for a CUDA graph."""
    expert_layers: Numbers
    latent_layers: Numbers
    quantised_layers: Numbers
    dense_s: ByKind
    dense_read_s: ByKind
    experts_s: ByKind
    experts_read_s: ByKind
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
        return cls(
            **{name: np.array([vars(work)[name] for work in works], np.float64) for name in vars(works[0])}
        )


def _matrices(server: "Server", parts: tuple[str, ...], share: float, gpus: int) -> tuple[ByKind, ByKind]:
    """The arithmetic and the read of some weights, which lie on `gpus` GPUs. A token uses a `share` of them.

    An expert serves the tokens of every rank, so a GPU does as much for each of its own as with one rank.
    """
    arithmetic_s, read_s = dict.fromkeys(KINDS, 0.0), dict.fromkeys(KINDS, 0.0)
    for weights in (weights for weights in server.weights if weights.part in parts):
        units = server.arithmetic(weights)
        kind = "widened" if units == "16bit" and weights.bits < 16 else units
        read_s[kind] += weights.total_bytes / (gpus * server.gpu.memory_bytes_per_s)
        if weights.part != "head":  # Only a request's last token reaches the head.
            arithmetic_s[kind] += 2 * weights.params * share / (server.tp * server.gpu.flop_per_s(units))
    return tuple(arithmetic_s.values()), tuple(read_s.values())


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
    dense_s, dense_read_s = _matrices(server, ("attention", "mlp", "head"), 1.0, tp)
    experts_s, experts_read_s = _matrices(server, ("experts",), model.active_expert_share, server.gpus)
    # Every GPU passes over the whole hidden state, but only its share of the feed-forward's.
    activations = HIDDEN_PASSES_PER_LAYER * model.layers * model.hidden_size + model.mlp_activations / tp
    copies = experts.layers * experts.active * experts.input_size if experts else 0
    scan_flop = recurrent.layers * recurrent.flop_per_token if recurrent else 0
    return Work(
        ranks=server.dp,
        layers=model.layers,
        launches=model.layers,
        expert_layers=experts.layers if experts else 0,
        latent_layers=sum(group.layers for group in model.attention if group.latent),
        quantised_layers=model.layers
        * any(server.arithmetic(w) != "16bit" for w in server.weights if w.part == "attention"),
        dense_s=dense_s,
        dense_read_s=dense_read_s,
        experts_s=experts_s,
        experts_read_s=experts_read_s,
        active_share=model.active_expert_share,
        activations_s=ACTIVATION_BYTES * activations / bandwidth,
        dispatch_s=ACTIVATION_BYTES * copies / bandwidth,
        state_s=server.state_bytes_per_gpu / bandwidth,
        scan_s=scan_flop / (tp * server.gpu.flop_per_s_16bit),
        fp8_cache=float(server.kv_dtype == "fp8"),
        **_collectives(server),
        **_attention(server),
    )
