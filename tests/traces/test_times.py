from datetime import UTC, datetime

import pyarrow
import pyarrow.parquet
import pytest

from cachecliff import InputError
from cachecliff.traces import read_trace
from traces.logs import row, write

MOMENTS = [datetime(2024, 3, 31, 23, 59, 30, tzinfo=UTC), datetime(2024, 4, 1, 0, 1, tzinfo=UTC)]
EPOCH_S = [int(moment.timestamp()) for moment in MOMENTS]


@pytest.fixture
def times_of(tmp_path):
    def read(times, name="timestamp", **options):
        rows = [{name: time, "input_length": 32, "hash_ids": [1, 2]} for time in times]
        return read_trace(write(tmp_path / "log", rows), **options).in_file_order().times_ns.tolist()

    return read


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S.0000000",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        "%B %d, %Y %H:%M:%S",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%dT%H%M%S",
        "%Y%m%d%H%M%S",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%b %d, %Y @ %H:%M:%S.000",
        "%Y-%m-%d %H:%M:%S.0 +0000 UTC m=+0.25",
    ],
)
def test_date_spellings(times_of, spelling):
    assert times_of([moment.strftime(spelling) for moment in MOMENTS]) == [s * 10**9 for s in EPOCH_S]


def test_offsets(times_of):
    times = ["2024-04-01T05:29:30+05:30", "2024-03-31T16:59:30-0700", "Apr 1 2024 02:59:30 GMT+0300"]
    assert times_of(times) == [EPOCH_S[0] * 10**9] * 3


@pytest.mark.parametrize("scale", [1, 1.0, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("spell", [lambda time: time, str])
def test_a_unix_time_shows_its_unit(times_of, scale, spell):
    assert times_of([spell(s * scale) for s in EPOCH_S]) == [s * 10**9 for s in EPOCH_S]


def test_a_relative_time_takes_its_unit_from_the_flag_the_name_or_the_format(times_of):
    assert times_of([0, 1.5]) == [0, 1_500_000]
    assert times_of(["0", "1,5"], time_unit="s") == [0, 1_500_000_000]
    assert times_of([0, 0.5], time_unit="days") == [0, 43_200 * 10**9]
    assert times_of([0, 3], "timestamp_us") == [0, 3_000]
    assert times_of([0, 3], "Sent (s)", columns={"time": "sent (s)"}) == [0, 3 * 10**9]


def test_one_nanosecond_decides_the_order(tmp_path):
    for late, early in [
        ("1753694362340138615", "1753694362340138614"),
        ("2025-01-01T00:00:00.000000002Z", "2025-01-01T00:00:00.000000001Z"),
    ]:
        trace = read_trace(write(tmp_path / "log", [row([1, 2], late), row([1, 2], early)]))
        assert trace.file_positions.tolist() == [1, 0]


def test_parquet_times(tmp_path):
    times = pyarrow.array([EPOCH_S[0] * 10**9 + 1, EPOCH_S[1] * 10**9], pyarrow.timestamp("ns", "Asia/Tokyo"))
    table = pyarrow.table({"timestamp": times, "session_id": [1, 1], "input_length": [20, 40]})
    pyarrow.parquet.write_table(table, tmp_path / "log")
    assert read_trace(tmp_path / "log").times_ns.tolist() == [EPOCH_S[0] * 10**9 + 1, EPOCH_S[1] * 10**9]


def test_day_and_month_are_never_guessed(times_of):
    times = ["01/02/2024 10:00", "02/01/2024 10:00"]
    with pytest.raises(InputError, match=r"line 1: 01/02/2024 .* --day-first or --month-first"):
        times_of(times)
    february, january = times_of(times, day_first=True)
    assert february > january
    assert times_of(times, day_first=False) == [january, february]
    early, late = times_of(["01/02/2024 10:00", "01/02/2024 10:01"])
    assert late - early == 60 * 10**9


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([1, None], "line 2: has no time"),
        ([1, "soon"], "line 2: the time is text"),
        ([1, float("inf")], "line 2: the time is"),
        ([1, 10**30], "line 2: the time is"),
        (["2024-03-01", 5], "line 2: the time is 5"),
        (["10:00:00", "11:00:00"], "line 1: .* must be a date"),
        (["2024-03-01 10:00 CST"], "line 1: .* with an offset"),
        (["2024-03-01T10:00Z", "2024-03-01T10:00"], "line 2: some times have a zone"),
        (["13/01/2024", "01/13/2024"], "line 2: .* cannot have the day first"),
        ([45_367.5, 45_368], "line 1: .* --time-unit days"),
        (["900", "1,200"], "line 2: .* thousands or decimals"),
        ([0, EPOCH_S[0] * 1000], "line 2: is over 20 years after .*line 1"),
        ([0, 5 * 10**14], "line 2: .* --time-unit"),
    ],
)
def test_refusals(times_of, times, message):
    with pytest.raises(InputError, match=message):
        times_of(times)


def test_times_can_be_ignored(tmp_path):
    trace = read_trace(write(tmp_path / "log", [row([1, 2], 5), row([1, 2], None)]), columns={"time": ""})
    assert (trace.times_s, trace.order) == (None, "file")


@pytest.mark.parametrize(
    ("columns", "times_ms"), [({}, [0, 2]), ({"time": "timestamp"}, [0, 2]), ({"time": "@timestamp"}, [0, 7])]
)
def test_the_exact_name_wins_over_a_log_shippers_own(tmp_path, columns, times_ms):
    rows = [row([1, 2], 0) | {"@timestamp": 0}, row([1, 2], 2) | {"@timestamp": 7}]
    trace = read_trace(write(tmp_path / "log", rows), columns=columns)
    assert (trace.times_ns // 10**6).tolist() == times_ms


@pytest.mark.parametrize("spacing", ["", "  "], ids=["scanned", "parsed"])
def test_the_last_of_two_equal_keys_counts(tmp_path, spacing):
    lines = [
        f'{{{spacing}"timestamp": 9, "input_length": 32, "hash_ids": [1, 2], "timestamp": {t}}}\n'
        for t in (0, 2)
    ]
    assert read_trace(write(tmp_path / "log", "".join(lines))).times_ns.tolist() == [0, 2 * 10**6]


@pytest.mark.parametrize(
    "names", [("timestamp", "timestamp_s"), ("timestamp_s", "timestamp"), ("time_s", "time_ms")]
)
def test_one_files_unit_is_not_taken_for_anothers(tmp_path, names):
    files = [write(tmp_path / name, [{name: 5, "input_length": 32, "hash_ids": [1, 2]}]) for name in names]
    with pytest.raises(InputError, match="Use one unit"):
        read_trace(files)


@pytest.mark.parametrize(
    "cells",
    [
        ["1767000000123456789", "1767000000123456790"],
        ["1767000000", "1767000000.25", "1767000001."],
        ["2024-02-29T23:59:59.123456789Z", "2024-03-01T00:00:00Z"],
        ["2024-03-17 09:30:00.5", "2024-03-17 09:30:01"],
        ["2024-03-17T09:30:00+00:00", "2024-03-17T09:30:01+00:00"],
    ],
)
def test_a_plain_column_read_at_once_equals_one_read_cell_by_cell(cells, read):
    plain, padded = (
        read(
            "time,session,in\n"
            + "".join(f"{cell}{space},a,{40 + at}{space}\n" for at, cell in enumerate(cells))
        )
        for space in ("", " ")
    )
    assert plain.times_ns.tolist() == padded.times_ns.tolist()
    assert (plain.prompt_tokens.tolist(), plain.assumptions) == (
        padded.prompt_tokens.tolist(),
        padded.assumptions,
    )
