"""Signatures and timestamps, checked by `verify` and by the standard tools."""

import shutil
import subprocess

import pytest

from cachecliff import CachecliffError, InputError
from cachecliff.files import write_whole
from cachecliff.receipts import ledger, store
from cachecliff.receipts.ledger import TimestampEntry
from cachecliff.receipts.seal import amend
from cachecliff.runner import receipt
from cachecliff.studies.config import load_config
from receipts.authority import make_certificates, make_key
from receipts.small_study import Forgery, SmallStudy


@pytest.fixture
def sign(cli, key):
    return lambda run, path=key.private: cli("sign", "--dir", run.root, "--name", "local", "--key", path)


@pytest.fixture
def signed(small, sign):
    assert sign(small.run).code == 0
    return small.run


def test_a_signature_counts_only_with_a_key_that_the_auditor_gives(signed, key, verify, tmp_path):
    assert verify(signed.root).status["signature"] == "not established"
    assert verify(signed.root, "--key", key.public).status["signature"] == "passed"
    stranger = make_key(tmp_path / "stranger")
    assert "not a key that you trust" in verify(signed.root, "--key", stranger.public).failed["signature"]
    assert verify(signed.root, "--key", stranger.public, "--key", key.public).code == 0
    assert not any(
        b"author-key" in path.read_bytes() for path in signed.receipts.rglob("*") if path.is_file()
    )


def test_the_standard_tools_agree(signed, key, verify, tmp_path):
    allowed = tmp_path / "allowed_signers"
    allowed.write_text(f'# The authors\n\nauthor namespaces="cachecliff" {key.public.read_text()}')
    command = ["ssh-keygen", "-Y", "verify", "-f", allowed, "-I", "author", "-n", "cachecliff", "-s"]
    subprocess.run([*command, f"{signed.manifest}.sig"], input=signed.manifest.read_bytes(), check=True)
    subprocess.run(["sha256sum", "-c", signed.receipts / "manifest.sha256"], cwd=signed.root, check=True)
    assert verify(signed.root, "--key", allowed).status["signature"] == "passed"
    allowed.write_text(allowed.read_text().replace('"cachecliff"', '"git"'))
    assert verify(signed.root, "--key", allowed).code == 1


def test_a_key_file_saved_on_windows(signed, key, verify, tmp_path):
    (tmp_path / "key.txt").write_text(key.public.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert verify(signed.root, "--key", tmp_path / "key.txt").status["signature"] == "passed"


def test_a_wholly_rewritten_history_fails_once_a_trusted_key_is_required(signed, sign, key, verify, tmp_path):
    rewritten = SmallStudy(tmp_path / "rewritten")
    rewritten.anchors.write_text(rewritten.anchors.read_text().replace("0.25,0.5", "0.25,0.7"))
    run = rewritten.make().run
    assert verify(run.root).code == 0
    assert "manifest.json.sig: missing" in verify(run.root, "--key", key.public).failed["signature"]

    assert sign(run, make_key(tmp_path / "forger").private).code == 0
    assert "not a key that you trust" in verify(run.root, "--key", key.public).failed["signature"]

    shutil.copy(f"{signed.manifest}.sig", run.receipts)
    Forgery(run).write_manifest()
    assert "not a signature on this manifest" in verify(run.root, "--key", key.public).failed["signature"]


def test_a_required_signature_must_cover_the_whole_ledger(signed, sign, key, verify):
    amend(signed, "cpu", "afterwards")
    assert verify(signed.root).code == 0
    assert (
        "does not cover the ledger's last 1 entry"
        in verify(signed.root, "--key", key.public).failed["signature"]
    )
    assert "grown past the manifest" in sign(signed).err


def test_a_signature_stays_exactly_as_long_as_its_manifest(small, signed, key, verify):
    results = [path for path in signed.staged.results.rglob("*") if path.is_file()]
    receipt.publish(run=signed, results=results, receipt=signed.staged.manifest)
    assert verify(signed.root, "--key", key.public).code == 0
    amend(signed, "cpu", "afterwards")
    small.publish()
    done = verify(signed.root)
    assert (done.code, "not signed" in done.notes["signature"]) == (0, True)


def test_a_damaged_run_is_not_signed(small, sign):
    small.anchors.write_text("changed")
    done = sign(small.run)
    assert (done.code, "resources/anchors.csv" in done.err) == (1, True)
    assert not (small.run.receipts / "manifest.json.sig").exists()


def test_the_wrong_kind_of_file_is_named(signed, sign, key, cli, verify, tmp_path):
    for flag, cause in (("--key", "no OpenSSH public key"), ("--timestamp-root", "no certificate")):
        done = cli("verify", "--dir", signed.root, "--name", "local", flag, key.private)
        assert (done.code, cause in done.err) == (2, True)
    assert sign(signed, tmp_path / "absent").code == 2
    assert verify(signed.root, "--key", key.public).code == 0


@pytest.fixture
def stamped(tmp_path, authority):
    return SmallStudy(tmp_path / "stamped", authority.url).make()


def test_each_seal_gets_one_token_before_its_attempt(stamped, authority, verify, tmp_path):
    stamped.seal("later")
    entries = ledger.read(stamped.run)
    assert [e.kind for e in entries if e.subject == "cpu"][:3] == ["seal", "timestamp", "attempt"]
    tokens = ledger.select(entries, TimestampEntry)
    assert len(tokens) == 3
    for entry in tokens:
        token, sealed = (store.path_of(stamped.run, digest) for digest in (entry.token, entry.seal))
        subprocess.run(
            ["openssl", "ts", "-verify", "-data", sealed, "-in", token, "-CAfile", authority.root], check=True
        )

    assert verify(stamped.run.root).status["timestamps"] == "not established"
    assert verify(stamped.run.root, "--timestamp-root", authority.root).status["timestamps"] == "passed"
    other_root = make_certificates(tmp_path / "other")
    assert (
        "root that you trust" in verify(stamped.run.root, "--timestamp-root", other_root).failed["timestamps"]
    )


def test_a_token_may_hold_its_certificates_in_any_order(tmp_path, authority, verify):
    # Two others, each way round: whatever their bytes, at least one of the two orders is unsorted.
    chain = [path.read_bytes() for path in (authority.root, make_certificates(tmp_path / "other"))]
    study = SmallStudy(tmp_path / "study", authority.url)
    study.fit("anchors", [study.anchors])
    authority.flags = "-chain chain.pem"
    for test, order in (("replay", chain), ("later", chain[::-1])):
        authority.root.with_name("chain.pem").write_bytes(b"".join(order))
        study.seal(test)
    study.publish()
    assert verify(study.run.root, "--timestamp-root", authority.root).status["timestamps"] == "passed"
    unrelated = make_certificates(tmp_path / "unrelated")
    assert verify(study.run.root, "--timestamp-root", unrelated).status["timestamps"] == "failed"


def test_timestamps_can_be_required_and_are_not_added_after_the_fact(small, authority, verify):
    small.timestamp_url = authority.url
    for test in ("cpu", "later"):
        small.seal(test)
    small.publish()
    failed = verify(small.run.root, "--timestamp-root", authority.root).failed["timestamps"]
    assert "'cpu' has no timestamp" in failed and "'later'" not in failed


@pytest.mark.parametrize("trick", ["another seal's token", "entered late", "attempt backdated"])
def test_a_token_that_proves_nothing(stamped, authority, verify, trick):
    forgery = Forgery(stamped.run)
    entry = forgery.entry("timestamp", "cpu")
    if trick == "another seal's token":
        entry["token"] = forgery.entry("timestamp", "later")["token"]
    elif trick == "entered late":
        forgery.entries.append(forgery.entries.pop(forgery.entries.index(entry)))
    else:
        forgery.entry("attempt", "cpu")["time"] = "2001-01-01T00:00:00+00:00"
    forgery.issue()
    failed = verify(stamped.run.root, "--timestamp-root", authority.root).failed
    assert list(failed) == ["timestamps"] and "'cpu'" in failed["timestamps"]


@pytest.mark.parametrize(
    "answer", [503, b"<html>", bytes.fromhex("30053003020102"), "an old token"], ids=range(4)
)
def test_without_a_token_the_held_out_step_has_nothing_to_start_from(tmp_path, authority, answer):
    study = SmallStudy(tmp_path, authority.url)
    study.fit("anchors", [study.anchors])
    study.seal("later")
    old_token = store.get(study.run, ledger.read(study.run)[-1].token)
    authority.canned = old_token if answer == "an old token" else answer
    with pytest.raises(CachecliffError, match="gave no timestamp"):
        study.seal("replay")
    assert not study.staged("tests/replay/seal").exists()

    authority.canned = None
    study.seal("replay")
    assert [e.kind for e in ledger.read(study.run) if e.subject == "replay"] == ["seal", "timestamp"]


@pytest.mark.parametrize("url", ["file:///x", "https://user:secret@tsa.example/", "tsa.example"])
def test_the_config_takes_only_a_plain_web_address(tmp_path, url):
    with pytest.raises(InputError, match="timestamp_url"):
        load_config(tmp_path, {"receipts": {"timestamp_url": url}})


def test_signing_leaves_the_results_that_a_run_is_laying_out(small, sign):
    write_whole(incoming := small.run.incoming_results / "claims.json", b"[]")
    assert (sign(small.run).code, incoming.exists()) == (0, True)
