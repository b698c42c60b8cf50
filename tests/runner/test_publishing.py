"""The last step swaps a finished run in, and what it publishes names no folder of the machine."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from cachecliff.files import json_bytes, read_json
from cachecliff.receipts import signature
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.verify import verify
from cachecliff.runner import receipt, step
from cachecliff.runner.home import HOME
from cachecliff.runner.places import without_places
from receipts.authority import make_key


def stage(run, monkeypatch, *names, **parameters):
    def write(*, made, **given):
        made.write_bytes(json_bytes({"names": names, "said": f"cachecliff plan {given.get('logs_at')} -v"}))

    monkeypatch.setattr(step, "resolve", lambda _: write)
    results = [run.staged.results / name for name in names]
    for path in results:
        step.run_step(run, step.Call("made", parameters, "exact"), {}, {"made": str(path)})
    receipt.write_receipt(run=run, results=results, config=parameters)
    return lambda: receipt.publish(run=run, results=results, receipt=run.staged.manifest)


def killed_at(change, work):
    """Do the work in a process that dies, with no clean-up, just before its nth change to a folder."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes, code = itertools.count(), 1
    events = ("os.rename", "os.remove", "os.rmdir")
    sys.addaudithook(lambda event, _: event in events and next(changes) == change and os._exit(9))
    try:
        work()
        code = 0
    finally:
        os._exit(code)


def test_one_whole_run_stands_wherever_the_last_step_is_killed(tmp_path, monkeypatch):
    first = StudyRun(tmp_path / "first", "local")
    stage(first, monkeypatch, "a.json", "old/b.json")()
    signature.sign(first, old := first.manifest.read_bytes(), make_key(tmp_path / "key").private)
    stage(first, monkeypatch, "a.json", "new/c.json")
    stood = []
    for change in itertools.count():
        run = StudyRun(shutil.copytree(first.root, tmp_path / str(change)), "local")
        results = [run.staged.results / name for name in ("a.json", "new/c.json")]
        code = killed_at(
            change, partial(receipt.publish, run=run, results=results, receipt=run.staged.manifest)
        )
        found = verify(run.root, checks={})
        assert (code in (0, 9), found.ok) == (True, True), found.text()
        stood.append(found.manifest_sha256)
        receipt.finish_swap(run)
        assert verify(run.root, checks={}).manifest_sha256 == stood[-1]
        subprocess.run(["sha256sum", "--quiet", "-c", run.receipts / "SHA256SUMS"], cwd=run.root, check=True)
        assert [path.name for path in run.root.glob("re*/*")] == ["local", "local"]
        assert (run.receipts / "manifest.json.sig").exists() == (run.manifest.read_bytes() == old)
        if not code:
            break
    assert len([*itertools.groupby(stood)]) == 2 and len(stood) > 15


def test_a_check_takes_the_run_that_is_there(cli, tmp_path, monkeypatch):
    def checked():
        return json.loads(cli("verify", "--dir", tmp_path, "--json").out)["run"]

    stage(StudyRun(tmp_path, "second"), monkeypatch, "a.json")()
    assert checked() == "second"
    stage(StudyRun(tmp_path, "third"), monkeypatch, "a.json")()
    assert "Give --name second or --name third" in cli("verify", "--dir", tmp_path).err
    for name in ("local", "published"):
        stage(StudyRun(tmp_path, name), monkeypatch, "a.json")()
        assert checked() == name


def test_no_result_or_receipt_holds_a_path_as_typed(tmp_path, monkeypatch):
    run = StudyRun(tmp_path / "study", "local")
    stage(run, monkeypatch, "a.json", logs_at=str(tmp_path / "acme corp" / "día 1.jsonl"))()
    assert read_json(run.results / "a.json")["said"] == "cachecliff plan .../día 1.jsonl -v"
    assert not [path for path in run.root.glob("re*/**/*") if path.is_file() and b"acme" in path.read_bytes()]
    assert verify(run.root, checks={}).ok


@pytest.mark.parametrize(
    ("key", "typed", "recorded"),
    [
        ("logs", "/srv/study/traffic/", "traffic"),
        ("logs", "/srv/study-2/a.jsonl", ".../a.jsonl"),
        ("logs", "../acme/a.jsonl", ".../a.jsonl"),
        ("logs", "/data/day=2025-01-06", ".../day=2025-01-06"),
        ("tokenizer", "~/models/qwen", ".../qwen"),
        ("tokenizer", "Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("gpus", "/home/me/card.yaml=2.50/h", ".../card.yaml=2.50/h"),
        ("title", "/v1/chat", "/v1/chat"),
        ("setup", "export https_proxy=http://me:p@ss@proxy:80", "export https_proxy=http://...@proxy:80"),
        ("start", "login --password abc -H 'A: Bearer abc'", "login --password ... -H 'A: Bearer ...'"),
        ("setup", "source /home/me/env.sh 2>/dev/null", "source .../env.sh 2>/dev/null"),
        (
            "setup",
            "HF_TOKEN='a b' U=https://hub/x P=$H/bin",
            "HF_TOKEN=... U=https://hub/x P=$H/bin",
        ),
    ],
)
def test_how_a_place_is_recorded(key, typed, recorded):
    assert without_places({"with": {key: [typed]}}, HOME / "/srv/study") == {"with": {key: [recorded]}}


@pytest.mark.parametrize(
    "settings", [{"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "ascii"}]
)
def test_an_ascii_locale_changes_nothing(tmp_path, settings):
    command = [sys.executable, "-m", "cachecliff", "init", "café"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | settings | {"LC_ALL": "C"}, capture_output=True
    )
    assert (done.returncode, "café" in done.stdout.decode()) == (0, True), done.stderr
