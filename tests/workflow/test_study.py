"""The default study as a user runs it, and the committed run that it must agree with."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from cachecliff.documents import read_yaml
from cachecliff.evidence import Evidence, Status
from cachecliff.files import read_json
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.runner.closing import compare
from cachecliff.runner.home import HOME
from cachecliff.studies.audit import is_ledger_copy
from cachecliff.studies.residency import recheck
from small_configs import only

PUBLISHED = StudyRun(HOME, "published")


@pytest.fixture
def every_source(real_file):
    for source in read_yaml(HOME / "resources" / "sources.yaml").values():
        real_file(source["files"][0]["mirror_path"])


def claims_of(run):
    return {claim["id"]: claim for claim in read_json(run.results / "claims.json")}


def stamps(root):
    return {
        path: path.stat().st_mtime_ns for part in ("results", "receipts") for path in (root / part).rglob("*")
    }


def test_a_fresh_run_agrees_with_the_published_one(study):
    found = compare(StudyRun(study.root, "local"), PUBLISHED)
    assert found.disagreements == []
    assert found.agreeing_claims >= 19
    assert "Against the published run: agrees" in study.out
    assert study.out.strip().endswith("results/local/report.html")


def test_with_every_source_it_makes_the_published_claims_and_files(study, every_source, with_plans):
    def made(run):
        names = {path.relative_to(run.results).as_posix() for path in run.results.rglob("*")}
        # A test of this machine's own cache has claims only if its measurement was conclusive.
        claims = {
            key: claim for key, claim in claims_of(run).items() if not key.startswith("residency.test.")
        }
        statuses = {(claim["source"], key, claim["status"]) for key, claim in claims.items()}
        return {
            one
            for one in statuses | {(name,) for name in names}
            if with_plans or not one[0].startswith("plans")
        }

    assert made(StudyRun(study.root, "local")) == made(PUBLISHED)


@pytest.mark.parametrize(
    ("claim", "figure", "evidence", "status"),
    [
        ("headroom.mooncake.first_lookup_share", "0.8313", "measured", "reproduced"),
        ("headroom.mooncake.reachable_share", "22.9", "measured", "reproduced"),
        ("headroom.mooncake.headroom", "13.004", "measured", "reproduced"),
        ("headroom.wildchat.headroom", "0.823", "reconstructed", "differs"),
        ("residency.r_squared", "0.885", "reconstructed", "differs"),
        ("residency.ratio_rmse", "35.5", "reported", "arithmetic only"),
        ("residency.capacity_offset", "9.35", "reported", "arithmetic only"),
    ],
)
def test_the_published_headline_claims(claim, figure, evidence, status):
    found = claims_of(PUBLISHED)[claim]
    assert round(found["reproduced"], len(figure.split(".")[1])) == float(figure)
    assert (found["evidence"], found["status"]) == (evidence, status)


def test_with_every_source_only_what_rests_on_the_probe_is_set_apart(study, every_source):
    steps = read_manifest(StudyRun(study.root, "local")).steps
    apart = {file.name.partition("/")[0] for step in steps for file in step.outputs if file.mark == "machine"}
    assert apart == {"residency", "claims.json", "report.html"}


def test_every_claim_has_a_class_and_a_source(study):
    run = StudyRun(study.root, "local")
    claims = read_json(run.results / "claims.json")
    assert len(claims) == len(claims_of(run))
    for claim in claims:
        assert Evidence(claim["evidence"]) is not Evidence.SYNTHETIC
        assert (Status(claim["status"]) is Status.NOT_RUN) == (claim["reproduced"] is None), claim["id"]
        assert (run.results / claim["source"]).exists()


def test_the_published_receipts_hold_no_public_trace():
    pinned = {
        file["sha256"] for one in read_yaml(HOME / "resources/sources.yaml").values() for file in one["files"]
    }
    stored = {path.name for path in (PUBLISHED.receipts / "objects/sha256").iterdir()}
    assert len(stored) > 15 and not pinned & stored


def test_the_published_run_holds_a_real_sealed_cpu_test():
    entries = [entry for entry in ledger.read(PUBLISHED) if entry.subject == "cpu"]
    assert [entry.kind for entry in entries if entry.kind != "attempt"] == [
        "seal",
        "measurement",
        "verdict",
    ]
    verdict = read_json(PUBLISHED.results / "residency" / "tests" / "cpu" / "verdict.json")
    assert (verdict["evidence"], verdict["inconclusive"], verdict["exploratory"]) == ("measured", None, False)


def test_no_result_or_receipt_names_a_folder_of_the_machine(study):
    for part in ("results", "receipts"):
        for path in filter(os.path.isfile, (study.root / part).rglob("*")):
            assert not any(
                str(folder).encode() in path.read_bytes() for folder in (study.root.parent, HOME)
            ), path


def test_one_changed_byte_fails_both_checks_of_the_published_run(cli, tmp_path):
    for folder in ("results/published", "receipts/published", "resources"):
        shutil.copytree(HOME / folder, tmp_path / folder)

    def exits():
        summed = subprocess.run(
            ["sha256sum", "--quiet", "-c", "receipts/published/SHA256SUMS"], cwd=tmp_path, check=False
        )
        return summed.returncode, cli("verify", "--dir", tmp_path).code

    assert exits() == (0, 0)
    claims = tmp_path / "results" / "published" / "claims.json"
    claims.write_text(claims.read_text().replace("35.5", "35.6", 1))
    assert exits() == (1, 1)


def test_an_auditor_can_recompute_the_published_run(cli, every_source, study, soak, monkeypatch):
    """Without --soak, a step is left out if the fresh run made the very same bytes from the same inputs.

    That run has recomputed it already, and tests/receipts/test_recompute.py reruns every step of that run.
    """

    def work_of(step):
        files = [(file.argument, file.name, file.sha256) for file in (*step.inputs, *step.outputs)]
        return step.function, step.parameters, files

    fresh = [] if soak else list(map(work_of, read_manifest(StudyRun(study.root, "local")).steps))
    same = {name for name, step in read_manifest(PUBLISHED).makers.items() if work_of(step) in fresh}
    monkeypatch.setattr(recheck, "is_ledger_copy", lambda name: name in same or is_ledger_copy(name))
    done = cli("verify", "--dir", HOME, "--name", "published", "--recompute")
    assert done.code == 0, done.out
    assert re.search(r"[1-9]\d* steps rerun", done.out)


def test_a_second_run_redoes_nothing(cli, study, tmp_path):
    root = shutil.copytree(study.root, tmp_path / "copy")
    before = stamps(root)
    again = cli("run", "--dir", root, "--config", study.config)
    assert (again.code, "Nothing to be done" in again.err) == (0, True)
    assert stamps(root) == before
    assert again.out.splitlines()[:-1] == study.out.splitlines()[:-1]


def test_snakemakes_own_report_holds_the_figures(cli, study, tmp_path):
    root = shutil.copytree(study.root, tmp_path / "copy")
    assert cli("run", "--dir", root, "--config", study.config, "--", "--report", "all.html").code == 0
    page = (root / "all.html").read_text()
    assert "anchor-fit.svg" in page and "fitted to the anchors" in page


def test_a_missing_source_is_not_run_until_it_is_supplied(real_file, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "config.yaml").write_text(
        json.dumps(only("mooncake", "example", download=False) | {"tiers": None})
    )
    (mirror := tmp_path / "mirror").mkdir()
    environment = os.environ | {"CACHECLIFF_MIRROR": str(mirror), "CACHECLIFF_CACHE": str(tmp_path / "cache")}

    def run(*arguments):
        command = [sys.executable, "-m", "cachecliff", "run", "--dir", tmp_path, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def status():
        return claims_of(StudyRun(tmp_path, "local"))["headroom.mooncake.headroom"]["status"]

    offline = run()
    assert (offline.returncode, status()) == (0, "not run")
    assert re.search(r"conversation_trace\.jsonl.*CACHECLIFF_MIRROR", offline.stdout, re.S)
    strict = run("--strict")
    assert (strict.returncode, "a strict run needs" in strict.stderr) == (1, True)

    (mirror / "conversation_trace.jsonl").write_text("not the pinned file")
    wrong = run()
    assert (wrong.returncode, "wrong hash" in wrong.stderr, status()) == (2, True, "not run")
    assert "Traceback" not in wrong.stderr

    shutil.copy(real_file("mooncake/conversation_trace.jsonl"), mirror)
    assert (run().returncode, status()) == (0, "reproduced")


def test_every_published_figure_has_a_caption_of_its_own():
    for figure in PUBLISHED.results.rglob("*.svg"):
        kind = figure.stem.rpartition("-")[2] if figure.parent.name == "scenarios" else figure.stem
        assert (HOME / "workflow/report" / f"{kind}.rst").exists(), figure
