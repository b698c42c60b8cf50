"""A log gives one result however it was saved, or a message with the place and the cause."""

import gzip
import hashlib
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachecliff import InputError
from cachecliff.traces import read_trace
from cachecliff.traces.files import json_tables
from traces.logs import CHAT, LENGTHS, as_csv, blocks_of, content_of, jsonl, row, write

ROWS = [json.loads(line) for line in CHAT.read_text().splitlines()[:60]]
CLEAN = jsonl(ROWS)
TABLE = LENGTHS.read_text()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "joined files, each with a mark": "\ufeff" + jsonl(ROWS[:9]) + "\ufeff" + jsonl(ROWS[9:]),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "no last newline": CLEAN.rstrip(),
    "compact": CLEAN.replace(" ", ""),
    "upper case": jsonl({key.upper(): value for key, value in each.items()} for each in ROWS),
    "one row in another case": CLEAN.replace("input_length", "Input_Length", 1),
    "extra fields": jsonl(each | {"note": 'a "b", [1]', "meta": {"hash_ids": [7]}} for each in ROWS),
    "a second list": jsonl({"gpus": [1, 2]} | each for each in ROWS),
    "NaN in an extra field": jsonl(each | {"score": float("nan")} for each in ROWS),
    "numbers as text": jsonl(
        each | {key: str(each[key]) for key in ("timestamp", "input_length")} for each in ROWS
    ),
    "whole numbers with a point": jsonl(
        each | {"input_length": float(each["input_length"])} for each in ROWS
    ),
    "hex ids": jsonl(each | {"hash_ids": list(map(hex, each["hash_ids"]))} for each in ROWS),
    "named ids": jsonl(each | {"hash_ids": [f"b{block}" for block in each["hash_ids"]]} for each in ROWS),
    "negative ids": jsonl(each | {"hash_ids": [-block for block in each["hash_ids"]]} for each in ROWS),
    "256-bit ids": jsonl(
        each | {"hash_ids": [2**255 + block for block in each["hash_ids"]]} for each in ROWS
    ),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in ROWS),
    "gzip": gzip.compress(CLEAN.encode()),
    "two gzip members": gzip.compress(jsonl(ROWS[:9]).encode()) + gzip.compress(jsonl(ROWS[9:]).encode()),
    "zstd": zstd(CLEAN.encode()),
    "two zstd frames": zstd(jsonl(ROWS[:9]).encode()) + zstd(jsonl(ROWS[9:]).encode()),
    "Parquet": parquet(ROWS),
    "CSV": as_csv(ROWS),
    "CSV with semicolons": as_csv(ROWS, ";"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_block_log_reads_the_same(way, tmp_path):
    saved = write(tmp_path / "log", SAVED[way])
    trace = read_trace(saved)
    assert content_of(trace) == content_of(read_trace(write(tmp_path / "clean", CLEAN)))
    assert trace.sources[0].sha256 == hashlib.sha256(saved.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.replace("\n", ",\n,,,,\n"),
        "Requests by time, January\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("conversation_id,input_tokens", "Conversation ID,Input Tokens"),
        TABLE.replace("conversation_id", "conversation"),
    ],
    ids=range(8),
)
def test_a_table_reads_the_same(text, tmp_path):
    assert content_of(read_trace(write(tmp_path / "log.csv", text))) == content_of(read_trace(LENGTHS))


def test_chunks_do_not_show(tmp_path, monkeypatch):
    whole = content_of(read_trace(CHAT))
    monkeypatch.setattr(json_tables, "CHUNK_BYTES", 700)
    assert content_of(read_trace(CHAT)) == whole
    assert (
        content_of(read_trace(write(tmp_path / "a", f"[{CHAT.read_text().strip().replace('}', '},')[:-1]}]")))
        == whole
    )
    with pytest.raises(InputError, match="line 62: input_length is -1"):
        read_trace(write(tmp_path / "b", "\n" + CLEAN + jsonl([ROWS[0] | {"input_length": -1}])))


def test_ids_that_differ_only_beyond_a_floats_or_a_words_reach_stay_apart(tmp_path):
    ids = [
        2**53,
        2**53 + 1,
        2**63,
        2**64 - 1,
        -1,
        2**64,
        0,
        2**64 + 1,
        1,
        10**19,
        2**128,
        2**128 + 1,
        "a",
        "A",
    ]
    for count in (5, len(ids)):
        rows = [row([block]) for block in ids[:count]] + [row([ids[1]]), row([ids[4]])]
        trace = read_trace(write(tmp_path / "log", rows), block_tokens=16)
        assert blocks_of(trace) == [[n] for n in (*range(count), 1, 4)]


def test_an_id_is_the_same_in_every_spelling_and_on_both_paths(tmp_path):
    fast = write(tmp_path / "fast", [row([255, -7, 2**64 - 1])])
    general = write(tmp_path / "general", [row(["0x00FF", "-7", str(2**64 - 1)])])
    assert blocks_of(read_trace([fast, general])) == [[0, 1, 2]] * 2


def outcome(path):
    try:
        return content_of(read_trace(path, block_tokens=16))
    except InputError as error:
        return str(error)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 2), st.text('0129 ,.-e"\\[]{}:\n\r', max_size=2)),
        max_size=2,
    )
)
def test_the_fast_path_agrees_with_the_general_parser_on_damaged_lines(tmp_path_factory, edits):
    ids = [0, -20, 18446744073709551615]
    text = jsonl([row(ids, 1.5, kind="a"), row(ids[:2], 10, kind="b"), row([], 11, kind="")])
    for at, cut, put in edits:
        text = text[: at % len(text)] + put + text[at % len(text) + cut :]
    path = write(tmp_path_factory.getbasetemp() / "damaged.jsonl", text)
    fast = outcome(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_tables, "scan_lines", lambda *arguments: None)
        assert fast == outcome(path)


def test_plain_block_logs_take_the_fast_path(monkeypatch):
    monkeypatch.delattr(json_tables, "_parse_lines")
    assert read_trace(CHAT).requests == len(CHAT.read_text().splitlines())


GOOD = row([1, 2])
REFUSED = [
    ("", "is empty"),
    ("\ufeff\n \n", "is empty"),
    ("[]", "is empty"),
    (TABLE.splitlines()[0], "is empty"),
    (jsonl([GOOD]) + '{"timestamp": 1, "inp', "line 2: this record is cut off"),
    ('{"timestamp": 1, "hash_ids": [1,\n' + jsonl([GOOD]), "line 1: this record is"),
    (jsonl([GOOD]) + "SECRET words\n", "line 2: this record is not valid JSON"),
    (jsonl([GOOD, "SECRET"]), "line 2: a request must be a JSON object"),
    (json.dumps([GOOD, GOOD])[:-1], "line 1: the JSON array is cut off"),
    (json.dumps([GOOD]) + "\nSECRET", "line 2: this record is not valid JSON"),
    (json.dumps([GOOD, GOOD | {"input_length": None}]), "line 1, item 2: input_length is missing"),
    (jsonl([GOOD]) + '{"a": ' + "[" * 100_000, "line 2: this record is nested too deeply"),
    ([GOOD, GOOD | {"input_length": -32}], "line 2: input_length is -32"),
    ([GOOD, GOOD | {"input_length": 32.5}], "line 2: input_length is 32.5"),
    ([GOOD, GOOD | {"input_length": True}], "line 2: input_length is true or false"),
    ([GOOD, GOOD | {"input_length": "SECRET"}], "line 2: input_length is text"),
    ([GOOD, GOOD | {"input_length": 10**30}], "line 2: input_length is 1000"),
    ([GOOD, GOOD | {"output_length": -1}], "line 2: output_length is -1"),
    ([GOOD, GOOD | {"hash_ids": None}], "line 2: hash_ids is missing"),
    ([GOOD, GOOD | {"hash_ids": [1, None]}], "line 2: hash_ids is a list but"),
    ([GOOD, GOOD | {"hash_ids": [1, True]}], "line 2: hash_ids is a list but"),
    ([GOOD, GOOD | {"hash_ids": [1, 1.8e19]}], "line 2: .* lost an id's last digits"),
    ([GOOD, {"messages": [{"role": "user", "content": "SECRET"}]}], "line 2: hash_ids is missing"),
    ([{"SECRET words": 1, "who": 2}], "line 1: the log is in no known format. Its fields are: who"),
    ("SECRET words\nmore", "line 1: not JSON or Parquet"),
    (CLEAN.encode("utf-16-le"), "is not text in UTF-8"),
    (jsonl([GOOD] * 999).encode() + b'{"a": "\xe9"}', "line 1000: not UTF-8"),
    (gzip.compress(CLEAN.encode())[:-30], "compressed data is cut off"),
    (zstd(CLEAN.encode())[:-30], "compressed data is cut off"),
    (gzip.compress(CHAT.read_bytes() * 3)[:-30], "compressed data is cut off"),
    (zstd(CHAT.read_bytes() * 9)[:-3], "compressed data is cut off"),
    (parquet(ROWS)[:-30], "Parquet file is cut off"),
    ("session,in,out\na,16,1\na,3\n", "line 3: has 2 cells"),
    ("session,in,out\na,1,600,1\n", "line 2: has 4 cells"),
    ('session,in,out\na,16,1\n"a,32,1\n', "line 3: not valid CSV"),
    ("session;in;out\na;1.000;1\n", "line 2: in is '1.000'"),
    ("session,in\n7,16\n1.23457E+18,16\n", "line 3: session is '1.23457E.18'"),
    ("in,hash_ids\n16,1.23457E+18\n", "line 2: .* lost an id's last digits"),
    ("in,hash_ids\n160,[1 2 ... 10]\n", "line 2: .* a whole list"),
    ("# note\n" + json.dumps([GOOD], indent=1), "line 1: not JSON or Parquet"),
    ("session,in,in\na,16,1\n", "line 1: two columns"),
    ("session,in,out\n,16,1\n,32,1\n", "reuse cannot be known"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_log_is_refused_with_its_place_and_none_of_its_text(content, message, tmp_path):
    with pytest.raises(InputError, match=f"bad.log.*{message}") as refusal:
        read_trace(write(tmp_path / "bad.log", content))
    assert "SECRET" not in str(refusal.value)


def test_a_folder_is_read_in_name_order_and_says_what_it_left(tmp_path):
    write(tmp_path / "b.jsonl.1", [row([3, 4, 5])])
    write(tmp_path / "a.JSONL.gz", gzip.compress(jsonl([row([1, 2])]).encode()))
    write(tmp_path / "day/c.jsonl", [row([1])])
    for stray, text in {"README.md": "words", "new.jsonl": "", ".hidden/x.json": "{}"}.items():
        write(tmp_path / stray, text)
    trace = read_trace(tmp_path)
    assert blocks_of(trace) == [[0, 1], [2, 3, 4], [0]]
    assert trace.warnings == ("Not read, being no part of this log: README.md.",)
    assert "Not read, being empty: new.jsonl." in trace.assumptions
    assert [source.name for source in trace.sources] == ["a.JSONL.gz", "b.jsonl.1", "day/c.jsonl"]
    write(tmp_path / "manifest.json", '{"files": 3, "stats": {"prompt_tokens_seen": 9000000}}')
    assert "README.md, manifest.json" in read_trace(tmp_path).warnings[0]
    with pytest.raises(InputError, match=r"manifest.json, line 1: the log is in no known format"):
        read_trace([tmp_path / "b.jsonl.1", tmp_path / "manifest.json"])
    write(tmp_path / "c.log-20250106", jsonl([row([1])]) + "broken\n")
    with pytest.raises(InputError, match="20250106, line 2"):
        read_trace(tmp_path)


def test_a_folder_without_a_log_and_a_missing_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="no log in this folder"):
        read_trace(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read_trace(tmp_path / "gone.jsonl")


def test_a_file_read_twice_is_pointed_out():
    assert any("exact copies" in note for note in read_trace([CHAT, CHAT]).assumptions)


def test_the_digest_is_of_what_was_read_when_the_log_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(json_tables, "CHUNK_BYTES", 1024)
    path = write(tmp_path / "live.jsonl", CHAT.read_bytes())
    pending = [CLEAN]

    def append(*progress):
        with path.open("a") as file:
            file.write(pending.pop() if pending else "")

    (source,) = read_trace(path, progress=append).sources
    assert source.requests == len(path.read_text().splitlines()) > len(CHAT.read_text().splitlines())
    assert source.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_field_renamed_partway_keeps_its_meaning(tmp_path):
    request = {"input_length": 32, "hash_ids": [1, 2]}
    rows = [
        request | {"model": "a", "conversation_id": "x", "output_length": 5},
        request | {"model_name": "a", "session_id": "x", "output_tokens": 6},
        request | {"model_name": "b", "session_id": "y", "output_tokens": 7},
    ]
    trace = read_trace(write(tmp_path / "log", rows), block_tokens=16)
    assert trace.blocks.tolist() == [0, 1, 0, 1, 2, 3]
    assert trace.output_tokens.tolist() == [5, 6, 7]
    assert trace.conversations[0] == trace.conversations[1] != trace.conversations[2]
