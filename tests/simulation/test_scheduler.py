from dataclasses import replace

import numpy as np
import pytest

from cachecliff import headroom
from cachecliff.simulator import Deployment, simulate, workload_of
from cachecliff.simulator.kernel import loop
from cachecliff.simulator.layout import DepthLayout, LaneLayout, Layout
from cachecliff.simulator.run import prepare
from simulation import twin
from simulation.cases import TEN_MS, random_step, random_trace


@pytest.mark.parametrize("seed", range(80))
def test_equals_the_plain_twin(seed):
    rng = np.random.default_rng(seed)
    trace = random_trace(rng, size=int(rng.choice([1, 4, 16])), requests=25)
    workload = workload_of(trace, concurrency=rng.choice([None, None, 1, 3, 12]), ties="keep")
    deployment = Deployment(
        step_time=random_step(rng),
        replicas=int(rng.choice([1, 1, 3])),
        routing=rng.choice(["round-robin", "least-load"]),
        gpu_blocks=int(rng.integers(6, 20)) + 30 // trace.block_tokens,
        max_num_batched_tokens=int(rng.choice([3, 17, 64, 1000])),
        max_num_seqs=int(rng.choice([2, 6, 100])),
        scheduling=rng.choice(["sync", "async"]),
        prefix_caching=rng.random() < 0.9,
    )
    run, plain = simulate(deployment, workload), twin.simulate(deployment, workload)
    for name in ("replica", "cached_tokens", "preemptions", "arrival_s", "first_token_s", "finish_s"):
        np.testing.assert_allclose(
            getattr(run, name), [getattr(one, name) for one in plain], 0, 1e-9, err_msg=name
        )
    assert run.rejected == sum(one.replica < 0 for one in plain)


def _check_accounts(sim):
    (caches, slots, buckets), holds, requests = sim.memory.table, sim.memory.holds, sim.requests
    assert caches[0].slot_count <= len(slots) and holds[0].block < len(holds)
    live, at = [], buckets[buckets > 0]
    while len(at):
        live += at.tolist()
        at = slots["chained"][at][slots["chained"][at] > 0]
    live = slots[live]
    for index, cache in enumerate(caches):
        own = live[live["cache"] == index]
        users = requests[requests["engine"] == index] if index < len(sim.engines) else requests[:0]
        assert cache["empty"] >= 0 and (users["loose_bytes"] >= 0).all()
        assert cache["empty"] + own["bytes"].sum() + users["loose_bytes"].sum() == cache["capacity"]
        assert cache["idle"] == own["bytes"][own["users"] == 0].sum()
        assert (own["bytes"] * own["users"]).sum() == users["held_bytes"].sum()


@pytest.mark.parametrize("seed", range(60))
def test_blocks_are_conserved_and_every_request_ends(seed):
    """With windows, states, slow tiers and expiry, all in too little memory."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 4, 6]))
    workload = workload_of(random_trace(rng, 4), concurrency=rng.choice([None, 8]), ties="keep")
    deployment = Deployment(
        step_time=random_step(rng),
        replicas=int(rng.integers(1, 4)),
        placement=rng.choice(["copy", "add"]),
        ttl_s=rng.choice([None, 0.3]),
        max_num_batched_tokens=int(rng.choice([5, 64])),
        max_num_seqs=int(rng.choice([2, 100])),
        scheduling=rng.choice(["sync", "async"]),
    )
    sparse = (LaneLayout(5, 4, 2, int(rng.integers(1, 12))), LaneLayout(7, 7, 3, 1, True))
    lanes = (LaneLayout(3, 2, 1), *(lane for lane in sparse if rng.random() < 0.4))
    block = sum(lane.hbm_bytes for lane in lanes)
    tiers = [
        DepthLayout("tier", int(rng.integers(1, 200)), rng.choice([30, 3e3]), 0.01, rng.random() < 0.5)
        for _ in "ab"
    ]
    depths = (DepthLayout("hbm", block * int(rng.integers(8, 30))), *tiers[: rng.integers(3)])
    sim, traffic, router = prepare(deployment, workload, (Layout(size, lanes, depths, 2e3),))
    for _ in range(2000):
        status = loop.advance(sim, traffic, router, 10**9, 97)
        _check_accounts(sim)
        if status == loop.DONE:
            break
    requests = sim.requests
    assert (np.isfinite(requests["finish_s"]) == (requests["refusal"] == 0)).all()
    assert not requests["held_bytes"].any() and not requests["loose_bytes"].any()
    assert not any(sim.engines[name].any() for name in ("finishing", "reserved_bytes"))
    assert sim.depths["hit_tokens"].sum() == requests["cached_tokens"].sum()


@pytest.mark.parametrize("seed", range(15))
def test_one_request_at_a_time_hits_as_headroom_counts(seed):
    rng = np.random.default_rng(seed)
    trace = random_trace(rng, 16, requests=80, most_outputs=1)
    # A whole last block would be computed again and kept twice, which the engine count leaves out.
    trace = replace(trace, prompt_tokens=trace.prompt_tokens // 16 * 16 + 1)
    blocks = int(trace.prompt_tokens.max()) // 16 + int(rng.integers(1, 20))
    run = simulate(Deployment(step_time=TEN_MS, gpu_blocks=blocks + 2), workload_of(trace, concurrency=1))
    assert run.cached_tokens.sum() == headroom(trace, gpu_blocks=blocks).engine.gpu_hit_tokens > 0
