"""Which mixer and which feed-forward each layer of a config has, and the keys that differ by layer."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachecliff.models.keys import Keys

MAX_LAYERS = 10_000

_KINDS = {
    name: kind
    for kind, names in {
        "full": "full_attention attention *",
        "window": "sliding_attention chunked_attention",
        "sparse": "indexed_attention deepseek_sparse_attention minimax_m3_sparse",
        "compressed 4": "compressed_sparse_attention",
        "compressed 128": "heavily_compressed_attention",
        "recurrent": "linear_attention mamba M",
        "dense": "mlp -",
        "experts": "moe E",
    }.items()
    for name in names.split()
}
_RECURRENT = re.compile("mamba|ssm|^linear_.*(head|conv)|linear_attn|state_size|recurren|rwkv|lru_width")


class Layer(NamedTuple):
    """`mixer` is full, window, sparse, compressed N or recurrent, and `feed_forward` is dense or experts.

    Either is empty in a layer that has none.
    """

    keys: Keys
    mixer: str
    feed_forward: str
    borrows_kv: bool
    borrows_index: bool


def _by_period(keys: Keys, layers: int) -> list[str]:
    values = keys.values
    if "attn_layer_indices" in values:
        full, other = keys.listed("attn_layer_indices"), "recurrent"
    elif "full_attn_layers" in (linear := keys.section("linear_attn_config")):
        from_one = keys.changed(linear).listed("full_attn_layers")
        full, other = [layer for layer in range(layers) if layer + 1 in from_one], "recurrent"
    elif "attn_layer_period" in values:
        first, period = keys.number("attn_layer_offset", 0), keys.number("attn_layer_period")
        full, other = list(range(first, layers, period)), "recurrent"
    elif "full_attention_interval" in values:
        period = keys.number("full_attention_interval")
        full, other = list(range(period - 1, layers, period)), "recurrent"
    elif key := keys.any_set(_RECURRENT):
        keys.refuse(f"it has {key} but does not say which layers are recurrent")
    elif not (values.get("use_sliding_window", True) and keys.number("sliding_window", 0)):
        full, other = [], "full"
    elif "sliding_window_pattern" in values:
        period = keys.number("sliding_window_pattern")
        full, other = list(range(period - 1, layers, period)), "window"
    else:
        full, other = list(range(min(layers, keys.number("max_window_layers", 0)))), "window"
    return ["full" if layer in full else other for layer in range(layers)]


def _mixers(keys: Keys, layers: int) -> list[str]:
    def coded(key: str, kinds: Mapping[str, str]) -> list[str]:
        codes = list(map(str, keys.for_layers(key, layers)))
        if unknown := sorted(set(codes) - set(kinds)):
            keys.refuse(f"in {key}, the layer type {unknown[0]!r} is unknown")
        return [kinds[code] for code in codes]

    ratios = ("1", "2") if keys.family.startswith("deepseek_v41") else ("4", "128")
    kinds = (
        coded("compress_ratios", {"0": "window"} | {ratio: f"compressed {ratio}" for ratio in ratios})
        or coded("layer_types", _KINDS)
        or coded("hybrid_layer_pattern", {"0": "full", "1": "window"})
        or coded("sparse_attention_freq", {"0": "full", "1": "sparse"})
        or _by_period(keys, layers)
    )
    if keys.given.get("use_sliding_window") is False:
        kinds = ["full" if kind == "window" else kind for kind in kinds]
    if listed := keys.listed("dsa_layers"):
        return ["sparse" if layer + 1 in listed else kind for layer, kind in enumerate(kinds)]
    if keys.number("index_topk", 0) and "sparse" not in kinds:
        kinds = ["sparse" if kind == "full" else kind for kind in kinds]
    return kinds


def _has_experts(keys: Keys, layers: int) -> list[bool]:
    values = keys.values
    if keys.number("num_experts", 0) <= 1 or values.get("enable_moe_block") is False:
        return [False] * layers
    if types := keys.for_layers("mlp_layer_types", layers):
        return [kind != "dense" for kind in types]
    if isinstance(values.get("moe_layer_freq"), list) and values["moe_layer_freq"]:
        return [bool(flag) for flag in keys.for_layers("moe_layer_freq", layers)]
    if "moe_layers" in values:
        listed = set(re.findall(r"\d+", str(values["moe_layers"])))
        return [str(layer) in listed for layer in range(layers)]
    names = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", "moe_layer_freq")
    step = next((keys.number(name) for name in names if name in values), 1)
    first, dense = keys.number("first_k_dense_replace", 0), keys.listed("mlp_only_layers")
    return [layer >= first and not (layer + 1) % step and layer not in dense for layer in range(layers)]


def _borrows_index(keys: Keys, layers: int) -> list[bool]:
    """vLLM's `compute_skip_topk_layers`: these layers attend what an earlier layer's indexer picked."""
    if sources := keys.listed("index_source_layer_ids"):
        return [layer not in sources for layer in range(layers)]
    if types := keys.for_layers("indexer_types", layers) or keys.for_layers("index_topk_pattern", layers):
        return [kind in ("shared", "S") for kind in types]
    period = keys.number("index_topk_freq", 1)
    offset = keys.number("index_skip_topk_offset", 0) if "index_skip_topk_offset" in keys.values else 2
    return [bool(max(layer - offset + 1, 0) % period) for layer in range(layers)]


def _by_kind(keys: Keys, mixer: str) -> dict[str, Any]:
    """The head counts and sizes that Gemma 4, MiMo and Step give to one kind of layer."""
    values = keys.values
    if mixer == "window":
        changes = {key.removeprefix("swa_"): value for key, value in values.items() if key.startswith("swa_")}
        heads = {"num_attention_heads": values.get("num_sliding_attention_heads")}
        return heads | changes | dict(keys.section("attention_other_setting"))
    shares = values.get("attention_k_eq_v")
    kv_heads = values.get("num_global_key_value_heads") if shares else None
    return {
        "head_dim": values.get("global_head_dim"),
        "num_key_value_heads": kv_heads,
        "value_is_key": shares,
    }


def _searched(layer: Layer, block: object) -> Layer:
    """One of the `block_configs` of a Nemotron whose layers an architecture search pruned one by one."""
    keys = layer.keys
    block = keys.section("block_configs", {"block_configs": block})
    attention, ffn = keys.section("attention", block), keys.section("ffn", block)
    if not (attention and ffn):
        mixer = layer.mixer
        if "sliding_window" in block and mixer in ("full", "window"):
            mixer = "window" if block["sliding_window"] else "full"
        return layer._replace(keys=keys.changed(block), mixer=mixer)
    parts = (*attention.items(), *ffn.items())
    odd = ("replace_with_linear", "window_length", "sparsify", "mamba", "moe")
    if key := next((key for key, value in parts if value and key in odd), None):
        keys.refuse(f"the sums do not cover {key} in block_configs")
    changes = {**attention, **ffn}
    if attention.get("n_heads_in_group"):
        group = keys.changed(attention).number("n_heads_in_group")
        changes["num_key_value_heads"] = keys.number("num_attention_heads") // group
    if isinstance(multiple := ffn.get("ffn_mult"), int | float) and 0 < multiple < 1000:
        width = int(2 * multiple * keys.number("hidden_size") / 3)
        changes["intermediate_size"] = 256 * math.ceil(width / 256)
    return layer._replace(
        keys=keys.changed(changes),
        mixer="" if attention.get("no_op") else layer.mixer,
        feed_forward="" if ffn.get("no_op") else layer.feed_forward,
    )


def layers_of(keys: Keys) -> list[Layer]:
    count = keys.number("num_hidden_layers", len(keys.listed("layer_types")) or None)
    if count > MAX_LAYERS:
        keys.refuse(f"it has {count:,} layers, and the limit is {MAX_LAYERS:,}")
    mixers = _mixers(keys, count)
    if "dense" in mixers or "experts" in mixers:  # Each layer is one or the other, as in Nemotron-H.
        pairs = [("", kind) if kind in ("dense", "experts") else (kind, "") for kind in mixers]
    else:
        routed = _has_experts(keys, count)
        pairs = [(kind, "experts" if has else "dense") for kind, has in zip(mixers, routed, strict=True)]
    by_kind = {mixer: keys.changed(_by_kind(keys, mixer)) for mixer in set(mixers) | {""}}
    listed = keys.section("per_layer_config")
    own = {str(index).lstrip("0"): keys.section(index, listed) for index in listed}
    widths = keys.values.get("intermediate_size")
    widths = widths * (count if len(widths) == 1 else 1) if isinstance(widths, list) else []
    blocks, first_borrower = (
        keys.for_layers("block_configs", count),
        count - keys.number("num_kv_shared_layers", 0),
    )
    sources = keys.listed("kv_source_layer_ids") or range(first_borrower)
    layers, next_width = [], iter(widths)
    for index, borrows_index in enumerate(_borrows_index(keys, count)):
        mixer, feed_forward = pairs[index]
        changes = dict(own.get(str(index).lstrip("0"), {}))
        if widths and feed_forward:
            changes["intermediate_size"] = next(next_width, None)
        view = by_kind[mixer].changed(changes) if changes else by_kind[mixer]
        layer = Layer(view, mixer, feed_forward, index not in sources, borrows_index)
        layers.append(_searched(layer, blocks[index]) if blocks else layer)
    return layers
