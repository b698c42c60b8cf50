"""Planted faults are placed, and priced as a replay of the log without them prices them. Clean logs stay quiet."""

import json
import random

import numpy as np
import pytest

from cachecliff import diagnose
from cachecliff.reuse.diagnosis.alignment import gaps_between
from cachecliff.reuse.diagnosis.fields import FieldReader
from reuse import planted
from reuse.planted import clock, traffic
from traces.logs import write

SYSTEM = "message 0 (system) at character "
MIDDLE = planted.prose("app", 300).index(" ", len(planted.prose("app", 300)) // 3)
END = len(planted.prose("app", 300))
FAULTS = {
    "seconds": ("chat", clock(), {}, "clock", f"{SYSTEM}14"),
    "microseconds": (
        "question",
        clock("%Y-%m-%dT%H:%M:%S.%fZ", "middle"),
        {},
        "clock",
        f"{SYSTEM}{MIDDLE + 14}",
    ),
    "minutes": ("chat", clock("%H:%M", "end"), {}, "clock", f"{SYSTEM}{END + 14:,}"),
    "hours": ("chat", clock("%B %d, %Y, %I %p"), {"step_s": 300}, "clock", f"{SYSTEM}14"),
    "days": ("question", clock("%A, %d %B %Y"), {"step_s": 20_000}, "clock", f"{SYSTEM}14"),
    "request id": ("chat", planted.request_id, {}, "id", f"{SYSTEM}9"),
    "session id": ("chat", planted.session_id, {}, "id", f"{SYSTEM}{MIDDLE + 8}"),
    "name": ("question", planted.user_name, {}, "changing text", f"{SYSTEM}22"),
    "tool order": ("agent", planted.shuffled_tools, {}, "reordered tools", "the tool list"),
    "clock in a tool": ("agent", planted.dated_tool, {}, "clock", "the tool list"),
    "tool choice": ("agent", planted.chosen_tools, {}, "changed tools", "the tool list"),
    "tool keys": ("tools", planted.shuffled_keys, {}, "reordered keys", "the tool list"),
    "window": ("chat", planted.sliding_window, {}, "truncated history", "message 1 (user)"),
    "window after the task": (
        "agent",
        planted.window_after_the_task,
        {},
        "truncated history",
        "message 2 (assistant)",
    ),
    "cleared results": ("agent", planted.cleared_results, {}, "edited history", "tool"),
    "rewritten reply": ("chat", planted.rewritten_reply, {}, "edited history", "message 2 (assistant)"),
}


def logs(style, faults, **options):
    options = {"conversations": 5 if style in ("chat", "agent") else 30} | options
    return traffic(style, faults, **options), traffic(style, **options)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *((name, "words") for name in FAULTS),
        *((name, "bytes") for name in ("minutes", "session id", "window")),
    ],
)
def test_a_fault_is_named_placed_and_priced(name, tokens, run):
    style, fault, options, kind, where = FAULTS[name]
    answer, saved = run(*logs(style, [fault], **options), tokens)
    (found,) = answer.breaks
    assert (found.kind, where in found.where) == (kind, True), found.where
    assert found.recoverable_tokens == pytest.approx(saved, rel=0.1)
    assert answer.missed_tokens.broken_prefix == pytest.approx(saved, rel=0.1)
    assert answer.advice[0] == found.fix


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("seconds", "clock"),
        ("hours", "clock"),
        ("request id", "id"),
        ("session id", "id"),
        ("tool order", "reordered text"),
        ("tool keys", "reordered text"),
        ("window", "truncated history"),
        ("rewritten reply", "edited history"),
    ],
)
def test_token_ids_alone_show_the_fault(name, kind, run):
    style, fault, options, *_ = FAULTS[name]
    answer, saved = run(*logs(style, [fault], **options), "ids")
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        (kind, pytest.approx(saved, rel=0.1))
    ]


@pytest.mark.parametrize("tokens", ["words", "ids"])
@pytest.mark.parametrize("style", planted.STYLES)
def test_a_clean_log_raises_no_alarm(style, tokens, run):
    answer, _ = run(logs(style, [], seed=1)[0], tokens=tokens)
    assert (answer.breaks, answer.missed_tokens.broken_prefix) == ((), 0)
    assert answer.advice[0].startswith("Nothing")


def test_documents_that_now_and_then_meet_in_another_order_are_not_shuffled(run):
    assert run(traffic("a message for each document", [], 60, seed=5), tokens="ids")[0].breaks == ()


def test_a_new_version_of_the_system_prompt_is_no_break(run):
    def release(row, draw):
        row["messages"][0]["content"] = "Be brief. " + row["messages"][0]["content"]

    assert run(logs("question", [release], since=0.5)[0])[0].breaks == ()


def test_a_window_that_repeats_only_one_short_message(run):
    def last_exchange(row, draw):
        row["messages"][1:] = row["messages"][1:][-3:]

    answer, saved = run(traffic("chat", [last_exchange], 10), traffic("chat", [], 10))
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        ("truncated history", pytest.approx(saved, rel=0.1))
    ]


def test_restored_history_adds_more_hits_than_it_saves(run):
    faulty, mended = logs("chat", [planted.sliding_window])
    before, after = run(faulty)[0], run(mended)[0]
    (found,) = before.breaks
    assert found.added_hit_tokens == pytest.approx(after.hit_tokens - before.hit_tokens, rel=0.1)
    assert found.added_hit_tokens > 2 * found.recoverable_tokens


@pytest.mark.parametrize("tokens", ["bytes", "ids"])
@pytest.mark.parametrize(("words", "kinds"), [(100, []), (400, ["changing text"])])
def test_text_after_the_question_is_a_break_only_if_it_is_much_of_the_prompt(words, kinds, tokens, run):
    def close(row, draw):
        row["messages"][-1]["content"] += planted.prose("closing", words)

    assert [each.kind for each in run(logs("question", [close])[0], tokens=tokens)[0].breaks] == kinds


def test_a_date_that_the_template_writes(tmp_path):
    model = planted.write_tokenizer(tmp_path / "model", 0)
    write(
        tmp_path / "model/chat_template.jinja", "Today: {{ strftime_now('%d %b %Y') }}\n" + planted.TEMPLATE
    )
    (found,) = diagnose(
        write(tmp_path / "log", traffic("question", [], 4, step_s=86_400)), tokenizer=model
    ).breaks
    assert (found.kind, found.place.part, found.requests) == ("clock", "template", 3)
    assert found.fix.startswith("The chat template writes the date")


def test_json_keys_in_a_message(run):
    answer, saved = run(*(traffic("question", [planted.settings(shuffle)], 20) for shuffle in (True, False)))
    assert [(each.kind, each.place.role) for each in answer.breaks] == [("reordered keys", "system")]
    assert answer.breaks[0].recoverable_tokens == pytest.approx(saved, rel=0.1)


def test_long_text_before_fixed_text_is_priced_as_moved_behind_it(run):
    def behind(row, draw):
        row["messages"][-1]["content"] += planted.prose((row["chat"], "profile"), 160)

    answer, saved = run(traffic("question", [planted.profile], 20), traffic("question", [behind], 20))
    assert [(each.kind, each.recoverable_tokens) for each in answer.breaks] == [
        ("changing text", pytest.approx(saved, rel=0.1))
    ]


def test_faults_in_the_same_prompts_add_up_and_name_what_hides_them(run):
    faulty, mended = logs("agent", [clock(), planted.shuffled_tools, planted.cleared_results])
    answer, saved = run(faulty, mended)
    found = {each.kind: each for each in answer.breaks}
    assert found.keys() == {"clock", "reordered tools", "edited history"}
    assert sum(each.recoverable_tokens for each in answer.breaks) == pytest.approx(saved, rel=0.1)
    assert found["reordered tools"].after == (found["clock"].fault,)
    assert found["reordered tools"].alone_tokens < 0.01 * saved
    _, without_clock = run(faulty, logs("agent", [planted.shuffled_tools, planted.cleared_results])[0])
    assert found["clock"].recoverable_tokens == pytest.approx(without_clock, rel=0.1)


@pytest.mark.parametrize("gpu_tokens", [4096, "10M"])
def test_a_fault_that_starts_midway_in_one_group(gpu_tokens, run):
    others = traffic("few documents", conversations=20, app="search")
    faulty, mended = (
        sorted(rows + others, key=lambda row: row["timestamp"]) for rows in logs("chat", [clock()], since=0.5)
    )
    answer, saved = run(faulty, mended, by="app", gpu_tokens=gpu_tokens)
    (found,) = answer.breaks
    first = next(at for at, row in enumerate(faulty) if "Current time" in json.dumps(row))
    assert (found.group, found.kind, found.first.request, found.since) == (
        "app",
        "clock",
        first,
        "2025-10-09T08:55:09Z",
    )
    assert found.recoverable_tokens == pytest.approx(saved, rel=0.1)
    assert {each.group: each.missed_tokens.broken_prefix > 0 for each in answer.groups} == {
        "app": True,
        "search": False,
    }
    assert not any(
        each.missed_tokens.broken_prefix for each in answer.periods if each.start.request < first - 4
    )


def test_prompt_text_is_shown_only_on_request_and_only_on_the_terminal(cli, tokenizers, tmp_path):
    rows = logs("question", [clock()])[0]
    flags = ("diagnose", write(tmp_path / "log.jsonl", rows), "--tokenizer", tokenizers["words"])
    shown = cli(*flags, "--show-text", "--report", tmp_path / "page.html").out
    assert "2025-10-09 08:53:2«7»" in shown
    assert "What to change\n- Remove the date or time from message 0 (system)" in shown
    for output in (cli(*flags, "-v").out, cli(*flags, "--json").out, (tmp_path / "page.html").read_text()):
        assert "Current time" not in output and rows[0]["messages"][0]["content"][40:60] not in output
    assert cli(*flags, "--show-text", "--json").code == 2
    assert "excerpt" not in json.dumps(diagnose(flags[1], tokenizer=flags[3], show_text=True).as_dict())


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("2025-01-31T23:59:59.120Z", "2025-02-01T00:00:01.993Z", "clock"),
        ("Friday, January 31st, 2025", "Saturday, February 1st, 2025", "clock"),
        ("31 Jan 2025", "01 Feb 2025", "clock"),
        ("31/01/2025 11:59 PM", "01/02/2025 12:00 AM", "clock"),
        ("1738367999123", "1738368001993", "clock"),
        ("20250131_235959", "20250201_000001", "clock"),
        ("2025年1月31日", "2025年2月1日", "clock"),
        ("toolu_01A09q90qw90lq917835", "toolu_01T1x1fJ34qAmk2tNTrN", "id"),
        ("aXbQwErTyKlMnB", "ZpoiUyTrEwQasD", "id"),
        ("17", "18", "number"),
        ("Alice", "Bob", None),
    ],
)
def test_fields(old, new, kind):
    def tokens(text):
        return np.array(list(map(ord, text)), np.uint32)

    reader = FieldReader(lambda own: "".join(map(chr, own)))
    differs = reader.difference(tokens(f"It is: {new}. Be kind."), 7, 7 + len(new), tokens(old))
    assert (differs.fields, differs.alone) == (((kind,), True) if kind else ((), False))


@pytest.mark.parametrize("seed", range(20))
def test_the_gaps_turn_one_prompt_into_the_other(seed):
    draw = random.Random(seed)
    vocabulary = draw.choice([2, 30, 5000])
    old = [draw.randrange(vocabulary) for _ in range(600)]
    new = list(old)
    for _ in range(draw.randint(1, 5)):
        start = draw.randrange(len(new) - 100)
        own = new[start : start + draw.randrange(80)]
        new[start : start + len(own)] = draw.choice([[], own[::-1], own * 2, [vocabulary] * 9])
    shared = next((at for at, pair in enumerate(zip(new, old, strict=False)) if pair[0] != pair[1]), 0)
    at = old_at = shared
    for gap in gaps_between(np.array(new, np.uint32), np.array(old, np.uint32), shared):
        assert (gap.start, gap.old_start) == (at, old_at) and min(gap.added, gap.removed, gap.run) >= 0
        at, old_at = gap.end + gap.run, gap.old_end + gap.run
        assert new[gap.end : at] == old[gap.old_end : old_at]
    assert min(len(new) - at, len(old) - old_at) < 12  # Too short to be a run.
