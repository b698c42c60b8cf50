"""One config runs all that is sealed for a GPU, here the test driver's, and goes on past a job that fails."""

from cachecliff.files import read_json
from small_configs import only

GRID = {"blobs": [0.25, 0.5], "levels": [step / 10 for step in range(13)], "repeats": 5}
CARD = {
    "model": "NVIDIA L40S",
    "l2_bytes": 2**21,
    "measure": True,
    "experiments": {
        "survival": GRID,
        "pollution": GRID,
        "set-conflict": {"repeats": 5, "tries": 1, "set_asides": [0.25, 0.5]},
        # No test environment has PyTorch for CUDA, so this job fails.
        "step-times": {},
    },
}


def test_every_experiment_runs_as_a_job_and_a_failure_stops_none(
    only_in_soak, slurm, on_driver, run, start, cli
):
    setup = [*on_driver, f"export FAKE_CUDA_L2={CARD['l2_bytes']} FAKE_CUDA_CACHE="]
    config = only(
        "l40s-reported", residency={"devices": {"card": CARD | {"job": {"gpu_type": "l40s", "setup": setup}}}}
    )
    config |= {"download": False, "cluster": {"partition": "cpu", "account": "lab"}}
    said = start.workflow(run, config, "--profile", "slurm").finish(limit_s=900)
    rows = read_json(run.results / "residency/summary.json")["experiments"]
    states = {row["test"]: row["state"] for row in rows if row["test"].startswith("card")}
    assert states == {f"card-{kind}": "synthetic" for kind in CARD["experiments"]} | {
        "card-step-times": "failed"
    }
    assert "cachecliff retry card-step-times" in " ".join(said.split())
    assert len(slurm.jobs("cachecliff-card")) == 4
    assert cli("verify", "--dir", run.root, "--name", "local", "--recompute").code == 0
