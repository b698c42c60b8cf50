"""`check`, on simulated runs in each tool's format, with a known fault planted in some."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import cachecliff
from cachecliff.calibration.benchmarks.prometheus import between
from cachecliff.runner.home import HOME
from cachecliff.serving.variation import Variation
from cachecliff.simulator import generated, simulate, workload_of
from cachecliff.simulator.spec import deployment_of
from servers import written
from servers.written import Measured, saved

SERVER = {"model": "llama-3.1-8b", "gpu": "h100"}
FLAGS = ["--model", "llama-3.1-8b", "--gpu", "h100"]
TOOLS = [written.aiperf, written.guidellm, written.vllm, written.sglang, written.summary]
LOG = HOME / "resources/examples/chat.jsonl"


def measured(workload, slowed=1, **keys):
    deployment = deployment_of(SERVER | keys)
    step = deployment.pools[0].step_time
    slower = replace(step.varied(Variation(slowed, slowed)), request_delay_s=slowed * step.request_delay_s)
    return Measured.of(simulate(replace(deployment, step_time=slower), workload))


@cache
def benchmark(clients=None, slowed=1, **keys):
    random = np.random.default_rng(7)
    lengths = random.integers(1800, 2200, 200), random.integers(90, 110, 200)
    return measured(generated(*lengths, np.cumsum(random.exponential(0.25, 200)), clients), slowed, **keys)


@cache
def replay(**keys):
    return measured(workload_of(cachecliff.read_trace(LOG), ties="keep"), **keys)


def checked(tmp_path, documents, log=None, **keys):
    return cachecliff.check(saved(tmp_path / "result.json", documents), log, **SERVER | keys).as_dict()


@pytest.mark.parametrize("clients", [None, 16])
@pytest.mark.parametrize("tool", TOOLS)
def test_it_agrees_with_a_simulated_run_and_not_with_one_three_times_slower(cli, tmp_path, tool, clients):
    same = cli("check", saved(tmp_path / "same.json", tool(benchmark(clients))), *FLAGS, "--json")
    answer = json.loads(same.out)
    assert (same.code, answer["verdict"], answer["clients"], answer["misses"]) == (0, "agrees", clients, [])
    assert list(answer["metrics"]) == ["ttft_mean_s", "ttft_p99_s", "tpot_mean_s", "output_tokens_per_s"]
    if tool in TOOLS[:3]:
        for one in answer["metrics"].values():
            assert one["low"] <= one["predicted"] == pytest.approx(one["measured"], rel=0.01)
    slow = cli("check", saved(tmp_path / "slow.json", tool(benchmark(clients, 3))), *FLAGS, "--json")
    assert (slow.code, json.loads(slow.out)["verdict"]) == (1, "disagrees")


def test_of_several_runs_the_worst_decides(cli, tmp_path):
    runs = saved(tmp_path / "runs.json", written.vllm(benchmark(16)) + written.vllm(benchmark(16, 3)))
    done = cli("check", runs, *FLAGS)
    assert (done.code, "agrees in 1 and disagrees in 1" in done.out) == (1, True)


@pytest.mark.parametrize(
    ("run", "misses"),
    [
        (lambda: benchmark().slower(tpot=2), ["decode"]),
        (lambda: benchmark().slower(ttft=2.5), ["prefill"]),
        (lambda: benchmark(max_num_seqs=4), ["queue"]),
        (lambda: replay(prefix_caching=False), ["cache"]),
    ],
)
def test_it_says_where_a_planted_miss_lies(tmp_path, run, misses):
    answer = checked(tmp_path, written.aiperf(run()), LOG if "cache" in misses else None)
    assert (answer["verdict"], answer["misses"][:1]) == ("disagrees", misses)


@pytest.mark.parametrize("tool", TOOLS)
def test_with_the_log_the_hits_are_predicted(tmp_path, tool):
    answer = checked(tmp_path, tool(replay()), LOG)
    assert (answer["verdict"], answer["log"]["other_prompts"]) == ("agrees", 0)
    assert answer["metrics"]["ttft_mean_s"]["predicted"] == pytest.approx(replay().ttft.mean(), rel=0.02)
    if tool in TOOLS[:2]:
        hit_rate = replay().cached.sum() / replay().prompt.sum()
        assert answer["parts"]["cache"] == pytest.approx(
            {"predicted": hit_rate, "measured": hit_rate}, abs=0.01
        )


def test_without_the_log_the_servers_own_hits_are_simulated(tmp_path):
    answer = checked(tmp_path, written.aiperf(replay()))
    assert (answer["verdict"], "cache" in answer["parts"]) == ("agrees", False)
    assert answer["metrics"]["ttft_mean_s"]["predicted"] == pytest.approx(replay().ttft.mean(), rel=0.05)


def test_gpu_blocks_are_the_engines_whether_or_not_requests_hit(tmp_path):
    sizes = {
        checked(tmp_path, written.aiperf(run), gpu_blocks=9001)["predicted"]["cache_tokens"]
        for run in (replay(), benchmark())
    }
    assert len(sizes) == 1


def test_hits_that_the_times_do_not_bear_out_confirm_and_refute_nothing(tmp_path):
    answer = checked(tmp_path, written.aiperf(replace(replay(), cached=0 * replay().cached)), LOG)
    assert (answer["verdict"], answer["doubts"]) == ("inconclusive", ["hits"])


def test_stated_clients_stay_a_closed_loop_when_they_are_slow_to_send(tmp_path):
    late = replace(benchmark(16), start=1.3 * benchmark(16).start)
    assert checked(tmp_path, written.guidellm(late))["clients"] == 16


def test_a_run_of_another_log_confirms_nothing(tmp_path):
    answer = checked(tmp_path, written.vllm(benchmark()), LOG, prefix_caching=False)
    assert (answer["verdict"], answer["doubts"]) == ("inconclusive", ["lengths"])


def test_failed_requests_are_named_and_leave_the_load_unknown(tmp_path):
    records = written.aiperf(benchmark())
    for record in records[::10]:
        record |= {"metrics": {}, "error": {"code": 503, "message": "no \x1b[31mworker"}}
    answer = checked(tmp_path, records)
    assert (answer["verdict"], answer["failed"], answer["requests"]) == ("inconclusive", 20, 180)
    assert r"20 of 200 requests failed, most often with: 503 no \x1b[31mworker" in answer["answer"][0]


def test_a_server_that_answers_what_the_simulated_one_refuses_disagrees(tmp_path):
    answer = checked(tmp_path, written.vllm(benchmark()), max_model_len=2250)
    assert (answer["verdict"], answer["predicted"]["refused"] > 4) == ("disagrees", True)


def test_a_miss_that_chance_could_explain_is_inconclusive(tmp_path):
    high = checked(tmp_path, written.vllm(benchmark()))["metrics"]["tpot_mean_s"]["high"]
    answer = checked(tmp_path, written.aiperf(benchmark().slower(tpot=1.04 * high / benchmark().tpot.mean())))
    assert (answer["verdict"], answer["doubts"]) == ("inconclusive", ["near"])


def test_a_warm_up_is_left_out_of_both_sides(tmp_path):
    cold = replace(benchmark(), ttft=benchmark().ttft + 5 * (np.arange(200) < 10))
    assert checked(tmp_path, written.aiperf(cold))["verdict"] == "disagrees"
    assert checked(tmp_path, written.aiperf(cold), warmup=10)["verdict"] == "agrees"


def vllm_metrics(requests, hits=0.0, preemptions=0):
    counters = {
        "request_success": requests,
        "prefix_cache_queries": 1e3 * requests,
        "num_preemptions": preemptions,
    }
    counters["prefix_cache_hits"] = 5e3 + hits * 1e3 * (requests - 10)
    lines = [
        f'# TYPE vllm:{name}_total counter\nvllm:{name}_total{{engine="0"}} {n}'
        for name, n in counters.items()
    ]
    return "\n".join([*lines, 'vllm:cache_config_info{block_size="16",num_gpu_blocks="1001"} 1.0', ""])


def test_metrics_add_the_real_cache_and_show_other_traffic(cli, tmp_path):
    result, scrapes = (
        saved(tmp_path / "r.json", written.vllm(replay())),
        (tmp_path / "before", tmp_path / "after"),
    )
    scrapes[0].write_text(vllm_metrics(10))
    scrapes[1].write_text(vllm_metrics(10 + len(replay().start), 0.25, 7))
    arguments = ("check", result, "--log", LOG, "--metrics", *scrapes, *FLAGS, "--json")
    answer = json.loads(cli(*arguments).out)
    assert (answer["server"]["cache_tokens"], answer["server"]["preemptions"]) == (16_000, 7)
    assert answer["parts"]["cache"]["measured"] == pytest.approx(0.25)
    assert "--gpu-blocks 1001 --block-size 16" in " ".join(answer["warnings"])
    scrapes[1].write_text(vllm_metrics(5000))
    assert json.loads(cli(*arguments).out)["doubts"] == ["other traffic"]
    swapped = cli("check", result, "--metrics", *scrapes[::-1], *FLAGS)
    assert (swapped.code, "swapped, or the server restarted" in swapped.err) == (2, True)


def test_sglangs_ranks_are_counted_once():
    after = "".join(
        f'sglang:max_total_num_tokens{{tp_rank="{rank}"}} 9000\n'
        f'sglang:num_retracted_requests_total{{tp_rank="{rank}"}} 3\n'
        for rank in range(2)
    )
    after += 'sglang:prompt_tokens_total 100\nsglang:cached_tokens_total{cache_source="device"} 30\n'
    found = between(
        "sglang:max_total_num_tokens 9000\n", after + 'sglang:cached_tokens_total{cache_source="host"} 10\n'
    )
    assert (found.cache_tokens, found.preemptions, found.hit_rate) == (9000, 3, 0.4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ttfts": [0.1]}, "one entry for each request"),
        ({"itls": [3] * 200}, "itls is not made of numbers"),
        (
            {"errors": ["Traceback\nTimeoutError"] * 200},
            "no request succeeded. Most failed with: 'TimeoutError'",
        ),
        ({"accept_length": 2.5}, "speculative decoding"),
        ({"request_rate": "trace"}, "Give that trace as --log"),
        ({"request_rate": "inf"}, "Give that trace as --log"),
        ({"ramp_up_strategy": "linear"}, "ramps up"),
        ({"max_concurrency": 4, "duration": None}, "both the rate and the concurrency"),
        ({"ttfts": None, "completed": 10**12}, "A run can have from 1"),
    ],
)
def test_a_result_that_cannot_be_checked_says_why(cli, tmp_path, change, cause):
    done = cli("check", saved(tmp_path / "r.json", [written.sglang(benchmark())[0] | change]), *FLAGS)
    assert (done.code, cause in " ".join(done.err.split()), "r.json" in done.err) == (2, True, True), done.err


def test_a_log_is_no_result(cli):
    done = cli("check", LOG, *FLAGS)
    assert (done.code, "no result of aiperf" in done.err) == (2, True)
