"""Real configs, and the ways in which checkpoints state their types."""

import json

import pytest

from cachecliff import InputError, predict_ttft
from cachecliff.models.catalog import find_model
from cachecliff.models.hf_config import architecture_from
from cachecliff.serving.server import build_server

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "vocab_size": 1000,
}
MIXTURE = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
ATTENTION, MLP, HEADS = 2 * 4 * 1024**2, 2 * 3 * 1024 * 4096, 2 * 1000 * 1024
FOUR_BITS = {"num_bits": 4, "type": "float", "group_size": 16}

# The bytes that one more token of a long prompt adds, worked out from the formulas in docs/sizing.md, and the
# billions of parameters that the model's makers state, where we know them.
REAL = {
    "MiniMaxAI--MiniMax-M2.5": ("fp8", "bf16", 62 * 8 * 256 * 2, 229),
    "MiniMaxAI--MiniMax-M3": ("bf16", "bf16", 60 * 4 * 256 * 2 + 57 * 128 * 2, None),
    "Qwen--Qwen3-235B-A22B-FP8": ("fp8", "bf16", 94 * 4 * 256 * 2, 235),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": ("fp8", "fp8", 64 * 8 * 256, 32.8),
    "Qwen--Qwen3.5-397B-A17B": ("bf16", "bf16", 15 * 2 * 512 * 2, 397),
    "XiaomiMiMo--MiMo-V2-Flash": ("fp8", "bf16", 9 * 4 * 320 * 2, 309),
    "deepseek-ai--DeepSeek-R1": ("fp8", "bf16", 70_272, 671),
    "deepseek-ai--DeepSeek-V3.2": ("fp8", "bf16", 70_272 + 61 * 132, 671),
    "deepseek-ai--DeepSeek-V4-Flash": ("mxfp4", "fp8", 21 * (584 + 132) / 4 + 20 * 584 / 128, 284),
    "google--gemma-4-26B-A4B": ("bf16", "bf16", 5 * 2 * 1024 * 2, 26),
    "moonshotai--Kimi-K2.5": ("int4", "bf16", 70_272, None),
    "moonshotai--Kimi-K3": ("mxfp4", "bf16", 24 * 576 * 2, None),
    "nvidia--DeepSeek-V3.1-NVFP4": ("nvfp4", "fp8", 61 * 576, 671),
    "nvidia--Llama-3.1-70B-Instruct-FP8": ("fp8", "fp8", 80 * 8 * 256, 70.6),
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": ("bf16", "bf16", 49 * 8 * 256 * 2, 49),
    "nvidia--MiniMax-M2.5-NVFP4": ("nvfp4", "fp8", 62 * 8 * 256, 229),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": ("fp8", "fp8", 8 * 2 * 256, 120),
    "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": ("bf16", "bf16", 12 * 2 * 256 * 2, 550),
    "openai--gpt-oss-120b": ("mxfp4", "bf16", 36_864, 117),
    "zai-org--GLM-5-FP8": ("fp8", "bf16", 78 * (1152 + 132), 744),
    "zai-org--GLM-5.2": ("bf16", "bf16", 78 * 1152 + 21 * 132, 744),
}


@pytest.fixture
def real(real_file):
    return lambda name: str(real_file(f"configs/{name}"))


def weight_bytes(config, quantization=None, sidecar=None):
    model = architecture_from(config | {"quantization_config": quantization}, "m", "config.json", sidecar)
    return sum(weights.total_bytes for weights in model.weights) - 2 * HEADS


@pytest.mark.parametrize("name", REAL)
def test_real_configs(real, name):
    dtype, kv_dtype, token_bytes, billions = REAL[name]
    server = build_server(real(name), "b300", 8)
    assert (server.dtype, server.kv_dtype) == (dtype, kv_dtype)
    assert server.kv_bytes(20_001) - server.kv_bytes(20_000) == token_bytes
    assert billions is None or server.model.params / 1e9 == pytest.approx(billions, rel=0.02)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in REAL
        if name.endswith(("M2.5", "M3", "A17B", "Flash", "V3.2", "A4B", "K2.5", "K3", "5.2", "BF16"))
    ],
)
def test_a_preset_has_the_figures_of_its_config(real, name):
    preset, config = find_model(name.replace("--", "/")), find_model(real(name))
    assert (preset.attention, preset.recurrent, preset.experts) == (
        config.attention,
        config.recurrent,
        config.experts,
    )
    sizes = [sum(w.total_bytes for w in model.weights if w.part != "vision") for model in (preset, config)]
    assert sizes[0] == sizes[1]
    assert preset.context_tokens == config.context_tokens


@pytest.mark.parametrize(
    ("family", "token_bytes"),
    [
        ("deepseek_v32", 61 * (1152 + 132)),
        ("glm_moe_dsa", 78 * (1152 + 132)),
        ("glm5_next", 11 * (1024 + 132 / 16)),
        ("deepseek_v4", 20 * (1024 + 132) / 4 + 23 * 1024 / 128),
        ("gemma4", 5 * 4 * 1024 * 2),
        ("kimi_linear", 6 * 1152),
        ("nemotron_h", 8 * 256 * 2),
        ("qwen3_5_moe", 10 * 2 * 512 * 2),
        ("step3p7", 45 * 8 * 256 * 2),
    ],
)
def test_current_families_as_transformers_writes_them(family, token_bytes):
    from transformers import CONFIG_MAPPING

    if family not in CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    model = architecture_from(json.loads(CONFIG_MAPPING[family]().to_json_string(use_diff=False)), "m", "m")
    assert model.kv_bytes(20_001) - model.kv_bytes(20_000) == token_bytes


def groups(*listed, **others):
    numbered = {f"group_{index}": group for index, group in enumerate(listed)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered, **others}


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


@pytest.mark.parametrize(
    ("quantization", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "mlp.gate", "lm_head"]}, 8, 8),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1.self_attn"]}, 12, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 4.25, 4.25),
        ({"quant_method": "awq", "bits": 4.0, "group_size": 64.0}, 4.25, 4.25),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": {"dtype": "fp4"}},
                "exclude": ["*attn*"],
            },
            16,
            4.25,
        ),
        (groups({"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}), 8, 8),
        (groups({"weights": FOUR_BITS}, ignore=["re:.*self_attn"]), 16, 4.5),
        (
            groups(
                {"weights": FOUR_BITS}, {"targets": ["re:.*attn"], "weights": {"num_bits": 8, "type": "int"}}
            ),
            8,
            4.5,
        ),
        (modelopt("NVFP4", ignore=["model.language_model.layers.0.self_attn*", "mtp.layers.1*"]), 10.25, 4.5),
        (modelopt("NVFP4", ignore=["vision_tower.encoder.layers.0*", "model.layers.10.*"]), 4.5, 4.5),
        (modelopt("MIXED_PRECISION", quantized_layers={"model.layers.0.mlp": {"quant_algo": "FP8"}}), 16, 12),
    ],
)
def test_each_matrix_takes_the_type_that_the_config_gives_it(quantization, attention_bits, mlp_bits):
    assert weight_bytes(LLAMA, quantization) == (ATTENTION * attention_bits + MLP * mlp_bits) / 8


@pytest.mark.parametrize(
    ("family", "experts"),
    [
        ("deepseek_v3", "model.layers.{}.mlp.experts"),
        ("qwen3_5_moe_text", "model.language_model.layers.{}.mlp.experts"),
        ("minimax_m2", "model.layers.{}.block_sparse_moe.experts"),
        ("minimax_m2", "model.layers.{}.mlp.experts"),
        ("llama4_text", "language_model.model.layers.{}.feed_forward.experts"),
    ],
)
def test_a_sidecar_that_names_only_the_experts_leaves_the_rest_as_it_was(family, experts):
    config = MIXTURE | {
        "model_type": family,
        "layer_types": ["full_attention"] * 2,
        "attn_output_gate": False,
    }
    layers = {experts.format(layer): {"quant_algo": "NVFP4"} for layer in range(2)}
    sidecar = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    assert weight_bytes(config, {"quant_method": "fp8"}, sidecar) == ATTENTION + MLP + 4 * MLP * 4.5 / 8


@pytest.mark.parametrize("prefix", ["", "nvidia--model_"])
def test_the_sidecar_is_read_and_a_flag_wins(tmp_path, prefix):
    (config := tmp_path / f"{prefix}config.json").write_text(json.dumps(LLAMA))
    types = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / f"{prefix}hf_quant_config.json").write_text(json.dumps(types))
    stored = predict_ttft(str(config), "h100", "1k")
    assert (stored.weight_bytes, stored.kv_bytes) == (ATTENTION + MLP + 2 * HEADS, 1000 * 2 * 2048)
    assert "fp8, from hf_quant_config.json" in stored.validation.caveats[0]
    asked = predict_ttft(str(config), "h100", 1000, dtype="bf16", kv_dtype="bf16")
    assert (asked.weight_bytes, asked.kv_bytes) == (2 * (ATTENTION + MLP + HEADS), 2 * stored.kv_bytes)
    assert "bf16 as you asked, not the checkpoint's fp8" in asked.validation.caveats[0]


@pytest.mark.parametrize(
    ("quantization", "cause", "way_out"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' cannot be sized", {"dtype": "int4"}),
        ({"bits": 4}, "'unnamed' cannot be sized", {"dtype": "int4"}),
        (modelopt("FP8", kv_cache_quant_algo="NVFP4"), "quantises the KV to NVFP4", {"kv_dtype": "fp8"}),
    ],
)
def test_an_unknown_type_is_refused_until_a_flag_names_one(tmp_path, quantization, cause, way_out):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": quantization}))
    with pytest.raises(InputError, match=cause):
        build_server(str(tmp_path), "h100")
    assert build_server(str(tmp_path), "h100", **way_out).weight_bytes < 2 * (ATTENTION + MLP + HEADS)


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (groups({"weights": FOUR_BITS}, ignore=["re:("]), "is not valid"),
        (groups({"weights": FOUR_BITS}, ignore="lm_head"), "not a list of names"),
        (groups("fp8"), "not an object"),
    ],
)
def test_a_broken_quantisation_config_is_refused(quantization, cause):
    with pytest.raises(InputError, match=cause):
        weight_bytes(LLAMA, quantization)


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 4}
POOLED = {"head_dim": 512, "q_lora_rank": 256, "o_lora_rank": 256, "o_groups": 8, "sliding_window": 128}
INDEXER = {"index_topk": 512, "index_head_dim": 128, "index_n_heads": 4}


@pytest.mark.parametrize(
    ("keys", "token_bytes"),
    [
        (LATENT | {"dsa_config": {"dsa_layers": [1, 4], "index_head_dim": 128}}, 4 * 1152 + 2 * 132),
        (LATENT | INDEXER | {"index_topk_pattern": "FSSF"}, 4 * 1152 + 2 * 132),
        (
            POOLED
            | INDEXER
            | {"model_type": "deepseek_v41", "num_hidden_layers": 5, "compress_ratios": [0, 2, 2, 1, 1]}
            | {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]},
            (1024 + 132) * 1.5,
        ),
        (
            {
                "indexer_budget": 2048,
                "indexer_compress_ratio": 4,
                "indexer_head_dim": 128,
                "indexer_n_heads": 4,
            },
            2 * (8 * 256 * 2 + 256 / 4),
        ),
    ],
)
def test_layers_that_share_or_pool_an_index(keys, token_bytes):
    model = architecture_from(LLAMA | keys, "m", "config.json")
    assert model.kv_bytes(20_001) - model.kv_bytes(20_000) == token_bytes
