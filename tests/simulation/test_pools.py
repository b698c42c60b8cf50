"""Prefill on separate servers, and speculative decoding."""

from dataclasses import replace

import numpy as np
import pytest

from cachecliff.errors import InputError
from cachecliff.serving.server import build_server
from cachecliff.serving.step_time import LinearStep
from cachecliff.simulator import Deployment, generated, simulate, workload_of
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import deployment_of
from simulation.cases import TEN_MS, random_step, random_trace, trace_of

TOKEN_BYTES = 131_072
PLAIN = Deployment(build_server("llama-3.1-8b", "h100"), TEN_MS, scheduling="sync", block_tokens=16)
SPLIT = replace(PLAIN, prefill_replicas=1, kv_link_bytes_per_s=1e15)
A = list(range(8))


def one_at_a_time(*ids, outputs=5, gap_s=100):
    prompts, times_s = [16 * len(row) + 1 for row in ids], np.arange(len(ids)) * gap_s
    return workload_of(trace_of(ids, prompts, [outputs] * len(ids), times_s, 16), ties="keep")


@pytest.mark.parametrize("scheduling", ["sync", "async"])
@pytest.mark.parametrize("seed", range(4))
def test_a_split_fleet_with_an_instant_link_adds_one_step(seed, scheduling):
    """That step computes the last prompt token again, since the prefill pool's token is thrown away."""
    trace = random_trace(np.random.default_rng(seed), 16)
    workload = workload_of(replace(trace, times_ns=np.arange(trace.requests) * 10**10))
    plain, split = (
        simulate(replace(one, scheduling=scheduling, max_num_batched_tokens=50, max_num_seqs=8), workload)
        for one in (PLAIN, SPLIT)
    )
    assert split.handover.prefilled_s.tolist() == plain.first_token_s.tolist()
    assert split.cached_tokens.tolist() == plain.cached_tokens.tolist() and plain.hit_rate > 0.1
    np.testing.assert_allclose(split.first_token_s, plain.first_token_s + 0.01, 0, 1e-9)
    np.testing.assert_allclose(split.finish_s, plain.finish_s + 0.01, 0, 1e-9)


def test_the_link_carries_only_what_the_decode_pool_lacks():
    run = simulate(replace(SPLIT, kv_link_bytes_per_s=1e8), one_at_a_time(A, [*A[:6], 8, 9]))
    layout = run.layouts[1]
    moved_s = np.array([9, 3]) * 16 * TOKEN_BYTES / layout.network_bytes_per_s + layout.network_delay_s
    assert run.handover.decode_cached_tokens.tolist() == [0, 96] and layout.network_bytes_per_s <= 1e8
    assert run.first_token_s - run.arrival_s == pytest.approx(0.02 + moved_s)


def test_each_pool_has_its_own_hits():
    run = simulate(replace(SPLIT, replicas=2, routing="round-robin"), one_at_a_time(A, A, A))
    assert (run.replica.tolist(), run.handover.prefill_replica.tolist()) == ([0, 1, 0], [0, 0, 0])
    assert run.cached_tokens.tolist() == [0, 128, 128]
    assert run.handover.decode_cached_tokens.tolist() == [0, 0, 128]


def test_a_queue_for_the_decode_pool_holds_memory_in_the_prefill_pool():
    """Each pool has room for one of these. The third cannot be prefilled until the first has been decoded."""
    workload = one_at_a_time(*(list(range(first, first + 8)) for first in (0, 8, 16)), outputs=50, gap_s=0)
    run = simulate(replace(SPLIT, gpu_blocks=14), workload)
    assert run.handover.prefilled_s[1] < 0.05 and run.admitted_s[2] == pytest.approx(run.finish_s[0])


def test_the_narrower_pool_bounds_the_link():
    keys = {"model": "llama-3.1-8b", "gpu": "h100", "prefill_replicas": 1, "kv_link": "100MB/s"}
    runs = [
        simulate(deployment_of(keys | {"tp": tp, "prefill_tp": prefill_tp}), one_at_a_time(list(range(64))))
        for tp, prefill_tp in ((1, 1), (4, 1), (1, 4), (4, 4))
    ]
    moved_s = np.array([run.first_token_s[0] - run.handover.prefilled_s[0] for run in runs])
    assert moved_s / moved_s[0] == pytest.approx([1, 1, 1, 0.25], abs=0.02)


def test_a_split_fleet_keeps_prefills_out_of_the_decodes():
    together = replace(PLAIN, step_time=LinearStep(0.005, 2e-5, 0, 0).step_time(), replicas=2)
    workload = generated([8000] * 200, 200, np.arange(200) * 0.4)
    split = simulate(replace(together, replicas=1, prefill_replicas=1), workload)
    assert split.tpot_s.p99 < simulate(together, workload).tpot_s.p99 and not split.overloaded
    assert simulate(replace(split.deployment, kv_link_bytes_per_s=1e9), workload).overloaded


@pytest.mark.parametrize("seed", range(6))
def test_drafts_that_are_all_rejected_and_cost_nothing_change_nothing(seed):
    rng = np.random.default_rng(seed)
    workload = workload_of(random_trace(rng, 16), ties="keep")
    plain = Deployment(step_time=TEN_MS, scheduling=rng.choice(["sync", "async"]))
    runs = [
        simulate(one, workload)
        for one in (
            plain,
            replace(plain, tokens_per_step=1),
            replace(plain, draft_tokens=3, tokens_per_step=1),
        )
    ]
    assert runs[0].finish_s.tolist() == runs[1].finish_s.tolist() == runs[2].finish_s.tolist()


@pytest.mark.parametrize("tokens_per_step", [1.5, 2.8, 4])
def test_a_step_gives_the_stated_tokens_and_pays_for_every_draft(tokens_per_step):
    deployment = Deployment(step_time=random_step(np.random.default_rng(0)), scheduling="sync")
    deployment = replace(deployment, draft_tokens=3, tokens_per_step=tokens_per_step)
    steps = simulate(deployment, generated([10] * 8, 2001, concurrency=1), record_steps=True).steps
    decoding = steps[steps[:, 7] > 0]
    assert 8 * 2000 / len(decoding) == pytest.approx(tokens_per_step, rel=0.02)
    assert (decoding[:, 4] == 3).all()


def test_a_drafter_costs_memory_and_time():
    plain = Deployment(build_server("llama-3.1-70b", "h100", 4))
    workload, tokens, tpot_s = generated([1000] * 20, 200, concurrency=4), {}, {}
    for drafter in ("ngram", "eagle", "llama-3.1-8b"):
        deployment = replace(plain, draft_tokens=3, tokens_per_step=2.5, drafter=drafter)
        tokens[drafter], tpot_s[drafter] = (
            layout_of(deployment, None).gpu_cache_tokens,
            simulate(deployment, workload).tpot_s.mean,
        )
    assert (
        layout_of(plain, None).gpu_cache_tokens
        == tokens["ngram"]
        > tokens["eagle"]
        > 1.3 * tokens["llama-3.1-8b"]
    )
    assert tpot_s["ngram"] < tpot_s["eagle"] < tpot_s["llama-3.1-8b"]
    assert 0.4 < tpot_s["eagle"] / simulate(plain, workload).tpot_s.mean < 0.6


def test_published_acceptance():
    keys = {"model": "qwen3.5-397b-a17b", "gpu": "b200", "tp": 8, "draft_tokens": 3}
    own, borrowed = (
        deployment_of(keys | more).pools[0].speculation for more in ({}, {"drafter": "Kimi-K3-DSpark"})
    )
    assert (own.tokens_per_step, own.source, own.lookahead_tokens) == (3.39, "qwen3.5-mtp", 3)
    assert (borrowed.tokens_per_step, borrowed.lookahead_tokens) == (2.87, 4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"draft_tokens": 3}, "Published drafters give 2.5 to 3.4"),
        ({"draft_tokens": 3, "tokens_per_step": 4.5}, "from 1 to 4 tokens"),
        ({"tokens_per_step": 2}, "need --draft-tokens"),
        ({"draft_tokens": 3, "tokens_per_step": 2, "drafter": "medusa"}, "--drafter is mtp"),
    ],
)
def test_speculation_that_is_not_settled_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        assert deployment_of({"model": "llama-3.1-8b", "gpu": "h100"} | keys).pools
