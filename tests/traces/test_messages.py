"""Every API's way to write a request gives the template what a Chat Completions request would."""

import json

import pytest

from cachecliff import InputError
from cachecliff.traces.details import read_detailed
from traces.logs import BYTES, DATED_BYTES, blocks_of, write

MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"pier": {"type": "integer"}}}
CALL = {"id": "k", "type": "function", "function": {"name": "look", "arguments": {"pier": 7}}}
TOOL = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": SCHEMA}}
EXPECTED = [
    ("system", "Rules.", None, None),
    ("user", "Count.", None, None),
    ("assistant", "I will.", "Hmm.", [CALL]),
    ("tool", "12 crates", None, None),
    ("user", "Again.", None, None),
]


def text(words, kind="text"):
    return {"type": kind, "text": words}


ANTHROPIC = {
    "system": [text("x-anthropic-billing-header: cch=1;"), text("Rul"), text("es.") | MARK],
    "tools": [{"name": "look", "description": "Look.", "input_schema": SCHEMA} | MARK],
    "messages": [
        {"role": "user", "content": [text("Count.") | MARK]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hmm.", "signature": "s"},
                {"type": "redacted_thinking", "data": "x"},
                text("I will."),
                {"type": "tool_use", "id": "k", "name": "look", "input": {"pier": 7}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "k", "content": [text("12 crates")]} | MARK,
                text("Again."),
            ],
        },
    ],
}
REPLY = [
    {"type": "reasoning", "summary": [text("Hmm.", "summary_text")], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "content": [text("I will.", "output_text")]},
    {"type": "function_call", "id": "fc", "call_id": "k", "name": "look", "arguments": '{"pier": 7}'},
]
LATER = [
    {"type": "function_call_output", "call_id": "k", "output": "12 crates"},
    {"role": "user", "content": [text("Again.", "input_text")]},
]
RESPONSES = {
    "instructions": "Rules.",
    "tools": [{"type": "function"} | TOOL["function"], {"type": "web_search"}],
}
SHAPES = {
    "Anthropic": [ANTHROPIC],
    "Anthropic Batch": [{"requests": [{"custom_id": "a", "params": ANTHROPIC}]}],
    "Responses": [RESPONSES | {"input": [{"role": "user", "content": "Count."}, *REPLY, *LATER]}],
    "Responses kept on the server": [
        RESPONSES | {"input": "Count.", "response": {"id": "r1", "output": REPLY}},
        RESPONSES | {"input": LATER, "previous_response_id": "r1"},
    ],
    "OpenTelemetry": [
        {
            "gen_ai.system_instructions": [{"type": "text", "content": "Rules."}],
            "gen_ai.tool.definitions": [TOOL],
            "gen_ai.input.messages": [
                {"role": "user", "parts": [{"type": "text", "content": "Count."}]},
                {
                    "role": "assistant",
                    "parts": [
                        {"type": "reasoning", "content": "Hmm."},
                        {"type": "text", "content": "I will."},
                        {"type": "tool_call", "id": "k", "name": "look", "arguments": {"pier": 7}},
                    ],
                },
                {
                    "role": "tool",
                    "parts": [{"type": "tool_call_response", "id": "k", "response": "12 crates"}],
                },
                {"role": "user", "parts": [{"type": "text", "content": "Again."}]},
            ],
        }
    ],
}


@pytest.fixture
def given(tmp_path):
    """What the template is given for a log's last request."""
    return lambda log: read_detailed(write(tmp_path / "log", log), tokenizer=BYTES)[1].chats[-1]


@pytest.fixture
def read_text(read):
    return lambda log, **options: read(log, **{"tokenizer": BYTES} | options)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_text_is_lost_and_no_mark_is_kept(given, shape):
    messages, variables = given(SHAPES[shape])
    assert [
        tuple(map(each.get, ("role", "content", "reasoning_content", "tool_calls"))) for each in messages
    ] == EXPECTED
    assert (messages[3]["tool_call_id"], variables["tools"]) == ("k", [TOOL])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "WORDS"}},
        {"type": "document", "source": {"type": "content", "content": [text("WORDS")]}},
        {"type": "search_result", "source": "a page", "content": [text("WORDS")]},
        {"type": "refusal", "refusal": "WORDS"},
        {"type": "mcp_tool_result", "tool_use_id": "k", "content": [text("WORDS")]},
        {"type": "tool-result", "toolCallId": "k", "output": {"type": "text", "value": "WORDS"}},
        {"toolResult": {"toolUseId": "k", "content": [{"text": "WORDS"}]}},
    ],
)
def test_any_part_that_holds_text_counts(given, part):
    assert given([{"messages": [{"role": "user", "content": [part]}]}])[0][0]["content"] == "WORDS"


def test_a_marker_on_an_image_changes_nothing(read_text):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    first, second = blocks_of(
        read_text([{"messages": [{"role": "user", "content": [image | mark]}]} for mark in (MARK, {})])
    )
    assert first == second


ASK = {"messages": [{"role": "user", "content": "Count the crates on the northern pier."}]}


@pytest.mark.parametrize(
    "field",
    [
        lambda value: {"reasoning_effort": value},
        lambda value: {"reasoning": {"effort": value}},
        lambda value: {"output_config": {"effort": value}},
        lambda value: {"extra_body": {"chat_template_kwargs": {"reasoning_effort": value}}},
        lambda value: {"model_parameters": {"reasoning_effort": value}},
        lambda value: {"chat_template": value + "{{ messages[0].content }}"},
        lambda value: {"extra_body": {"cache_salt": value}},
        lambda value: {"cache_salt": "same", "extra_key": value},
        lambda value: {"lora_request": {"lora_name": value}},
    ],
)
def test_what_splits_an_engines_cache_splits_ours(read_text, field):
    low, high, again = blocks_of(read_text([ASK | field(value) for value in ("low", "high", "low")]))
    assert low == again
    assert not set(low) & set(high)


def test_a_request_can_end_its_own_prompt(read_text):
    said = {"messages": [{"role": "developer", "content": "a"}, {"role": "assistant", "content": "b"}]}
    said["chat_template"] = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}"
    said["chat_template"] += "{{ '>' if add_generation_prompt }}"
    rows = [said, said | {"add_generation_prompt": False}, said | {"continue_final_message": True}]
    whole = len("[system]a.[assistant]b.>")
    assert read_text(rows).prompt_tokens.tolist() == [whole, whole - 1, whole - 2]


def test_the_date_is_the_requests_own_in_its_own_zone(read_text):
    times = ["2026-03-01T10:00:00-08:00", "2026-03-01T23:00:00-08:00", "2026-03-02T01:00:00-08:00"]
    morning, night, next_day = blocks_of(
        read_text([ASK | {"timestamp": time} for time in times], tokenizer=DATED_BYTES)
    )
    assert morning == night != next_day
    assert "the log has none" in read_text([ASK], tokenizer=DATED_BYTES).warnings[0]


LONG_TOOL = {"name": "look", "description": "Look. " * 100}


def test_tools_are_taken_from_anywhere_if_the_stated_count_needs_them(read_text):
    bare, full = read_text([ASK, ASK | {"tools": [LONG_TOOL]}]).prompt_tokens.tolist()
    for stated in (bare, full):
        trace = read_text(
            [ASK | {"call": {"options": {"tools": [LONG_TOOL]}}, "usage": {"prompt_tokens": stated}}]
        )
        assert (trace.prompt_tokens.tolist(), trace.evidence) == ([stated], "measured")


@pytest.mark.parametrize("content", ["redacted-by-litellm", "Only the last question, of all that was sent."])
def test_text_that_is_not_the_prompt_gives_way_to_the_stated_lengths(read_text, content):
    hidden = [
        {"messages": [{"role": "user", "content": content}], "prompt_tokens": n, "session_id": "s"}
        for n in (320, 480)
    ]
    trace = read_text([*hidden, ASK | {"prompt_tokens": 55}, ASK | {"prompt_tokens": 55}])
    assert blocks_of(trace) == [[*range(20)], [*range(30)], [30, 31, 32], [30, 31, 32]]
    assert trace.evidence == "reconstructed"
    assert "not the whole prompt that the row states: 2." in trace.warnings[0]


def test_a_count_that_is_somewhat_off_is_not_called_measured(read_text):
    trace = read_text([{"prompt": "a" * 1000, "prompt_tokens": 1500}])
    assert (trace.prompt_tokens.tolist(), trace.evidence) == ([1000], "reconstructed")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": "[REDACTED]"}]}, "is redacted"),
        ({"prompt": "Count... (litellm_truncated skipped 900 chars) ...pier"}, "cut short"),
        ({"input": "Again.", "previous_response_id": "r0"}, "kept on the server"),
        ({"input_ids": [1, 2, 3], "prompt_tokens": 900}, "states 900 prompt tokens"),
        ({"prompt": "a" * 1000, "prompt_tokens": 100}, "has 1,000 tokens, but states 100"),
        ({"instruction": "Translate.", "input": "Crates", "output": "Kisten"}, "no known format"),
    ],
)
def test_a_part_of_a_prompt_is_never_counted_as_the_whole(read_text, row, message):
    with pytest.raises(InputError, match=message):
        read_text([row])


def test_json_that_is_text_stays_text(given):
    records = [{"type": "crate", "pier": 7}]
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "response": records}]}
    messages, _ = given([{"system": json.dumps(records), "messages": [result]}])
    assert [each["content"] for each in messages] == [json.dumps(records)] * 2


def test_a_request_and_its_reply_on_two_rows_are_one_request(read_text):
    pair = [
        ASK | {"event": "request", "session": "s"},
        {"event": "reply", "session": "s", "prompt_tokens": 55},
    ]
    assert read_text(pair).requests == 1
    with pytest.raises(InputError, match="Give --tokenizer"):
        read_text(pair, tokenizer=None)


def test_no_prompt_becomes_the_name_of_a_group(tmp_path):
    with pytest.raises(InputError, match="part of the prompt"):
        read_detailed(write(tmp_path / "log", [ASK | {"system": "SECRET"}]), by="system", tokenizer=BYTES)
