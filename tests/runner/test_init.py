import re
import subprocess

import pytest
import yaml

from cachecliff import InputError
from cachecliff.files import write_whole
from cachecliff.runner.home import HOME
from cachecliff.studies.config import load_config

PLAN = ("--model", "llama-3.1-8b", "--gpu", "h100=2.50/h", "--target-p99", "2s")
LOG = HOME / "resources/examples/chat.jsonl"


def test_init_starts_from_the_log_and_the_plan_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_whole(tmp_path / "s/traffic/a.jsonl", LOG.read_bytes())
    write_whole(tmp_path / "b.jsonl", LOG.read_bytes())
    assert cli("init", "s", "s/traffic", "b.jsonl", *PLAN, "--users", "3", "--column", "time=at").code == 0
    config = load_config(tmp_path / "s", {})
    (plan,) = config["tiers"]["plans"].values()
    assert (config.keys() & {"residency", "headroom"}, config["tiers"]["scenarios"]) == (set(), {})
    assert (plan["logs"], plan["read"]) == (
        ["traffic", str(tmp_path / "b.jsonl")],
        {"columns": {"time": "at"}},
    )
    assert (plan["with"]["users"], plan["assumed_prices"]) == ("3", False)
    assert cli("init", "h", "b.jsonl").code == 0
    assert list(load_config(tmp_path / "h", {})["headroom"]["traces"]) == ["mine"]


@pytest.mark.parametrize(
    ("given", "said"),
    [(("absent.jsonl", *PLAN), "no such file"), ((LOG, *PLAN[:4]), "target"), (("-",), "standard input")],
)
def test_init_refuses_a_study_that_could_not_run(cli, tmp_path, given, said):
    done = cli("init", tmp_path, *given)
    assert (done.code, said in done.err, list(tmp_path.iterdir())) == (2, True, [])


def test_the_publications_are_an_option_and_nothing_is_replaced(cli, tmp_path):
    write_whole(tmp_path / "resources" / "anchors.csv", b"mine")
    assert cli("init", tmp_path, "--publications").code == 0
    assert (tmp_path / "resources" / "anchors.csv").read_text() == "mine"
    assert {"mine", "mooncake"} <= load_config(tmp_path, {})["tiers"]["plans"].keys()
    assert cli("init", tmp_path).code == 2
    some = load_config(tmp_path, {"publications": ["residency"]})
    assert ("residency" in some, "headroom" in some, list(some["tiers"]["plans"])) == (True, False, ["mine"])


def test_a_config_from_before_the_option_still_extends_the_default_study(tmp_path):
    write_whole(tmp_path / "config/config.yaml", b"headroom: {traces: {mine: {logs: [a.jsonl]}, weka: null}}")
    config = load_config(tmp_path, {})
    assert config["headroom"]["traces"].keys() == {"mooncake", "wildchat", "example", "mine"}
    assert {"residency", "tiers"} <= config.keys()
    with pytest.raises(InputError, match="this study is empty"):
        load_config(tmp_path, {"publications": False, "headroom": None})


def test_a_clone_that_converts_line_endings_keeps_what_receipts_name(cli, tmp_path):
    def git(*arguments):
        settings = ["-c", "core.autocrlf=true", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", *settings, *arguments], cwd=study, check=True, capture_output=True)

    (study := tmp_path / "study").mkdir()
    (study / ".gitattributes").write_text("*.png binary")
    assert cli("init", study).code == 0
    kept = ["results/local/claims.json", "receipts/local/SHA256SUMS", "resources/a.csv", "config/b.yaml"]
    for name in [*kept, "notes.txt"]:
        write_whole(study / name, b"one\ntwo\n")
    for command in (["init"], ["add", "."], ["commit", "-m", "A study"], ["clone", ".", "../clone"]):
        git(*command)
    assert {(tmp_path / "clone" / name).read_bytes() for name in kept} == {b"one\ntwo\n"}
    assert b"\r\n" in (tmp_path / "clone" / "notes.txt").read_bytes()
    assert (study / ".gitattributes").read_text().startswith("*.png binary\n")


@pytest.mark.parametrize(
    "text", re.findall(r"```yaml\n(.*?)```", (HOME / "config" / "README.md").read_text(), re.S)
)
def test_the_documented_configs_are_accepted(tmp_path, text):
    assert load_config(tmp_path, yaml.safe_load(text)) != load_config(tmp_path, {})
