"""diagnose as a gate for CI, and what its answers keep to themselves."""

import json
import tracemalloc

import pytest

from cachecliff import diagnose
from cachecliff.traces import chain, spool
from cachecliff.traces.details import masked, read_detailed
from reuse import planted
from reuse.planted import clock, traffic
from traces.logs import CHAT, row, write


@pytest.fixture
def gate(cli, tokenizers, tmp_path):
    """Diagnoses one log against the baseline of another."""

    def call(before, after, *flags):
        reading = "--tokenizer", tokenizers["words"], "--by", "app"
        first = cli("diagnose", write(tmp_path / "a.jsonl", before), *reading, "--gpu-tokens", "1M", "--json")
        (tmp_path / "baseline.json").write_text(first.out, "utf-16")  # As PowerShell's > saves it.
        log = write(tmp_path / "b.jsonl", after)
        return cli("diagnose", log, *reading, "--baseline", tmp_path / "baseline.json", *flags)

    return call


def chats(*faults, **options):
    return traffic("chat", faults, 4, **options)


def test_the_least_hit_rate(cli):
    answer = json.loads(cli("diagnose", CHAT, "--json").out)
    rate = answer["hit_rate"]
    assert (rate, answer["gate"]) == (answer["hit_tokens"] / answer["prompt_tokens"], None)
    assert cli("diagnose", CHAT, "--min-hit-rate", rate).out.startswith("The gate passed.")
    failed = cli("diagnose", CHAT, "--min-hit-rate", "51%", "--json")
    assert (failed.code, json.loads(failed.out)["gate"]["passed"]) == (1, False)
    assert f"The hit rate is {rate:.2%}, below the minimum of 51.00%" in failed.err
    assert [cli("diagnose", CHAT, "--min-hit-rate", each).code for each in (80, -1, "nan")] == [2] * 3


def test_a_new_break_fails_and_is_named(gate):
    result = gate(chats(planted.session_id), chats(planted.session_id, clock()))
    lead = " ".join(result.out.partition("\n\n")[0].split())
    assert result.code == 1 and "has fallen from the baseline's" in lead
    assert lead.count("A new break") == 1 and "A new break: a clock in message 0 (system)" in lead


def test_a_new_break_fails_though_the_hit_rate_holds(gate):
    before = chats(clock()) + chats(app="other")
    after = chats(clock()) + chats(clock(), app="other")
    result = gate(before, after, "--max-fall", 1, "--json")
    (failure,) = json.loads(result.out)["gate"]["failures"]
    assert result.code == 1 and "a clock" in failure and "with app other" in failure


def test_a_known_break_that_has_moved_and_a_mended_one_pass(gate):
    assert gate(chats(clock()), chats(clock(where="middle"))).code == 0
    assert gate(chats(clock()), chats()).code == 0


def test_a_baseline_that_cannot_be_compared_is_refused(gate, cli, tmp_path):
    assert "is for a cache of 1,000,000 tokens" in gate(chats(), chats(), "--gpu-tokens", "2M").err
    assert "this log has no prompts" in cli("diagnose", CHAT, "--baseline", tmp_path / "baseline.json").err
    for text in (
        "",
        "[]",
        '{"format": "cachecliff.diagnosis", "version": 1}',
        cli("headroom", CHAT, "--json").out,
    ):
        result = cli("diagnose", CHAT, "--baseline", write(tmp_path / "other.json", text))
        assert (result.code, result.out) == (2, "") and "is no diagnosis" in result.err


def test_no_key_and_no_folder_reaches_an_answer(cli, tmp_path):
    keys = ["sk-proj-Zk3Jd8-Qp2Lm_Xv9Rt4Wy7Bn1", "sk-proj-Aa1Bb2-Cc3Dd_Ee4Ff5Gg7Bn1", "3f9a1c77e2"]
    log = write(
        tmp_path / "private/log.jsonl", [row([1, 2, at], at, api_key=keys[at % 3]) for at in range(9)]
    )
    page, flags = tmp_path / "page.html", ("diagnose", log, "--by", "api_key")
    answer = cli(*flags, "--json", "--report", page).out
    assert sorted(each["group"] for each in json.loads(answer)["groups"]) == [
        "****",
        "****7Bn1",
        "****7Bn1 (2)",
    ]
    shown = [
        answer,
        page.read_text(),
        cli(*flags, "-v").out,
        cli("diagnose", log, "--by", "file", "--json").out,
    ]
    shown += [cli("headroom", log, "--json", "--report", page).out, page.read_text()]
    assert not [secret for secret in (*keys, str(tmp_path)) for each in shown if secret in each]


@pytest.mark.parametrize(
    ("field", "value", "is_secret"),
    [
        ("user", "hf_QwErTyUiOpAsDfGhJkLzXcVbNm", True),
        ("headers.auth", "Bearer abc123", True),
        ("client", "0f3a9c5e7b1d4f6a8c2e0b9d7f5a3c1e", True),
        ("url", "https://me:hunter2@example.com/v1", True),
        ("url", "/v1/chat?api_key=abc", True),
        ("password", "swordfish", True),
        ("cache_salt", "tenant", True),
        ("api_key", "123e4567-e89b-12d3-a456-426614174000", True),
        ("session_id", "123e4567-e89b-12d3-a456-426614174000", False),
        ("api_key", "search-team-2", False),
        ("model", "meta-llama/Meta-Llama-3.1-405B-Instruct-FP8", False),
        ("plan", "Basic plan", False),
        ("api_key", "", False),
    ],
)
def test_what_looks_like_a_secret(field, value, is_secret):
    assert (masked([value], field) != (value,)) == is_secret


def test_prompts_on_disk_give_the_same_answer_in_far_less_memory(monkeypatch, tokenizers, tmp_path):
    log = write(tmp_path / "log.jsonl", traffic("agent", [clock(), planted.cleared_results], 4))
    held = diagnose(log, tokenizer=tokenizers["bytes"])
    monkeypatch.setattr(spool, "_HELD_BYTES", 1000)
    monkeypatch.setattr(chain, "_HELD_IDS", 10)
    monkeypatch.setattr("cachecliff.traces.files.json_tables.CHUNK_BYTES", 1000)
    assert diagnose(log, tokenizer=tokenizers["bytes"]) == held

    rows = [{"input_ids": list(range(at, at + 5000))} for at in range(100)]
    log = write(tmp_path / "ids.jsonl", rows)
    read_detailed(log)
    tracemalloc.start()
    _, details = read_detailed(log)
    kept_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert details.tokens[7].tolist() == rows[7]["input_ids"]
    assert kept_bytes < 100 * 5000 * 4 / 10
