"""Tiers, routers and loads, on cases small enough to work out."""

from dataclasses import replace

import numpy as np
import pytest

from cachecliff import headroom
from cachecliff.serving.server import build_server
from cachecliff.simulator import Deployment, generated, simulate, starts_together, workload_of
from simulation.cases import TEN_MS, random_trace, trace_of, with_tiers

PLAIN = Deployment(step_time=TEN_MS, scheduling="sync")
SERVED = replace(PLAIN, server=build_server("llama-3.1-8b", "h100"), gpu_blocks=6)
A, B = [0, 1, 2, 3], [4, 5, 6, 7]


def spaced(*ids, gap_s=100):
    times_s = np.arange(len(ids)) * gap_s
    return workload_of(
        trace_of(ids, [16 * len(row) + 1 for row in ids], [1] * len(ids), times_s, 16), ties="keep"
    )


@pytest.mark.parametrize("placement", ["copy", "add"])
@pytest.mark.parametrize("seed", range(8))
def test_tiers_hit_as_one_cache_of_their_reach(seed, placement):
    trace = random_trace(np.random.default_rng(seed), 16, requests=120, most_outputs=1)
    trace = replace(trace, prompt_tokens=trace.prompt_tokens // 16 * 16 + 1, times_ns=np.arange(120) * 10**10)
    gpu = int(trace.prompt_tokens.max()) // 16 + 1
    ideal = replace(SERVED, server=build_server("llama-3.1-8b", "h100", engine="ideal"), gpu_blocks=gpu + 2)
    deployment = with_tiers(replace(ideal, placement=placement), 16, gpu + 5, gpu + 30)
    run = simulate(deployment, workload_of(trace))
    reach = gpu + 30 if placement == "copy" else 3 * gpu + 35
    assert (
        run.cached_tokens.sum() == headroom(trace, gpu_blocks=reach).engine.gpu_hit_tokens > run.hit_tokens[0]
    )


def test_loads_take_time_and_share_the_bandwidth():
    deployment = with_tiers(
        replace(SERVED, gpu_blocks=11), 16, 100, keys=",bandwidth=100MB/s,efficiency=100%"
    )
    others = [list(range(8, 17)), list(range(17, 26))]
    trace = trace_of([A, B, *others, A, B], [65, 65, 145, 145, 65, 65], [1] * 6, [0, 10, 20, 30, 40, 40], 16)
    run = simulate(deployment, workload_of(trace, ties="keep"))
    load_s, delay_s = 64 * 131_072 / 100e6, run.layout.depths[1].delay_s
    assert run.first_token_s[-2:] - 40 == pytest.approx(np.array([load_s, 2 * load_s]) + delay_s + 0.01)


def test_a_drive_writes_at_its_own_rate():
    keys = ",bandwidth=1GB/s,efficiency=100%,write_bandwidth="
    slow, fast = (
        simulate(with_tiers(SERVED, 16, 100, keys=keys + rate), spaced(A, B, gap_s=1))
        for rate in ("1MB/s", "1GB/s")
    )
    assert slow.first_token_s[1] > 64 * 131_072 / 1e6 and fast.first_token_s[1] == pytest.approx(1.01)


@pytest.mark.parametrize(("keys", "least", "most"), [("", 100, 100), (",shared", 64, 80)])
def test_lmcache_holds_only_part_of_its_size(keys, least, most):
    run = simulate(with_tiers(SERVED, 16, 100, keys=keys), spaced(*([block] for block in range(300))))
    held = run.samples[300:, -1] / run.layout.lanes[0].tier_bytes
    assert (held.min(), held.max()) == pytest.approx((least, most), abs=1)


def test_the_time_series_count_a_request_that_runs_alone():
    run = simulate(PLAIN, generated([10] * 5000, 50, np.arange(5000.0)))
    assert run.samples[1:, 2].mean() == pytest.approx(0.5, abs=0.02) and run.samples[1:, 2].min() > 0.3


def test_a_step_waits_for_the_store_of_a_block_that_it_overwrites():
    deployment = with_tiers(SERVED, 16, 100, keys=",bandwidth=1MB/s,efficiency=100%")
    assert simulate(deployment, spaced(A, B, gap_s=1)).first_token_s[1] == pytest.approx(
        64 * 131_072 / 1e6, rel=0.01
    )


@pytest.mark.parametrize(("keys", "cached"), [("", 0), (",shared", 64)])
def test_only_a_shared_tier_serves_another_replica(keys, cached):
    deployment = with_tiers(replace(SERVED, replicas=2, routing="round-robin"), 16, 100, keys=keys)
    assert simulate(deployment, spaced(A, A)).cached_tokens[1] == cached


@pytest.mark.parametrize("placement", ["copy", "add"])
@pytest.mark.parametrize(
    ("ttl_s", "cached"), [(50, [0, 0, 0, 0]), (150, [0, 0, 0, 64]), (250, [0, 0, 64, 64])]
)
def test_idle_blocks_expire_everywhere(placement, ttl_s, cached):
    deployment = with_tiers(replace(SERVED, ttl_s=ttl_s, placement=placement), 16, 100)
    assert simulate(deployment, spaced(A, B, A, A)).cached_tokens.tolist() == cached


@pytest.mark.parametrize(("size", "cached"), [(4, 48), (16, 48), (20, 40), (32, 32)])
def test_a_block_of_another_size_hits_what_the_log_shows(size, cached):
    assert simulate(replace(PLAIN, block_tokens=size), spaced(A, [0, 1, 2, 9])).cached_tokens[1] == cached


def test_a_logged_reply_can_be_hit():
    trace = trace_of([[0], [0, 1, 2]], [20, 50], [20, 1], [0, 9], 16)
    replied = replace(trace, generated_offsets=np.array([0, 1, 1]), generated_blocks=np.array([1], np.int32))
    assert [simulate(PLAIN, workload_of(one)).cached_tokens[1] for one in (trace, replied)] == [16, 32]


def test_a_recurrent_model_resumes_only_at_a_checkpoint():
    deployment = replace(PLAIN, server=build_server("Qwen/Qwen3.5-397B-A17B", "b200", 8))
    size = deployment.server.storage.block_tokens
    prefixes = (([0] * 4, 2 * size), ([0, 1, 2, 0], 4 * size))
    run = simulate(deployment, generated([4 * size + 9] * 4, 2, concurrency=1, prefixes=prefixes))
    # The second request finds no state where it parts from the first, and leaves one for the third.
    assert (run.cached_tokens // size).tolist() == [0, 0, 2, 4]


def test_sessions_wait_for_the_reply_and_think():
    trace = trace_of([A] * 4, [65] * 4, [3] * 4, [0, 0, 7, 9], 16, conversations=np.array([0, 1, 0, 1]))
    trace = replace(
        trace, durations_s=np.array([2.0, 2, 2, 2]), think_s=np.array([np.nan, np.nan, np.nan, 4])
    )
    assert starts_together(trace)
    run = simulate(PLAIN, workload_of(trace, sessions=1, warmup=0))
    assert run.source.tolist() == [0, 2, 1, 3]
    assert run.arrival_s == pytest.approx([0, 5.03, 5.06, 9.09])
    doubled = simulate(PLAIN, workload_of(trace, sessions=2, warmup=0).scaled(2))
    assert (doubled.requests, doubled.workload.clients, np.sum(doubled.cached_tokens == 0)) == (8, 4, 2)


def test_overload_and_stopping_early():
    deployment, workload = replace(PLAIN, max_num_seqs=1), generated([10] * 400, 10, np.arange(400) * 0.11)
    assert not simulate(deployment, workload).overloaded
    assert simulate(deployment, workload.scaled(1.2)).overloaded
    stopped = simulate(deployment, workload.scaled(1.2), ttft_bound_s=0.5, allowed_misses=4)
    assert stopped.stopped_early and stopped.requests < 100
    assert not simulate(deployment, workload, ttft_bound_s=0.5).stopped_early


def test_a_slow_mean_tpot_stops_a_run():
    workload = generated([10] * 3000, 3, concurrency=4)
    assert not simulate(PLAIN, workload, tpot_bound_s=0.011).stopped_early
    assert 1000 <= simulate(PLAIN, workload, tpot_bound_s=0.009).requests < 1010


def test_recorded_steps_hold_every_token():
    run = simulate(PLAIN, generated([100, 50], [20_000, 3], concurrency=2), record_steps=True)
    assert (len(run.steps), run.steps[:, 4].sum(), run.steps[:, 7].sum()) == (20_000, 150, 20_001)
