import json
import subprocess
import sys
from pathlib import Path

import pytest

POINTS = Path(__file__).parents[2] / "resources/ttft-measurements.csv"
SMALL = ("--model", "llama-3.1-8b", "--gpu", "h100")


@pytest.fixture
def ttft(cli):
    def ask(*flags, tokens=30_000):
        done = cli("ttft", *SMALL, "--prompt-tokens", tokens, *flags, "--json")
        assert done.code == 0, done.err
        return json.loads(done.out)

    return ask


def test_one_request_matches_its_published_time(ttft):
    answer = ttft()
    assert answer["ttft_s"] == pytest.approx(1.101, rel=0.05)
    assert answer["ttft_s"] == pytest.approx(sum(answer["breakdown"].values()))
    assert answer["kv_bytes"] == 30_000 * 131_072
    assert answer["range"]["ttft_s"][0] < answer["ttft_s"] < answer["range"]["ttft_s"][1]


@pytest.mark.parametrize("tier", ["ddr", "DRAM", "cpu", "host", "lpddr"])
def test_a_load_from_host_memory_matches_its_published_time(ttft, tier):
    assert ttft("--cached-tokens", 30_000, "--tier", tier)["ttft_s"] == pytest.approx(0.102, rel=0.05)


def test_tiers_rank_by_speed_and_a_slow_one_is_not_used(ttft):
    drives = ["nvme", "ssd,bandwidth=7GB/s", "storage,bandwidth=1GB/s"]
    tiers = ["hbm", "ddr", "cxl", *(f"{drive},efficiency=80%" for drive in drives)]
    answers = [ttft("--cached-tokens", 20_000, "--tier", tier) for tier in tiers]
    times = [answer["ttft_s"] for answer in answers]
    assert times == sorted(set(times))
    assert [answer["path"] for answer in answers] == ["hbm", *["load"] * 4, "recompute"]
    assert times[-1] == ttft()["ttft_s"]


def test_storage_with_no_stated_efficiency_is_read_at_the_engines_pace(ttft):
    fast = ("--cached-tokens", 20_000, "--tier", "storage,bandwidth=28GB/s")
    assert ttft(*fast)["path"] == "recompute"
    assert ttft(*fast[:-1], f"{fast[-1]},efficiency=80%")["path"] == "load"


def test_the_weights_type_and_the_kv_type_are_separate(ttft):
    plain, weights, kv = ttft(), ttft("--dtype", "fp8"), ttft("--kv-dtype", "fp8")
    assert (weights["kv_bytes"], kv["kv_bytes"]) == (plain["kv_bytes"], plain["kv_bytes"] / 2)
    assert weights["weight_bytes"] < kv["weight_bytes"] == plain["weight_bytes"]


def test_kv_heads_are_copied_when_gpus_outnumber_them(ttft):
    answer = ttft("--model", "deepseek-ai/DeepSeek-V3", "--gpu", "H200", "--tp", 8)
    assert (answer["kv_bytes"], answer["kv_hbm_bytes"]) == (30_000 * 70_272, 8 * 30_000 * 70_272)
    assert any("8 copies" in caveat for caveat in answer["validation"]["caveats"])


def test_a_short_prompt_still_pays_for_reading_the_weights(ttft):
    assert 15e9 / 3.35e12 < ttft(tokens=1)["ttft_s"] < ttft(tokens=128)["ttft_s"] < 0.015


def test_own_model_and_gpu_files(ttft, tmp_path):
    keys = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(
        json.dumps(keys | {"intermediate_size": 14336, "vocab_size": 128256})
    )
    (tmp_path / "slow.yaml").write_text("like: h100\ncompute_16bit: 494.5 TFLOPS\n")
    assert ttft("--model", tmp_path)["ttft_s"] == ttft()["ttft_s"]
    assert ttft("--gpu", tmp_path / "slow.yaml")["breakdown"]["gemm_s"] == 2 * ttft()["breakdown"]["gemm_s"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--model", "llama-3.1-70b"), "does not fit on 1 × h100"),
        (("--prompt-tokens", 10**6), "does not fit"),
        (("--model", "lama-3.1-8b"), "Did you mean 'llama-3.1-8b'?"),
        (("--model", "missing.json"), "no such file"),
        (("--gpu", "h10"), "Did you mean 'h100'?"),
        (("--gpu", "a100", "--dtype", "fp8"), "no FP8 units"),
        (("--dtype", "int3"), "unknown dtype"),
        (("--tp", 3), "Use a tp of 1, 2, 4, 8, 16, 32"),
        (("--tp", 0), "must be from 1"),
        (("--prompt-tokens", -5), "--prompt-tokens, from 1 to"),
        (("--cached-tokens", 101, "--tier", "ddr"), "Give 0 to the prompt's 100"),
        (("--cached-tokens", 5), "needs --tier"),
        (("--cached-tokens", 5, "--tier", "nvem"), "Did you mean 'nvme'?"),
        (("--cached-tokens", 5, "--tier", "ssd,bandwidth=7"), "has no unit"),
        (("--calibration", POINTS), "not valid JSON"),
    ],
)
def test_bad_input(cli, flags, cause):
    done = cli("ttft", *SMALL, "--prompt-tokens", 100, *flags)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err


def test_it_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "cachecliff", "ttft", *SMALL, "--prompt-tokens", "9"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"pandas", "scipy", "numba", "matplotlib", "lmfit", "pyarrow"}
    assert "Range" in done.stdout


def test_own_points_recalibrate_ttft_and_size(cli, ttft, tmp_path):
    points, saved = tmp_path / "mine.csv", tmp_path / "mine.json"
    rows = [
        f"Llama-3.1-8B;H100;{tokens};{ms}" for tokens, ms in ((2000, "110,5"), (10000, 460), (30000, 1790))
    ]
    points.write_text("\n".join(["My runs", "Model;GPU;Input tokens;TTFT (ms)", *rows]))
    assert cli("calibrate", points, "-o", saved).code == 0
    answer = ttft("--calibration", saved)
    assert answer["ttft_s"] == pytest.approx(1.79, rel=0.02)
    chat = tmp_path / "chat.yaml"  # With no target, which would take simulations to confirm.
    chat.write_text((POINTS.with_name("scenarios") / chat.name).read_text().partition("target:")[0])
    before, after = (json.loads(cli("size", chat, "--json", *f).out) for f in ((), ("--calibration", saved)))
    assert after["gpu_only"]["unqueued_ttft_s"] > 1.4 * before["gpu_only"]["unqueued_ttft_s"]
    written = json.loads(saved.read_text())
    saved.write_text(json.dumps(written | {"version": written["version"] + 1}))
    assert "Upgrade" in cli("ttft", *SMALL, "--prompt-tokens", 9, "--calibration", saved).err


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("llama-3.1-8b,h100,10000,0.27", "in milliseconds"),
        ("llama-3.1-8b,h100,10000,-1", "line 2: ttft_ms"),
        ("llama-3.1-8b,h1000,10000,270", "line 2: unknown gpu"),
        ("llama-3.1-8b,h100,10.5,270", "line 2: input_tokens"),
    ],
)
def test_bad_points_write_nothing(cli, tmp_path, row, cause):
    (points := tmp_path / "mine.csv").write_text(f"model,gpu,input_tokens,ttft_ms\n{row}\n")
    done = cli("calibrate", points, "-o", tmp_path / "out.json")
    assert done.code == 2
    assert cause in done.err
    assert "also an input" in cli("calibrate", points, "-o", points).err
    assert list(tmp_path.iterdir()) == [points]


def test_a_column_that_may_matter_is_not_passed_over(cli, tmp_path):
    (points := tmp_path / "mine.csv").write_text(
        "model,gpu,Tensor parallel,input_tokens,ttft_ms\nqwen3-8b,h100,2,9,9\n"
    )
    assert "tensor_parallel is not read" in cli("calibrate", points).err


def test_a_prompt_past_the_context_gets_a_caveat(ttft):
    assert ttft(tokens=131_072)["validation"]["caveats"] == []
    assert "past llama-3.1-8b's context of 131,072" in ttft(tokens=131_073)["validation"]["caveats"][0]


def test_a_tier_too_small_for_the_cached_tokens_is_refused(cli, ttft):
    done = cli("ttft", *SMALL, "--prompt-tokens", 30_000, "--cached-tokens", 28_000, "--tier", "ddr=1GB")
    assert done.code == 2
    assert "3.67 GB" in done.err
    assert ttft("--cached-tokens", 28_000, "--tier", "ddr=4GB")["path"] == "load"


def test_tokens_grouped_with_a_dot_are_not_read_as_ten(cli, tmp_path):
    (points := tmp_path / "points.csv").write_text(
        "model,gpu,input_tokens,ttft_ms\nllama-3.1-8b,h100,10.000,270\n"
    )
    done = cli("calibrate", points)
    assert done.code == 2
    assert "line 2: input_tokens '10.000' is ambiguous" in " ".join(done.err.split())


@pytest.mark.parametrize("typed", ["30,000", "30k", "30_000"])
def test_a_count_as_people_type_it(cli, typed):
    done = cli("ttft", "--model", "llama-3.1-8b", "--gpu", "h100", "--prompt-tokens", typed, "--json")
    assert json.loads(done.out)["prompt_tokens"] == 30_000


def test_a_calibration_takes_quoted_thousands_and_says_how_far_it_holds(cli, tmp_path):
    (points := tmp_path / "mine.csv").write_text(
        'model,gpu,input_tokens,ttft_ms\nllama-3.1-8b,h100,"10,000",300\n'
    )
    assert cli("calibrate", points, "-o", tmp_path / "mine.json").code == 0
    asked = ("ttft", "--model", "llama-3.1-8b", "--gpu", "h100", "--prompt-tokens", 10_000, "--json")
    own = json.loads(cli(*asked, "--calibration", tmp_path / "mine.json").out)
    assert own["ttft_s"] == pytest.approx(0.3, rel=0.01)
    assert own["validation"]["caveats"] == []
    other = (*asked, "--gpu", "a100")
    elsewhere = json.loads(cli(*other, "--calibration", tmp_path / "mine.json").out)
    assert elsewhere["ttft_s"] == json.loads(cli(*other).out)["ttft_s"]
    assert "Your calibration did not measure this GPU" in elsewhere["validation"]["caveats"][0]


@pytest.mark.parametrize(
    ("tier", "held_back"), [("nvme", True), ("nvme,efficiency=90%", False), ("ddr", False)]
)
def test_it_says_when_the_engine_reads_storage_slower_than_the_drive_could(cli, tier, held_back):
    asked = "--model llama-3.1-8b --gpu h100 --prompt-tokens 32k --cached-tokens 30k --tier"
    assert ("read at no more than" in " ".join(cli("ttft", *asked.split(), tier).out.split())) == held_back
