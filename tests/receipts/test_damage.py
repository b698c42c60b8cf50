"""Damage that leaves the receipts as they were: every byte is covered, and the file is named."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from cachecliff.cliff.audit import CHECKS
from cachecliff.files import sha256_file
from cachecliff.receipts import ledger, snapshot, store
from cachecliff.receipts.seal import amend
from cachecliff.receipts.verify import verify as verify_run
from cachecliff.runner import receipt
from cachecliff.runner.home import PACKAGE

VERDICT = "residency/tests/replay/verdict.json"


def files_of(root):
    return sorted(
        path for part in ("results", "receipts") for path in (root / part).rglob("*") if path.is_file()
    )


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def test_a_flip_in_and_the_removal_of_every_file_of_the_study(study, tmp_path, verify, cli, key, soak):
    """Without --soak, one file of each kind in each part of the study."""
    for part in ("results", "receipts"):
        shutil.copytree(study.root / part, tmp_path / part)
    assert cli("sign", "--dir", tmp_path, "--name", "local", "--key", key.private).code == 0
    chance, paths = random.Random(7), files_of(tmp_path)
    assert len(paths) > 100
    chance.shuffle(paths)
    kinds = {(path.parent.relative_to(tmp_path).parts[:3], path.suffix): path for path in paths}
    for path in paths if soak else kinds.values():
        name, data = path.relative_to(tmp_path).as_posix(), path.read_bytes()
        path.write_bytes(flipped(data, chance.randrange(len(data))))
        assert name in str(verify(tmp_path).failed), f"flipped {name}"
        path.unlink()
        assert name in str(verify(tmp_path).failed), f"removed {name}"
        path.write_bytes(data)
    assert verify(tmp_path).code == 0


@pytest.mark.parametrize("which", ["manifest.sha256", "last entry"])
def test_every_byte_of_the_files_that_no_other_file_follows(small, which):
    path = max(small.run.ledger.iterdir()) if which == "last entry" else small.run.receipts / which
    data = path.read_bytes()
    for changed in [
        *(flipped(data, index) for index in range(0, len(data), 1 + len(data) // 40)),
        data + b"\n",
    ]:
        path.write_bytes(changed)
        assert path.name in str(
            [check.failures for check in verify_run(small.run.root, "local", checks=CHECKS).checks]
        )


def test_a_reordered_ledger(small, verify):
    third, fourth = (small.run.ledger / ledger.file_name(index) for index in (3, 4))
    data = third.read_bytes()
    third.write_bytes(fourth.read_bytes())
    fourth.write_bytes(data)
    done = verify(small.run.root)
    assert "ledger/000003.json: out of order" in done.failed["ledger"]
    assert done.status["verdicts"] == "not established"


def test_a_shortened_ledger(small, verify):
    dropped = sorted(small.run.ledger.iterdir())[-3:]
    for path in dropped:
        path.unlink()
    assert f"{dropped[0].name}: missing" in verify(small.run.root).failed["ledger"]


def test_a_result_changed_together_with_the_checksum_list(small, verify):
    path, sums = small.run.results / VERDICT, small.run.receipts / "SHA256SUMS"
    before = sha256_file(path)
    path.write_text(path.read_text().replace("falsified", "consistent"))
    sums.write_text(sums.read_text().replace(before, sha256_file(path)))
    subprocess.run(["sha256sum", "--quiet", "-c", sums], cwd=small.run.root, check=True)
    failed = verify(small.run.root).failed
    assert VERDICT in failed["results"]
    assert VERDICT in failed["checksums"]


@pytest.mark.parametrize(
    "name",
    [
        "results/local/extra",
        "receipts/local/ledger/notes",
        f"receipts/local/objects/sha256/{'0' * 64}",
        "receipts/local/x/y",
    ],
)
def test_an_unlisted_file(small, verify, name):
    (small.run.root / name).parent.mkdir(exist_ok=True)
    (small.run.root / name).write_text("x")
    assert f"{name}: not listed" in str(verify(small.run.root).failed)


def test_an_object_that_only_an_earlier_manifest_named_is_still_covered(small, verify):
    earlier = store.put(small.run, b"an earlier config")
    small.publish()
    assert verify(small.run.root).code == 0
    store.path_of(small.run, earlier).unlink()
    assert f"{earlier}: missing" in verify(small.run.root).failed["objects"]


@pytest.mark.parametrize(
    "name", [f"results/local/{VERDICT}", "results/local/residency", "receipts/local/ledger", "results/local"]
)
def test_a_link_is_refused_even_to_the_right_bytes(small, verify, tmp_path, name):
    (small.run.root / name).rename(tmp_path / "moved")
    (small.run.root / name).symlink_to(tmp_path / "moved")
    assert f"{name}: refused" in verify(small.run.root).failed["manifest"]


def test_a_pipe_is_refused_rather_than_waited_on(small, verify):
    small.run.manifest.unlink()
    os.mkfifo(small.run.manifest)
    assert "manifest.json: refused" in verify(small.run.root).failed["manifest"]


@pytest.mark.parametrize("name", ["results/local/../../../x", "/x", "results/other/x", "results/local/..\\x"])
def test_a_result_outside_the_run_is_refused(forgery, verify, name):
    forgery.statement["subject"][0]["name"] = name
    forgery.issue()
    assert "refused" in verify(forgery.run.root).failed["manifest"]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("name", ["../x", "/x", "resources/../../x"])
def test_a_steps_path_outside_the_study_is_refused(forgery, verify, side, name):
    forgery.step("residency/fits/anchors.json")[side][0]["name"] = name
    forgery.issue()
    assert "leaves its folder" in verify(forgery.run.root).failed["manifest"]


def test_a_manifest_past_the_size_limit_is_refused_unread(small, verify):
    os.truncate(small.run.manifest, snapshot.MAX_DOCUMENT_BYTES + 1)
    assert "past the limit of 64 MiB" in verify(small.run.root).failed["manifest"]


def test_a_run_past_the_limits_is_refused_unread(small, verify, monkeypatch):
    os.truncate(small.run.results / VERDICT, snapshot.MAX_TOTAL_BYTES)
    assert "past the limit" in verify(small.run.root).failed["files"]
    os.truncate(small.run.results / VERDICT, 0)
    monkeypatch.setattr(snapshot, "MAX_FILES", 10)
    assert "past the limit of 10 files" in verify(small.run.root).failed["files"]


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"[" * 200_000, b"\xff\xfe\x00", b'{"a": 1, "a": 2}', b'{"predicate": NaN}'],
    ids=range(6),
)
def test_a_manifest_that_is_no_manifest(small, verify, text):
    small.run.manifest.write_bytes(text)
    assert list(verify(small.run.root).failed) == ["manifest"]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.slow
def test_no_value_in_the_manifest_or_the_ledger_gives_a_traceback(forgery):
    chance, failures = random.Random(3), 0
    places = [*places_in(forgery.statement), *places_in(forgery.entries)]
    for holder, key in chance.sample([place for place in places if place[0] is not forgery.entries], 150):
        kept = holder[key]
        holder[key] = chance.choice([None, -1, 10**30, "", "\x1b[2J", "0" * 64, [], [[]], {}, True])
        try:
            forgery.issue()
        except (TypeError, KeyError):
            forgery.write_manifest()
        found = verify_run(forgery.run.root, "local", checks=CHECKS)
        assert "\x1b" not in found.text()
        assert found.report().ok is found.ok
        failures += not found.ok
        holder[key] = kept
    assert failures > 75


def test_a_newer_version_is_refused_by_name(forgery, verify):
    forgery.predicate["version"] = 2
    forgery.issue()
    assert "version 2 needs a newer cachecliff" in verify(forgery.run.root).failed["manifest"]


@pytest.mark.parametrize("fate", ["changed", "missing", "link"])
def test_a_committed_input_must_be_the_one_that_the_run_read(small, verify, tmp_path, fate):
    small.anchors.rename(tmp_path / "moved")
    if fate == "changed":
        small.anchors.write_text((tmp_path / "moved").read_text().replace("0.5", "0.6"))
    elif fate == "link":
        small.anchors.symlink_to(tmp_path / "moved")
    failed = verify(small.run.root).failed
    assert list(failed) == ["inputs"]
    assert failed["inputs"].startswith("resources/anchors.csv") and fate in failed["inputs"]


def test_an_input_that_was_behind_a_link_all_along_verifies(small, verify, tmp_path):
    small.anchors.rename(tmp_path / "moved")
    small.anchors.symlink_to(tmp_path / "moved")
    small.fit("anchors", [small.anchors])
    small.publish()
    assert verify(small.run.root).code == 0


def test_what_is_only_a_note(forgery, verify):
    root = forgery.run.root
    forgery.predicate["environment"]["code_sha256"] = "0" * 64
    log = {"argument": "logs", "name": "absent.jsonl", "sha256": "1" * 64, "origin": "trace"}
    forgery.step(VERDICT)["inputs"].append(log)
    forgery.issue()
    (root / "config").mkdir()
    (root / "config" / "config.yaml").write_text("strict: true\n")
    (root / "cpu-probe.json").write_text("reused for something else")
    shutil.rmtree(root / "resources")
    done = verify(root)
    assert done.code == 0
    assert (
        "code is not the code" in done.notes["manifest"]
        and "config.yaml has changed" in done.notes["manifest"]
    )
    assert all(
        part in done.notes["inputs"] for part in ("cpu-probe.json is changed", "not here", "digest only")
    )


def test_a_ledger_that_has_grown_is_a_note_if_it_is_sound(small, verify):
    amend(small.run, "replay", "a wider band")
    later = small.seal("replay", band_share=0.2)
    done = verify(small.run.root)
    assert (done.code, done.report["amendments"][0]["reason"]) == (0, "a wider band")
    assert "in no manifest yet" in done.notes["ledger"]

    store.path_of(small.run, later).unlink()
    assert f"{later}: missing" in verify(small.run.root).failed["objects"]
    last = max(small.run.ledger.iterdir())
    last.write_text(json.dumps(json.loads(last.read_text()) | {"previous": "0" * 64}))
    assert last.name in verify(small.run.root).failed["ledger"]


@pytest.mark.parametrize("left", ["partial file", "object", "entry"])
def test_what_a_killed_run_leaves_makes_the_next_one_write_a_receipt(small, verify, left):
    assert receipt.stale_receipt(small.run) == []
    {
        "partial file": lambda: (small.run.ledger / ".000012.json.1a2b3c4d.partial").write_text("{"),
        "object": lambda: store.put(small.run, b"stored, but never entered"),
        "entry": lambda: amend(small.run, "cpu", "second thoughts"),
    }[left]()
    assert verify(small.run.root).code == (left != "entry")
    assert receipt.stale_receipt(small.run) == [small.run.staged.manifest]
    small.publish()
    done = verify(small.run.root)
    assert (done.code, done.notes["ledger"]) == (0, "")


def test_an_earlier_configs_results_go_even_in_a_fresh_clone_but_a_strangers_file_stays(small, verify):
    shutil.rmtree(small.run.work)
    (small.run.results / "mine.txt").write_text("keep")
    small.fit("anchors", [small.anchors])
    small.publish()
    assert [path.name for path in files_of(small.run.root) if "results" in path.parts] == [
        "mine.txt",
        "anchors.json",
    ]
    done = verify(small.run.root)
    assert list(done.failed) == ["results"]
    assert "replay: the ledger shows an attempt, but the results show no verdict" in done.notes["copies"]


def test_one_downloaded_file(small, verify, tmp_path):
    copy = shutil.copy(small.run.results / VERDICT, tmp_path / "verdict (1).json")
    shutil.rmtree(small.run.results)
    done = verify(small.run.root, copy)
    assert (done.code, VERDICT in done.out) == (0, True)
    assert "resources/anchors.csv" in verify(small.run.root, small.anchors).out
    (tmp_path / "verdict.json").write_bytes(flipped(copy.read_bytes(), 200))
    assert VERDICT in verify(small.run.root, tmp_path / "verdict.json").failed["file"]


def test_one_result_in_anothers_place(small, verify):
    verdict = small.run.results / VERDICT
    shutil.copy(verdict.with_name("seal.json"), verdict)
    assert "differs from" in verify(small.run.root, verdict).failed["file"]


def test_no_such_run_is_bad_input_and_names_the_runs_that_there_are(small, cli):
    done = cli("verify", "--dir", small.run.root, "--name", "published")
    assert (done.code, "no run named 'published'. Give --name local" in done.err) == (2, True)


def test_it_writes_nothing_and_needs_only_the_standard_library(small):
    def state():
        return {path: path.stat().st_mtime_ns for path in small.run.root.rglob("*")}

    shutil.rmtree(small.run.work)
    before, library = state(), str(PACKAGE.parent)
    script = "from cachecliff.receipts.verify import *; from cachecliff.cliff.audit import CHECKS;"
    script += "print(verify(Path(), 'local', checks=CHECKS).text())"
    # -S leaves out every installed package, and the empty PATH git and ssh-keygen.
    done = subprocess.run(
        [sys.executable, "-S", "-c", script],
        cwd=small.run.root,
        env={"PYTHONPATH": library, "PATH": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "The run is not signed" in done.stdout and "No seal has a timestamp" in done.stdout
    assert done.stdout.endswith("Run local verified. Not established: timestamps, signature.\n")
    assert state() == before
