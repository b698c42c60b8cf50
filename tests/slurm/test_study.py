"""A small study on a real Slurm (the whole one under --soak), and the shipped L40S config on top of it."""

import json
import re
import shutil

import pytest
import yaml

import cachecliff
from cachecliff.files import read_json
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import read_manifest
from cachecliff.runner.config import merged
from cachecliff.runner.home import HOME
from dispatch.scenes import history, result, starting, submitted
from small_configs import SHORT_CPU, only, split_log

CLUSTER = {"download": False, "cluster": {"partition": "cpu", "account": "lab"}}


@pytest.fixture(scope="module")
def config(soak):
    short = {"campaigns": {"cpu-training": {"protocol": SHORT_CPU}}}
    return CLUSTER | ({} if soak else only("l40s-reported", "cpu-training", "example", residency=short))


@pytest.fixture(scope="module")
def on_slurm(slurm, config, tmp_path_factory):
    run = StudyRun(tmp_path_factory.mktemp("whole") / "a study", "local")
    with starting() as start:
        said = start.workflow(run, config, "--profile", "slurm").finish(limit_s=900)
    assert re.search(r"Slurm job \d+: fit\n", said) and re.search(r"\[\d+/\d+\] publish", said)
    return run


def marks(run):
    """Each result's mark, with the names of what its step read."""
    return {
        file.name: (file.mark, {read.name for read in step.inputs})
        for step in read_manifest(run).steps
        for file in step.outputs
    }


def test_rules_and_the_cpu_probe_ran_as_jobs_where_the_config_says(slurm, on_slurm):
    assert history(on_slurm, "cpu-training") == ["started", "submitted", "measured"]
    job_id, _ = submitted(on_slurm, "cpu-training")
    assert slurm.jobs("cachecliff-cpu-training") == {job_id: "COMPLETED"}
    assert len(slurm.jobs("cachecliff-rule")) >= 3
    assert set(slurm("squeue", "-h", "--states=all", "-o", "%P %a").splitlines()) == {"cpu lab"}


def test_the_l40s_config_fails_with_no_driver_and_reaches_a_verdict_on_the_test_driver(
    slurm, config, on_slurm, start, on_driver, cli, tmp_path
):
    run = StudyRun(tmp_path / "scratch", "local")
    shutil.copytree(on_slurm.root, run.root)
    config = merged(config, yaml.safe_load((HOME / "config" / "l40s.yaml").read_text()))
    job = config["residency"]["campaigns"]["l40s"]["job"]
    # So that a machine with a GPU has none for this job either.
    job["setup"] = ["export CUDA_VISIBLE_DEVICES="]
    said = start.workflow(run, config, "--profile", "slurm", "--", result("verdict")).finish(1)
    assert "no usable NVIDIA GPU" in said
    sealing, *attempt = (entry for entry in ledger.read(run) if entry.subject == "l40s")
    assert [(entry.state, entry.seal) for entry in attempt] == [
        (state, sealing.seal) for state in ("started", "submitted", "failed")
    ]
    assert "gpu:l40s:1" in slurm("scontrol", "show", "job", attempt[-1].job)

    assert cli("retry", "l40s", "--dir", run.root).code == 0
    job["setup"] = on_driver
    start.workflow(run, config, "--profile", "slurm", "--", result("verdict")).finish()
    verdict = json.loads((run.root / result("verdict")).read_text())
    assert (verdict["evidence"], verdict["seal"]) == ("synthetic", sealing.seal)
    assert verdict["outcomes"]["ratio-published"] == "falsified"
    assert len(slurm.jobs("cachecliff-l40s")) == 2


def test_a_sharded_study_gives_the_whole_logs_counts(slurm, start, tmp_path):
    run, (*_, last) = StudyRun(tmp_path / "study", "local"), split_log(tmp_path / "traffic", 2)
    config = CLUSTER | {"publications": False, "headroom": {"traces": {"mine": {"logs": [str(last.parent)]}}}}
    counts = run.staged.results / "headroom/traces/mine.json"
    before = len(slurm.jobs("cachecliff-rule"))
    start.workflow(run, config, "--profile", "slurm", "--", counts.relative_to(run.root)).finish(limit_s=600)
    # One job for each file, and one that merges them.
    assert len(slurm.jobs("cachecliff-rule")) - before == 3
    assert "Took 2 of 2 files from their shards" in (run.logs / "headroom/mine.log").read_text()
    whole = cachecliff.headroom(HOME / "resources/examples/chat.jsonl", gpu_tokens=65536).as_dict()
    for count in ("requests", "engine", "flat"):
        assert read_json(counts)["answer"][count] == json.loads(json.dumps(whole[count]))


def test_results_equal_a_local_runs(on_slurm, study, cli, soak):
    """Both ran on this machine, so the files with fitted floats are equal too."""
    local = StudyRun(study.root, "local")
    ours, theirs = marks(on_slurm), marks(local)
    # A step that gathers the others has fewer to read in the small study. Every other step is the same step.
    gathering = re.compile(r"claims\.json|report\.html|\w+/summary\.json|headroom/[\w-]+\.\w+")
    assert {
        name for name in ours if ours[name] != theirs[name] and (soak or not gathering.fullmatch(name))
    } == set()
    assert all(read <= theirs[name][1] for name, (_, read) in ours.items())
    compared = {name: made[0] for name, made in ours.items() if made == theirs[name] and made[0] != "machine"}
    assert len(compared) >= 10 and {"exact", "tolerance"} == set(compared.values())
    for name in compared:
        assert (on_slurm.results / name).read_bytes() == (local.results / name).read_bytes(), name
    assert cli("verify", "--dir", on_slurm.root, "--name", "local").code == 0
