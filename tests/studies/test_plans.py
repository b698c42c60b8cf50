import json

import pytest
import yaml

from cachecliff import plan
from cachecliff.files import write_whole
from cachecliff.runner.home import HOME
from cachecliff.studies.inputs import described_files
from small_configs import only

LOG = "resources/examples/chat.jsonl"
KEYS = {
    "model": "llama-3.1-8b",
    "gpus": ["l4=0.8/h", "h100=2.5/h"],
    "tp": 1,
    "split_prefill": False,
    "tiers": "ddr=256GB,price=4/GB",
    "rate_scale": 20,
    "target_p99": "8 s",
}


@pytest.mark.slow
def test_a_studys_plan_is_a_job_for_each_family_and_equals_the_commands(cli, tmp_path):
    plans = {"mine": {"logs": [LOG], "with": KEYS}}
    (config := tmp_path / "plans.yaml").write_text(yaml.safe_dump(only(tiers={"plans": plans})))
    staged = "work/local/results/local/plans"
    done = cli("run", "--dir", tmp_path, "--config", config, "--", f"{staged}/summary.json")
    assert done.code == 0, done.err
    families = sorted(path.name for path in (tmp_path / staged / "mine/families").iterdir())
    assert families == ["1-l4-tp1.json", "2-h100-tp1.json"]
    claims = json.loads((tmp_path / staged / "summary.json").read_text())["claims"]
    direct = plan(HOME / LOG, **KEYS)
    bare = direct.without_tier.cost_per_hour
    costs = [direct.plan.gpus, direct.plan.cost_per_hour, bare, 100 * direct.saving_per_hour / bare]
    assert [claim["reproduced"] for claim in claims] == pytest.approx(costs, rel=1e-5)
    assert {claim["status"] for claim in claims} == {"not run"}, "an example log supports no claim"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"with": KEYS}, "either `logs` or `source`"),
        ({"logs": [LOG], "with": {"model": "x"}}, "needs `gpus`"),
    ],
)
def test_an_incomplete_plan_is_refused_before_any_job(cli, tmp_path, entry, cause):
    (config := tmp_path / "plans.yaml").write_text(yaml.safe_dump({"tiers": {"plans": {"mine": entry}}}))
    done = cli("run", "--dir", tmp_path, "--config", config)
    assert done.code == 2 and cause in done.err


def test_every_file_that_the_settings_name_is_an_input(tmp_path):
    names = ["big/config.json", "big/hf_quant_config.json", "small/config.json", "card.yaml"]
    for name in names:
        write_whole(tmp_path / name, b"{}")
    keys = {"model": "big/config.json", "drafter": "small", "gpus": {"card.yaml": "2/h", "h100": "3/h"}}
    assert described_files(keys, tmp_path) == [str(tmp_path / name) for name in names]
