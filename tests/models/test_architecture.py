"""KV sizes and parameter counts against published figures."""

import json
import re

import pytest

from cachecliff import InputError
from cachecliff.hardware.specs import find_gpu
from cachecliff.models.catalog import find_model
from cachecliff.models.hf_config import architecture_from
from cachecliff.presets import presets

LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
}
LAYER = 2 * 8 * 128 * 2


def read(config):
    return architecture_from(config, "model", "config.json")


@pytest.mark.parametrize(
    ("name", "per_token", "fixed"),
    [
        ("llama-3.1-8b", 131_072, 0),
        ("llama-3.1-70b", 327_680, 0),
        ("qwen3-32b", 262_144, 0),
        ("deepseek-v3", 70_272, 0),
        ("mixtral-8x7b", 131_072, 0),
        ("gpt-oss-120b", 36_864, 4.5 * 2**20),
        ("opt-13b", 800 * 1024, 0),  # As in the vLLM paper.
    ],
)
def test_kv_bytes(name, per_token, fixed):
    for tokens in (128, 30_000):
        assert find_model(name).kv_bytes(tokens) == per_token * tokens + fixed


@pytest.mark.parametrize("name", [name for name in presets("model") if re.search(r"\db", name)])
def test_a_preset_has_the_parameters_that_its_name_says(name):
    totals = {"mixtral-8x7b": 46.7, "mixtral-8x22b": 141, "llama-3.2-1b": 1.23, "llama-4-scout-17b-16e": 109}
    billions = totals.get(name) or float(re.search(r"([\d.]+)b", name)[1])
    assert find_model(name).params / 1e9 == pytest.approx(billions, rel=0.09)
    assert presets("model")[name]["source"]


@pytest.mark.parametrize(
    ("name", "billions"), [("deepseek-v3", 37), ("qwen3-235b-a22b", 22), ("gpt-oss-120b", 5.1)]
)
def test_active_parameters(name, billions):
    model = find_model(name)
    assert (model.active_params + model.head_params) / 1e9 == pytest.approx(billions, rel=0.03)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Llama-3.1-8B", "llama-3.1-8b"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("llama3.1_8b", "llama-3.1-8b"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b"),
        ("Llama 3.3 70B", "llama-3.3-70b"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistral-7b-v0.1"),
        ("Qwen/Qwen2.5-1.5B-Instruct", "qwen2.5-1.5b"),
    ],
)
def test_model_names_as_people_type_them(typed, name):
    assert find_model(typed).name == name


def test_a_near_name_is_suggested_and_never_taken():
    with pytest.raises(InputError, match=r"Did you mean 'qwen2\.5-1\.5b'"):
        find_model("qwen2.5-15b")


@pytest.mark.parametrize("typed", ["H100", "NVIDIA H100 80GB HBM3", "h100_sxm"])
def test_gpu_names(typed):
    assert find_gpu(typed).name == "h100"


@pytest.mark.parametrize("name", presets("gpu"))
def test_every_gpu_loads_and_has_a_source(name):
    assert find_gpu(name).name == name
    assert presets("gpu")[name]["source"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 32 * LAYER * 10_000),
        ({"head_dim": 256}, 64 * LAYER * 10_000),
        ({"attention_head_dim": 256}, 64 * LAYER * 10_000),
        ({"num_key_value_heads": None, "num_query_groups": 4}, 16 * LAYER * 10_000),
        ({"layer_types": ["attention"] * 32, "mamba_d_state": 128}, 32 * LAYER * 10_000),
        ({"attn_type_list": [1] * 32}, 32 * LAYER * 10_000),
        ({"head_dim": None, "num_key_value_heads": None}, 128 * LAYER * 10_000),
        ({"sliding_window": 4096}, 32 * LAYER * 4096),
        ({"sliding_window": 32768}, 32 * LAYER * 10_000),
        ({"sliding_window": 4096, "use_sliding_window": False}, 32 * LAYER * 10_000),
        ({"sliding_window": 4096, "model_type": "qwen2"}, 32 * LAYER * 10_000),
        ({"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 20}, LAYER * 201_200),
        ({"sliding_window": 100, "sliding_window_pattern": 4}, LAYER * 82_400),
        (
            {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 16},
            LAYER * 161_600,
        ),
        ({"sliding_window": 100, "model_type": "gemma2"}, 2 * LAYER * 161_600),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 32 * 576 * 2 * 10_000),
        ({"num_kv_shared_layers": 10}, 22 * LAYER * 10_000),
        (
            {"per_layer_config": {"00": {"head_dim": 256}, "10": {"num_key_value_heads": 16}}},
            34 * LAYER * 10_000,
        ),
        ({"multi_query": True}, 4 * LAYER * 10_000),
    ],
)
def test_kv_traps(keys, expected):
    assert read(LLAMA | keys).kv_bytes(10_000) == expected
    assert (
        read({"hidden_size": 1, "vision_config": {}, "text_config": LLAMA | keys}).kv_bytes(10_000)
        == expected
    )


def test_a_hybrid_has_attention_layers_and_a_fixed_state():
    state = 36 * 2 * (32 * 128 * 128 + 3 * (2 * 16 * 128 + 32 * 128))
    assert find_model("qwen3-next-80b-a3b").kv_bytes(1000) == 12 * 2 * 2 * 256 * 2 * 1000 + state


def test_nemotron_layers_are_each_one_mixer():
    config = {
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "mlp_hidden_act": "relu2",
        "vocab_size": 131072,
    }
    model = read(config)
    assert model.attention[0].layers == 6
    assert model.params / 1e9 == pytest.approx(31.6, rel=0.01)


@pytest.mark.parametrize(
    ("family", "billions"),
    [
        *{"gpt2": 0.124, "opt": 0.125, "gptj": 6.05, "falcon": 6.92, "phi": 1.42, "starcoder2": 3.03}.items(),
        *{"gemma": 8.54, "gemma2": 2.61, "jamba": 51.6, "qwen2_moe": 14.3, "llama4": 108}.items(),
    ],
)
def test_configs_as_transformers_writes_them(family, billions):
    from transformers import AutoConfig

    config = json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert read(config).params / 1e9 == pytest.approx(billions, rel=0.02)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "no JSON object"),
        ({k: v for k, v in LLAMA.items() if k != "intermediate_size"}, "no intermediate_size"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, "not one whole number"),
        (LLAMA | {"num_hidden_layers": -1}, "not one whole number"),
        (LLAMA | {"num_hidden_layers": 10**6}, "the limit"),
        (LLAMA | {"layer_types": ["conv"] * 32}, "'conv' is unknown"),
        (LLAMA | {"layer_types": ["full_attention"]}, "1 layer types for 32"),
        (LLAMA | {"layer_types": ["linear_attention", "full_attention"] * 16}, "no linear_key_head_dim"),
        (LLAMA | {"mamba_d_state": 16}, "which layers are recurrent"),
        (LLAMA | {"size_per_head": 256}, "size_per_head but no head_dim"),
        (LLAMA | {"num_key_value_heads": None, "kv_n_heads": 4}, "kv_n_heads but no num_key_value_heads"),
        (LLAMA | {"attn_type_list": [0, 1] * 16}, "attn_type_list"),
        (LLAMA | {"index_topk": 2048}, "no index_topk_blocks"),
        (LLAMA | {"compress_ratios": [4] * 32}, "only as DeepSeek-V4 has it"),
        (LLAMA | {"model_type": "deepseek_v4", "compress_ratios": [2] * 32}, "'2' is unknown"),
        (LLAMA | {"swa_ratio": 3}, "swa_ratio"),
        (
            LLAMA | {"block_configs": [{"attention": {"window_length": 8}, "ffn": {"no_op": True}}] * 32},
            "window_length",
        ),
        (LLAMA | {"is_encoder_decoder": True}, "is_encoder_decoder"),
        (LLAMA | {"model_type": "bert"}, "not a decoder-only"),
        (LLAMA | {"moe_intermediate_size": 512}, "no count of experts"),
        ({"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "state_size": 16}, "recurrent"),
    ],
)
def test_what_cannot_be_sized_is_refused(config, cause):
    with pytest.raises(InputError, match=cause):
        read(config)
