"""`size` on a log, against `simulate` and the exact hit curve."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from cachecliff import InputError, Trace, load_scenario, read_trace, simulate, size
from cachecliff.planning.sizing.logged import LogSizer
from cachecliff.report.sizing.text import recommendation, sizing_in_words
from cachecliff.simulator.spec import Load, deployment_of
from cachecliff.units import show_bytes, show_number

B = 2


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


def returning(requests=400, seconds=900):
    """Forty prompts of 16,000 tokens that come back in turn, which is more than HBM holds."""
    times = np.sort(np.random.default_rng(0).uniform(0, seconds, requests))
    trace = trace_of([[n % 40] * 16 for n in range(requests)], times, block_tokens=2000)
    return replace(trace, output_tokens=np.full(requests, 300))


@pytest.mark.parametrize("keys", [{}, {"replicas": 2, "routing": "round-robin", "ttl": "2 min"}])
@pytest.mark.parametrize("load", [{}, {"users": 1.5, "warmup": 40}, {"concurrency": 3}])
def test_every_case_has_the_figures_that_simulate_gives(keys, load):
    trace, asked = returning(), scenario(tiers=["ddr=70GB"], **keys)
    found = size(asked, trace, **load)
    for option in (found.given, found.shown, *found.grid[::5]):
        again = simulate(asked, trace, tiers=[f"ddr={tier.capacity_bytes}B" for tier in option.tiers], **load)
        seen = option.simulated
        assert (seen.ttft_p99_s, seen.tpot_s) == (again.ttft_s.p99, again.tpot_s.mean)
        assert (option.outcome.reuse, seen.worst_ttft_p99_s) == (
            again.hit_rate,
            again.worst_window.ttft_p99_s,
        )
        assert option.outcome.ttft_s == (None if again.overloaded else again.ttft_s.mean)


def test_a_mean_target_is_held_against_the_slow_end_of_the_worst_window():
    found = size(scenario(tiers=["ddr=128GB"]), returning(), window="4min")
    whole_s, worst_s = (found.range[key].high for key in ("ttft_mean_s", "worst_ttft_mean_s"))
    assert whole_s < worst_s
    # Asked for this target, it would choose another size.
    object.__setattr__(found, "target", replace(found.target, ttft_s=(whole_s + worst_s) / 2))
    assert "At the slow end of the range the mean is" in recommendation(found)


def test_a_log_that_arrives_too_fast_has_no_ttft():
    found = size(scenario(), returning(seconds=20))
    assert (found.outcome.sustainable, found.outcome.ttft_s, found.recommended) == (False, None, None)
    assert "cannot sustain" in found.recommendation


@pytest.mark.parametrize("slack", [0.8, 1.05, 1.3, 3])
def test_the_recommendation_meets_a_target_in_simulation_and_a_tenth_less_does_not(slack):
    trace, tiers = returning(), ["ddr=1TB,price=4/GB"]
    target_s = slack * size(scenario(tiers=tiers), trace).unlimited.ttft_s
    found = size(scenario(tiers=tiers, target={"ttft": f"{target_s} s"}), trace, window="all")
    assert (found.recommended is None) == (slack < 1)
    for tier in found.recommended.tiers if found.recommended else ():
        sizes = (f"ddr={share * tier.capacity_bytes:.0f}B" for share in (1, 0.9))
        enough, less = (simulate(scenario(), trace, tiers=size).ttft_s.mean for size in sizes)
        assert enough <= target_s < less


def test_a_slow_tier_does_not_hide_that_a_fast_one_meets_the_target():
    target_s = 1.1 * size(scenario(tiers=["ddr=1TB"]), trace := returning()).outcome.ttft_s
    tiers = ["ddr=1GB,price=4/GB", "nvme=1TB,bandwidth=0.2GB/s,price=1/TB"]
    found = size(scenario(tiers=tiers, target={"ttft": f"{target_s} s"}), trace, window="all")
    assert not found.given.meets and found.recommended.tiers[0].kind == "ddr"


@pytest.mark.parametrize("target", [None, {"reuse": "50%"}])
def test_reuse_is_not_bought_from_a_cheap_tier_that_slows_every_request(target):
    tiers = ["ddr=1TB,price=4/GB", "nvme=1TB,bandwidth=1GB/s,price=1/TB"]
    found = size(scenario(tiers=tiers, target=target), returning())
    assert found.recommended.tiers and found.recommended.outcome.ttft_s < 1.05 * found.gpu_only.ttft_s


def test_a_default_tier_does_not_stop_a_server_that_starts_without_it():
    found = size(scenario(model="llama-3.1-70b", tp=2, max_model_len=40_000), returning(requests=10))
    assert [tier.kind for tier in found.tiers] == ["hbm", "ddr"]


def test_no_sliver_of_a_tier_is_advised():
    """Here any memory at all above the drive would do, since it keeps the drive's writes from holding steps up."""
    tiers = ["ddr=1GB,price=4/GB", "nvme=1TB,bandwidth=1GB/s,price=1/TB"]
    found = size(scenario(tiers=tiers, target={"reuse": "50%", "ttft": "1 min"}), returning())
    sizes = [tier.capacity_bytes for way in (found.recommended, *found.alternatives) for tier in way.tiers]
    assert min(sizes) >= 32e9


@pytest.mark.parametrize("keys", [{"time_unit": "ms"}, {"sessions": 4}])
@pytest.mark.parametrize("answer", [simulate, size])
def test_a_keyword_for_a_log_is_refused_without_one(answer, keys):
    workload = {"prompt_tokens": 100, "output_tokens": 1, "batch": 1}
    with pytest.raises(InputError, match="is for a log"):
        answer(scenario(workload=workload), **keys)


@pytest.mark.parametrize("answer", [simulate, size])
def test_a_keyword_that_would_be_passed_over_is_refused(answer):
    with pytest.raises(InputError, match="this one has been read"):
        answer(scenario(), returning(), time_unit="ms")
    with pytest.raises(InputError, match="Did you mean 'sessions'"):
        answer(scenario(workload={"prompt_tokens": 100, "output_tokens": 1, "batch": 1}), sesions=4)


def test_the_sentences_are_about_the_recommended_sizes():
    found = size(scenario(tiers=["ddr=16TB"]), returning())
    bought = found.recommended.tiers[0].capacity_bytes
    assert found.recommended.collapse.holds_to == pytest.approx(found.collapse.holds_to * bought / 16e12)
    words = " ".join(sizing_in_words(found, verbose=True).split())
    assert (
        f"With {show_bytes(bought)} of ddr, reuse is whole up to {show_number(found.shown.collapse.holds_to)} "
        in words
    )
    assert f"With {show_bytes(bought)} of cache" in words


def test_a_shared_tier_is_bought_once():
    found = size(scenario(tiers=["ddr=1TB,shared,price=1/GB"], replicas=2, routing="random"), returning())
    assert found.recommended.cost == pytest.approx(found.recommended.tiers[0].capacity_bytes / 2e9)


def test_a_cyclic_scan_falls_below_the_random_bound():
    found = size(scenario(), trace_of([[n, n, 0] for n in range(50)] * 4, block_tokens=2000))
    assert "below the random bound" in found.log.band
    assert found.requests_per_s is None


def test_a_time_to_live_needs_times():
    with pytest.raises(InputError, match="needs a log with times"):
        size(scenario(ttl="1 min"), trace_of([[0, 0, 0]] * 2))


@pytest.mark.slow
def test_mooncake_hits_are_the_reference_values(real_file):
    block = 512 * 131_072
    tiers = [{"kind": "ddr", "capacity": f"{8192 * block} B"}, {"kind": "ssd", "capacity": "100 TB"}]
    trace = read_trace([real_file("mooncake/conversation_trace.jsonl")])
    asked = scenario(gpu_cache=f"{128 * block} B", tiers=tiers)
    facts = LogSizer(asked, deployment_of(asked.keys), trace, Load()).facts()
    reference = [0, 6_183_936, 27_846_144, 54_063_104]
    assert list(facts.hit_tokens) == [below - above for above, below in pairwise(reference)]


def test_reuse_lost_to_a_time_to_live_is_not_blamed_on_the_traffic():
    found = size(scenario(ttl="1 s"), trace_of([[1, 1, 0]] * 4, [0, 10, 20, 30], block_tokens=2000))
    assert (
        found.recommendation
        == "Buy nothing. Only 0.0% of the prompt tokens can be reused with this time-to-live."
    )
