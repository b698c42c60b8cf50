import csv
import shutil

import pytest

from cachecliff import InputError
from cachecliff.files import read_json
from cachecliff.report.page import render
from cachecliff.runner.sources import read_pins
from cachecliff.studies.config import load_config
from cachecliff.studies.headroom.steps import draw, replay_trace, summarise
from traces.logs import CHAT, ROOT, write

PUBLICATION, PINS = ROOT / "resources/reported/headroom.yaml", ROOT / "resources/sources.yaml"
TRACES = {
    "mooncake": {"source": "mooncake"},
    "wildchat": {"source": "wildchat", "format": "turns", "regroup": 64},
    "weka": {"source": "weka"},
    "example": {"title": "<script>$x$", "logs": ["chat.jsonl"]},
}
FIGURES = ("by-trace", "curves", "controls")


def replay(folder, name, logs, settings):
    counts = folder / f"{name}.json"
    replay_trace(
        logs=logs, publication=PUBLICATION, counts=counts, name=name, settings=settings, gpu_tokens=65_536
    )
    return counts


def replay_all(folder, logs):
    return [
        replay(folder, name, ({"example": [CHAT]} | logs).get(name, []), settings)
        for name, settings in TRACES.items()
    ]


def summed_up(folder, traces):
    """The summary, its claims by id, and the report's section."""
    summarise(traces=traces, publication=PUBLICATION, pins=PINS, summary=folder / "summary.json")
    summary = read_json(folder / "summary.json")
    results = {f"headroom/traces/{path.name}": read_json(path) for path in traces} | {
        "headroom/summary.json": summary
    }
    assert {name for one in summary["findings"] for name in one.get("claims", ())} <= {
        c["id"] for c in summary["claims"]
    }
    assert {claim["source"] for claim in summary["claims"]} <= results.keys()
    section = render(
        "study_headroom.html.j2", results=results, svg={f"headroom/{name}": b"" for name in FIGURES}
    )
    claims = {claim["id"].removeprefix("headroom."): claim for claim in summary["claims"]}
    return summary, claims, section.decode()


def test_the_claims_from_the_real_traces(study, real_file, tmp_path):
    for pins in read_pins(PINS).values():
        real_file(pins[0].mirror_path)
    traces = [study.root / f"results/local/headroom/traces/{name}.json" for name in TRACES]
    summary, claims, section = summed_up(tmp_path, traces)
    for key, (value, digits, status) in {
        "mooncake.first_lookup_share": (0.8313, 4, "reproduced"),
        "mooncake.reachable_share": (22.9, 1, "reproduced"),
        "mooncake.headroom": (13.004, 3, "reproduced"),
        "mooncake.block_tokens": (512, 0, "differs"),
        "mooncake.true_blocks": (13.368, 3, "differs"),
        "mooncake.whole": (32.542, 3, "differs"),
        "wildchat.first_lookup_share": (0.2397, 4, "differs"),
        "wildchat.reachable_share": (98.9, 1, "differs"),
        "wildchat.headroom": (0.823, 3, "differs"),
        "wildchat.headroom_16": (0.816, 3, "differs"),
        "wildchat.true_blocks": (0.801, 3, "differs"),
        "wildchat.time_order": (26.644, 3, "differs"),
    }.items():
        evidence = "measured" if key.startswith("mooncake") else "reconstructed"
        claim = claims[key]
        assert (round(claim["reproduced"], digits), claim["status"], claim["evidence"]) == (
            value,
            status,
            evidence,
        )
    assert (summary["shown"], summary["not_run"]) == (["mooncake", "wildchat", "weka"], [])
    assert all(figure in section for figure in ("13.368", "32.542", "26.644", "0.801", "86.983"))
    assert "not what a server of this size would gain" in summary["findings"][-1]["text"]
    sweep = {
        row["setting"]: row["flat_pp"]
        for row in read_json(traces[1])["controls"]
        if row["control"] == "interleave"
    }
    assert sweep[1] == claims["wildchat.headroom"]["reproduced"]
    assert sweep[8] < claims["wildchat.time_order"]["reproduced"] < sweep[64]


@pytest.mark.slow
def test_without_sources_the_example_shows_the_page_and_supports_no_claim(tmp_path):
    summary, claims, section = summed_up(tmp_path, traces := replay_all(tmp_path, {}))
    assert {(claim["status"], claim["reproduced"]) for claim in claims.values()} == {("not run", None)}
    assert [finding["evidence"] for finding in summary["findings"]] == ["synthetic"]
    assert sum("CACHECLIFF_MIRROR" in sentence for sentence in summary["not_run"]) == 3
    assert "&lt;script&gt;" in section
    assert "<script>" not in section
    files = {name: [tmp_path / f"{name}.{kind}" for kind in ("svg", "png", "csv")] for name in FIGURES}
    draw(traces=traces, by_trace=files["by-trace"], curves=files["curves"], controls=files["controls"])
    (bar,) = csv.DictReader(files["by-trace"][2].read_text().splitlines())
    assert float(bar["headroom_pp"]) == pytest.approx(
        read_json(traces[-1])["answer"]["flat"]["headroom_pp"], 1e-5
    )


def test_one_source_runs_its_own_claims(real_file, tmp_path):
    logs = {"mooncake": [real_file("mooncake/conversation_trace.jsonl")]}
    _, claims, _ = summed_up(tmp_path, replay_all(tmp_path, logs))
    assert {key.split(".")[0] for key, claim in claims.items() if claim["status"] != "not run"} == {
        "mooncake"
    }


def test_a_result_does_not_depend_on_where_the_log_lies(tmp_path):
    elsewhere = shutil.copy(CHAT, tmp_path / CHAT.name)
    assert (
        replay(tmp_path, "a", [CHAT], {}).read_bytes() == replay(tmp_path, "a", [elsewhere], {}).read_bytes()
    )


def test_a_bad_log_names_its_entry(tmp_path):
    with pytest.raises(InputError, match=r"headroom.traces.mine: .*line 1"):
        replay(tmp_path, "mine", [write(tmp_path / "log", '{"hash_ids": [1')], {})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"logs": ["a"], "formt": "x"}, "Did you mean 'format'"),
        ({"logs": ["a"], "source": "b"}, "either `logs` or `source`"),
    ],
)
def test_the_schema_refuses(entry, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(tmp_path, {"headroom": {"traces": {"mine": entry}}})
