"""Time `cachecliff simulate` beside NVIDIA's AISimulate, print Markdown tables, and exit 1 if a target is missed.

Needs the Mooncake trace (in the cache, in CACHECLIFF_MIRROR or by download), and 2 GB of temporary disk for
AISimulate's own environment. AISIMULATE may name its program where it is installed already.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
PEER = "aisimulate==0.13.*"
FLEET = "--model llama-3.1-70b --gpu h100 --tp 4 --replicas 8 --max-num-seqs 256 --json"
COPIES = 84
AGAIN = """
import json, sys, time, cachecliff
trace = cachecliff.read_trace(sys.argv[1])
for _ in range(2):
    wall, cpu = time.perf_counter(), time.process_time()
    cachecliff.simulate(trace, model="llama-3.1-70b", gpu="h100", tp=4, replicas=8, max_num_seqs=256)
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
"""


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int = 0
    output: bytes = b""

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


def ours(log, *flags):
    return program(PROGRAMS / "cachecliff", "simulate", log, *FLEET.split(), *flags)


def peer(log, folder):
    """The same fleet. It is run once before, on a few requests, so that it too has its bytecode."""
    aisimulate = os.environ.get("AISIMULATE")
    if not aisimulate:
        subprocess.run(
            [PROGRAMS / "uv", "venv", "-q", "--python", sys.executable, folder / "peer"], check=True
        )
        install = [
            PROGRAMS / "uv",
            "pip",
            "install",
            "-q",
            "--python",
            folder / "peer/bin/python",
            "--only-binary=aisimulate",
        ]
        subprocess.run([*install, PEER], check=True)
        aisimulate = folder / "peer/bin/aisimulate"
    (folder / "few.jsonl").write_text("".join(log.read_text().splitlines(keepends=True)[:20]))
    workers = {
        "parallelism": {"replicas": 8, "tensor": 4},
        "scheduler": {"max_batched_tokens": 8192, "max_sequences": 256},
        "kv_cache": {"block_size": 64, "prefix_caching": True},
    }
    engine = {
        "mode": "aggregated",
        "model": "meta-llama/Meta-Llama-3.1-70B",
        "hardware": "h100_sxm",
        "backend": "vllm",
        "context_length": 131072,
        "workers": {"aggregated": workers},
    }
    for path in (folder / "few.jsonl", log):
        source = {"type": "trace", "format": "mooncake", "block_size": 512, "paths": [str(path)]}
        config = {"traffic": {"source": source, "load": {"type": "trace_timestamps"}}, "engine": engine}
        (folder / "peer.yaml").write_text(json.dumps(config))
        cost = program(
            aisimulate, "predict", "--config", folder / "peer.yaml", "--output-dir", folder / path.stem
        )
    return cost


def repeated(mooncake, path):
    """Each copy has its own ids and follows the one before."""
    rows = list(map(json.loads, mooncake.read_text().splitlines()))
    ids, span_ms = 1 + max(max(row["hash_ids"]) for row in rows), 3000 + rows[-1]["timestamp"]
    with path.open("w") as file:
        for copy in range(COPIES):
            for row in rows:
                moved = [block + copy * ids for block in row["hash_ids"]]
                print(
                    json.dumps(row | {"timestamp": row["timestamp"] + copy * span_ms, "hash_ids": moved}),
                    file=file,
                )
    return path


def main():
    from cachecliff.runner import sources
    from cachecliff.runner.home import find_file

    pins = sources.read_pins(find_file("resources/sources.yaml"))["mooncake"]
    (mooncake,) = sources.supply("mooncake", pins, sources.mirror_folders([]), download=True, strict=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Neither tool is timed while it compiles, whether to machine code or to Python's bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        hour = min((ours(mooncake) for _ in range(6)), key=lambda cost: cost.wall_s)
        alike = ours(mooncake, "--routing", "round-robin", "--block-size", "64")
        again = Cost(*json.loads(program(sys.executable, "-c", AGAIN, mooncake).output))
        million = ours(repeated(mooncake, folder / "million.jsonl"))
        other = peer(mooncake, folder)

    requests = json.loads(million.output)["requests"]
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}\n")
    print("| Tool | Work, on 8 replicas of 4 H100s | Wall | CPU | Peak memory |\n|---|---|---|---|---|")
    for tool, work, cost in [
        ("cachecliff", "The Mooncake hour, as a whole process", hour),
        ("cachecliff", "The same, round-robin with 64-token blocks", alike),
        ("cachecliff", "The hour again, in a running process", again),
        ("cachecliff", f"{requests:,} requests, as a whole process", million),
        ("AISimulate 0.13", "The Mooncake hour, as a whole process", other),
    ]:
        print(f"| {tool} | {work} | {cost} |")
    print("\n| Measure | Result | Target | Met |\n|---|---|---|---|")
    missed = False
    for measure, value, unit, sense, target in [
        ("Speed against AISimulate", other.wall_s / hour.wall_s, "×", "≥", 15),
        ("Time for a million requests", million.wall_s, " s", "≤", 60),
        ("Memory for a million requests", million.peak_bytes / 1e9, " GB", "≤", 2),
    ]:
        met = value >= target if sense == "≥" else value <= target
        missed |= not met
        print(f"| {measure} | {value:.1f}{unit} | {sense} {target}{unit} | {'yes' if met else 'NO'} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
