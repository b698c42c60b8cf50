"""Small logs for the tests, and what a trace says in a form that can be compared."""

import csv
import io
import json
from itertools import chain, pairwise
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHAT = ROOT / "resources/examples/chat.jsonl"
REPORTED = Path(__file__).with_name("reported")
FAULTS = Path(__file__).with_name("faults")
# One token a byte. The second template starts with the date.
BYTES, DATED_BYTES = str(REPORTED / "tok"), str(REPORTED / "tok-dated")
LENGTHS = ROOT / "resources/examples/lengths.csv"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    content = jsonl(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def row(ids, time=0, **fields):
    """A Mooncake row with full blocks of 16 tokens."""
    return {"timestamp": time, "input_length": 16 * len(ids), "output_length": 8, "hash_ids": ids} | fields


def blocks_of(trace):
    """Each request's blocks, renumbered by first appearance."""
    names = {}
    return [
        [names.setdefault(block, len(names)) for block in trace.blocks[start:end].tolist()]
        for start, end in pairwise(trace.offsets)
    ]


def content_of(trace):
    times = None if trace.times_s is None else trace.times_s.tolist()
    outputs = None if trace.output_tokens is None else trace.output_tokens.tolist()
    return blocks_of(trace), trace.prompt_tokens.tolist(), outputs, times, trace.block_tokens


def as_csv(rows, separator=",", *, flatten=False):
    """As a database exports it, with JSON in cells, or as pandas does, with a column for each nested key."""

    def cells(each, prefix=""):
        for key, value in each.items():
            if flatten and isinstance(value, dict) and value:
                yield from cells(value, f"{prefix}{key}.")
            else:
                yield prefix + key, json.dumps(value) if isinstance(value, list | dict) else value

    rows = [dict(cells(each)) for each in rows]
    text = io.StringIO()
    table = csv.DictWriter(text, dict.fromkeys(chain(*rows)), delimiter=separator)
    table.writeheader()
    table.writerows(rows)
    return text.getvalue()


def notes_of(trace):
    return " ".join(trace.assumptions)
