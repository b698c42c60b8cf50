import re
import subprocess

import pytest
import yaml

from cachecliff.files import write_whole
from cachecliff.runner.home import HOME
from cachecliff.studies.config import load_config


def test_init_starts_a_study_and_replaces_nothing(cli, tmp_path):
    (tmp_path / "resources").mkdir()
    (tmp_path / "resources" / "anchors.csv").write_text("mine")
    assert cli("init", tmp_path).code == 0
    assert (tmp_path / "resources" / "anchors.csv").read_text() == "mine"
    assert {"mine", "mooncake"} <= load_config(tmp_path, {})["headroom"]["traces"].keys()

    config = tmp_path / "config" / "config.yaml"
    head, device = config.read_text().split("# residency:")
    config.write_text(edited := head + "residency:" + device.replace("\n# ", "\n"))
    assert "my-gpu" in load_config(tmp_path, {})["residency"]["devices"]
    assert cli("init", tmp_path).code == 2
    assert config.read_text() == edited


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
