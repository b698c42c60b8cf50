"""What clients asked for counts, whether or not the logged server gave it."""

import json

import numpy as np
import pytest

from cachecliff import InputError, convert, headroom, read_trace, simulate
from cachecliff.traces.demand import demand_of
from traces.logs import BYTES, CHAT, FAULTS, as_csv, blocks_of, content_of, row, write

START = 1_736_150_000
SERVER = {"model": "llama-3.1-8b", "gpu": "h100"}


def call(time, conversation, length, status=200, **fields):
    counts = {"input_tokens": length, "output_tokens": 50 * (status == 200)}
    return {"timestamp": START + time, "conversation_id": conversation, "status": status} | counts | fields


def test_rejected_rows_are_demand_but_touch_no_cache():
    trace, control = (read_trace(FAULTS / name) for name in ("turned.jsonl.gz", "turned-all200.jsonl.gz"))
    demand = demand_of(trace)
    assert content_of(demand.trace) == content_of(control)
    assert 0 < demand.rejected == trace.requests - trace.served().requests
    assert f"turned away, which are demand and so were run: {demand.rejected:,}." in demand.trace.warnings[-2]
    assert headroom(trace).requests == trace.served().requests
    assert demand_of(demand.trace).trace.warnings == demand.trace.warnings


def test_a_converted_trace_keeps_its_demand(tmp_path):
    rows = [
        call(0, "a", 64, 429),
        call(1, "a", 64, n=2, max_tokens=70),
        call(2, "b", 96, 503),
        call(3, "c", 16, 400),
    ]
    log = write(tmp_path / "log.jsonl", rows)
    traces = read_trace(log), read_trace(convert(log, tmp_path / "log.cctrace").path)
    first, second = map(demand_of, traces)
    assert content_of(first.trace) == content_of(second.trace)
    assert first.left_out == second.left_out == (("repeated try", 1), ("failed or unrelated row", 1))
    assert second.trace.rows.tolist() == [0, 0, 2]
    assert second.trace.max_tokens.tolist() == [70, 70, -1]


@pytest.mark.parametrize(
    "mark",
    [
        {"status": 503},
        {"status": "429 Too Many Requests"},
        {"status": None, "status_code": 529.0},
        {"status": None, "response": {"status_code": 429}},
        {"status": "error", "error": {"type": "overloaded_error"}},
        {"status": None, "error": "RateLimitError: slow down"},
        {"status": None, "http": {"status": 429}},
        {"status": None, "error_message": "429 Too Many Requests"},
        {"status": None, "outcome": "rate_limited"},
        {"status": "rejected"},
    ],
)
@pytest.mark.parametrize("save", [list, as_csv])
def test_the_ways_to_say_that_a_server_was_busy(mark, save, read):
    trace = read(save([call(0, "a", 64), call(1, "b", 96, 0) | mark, call(2, "c", 32, 401)]))
    assert trace.rejected.tolist() == [False, True]
    assert demand_of(trace).trace.output_tokens.tolist() == [50, 50]


def test_a_column_called_code_is_a_status_only_if_it_holds_statuses(read):
    def rejected(*codes):
        return read([{"session": "s", "in": 16, "code": code} for code in codes]).rejected

    assert rejected(200, 429).tolist() == [False, True]
    assert rejected(7, 429) is rejected("pass", "rate_limit = 3") is None


def test_block_ids_that_were_turned_away_warm_no_cache(read):
    trace = read([row([1, 2], 0, status=429), row([3], 1, status=200), row([1, 2, 4], 2, status=200)])
    assert blocks_of(trace.served()) == [[0], [1, 2, 3]]
    assert demand_of(trace).trace.requests == 3


RETRIED = {
    "its id": [call(0, None, 64, 429, request_id="r"), call(5, None, 64, request_id="r")],
    "its id alone": [call(0, None, None, 429, request_id="r"), call(5, None, 64, request_id="r")],
    "its conversation and length": [call(0, "a", 64, 429), call(2, "a", 64, 503), call(5, "a", 64)],
    "its conversation alone": [call(0, "a", 0, 429), call(5, "a", 64)],
    "a count of retries": [call(0, None, 64, 429, retry_count=0), call(5, None, 64, retry_count=1)],
    "a count of attempts": [call(0, None, 64, 429, attempt=1), call(5, None, 64, attempt=2)],
}


@pytest.mark.parametrize("sign", RETRIED)
def test_a_retried_request_is_demand_once_at_its_first_try(sign, read):
    trace = read([*RETRIED[sign], call(9, "z", 128)])
    demand = demand_of(trace)
    assert content_of(demand.trace)[1:4] == ([64, 128], [50, 50], [0, 9])
    assert (demand.rejected, demand.left_out) == (1, (("repeated try", len(RETRIED[sign]) - 1),))
    assert trace.served().times_s.tolist() == [0, 4]


def test_a_retry_is_known_by_its_text(read):
    said = [("hello there", 429), ("other words", 200), ("hello there", 200)]
    rows = [
        {"timestamp": START + at, "prompt": text * 4, "status": code} for at, (text, code) in enumerate(said)
    ]
    assert read(rows, tokenizer=BYTES).retries.tolist() == [False, False, True]


NEW = {
    "lengths alone": [call(0, None, 64, 429), call(5, None, 64)],
    "another length": [call(0, "a", 64, 429), call(5, "a", 80)],
    "much later": [call(0, "a", 64, 429), call(3600, "a", 64)],
    "a prompt that is sent often": [call(0, "a", 64, 429), call(1, "a", 64), call(2, "a", 64)],
    "a first attempt": [call(0, "a", 64, 429, retry_count=0), call(5, "a", 64, retry_count=0)],
}


@pytest.mark.parametrize("sign", NEW)
def test_what_may_be_a_new_request_is_one(sign, read):
    assert demand_of(read(NEW[sign], lengths_only=True)).trace.requests == len(NEW[sign])


@pytest.mark.parametrize("served", [row([1, 2, 3]), {"prompt": "x" * 48}, {"session": "s", "in": 48}])
def test_a_rejected_row_with_no_prompt_takes_the_lengths_of_another_and_no_reuse(served, read):
    rows = [served | {"timestamp": START}, *({"timestamp": START + at, "status": 429} for at in (1, 2))]
    trace = read(rows, block_tokens=16, tokenizer=BYTES)
    assert blocks_of(trace) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert (trace.times_s.tolist(), trace.served().requests) == ([0, 1, 2], 1)


def test_a_gateways_rate_limit_is_demand(read):
    def spend(at, **fields):
        return {"startTime": START + at, "call_type": "acompletion", "request_id": f"r{at}"} | fields

    failure = {"status": "failure", "prompt_tokens": 0, "error_information": {"error_code": "429"}}
    rows = [spend(0, prompt_tokens=64, completion_tokens=9), spend(1, **failure)]
    rows += [spend(2, **failure | {"error_information": {"error_code": "401"}})]
    assert content_of(demand_of(read(rows, lengths_only=True)).trace)[1:4] == ([64, 64], [9, 9], [0, 1])


def test_blank_outputs_are_drawn_from_the_others(read):
    demand = demand_of(read_trace(FAULTS / "noout.csv.gz"))
    assert content_of(demand.trace) == content_of(read_trace(FAULTS / "allout.csv.gz"))
    assert "drawn from those of the others: 1,350." in demand.trace.warnings[-1]
    rows = [call(at, at, 16, output_tokens=None if at % 10 else at) for at in range(1, 1001)]
    assert demand_of(read(rows)).trace.output_tokens.mean() == 505
    with pytest.raises(InputError, match=r"90 of 100 requests have a blank output length.* too few"):
        demand_of(read(rows[:100]))


@pytest.mark.parametrize(
    "usage",
    [
        lambda reply, thoughts: {
            "usageMetadata": {
                "promptTokenCount": 16,
                "candidatesTokenCount": reply,
                "thoughtsTokenCount": thoughts,
            }
        },
        lambda reply, thoughts: {
            "usageDetails": {"input": 16, "output": reply, "output_reasoning_tokens": thoughts}
        },
        lambda reply, thoughts: {
            "type": "gemini",
            "tokens": {"input": 16, "output": reply, "thoughts": thoughts},
        },
    ],
)
def test_reasoning_is_output_and_a_sum_of_blanks_is_blank(usage, read):
    trace = read([{"session": "s"} | usage(*counts) for counts in ((20, 900), (20, None), (None, None))])
    assert (trace.output_tokens.tolist(), trace.blank_outputs.tolist()) == (
        [920, 20, 0],
        [False, False, True],
    )


@pytest.mark.parametrize("status", [504, "timeout"])
def test_a_call_that_timed_out_has_no_known_output(status, read):
    trace = read([call(0, "a", 64), call(1, "b", 64, status)])
    assert (trace.rejected, demand_of(trace).trace.output_tokens.tolist()) == (None, [50, 50])


def test_every_command_takes_a_log_with_rejected_rows(cli, tmp_path):
    def asked(at, text, status=200):
        return {
            "timestamp": START + at,
            "status": status,
            "messages": text and [{"role": "user", "content": text}],
        }

    rows = [asked(0, "a" * 99, 429), asked(1, None, 503), asked(2, "a" * 99), asked(3, "a" * 150)]
    log = write(
        tmp_path / "log", [each | {"completion_tokens": 9 * (each["status"] == 200)} for each in rows]
    )
    timed = ("simulate", "--model", "llama-3.1-8b", "--gpu", "h100", "--no-range")
    for command, requests in ((("headroom",), 2), (("diagnose",), 2), (timed, 3)):
        assert json.loads(cli(*command, log, "--tokenizer", BYTES, "--json").out)["requests"] == requests


def test_the_unit_of_relative_times_is_asked_for_only_where_it_matters():
    log = FAULTS / "relms.csv.gz"
    assert headroom(read_trace(log)).requests == 1500
    with pytest.raises(InputError, match=r"relms\.csv\.gz: .* Give --time-unit"):
        simulate(log, **SERVER)
    assert demand_of(read_trace(log), needs_times=False).trace.requests == 1500
    assert demand_of(read_trace(log, time_unit="ms")).trace.times_s.max() < 200


@pytest.mark.parametrize(
    ("fields", "step", "is_guessed"),
    [
        ("timestamp,in,out", 1.5, True),
        ("arrival_ms,in,out", 1.5, False),
        ("timestamp,in,out", 0.1, False),
        ("arrived_at,num_prefill_tokens,num_decode_tokens", 1.5, False),
        ("timestamp,in,hash_ids", 100.5, False),
        ("timestamp,in,hash_ids", 0.5, True),
        ("timestamp,in,block_hashes", 100, True),
    ],
)
def test_what_settles_a_time_unit(fields, step, is_guessed, read):
    log = "\n".join([fields, *(f"{at * step},16,1" for at in range(30))])
    assert read(log, lengths_only=True, block_tokens=16).time_unit_guessed == is_guessed


def test_n_is_that_many_replies_to_one_prompt():
    names = "parallel-samples.jsonl.gz", "parallel-samples.control.jsonl.gz"
    trace, control = (read_trace(FAULTS / name, tokenizer=BYTES) for name in names)
    demand = demand_of(trace)
    assert content_of(demand.trace) == content_of(control)
    assert trace.requests == 30
    assert demand.trace.rows.tolist() == np.repeat(range(30), 8).tolist()


def test_replies_share_their_prompt_where_the_log_has_lengths_alone(read):
    rows = [{"prompt_tokens": 32, "completion_tokens": 10, "sampling_params": {"n": n}} for n in (2, 1)]
    trace = demand_of(read(rows, lengths_only=True)).trace
    assert content_of(trace)[:3] == ([[0, 1], [0, 1], [2, 3]], [32] * 3, [5, 5, 10])


def test_a_reply_shows_its_number_of_choices(read):
    rows = [call(0, "a", 64, choices=[{"index": 0}, {"index": 1}]), call(1, "b", 64, choices=["yes", "no"])]
    assert demand_of(read(rows)).trace.output_tokens.tolist() == [25, 25, 50]


def test_a_column_n_that_counts_rows_is_no_number_of_replies(read):
    trace = read([call(at, "a", 16 * at, n=at) for at in range(1, 9)])
    assert trace.replies is None
    assert "--column replies=n" in trace.warnings[0]


def test_a_trace_knows_how_to_read_itself_again():
    trace = read_trace(CHAT, columns={"model": ""}, time_unit="ms", lengths_only=True)
    assert trace.arguments == (str(CHAT), "--column", "model=", "--time-unit", "ms")
