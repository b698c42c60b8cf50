"""The range of a prediction, what no measurement covers, and how far a calibration reaches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cachecliff import predict_ttft
from cachecliff.calibration.loads import LoadRun, calibration_of, fitted_as
from cachecliff.calibration.measurements import Measurements
from cachecliff.calibration.own import fit_calibration
from cachecliff.calibration.ranges import changes, simulate_range, untested, variations
from cachecliff.closed_form.retrieval import effective_tier
from cachecliff.hardware.calibration import read_calibration, shipped_calibration
from cachecliff.hardware.specs import Tier
from cachecliff.serving.server import build_server
from cachecliff.serving.transfers import tier_channel
from cachecliff.simulator import generated, simulate
from cachecliff.simulator.spec import deployment_of

SHIPPED = shipped_calibration().constants
VERSION_2 = Path(__file__).with_name("calibration-v2.json")
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}


def clients(count=8, prompt=2000):
    return generated(np.random.default_rng(0).integers(prompt // 2, prompt, 5 * count), 50, None, count)


def returning(users):
    """Each user sends one prompt of 16,000 tokens, four times."""
    user = np.tile(np.arange(users), 4)
    return generated(np.full(len(user), 16_000), 20, None, 8, [(user, 16_000)], 64)


def slow_end(workload, **keys):
    return variations(workload, deployment_of(LLAMA | keys))[0]


@pytest.fixture(scope="module")
def own():
    """Fitted to three runs of a server that is a third slower than the model."""
    deployment = deployment_of(LLAMA)
    slower = calibration_of(replace(SHIPPED, gemm_16bit=0.6, weight_read=0.75))
    loads = []
    for workload in map(clients, (2, 8, 16)):
        run = simulate(fitted_as(deployment, slower), workload)
        loads.append(LoadRun(deployment, workload, "", run.ttft_s.mean, run.tpot_s.mean))
    return fit_calibration(Measurements([], loads), SHIPPED)[0]


def test_the_range_holds_the_prediction_and_its_slow_end_comes_first():
    ranged = simulate_range(deployment_of(LLAMA), clients())
    slow, fast = ranged.varied
    assert ranged.range["tpot_mean_s"] == (fast.tpot_s.mean, slow.tpot_s.mean)
    assert fast.tpot_s.mean < ranged.run.tpot_s.mean < slow.tpot_s.mean < 1.6 * fast.tpot_s.mean
    assert fast.layout.gpu_cache_tokens > ranged.run.layout.gpu_cache_tokens > slow.layout.gpu_cache_tokens


def test_the_cache_is_least_certain_where_the_weights_leave_little():
    def slow_share(tp):
        ranged = simulate_range(deployment_of({"model": "qwen3-32b", "gpu": "h100", "tp": tp}), clients(2))
        return ranged.varied[0].layout.gpu_cache_tokens / ranged.run.layout.gpu_cache_tokens

    assert slow_share(1) < 0.8 < 0.85 < slow_share(8)


def gain_from_a_tier(users):
    workload, fleets = returning(users), [deployment_of(LLAMA | {"tiers": t}) for t in ([], ["ddr=400GB"])]
    by = variations(workload, *fleets, crossed=True)
    return changes(*(simulate_range(one, workload, by) for one in fleets))["output_tokens_per_s"]


def test_a_tier_is_a_loss_where_hbm_holds_everything_and_a_gain_where_it_cannot():
    idle, needed = gain_from_a_tier(10), gain_from_a_tier(100)
    assert -0.2 < idle.low < idle.value < 0 < idle.high
    assert 0.5 < needed.low < needed.value < needed.high


def test_where_the_cache_is_just_full_the_gain_ranges_from_a_loss_to_a_large_one():
    tokens = simulate(deployment_of(LLAMA), returning(1)).layout.gpu_cache_tokens
    gain = gain_from_a_tier(tokens // 16_000)
    assert (gain.low < 0, gain.high > 0.3) == (True, True)


@pytest.mark.parametrize(
    ("keys", "prompt", "named", "factor"),
    [
        ({"gpu": "mi300x"}, 2000, "mi300x", "decode"),
        ({"gpu": "l40s"}, 2000, "l40s under load", "decode"),
        ({"tiers": ["nvme=4TB"]}, 2000, "disk", "transfer"),
        ({}, 125_000, "prompts of", "prefill"),
        ({"draft_tokens": 2, "tokens_per_step": 2}, 2000, "speculative", "decode"),
        ({"calibration": VERSION_2}, 2000, "calibration", "decode"),
    ],
)
def test_what_no_measurement_covers_is_named_and_widens_the_range(keys, prompt, named, factor):
    workload = clients(2, prompt)
    assert untested(deployment_of(LLAMA | {"tiers": ["ddr=1TB"]}), clients()) == ()
    assert named in " ".join(untested(deployment_of(LLAMA | keys), workload))
    assert getattr(slow_end(workload, **keys), factor) > getattr(slow_end(clients()), factor)


def test_a_calibration_changes_and_narrows_what_it_measured(own):
    plain = deployment_of(LLAMA)
    fitted = fitted_as(plain, own)
    assert simulate(fitted, clients(4)).tpot_s.mean > 1.2 * simulate(plain, clients(4)).tpot_s.mean
    assert variations(clients(4), fitted)[0].decode < slow_end(clients(4)).decode


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [({"gpu": "h200"}, 2000), ({"engine": "sglang"}, 2000), ({"model": "qwen3-30b-a3b"}, 2000), ({}, 20_000)],
)
def test_elsewhere_the_shipped_constants_and_range_stand(own, keys, prompt):
    plain, workload = deployment_of(LLAMA | keys), clients(2, prompt)
    fitted = fitted_as(plain, own)
    assert simulate_range(fitted, workload).range == simulate_range(plain, workload).range
    assert fitted.server.prefill(float(prompt)) == plain.server.prefill(float(prompt))


def test_a_calibration_is_stored_with_its_reach(own, tmp_path):
    (path := tmp_path / "mine.json").write_bytes(own.to_json())
    assert read_calibration(path) == own


def test_a_version_2_calibration_gives_the_released_times_but_not_on_what_it_cannot_have_timed():
    answer = predict_ttft("llama-3.1-70b", "h100", 30_000, tp=4, calibration=VERSION_2)
    assert (answer.ttft_s, answer.decode_step_s) == pytest.approx((2.595922, 0.017798), rel=2e-4)
    for gpu, engine in (("b200", "vllm"), ("h200", "sglang")):
        server = build_server("glm-5-fp8", gpu, 8, calibration=VERSION_2, engine=engine)
        assert server.fitted() is shipped_calibration()


def test_storage_is_read_no_faster_than_an_engine_was_seen_to_unless_its_efficiency_is_given():
    server = build_server("llama-3.1-8b", "h100")

    def drive(**keys):
        return Tier.parse({"kind": "nvme", "capacity": "1 TB"} | keys, "")

    def channel(**keys):
        return tier_channel(server, drive(**keys))

    for swept in (None, 200e9):
        delivered = effective_tier(server, drive(bandwidth="50 GB/s"), swept).delivered_bytes_per_s
        assert delivered == SHIPPED.storage_bytes_per_s < 10e9
    stated = channel(bandwidth="50 GB/s", efficiency="100%")
    assert (stated.read_bytes_per_s, stated.write_bytes_per_s) == (50e9, 37.5e9)
    assert stated.replica_bytes_per_s == np.inf
    assert channel(write_bandwidth="1 GB/s", efficiency="50%").write_bytes_per_s == 0.5e9
