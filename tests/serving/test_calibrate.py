"""`calibrate`, on times made with known constants and on files as users save them."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from cachecliff import predict_ttft
from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.least_squares import Predictor
from cachecliff.calibration.loads import LoadRun, drawn_lengths, observed
from cachecliff.calibration.measurements import Measurements
from cachecliff.calibration.own import fit_calibration
from cachecliff.calibration.points import predicted_s
from cachecliff.hardware.calibration import read_calibration, shipped_calibration
from cachecliff.serving.accuracy import errors_of
from cachecliff.serving.server import build_server
from cachecliff.simulator import Deployment, generated

RESOURCES = Path(__file__).parents[2] / "resources"
SHIPPED = shipped_calibration().constants
SLOWER = replace(SHIPPED, gemm_16bit=0.65, weight_read=0.74, kv_read=0.56, front_end_s=0.03)
SINGLES = {
    "backend": "vllm",
    "model_id": "meta-llama/Llama-3.1-8B-Instruct",
    "completed": 3,
    "request_rate": "inf",
    "max_concurrency": 1,
    "input_lens": [10_000, 20_000, 30_000],
    "ttfts": [0.27, 0.63, 1.1],
}
LOADED = {"max_concurrency": 8, "mean_ttft_ms": 900, "mean_tpot_ms": 9, "output_lens": [9, 9, 9]}


@pytest.fixture(scope="module")
def points():
    return read_measurements([RESOURCES / "ttft-measurements.csv"]).points


def timed(points, seconds):
    return [
        replace(one, observation=replace(one.observation, measured_s=s))
        for one, s in zip(points, seconds, strict=True)
    ]


def closed_loop(clients, prompt=2000):
    lengths = drawn_lengths((prompt, 100), 5 * clients, 0.8)
    return LoadRun(
        Deployment(build_server("llama-3.1-8b", "h100")), generated(*lengths, None, clients), "", 1, 1
    )


def saved(path, document):
    path.write_text(json.dumps(document))
    return path


def test_from_scratch_starts_from_the_kernels_alone(cli):
    further = RESOURCES / "reported/tiers.further-points.csv"
    done = cli(
        "calibrate", RESOURCES / "ttft-measurements.csv", "--from-scratch", "--check", further, "--json"
    )
    fitted = json.loads(done.out)["calibration"]
    assert (fitted["constants"]["kv_read"], fitted["constants"]["front_end_s"]) == (1, 0)
    assert fitted["fit_error"] < 0.06
    assert fitted["check_error"] < 0.16


def test_the_fit_recovers_known_constants(points):
    changes = {"gemm_16bit": 0.55, "gemm_fp8": 0.4, "attention": 0.35, "all_reduce": 0.8, "transfer": 0.3}
    true = replace(SHIPPED, request_overhead_s=0.02, load_latency_s=0.05, **changes)
    fitted, _ = fit_calibration(Measurements(timed(points, predicted_s(points, true))), SHIPPED)
    assert asdict(fitted.constants) == pytest.approx(asdict(true), rel=0.03)


def test_a_held_out_prediction_never_sees_its_own_set_up(points):
    slower = timed(
        points, [one.observation.measured_s * (1.3 if one.setup == points[0].setup else 1) for one in points]
    )
    before, after = (fit_calibration(Measurements(given), SHIPPED)[1][0] for given in (points, slower))
    assert after.held_out_s == before.held_out_s
    assert after.predicted_s > before.predicted_s


def test_one_set_up_moves_only_what_it_touches_and_validates_nothing(points):
    own = [one for one in points if one.server.tp == 1 and one.path == "recompute"]
    fitted, _ = fit_calibration(
        Measurements(timed(own, [1.5 * one.observation.measured_s for one in own])), SHIPPED
    )
    slower = np.divide(predicted_s(own, fitted.constants), [one.observation.measured_s for one in own])
    assert slower == pytest.approx(1.5, rel=0.03) and fitted.constants.gemm_16bit < SHIPPED.gemm_16bit
    assert (fitted.constants.gemm_fp8, fitted.constants.all_reduce) == (SHIPPED.gemm_fp8, SHIPPED.all_reduce)
    assert fitted.held_out_error is None


def test_recorded_steps_predict_what_other_constants_simulate():
    load = closed_loop(16)
    *observations, run = observed(load, SHIPPED)
    assert abs(observations[0].rest_s) < 0.01 * run.ttft_s.mean
    assert abs(observations[1].rest_s) < 0.01 * run.tpot_s.mean
    slower = load.simulated(SLOWER)
    assert slower.tpot_s.mean > 1.25 * run.tpot_s.mean
    assert Predictor(observations)(SLOWER) == pytest.approx(
        [slower.ttft_s.mean, slower.tpot_s.mean], rel=0.05
    )


def test_runs_under_load_predict_a_run_that_was_not_given(cli, tmp_path):
    rows = ["Model;GPU;Input tokens;Output tokens;Concurrency;Requests;Shortest share;TTFT (ms);TPOT (ms)"]
    for clients, prompt in ((2, 500), (4, 4000), (16, 1000), (32, 4000)):
        run = closed_loop(clients, prompt).simulated(SLOWER)
        times = f"{1e3 * run.ttft_s.mean:.1f};{1e3 * run.tpot_s.mean:.2f}"
        rows.append(f"llama-3.1-8b;H100;{prompt};100;{clients};{5 * clients};0,8;{times}")
    (runs := tmp_path / "runs.csv").write_text("\n".join(rows))
    done = cli("calibrate", runs, "-o", tmp_path / "mine.json")
    assert "4 runs under load" in " ".join(done.out.split())
    mine = read_calibration(tmp_path / "mine.json")
    truth, ours = (closed_loop(8).simulated(constants) for constants in (SLOWER, mine.constants))
    assert (ours.ttft_s.mean, ours.tpot_s.mean) == pytest.approx(
        (truth.ttft_s.mean, truth.tpot_s.mean), rel=0.05
    )
    own, shipped = (
        errors_of(build_server("llama-3.1-8b", "h100", calibration=c), 2000) for c in (mine, None)
    )
    assert own[1] < shipped[1]


@pytest.mark.parametrize("hits", [1, 12])
def test_a_row_that_fits_only_as_a_cache_hit_is_named_and_left_out(cli, tmp_path, hits):
    rows = ["10000,270", "20000,630", "30000,1100"] * 4 + ["21000,60"] * hits
    (times := tmp_path / "times.csv").write_text("\n".join(["input_tokens,ttft_ms", *rows]))
    done = cli(
        "calibrate", times, "--model", "llama-3.1-8b", "--gpu", "h100", "--json", "-o", tmp_path / "mine.json"
    )
    assert "times.csv, line 14 (21,000 tokens in 60 ms)" in done.err
    assert len(json.loads(done.out)["calibration"]["cache_hits"]) == hits
    answer = predict_ttft("llama-3.1-8b", "h100", 30_000, calibration=tmp_path / "mine.json")
    assert answer.ttft_s == pytest.approx(1.1, rel=0.01)


def test_a_slow_front_end_does_not_make_long_prompts_look_like_hits(cli, tmp_path):
    rows = ["100,205", "200,208", "400,213", "800,224", "30000,1300"]
    (times := tmp_path / "times.csv").write_text("\n".join(["input_tokens,ttft_ms", *rows]))
    done = cli("calibrate", times, "--model", "llama-3.1-8b", "--gpu", "h100", "--json")
    assert json.loads(done.out)["calibration"]["cache_hits"] == []


def test_a_bench_result_of_one_client_gives_its_requests(cli, tmp_path):
    failed = {
        "input_lens": [10_000, 20_000, 30_000, 9],
        "ttfts": [0.27, 0.63, 1.1, 0],
        "errors": ["", "", "", "500"],
    }
    result = saved(tmp_path / "bench.json", SINGLES | failed)
    assert "Add --gpu" in " ".join(cli("calibrate", result).err.split())
    found = read_measurements([result], gpu="h100").points
    assert [(one.prompt_tokens, one.observation.measured_s) for one in found] == [
        (10_000, 0.27),
        (20_000, 0.63),
        (30_000, 1.1),
    ]


def test_appended_bench_results_are_closed_loops_or_open_ones(tmp_path):
    means = {
        "completed": 40,
        "total_input_tokens": 40_000,
        "total_output_tokens": 4000,
        "gpu": "h200",
        "tp": "2",
    }
    summary = {"model_id": "Qwen/Qwen3-32B", "mean_ttft_ms": 120, "mean_tpot_ms": 14} | means
    results = [
        summary | {"request_rate": "inf", "max_concurrency": 8},
        summary | {"request_rate": 4.0},
        summary,
    ]
    (path := tmp_path / "bench.json").write_text("\n".join(map(json.dumps, results)))
    closed, opened, burst = read_measurements([path]).loads
    assert (
        closed.workload.clients,
        closed.server.tp,
        closed.workload.prompt_tokens[0],
        closed.workload.output_tokens[0],
    ) == (
        8,
        2,
        1000,
        100,
    )
    assert (opened.workload.clients, np.ptp(opened.workload.starts_s), burst.workload.clients) == (
        0,
        pytest.approx(10, rel=0.05),
        40,
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ttfts": [0.27, 0.63]}, "one entry for each request"),
        ({"ttfts": [0.27, "fast", 1.1]}, "ttfts is not made of numbers"),
        ({"ttfts": [0, 0, 0]}, "no request succeeded"),
        ({"model_id": "my-model"}, "unknown model"),
        ({"tp": "two"}, "--tp"),
        ({"spec_decode_acceptance_rate": 70.0}, "speculative decoding"),
        ({"max_concurrency": 8}, "replies of several tokens"),
        (LOADED | {"failed": 1}, "some requests failed"),
        (LOADED | {"request_rate": 2.0}, "both the rate and the concurrency"),
        (LOADED | {"output_lens": [1, 1, 1]}, "replies of several tokens"),
        (LOADED | {"output_lens": [9, 9, 200_000]}, "past the model's context"),
    ],
)
def test_a_bench_result_that_cannot_be_fitted_says_why(cli, tmp_path, change, cause):
    done = cli("calibrate", saved(tmp_path / "bench.json", SINGLES | change), "--gpu", "h100")
    assert (done.code, cause in " ".join(done.err.split())) == (2, True), done.err


def test_the_probes_passes_calibrate_prefill_and_decode(cli, tmp_path):
    true = replace(SLOWER, launch_layer_s=0.0, request_overhead_s=0.0)
    server = build_server("llama-3.1-8b", "h100", calibration=replace(shipped_calibration(), constants=true))
    rows = [
        {"kind": "prefill", "new_tokens": n, "cached_tokens": 0, "ms": server.prefill(n).total_s}
        for n in (128, 2048, 32768)
    ]
    rows += [
        {"kind": "decode", "batch": b, "context_tokens": c, "ms": server.decode(b, c).total_s}
        for b, c in ((1, 1024), (32, 1024), (32, 8192))
    ]
    rows = [row | {"model": "llama-3.1-8b", "ms": [1e3 * float(row["ms"])] * 3} for row in rows]
    times = {
        "gpu": "NVIDIA H100 80GB HBM3",
        "torch": "2",
        "cudnn": None,
        "rows": [*rows, {"kind": "decode", "error": "x"}],
    }
    assert cli("calibrate", saved(tmp_path / "steps.json", times), "-o", tmp_path / "mine.json").code == 0
    mine = build_server("llama-3.1-8b", "h100", calibration=tmp_path / "mine.json")
    ours, theirs = (
        np.array([one.prefill(9000.0).total_s, one.decode(8, 4000).total_s]) for one in (mine, server)
    )
    assert ours == pytest.approx(theirs, rel=0.02)
