"""A study that tests llama.cpp's real server with real aiperf. It holds the path and the join, and not the timing."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from cachecliff import InputError
from cachecliff.files import json_bytes, read_as, read_json, sha256_file
from cachecliff.receipts import ledger, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.ledger import MeasurementEntry, VerdictEntry
from cachecliff.runner.dispatch.server import ServerMeasurement
from cachecliff.studies.config import load_config
from cachecliff.studies.servers.sealed import ServerSeal, judged
from dispatch.scenes import history, starting, submitted
from servers.scenes import BLOCK, CONVERSATIONS, KEY, free_port, is_listening, on_llama, write_log
from small_configs import only

TEST = "server/tiny"


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """The first run is killed while the held-out job is under way, and the second finishes."""
    run, port = StudyRun(tmp_path_factory.mktemp("servers") / "a study", "local"), free_port()
    run.root.mkdir()
    entry = on_llama(tiny, write_log(run.root / "log.jsonl").name, port)
    config = only(
        servers={
            "tiny": entry | {"title": "<b>Tiny</b>", "training": {"first": {"window": "30s", "start": 0}}}
        }
    )
    with starting(LLAMA_API_KEY=KEY) as start:
        killed = start.workflow(run, config)
        submitted(run, f"{TEST}/first")
        submitted(run, TEST)
        killed.kill()
        said = start.workflow(run, config).finish(limit_s=900)
    assert "Server tests" in said
    assert not is_listening(port)
    return run


@pytest.fixture
def copied(finished, tmp_path):
    return StudyRun(shutil.copytree(finished.root, tmp_path / "study", symlinks=True), "local")


def test_each_load_ran_once_and_the_seal_came_between_them(finished):
    assert (
        history(finished, TEST) == history(finished, f"{TEST}/first") == ["started", "submitted", "measured"]
    )
    kinds = [entry.kind for entry in ledger.read(finished) if entry.kind != "attempt"]
    assert kinds == ["measurement", "seal", "measurement", "verdict"]


def test_the_verdict_is_a_claim_that_verify_accepts(finished, cli):
    done = cli("verify", "--dir", finished.root, "--name", "local", "--recompute")
    assert (done.code, "So are 1 on servers" in done.out, "not rerun" in done.out) == (0, True, False), (
        done.out
    )
    (claim,) = read_json(finished.results / "claims.json")
    assert claim["reproduced"] == read_json(finished.results / "servers/tiny/verdict.json")["verdict"]
    assert claim["reproduced"] in ("agrees", "disagrees", "inconclusive")
    assert cli("explain", claim["id"], "--dir", finished.root, "--name", "local").code == 0
    page = (finished.results / "report.html").read_text()
    assert (
        "&lt;b&gt;Tiny" in page
        and 'href="#servers">The times of a real server' in page
        and 'id="servers"' in page
    )
    assert "Nothing in this run was measured on a GPU" not in page


def test_each_request_is_joined_to_its_row_and_hits_its_last_turn(finished):
    folder = finished.results / "servers/tiny"
    measured = read_as(ServerMeasurement, folder / "measurement.json")
    found = judged(read_as(ServerSeal, folder / "seal.json"), measured, store.get(finished, measured.export))
    sent = found.benchmark.sent
    assert (measured.inconclusive, sorted(found.joined.rows)) == (None, list(range(9)))
    assert sent.prompt_tokens.tolist() == found.forecast.prompt_tokens.tolist()
    later = found.joined.rows >= CONVERSATIONS
    assert found.forecast.cached_tokens.tolist() == ((sent.prompt_tokens - 3 * BLOCK) * later).tolist()
    # A turn that was sent before the one before it had ended, as on a busy machine, finds nothing cached.
    ends_s = dict(zip(found.joined.rows, sent.finish_s, strict=True))
    waited = sent.start_s > [ends_s.get(row - CONVERSATIONS, -1) for row in found.joined.rows]
    assert (waited & later).any()
    assert sent.cached_tokens[waited] == pytest.approx(found.forecast.cached_tokens[waited], abs=BLOCK / 2)


def test_neither_the_key_nor_a_path_reaches_a_file(finished, tiny):
    for path in (path for path in finished.root.rglob("*") if path.is_file() and "library" not in path.parts):
        assert KEY.encode() not in path.read_bytes(), path
    for path in [*finished.results.rglob("*.*"), *finished.objects.iterdir(), finished.manifest]:
        assert str(tiny.parent).encode() not in path.read_bytes(), path


def test_a_verdict_that_does_not_follow_from_the_export_fails(copied, cli):
    (entry,) = ledger.select(ledger.read(copied), VerdictEntry)
    given = store.get_json(copied, entry.verdict)
    forged = given | {"verdict": "disagrees" if given["verdict"] == "agrees" else "agrees"}
    with ledger.writing(copied) as book:
        book.add(replace(entry, verdict=store.put(copied, json_bytes(forged))))
    done = cli("verify", "--dir", copied.root, "--name", "local")
    assert (done.code, "does not follow from its seal and its export" in done.out) == (1, True)


def test_a_sound_run_cannot_be_called_inconclusive(copied, cli):
    entry = ledger.select(ledger.read(copied), MeasurementEntry)[-1]
    forged = store.get_json(copied, entry.measurement) | {"inconclusive": "lengths"}
    with ledger.writing(copied) as book:
        book.add(replace(entry, measurement=store.put(copied, json_bytes(forged))))
    assert "yet it is called inconclusive" in cli("verify", "--dir", copied.root, "--name", "local").out


def test_a_lost_export_fails(copied, cli):
    store.path_of(copied, sha256_file(copied.results / "servers/tiny/export.jsonl")).unlink()
    assert cli("verify", "--dir", copied.root, "--name", "local").code == 1


def test_another_held_out_load_is_refused_before_it_is_sent(copied, start):
    config, before = json.loads((copied.root / "mine.json").read_text()), ledger.read(copied)
    config["servers"]["tiny"]["held_out"]["rate_scale"] = 2
    assert "was sealed" in start.workflow(copied, config).finish(expected=1, limit_s=600)
    assert ledger.read(copied) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"endpoint": None}, "endpoint"),
        ({"endpoint": "http://me:secret@127.0.0.1:1"}, "no user name, password or query"),
        ({"key_variable": "sk-abc"}, "never the key itself"),
        ({"with": {"modle": "x"}}, "Did you mean 'model'"),
        ({"held_out": {"window": "soon"}}, "held_out: --window"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path, {"servers": {"tiny": on_llama(tmp_path, "log.jsonl", 1) | change}})


def test_the_default_study_tests_no_server(tmp_path):
    assert "servers" not in load_config(tmp_path, {})


def test_the_measuring_steps_need_only_what_aiperf_brings():
    code = (
        "import sys, cachecliff.runner.step, cachecliff.studies.servers.measuring;"
        "from importlib.metadata import packages_distributions as owners;"
        "print(*{name for module, names in owners().items() if module in sys.modules for name in names})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - {"cachecliff", "setuptools"} == {"numpy", "prometheus_client"}
