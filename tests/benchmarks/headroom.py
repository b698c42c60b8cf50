"""Time `headroom` beside its peers and `diagnose` beside `headroom`.

Prints Markdown tables, and exits 1 if a target is missed.
Needs the Mooncake trace (in the cache, in CACHECLIFF_MIRROR or by download), the `bench` dependency group, a C++
compiler for kvcache-simulator, 2 GB of temporary disk and 4 GB of memory. With the argument `diagnose`, only that
part runs, and it needs none of these.
"""

import json
import os
import platform
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import _shared
import libcachesim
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
    trace = read_trace(log)
    records = np.zeros(len(trace.blocks), [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = trace.blocks, 1, -1
    records.tofile(folder / "ids")

    def one_capacity():
        reader = libcachesim.TraceReader(str(folder / "ids"), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
        return round((1 - libcachesim.LRU(GPU_BLOCKS).process_trace(reader)[0]) * len(records))

    return best(5, function, lambda: flat_curve(trace).hits_at(GPU_BLOCKS)), best(3, function, one_capacity)


def text_logs(scale):
    """The same traffic, clean and with a fault in every request. Clean, `headroom` has least to tokenize."""
    apps = {
        "chat": [planted.clock(), planted.sliding_window],
        "agent": [planted.session_id, planted.shuffled_tools, planted.cleared_results],
        "few documents": [planted.clock("%H:%M")],
    }
    for name in ("clean", "faulty"):
        rows = []
        for style, faults in apps.items():
            conversations = scale * (350 if style == "few documents" else 50)
            rows += planted.traffic(style, faults * (name == "faulty"), conversations, app=style)
        yield name, rows


def diagnosis_targets(folder):
    flags = ("--tokenizer", planted.write_tokenizer(folder / "tokenizer", 1500), "--json")
    print("| Text log | Requests | Command | Wall | CPU | Peak memory |\n|---|---|---|---|---|---|")
    for scale in (1, 10):
        for name, rows in text_logs(scale):
            log, requests = folder / "text.jsonl", len(rows)
            with log.open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            rows.clear()
            plain, why = (
                best(3 if scale == 1 else 1, program, "cachecliff", each, log, *flags)
                for each in ("headroom", "diagnose")
            )
            if why.output["hit_tokens"] != plain.output["engine"]["gpu_hit_tokens"] or bool(
                why.output["breaks"]
            ) != (name == "faulty"):
                sys.exit(f"diagnose is wrong on the {name} log.")
            for command, cost in (("headroom", plain), ("diagnose", why)):
                print(f"| {name} | {requests:,} | {command} | {cost} |")
            yield (
                f"Time of diagnose against headroom, {name}, {requests:,} requests",
                why.wall_s / plain.wall_s,
                "×",
                "≤",
                3,
            )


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
        ("Speed from JSONL, against kvcache-simulator", simulator.wall_s / small.wall_s, "×", "≥", 20),
        ("Speed from arrays, against libcachesim", lru.wall_s / curve.wall_s, "×", "≥", 8),
        ("Time for ten times the lookups", large.wall_s / small.wall_s, "×", "≤", 13),
        ("Peak memory a lookup, on the largest trace", large.peak_bytes / lookups, " B", "≤", 48),
        ("The Mooncake file, once compiled", once.wall_s, " s", "≤", 2),
    ]


def main():
    with tempfile.TemporaryDirectory() as name:
        keep_bytecode_in(Path(name))
        targets = list(diagnosis_targets(Path(name)))
        if sys.argv[1:] != ["diagnose"]:
            targets += headroom_targets(Path(name))
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
