import numpy as np
import pytest

from cachecliff.probe.curves import analyse
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import parse_measurement
from cachecliff.probe.sweeps import plan
from probe.simulated import assemble, logistic, simulated_measurement, simulated_readings

L2 = 2**20


def one_blob(device="cpu", **more):
    return parse_protocol({"device": device, "blobs": [0.5], "arms": ["unprotected"], **more})


def curve_of(survival, protocol=None, noise=0.0, seed=0):
    """`survival` maps pollution, as a share of the L2, to the share of the blob that is left."""
    protocol = protocol or one_blob()
    readings = simulated_readings(protocol, L2, lambda _, size: survival(size / L2), noise, seed)
    sweep = plan(protocol, L2)[0][0]
    return analyse(sweep, readings[sweep], protocol)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_recovers_known_cliffs(device):
    truths = [0.83, 0.59, 0.098]
    protocol = parse_protocol({"device": device})
    measurement = parse_measurement(simulated_measurement(protocol, "Simulated", truths))
    found = [curve.half_survival_bytes / measurement.l2_bytes for curve in measurement.unprotected]
    assert found == pytest.approx(truths, abs=0.01)
    assert measurement.inconclusive is None


def coverage(device, noise, width):
    truths = np.random.default_rng(0).uniform(0.1, 0.9, 200)
    covered = 0
    for seed, truth in enumerate(truths):
        curve = curve_of(
            lambda share, half=truth: logistic(share, half, width), one_blob(device), noise, seed
        )
        covered += curve.interval_bytes[0] <= truth * L2 <= curve.interval_bytes[1]
    return covered / len(truths)


@pytest.mark.parametrize(("device", "noise", "width"), [("cpu", 0.05, 0.2), ("cuda", 0.02, 0.1)])
def test_interval_covers_the_truth_about_95_times_in_100(device, noise, width):
    assert 0.92 <= coverage(device, noise, width) <= 0.98


def test_interval_covers_a_cliff_that_is_narrower_than_the_grid():
    assert coverage("cuda", 0.01, 0.005) >= 0.95


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_absolute_and_normalised_survival_in_both_estimators(device):
    curve = curve_of(lambda share: 0.6 * max(1 - share, 0), one_blob(device, levels=[0, 0.25, 0.75, 1]))
    for estimator in (curve.sampled, curve.whole_read):
        assert estimator.absolute == pytest.approx([0.6, 0.45, 0.15, 0], abs=0.002)
        assert estimator.normalised == pytest.approx([1, 0.75, 0.25, 0], abs=0.002)
    assert curve.half_survival_bytes == pytest.approx(0.5 * L2, rel=0.002)


def test_each_estimator_has_its_own_half_point():
    protocol = one_blob()
    sweep = plan(protocol, L2)[0][0]
    early, late = (
        simulated_readings(protocol, L2, lambda _, size, half=half: logistic(size / L2, half, 0.1))[sweep]
        for half in (0.35, 0.75)
    )
    curve = analyse(
        sweep, {step: late[step] | {"whole_ns": early[step]["whole_ns"]} for step in late}, protocol
    )
    for estimator, truth in (("whole-read", 0.35), ("sampled", 0.75)):
        low, high = curve.half(estimator).interval_bytes
        assert (truth - 0.02) * L2 < low < high < (truth + 0.02) * L2


def test_threshold_falls_between_the_hits_and_the_misses():
    assert 18 * 16 < curve_of(lambda _: 1, one_blob("cuda")).threshold_cycles < 40 * 16


def test_no_crossing_gives_no_point_and_an_open_interval():
    curve = curve_of(lambda share: 1 - 0.1 * share, noise=0.02)
    assert (curve.half_survival_bytes, curve.interval_bytes) == (None, (2 * L2, None))
    assert not curve.low_confidence


def test_crossing_at_the_last_level_leaves_the_interval_open():
    curve = curve_of(lambda share: 1 - 0.25 * share, noise=0.05)
    assert curve.interval_bytes[0] < 2 * L2
    assert curve.interval_bytes[1] is None


def test_the_published_oscillation_is_flagged():
    swings = {0: 1, 0.2: 0.79, 0.4: 1, 0.6: 0.8, 0.8: 0.95, 1: 0.1}
    curve = curve_of(lambda share: swings.get(round(share, 2), 0), one_blob(levels=list(swings)))
    assert "oscillates: survival rises by 0.21" in curve.low_confidence_reason
    assert 0.8 * L2 < curve.half_survival_bytes < L2


def test_a_blob_declared_in_advance_is_flagged_however_clean():
    curve = curve_of(lambda share: logistic(share, 0.5, 0.1), one_blob(low_confidence=[0.5]))
    assert curve.low_confidence_reason == "declared in advance"


def test_a_blob_that_never_fits_has_no_half_point():
    curve = curve_of(lambda share: 0.05 * max(1 - share, 0))
    assert (curve.half_survival_bytes, curve.sampled) == (None, None)
    assert "even without pollution" in curve.low_confidence_reason


def test_repeats_that_lost_the_core_do_not_move_the_point():
    protocol = one_blob()
    readings = simulated_readings(protocol, L2, lambda _, size: logistic(size / L2, 0.55, 0.15))
    sweep, rng = plan(protocol, L2)[0][0], np.random.default_rng(0)
    for columns in readings[sweep].values():
        columns["chase_ns"][rng.choice(protocol.repeats, 3, replace=False)] += 4_000_000
    curve = analyse(sweep, readings[sweep], protocol)
    assert curve.half_survival_bytes / L2 == pytest.approx(0.55, abs=0.015)
    assert not curve.low_confidence


def test_references_that_overlap_give_no_curve():
    protocol = one_blob()
    readings = simulated_readings(protocol, L2, lambda _, size: logistic(size / L2, 0.5, 0.1))
    sweep = plan(protocol, L2)[0][0]
    readings[sweep]["hit"]["chase_ns"][::3] *= 3
    curve = analyse(sweep, readings[sweep], protocol)
    assert (curve.sampled, curve.noise) == (None, "the hit and miss references overlap")


def test_noise_makes_the_campaign_inconclusive_and_scores_nothing():
    document = simulated_measurement(one_blob(repeats=9), "Simulated", [0.5], noise=0.3)
    assert "too noisy to measure" in parse_measurement(document).inconclusive
    assert all(curve["low_confidence"] for curve in document["curves"])


def test_a_blob_that_decays_while_idle_makes_the_campaign_inconclusive():
    protocol = one_blob()
    readings = simulated_readings(protocol, L2, lambda _, size: logistic(size / L2, 0.5, 0.2))
    document = assemble(protocol, {"name": "Simulated", "l2_bytes": L2}, readings)
    assert "something else is using the cache" in document["inconclusive"]
    assert document["curves"][0]["low_confidence"]


@pytest.mark.parametrize(
    ("counted", "verdict"),
    [
        (lambda share: 0.9 * logistic(share, 0.5, 0.1), "agrees"),
        (lambda share: logistic(share, 0.7, 0.1), "disagrees"),
        (lambda share: 0.3 * logistic(share, 0.5, 0.1), "inconclusive"),
    ],
)
def test_byte_true_rule(counted, verdict):
    protocol = one_blob("cuda", kind="byte-true")

    def timed(sweep, size):
        return 1 if sweep.arm == "delay-only" else logistic(size / L2, 0.5, 0.1)

    readings = simulated_readings(protocol, L2, timed)
    sweep = plan(protocol, L2)[0][0]
    for size in sweep.pollution_bytes:
        fetched = round(sweep.blob_bytes * (1 - counted(size / L2)))
        readings[sweep][size]["dram_read_bytes"] = np.full(protocol.repeats, fetched)
    device = {"name": "Simulated", "l2_bytes": L2, "compute_capability": "8.9"}
    measurement = parse_measurement(assemble(protocol, device, readings))
    assert measurement.byte_true_verdict == verdict
