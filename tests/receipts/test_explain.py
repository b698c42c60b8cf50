import json
import shutil

import pytest

from cachecliff.files import read_json, sha256_file
from cachecliff.runner.home import HOME

ANCHORS = "residency/fits/anchors.json"


def test_explain_leads_from_each_claim_to_its_sources(study, cli):
    def explain(*arguments):
        return cli("explain", *arguments, "--dir", study.root, "--name", "local")

    claims = read_json(study.root / "results/local/claims.json")
    logs = (HOME / "resources/sources.yaml").read_text() + sha256_file(HOME / "resources/examples/chat.jsonl")
    for claim in {claim["source"]: claim for claim in claims}.values():
        chain = json.loads(explain(claim["id"], "--json").out)
        assert (chain["claim"], chain["result"]) == (claim, claim["source"])
        inputs = [file for result in chain["results"].values() for file in result["inputs"]]
        assert all(
            chain["results"][f["name"]]["sha256"] == f["sha256"] for f in inputs if f["origin"] == "result"
        )
        sources = [file for file in inputs if file["origin"] != "result"]
        assert sources
        for file in sources:
            if file["origin"] == "trace":
                assert file["sha256"] in logs and not file["stored"]
            else:
                assert sha256_file(study.root / file["stored"]) == file["sha256"]
    shown = explain("Residency.K").out
    assert all(
        part in shown for part in ("[reconstructed]", "training:fit_training", "resources/anchors.csv")
    )
    assert "l40s.csv" not in shown
    misspelt = explain("residency.kk")
    assert (misspelt.code, "Did you mean residency.k " in misspelt.err) == (2, True)


@pytest.mark.parametrize("given", ["path", "name", "copy"])
def test_explain_takes_a_file_however_it_is_named(small, cli, tmp_path, given):
    path, run = (
        small.run.results / "residency/tests/cpu/verdict.json",
        ["--dir", small.run.root, "--name", "local"],
    )
    arguments = {
        "path": [path],
        "name": ["cpu/verdict.json", *run],
        "copy": [shutil.copy(path, tmp_path), *run],
    }
    lines = cli("explain", *arguments[given]).out.splitlines()
    assert lines[0] == f"residency/tests/cpu/verdict.json  {sha256_file(path)[:12]}  [synthetic]"
    assert any("under seal" in line for line in lines) and any(
        "training-probe.json" in line for line in lines
    )


def test_explain_vouches_for_no_altered_file(small, cli, tmp_path):
    (tmp_path / "anchors.json").write_text("{}")
    assert cli("explain", tmp_path / "anchors.json", "--dir", small.run.root, "--name", "local").code == 2
    (small.run.results / ANCHORS).write_text("{}")
    done = cli("explain", small.run.results / "residency/tests/cpu/seal.json")
    assert (done.code, f"{ANCHORS}: altered" in done.err) == (1, True)


def test_explain_takes_a_value_or_the_start_of_a_digest(cli):
    def first_line(subject):
        done = cli("explain", subject, "--dir", HOME)
        return (done.out or done.err).splitlines()[0]

    for value in ("13.004", "13.004 points", "13.0039"):
        assert first_line(value).startswith("headroom.mooncake.headroom:")
    assert first_line("22.9%").startswith("headroom.mooncake.reachable_share:")
    assert "claims have the value 0.823" in first_line("0.823")
    assert "is no claim, value, result or digest" in first_line("123.456")
    digest = sha256_file(HOME / "results/published" / ANCHORS)
    assert first_line(digest[:8].upper()).startswith(ANCHORS)
