import json
import shutil

from cachecliff.files import read_json, sha256_file
from cachecliff.receipts import store
from cachecliff.runner.home import HOME
from cachecliff.runner.step import Call, run_step
from receipts.small_study import Forgery

ANCHORS, TRAINED = "residency/fits/anchors.json", "residency/fits/training.json"


def test_every_step_of_the_study_gives_the_same_bytes_again(study, verify):
    done = verify(study.root, "--recompute")
    assert (done.failed, done.status["raw-data"], done.status["recompute"]) == ({}, "passed", "passed")
    steps = read_json(study.root / "receipts/local/manifest.json")["predicate"]["steps"]
    pure = sum(len(step["outputs"]) for step in steps if not step["stateful"])
    assert f"Files identical: {pure};" in done.out


def test_numbers_that_do_not_follow_from_their_inputs(forgery, verify):
    for name, factor in ((ANCHORS, 1.01), (TRAINED, 1.00001)):
        fitted = forgery.result(name)
        fitted["fit"]["k"] *= factor
        forgery.replace(name, fitted)
    # Calling a step stateful does not get it let off.
    forgery.step(ANCHORS)["stateful"] = True
    forgery.issue()
    assert verify(forgery.run.root).code == 0
    done = verify(forgery.run.root, "--recompute")
    assert (
        done.failed["recompute"]
        == f"results/local/{ANCHORS}: different from what training:fit_training gives now."
    )
    assert f"{TRAINED}: within tolerance" in done.notes["recompute"]


def test_a_summary_that_does_not_follow_from_its_raw_data(small, verify):
    forgery, name = Forgery(small.run), "residency/tests/cpu/measurement.json"
    measured = forgery.result(name)
    measured["curves"][0]["cells"][4]["chase_ns"] = measured["curves"][0]["cells"][0]["chase_ns"]
    forgery.replace(name, data := json.dumps(measured).encode())
    digest, entry = forgery.put(data), forgery.entry("verdict", "cpu")
    entry["measurement"] = forgery.entry("measurement", "cpu")["measurement"] = digest
    entry["verdict"] = forgery.put(store.get_json(small.run, entry["verdict"]) | {"measurement": digest})
    verdict = name.replace("measurement", "verdict")
    forgery.replace(verdict, forgery.result(verdict) | {"measurement": digest})

    small.reported.write_text(small.reported.read_text().replace("80", "81"))
    forgery.step(name.replace("cpu", "replay"))["inputs"][-1]["sha256"] = forgery.put(
        small.reported.read_bytes()
    )
    forgery.issue()
    failed = verify(small.run.root, "--recompute").failed
    assert list(failed) == ["raw-data"]
    assert "the measurement of 'cpu'" in failed["raw-data"] and "cells" in failed["raw-data"]
    assert "its figures are not those of resources/reported/l40s.csv" in failed["raw-data"]


def add_step(forgery, name, function, parameters, inputs, output):
    """A step that wrote nothing of note, with its inputs as (argument, name, bytes)."""
    (forgery.run.results / name).write_text("{}")
    digest = sha256_file(forgery.run.results / name)
    forgery.statement["subject"].append({"name": f"results/local/{name}", "digest": {"sha256": digest}})
    forgery.predicate["steps"].append(
        forgery.step(ANCHORS)
        | {
            "function": function,
            "parameters": parameters,
            "lists": ["files", "logs"] if function == "tiers:size_scenario" else [],
            "inputs": [
                {"argument": a, "name": n, "sha256": forgery.put(b), "origin": "outside"}
                for a, n, b in inputs
            ],
            "outputs": [{"argument": output, "name": name, "sha256": digest, "mark": "exact"}],
        }
    )


def test_a_manifest_cannot_reach_outside_the_scratch_folder(forgery, verify, tmp_path):
    outside = tmp_path / "outside.json"
    outside.write_text("the auditor's own words")
    add_step(forgery, "unknown.json", "starter:copy", {}, [], "path")
    add_step(forgery, "ledger.json", "prereg:give_verdict", {}, [], "verdict")
    add_step(forgery, "file.json", "overview:gather_claims", {"summaries": ["x"]}, [], "claims")
    add_step(
        forgery, "path.json", "tiers:size_scenario", {"keys": {"gpu": f"../../..{outside}"}}, [], "sizing"
    )
    add_step(forgery, "hub.json", "headroom:replay_trace", {"settings": {"tokenizer": "a/b"}}, [], "counts")
    scenario = (HOME / "resources/scenarios/chat.yaml").read_text().splitlines()
    pointed = "\n".join(f"model: {outside}" if line.startswith("model:") else line for line in scenario)
    calibration = (HOME / "workflow/src/cachecliff/hardware/presets/calibration.json").read_bytes()
    inputs = [("files", "scenario.yaml", pointed.encode()), ("calibration", "calibration.json", calibration)]
    parameters = {"name": "x", "has_file": True, "keys": {}, "read": {}, "source": None}
    add_step(forgery, "pointed.json", "tiers:size_scenario", parameters, inputs, "sizing")
    forgery.issue()

    done = verify(forgery.run.root, "--recompute")
    for cause in (
        "'starter:copy' is no step",
        "only copies from the ledger",
        "mixes up files and parameters",
    ):
        assert cause in done.failed["recompute"]
    for cause in ("points outside the study", "needs the tokenizer 'a/b'", f"it needs {outside}"):
        assert cause in done.notes["recompute"]
    assert outside.read_text() == "the auditor's own words"


def test_a_trace_is_found_by_digest_or_nothing_is_established(small, verify, tmp_path, monkeypatch):
    (mirror := tmp_path / "mirror").mkdir()
    log = shutil.copy(HOME / "tests/cases/exact-repeat.jsonl", tmp_path / "private.jsonl")
    # The title only looks like a path.
    settings = {"block_tokens": 16, "title": "/v1/chat/completions"}
    call = Call("headroom:replay_trace", {"name": "x", "settings": settings, "gpu_tokens": 1024}, "exact")
    inputs = {"logs": [str(log)], "publication": str(HOME / "resources/reported/headroom.yaml")}
    run_step(small.run, call, inputs, {"counts": str(small.run.staged.results / "counts.json")})
    small.publish()
    assert sha256_file(log) not in store.digests(small.run)

    monkeypatch.setenv("CACHECLIFF_MIRROR", str(mirror))
    (mirror / "private.jsonl").write_text("another file of that name")
    done = verify(small.run.root, "--recompute")
    assert (done.code, "the log private.jsonl" in done.notes["recompute"]) == (0, True)
    log.rename(mirror / "renamed")
    assert verify(small.run.root, "--recompute").status["recompute"] == "passed"


def test_a_damaged_run_is_not_rerun(small, verify):
    small.anchors.write_text("changed")
    assert verify(small.run.root, "--recompute").status["recompute"] == "not established"
