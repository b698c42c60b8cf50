"""One load of a server test as a job: what stops it, and what it leaves behind."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachecliff import CachecliffError
from cachecliff.files import read_json
from cachecliff.receipts import ledger
from cachecliff.receipts.ledger import AttemptEntry
from cachecliff.runner.dispatch import server
from cachecliff.runner.dispatch.job import EXECUTOR_VARIABLE
from cachecliff.studies.config import load_config
from cachecliff.studies.servers import measuring, steps
from cachecliff.studies.servers.config import job_of
from dispatch.scenes import history, submitted, wait_until
from servers.scenes import KEY, faulty, free_port, is_listening, on_llama, write_log

TEST = "server/mine"


@pytest.fixture
def prepared(run, tiny, tmp_path, monkeypatch):
    """Seals a test with these changes, and gives the function that measures it."""
    monkeypatch.setenv("LLAMA_API_KEY", KEY)

    def prepare(port, sealed=True, **changes):
        entry = on_llama(tiny, log := write_log(tmp_path / "log.jsonl"), port) | changes
        entry = load_config(tmp_path, {"servers": {"mine": entry}})["servers"]["mine"]
        load, seal, same = (
            tmp_path / "load.jsonl",
            tmp_path / "seal.json",
            {"test": TEST, "keys": entry["with"], "files": []},
        )
        steps.write_load(**same, read={}, excerpt=entry["held_out"], logs=[log], load=load)
        untrained = {name: [] for name in ("names", "training_loads", "measurements", "exports")}
        steps.predict(
            **same, **untrained, load=load, calibration=tmp_path / "calibration.json", prediction=seal
        )
        if sealed:
            measuring.seal_prediction(run=run, prediction=seal, timestamp_url=None, seal=seal)
        outputs = {"measurement": tmp_path / "measurement.json", "export": tmp_path / "export.jsonl"}
        return lambda: measuring.measure_held_out(
            run=run, seal=seal, load=load, test=TEST, job=job_of(entry, None), **outputs
        )

    return prepare


def failure(run, measure):
    with pytest.raises(CachecliffError, match=f"To allow another: cachecliff retry {TEST}") as stopped:
        measure()
    assert history(run)[-3:] == ["started", "submitted", "failed"]
    assert not [path for path in run.root.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    reason = ledger.select(ledger.read(run), AttemptEntry)[-1].reason
    assert reason in str(stopped.value)
    return reason


def test_an_unsealed_load_is_refused(run, prepared):
    with pytest.raises(CachecliffError, match="has no seal"):
        prepared(free_port(), sealed=False)()
    assert history(run) == []


def test_a_missing_key_uses_up_no_attempt(run, prepared, monkeypatch):
    monkeypatch.delenv("LLAMA_API_KEY")
    with pytest.raises(CachecliffError, match="LLAMA_API_KEY is not set"):
        prepared(free_port())()
    assert history(run) == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("refuses", "the server refused the connection"),
        ("stalls", "the server gave no answer in time"),
        ("drops", "the server dropped the connection"),
        ("denies", "the server answered 401 bad key Bearer KEY for …. Check `key_variable`"),
    ],
)
def test_a_faulty_server_is_a_failed_attempt(run, prepared, fault, words):
    with faulty(fault) as port:
        measure = prepared(port, start=[], request_timeout="2s" if fault == "stalls" else "1min")
        assert words in failure(run, measure)
        with pytest.raises(CachecliffError, match="attempt 1 "):
            measure()


def test_a_server_that_fails_under_load_is_a_failed_attempt(run, prepared, soak):
    fault, words = ("stalls", "gave no answer in time") if soak else ("drops", "dropped the connection")
    with faulty(fault, good=1) as port:
        measure = prepared(port, start=[], request_timeout="20s")
        assert f"9 of 9 requests failed. The server {words}" in failure(run, measure)


def test_lines_that_start_no_server_say_so(run, prepared):
    assert "`start` lines ended with status 3" in failure(run, prepared(free_port(), start=["(exit 3) &"]))


def test_a_server_that_is_not_the_started_one_is_not_measured(run, prepared):
    with faulty("drops") as port:
        assert "another server already answers" in failure(run, prepared(port))


def test_a_killed_job_takes_its_server_with_it_and_may_be_tried_again(run, prepared, cli):
    measure = prepared(port := free_port())
    with ThreadPoolExecutor() as pool:
        measuring_once = pool.submit(failure, run, measure)
        job, _ = submitted(run)
        wait_until(lambda: is_listening(port), "the server")
        os.killpg(int(job), signal.SIGKILL)
        assert "was stopped before it gave any data" in measuring_once.result()
    wait_until(lambda: not is_listening(port), "the server to stop")
    assert cli("retry", TEST, "--dir", run.root).code == 0


def test_on_slurm_it_asks_for_its_gpus_and_runs_once(run, prepared, slurm, monkeypatch, tmp_path):
    monkeypatch.setenv(EXECUTOR_VARIABLE, "slurm")
    keys = {"model": "llama-3.1-8b", "gpu": "l40s", "tp": 2}
    measure = prepared(free_port(), job={"gpu_type": "l40s"}, **{"with": keys})
    measure()
    measure()
    assert history(run) == ["started", "submitted", "measured"]
    assert slurm("squeue", "-h", "--states=all", "-o", "%b %C").split() == ["gres:gpu:l40s:2", "12"]
    assert read_json(tmp_path / "measurement.json")["inconclusive"] is None


def test_an_error_page_of_several_lines_is_still_a_reason():
    failed = {"metadata": {"request_start_ns": 1}, "metrics": {}}
    failed["error"] = {"code": 502, "message": "<h1>\nBad Gateway\n"}
    with pytest.raises(CachecliffError, match="The server answered 502 <h1> Bad Gateway"):
        server._require_answers(server.read_export(json.dumps(failed)), 1)
