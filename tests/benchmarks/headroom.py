"""Time `headroom` beside its peers and `diagnose` beside `headroom`, and take the memory of both on large logs.

Prints Markdown tables, and exits 1 if a target is missed. The arguments `diagnose`, `lengths` and `peers` choose parts.
`peers` needs the Mooncake trace (in the cache, in CACHECLIFF_MIRROR or by download), the `bench` dependency group and a
C++ compiler for kvcache-simulator. All three need 3 GB of temporary disk and 5 GB of memory.
"""

import json
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import _shared
import numpy as np
from _shared import PROGRAMS, Cost, judge, keep_bytecode_in, mooncake_file, repeated

from cachecliff.reuse import flat_curve
from cachecliff.traces import read_trace

sys.path.insert(0, str(Path(__file__).parents[1]))
from reuse import planted

GPU_BLOCKS = 128


def program(name, *arguments):
    cost = _shared.program(PROGRAMS / name, *arguments)
    return replace(cost, output=json.loads(cost.output))


def function(work):
    wall, cpu = time.perf_counter(), time.process_time()
    output = work()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu, output=output)


def best(runs, measure, *arguments):
    return min((measure(*arguments) for _ in range(runs)), key=lambda cost: cost.wall_s)


def ours(log):
    return program("cachecliff", "headroom", log, "--json")


def peer(log):
    flags = "--model deepseek-v3 --block-size 512 --budgets-gib 4 --policies lru --format json"
    return program("kvcache-simulator", "run", "--trace", log, *flags.split())


def from_arrays(log, folder):
    import libcachesim

    trace = read_trace(log)
    records = np.zeros(len(trace.blocks), [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = trace.blocks, 1, -1
    records.tofile(folder / "ids")

    def one_capacity():
        reader = libcachesim.TraceReader(str(folder / "ids"), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
        return round((1 - libcachesim.LRU(GPU_BLOCKS).process_trace(reader)[0]) * len(records))

    return best(5, function, lambda: flat_curve(trace).hits_at(GPU_BLOCKS)), best(3, function, one_capacity)


def in_a_child(function, *arguments):
    """A child's peak memory is never reported below what its parent held at the fork, so the parent stays small."""
    with ProcessPoolExecutor(1) as child:
        return child.submit(function, *arguments).result()


def write_text(log, scale, is_faulty):
    """The same traffic, clean or with a fault in every request. Clean, `headroom` has least to tokenize."""
    apps = {
        "chat": [planted.clock(), planted.sliding_window],
        "agent": [planted.session_id, planted.shuffled_tools, planted.cleared_results],
        "few documents": [planted.clock("%H:%M")],
    }
    with log.open("w") as file:
        for style, faults in apps.items():
            conversations = scale * (350 if style == "few documents" else 50)
            rows = planted.traffic(style, faults * is_faulty, conversations, app=style)
            file.writelines(json.dumps(row) + "\n" for row in rows)


def write_long_text(log, scale):
    """Conversations of twenty turns, with a clock that moves every fifth."""
    with log.open("w") as file:
        for number, turn in product(range(30 * scale), range(20)):
            if not turn:
                said = [planted.prose((number, at), 250) for at in range(40)]
            system = {"role": "system", "content": f"Time: 10:0{turn // 5}\n{planted.prose('system', 1000)}"}
            history = [
                {"role": ("user", "assistant")[at % 2], "content": said[at]} for at in range(2 * turn + 1)
            ]
            print(
                json.dumps({"timestamp": 100 * number + 20 * turn, "messages": [system, *history]}), file=file
            )


def diagnosis_targets(folder):
    flags = ("--tokenizer", in_a_child(planted.write_tokenizer, folder / "tokenizer", 1500), "--json")
    print(
        "| Text log | Requests | Text | Command | Wall | CPU | Peak memory |\n|---|---|---|---|---|---|---|"
    )
    writers = {
        "clean": partial(write_text, is_faulty=False),
        "faulty": partial(write_text, is_faulty=True),
        "long": write_long_text,
    }
    for name, write in writers.items():
        log, peaks = folder / "text.jsonl", []
        for scale in (1, 10):
            in_a_child(write, log, scale)
            plain, why = (
                best(3 if scale == 1 else 1, program, "cachecliff", each, log, *flags)
                for each in ("headroom", "diagnose")
            )
            is_faulty, requests = bool(why.output["breaks"]), why.output["requests"]
            if why.output["hit_tokens"] != plain.output["engine"]["gpu_hit_tokens"] or is_faulty == (
                name == "clean"
            ):
                sys.exit(f"diagnose is wrong on the {name} log.")
            for command, cost in (("headroom", plain), ("diagnose", why)):
                print(f"| {name} | {requests:,} | {log.stat().st_size / 1e6:,.0f} MB | {command} | {cost} |")
            which = f"{name}, {requests:,} requests"
            yield f"Time of diagnose against headroom, {which}", why.wall_s / plain.wall_s, "×", "≤", 3
            if peaks:
                yield (
                    f"Memory of diagnose for ten times the text, {which}",
                    why.peak_bytes / peaks[-1],
                    "×",
                    "≤",
                    2,
                )
            peaks.append(why.peak_bytes)


def write_lengths(log, rows):
    """A day of conversations of eight turns on average, whose prompts come to some 6,000 tokens."""
    draw = np.random.default_rng(0)
    turns = draw.geometric(1 / 8, rows // 4)
    sessions = np.repeat(np.arange(len(turns)), turns)[:rows]
    firsts = (np.cumsum(turns) - turns)[sessions]

    def so_far(values):
        return (sums := np.cumsum(values)) - sums[firsts]

    replies = draw.integers(50, 600, rows)
    prompts = draw.integers(500, 3000, len(turns))[sessions]
    prompts += so_far(np.roll(replies, 1) + draw.integers(20, 600, rows))
    times = 1_767_000_000 + draw.uniform(0, 86_400, len(turns))[sessions] + so_far(draw.exponential(40, rows))
    with log.open("w") as file:
        file.write("timestamp,session_id,input_tokens,output_tokens\n")
        for part in np.array_split(np.argsort(times), rows // 100_000):
            columns = (column[part].tolist() for column in (times, sessions, prompts, replies))
            file.writelines(map("{:.3f},conv-{:08x},{},{}\n".format, *columns))
    # A conversation's longest prompt is its last, and holds all of its blocks.
    lasts = np.flatnonzero(np.diff(sessions, append=-1))
    return int((prompts // 16).sum()), int((prompts[lasts] // 16).sum())


def lengths_targets(folder):
    print("\n| Rows of lengths | Lookups | Wall | CPU | Peak memory |\n|---|---|---|---|---|")
    for rows, most_gb in ((10**6, 1), (10**7, 8)):
        counts, cost = in_a_child(write_lengths, folder / "day.csv", rows), ours(folder / "day.csv")
        if counts != (cost.output["flat"]["lookups"], cost.output["flat"]["distinct_blocks"]):
            sys.exit("headroom miscounted the log of lengths.")
        print(f"| {rows:,} | {counts[0]:,} | {cost} |")
        yield f"Peak memory for {rows:,} rows of lengths", cost.peak_bytes / 1e9, " GB", "≤", most_gb
    yield f"Time for {rows:,} rows of lengths", cost.wall_s, " s", "≤", 180


def headroom_targets(folder):
    mooncake = mooncake_file()
    ours(mooncake), peer(mooncake)
    once = best(5, ours, mooncake)
    log = repeated(mooncake, 35, folder / "10m.jsonl")
    small, simulator = best(5, ours, log), best(2, peer, log)
    large = best(2, ours, repeated(mooncake, 350, folder / "100m.jsonl"))
    # Last, because a child's peak memory is never reported below what its parent held at the fork.
    curve, lru = from_arrays(log, folder)

    flat, lookups = small.output["flat"], large.output["flat"]["lookups"]
    seen = simulator.output["metadata"]
    if not (
        (flat["lookups"], flat["distinct_blocks"]) == (seen["eventCount"], seen["uniqueBlocks"])
        and flat["gpu_hits"] == curve.output == lru.output
        and large.output["flat"]["gpu_hits"] == 10 * flat["gpu_hits"]
    ):
        sys.exit("The tools did not count the same things.")
    print(
        f"\n{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, numba "
        f"{version('numba')}\n"
    )
    print("| Tool | Work | Lookups | Wall | CPU | Peak memory |\n|---|---|---|---|---|---|")
    whole = "JSONL → both counts at every capacity"
    for tool, work, count, cost in [
        ("cachecliff", whole, once.output["flat"]["lookups"], once),
        ("cachecliff", whole, flat["lookups"], small),
        ("cachecliff", whole, lookups, large),
        (
            f"kvcache-simulator {version('kvcache-simulator')}",
            "JSONL → one LRU capacity",
            flat["lookups"],
            simulator,
        ),
        ("cachecliff", "Arrays → the flat count at every capacity", flat["lookups"], curve),
        (f"libcachesim {version('libcachesim')}", "Binary ids → one LRU capacity", flat["lookups"], lru),
    ]:
        print(f"| {tool} | {work} | {count:,} | {cost} |")
    return [
        ("Speed from JSONL, against kvcache-simulator", simulator.wall_s / small.wall_s, "×", "≥", 25),
        ("Speed from arrays, against libcachesim", lru.wall_s / curve.wall_s, "×", "≥", 8),
        ("Time for ten times the lookups", large.wall_s / small.wall_s, "×", "≤", 13),
        ("Peak memory a lookup, on the largest trace", large.peak_bytes / lookups, " B", "≤", 24),
        ("The Mooncake file, once compiled", once.wall_s, " s", "≤", 2),
    ]


def main():
    with tempfile.TemporaryDirectory() as name:
        keep_bytecode_in(Path(name))
        parts = {"diagnose": diagnosis_targets, "lengths": lengths_targets, "peers": headroom_targets}
        targets = [target for part in sys.argv[1:] or parts for target in parts[part](Path(name))]
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
