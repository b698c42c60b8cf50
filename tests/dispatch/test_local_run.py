"""A real `cachecliff run` on this machine, stopped while it measures."""

import json
import os
import signal

import psutil

from cachecliff.receipts import ledger
from cachecliff.runner.dispatch.local import look
from cachecliff.runner.home import HOME
from dispatch.scenes import history, one_gpu_test, result, submitted, wait_until


def one_card(job):
    """A config with a training campaign, and the target that needs only its measurement."""
    config = one_gpu_test(job)
    config["residency"]["campaigns"]["card"] = config["residency"]["campaigns"]["l40s"] | {"role": "training"}
    return config, "work/local/results/local/residency/training/card.json"


def test_the_l40s_config_without_a_gpu_is_a_clear_error(run, start, on_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (run.root / "config").mkdir(parents=True)
    (run.root / "config" / "config.yaml").write_text("{headroom: null, tiers: null}")
    said = start.python("-m", "cachecliff", "run", "--config", "config/l40s.yaml", cwd=run.root).finish(2)
    assert "cannot measure 'l40s': this machine has no usable NVIDIA GPU" in said
    assert "--profile slurm" in said
    assert ledger.read(run) == []


def test_ctrl_c_names_the_job_and_nothing_runs_beside_it(run, start, gate, on_driver):
    config, target = one_card({"setup": on_driver + gate.setup})
    first = start.workflow(run, config, "--cores", 2, "--", target)
    job_id, attempt = submitted(run)
    assert "threads: 2" in first.said
    first.send(signal.SIGINT)
    assert f"card: job {job_id} is running. To cancel it: kill -- -{job_id}" in first.finish(130)

    second = start.workflow(run, config, "--", target)
    wait_until(lambda: f"Waiting for job {job_id}" in second.said, "the second run to wait")
    assert look(attempt, None).alive
    gate.open()
    second.finish()
    assert history(run, "card") == ["started", "submitted", "measured"]


def test_sigterm_leaves_no_snakemake_holding_the_lock(run, start, gate, on_driver):
    config, target = one_card({"setup": on_driver + gate.setup})
    first = start.workflow(run, config, "--", target)
    job_id, _ = submitted(run)
    (snakemake,) = psutil.Process(first.pid).children()
    second = start.workflow(run, config, "--", target)
    holders = f"process {first.pid} and its Snakemake, process {snakemake.pid}"
    wait_until(lambda: holders in second.said, "the second run to name the holders")

    # Frozen, it hangs whatever the moment. `timeout` signals its child, and then the whole group.
    snakemake.suspend()
    os.kill(first.pid, signal.SIGTERM)
    first.send(signal.SIGTERM)
    assert f"card: job {job_id} is running" in first.finish(128 + signal.SIGTERM)
    assert not snakemake.is_running()
    wait_until(lambda: f"Waiting for job {job_id}" in second.said, "the second run to get the lock")


def test_plain_snakemake_finishes_after_kill_9(run, start, gate, on_driver):
    killed = start.workflow(run, one_gpu_test({"setup": on_driver + gate.setup}), "--", result("verdict"))
    submitted(run)
    plain = ["--configfile", "mine.json", "--snakefile", HOME / "Snakefile", "--cores", 2, result("verdict")]
    assert "another run is using this folder" in start.python("-m", "snakemake", *plain, cwd=run.root).finish(
        1
    )
    killed.kill()
    # As a killed `snakemake` leaves it.
    (run.root / ".snakemake" / "locks").mkdir(exist_ok=True)
    (run.root / ".snakemake" / "locks" / "0.output.lock").write_text(result("verdict") + "\n")
    gate.open()
    start.python("-m", "snakemake", *plain, cwd=run.root).finish()
    assert (history(run), gate.starts) == (["started", "submitted", "measured"], 1)
    assert json.loads((run.root / result("verdict")).read_text())["evidence"] == "synthetic"
