"""The exactly-once protocol with real local jobs."""

import json
import os
import shlex
import signal

import pytest

from cachecliff.errors import CachecliffError
from cachecliff.receipts import ledger, seal, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import Request
from cachecliff.runner.dispatch import local
from cachecliff.runner.dispatch.job import CLAIM, MEASUREMENT
from cachecliff.runner.dispatch.once import measure_once
from dispatch.scenes import SMALL_CPU, history, sealed, submitted, training, wait_until

ONCE = ["started", "submitted", "measured"]


def states(cli, run):
    rows = json.loads(cli("status", "--dir", run.root, "--json").out)["subjects"]
    return {row["subject"]: row["state"] for row in rows}


def test_a_job_outlives_its_run_and_an_amendment_and_runs_once(run, start, gate, on_driver, cli):
    first, job = sealed(run), {"setup": on_driver + gate.setup}
    assert states(cli, run) == {"l40s": "sealed"}
    killed = start.dispatcher(run, first, job)
    job_id, attempt = submitted(run)
    killed.kill()
    assert states(cli, run) == {"l40s": "running"}
    assert f"to cancel: kill -- -{job_id}" in cli("status", "--dir", run.root).out
    assert "still running" in cli("retry", "l40s", "--dir", run.root).err

    seal.amend(run, "l40s", "a better fit")
    second = sealed(run, prediction=2)
    both = [start.dispatcher(run, second, job) for _ in range(2)]
    gate.open()
    (digest,) = {dispatcher.finish().strip() for dispatcher in both}

    assert (history(run), gate.starts) == (ONCE, 1)
    assert ledger.read(run)[-1].seal == store.get_json(run, digest)["seal"] == first.seal != second.seal
    assert states(cli, run) == {"l40s": "done"}
    assert str(attempt.log) in cli("status", "--dir", run.root).out
    refused = cli("retry", "l40s", "--dir", run.root)
    assert (refused.code, history(run)) == (1, ONCE)
    assert "conclusive measurement" in refused.err


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("local.submit = die", ["started", "failed", *ONCE]),
        ("local.submit = lambda *given, real=local.submit: die(real(*given))", ONCE),
    ],
    ids=["before submission", "before the id is entered"],
)
def test_a_run_killed_around_submission_needs_no_manual_step(run, start, gate, on_driver, fault, expected):
    request, job = sealed(run), {"setup": on_driver + gate.setup}
    gate.open()
    start.dispatcher(run, request, job, fault).finish(-signal.SIGKILL)
    assert history(run) == ["started"]
    measure_once(run, request, job)
    assert (history(run), gate.starts) == (expected, 1)


def test_a_killed_cpu_probe_is_recorded_and_attempted_again_by_the_next_run(run, start):
    dispatcher = start.dispatcher(run, training(), {})
    job_id, attempt = submitted(run)
    wait_until((attempt.folder / CLAIM).exists, "the probe")
    os.killpg(int(job_id), signal.SIGKILL)
    assert "stopped before it gave any data" in dispatcher.finish(1)

    assert store.get_json(run, measure_once(run, training(), {}))["evidence"] == "measured"
    assert history(run) == ["started", "submitted", "failed", *ONCE]
    assert ledger.read(run)[-1].attempt == 2


def test_a_failed_gpu_attempt_waits_for_retry(run, on_driver, cli):
    request = sealed(run)
    for _ in range(2):
        with pytest.raises(CachecliffError, match=r"(?s)this device is 'NVIDIA A100'.*cachecliff retry l40s"):
            measure_once(run, request, {"setup": [*on_driver, "export FAKE_CUDA_NAME='NVIDIA A100'"]})
    assert (history(run), states(cli, run)) == (["started", "submitted", "failed"], {"l40s": "failed"})

    for _ in range(2):
        assert "attempt 2" in cli("retry", "l40s", "--dir", run.root).out
    # This card has no cache, so the measurement is inconclusive, and may be retried in its turn.
    digest = measure_once(run, request, {"setup": [*on_driver, "export FAKE_CUDA_QUIRK=no-cache"]})
    assert store.get_json(run, digest)["inconclusive"]
    assert "attempt 3" in cli("retry", "l40s", "--dir", run.root).out
    assert history(run) == ["started", "submitted", "failed", "retry", *ONCE, "retry"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, on_driver):
    """A real measurement, under the seal that `sealed` makes in any run."""
    run = StudyRun(tmp_path_factory.mktemp("whole"), "local")
    return store.get(run, measure_once(run, sealed(run), {"setup": on_driver}))


def _changed(data, change):
    document = json.loads(data)
    change(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[: len(data) // 2], "damaged or incomplete"),
        (lambda data: _changed(data, lambda m: m["curves"][0]["cells"].pop()), "damaged or incomplete"),
        (lambda data: _changed(data, lambda m: m.update(seal="0" * 64)), "another seal or protocol"),
        (lambda data: _changed(data, lambda m: m["protocol"].update(model=None)), "another seal or protocol"),
    ],
    ids=["cut off", "a level short", "another seal", "another protocol"],
)
def test_only_the_whole_measurement_that_was_asked_for_is_stored(run, whole, monkeypatch, damage, reason):
    def leave(attempt, *_):
        (attempt.folder / MEASUREMENT).write_bytes(damage(whole))
        return "1"

    monkeypatch.setattr(local, "submit", leave)
    request = sealed(run)
    with pytest.raises(CachecliffError, match=reason):
        measure_once(run, request, {"setup": ["true"]})
    assert history(run) == ["started", "submitted", "failed"]
    assert [path.name for path in run.objects.iterdir()] == [request.seal]
    assert str(run.root) not in "".join(path.read_text() for path in run.ledger.iterdir())


def test_the_worker_refuses_a_seal_altered_while_it_waited(run, start, gate, on_driver):
    request = sealed(run)
    dispatcher = start.dispatcher(run, request, {"setup": on_driver + gate.setup})
    _, attempt = submitted(run)
    with store.path_of(run, request.seal).open("a") as file:
        file.write(" ")
    gate.open()
    assert f"not {request.seal}" in dispatcher.finish(1)
    assert not (attempt.folder / MEASUREMENT).exists()
    assert "/" not in ledger.read(run)[-1].reason


def test_a_job_whose_attempt_is_claimed_does_not_probe(run, start, gate, on_driver):
    dispatcher = start.dispatcher(run, sealed(run), {"setup": on_driver + gate.setup})
    _, attempt = submitted(run)
    (attempt.folder / CLAIM).touch()
    gate.open()
    assert "already been started" in dispatcher.finish(1)
    assert not (attempt.folder / MEASUREMENT).exists()


def test_a_failing_set_up_line_ends_the_job_and_is_shown(run):
    with pytest.raises(CachecliffError, match="no-such-module: command not found"):
        measure_once(run, training(), {"setup": ["no-such-module load cuda", "true"]})


def test_a_measurement_that_cannot_be_written_is_a_recorded_failure(run, on_driver):
    with pytest.raises(CachecliffError, match="File too large"):
        measure_once(run, sealed(run), {"setup": [*on_driver, "ulimit -f 8"]})
    assert history(run) == ["started", "submitted", "failed"]


def test_a_local_job_has_its_time_limit_whatever_its_set_up_left_running(run, gate):
    job = {"time_limit_min": 1 / 60, "setup": [f"bash -c {shlex.quote(gate.setup[1])} &"]}
    with pytest.raises(CachecliffError, match=r"(?s)timed out.*cachecliff retry training"):
        measure_once(run, training(SMALL_CPU | {"repeats": 200, "tries": 99}), job)
    # The job's process group still has the background process.
    os.killpg(int(submitted(run)[0]), signal.SIGKILL)


def test_the_dispatcher_starts_nothing_but_the_sealed_protocol(run):
    request, other = sealed(run), training(SMALL_CPU).protocol
    for wrong, message in [
        (Request("other", request.protocol, request.seal), "has no seal"),
        (Request("l40s", request.protocol, "0" * 64), "not the one in the ledger"),
        (Request("l40s", request.protocol), "not the one in the ledger"),
        (Request("l40s", other, request.seal), "not the sealed one"),
    ]:
        with pytest.raises(CachecliffError, match=message):
            measure_once(run, wrong, {})
    assert history(run) == []


def test_retry_and_status_name_what_they_cannot_find(run, cli):
    assert cli("status", "--dir", run.root).code == cli("retry", "l40s", "--dir", run.root).code == 2
    sealed(run)
    assert "Did you mean 'l40s'?" in cli("retry", "l40", "--dir", run.root).err
    assert "nothing to retry" in cli("retry", "l40s", "--dir", run.root).err
