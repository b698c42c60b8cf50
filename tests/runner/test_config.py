import pytest

from cachecliff import InputError
from cachecliff.documents import read_yaml
from cachecliff.runner.home import HOME
from cachecliff.studies.config import load_config, schema
from cachecliff.studies.residency.design import Design


def test_layers_merge_and_null_removes(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "config.yaml").write_text(
        "residency: {tests: {cpu: {band: 0.2}}}\ntiers: null\nname: a"
    )
    config = load_config(tmp_path, {"name": "b"})
    assert (config["name"], config["strict"], "tiers" in config) == ("b", False, False)
    assert config["residency"]["tests"]["cpu"]["band"] == 0.2
    assert config["residency"]["tests"]["cpu"]["held_out"] == "cpu-held-out"


def test_the_shipped_schema_is_the_generated_one():
    assert (HOME / "workflow/schemas/config.schema.yaml").read_text() == schema(), "run `make schema`"


def test_published_is_always_strict(tmp_path):
    assert load_config(tmp_path, {"name": "published", "strict": False})["strict"]


def test_the_live_l40s_test_is_the_published_campaign(tmp_path):
    plan = Design(load_config(tmp_path, read_yaml(HOME / "config" / "l40s.yaml"))["residency"])
    protocol = plan.protocol("l40s")
    assert (len(protocol["levels"]), len(protocol["blobs"]), protocol["repeats"], len(protocol["arms"])) == (
        14,
        3,
        20,
        2,
    )
    assert {"l40s", "l40s-reported"} <= set(plan.attempted)
    assert "l40s-dense" not in plan.attempted
    assert (
        "l40s-dense"
        in Design(
            load_config(tmp_path, read_yaml(HOME / "config" / "l40s-dense.yaml"))["residency"]
        ).attempted
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mirors: []", "unknown key 'mirors'. Did you mean 'mirrors'"),
        ("residency: {tests: {cpu: {bnad: 0.2}}}", r"residency.tests.cpu: unknown key 'bnad'"),
        ("residency: {tests: {cpu: {band: wide}}}", "cpu.band: Input should be a valid number"),
        ("residency: {tests: {cpu: {laws: [ratoi]}}}", "Did you mean 'ratio'"),
        ("residency: {tests: {cpu: {training: [cpu-held-out]}}}", "held out, so it cannot train"),
        ("residency: {tests: {cpu: null}}", "no test names it"),
        ("residency: {tests: {../x: {training: [anchors], held_out: byte-true}}}", "is not an id"),
        ("residency: {campaigns: {cpu-training: {protocol: {blob: [1]}}}}", "Did you mean 'blobs'"),
        ("residency: {campaigns: {l40s-dense: {protocol: {model: null}}}}", "needs `model`"),
        ("headroom: {gpu_tokens: true}", "headroom.gpu_tokens"),
        ("headroom: {traces: {x: {logs: a.jsonl}}}", "x.logs: expected a list"),
        ("headroom: {traces: {x: {logs: [a], time_unit: mss}}}", "x.time_unit: .* Did you mean 'ms'"),
        ("name: a/b", "is not an id"),
    ],
)
def test_a_bad_config_exits_2_and_writes_nothing(cli, tmp_path, text, cause):
    (config := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path, read_yaml(config))
    assert cli("run", "--dir", tmp_path / "study", "--config", config).code == 2
    assert not (tmp_path / "study").exists()
