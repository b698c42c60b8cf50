"""How fast text is read, beside the bare tokenizer, and how soon a file past a limit is refused."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _shared import PROGRAMS, judge
from tokenizers import Tokenizer

from cachecliff import read_trace

sys.path.insert(0, str(Path(__file__).parents[1]))
from reuse import planted


def conversations(count, turns, system_words):
    words = Path(__file__).parents[2].joinpath("docs/traces.md").read_text().split()
    chance = random.Random(0)
    system = " ".join(chance.choices(words, k=system_words))
    for conversation in range(count):
        messages = [{"role": "system", "content": system}]
        for turn in range(2 * turns - 1):
            role = "assistant" if turn % 2 else "user"
            messages = [*messages, {"role": role, "content": " ".join(chance.choices(words, k=150))}]
            if role == "user":
                yield {"timestamp": 1_767_000_000 + 20 * conversation + 15 * turn, "messages": messages}


def cpu_s(work):
    """In all, and in the one thread that parses and renders, which bounds what more cores can give."""
    before = time.process_time(), time.thread_time()
    work()
    return time.process_time() - before[0], time.thread_time() - before[1]


def text_targets(folder):
    name = str(planted.write_tokenizer(folder / "tokenizer", 1500))
    bare = Tokenizer.from_file(f"{name}/tokenizer.json")
    print(
        "| Log | Text | cachecliff, a core | Bare tokenizer, a core | Bound with any cores |\n|---|---|---|---|---|"
    )
    for title, shape, least in (
        ("Single prompts", (6000, 1, 1), 0.5),
        ("Chats of 4 turns", (800, 4, 80), 1.2),
        ("Agents of 40 turns", (16, 40, 800), 5),
    ):
        rows = sorted(conversations(*shape), key=lambda row: row["timestamp"])
        log = folder / "text.jsonl"
        log.write_text(json.dumps(rows[0]))
        read_trace(log, tokenizer=name)
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
        texts = ["\n".join(each["content"] for each in row["messages"]) for row in rows]
        ours_s, serial_s = cpu_s(lambda: read_trace(log, tokenizer=name))  # noqa: B023
        bare_s, _ = cpu_s(lambda: bare.encode_batch_fast(texts[::5]))  # noqa: B023
        size, bare_rate = sum(map(len, texts)) / 1e6, sum(map(len, texts[::5])) / 1e6 / bare_s
        rates = " | ".join(f"{rate:.1f} MB/s" for rate in (size / ours_s, bare_rate, size / serial_s))
        print(f"| {title} | {size:.0f} MB | {rates} |")
        yield (
            f"Text rate against the bare tokenizer: {title.lower()}",
            size / ours_s / bare_rate,
            "×",
            "≥",
            least,
        )


def limit_targets(folder):
    log = folder / "log"
    for title, start, filler in (
        ("A CSV line of 1 GiB", b"in,session\n1,", b"x"),
        ("1 GiB of empty lines", b"", b"\n"),
        ("5 GiB that start as Parquet", b"PAR1", None),
    ):
        log.write_bytes(gzip.compress(start) + gzip.compress(filler * 2**24) * 64 if filler else start)
        if not filler:
            os.truncate(log, 5 << 30)
        with subprocess.Popen([PROGRAMS / "cachecliff", "headroom", log], stderr=subprocess.DEVNULL) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) != 2:
            sys.exit(f"{title} was not refused.")
        yield f"{title}: CPU time to a refusal", usage.ru_utime + usage.ru_stime, " s", "≤", 5
        yield (
            f"{title}: peak memory",
            usage.ru_maxrss / 1024 ** (1 + (sys.platform == "darwin")),
            " MB",
            "≤",
            1000,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # First, because a child's peak memory is never reported below what its parent held at the fork.
        sys.exit(judge([*limit_targets(Path(temporary)), *text_targets(Path(temporary))]))
