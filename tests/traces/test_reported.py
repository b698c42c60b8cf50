"""Faults that users reported against other tools, each also as Windows or a spreadsheet would save its log."""

import csv
import gzip
import io
import json

import pytest

from cachecliff import InputError, headroom
from cachecliff.traces import read_trace
from traces.logs import BYTES, CHAT, DATED_BYTES, LENGTHS, REPORTED, as_csv, content_of, notes_of, write

TEXT = {"tokenizer": BYTES}
TURNS = {"block_tokens": 512, "ids": "turn"}
ANTHROPIC_INPUT = {"columns": {"input": "message.usage.input_tokens"}}
LANGFUSE_COLUMNS = {
    "input": "usageDetails.input",
    "cache_read": "usageDetails.cache_read_input_tokens",
    "cache_write": "usageDetails.cache_creation_input_tokens",
}


def otel_columns(prefix=""):
    names = {"input": "gen_ai.usage.input_tokens", "conversation": "gen_ai.conversation.id"}
    return {"columns": {role: prefix + name for role, name in names.items()}}


# The log and its options, then requests, prompt tokens, reachable tokens, and GPU tokens with the hits in them.
RIGHT = [
    ("anthropic-tool-results.jsonl", TEXT, 6, 7752, 3872, (1024, 368)),
    ("billing-header.jsonl", TEXT, 4, 2140, 1536, None),
    ("lora-adapters.jsonl", {}, 4, 260, 0, None),
    ("dated-template.jsonl", {"tokenizer": DATED_BYTES}, 3, 1650, 0, None),
    *(
        ("langfuse-exclusive-input.jsonl", each, 3, 36_000, 22_000, None)
        for each in ({}, {"columns": LANGFUSE_COLUMNS})
    ),
    *(("otel-inclusive-input.jsonl", each, 3, 3600, 2192, None) for each in ({}, otel_columns())),
    *(("otel-dotted-keys.jsonl", each, 3, 3600, 2192, None) for each in ({}, otel_columns("attributes."))),
    *(("agent-repeated-rows.jsonl", each, 4, 6000, 1984, (2048, 1040)) for each in ({}, ANTHROPIC_INPUT)),
    *(("agent-mixed-rows.jsonl", each, 4, 6000, 1984, None) for each in ({}, ANTHROPIC_INPUT)),
    ("codex-events.jsonl", {}, 3, 3600, 2192, None),
    (
        "codex-events.jsonl",
        {"columns": {"input": "payload.info.last_token_usage.input_tokens"}},
        3,
        3600,
        2192,
        None,
    ),
    ("incremental-turns.jsonl", TURNS, 4, 10_240, 6144, None),
    ("first-turn-time-only.jsonl", TURNS, 4, 10_240, 6144, None),
    ("ids-cover-part.jsonl", {"block_tokens": 32, "ids": "start"}, 4, 1050, 224, None),
    ("arrival-ms.jsonl", {}, 4, 2600, 1184, (704, 128)),
    # [system] and 500 bytes, [user]look, [assistant]call=look, [tool] and 8 bytes, [assistant].
    *(
        ("responses-batch.jsonl", TEXT | each, 2, 2 * 563, 544, None)
        for each in ({}, {"columns": {"messages": "input"}})
    ),
    ("otlp-spans.json", {}, 3, 3600, 2192, None),
    ("session-payloads.json", TEXT, 2, 1034, 512, None),
    ("batched-requests.jsonl", TEXT, 2, 80, 32, None),
    ("text-in-input.jsonl", TEXT, 2, 80, 32, None),
]
REFUSED = [
    ("gateway-redacted.jsonl", TEXT, "states 5,000 prompt tokens, but its text has 36.*redacted"),
    ("incremental-turns.jsonl", {"block_tokens": 512}, "no turn shares a block.*--ids turn"),
    ("first-turn-time-only.jsonl", {"block_tokens": 512}, "no turn shares a block.*--ids turn"),
    ("ids-cover-part.jsonl", {"block_tokens": 32}, "only the start of each prompt, give --ids start"),
    ("ids-cover-part.jsonl", {}, "--ids start and --block-tokens"),
    ("kv-events.jsonl", {}, "stream of KV cache events.*omits those that were reused"),
    ("kv-events.jsonl", {"format": "tokens"}, "stream of KV cache events"),
    ("grouped-ids.jsonl", {}, "chunks of varying length(?!.*--)"),
]


def rows_of(text):
    return list(map(json.loads, text.splitlines()))


SAVED = {
    "as it is": lambda text: text,
    "by Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
    "by a database": lambda text: as_csv(rows_of(text)),
    "by a spreadsheet": lambda text: "\ufeff" + as_csv(rows_of(text), ";", flatten=True),
}


@pytest.fixture(params=SAVED)
def saved(request, tmp_path):
    return lambda name: write(tmp_path / name, SAVED[request.param]((REPORTED / name).read_text()))


@pytest.mark.parametrize(("name", "options", "requests", "tokens", "reachable", "on_gpu"), RIGHT)
def test_the_answer_is_right(saved, name, options, requests, tokens, reachable, on_gpu):
    answer = headroom(read_trace(saved(name), **options), gpu_tokens=on_gpu[0] if on_gpu else 65_536)
    assert (answer.requests, answer.engine.prompt_tokens, answer.engine.reachable_tokens) == (
        requests,
        tokens,
        reachable,
    )
    assert answer.engine.gpu_hit_tokens == (on_gpu[1] if on_gpu else reachable)


@pytest.mark.parametrize(("name", "options", "message"), REFUSED)
def test_the_refusal_names_the_cause(saved, name, options, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(name), **options)


def test_a_cache_marker_is_no_part_of_the_prompt(saved):
    marked, control = (
        read_trace(saved(f"anthropic-moving-marker{each}.jsonl"), **TEXT) for each in ("", ".control")
    )
    assert content_of(marked) == content_of(control)


def test_two_bailian_traces_share_nothing(saved):
    files = [saved(f"two-traces/{name}.jsonl") for name in "ab"]
    trace = read_trace(files)
    assert (trace.prompt_tokens.sum(), headroom(trace).engine.reachable_tokens) == (260, 0)
    assert len(set(trace.conversations)) == 4
    assert headroom(read_trace(files, ids="shared")).engine.reachable_tokens == 64


def test_a_log_beside_its_compressed_copy_is_read_once(tmp_path):
    write(tmp_path / "a.jsonl", CHAT.read_text().replace("\n", "\r\n"))
    write(tmp_path / "a.jsonl.gz", gzip.compress(CHAT.read_bytes()))
    trace = read_trace(tmp_path)
    assert content_of(trace) == content_of(read_trace(CHAT))
    assert "copy of a.jsonl: a.jsonl.gz" in notes_of(trace)


def with_times(spell):
    rows = csv.DictReader(io.StringIO(LENGTHS.read_text()))
    seconds = (read_trace(LENGTHS).in_file_order().times_ns // 10**9).tolist()
    return as_csv(
        [each | {"timestamp": spell(each["timestamp"], s)} for each, s in zip(rows, seconds, strict=True)]
    )


def test_a_clock_of_minutes_is_no_burst(read):
    trace = read(with_times(lambda text, _: text[:16]))
    assert trace.tick_s == 60
    assert trace.spread_times_s[:4].tolist() == [0, 20, 40, 60]


@pytest.mark.parametrize(
    "spell",
    [
        lambda _, s: f"{s * 1000:.5E}",
        lambda _, s: f"{s:.2E}".replace(".", ","),
        lambda _, s: f"{float(f'{s * 1000:.5E}'):.0f}",
        lambda text, _: f"{text[14:19]}.0",
    ],
)
def test_times_that_a_spreadsheet_rounded_are_refused(read, spell):
    with pytest.raises(InputError, match="a spreadsheet rounded the times"):
        read(with_times(spell))


def test_scientific_notation_is_read_where_it_is_exact(read):
    assert content_of(read(with_times(lambda _, s: f"{s * 1000:.9E}"))) == content_of(read_trace(LENGTHS))
    assert read("session,in\na,3.914E+03\na,3.92E+03\na,5E+03\n").prompt_tokens.tolist() == [3914, 3920, 5000]
    with pytest.raises(
        InputError, match=r"line 3: in is '1\.071E\+04' but must be a count with all its digits"
    ):
        read("session,in\na,3.914E+03\na,1.071E+04\n")
