"""Devices in the config, the import of a `probe --all` folder, and what the report then says."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from cachecliff import CachecliffError, InputError
from cachecliff.cliff.verdict import set_aside
from cachecliff.documents import read_yaml
from cachecliff.files import json_bytes, read_json, sha256_file
from cachecliff.probe.batch import Failure
from cachecliff.probe.experiments.step_times import cases
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import write_measurement
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import AttemptEntry
from cachecliff.receipts.seal import amend
from cachecliff.records import encode
from cachecliff.report.page import render
from cachecliff.report.residency.experiments import QUESTIONS
from cachecliff.runner.home import HOME
from cachecliff.studies.config import load_config
from cachecliff.studies.residency import campaigns, claims, prediction, steps
from cachecliff.studies.residency.design import Design
from cachecliff.studies.residency.folders import collect
from probe.simulated import simulated_measurement, simulated_step_times
from small_configs import only

LAWS = HOME / "resources/reported/laws.yaml"
GRID = {"blobs": [0.5], "levels": [step / 10 for step in range(12)], "repeats": 7}
STEPS = {"models": ["llama-3.1-8b"], "prefills": [[32, 0], [128, 0], [512, 0]], "decodes": [[1, 1024]]}
CARD = {
    "model": "NVIDIA L4",
    "l2_bytes": 2**22,
    "steps_of": "l4",
    "experiments": {"survival": GRID | {"arms": ["unprotected"]}, "step-times": STEPS, "byte-true": {}},
}
FROZEN = [
    {"kind": "prefill", "model": "llama-3.1-8b", "new_tokens": n, "cached_tokens": 0, "ms": n}
    for n, _ in STEPS["prefills"]
]


def plan_of(root, overrides):
    return Design(load_config(root, overrides)["residency"])


class Study:
    """The residency steps in the order of the rules, in this process. It draws nothing."""

    def __init__(self, root):
        self.run, self.root, self.results = StudyRun(root, "local"), root, root / "results" / "local"
        self.fit, self.frozen = self.file("fits/anchors"), root / "frozen.json"
        frozen = {"format": "cachecliff.step-time-predictions", "version": 1, "gpus": {"l4": FROZEN}}
        self.frozen.write_bytes(json_bytes(frozen))

    def file(self, name):
        (path := self.results / f"residency/{name}.json").parent.mkdir(parents=True, exist_ok=True)
        return path

    def each(self, part, tests):
        return [self.file(f"tests/{test}/{part}") for test in tests]

    def make(self, **residency):
        plan = plan_of(self.root, only("l40s-reported", residency={"devices": {"l4": CARD}} | residency))
        plan.collected, failures = collect(self.run, plan.config.measured, plan.tests)
        aside = set_aside(
            ledger.read(self.run), plan.attempted, lambda digest: store.get_json(self.run, digest)
        )
        shutil.rmtree(self.results / "residency/tests", ignore_errors=True)
        tests, predictions, seals = (
            plan.tests,
            self.each("prediction", plan.tests),
            self.each("seal", plan.tests),
        )
        prediction.predict_each(
            fit=self.fit,
            published_laws=LAWS,
            frozen_steps=[self.frozen],
            tests=list(map(plan.design, tests)),
            predictions=predictions,
        )
        campaigns.seal_each(
            run=self.run, predictions=predictions, timestamp_url=None, failures=failures, seals=seals
        )
        for test in plan.attempted:
            files = {part: self.file(f"tests/{test}/{part}") for part in ("seal", "measurement")}
            campaigns.measure_held_out(
                run=self.run,
                imported=list(map(Path, plan.files_of(test))),
                reported=[HOME / name for name in plan.reported(plan.held_out(test))],
                test=test,
                job={},
                go_on=True,
                **files,
            )
            campaigns.give_verdict(run=self.run, verdict=self.file(f"tests/{test}/verdict"), **files)
        claims.summarise(
            published=HOME / "resources/reported/residency.yaml",
            fit=self.fit,
            analysis=self.file("replay"),
            mechanisms=self.file("mechanisms"),
            seals=seals,
            verdicts=self.each("verdict", plan.attempted),
            measurements=self.each("measurement", plan.probed(True) + plan.probed(False)),
            set_aside=[store.path_of(self.run, digest) for digest in aside],
            set_aside_evidence=list(aside.values()),
            replay=plan.config.replay,
            summary=self.file("summary"),
        )
        return read_json(self.file("summary"))

    def page(self):
        files = {path.relative_to(self.results).as_posix(): path for path in self.results.rglob("*.json")}
        return render(
            "study_residency.html.j2",
            results={name: read_json(path) for name, path in files.items()},
            digests={name: sha256_file(path) for name, path in files.items()},
            questions=QUESTIONS,
            on_gpu=False,
            svg={"residency/anchor-fit": b"", "residency/half-survival": b""},
        ).decode()

    def probe_all(self, step_factor=1.0):
        """The folder of a GPU that has no profiler. Returns it, with its files under names of the user's own."""
        (folder := self.root / "gpu" / "failed").mkdir(parents=True)
        digest = {kind: sha256_file(self.file(f"tests/l4-{kind}/seal")) for kind in CARD["experiments"]}
        protocol = {
            kind: parse_protocol(store.get_json(self.run, seal)["protocol"]) for kind, seal in digest.items()
        }
        made = simulated_measurement(protocol["survival"], "NVIDIA L4", [0.75], seal=digest["survival"])
        write_measurement(folder.parent / "one.json", made)
        made = simulated_step_times(
            protocol["step-times"],
            "NVIDIA L4",
            [step_factor * (case.new_tokens or 1) for case in cases(protocol["step-times"])],
            seal=digest["step-times"],
        )
        write_measurement(folder.parent / "two.json", made)
        failure = Failure("l4-byte-true", digest["byte-true"], "2026-01-01T00:00:00+00:00", "no /opt/ncu")
        (folder / "1.json").write_bytes(json_bytes(encode(failure)))
        return folder.parent


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("residency"))
    prediction.fit_training(anchors=[HOME / "resources/anchors.csv"], measurements=[], fit=study.fit)
    reported = HOME / "results/published/residency/tests/l40s-reported"
    pictures = [study.root / name for name in ("svg", "png", "csv")]
    steps.post_hoc(
        fit=study.fit,
        seal=reported / "seal.json",
        measurement=reported / "measurement.json",
        published_laws=LAWS,
        analysis=study.file("replay"),
        mechanisms=study.file("mechanisms"),
        fit_figure=pictures,
        laws_figure=pictures,
    )
    study.make()
    return study.root


@pytest.fixture
def study(sealed, tmp_path):
    return Study(shutil.copytree(sealed, tmp_path / "study"))


def states(summary):
    return {row["test"]: row["state"] for row in summary["experiments"]}


def said(summary):
    return " ".join(finding["text"] for finding in summary["findings"])


def test_the_whole_read_forms_on_the_four_published_gpus(study):
    found = read_json(study.file("mechanisms"))
    copied = {
        point["device"]: round(point["predicted"]["lru-copied-reads-whole"], 2) for point in found["trained"]
    }
    assert copied == {"A100-80": 0.25, "H100": 0.33, "H200": 0.39}
    assert [point["miss"].get("lru-whole") for point in found["held_out"]] == [None, 0, pytest.approx(8 / 96)]
    assert "0.003 outside" in study.page()


def test_a_waiting_experiment_shows_the_command_that_runs_its_seal(study):
    commands = re.findall(r"cachecliff probe --all (\S+\.json) -o", study.page())
    assert [read_json(study.root / path)["test"] for path in commands] == [
        "l4-survival",
        "l4-step-times",
        "l4-byte-true",
    ]


@pytest.mark.parametrize(("step_factor", "outcome"), [(1.05, "agrees"), (2, "disagrees")])
def test_a_folder_imports_once_with_its_failures(study, step_factor, outcome):
    folder = study.probe_all(step_factor)
    summary = study.make(measured=str(folder))
    assert states(summary) == {
        "l40s-reported": "reported",
        "l4-survival": "synthetic",
        "l4-step-times": "synthetic",
        "l4-byte-true": "sealed and waiting",
    }
    assert read_json(study.file("tests/l4-step-times/verdict"))["judgements"]["prefill"] == outcome
    assert "evicts its least recently used line passed." in said(summary)
    assert summary["advice"]["l4-survival"][0] in study.page()
    entries = ledger.read(study.run)
    (failed,) = ledger.select(entries, AttemptEntry, state="failed")
    assert (failed.subject, "/opt" in failed.reason) == ("l4-byte-true", False)
    assert study.make(measured=[str(folder)]) == summary
    assert ledger.read(study.run) == entries


def test_step_times_are_drawn_against_their_sealed_predictions(study):
    study.make(measured=str(study.probe_all(2)))
    files = {part: study.file(f"tests/l4-step-times/{part}") for part in ("seal", "measurement")}
    steps.draw_experiment(
        **files, result_figure=[study.root / f"steps.{kind}" for kind in ("svg", "png", "csv")]
    )
    rows = csv.DictReader((study.root / "steps.csv").read_text().splitlines())
    assert [(row["ms"], row["timed_ms"]) for row in rows] == [("32", "64"), ("128", "256"), ("512", "1024")]


def test_a_folder_that_does_not_fit_the_config_is_refused(study):
    folder = study.probe_all()
    with pytest.raises(InputError, match="the test 'l4-survival', which this config does not have"):
        study.make(measured=str(folder), devices={})
    with pytest.raises(InputError, match="holds nothing of `cachecliff probe --all`"):
        study.make(measured=str(study.results))
    with pytest.raises(InputError, match="no such file"):
        study.make(measured="mistyped")
    again = shutil.copytree(folder, study.root / "again")
    write_measurement(again / "two.json", read_json(again / "two.json") | {"inconclusive": "noise"})
    with pytest.raises(InputError, match="both of the test 'l4-step-times'"):
        study.make(measured=[str(folder), str(again)])


def test_later_frozen_figures_cannot_replace_those_that_were_judged(study):
    folder = study.probe_all()
    study.make(measured=str(folder))
    study.frozen.write_text(study.frozen.read_text().replace('"ms": 32', '"ms": 33'))
    with pytest.raises(CachecliffError, match="these differ: step_times"):
        study.make(measured=str(folder))


def test_the_first_verdict_stays_in_the_report_when_its_test_is_renamed(study):
    first = read_json(study.file("tests/l40s-reported/verdict"))
    test = read_yaml(HOME / "config/config.yaml")["residency"]["tests"]["l40s-reported"] | {"band": 0.5}
    summary = study.make(replay="again", tests={"l40s-reported": None, "again": test})
    assert [(one["seal"], one["outcomes"]) for one in summary["earlier"]] == [
        (first["seal"], first["outcomes"])
    ]
    assert "exploratory, because its data had already been seen as l40s-reported" in said(summary)
    assert "An earlier pre-registered verdict of the test l40s-reported still stands" in said(summary)
    assert {claim["id"]: claim for claim in summary["claims"]}["residency.ratio_verdict"]["note"].startswith(
        "Exploratory"
    )


def test_a_verdict_stays_in_the_report_when_its_folder_is_no_longer_named(study):
    study.make(measured=str(study.probe_all()))
    amend(study.run, "l4-survival", "second thoughts")
    summary = study.make()
    assert [one["test"] for one in summary["earlier"]] == ["l4-survival", "l4-step-times"]
    assert states(summary)["l4-survival"] == "judged earlier" and not re.search(
        r"[23] experiments", *summary["not_run"]
    )
    assert summary["earlier"][0]["seal"][:16] in study.page()


def test_a_device_s_failed_job_is_a_finding_and_the_run_goes_on(study, monkeypatch):
    def fail(run, request, job):
        with ledger.writing(run) as book:
            details = {
                "subject": request.subject,
                "seal": request.seal,
                "request": request.digest,
                "attempt": 1,
            }
            book.add(AttemptEntry(state="started", **details))
            book.add(AttemptEntry(state="failed", reason="the job ran out of time", **details))
        raise CachecliffError("failed")

    monkeypatch.setattr(campaigns, "measure_once", fail)
    summary = study.make(devices={"l4": CARD | {"measure": "byte-true"}})
    assert states(summary)["l4-byte-true"] == "failed"
    assert "out of time). To measure again, run `cachecliff retry l4-byte-true" in summary["not_run"][0]
    assert "the job ran out of time" in study.page()


def test_one_config_runs_everything_that_is_sealed_for_a_device(tmp_path):
    plan = plan_of(tmp_path, read_yaml(HOME / "config/h100.yaml"))
    on_gpu = [test for test, campaign in plan.live.items() if plan.needs_gpu(campaign)]
    assert on_gpu == [test for test in plan.tests if test.startswith("h100-")] and len(on_gpu) >= 4
    assert {plan.job(test)["gpu_type"] for test in on_gpu} == {"h100"}
    plan = plan_of(tmp_path, {"residency": {"devices": {"l40s": {"measure": ["set-conflict", "pollution"]}}}})
    assert [test for test, campaign in plan.live.items() if plan.needs_gpu(campaign)] == [
        "set-conflict",
        "l40s-pollution",
    ]


def test_a_new_device_gets_every_l2_experiment_unless_it_lists_some(tmp_path):
    def sealed_for(**keys):
        plan = plan_of(
            tmp_path, {"residency": {"devices": {"l4": {"model": "L4", "l2_bytes": 2**22, **keys}}}}
        )
        return [test.removeprefix("l4-") for test in plan.sealed_ahead if test.startswith("l4-")]

    assert sealed_for() == ["survival", "pollution", "set-conflict", "byte-true"]
    assert sealed_for(experiments=["pollution"]) == ["pollution"]


def test_an_id_of_the_user_s_own_is_not_taken_over(tmp_path):
    own = {"h100-survival": {"role": "training", "protocol": {"device": "cuda"}}}
    plan = plan_of(tmp_path, {"residency": {"campaigns": own}})
    assert "h100-survival" in plan.training_campaigns and "h100-survival" not in plan.tests


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ({"measure": ["survivl"]}, "Did you mean 'survival'"),
        ({"experiments": {"polution": {}}}, "Did you mean 'pollution'"),
        ({"experiments": {"pollution": {"blob": [1]}}}, "h100-pollution: unknown protocol key 'blob'"),
        ({"model": None}, "model: this key is missing"),
    ],
)
def test_a_bad_device_is_named(tmp_path, device, cause):
    with pytest.raises(InputError, match=cause):
        plan_of(tmp_path, {"residency": {"devices": {"h100": device}}})
