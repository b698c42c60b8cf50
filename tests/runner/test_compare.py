import json

import pytest

from cachecliff.evidence import Claim, Evidence, Status
from cachecliff.files import json_bytes, sha256_bytes
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import (
    Environment,
    LedgerHead,
    Manifest,
    Predicate,
    StepInput,
    StepOutput,
    StepRecord,
)
from cachecliff.records import encode
from cachecliff.runner.closing import compare


def made(root, name, mark, value, claimed=1.0, status="reproduced", gathers=("a.json",), file="x.json"):
    run = StudyRun(root, name)
    run.results.mkdir(parents=True)
    run.receipts.mkdir(parents=True)
    data = json.dumps({"x": [value]}).encode()
    (run.results / file).write_bytes(data)
    claim = Claim("x", "X", "", 1.0, claimed, Evidence.MEASURED, Status(status), file)
    (run.results / "claims.json").write_bytes(json_bytes([claim]))
    digest = sha256_bytes(data)
    inputs = [StepInput("a", name, digest, "result") for name in gathers]
    step = StepRecord("f", {}, digest, False, (), inputs, [StepOutput("x", file, digest, mark)])
    where = Environment(time="", code_sha256=digest, packages={})
    manifest = Manifest.of(Predicate(name, digest, where, LedgerHead(0, None), (), [step]))
    run.manifest.write_bytes(json_bytes(encode(manifest)))
    return run


@pytest.mark.parametrize(
    ("mark", "value", "agrees"),
    [
        ("exact", 1.0, True),
        ("exact", 1.000001, False),
        ("tolerance", 1.000001, True),
        ("tolerance", 1.01, False),
        ("machine", 9.0, True),
    ],
)
@pytest.mark.parametrize("file", ["x.json", "load.jsonl"])
def test_files_compare_by_their_mark(tmp_path, mark, value, agrees, file):
    ours = made(tmp_path, "local", mark, value, file=file)
    found = compare(ours, made(tmp_path, "published", mark, 1.0, file=file))
    assert found.disagreements == ([] if agrees else [f"file {file}"])


@pytest.mark.parametrize(
    ("claimed", "status", "counts"),
    [(1.0, "reproduced", (1, 0, 0)), (1.01, "reproduced", (0, 0, 1)), (None, "not run", (0, 1, 0))],
)
def test_claims_compare_one_by_one(tmp_path, claimed, status, counts):
    found = compare(
        made(tmp_path, "local", "exact", 1, claimed, status), made(tmp_path, "published", "exact", 1)
    )
    assert (found.agreeing_claims, found.claims_set_apart, len(found.disagreements)) == counts


def test_a_figure_that_gathers_a_users_own_trace_is_set_apart(tmp_path):
    ours = made(tmp_path, "local", "exact", 2, gathers=("a.json", "mine.json"))
    found = compare(ours, made(tmp_path, "published", "exact", 1))
    assert (found.disagreements, found.files_set_apart) == ([], 1)
