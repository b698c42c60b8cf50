"""What each engine stores, and what that does to reuse."""

from dataclasses import replace

import numpy as np
import pytest

from cachecliff import InputError, Trace, load_scenario, read_trace, settings, size
from cachecliff.serving.server import build_server
from cachecliff.simulator import Load, simulate, workload_of
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import deployment_of


def trace_of(prompts, block_tokens=64):
    """Each prompt is its block ids, and has one more token."""
    counts = np.array([len(prompt) for prompt in prompts])
    blocks = np.concatenate(prompts).astype(np.int32)
    offsets, positions = np.r_[0, np.cumsum(counts)], np.arange(len(counts))
    return Trace(
        offsets, blocks, int(blocks.max()) + 1, block_tokens, False, counts * block_tokens + 1, positions
    )


def alone(trace, **keys):
    """One request at a time."""
    keys = {"gpu": "h200", "concurrency": 1, "output_tokens": 1} | keys
    return simulate(deployment_of(keys), workload_of(trace, settings.build(Load, keys)))


def hits(trace, **keys):
    return (alone(trace, **keys).cached_tokens // trace.block_tokens).tolist()


@pytest.mark.parametrize(
    ("model", "tp", "engine", "in_hbm", "in_a_tier"),
    [
        ("llama-3.1-70b", 8, "vllm", 1, 1),
        ("qwen3-235b-a22b", 8, "vllm", 2, 2),
        ("qwen3-235b-a22b", 8, "sglang", 2, 2),
        ("qwen3-235b-a22b", 8, "ideal", 2, 1),
        ("deepseek-v3.2", 8, "vllm", 8, 1),
        ("deepseek-v3", 16, "vllm", 16, 2),
        ("deepseek-v3", 8, "sglang", 8, 8),
    ],
)
def test_copies(model, tp, engine, in_hbm, in_a_tier):
    server = build_server(model, "h200", tp, engine=engine)
    one = server.kv_bytes(1000)
    assert (server.storage.running_bytes(1000), server.storage.load_bytes(1000)) == (
        in_hbm * one,
        in_a_tier * one,
    )


def test_vllm_needs_twice_the_tier_when_each_head_is_on_two_gpus():
    trace = trace_of([range(100 * (turn % 20), 100 * (turn % 20) + 100) for turn in range(60)])
    keys = {"model": "qwen3-235b-a22b", "gpu": "h200", "tp": 8, "gpu_cache": "1GB", "tiers": ["ddr=512GB"]}
    needs = [
        size(load_scenario(engine=engine, **keys), trace).tiers[1].smallest_bytes
        for engine in ("vllm", "ideal")
    ]
    assert needs[0] == pytest.approx(2 * needs[1], rel=0.01)


def test_data_parallel_ranks_keep_one_copy_each_and_share_the_experts():
    split, spread = build_server("deepseek-v3", "h200", 8), build_server("deepseek-v3", "h200", dp=8)
    assert (split.gpus, spread.gpus, spread.kv_copies) == (8, 8, 1)
    experts = spread.model.expert_params
    assert spread.weight_bytes_per_gpu == experts / 8 + (spread.weight_bytes - experts)
    trace = trace_of([range(100)])
    scenarios = (load_scenario(model="deepseek-v3", gpu="h200", **keys) for keys in ({"tp": 8}, {"dp": 8}))
    fit = [size(scenario, trace).max_running_requests for scenario in scenarios]
    assert 5 < fit[1] / fit[0] < 8
    with pytest.raises(InputError, match="no experts to spread"):
        build_server("llama-3.1-8b", "h200", dp=2)


def test_a_hybrids_block_holds_its_state():
    """A layer's state is 1,097,728 bytes, and a token takes 2,048 in an attention layer: 536 tokens."""
    assert build_server("qwen3-next-80b-a3b", "h200", 2).storage.block_tokens == 576
    keys = {"model": "qwen3-next-80b-a3b", "tp": 2}
    assert hits(trace_of([range(8)] * 2), **keys) == [0, 0]
    assert hits(trace_of([range(8)] * 2), engine="ideal", **keys) == [0, 8]
    assert hits(trace_of([range(20)] * 2), **keys) == [0, 18]
    answer = size(load_scenario(gpu="h200", **keys), trace_of([range(8)] * 2))
    assert any("576 tokens" in note and "2 of 2 prompts" in note for note in answer.validation.caveats)


def test_a_shared_prefix_hits_only_once_two_prompts_have_parted_there():
    trace = trace_of([[*range(50), *range(100 * own, 100 * own + 50)] for own in (1, 2, 3, 1)])
    assert hits(trace, model="gpt-oss-120b") == [0, 0, 50, 100]
    assert hits(trace, model="gpt-oss-120b", engine="ideal") == [0, 50, 50, 100]


def test_window_layers_are_padded_by_vllm_and_given_a_share_by_sglang():
    layer = 16 * 256 * 2
    vllm, sglang = (
        build_server("gemma-3-27b", "h200", engine=engine).storage for engine in ("vllm", "sglang")
    )
    assert [lane.hbm_bytes for lane in vllm.lanes] == [10 * layer, 60 * layer]
    assert sglang.hbm_bytes_per_token == (10 + 0.8 * 52) * layer


def in_eighths(trace):
    counts = -(-trace.prompt_tokens // (trace.block_tokens // 8))
    rows = np.split(trace.blocks, trace.offsets[1:-1])
    blocks = [
        (8 * row[:, None] + np.arange(8)).ravel()[:count] for row, count in zip(rows, counts, strict=True)
    ]
    sizes = {"block_tokens": trace.block_tokens // 8, "block_count": trace.block_count * 8}
    return replace(
        trace, blocks=np.concatenate(blocks).astype(np.int32), offsets=np.r_[0, np.cumsum(counts)], **sizes
    )


@pytest.mark.slow
def test_window_layers_reuse_what_vllms_own_manager_does(real_file):
    weka = read_trace(real_file("weka"))
    mooncake = read_trace(real_file("mooncake/conversation_trace.jsonl")).take(np.arange(3000))
    for model, trace, cache_bytes, measured in (
        ("gemma-3-27b", weka, 82e9, 0.697),
        ("gemma-3-27b", mooncake, 490e9, 0.168),
        ("gpt-oss-120b", in_eighths(mooncake), 70e9, 0.050),
    ):
        layout = layout_of(deployment_of({"model": model, "gpu": "h200"}), trace.block_tokens)
        pool = {
            "gpu_blocks": int(cache_bytes // layout.lanes[0].hbm_bytes),
            "block_size": layout.block_tokens,
        }
        assert alone(trace, model=model, max_model_len="1M", **pool).hit_rate == pytest.approx(
            measured, abs=0.01
        )


def test_prompts_past_the_context_are_counted():
    found = size(load_scenario(model="llama-3-8b", gpu="h100"), trace_of([range(10), range(200), range(300)]))
    assert found.warnings[0].startswith("2 requests pass the context of 8,192")


def test_a_scenario_takes_tiers_as_the_command_line_spells_them():
    keys = {"model": "llama-3.1-8b", "gpu": "h100"}
    first, second = load_scenario(tiers=["ddr=1TB", "nvme=8TB,bandwidth=7GB/s,shared"], **keys).tiers
    assert (first.capacity_bytes, second.bandwidth_bytes_per_s, second.shared) == (10**12, 7e9, True)


def test_each_rank_keeps_its_own_checkpoints():
    trace = trace_of([range(1000, 1050)] * 4)
    assert hits(trace, model="gpt-oss-120b", dp=2, routing="round-robin") == [0, 0, 50, 50]
    assert sum(hits(trace, model="gpt-oss-120b", dp=8, routing="prefix-affinity")) == 150
