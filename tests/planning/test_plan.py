"""The search against an exhaustive one, the prices, and what the answer says."""

import json
import shlex
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from cachecliff import InputError, load_scenario, plan, read_trace, size
from cachecliff.planning.fleet.offers import gpu_offer, tier_offer
from cachecliff.planning.fleet.plan import decide, space_of
from cachecliff.planning.fleet.question import Question
from cachecliff.runner.home import HOME
from cachecliff.simulator import Deployment, simulate
from cachecliff.traces import Trace

LOG = HOME / "resources/examples/chat.jsonl"
YEAR_S = 365 * 86400
ASKED = ("--model", "llama-3.1-8b", "--gpu", "l4=0.8/h", "--rate-scale", 20, "--tp", 1, "--tp", 2)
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
    usual = {"model": "llama-3.1-8b", "gpus": ["l40s=1/h"], "target_p99": "3s", "margin": 0}
    return space_of(Question.parse(usual | keys, ""), trace)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "keys"),
    [
        (0, {"target_p99": "2.5s"}),
        (1, {"target_p99": "4s", "target_tpot": "40ms"}),
        (2, {"target_p99": "1.2s", "gpus": ["l40s=1/h", "h100=2.9/h"]}),
        (3, {"target_p99": "6s", "tiers": ["nvme=256GB,price=100/TB"]}),
        (4, {"target_p99": "3s", "concurrency": 4}),
    ],
)
def test_the_search_finds_what_an_exhaustive_one_does(seed, keys):
    """The exhaustive one uses none of the bounds, and runs every simulation to its end."""
    keys = {"tiers": ["ddr=128GB,price=20/GB"], "tp": [1, 2], "max_gpus": 6} | keys
    searched = space(conversations(seed), **keys)
    question, (offer,) = searched.question, searched.tiers.values()
    sizes = [offer.tier.capacity_bytes >> halved for halved in range(6)]
    choices = [None, *product(sizes, offer.sharings)]
    fleets = []
    for (shape, server), choice in product(searched.servers.items(), choices):
        for replicas, routing in product(range(1, 6 // shape.tp + 1), question.routing):
            capacity, shared = choice or (0, False)
            cost = replicas * shape.tp * searched.gpus[shape.gpu].cost_per_hour
            cost += capacity * offer.cost_per_byte_hour * (1 if shared else replicas)
            tiers = (offer.tier.model_copy(update={"capacity_bytes": capacity, "shared": shared}),) * bool(
                capacity
            )
            fleets.append((cost, Deployment(server, replicas=replicas, routing=routing, tiers=tiers)))

    def meets(deployment):
        run = simulate(deployment, searched.workload)
        fast = run.ttft_s.p99 <= question.target_p99 and run.tpot_s.mean <= (question.target_tpot or np.inf)
        return fast and not run.rejected

    fleets.sort(key=lambda fleet: fleet[0])
    decision = decide(searched)
    assert decision.best.fleet.cost_per_hour == pytest.approx(
        next(c for c, one in fleets if meets(one)), abs=1e-4
    )
    bare = next((cost for cost, one in fleets if not one.tiers and meets(one)), None)
    assert (decision.without_tier and decision.without_tier.fleet.cost_per_hour) == pytest.approx(bare)
    assert len(decision.trials) < len(fleets) / 2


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


def test_the_printed_command_meets_the_target_and_one_replica_fewer_does_not(cli):
    asked = ("plan", LOG, *ASKED, "--tier", "ddr=256GB,price=4/GB", "--target-p99", "8s", "--margin", "10%")
    answer = json.loads(cli(*asked, "--json").out)
    for option in (answer["plan"], *answer["alternatives"], answer["for_twice"]):
        again = json.loads(cli(*option["simulate"], "--json").out)
        assert again["ttft_s"]["p99"] == pytest.approx(option["latency"]["ttft_p99_s"])
        assert again["ttft_s"]["p99"] * 1.1 <= 8 and not again["rejected"]
    best = answer["for_twice"]
    fewer = json.loads(cli(*best["simulate"], "--replicas", best["replicas"] - 1, "--json").out)
    assert fewer["ttft_s"]["p99"] * 1.1 > 8
    printed = cli(*asked).out
    assert printed.startswith("Buy ") and len(printed.splitlines()) <= 30
    assert shlex.split(printed.splitlines()[-1])[1:] == answer["plan"]["simulate"]


def test_the_margin_is_the_models_error_unless_given_and_a_thin_one_is_said():
    trace, asked = conversations(0), {"model": "llama-3.1-8b", "gpus": {"h100": "2/h"}, "tp": 1}
    usual = plan(trace, target_p99="2s", **asked)
    assert usual.limits.ttft_p99_s == pytest.approx(2 / (1 + usual.error.ttft))
    tight = plan(trace, target_p99=f"{usual.plan.latency.ttft_p99_s * 1.01} s", margin=0, **asked)
    assert any("The margin is thin: the TTFT has 1%" in warning for warning in tight.warnings)
    assert not any("the TTFT has" in warning for warning in usual.warnings)
    assert len(repr(usual)) < 600 and usual.to_frame()["meets"].any()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target_p99": "20ms"}, "on an idle l40s at TP 2"),
        ({"target_tpot": "1ms"}, "Each output token takes"),
        ({"model": "llama-3.1-70b"}, "do not fit on l40s at TP 2"),
        ({"rate_scale": 30, "max_gpus": 2}, "The closest within --max-gpus 2"),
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
        found = plan(replace(trace, output_tokens=outputs), "llama-3.1-8b", "l4=1/h", "1 h", tp=[1, 2])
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
    found = plan(conversations(0), str(folder / "config.json"), "h100=2/h", "5s", tp=1)
    assert shlex.split(found.settings[-1])[:3] == ["vllm", "serve", str(folder)]


def test_a_log_of_lengths_alone_is_planned_but_says_nothing_of_a_tier(tmp_path):
    rows = (f"2024-01-01 00:00:{second:02},{2000 + second},50\n" for second in range(60))
    (log := tmp_path / "lengths.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    found = plan(log, "llama-3.1-8b", "h100=2/h", "5s", tp=1, tiers="ddr=1TB,price=4/GB", requests=50)
    assert (found.plan.replicas, found.plan.latency.hit_rate, found.requests) == (1, 0, 50)
    assert "cannot be said" in found.answer[-1] and "lengths alone" in repr(found)
    with pytest.raises(InputError, match="lengths alone"):
        size(load_scenario(model="llama-3.1-8b", gpu="h100"), read_trace(log, lengths_only=True))


def test_the_command_that_size_prints_plans_for_the_same_log_and_tier(cli):
    tier = "nvme=1TB,bandwidth=3GB/s,latency=2ms,efficiency=50%,price=100/TB"
    asked = ("--requests", 60, "--interleave", 4, "--model", "llama-3.1-8b", "--gpu", "h100", "--tier", tier)
    printed = cli("size", "--trace", LOG, *asked, "--target-p99", "5s").out
    line = next(line for line in printed.splitlines() if line.startswith("  cachecliff plan"))
    words = shlex.split(line.replace("PRICE", "2").replace(" N ", " 4 "))[1:]
    assert tier_offer(words[words.index("--tier") + 1], YEAR_S).tier == tier_offer(tier, YEAR_S).tier
    assert json.loads(cli(*words, "--tp", 1, "--json").out)["requests"] == 60


def test_a_split_that_the_engines_buffers_leave_no_room_in_is_passed_over():
    short = replace(
        conversations(0, requests=20), prompt_tokens=np.full(20, 100), output_tokens=np.full(20, 9)
    )
    short = replace(short, offsets=np.zeros(21, int), blocks=short.blocks[:0], block_count=0)
    found = plan(short, "llama-3.1-70b", "h100=2/h", "5s", tp=[1, 2], dtype="fp8")
    assert found.plan.tp == 2 and any("on h100 at TP 1" in note for note in found.notes)


def test_room_to_grow_is_not_claimed_from_clients_that_were_rounded_away():
    asked = {"tp": 1, "margin": 0, "concurrency": 1, "max_gpus": 1}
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
    found = plan(tmp_path, "llama-3.1-8b", "h100=2/h", "5s", tp=1, **load)
    assert sum("all start" in warning for warning in found.warnings) == said
    assert (found.holds_traffic is None, found.for_twice is None) == (said, said)


def test_memory_goes_above_storage_in_whatever_order_they_are_typed():
    assert list(space(conversations(0), tiers=["nvme=1TB,price=1/TB", "ddr=9GB,price=4/GB"]).tiers) == [
        "ddr",
        "storage",
    ]


def test_an_unknown_keyword_is_refused():
    with pytest.raises(InputError, match="Did you mean 'target_tpot'"):
        plan(LOG, "llama-3.1-8b", "h100=2/h", "5s", target_tpt="1s")
