"""`probe --all` on the test driver, in a process that can import only what a bare GPU node has."""

import json
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

import cachecliff
from cachecliff import InputError
from cachecliff.files import json_bytes, sha256_file
from cachecliff.probe.batch import read_folder
from cachecliff.probe.measurement import read_measurement

L2 = 2**21
GRID = {"device": "cuda", "blobs": [0.25], "levels": [0, 0.6, 0.8, 2], "repeats": 5}
TESTS = {
    "a-dense": GRID | {"arms": ["unprotected"]},
    "ways": {"kind": "set-conflict", "repeats": 5, "tries": 1, "set_asides": [0.25]},
    "steps": {"kind": "step-times"},
    "../kinds": GRID | {"kind": "pollution", "arms": ["unprotected", "writes"]},
    "h100": GRID | {"model": "NVIDIA H100 80GB HBM3"},
}


@pytest.fixture
def seals(tmp_path):
    """A run's results: each test has its seal, and a prediction that is not quite the same."""
    for index, (test, protocol) in enumerate(TESTS.items()):
        seal = {
            "format": "cachecliff.seal",
            "version": 1,
            "test": test,
            "protocol": {"model": "L40S"} | protocol,
        }
        (folder := tmp_path / f"seals/{index}").mkdir(parents=True)
        (folder / "seal.json").write_text(json.dumps(seal))
        (folder / "prediction.json").write_text(json.dumps(seal, indent=1))
        (folder / "verdict.json").write_text("[cut off")
    of_server = seal | {"test": "server/rented", "protocol": {"kind": "server", "load": "ab" * 32}}
    (tmp_path / "seals/of-a-server.json").write_bytes(json_bytes(of_server))
    return tmp_path / "seals"


@pytest.fixture
def run_all(driver_environment, seals, tmp_path):
    venv.create(bare := tmp_path / "bare", symlinks=True)
    (packages,), installed = bare.glob("lib/*/site-packages"), Path(pytest.__file__).parents[1]
    for pattern in ("numpy*", "cuda*", "_cuda*", "nvidia*", "pynvml*"):
        for path in installed.glob(pattern):
            (packages / path.name).symlink_to(path)
    python, checkout = bare / "bin/python", Path(cachecliff.__file__).parents[1]
    cache = {"FAKE_CUDA_CACHE": "", "FAKE_CUDA_L2": str(L2), "PYTHONPATH": str(checkout)}

    def run(*more, source=seals, **environment):
        command = [python, "-m", "cachecliff.probe", "--all", source, "-o", tmp_path / "out", *more]
        done = subprocess.run(
            command, env=os.environ | driver_environment | cache | environment, capture_output=True, text=True
        )
        assert "Traceback" not in done.stdout + done.stderr
        done.order = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("==")]
        return done

    return run


@pytest.mark.slow
def test_a_killed_run_keeps_what_it_had_and_the_next_does_the_rest(run_all, seals, tmp_path):
    killed = run_all(FAKE_CUDA_QUIRK="sigkill-all")
    assert (killed.returncode, killed.order) == (-9, ["a-dense", "../kinds", "ways"])
    assert "Half of a 512 KiB blob outlives" in killed.stdout
    kept = {path: path.read_bytes() for path in read_folder(tmp_path / "out").measured.values()}

    again = run_all()
    assert (again.returncode, again.order, len(kept)) == (0, ["ways"], 2)
    assert "3 of 4 seals for this machine are measured, 2 of them before this run." in again.stdout
    assert "Left: steps: it needs PyTorch" in again.stdout
    assert all(path.read_bytes() == data for path, data in kept.items())
    folder = read_folder(tmp_path / "out")
    ways = sha256_file(seals / "1/seal.json")
    assert [(one.test, one.seal, one.error) for one in folder.failed] == [("ways", ways, "it was killed")]
    assert read_measurement(folder.measured[ways]).judgements[0].outcome == "way-partition"
    assert {path.parent for path in folder.measured.values()} == {tmp_path / "out"}


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_tries_that_seal_last_next_time(run_all, seals, tmp_path):
    shutil.rmtree(seals / "1")
    assert run_all(source=seals / "0/seal.json", FAKE_CUDA_QUIRK="old-driver").returncode == 1
    run = run_all(FAKE_CUDA_QUIRK="old-driver")
    assert (run.returncode, run.order) == (1, ["../kinds", "a-dense"])
    assert "Left: a-dense: the driver supports CUDA 12.6" in run.stdout
    assert [one.test for one in read_folder(tmp_path / "out").failed].count("a-dense") == 2


def test_at_the_time_limit_it_stops_and_names_what_is_left(run_all, tmp_path):
    run = run_all("--minutes", "0.02", FAKE_CUDA_QUIRK="hang")
    assert (run.returncode, read_folder(tmp_path / "out").measured) == (0, {})
    assert "Left: ways: there was no time for it." in run.stdout


def test_what_is_measured_here_or_beside_its_seal_is_done(run_all, seals, tmp_path):
    shutil.rmtree(seals / "3")
    (seals / "0/measurement.json").write_text(json.dumps({"seal": sha256_file(seals / "0/seal.json")}))
    noisy = {
        "format": "cachecliff.measurement",
        "seal": sha256_file(seals / "1/seal.json"),
        "inconclusive": "noise",
    }
    (tmp_path / "out").mkdir()
    (tmp_path / "out/renamed.json").write_text(json.dumps(noisy))
    run = run_all()
    assert (run.returncode, run.order) == (0, [])
    assert "Inconclusive: ways: noise." in run.stdout


def test_a_card_that_no_seal_is_for_is_an_error_that_names_both(run_all):
    run = run_all(FAKE_CUDA_NAME="NVIDIA A100")
    assert run.returncode == 2
    assert "only for: L40S, NVIDIA H100 80GB HBM3. This machine's NVIDIA A100 has" in run.stderr


def test_a_folder_may_hold_copies_and_strays_but_not_two_results_for_a_seal(tmp_path):
    made = {"format": "cachecliff.measurement", "seal": "ab" * 32}
    (tmp_path / "one.json").write_text(json.dumps(made))
    (tmp_path / "one copy.json").write_text(json.dumps(made, indent=2))
    (tmp_path / "._one.json").write_bytes(b"\0\5\x16\7")
    (tmp_path / "notes.json").write_text("[]")
    assert list(read_folder(tmp_path).measured) == ["ab" * 32]
    (tmp_path / "two.json").write_text(json.dumps(made | {"curves": []}))
    with pytest.raises(InputError, match="two measurements under one seal"):
        read_folder(tmp_path)
