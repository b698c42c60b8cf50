"""The steps of one test, called as the rules call them."""

import json
from itertools import count

import pytest

from cachecliff import CachecliffError, InputError
from cachecliff.cliff.rule import ObservedHalf, judge
from cachecliff.cliff.verdict import ShownVerdict
from cachecliff.files import sha256_file
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import write_measurement
from cachecliff.receipts import ledger, seal, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import decode
from cachecliff.report.residency.findings import on_test
from cachecliff.runner.home import HOME
from cachecliff.studies.residency import campaigns, prediction
from probe.simulated import assemble, logistic, simulated_measurement, simulated_readings

LAWS = ["ratio-published", "ratio", "bytes", "capacity", "effective-capacity"]
L40S = {"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": 96 * 2**20, "arms": ["unprotected"]}
AS_REPORTED = L40S | {"l2_bytes": 96_000_000, "blobs": [0.2625, 0.5, 1], "low_confidence": [0.2625]}
SMALL = L40S | {"blobs": [0.5], "levels": [step / 10 for step in range(12)], "repeats": 7}
REPORTED = HOME / "resources" / "reported" / "l40s.csv"


class Steps:
    def __init__(self, root, name="local"):
        self.run, self.root, self.numbers, self.test = StudyRun(root, name), root, count(), "t"
        self.anchors = root / "anchors.csv"
        self.anchors.write_bytes((HOME / "resources" / "anchors.csv").read_bytes())
        self.seal, self.measurement = root / "seal.json", root / "measurement.json"

    def make_seal(self, protocol, measurements=(), anchors=True, laws=LAWS, **options):
        fit, proposed = self.root / "fit.json", self.root / "prediction.json"
        prediction.fit_training(anchors=[self.anchors] * anchors, measurements=list(measurements), fit=fit)
        prediction.predict(
            fit=fit,
            published_laws=HOME / "resources" / "reported" / "laws.yaml",
            test=self.test,
            protocol=parse_protocol(protocol).to_json(),
            laws=laws,
            band_share=0.1,
            prediction=proposed,
            **options,
        )
        campaigns.seal_prediction(run=self.run, prediction=proposed, timestamp_url=None, seal=self.seal)
        return json.loads(self.seal.read_text())

    def simulate(self, protocol, halves, name="NVIDIA L40S", sealed=True, **options):
        digest = sha256_file(self.seal) if sealed else None
        path = self.root / f"probe-{next(self.numbers)}.json"
        write_measurement(
            path, simulated_measurement(parse_protocol(protocol), name, halves, seal=digest, **options)
        )
        return path

    def hold_out(self, imported=(), reported=()):
        campaigns.measure_held_out(
            run=self.run,
            seal=self.seal,
            imported=list(imported),
            reported=list(reported),
            test=self.test,
            job={},
            measurement=self.measurement,
        )
        verdict = self.root / "verdict.json"
        campaigns.give_verdict(run=self.run, seal=self.seal, measurement=self.measurement, verdict=verdict)
        return json.loads(verdict.read_text())

    def move_an_anchor(self):
        self.anchors.write_text(self.anchors.read_text().replace("0.25,0.5", "0.25,0.75"))

    def kinds(self):
        return [entry.kind for entry in ledger.read(self.run)]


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
    observed = [ObservedHalf(1, low, low, high, True) for low, high in intervals]
    unscored = ObservedHalf(1, 999, 998, 1000, False)
    assert judge([50] * 3, 10, [*observed, unscored]) == outcome


def test_the_reported_figures_give_the_publications_error(steps):
    steps.make_seal(AS_REPORTED)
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
    steps.make_seal(AS_REPORTED)
    stored = store.path_of(steps.run, ledger.read(steps.run)[0].seal)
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
    first = steps.make_seal(AS_REPORTED)
    steps.move_an_anchor()
    assert steps.make_seal(AS_REPORTED) != first
    assert not steps.hold_out(reported=[REPORTED])["exploratory"]


def test_an_amendment_keeps_the_first_verdict_and_allows_one_change(steps):
    steps.make_seal(AS_REPORTED)
    first = steps.hold_out(reported=[REPORTED])
    steps.move_an_anchor()
    with pytest.raises(CachecliffError, match="cachecliff amend t"):
        steps.make_seal(AS_REPORTED)
    seal.amend(steps.run, "t", "a better anchor")
    steps.make_seal(AS_REPORTED)
    second = steps.hold_out(reported=[REPORTED])
    assert second["exploratory"]
    assert second["amendments"] == ["a better anchor"]
    assert [(v["seal"], v["exploratory"]) for v in second["other_verdicts"]] == [(first["seal"], False)]
    assert steps.kinds().count("measurement") == 1
    with pytest.raises(CachecliffError, match="protocol"):
        steps.make_seal(AS_REPORTED | {"repeats": 40})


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
            protocol=parse_protocol(L40S).to_json(),
            job={},
            measurement=steps.measurement,
        )


def test_a_training_file_must_hold_the_campaigns_blobs_and_no_others(steps):
    with pytest.raises(InputError, match=r"measured the blobs \[0.26, 0.5\], but campaign 'c' has \[0.5\]"):
        campaigns.measure_training(
            run=steps.run,
            imported=[steps.simulate({"blobs": [0.26, 0.5]}, [0.6] * 2, "Some CPU", sealed=False)],
            campaign="c",
            protocol=parse_protocol({"blobs": [0.5]}).to_json(),
            job={},
            measurement=steps.measurement,
        )


def test_a_blob_that_never_crosses_leaves_no_rmse(steps):
    steps.make_seal(L40S)
    verdict = steps.hold_out(imported=[steps.simulate(L40S, [0.31, 0.31, 50])])
    assert verdict["observations"][2]["half_survival_bytes"] is None
    assert {law["rmse_bytes"] for law in verdict["laws"]} == {None}


def words_of(verdict):
    return on_test(decode(ShownVerdict, verdict, "verdict"), "local").text


@pytest.mark.parametrize(
    ("half_mb", "words"), [(57, "is full passed. "), (60, "is full passed, but only just. ")]
)
def test_a_narrow_pass_is_called_one(steps, half_mb, words):
    steps.make_seal(AS_REPORTED, laws=["capacity", "ratio"])
    (table := steps.root / "table.csv").write_text(REPORTED.read_text().replace("57", str(half_mb)))
    said = words_of(steps.hold_out(reported=[table]))
    assert words in said and said.endswith("a fixed share of the cache failed.") and "not blind" in said


@pytest.mark.parametrize(
    ("edits", "model"),
    [
        ([], "NVIDIA L40S"),
        ([("\n", "\r\n"), (",", ";")], "NVIDIA L40S"),
        ([("80", "81"), ("57", "58"), ("9.4", "9.5")], "NVIDIA L40S"),
        ([("57", "58")], "Another name"),
    ],
    ids=["same file", "saved again", "every figure read off anew", "device renamed"],
)
def test_reported_figures_stay_seen_under_a_new_id(steps, edits, model):
    steps.make_seal(AS_REPORTED)
    assert "first_seen" not in steps.hold_out(reported=[REPORTED])
    steps.move_an_anchor()
    steps.test, text = "renamed", REPORTED.read_text()
    for old, new in edits:
        text = text.replace(old, new)
    (table := steps.root / "table.csv").write_text(text)
    steps.make_seal(AS_REPORTED | {"model": model})
    verdict = steps.hold_out(reported=[table])
    assert (verdict["exploratory"], verdict["first_seen"]) == (True, "t")
    assert "its data had already been seen as t" in words_of(verdict)


@pytest.mark.parametrize(
    ("seed", "exploratory"), [(0, True), (1, False)], ids=["relabelled", "measured anew"]
)
def test_timings_stay_seen_under_a_new_id_and_new_timings_are_blind(steps, seed, exploratory):
    steps.make_seal(SMALL)
    steps.hold_out(imported=[steps.simulate(SMALL, [0.5])])
    steps.move_an_anchor()
    steps.test = "renamed"
    steps.make_seal(SMALL)
    assert steps.hold_out(imported=[steps.simulate(SMALL, [0.5], seed=seed)])["exploratory"] is exploratory


def true_lru(steps, with_summary=True):
    """Half of the sampled lines go at L − b/2, and the whole read falls at L − b."""
    protocol, l2_bytes = parse_protocol(SMALL), SMALL["l2_bytes"]
    readings, whole = (
        simulated_readings(protocol, l2_bytes, lambda sweep, level, half=half: falls(sweep, level, half))
        for half in (0.75, 0.5)
    )
    for sweep, cells in readings.items():
        for step, columns in cells.items():
            columns["whole_ns"] = whole[sweep][step]["whole_ns"]
    made = assemble(
        protocol, {"name": "NVIDIA L40S", "l2_bytes": l2_bytes, "compute_capability": "8.9"}, readings
    )
    for curve in () if with_summary else made["curves"] + made["controls"]:
        del curve["whole_read"]
    write_measurement(path := steps.root / "lru.json", made | {"seal": sha256_file(steps.seal)})
    return path


def falls(sweep, level, half):
    return 1.0 if sweep.arm == "delay-only" else logistic(level / SMALL["l2_bytes"], half, 0.05)


@pytest.mark.parametrize("with_summary", [True, False], ids=["today's file", "the release's file"])
def test_each_law_is_scored_with_its_own_estimator(steps, with_summary):
    laws = ["lru", "capacity", "lru-copied-reads", "lru-copied-reads-whole"]
    sealed = steps.make_seal(SMALL, laws=laws, name_estimators=True)
    assert list(sealed["estimators"].values()) == ["sampled", "whole-read", "sampled", "whole-read"]
    verdict = steps.hold_out(imported=[true_lru(steps, with_summary)])
    assert list(verdict["outcomes"].values()) == ["consistent", "consistent", "falsified", "falsified"]
    assert [law["rmse_bytes"] < 0.02 * SMALL["l2_bytes"] for law in verdict["laws"]] == [
        True,
        True,
        False,
        False,
    ]


def test_a_seal_without_estimators_keeps_its_meaning(steps):
    released = steps.make_seal(SMALL, laws=["lru", "capacity"])
    data = true_lru(steps)
    first = steps.hold_out(imported=[data])
    assert first["outcomes"] == {"lru": "consistent", "capacity": "falsified"}
    assert steps.make_seal(SMALL, laws=["lru", "capacity"], name_estimators=True) == released
    assert steps.hold_out(imported=[data]) == first


def test_estimators_cannot_be_dropped_after_an_attempt(steps):
    steps.make_seal(AS_REPORTED, laws=["lru", "capacity"], name_estimators=True)
    # Reported figures are whole reads, and say nothing of a law about sampled lines.
    assert steps.hold_out(reported=[REPORTED])["outcomes"] == {
        "lru": "inconclusive",
        "capacity": "consistent",
    }
    with pytest.raises(CachecliffError, match="these differ: estimators"):
        steps.make_seal(AS_REPORTED, laws=["lru", "capacity"])


@pytest.mark.parametrize(
    ("factor", "noise", "outcome", "words"),
    [
        (1, 0.02, "same", "Writes evicted a blob as fast as plain reads did."),
        (0.5, 0.02, "harsher", "Writes evicted a blob faster than plain reads did."),
        (0.5, 3, "inconclusive", "run `cachecliff retry t --name local`"),
    ],
)
def test_the_verdict_on_write_pollution(steps, factor, noise, outcome, words):
    protocol = {"kind": "pollution", "device": "cpu", "model": "Some CPU", "l2_bytes": 2**20, "blobs": [0.25]}
    steps.make_seal(protocol, laws=[])
    data = steps.simulate(protocol, [0.85], "Some CPU", arms={"writes": factor}, noise=noise)
    verdict = steps.hold_out(imported=[data])
    assert verdict["judgements"] == {"writes": outcome} and words in words_of(verdict)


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
