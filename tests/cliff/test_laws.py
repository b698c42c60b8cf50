"""The default study's GPU seals against the numbers that were written down before any of this code."""

import json
from pathlib import Path

import pytest

from cachecliff.cliff.laws import LAWS, Training
from cachecliff.files import read_json
from cachecliff.probe.experiments.step_times import cases
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.protocol import KINDS
from cachecliff.runner.home import HOME
from cachecliff.studies.config import load_config
from cachecliff.studies.residency import prediction
from cachecliff.studies.residency.design import Design

BEFOREHAND = json.loads(Path(__file__).with_name("written-beforehand.json").read_text())


@pytest.fixture(scope="module")
def seals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seals")
    plan = Design(load_config(folder, {})["residency"])
    prediction.fit_training(anchors=[HOME / plan.config.anchors], measurements=[], fit=folder / "fit.json")
    prediction.predict_each(
        fit=folder / "fit.json",
        published_laws=HOME / "resources/reported/laws.yaml",
        frozen_steps=[HOME / name for name in plan.frozen_steps(plan.sealed_ahead)],
        tests=[plan.design(test) for test in plan.sealed_ahead],
        predictions=[folder / test for test in plan.sealed_ahead],
    )
    return {test: read_json(folder / test) for test in plan.sealed_ahead}


@pytest.mark.parametrize("gpu", BEFOREHAND)
def test_the_survival_numbers_stay_and_gain_estimators_and_whole_read_forms(seals, gpu):
    then, now = BEFOREHAND[gpu], seals[f"{gpu}-survival"]
    assert [now[part] for part in ("protocol", "blobs", "rule")] == [
        then["protocol"],
        then["blobs"],
        then["rule"],
    ]
    assert {law: now["predictions"][law] for law in then["predictions"]} == then["predictions"]
    assert list(now["predictions"]) == list(now["estimators"]) == list(LAWS)
    sampled = [law for law, estimator in now["estimators"].items() if estimator == "sampled"]
    assert sampled == ["lru", "lru-copied-reads", "lru-copied"]
    for kind in ("set-conflict", "byte-true"):
        assert seals[f"{gpu}-{kind}"]["protocol"] == then[kind]


@pytest.mark.parametrize("model", ["NVIDIA L40S", "NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_every_l2_experiment_is_sealed_for_each_gpu(seals, model):
    sealed = {seal["protocol"]["kind"] for seal in seals.values() if seal["protocol"]["model"] == model}
    assert sealed >= set(KINDS) - {"step-times"}


@pytest.mark.parametrize("gpu", BEFOREHAND)
def test_the_step_time_seal_copies_a_frozen_figure_for_every_case(seals, gpu):
    sealed, frozen = (
        seals[f"{gpu}-step-times"],
        read_json(HOME / "resources/serving/step-time-predictions.json"),
    )
    assert sealed["step_times"] == frozen["gpus"][gpu]
    assert len(sealed["step_times"]) == len(cases(parse_protocol(sealed["protocol"])))


def surviving_share(cache_lines, blob_lines, pollution_lines, whole_read):
    """A fully associative LRU cache, line by line."""
    cache = {}

    def touch(line):
        hit = cache.pop(line, False)
        cache[line] = True
        if len(cache) > cache_lines:
            del cache[next(iter(cache))]
        return hit

    for line in range(blob_lines + pollution_lines):
        touch(line)
    return sum(map(touch if whole_read else cache.__contains__, range(blob_lines))) / blob_lines


@pytest.mark.parametrize("blob", [20, 60, 100])
@pytest.mark.parametrize("law", ["lru", "lru-whole"])
def test_the_lru_forms_are_where_a_real_lru_cache_is_half_gone(law, blob):
    whole_read = LAWS[law].estimator == "whole-read"
    half = next(level for level in range(200) if surviving_share(120, blob, level, whole_read) <= 0.5)
    assert LAWS[law].half_survival_bytes(Training(0, [], 0, 0), 120, blob) == pytest.approx(half, abs=1)
