"""The analytical model: its properties, and its answers against simulation and hand sums."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachecliff import InputError, simulate, size, sweep_ttft
from cachecliff.closed_form.retrieval import EffectiveTier, Hierarchy
from cachecliff.closed_form.working_sets import WorkingSets
from cachecliff.report.sizing.text import sizing_in_words
from cachecliff.simulator.scenario import load_scenario

SCENARIOS = Path(__file__).parents[2] / "resources/scenarios"
SESSION = {"tokens": 8000, "reuse": 0.8, "concurrency": 400}
WORKLOAD = {"prompt_tokens": 10_000, "output_tokens": 100, "arrival_rate": "1/s", "session": SESSION}
TOKEN = 131_072


def scenario(workload=WORKLOAD, **keys):
    base = {"model": "llama-3.1-8b", "gpu": "h100", "tiers": [{"kind": "ddr", "capacity": "200 GB"}]}
    return load_scenario(workload=workload, **base | keys)


def demand_of(scenario):
    return WorkingSets(scenario, scenario.server())


@pytest.fixture
def closed_form_alone(monkeypatch):
    monkeypatch.setattr("cachecliff.planning.sizing.assumed.WorkloadSizer.workload", None)


def power(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@st.composite
def workloads(draw):
    system, session = draw(st.integers(1, 4000)), draw(st.integers(1, 30_000))
    load = draw(
        st.sampled_from([{"batch": 3}, {"batch": 200}, {"arrival_rate": "0.2/s"}, {"arrival_rate": "5/s"}])
    )
    return load | {
        "prompt_tokens": system + session + draw(st.integers(0, 2000)),
        "output_tokens": draw(st.integers(0, 300)),
        "system_prompt": {
            "tokens": system,
            "reuse": draw(st.floats(0, 1)),
            "working_set": f"{draw(power(9, 12))} B",
        },
        "session": {
            "tokens": session,
            "reuse": draw(st.floats(0, 1)),
            "concurrency": draw(st.integers(1, 2000)),
        },
    }


MODELS = st.sampled_from(["llama-3.1-8b", "gpt-oss-20b", "qwen2.5-1.5b", "mistral-7b-v0.1"])
EFFECTIVE_TIERS = st.builds(EffectiveTier, power(8, 13), power(8, 12), power(-4, 0))
HIERARCHIES = st.builds(
    Hierarchy,
    power(8, 11),
    st.lists(EFFECTIVE_TIERS, min_size=1, max_size=3).map(tuple),
    st.sampled_from(["copy", "add"]),
)


@given(workloads(), MODELS, HIERARCHIES)
def test_random_is_at_most_oracle_which_is_at_most_the_workloads_reuse(workload, model, hierarchy):
    random, oracle = (
        demand_of(scenario(workload, model=model, bound=bound)) for bound in ("random", "oracle")
    )
    low, high = random.measure(hierarchy).reuse, oracle.measure(hierarchy).reuse
    assert 0 <= low <= high + 1e-12 <= oracle.workload_reuse + 2e-12


@settings(max_examples=200)
@given(workloads(), MODELS, HIERARCHIES, st.sampled_from(["random", "oracle"]), power(0, 2))
def test_more_capacity_or_bandwidth_never_raises_ttft(workload, model, hierarchy, bound, factor):
    demand = demand_of(scenario(workload, model=model, bound=bound, tp=4))
    better = [replace(hierarchy, gpu_cache_bytes=hierarchy.gpu_cache_bytes * factor)]
    for depth, tier in enumerate(hierarchy.tiers):
        for name in ("capacity_bytes", "delivered_bytes_per_s"):
            tiers = list(hierarchy.tiers)
            tiers[depth] = replace(tier, **{name: getattr(tier, name) * factor})
            better.append(replace(hierarchy, tiers=tuple(tiers)))
    limit = demand.measure(hierarchy).ttft_s * (1 + 1e-9)
    assert all(demand.measure(one).ttft_s <= limit for one in better)


@given(workloads(), st.integers(30, 200), st.integers(1, 100))
def test_a_gpu_with_more_memory_never_raises_ttft(workload, memory_gb, more_gb):
    small, large = (
        demand_of(scenario(workload, gpu={"like": "h100", "memory": f"{gb} GB"}))
        for gb in (memory_gb, memory_gb + more_gb)
    )
    assert large.measure(large.hierarchy).ttft_s <= small.measure(small.hierarchy).ttft_s * (1 + 1e-9)


def test_the_bounds_are_the_talks_formulas():
    found = size(scenario())
    share = 200e9 / (400 * 8000 * TOKEN)
    assert found.working_set_bytes == {"system_prompts": 0, "sessions": 400 * 8000 * TOKEN}
    assert (found.bounds.random, found.bounds.oracle) == pytest.approx((0.8 * 0.8 * share, 0.8 * share))
    assert found.collapse.holds_to == int(200e9 / (8000 * TOKEN) / 0.99)
    assert found.collapse.collapses_at == int(200e9 / (8000 * TOKEN) * 2) + 1


def test_system_prompts_grow_with_rate_and_window():
    system = {"tokens": 1000, "reuse": "50%", "window": "1 h"}
    demand = demand_of(scenario(WORKLOAD | {"system_prompt": system, "arrival_rate": "2/s"}))
    assert demand.system_bytes == 2 * 3600 * 1000 * TOKEN
    assert demand.session_bytes == 400 * 9000 * TOKEN


def test_running_requests_take_their_share_of_hbm():
    few, many = (size(scenario(WORKLOAD | {"arrival_rate": None, "batch": batch})) for batch in (1, 11))
    assert few.tiers[0].capacity_bytes - many.tiers[0].capacity_bytes == 10 * 10_100 * TOKEN


def test_the_queue_agrees_with_a_simulated_one():
    demand = demand_of(scenario(WORKLOAD | {"arrival_rate": "3/s", "output_tokens": 0}, gpu_cache="10 TB"))
    hit_s, miss_s = (float(demand.server.prefill(10_000.0, cached).total_s) for cached in (8000.0, 0.0))
    generator, now, free_at, ttfts = np.random.default_rng(0), 0.0, 0.0, []
    for gap, luck in zip(generator.exponential(1 / 3, 100_000), generator.random(100_000), strict=True):
        now += gap
        free_at = max(now, free_at) + (hit_s if luck < 0.8 else miss_s)
        ttfts.append(free_at - now)
    assert demand.measure(demand.hierarchy).ttft_s == pytest.approx(np.mean(ttfts), rel=0.01)


def test_a_rate_past_the_throughput_has_no_latency():
    most = size(scenario(gpu_cache="0")).outcome.max_requests_per_s
    under, over = (
        size(scenario(WORKLOAD | {"arrival_rate": f"{most * k}/s"}, gpu_cache="0")) for k in (0.99, 1.01)
    )
    assert under.outcome.sustainable
    assert (over.outcome.sustainable, over.outcome.ttft_s) == (False, None)


@pytest.mark.parametrize("target", [{"reuse": "50%"}, {"ttft": "220 ms"}])
def test_the_smallest_tier_meets_the_target_and_a_smaller_one_does_not(target, closed_form_alone):
    def met(capacity):
        outcome = size(scenario(tiers=[{"kind": "ddr", "capacity": f"{capacity:.0f} B"}])).outcome
        return outcome.reuse >= 0.5 if "reuse" in target else outcome.ttft_s <= 0.22

    smallest = size(scenario(target=target)).tiers[1].smallest_bytes
    assert met(smallest)
    assert not met(smallest * 0.99)


def test_the_map_shows_what_binds():
    cells = {
        (c.capacity_bytes, c.delivered_bytes_per_s): c.binds for c in size(scenario()).capacity_bandwidth_map
    }
    assert [cells[key] for key in ((100e9, 1e12), (500e9, 1e10), (10e9, 1e9), (500e9, 1e12))] == [
        "capacity",
        "bandwidth",
        "both",
        "neither",
    ]


@pytest.mark.parametrize(
    ("workload", "keys", "words"),
    [
        ({"session": None}, {}, "Buy nothing. Only 0.0%"),
        ({"session": SESSION | {"concurrency": 10}}, {}, "Buy nothing. HBM gives 64.0%"),
        (
            {},
            {"tiers": [{"kind": "ssd", "capacity": "9 TB", "bandwidth": "1 GB/s"}]},
            "Buy nothing. Recomputing",
        ),
        ({}, {"target": {"ttft": "5 s"}}, "Buy nothing. HBM alone reaches"),
        ({}, {"target": {"reuse": "90%"}}, "the traffic allows 64.0%"),
        ({}, {"target": {"ttft": "1 ms"}}, "It takes more GPUs"),
        ({"arrival_rate": "50/s"}, {}, "This server is overloaded"),
        ({}, {}, "Use 399 GB of ddr"),
    ],
)
def test_the_recommendation(workload, keys, words):
    assert words in size(scenario(WORKLOAD | workload, **keys)).recommendation


@pytest.mark.parametrize(
    ("ddr_price", "cxl_price", "advice"),
    [
        (4, 1, "Use 399 GB of cxl (cost 399)."),
        (1, 4, "Use 399 GB of ddr (cost 399)."),
        (4, 3.5, "Use 399 GB of cxl (cost 1,396)."),
    ],
)
def test_the_cheapest_whole_option_is_recommended(ddr_price, cxl_price, advice):
    prices = {"ddr": ddr_price, "cxl": cxl_price}
    tiers = [{"kind": kind, "capacity": "100 GB", "price": f"{price}/GB"} for kind, price in prices.items()]
    assert size(scenario(tiers=tiers)).recommendation.startswith(advice)


@pytest.mark.parametrize("placement", ["copy", "add"])
@pytest.mark.parametrize("ddr_price", [0.3, 1, 4])
@pytest.mark.parametrize("share", [0.15, 0.5])
def test_no_sizes_on_a_grid_meet_the_target_more_cheaply(placement, ddr_price, share, closed_form_alone):
    tiers = [f"ddr=100GB,price={ddr_price}/GB", "storage=1TB,bandwidth=20GB/s,price=0.1/GB"]
    demand = demand_of(scenario(tiers=tiers, placement=placement))
    sizes = np.linspace(0, 600e9, 121)
    upper, lower = demand.hierarchy.tiers
    grid = (replace(upper, capacity_bytes=sizes[:, None]), replace(lower, capacity_bytes=sizes))
    ttft_s = demand.measure(replace(demand.hierarchy, tiers=grid)).ttft_s
    target_s = ttft_s.min() + share * (ttft_s[0, -1] - ttft_s.min())
    costs = (sizes[:, None] * ddr_price + sizes * 0.1) / 1e9
    found = size(scenario(tiers=tiers, placement=placement, target={"ttft": f"{target_s} s"})).recommended
    assert found.outcome.ttft_s <= target_s
    assert found.cost <= 1.01 * costs[ttft_s <= target_s].min()


def test_variants_are_computed_only_when_read(monkeypatch):
    monkeypatch.setattr("cachecliff.planning.sizing.assumed.WorkloadSizer.variants", None)
    found = size(scenario())
    monkeypatch.undo()
    assert [variant.label for variant in found.variants] == ["the oracle bound", "tiers that add"]
    assert len(repr(found)) < 600


def test_an_assumed_workload_is_synthetic():
    found = size(scenario())
    assert (found.reuse_evidence, found.time_evidence) == ("synthetic", "synthetic")
    words = sizing_in_words(found)
    assert "The reuse is assumed [synthetic]" in " ".join(words.split())


def test_a_sweep_equals_its_points_one_by_one():
    capacities, bandwidths = np.array([[0], [300e9], [2e12]]), np.array([8e9, 40e9])
    swept = sweep_ttft(load_scenario(SCENARIOS / "talk.yaml"), capacities, bandwidths)
    for (row, column), ttft_s in np.ndenumerate(swept):
        tier = {
            "kind": "lpddr",
            "capacity": f"{capacities[row, 0]} B",
            "bandwidth": f"{bandwidths[column]} B/s",
        }
        demand = demand_of(load_scenario(SCENARIOS / "talk.yaml", tiers=[tier]))
        assert ttft_s == pytest.approx(demand.measure(demand.hierarchy).ttft_s)
    assert swept.shape == (3, 2)


@pytest.mark.slow
def test_a_latency_target_is_confirmed_by_simulation():
    """The closed form leaves out the front end and the step that is running, so alone it would promise 120 ms."""
    chat = SCENARIOS / "chat.yaml"
    hopeless = size(load_scenario(chat, target={"ttft": "120 ms"}))
    assert hopeless.unlimited.ttft_s < 0.12 < hopeless.simulated.ttft_mean_s and not hopeless.recommended
    found = size(asked := load_scenario(chat))
    sizes = zip(asked.tiers, found.recommended.sizes_bytes[1:], strict=True)
    bought = [tier.model_copy(update={"capacity_bytes": size}) for tier, size in sizes if size]
    assert simulate(asked, tiers=bought).ttft_s.mean == found.simulated.ttft_mean_s <= asked.target.ttft_s


def test_a_scenario_names_any_setting_of_the_servers():
    asked = scenario(routing="KV_aware", max_num_batched_tokens="2K", ttl="5 min", replicas=2)
    ran = simulate(asked, requests=50).run.deployment
    assert (ran.routing, ran.max_num_batched_tokens, ran.ttl_s) == ("kv-aware", 2000, 300)
    with pytest.raises(InputError, match="has no unit"):
        scenario(ttl=300)
