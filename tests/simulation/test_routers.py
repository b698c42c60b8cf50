"""Each router's choices, against its rule written out plainly over sets of blocks."""

from dataclasses import replace

import numpy as np
import pytest

from cachecliff.serving.server import build_server
from cachecliff.simulator import ROUTINGS, Deployment, generated, simulate, workload_of
from simulation.cases import TEN_MS, random_trace, tier, trace_of

FLEET = Deployment(step_time=TEN_MS, scheduling="sync", replicas=3, max_num_batched_tokens=256)
SIZE = 64


def routed(seed, routing):
    """A seeded run with room for everything, and each prompt as a set of blocks. A partial block is its own."""
    trace = random_trace(np.random.default_rng(seed), SIZE, requests=80, gap_s=0.03)
    trace = replace(trace, times_ns=trace.times_ns + np.arange(80) * 1_000_003)
    run = simulate(replace(FLEET, routing=routing), workload_of(trace, ties="keep"))
    return run, [
        set(trace.blocks[start:end].tolist())
        for start, end in zip(trace.offsets, trace.offsets[1:], strict=False)
    ]


def before(run, request, replica, until_s):
    """The earlier requests on the replica whose time in `until_s` was still to come."""
    return [
        one for one in range(request) if run.replica[one] == replica and until_s[one] > run.arrival_s[request]
    ]


@pytest.mark.parametrize("seed", range(6))
def test_dynamo_takes_the_least_prefill_and_active_prompt_tokens(seed):
    """A step is 10 ms, so a request that arrives between steps could miss what a step has just been given."""
    run, blocks = routed(seed, "dynamo")
    prompts, owed, judged = run.prompt_tokens, {}, 0
    for request, own in enumerate(blocks):
        costs, missed, settled = [], [], True
        for replica in range(3):
            earlier = before(run, request, replica, np.full(80, np.inf))
            prefilling = before(run, request, replica, run.first_token_s - 0.01)
            active = [*before(run, request, replica, run.finish_s), request]
            cached = own & set().union(*(blocks[one] for one in earlier if one not in prefilling))
            settled &= all(blocks[one] & own <= cached for one in prefilling)
            missed.append(prompts[request] - min(len(cached), (prompts[request] - 1) // SIZE) * SIZE)
            distinct = len(set().union(*(blocks[one] for one in active))) * SIZE
            tails = sum(prompts[one] - len(blocks[one]) * SIZE for one in active)
            unpaid = sum(owed[one] for one in before(run, request, replica, run.first_token_s))
            costs.append(unpaid + missed[-1] + distinct + tails)
        owed[request] = missed[run.replica[request]]
        if settled:
            judged += 1
            assert costs[run.replica[request]] == min(costs), request
    assert judged > 60


@pytest.mark.parametrize("seed", range(6))
def test_sglang_follows_three_tenths_of_a_prompt_to_where_it_first_went(seed):
    run, blocks = routed(seed, "sglang")
    first_home = {}
    for request, own in enumerate(blocks):
        known = own & first_home.keys()
        loads = [len(before(run, request, replica, run.finish_s)) for replica in range(3)]
        follows = len(known) * SIZE > 0.3 * run.prompt_tokens[request]
        assert run.replica[request] == (first_home[max(known)] if follows else np.argmin(loads)), request
        first_home = dict.fromkeys(own, run.replica[request]) | first_home


@pytest.mark.parametrize(("routing", "last"), [("sglang", 0), ("vllm", 1)])
def test_of_equal_matches_sglang_takes_the_first_and_vllm_the_least_loaded(routing, last):
    ids = [[0, 1], [0, *range(10, 20)], [0, 2]]
    trace = trace_of(ids, [SIZE * len(row) for row in ids], [500, 1, 1], [0, 1, 2], SIZE)
    assert simulate(replace(FLEET, routing=routing), workload_of(trace)).replica.tolist() == [0, 1, last]


def test_sglang_leaves_a_prefix_only_once_the_loads_are_far_apart():
    trace = trace_of([[0, 1]] * 70, [129] * 70, [500] * 70, np.arange(70) * 1e-3, SIZE)
    run = simulate(replace(FLEET, routing="sglang"), workload_of(trace))
    assert run.replica.tolist() == [0] * 65 + [1, 2, 0, 1, 2]


@pytest.mark.parametrize("seed", range(6))
def test_llm_d_takes_the_most_of_the_prompt_that_it_has_sent_when_nothing_queues(seed):
    trace = random_trace(np.random.default_rng(seed), SIZE, requests=80, most_outputs=1)
    run = simulate(
        replace(FLEET, routing="llm-d"), workload_of(replace(trace, times_ns=np.arange(80) * 10**9))
    )
    sent = [set(), set(), set()]
    for request, replica in enumerate(run.replica):
        own = set(trace.blocks[trace.offsets[request] : trace.offsets[request + 1]].tolist())
        assert len(own & sent[replica]) == max(len(own & one) for one in sent)
        sent[replica] |= own


@pytest.mark.parametrize(("shared_blocks", "stays"), [(7, True), (6, False)])
def test_llm_d_gives_up_two_thirds_of_a_prompt_for_the_shortest_queue(shared_blocks, stays):
    first = list(range(10))
    ids = [first, first, [*first[:shared_blocks], *range(20, 30 - shared_blocks)]]
    trace = trace_of(ids, [640] * 3, [100] * 3, [0, 0.1, 0.2], SIZE)
    run = simulate(replace(FLEET, routing="llm-d", max_num_seqs=1), workload_of(trace))
    assert run.replica[1] == run.replica[0] and (run.replica[2] == run.replica[0]) == stays


def test_llm_d_does_not_see_a_queue_that_formed_since_it_last_looked():
    trace = trace_of(
        [list(range(10))] * 3 + [[*range(6), *range(20, 24)]],
        [640] * 4,
        [100] * 4,
        [0, 0.11, 0.12, 0.13],
        SIZE,
    )
    run = simulate(replace(FLEET, routing="llm-d", max_num_seqs=1), workload_of(trace))
    assert len(set(run.replica)) == 1


def test_llm_d_finds_a_prompt_in_a_tier_only_if_it_was_told_of_the_tier():
    prompts = [list(range(10 * k, 10 * k + 10)) for k in range(40)] * 2
    workload = workload_of(trace_of(prompts, [641] * 80, [1] * 80, range(80), SIZE))
    fleet = replace(
        FLEET, server=build_server("llama-3.1-8b", "h100"), gpu_blocks=25, tiers=(tier("ddr=1TB"),)
    )
    told, untold = (simulate(replace(fleet, routing=name), workload) for name in ("llm-d", "llm-d-hbm"))
    assert (told.cached_tokens[40:] == 640).all()
    # With no memory of a prompt, it picks the right one of three replicas by chance.
    assert 0.15 < np.mean(untold.cached_tokens[40:] == 640) < 0.55


def test_a_session_stays_where_it_began_and_sessions_are_dealt_evenly():
    sessions = np.array([5, 2, 5, 9, 4, 2, 4])
    trace = trace_of([[k] for k in range(7)], [65] * 7, [1] * 7, range(7), SIZE, conversations=sessions)
    assert simulate(replace(FLEET, routing="session"), workload_of(trace)).replica.tolist() == [
        0,
        1,
        0,
        2,
        0,
        1,
        0,
    ]


@pytest.mark.parametrize("routing", ["prefix-affinity", "session"])
def test_without_session_ids_a_quarter_of_the_prompt_is_followed(routing):
    ids = [[0, 1], [2, 3], [2, 3, 4, 5], [0, *range(10, 17)], [0, 1, 6]]
    trace = trace_of(ids, [SIZE * len(row) for row in ids], [1] * 5, range(5), SIZE)
    assert simulate(replace(FLEET, routing=routing), workload_of(trace)).replica.tolist() == [0, 1, 1, 2, 0]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("routing", "hit"), [("round-robin", 0), ("least-load", 0), ("llm-d", 640), ("dynamo", 640)]
)
def test_only_a_router_that_names_the_rank_finds_a_prefix_among_data_parallel_ranks(engine, routing, hit):
    deployment = Deployment(build_server("deepseek-v3", "h200", dp=8, engine=engine), TEN_MS, routing=routing)
    trace = trace_of([list(range(10))] * 2, [641] * 2, [1] * 2, [0, 1], SIZE)
    assert simulate(deployment, workload_of(trace)).cached_tokens[1] == hit


def test_behind_round_robin_vllm_picks_the_least_loaded_rank():
    deployment = Deployment(build_server("qwen3-30b-a3b", "h200", dp=2), TEN_MS, routing="round-robin")
    trace = trace_of([[0], [1], [2], [2]], [65] * 4, [5000, 1, 1, 1], range(4), SIZE)
    assert simulate(deployment, workload_of(trace)).cached_tokens[3] == SIZE


@pytest.mark.parametrize("routing", ROUTINGS)
def test_requests_that_share_nothing_are_spread(routing):
    run = simulate(
        replace(FLEET, routing=routing, gpu_blocks=1000), generated([200] * 300, 50, concurrency=30)
    )
    assert np.bincount(run.replica, minlength=3).min() > 70
