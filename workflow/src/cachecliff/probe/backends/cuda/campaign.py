"""The campaign on an NVIDIA GPU's L2. This has run against a test driver only, never on hardware."""

from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np

from cachecliff.evidence import Evidence
from cachecliff.probe.backends.cuda.driver import find_card, library_versions, open_gpu
from cachecliff.probe.backends.cuda.state import card_state
from cachecliff.probe.backends.cuda.trials import Bench
from cachecliff.probe.byte_true import count_dram_bytes
from cachecliff.probe.campaign import (
    BIN_CYCLES,
    BINS,
    DRAM_READ_BYTES,
    HIT,
    LATENCY_COUNTS,
    MISS,
    NEEDS_SET_ASIDE,
    WHOLE_NS,
    Reading,
    Step,
    Sweep,
    collect,
    control_sweeps,
    curve_sweeps,
    shuffled,
)
from cachecliff.probe.measurement import assemble
from cachecliff.probe.protocol import Protocol


def measure_gpu(protocol: Protocol) -> dict[str, Any]:
    card = find_card()
    protocol.require_device(card.name, card.l2_bytes)
    libraries = library_versions(card) | {"nvidia-ml-py": version("nvidia-ml-py")}
    # Both come before this process has a context: every process listed is then another's, and a card in
    # exclusive mode is free for the profiler.
    before = card_state(card.uuid, own_processes=0)
    dram_bytes = count_dram_bytes(protocol, card.l2_bytes) if protocol.kind == "byte-true" else {}

    rng = np.random.default_rng(protocol.seed)
    with open_gpu(card) as gpu:
        bench = Bench(gpu, protocol, rng)
        checks = bench.self_check()
        design = protocol, card.l2_bytes, bench.protected_unavailable is None
        sweeps = curve_sweeps(*design) + control_sweeps(*design)
        readings = collect(protocol.repeats, lambda: _one_repeat(bench, sweeps, rng))
        after = card_state(card.uuid, own_processes=1)
    for (sweep, level), counts in dram_bytes.items():
        readings[sweep][level][DRAM_READ_BYTES] = np.array(counts)

    device = asdict(card) | {
        "set_aside_bytes": bench.set_aside_bytes,
        "baseline_set_aside_bytes": bench.baseline_set_aside_bytes,
        "self_check": checks,
        "late_trials": bench.late_trials,
        "before": before,
        "after": after,
        "libraries": libraries,
    }
    evidence = Evidence.SYNTHETIC if card.test_driver else Evidence.MEASURED
    return assemble(protocol, device, readings, evidence, protected_unavailable=bench.protected_unavailable)


def _one_repeat(
    bench: Bench, sweeps: list[Sweep], rng: np.random.Generator
) -> dict[tuple[Sweep, Step], Reading]:
    # The driver does not say what changing the limit costs, so it changes at most twice a round.
    first = bool(rng.integers(2))
    trials = sorted(shuffled(sweeps, rng), key=lambda trial: (trial[0].arm in NEEDS_SET_ASIDE) != first)
    readings: dict[tuple[Sweep, Step], Reading] = defaultdict(lambda: {LATENCY_COUNTS: 0})
    for sweep, step in trials:
        readings[sweep, step][WHOLE_NS] = bench.whole_read_ns(sweep, step)
        if isinstance(step, int):
            cycles, readings[sweep, step]["sm"] = bench.sampled_lines(sweep, step)
            # Each cell times references between its own lines. The curve's references are their sum.
            targets: tuple[Step, ...] = step, HIT, MISS
            for target, row in zip(targets, cycles, strict=True):
                bins = np.minimum(row // BIN_CYCLES, BINS - 1)
                readings[sweep, target][LATENCY_COUNTS] += np.bincount(bins, minlength=BINS)
    return readings
