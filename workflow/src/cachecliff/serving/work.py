"""What a step asks of one GPU, in seconds at its nominal rates. No fitted constant enters here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.models.architecture import Numbers

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

HIDDEN_PASSES_PER_LAYER = 8  # Two norms, each reading and writing both the stream and the residual.


@dataclass(frozen=True)
class Work:
    """A fit stacks the work of many servers, so every field can be an array."""

    ranks: Numbers
    layers: Numbers
    expert_layers: Numbers
    dense_16bit_s: Numbers
    dense_fp8_s: Numbers
    dense_read_s: Numbers
    experts_16bit_s: Numbers
    experts_fp8_s: Numbers
    experts_read_s: Numbers
    active_share: Numbers
    activations_s: Numbers
    collectives: Numbers
    link_s: Numbers
    pair_s: Numbers
    near_pair_s: Numbers
    context_read_s: Numbers
    near_context_read_s: Numbers
    state_s: Numbers
    clip_tokens: Numbers


def work_of(server: "Server") -> Work:
    model, gpu, tp = server.model, server.gpu, server.tp
    fp8 = server.dtype == "fp8"
    rate = tp * (gpu.flop_per_s_fp8 if fp8 and gpu.flop_per_s_fp8 else gpu.flop_per_s_16bit)
    bandwidth = gpu.memory_bytes_per_s
    dense, experts = 2 * model.dense_params / rate, 2 * model.expert_params * model.active_expert_share / rate
    activations = HIDDEN_PASSES_PER_LAYER * model.layers * model.hidden_size + model.mlp_activations / tp
    pair = model.flop_per_pair / (tp * gpu.flop_per_s_16bit)
    read = model.kv_elements * (1 if server.kv_dtype == "fp8" else 2) * server.kv_copies / (tp * bandwidth)
    collectives = 2 * model.layers if tp > 1 else 0
    return Work(
        ranks=1,
        layers=model.layers,
        expert_layers=model.layers if model.expert_params else 0,
        dense_16bit_s=dense * (not fp8),
        dense_fp8_s=dense * fp8,
        dense_read_s=server._weight_bytes(0.0) / (tp * bandwidth),
        experts_16bit_s=experts * (not fp8),
        experts_fp8_s=experts * fp8,
        experts_read_s=(server._weight_bytes(1.0) - server._weight_bytes(0.0)) / (tp * bandwidth),
        active_share=model.active_expert_share,
        activations_s=2 * activations / bandwidth,
        collectives=collectives,
        link_s=collectives * 4 * model.hidden_size * (tp - 1) / tp / gpu.gpu_link_bytes_per_s,
        pair_s=model.full_layers * pair,
        near_pair_s=model.window_layers * pair,
        context_read_s=model.full_layers * read,
        near_context_read_s=model.window_layers * read,
        state_s=model.state_bytes * server.kv_copies / (tp * bandwidth),
        clip_tokens=model.window_tokens if model.window_layers else 0,
    )
