import hashlib
import json
import os
import re
import subprocess
import sys

import pytest

from cachecliff import CachecliffError
from cachecliff.probe import command
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import read_measurement
from probe.simulated import simulated_measurement


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """Put the simulated cache in place of the device, and list the protocols that reach it."""
    protocols = []

    def measure(protocol, seal_sha256):
        protocols.append(protocol)
        return simulated_measurement(protocol, "Simulated", [0.55] * len(protocol.blobs), seal=seal_sha256)

    monkeypatch.setattr(command, "measure", measure)
    return protocols


@pytest.fixture
def seal(tmp_path):
    protocol = parse_protocol({"blobs": [0.26, 1]}).to_json()
    path = tmp_path / "seal.json"
    path.write_text(json.dumps({"format": "cachecliff.seal", "version": 1, "protocol": protocol}))
    return path


@pytest.mark.usefixtures("measured")
def test_without_output_it_prints_a_summary_and_writes_nothing(cli, tmp_path):
    run = cli("probe")
    assert run.out.startswith("Simulated, L2 of 1,048,576 bytes (synthetic, unsealed)")
    row = next(line for line in run.out.splitlines() if line.startswith("unprotected")).split()
    assert (row[1], float(row[3])) == ("0.26", pytest.approx(0.55, abs=0.01))
    assert list(tmp_path.iterdir()) == []


def test_an_unsealed_run_refines_its_grid_and_a_fixed_one_never_does(cli, monkeypatch, seal, tmp_path):
    grids = []

    def measure(protocol, _):
        grids.append((protocol.timing, protocol.repeats, protocol.levels))
        return simulated_measurement(protocol, "Simulated", [2.4] * len(protocol.blobs), width=0.2)

    monkeypatch.setattr(command, "measure", measure)
    said = cli("probe").out
    assert [grid[:2] for grid in grids] == [("lines", 21), ("lines", 42), ("lines", 84)]
    assert {2.5, 3, 4} < set(grids[-1][2])
    low, high = map(float, re.search(r"266 KiB blob outlives (\S+) MiB to (\S+) MiB", said).groups())
    assert 2.2 <= low <= 2.4 <= high <= 2.6
    (tmp_path / "p.json").write_text(json.dumps(json.loads(seal.read_text())["protocol"]))
    del grids[:]
    for given in (("--seal", seal), ("--protocol", "p.json")):
        assert "outlives" not in cli("probe", *given).out
    assert [grid[:2] for grid in grids] == [("chase", 21)] * 2


def test_measurement_names_the_seal_whose_protocol_it_ran(cli, measured, seal, tmp_path):
    digest = hashlib.sha256(seal.read_bytes()).hexdigest()
    run = cli("probe", "--seal", seal, "--seal-sha256", digest.upper(), "-o", "new/m.json")
    assert (run.code, run.out, measured[0].blobs) == (0, "", (0.26, 1))
    assert read_measurement(tmp_path / "new/m.json").seal == digest


def test_held_out_data_is_never_overwritten(cli, measured, seal, tmp_path):
    assert cli("probe", "--seal", seal, "-o", "m.json").code == 0
    kept, again = (tmp_path / "m.json").read_bytes(), cli("probe", "-o", "m.json")
    assert (again.code, "made under a seal" in again.err, len(measured)) == (2, True, 1)
    assert (tmp_path / "m.json").read_bytes() == kept


def test_unsealed_protocol_takes_its_device_from_the_flag(cli, measured, tmp_path):
    (tmp_path / "p.json").write_text('{"blobs": [0.5]}')
    assert cli("probe", "--protocol", "p.json", "--device", "cuda", "-o", "m.json").code == 0
    assert (measured[0].device, measured[0].repeats) == ("cuda", 20)
    assert read_measurement(tmp_path / "m.json").seal is None


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--seal seal.json --seal-sha256 " + "0" * 64, "its SHA-256 is"),
        ("--seal seal.json --device cuda", "seal.json is for cpu, not cuda"),
        ("--seal seal.json --protocol seal.json", "not both"),
        ("--seal seal.json -o ./seal.json", "is also an input"),
        ("--seal newer.json", "newer.json: seal version 2"),
        ("--seal bare.json", "bare.json: not a seal"),
        ("--seal absent.json", "absent.json: No such file"),
        ("--protocol seal.json", "seal.json: unknown protocol key"),
        ("--seal-sha256 abc", "Give --seal too"),
        ("--device gpu", "unknown device 'gpu'"),
        ("--all .", "needs -o with a folder"),
        ("--all . -o seal.json", "needs -o with a folder"),
        ("--all . -o out --seal seal.json", "goes with no --seal"),
        ("--all . -o out --minutes 0", "must be above 0"),
        ("--all absent -o out", "absent: No such file"),
        ("--all . -o out", "newer.json: seal version 2"),
        ("--minutes 9", "Give --all too"),
        ("-o .", "is a folder"),
        ("-o seal.json/m.json", "is not a folder"),
    ],
)
def test_refuses_before_measuring(cli, measured, seal, tmp_path, arguments, said):
    (tmp_path / "newer.json").write_text('{"format": "cachecliff.seal", "version": 2}')
    (tmp_path / "bare.json").write_text('{"device": "cpu"}')
    before = seal.read_bytes()
    run = cli("probe", *arguments.split())
    assert (run.code, measured, seal.read_bytes()) == (2, [], before)
    assert said in run.err


def test_a_failed_campaign_leaves_the_old_file(cli, monkeypatch, tmp_path):
    def measure(*_):
        raise CachecliffError("the device fell over")

    monkeypatch.setattr(command, "measure", measure)
    (tmp_path / "m.json").write_text("old")
    assert cli("probe", "-o", "m.json", "--force").code == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_cuda_without_a_gpu_is_an_error_not_a_fallback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "cachecliff.probe", "--device", "cuda", "-o", "m.json"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert done.stderr.startswith(("error: no usable NVIDIA GPU", "error: cannot import cuda"))


@pytest.mark.parametrize(
    ("device", "library"),
    [("cpu", "cachecliff.probe.cpu.campaign"), ("cuda", "cachecliff.probe.cuda.campaign")],
)
def test_a_missing_back_end_says_what_to_install(cli, monkeypatch, device, library):
    monkeypatch.setitem(sys.modules, library, None)
    run = cli("probe", "--device", device)
    assert run.code == 2
    assert "pip install" in run.err
