"""The shards of a log's files merge into the Trace that reading the whole log gives."""

import gzip
from dataclasses import fields

import numpy as np
import pytest

from cachecliff import InputError, read_trace
from cachecliff.traces.files.streams import list_files, short_names
from cachecliff.traces.shards import read_shards, write_shard
from traces.logs import CHAT, LENGTHS, ROOT, write

TOKENIZER = str(ROOT / "tests/traces/reported/tok")
FOLDERS = [ROOT / "tests/traces" / name for name in ("reported", "faults")]
LOGS = [
    CHAT,
    LENGTHS,
    *sorted(log for each in FOLDERS for log in each.glob("*.jsonl*") if "utf16" not in log.name),
]


def split(log, folder):
    """In three by lines, so that conversations, repeated rows and retries cross the files."""
    lines = (gzip.decompress if log.suffix == ".gz" else bytes)(log.read_bytes()).splitlines(keepends=True)
    header = [lines.pop(0)] if ".csv" in log.suffixes else []
    size = -(-len(lines) // 3)
    for number, start in enumerate(range(0, len(lines), size)):
        write(folder / f"{number}.log", b"".join(header + lines[start : start + size]))
    return list_files([folder])


def shards_of(files, folder, **options):
    shards = {file: folder / f"{number}.shard" for number, file in enumerate(files)}
    for file, name in short_names(files).items():
        if file in shards:
            write_shard(file, shards[file], name, **options)
    return shards


def all_of(trace):
    names = {field.name for field in fields(trace)} - {"tree", "arguments"}
    values = {name: getattr(trace, name) for name in (*names, "offsets", "blocks", "generated_blocks")}
    return {name: each.tobytes() if isinstance(each, np.ndarray) else each for name, each in values.items()}


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_every_sample_log_merges_into_the_whole(log, tmp_path):
    files, options = split(log, tmp_path / "logs"), {"tokenizer": TOKENIZER}
    shards = shards_of(files, tmp_path, **options)
    try:
        whole = read_trace(files, **options)
    except InputError as error:
        with pytest.raises(InputError) as merging:
            read_shards(shards, **options)
        assert str(merging.value).partition(": ")[2] == str(error).partition(": ")[2]
    else:
        assert all_of(read_shards(shards, **options)) == all_of(whole)


@pytest.mark.parametrize(
    ("log", "options"),
    [
        (CHAT, {}),
        (LENGTHS, {"cache_generated": True}),
        (LENGTHS, {"columns": {"conversation": "file"}}),
        (FOLDERS[1] / "pruned-images.jsonl.gz", {"tokenizer": TOKENIZER}),
    ],
)
def test_merging_reads_no_log_again_and_a_shard_holds_no_text(log, options, tmp_path):
    files = split(log, tmp_path / "logs")
    whole, shards = read_trace(files, **options), shards_of(files, tmp_path, **options)
    for file in files:
        assert b"picture dropped" not in shards[file].read_bytes()
        file.write_text("gone")
    assert all_of(read_shards(shards, **options)) == all_of(whole)


def test_a_file_that_cannot_be_read_alone_is_read_on_merging(tmp_path):
    def turn(number):
        said = {"role": "assistant", "content": f"reply {number} " * 9}
        row = {"input": f"question {number} " * 9, "response": {"id": f"resp_{number}", "output": [said]}}
        return row | {"previous_response_id": f"resp_{number - 1}" if number else None}

    for number in range(3):
        write(tmp_path / f"logs/{number}.jsonl", [turn(number)])
    write(tmp_path / "logs/README", "Exported on Monday.\n")
    write(tmp_path / "logs/0.jsonl.gz", gzip.compress((tmp_path / "logs/0.jsonl").read_bytes()))
    files = list_files([tmp_path / "logs"])
    merged = read_shards(shards_of(files, tmp_path, tokenizer=TOKENIZER), tokenizer=TOKENIZER)
    assert all_of(merged) == all_of(read_trace(files, tokenizer=TOKENIZER))
    assert merged.requests == 3 and (np.diff(merged.prompt_tokens) > 100).all()


def test_shards_made_with_other_options_are_not_used(tmp_path):
    files = split(LENGTHS, tmp_path / "logs")
    merged = read_shards(shards_of(files, tmp_path, block_tokens=64), block_tokens=32)
    assert all_of(merged) == all_of(read_trace(files, block_tokens=32))
