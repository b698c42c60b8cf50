"""Against vLLM 0.35's own scheduler and cache manager, driven without a GPU."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cachecliff import read_trace
from cachecliff.reuse import arrange
from cachecliff.serving.server import build_server
from cachecliff.serving.step_time import read_step_time
from cachecliff.simulator import Deployment, simulate, workload_of
from cachecliff.simulator.layout import layout_of
from simulation.cases import REFERENCES, with_tiers

CASES = json.loads((REFERENCES / "cases.json").read_text())
FAST = Deployment(step_time=read_step_time(REFERENCES / "fast.json"), gpu_blocks=4096, scheduling="sync")


@pytest.fixture(scope="module")
def mooncake(real_file):
    return arrange(read_trace(real_file("mooncake/conversation_trace.jsonl")), requests=3000)


def _tier_flags(case, folder):
    """A tier of so many blocks behind the case's link. The oracle has no delay before a load, and none in front."""
    constants = {"constants": {"transfer": 1}, "points": 1, "setups": 1, "load_points": 0, "fit_error": 0}
    errors = {"held_out_error": None, "worst_held_out_error": None}
    calibration = {"format": "cachecliff.calibration", "version": 2, "calibration": constants | errors}
    (folder / "plain.json").write_text(json.dumps(calibration))
    (folder / "gpu.yaml").write_text(
        f"like: h100\nhost_link: {case.get('link_bytes_per_s', 1e15) / 1e9:.0f} GB/s\n"
    )
    size = case["cpu_blocks"] * case["block_tokens"] * 131_072
    return [
        *("--model=llama-3.1-8b", "--max-model-len=1048576", f"--gpu={folder}/gpu.yaml"),
        *(f"--calibration={folder}/plain.json", f"--tier=ddr={size}B,bandwidth=1000000GB/s,latency=0s"),
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["answer"])
def test_every_request_of_a_reference_run(case, cli, real_file, tmp_path):
    log = (
        real_file("mooncake/conversation_trace.jsonl")
        if case["log"] == "mooncake"
        else REFERENCES / case["log"]
    )
    limits = ("requests", "gpu_blocks", "max_num_batched_tokens", "max_num_seqs", "scheduling")
    limits += tuple(name for name in ("draft_tokens", "tokens_per_step", "drafter") if name in case)
    flags = [f"--{name.replace('_', '-')}={case[name]}" for name in limits]
    flags += ["--step-time", REFERENCES / case["step_time"], "--ties", "keep", "--no-range"]
    flags += _tier_flags(case, tmp_path) if "cpu_blocks" in case else []
    done = cli("simulate", log, *flags, "--per-request", tmp_path / "out.csv", "--json")
    ours, theirs = (
        np.genfromtxt(path, delimiter=",", names=True)
        for path in (tmp_path / "out.csv", REFERENCES / case["answer"])
    )
    # Past `equal_until_s`, vLLM's own answer depends on the order of a set. Another case has that run in our order.
    settled = theirs["finish_s"] < case.get("equal_until_s", np.inf)
    for name in ("cached_tokens", "preemptions", "first_token_s", "finish_s"):
        np.testing.assert_allclose(ours[name][settled], theirs[name][settled], 0, 1e-4, err_msg=name)
    if "cpu_blocks" in case and settled.all():
        share = theirs["cpu_tokens"].sum() / ours["prompt_tokens"].sum()
        assert json.loads(done.out)["hit_shares"]["ddr"] == pytest.approx(share, abs=1e-6)


def test_the_cpu_tier(mooncake):
    workload = workload_of(mooncake, ties="keep")
    assert round(simulate(FAST, workload).hit_rate, 4) == 0.0919
    tiered = with_tiers(replace(FAST, server=build_server("llama-3.1-8b", "h100")), 512, 16_384)
    assert round(simulate(tiered, workload).hit_rate, 4) == 0.2632


@pytest.mark.parametrize(
    ("model", "cache_bytes", "block_tokens", "vllm"),
    [("gemma-3-27b", 490e9, 512, 0.168), ("gpt-oss-120b", 70e9, 64, 0.050)],
)
def test_window_layers(mooncake, model, cache_bytes, block_tokens, vllm):
    deployment = replace(FAST, server=build_server(model, "h200"), block_tokens=block_tokens)
    blocks = int(cache_bytes / layout_of(deployment, 512).lanes[0].hbm_bytes)
    run = simulate(
        replace(deployment, gpu_blocks=blocks), workload_of(mooncake, concurrency=1, output_tokens=1)
    )
    assert run.hit_rate == pytest.approx(vllm, abs=0.002)
