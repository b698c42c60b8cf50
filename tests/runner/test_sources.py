import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from cachecliff import InputError
from cachecliff.runner.home import HOME
from cachecliff.runner.sources import EXAMPLE_LOG, Pin, UnavailableError, supply

DATA = b"a pinned trace\n"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder behind a loopback server, and the pin of one file in it."""
    monkeypatch.setenv("CACHECLIFF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (site := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/trace.jsonl"
        yield site, Pin(url, hashlib.sha256(DATA).hexdigest(), len(DATA), "set/trace.jsonl")
        server.shutdown()


def test_a_download_is_cached_under_its_hash(served):
    site, pin = served
    (site / "trace.jsonl").write_bytes(DATA)
    (path,) = supply("set", [pin], [], download=True, strict=True)
    assert (path.read_bytes(), path.parent.name) == (DATA, pin.sha256)
    assert supply("set", [pin], [], download=False, strict=True) == [path]


def test_a_mirror_is_searched_by_hash_before_the_url(served, tmp_path):
    site, pin = served
    (site / "trace.jsonl").write_bytes(b"would be refused")
    (tmp_path / "mirror" / "deep").mkdir(parents=True)
    (tmp_path / "mirror" / "deep" / "renamed (1).txt").write_bytes(DATA)
    (path,) = supply("set", [pin], [tmp_path / "absent", tmp_path / "mirror"], download=True, strict=True)
    assert (path.read_bytes(), path.name) == (DATA, "trace.jsonl")


@pytest.mark.parametrize("place", ["site/trace.jsonl", "mirror/set/trace.jsonl", "mirror/trace.jsonl", None])
def test_a_wrong_hash_is_an_error_wherever_it_is(served, tmp_path, place):
    _, pin = served
    path = tmp_path / place if place else pin.cached
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(DATA.upper())
    with pytest.raises(InputError, match="wrong hash"):
        supply("set", [pin], [tmp_path / "mirror"], download=True, strict=False)
    assert pin.cached.exists() == (place is None)


def test_a_missing_source_is_an_error_only_when_strict(served):
    _, pin = served
    assert supply("set", [pin], [], download=True, strict=False) == []
    with pytest.raises(UnavailableError, match="CACHECLIFF_MIRROR"):
        supply("set", [pin], [], download=True, strict=True)


def test_fetch_saves_a_checked_copy_and_replaces_no_other_file(cli, real_file, tmp_path):
    log = real_file("mooncake/conversation_trace.jsonl")
    assert cli("fetch", "Mooncake", "-o", tmp_path).code == 0
    copy = tmp_path / "mooncake" / log.name
    assert copy.read_bytes() == log.read_bytes()
    copy.write_text("mine")
    done = cli("fetch", "mooncake", "-o", tmp_path)
    assert (done.code, "wrong hash" in done.err, copy.read_text()) == (2, True, "mine")
    assert "Did you mean 'weka'" in cli("fetch", "wekka", "-o", tmp_path).err


def test_fetch_saves_the_example_and_a_published_run_that_verifies(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resources").mkdir()
    assert cli("fetch", "example", "published").code == 0
    assert (tmp_path / "traces/example/chat.jsonl").read_bytes() == (HOME / EXAMPLE_LOG).read_bytes()
    assert cli("verify").code == 0

    claims, report = (tmp_path / "results/published" / name for name in ("claims.json", "report.html"))
    written = claims.stat().st_ino
    assert (cli("fetch", "published").code, claims.stat().st_ino) == (0, written)
    claims.unlink()
    report.write_text("mine")
    done = cli("fetch", "published")
    assert (done.code, report.read_text(), claims.exists()) == (2, "mine", False)
    assert "report.html: exists" in done.err
