import pytest

from cachecliff.evidence import Claim, Evidence, Finding, Status
from cachecliff.files import read_json
from cachecliff.report.claims import linked
from cachecliff.runner.home import HOME


def claim(name="a", published=1.0, ours=2.0, evidence="measured", status="differs", **keys):
    return Claim(name, "", "", published, ours, Evidence(evidence), Status(status), "f", **keys)


@pytest.mark.parametrize(
    ("keys", "standing"),
    [
        ({}, "disagrees"),
        ({"evidence": "reported"}, "disagrees"),
        ({"evidence": "reconstructed"}, "other inputs"),
        ({"evidence": "modelled"}, "other inputs"),
        ({"published": None}, "our own"),
        ({"tests_us": True}, "our own"),
        ({"status": "reproduced"}, "reproduced"),
        ({"ours": None, "status": "not run"}, "not run"),
    ],
)
def test_a_claims_standing(keys, standing):
    assert claim(**keys).standing == standing


def test_only_the_values_of_a_findings_own_claims_are_linked_and_its_text_stays_text():
    claims = [claim("a", 100, 1234.56), claim("b", None, 7), claim("c", None, 0.5)]
    finding = Finding("<i>1,234.6, not 100 on H100 or `x<y`: 7. Then 0.5.", Evidence.MEASURED, ("a", "b"))
    assert linked(finding, claims) == (
        '&lt;i&gt;<a href="#a">1,234.6</a>, not <a href="#a">100</a> on H100 or <code>x&lt;y</code>: '
        '<a href="#b">7</a>. Then 0.5.'
    )


def test_two_claims_that_round_alike_are_each_linked_in_turn():
    claims = [claim("a", None, 17.7), claim("b", None, 18.2)]
    finding = Finding("18% and 18%", Evidence.MODELLED, ("a", "b"))
    assert linked(finding, claims) == '<a href="#a">18</a>% and <a href="#b">18</a>%'


def test_each_verdict_on_the_published_cpu_is_a_measured_claim():
    results = HOME / "results" / "published"
    claims = {one["id"]: one for one in read_json(results / "claims.json")}
    for test in ("cpu", "cpu-lru", "cpu-writes"):
        verdict = read_json(results / "residency" / "tests" / test / "verdict.json")
        outcomes = verdict["outcomes"] | verdict.get("judgements", {})
        found = {key: claims[f"residency.test.{test}.{key}"] for key in outcomes}
        assert found and {key: (one["reproduced"], one["evidence"]) for key, one in found.items()} == {
            key: (outcome, "measured") for key, outcome in outcomes.items()
        }
