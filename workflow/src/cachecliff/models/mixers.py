"""What one attention or recurrent layer caches and weighs. docs/sizing.md cites the engines' source for each."""

import re
from dataclasses import dataclass, replace

from cachecliff.models.architecture import Attention, Kind, Recurrent
from cachecliff.models.keys import Keys
from cachecliff.models.layers import Layer

# Where the usual key is missing, one like these may hold its value, and the default would then be wrong.
_LOOKALIKES = {
    "head_dim": re.compile(
        r"^(?!mamba|linear_|ssm|v_|qk_|index).*(head_?(dim|size)|(dim|size)_per_head|d_kv)"
    ),
    "num_key_value_heads": re.compile(
        "^(?!linear_|index).*(kv_(n_|num_)?heads|key_value_heads|key_heads|query_group)"
    ),
}


@dataclass(frozen=True)
class Mixer:
    matrices: dict[str, int]
    """The parameters of each, by its name in a checkpoint."""
    caches: tuple[Attention, ...] = ()
    recurrent: Recurrent | None = None
    compressor_bytes: int = 0


def _grouped(layer: Layer, kind: Kind, span_tokens: int) -> Mixer:
    keys = layer.keys
    hidden, heads = keys.number("hidden_size"), keys.number("num_attention_heads")
    for usual, pattern in _LOOKALIKES.items():
        if usual not in keys.values and (other := keys.any_set(pattern)):
            keys.refuse(f"it has {other} but no {usual}. If they mean the same, rename it")
    if "head_dim" not in keys.values and hidden % heads:
        keys.refuse(f"it has no head_dim, and {heads} heads do not divide a hidden_size of {hidden}")
    key = keys.number("head_dim", hidden // heads or None)
    value = keys.number("v_head_dim", key)
    multi_query = keys.values.get("multi_query") and not keys.values.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else keys.number("num_key_value_heads", heads)
    if heads % kv_heads:
        keys.refuse(f"{kv_heads} key-value heads do not divide {heads} attention heads")
    matrices = {
        "q_proj": hidden * heads * key * (2 if keys.values.get("attn_output_gate") else 1),
        "k_proj": 0 if layer.borrows_kv else hidden * kv_heads * key,
        # Where one matrix makes both, the key is rotated and the value is not, so both are cached.
        "v_proj": 0 if layer.borrows_kv or keys.values.get("value_is_key") else hidden * kv_heads * value,
        "o_proj": hidden * heads * value,
    }
    size, flop = kv_heads * (key + value), 2 * heads * (key + value)
    cache = Attention(
        kind, 1, heads, kv_heads, 2 * size, size, flop, flop, span_tokens, borrows=layer.borrows_kv
    )
    return Mixer(matrices, (replace(cache, chunked=kind == "window" and keys.family.startswith("llama4")),))


def _latent(keys: Keys, kind: Kind, span_tokens: int) -> Mixer:
    hidden, heads = keys.number("hidden_size"), keys.number("num_attention_heads")
    latent = keys.number("kv_lora_rank")
    rope = 0 if keys.values.get("qk_rope_head_dim") == 0 else keys.number("qk_rope_head_dim")
    plain, value = keys.number("qk_nope_head_dim", 128), keys.number("v_head_dim", 128)
    rank, query = keys.number("q_lora_rank", 0), heads * (plain + rope)
    matrices = {"q_a_proj": hidden * rank, "q_b_proj": rank * query} if rank else {"q_proj": hidden * query}
    matrices |= {
        "kv_a_proj_with_mqa": hidden * (latent + rope),
        "kv_b_proj": latent * heads * (plain + value),
        "g_proj": hidden * heads * value if keys.values.get("attn_output_gate") else 0,
        "o_proj": heads * value * hidden,
    }
    # A prefill expands the latent into keys and values. A decode, and any sparse query, attends the latent itself.
    absorbed = 2 * heads * (2 * latent + rope)
    prefill = absorbed if kind == "sparse" else 2 * heads * (plain + rope + value)
    # The sparse kernels' FP8 entry has a 4-byte scale for 128 elements, and keeps the rotary part at 16 bits.
    fp8 = latent + latent // 32 + 2 * rope if kind == "sparse" else latent + rope
    cache = Attention(
        kind, 1, heads, 1, 2 * (latent + rope), fp8, prefill, absorbed, span_tokens, latent=True
    )
    return Mixer(matrices, (cache,))


def _indexed(mixer: Mixer, layer: Layer, tokens_per_entry: int) -> Mixer:
    """An indexer scores the whole context with one small key a position, whatever the KV type."""
    keys = layer.keys
    hidden, heads, width = map(keys.number, ("hidden_size", "index_n_heads", "index_head_dim"))
    size = width + 4 * -(-width // 128) if mixer.caches[0].latent else 2 * width
    flop = 2 * heads * width
    index = Attention(
        "indexer",
        1,
        heads,
        1,
        size,
        size,
        flop,
        flop,
        0,
        tokens_per_entry,
        latent=True,
        borrows=layer.borrows_kv,
    )
    matrices = {
        "indexer.wq_b": (keys.number("q_lora_rank", 0) or hidden) * heads * width,
        "indexer.wk": hidden * width,
    }
    return replace(mixer, matrices=mixer.matrices | matrices, caches=(*mixer.caches, index))


def _compressed(layer: Layer, ratio: int) -> Mixer:
    """DeepSeek-V4: one head is both key and value. A layer has a window, and may pool all its context too.

    In V4.1 only a few layers keep a pooled cache, which the layers after them read.
    """
    keys = layer.keys
    hidden, heads, width = map(keys.number, ("hidden_size", "num_attention_heads", "head_dim"))
    rope, rank, out_rank = map(keys.number, ("qk_rope_head_dim", "q_lora_rank", "o_lora_rank"))
    # At FP8 the rotary part stays at 16 bits, and there is a 1-byte scale for 64 elements and one of padding.
    fp8, flop = width + rope + (width - rope) // 64 + 1, 4 * heads * width
    window = Attention(
        "window", 1, heads, 1, 2 * width, fp8, flop, flop, keys.number("sliding_window"), latent=True
    )
    matrices = {
        "wq_a": hidden * rank,
        "wq_b": rank * heads * width,
        "wkv": hidden * width,
        "wo_a": heads * width * out_rank,
        "wo_b": keys.number("o_groups") * out_rank * hidden,
    }
    span = ratio * keys.number("index_topk") if 0 < ratio <= 4 else 0
    pooled = replace(
        window, kind="compressed", span_tokens=span, tokens_per_entry=ratio, borrows=layer.borrows_kv
    )
    window = replace(window, rebuilt=keys.family.startswith("deepseek_v41"))
    if not ratio:
        return Mixer(matrices, (window,))
    # A compressor keeps a float32 value and score for each token not yet pooled. At ratio 4 its pools overlap.
    overlap, pooled_width = (2, width + keys.number("index_head_dim")) if ratio == 4 else (1, width)
    state = 0 if layer.borrows_kv else 2 * overlap * pooled_width
    mixer = Mixer(
        matrices | {"compressor": hidden * state}, (window, pooled), None, 4 * state * overlap * ratio
    )
    return _indexed(mixer, layer, ratio) if span and not layer.borrows_index else mixer


def _recurrent(keys: Keys) -> Mixer:
    """Kimi's delta attention, a gated delta net, or Mamba."""
    hidden, values = keys.number("hidden_size"), keys.values
    wide = values.get("mamba_ssm_dtype") == "float32"
    if (listed := keys.section("linear_attn_config")) or "linear_num_heads" in values:
        names = {
            "num_heads": "linear_num_heads",
            "head_dim": "linear_head_dim",
            "short_conv_kernel_size": "linear_conv_kernel_dim",
        }
        keys = keys.changed({name: listed.get(key) for key, name in names.items()})
        heads, depth, kernel = map(keys.number, names.values())
        inner, wide = heads * depth, True
        convolved, low_rank = 3 * inner, depth * (hidden + inner)
        matrices = {f"self_attn.{name}_proj": hidden * inner for name in "qkvo"}
        matrices["self_attn.g_proj"] = hidden * inner if listed.get("use_full_rank_gate") else low_rank
        matrices["self_attn.f_b_proj"] = low_rank
    elif "linear_num_value_heads" in values or (
        "linear_attention" in keys.listed("layer_types") and "mamba_d_state" not in values
    ):
        depth, kernel = keys.number("linear_key_head_dim"), keys.number("linear_conv_kernel_dim")
        inner = keys.number("linear_num_value_heads") * keys.number("linear_value_head_dim")
        convolved = inner + 2 * keys.number("linear_num_key_heads") * depth
        widths = {"in_proj_qkv": convolved, "in_proj_z": inner, "out_proj": inner}
        matrices = {f"linear_attn.{name}": hidden * width for name, width in widths.items()}
    else:
        depth, kernel = keys.number("mamba_d_state"), keys.number("mamba_d_conv")
        if "mamba_n_heads" in values and values.get("mamba_d_head", "auto") != "auto":
            inner = keys.number("mamba_n_heads") * keys.number("mamba_d_head")
        else:
            inner = keys.number("mamba_expand") * hidden
        convolved = inner + 2 * keys.number("mamba_n_groups", 0) * depth
        matrices = {"mamba.in_proj": hidden * (convolved + inner), "mamba.out_proj": hidden * inner}
    state, history = inner * depth, 2 * convolved * (kernel - 1)
    stated = "mamba_ssm_dtype" in values
    sizes = (state * (4 if wide else 2) + history, state * (2 if stated and not wide else 4) + history)
    return Mixer(matrices, recurrent=Recurrent(1, sizes[0], 6 * state, sglang_state_bytes=sizes[1]))


def mixer_of(layer: Layer) -> Mixer:
    keys, (kind, _, ratio) = layer.keys, layer.mixer.partition(" ")
    if not kind:
        return Mixer({})
    if kind == "recurrent":
        return _recurrent(keys)
    if keys.family.startswith("deepseek_v4"):
        mixer = _compressed(layer, int(ratio or 0))
    elif kind == "compressed":
        keys.refuse("the sums cover compressed attention only as DeepSeek-V4 has it")
    else:
        shape: tuple[Kind, int] = ("full", 0)
        if kind == "window":
            shape = ("window", keys.number("sliding_window"))
        elif kind == "sparse" and keys.values.keys() & {"kv_lora_rank", "indexer_budget"}:
            shape = ("sparse", keys.number("index_topk"))
        elif kind == "sparse":
            shape = ("sparse", keys.number("index_topk_blocks") * keys.number("index_block_size"))
        mixer = _latent(keys, *shape) if "kv_lora_rank" in keys.values else _grouped(layer, *shape)
        if kind == "sparse" and not layer.borrows_index:
            mixer = _indexed(mixer, layer, keys.number("index_kpool", 1))
    return replace(mixer, matrices={f"self_attn.{name}": size for name, size in mixer.matrices.items()})
