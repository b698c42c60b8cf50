"""The campaign on an NVIDIA GPU's L2. This has run against a test driver only, never on hardware."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import pynvml

from cachecliff.errors import InputError
from cachecliff.probe.cuda.driver import Card, find_card, library_versions, open_gpu
from cachecliff.probe.cuda.profiler import count_dram_bytes
from cachecliff.probe.cuda.trials import Bench
from cachecliff.probe.measurement import Sidecar, Stored, with_curves
from cachecliff.probe.protocol import EVICT_FIRST, Protocol
from cachecliff.probe.sweeps import (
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


def inspect_card(protocol: Protocol) -> tuple[Card, Sidecar]:
    """The protocol's card, before this process has a context: every process listed is then another's."""
    card = find_card()
    protocol.require_device(card.name, card.l2_bytes)
    libraries = library_versions(card) | {"nvidia-ml-py": version("nvidia-ml-py")}
    return card, asdict(card) | {"before": card_state(card.uuid, own_processes=0), "libraries": libraries}


def measure_gpu(protocol: Protocol) -> Stored:
    card, device = inspect_card(protocol)
    if EVICT_FIRST in protocol.arms and float(card.compute_capability) < 8:
        raise InputError(f"the {card.name} has no evict-first reads. Leave that arm out of the protocol.")
    # With no context here yet, a card in exclusive mode is free for the profiler.
    dram_bytes = count_dram_bytes(protocol, card.l2_bytes) if protocol.kind == "byte-true" else {}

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


# The second is no NVMLError. It comes from a driver older than the Python package, if that is new enough.
_REFUSALS = pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError)


def card_state(uuid: str, own_processes: int) -> dict[str, Any] | None:
    """None if NVML is absent. A fact that it withholds, as it does in containers and under MIG, is None."""
    try:
        pynvml.nvmlInit()
    except _REFUSALS:
        return None
    try:
        whole = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        handle = whole or _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")
        state = {"driver": _ask(pynvml.nvmlSystemGetDriverVersion)}
        if not handle:
            return state
        mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
        computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
        others = None if computing is None else max(len(computing) - own_processes, 0) + len(drawing)
        return state | {
            "sm_clock_mhz": _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            "mig": not whole or bool(mig_mode and mig_mode[0]),
            "other_processes": others,
        }
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except _REFUSALS:
        return None
