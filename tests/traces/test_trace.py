"""What a Trace offers to timing, to a notebook and to a diagnosis."""

import gc
import json

import numpy as np
import pandas
import pytest

from cachecliff import InputError, convert, headroom, read_trace
from cachecliff.runner.home import HOME
from cachecliff.traces.details import read_detailed
from cachecliff.traces.files.table import Table
from traces.logs import CHAT, LENGTHS, REPORTED, content_of, row, write


@pytest.mark.parametrize(
    ("times_ms", "tick_s"),
    [
        ([0, 0, 3000, 3000, 5999, 5999, 5999, 12_001, 12_001], 3),
        ([0, 4000, 4000, 9000], 1),
        ([0, 123, 5871, 5871, 5871, 9004], 0),
        ([0, 0, 0, 0], 0),
        ([0, 0, 0, 5000, 9000], 0),
        # One burst among evenly spaced requests does not make their spacing a tick.
        ([*range(0, 100_000, 10_000), *[100_000] * 9], 1),
    ],
)
def test_a_coarse_clock_is_told_from_a_burst(read, times_ms, tick_s):
    trace = read([row([1, 2], time) for time in times_ms])
    assert trace.tick_s == pytest.approx(tick_s, abs=0.002)
    moved = trace.spread_times_s - trace.times_s
    assert ((moved >= 0) & (moved <= tick_s)).all()
    assert (np.diff(trace.spread_times_s) > 0).all() == bool(tick_s)


def test_sessions_that_start_together_keep_their_start_and_their_waits(tmp_path):
    calls = [{"t": t, "in": 64, "hash_ids": [1], "think_time": t / 2} for t in (0, 4, 8, 12)]
    calls[0]["api_time"] = 1.5
    log = write(tmp_path / "log", [{"id": name, "block_size": 64, "requests": calls} for name in "ab"])
    convert(log, tmp_path / "converted")
    for trace in map(read_trace, (log, tmp_path / "converted")):
        assert (trace.tick_s, trace.think_s[2], trace.durations_s[0]) == (0, 2, 1.5)
        assert np.isnan(trace.durations_s[2])
        assert "all start together" in trace.warnings[0]
    assert read_detailed(log, by="conversation")[1].groups.names == ("a", "b")


@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("arrival_ms", 1e3),
        ("arrival_time_ns", 1e9),
        ("arrivalTimeUs", 1e6),
        ("Time (min)", 1 / 60),
        ("sent_at_sec", 1),
        ("ARRIVAL_MILLIS", 1e3),
    ],
)
def test_a_unit_in_a_columns_name_is_its_unit(read, name, second):
    log = [{name: time * second, "latency_ms": 9, "session": "s", "in": 16} for time in (120, 0)]
    assert read(log).times_s.tolist() == pytest.approx([0, 120])


def test_a_dataframe_reads_as_its_file_does(tmp_path):
    frames = {
        CHAT: pandas.DataFrame(map(json.loads, CHAT.read_text().splitlines())),
        LENGTHS: pandas.read_csv(LENGTHS, parse_dates=["timestamp"], index_col="timestamp").convert_dtypes(),
    }
    frames[CHAT]["hash_ids"] = frames[CHAT]["hash_ids"].map(np.array)
    for path, frame in frames.items():
        assert content_of(read_trace(frame)) == content_of(read_trace(path))
    assert convert(frames[CHAT], tmp_path / "converted").requests == 575
    with pytest.raises(InputError, match="the DataFrame, row 1: input_tokens is missing"):
        read_trace(pandas.DataFrame({"session": "s", "input_tokens": [16, None]}))
    with pytest.raises(InputError, match="the DataFrame: is empty"):
        read_trace(frames[CHAT][:0])


def test_a_trace_shows_itself_briefly_and_as_a_dataframe():
    trace = read_trace(LENGTHS)
    assert repr(trace).startswith("<Trace of 236 requests")
    assert len(repr(trace)) < 150
    assert content_of(read_trace(trace.to_frame())) == content_of(trace)


def test_details():
    trace, details = read_detailed(REPORTED / "lora-adapters.jsonl", by="file")
    assert (list(details.splits), len(details.groups.names)) == (["lora_path"], 1)
    assert (trace.block_count, details.unsplit.blocks.tolist()) == (16, [0, 1, 2, 3] * 4)
    assert details.tokens[0].tolist() == [*range(100, 165)]
    _, details = read_detailed(REPORTED / "agent-repeated-rows.jsonl", by="sessionId")
    assert (details.recorded_hit_tokens.tolist(), details.groups.codes.tolist()) == (
        [0, 0, 992, 992],
        [0, 1, 0, 1],
    )
    with pytest.raises(InputError, match=r"no column 'team' to group by\. Its fields are: .*sessionId"):
        read_detailed(REPORTED / "agent-repeated-rows.jsonl", by="team")


@pytest.mark.parametrize("name", ["chat.jsonl", "lengths.csv"])
def test_a_logs_rows_are_freed_without_waiting_for_the_collector(name):
    def tables_left():
        read_trace(HOME / "resources/examples" / name, block_tokens=None if "json" in name else 16)
        return sum(type(one) is Table for one in gc.get_objects())

    tables_left()  # The first read imports and compiles, which leaves frames behind.
    gc.collect()
    before = sum(type(one) is Table for one in gc.get_objects())
    assert tables_left() == before


def test_lengths_alone_are_refused_for_what_they_are(read):
    with pytest.raises(InputError, match="lengths alone, so reuse cannot be known"):
        headroom(read("in\n64\n", lengths_only=True))
