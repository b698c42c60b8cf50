"""Timing a process, the Mooncake trace at any length, and the table of targets."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(sys.executable).parent


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int = 0
    output: object = None

    def __str__(self):
        memory = f"{self.peak_bytes / 1e6:,.0f} MB" if self.peak_bytes else "–"
        return f"{self.wall_s:.2f} s | {self.cpu_s:.2f} s | {memory}"


def program(*command):
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes, output)


def keep_bytecode_in(folder):
    """So that no tool is timed while it compiles, after its first run."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")


def source_files(name):
    from cachecliff.runner import sources
    from cachecliff.runner.home import find_file

    pins = sources.read_pins(find_file("resources/sources.yaml"))[name]
    return sources.supply(name, pins, sources.mirror_folders([]), download=True, strict=True)


def mooncake_file():
    return source_files("mooncake")[0]


def repeated(mooncake, copies, path):
    """Each copy has its own ids and follows the one before, by one tick of the trace's clock."""
    rows = list(map(json.loads, mooncake.read_text().splitlines()))
    ids, span_ms = 1 + max(max(row["hash_ids"]) for row in rows), 3000 + rows[-1]["timestamp"]
    with path.open("w") as file:
        for copy in range(copies):
            for row in rows:
                moved = [block + copy * ids for block in row["hash_ids"]]
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + copy * span_ms, "hash_ids": moved}),
                    file=file,
                )
    return path


def judge(targets):
    """Prints the table, and gives the exit status."""
    print("\n| Measure | Result | Target | Met |\n|---|---|---|---|")
    missed = False
    for measure, value, unit, sense, target in targets:
        met = value >= target if sense == "≥" else value <= target
        missed |= not met
        print(f"| {measure} | {value:.1f}{unit} | {sense} {target}{unit} | {'yes' if met else 'NO'} |")
    return int(missed)
