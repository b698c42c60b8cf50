"""`compare`, against `simulate`."""

import json
import shlex

import pytest

from cachecliff import compare, read_trace, simulate
from cachecliff.runner.home import HOME

LOG = HOME / "resources/examples/chat.jsonl"
FLEET = {
    "model": "llama-3.1-8b",
    "gpu": "l40s",
    "replicas": 4,
    "routing": "round-robin",
    "users": 2,
    "requests": 300,
}
FLAGS = [word for key, value in FLEET.items() for word in (f"--{key}", value)]


@pytest.fixture(scope="module")
def ranked():
    return compare(LOG, **FLEET, gpu_memory_share=0.8, target_p99="2s", target_tpot="50ms")


def test_options_have_the_figures_of_simulate_and_come_best_first(cli, tmp_path):
    options = ("--vs", "--replicas 2", "--vs", "--replicas 8 --tier ddr=64GB")
    printed = cli("compare", LOG, *FLAGS, *options, "--json", "--report", tmp_path / "page.html").out
    answer = json.loads(printed)
    assert [one["replicas"] for one in answer["options"]] == [8, 2]
    assert str(HOME) not in printed + (tmp_path / "page.html").read_text()
    base = answer["base"]
    for one in (base, *answer["options"]):
        again = json.loads(cli("simulate", LOG, *one["flags"], "--json").out)
        assert {key: one.get(key, value) for key, value in again.items()} == again
        assert again.keys() - one.keys() == {"format", "version"}
    for one in answer["options"]:
        assert one["change"].keys() == one["range"].keys()
        change = one["change"]["ttft_p99_s"]
        assert change["value"] == pytest.approx(one["ttft_s"]["p99"] / base["ttft_s"]["p99"] - 1)
        assert change["low"] <= change["value"] <= change["high"]


def test_a_deployment_against_itself_changes_nothing_anywhere_in_the_range():
    found = compare(LOG, **FLEET, vs={"routing": "round-robin"})
    assert {(one.value, one.low, one.high) for one in found.options[0].change.values()} == {(0, 0, 0)}
    assert found.answer[0].startswith("Keep the fleet") and len(found.to_frame()) == 2


@pytest.mark.slow
def test_every_lever_is_ranked_and_none_takes_a_new_gpu(ranked):
    levers = {"router", "split", "token budget", "memory share", "host memory", "FP8 KV", "split prefill"}
    assert {one.lever for one in ranked.options} - {"together"} == levers
    assert {one.simulation.run.deployment.gpus for one in ranked.options} == {4}
    held = [one.users_held for one in ranked.options]
    assert held == sorted(held, reverse=True) and held[0] > ranked.base.users_held
    assert ranked.answer[0].startswith("Change to --") and "fp8" not in ranked.answer[0]


@pytest.mark.slow
def test_the_users_that_an_option_holds_meet_the_target_at_the_slow_end(ranked, cli):
    best = next(one for one in ranked.options if one.lever == "router")
    again = json.loads(cli(*best.simulate, "--users", 2 * best.users_held, "--json").out)
    assert again["range"]["ttft_p99_s"][1] <= 2 and again["range"]["tpot_mean_s"][1] <= 0.05


def test_a_new_split_keeps_the_host_memory_of_each_gpu():
    found = compare(
        read_trace(LOG), **FLEET | {"requests": 60, "replicas": 2}, tiers="ddr=100GB,bandwidth=9GB/s"
    )
    changed = {one.lever: shlex.join(one.changed) for one in found.options}
    assert changed["split"] == "--tp 2 --replicas 1 --tier ddr=200GB,bandwidth=9GB/s"
    assert changed["host memory"] == "--tier ddr=200GB,bandwidth=9GB/s"


def test_an_option_can_take_the_tiers_away():
    found = compare(LOG, **FLEET, tiers="ddr=100GB", vs={"tiers": "none"})
    assert found.options[0].simulation.ttft_s == simulate(LOG, **FLEET, range=False).ttft_s


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tpp 2", "No such option: --tpp"),
        ("--tp '2", "No closing quotation"),
        ("", "give the settings that differ"),
        ("--tp 3", "--vs number 1: llama-3.1-8b cannot be split"),
        ("--model llama-3.1-405b", "does not fit"),
    ],
)
def test_a_bad_option(cli, flags, cause):
    done = cli("compare", LOG, *FLAGS, "--vs", flags)
    assert (done.code, done.out) == (2, "") and cause in done.err


def test_changes_are_chosen_on_the_server_that_must_meet_the_target(real_file):
    """By the prediction alone, a prefill pool joins the best changes, and the slow end then misses the target."""
    fleet = {"model": "llama-3.1-70b", "gpu": "h100", "tp": 4, "replicas": 32, "routing": "round-robin"}
    log = real_file("mooncake/conversation_trace.jsonl")
    found = compare(log, **fleet, users=4, requests=2000, target_p99="15s", target_tpot="60ms")
    assert (found.options[0].lever, found.options[0].misses) == ("together", ())
    assert found.as_dict()["answer"][0].endswith("It meets the target.")
