import json
from functools import partial

import numpy as np
import pytest

from cachecliff import InputError, convert, headroom, read_trace
from cachecliff.traces.ragged import batches
from traces.logs import CHAT, LENGTHS, ROOT, blocks_of, content_of, write

CASES = ROOT / "tests/cases"
KEY = b"sixteen or more bytes"


@pytest.mark.parametrize(
    "logs",
    [
        [CHAT],
        [LENGTHS],
        [CASES / "two-models.jsonl"],
        sorted(CASES.glob("local-ids-*")),
        [CASES / "unsorted-with-ties.jsonl"],
    ],
    ids=lambda logs: logs[0].name,
)
def test_a_converted_log_is_the_same_trace(logs, tmp_path):
    convert(logs, tmp_path / "once")
    convert(tmp_path / "once", tmp_path / "twice")
    original = read_trace(logs)
    for trace in map(read_trace, (tmp_path / "once", tmp_path / "twice")):
        assert content_of(trace) == content_of(original)
        assert content_of(trace.in_file_order()) == content_of(original.in_file_order())
        assert (trace.evidence, trace.partial_blocks) == (original.evidence, original.partial_blocks)
        if original.conversations is not None:
            assert (
                headroom(trace, gpu_blocks=40, interleave=7).flat
                == headroom(original, gpu_blocks=40, interleave=7).flat
            )


@pytest.mark.parametrize("log", [CHAT, LENGTHS], ids=lambda log: log.name)
def test_one_key_joins_conversions_and_random_keys_are_refused(log, tmp_path):
    lines = log.read_text().splitlines(keepends=True)
    header = lines[0] if log is LENGTHS else ""
    halves = [write(tmp_path / "a", "".join(lines[:99])), write(tmp_path / "b", header + "".join(lines[99:]))]
    keyed = [convert(half, f"{half}.keyed", key=KEY).path for half in halves]
    assert content_of(read_trace(keyed)) == content_of(read_trace(log))
    with pytest.raises(InputError, match="another key"):
        read_trace([convert(half, f"{half}.random").path for half in halves])


def test_local_ids_stay_local_across_conversions(tmp_path):
    logs = sorted(CASES.glob("local-ids-*"))
    joined = read_trace([convert(log, tmp_path / log.name, key=KEY).path for log in logs])
    assert blocks_of(joined) == blocks_of(read_trace(logs))


def test_hashes_depend_on_the_key(tmp_path):
    def hashes(key):
        return set(np.load(convert(CHAT, tmp_path / "out", key=key).path)["hashes"].tolist())

    assert hashes(KEY) == hashes(KEY)
    assert not hashes(KEY) & hashes(KEY + b"2")
    assert not hashes(None) & hashes(None)
    assert (tmp_path / "out").stat().st_size < CHAT.stat().st_size / 3


def test_version_1_still_reads_and_still_joins(tmp_path):
    stored, log = ROOT / "tests/traces/version-1.cctrace", CASES / "two-models.jsonl"
    assert content_of(read_trace(stored)) == ([[0, 1], [2, 3], [0, 1]], [600] * 3, None, [0, 1, 2], 256)
    fresh = convert(log, tmp_path / "fresh", key=KEY).path
    assert content_of(read_trace([stored, fresh])) == content_of(read_trace([log, log]))


def test_version_1_of_a_token_log_still_joins(tmp_path):
    log = write(tmp_path / "log", [{"model": "m", "session_id": "s", "input_ids": list(range(-3, 40))}])
    joined = read_trace(
        [ROOT / "tests/traces/version-1-tokens.cctrace", convert(log, tmp_path / "out", key=KEY).path]
    )
    assert (blocks_of(joined), joined.conversations.tolist()) == ([[0, 1], [0, 1]], [0, 0])


def test_version_1_of_a_log_of_lengths_still_joins(tmp_path):
    """The stored file is release 0.1.0's conversion of the first 98 rows."""
    lines = LENGTHS.read_text().splitlines(keepends=True)
    rest = write(tmp_path / "rest", "".join([lines[0], *lines[99:]]))
    fresh = convert(rest, tmp_path / "out", key=b"0123456789abcdef", cache_generated=True).path
    joined = read_trace([ROOT / "tests/traces/version-1-lengths.cctrace", fresh])
    assert content_of(joined) == content_of(read_trace(LENGTHS))
    assert sorted(joined.rows) == list(range(joined.requests))


def test_a_trace_is_written_and_read_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr("cachecliff.traces.converted.batches", partial(batches, size=50))
    assert content_of(read_trace(convert(CHAT, tmp_path / "out").path)) == content_of(read_trace(CHAT))


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = convert(CHAT, tmp_path / "out.npz").path
    whole, arrays = path.read_bytes(), dict(np.load(path))
    newer = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 2}).encode()
    for change, message in [
        ({"header": np.frombuffer(newer, np.uint8)}, "version 2 trace. Upgrade"),
        ({"counts": arrays["counts"] + 1}, "no whole converted trace"),
        ({"hashes": arrays["hashes"][:5]}, "no whole converted trace"),
        ({"prompt_tokens": arrays["prompt_tokens"] * 9}, "contradict"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(InputError, match=message):
            read_trace(path)
    with pytest.raises(InputError, match="no whole converted trace"):
        read_trace(write(path, whole[:-40]))
    with pytest.raises(InputError, match="holds no generated blocks"):
        read_trace(write(path, whole), cache_generated=True)


def test_nothing_is_lost_to_a_mistake(tmp_path):
    log, old = write(tmp_path / "logs/a.jsonl", CHAT.read_bytes()), write(tmp_path / "old", "old")
    with pytest.raises(InputError, match="is also an input"):
        convert(log.parent, log)
    with pytest.raises(InputError, match="line 3"):
        convert(CASES / "cut-off.jsonl", old, force=True)
    with pytest.raises(InputError, match="at least 16 bytes"):
        convert(log, old, key=b"short", force=True)
    assert (log.read_bytes(), old.read_text()) == (CHAT.read_bytes(), "old")
