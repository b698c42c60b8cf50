import json
import os
import shutil
import stat
import struct
import warnings
import zipfile
from pathlib import Path

import pytest

from cachecliff.files import sha256_file
from cachecliff.receipts import snapshot
from cachecliff.runner.home import HOME

VERDICT = "results/local/residency/tests/cpu/verdict.json"
SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def bundle(cli, tmp_path):
    def pack(root, name="run.zip"):
        done = cli("bundle", "--dir", root, "--name", "local", "-o", tmp_path / name)
        assert (done.code, done.out.split()[0]) == (0, sha256_file(tmp_path / name))
        return tmp_path / name

    return pack


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in members:
            archive.writestr(name, data)
    return path


def test_the_same_run_gives_the_same_bytes_anywhere(small, bundle, tmp_path):
    first = bundle(small.run.root)
    with zipfile.ZipFile(first) as archive:
        archive.extractall(tmp_path / "unpacked")
    os.utime(tmp_path / "unpacked" / VERDICT, (0, 0))
    (tmp_path / "unpacked" / VERDICT).chmod(0o700)
    assert bundle(tmp_path / "unpacked", "again.zip").read_bytes() == first.read_bytes()


def test_verify_and_explain_read_it_directly(small, bundle, cli, verify, key):
    assert cli("sign", "--dir", small.run.root, "--name", "local", "--key", key.private).code == 0
    path = bundle(small.run.root)
    assert "Run local verified" in cli("verify", path, "--key", key.public).out
    assert verify(path, small.run.root / VERDICT).status["file"] == "passed"
    assert "resources/anchors.csv" in cli("explain", "replay/seal.json", "--dir", path).out
    assert cli("verify", path, "--name", "other").code == 2


def test_it_survives_being_zipped_again_by_another_tool(small, bundle, verify, tmp_path):
    members = [("results/", b""), *reversed(members_of(bundle(small.run.root)).items())]
    assert verify(write_zip(tmp_path / "again.zip", members, zipfile.ZIP_DEFLATED)).code == 0


def test_the_study_opens_with_rocrate_and_in_toto_and_holds_no_trace(study, bundle):
    from google.protobuf.json_format import Parse
    from in_toto_attestation.v1 import statement_pb2
    from in_toto_attestation.v1.statement import Statement
    from rocrate.rocrate import ROCrate

    members = members_of(path := bundle(study.root))
    crate = ROCrate(path)
    assert {entity.id for entity in crate.data_entities} == members.keys() - {"ro-crate-metadata.json"}
    assert crate.name == "cachecliff run local" and crate.datePublished

    manifest = members["receipts/local/manifest.json"]
    statement = Statement.copy_from_pb(Parse(manifest, statement_pb2.Statement()))
    statement.validate()
    assert {subject.name for subject in statement.pb.subject} == {
        n for n in members if n.startswith("results/")
    }

    steps = json.loads(manifest)["predicate"]["steps"]
    traces = {file["sha256"] for step in steps for file in step["inputs"] if file["origin"] == "trace"}
    example = HOME / "resources" / "examples" / "chat.jsonl"
    assert sha256_file(example) in traces
    assert traces.isdisjoint(name.split("/")[-1] for name in members)
    assert example.read_bytes().splitlines()[0] not in path.read_bytes()


def test_each_member_is_covered(small, bundle, verify, tmp_path):
    members = members_of(bundle(small.run.root))
    for name in ("ro-crate-metadata.json", VERDICT, "receipts/local/ledger/000002.json", "run-me.sh"):
        changed = members | {name: members.get(name, b"") + b" "}
        assert name in str(verify(write_zip(tmp_path / "changed.zip", changed.items())).failed)


def test_a_damaged_archive(small, bundle, verify):
    path = bundle(small.run.root)
    data = path.read_bytes()
    path.write_bytes(data.replace(b'"band_bytes"', b'"band_bytez"'))
    assert f"{VERDICT}: cannot be read" in verify(path).failed["results"]
    path.write_bytes(data[:-30])
    assert "not a readable bundle" in verify(path).failed["files"]


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        ("../escaped", "leaves the bundle's folder"),
        ("results/local/../../../escaped", "leaves the bundle's folder"),
        ("/escaped", "leaves the bundle's folder"),
        ("..\\escaped", "leaves the bundle's folder"),
        (link("results/local/link"), "is a link"),
        (VERDICT, "in it twice"),
        ("results/second/x", "holds one run"),
    ],
)
def test_a_member_that_is_refused(small, bundle, verify, tmp_path, member, cause):
    members = [*members_of(bundle(small.run.root)).items(), (member, b"..")]
    assert cause in verify(write_zip(tmp_path / "bad.zip", members)).failed["files"]


def test_a_bundle_past_the_limits_is_refused_unread(verify, tmp_path, monkeypatch):
    path = write_zip(
        tmp_path / "bomb.zip", [(f"results/local/{n}", b"") for n in range(5)], zipfile.ZIP_DEFLATED
    )
    head, *directory = path.read_bytes().split(b"PK\x01\x02")
    claimed = [entry[:20] + struct.pack("<I", 2**32 - 2) + entry[24:] for entry in directory]
    path.write_bytes(b"PK\x01\x02".join([head, *claimed]))
    assert "past the limit of 100,000 files and 16 GiB" in verify(path).failed["files"]

    assert (
        "neither stored"
        in verify(write_zip(path, [("results/local/x", b"")], zipfile.ZIP_BZIP2)).failed["files"]
    )
    monkeypatch.setattr(snapshot, "MAX_FILES", 2)
    assert "past the limit" in verify(write_zip(path, [(str(n), b"") for n in range(3)])).failed["files"]


def test_a_bundle_never_overwrites_its_run_or_packs_a_damaged_one(small, cli, tmp_path):
    def pack(output):
        return cli("bundle", "--dir", small.run.root, "--name", "local", "-o", output)

    assert [pack(path).code for path in (small.anchors, small.run.results / "run.zip")] == [2, 2]
    (small.run.root / VERDICT).unlink()
    done = pack(tmp_path / "run.zip")
    assert (done.code, VERDICT in done.err, (tmp_path / "run.zip").exists()) == (1, True, False)


@pytest.mark.parametrize("unpacked", [False, True])
def test_the_stored_sample_of_version_1_still_verifies(verify, tmp_path, unpacked, unavailable):
    """Never remake it. A new version gets a new sample beside it, from make_sample.py."""
    if not shutil.which("ssh-keygen"):
        unavailable("needs ssh-keygen")
    place = SAMPLES / "v1.zip"
    if unpacked:
        shutil.unpack_archive(place, place := tmp_path)
    done = verify(place, "--key", SAMPLES / "v1.pub", "--timestamp-root", SAMPLES / "v1-root.pem")
    assert set(done.status.values()) == {"passed"}
    assert (
        [one["state"] for one in done.report["attempts"]].count("failed")
        == len(done.report["amendments"])
        == 1
    )
