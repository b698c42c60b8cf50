"""The step-time model: its sums, and the shipped constants against published times."""

import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cachecliff import InputError, predict_ttft
from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.kernel_tables import fit_curve
from cachecliff.calibration.loads import LoadRun, calibration_of, drawn_lengths
from cachecliff.calibration.points import mean_error, predictions
from cachecliff.documents import read_yaml
from cachecliff.hardware.calibration import KERNELS_ALONE, shipped_calibration
from cachecliff.hardware.kernels import KernelCurve, shipped_curves
from cachecliff.hardware.specs import find_gpu
from cachecliff.serving.server import build_server
from cachecliff.serving.step_time import read_step_time, step_time_of
from cachecliff.serving.work import overlapped
from cachecliff.simulator import Deployment, generated, simulate
from cachecliff.simulator.scenario import load_scenario
from cachecliff.simulator.spec import deployment_of
from cachecliff.studies.sizing.slides import Slides, check_talk, shape_of

RESOURCES = Path(__file__).parents[2] / "resources"
SERVERS = [
    ("llama-3.1-70b", "h100", 4),
    ("gpt-oss-120b", "h200", 2),
    ("deepseek-v3", "b200", 8),
    ("qwen3-next-80b-a3b", "h200", 2),
]


@pytest.fixture(scope="module")
def talk():
    slides = Slides.parse(read_yaml(RESOURCES / "reported/tiers.yaml"), "")
    return check_talk(load_scenario(RESOURCES / "scenarios/talk.yaml"), slides)


@pytest.mark.parametrize(
    ("model", "gpu", "tp", "ttft_s", "decode_step_s"),
    [("llama-3.1-70b", "h100", 4, 2.562063, 0.019426), ("gpt-oss-120b", "h200", 2, 0.389905, 0.003257)],
)
def test_a_version_1_calibration_gives_the_released_times(model, gpu, tp, ttft_s, decode_step_s):
    answer = predict_ttft(
        model, gpu, 30_000, tp=tp, calibration=Path(__file__).with_name("calibration-v1.json")
    )
    assert (answer.ttft_s, answer.decode_step_s) == pytest.approx((ttft_s, decode_step_s), rel=2e-4)


def test_prefill_flop_match_the_textbook_sum():
    nominal = replace(calibration_of(KERNELS_ALONE), kernel_curves=False)
    times = build_server("llama-3.1-70b", "h200", 2, calibration=nominal).prefill(30_000.0)
    assert (times.gemm_s + times.attention_s) * 2 * 989e12 == pytest.approx(5.29e15, rel=0.002)


def test_large_experts_stream_as_fast_as_their_kernel_was_timed():
    """NVIDIA's table has 969 µs for one layer of Mixtral's experts on an H100, at 64 tokens."""
    work = build_server("mixtral-8x7b", "h100", 2).work
    assert 2 * sum(work.experts_read_s) / work.layers == pytest.approx(969e-6, rel=0.1)


def test_gpt_oss_has_its_own_expert_kernel_unless_marlin_is_asked_for():
    """NVIDIA's table has 246 ms for the experts of 16,384 tokens on an H100. Marlin reaches half of that rate."""
    own, marlin = (build_server("gpt-oss-120b", "h100", moe_backend=name).work for name in ("auto", "marlin"))
    assert 16_384 * (sum(own.experts_s) + sum(own.experts_side_s)) == pytest.approx(0.246, rel=0.1)
    assert sum(marlin.experts_s) == pytest.approx(2 * sum(own.experts_s), rel=0.1)
    other = build_server("qwen3-30b-a3b", "h100", dtype="mxfp4")
    assert other.work.experts_s == replace(other, moe_backend="marlin").work.experts_s


@pytest.mark.parametrize(
    ("model", "gpu", "tokens"),
    [("qwen3-32b", "h200", 512), ("gpt-oss-120b", "h200", 1024), ("qwen3-32b", "b200", 8192)],
)
def test_a_larger_cuda_graph_spares_only_the_steps_that_it_holds_their_launches(model, gpu, tokens):
    keys = {"model": model, "gpu": gpu, "tp": 8}
    usual, larger = (
        deployment_of(keys | more).pools[0].step_time.table(16_384)
        for more in ({}, {"max_cudagraph_capture_size": 9000})
    )
    assert (
        np.flatnonzero(larger < usual).tolist() == list(range(tokens + 1, 9001)) and (larger <= usual).all()
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"moe_backend": "marlin", "model": "llama-3.1-8b", "dtype": "int4"}, "has none"),
        ({"moe_backend": "marlin", "model": "qwen3-30b-a3b"}, "has none"),
        ({"moe_backend": "marlin", "engine": "sglang"}, "are vLLM's"),
        ({"max_cudagraph_capture_size": 2048, "engine": "sglang"}, "are vLLM's"),
        ({"scheduler_recv_interval": 10}, "is SGLang's"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        deployment_of({"model": "gpt-oss-120b", "gpu": "h200"} | keys)


@pytest.mark.parametrize("gpu", ["a100", "l4", "l40s", "rtx-4090", "h20", "mi300x", "rtx-pro-6000", "gb300"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_gpu_has_a_curve_for_every_kernel(gpu, engine):
    curves = shipped_curves(find_gpu(gpu), engine)
    assert curves.keys() == shipped_curves(find_gpu("b200"), "vllm").keys()
    assert all(one.compute <= 1 and one.read <= 1 for name, one in curves.items() if "gemm" in name)


def test_a_curve_is_recovered_from_its_own_times():
    true, random = KernelCurve(5e-6, 0.7, 0.85, 2.5, 1.5), np.random.default_rng(0)
    compute_s, read_s, side_s = 10 ** random.uniform(-7, -3, (3, 400))
    measured_s = true.launch_s + overlapped(compute_s / 0.7, read_s / 0.85, 2.5) + 1.5 * side_s
    rows = pd.DataFrame({"measured": measured_s, "compute": compute_s, "read": read_s, "side": side_s})
    found, error = fit_curve(rows)
    assert (astuple(found), error < 0.005) == (pytest.approx(astuple(true), rel=0.03), True)


def test_synchronous_scheduling_makes_the_gpu_wait_for_the_host():
    server = build_server("llama-3.1-8b", "h100")
    overlapping, waiting = (step_time_of(server, how).table(64)[-1] for how in ("async", "sync"))
    assert waiting - overlapping == pytest.approx(server.constants.host_step_s)
    assert server.constants.host_step_s > 0


@pytest.mark.parametrize(("model", "gpu", "tp"), SERVERS)
def test_ttft_and_the_simulator_agree_on_an_idle_server(model, gpu, tp):
    answer = predict_ttft(model, gpu, 6000, tp=tp)
    run = simulate(
        Deployment(build_server(model, gpu, tp), prefix_caching=False), generated([6000], [3], [0.0])
    )
    assert run.ttft_s.mean == pytest.approx(answer.ttft_s + answer.front_end_s, rel=0.005)
    assert run.tpot_s.mean == pytest.approx(answer.decode_step_s, rel=0.005)


@pytest.mark.parametrize(("model", "gpu", "tp"), SERVERS)
def test_more_work_never_takes_less_time(model, gpu, tp):
    step = step_time_of(build_server(model, gpu, tp))
    assert (np.diff(step.table(16_384)) > 0).all()
    assert (step.per_sum >= 0).all()


def test_no_decode_beats_reading_the_weights_at_the_nominal_rate():
    server = build_server("llama-3.1-8b", "h100")
    assert 15e9 / 3350e9 < server.decode(1.0, 1).total_s < 2 * 15e9 / 3350e9


def test_a_batch_reads_more_experts_than_one_request_but_not_in_proportion():
    server = build_server("qwen3-30b-a3b", "h200")
    one, several, many, more = (server.decode(batch, 1).memory_s for batch in (1.0, 16.0, 512.0, 1024.0))
    assert 2 * one < several < 16 * one
    assert more < 1.2 * many


def test_the_step_time_file_is_the_stated_sum(tmp_path):
    costs = {"step_s": 0.005, "token_s": 2e-5, "attended_pair_s": 1e-9, "context_token_s": 5e-8}
    (path := tmp_path / "step.json").write_text(
        json.dumps({"format": "cachecliff.step-time", "version": 1} | costs)
    )
    chunks = [(300, 1000), (1, 700), (1, 90)]
    expected_s = 0.005 + sum(n * 2e-5 + n * (c - n / 2) * 1e-9 + c * 5e-8 for n, c in chunks)
    sums = np.array([1, 300, 300 * 850, 1000, 2, 790, 0, 0, 0.0])
    assert read_step_time(path).seconds(sums) == pytest.approx(expected_s, rel=1e-12)
    for change, cause in (({"token_s": -1}, "token_s is -1"), ({"tokens_s": 1}, "tokens_s is not known")):
        path.write_text(json.dumps({"format": "cachecliff.step-time", "version": 1} | costs | change))
        with pytest.raises(InputError, match=cause):
            read_step_time(path)


def test_fitting_runs_under_load_leaves_single_requests_accurate():
    shipped = shipped_calibration()
    further = read_measurements([RESOURCES / "reported/tiers.further-points.csv"]).points
    assert mean_error(predictions(further, shipped.constants)) == pytest.approx(shipped.check_error, abs=1e-4)
    assert shipped.check_error <= 0.15
    assert shipped.held_out_error <= 0.05


@pytest.mark.parametrize("model", ["gpt-oss-120b", "qwen3-32b"])
def test_a_published_run_is_simulated_as_the_command_simulates_it(cli, tmp_path, model):
    lengths = drawn_lengths((1024, 128), 160, 0.8)
    load = LoadRun(Deployment(build_server(model, "h100", 2)), generated(*lengths, None, 16), "", 1, 1)
    rows = [
        {"timestamp": 0, "input_length": int(n), "output_length": int(out), "hash_ids": [2 * i, 2 * i + 1]}
        for i, (n, out) in enumerate(zip(*lengths, strict=True))
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = cli("simulate", log, "--model", model, "--gpu", "h100", "--tp", 2, "--concurrency", 16, "--json")
    answer, run = json.loads(done.out), load.simulated(load.server.constants)
    means = (answer["ttft_s"]["mean"], answer["tpot_s"]["mean"])
    assert means == pytest.approx((run.ttft_s.mean, run.tpot_s.mean), rel=1e-4)


def test_slide_11(talk):
    assert talk.slide_11.micron_error == pytest.approx(0.205, abs=5e-4)
    assert talk.slide_11.error < talk.slide_11.micron_error
    assert talk.requests_in_hbm == pytest.approx(12, abs=0.5)


def test_slides_12_and_13_match_in_shape(talk):
    assert (talk.slide_12.shape, talk.slide_12.ttft_flat_from_gb) == ("falls, then flat", 600)
    slide = talk.slide_13
    assert (slide.reuse_holds_to, slide.reuse_dips_at, slide.reuse_collapses_at) == (16, 32, 64)
    assert slide.ttft_climbs_from == 16
    assert shape_of([50, 40, 30, 20, 10]) == shape_of([5, 5, 5]) == "no threshold"
