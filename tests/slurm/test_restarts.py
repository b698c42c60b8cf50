"""A real `cachecliff run --profile slurm`, killed or doubled while its held-out job is under way."""

import json
import shutil
import signal

import pytest

from cachecliff.receipts import store
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.dispatch.job import MEASUREMENT
from cachecliff.runner.home import HOME
from dispatch.scenes import history, one_gpu_test, result, starting, submitted, wait_until

ONCE = ["started", "submitted", "measured"]
TO_VERDICT = ("--profile", "slurm", "--", result("verdict"))


@pytest.fixture(scope="module")
def sealed_folder(slurm, tmp_path_factory, on_driver):
    run = StudyRun(tmp_path_factory.mktemp("sealed"), "local")
    with starting() as start:
        start.workflow(run, one_gpu_test({"setup": on_driver}), "--", result("seal")).finish()
    return run.root


@pytest.fixture
def new_jobs(slurm, run, sealed_folder):
    """Puts a sealed study in `run`. Call it for the states of the jobs submitted since."""
    shutil.copytree(sealed_folder, run.root)
    before = slurm.jobs("")
    return lambda: [state for job_id, state in slurm.jobs("").items() if job_id not in before]


def attached(process):
    wait_until(lambda: "rule measure_held_out" in process.said, "the measuring step")


@pytest.mark.parametrize("moment", ["PENDING", "RUNNING", "COMPLETED"])
def test_after_kill_9_the_job_has_run_once(slurm, run, start, gate, on_driver, new_jobs, moment):
    hold = ["#SBATCH --hold"] if moment == "PENDING" else []
    config = one_gpu_test({"gpu_type": "l40s", "setup": hold + on_driver + gate.setup})
    killed = start.workflow(run, config, *TO_VERDICT)
    job_id, attempt = submitted(run)
    if moment == "COMPLETED":
        # Frozen, so that the job finishes and the run has not yet collected it.
        killed.send(signal.SIGSTOP)
        gate.open()
    wait_until(lambda: new_jobs() == [moment], f"the job to be {moment}")
    killed.kill()
    assert (attempt.folder / MEASUREMENT).exists() == (moment == "COMPLETED")

    second = start.workflow(run, config, *TO_VERDICT)
    attached(second)
    slurm("scontrol", "release", job_id, check=False)
    gate.open()
    second.finish()
    assert (history(run), gate.starts, len(new_jobs())) == (ONCE, 1, 1)
    assert json.loads((run.root / result("verdict")).read_text())["evidence"] == "synthetic"


def test_two_runs_at_once_share_one_job(run, start, gate, on_driver, new_jobs):
    config = one_gpu_test({"setup": on_driver + gate.setup})
    both = [start.workflow(run, config, *TO_VERDICT) for _ in range(2)]
    submitted(run)
    wait_until(lambda: any("Another run is using this folder" in one.said for one in both), "one to wait")
    gate.open()
    for one in both:
        one.finish()
    assert (history(run), gate.starts, len(new_jobs())) == (ONCE, 1, 1)


def test_ctrl_c_names_the_job_and_plain_snakemake_collects_it(run, start, gate, on_driver, new_jobs):
    first = start.workflow(run, one_gpu_test({"setup": on_driver + gate.setup}), *TO_VERDICT)
    job_id, _ = submitted(run)
    first.send(signal.SIGINT)
    assert f"To cancel it: scancel {job_id}" in first.finish(130, limit_s=60)
    gate.open()
    plain = ["--configfile", "mine.json", "--profile", HOME / "profiles" / "slurm", "-s", HOME / "Snakefile"]
    start.python("-m", "snakemake", *plain, result("verdict"), cwd=run.root).finish()
    assert (history(run), gate.starts, len(new_jobs())) == (ONCE, 1, 1)


def test_an_altered_seal_stops_the_run_with_nothing_submitted(run, start, on_driver, new_jobs):
    (stored,) = run.objects.iterdir()
    stored.write_bytes(store.get(run, stored.name) + b" ")
    assert "was altered" in start.workflow(run, one_gpu_test({"setup": on_driver}), *TO_VERDICT).finish(1)
    assert (history(run), new_jobs()) == ([], [])


def test_devices_fan_out_and_one_failure_is_reported_while_the_rest_go_on(slurm, run, start, on_driver):
    config = one_gpu_test({"setup": [*on_driver, "#SBATCH --hold"]})
    campaigns, cards = config["residency"]["campaigns"], [f"card{number}" for number in range(4)]
    campaigns |= {card: campaigns["l40s"] | {"role": "training"} for card in cards}
    targets = [f"work/local/results/local/residency/training/{card}.json" for card in cards]
    workflow = start.workflow(run, config, "--profile", "slurm", "--", *targets)
    first, *others = (submitted(run, card)[0] for card in cards)
    slurm("scancel", first)
    said = workflow.finish(1, limit_s=60)
    assert f"(job {first}) failed: the job was cancelled" in said
    assert all(f"To cancel it: scancel {job_id}" in said for job_id in others)
    slurm.cancel_all()


def test_a_killed_runs_rule_job_is_cancelled_and_a_lost_one_is_reported(slurm, run, start, on_driver):
    def waiting():
        return [job_id for job_id, state in slurm.jobs("cachecliff-rule").items() if state == "PENDING"]

    slurm("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    config = one_gpu_test({}) | {"cluster": {"partition": "gpu"}}
    killed = start.workflow(run, config, *TO_VERDICT)
    (orphan,) = wait_until(waiting, "the fit's job")
    killed.kill()
    second = start.workflow(run, config, *TO_VERDICT)
    (fresh,) = wait_until(lambda: set(waiting()) - {orphan}, "the fit's second job")
    assert slurm.jobs("")[orphan] == "CANCELLED"
    slurm("scancel", fresh)
    assert f"Slurm job {fresh} was cancelled" in second.finish(1, limit_s=60)
