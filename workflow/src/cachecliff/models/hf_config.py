"""Read an architecture from the keys of a Hugging Face `config.json`, or refuse it."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from cachecliff.errors import InputError
from cachecliff.models.architecture import Architecture, Attention, Experts, Precision, Recurrent, Weights
from cachecliff.models.dtypes import FORMATS

MAX_LAYERS = 10_000
MAX_DIMENSION = 10_000_000

_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": (
        "num_kv_heads",
        "n_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
        "num_query_groups",
        "num_attention_groups",
    ),
    "head_dim": ("kv_channels", "attention_head_dim", "attn_head_dim", "head_size", "d_head", "dim_head"),
    "intermediate_size": ("ffn_dim", "n_inner", "ffn_hidden_size"),
    "hidden_act": ("activation_function", "mlp_hidden_act", "activation"),
    "max_position_embeddings": ("n_positions",),
    "vocab_size": ("padded_vocab_size",),
    "sliding_window": ("attention_chunk_size", "sliding_window_size"),
    "sliding_window_pattern": ("_sliding_window_pattern", "no_rope_layer_interval"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k"),
    "layer_types": ("layers_block_type", "hybrid_override_pattern"),
    "quantization_config": ("quantization",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("n_groups",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
}

# What a family's class in transformers supplies when its files leave a key out.
_PLAIN_MLP = {"hidden_act": "gelu", "expansion_ratio": 4}
_GEMMA = {"head_dim": 256, "hidden_act": "geglu", "tie_word_embeddings": True}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "bloom|gpt2|opt": _PLAIN_MLP | {"tie_word_embeddings": True},
    "gptj|gpt_neox|codegen|phi|phi-msft|starcoder2": _PLAIN_MLP,
    "falcon|gpt_bigcode": _PLAIN_MLP | {"tie_word_embeddings": True, "multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3(_text)?": _GEMMA
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208}
    | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "gpt_oss": {"head_dim": 64, "sliding_window_pattern": 2},
    "cohere2|olmo3|exaone4": {"sliding_window_pattern": 4},
    "llama4(_text)?": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "qwen3": {"head_dim": 128, "use_sliding_window": False},
    "qwen3_next|qwen3_5.*": {"full_attention_interval": 4},
    "qwen.*|smollm3": {"use_sliding_window": False},
}

_LAYER_KINDS = {
    name: kind
    for kind, names in {
        "full": "full_attention attention *",
        "window": "sliding_attention chunked_attention",
        "recurrent": "linear_attention mamba M",
        "mlp": "mlp -",
        "moe": "moe E",
    }.items()
    for name in names.split()
}

# Keys that change what is cached in a way that the sums below do not follow.
_UNKNOWN_CACHE = re.compile(
    "is_encoder_decoder|encoder_layers|cross_attention_layers|add_cross_attention"
    "|compress_rat|kv_shared|kv_reuse|use_cla|global_head_dim|global_key_value|per_layer_config|^swa_"
    "|block_configs|block_types|attention_types|attention_layers|layer_pattern|linear_attn"
    "|sparse_attention|blocksparse|heads_per_layer|num_kv_heads_per|full_attn_idxs|mamba_d_ssm|attn_config"
    "|local_attention|attention_window|dense_attention_every|total_ut_steps|zero_expert"
)
# Where the usual key is missing, one like these may hold its value, and the default would then be wrong.
_LOOKALIKES = {
    "head_dim": re.compile(
        r"^(?!mamba|linear_|ssm|v_|qk_|index).*(head_?(dim|size)|(dim|size)_per_head|d_kv)"
    ),
    "num_key_value_heads": re.compile(
        "^(?!linear_).*(kv_(n_|num_)?heads|key_value_heads|key_heads|query_group)"
    ),
}
_RECURRENT = re.compile("mamba|ssm|^linear_.*(head|conv)|state_size|recurren|rwkv|lru_width")
_GENERATES_TEXT = re.compile("CausalLM|LMHead|ConditionalGeneration|ChatGLM|Chat")
_ENCODER = re.compile("bert|electra|mpnet|^vit|clip|wav2vec|^esm|^ernie$|big_bird|data2vec|roformer|xmod")
# Their keys look ordinary, but their code gives them another meaning.
_MISLEADING_FAMILY = re.compile("mimo_v2.*|jetmoe|doge|lfm2.*|qwen")


class _Keys:
    """A config under one set of names."""

    def __init__(self, config: Mapping[str, Any], place: str) -> None:
        self.place = place
        inner = config.get("text_config") or config.get("llm_config") or config.get("language_config") or {}
        if not isinstance(inner, Mapping):
            self.refuse("text_config is not an object")
        outer = {
            k: config[k]
            for k in ("model_type", "tie_word_embeddings", "quantization_config", "quantization")
            if k in config
        }
        self.given = {**outer, **inner} if inner else dict(config)
        self.family = str(self.given.get("model_type") or "")
        defaults = next((d for names, d in _FAMILY_DEFAULTS.items() if re.fullmatch(names, self.family)), {})
        present = {key: value for key, value in self.given.items() if value is not None}
        renamed = {
            name: present[other]
            for name, others in _OTHER_NAMES.items()
            for other in others
            if other in present
        }
        self.values: dict[str, Any] = defaults | renamed | present

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self.place}: cannot size this architecture: {cause}.")

    def number(self, key: str, default: int | None = None) -> int:
        """A key without a default must be present and above zero."""
        value = self.values.get(key, default)
        if value is None:
            self.refuse(
                f"it has no {key}. Add the key, or give the config.json of a decoder-only language model"
            )
        lowest = 0 if default == 0 else 1
        if type(value) not in (int, float) or not lowest <= value <= MAX_DIMENSION or value % 1:
            self.refuse(f"{key} is {value!r:.60}, not one whole number from {lowest} to {MAX_DIMENSION:,}")
        return int(value)

    def listed(self, key: str) -> list[Any]:
        if not isinstance(value := self.values.get(key, []), list | str):
            self.refuse(f"{key} is not a list")
        return list(value)

    def any_set(self, pattern: re.Pattern[str]) -> str | None:
        return next((key for key, value in self.given.items() if value and pattern.search(key)), None)


class _Attention(NamedTuple):
    kv_heads: int
    kv_elements: int
    flop_per_pair: int
    params: int


def _attention(keys: _Keys, hidden: int, heads: int) -> _Attention:
    if "kv_lora_rank" in keys.values:
        latent, rope = keys.number("kv_lora_rank"), keys.number("qk_rope_head_dim")
        plain, value = keys.number("qk_nope_head_dim", 128), keys.number("v_head_dim", 128)
        rank, query = keys.number("q_lora_rank", 0), heads * (plain + rope)
        params = (rank * (hidden + query) if rank else hidden * query) + hidden * (latent + rope)
        params += latent * heads * (plain + value) + heads * value * hidden
        return _Attention(1, latent + rope, 2 * heads * (plain + rope + value), params)
    for usual, pattern in _LOOKALIKES.items():
        if usual not in keys.values and (other := keys.any_set(pattern)):
            keys.refuse(f"it has {other} but no {usual}. If they mean the same, rename it")
    if "head_dim" not in keys.values and hidden % heads:
        keys.refuse(f"it has no head_dim, and {heads} heads do not divide a hidden_size of {hidden}")
    key = keys.number("head_dim", hidden // heads or None)
    both = key + keys.number("v_head_dim", key)
    multi_query = keys.values.get("multi_query") and not keys.values.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else keys.number("num_key_value_heads", heads)
    if heads % kv_heads:
        keys.refuse(f"{kv_heads} key-value heads do not divide {heads} attention heads")
    return _Attention(kv_heads, kv_heads * both, 2 * heads * both, hidden * (heads + kv_heads) * both)


def _layer_kinds(keys: _Keys) -> list[str]:
    values = keys.values
    window = values.get("use_sliding_window", True) and keys.number("sliding_window", 0)
    names = keys.listed("layer_types")
    layers = keys.number("num_hidden_layers", len(names) or None)
    if layers > MAX_LAYERS:
        keys.refuse(f"it has {layers:,} layers, and the limit is {MAX_LAYERS:,}")
    if names:
        if unknown := sorted(set(map(str, names)) - set(_LAYER_KINDS)):
            keys.refuse(f"the layer type {unknown[0]!r} is unknown")
        if len(names) != layers:
            keys.refuse(f"it lists {len(names)} layer types for {layers} layers")
        kinds = [_LAYER_KINDS[name] for name in names]
        switched_off = keys.given.get("use_sliding_window") is False
        return ["full" if kind == "window" and switched_off else kind for kind in kinds]
    if "attn_layer_indices" in values:
        full, other = keys.listed("attn_layer_indices"), "recurrent"
    elif "attn_layer_period" in values:
        first, period = keys.number("attn_layer_offset", 0), keys.number("attn_layer_period")
        full, other = list(range(first, layers, period)), "recurrent"
    elif "full_attention_interval" in values:
        period = keys.number("full_attention_interval")
        full, other = list(range(period - 1, layers, period)), "recurrent"
    elif not window:
        full, other = [], "full"
    elif "sliding_window_pattern" in values:
        period = keys.number("sliding_window_pattern")
        full, other = list(range(period - 1, layers, period)), "window"
    else:
        full, other = list(range(min(layers, keys.number("max_window_layers", 0)))), "window"
    return ["full" if layer in full else other for layer in range(layers)]


def _recurrent_layer(keys: _Keys, hidden: int) -> tuple[int, int]:
    """State bytes and weights of one gated delta-net, Mamba-2 or Mamba layer."""
    if "linear_num_value_heads" in keys.values or (
        "linear_attention" in keys.listed("layer_types") and "mamba_d_state" not in keys.values
    ):
        key_dim = keys.number("linear_key_head_dim")
        inner = keys.number("linear_num_value_heads") * keys.number("linear_value_head_dim")
        convolved = inner + 2 * keys.number("linear_num_key_heads") * key_dim
        state, kernel = inner * key_dim, keys.number("linear_conv_kernel_dim")
    else:
        depth, kernel = keys.number("mamba_d_state"), keys.number("mamba_d_conv")
        if "mamba_n_heads" in keys.values and keys.values.get("mamba_d_head", "auto") != "auto":
            inner = keys.number("mamba_n_heads") * keys.number("mamba_d_head")
        else:
            inner = keys.number("mamba_expand") * hidden
        state, convolved = inner * depth, inner + 2 * keys.number("mamba_n_groups", 0) * depth
    element_bytes = 4 if keys.values.get("mamba_ssm_dtype") == "float32" else 2
    return state * element_bytes + convolved * (kernel - 1) * 2, hidden * (convolved + 2 * inner)


def _expert_layers(keys: _Keys, layers: int) -> int:
    names = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", "moe_layer_freq")
    step = next((keys.number(name) for name in names if name in keys.values), 1)
    dense = keys.number("first_k_dense_replace", 0) or keys.number("moe_layer_start_index", 0)
    dense = dense or keys.listed("mlp_layer_types").count("dense") or len(keys.listed("mlp_only_layers"))
    return max(0, layers - dense) // step


class _FeedForward(NamedTuple):
    """Widths summed over the layers."""

    dense_width: int
    expert_width: int
    active_share: float


def _feed_forward(keys: _Keys, hidden: int, kinds: Counter[str]) -> _FeedForward:
    values, layers = keys.values, kinds.total()
    experts = keys.number("num_experts", 0)
    if kinds["mlp"] or kinds["moe"]:
        dense_layers, expert_layers = kinds["mlp"], kinds["moe"]
    else:
        expert_layers = _expert_layers(keys, layers) if experts > 1 else 0
        dense_layers = layers - expert_layers
    ratio = keys.number("expansion_ratio", 4 if "n_embd" in values else 0)
    width = values.get("intermediate_size_mlp") and keys.number("intermediate_size_mlp")
    if dense_layers and not width:
        width = keys.number("intermediate_size", ratio * hidden or None)
    dense_width = dense_layers * (width or 0)
    if not expert_layers:
        if "num_experts" not in values and (key := keys.any_set(re.compile("expert|moe_|ffn_config"))):
            keys.refuse(f"it has {key} but no count of experts")
        return _FeedForward(dense_width, 0, 0.0)
    if values.get("moe_latent_size"):
        keys.refuse("the sums do not cover moe_latent_size")
    each = keys.number("moe_intermediate_size" if "moe_intermediate_size" in values else "intermediate_size")
    names = (
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
    )
    shared = max(keys.number(name, 0) for name in names) or keys.number("n_shared_experts", 0) * each
    active = keys.number("num_experts_per_tok")
    if active > experts:
        keys.refuse(f"a token uses {active} of only {experts} experts")
    return _FeedForward(
        dense_width + expert_layers * shared, expert_layers * experts * each, active / experts
    )


def _gated(keys: _Keys) -> bool:
    """A gated MLP has three matrices, and the GPT-style one has two."""
    if keys.family.startswith("gemma") or "hidden_activation" in keys.values:
        return True
    default = "gelu" if keys.values.keys() & {"n_embd", "ffn_dim", "n_inner"} else "silu"
    return bool(re.search("silu|swish|glu", str(keys.values.get("hidden_act", default))))


def architecture_from(config: object, name: str, place: str) -> Architecture:
    """`place` names the file in errors."""
    if not isinstance(config, Mapping):
        raise InputError(f"{place}: not a model's config.json: it holds no JSON object.")
    keys = _Keys(config, place)
    classes = str(config.get("architectures") or "CausalLM")
    if _ENCODER.search(keys.family):
        keys.refuse(f"{keys.family} is not a decoder-only language model")
    if not _GENERATES_TEXT.search(classes):
        keys.refuse(
            f"by its `architectures`, {keys.family or classes} is not a decoder-only language model. If it "
            "holds one, give a config with that part's keys alone"
        )
    if _MISLEADING_FAMILY.fullmatch(keys.family):
        keys.refuse(f"the sums do not cover the {keys.family} family")
    if key := keys.any_set(_UNKNOWN_CACHE):
        keys.refuse(f"the sums do not cover {key}")
    if any(kind != 1 for kind in keys.listed("attn_type_list")):
        keys.refuse("the sums do not cover attn_type_list")
    kinds = Counter(_layer_kinds(keys))
    if not (kinds["recurrent"] or keys.listed("layer_types")) and (key := keys.any_set(_RECURRENT)):
        keys.refuse(f"it has {key} but does not say which layers are recurrent")
    attention_layers = kinds["full"] + kinds["window"]
    if not attention_layers:
        keys.refuse("it has no attention layer, so no KV cache")
    hidden, heads = keys.number("hidden_size"), keys.number("num_attention_heads")
    attention = _attention(keys, hidden, heads)
    state_bytes, recurrent_params = _recurrent_layer(keys, hidden) if kinds["recurrent"] else (0, 0)
    mlp, matrices = _feed_forward(keys, hidden, kinds), 3 if _gated(keys) else 2
    head_params = keys.number("vocab_size", 0) * hidden
    quantization = keys.values.get("quantization_config", {})
    if not isinstance(quantization, Mapping):
        keys.refuse("quantization_config is not an object")
    latent_widths = {"qk_nope_head_dim", "v_head_dim"}
    assumptions = {
        "A missing qk_nope_head_dim or v_head_dim is taken to be 128. It affects times, not the KV size.": (
            "kv_lora_rank" in keys.values and not latent_widths <= keys.values.keys()
        ),
        "The config has no vocab_size, so the embedding and the output head are left out.": not head_params,
        "The config has no hidden_act, so the MLP is taken to be gated, as in Llama.": matrices == 3
        and not (keys.family or keys.values.keys() & {"hidden_act", "hidden_activation"}),
    }
    latent = "kv_lora_rank" in keys.values
    size, flop = attention.kv_elements, attention.flop_per_pair
    absorbed = 2 * heads * (size + keys.number("kv_lora_rank")) if latent else flop
    topk, shape = keys.number("index_topk", 0), (heads, attention.kv_heads, 2 * size, size)
    groups = [
        Attention(
            "sparse" if topk else "full",
            kinds["full"],
            *shape,
            absorbed if topk else flop,
            absorbed,
            topk,
            1,
            latent,
        ),
        Attention(
            "window", kinds["window"], *shape, flop, absorbed, keys.number("sliding_window", 0), 1, latent
        ),
    ]
    if topk:
        width, index_heads = keys.number("index_head_dim"), keys.number("index_n_heads")
        flop = 2 * index_heads * width
        groups.append(Attention("indexer", kinds["full"], index_heads, 1, width + 4, width + 4, flop, flop))
    method = str(quantization.get("quant_method", "unnamed")) if quantization else ""
    dtype = {"": "bf16", "mxfp4": "mxfp4", "fp8": "fp8", "fbgemm_fp8": "fp8", "int4": "int4"}.get(method, "")
    dense = "fp8" if dtype == "fp8" else "bf16"
    mixers = attention_layers * attention.params + kinds["recurrent"] * recurrent_params
    weights = (
        Weights("attention", mixers, dense, *FORMATS[dense]),
        Weights("mlp", matrices * hidden * mlp.dense_width, dense, *FORMATS[dense]),
        Weights("experts", matrices * hidden * mlp.expert_width, dtype, *FORMATS[dtype or "bf16"]),
        Weights("head", head_params, "bf16", 16),
        Weights("embedding", 0 if keys.values.get("tie_word_embeddings") else head_params, "bf16", 16),
    )
    count = keys.number("num_experts", 0)
    expert_layers = kinds["moe"] or _expert_layers(keys, kinds.total())
    return Architecture(
        name=name,
        layers=kinds.total(),
        hidden_size=hidden,
        attention=tuple(group for group in groups if group.layers),
        recurrent=Recurrent(kinds["recurrent"], state_bytes, 2 * state_bytes) if state_bytes else None,
        experts=Experts(expert_layers, count, round(count * mlp.active_share), hidden)
        if mlp.expert_width
        else None,
        weights=tuple(part for part in weights if part.params),
        precision=Precision(dtype, method),
        mlp_activations=round(matrices * (mlp.dense_width + mlp.expert_width * mlp.active_share)),
        assumptions=tuple(text for text, holds in assumptions.items() if holds),
        context_tokens=context if type(context := keys.values.get("max_position_embeddings")) is int else 0,
    )
