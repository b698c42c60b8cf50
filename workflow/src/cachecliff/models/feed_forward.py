"""The matrices of one layer's dense feed-forward, shared experts and routed experts."""

import re
from dataclasses import dataclass

from cachecliff.models.architecture import Experts
from cachecliff.models.keys import Keys
from cachecliff.models.layers import Layer


@dataclass(frozen=True)
class FeedForward:
    matrices: dict[str, int]
    activations: int = 0
    """Elements that one token's activation functions read and write."""
    experts: Experts | None = None


def is_gated(keys: Keys) -> bool:
    """A gated MLP has three matrices, and the GPT-style one has two."""
    if keys.family.startswith("gemma") or "hidden_activation" in keys.values:
        return True
    default = "gelu" if keys.values.keys() & {"n_embd", "ffn_dim", "n_inner"} else "silu"
    return bool(re.search("silu|swish|glu|situ", str(keys.values.get("hidden_act", default))))


def _dense_width(layer: Layer) -> int:
    keys = layer.keys
    ratio = keys.number("expansion_ratio", 4 if "n_embd" in keys.values else 0)
    usual = ratio * keys.number("hidden_size") or None
    width = keys.number("dense_intermediate_size", 0) or keys.number("intermediate_size", usual)
    return width * (2 if layer.borrows_kv and keys.values.get("use_double_wide_mlp") else 1)


def feed_forward_of(layer: Layer) -> FeedForward:
    keys = layer.keys
    if not layer.feed_forward:
        return FeedForward({})
    hidden = keys.number("hidden_size")
    names = ("gate_proj", "up_proj", "down_proj") if is_gated(keys) else ("up_proj", "down_proj")

    def block(name: str, params: int) -> dict[str, int]:
        return {f"{name}.{leaf}": params for leaf in names}

    if layer.feed_forward == "dense":
        width = _dense_width(layer)
        return FeedForward(block("mlp", hidden * width), len(names) * width)
    count, active = keys.number("num_experts"), keys.number("num_experts_per_tok")
    if active > count:
        keys.refuse(f"a token uses {active} of only {count} experts")
    each = keys.number(
        "moe_intermediate_size" if "moe_intermediate_size" in keys.values else "intermediate_size"
    )
    shared = keys.number("shared_expert_intermediate_size", 0) or keys.number("n_shared_experts", 0) * each
    beside = _dense_width(layer) if keys.family.startswith("gemma4") else 0
    latent = keys.number("moe_latent_size", 0)
    matrices = block("experts", count * (latent or hidden) * each) | block("shared_experts", hidden * shared)
    matrices |= block("mlp", hidden * beside) | {"latent.fc1_latent_proj": hidden * latent}
    matrices["latent.fc2_latent_proj"] = hidden * latent
    activations = len(names) * (beside + shared + active * each)
    return FeedForward(matrices, activations, Experts(1, count, active, latent or hidden))
