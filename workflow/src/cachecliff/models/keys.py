"""The keys of a Hugging Face `config.json`, under one set of names."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from cachecliff.errors import InputError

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
    "max_position_embeddings": ("n_positions", "model_max_length"),
    "vocab_size": ("padded_vocab_size",),
    "sliding_window": ("attention_chunk_size", "sliding_window_size"),
    "sliding_window_pattern": ("_sliding_window_pattern", "no_rope_layer_interval"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "experts_per_token",
        "num_experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_top_k",
    ),
    "n_shared_experts": ("num_shared_experts",),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "shared_expert_intermediate_size": (
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ),
    "dense_intermediate_size": ("intermediate_size_mlp",),
    "first_k_dense_replace": ("moe_layer_start_index",),
    "moe_layers": ("moe_layers_enum",),
    "attn_output_gate": ("attention_output_gate", "mla_use_output_gate"),
    "index_n_heads": ("sparse_num_index_heads", "index_num_heads", "indexer_n_heads"),
    "index_head_dim": ("sparse_index_dim", "indexer_head_dim"),
    "index_topk": ("indexer_budget",),
    "index_kpool": ("indexer_compress_ratio",),
    "index_block_size": ("sparse_block_size",),
    "index_topk_blocks": ("sparse_topk_blocks",),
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
    "gemma4.*": _GEMMA | {"global_head_dim": 512, "sliding_window": 512, "sliding_window_pattern": 6},
    "gemma3n(_text)?": _GEMMA,
    "nemotron_h.*": {"mamba_ssm_dtype": "float32", "hidden_act": "relu2"},
    "deepseek_v4.*": {"qk_rope_head_dim": 64},
    "gpt_oss": {"head_dim": 64, "sliding_window_pattern": 2},
    "cohere2|olmo3|exaone4": {"sliding_window_pattern": 4},
    "llama4(_text)?": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "qwen3": {"head_dim": 128, "use_sliding_window": False},
    "qwen3_next|qwen3_5.*|qwen4_exp.*": {"full_attention_interval": 4, "attn_output_gate": True},
    "qwen.*|smollm3": {"use_sliding_window": False},
}

_KIMI_INDEXER = {"index_topk": 2048, "index_head_dim": 64, "index_n_heads": 16}
_FROM_THE_WRAPPER = (
    "model_type",
    "tie_word_embeddings",
    "quantization_config",
    "quantization",
    "vision_config",
    "expert_dtype",
)


def _renamed(given: Mapping[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in given.items() if value is not None}
    pairs = ((name, other) for name, others in _OTHER_NAMES.items() for other in others)
    return {name: present[other] for name, other in pairs if other in present} | present


class Keys:
    """`given` is the language model's keys as the file has them. `values` adds our names and the defaults."""

    def __init__(self, config: Mapping[str, Any], place: str) -> None:
        self.place = place
        inner = config.get("text_config") or config.get("llm_config") or config.get("language_config") or {}
        if not isinstance(inner, Mapping):
            self.refuse("text_config is not an object")
        outer = {key: config[key] for key in _FROM_THE_WRAPPER if key in config} if inner else config
        self.given = {**outer, **{key: value for key, value in inner.items() if value is not None}}
        if config.get("quantization_config"):  # A quantiser that wraps the model has the last word.
            self.given["quantization_config"] = config["quantization_config"]
        self.family = str(self.given.get("model_type") or "")
        defaults = next((d for names, d in _FAMILY_DEFAULTS.items() if re.fullmatch(names, self.family)), {})
        self.values: dict[str, Any] = defaults | _renamed(self.given)
        self.values |= _renamed(self.section("sparse_attention_config"))
        if sparse := self.section("dsa_config"):
            self.values |= _KIMI_INDEXER | _renamed({"dsa_layers": sparse.get("layers"), **sparse})

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self.place}: cannot size this architecture: {cause}.")

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """The keys as one layer sees them."""
        view = copy.copy(self)
        view.values = self.values | _renamed(changes)
        return view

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

    def for_layers(self, key: str, layers: int) -> list[Any]:
        """One value a layer, or none. A list may go on to the draft layers, which we leave out."""
        values = self.listed(key)
        has_drafts = key == "compress_ratios" or self.values.get("num_nextn_predict_layers")
        if values and (len(values) < layers or (len(values) > layers and not has_drafts)):
            self.refuse(f"it lists {len(values)} {key.replace('_', ' ')} for {layers} layers")
        return values[:layers]

    def section(self, key: str, within: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        if not isinstance(value := (self.values if within is None else within).get(key) or {}, Mapping):
            self.refuse(f"{key} is not an object")
        return value

    def any_set(self, pattern: re.Pattern[str]) -> str | None:
        return next((key for key, value in self.given.items() if value and pattern.search(key)), None)
