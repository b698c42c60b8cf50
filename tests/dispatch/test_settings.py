"""Job settings, and the checks that need no cluster."""

import pytest

from cachecliff.errors import InputError
from cachecliff.runner.dispatch import probe, slurm
from cachecliff.runner.dispatch.job import Job
from cachecliff.runner.dispatch.once import measure_once
from cachecliff.studies.config import load_config
from cachecliff.studies.residency.design import Design
from dispatch.scenes import history, one_gpu_test, sealed

NAMES = ("partition", "account", "qos", "gpu_type", "constraint")
NOT_NAMES = (
    "a b",
    "a\n",
    "a\n#SBATCH --requeue",
    "a\rb",
    "a'b",
    'a"b',
    "a;id",
    "$(id)",
    "`id`",
    "--hold",
    "",
)


@pytest.mark.parametrize("key", NAMES)
def test_a_name_cannot_carry_a_command_or_a_directive(key, tmp_path):
    for value in NOT_NAMES:
        with pytest.raises(InputError, match="not a Slurm name"):
            Job(**{key: value})
    for value in NOT_NAMES[:5]:
        with pytest.raises(InputError, match=rf"residency\.campaigns\.l40s\.job\.{key}"):
            load_config(tmp_path, one_gpu_test({key: value}))


def test_the_cluster_keys_are_checked_alike(tmp_path):
    for key in NAMES[:3]:
        with pytest.raises(InputError, match=rf"cluster\.{key}"):
            load_config(tmp_path, {"cluster": {key: "a\nb"}})


def test_a_campaign_overrides_the_cluster_and_keeps_its_protocol(tmp_path):
    job = {"partition": "gpu,gpu-long", "gpu_type": "a100_3g.20gb", "constraint": "[rack1|rack2]&ib"}
    config = load_config(tmp_path, one_gpu_test(job) | {"cluster": {"partition": "cpu", "account": "p-1.a"}})
    plan, plain = Design(config["residency"], config["cluster"]), load_config(tmp_path, one_gpu_test({}))
    assert Job.from_config(plan.job("l40s")) == Job(account="p-1.a", **job)
    assert Design(plain["residency"], config["cluster"]).job("l40s") == config["cluster"]
    assert plan.protocol("l40s") == Design(plain["residency"]).protocol("l40s")


def test_a_missing_extra_is_named_before_any_attempt(run, monkeypatch):
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs the cuda extra.*pip install '\.\[cuda\]'"):
        measure_once(run, sealed(run), {})
    assert history(run) == []


def test_the_slurm_profile_names_the_missing_tools(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("run", "--dir", tmp_path, "--profile", "slurm")
    assert done.code == 2
    assert "sbatch" in done.err


@pytest.mark.parametrize(
    ("reason", "doomed"),
    [
        *((name, True) for name in ("QOSMaxCpuPerNode", "QOSMaxMemoryPerNode", "AssocMaxGRESPerNode")),
        *(
            (name, True)
            for name in ("PartitionConfig", "ReservationDeleted", "QOSMaxWallDurationPerJobLimit")
        ),
        *((name, False) for name in ("Priority", "QOSMaxCpuPerUserLimit", "AssocGrpGRES", "Reservation")),
    ],
)
def test_only_a_reason_that_waiting_cannot_mend_dooms_a_job(reason, doomed):
    assert slurm.sighting(f"7|PENDING|{reason}").doomed is doomed
