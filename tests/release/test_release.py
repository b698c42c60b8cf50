"""What release 0.1.0 (commit 227d77c) promised. `0.1.0.zip` is its published run, as its own `bundle` wrote it.

Its converted traces, calibration and measurements are opened by the tests of their readers.
"""

import json
import zipfile
from pathlib import Path

import pytest
import yaml

from cachecliff.runner.home import HOME
from cachecliff.runner.step_ids import resolve
from release import surface

BUNDLE = Path(__file__).with_name("0.1.0.zip")
RELEASED = json.loads(BUNDLE.with_suffix(".json").read_text())
ARCHIVE = zipfile.ZipFile(BUNDLE)
MANIFEST = json.loads(ARCHIVE.read("receipts/published/manifest.json"))["predicate"]


def stored(folder):
    return {name: ARCHIVE.read(name) for name in ARCHIVE.namelist() if name.startswith(folder)}


def test_every_command_and_flag_stays():
    assert set(RELEASED["flags"]) - surface.flags() == set()


def test_every_function_takes_its_released_arguments():
    assert set(RELEASED["parameters"]) - surface.parameters() == set()


@pytest.mark.slow
@pytest.mark.parametrize("part", ["attributes", "json_keys"])
def test_every_result_keeps_its_names(part, tmp_path):
    assert set(RELEASED[part]) - getattr(surface, part)(tmp_path) == set()


def test_every_released_step_id_still_names_a_function():
    ids = {step["function"] for step in MANIFEST["steps"]}
    assert len(ids) == 18 and all(callable(resolve(name)) for name in ids)


def test_the_released_run_verifies_as_a_bundle_and_as_a_folder(cli, tmp_path):
    ARCHIVE.extractall(tmp_path)
    for place in ([BUNDLE], ["--dir", tmp_path]):
        done = cli("verify", *place)
        assert done.code == 0, done.out + done.err


def test_the_published_ledger_only_grows():
    released = stored("receipts/published/ledger/") | stored("receipts/published/objects/")
    entries = [json.loads(data) for name, data in released.items() if "/ledger/" in name]
    named = {entry.get(key) for entry in entries for key in ("seal", "measurement", "verdict")}
    kept = [name for name in released if "/ledger/" in name or Path(name).name in named]
    assert len(kept) > len(entries) == 15
    assert [name for name in kept if (HOME / name).read_bytes() != released[name]] == []


@pytest.mark.slow
def test_a_run_on_the_released_ledger_seals_and_measures_nothing_again(cli, tmp_path):
    """The ledger stays as it is only if every request digest, seal and verdict comes out as released."""
    ARCHIVE.extractall(tmp_path)
    shipped = yaml.safe_load((HOME / "config/config.yaml").read_text())
    residency = json.loads(ARCHIVE.read(f"receipts/published/objects/sha256/{MANIFEST['config']}"))[
        "residency"
    ]
    for part in ("campaigns", "tests", "devices"):
        residency[part] = dict.fromkeys(shipped["residency"][part]) | residency.get(part, {})
    (config := tmp_path / "released.yaml").write_text(
        yaml.safe_dump(dict.fromkeys(shipped) | {"residency": residency})
    )
    tests = "work/published/results/published/residency/tests"
    targets = [f"{tests}/{name}/verdict.json" for name in ("cpu", "l40s-reported")]
    targets += [f"{tests}/{name}/seal.json" for name in ("l40s-dense", "set-conflict", "byte-true")]
    done = cli("run", "--dir", tmp_path, "--name", "published", "--config", config, "--", *targets)
    assert done.code == 0, done.out + done.err
    ledger = tmp_path / "receipts/published/ledger"
    assert {
        f"receipts/published/ledger/{path.name}": path.read_bytes() for path in ledger.glob("*.json")
    } == (stored("receipts/published/ledger/"))
    for target in targets:
        assert (tmp_path / target).read_bytes() == ARCHIVE.read(target.removeprefix("work/published/")), (
            target
        )


def _leaves(value, place=""):
    if not isinstance(value, dict | list):
        return {place: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in _leaves(child, f"{place}/{key}").items()}


@pytest.mark.parametrize("trace", ["mooncake", "weka", "wildchat", "example"])
def test_every_exact_count_of_the_released_run_is_still_published(trace):
    name = f"results/published/headroom/traces/{trace}.json"
    then, now = (_leaves(json.loads(data)) for data in (ARCHIVE.read(name), (HOME / name).read_bytes()))
    counts = {place: value for place, value in then.items() if isinstance(value, int | float)}
    assert len(counts) > 100 and {place: now.get(place) for place in counts} == counts
