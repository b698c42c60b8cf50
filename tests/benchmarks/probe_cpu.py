"""Five CPU campaigns of each timing on the default grid, each in a new process: how well their half points agree.

Run it: python tests/benchmarks/probe_cpu.py. The chase is shown for comparison, and has no target.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import read_measurement

CAMPAIGNS = 5
MAX_SPREAD = 0.15


def campaign(folder, timing, seed):
    protocol, output = Path(folder, "protocol.json"), Path(folder, "measurement.json")
    protocol.write_text(json.dumps(parse_protocol({"timing": timing, "seed": seed}).to_json()))
    command = [sys.executable, "-m", "cachecliff.probe", "--protocol", protocol, "-o", output]
    subprocess.run(command, check=True, capture_output=True)
    return read_measurement(output)


def spreads(timing, measurements):
    """The standard deviation over the mean for each blob. It is infinite if a curve never fell to one half."""
    for curves in zip(*(one.curves for one in measurements), strict=True):
        halves = [
            curve.half_survival_bytes and curve.half_survival_bytes / measurements[0].l2_bytes
            for curve in curves
        ]
        spread = statistics.stdev(halves) / statistics.mean(halves) if all(halves) else float("inf")
        each = " ".join(f"{half:.2f}" if half else "none" for half in halves)
        print(f"{timing}, blob {curves[0].blob:.2f}: {each}  spread {spread:.1%}")
        yield spread


def main():
    with tempfile.TemporaryDirectory() as folder:
        pairs = [
            [campaign(folder, timing, seed) for timing in ("lines", "chase")] for seed in range(CAMPAIGNS)
        ]
    lines, chase = zip(*pairs, strict=True)
    print(f"{lines[0].name}, L2 of {lines[0].l2_bytes} bytes")
    print("load average:", *(one.device.get("load_average") for one in lines))
    if reasons := [one.inconclusive for one in lines if one.inconclusive]:
        sys.exit(f"{len(reasons)} inconclusive: {reasons[0]}")
    worst, _ = max(spreads("lines", lines)), max(spreads("chase", chase))
    if worst > MAX_SPREAD:
        sys.exit(f"missed: the spread must be within {MAX_SPREAD:.0%}")


if __name__ == "__main__":
    main()
