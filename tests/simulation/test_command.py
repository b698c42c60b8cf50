import json

import pytest

from cachecliff import InputError, load_scenario, read_trace
from cachecliff.api.simulation import simulate
from simulation.cases import REFERENCES

CHATS, STEP = REFERENCES / "chats.jsonl", ("--step-time", REFERENCES / "slow.json")
LLAMA = ("--model", "llama-3.1-8b", "--gpu", "h100")


def test_the_answer_its_rows_and_the_function_agree(cli, tmp_path):
    flags = ("--replicas", 2, "--tier", "ddr=1GB,shared,price=4/GB", "--gpu-blocks", 100, "--json")
    outputs = [cli("simulate", CHATS, *LLAMA, *flags, "--per-request", tmp_path / name).out for name in "ab"]
    assert outputs[0] == outputs[1] and (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    answer = json.loads(outputs[0])
    found = simulate(
        read_trace(CHATS), model="llama-3.1-8b", gpu="h100", replicas=2, tiers=flags[3], gpu_blocks=100
    )
    frame = found.to_frame()
    assert answer["evidence"] == "modelled" and answer["range"]["ttft_mean_s"][0] < answer["ttft_s"]["mean"]
    assert answer["hit_shares"]["ddr"] > 0 and answer["requests"] == len(frame) == 270
    assert answer["hit_rate"] == pytest.approx(
        frame.cached_tokens.sum() / frame.prompt_tokens[frame.replica >= 0].sum()
    )
    assert answer["tpot_s"]["mean"] == pytest.approx(frame.tpot_s.mean())
    assert answer["ttft_s"]["p99"] == pytest.approx(frame.ttft_s.quantile(0.99))


def test_requests_that_cannot_be_served_are_counted(cli, tmp_path):
    flags = ("simulate", CHATS, *STEP, "--gpu-blocks", 2, "--max-model-len", 600)
    answer = json.loads(cli(*flags, "--json", "--per-request", tmp_path / "rows").out)
    assert (
        answer["rejected"] and answer["past_context"] and answer["rejected"] + answer["past_context"] == 270
    )
    assert answer["ttft_s"]["p99"] is None and "\n0,0.000000,,,0,0,-1," in (tmp_path / "rows").read_text()
    assert "No request was served" in cli(*flags).out


def test_lengths_alone_never_hit_and_say_so(cli, tmp_path):
    (log := tmp_path / "log.csv").write_text("input_tokens\n500\n500\n")
    assert "--concurrency" in cli("simulate", log, *LLAMA).err
    assert "--output-tokens" in cli("simulate", log, *LLAMA, "--concurrency", 1).err
    out = cli("simulate", log, *LLAMA, "--concurrency", 1, "--output-tokens", 5).out
    assert "0.0% of prompt" in out and "lengths alone" in out


def test_sessions_that_start_together_are_noticed(cli, tmp_path):
    rows = "".join(f"{name},{turn * 50},{100 * (turn + 1)},5\n" for name in "abc" for turn in range(3))
    (log := tmp_path / "log.csv").write_text(f"session_id,timestamp_s,input_tokens,output_tokens\n{rows}")
    assert "--sessions N" in cli("simulate", log, *LLAMA).out
    assert "--sessions N" not in cli("simulate", log, *LLAMA, "--sessions", 2).out
    assert "--repeat 3" in cli("simulate", log, *LLAMA, "--sessions", 7, "--warmup", 0).out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "--step-time"),
        (("--model", "llama-3.1-8b"), "give --gpu as well"),
        ((*STEP, "--tier", "ddr=1GB"), "Give --model and --gpu"),
        ((*STEP, "--routing", "kv"), "unknown routing"),
        ((*STEP, "--rate-scale", "nan"), "--rate-scale: 'nan' is not"),
        ((*STEP, "--rate-scale", 2, "--concurrency", 2), "Give one of them"),
        ((*STEP, "--sessions", 2), "names none"),
        ((*STEP, "--replicas", 0), "--replicas must"),
        ((*STEP, "--warmup", 270), "--warmup"),
        ((*STEP, "--per-request", CHATS), "also an input"),
        (("--model", "llama-3.1-70b", "--gpu", "h100"), "does not fit"),
    ],
)
def test_bad_input_is_refused(cli, flags, said):
    done = cli("simulate", CHATS, *flags)
    assert done.code == 2 and said in done.err


def test_a_scenario_reaches_the_reuse_that_it_assumes():
    session = {"tokens": 1024, "reuse": 0.8, "concurrency": 50}
    workload = {"prompt_tokens": 2048, "output_tokens": 4, "arrival_rate": "5/s", "session": session}
    scenario = load_scenario(model="llama-3.1-8b", gpu="h200", workload=workload)
    found = simulate(scenario)
    assert (found.requests, found.evidence) == (2000, "synthetic")
    assert found.hit_rate == pytest.approx(0.4, abs=0.02)
    with pytest.raises(InputError, match="is for a log"):
        simulate(scenario, sessions=3)


@pytest.mark.slow
def test_the_page_has_five_charts_and_no_path(cli, tmp_path):
    assert cli("simulate", CHATS, *LLAMA, "--report", tmp_path / "page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count("<figure>") == 5 and str(REFERENCES) not in page


def test_a_split_fleet_says_where_its_ttft_goes(cli, tmp_path):
    asked = ("simulate", CHATS, *LLAMA, "--prefill-replicas", 1, "--no-range")
    slow, quick = (json.loads(cli(*asked, "--kv-link", link, "--json").out) for link in ("1GB/s", "100GB/s"))
    assert sum(slow["ttft_parts_s"].values()) == pytest.approx(slow["ttft_s"]["mean"])
    assert slow["ttft_parts_s"]["transfer"] > 2 * quick["ttft_parts_s"]["transfer"]
    done = cli(*asked, "--report", tmp_path / "page.html", "--per-request", tmp_path / "rows.csv")
    assert "hbm, decode pool" in done.out and "prefill_replica" in (tmp_path / "rows.csv").read_text()


def test_the_answer_says_when_a_drive_is_read_slower_than_stated(cli):
    for tier, said in (
        ("nvme=1TB,bandwidth=28GB/s", True),
        ("nvme=1TB,bandwidth=28GB/s,efficiency=80%", False),
    ):
        answer = json.loads(cli("simulate", CHATS, *LLAMA, "--tier", tier, "--no-range", "--json").out)
        assert any("efficiency=" in warning for warning in answer["warnings"]) is said
