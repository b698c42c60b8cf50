"""Every missed token has one cause, and the server's own record is explained."""

import json
import random

import pytest

from cachecliff import diagnose, headroom
from cachecliff.errors import InputError
from cachecliff.traces import read_trace
from traces.logs import CHAT, row, write


def test_each_cause_by_hand(cli, tmp_path):
    first, other = list(range(40)), list(range(100, 170))
    rows = [
        {"prompt_token_ids": first, "model": "a", "team": "x"},  # 32 new, 8 partial
        {"prompt_token_ids": first, "model": "a", "team": "x"},  # 32 hit, 8 partial
        {"prompt_token_ids": other, "model": "a", "team": "\x1b[2J"},  # 64 new, 6 partial
        {"prompt_token_ids": first, "model": "a", "team": "x"},  # 32 evicted, 8 partial
        {
            "prompt_token_ids": first[:32],
            "model": "b",
            "team": "x",
        },  # 16 split, and the last block is computed
    ]
    flags = ("diagnose", write(tmp_path / "log.jsonl", rows), "--gpu-tokens", 64, "--by", "team")
    answer = json.loads(cli(*flags, "--json").out)
    causes = {"new_content": 96, "evicted": 32, "broken_prefix": 0, "split_cache": 16, "partial_block": 46}
    assert (answer["prompt_tokens"], answer["hit_tokens"], answer["missed_tokens"]) == (222, 32, causes)
    assert (answer["breaks"], answer["split_by"], answer["oversized"]["requests"]) == ([], ["model"], 1)
    for rows in (answer["groups"], answer["periods"]):
        assert {cause: sum(each["missed_tokens"][cause] for each in rows) for cause in causes} == causes
    words = cli(*flags).out
    assert "1 prompt is longer than the GPU cache" in words and "\x1b" not in words


def test_block_ids_agree_with_headroom_from_a_path_or_a_trace():
    engine = headroom(read_trace(CHAT), gpu_tokens="100k").engine
    for log in (CHAT, read_trace(CHAT)):
        answer = diagnose(log, gpu_tokens="100k")
        assert answer.hit_tokens == engine.gpu_hit_tokens
        assert answer.missed_tokens.evicted == engine.reachable_tokens - engine.gpu_hit_tokens
        assert answer.capacity_tokens == engine.captures[1].total_tokens
    assert len(repr(answer).splitlines()) <= 6
    assert answer.periods_frame().hit_tokens.sum() == answer.hit_tokens
    assert answer.to_frame().empty and answer.groups_frame().empty
    with pytest.raises(InputError, match="log's path"):
        diagnose(read_trace(CHAT), by="model")


def test_only_a_cache_size_that_was_given_leads_to_buying_more():
    assert diagnose(CHAT, gpu_tokens=65_536).advice[0].startswith("Add cache")
    assert diagnose(CHAT).advice[0].startswith("Give your server's cache size")


def test_ids_show_that_a_conversation_left_its_last_prompt(tmp_path):
    turns = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6], [1, 7, 8, 9, 10, 11, 12]]
    answer = diagnose(write(tmp_path / "log", [row(ids, at, session_id="a") for at, ids in enumerate(turns)]))
    assert (answer.departures.requests, answer.departures.most_tokens) == (1, 64)


def test_weka(cli, real_file):
    words = cli("diagnose", real_file("weka"), "--by", "model").out
    assert len(words.splitlines()) <= 36
    flowing = " ".join(words.split())
    for expected in ("8.2% of prompt tokens hit", "is eviction, with 81.7%", "with 65% of the prompt tokens"):
        assert expected in flowing


def served(policy):
    """Conversations that share a system prompt, with the hits of a slow, obvious server."""
    draw, rows, time_s = random.Random(0), [], 0.0
    replicas = [{} for _ in range(4 if policy == "scattered" else 1)]
    lengths = {}
    for at in range(600):
        # Quiet and busy spells, without which an expiry looks just like a small cache.
        time_s += draw.expovariate(1.0 if at // 100 % 2 else 0.1)
        name = at // 6 + draw.randrange(12)
        lengths[name] = lengths.get(name, 4) + 6
        ids = [0, 1, *(1000 * (name + 1) + depth for depth in range(lengths[name]))]
        cache, hits = draw.choice(replicas), 0
        while ids[hits] in cache and (policy != "expiring" or time_s - cache[ids[hits]] <= 30):
            hits += 1
        for block in reversed(ids):
            cache.pop(block, None)
            cache[block] = time_s
        for block in list(cache)[: -200 if policy == "small" else 0]:
            del cache[block]
        cached = {"off": 0, "warm": 16 * (len(ids) - 1)}.get(policy, 16 * hits)
        rows.append(row(ids, round(time_s * 1e3), usage={"prompt_tokens_details": {"cached_tokens": cached}}))
    return rows


@pytest.mark.parametrize(
    ("policy", "explanation", "figure"),
    [
        ("large", "no shortfall", None),
        ("warm", "above the ceiling", None),
        ("off", "nothing cached", None),
        ("small", "capacity", 3200),
        ("expiring", "expiry", 30),
        ("scattered", "something else", None),
    ],
)
def test_the_servers_own_record_is_explained(policy, explanation, figure, cli, tmp_path):
    log = write(tmp_path / "log.jsonl", served(policy))
    answer = diagnose(log, gpu_tokens=2048)
    recorded = answer.recorded
    assert answer.advice[0].startswith("Add no cache") == (policy in ("large", "warm"))
    assert recorded.explanation == explanation
    assert (recorded.capacity_tokens or recorded.expiry_s) == (figure and pytest.approx(figure, rel=0.02))
    assert (
        f"The server recorded {recorded.recorded_hit_tokens / recorded.prompt_tokens:.1%}"
        in cli("diagnose", log).out
    )
