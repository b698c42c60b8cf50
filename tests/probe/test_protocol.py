import json
from dataclasses import make_dataclass, replace
from pathlib import Path

import pytest

from cachecliff import InputError
from cachecliff.files import json_bytes, read_json
from cachecliff.probe.experiments import set_conflict
from cachecliff.probe.kinds import EXPERIMENTS, parse_protocol, read_seal, wording_id
from cachecliff.probe.protocol import KINDS, Protocol
from cachecliff.records import decode

MIB = 2**20
SEALS = sorted((Path(__file__).parents[2] / "results/published").rglob("seal.json"))


def test_cuda_default_is_the_published_campaign():
    protocol = parse_protocol({"device": "cuda"})
    assert protocol.blob_bytes(96 * MIB) == (24 * MIB, 48 * MIB, 96 * MIB)
    assert (len(protocol.levels), protocol.repeats) == (14, 20)
    assert protocol.arms == ("unprotected", "protected")
    assert protocol.low_confidence == (0.25,)
    assert {mib * MIB for mib in (0, 8, 12, 48, 64, 96)} <= set(protocol.pollution_bytes(96 * MIB))


def test_another_device_scales_by_its_own_l2():
    assert parse_protocol({"device": "cuda"}).blob_bytes(50 * MIB) == (25 * MIB // 2, 25 * MIB, 50 * MIB)


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind):
    protocol = parse_protocol({"kind": kind, "model": "NVIDIA L40S", "l2_bytes": 96 * MIB, "seed": 3})
    assert parse_protocol(json.loads(json.dumps(protocol.to_json()))) == protocol
    assert (protocol.decision_rule is None) == (kind == "survival")


@pytest.mark.parametrize("path", SEALS, ids=lambda path: path.parent.name)
def test_a_new_field_or_a_reworded_rule_changes_no_published_protocol(path, monkeypatch):
    """A request's digest is that of these bytes."""
    stored = read_json(path)["protocol"]
    grown = make_dataclass("Grown", [("warm_ups", int, 3)], bases=(Protocol,), frozen=True)
    monkeypatch.setitem(EXPERIMENTS, "set-conflict", replace(set_conflict.EXPERIMENT, rule="Other words."))
    for protocol in (
        grown(**vars(parse_protocol(stored))),
        decode(grown, stored, path),
        read_seal(path).protocol,
    ):
        assert json_bytes(protocol.to_json()) == json_bytes(stored)
    proposed = parse_protocol(stored | {"decision_rule": None})
    assert proposed == read_seal(path).protocol
    assert (proposed.decision_rule == "Other words.") == (stored["kind"] == "set-conflict")


@pytest.mark.parametrize("kind", KINDS[1:])
def test_todays_wording_is_listed_so_that_its_seals_outlive_it(kind):
    assert wording_id(EXPERIMENTS[kind].rule) in EXPERIMENTS[kind].wordings


def test_order_and_spelling_of_shares_do_not_change_what_is_sealed():
    one = parse_protocol({"blobs": [1, 0.5], "repeats": 20})
    other = parse_protocol({"blobs": [0.5, 1.0], "repeats": 20.0})
    assert json.dumps(one.to_json()) == json.dumps(other.to_json())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([], "must be an object"),
        ({"repeat": 5}, "Did you mean 'repeats'"),
        ({"device": "CUDA"}, "Did you mean 'cuda'"),
        ({"device": ["cpu"]}, "unknown protocol device"),
        ({"blobs": [25.2]}, "a share of the L2"),
        ({"blobs": 0.5}, "must be a list"),
        ({"blobs": []}, "blobs is empty"),
        ({"blobs": [0.5, 0.5]}, "apart"),
        ({"blobs": [float("nan")]}, "must be a number"),
        ({"levels": [0.1, 0.5, 1]}, "one of them 0"),
        ({"repeats": 2}, "from 5 to 200"),
        ({"repeats": "20"}, "whole number"),
        ({"repeats": 20.5}, "whole number"),
        ({"seed": True}, "whole number"),
        ({"model": " "}, "must be text"),
        ({"low_confidence": [0.3]}, "not in blobs"),
        ({"arms": "unprotected"}, "a list of names"),
        ({"arms": ["unprotected", "unprotected"]}, "twice"),
        ({"arms": ["unprotected", "protected"]}, "on cpu has no arm"),
        ({"device": "cuda", "arms": ["protected"]}, "must include unprotected"),
        ({"device": "cuda", "tries": 3}, "tries must be 1"),
        ({"kind": "byte-true", "device": "cpu"}, 'need "device": "cuda"'),
        ({"kind": "byte-true", "arms": ["unprotected", "protected"]}, "only unprotected"),
        ({"kind": "byte-true", "decision_rule": "it always agrees"}, "is fixed"),
        ({"kind": "set-conflict", "set_asides": []}, "set_asides is empty"),
        ({"arms": ["unprotected", "writes"]}, "no arm 'writes'"),
        ({"kind": "pollution", "device": "cpu", "arms": ["unprotected", "evict-first"]}, "on cpu has no arm"),
        ({"kind": "pollution", "arms": ["unprotected"]}, "needs a polluter"),
        ({"kind": "step-times", "blobs": [0.5]}, "blobs means nothing"),
        ({"kind": "step-times", "models": ["gpt-2"]}, "must name some of llama"),
        ({"kind": "step-times", "prefills": [128]}, "pairs of whole numbers"),
        ({"kind": "step-times", "decodes": []}, "give at least one"),
        ({"kind": "step-times", "decodes": [[1, 0]]}, "needs a context"),
        ({"tolerance": 0.2}, "means nothing to a survival protocol"),
        ({"levels": [step / 50 for step in range(100)], "repeats": 200}, "the most is"),
    ],
)
def test_refuses(given, said):
    with pytest.raises(InputError, match=said):
        parse_protocol(given)


@pytest.mark.parametrize("model", ["NVIDIA L40S", "L40S", "nvidia  l40s"])
def test_model_matches_whatever_its_case_or_maker(model):
    protocol = parse_protocol({"device": "cuda", "model": model})
    protocol.require_device("NVIDIA L40S", 96 * MIB)
    for other in ("NVIDIA L40", "NVIDIA L4", "NVIDIA L40S MIG 1g.12gb"):
        with pytest.raises(InputError, match=other):
            protocol.require_device(other, 96 * MIB)


def test_l40_is_not_an_l40s():
    with pytest.raises(InputError, match="'L40', but this device is 'NVIDIA L40S'"):
        parse_protocol({"device": "cuda", "model": "L40"}).require_device("NVIDIA L40S", 96 * MIB)


def test_same_name_with_another_l2_is_refused():
    with pytest.raises(InputError, match="2,097,152"):
        parse_protocol({"l2_bytes": MIB}).require_device("Some CPU", 2 * MIB)
