"""What vLLM, SGLang and Dynamo log of their own requests is read with no flags."""

import json

import pytest

from cachecliff import InputError, headroom, read_trace
from cachecliff.traces.demand import demand_of
from cachecliff.traces.files import console
from traces.logs import BYTES, FAULTS, blocks_of, content_of, jsonl

FIRST, SECOND = list(range(100, 140)), list(range(100, 170))
SHARED = [[0, 1], [0, 1, 2, 3]]


def vllm(time, level, message):
    return f"(APIServer pid=7) {level} {time} [entrypoints/.../request_logger.py:55] {message}\n"


def received(time, name, ids, text=None, n=1):
    params = f"SamplingParams(n={n}, temperature=1.0, stop=[], max_tokens=500, min_tokens=0)"
    details = f"Request {name} details: prompt: {text!r}, prompt_token_ids: {ids}, prompt_embeds shape: None."
    return vllm(time, "DEBUG", details) + vllm(
        time, "INFO", f"Received request {name}: params: {params}, lora_request: None."
    )


def generated(time, name, ids, kind=""):
    return vllm(time, "DEBUG", f"Generated response {name}{kind} details: output_token_ids: {ids}") + vllm(
        time, "INFO", f"Generated response {name}{kind}: output: 'it\\'s', finish_reason: stop"
    )


QUOTED = "it's a log: Received request x: prompt: 'a', prompt_token_ids: [1, 2], \"too\""
VLLM = (
    vllm("12-31 23:59:00", "INFO", "vLLM API server version 0.35.0")
    + received("12-31 23:59:58", "chatcmpl-a", FIRST, QUOTED)
    + 'INFO:     127.0.0.1:4 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    + generated("12-31 23:59:59", "chatcmpl-a", [1], " (streaming delta)")
    + received("01-01 00:00:03", "cmpl-b-0", SECOND, n=2)
    + generated("01-01 00:00:04", "chatcmpl-a", [2, 3], " (streaming delta)")
    + generated("01-01 00:00:04", "chatcmpl-a", None, " (streaming complete)")
    + generated("01-01 00:00:05", "cmpl-b", [1, 2, 3, 4])
    + generated("01-01 00:00:05", "cmpl-b", [1, 2, 3, 4, 5, 6])
)


def in_docker(text):
    pieces = [piece for line in text.splitlines(True) for piece in (line[:150], line[150:]) if piece]
    times = (f"2026-01-01T00:00:0{5 * ('cmpl-b' in piece)}Z" for piece in pieces)
    return jsonl(
        {"log": piece, "stream": "stdout", "time": time} for piece, time in zip(pieces, times, strict=True)
    )


@pytest.mark.parametrize(
    "save",
    [
        str,
        in_docker,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(" DEBUG ", " \x1b[37mDEBUG\x1b[0m \x1b[90m"),
    ],
)
def test_vllm(save, read):
    trace = read(save(VLLM))
    assert content_of(trace) == (SHARED, [40, 70], [3, 5], [0, 5], 16)
    assert (trace.evidence, trace.replies.tolist(), trace.max_tokens.tolist()) == (
        "measured",
        [1, 2],
        [500] * 2,
    )
    assert demand_of(trace).trace.requests == 3


def test_a_long_vllm_log_is_handed_on_in_parts_and_an_unfinished_reply_is_unknown(read, monkeypatch):
    monkeypatch.setattr(console, "_HELD_TOKENS", 600)
    monkeypatch.setattr(console, "_TABLE_TOKENS", 200)
    time = "03-01 10:00:00"
    log = "".join(
        received(time, f"r{at}", FIRST) + generated(time, f"r{at}", [1] * at) for at in range(1, 21)
    )
    log += received(time, "last", FIRST) + generated(time, "last", [1], " (streaming delta)")
    trace = read(log + received(time, "cut", FIRST)[:160])
    assert trace.output_tokens.tolist() == [*range(1, 21), 0]
    assert trace.blank_outputs.tolist() == [False] * 20 + [True]
    assert trace.left_out == (("half-written row", 1),)


def test_older_vllm_prints_one_line_and_often_no_ids(read):
    line = "INFO 04-20 17:17:4{} [logger.py:39] Received request chatcmpl-{}: prompt: {!r}, params: "
    line += "SamplingParams(n=1, max_tokens=9), prompt_token_ids: None, lora_request: None.\n"
    log = "".join(line.format(at, at, "<s>it's\n" * 5 * at) for at in (1, 2))
    with pytest.raises(InputError, match=r"line 1: .* give --tokenizer"):
        read(log)
    assert blocks_of(read(log, tokenizer=BYTES)) == [[0, 1], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    "log",
    [
        "(APIServer pid=1) INFO 03-01 [loggers.py:1] Engine 000: Avg prompt throughput: 9 tokens/s\n",
        "".join(line for line in VLLM.splitlines(True) if "DEBUG" not in line),
        "".join(received("03-01 10:00:00", f"r{at}", FIRST, "x" * 40) for at in range(5)),
    ],
)
def test_a_vllm_log_without_whole_prompts_gets_the_recipe(log, read):
    with pytest.raises(InputError, match="--log-level DEBUG and no --max-log-len"):
        read(log)


@pytest.mark.parametrize(("whole", "cut"), [("139], prompt_embeds", "13\n"), ("a log: Rec", "a\n")])
def test_a_vllm_line_that_was_cut_is_refused(whole, cut, read):
    with pytest.raises(InputError, match="line 2: is cut off or damaged"):
        read(VLLM.replace(whole, cut, 1))


def test_a_table_whose_prompts_quote_a_log_is_a_table(read):
    table = "timestamp,prompt\n" + "".join(f'{at},"{VLLM.splitlines()[0]}"\n' for at in range(3))
    assert read(table, tokenizer=BYTES).format == "prompts"


def sglang(second, name, ids, **meta):
    row = {
        "timestamp": f"2026-03-02T09:00:{second:02}",
        "event": "request.finished" if meta else "request.received",
    }
    row |= {"rid": name, "obj": {"text": None, "input_ids": ids, "sampling_params": {"max_new_tokens": 500}}}
    return row | ({"out": {"text": "ok", "meta_info": {"prompt_tokens": len(ids)} | meta}} if meta else {})


SGLANG = [
    sglang(0, "HEALTH_CHECK_1", [0]),
    {"timestamp": "2026-03-02T09:00:01", "event": "request.received.openai", "obj": {"messages": []}},
    sglang(1, "a", FIRST),
    sglang(4, "a", FIRST, completion_tokens=30, e2e_latency=3.4),
    # Received before the file was started.
    sglang(9, "b", SECOND, completion_tokens=7, e2e_latency=3.0),
]


def as_printed(rows):
    return "".join(f"[{row['timestamp'].replace('T', ' ')}] {json.dumps(row)}\n" for row in rows)


def as_text(rows):
    lines = ["[2026-03-02 08:59:00] server_args=ServerArgs(model_path='m')"]
    for row in (row for row in rows if "rid" in row):
        fields = ", ".join(
            f"{key}={value!r}" for key, value in (row["obj"] | {"text": "a, out= input_ids=[1]"}).items()
        )
        verb, out = ("Finish", f", out={row['out']!r}") if "out" in row else ("Receive", "")
        lines += [f"[{row['timestamp']}] {verb}: obj=GenerateReqInput(rid={row['rid']!r}, {fields}){out}"]
    return "\n".join(lines)


@pytest.mark.parametrize("save", [list, as_printed, as_text])
def test_sglang(save, read):
    trace = read(save(SGLANG))
    assert content_of(trace) == (SHARED, [40, 70], [30, 7], [0, 5], 16)
    assert (trace.evidence, trace.warnings, trace.left_out) == ("measured", (), ())
    busy = {"completion_tokens": 0, "finish_reason": {"type": "abort", "status_code": 503}}
    log = [*SGLANG, sglang(10, "c", FIRST[::-1]), sglang(11, "c", FIRST[::-1], **busy)]
    log += [sglang(12, "d", FIRST[1:], **busy | {"completion_tokens": 9})]
    assert read(save(log)).rejected.tolist() == [False, False, True, False]


def test_sglangs_default_level_cuts_long_prompts(read):
    cut = [sglang(at, f"r{at}", [*[7] * 1024, "...", *[8] * 1024], prompt_tokens=5000) for at in range(3)]
    with pytest.raises(InputError, match="--log-requests-level 3"):
        read(cut)
    assert read(cut, lengths_only=True).prompt_tokens.tolist() == [5000] * 3


@pytest.mark.parametrize(
    ("name", "counts"),
    [("sglang-requests.jsonl.gz", (9, 1790, 1136)), ("dynamo-request-trace.jsonl", (3, 319, 160))],
)
def test_reported_engine_logs(name, counts):
    answer = headroom(read_trace(FAULTS / name))
    assert (answer.requests, answer.engine.prompt_tokens, answer.engine.reachable_tokens) == counts


def test_dynamo_is_timed_by_arrival_with_or_without_its_wrapper(read):
    rows = [json.loads(line) for line in (FAULTS / "dynamo-request-trace.jsonl").read_text().splitlines()]
    rows[0]["event"]["event_time_unix_ms"] += 60_000
    tool = {
        "schema": "dynamo.request.trace.v1",
        "event_type": "tool_end",
        "event_time_unix_ms": 1767000003000,
    }
    bare = read([tool, *(row["event"] for row in rows)])
    assert content_of(bare) == content_of(read(rows))
    assert bare.times_s.tolist() == [0, 5, 10]
