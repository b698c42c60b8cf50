"""Each reader on a file that its real tool wrote, against the figures that the tool itself gave.

aiperf 0.13.0, GuideLLM 0.8.1, vLLM 0.35.0 and SGLang 1.0.1 each sent a few requests to llama.cpp's server, which had
the model of `tiny_llama`. Only folder names were removed from the files. `clock.jsonl` and `turns.jsonl` came from
`convert`, and aiperf replayed them by the command that it printed.
"""

import gzip
import json
from pathlib import Path

import pytest

import cachecliff
from cachecliff.calibration.benchmarks import read_benchmarks
from cachecliff.calibration.benchmarks.prometheus import Scraped, between
from servers.written import saved

REAL = Path(__file__).with_name("real")
SERVER = {"model": "llama-3.1-8b", "gpu": "h100"}


def text(name):
    data = (REAL / name).read_bytes()
    return (gzip.decompress(data) if name.endswith(".gz") else data).decode()


def read(path):
    (found,) = read_benchmarks([REAL / path])
    return found


def test_aiperfs_records_give_its_own_summary():
    records, summary = read("aiperf-clients.jsonl.gz"), read("aiperf-clients-summary.json.gz")
    assert records.figures == pytest.approx(summary.figures, rel=0.01)
    assert (records.clients, records.failures) == (summary.clients, summary.failures) == (3, 1)
    assert "exceeds the available context size" in records.sent.usual_error


def test_every_way_to_name_aiperfs_run_reads_its_records_once(tmp_path):
    names = {
        "profile_export.jsonl": "clients.jsonl.gz",
        "profile_export_aiperf.json": "clients-summary.json.gz",
    }
    for name, source in names.items():
        (tmp_path / name).write_text(text(f"aiperf-{source}"))
    (tmp_path / "profile_export_aiperf.csv").touch()
    (found,) = read_benchmarks([tmp_path, *tmp_path.iterdir()])
    assert (found.sent.has_times, found.server) == (True, {"model": "local/tokenizer"})
    (tmp_path / "profile_export.jsonl").write_text(text("aiperf-clock.jsonl.gz"))
    assert not read(tmp_path / "profile_export_aiperf.json").sent.has_times


def test_a_replay_on_the_clock_is_joined_by_row_however_its_records_ended():
    found = cachecliff.check(REAL / "aiperf-clock.jsonl.gz", REAL / "clock.jsonl", **SERVER).worst.found
    assert (found.benchmark.clients, found.joined.other_prompts, found.joined.other_replies) == (None, 0, 0)
    assert found.benchmark.sent.cached_tokens[4:].tolist() == found.forecast.cached_tokens[4:].tolist()


def test_turns_are_joined_by_session_and_longer_prompts_are_noticed():
    run = cachecliff.check(REAL / "aiperf-turns.jsonl.gz", REAL / "turns.jsonl", ids="turn", **SERVER).worst
    logged = cachecliff.read_trace(REAL / "turns.jsonl", ids="turn").prompt_tokens[run.found.joined.rows]
    # With a token a byte, the chat template adds 50 tokens, and 61 more for each earlier turn.
    assert (run.found.benchmark.sent.prompt_tokens - logged).tolist() == [50] * 4 + [111] * 4 + [172] * 4
    assert "12 of 12 prompts had other lengths than the log's" in run.warnings[0]


def test_guidellms_tpot_is_its_inter_token_latency(tmp_path):
    report, found = json.loads(text("guidellm.json.gz")), read("guidellm.json.gz")
    stated = {
        name: one["successful"] for name, one in report["benchmarks"][0]["metrics"].items() if "_ms" in name
    }
    assert 1e3 * found.figures["ttft_mean_s"] == pytest.approx(stated["time_to_first_token_ms"]["mean"])
    assert 1e3 * found.figures["tpot_mean_s"] == pytest.approx(stated["inter_token_latency_ms"]["mean"])
    assert (found.clients, found.sent.prompt_tokens.tolist()) == (2, [40] * 8)
    del report["benchmarks"][0]["requests"]["successful"][3:]
    sampled = read(saved(tmp_path / "sampled.json", [report]))
    assert (len(sampled.sent), sampled.clients) == (8, 2)
    assert sampled.figures == pytest.approx(found.figures, rel=0.05)


@pytest.mark.parametrize(("name", "clients"), [("vllm.json", None), ("sglang.jsonl", 2)])
def test_the_requests_of_vllm_and_sglang_give_their_own_means(name, clients):
    found, stated = read(name), json.loads(text(name))
    assert 1e3 * found.sent.figures["ttft_mean_s"] == pytest.approx(stated["mean_ttft_ms"])
    assert 1e3 * found.sent.figures["tpot_mean_s"] == pytest.approx(stated["mean_tpot_ms"], abs=0.1)
    assert (found.clients, found.sent.output_tokens.sum()) == (clients, stated["total_output_tokens"])


def test_sglang_names_its_server(tmp_path):
    info = {
        "model_path": "Qwen/Qwen3-32B",
        "tp_size": 8,
        "dp_size": 4,
        "enable_dp_attention": True,
        "api_key": "x",
    }
    found = read(saved(tmp_path / "r.jsonl", [json.loads(text("sglang.jsonl")) | {"server_info": info}]))
    assert found.server == {"model": "Qwen/Qwen3-32B", "engine": "sglang", "tp": 2, "dp": 4}


def test_a_result_saved_by_powershell_reads_the_same(tmp_path):
    (path := tmp_path / "vllm.json").write_text(json.dumps(json.loads(text("vllm.json")), indent=2), "utf-16")
    assert read(path).figures == read("vllm.json").figures


def test_llama_cpps_metrics_have_nothing_to_compare():
    assert between(text("llama-metrics.txt"), text("llama-metrics.txt")) == Scraped()
