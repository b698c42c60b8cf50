"""A program that follows the manual of commit 4685306 keeps working."""

import json
from pathlib import Path

import numpy as np
import pytest

import cachecliff
from release import surface
from release.surface import LOG, SCENARIO

RELEASED = json.loads(Path(__file__).with_name("4685306.json").read_text())
pytestmark = pytest.mark.slow


def lacking(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def test_every_command_and_flag_stays():
    assert set(RELEASED["flags"]) - surface.flags() == set()


def test_every_documented_json_key_stays(tmp_path):
    assert set(RELEASED["json_keys"]) - surface.json_keys(tmp_path) == set()


def test_the_documented_functions_on_logs(tmp_path):
    reading = {
        "format": None,
        "block_tokens": None,
        "tokenizer": None,
        "columns": {},
        "time_unit": None,
        "day_first": None,
    }
    trace = cachecliff.read_trace(LOG, **reading, cache_generated=False, ids=None, lengths_only=True)
    held = "requests block_tokens offsets blocks prompt_tokens output_tokens times_s spread_times_s tick_s think_s"
    assert lacking(trace, f"{held} conversations sources assumptions warnings") == []
    assert len(trace.to_frame()) == trace.requests

    replay = {
        "tier_tokens": 10**5,
        "warmup": 1,
        "optimal": True,
        "order": "time",
        "interleave": None,
        "requests": 500,
        "regroup": None,
    }
    answer = cachecliff.headroom(trace, gpu_tokens="128k", **replay)
    assert answer.as_dict()["engine"]["headroom_pp"] == answer.engine.headroom_pp
    assert (
        min(answer.engine_curve.hits_at(4_096), answer.flat_curve.hits_at(4_096), len(answer.to_frame())) > 0
    )

    converted = cachecliff.convert(LOG, tmp_path / "chat.cctrace", key=b"k" * 32)
    assert lacking(converted, "path sha256 size_bytes requests block_tokens assumptions") == []
    found = cachecliff.diagnose(str(LOG), gpu_tokens="128k")
    assert found.missed_tokens.evicted > 0 and found.advice[0] and len(found.periods_frame())
    assert lacking(found, "to_frame groups_frame") == []


def test_the_documented_functions_on_servers():
    trace = cachecliff.read_trace(LOG)
    found = cachecliff.plan(
        trace, "llama-3.1-8b", ["h100=2.50/h"], "2s", tiers=["ddr=1TB,price=4/GB"], tp=[1], rate_scale=2
    )
    assert found.plan.cost_per_hour >= 2.5 * found.plan.replicas > 0
    run = cachecliff.simulate(
        trace, model="llama-3.1-8b", gpu="h100", replicas=2, tiers=["ddr=256GB"], rate_scale=20
    )
    assert run.ttft_s.p99 > run.to_frame().groupby("replica").ttft_s.mean().min() > 0
    scenario = cachecliff.load_scenario(str(SCENARIO), tp=2)
    assert lacking(cachecliff.size(scenario), "recommendation") == []
    sizes, speeds = np.geomspace(1e9, 1e13, 3)[:, None], np.geomspace(1e9, 1e12, 4)
    assert cachecliff.sweep_ttft(scenario, sizes, speeds).shape == (3, 4)
