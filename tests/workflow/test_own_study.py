"""A study of one's own, on a log of several files that lies outside its folder."""

import json
import subprocess
import sys
import zipfile

import pytest

import cachecliff
from cachecliff.files import read_json
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner.home import HOME
from cachecliff.studies import inputs
from small_configs import split_log

pytestmark = pytest.mark.slow


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "cachecliff", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_plan_of_ones_own_says_nothing_of_the_publications_or_of_the_machine(tmp_path):
    root, (*_, last) = tmp_path / "study", split_log(tmp_path / "acme corp", 2)
    plan = ("--model", "llama-3.1-8b", "--gpu", "h100=2.50/h", "--tp", "1", "--target-p99", "5s")
    command("init", root, last.parent, *plan)
    said = command("run", "--dir", root).stdout
    assert "Fleet plans" in said and "publi" not in said
    assert {path.name for path in (root / "results/local").iterdir()} == {
        "plans",
        "claims.json",
        "report.html",
    }
    assert "Took 2 of 2 files from their shards" in (root / "logs/local/plans/mine/decide.log").read_text()
    command("bundle", "--dir", root, "-o", tmp_path / "b.zip")
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert [name for name in bundle.namelist() if str(tmp_path).encode() in bundle.read(name)] == []


def test_a_rerun_converts_only_the_new_file_and_gives_the_whole_logs_counts(cli, tmp_path):
    root, (*_, last) = tmp_path / "study", split_log(tmp_path / "traffic", 3)
    (last.parent / "README").write_text("Our gateway's logs.\n")
    later = last.rename(tmp_path / last.name)
    assert cli("init", root, last.parent).code == 0
    assert command("run", "--dir", root).stderr.count("] convert_shard") == 3
    later.rename(last)
    assert command("run", "--dir", root).stderr.count("] convert_shard") == 1
    assert "Took 4 of 4 files" in (root / "logs/local/headroom/mine.log").read_text()
    found = read_json(root / "results/local/headroom/traces/mine.json")["answer"]
    whole = cachecliff.headroom(
        cachecliff.read_trace(HOME / "resources/examples/chat.jsonl"), gpu_tokens=65536
    )
    expected = json.loads(json.dumps(whole.as_dict()))
    assert [found[key] for key in ("requests", "engine", "flat")] == [
        expected[key] for key in ("requests", "engine", "flat")
    ]
    assert {claim["published"] for claim in read_json(root / "results/local/claims.json")} <= {None}
    assert cli("verify", "--dir", root).code == 0


def test_many_small_files_share_a_job_and_only_a_changed_one_is_read_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "FEW_FILES", 2)
    run, files = StudyRun(tmp_path, "local"), split_log(tmp_path / "traffic", 4)

    def converted():
        (job,) = inputs.plan_shards(run, list(map(str, files)), {})
        inputs.convert_shards(run=run, job=job)
        return capsys.readouterr().out.split()[1::2]

    assert converted() == [file.name for file in files]
    files[1].write_text(files[1].read_text().partition("\n")[2])
    assert (converted(), len(list(run.shards.rglob("*.npz")))) == ([files[1].name], 4)
