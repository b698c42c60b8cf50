from dataclasses import replace

import numpy as np
import pytest

from cachecliff import headroom
from cachecliff.simulator import ROUTINGS, Deployment, simulate, workload_of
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
    return live


def _cramped(seed):
    """Windows, states, slow tiers, expiry, two pools and drafts, all in too little memory."""
    rng = np.random.default_rng(seed)
    size, drafts = int(rng.choice([2, 4, 6])), int(rng.choice([0, 0, 1, 3]))
    workload = workload_of(random_trace(rng, 4), concurrency=rng.choice([None, 8]), ties="keep")
    deployment = Deployment(
        step_time=random_step(rng),
        engine=rng.choice(["vllm", "vllm", "ideal"]),
        replicas=int(rng.integers(1, 4)),
        prefill_replicas=int(rng.choice([0, 0, 1, 2])),
        routing=rng.choice(ROUTINGS),
        placement=rng.choice(["copy", "add"]),
        ttl_s=rng.choice([None, 0.3]),
        max_num_batched_tokens=int(rng.choice([5, 64])),
        max_num_seqs=int(rng.choice([2, 100])),
        scheduling=rng.choice(["sync", "async"]),
        draft_tokens=drafts,
        tokens_per_step=1 + drafts * rng.random(),
    )
    sparse = (LaneLayout(5, 4, 2, int(rng.integers(1, 12))), LaneLayout(7, 7, 3, 1, True))
    lanes = (LaneLayout(3, 2, 1), *(lane for lane in sparse if rng.random() < 0.4))
    block = sum(lane.hbm_bytes for lane in lanes)
    rates, lmcache = [30, 3e3, np.inf], rng.random() < 0.3
    tiers = [
        DepthLayout(
            name,
            int(rng.integers(1, 200)),
            rng.choice(rates),
            0.01,
            rng.random() < 0.5,
            rng.choice(rates),
            lmcache,
        )
        for name in "ab"[: rng.integers(3)]
    ]
    layouts = tuple(
        Layout(
            size,
            lanes,
            (DepthLayout("hbm", block * int(rng.integers(10, 30))), *tiers * (pool.role != "decode")),
            2e3,
            rng.choice(rates),
        )
        for pool in deployment.pools
    )
    return prepare(deployment, workload, layouts)


@pytest.mark.parametrize("seed", range(120))
def test_blocks_are_conserved_and_every_request_ends(seed):
    sim, traffic, router = _cramped(seed)
    for _ in range(500):
        status = loop.advance(sim, traffic, router, 10**9, 197)
        live = _check_accounts(sim)
        if status == loop.DONE:
            break
    assert status == loop.DONE and live["bytes"].all()
    requests = sim.requests.reshape(-1, 40)
    assert (np.isfinite(requests["finish_s"]) == (requests[0]["refusal"] == 0)).all()
    assert not requests["held_bytes"].any() and not requests["loose_bytes"].any()
    assert not sim.engines["finishing"].any() and not sim.engines["reserved_bytes"].any()
    assert sim.depths["hit_tokens"].sum() == requests[0]["cached_tokens"].sum()


@pytest.mark.parametrize("seed", range(10))
def test_the_kernel_runs_as_plain_python(seed):
    """That is how it is debugged. numpy also checks every index here, which compiled code does not."""
    compiled, plain = _cramped(seed), _cramped(seed)
    loop.advance(*compiled, 10**9, 300)
    loop.advance.plain(*plain, 10**9, 300)
    assert plain[0].fleet[0].step_count > 20
    for name in ("requests", "engines", "caches"):
        assert repr(getattr(plain[0], name).tolist()) == repr(getattr(compiled[0], name).tolist())


@pytest.mark.parametrize("seed", range(15))
def test_one_request_at_a_time_hits_as_headroom_counts(seed):
    rng = np.random.default_rng(seed)
    trace = random_trace(rng, 16, requests=80, most_outputs=1)
    # A whole last block would be computed again and kept twice, which the engine count leaves out.
    trace = replace(trace, prompt_tokens=trace.prompt_tokens // 16 * 16 + 1)
    blocks = int(trace.prompt_tokens.max()) // 16 + int(rng.integers(1, 20))
    run = simulate(Deployment(step_time=TEN_MS, gpu_blocks=blocks + 2), workload_of(trace, concurrency=1))
    assert run.cached_tokens.sum() == headroom(trace, gpu_blocks=blocks).engine.gpu_hit_tokens > 0
