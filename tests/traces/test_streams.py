"""A log's bytes: the digest is theirs, any usual packing gives the same rows, and limits act early."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import os
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest
from openpyxl import Workbook

from cachecliff import InputError, decoding, read_trace
from cachecliff.documents import read_table, read_yaml
from cachecliff.traces.files import column_tables, json_tables, streams
from traces.logs import BYTES, CHAT, FAULTS, LENGTHS, content_of, write


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def as_parquet(log):
    file = io.BytesIO()
    rows = list(map(json.loads, log.splitlines()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=100)
    return file.getvalue()


def workbook(*sheets):
    book, file = Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("save", [bytes, gzip.compress, as_parquet])
def test_a_log_that_is_rotated_while_it_is_read_keeps_its_own_digest(save, tmp_path, monkeypatch):
    path = write(tmp_path / "live.log", data := save(CHAT.read_bytes()))
    opened = type(path).open

    def rotate_once_open(self, *arguments, **keywords):
        file = opened(self, *arguments, **keywords)
        if self == path and not (tmp_path / "live.log.1").exists():
            path.rename(tmp_path / "live.log.1")
            path.write_bytes(data[::-1])
        return file

    monkeypatch.setattr(type(path), "open", rotate_once_open)
    (source,) = read_trace(path).sources
    assert (source.sha256, source.requests) == (sha256(data), len(CHAT.read_text().splitlines()))


def test_parquet_is_read_in_parts_and_refused_if_it_changes_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(column_tables, "_TABLE_BYTES", 4096)
    path, seen = write(tmp_path / "log", as_parquet(CHAT.read_bytes())), []
    assert content_of(read_trace(path, progress=lambda *done: seen.append(done))) == content_of(
        read_trace(CHAT)
    )
    assert len(seen) > 5
    with pytest.raises(InputError, match="changed while it was being read"):
        read_trace(path, progress=lambda *done: os.utime(path, ns=(0, 0)))


PACKINGS = {
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "utf-16": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian, in gzip": lambda data: gzip.compress(f"\ufeff{data.decode()}".encode("utf-16-be")),
    "utf-32": lambda data: data.decode().encode("utf-32"),
    "cp1252": lambda data: data.decode().encode("cp1252"),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_reader_takes_every_packing(packing, tmp_path):
    def saved(text):
        return write(tmp_path / "file.gz", PACKINGS[packing](text.encode()))

    prompts = "timestamp,prompt\n" + "1,Müller said that it is 25°C – and that costs 5 €\n" * 2000
    for log in (CHAT.read_text(), LENGTHS.read_text(), prompts):
        trace = read_trace(path := saved(log), tokenizer=BYTES)
        assert content_of(trace) == content_of(read_trace(write(tmp_path / "plain", log), tokenizer=BYTES))
        assert trace.sources[0].sha256 == sha256(path.read_bytes())
    assert read_yaml(saved("name: Müller\n")) == {"name": "Müller"}
    assert read_table(saved("gpu;note\nh100;25°C\n"), ["gpu"])[0].cells == {"gpu": "h100", "note": "25°C"}


def test_files_from_powershell_and_excel(tmp_path):
    for name in ("utf16-chat.jsonl", "utf16-lengths.csv"):
        plain = write(tmp_path / name, (FAULTS / name).read_text("utf-16"))
        assert content_of(read_trace(FAULTS / name)) == content_of(read_trace(plain))
    assert "model" in read_yaml(FAULTS / "utf16-scen.yaml")
    assert read_table(FAULTS / "utf16-cal.csv", ["ttft_ms"])[0].number("ttft_ms") == 55.5
    assert read_table(FAULTS / "cp1252-cal.csv", ["ttft_ms"])[0].text("note") == "Müller 25°C"


def test_a_workbook(tmp_path):
    header, *rows = csv.reader(LENGTHS.read_text().splitlines())
    cells = [[datetime.fromisoformat(row[0][:-1]), row[1], int(row[2]), float(row[3]), None] for row in rows]
    path = write(tmp_path / "log.xlsx", workbook([["About this export"]], [["Traffic"], [], header, *cells]))
    assert content_of(read_trace(path)) == content_of(read_trace(LENGTHS))
    assert read_table(path, ["input_tokens"])[0].number("input_tokens") == cells[0][2]
    with pytest.raises(InputError, match=r"sheets .* each hold such a table"):
        read_trace(write(path, workbook([header, cells[0]], [header, cells[1]])))
    with pytest.raises(InputError, match="no whole workbook"):
        read_trace(write(path, path.read_bytes()[:-99]))


def test_a_folder_is_read_by_content():
    trace = read_trace(FAULTS / "rotated")
    assert [(each.name, each.requests) for each in trace.sources] == [
        ("a.jsonl", 100),
        ("access.log-20250106", 275),
        ("b.txt", 200),
    ]


@pytest.mark.parametrize("log", [CHAT, LENGTHS])
def test_a_live_log_may_end_anywhere_in_its_last_row(log, tmp_path):
    *whole, last = log.read_text().splitlines(keepends=True)[:12]
    expected = content_of(read_trace(write(tmp_path / "whole", "".join(whole))))
    for end in range(1, last.rindex(","), 3):
        trace = read_trace(write(tmp_path / "live", "".join(whole) + last[:end]))
        assert content_of(trace) == expected
        assert "The last row is half written, and was left out: live, line 12." in trace.warnings
    assert read_trace(FAULTS / "live-cut.jsonl").left_out == (("half-written row", 1),)


def test_json_values_do_not_depend_on_where_the_text_is_cut(monkeypatch):
    values = [{"a": [1.5e-3, True, None, "é\\\n😀"]}, 12345, {"b": {"c": -float("inf")}}] * 9
    text = json.dumps(values[:9], indent=1) + "\n" + "\n".join(map(json.dumps, values[9:]))
    whole = list(decoding.json_values(io.StringIO(text), "f"))
    assert [value for value, *_ in whole] == values
    for window in range(1, 40):
        monkeypatch.setattr(decoding, "_JSON_WINDOW", window)
        assert list(decoding.json_values(io.StringIO(text), "f")) == whole


@pytest.mark.parametrize("start", [b"", b'{"in": 1, "session": 1}\n', b"[", b"in,session\n"])
def test_endless_empty_lines_are_refused_before_they_are_all_read(start, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BLANK_LINES", 1000)
    monkeypatch.setattr(json_tables, "CHUNK_BYTES", 4096)
    # The end is damaged, so a reader that got there would say so.
    with pytest.raises(InputError, match="over 1,000 empty lines"):
        read_trace(write(tmp_path / "log", gzip.compress(start + b"\n" * 2**23)[:-20]))


def test_an_endless_line_and_a_huge_file_that_is_no_parquet_are_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 1 << 17)
    with pytest.raises(InputError, match="has a line of over"):
        read_trace(write(tmp_path / "log", gzip.compress(b"in,session\n1," + b"x" * 2**23)[:-20]))
    os.truncate(path := write(tmp_path / "log", b"PAR1"), 5 << 30)
    with pytest.raises(InputError, match="Parquet file is cut off"):
        read_trace(path)


@pytest.mark.parametrize("command", [["headroom"], ["diagnose", "--by", "file"]])
def test_no_answer_says_where_its_files_lie(command, cli, tmp_path):
    folder = tmp_path / "private-place"
    logs = [write(folder / day / "log.jsonl", [{"prompt": f"{'x' * 40}{day}"}] * 2) for day in ("mon", "tue")]
    page = tmp_path / "page.html"
    done = cli(*command, *logs, "--tokenizer", BYTES, "--json", "--report", page)
    assert [source["name"] for source in json.loads(done.out)["sources"]] == [
        "mon/log.jsonl",
        "tue/log.jsonl",
    ]
    for text in (done.out, page.read_text()):
        assert "private-place" not in text
        assert str(CHAT.parents[2]) not in text
