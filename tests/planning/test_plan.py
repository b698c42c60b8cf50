"""The search against an exhaustive one, the prices, and what the answer says."""

import json
import shlex
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from cachecliff import InputError, Plan, load_scenario, plan, read_trace, simulate, size
from cachecliff.calibration.ranges import variations, varied
from cachecliff.planning.fleet.decision import coarse_copy
from cachecliff.planning.fleet.question import Question, gpu_offer, tier_offer
from cachecliff.planning.fleet.space import Space
from cachecliff.runner.home import HOME
from cachecliff.simulator import simulate as run
from cachecliff.simulator import workload, workload_of
from cachecliff.simulator.spec import deployment_of
from cachecliff.simulator.windows import worst_windows
from cachecliff.traces import Trace

LOG = HOME / "resources/examples/chat.jsonl"
YEAR_S = 365 * 86400
ASKED = ("--model", "llama-3.1-8b", "--gpu", "l4=0.8/h", "--rate-scale", 4, "--tp", 1, "--tp", 2)
FEW = {"tp": 1, "routing": "kv-aware", "max_num_batched_tokens": 2048, "split_prefill": False}
"""For a quick search."""
BLOCK = 512


def conversations(seed, requests=240, talkers=40, seconds=120):
    """Each request repeats its conversation so far, and adds a block or two."""
    random = np.random.default_rng(seed)
    lengths, rows = random.integers(4, 16, talkers), []
    for talker in random.integers(talkers, size=requests):
        lengths[talker] = min(lengths[talker] + random.integers(1, 3), 32)
        rows.append(talker * 32 + np.arange(lengths[talker]))
    return Trace(
        offsets=np.cumsum([0, *map(len, rows)]),
        blocks=np.concatenate(rows).astype(np.int32),
        block_count=talkers * 32,
        block_tokens=BLOCK,
        partial_blocks=False,
        prompt_tokens=np.array([len(row) * BLOCK + 7 for row in rows]),
        file_positions=np.arange(requests),
        output_tokens=random.integers(20, 120, requests),
        times_ns=np.sort(random.integers(0, seconds * 10**9, requests)),
    )


def space(trace, **keys):
    question = Question.of({"model": "llama-3.1-8b", "gpus": ["l40s=1/h"], "target_p99": "3s"} | keys)
    return Space(question, workload_of(trace, question.load))


def every_fleet(searched, splits):
    """As the keywords of `simulate`, cheapest first. This shares none of the search's bounds."""
    market, (offer,) = searched.market, searched.market.tier_offers.values()
    tiers = [None, *product([offer.tier.capacity_bytes >> halved for halved in range(6)], offer.sharings)]
    fleets = []
    for gpu, tp, tier in product(market.gpu_offers.values(), market.tp, tiers):
        pools = [
            {"replicas": replicas, "routing": routing, "max_num_batched_tokens": budget}
            for replicas, routing, budget in product(
                range(1, 7), market.routing, market.max_num_batched_tokens
            )
        ]
        pools += [
            pools[0] | {"replicas": servers - first, "prefill_replicas": first, "prefill_tp": prefill_tp}
            for servers, prefill_tp in product(range(2, 7), market.tp * splits)
            for first in {min(max(1, int(share * servers + 0.5)), servers - 1) for share in (0.25, 0.5, 0.75)}
        ]
        for keys in pools:
            gpus = keys["replicas"] * tp + keys.get("prefill_replicas", 0) * keys.get("prefill_tp", 0)
            size, shared = tier or (0, False)
            copies = 1 if shared else keys.get("prefill_replicas", keys["replicas"])
            cost = gpus * gpu.cost_per_hour + size * offer.cost_per_byte_hour * copies
            bought = [f"{offer.tier.kind}={size}B{',shared' * shared}"] * bool(size)
            if gpus <= market.max_gpus:
                fleets.append((cost, keys | {"gpu": gpu.name, "tp": tp, "tiers": bought}))
    return sorted(fleets, key=lambda fleet: fleet[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "keys"),
    [
        (0, {"target_p99": "3s"}),
        (1, {"target_p99": "4s", "target_tpot": "50ms", "split_prefill": True}),
        (2, {"target_p99": "1.5s", "gpus": ["l40s=1/h", "h100=2.9/h"], "margin": "5%"}),
        (3, {"target_p99": "6s", "tiers": ["nvme=256GB,price=100/TB"]}),
        (4, {"target_p99": "3s", "concurrency": 4, "target_tpot": "40ms"}),
    ],
)
def test_the_plan_and_the_best_with_no_tier_are_those_of_an_exhaustive_search(seed, keys):
    usual = {"tiers": ["ddr=128GB,price=20/GB"], "tp": [1, 2], "max_gpus": 6, "split_prefill": False}
    tunings = {"routing": ["kv-aware", "round-robin"], "max_num_batched_tokens": [2048, 8192]}
    searched = space(conversations(seed), **usual | tunings | keys)
    goal, workload, fleets = searched.goal, searched.workload, every_fleet(searched, "split_prefill" in keys)

    def holds(run):
        by_ttft, by_tpot = worst_windows(run)
        slower = 1 + (goal.margin or 0)
        timely = by_ttft.ttft_p99_s * slower <= goal.target_p99
        streams = by_tpot.tpot_mean_s * slower <= (goal.target_tpot or np.inf)
        return timely and streams and not (run.rejected or run.overloaded)

    def meets(keys):
        deployment = deployment_of({"model": "llama-3.1-8b"} | keys)
        ends = variations(workload, deployment) if goal.margin is None else ()
        return all(
            holds(run(one, workload)) for one in (*(varied(deployment, by) for by in ends), deployment)
        )

    decision = Plan.of(searched)
    assert decision.plan.cost_per_hour == pytest.approx(
        next(c for c, keys in fleets if meets(keys)), abs=1e-4
    )
    bare = next((cost for cost, keys in fleets if not keys["tiers"] and meets(keys)), None)
    assert (decision.without_tier and decision.without_tier.cost_per_hour) == pytest.approx(bare)
    assert len(decision.candidates) < len(fleets) / 2 and decision.kinds_searched == decision.kinds


@pytest.mark.parametrize(
    ("text", "per_hour"),
    [
        ("h100=2.5/h", 2.5),
        ("H100 = $2.50 per hour", 2.5),
        ("h100=1825/month", 2.5),
        ("h100=26,280", 1),
        ("h100=€26.28k", 1),
    ],
)
def test_a_gpus_price_is_a_rent_or_a_purchase(text, per_hour):
    assert gpu_offer(text, 3 * YEAR_S).cost_per_hour == pytest.approx(per_hour)


@pytest.mark.parametrize(
    ("text", "per_tb_hour", "sharings"),
    [
        ("ddr=1TB,price=8.76/GB", 1, (False,)),
        ("ddr=1TB,price=0.001/GB/h,shared", 1, (True,)),
        ("nvme=8TB, price=730/TB/month", 1, (False, True)),
        ("ddr=1TB,price=$0.001 per GB per hour", 1, (False,)),
        ("ddr=1TB,price=8.76k/TB", 1, (False,)),
        ("nvme=8TB,local,price=8,760/TB", 1, (False,)),
    ],
)
def test_a_tiers_price_and_whether_it_is_shared(text, per_tb_hour, sharings):
    offer = tier_offer(text, YEAR_S)
    assert (offer.cost_per_byte_hour * 1e12, offer.sharings) == (pytest.approx(per_tb_hour), sharings)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--gpu", "h100"), "give the price of one GPU"),
        (("--gpu", "h100=2.5"), "too little to buy a GPU"),
        (("--gpu", "h100=2,50/h"), "decimal comma"),
        (("--gpu", "h100=2.5/m"), "unknown or ambiguous"),
        (("--gpu", "l4=1/h"), "names l4 twice"),
        (("--tier", "ddr=1TB"), "give its price too"),
        (("--tier", "ddr=1TB,price=4"), "has no unit"),
        (("--amortise", "3"), "has no unit"),
        (("--margin", "20"), "more than the whole"),
        (("--routing", "kv"), "unknown routing"),
        (("--tp", 3), "cannot be split"),
        (("--sessions", 4), "each set the load"),
    ],
)
def test_bad_flags(cli, arguments, cause):
    done = cli("plan", LOG, *ASKED, "--target-p99", "5s", *arguments)
    assert (done.code, done.out) == (2, "") and cause in done.err


@pytest.mark.slow
def test_each_fleet_of_the_frontier_has_the_figures_of_its_own_command(cli, monkeypatch):
    monkeypatch.chdir(HOME)
    asked = (
        "plan",
        LOG,
        *ASKED,
        "--tier",
        "ddr=256GB,price=4/GB",
        "--target-p99",
        "8s",
        "--target-tpot",
        "200ms",
    )
    asked += ("--routing", "kv-aware", "--no-split-prefill", "--max-num-batched-tokens", 2048)
    printed = cli(*asked, "--json").out
    answer = json.loads(printed)
    assert str(HOME) not in printed
    assert {"plan", "cheaper", "one more"} <= {fleet["role"] for fleet in answer["frontier"]}
    for fleet in (*answer["frontier"], answer["for_twice"], answer["with_fp8_kv"]):
        again = json.loads(cli(*fleet["simulate"], "--json").out)
        assert again["ttft_s"]["p99"] == fleet["latency"]["ttft_p99_s"]
        assert again["worst_window"]["ttft_p99_s"] == fleet["latency"]["worst_ttft_p99_s"]
        assert again["range"].items() <= fleet["range"].items()
        assert ("ttft" in fleet["misses"]) == (fleet["range"]["worst_ttft_p99_s"][1] > 8)
        hourly = fleet["cost_per_million_output_tokens"] * again["output_tokens_per_s"] * 3600 / 1e6
        assert hourly == pytest.approx(fleet["cost_per_hour"])
    assert all(
        one["misses"] for one in answer["frontier"] if one["cost_per_hour"] < answer["plan"]["cost_per_hour"]
    )
    assert answer["plan"]["kv_dtype"] != "fp8" and "FP8 KV would" in answer["answer"][-1]
    printed = cli(*asked).out
    assert (
        printed.startswith("Buy ") and "On offer, by the hour: l4 at 0.80 and up to 256 GB of ddr" in printed
    )
    assert shlex.split(printed.splitlines()[-1])[1:3] == ["simulate", str(LOG)]


def test_size_simulate_and_plan_give_the_same_times():
    trace = conversations(0)
    best = plan(trace, "llama-3.1-8b", "l40s=1/h", "3s", tiers="ddr=128GB,price=1/GB", **FEW).plan
    keys = {key: getattr(best, key) for key in ("gpu", "tp", "replicas", "routing", "max_num_batched_tokens")}
    server = load_scenario(
        model="llama-3.1-8b", tiers=[f"ddr={sum(tier.capacity_bytes for tier in best.tiers)}B"], **keys
    )
    assert best.latency == size(server, trace).given.simulated
    tiers = [f"ddr={tier.capacity_bytes}B" for tier in best.tiers]
    assert best.latency.ttft_p99_s == simulate(server, trace, tiers=tiers).ttft_s.p99


def test_a_plan_holds_at_the_slow_end_unless_a_margin_is_given():
    trace, asked = conversations(0), {"model": "llama-3.1-8b", "gpus": {"h100": "2/h"}, "max_gpus": 1} | FEW
    # Busy enough that queueing sets the p99. A target that an idle server misses is refused before any search.
    asked["rate_scale"] = 2
    loose = plan(trace, target_p99="1 min", **asked).plan
    between = f"{(loose.latency.worst_ttft_p99_s + loose.range['worst_ttft_p99_s'].high) / 2} s"
    usual = plan(trace, target_p99=between, **asked)
    assert (
        usual.plan is None and usual.frontier[0].only_range and "Only the range fails it" in usual.answer[2]
    )
    taken = plan(trace, target_p99=between, margin=0, **asked)
    assert taken.plan.latency == loose.latency and len(repr(taken)) < 1000 and taken.to_frame()["meets"].any()


@pytest.mark.slow
def test_a_tier_pays_only_if_it_does_across_the_range():
    trace, verdicts = conversations(0, requests=720, talkers=80, seconds=240), set()
    for rate, price in (*product((0.5, 1.5, 3), ["1/GB"]), (1, "9000/GB")):
        asked = (trace, "llama-3.1-8b", "l40s=1/h", "4s")
        keys = FEW | {"tiers": f"ddr=128GB,price={price}", "rate_scale": rate}
        found, predicted = plan(*asked, **keys), plan(*asked, margin=0, **keys)
        verdicts.add(found.tier_verdict)
        if found.tier_verdict != "too close to call":
            assert bool(found.plan.tiers) == bool(predicted.plan.tiers) == (found.tier_verdict == "pays")
    assert verdicts == {"pays", "too close to call", "does not pay"}


def lengths(path, times_s, prompt=4000, output=100):
    rows = (f"{time_s:.3f},{tokens},{output}\n" for time_s, tokens in np.broadcast(times_s, prompt))
    path.write_text("time_s,input_tokens,output_tokens\n" + "".join(rows))
    return path


def test_the_target_holds_in_a_peak_that_the_whole_log_hides(tmp_path):
    times_s = np.sort([*np.arange(0, 30_000, 10.0), *np.linspace(15_000, 15_001, 25)])
    asked = (lengths(tmp_path / "day.csv", times_s, output=2), "llama-3.1-8b", "h100=2/h", "1s")
    peak, whole = (plan(*asked, margin=0, window=window, **FEW).plan for window in (None, "all"))
    assert whole.replicas == 1 < peak.replicas and peak.latency.worst_ttft_p99_s <= 1


def test_an_overloaded_fleet_is_never_the_plan(tmp_path):
    log = lengths(tmp_path / "steady.csv", np.arange(600) / 10)
    found = plan(log, "llama-3.1-8b", "h100=2/h", "10 min", margin=0, **FEW)
    assert [(one.replicas, one.misses) for one in found.frontier[:2]] == [(1, ("overloaded",)), (2, ())]
    assert found.plan.replicas == 2


def test_requests_past_the_context_come_first(tmp_path):
    log = lengths(tmp_path / "long.csv", np.arange(20) * 30.0, prompt=np.tile([9000, 1000], 10))
    asked = (log, "llama-3-8b", "h100=2/h", "5s")
    refused = plan(*asked, **FEW)
    assert refused.plan is None and refused.answer[0].startswith(
        "10 of the log's 20 requests are past the context"
    )
    assert "--max-model-len 9100" in refused.answer[1] and "--drop-past-context" in refused.answer[1]
    assert plan(*asked, max_model_len=9100, **FEW).past_context == 0
    dropped = plan(*asked, drop_past_context=True, **FEW)
    assert dropped.plan and dropped.warnings[0].startswith("10 of the log's requests")


@pytest.mark.parametrize("read_first", [False, True])
def test_the_check_command_keeps_the_options_that_read_the_log(tmp_path, cli, read_first):
    (log := tmp_path / "odd.csv").write_text(
        "at,asked,said\n" + "".join(f"{900 * n},2000,50\n" for n in range(30))
    )
    reading = {"columns": {"time": "at", "input": "asked", "output": "said"}, "time_unit": "ms"}
    source, keys = (read_trace(log, lengths_only=True, **reading), {}) if read_first else (log, reading)
    best = plan(source, "llama-3.1-8b", "h100=2/h", "5s", **FEW | keys).plan
    assert json.loads(cli(*best.simulate, "--json").out)["ttft_s"]["p99"] == best.latency.ttft_p99_s


def chats(trace):
    return replace(trace, conversations=trace.blocks[trace.offsets[:-1]].astype(np.int64))


@pytest.mark.slow
def test_for_sessions_twice_the_simulated_time_changes_no_plan(monkeypatch):
    """Not even for a target between the two figures that one fleet gives in the usual time and in twice that."""
    monkeypatch.setattr(workload, "LEAST_COUNTED", 1200)
    trace, repeats = chats(conversations(0, seconds=600)), (5, 10)
    keys = {"model": "llama-3.1-8b", "sessions": 100, "kv_dtype": "fp8", "max_num_batched_tokens": 2048}
    tpots_s = [simulate(trace, gpu="l40s", replicas=2, repeat=n, **keys).tpot_s.mean for n in repeats]
    assert tpots_s[0] != tpots_s[1]
    keys |= FEW | {"target_p99": "1 min", "target_tpot": f"{np.mean(tpots_s)} s", "margin": 0, "effort": 0.1}
    usual, longer = (plan(trace, gpus="l40s=1/h", repeat=n, **keys) for n in repeats)
    assert usual.plan == longer.plan and usual.plan.replicas in (2, 3) and usual.requests > 1200
    assert usual.plan.simulate[-2:] == ["--repeat", str(usual.requests // trace.requests)]
    assert f"{usual.requests:,} requests" in usual.load_line


@pytest.mark.slow
def test_a_search_guided_by_coarse_blocks_reports_the_true_ones(monkeypatch):
    trace = conversations(0, requests=720, talkers=80, seconds=240)
    keys = FEW | {"tiers": "ddr=128GB,price=1/GB", "rate_scale": 1.5, "target_p99": "4s"}
    exact = Plan.of(space(trace, **keys))
    monkeypatch.setattr("cachecliff.planning.fleet.decision.coarse_block_tokens", lambda *_: 2 * BLOCK)
    guided = Plan.of(searched := space(trace, **keys))
    assert coarse_copy(searched) is not searched and guided.coarse_block_tokens == 2 * BLOCK
    assert guided.without_tier == exact.without_tier and guided.plan.latency == exact.plan.latency
    assert guided.plan.tiers and guided.tier_verdict == exact.tier_verdict


def test_a_search_that_runs_out_of_effort_says_so(monkeypatch):
    monkeypatch.setattr("cachecliff.planning.fleet.search.EFFORT_S", 0)
    found = plan(conversations(0), "llama-3.1-8b", "l40s=1/h", "3s", tp=1, rate_scale=3)
    assert found.plan and found.kinds_searched < found.kinds and "--effort" in found.notes[0]


@pytest.mark.parametrize(
    "keys", [{"engine": "sglang"}, {"draft_tokens": 3, "tokens_per_step": 2.5}, {"kv_dtype": ["bf16", "fp8"]}]
)
def test_the_engine_speculation_and_kv_types_are_planned_for(keys):
    asked = (conversations(0), "llama-3.1-8b", "l40s=1/h", "5s")
    usual, other = (
        plan(*asked, target_tpot="35ms", margin=0, rate_scale=2, **FEW | more).plan for more in ({}, keys)
    )
    assert f"--{next(iter(keys)).replace('_', '-')}" in other.flags and other.latency != usual.latency
    assert "engine" in keys or other.cost_per_hour < usual.cost_per_hour


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target_p99": "20ms"}, "on an idle l40s at TP 2"),
        ({"target_tpot": "1ms"}, "Each output token can take"),
        ({"model": "llama-3.1-70b"}, "does not fit on 2 × l40s"),
        ({"rate_scale": 4, "max_gpus": 2}, "The closest within --max-gpus 2"),
        ({"rate_scale": 300, "max_gpus": 2}, "cannot even compute the prompts"),
    ],
)
def test_an_unreachable_target_says_what_binds(keys, cause):
    asked = {"model": "llama-3.1-8b", "gpus": "l40s=1/h", "target_p99": "3s", "tp": [1, 2]} | keys
    found = plan(conversations(0), **asked)
    assert found.plan is None and cause in found.answer[1]


def test_a_fleet_that_rejects_a_request_misses_and_one_past_the_context_is_counted_apart():
    trace = conversations(0)
    for tokens, tp, past in ((100_000, 2, 0), (200_000, 1, 1)):
        outputs = np.append(trace.output_tokens[:-1], tokens)
        found = plan(
            replace(trace, output_tokens=outputs),
            "llama-3.1-8b",
            "l4=1/h",
            "1 h",
            **FEW | {"tp": [1, 2], "drop_past_context": True, "rate_scale": 0.01},
        )
        assert (found.plan.tp, found.past_context) == (tp, past)


def test_a_users_text_stays_one_word_in_the_settings(tmp_path):
    (folder := tmp_path / "a model; rm -rf $HOME").mkdir()
    config = {
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "intermediate_size": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config))
    found = plan(conversations(0), str(folder / "config.json"), "h100=2/h", "5s", **FEW)
    assert str(folder) in shlex.split(
        next(line for line in found.settings if "vllm serve" in line and line[0] != "#")
    )
    assert str(tmp_path) not in json.dumps(found.as_dict())


def test_a_log_of_lengths_alone_is_planned_but_says_nothing_of_a_tier(tmp_path):
    rows = (f"2024-01-01 00:00:{second:02},{2000 + second},50\n" for second in range(60))
    (log := tmp_path / "lengths.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    found = plan(log, "llama-3.1-8b", "h100=2/h", "5s", **FEW, tiers="ddr=1TB,price=4/GB", requests=50)
    assert (found.plan.replicas, found.plan.latency.hit_rate, found.requests) == (1, 0, 50)
    assert "cannot be said" in found.answer[2] and "lengths alone" in repr(found)
    with pytest.raises(InputError, match="lengths alone"):
        size(load_scenario(model="llama-3.1-8b", gpu="h100"), read_trace(log, lengths_only=True))


def test_the_command_that_size_prints_plans_for_the_same_log_and_tier(cli):
    tier = "nvme=1TB,bandwidth=3GB/s,latency=2ms,efficiency=50%,price=100/TB"
    asked = ("--requests", 60, "--interleave", 4, "--model", "llama-3.1-8b", "--gpu", "h100", "--tier", tier)
    printed = cli("size", "--trace", LOG, *asked, "--target-p99", "5s").out
    line = next(line for line in printed.splitlines() if line.startswith("  cachecliff plan"))
    words = shlex.split(line.replace("PRICE", "2").replace(" N ", " 4 "))[1:]
    assert tier_offer(words[words.index("--tier") + 1], YEAR_S).tier == tier_offer(tier, YEAR_S).tier
    assert (
        json.loads(cli(*words, "--tp", 1, "--effort", 0.01, "--json").out)["plan"] and "--requests 60" in line
    )


def test_a_split_that_the_engines_buffers_leave_no_room_in_is_passed_over():
    short = replace(
        conversations(0, requests=20), prompt_tokens=np.full(20, 100), output_tokens=np.full(20, 9)
    )
    short = replace(short, offsets=np.zeros(21, int), blocks=short.blocks[:0], block_count=0)
    found = plan(
        short,
        "llama-3.1-70b",
        "h100=2/h",
        "5s",
        tp=[1, 2],
        dtype="fp8",
        gpu_memory_share=0.9,
        routing="kv-aware",
    )
    assert found.plan.tp == 2 and any("on 1 × h100" in note for note in found.notes)


def test_a_tier_with_which_the_engine_would_not_start_is_passed_over():
    """With storage, vLLM leaves LMCache a share of the memory, which these weights need."""
    keys = FEW | {"tp": 2, "max_model_len": 40_000, "rate_scale": 0.01}
    with pytest.raises(InputError, match=r"would not start|does not fit"):
        simulate(LOG, model="llama-3.1-70b", gpu="h100", tp=2, max_model_len=40_000, tiers="nvme=1TB")
    trace = conversations(0, requests=20)
    found = plan(trace, "llama-3.1-70b", "h100=2/h", "1 min", tiers="nvme=1TB,price=1/TB", **keys)
    assert found.plan.gpus == 2 and not found.plan.tiers


def test_the_largest_fleet_to_try_grows_with_the_load(monkeypatch):
    monkeypatch.setattr("cachecliff.planning.fleet.space.USUAL_MAX_GPUS", 2)
    asked = (conversations(0), "llama-3.1-8b", ["l40s=1/h", "h100=9/h"], "3s")
    found, capped = (plan(*asked, margin=0, rate_scale=4, max_gpus=most, **FEW).plan for most in (None, 2))
    assert found.gpus > 2 and found.cost_per_hour < capped.cost_per_hour


def test_a_runner_up_is_tuned_as_well_as_the_plan():
    keys = FEW | {"routing": ["random", "kv-aware"], "rate_scale": 3, "margin": 0}
    asked = (conversations(0), "llama-3.1-8b")
    found = plan(*asked, ["l40s=1/h", "a100=9/h"], "3s", **keys)
    (runner_up,) = (one for one in found.frontier if one.role == "runner-up")
    assert runner_up.flags == plan(*asked, "a100=9/h", "3s", **keys).plan.flags


def test_a_block_size_is_read_as_any_count_is():
    found = plan(conversations(0, requests=20), "llama-3.1-8b", "h100=2/h", "5s", block_size="1,024", **FEW)
    assert "--block-size 1024" in " ".join(found.settings)


def test_room_to_grow_is_not_claimed_from_clients_that_were_rounded_away():
    asked = FEW | {"margin": 0, "concurrency": 1, "max_gpus": 1}
    alone = plan(trace := conversations(0, requests=40), "llama-3.1-8b", "l40s=1/h", "1 h", **asked)
    tpot = f"{alone.plan.latency.tpot_s * 1.001} s"
    assert plan(trace, "llama-3.1-8b", "l40s=1/h", "1 h", target_tpot=tpot, **asked).holds_traffic == 1


@pytest.mark.parametrize(("load", "said"), [({}, 1), ({"sessions": 4}, 0)])
def test_a_common_start_is_said_once_and_only_where_the_logs_times_are_used(tmp_path, load, said):
    for name in "abcd":
        turns = [
            {"t": 9.0 * n, "in": 64 * n + 65, "out": 9, "hash_ids": list(range(n + 1))} for n in range(5)
        ]
        session = {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": turns}
        (tmp_path / f"{name}.json").write_text(json.dumps(session))
    found = plan(tmp_path, "llama-3.1-8b", "h100=2/h", "5s", **FEW, **load)
    assert sum("same moment" in warning for warning in found.warnings) == said
    assert (found.holds_traffic is None, found.for_twice is None) == (said, said)


def test_memory_goes_above_storage_in_whatever_order_they_are_typed():
    assert list(
        space(conversations(0), tiers=["nvme=1TB,price=1/TB", "ddr=9GB,price=4/GB"]).market.tier_offers
    ) == [
        "ddr",
        "storage",
    ]


def test_an_unknown_keyword_is_refused():
    with pytest.raises(InputError, match="Did you mean 'target_tpot'"):
        plan(LOG, "llama-3.1-8b", "h100=2/h", "5s", target_tpt="1s")


def test_a_named_split_with_which_the_engine_would_not_start_is_refused():
    with pytest.raises(InputError, match="would not start"):
        plan(conversations(0, requests=20), "deepseek-v3", "h100=2/h", "5s", tp=32, dp=1)
