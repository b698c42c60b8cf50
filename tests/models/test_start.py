"""The engines' defaults, and the servers that they would not start. The figures are from their source and logs."""

import pytest

from cachecliff.errors import InputError
from cachecliff.serving.engines import RESERVE_ERROR, pool_tokens, reserve_bytes, start
from cachecliff.serving.server import build_server


def started(model, gpu, tp=1, engine="vllm", dtype=None, dp=1, **settings):
    return start(engine, build_server(model, gpu, tp, dtype, engine=engine, dp=dp), **settings)


@pytest.mark.parametrize(
    ("gpu", "vllm", "sglang"),
    [
        ("l40s", (2048, 256), 4096),
        ("a100", (2048, 256), 8192),
        ("h200", (8192, 1024), 8192),
        ("b200", (16_384, 1024), 16_384),
    ],
)
def test_a_steps_limits_follow_the_gpu(gpu, vllm, sglang):
    limits = started("llama-3.1-8b", gpu)
    assert (limits.step_tokens, limits.sequences, limits.memory_share) == (*vllm, 1)
    assert started("llama-3.1-8b", gpu, engine="sglang").step_tokens == sglang


def test_sglangs_share_is_its_own_estimate():
    """Its own code gave 0.836 and 0.594 with no GPU, where it keeps nothing for prefill graphs."""
    assert started("llama-3.1-8b", "h100", engine="sglang").memory_share == round(0.836 - 58 * 8 / 81_920, 3)
    limits = started("deepseek-v3", "h200", dp=8, engine="sglang")
    assert limits.memory_share == round(1 - (0.406 * 81_920 + 1536) / (141 * 1024), 3)
    assert limits.step_tokens == 1024


@pytest.mark.parametrize(
    ("model", "tp", "dtype", "share", "logged"),
    [
        ("llama-3.1-8b", 1, None, 0.95, 476_016),
        ("llama-3.1-8b", 4, None, 0.95, 2_209_792),
        ("llama-3.1-70b", 2, "fp8", 0.95, 244_304),
        ("qwen2.5-72b", 2, None, 0.95, 19_920),
        ("qwen3-30b-a3b", 1, None, 0.95, 168_288),
        ("mixtral-8x7b", 2, None, 0.95, 465_936),
        ("qwen3-235b-a22b", 4, "fp8", 0.9, 178_880),
    ],
)
def test_the_caches_of_real_start_up_logs_are_within_the_stated_error(model, tp, dtype, share, logged):
    server = build_server(model, "h100", tp, dtype)
    pool_bytes = start("vllm", server, memory_share=share).pool_bytes
    most, least = (
        pool_tokens(server, pool_bytes - error * tp * reserve_bytes(server.gpu)) for error in RESERVE_ERROR
    )
    assert least < logged < most


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (
            ("qwen2.5-14b", "rtx-4090", 2),
            {"context_tokens": 131_072, "memory_share": 0.98},
            r"--max-model-len \d+ or less",
        ),
        (("nemotron-3-super", "h100", 2, "vllm", "fp8"), {"sequences": 1024}, r"--max-num-seqs \d+ or less"),
        (("llama-3.1-8b", "h100"), {"step_tokens": 256, "sequences": 512}, "256 tokens cannot serve 512"),
        (("deepseek-v3", "h100", 32), {}, "blocks of 128.*--tp of 1, 2, 4, 8, 16,"),
        (("deepseek-v3", "h100", 32, "sglang"), {}, "SGLang would not start"),
        (("llama-3.1-70b", "h100"), {}, "does not fit.*higher --tp"),
        (("llama-3.1-8b", "h100", 1, "sglang"), {"memory_share": 0.99}, "--gpu-memory-share 0.96 or less"),
    ],
)
def test_a_refusal_names_the_setting_that_mends_it(arguments, settings, words):
    with pytest.raises(InputError, match=words):
        started(*arguments, **settings)


def test_the_longest_context_that_is_named_does_start():
    longest = started("llama-3.1-8b", "l4").longest_tokens
    assert not started("llama-3.1-8b", "l4", context_tokens=longest).fitted
    with pytest.raises(InputError, match=f"--max-model-len {longest} "):
        started("llama-3.1-8b", "l4", context_tokens=longest + 1)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (("llama-3.1-8b", "l4"), "--max-model-len -1"),
        (("nemotron-3-super", "h100", 2, "vllm", "fp8"), "--max-num-seqs"),
        (("llama-3.1-8b", "l4", 1, "sglang"), "--mem-fraction-static"),
    ],
)
def test_a_default_that_would_stop_the_engine_is_fitted_and_named(arguments, flag):
    (sentence,) = started(*arguments).fitted
    assert flag in sentence
