"""A 10,000-point sweep of capacity against bandwidth, beside the same model asked one point at a time.

Run it from the repository root: python tests/benchmarks/tiers_sweep.py
"""

import sys
from functools import partial
from timeit import repeat

import numpy as np

from cachecliff.api.sizing import sweep_ttft
from cachecliff.simulator.scenario import load_scenario

MAX_S = 1.0


def main():
    sweep = partial(sweep_ttft, load_scenario("resources/scenarios/chat.yaml"))
    capacities, bandwidths = np.geomspace(1e9, 1e13, 100), np.geomspace(1e9, 1e12, 100)
    swept_s = min(repeat(lambda: sweep(capacities[:, None], bandwidths), number=1, repeat=5))
    row_s = min(repeat(lambda: [sweep(capacity, 1e10) for capacity in capacities], number=1, repeat=3))
    print(
        f"10,000 points in {swept_s * 1e3:.1f} ms: {100 * row_s / swept_s:,.0f} times faster than one by one"
    )
    if swept_s > MAX_S:
        sys.exit(f"over the limit of {MAX_S} s")


if __name__ == "__main__":
    main()
