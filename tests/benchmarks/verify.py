"""How long `cachecliff verify` takes on a run, and on a large file beside `sha256sum`.

Run it on a quiet machine: python tests/benchmarks/verify.py [STUDY_FOLDER RUN_NAME]
"""

import hashlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cachecliff import __version__
from cachecliff.files import json_bytes
from cachecliff.receipts import manifest, store
from cachecliff.receipts.layout import PUBLISHED, StudyRun
from cachecliff.receipts.manifest import StepOutput, StepRecord
from cachecliff.receipts.signature import own_sums
from cachecliff.records import encode
from cachecliff.runner.home import HOME, code_digest

REPEATS = 3
LARGE_MIB = 512
MAX_RUN_S = 1.0
MAX_RATIO = 1.0


def timed(command, folder):
    """Wall and processor seconds. The second still means something on a busy machine."""
    started, before = time.monotonic(), sum(os.times()[2:4])
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.monotonic() - started, sum(os.times()[2:4]) - before


def medians_s(commands, folder):
    """In turns, so that a change in the machine's load falls on all alike. Returns each one's median wall time."""
    rounds = [[timed(command, folder) for command in commands] for _ in range(REPEATS)]
    walls_s = []
    for name, times in zip(("verify", "sha256sum"), zip(*rounds, strict=True), strict=True):
        wall_s, processor_s = map(statistics.median, zip(*times, strict=True))
        print(f"  {name}: {wall_s:.2f} s wall, {processor_s:.2f} s of processor", flush=True)
        walls_s.append(wall_s)
    return walls_s


def write_large_run(run):
    """A run whose one result is large."""
    run.results.mkdir(parents=True)
    block, digest = random.Random(0).randbytes(2**20), hashlib.sha256()
    with (run.results / "large").open("wb") as file:
        for _ in range(LARGE_MIB):
            file.write(block)
            digest.update(block)
    output = StepOutput("file", "large", digest.hexdigest(), "exact")
    step = StepRecord("benchmark:write", {}, code_digest(), False, [], [], [output])
    where = manifest.Environment(
        time="never", code_sha256=code_digest(), packages={"cachecliff": __version__}
    )
    config, head = store.put(run, b"{}"), manifest.LedgerHead(0, None)
    made = manifest.Manifest.of(manifest.Predicate(run.name, config, where, head, (config,), (step,)))
    run.manifest.write_bytes(json_bytes(encode(made)))
    (run.receipts / manifest.RESULT_SUMS).write_bytes(manifest.checksum_list(made.subjects))
    (run.receipts / "manifest.sha256").write_bytes(own_sums(run, run.manifest.read_bytes(), None))


def commands(name):
    return [
        [sys.executable, "-m", "cachecliff", "verify", "--name", name],
        ["sha256sum", "-c", f"receipts/{name}/SHA256SUMS"],
    ]


def main(folder=HOME, name=PUBLISHED):
    print(f"The run {name}, with start-up (target: under {MAX_RUN_S:g} s)")
    run_s, _ = medians_s(commands(name), folder)
    print(f"One result of {LARGE_MIB} MiB")
    with tempfile.TemporaryDirectory() as scratch:
        write_large_run(StudyRun(Path(scratch), "large"))
        ours_s, peer_s = medians_s(commands("large"), scratch)
    ratio = ours_s / peer_s
    print(f"  ratio {ratio:.2f} (target: at most {MAX_RATIO:g})")
    return run_s >= MAX_RUN_S or ratio > MAX_RATIO


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
