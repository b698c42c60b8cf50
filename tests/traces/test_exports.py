"""Logs as agents, gateways and tracing libraries write them, read with no flags."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from cachecliff import InputError, headroom
from cachecliff.traces import read_trace
from traces.logs import BYTES, as_csv, blocks_of, content_of, notes_of, write

RULES = "Count every crate twice. " * 20
TOOL = {"type": "function", "function": {"name": "look", "description": "Look at a pier. " * 60}}


def at(second):
    return f"2026-03-01T10:00:{second:02}.250Z"


def turns_of(trace):
    """Each conversation's prompt lengths."""
    found = {}
    for name, tokens in zip(trace.conversations.tolist(), trace.prompt_tokens.tolist(), strict=True):
        found.setdefault(name, []).append(tokens)
    return list(found.values())


def reply(second, tokens, session="s", output=9, **fields):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 97, "cache_read_input_tokens": tokens - 100}
    message = {"id": f"m{second}", "model": "m", "content": [], "usage": usage | {"output_tokens": output}}
    return {
        "type": "assistant",
        "sessionId": session,
        "isSidechain": False,
        "timestamp": at(second),
        "message": message,
    } | fields


def test_a_claude_code_folder(tmp_path):
    failed = reply(2, 100)
    failed["message"] = {"model": "<synthetic>", "usage": {"input_tokens": 0, "output_tokens": 0}}
    history = [reply(0, 100, output=1), reply(0, 100, timestamp=at(1)), failed, reply(3, 200)]
    compaction = {"type": "system", "subtype": "compact_boundary", "sessionId": "t", "timestamp": at(8)}
    files = {
        "s.jsonl": [{"type": "summary", "summary": "Crates", "leafUuid": "u"}, *history],
        "t.jsonl": [
            *(each | {"sessionId": "t"} for each in history),
            reply(7, 300, "t"),
            compaction,
            reply(9, 150, "t"),
        ],
        "s/subagents/agent-a.jsonl": [reply(second, 500, isSidechain=True, agentId="a") for second in (4, 6)],
        "s/subagents/agent-b.jsonl": [reply(5, 600, isSidechain=True, agentId="b")],
        "s/subagents/agent-a.meta.json": [{"agentType": "Explore"}],
        "s/tool-results/r.json": json.dumps([{"type": "text", "text": "crates"}]),
        "idle.jsonl": [{"type": "file-history-snapshot", "snapshot": {}, "isSnapshotUpdate": False}],
        "sessions-index.json": json.dumps(
            {"version": 1, "entries": [{"sessionId": "s", "firstPrompt": "hi"}]}
        ),
    }
    for name, content in files.items():
        write(tmp_path / "project" / name, content)
    trace = read_trace(tmp_path, tokenizer=BYTES)
    assert turns_of(trace) == [[100, 200, 300], [500, 500], [600], [150]]
    assert (trace.times_s[1], trace.output_tokens[0], trace.evidence) == (3, 9, "reconstructed")
    assert sum(source.requests for source in trace.sources) == 7
    assert "were skipped: 4." in notes_of(trace)
    with pytest.raises(InputError, match="written by Claude Code, but holds no call"):
        read_trace(tmp_path / "project/idle.jsonl")
    write(tmp_path / "project/u.jsonl", json.dumps(reply(20, 100))[:-9])
    assert "The last row is half written, and was left out: u.jsonl, line 1." in read_trace(tmp_path).warnings


def test_unnamed_sub_agents_are_told_apart_by_their_chains(read):
    links = [("a", None), ("b", None), ("c", "a"), ("d", "b")]
    aside = [
        reply(1 + n, 200 + n, isSidechain=True, uuid=own, parentUuid=up) for n, (own, up) in enumerate(links)
    ]
    assert turns_of(read([reply(0, 100), *aside, reply(9, 110)])) == [[100, 110], [200, 202], [201, 203]]


def codex(name, start, lengths, *, last=True, **meta):
    rows = [("session_meta", {"id": name} | meta), ("turn_context", {"model": "m"})]
    rows.append(("event_msg", {"type": "token_count", "info": None}))
    for turn, tokens in enumerate(lengths, 1):
        total = {
            "input_tokens": sum(lengths[:turn]),
            "cached_input_tokens": 50 * turn,
            "output_tokens": 5 * turn,
        }
        own = {"input_tokens": tokens, "cached_input_tokens": 50, "output_tokens": 5}
        info = {"total_token_usage": total} | ({"last_token_usage": own} if last else {})
        rows += [
            ("response_item", {"type": "message", "id": "x"}),
            *[("event_msg", {"type": "token_count", "info": info})] * 2,
        ]
    return [
        {"timestamp": at(start + n), "type": kind, "payload": payload}
        for n, (kind, payload) in enumerate(rows)
    ]


@pytest.mark.parametrize("last", [True, False])
def test_codex_counts_a_repeated_or_forked_event_once(read, last):
    parent, stranger = codex("a", 0, [100, 200], last=last), codex("c", 40, [100, 200], last=last)
    trace = read(parent, codex("b", 20, [100, 200, 300], last=last, forked_from_id="a"), stranger)
    assert turns_of(trace) == [[100, 200, 300], [100, 200]]
    assert trace.times_s[:2].tolist() == [0, 3]


def chat(turn):
    return [
        {"role": "system", "content": RULES},
        *({"role": "user", "content": f"pier {n}" * 20} for n in range(turn)),
    ]


@pytest.fixture
def exact(read):
    """The same three calls as a plain log, and their lengths."""
    trace = read([{"messages": chat(turn), "tools": [TOOL]} for turn in (1, 2, 3)], tokenizer=BYTES)
    return trace, trace.prompt_tokens.tolist()


def litellm_payload(turn, tokens):
    return {
        "id": f"chatcmpl-{turn}",
        "trace_id": "t",
        "call_type": "acompletion",
        "status": "success",
        "startTime": 1_760_000_000.5 + turn,
        "endTime": 1_760_000_100.5,
        "model": "m",
        "prompt_tokens": tokens,
        "cache_hit": None,
        "messages": chat(turn),
        "model_parameters": {"tools": [TOOL]},
        "response": {"usage": {"prompt_tokens": tokens, "cache_read_input_tokens": 512}},
    }


def litellm_spend_log(turn, tokens):
    return {
        "request_id": f"chatcmpl-{turn}",
        "session_id": "s",
        "call_type": "acompletion",
        "startTime": at(turn),
        "created_at": at(59),
        "prompt_tokens": tokens,
        "cache_hit": "None",
        "messages": {},
        "proxy_server_request": {"model": "m", "messages": chat(turn), "tools": [TOOL]},
        "metadata": {"usage_object": {"prompt_tokens_details": {"cached_tokens": 512}}},
    }


def langfuse_api(turn, tokens):
    return {
        "id": f"o{turn}",
        "traceId": f"t{turn}",
        "sessionId": "s",
        "type": "GENERATION",
        "startTime": at(turn),
        "input": {"messages": chat(turn), "tools": [TOOL]},
        "output": {"role": "assistant", "content": "Yes."},
        "usageDetails": {"input": tokens - 512, "input_cached_tokens": 512, "output": 4, "total": tokens + 4},
        "usage": {"input": tokens, "unit": "TOKENS"},
    }


def langfuse_blob(turn, tokens):
    return {
        "id": f"o{turn}",
        "session_id": "s",
        "type": "GENERATION",
        "start_time": f"2026-03-01 10:00:0{turn}.963000",
        "provided_model_name": "m",
        "input": json.dumps(chat(turn)),
        "model_parameters": "{}",
        "tool_definitions": {"look": json.dumps({"description": TOOL["function"]["description"]})},
        "usage_details": {"input": tokens - 512, "cache_read_input_tokens": 512},
    }


def span(turn, tokens):
    said = [
        {"role": "user", "parts": [{"type": "text", "content": each["content"]}]} for each in chat(turn)[1:]
    ]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "s",
        "gen_ai.usage.input_tokens": tokens,
        "gen_ai.usage.cache_read.input_tokens": 512,
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": RULES}]),
        "gen_ai.input.messages": json.dumps(said),
        "gen_ai.tool.definitions": json.dumps([{"type": "function"} | TOOL["function"]]),
    }
    return {
        "name": "chat m",
        "context": {"span_id": f"0x{turn}"},
        "start_time": at(turn),
        "attributes": attributes,
    }


def otlp(name, parent, second, **attributes):
    typed = [
        {
            "key": key.replace("__", "."),
            "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)},
        }
        for key, value in attributes.items()
    ]
    times = {"startTimeUnixNano": f"{1_760_000_000 + second}000000001"}
    return {"traceId": "t", "spanId": name, "parentSpanId": parent, "attributes": typed} | times


def otlp_line(turn, tokens):
    inner = otlp(f"s{turn}", "", turn, **span(turn, tokens)["attributes"])
    return {
        "resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"scope": {}, "spans": [inner]}]}]
    }


GATEWAYS = [litellm_payload, litellm_spend_log, langfuse_api, langfuse_blob, span, otlp_line]


@pytest.mark.parametrize(
    "save", [list, as_csv, lambda rows: json.dumps({"data": rows, "meta": {"page": 1}}, indent=1)]
)
@pytest.mark.parametrize("make", GATEWAYS)
def test_an_export_gives_the_blocks_of_its_text_or_else_its_lengths(read, exact, make, save):
    plain, lengths = exact
    log = save([make(turn, tokens) for turn, tokens in enumerate(lengths, 1)])
    by_text, by_length = read(log, tokenizer=BYTES), read(log)
    assert (blocks_of(by_text), by_text.evidence, by_text.warnings) == (blocks_of(plain), "measured", ())
    assert by_text.times_s.tolist() == [0, 1, 2]
    assert (turns_of(by_length), by_length.evidence) == ([lengths], "reconstructed")
    assert "With --tokenizer" in by_length.warnings[0]


def test_litellm_rows_that_reached_no_model_are_skipped(read, exact):
    rows = [litellm_spend_log(turn, tokens) for turn, tokens in enumerate(exact[1], 1)]
    others = [{"cache_hit": "True"}, {"status": "failure"}, {"call_type": "aembedding"}]
    log = rows + [litellm_spend_log(4 + n, 900) | other for n, other in enumerate(others)]
    assert content_of(read(log)) == content_of(read(rows))
    with pytest.raises(InputError, match="reuse cannot be known"):
        read([each | {"session_id": each["request_id"], "proxy_server_request": {}} for each in rows])


def test_a_langfuse_folder_counts_only_generations(tmp_path, exact):
    rows = [langfuse_blob(turn, tokens) for turn, tokens in enumerate(exact[1], 1)]
    rows.append(rows[0] | {"id": "outer", "type": "SPAN"})
    as_map = pyarrow.map_(pyarrow.string(), pyarrow.int64())
    table = pyarrow.Table.from_pylist(rows).drop(["usage_details"])
    table = table.append_column(
        "usage_details", pyarrow.array([list(each["usage_details"].items()) for each in rows], as_map)
    )
    (tmp_path / "observations").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "observations/1.parquet")
    write(tmp_path / "traces/1.jsonl", [{"id": "t", "session_id": "s", "input": "hi", "bookmarked": False}])
    write(tmp_path / "scores/1.jsonl", [{"id": "x", "trace_id": "t", "value": 1}])
    assert turns_of(read_trace(tmp_path)) == [exact[1]]


def test_only_the_innermost_call_counts_and_it_belongs_to_the_agent_round_it(read):
    def agent(name, parent, **more):
        return otlp(
            name,
            parent,
            0,
            gen_ai__operation__name="invoke_agent",
            gen_ai__agent__name=name,
            gen_ai__usage__input_tokens=9999,
            **more,
        )

    calls = [("c1", "main", 100), ("c2", "helper", 700), ("c3", "main", 200), ("c4", "c3", 200)]
    spans = [
        otlp(name, parent, n, gen_ai__usage__input_tokens=tokens)
        for n, (name, parent, tokens) in enumerate(calls)
    ]
    spans += [agent("main", "", gen_ai__conversation__id="s"), agent("helper", "main"), otlp("db", "main", 1)]
    assert turns_of(read([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])) == [[100, 200], [700]]


def test_numbered_prompt_attributes_are_messages(read):
    said = [
        {"role": "user", "content": RULES},
        {"role": "assistant", "tool_calls": [TOOL]},
        {"role": "tool", "content": "7"},
    ]
    flat = {
        "0.role": "user",
        "0.content": RULES,
        "1.role": "assistant",
        "1.tool_calls.0.name": "look",
        "2.role": "tool",
        "2.content": "7",
    }
    log = [
        {f"gen_ai.prompt.{key}": value for key, value in flat.items()} | {"gen_ai.usage.prompt_tokens": 550}
    ]
    assert (
        read(log, tokenizer=BYTES).prompt_tokens == read([{"messages": said}], tokenizer=BYTES).prompt_tokens
    )


def test_aiperf_turns_are_joined_on_request(read):
    payloads = [
        {"messages": [{"role": "user", "content": letter * 47}], "max_completion_tokens": 32}
        for letter in "abc"
    ]
    log = json.dumps({"data": [{"session_id": "s", "payloads": payloads}]}, indent=2)
    with pytest.raises(InputError, match="--ids turn"):
        read(log, tokenizer=BYTES)
    assert read(log, tokenizer=BYTES, ids="whole").prompt_tokens.tolist() == [64] * 3
    joined = read(log, tokenizer=BYTES, ids="turn")
    assert (joined.prompt_tokens.tolist(), headroom(joined).engine.reachable_tokens) == (
        [64, 160, 256],
        64 + 160,
    )


def test_aibrix_batches_are_timed_in_milliseconds(read):
    batch = {"requests": [{"Prompt Length": 4, "prompt": "abcd"}] * 2}
    assert read([batch | {"timestamp": time} for time in (0, 1500)], tokenizer=BYTES).times_s.tolist() == [
        0,
        0,
        1.5,
        1.5,
    ]


def test_lmcache_may_reserve_the_last_token(read):
    rows = [{"chunk_size": 256, "seq_len": tokens, "chunk_hashes": ["0xa"]} for tokens in (512, 512, 300)]
    answer = headroom(read(rows))
    assert (answer.engine.prompt_tokens, answer.engine.reachable_tokens) == (1324, 512)


@pytest.mark.parametrize(
    ("log", "what"),
    [
        (
            '# HELP vllm:prefix_cache_hits_total Hits.\nvllm:prefix_cache_hits_total{model="m"} 7\n',
            "Prometheus",
        ),
        ([{"status": "success", "data": {"resultType": "matrix", "result": []}}], "Prometheus"),
        ('[1760000000.5, [["BlockStored", [1], null, [5, 6], 2, null]]]\n', "KV cache events"),
        ([{"event_id": 1, "data": {"stored": {"parent_hash": None, "blocks": []}}}], "KV cache events"),
        ([{"custom_id": "a", "result": {"type": "succeeded"}}], "batch's results"),
        ([{"input_lens": [9], "ttfts": [0.1]}], "benchmark's result"),
        ([{"data": [{"results": [{"input_tokens": 9, "num_model_requests": 3}]}]}], "usage report"),
    ],
)
def test_what_cannot_give_an_answer_is_named(read, log, what):
    with pytest.raises(InputError, match=f"{what}.*Export one row for each request"):
        read(log)
