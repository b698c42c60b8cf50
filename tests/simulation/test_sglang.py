"""Against SGLang 1.0.1's own scheduler and radix cache, driven without a GPU, and HiCache on cases worked by hand."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cachecliff import read_trace
from cachecliff.calibration.loads import calibration_of
from cachecliff.hardware.specs import Gpu
from cachecliff.serving.server import build_server
from cachecliff.serving.step_time import read_step_time
from cachecliff.simulator import Deployment, simulate, workload_of
from cachecliff.simulator.kernel import loop
from cachecliff.simulator.kernel.state import columns
from simulation.cases import REFERENCES, TEN_MS, random_trace, tier, trace_of, with_tiers

FOLDER = REFERENCES.with_name("sglang-scheduler")
CASES = json.loads((FOLDER / "cases.json").read_text())
SERVED = Deployment(build_server("llama-3.1-8b", "h100", engine="sglang"), TEN_MS, gpu_blocks=41)
TOKEN_BYTES = 131_072
A, B, C = (list(range(first, first + 32)) for first in (0, 32, 64))


def spaced(*ids, gap_s=100):
    prompts = [16 * len(row) + 1 for row in ids]
    return workload_of(trace_of(ids, prompts, [1] * len(ids), np.arange(len(ids)) * gap_s, 16), ties="keep")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["answer"])
def test_every_request_of_a_reference_run(case, real_file):
    log = (
        real_file("mooncake/conversation_trace.jsonl") if case["log"] == "mooncake" else FOLDER / case["log"]
    )
    limits = {
        key: case[key]
        for key in ("engine", "gpu_blocks", "max_num_batched_tokens", "max_num_seqs", "scheduling")
    }
    deployment = Deployment(step_time=read_step_time(FOLDER / case["step_time"]), **limits)
    if "host_tokens" in case:
        # The reference's copies take no time.
        gpu = Gpu.parse({"like": "h100", "host_link": "1000000 GB/s"}, "")
        host = tier(f"ddr={case['host_tokens'] * TOKEN_BYTES}B,bandwidth=1000000GB/s,latency=0s")
        instant = calibration_of(replace(SERVED.server.constants, load_latency_s=0.0))
        deployment = replace(
            deployment,
            server=replace(SERVED.server, gpu=gpu, calibration=instant),
            tiers=(host,),
            placement=case["placement"],
        )
    load = {"requests": case["requests"], "max_tokens": case.get("max_new_tokens", "exact"), "ties": "keep"}
    run = simulate(deployment, workload_of(read_trace(log), **load))
    theirs = np.genfromtxt(FOLDER / case["answer"], delimiter=",", names=True)
    for name in theirs.dtype.names[1:]:
        np.testing.assert_allclose(getattr(run, name), theirs[name], 0, 1e-4, err_msg=name)


def test_a_host_hit_is_loaded_within_the_step_that_admits_it():
    deployment = with_tiers(SERVED, 16, 100, keys=",bandwidth=100MB/s,efficiency=100%")
    run = simulate(deployment, spaced(A, B, A))
    assert run.cached_tokens.tolist() == [0, 0, 512] and run.hit_tokens[1] == 512
    load_s = 512 * TOKEN_BYTES / 100e6 + run.layout.depths[1].delay_s
    assert run.first_token_s[2] - 200 == pytest.approx(load_s)


@pytest.mark.parametrize(("placement", "cached"), [("copy", 0), ("add", 512)])
def test_write_through_spends_the_host_pool_on_what_the_gpu_has_too(placement, cached):
    deployment = with_tiers(replace(SERVED, gpu_blocks=70, placement=placement), 16, 70)
    assert simulate(deployment, spaced(A, B, C, [*range(96, 128)], A)).cached_tokens[-1] == cached


def test_a_request_is_passed_over_while_its_prefetch_runs():
    storage = tier("nvme=1TB,bandwidth=100MB/s,efficiency=100%")
    trace = trace_of([A, B, A, [99]], [513, 513, 513, 17], [1] * 4, [0, 100, 200, 200], 16)
    run = simulate(replace(SERVED, tiers=(storage,)), workload_of(trace, ties="keep"))
    assert run.cached_tokens.tolist() == [0, 0, 512, 0]
    read_s = 512 * TOKEN_BYTES / 100e6 + run.layout.depths[1].delay_s
    assert run.first_token_s[2:] - 200 == pytest.approx([read_s + 0.01, 0.01])


def slow_software(**changes):
    slow = calibration_of(replace(SERVED.server.constants, storage_bytes_per_s=100e6))
    storage = tier("nvme=1TB,shared,bandwidth=50TB/s")
    return replace(SERVED, server=replace(SERVED.server, calibration=slow), tiers=(storage,), **changes)


def test_each_replica_reads_shared_storage_at_its_own_limit():
    """The third and fourth prompts push the first two out of HBM, and then both are read at once."""
    ids = [A, B, C, C, A, B]
    trace = trace_of(ids, [513] * 6, [1] * 6, [0, 0, 100, 100, 200, 200], 16)
    run = simulate(slow_software(replicas=2, routing="round-robin"), workload_of(trace, ties="keep"))
    read_s = 512 * TOKEN_BYTES / 100e6 + run.layout.depths[1].delay_s
    assert run.first_token_s[4:] - 200 == pytest.approx([read_s + 0.01] * 2, abs=1e-4)


def test_a_read_of_fast_storage_does_not_wait_for_the_engines_writes():
    trace = trace_of([A, B, A], [513] * 3, [1] * 3, [0, 100, 100.1], 16)
    run = simulate(slow_software(), workload_of(trace, ties="keep"))
    read_s = 512 * TOKEN_BYTES / 100e6 + run.layout.depths[1].delay_s
    assert run.cached_tokens[2] == 512 and run.first_token_s[2] - 100.1 == pytest.approx(
        read_s + 0.01, abs=1e-4
    )


@pytest.mark.parametrize(("interval", "first_token_s"), [(1, 0.14), (10, 0.22), (30, 0.32)])
def test_new_requests_are_taken_every_so_many_decode_steps(interval, first_token_s):
    """The prefill ends at 0.01 s, and a decode step every 0.01 s after that."""
    trace = trace_of([[0], [1]], [17, 17], [100, 1], [0, 0.125], 16)
    deployment = replace(SERVED, scheduling="sync", scheduler_recv_interval=interval)
    assert simulate(deployment, workload_of(trace, max_tokens="exact")).first_token_s[1] == pytest.approx(
        first_token_s
    )


def test_without_a_prefix_cache_a_request_takes_one_recurrent_state_and_not_five():
    cached = Deployment(build_server("Qwen/Qwen3.5-397B-A17B", "b200", 4, "fp8", engine="sglang"))
    with_cache, without = (
        one.pools[0].max_num_seqs for one in (cached, replace(cached, prefix_caching=False))
    )
    # A published server of this kind ran 256 requests at once.
    assert with_cache == without // 5 and without >= 256


def test_a_slow_prefetch_stops_at_the_timeout_with_what_has_come():
    storage = tier("nvme=1TB,bandwidth=20MB/s,efficiency=100%")
    run = simulate(replace(SERVED, tiers=(storage,)), spaced(A, B, A))
    timeout_s = 1 + 0.25 * 513 / 1024
    assert run.cached_tokens[2] == int(timeout_s * 20e6 / TOKEN_BYTES) // 16 * 16 == 160
    assert run.first_token_s[2] - 200 == pytest.approx(timeout_s + 0.01)


def test_full_storage_evicts_the_head_of_a_prompt_and_so_loses_all_of_it():
    def hit(stored_blocks):
        storage = tier(f"nvme={stored_blocks * 16 * TOKEN_BYTES}B")
        return simulate(replace(SERVED, tiers=(storage,)), spaced(A, B, A)).cached_tokens[2]

    assert (hit(64), hit(63)) == (512, 0)


@pytest.mark.parametrize(("keys", "cached"), [("", 0), (",shared", 512)])
def test_only_shared_storage_serves_another_replica(keys, cached):
    deployment = replace(
        SERVED, replicas=2, routing="round-robin", tiers=(tier("ddr=1GB"), tier(f"nvme=1TB{keys}"))
    )
    assert simulate(deployment, spaced(A, A)).cached_tokens[1] == cached


@pytest.mark.parametrize(
    ("changes", "cached"), [({"ttl_s": 150}, 512), ({"ttl_s": 50}, 0), ({"prefix_caching": False}, 0)]
)
def test_a_prefix_that_has_expired_or_was_never_kept_does_not_hit(changes, cached):
    assert simulate(replace(SERVED, **changes), spaced(A, A)).cached_tokens[1] == cached


def test_a_recurrent_model_resumes_only_where_a_state_was_saved():
    deployment = Deployment(build_server("Qwen/Qwen3.5-397B-A17B", "b200", 8, engine="sglang"), TEN_MS)
    branches = [[*A, *range(first, first + 16)] for first in (100, 200, 300)]
    assert simulate(deployment, spaced(*branches, branches[0])).cached_tokens.tolist() == [0, 0, 512, 768]


@pytest.mark.parametrize("scheduling", ["sync", "async"])
def test_a_split_fleet_gives_the_first_token_when_the_transfer_ends(scheduling):
    split = replace(SERVED, prefill_replicas=1, scheduling=scheduling)
    trace = trace_of([A, A], [513, 513], [5, 5], [0, 100], 16)
    alone = simulate(replace(split, prefill_replicas=0), workload_of(trace))
    instant = simulate(replace(split, kv_link_bytes_per_s=1e15), workload_of(trace))
    assert instant.cached_tokens.tolist() == alone.cached_tokens.tolist() == [0, 512]
    np.testing.assert_allclose(
        [instant.first_token_s, instant.finish_s], [alone.first_token_s, alone.finish_s]
    )
    slow = simulate(replace(split, kv_link_bytes_per_s=1e9), workload_of(trace))
    sent_s = 513 * TOKEN_BYTES / slow.layout.network_bytes_per_s + slow.layout.network_delay_s
    np.testing.assert_allclose(slow.first_token_s - alone.first_token_s, sent_s)


def test_all_but_the_last_chunk_is_sent_during_the_prefill():
    split = replace(SERVED, prefill_replicas=1, kv_link_bytes_per_s=10e9, max_num_batched_tokens=128)
    run = simulate(split, workload_of(trace_of([A], [512], [2], [0], 16)))
    sent_s = 128 * TOKEN_BYTES / run.layout.network_bytes_per_s + run.layout.network_delay_s
    assert run.first_token_s[0] == pytest.approx(0.04 + sent_s)


@pytest.mark.parametrize(("tokens_per_step", "steps"), [(1, 40), (4, 10)])
def test_a_step_gives_its_accepted_drafts(tokens_per_step, steps):
    deployment = replace(SERVED, draft_tokens=3, tokens_per_step=tokens_per_step)
    run = simulate(deployment, workload_of(trace_of([[0]], [17], [41], [0], 16)))
    assert run.finish_s[0] - run.first_token_s[0] == pytest.approx(0.01 * steps)
    assert deployment.pools[0].max_num_seqs == 48


@pytest.mark.parametrize("seed", range(48))
def test_every_request_ends_and_nothing_stays_locked(seed, monkeypatch):
    sims, advance = [], loop.advance
    monkeypatch.setattr(loop, "advance", lambda sim, *rest: sims.append(sim) or advance(sim, *rest))
    rng = np.random.default_rng(seed)
    trace = random_trace(rng, 16, requests=80, gap_s=0.02, most_outputs=80)
    blocks = int((trace.prompt_tokens + trace.output_tokens).max()) // 16 + int(rng.integers(3, 20))
    deployment = replace(
        SERVED,
        gpu_blocks=blocks,
        replicas=int(rng.integers(1, 4)),
        max_num_batched_tokens=int(rng.integers(8, 200)),
        scheduling=rng.choice(["sync", "async"]),
        placement=rng.choice(["copy", "add"]),
        prefill_replicas=int(rng.integers(3)),
        **({"draft_tokens": 3, "tokens_per_step": 2.5} if seed % 2 else {}),
    )
    deployment = with_tiers(deployment, 16, *rng.integers(2, 60, rng.integers(3)), keys=",bandwidth=2GB/s")
    simulate(deployment, workload_of(trace, max_tokens=[1, "exact", None][seed % 3]))
    sim = sims[-1]
    trees, nodes = columns(sim.memory.forest.trees), columns(sim.memory.forest.nodes)
    assert np.isfinite(columns(sim.requests)["finish_s"]).all()
    assert not columns(sim.engines)["own_tokens"].any() and not trees["locked_tokens"].any()
    nodes = nodes[len(trees) + 1 :]
    for place, limit in (("device", "capacity_tokens"), ("host", "host_tokens")):
        held = np.bincount(nodes["tree"], (nodes["end"] - nodes["start"]) * nodes[f"on_{place}"], len(trees))
        assert (held == trees[f"{place}_tokens"]).all() and (held <= columns(sim.engines)[limit]).all()
