import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from cachecliff import InputError
from cachecliff.calibration.records import ServersCheck
from cachecliff.hardware.calibration import read_calibration, shipped_calibration
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import decode
from cachecliff.studies.config import load_config
from cachecliff.studies.inputs import log_files
from cachecliff.studies.sizing import claims as tiers_claims
from cachecliff.studies.sizing import drawing as tiers_drawing
from cachecliff.studies.sizing import steps as tiers
from cachecliff.traces.options import NANOSECONDS, ReadOptions

RESOURCES = Path(__file__).parents[2] / "resources"


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """The published results, which tests/workflow/test_study.py holds equal to a fresh run's."""
    return shutil.copytree(
        RESOURCES.parent / "results/published/tiers", tmp_path_factory.mktemp("run") / "tiers"
    )


def sized(folder, name, **changes):
    step = {
        "has_file": True,
        "files": [RESOURCES / "scenarios/mooncake.yaml"],
        "keys": {},
        "read": {},
        "source": None,
    }
    output = folder / f"{name}.json"
    tiers.size_scenario(name=name, calibration=folder / "calibration.json", sizing=output, **step | changes)
    return output


def summary_of(folder, *sizings):
    pins, output = [RESOURCES / "sources.yaml"], folder / "summary.json"
    tiers_claims.summarise(
        validation=folder / "validation.json",
        servers=folder / "servers.json",
        sizings=sizings,
        pins=pins,
        summary=output,
    )
    summary = json.loads(output.read_text())
    return summary, {claim["id"]: claim for claim in summary["claims"]}


def test_the_model_meets_its_targets_on_real_servers(validated):
    real = decode(ServersCheck, json.loads((validated / "servers.json").read_text()), "")
    assert real.errors == shipped_calibration().load_errors
    assert real.drift < 0.02, "the simulator or the model changed: run `make calibration`"
    assert (real.kept[0].gpus, real.kept[0].ttft <= 0.12, real.kept[0].tpot <= 0.08) == ("hopper", True, True)
    errors = {(one.engine, one.generation, one.family, one.left_out): one for one in real.errors}
    dense = errors["sglang", "hopper", "dense", "set-up"]
    routed = {(one.runs, one.figure): one for one in real.coverage}["Routers and tiers under vLLM", "tpot"]
    assert (dense.ttft <= 0.18, dense.tpot <= 0.1, routed.error <= 0.12) == (True,) * 3
    # One copy of llm-d's router stands for three settings of its scorers, and does not follow one of them.
    missed = [(one.source, one.arm) for one in real.ladders if one.stages_apart > 1]
    assert (len(real.ladders), missed) == (12, [("llmd-route73", "estimated")])
    overall = {one.figure: one for one in real.coverage if one.runs == "All"}
    assert [0.7 <= one.inside <= 0.9 for one in overall.values()] == [True, True]
    assert (overall["ttft"].width <= 2.2, overall["tpot"].width <= 1.6, real.split.tpot <= 0.2) == (True,) * 3


def test_the_manuals_errors_are_the_computed_ones(validated):
    real, checked = (
        json.loads((validated / f"{name}.json").read_text()) for name in ("servers", "validation")
    )
    manual = (RESOURCES.parent / "docs/step-time.md").read_text(encoding="utf-8")
    pairs = {
        f"{row['ttft']:.1%} / {row['tpot']:.1%}"
        for key in ("kept", "every_row", "errors")
        for row in (*real[key], real["split"])
    }
    assert set(re.findall(r"\d+\.\d% / \d+\.\d%", manual)) <= pairs
    assert "{ttft:.1%} / {tpot:.1%}".format(**real["kept"][0]) in manual
    fitted, slide = checked["calibration"], checked["talk"]["slide_11"]
    errors = [
        fitted["held_out_error"],
        fitted["check_error"],
        *(row["error"] for row in checked["further_errors"]),
    ]
    errors += [
        slide["error"],
        slide["micron_error"],
        slide["last_point_error"],
        checked["talk"]["slide_12"]["error"],
    ]
    assert re.findall(r"\| (\d+\.\d%) \|", manual) == [f"{error:.1%}" for error in errors]


def test_measurements_of_ones_own_are_fitted(tmp_path):
    (own := tmp_path / "own.csv").write_text("model,gpu,input_tokens,ttft_ms\nllama-3.1-8b,h100,10000,400\n")
    given = {"further_points": own, "folds": RESOURCES / "serving/left-out-fits.json"}
    given |= {"platform": RESOURCES / "scenarios/talk.yaml", "slides": RESOURCES / "reported/tiers.yaml"}
    tiers.validate(measurements=own, calibration=tmp_path / "c.json", validation=tmp_path / "v.json", **given)
    assert read_calibration(tmp_path / "c.json").check_error < 0.01


@pytest.mark.slow
def test_an_absent_source_is_not_run_and_the_rest_is(validated):
    absent = sized(validated, "mooncake", source="mooncake", logs=[])
    summary, claims = summary_of(validated, absent)
    assert claims["tiers.mooncake.smallest_tier"]["status"] == "not run"
    assert "CACHECLIFF_MIRROR" in summary["not_run"][0]
    assert claims["tiers.slide11.error"]["reproduced"] < claims["tiers.slide11.micron_error"]["reproduced"]
    differing = [key for key, claim in claims.items() if claim["status"] == "differs"]
    assert differing == [
        "tiers.slide12.reuse_flat_from_gb",
        "tiers.rate",
        "tiers.ladder.llmd-route73.estimated",
    ]
    figures = [validated / f"figure-{n}" for n in range(27)]
    tiers_drawing.draw(
        validation=validated / "validation.json",
        servers=validated / "servers.json",
        sizings=[absent],
        figures=figures,
    )
    assert "60.1,52" in figures[14].read_text()
    assert figures[-1].read_text() == "note\nNot run: the log was not at hand\n"


def test_mooncake_is_sized_as_the_command_line_sizes_it(validated, real_file, cli, tmp_path):
    rows = real_file("mooncake/conversation_trace.jsonl").read_text().splitlines(keepends=True)
    (log := tmp_path / "start.jsonl").write_text("".join(rows[:1500]))
    output = sized(validated, "mooncake", source="mooncake", logs=[log])
    theirs = json.loads(cli("size", RESOURCES / "scenarios/mooncake.yaml", "--trace", log, "--json").out)
    claim = summary_of(validated, output)[1]["tiers.mooncake.smallest_tier"]
    assert claim["reproduced"] == theirs["tiers"][1]["smallest_bytes"] / 1e9 > 0
    assert str(log.parent) not in output.read_text()


@pytest.mark.slow
def test_a_scenario_can_be_a_few_keys_in_the_config(validated):
    inline = {"has_file": False, "files": [], "logs": [RESOURCES / "examples/chat.jsonl"]}
    output = sized(validated, "mine", keys={"model": "qwen3-8b", "gpu": "l40s"}, **inline)
    assert json.loads(output.read_text())["sizing"]["server"] == "qwen3-8b (bf16) on 1 × l40s"
    with pytest.raises(InputError, match=r"tiers\.scenarios\.mine: gpu: this key is missing"):
        sized(validated, "mine", keys={"model": "qwen3-8b"}, **inline)


def test_a_trace_and_a_scenario_take_every_reading_option(tmp_path):
    def load(read):
        entry = {"logs": ["log"]}
        parts = {
            "headroom": {"traces": {"x": entry | read}},
            "tiers": {"scenarios": {"x": entry | {"read": read}}},
        }
        return load_config(tmp_path, parts)

    read = {"format": "turns", "block_tokens": 8, "tokenizer": "t", "columns": {"time": "at"}}
    read |= {"day_first": True, "cache_generated": True, "ids": "turn"}
    assert {*read, "time_unit", "lengths_only"} == {key.name for key in fields(ReadOptions)}
    for unit in NANOSECONDS:
        assert load(read | {"time_unit": unit})["tiers"]["scenarios"]["x"]["read"]["time_unit"] == unit
    with pytest.raises(InputError, match="time_unit"):
        load_config(tmp_path, {"tiers": {"scenarios": {"x": {"read": {"time_units": "s"}}}}})


def test_a_folder_of_logs_is_listed_unless_the_study_writes_there(tmp_path, monkeypatch):
    def stop(error):
        raise error

    monkeypatch.setattr("cachecliff.runner.launch.stop_planning", stop)
    monkeypatch.chdir(tmp_path)
    for folder in ("traffic", "logs"):
        Path(folder).mkdir()
        Path(folder, "a.jsonl").write_text("{}")
    run = StudyRun(Path(), "local")
    assert log_files({"logs": ["traffic", "logs/a.jsonl"]}, None, run) == ["traffic/a.jsonl", "logs/a.jsonl"]
    with pytest.raises(InputError, match="writes its own logs"):
        log_files({"logs": ["logs"]}, None, run)
