"""What users stored with a release opens whole. Each zip is that release's published run, from its own `bundle`.

0.1.0 is commit 227d77c. Its converted traces, calibration and measurements are opened by the tests of their readers.
"""

import json
import zipfile
from pathlib import Path

import pytest
import yaml

import cachecliff
from cachecliff.hardware.calibration import read_calibration
from cachecliff.runner.home import HOME
from cachecliff.runner.step_ids import resolve

HERE = Path(__file__).parent


@pytest.fixture(params=["0.1.0", "4685306"])
def archive(request):
    with zipfile.ZipFile(HERE / f"{request.param}.zip") as opened:
        yield opened


def manifest(archive):
    return json.loads(archive.read("receipts/published/manifest.json"))["predicate"]


def stored(archive, folder):
    return {name: archive.read(name) for name in archive.namelist() if name.startswith(folder)}


def test_every_released_step_id_still_names_a_function(archive):
    ids = {step["function"] for step in manifest(archive)["steps"]}
    assert len(ids) >= 18 and all(callable(resolve(name)) for name in ids)


def test_the_released_run_verifies_as_a_bundle_and_as_a_folder(archive, cli, tmp_path):
    archive.extractall(tmp_path)
    for place in ([archive.filename], ["--dir", tmp_path]):
        done = cli("verify", *place)
        assert done.code == 0, done.out + done.err


def test_the_published_ledger_only_grows(archive):
    released = stored(archive, "receipts/published/ledger/") | stored(archive, "receipts/published/objects/")
    entries = [json.loads(data) for name, data in released.items() if "/ledger/" in name]
    named = {entry.get(key) for entry in entries for key in ("seal", "measurement", "verdict")}
    kept = [name for name in released if "/ledger/" in name or Path(name).name in named]
    assert len(kept) > len(entries) == manifest(archive)["ledger"]["entries"]
    assert [name for name in kept if (HOME / name).read_bytes() != released[name]] == []


@pytest.mark.slow
def test_a_run_on_the_released_ledger_seals_and_measures_nothing_again(archive, cli, tmp_path):
    """The ledger stays as it is only if every request digest, seal and verdict comes out as released."""
    archive.extractall(tmp_path)
    shipped = yaml.safe_load((HOME / "config/config.yaml").read_text())
    residency = json.loads(archive.read(f"receipts/published/objects/sha256/{manifest(archive)['config']}"))[
        "residency"
    ]
    for part in ("campaigns", "tests", "devices"):
        residency[part] = dict.fromkeys(shipped["residency"][part]) | residency.get(part, {})
    (config := tmp_path / "released.yaml").write_text(
        yaml.safe_dump(dict.fromkeys(shipped) | {"residency": residency})
    )
    copies = [name for name in archive.namelist() if name.endswith(("/verdict.json", "/seal.json"))]
    targets = [f"work/published/{name}" for name in copies]
    done = cli("run", "--dir", tmp_path, "--name", "published", "--config", config, "--", *targets)
    assert done.code == 0, done.out + done.err
    ledger = tmp_path / "receipts/published/ledger"
    assert {
        f"receipts/published/ledger/{path.name}": path.read_bytes() for path in ledger.glob("*.json")
    } == (stored(archive, "receipts/published/ledger/"))
    for target in targets:
        assert (tmp_path / target).read_bytes() == archive.read(target.removeprefix("work/published/")), (
            target
        )


def _leaves(value, place=""):
    if not isinstance(value, dict | list):
        return {place: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in _leaves(child, f"{place}/{key}").items()}


@pytest.mark.parametrize("trace", ["mooncake", "weka", "wildchat", "example"])
def test_every_exact_count_of_the_released_run_is_still_published(archive, trace):
    name = f"results/published/headroom/traces/{trace}.json"
    then, now = (_leaves(json.loads(data)) for data in (archive.read(name), (HOME / name).read_bytes()))
    counts = {place: value for place, value in then.items() if isinstance(value, int | float)}
    assert len(counts) > 100 and {place: now.get(place) for place in counts} == counts


def test_the_released_converted_trace_gives_the_counts_of_its_log():
    """Made by `convert resources/examples/chat.jsonl`."""
    kept, log = map(cachecliff.read_trace, (HERE / "4685306.cctrace", HOME / "resources/examples/chat.jsonl"))
    for name in ("offsets", "prompt_tokens", "output_tokens", "times_s"):
        assert getattr(kept, name).tolist() == getattr(log, name).tolist(), name
    # The key renames conversations.
    pairs = set(zip(kept.conversations, log.conversations, strict=True))
    assert len(pairs) == len(set(kept.conversations)) == len(set(log.conversations))
    then, now = (cachecliff.headroom(trace, gpu_tokens="64k").as_dict() for trace in (kept, log))
    assert (then["engine"], then["flat"]) == (now["engine"], now["flat"])


def test_the_released_calibration_opens_whole_and_predicts_as_it_did():
    """Made by `calibrate resources/ttft-measurements.csv`. The time is that release's own, with this file."""
    path = HERE / "4685306.calibration.json"
    then, now = (
        _leaves(json.loads(data)["calibration"])
        for data in (path.read_bytes(), read_calibration(path).to_json())
    )
    assert {place: now.get(place) for place in then} == then
    found = cachecliff.predict_ttft("llama-3.1-8b", "h100", 30_000, calibration=path)
    assert found.ttft_s == pytest.approx(1.090370608490055, rel=1e-6)
