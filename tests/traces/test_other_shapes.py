"""The same few requests as other programs log them. Each answer can be worked out by hand."""

import json

import pytest

from cachecliff import InputError, diagnose
from traces.logs import BYTES, as_csv, blocks_of, write

# Each prompt's length, and how much of it came from the cache.
USAGE = ((1000, 0), (1200, 992), (1400, 1200))
SYSTEM, QUESTION = "Count the crates. " * 10, "How many are on the pier? " * 5
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
TOOL = {"name": "look", "description": "Looks at the pier."}
PLAIN_TOKENS = len(f"[system]{SYSTEM}[user]{QUESTION}[assistant]")

ROWS_OF_A_CALL = {
    "Bedrock": lambda whole, read: [
        {"input": {"inputTokenCount": whole - read, "cacheReadInputTokenCount": read}}
    ],
    "Helicone": lambda whole, read: [
        {"prompt_tokens": 4, "prompt_cache_read_tokens": read, "prompt_cache_write_tokens": whole - read - 4}
    ],
    "Cline": lambda whole, read: [{"tokensIn": 4, "cacheReads": read, "cacheWrites": whole - read - 4}],
    "writes by lifetime": lambda whole, read: [
        {
            "usage": {
                "input_tokens": 4,
                "cache_read_input_tokens": read,
                "cache_creation": {"ephemeral_5m_input_tokens": whole - read - 4},
            }
        }
    ],
    "a flag and a price": lambda whole, read: [
        {"input_tokens": whole, "cache_hit": 1, "cache_read_cost": 9000}
    ],
    "turned away": lambda whole, read: [
        {"status": 429, "prompt_tokens": whole},
        {"status": 500, "prompt_tokens": 0},
        {"status": 200, "prompt_tokens": whole},
    ],
    "chunks": lambda whole, read: [
        {"object": "chat.completion.chunk", "usage": usage}
        for usage in (None, None, {"prompt_tokens": whole})
    ],
    "delivered twice": lambda whole, read: [{"id": f"3f2a-{whole}", "prompt_tokens": whole}] * 2,
}


@pytest.mark.parametrize("save", [list, as_csv])
@pytest.mark.parametrize("name", ROWS_OF_A_CALL)
def test_usage_is_counted_once(name, save, read):
    rows = [
        {"timestamp": at, "session_id": "s"} | fields
        for at, usage in enumerate(USAGE)
        for fields in ROWS_OF_A_CALL[name](*usage)
    ]
    assert read(save(rows)).served().prompt_tokens.tolist() == [1000, 1200, 1400]


def test_an_id_that_comes_back_later_is_another_request(read):
    assert (
        read([{"timestamp": at, "id": "u", "session": "s", "input_tokens": 64} for at in (0, 1)]).requests
        == 2
    )


def test_openinference_spans_from_javascript(read):
    spans = [
        {
            "startTime": [1_760_000_000 + at, 500_000_000 * (at == 2)],
            "attributes": {
                "openinference.span.kind": kind,
                "session.id": "s",
                "llm.token_count.prompt": whole,
            },
        }
        for at, (whole, _) in enumerate(USAGE)
        for kind in ("LLM", "CHAIN")
    ]
    trace = read(spans)
    assert (trace.prompt_tokens.tolist(), trace.times_s.tolist()) == ([1000, 1200, 1400], [0, 1, 2.5])


@pytest.mark.parametrize(
    "request_",
    [
        {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [{"role": "user", "parts": [{"text": QUESTION}]}],
        },
        {"input": {"inputBodyJson": {"system": SYSTEM, "messages": MESSAGES[1:]}}},
        {
            "inputs": {
                "messages": [
                    [
                        {"lc": 1, "type": "constructor", "kwargs": {"type": kind, "content": text}}
                        for kind, text in (("system", SYSTEM), ("human", QUESTION))
                    ]
                ]
            }
        },
        {"requests": [{"prompt": MESSAGES, "Prompt Length": PLAIN_TOKENS}]},
    ],
    ids=["Gemini", "Bedrock", "LangChain", "AIBrix"],
)
def test_the_whole_prompt_is_found(request_, read):
    assert read([request_], tokenizer=BYTES).prompt_tokens.tolist() == [PLAIN_TOKENS]


@pytest.mark.parametrize(
    "fields",
    [
        {"toolConfig": {"tools": [{"toolSpec": TOOL}]}},
        {"request_options": json.dumps({"tools": [TOOL]})},
        {"messages": [*MESSAGES, {"role": "tool", "content": {"type": "function", "function": TOOL}}]},
    ],
    ids=["Bedrock", "under any key", "Langfuse"],
)
def test_tools_are_found_without_a_stated_count(fields, read):
    first, second = blocks_of(
        read([{"messages": MESSAGES} | fields], [{"messages": MESSAGES, "tools": [TOOL]}], tokenizer=BYTES)
    )
    assert first == second


def test_a_hosted_tool_keeps_its_result(read):
    call = {"type": "mcp_call", "name": "look", "arguments": "{}", "output": SYSTEM}
    assert read([{"input": [MESSAGES[1], call]}], tokenizer=BYTES).prompt_tokens.tolist() == [
        len(f"[user]{QUESTION}[assistant]call=look[tool]{SYSTEM}[assistant]")
    ]


def test_other_endpoints_are_no_requests(read):
    rows = [
        {"request": {"url": f"/v1/messages{rest}?beta=true", "body": {"messages": MESSAGES}}}
        for rest in ("/count_tokens", "")
    ]
    assert read(rows, tokenizer=BYTES).requests == 1


@pytest.mark.parametrize(
    "fields", [lambda name: {"modelId": name}, lambda name: {"parameters": {"adapter_id": name}}]
)
def test_what_splits_a_cache(fields, read):
    first, second = blocks_of(read([{"input_ids": list(range(32))} | fields(name) for name in "ab"]))
    assert set(first).isdisjoint(second)


@pytest.mark.parametrize("by", ["request.messages", "response", "reply"])
def test_no_group_is_named_by_text(by, tmp_path):
    row = {"request": {"messages": MESSAGES[1:]}, "response": {"content": "Nine."}, "reply": SYSTEM * 2}
    with pytest.raises(InputError, match="part of the prompt"):
        diagnose(write(tmp_path / "log", [row]), tokenizer=BYTES, by=by)
