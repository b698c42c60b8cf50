"""Real files that were once misread or refused, and others of their kinds."""

import json

import pytest

from cachecliff import InputError, headroom, read_trace
from traces.logs import BYTES, FAULTS, blocks_of

TEXT = {"tokenizer": BYTES}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("gemini-session.json", TEXT, (4, 27_600, 19_600)),
        ("gemini-session.json", {}, (4, 27_600, 19_600)),
        ("kimi-wire.jsonl", TEXT, (3, 63_200, 40_800)),
        ("chained-spans.json", {}, (3, 3600, 2192)),
        ("jaeger-spans.json", {}, (3, 3600, 2192)),
        ("cloudwatch-bedrock.json", TEXT, (3, 720, 384)),
        ("langfuse-gemini-request.json", TEXT, (2, 800, 304)),
        ("pruned-screenshots.jsonl.gz", TEXT, (20, 104_092, 24_656)),
        ("pruned-images.jsonl.gz", TEXT, (16, 91_338, 51_792)),
    ],
)
def test_the_right_counts(name, options, counts):
    answer = headroom(read_trace(FAULTS / name, **options))
    assert (answer.requests, answer.engine.prompt_tokens, answer.engine.reachable_tokens) == counts


def said(role, **fields):
    return {"role": role, "content": "some words " * 4} | fields


UNKNOWN_MAKES = {
    "in messages": [
        {"messages": [said("user"), said("assistant", stats={"promptTokens": 9000}), said("user")]}
    ],
    "in other rows": [
        {"kind": "ask", "prompt": "words " * 9},
        {"kind": "bill", "meter": {"tokens": {"input_new": 9000}}},
    ],
    "beside the text": [
        {"prompt": "words " * 9, "metrics": json.dumps({"llm": {"context_token_total": 9000}})}
    ],
    "in JSON that is text": [{"prompt": "words " * 9, "meta": {"raw": json.dumps({"tokens_sent": 9000})}}],
    "in a list of calls": [{"prompt": "words " * 9, "calls": [{"usage": {"prompt_tokens": 9000}}]}],
    "beside a conversation": [{"conversation": [said("user"), said("assistant")], "input_tokens": 9000}],
    "in a span": [{"attributes": {"gen_ai.input.messages": [said("user")], "llm.usage.prompt_tokens": 9000}}],
    "in a generation": [
        {"input": [said("user")], "type": "GENERATION", "usageDetails": {"promptTokenCount": 9000}}
    ],
}


@pytest.mark.parametrize("where", UNKNOWN_MAKES)
def test_text_that_is_a_small_part_of_what_the_file_states_is_refused(where, read):
    with pytest.raises(
        InputError, match=r"states 9,000, so they are not what the model was sent.* --column input=$"
    ):
        read(UNKNOWN_MAKES[where], **TEXT)
    assert read(UNKNOWN_MAKES[where], **TEXT, columns={"input": ""}).requests == 1


def test_a_smaller_gap_is_no_measurement_and_a_limit_is_no_count(read):
    row = {"prompt": "x" * 1000}
    assert read([row | {"stats": {"tokens_in_prompt": 3000}}], **TEXT).evidence == "reconstructed"
    assert read([row | {"limits": {"max_input_tokens": 128_000}}], **TEXT).evidence == "measured"


def test_counts_that_a_prompt_quotes_are_no_sign_of_a_misread(read):
    quoted = {"usage": {"input_tokens": 9000}}
    rows = [
        {"input": [{"type": "function_call_output", "call_id": "c", "output": json.dumps(quoted)}]},
        {"contents": [{"parts": [{"functionResponse": {"name": "f", "response": quoted}}]}]},
    ]
    assert [read([row], **TEXT).evidence for row in rows] == ["measured"] * 2


def test_the_tokens_of_calls_that_were_left_out_are_no_sign_of_a_misread(read):
    rows = [
        {"url": url, "session": "s", "prompt_tokens": count}
        for url, count in (("/chat", 32), ("/embeddings", 9000))
    ]
    assert read(rows).warnings == ()


def test_a_parent_that_is_still_running_is_the_same_call(read):
    spans = json.loads((FAULTS / "chained-spans.json").read_text())["spans"]
    spans[0]["end_time"] = "2026-01-05T10:01:04+00:00"
    assert read(spans).prompt_tokens.tolist() == [1200, 1400]
    untimed = [{key: value for key, value in span.items() if key != "end_time"} for span in spans]
    assert read(untimed).requests == 3


def test_with_no_end_or_reply_a_parent_of_fewer_tokens_is_an_earlier_turn(read):
    def spans(*counts):
        return [
            {"span_id": at + 1, "parent_span_id": at, "session": "s", "gen_ai.usage.input_tokens": count}
            for at, count in enumerate(counts)
        ]

    assert read(spans(100, 200, 200, 300)).prompt_tokens.tolist() == [100, 200, 300]


def test_calls_that_show_no_prompt_are_not_left_out_in_silence(read):
    def span(name, parent, **counts):
        attributes = {"gen_ai.operation.name": "chat", "session.id": "s"} | counts
        return {"span_id": name, "parent_span_id": parent, "attributes": attributes}

    counted = {"gen_ai.usage.input_tokens": 64}
    spans = [span("a", None), span("b", "a", **counted), span("c", "b"), span("streamed", None)]
    generations = [
        {"type": "GENERATION", "sessionId": "s", "usageDetails": usage} for usage in ({"input": 64}, {})
    ]
    for trace in map(read, (spans, generations)):
        assert (trace.requests, trace.left_out[-1]) == (1, ("uncounted call", 1))
        assert "neither tokens nor messages, and were left out: 1." in trace.warnings[0]


def test_one_file_may_hold_several_gemini_sessions(read):
    session = json.loads((FAULTS / "gemini-session.json").read_text())
    other = json.loads(json.dumps(session).replace('"s1"', '"s2"').replace('"id": "', '"id": "other '))
    assert headroom(read([session, other])).engine.reachable_tokens == 2 * 19_600


def test_a_jaeger_span_round_a_call_is_not_counted_too(read):
    export = json.loads((FAULTS / "jaeger-spans.json").read_text())
    outer, inner, _ = export["data"][0]["spans"]
    outer["duration"], inner["references"] = 6_000_000, [{"refType": "CHILD_OF", "spanID": outer["spanID"]}]
    assert read([export]).prompt_tokens.tolist() == [1200, 1400]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: [{"logEvents": [{"message": "START"}, *({"message": json.dumps(row)} for row in rows)]}],
        lambda rows: [{"hits": {"hits": [{"_id": 1, "_source": row} for row in rows]}}],
        lambda rows: [{"severity": "INFO", "jsonPayload": row} for row in rows],
        lambda rows: [{"@message": row} for row in rows],
        lambda rows: [{"log": json.dumps(row), "stream": "stdout"} for row in rows],
    ],
)
def test_rows_inside_a_log_services_wrapper(wrap, read):
    rows = [{"session": "s", "prompt_tokens": 16 * at} for at in (1, 2)]
    assert blocks_of(read(wrap(rows))) == [[0], [0, 1]]


def test_a_row_that_a_log_service_has_cut_is_not_passed_over(read):
    line = json.dumps({"session": "s", "prompt_tokens": 16})
    with pytest.raises(InputError, match="line 2: the record in its log is cut off"):
        read([{"log": piece} for piece in (line, line[:20], line[20:])])


def test_a_request_that_is_logged_twice_under_its_rid_counts_once(read):
    rows = [{"event": event, "rid": "a", "input_ids": [1] * 40} for event in ("received", "finished")]
    assert read(rows).requests == 1


def test_a_refusal_names_nested_fields_and_its_options_work(read):
    rows = [{"at": 1, "outer": {"call": {"blocks": [1, 2], "size": 32}}}]
    with pytest.raises(InputError, match=r"fields are: at, outer\.call\.blocks, outer\.call\.size\."):
        read(rows)
    assert read(rows, columns={"hashes": "outer.call.blocks"}, block_tokens=16).requests == 1
    log = FAULTS / "ids-cover-more.jsonl"
    with pytest.raises(InputError, match="give --ids start and --block-tokens"):
        read_trace(log)
    blocks = blocks_of(read_trace(log, ids="start", block_tokens=32))
    assert (list(map(len, blocks)), blocks[2][:13]) == ([10, 20, 21], [*range(12), 20])
    with pytest.raises(InputError, match="conversation=file") as refusal:
        read("in\n16\n32\n")
    assert "--format turns" not in str(refusal.value)


def picture(name):
    return {"type": "image", "source": {"type": "base64", "data": name}}


def test_an_image_is_sized_from_a_count_that_leaves_out_cached_tokens(read):
    first = [{"role": "user", "content": [picture("a")]}]
    second = [*first, said("assistant"), {"role": "user", "content": [picture("b"), picture("c")]}]
    usages = (
        {"input_tokens": 817, "cache_read_input_tokens": 0},
        {"input_tokens": 900, "cache_read_input_tokens": 800},
    )
    trace = read(
        [{"messages": each, "usage": usage} for each, usage in zip((first, second), usages, strict=True)],
        **TEXT,
    )
    assert (trace.prompt_tokens.tolist(), trace.evidence) == ([817, 1700], "measured")
    assert headroom(trace).engine.reachable_tokens == 816


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "content": "A" * 9000},
        {"toolResult": {"toolUseId": "t", "content": [{"image": {"source": {"bytes": "A" * 9000}}}]}},
    ],
)
def test_the_bytes_of_an_image_are_no_text(part, read):
    trace = read([{"contents": [{"parts": [part]}], "usage": {"input_tokens": 800}}], **TEXT)
    assert (trace.prompt_tokens.tolist(), trace.evidence) == ([800], "measured")


def test_an_image_of_unknown_size_is_no_measurement(read):
    trace = read([{"messages": [{"role": "user", "content": [picture("a")]}]}], **TEXT)
    assert (trace.prompt_tokens.tolist(), trace.evidence) == ([1017], "reconstructed")
    assert "taken as 1,000 tokens" in trace.warnings[0]
