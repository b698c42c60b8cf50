"""Forgeries in which every digest has been put right, so that only the story gives them away."""

import json

import pytest

from cachecliff import CachecliffError
from cachecliff.files import read_json, sha256_file
from cachecliff.receipts import ledger, store
from cachecliff.receipts.ledger import AttemptEntry, Request
from cachecliff.receipts.seal import amend
from receipts.small_study import Forgery, SmallStudy

FIT = "residency/fits/training.json"


def of(test, part):
    return f"residency/tests/{test}/{part}.json"


def failures(forgery, verify):
    forgery.issue()
    failed = verify(forgery.run.root).failed
    assert failed.keys() <= {"seals", "copies", "held-out", "verdicts"}
    return failed


def test_a_run_reissued_unchanged_passes(forgery, verify):
    assert failures(forgery, verify) == {}
    done = verify(forgery.run.root)
    assert "later: sealed, and not measured yet" in done.notes["copies"]
    assert (
        "replay: not blind" in done.notes["verdicts"]
        and "cpu: its data is synthetic" in done.notes["verdicts"]
    )


def test_a_seal_swapped_in_the_results(forgery, verify):
    forgery.replace(of("replay", "seal"), forgery.result(of("later", "seal")))
    assert f"{of('replay', 'seal')}: not the ledger's current seal" in failures(forgery, verify)["copies"]


def test_a_seal_swapped_everywhere_but_in_the_data(forgery, verify):
    better = forgery.result(of("cpu", "seal")) | {"rule": {"band_share": 0.5}}
    digest = forgery.put(better)
    for entry in forgery.entries:
        if entry["subject"] == "cpu":
            entry["seal"] = digest
    for part in ("prediction", "seal"):
        forgery.replace(of("cpu", part), better)
    assert "its held-out data names no seal of 'cpu'" in failures(forgery, verify)["seals"]


def test_a_seal_entered_after_its_data(forgery, verify):
    forgery.entries.remove(sealing := forgery.entry("seal", "cpu"))
    forgery.entries.insert(forgery.entries.index(forgery.entry("verdict", "cpu")), sealing)
    assert "names no earlier seal of 'cpu'" in failures(forgery, verify)["seals"]


def test_held_out_data_passed_off_as_needing_no_seal(forgery, verify):
    for kind in ("attempt", "measurement"):
        forgery.entry(kind, "cpu")["seal"] = None
    assert "names no seal, but 'cpu' is a test" in failures(forgery, verify)["seals"]


def test_a_conclusive_measurement_taken_again(forgery, verify):
    forgery.entries += [forgery.entry(kind, "cpu") | {"attempt": 2} for kind in ("attempt", "measurement")]
    assert "repeats a measurement that was conclusive" in failures(forgery, verify)["seals"]


def test_a_measurement_under_another_protocol(forgery, verify):
    measured = forgery.result(of("cpu", "measurement"))
    measured["protocol"]["repeats"] = 5
    forgery.entry("measurement", "cpu")["measurement"] = forgery.put(measured)
    assert "not measured under the sealed protocol" in failures(forgery, verify)["seals"]


@pytest.mark.parametrize("name", [of("cpu", "measurement"), "residency/training/training.json"])
def test_a_copy_of_a_measurement_that_is_not_the_ledgers(forgery, verify, name):
    forgery.replace(name, forgery.result(name) | {"evidence": "measured"})
    assert f"{name}: not the ledger's measurement" in failures(forgery, verify)["copies"]


def test_a_prediction_that_is_not_the_sealed_one(forgery, verify):
    predicted = forgery.result(of("cpu", "prediction"))
    predicted["predictions"]["ratio"][0] += 1
    forgery.replace(of("cpu", "prediction"), predicted)
    assert failures(forgery, verify) == {}
    predicted["predictions"]["ratio"][0] += 10_000
    forgery.replace(of("cpu", "prediction"), predicted)
    assert "differs from the seal in predictions" in failures(forgery, verify)["copies"]


def test_a_held_out_file_fed_to_a_real_fit(small, verify):
    small.fit("anchors", [small.anchors], [small.staged("tests/cpu/measurement")])
    small.seal("later")
    small.seal("cpu")
    for path in small.run.staged.results.glob("residency/tests/replay/*"):
        path.unlink()
    small.publish()
    failed = verify(small.run.root).failed
    assert list(failed) == ["held-out"]
    assert (
        f"{of('cpu', 'measurement')}: held-out data, yet training:fit_training read it" in failed["held-out"]
    )


@pytest.mark.parametrize("source", ["cpu-probe.json", "resources/reported/l40s.csv"])
def test_held_out_data_fed_to_the_fit_under_another_name(forgery, verify, source):
    digest = sha256_file(forgery.run.root / source)
    fed = {"argument": "measurements", "name": "innocent.json", "sha256": digest, "origin": "outside"}
    forgery.step(FIT)["inputs"].append(fed)
    assert "innocent.json: held-out data" in failures(forgery, verify)["held-out"]


def test_held_out_data_stripped_of_its_seal_and_imported_for_training(forgery, verify):
    stripped = json.dumps(forgery.result(of("cpu", "measurement")) | {"seal": None}).encode()
    forgery.entry("measurement", "training")["measurement"] = forgery.put(stripped)
    forgery.replace("residency/training/training.json", stripped)
    assert "training/training.json: held-out data" in failures(forgery, verify)["held-out"]


def test_an_input_of_the_fit_left_out_of_the_record(forgery, verify):
    forgery.step(FIT)["inputs"].clear()
    assert "training digests are not what the fit read" in failures(forgery, verify)["held-out"]


def test_steps_that_feed_each_other(forgery, verify):
    output = forgery.step(of("cpu", "prediction"))["outputs"][0]
    forgery.step(FIT)["inputs"].append(
        {key: output[key] for key in output.keys() - {"mark"}} | {"origin": "result"}
    )
    forgery.issue()
    assert "its own ancestor" in verify(forgery.run.root).failed["steps"]


def reissue_verdict(forgery, test, **changes):
    entry = [e for e in forgery.entries if (e["kind"], e["subject"]) == ("verdict", test)][-1]
    entry["verdict"] = forgery.put(store.get_json(forgery.run, entry["verdict"]) | changes)
    forgery.replace(of(test, "verdict"), forgery.result(of(test, "verdict")) | changes)


def test_a_verdict_that_does_not_follow_from_its_rule(forgery, verify):
    assert forgery.result(of("replay", "verdict"))["outcomes"]["ratio"] == "falsified"
    reissue_verdict(forgery, "replay", outcomes={"ratio": "consistent", "capacity": "consistent"})
    assert (
        "does not follow from its seal and the ledger, in outcomes" in failures(forgery, verify)["verdicts"]
    )


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ('"outcome": "falsified"', '"outcome": "consistent"', "laws"),
        ('"replay": true', '"replay": false', "replay"),
        ('"rmse_bytes": 9', '"rmse_bytes": 1', "laws"),
    ],
)
def test_a_verdict_shown_otherwise_than_the_ledger_has_it(forgery, verify, old, new, part):
    shown = (forgery.run.results / of("replay", "verdict")).read_text()
    forgery.replace(of("replay", "verdict"), shown.replace(old, new).encode())
    assert f"differs from the ledger in {part}" in failures(forgery, verify)["verdicts"]


@pytest.fixture
def amended(small):
    amend(small.run, "replay", "a wider band")
    small.seal("replay", band_share=0.5)
    small.judge("replay")
    small.publish()
    return Forgery(small.run)


def test_an_amended_test_verifies_and_is_listed(amended, cli):
    done = cli("verify", "--dir", amended.run.root, "--name", "local")
    assert done.code == 0
    assert all(text in done.out for text in ("replay: exploratory", "Amendments: 1", "replay: a wider band"))


def test_an_amendment_cannot_be_hidden(amended, verify):
    amended.replace(of("replay", "verdict"), amended.result(of("replay", "verdict")) | {"other_verdicts": []})
    assert "in other_verdicts" in failures(amended, verify)["verdicts"]
    reissue_verdict(amended, "replay", exploratory=False)
    assert "in exploratory" in failures(amended, verify)["verdicts"]
    amended.entries.remove(amended.entry("amendment", "replay"))
    assert "a new seal after an attempt" in failures(amended, verify)["seals"]


@pytest.fixture
def renamed(small):
    small.seal("renamed", band_share=0.5)
    small.judge("renamed")
    small.publish()
    return Forgery(small.run)


def test_a_verdict_on_data_seen_under_another_id_verifies_as_exploratory(renamed, verify):
    done = verify(renamed.run.root)
    assert (done.code, done.status["verdicts"]) == (0, "passed")
    assert (
        "renamed: exploratory. Its held-out data was first sought under the id replay"
        in done.notes["verdicts"]
    )
    reissue_verdict(renamed, "renamed", exploratory=False)
    assert "in exploratory" in failures(renamed, verify)["verdicts"]


def test_such_a_verdict_from_the_release_opens_but_is_not_called_sound_and_the_next_run_marks_it(
    renamed, verify
):
    entry = renamed.entry("verdict", "renamed")
    as_released = [store.get_json(renamed.run, entry["verdict"]), renamed.result(of("renamed", "verdict"))]
    for verdict in as_released:
        verdict["exploratory"] = not verdict.pop("first_seen")
    entry["verdict"] = renamed.put(as_released[0])
    renamed.replace(of("renamed", "verdict"), as_released[1])
    renamed.issue()
    done = verify(renamed.run.root)
    assert (done.code, done.status["verdicts"]) == (0, "not established")
    assert "first seen under 'replay'" in done.notes["verdicts"]

    study = SmallStudy(renamed.run.root)
    study.judge("renamed")
    study.publish()
    assert read_json(study.run.results / of("renamed", "verdict"))["exploratory"]
    assert verify(study.run.root).code == 0


def test_a_measurement_cannot_be_passed_off_as_a_failed_job(forgery, verify):
    failed = {"format": "cachecliff.inconclusive", "version": 1, "test": "cpu", "inconclusive": "no node"}
    for part in ("measurement", "verdict"):
        forgery.replace(of("cpu", part), failed)
    assert "not the ledger's measurement of 'cpu'" in failures(forgery, verify)["copies"]


@pytest.fixture
def trained(tmp_path):
    study = SmallStudy(tmp_path)
    study.train()
    return study


def test_going_back_to_an_older_seal_after_the_data_is_exploratory(trained, verify):
    trained.seal("cpu", band_share=0.5)
    data = trained.simulate("cpu", [0.75, 0.1], trained.seal("cpu"))
    trained.judge("cpu", [data])
    amend(trained.run, "cpu", "the first one fits better")
    trained.seal("cpu", band_share=0.5)
    trained.judge("cpu", [data])
    trained.publish()
    assert "cpu: exploratory" in verify(trained.run.root).notes["verdicts"]


def test_resealing_between_a_measurement_elsewhere_and_its_import_is_exploratory(trained, verify):
    data = trained.simulate("cpu", [0.75, 0.1], trained.seal("cpu"))
    trained.seal("cpu", band_share=0.5)
    trained.judge("cpu", [data])
    trained.publish()
    done = verify(trained.run.root)
    assert (done.code, "cpu: exploratory" in done.notes["verdicts"]) == (0, True)


def test_an_inconclusive_test_verifies(tmp_path, verify):
    study = SmallStudy(tmp_path)
    study.train(noise=3)
    study.seal("cpu")
    study.judge("cpu")
    study.publish()
    assert read_json(study.run.results / of("cpu", "verdict"))["format"] == "cachecliff.inconclusive"
    done = verify(tmp_path)
    assert (done.code, "cpu: nothing was sealed" in done.notes["copies"]) == (0, True)


def test_a_verdict_cannot_be_made_to_vanish_behind_noisy_training(small, forgery, verify):
    hidden = {"format": "cachecliff.inconclusive", "version": 1, "test": "cpu", "inconclusive": "noise"}
    for part in ("prediction", "seal", "measurement", "verdict"):
        forgery.replace(of("cpu", part), hidden)
    assert "hides a seal that was attempted" in failures(forgery, verify)["copies"]
    small.train(noise=3)
    with pytest.raises(CachecliffError, match=r"gives no prediction.*cachecliff amend cpu"):
        small.seal("cpu")


def test_failed_attempts_and_a_retry_of_inconclusive_data_verify_and_are_listed(trained, verify):
    seal = trained.seal("cpu")
    details = {"request": Request("cpu", store.get_json(trained.run, seal)["protocol"]).digest, "seal": seal}
    with ledger.writing(trained.run) as book:
        book.add(AttemptEntry(subject="cpu", attempt=1, state="started", **details))
        book.add(AttemptEntry(subject="cpu", attempt=1, state="failed", reason="cancelled", **details))
    trained.judge("cpu", [trained.simulate("cpu", [0.75, 0.1], seal, noise=3)])
    with ledger.writing(trained.run) as book:
        book.add(AttemptEntry(subject="cpu", attempt=2, state="retry", **details))
    trained.judge("cpu", [trained.simulate("cpu", [0.75, 0.1], seal)])
    trained.publish()
    done = verify(trained.run.root)
    assert done.code == 0
    assert [
        (one["number"], one["state"], one["reason"]) for one in done.report["attempts"] if one["held_out"]
    ] == [
        (1, "failed", "cancelled"),
        (2, "measured", None),
        (3, "measured", None),
    ]


def test_a_verdict_is_given_only_on_the_ledgers_measurement(small):
    given = {"seal": small.staged("tests/cpu/seal"), "measurement": small.simulate("cpu", [0.6, 0.6])}
    with pytest.raises(CachecliffError, match="not the ledger's measurement"):
        small.step("prereg:give_verdict", given, "verdict", "tests/cpu/verdict")


def test_a_result_made_from_an_earlier_version_of_its_input_gets_no_receipt(small):
    small.anchors.write_text(small.anchors.read_text().replace("0.25,0.5", "0.25,0.7"))
    small.fit("anchors", [small.anchors])
    with pytest.raises(CachecliffError, match="that is not this run's"):
        small.publish()
