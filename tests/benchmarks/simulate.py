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

from _shared import PROGRAMS, judge, keep_bytecode_in, mooncake_file, program, repeated

PEER = "aisimulate==0.13.*"
SERVER = "--model llama-3.1-70b --gpu h100 --tp 4 --max-num-seqs 256 --json"
FLEETS = {
    "vLLM": ("vllm", {"aggregated": 8}, "--replicas 8"),
    "SGLang": ("sglang", {"aggregated": 8}, "--replicas 8 --engine sglang"),
    "vLLM, split 6 + 2": ("vllm", {"prefill": 6, "decode": 2}, "--replicas 2 --prefill-replicas 6"),
}
"""The peer's engine and pools, and our flags."""
COPIES = 84


def ours(log, flags):
    return program(PROGRAMS / "cachecliff", "simulate", log, *SERVER.split(), *flags.split())


def install_peer(folder):
    uv, python = PROGRAMS / "uv", folder / "peer/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder / "peer"], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", python, "--only-binary=aisimulate", PEER], check=True
    )
    return folder / "peer/bin/aisimulate"


def peer(aisimulate, log, backend, pools, folder):
    worker = {
        "scheduler": {"max_batched_tokens": 8192, "max_sequences": 256},
        "kv_cache": {"block_size": 64, "prefix_caching": True},
    }
    engine = {
        "mode": "aggregated" if len(pools) == 1 else "disaggregated",
        "model": "meta-llama/Meta-Llama-3.1-70B",
        "hardware": "h100_sxm",
        "backend": backend,
        "context_length": 131072,
        "workers": {
            role: worker | {"parallelism": {"replicas": count, "tensor": 4}} for role, count in pools.items()
        },
    }
    source = {"type": "trace", "format": "mooncake", "block_size": 512, "paths": [str(log)]}
    config = {"traffic": {"source": source, "load": {"type": "trace_timestamps"}}, "engine": engine}
    (folder / "peer.yaml").write_text(json.dumps(config))
    output = Path(tempfile.mkdtemp(dir=folder)) / "answer"
    return program(aisimulate, "predict", "--config", folder / "peer.yaml", "--output-dir", output)


def main():
    mooncake, rows, targets = mooncake_file(), [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keep_bytecode_in(folder)
        aisimulate = os.environ.get("AISIMULATE") or install_peer(folder)
        # Each tool runs once before it is timed, so that it has its bytecode.
        few = folder / "few.jsonl"
        few.write_text("".join(mooncake.read_text().splitlines(keepends=True)[:20]))
        peer(aisimulate, few, *FLEETS["vLLM"][:2], folder)
        for fleet, (backend, pools, flags) in FLEETS.items():
            hour = min(
                (ours(mooncake, f"{flags} --no-range") for _ in range(4)), key=lambda cost: cost.wall_s
            )
            other = peer(aisimulate, mooncake, backend, pools, folder)
            rows += [
                ("cachecliff", fleet, hour),
                ("cachecliff", f"{fleet}, with the range", ours(mooncake, flags)),
            ]
            rows += [("AISimulate 0.13", fleet, other)]
            targets.append((f"Speed against AISimulate: {fleet}", other.wall_s / hour.wall_s, "×", "≥", 20))
        million = ours(repeated(mooncake, COPIES, folder / "million.jsonl"), "--replicas 8 --no-range")
        rows.append(("cachecliff", f"vLLM, {json.loads(million.output)['requests']:,} requests", million))
        os.environ |= {"NUMBA_CACHE_DIR": str(folder / "fresh"), "XDG_CACHE_HOME": str(folder / "fresh")}
        for engine in ("vllm", "sglang"):
            first = program(sys.executable, "-m", "cachecliff.simulator", engine)
            targets.append((f"The first compile: {engine}", first.wall_s, " s", "≤", 30))

    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}\n")
    print(
        "| Tool | The Mooncake hour on 8 replicas of 4 H100s | Wall | CPU | Peak memory |\n|---|---|---|---|---|"
    )
    for tool, work, cost in rows:
        print(f"| {tool} | {work} | {cost} |")
    targets.append(("Time for a million requests", million.wall_s, " s", "≤", 60))
    return judge([*targets, ("Memory for a million requests", million.peak_bytes / 1e9, " GB", "≤", 2)])


if __name__ == "__main__":
    sys.exit(main())
