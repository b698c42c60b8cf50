"""The campaign on an NVIDIA GPU's L2. This has run against a test driver only, never on hardware."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version

import numpy as np

from cachecliff.errors import InputError
from cachecliff.probe.backends.cuda.driver import Card, find_card, library_versions, open_gpu
from cachecliff.probe.backends.cuda.state import card_state
from cachecliff.probe.backends.cuda.trials import Bench
from cachecliff.probe.experiments.survival.sweeps import (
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
    latency_counts,
    plan,
    shuffled,
)
from cachecliff.probe.measurement import Sidecar, Stored, with_curves
from cachecliff.probe.protocol import EVICT_FIRST, Protocol

DramCounter = Callable[[Protocol, int], dict[tuple[Sweep, int], list[int]]]


def inspect_card(protocol: Protocol) -> tuple[Card, Sidecar]:
    """The protocol's card, before this process has a context: every process listed is then another's."""
    card = find_card()
    protocol.require_device(card.name, card.l2_bytes)
    libraries = library_versions(card) | {"nvidia-ml-py": version("nvidia-ml-py")}
    return card, asdict(card) | {"before": card_state(card.uuid, own_processes=0), "libraries": libraries}


def measure_gpu(protocol: Protocol, count_dram_bytes: DramCounter = lambda *_: {}) -> Stored:
    card, device = inspect_card(protocol)
    if EVICT_FIRST in protocol.arms and float(card.compute_capability) < 8:
        raise InputError(f"the {card.name} has no evict-first reads. Leave that arm out of the protocol.")
    # With no context here yet, a card in exclusive mode is free for the profiler.
    dram_bytes = count_dram_bytes(protocol, card.l2_bytes)

    rng = np.random.default_rng(protocol.seed)
    with open_gpu(card) as gpu:
        bench = Bench(gpu, protocol, rng)
        checks = bench.self_check()
        curves, controls = plan(protocol, card.l2_bytes, bench.protected_unavailable is None)
        readings = collect(protocol.repeats, lambda: _one_repeat(bench, curves + controls, rng))
        device |= {
            "set_aside_bytes": bench.set_aside_bytes,
            "baseline_set_aside_bytes": bench.baseline_set_aside_bytes,
            "self_check": checks,
            "late_trials": bench.late_trials,
            "after": card_state(card.uuid, own_processes=1),
        }
    for (sweep, level), counts in dram_bytes.items():
        readings[sweep][level][DRAM_READ_BYTES] = np.array(counts)
    return with_curves(protocol, device, readings, bench.protected_unavailable)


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
                readings[sweep, target][LATENCY_COUNTS] += latency_counts(row)
    return readings
