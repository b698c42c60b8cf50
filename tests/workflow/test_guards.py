"""Real runs of a small study: the test on reported figures, which needs no trace and measures nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cachecliff.files import read_json
from cachecliff.runner.home import HOME
from small_configs import only

VERDICT = "results/local/residency/tests/l40s-reported/verdict.json"


def contents(root, *folders):
    files = [path for folder in folders for path in (root / folder).rglob("*") if path.is_file()]
    assert files
    return {path.relative_to(root): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Made by plain Snakemake, so every test below also shows that `cachecliff run` takes over from it."""
    root = tmp_path_factory.mktemp("reported")
    (root / "config").mkdir()
    (root / "config" / "config.yaml").write_text(json.dumps(only("l40s-reported")))
    (root / "resources").mkdir()
    shutil.copy(HOME / "resources" / "anchors.csv", root / "resources")
    command = [sys.executable, "-m", "snakemake", "--snakefile", HOME / "Snakefile", "--cores", "2"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "report.html" in done.stdout
    return root


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "study")


def test_snakemake_cannot_rewrite_or_delete_a_seal(cli, root):
    evidence = contents(root, "receipts/local/ledger", "receipts/local/objects")
    results = contents(root, "results")

    assert cli("run", "--dir", root, "--", f"work/local/{VERDICT}", "--forceall").code == 0
    assert (root / "work/local" / VERDICT).read_bytes() == results[Path(VERDICT)]
    assert cli("run", "--dir", root, "--", "--delete-all-output").code == 0
    assert not (root / "work/local" / VERDICT).exists()
    assert contents(root, "results") == results
    assert contents(root, "receipts/local/ledger", "receipts/local/objects") == evidence

    # All that a fresh clone of a run has is its receipts.
    for folder in ("work", ".snakemake", "logs"):
        shutil.rmtree(root / folder)
    assert cli("run", "--dir", root).code == 0
    assert contents(root, "receipts/local/ledger", "receipts/local/objects") == evidence
    assert contents(root, "results") == results


def test_changed_anchors_stop_the_run_until_an_amendment(cli, root):
    before, first = contents(root, "results", "receipts"), read_json(root / VERDICT)
    anchors = root / "resources" / "anchors.csv"
    stamp = anchors.stat()
    anchors.write_text(anchors.read_text().replace("0.25,0.5", "0.25,0.7"))
    os.utime(anchors, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    staged = contents(root, "work/local/results")
    assert re.search(r"^fit +1$", cli("run", "--dir", root, "--dry-run").out, re.M)
    assert contents(root, "work/local/results") == staged
    stopped = cli("run", "--dir", root)
    assert (stopped.code, "cachecliff amend l40s-reported" in stopped.err) == (1, True)
    assert contents(root, "results", "receipts") == before
    kept = re.search(r"anchors file is kept as (\S+)\. ", stopped.err)[1]
    assert (root / kept).read_bytes() == (HOME / "resources" / "anchors.csv").read_bytes()

    assert cli("amend", "l40s-reportd", "--dir", root, "--reason", "x").code == 2
    assert cli("amend", "l40s-reported", "--dir", root, "--reason", "<b>new anchors</b>").code == 0
    assert cli("run", "--dir", root).code == 0
    second = read_json(root / VERDICT)
    assert (second["exploratory"], second["other_verdicts"][0]["seal"]) == (True, first["seal"])
    notes = {claim["id"]: claim["note"] for claim in read_json(root / "results/local/claims.json")}
    assert notes["residency.ratio_verdict"].startswith("Exploratory")
    assert "&lt;b&gt;new anchors" in (root / "results/local/report.html").read_text()
    assert cli("verify", "--dir", root, "--name", "local").code == 0


@pytest.mark.parametrize(
    ("survival", "cause"),
    [("half", "anchors.csv, line 3: survival is 'half'"), ("1", "did not converge")],
)
def test_bad_anchors_leave_the_earlier_results_whole(cli, root, survival, cause):
    before = contents(root, "results", "receipts")
    anchors = root / "resources" / "anchors.csv"
    anchors.write_text(
        anchors.read_text().replace(",0.5,rec", f",{survival},rec").replace(",0,rec", ",1,rec")
    )
    failed = cli("run", "--dir", root)
    assert (failed.code, cause in failed.err, "Traceback" in failed.err) == (2, True, False)
    assert contents(root, "results", "receipts") == before


def test_an_edited_result_is_caught_rather_than_blessed(cli, root):
    staged = root / "work" / "local" / VERDICT
    staged.write_text(staged.read_text().replace("falsified", "consistent"))
    failed = cli("run", "--dir", root)
    assert (failed.code, "altered after its step wrote it" in failed.err) == (1, True)
    assert read_json(root / VERDICT)["outcomes"]["ratio"] == "falsified"


def test_arguments_that_snakemake_refuses_are_bad_input(cli, root):
    assert cli("run", "--dir", root, "--", "--bogus").code == 2
    refused = cli("run", "--dir", root, "--", "nosuchrule")
    assert (refused.code, "no rule for a target" in refused.err) == (2, True)


def test_a_config_under_another_suffix_is_not_passed_over(cli, root):
    (root / "config" / "config.yaml").rename(root / "config" / "config.yml")
    refused = cli("run", "--dir", root)
    assert (refused.code, "config.yml would not be read" in refused.err) == (2, True)


def test_a_deleted_result_is_put_back_and_can_be_a_target(cli, root):
    before = contents(root, "results", "receipts")
    (root / VERDICT).unlink()
    assert re.search(r"^publish +1$", cli("run", "--dir", root, "--dry-run").out, re.M)
    assert cli("run", "--dir", root, "--", VERDICT).code == 0
    assert contents(root, "results", "receipts") == before
    assert cli("verify", "--dir", root).code == 0


def test_another_workflows_lock_outlives_a_dry_run_and_a_real_one(cli, root):
    (locks := root / ".snakemake" / "locks").mkdir(exist_ok=True)
    theirs = {"0.input.lock": "reads.fastq\n", "0.output.lock": "work/aligned/reads.bam\n"}
    for name, text in (theirs | {"1.output.lock": f"work/local/{VERDICT}\n"}).items():
        (locks / name).write_text(text)
    command = [sys.executable, "-m", "snakemake", "--snakefile", HOME / "Snakefile", "--dry-run"]
    subprocess.run(command, cwd=root, capture_output=True, check=True)
    assert len(list(locks.iterdir())) == 3
    assert cli("run", "--dir", root).code == 0
    assert {path.name: path.read_text() for path in locks.iterdir()} == theirs


@pytest.mark.parametrize("folder", ["results", "results/local", "receipts/local", "work"])
def test_a_folder_that_cannot_be_written_is_named_in_one_line(cli, root, monkeypatch, folder):
    # Root may write anywhere, whatever the mode.
    shutil.rmtree(root / "work" / "local")
    monkeypatch.setattr(os, "access", lambda path, _: path != root / folder)
    refused = cli("run", "--dir", root)
    assert (refused.code, refused.err.count("\n")) == (2, 1)
    assert f"{root / folder}: the run must write here" in refused.err
