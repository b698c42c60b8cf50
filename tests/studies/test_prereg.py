"""The steps of one test, called as the rules call them."""

import json
from itertools import count

import pytest

from cachecliff import CachecliffError, InputError
from cachecliff.probe import Protocol
from cachecliff.probe.measurement import write_measurement
from cachecliff.receipts import ledger, seal, store
from cachecliff.receipts.layout import Run
from cachecliff.receipts.rule import Observation, judge
from cachecliff.report.residency.findings import finding_of
from cachecliff.runner.home import HOME
from cachecliff.studies.residency import campaigns, prediction, prereg, training
from probe.simulated import simulated_measurement

LAWS = ["ratio-published", "ratio", "bytes", "capacity", "effective-capacity"]
L40S = {"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": 96 * 2**20, "arms": ["unprotected"]}
REPLAY = L40S | {"l2_bytes": 96_000_000, "blobs": [0.2625, 0.5, 1], "low_confidence": [0.2625]}
REPORTED = HOME / "resources" / "reported" / "l40s.csv"


class Steps:
    def __init__(self, root, name="local"):
        self.run, self.root, self.numbers = Run(root, name), root, count()
        self.anchors = root / "anchors.csv"
        self.anchors.write_bytes((HOME / "resources" / "anchors.csv").read_bytes())
        self.seal, self.measurement = root / "seal.json", root / "measurement.json"

    def make_seal(self, protocol, measurements=(), anchors=True):
        fit, proposed = self.root / "fit.json", self.root / "prediction.json"
        training.fit_training(anchors=[self.anchors] * anchors, measurements=list(measurements), fit=fit)
        prediction.predict(
            fit=fit,
            published_laws=HOME / "resources" / "reported" / "laws.yaml",
            test="t",
            protocol=Protocol.from_json(protocol).to_json(),
            laws=LAWS,
            band_share=0.1,
            prediction=proposed,
        )
        prereg.seal_prediction(run=self.run, prediction=proposed, timestamp_url=None, seal=self.seal)
        return json.loads(self.seal.read_text())

    def simulate(self, protocol, halves, name="NVIDIA L40S", sealed=True, **options):
        digest = ledger.select(ledger.read(self.run), "seal")[-1]["seal"] if sealed else None
        path = self.root / f"probe-{next(self.numbers)}.json"
        write_measurement(
            path, simulated_measurement(Protocol.from_json(protocol), name, halves, seal=digest, **options)
        )
        return path

    def hold_out(self, imported=(), reported=()):
        campaigns.measure_held_out(
            run=self.run,
            seal=self.seal,
            imported=list(imported),
            reported=list(reported),
            test="t",
            job={},
            measurement=self.measurement,
        )
        verdict = self.root / "verdict.json"
        prereg.give_verdict(run=self.run, seal=self.seal, measurement=self.measurement, verdict=verdict)
        return json.loads(verdict.read_text())

    def move_an_anchor(self):
        self.anchors.write_text(self.anchors.read_text().replace("0.25,0.5", "0.25,0.75"))

    def kinds(self):
        return [entry["kind"] for entry in ledger.read(self.run)]


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)


@pytest.mark.parametrize(
    ("intervals", "outcome"),
    [
        ([(45, 55)], "consistent"),
        ([(60, 80)], "consistent"),
        ([(61, 62)], "falsified"),
        ([(10, 39)], "falsified"),
        ([(39, 61)], "inconclusive"),
        ([(55, None)], "inconclusive"),
        ([(70, None)], "falsified"),
        ([(30, 70), (0, 1)], "falsified"),
        ([], "inconclusive"),
    ],
)
def test_the_rule(intervals, outcome):
    observed = [Observation(1, low, low, high, True) for low, high in intervals]
    unscored = Observation(1, 999, 998, 1000, False)
    assert judge([50] * 3, 10, [*observed, unscored]) == outcome


def test_the_replay_gives_the_publications_error(steps):
    steps.make_seal(REPLAY)
    verdict = steps.hold_out(reported=[REPORTED])
    errors_mb = {law["law"]: round(law["rmse_bytes"] / 1e6, 2) for law in verdict["laws"]}
    assert (errors_mb["ratio-published"], errors_mb["capacity"]) == (35.50, 9.20)
    assert verdict["outcomes"] == dict.fromkeys(LAWS, "falsified") | {"capacity": "consistent"}
    assert verdict["replay"] and not verdict["exploratory"]
    assert [law["evidence"] for law in verdict["laws"][:2]] == ["reported", "reconstructed"]
    assert steps.hold_out(reported=[REPORTED]) == verdict
    assert steps.kinds() == ["seal", "attempt", "measurement", "verdict"]


@pytest.mark.parametrize(
    ("halves", "true_law", "false_law"),
    [([0.31] * 3, "ratio", "capacity"), ([0.75, 0.5, 0.06], "capacity", "ratio")],
)
def test_a_true_law_is_accepted_and_a_false_one_rejected(steps, halves, true_law, false_law):
    steps.make_seal(L40S)
    verdict = steps.hold_out(imported=[steps.simulate(L40S, halves)])
    assert (verdict["outcomes"][true_law], verdict["outcomes"][false_law]) == ("consistent", "falsified")
    assert {law["evidence"] for law in verdict["laws"]} == {"synthetic"}


@pytest.mark.parametrize("damage", ["copy edited", "object edited", "object removed", "ledger emptied"])
@pytest.mark.parametrize("reported", [[REPORTED], []], ids=["reported", "live"])
def test_the_held_out_step_refuses_without_a_valid_seal(steps, damage, reported):
    steps.make_seal(REPLAY)
    stored = store.path_of(steps.run, ledger.read(steps.run)[0]["seal"])
    edited = stored.read_text().replace('"band_share": 0.1', '"band_share": 0.5')
    {
        "copy edited": lambda: steps.seal.write_text(edited),
        "object edited": lambda: stored.write_text(edited),
        "object removed": stored.unlink,
        "ledger emptied": (steps.run.ledger / "000001.json").unlink,
    }[damage]()
    with pytest.raises(CachecliffError, match=r"cannot start|stored object"):
        steps.hold_out(reported=reported)
    assert "attempt" not in steps.kinds()
    assert not steps.measurement.exists()


def test_before_an_attempt_a_prediction_may_change(steps):
    first = steps.make_seal(REPLAY)
    steps.move_an_anchor()
    assert steps.make_seal(REPLAY) != first
    assert not steps.hold_out(reported=[REPORTED])["exploratory"]


def test_an_amendment_keeps_the_first_verdict_and_allows_one_change(steps):
    steps.make_seal(REPLAY)
    first = steps.hold_out(reported=[REPORTED])
    steps.move_an_anchor()
    with pytest.raises(CachecliffError, match="cachecliff amend t"):
        steps.make_seal(REPLAY)
    seal.amend(steps.run, "t", "a better anchor")
    steps.make_seal(REPLAY)
    second = steps.hold_out(reported=[REPORTED])
    assert second["exploratory"]
    assert second["amendments"] == ["a better anchor"]
    assert [(v["seal"], v["exploratory"]) for v in second["other_verdicts"]] == [(first["seal"], False)]
    assert steps.kinds().count("measurement") == 1
    with pytest.raises(CachecliffError, match="protocol"):
        steps.make_seal(REPLAY | {"repeats": 40})


def test_held_out_data_cannot_be_swapped(steps):
    steps.make_seal(L40S)
    steps.hold_out(imported=[steps.simulate(L40S, [0.7, 0.5, 0.1])])
    with pytest.raises(CachecliffError, match="cannot be swapped"):
        steps.hold_out(imported=[steps.simulate(L40S, [0.3] * 3)])


def test_an_import_must_name_the_seal(steps):
    steps.make_seal(L40S)
    with pytest.raises(InputError, match="not measured under the seal"):
        steps.hold_out(imported=[steps.simulate(L40S, [0.3] * 3, sealed=False)])


def test_held_out_data_cannot_train(steps):
    steps.make_seal(L40S)
    with pytest.raises(InputError, match="cannot train"):
        campaigns.measure_training(
            run=steps.run,
            imported=[steps.simulate(L40S, [0.3] * 3)],
            campaign="c",
            protocol=Protocol.from_json(L40S).to_json(),
            job={},
            measurement=steps.measurement,
        )


def test_a_training_file_must_hold_the_campaigns_blobs_and_no_others(steps):
    with pytest.raises(InputError, match=r"measured the blobs \[0.26, 0.5\], but campaign 'c' has \[0.5\]"):
        campaigns.measure_training(
            run=steps.run,
            imported=[steps.simulate({"blobs": [0.26, 0.5]}, [0.6] * 2, "Some CPU", sealed=False)],
            campaign="c",
            protocol=Protocol.from_json({"blobs": [0.5]}).to_json(),
            job={},
            measurement=steps.measurement,
        )


def test_a_blob_that_never_crosses_leaves_no_rmse(steps):
    steps.make_seal(L40S)
    verdict = steps.hold_out(imported=[steps.simulate(L40S, [0.31, 0.31, 50])])
    assert verdict["observations"][2]["half_survival_bytes"] is None
    assert {law["rmse_bytes"] for law in verdict["laws"]} == {None}


@pytest.mark.parametrize(("half", "words"), [(55, "laws: ratio."), (62, "laws: ratio (narrowly).")])
def test_a_narrow_pass_is_called_one(steps, half, words):
    steps.make_seal(REPLAY)
    law = {"law": "ratio", "outcome": "consistent", "predicted_bytes": [50], "evidence": "measured"}
    seen = {"half_survival_bytes": half, "scored": True}
    verdict = steps.hold_out(reported=[REPORTED]) | {"laws": [law], "observations": [seen], "band_bytes": 10}
    assert words in finding_of(verdict)["text"]


def test_synthetic_data_cannot_be_published(tmp_path):
    steps = Steps(tmp_path, "published")
    steps.make_seal(L40S)
    with pytest.raises(CachecliffError, match="synthetic"):
        steps.hold_out(imported=[steps.simulate(L40S, [0.3] * 3)])
    assert steps.kinds() == ["seal"]


def test_the_sealed_cpu_is_the_trained_one(steps):
    trained = steps.simulate({"blobs": [0.5]}, [0.6], "Some CPU", sealed=False, l2_bytes=2**19)
    sealed = steps.make_seal({"blobs": [0.25, 1]}, [trained], anchors=False)
    assert (sealed["protocol"]["model"], sealed["protocol"]["l2_bytes"]) == ("Some CPU", 2**19)
    assert sealed["predictions"]["effective-capacity"] == pytest.approx(
        [0.85 * 2**19, 0.1 * 2**19], abs=0.02 * 2**19
    )


def test_a_noisy_training_machine_is_inconclusive_and_seals_nothing(steps):
    trained = steps.simulate({"blobs": [0.5]}, [0.6], "Some CPU", sealed=False, noise=3)
    steps.make_seal({"blobs": [1]}, [trained], anchors=False)
    assert "training campaign" in steps.hold_out()["inconclusive"]
    assert steps.kinds() == []
