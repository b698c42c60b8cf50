import json
import shutil
from pathlib import Path

import pytest

RESOURCES = Path(__file__).parents[2] / "resources"
CHAT, LOG = RESOURCES / "scenarios/chat.yaml", RESOURCES / "examples/chat.jsonl"
CHAT_TEXT = CHAT.read_text().partition("target:")[0]
"""With no latency target to confirm by simulation."""
SERVER = ("--model", "llama-3.1-8b", "--gpu", "h100")


@pytest.fixture
def size(cli):
    def ask(*arguments):
        done = cli("size", *arguments, "--json")
        assert done.code == 0, done.err
        return json.loads(done.out)

    return ask


@pytest.mark.parametrize("arguments", [(CHAT.with_name("talk.yaml"),), ("--trace", LOG, *SERVER)])
def test_the_answer_comes_first_and_fits_a_screen_and_v_adds_the_error(cli, size, arguments):
    answer, short = size(*arguments), cli("size", *arguments).out
    assert " ".join(short.split()).startswith(answer["recommendation"])
    assert len(short.splitlines()) <= 30
    assert answer["validation"]["statement"] in " ".join(cli("size", *arguments, "-v").out.split())


def test_the_recommendation_does_not_depend_on_the_sizes_on_offer(size, monkeypatch):
    monkeypatch.setattr("cachecliff.planning.sizing.assumed.WorkloadSizer.workload", None)
    fast = "bandwidth=28GB/s,efficiency=80%"
    storage = f"--tier=storage=2TB,{fast},price=100/TB"
    small, large = (size(CHAT, f"--tier=ddr={ddr},price=4/GB", storage) for ddr in ("256GB", "4TB"))
    assert small["recommended"] == large["recommended"]
    assert small["recommended"]["cost"] < min(way["cost"] for way in small["alternatives"])
    bought = {tier["kind"]: tier["capacity_bytes"] for tier in small["recommended"]["tiers"]}
    again = (f"--tier=ddr={bought.get('ddr', 0)}B", f"--tier=storage={bought['storage']}B,{fast}")
    assert size(CHAT, *again)["outcome"]["ttft_s"] <= 0.18


def test_a_default_tier_is_not_called_given(cli):
    assert "as given" not in cli("size", "--trace", LOG, *SERVER, "-v").out


def test_a_p99_target_is_not_met_by_dropping_the_queue(size):
    log = RESOURCES / "examples/lengths.csv"
    answer = size("--trace", log, *SERVER, "--interleave", 4, "--target-p99", "100s")
    assert answer["recommended"] is None and "cannot be said" in answer["recommendation"]
    assert [tier["smallest_bytes"] for tier in answer["tiers"]] == [None] * 3


def test_a_logs_hits_equal_headrooms(cli, size):
    ours = size("--trace", LOG, *SERVER, "--gpu-cache", "8GiB", "--tier", "ddr=100TB")
    theirs = json.loads(cli("headroom", LOG, "--gpu-tokens", 65_536, "--json").out)["engine"]
    assert ours["log"]["hit_tokens"][0] == theirs["gpu_hit_tokens"]
    assert ours["workload_reuse"] == pytest.approx(theirs["ceiling"])
    assert ours["outcome"]["reuse"] == pytest.approx(theirs["ceiling"], abs=0.01)


def test_several_logs_follow_one_flag(size, tmp_path):
    lines = LOG.read_text().splitlines(keepends=True)
    (first := tmp_path / "a.jsonl").write_text("".join(lines[:100]))
    (second := tmp_path / "b.jsonl").write_text("".join(lines[100:]))
    assert size("--trace", first, second, CHAT)["outcome"] == size(CHAT, "--trace", LOG)["outcome"]


def test_a_scenarios_paths_start_at_its_folder(size, tmp_path):
    (tmp_path / "big.yaml").write_text("like: h100\nmemory: 200 GB\n")
    (own := tmp_path / "own.yaml").write_text(CHAT_TEXT.replace("gpu: h100", "gpu: big.yaml"))
    assert size(own)["server"].endswith("1 × big")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("256 GB", "256", "own.yaml: tiers[0].capacity: 256 has no unit"),
        ("256 GB", "-256 GB", "is negative"),
        ("28 GB/s", "28 GB", "tiers[1].bandwidth"),
        ("    capacity: 256 GB\n", "", "tiers[0].capacity: this key is missing"),
        ("capacity: 256", "capacty: 256", "Did you mean 'capacity'?"),
        ("kind: ddr", "kind: hbm", "HBM is always the first tier"),
        ("gpu: h100", "gpu: h100\ngpu: a100", "'gpu' is given twice"),
        ("gpu: h100", "gpu: {memory: 80 GB}", "gpu.memory_bandwidth: this key is missing"),
        ("gpu: h100", "gpu: h100\nttl: 5 min", "need a request log"),
        ("llama-3.1-8b", "llama-3.1-70b", "does not fit"),
        ("version: 1", "version: 2", "Upgrade"),
        ("reuse: 95%", "reuse: 95", "more than the whole"),
        ("tokens: 6K", "tokens: 60K", "more than prompt_tokens"),
        ("arrival_rate: 4/s", "arrival_rate: 4/s\n  batch: 2", "either `batch` or `arrival_rate`"),
        ("    concurrency: 600\n", "", "needs a `concurrency`"),
    ],
)
def test_a_bad_scenario(cli, tmp_path, old, new, cause):
    (own := tmp_path / "own.yaml").write_text(CHAT_TEXT.replace(old, new))
    done = cli("size", own)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "give a SCENARIO.yaml"),
        ((LOG,), "Put --trace before it"),
        (("--trace", LOG), "needs --model and --gpu"),
        ((CHAT.with_name("mooncake.yaml"),), "--trace"),
        ((CHAT, "--tier", "ddr=512"), "error: tiers[0].capacity: '512' has no unit"),
        ((CHAT, "--tier", "ddr=1TB,capacity=2TB"), "given twice"),
        ((CHAT, "--interleave", 4), "--interleave is for a log"),
        ((CHAT, "--placement", "move"), "'copy' or 'add'"),
        (("--trace", LOG, *SERVER, "--replicas", 10**6), "replicas"),
    ],
)
def test_bad_flags(cli, arguments, cause):
    done = cli("size", *arguments)
    assert done.code == 2
    assert cause in done.err


def test_the_report_never_overwrites_an_input(cli, tmp_path):
    own = Path(shutil.copy(CHAT, tmp_path))
    assert cli("size", own, "--report", own).code == 2
    assert own.read_text() == CHAT.read_text()


def test_a_log_without_times_says_that_its_order_decides(size):
    notes = " ".join(
        size("--trace", RESOURCES / "examples/lengths.csv", "--column", "time=", *SERVER)["notes"]
    )
    assert "flatters the GPU cache: --interleave" in notes


def test_a_count_with_a_leading_zero_is_decimal(size, tmp_path):
    (padded := tmp_path / CHAT.name).write_text(CHAT_TEXT.replace("concurrency: ", "concurrency: 0"))
    assert "concurrency: 0" in padded.read_text()
    found = size(padded)
    padded.write_text(CHAT_TEXT)
    assert found == size(padded)
