"""Step times need PyTorch and a GPU, so these tests import and judge synthetic files."""

import json
import sys

import pytest

from cachecliff import InputError
from cachecliff.probe.advice import advice
from cachecliff.probe.experiments.step_times import cases, judge
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import parse_measurement, read_step_times, write_measurement
from probe.simulated import simulated_measurement, simulated_step_times

PROTOCOL = parse_protocol({"kind": "step-times", "models": ["llama-3.1-8b"]})
TRUE_MS = [10.0 + index for index in range(len(cases(PROTOCOL)))]


def outcomes(document, predicted_ms):
    return [one.outcome for one in judge(PROTOCOL, parse_measurement(document).step_times, predicted_ms)]


def test_each_kind_of_case_is_judged_by_itself():
    document = simulated_step_times(PROTOCOL, "NVIDIA H100", TRUE_MS)
    factors = {"prefill": 1.14, "load": 0.84, "decode": None}
    predicted = [
        (f := factors[case.kind]) and f * ms for case, ms in zip(cases(PROTOCOL), TRUE_MS, strict=True)
    ]
    assert outcomes(document, predicted) == ["agrees", "disagrees", "inconclusive"]


def test_unsteady_replays_or_failed_cases_decide_nothing():
    unsteady = simulated_step_times(PROTOCOL, "NVIDIA H100", TRUE_MS, spread=0.3)
    assert "no forward pass was timed steadily" in unsteady["inconclusive"]
    few = simulated_step_times(PROTOCOL, "NVIDIA H100", TRUE_MS[:4] + [None] * (len(TRUE_MS) - 4))
    assert outcomes(unsteady, TRUE_MS) == outcomes(few, TRUE_MS) == ["inconclusive"] * 3
    assert advice(parse_measurement(few))[0] == "4 of 26 forward passes were timed steadily."


def test_advice_gives_the_link_and_what_overlap_saves():
    said = " ".join(advice(parse_measurement(simulated_step_times(PROTOCOL, "NVIDIA H100", TRUE_MS))))
    assert "up to 50 GB/s" in said
    assert "takes 75% of the serial time" in said


def test_calibrate_reads_a_measurement_or_the_times_alone(tmp_path):
    document = simulated_step_times(PROTOCOL, "NVIDIA H100", TRUE_MS)
    write_measurement(tmp_path / "whole.json", document)
    write_measurement(tmp_path / "bare.json", document["step_times"])
    times, evidence = read_step_times(tmp_path / "whole.json")
    assert (evidence, times) == ("synthetic", read_step_times(tmp_path / "bare.json")[0])
    write_measurement(tmp_path / "other.json", simulated_measurement(parse_protocol({}), "CPU", [0.5] * 3))
    with pytest.raises(InputError, match="holds no step times"):
        read_step_times(tmp_path / "other.json")


def test_without_pytorch_it_says_so_and_installs_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "p.json").write_text(json.dumps(PROTOCOL.to_json()))
    run = cli("probe", "--protocol", tmp_path / "p.json")
    assert (run.code, "needs PyTorch" in run.err) == (2, True)
