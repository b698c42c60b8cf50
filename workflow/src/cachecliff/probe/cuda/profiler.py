"""The byte-true cross-check: Nsight Compute counts what the whole-read consumer fetches from DRAM.

Run as a module, this is the program that `ncu` profiles. It has not run on hardware or under a real `ncu`.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from cachecliff.errors import CachecliffError
from cachecliff.probe.cuda.driver import find_card, open_gpu
from cachecliff.probe.cuda.trials import Bench
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.protocol import Protocol
from cachecliff.probe.sweeps import Sweep, plan, shuffled

METRIC = "dram__bytes_read.sum"


def profiled_trials(protocol: Protocol, l2_bytes: int) -> list[tuple[Sweep, int]]:
    """The seeded order, by which a row of the profiler's output finds its cell."""
    rng = np.random.default_rng(protocol.seed)
    sweeps, _ = plan(protocol, l2_bytes)
    rounds = (shuffled(sweeps, rng) for _ in range(protocol.repeats))
    return [(sweep, step) for trials in rounds for sweep, step in trials if isinstance(step, int)]


def ncu_command(protocol: Protocol, log: Path) -> list[str]:
    return [
        "ncu",
        # By default ncu flushes the cache before a kernel, replays it alone and locks the clocks.
        *("--cache-control", "none", "--replay-mode", "application", "--clock-control", "none"),
        *("--kernel-name", "consume", "--metrics", METRIC),
        *("--csv", "--print-units", "base", "--log-file", str(log)),
        *(
            sys.executable,
            "-m",
            "cachecliff.probe.cuda.profiler",
            json.dumps(protocol.to_json()),
        ),
    ]


def parse_ncu_csv(text: str) -> list[int]:
    """The bytes read by each profiled launch, in order."""
    counts = []
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        if row.get("Metric Name") == METRIC:
            value, unit = row.get("Metric Value") or "", row.get("Metric Unit")
            if unit != "byte" or not value.replace(",", "").isdecimal():
                raise CachecliffError(f"ncu gave {METRIC} as {value!r} {unit}, not as a count of bytes.")
            counts.append(int(value.replace(",", "")))
    return counts


def count_dram_bytes(protocol: Protocol, l2_bytes: int) -> dict[tuple[Sweep, int], list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        # ncu groups digits as the locale does.
        environment = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(ncu_command(protocol, log), env=environment, capture_output=True, text=True)
        text = log.read_text() if log.exists() else ""
    trials, counts = profiled_trials(protocol, l2_bytes), parse_ncu_csv(text)
    if done.returncode or len(counts) != len(trials):
        said = [line for line in (text + done.stdout).splitlines() if line.startswith("==ERROR==")]
        raise CachecliffError(
            f"ncu exited with {done.returncode} and counted {len(counts)} of {len(trials)} launches. "
            + " ".join(said[:2] + done.stderr.splitlines()[-1:])
        )
    by_cell = defaultdict(list)
    for trial, count in zip(trials, counts, strict=True):
        by_cell[trial].append(count)
    return by_cell


def _run_profiled(protocol: Protocol) -> None:
    card = find_card()
    with open_gpu(card) as gpu:
        bench = Bench(gpu, protocol, np.random.default_rng(protocol.seed))
        for trial in profiled_trials(protocol, card.l2_bytes):
            bench.whole_read_ns(*trial)


if __name__ == "__main__":
    _run_profiled(parse_protocol(json.loads(sys.argv[1])))
