"""A receipt names the bytes that a step parsed, whatever happens to its inputs meanwhile."""

import os
import shutil

import pytest

from cachecliff.errors import CachecliffError
from cachecliff.files import read_json, sha256_file
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.verify import verify
from cachecliff.runner import receipt, step
from cachecliff.runner.home import HOME
from cachecliff.studies.headroom.steps import replay_trace
from receipts.small_study import Forgery

ROW = '{"timestamp": %d, "input_length": 32, "output_length": 1, "hash_ids": [1, 2]}\n'


@pytest.fixture
def run(tmp_path):
    (tmp_path / "live.jsonl").write_text(ROW % 1 + ROW % 2)
    shutil.copy(HOME / "resources/reported/headroom.yaml", tmp_path)
    return StudyRun(tmp_path, "local")


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def count_and_publish(run, monkeypatch, before=lambda: None, after=lambda: None):
    def disturbed(**arguments):
        before()
        replay_trace(**arguments)
        after()

    monkeypatch.setattr(step, "resolve", lambda _: disturbed)
    call = step.Call("headroom:replay_trace", {"name": "x", "settings": {}, "gpu_tokens": 1024}, "exact")
    inputs = {"logs": [str(run.root / "live.jsonl")], "publication": str(run.root / "headroom.yaml")}
    step.run_step(run, call, inputs, {"counts": str(counts := run.staged.results / "x.json")})
    receipt.write_receipt(run=run, results=[counts], config={})
    receipt.publish(run=run, results=[counts], receipt=run.staged.manifest)


def test_a_growing_log_gets_a_receipt_for_the_bytes_that_were_parsed(run, monkeypatch):
    log, digests = run.root / "live.jsonl", []

    def grow():
        digests.append(sha256_file(log))
        append(log, ROW % (2 + len(digests)))

    count_and_publish(run, monkeypatch, grow, grow)
    run.ledger.mkdir()
    forgery = Forgery(run)
    recorded = forgery.step("x.json")["inputs"][0]
    assert (read_json(run.results / "x.json")["answer"]["requests"], recorded["sha256"]) == (3, digests[1])
    assert verify(run.root, "local", checks={}).ok
    assert step.stale_results(run) == [run.staged.results / "x.json"]

    recorded["sha256"] = digests[0]
    forgery.issue()
    assert "x.json: it was computed from other bytes of a log" in verify(run.root, "local", checks={}).text()


def test_any_other_input_that_changes_meanwhile_leaves_no_result(run, monkeypatch):
    with pytest.raises(CachecliffError, match=r"headroom\.yaml changed while it was being read"):
        count_and_publish(run, monkeypatch, lambda: append(run.root / "headroom.yaml", "# edited\n"))
    assert list(run.staged.results.iterdir()) == []


def test_a_log_replaced_by_an_older_file_is_stale(run, monkeypatch):
    count_and_publish(run, monkeypatch)
    assert step.stale_results(run) == []
    (log := run.root / "live.jsonl").write_text(ROW % 1)
    os.utime(log, (1e9, 1e9))
    assert step.stale_results(run) == [run.staged.results / "x.json"]
