import re

import pytest
import yaml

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
    assert "my-gpu" in load_config(tmp_path, {})["residency"]["tests"]
    assert cli("init", tmp_path).code == 2
    assert config.read_text() == edited


@pytest.mark.parametrize(
    "text", re.findall(r"```yaml\n(.*?)```", (HOME / "config" / "README.md").read_text(), re.S)
)
def test_the_documented_configs_are_accepted(tmp_path, text):
    assert load_config(tmp_path, yaml.safe_load(text)) != load_config(tmp_path, {})
