"""The ways in which agents were reported to lose their cache, and the same ways in other shapes.

The logs in faults/ are synthetic. Each was made after the public report that is named beside it, and its right
figures come from a separate replay.
"""

import json
import random
from pathlib import Path

import pytest

from cachecliff import diagnose, headroom
from reuse import planted
from reuse.planted import prose, traffic
from traces.logs import FAULTS, ROOT, write

OWN = Path(__file__).with_name("faults")
TOK, THINKING = ROOT / "tests/traces/reported/tok", OWN / "tok-think"
REPORTED = {
    # github.com/NousResearch/hermes-agent/pull/97889
    "pruned-screenshots": (TOK, 24_656, "edited history", 46_264, "Keep earlier images"),
    # github.com/openclaw/openclaw/pull/58038
    "pruned-images": (TOK, 51_792, "edited history", 16_154, "Keep earlier images"),
    # github.com/QwenLM/Qwen3.8/issues/131
    "template-empty-think": (THINKING, 167_872, "edited history", 14_769, "the chat template writes earlier"),
    "template-empty-think.control": (THINKING, 386_368, "edited history", 22_732, "the chat template writes"),
    # github.com/anomalyco/opencode/issues/43249 and 25120
    "compaction-flattened": (TOK, 110_864, "pasted history", 20_224, "Do not paste"),
    "compaction-own-prompt": (
        TOK,
        110_240,
        "dropped system prompt or tools",
        20_756,
        "Keep the system prompt and tools",
    ),
    # github.com/kubernetes-sigs/inference-perf/issues/649
    "retokenised-replies": (None, 8_928, "retokenised reply", 5_646, "as the token ids"),
}


def reported(name, tokenizer=None):
    (log,) = [*OWN.glob(f"{name}.jsonl.*"), *FAULTS.glob(f"{name}.jsonl.*")]
    return diagnose(log, tokenizer=tokenizer, gpu_tokens="1000k")


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_fault_is_named_and_priced(name):
    tokenizer, hits, kind, price, advice = REPORTED[name]
    answer = reported(name, tokenizer)
    assert answer.hit_tokens == hits
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        (kind, pytest.approx(price, rel=0.01))
    ]
    assert advice in json.loads(json.dumps(answer.as_dict()))["advice"][0]
    assert ("template" in answer.breaks[0].where) == (tokenizer == THINKING)


def test_replies_that_come_back_as_they_were_are_no_break():
    assert reported("retokenised-replies.control").breaks == ()


def test_lengths_do_not_show_expiry_where_a_clock_could_be_the_cause():
    # github.com/earendil-works/pi/issues/1873
    answer = reported("clock-looks-like-expiry")
    assert (answer.recorded.explanation, answer.recorded.expiry_s) == (
        "a changing prompt or the server",
        None,
    )
    assert "Look for a clock" in answer.advice[0]


def test_a_server_that_counts_in_steps_has_no_shortfall():
    assert reported("rounded-cache-counts").recorded.explanation == "above the ceiling"


def sessions(cached, seed=0):
    """Lengths alone. `cached` gives what the server found of the last prompt, from its time and this one's."""
    draw, rows = random.Random(seed), []
    for session in range(6):
        time_s, tokens = 1_767_000_000 + 500 * session, 0
        for _ in range(40):
            then, last = time_s, tokens
            time_s += draw.choice([3, 8, 20, 45, 400, 900]) * draw.uniform(0.9, 1.1)
            tokens += draw.randrange(300, 900)
            counts = {"prompt_tokens": tokens, "cached_tokens": cached(last, then, time_s, draw)}
            rows.append({"timestamp": round(time_s, 2), "session_id": session} | counts)
    return rows


SERVERS = {
    "expiry": (lambda last, then, now, draw: last * (now - then < 300), "expiry"),
    "expiry in steps": (lambda last, then, now, draw: last // 128 * 128 * (now - then < 300), "expiry"),
    "minutes": (
        lambda last, then, now, draw: last * (now // 60 == then // 60),
        "a changing prompt or the server",
    ),
    "ten minutes": (
        lambda last, then, now, draw: last * (now // 600 == then // 600),
        "a changing prompt or the server",
    ),
    "routing": (
        lambda last, then, now, draw: last * (draw.random() < 0.5),
        "a changing prompt or the server",
    ),
    "steps of 1,024": (lambda last, then, now, draw: last // 1024 * 1024, "no shortfall"),
}


@pytest.mark.parametrize("name", SERVERS)
def test_what_lengths_show_of_a_server(name, cli, tmp_path):
    cached, explanation = SERVERS[name]
    log = write(tmp_path / "log.jsonl", sessions(cached))
    assert diagnose(log, gpu_tokens="10M").recorded.explanation == explanation
    words = " ".join(cli("diagnose", log, "--gpu-tokens", "10M").out.split())
    assert ("would look the same" in words) == (explanation != "no shortfall")


ASK = prose("summarise", 60)


def _labelled(history):
    return "\n\n".join(f"{each['role'].title()}: {each['content']}" for each in history)


COMPACTIONS = {
    "labelled": lambda system, history: [{"role": "user", "content": f"{ASK}\n{_labelled(history)}"}],
    "instruction last": lambda system, history: [{"role": "user", "content": f"{_labelled(history)}\n{ASK}"}],
    "json": lambda system, history: [
        {"role": "system", "content": ASK},
        {"role": "user", "content": json.dumps(history, indent=1)},
    ],
    "same system prompt": lambda system, history: [
        system,
        {"role": "user", "content": f"<history>{_labelled(history)}</history>{ASK}"},
    ],
    "own system prompt": lambda system, history: [{"role": "system", "content": ASK}, *history],
    "no system prompt": lambda system, history: [*history, {"role": "user", "content": ASK}],
    "no tools": lambda system, history: [system, *history, {"role": "user", "content": ASK}],
}


@pytest.mark.parametrize(("style", "is_named"), [("chat", False), ("agent", False), ("agent", True)])
@pytest.mark.parametrize("name", COMPACTIONS)
def test_compaction_in_other_shapes(name, style, is_named, run):
    rows = [row | {"tools": planted.TOOLS} for row in traffic(style, conversations=4)]
    for row in rows if is_named else ():
        row["session_id"] = row["messages"][1]["content"][:20]
    longest = max(len(row["messages"]) for row in rows)
    faulty, mended = list(rows), list(rows)
    for row in (row for row in rows if len(row["messages"]) == longest):
        system, *history = row["messages"]
        later = row | {"timestamp": row["timestamp"] + 1}
        faulty.append(later | {"tools": None, "messages": COMPACTIONS[name](system, history)})
        mended.append(later | {"messages": [system, *history, {"role": "user", "content": ASK}]})
    answer, saved = run(faulty, mended)
    is_pasted = not name.startswith(("own", "no"))
    kind = "pasted history" if is_pasted else "dropped system prompt or tools"
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        (kind, pytest.approx(saved, rel=0.1))
    ]
    if not is_pasted:
        assert answer.breaks[0].place.part == ("tools" if name == "no tools" else "system prompt and tools")


RETURNS = {
    "as it was": (lambda reply: reply, False),
    "one token split": (lambda reply: [*reply[:40], 1, 2, *reply[41:]], True),
    "first token lost": (lambda reply: reply[1:], True),
    "every 20th differs": (
        lambda reply: [3 if at % 20 == 9 else each for at, each in enumerate(reply)],
        True,
    ),
    "only the end token differs": (lambda reply: [*reply[:-1], 3], False),
    "reasoning dropped": (lambda reply: reply[150:], False),
    "another reply": (lambda reply: reply[::-1], False),
}


@pytest.mark.parametrize("name", RETURNS)
def test_replies_in_other_shapes(name, tmp_path):
    def log(returned):
        draw, rows = random.Random(0), []
        prompts = [draw.sample(range(10, 50_000), 100) for _ in range(3)]
        for _ in range(5):
            for at, prompt in enumerate(prompts):
                reply = draw.sample(range(10, 50_000), 400)
                rows.append({"input_ids": prompt, "output_ids": reply})
                prompts[at] = [*prompt, *returned(reply), *draw.sample(range(10, 50_000), 30)]
        return write(tmp_path / "log.jsonl", rows)

    def computed(returned):
        engine = headroom(log(returned), cache_generated=True, gpu_tokens="1M").engine
        return engine.prompt_tokens - engine.gpu_hit_tokens

    returned, is_fault = RETURNS[name]
    saved = computed(returned) - computed(list)
    found = [(each.kind, each.recoverable_tokens) for each in diagnose(log(returned), gpu_tokens="1M").breaks]
    assert found == [("retokenised reply", pytest.approx(saved, rel=0.05))] * is_fault


@pytest.mark.parametrize(("kept", "stub"), [(2, "[image]"), (3, ""), (2, prose("stub", 20))])
def test_images_that_are_pruned_in_other_ways(kept, stub, run):
    def with_images(kept):
        def show(row, draw):
            asked = [each for each in row["messages"] if each["role"] == "user"]
            for age, message in enumerate(reversed(asked)):
                image = {
                    "type": "image_url",
                    "image_url": {"url": f"https://example.com/{message['content'][:20]}"},
                }
                part = image if age < kept else {"type": "text", "text": stub}
                message["content"] = [{"type": "text", "text": message["content"]}, part]

        return traffic("chat", [show], 4)

    answer, saved = run(with_images(kept), with_images(99))
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        ("edited history", pytest.approx(saved, rel=0.1))
    ]
    assert answer.advice[0].startswith("Keep earlier images")
