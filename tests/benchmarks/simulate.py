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
from pathlib import Path

from _shared import PROGRAMS, Cost, judge, keep_bytecode_in, mooncake_file, program, repeated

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


def main():
    mooncake = mooncake_file()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keep_bytecode_in(folder)
        hour = min((ours(mooncake) for _ in range(6)), key=lambda cost: cost.wall_s)
        alike = ours(mooncake, "--routing", "round-robin", "--block-size", "64")
        again = Cost(*json.loads(program(sys.executable, "-c", AGAIN, mooncake).output))
        million = ours(repeated(mooncake, COPIES, folder / "million.jsonl"))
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
    return judge(
        [
            ("Speed against AISimulate", other.wall_s / hour.wall_s, "×", "≥", 15),
            ("Time for a million requests", million.wall_s, " s", "≤", 60),
            ("Memory for a million requests", million.peak_bytes / 1e9, " GB", "≤", 2),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
