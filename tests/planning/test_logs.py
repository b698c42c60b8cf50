"""Per-tier hits and waiting against a slow, obvious simulator."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachecliff import InputError, size
from cachecliff.closed_form.retrieval import EffectiveTier, Hierarchy
from cachecliff.closed_form.scenario import load_scenario
from cachecliff.planning.sizing import demand_of
from cachecliff.simulator import Deployment, simulate, workload_of
from cachecliff.traces import Trace, read_trace

B = 2
BLOCK_BYTES = B * 131_072


def blocks(prompt):
    return [tuple(prompt[:end]) for end in range(B, len(prompt) + 1, B)]


def trace_of(prompts, times_s=None, block_tokens=B):
    """A request is a list of tokens. `block_tokens` stretches each to make the prompts long."""
    ids = {}
    rows = [[ids.setdefault(block, len(ids)) for block in blocks(prompt)] for prompt in prompts]
    return Trace(
        offsets=np.cumsum([0, *map(len, rows)]),
        blocks=np.array([block for row in rows for block in row], np.int32),
        block_count=len(ids),
        block_tokens=block_tokens,
        partial_blocks=False,
        prompt_tokens=np.array([len(prompt) * block_tokens // B for prompt in prompts]),
        file_positions=np.arange(len(prompts)),
        times_ns=None if times_s is None else np.round(np.array(times_s) * 1e9).astype(np.int64),
    )


def scenario(**keys):
    return load_scenario(**{"model": "llama-3.1-8b", "gpu": "h100"} | keys)


class SlowReplica:
    """Real tiers, each a list with the most recent block first."""

    def __init__(self, capacities, placement, ttl_s):
        self.capacities, self.placement, self.ttl_s = capacities, placement, ttl_s
        self.tiers, self.used_at = [[] for _ in capacities], {}

    def serve(self, prompt, now):
        if self.ttl_s:
            self.tiers = [[b for b in tier if now - self.used_at[b] <= self.ttl_s] for tier in self.tiers]
        hits = [0] * len(self.tiers)
        for block in blocks(prompt[:-1]):
            depth = next((depth for depth, tier in enumerate(self.tiers) if block in tier), None)
            if depth is None:
                break
            hits[depth] += B
        used = arriving = blocks(prompt)
        self.used_at |= dict.fromkeys(used, now)
        for depth, capacity in enumerate(self.capacities):
            held = arriving + [block for block in self.tiers[depth] if block not in used]
            self.tiers[depth] = held[:capacity]
            arriving = used if self.placement == "copy" else held[capacity:]
        return hits


def slow_routes(prompts, replicas, routing):
    if routing == "round-robin":
        return [index % replicas for index in range(len(prompts))]
    routes = []
    for index, prompt in enumerate(prompts):
        matches = [
            (len(block), earlier)
            for earlier in range(index)
            for block in blocks(prompt[:-1])
            if block in blocks(prompts[earlier])
        ]
        length, earlier = max(matches, default=(0, None))
        if length >= len(prompt) / 4 and routes.count(routes[earlier]) < 1.25 * index / replicas + 8:
            routes.append(routes[earlier])
        else:
            tokens = [
                sum(len(p) for p, r in zip(prompts, routes, strict=False) if r == n) for n in range(replicas)
            ]
            routes.append(tokens.index(min(tokens)))
    return routes


REQUESTS = st.lists(
    st.tuples(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=11), st.integers(0, 3)),
    min_size=8,
    max_size=40,
)


def log_of(requests, block_tokens=B, tick_s=1.0):
    prompts, gaps = zip(*requests, strict=True)
    times = np.cumsum([*gaps[:-1], gaps[-1] + 1]) * tick_s
    return prompts, times, trace_of(prompts, times, block_tokens)


@settings(max_examples=300)
@given(
    REQUESTS,
    st.lists(st.integers(0, 7), min_size=2, max_size=4),
    st.sampled_from(["copy", "add"]),
    st.sampled_from([None, 1, 4]),
    st.integers(1, 3),
    st.sampled_from(["round-robin", "prefix-affinity"]),
)
def test_hits_of_each_tier_equal_the_slow_simulators(
    requests, capacities, placement, ttl_s, replicas, routing
):
    prompts, times, trace = log_of(requests)
    gpu_cache, *sizes = (f"{capacity * BLOCK_BYTES} B" for capacity in capacities)
    keys = {"placement": placement, "ttl": ttl_s and f"{ttl_s} s", "replicas": replicas, "routing": routing}
    tiers = [{"kind": "ddr", "capacity": size} for size in sizes]
    demand = demand_of(scenario(gpu_cache=gpu_cache, tiers=tiers, **keys), trace)
    slow = [SlowReplica(capacities, placement, ttl_s) for _ in range(replicas)]
    routes = slow_routes(prompts, replicas, routing)
    expected = [slow[route].serve(*request) for route, *request in zip(routes, prompts, times, strict=True)]
    ours = np.diff([prefix.tokens for prefix in demand.held(demand.hierarchy)], axis=0, prepend=0).T
    assert ours.tolist() == [expected[request] for request in demand.replay.requests]


@given(REQUESTS, st.lists(st.integers(0, 6), min_size=3, max_size=3), st.floats(8.5, 11), st.floats(8.5, 11))
def test_more_capacity_or_bandwidth_never_raises_a_logs_ttft(requests, capacities, first, second):
    demand = demand_of(scenario(), log_of(requests, block_tokens=2000, tick_s=0.3)[2])
    hbm, *sizes = (capacity * demand.block_bytes for capacity in capacities)
    upper, lower = EffectiveTier(sizes[0], 10**first, 0.01), EffectiveTier(sizes[1], 10**second, 0.05)
    for placement in ("copy", "add"):
        now = demand.measure(Hierarchy(hbm, (upper, lower), placement))
        for better in (
            Hierarchy(hbm + demand.block_bytes, (upper, lower), placement),
            Hierarchy(hbm, (replace(upper, capacity_bytes=sizes[0] + demand.block_bytes), lower), placement),
            Hierarchy(hbm, (upper, replace(lower, capacity_bytes=sizes[1] + demand.block_bytes)), placement),
            Hierarchy(hbm, (replace(upper, delivered_bytes_per_s=10**first * 2), lower), placement),
            Hierarchy(hbm, (upper, replace(lower, delivered_bytes_per_s=10**second * 2)), placement),
        ):
            after = demand.measure(better)
            assert after.ttft_s <= now.ttft_s + 1e-9
            assert after.ttft_p99_s <= now.ttft_p99_s + 1e-9


def test_requests_wait_their_turn_on_their_own_replica():
    times = [0, 0, 0, 0.01, 0.02, 5, 5.001, 9]
    trace = trace_of([[n] * 4 for n in range(8)], times, block_tokens=2000)
    demand = demand_of(scenario(replicas=2, routing="round-robin"), trace)
    service_s, ttft_s = demand.request_times_s(demand.hierarchy)
    free_at, expected = [0, 0], {}
    for request, now in enumerate(times):
        free_at[request % 2] = max(now, free_at[request % 2]) + service_s[0]
        expected[request] = free_at[request % 2] - now
    assert ttft_s == pytest.approx([expected[request] for request in demand.replay.requests])


def test_a_log_that_arrives_too_fast_has_no_ttft():
    found = size(scenario(), trace_of([[n] * 4 for n in range(8)], np.arange(8) / 1000, block_tokens=2000))
    assert (found.outcome.sustainable, found.outcome.ttft_s, found.log.ttft) == (False, None, None)
    assert "cannot sustain" in found.recommendation


@pytest.mark.parametrize("slack", [0.8, 1.05, 1.3, 3])
def test_a_recommendation_for_a_p99_target_holds_in_simulation(slack):
    prompts = [[n % 40] * 16 for n in range(400)]
    trace = trace_of(prompts, np.sort(np.random.default_rng(0).uniform(0, 900, 400)), block_tokens=2000)
    trace = replace(trace, output_tokens=np.full(400, 300))
    tiers = ["ddr=1TB,price=4/GB"]
    best_s = size(scenario(tiers=tiers), trace).simulated.ttft_p99_s
    asked = scenario(tiers=tiers, target={"ttft_p99": f"{slack * best_s} s"})
    found = size(asked, trace)
    assert (found.recommended is None) == (slack < 1)
    if found.recommended:
        sizes = [{"capacity_bytes": tier.capacity_bytes} for tier in found.recommended.tiers]
        bought = tuple(asked.tiers[0].model_copy(update=one) for one in sizes)
        run = simulate(Deployment(asked.server(), tiers=bought), workload_of(trace))
        assert run.ttft_s.p99 <= slack * best_s


def test_a_cyclic_scan_falls_below_the_random_bound():
    found = size(scenario(), trace_of([[n, n, 0] for n in range(50)] * 4, block_tokens=2000))
    assert "below the random bound" in found.log.band
    assert found.requests_per_s is None


def test_a_path_in_place_of_a_trace_says_how_to_read_it():
    with pytest.raises(InputError, match="read_trace"):
        size(scenario(), "log.jsonl")


def test_a_time_to_live_needs_times():
    with pytest.raises(InputError, match="needs a log with times"):
        demand_of(scenario(ttl="1 min"), trace_of([[0, 0, 0]] * 2))


def test_mooncake_hits_are_the_reference_values(real_file):
    block = 512 * 131_072
    tiers = [{"kind": "ddr", "capacity": f"{8192 * block} B"}, {"kind": "ssd", "capacity": "100 TB"}]
    trace = read_trace([real_file("mooncake/conversation_trace.jsonl")])
    found = size(scenario(gpu_cache=f"{128 * block} B", tiers=tiers), trace)
    reference = [0, 6_183_936, 27_846_144, 54_063_104]
    assert list(found.log.hit_tokens) == [below - above for above, below in pairwise(reference)]
    reuse = {variant.label: variant.outcome.reuse for variant in found.variants}
    assert reuse["4 replicas, round-robin"] < reuse["4 replicas, prefix-affinity"] <= found.workload_reuse


def test_reuse_lost_to_a_time_to_live_is_not_blamed_on_the_traffic():
    found = size(scenario(ttl="1 s"), trace_of([[1, 1, 0]] * 4, [0, 10, 20, 30], block_tokens=2000))
    assert (
        found.recommendation
        == "Buy nothing. Only 0.0% of the prompt tokens can be reused with this time-to-live."
    )


def test_a_logged_prompt_past_the_context_gets_a_caveat():
    found = size(scenario(model="llama-2-7b"), trace_of([[1, 1], [2] * 6], block_tokens=2000))
    assert "6,000 tokens is past llama-2-7b's context of 4,096" in found.validation.caveats[0]
