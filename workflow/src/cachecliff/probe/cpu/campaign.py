"""The campaign on one core's private L2."""

import mmap
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.evidence import Evidence
from cachecliff.probe.measurement import Stored, with_curves
from cachecliff.probe.protocol import LINES, WRITES, Protocol
from cachecliff.probe.sweeps import (
    BINS,
    CHASE_NS,
    CLEAN_BLOB,
    CPU_BIN_NS,
    DELAY_ONLY,
    FLUSH_L2S,
    HIT,
    LATENCY_COUNTS,
    MISS,
    WHOLE_NS,
    Reading,
    Readings,
    Step,
    Sweep,
    collect,
    plan,
    shuffled,
)

CPUS = Path("/sys/devices/system/cpu")
CPUINFO = Path("/proc/cpuinfo")

HOPS = 256
WORD_BYTES = 8
PAGE_BYTES = 4096
# Which sets a page falls in is the kernel's or the hypervisor's choice. Each trial takes its blob and its
# pollution from a new place in a pool of this many L2s, so that no one choice decides the curve.
BLOB_POOL_L2S = 16
POLLUTION_POOL_L2S = 32
# Fresh places are cold already, so the flush only has to clear out the last trial's dirty lines.
CLEARING_L2S = 2
# The delay control waits about as long as the polluter would have run.
POLLUTER_BYTES_PER_NS = 10
MAX_L2_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Cache:
    size_bytes: int
    line_bytes: int
    shared_by_cpus: str


def find_core(l2_bytes: int | None) -> tuple[int | None, Cache | None]:
    """Cores of one chip can differ, so prefer the sealed size. Low numbers tend to serve the interrupts."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    caches = {cpu: cache for cpu in allowed if (cache := find_l2(cpu))}
    cpu = max(caches, key=lambda cpu: (caches[cpu].size_bytes == l2_bytes, cpu), default=None)
    return cpu, None if cpu is None else caches[cpu]


def measure_cpu(protocol: Protocol) -> Stored:
    cpu, cache = find_core(protocol.l2_bytes)
    name = cpu_name(cpu or 0)
    device: dict[str, Any] = {
        "name": name,
        "l2_bytes": cache.size_bytes if cache else None,
        "architecture": platform.machine(),
    }
    protocol.require_device(name, device["l2_bytes"])
    if cpu is None or cache is None:
        unknown = "the size of the L2 cannot be found: the system does not list it as Linux does"
        return Stored(Evidence.MEASURED, None, protocol, device, unknown)
    if cache.size_bytes > MAX_L2_BYTES or protocol.blob_bytes(cache.size_bytes)[0] < HOPS * cache.line_bytes:
        unfit = f"the probe needs an L2 of at most {MAX_L2_BYTES >> 20} MiB and blobs of {HOPS} lines or more"
        return Stored(Evidence.MEASURED, None, protocol, device, unfit)
    device |= {
        "line_bytes": cache.line_bytes,
        "cpu": cpu,
        "l2_shared_by_cpus": cache.shared_by_cpus,
        "load_average": round(os.getloadavg()[0], 2),
        "libraries": {"numba": version("numba")},
    }
    with _pinned(cpu):
        return with_curves(protocol, device, _run(protocol, cache))


def find_l2(cpu: int) -> Cache | None:
    for folder in sorted(CPUS.glob(f"cpu{cpu}/cache/index*")):
        try:
            level, kind, size, line, shared = (
                (folder / name).read_text().strip()
                for name in ("level", "type", "size", "coherency_line_size", "shared_cpu_list")
            )
            size_bytes = int(size.removesuffix("K")) * 1024
        except (OSError, ValueError):
            # Arm firmware often lists a cache and leaves its size out.
            continue
        if level == "2" and kind != "Instruction" and size_bytes >= 2**16 and line in ("32", "64", "128"):
            return Cache(size_bytes, int(line), shared)
    return None


def cpu_name(cpu: int) -> str:
    """The model name. Arm Linux has none, and gives the maker's and the core's numbers instead."""
    for block in CPUINFO.read_text().split("\n\n") if CPUINFO.exists() else []:
        facts: dict[str, str] = dict(re.findall(r"^(.+?)[ \t]*: (.+)$", block, re.MULTILINE))
        if facts.get("processor") == str(cpu):
            if "CPU part" in facts:
                return f"Arm implementer {facts.get('CPU implementer')} part {facts['CPU part']}"
            if "model name" in facts:
                return " ".join(facts["model name"].split())
    return platform.machine() or "unknown"


@contextmanager
def _pinned(cpu: int) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _run(protocol: Protocol, cache: Cache) -> Readings:
    from cachecliff.probe.cpu import kernels

    l2, line, page = (size // WORD_BYTES for size in (cache.size_bytes, cache.line_bytes, PAGE_BYTES))
    pollution_pool_at = BLOB_POOL_L2S * l2
    flush_at = pollution_pool_at + POLLUTION_POOL_L2S * l2
    region = mmap.mmap(-1, (flush_at + CLEARING_L2S * l2) * WORD_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.int64)
    rng = np.random.default_rng(protocol.seed)
    stamp = int(rng.integers(2**40, 2**41))
    # No two pages are alike, or a host that merges equal pages would shrink the buffers.
    memory[:] = np.arange(memory.size)
    memory[:pollution_pool_at:line] = stamp
    scratch, each_ns = np.zeros(3, np.int64), np.zeros(HOPS * (protocol.timing == LINES), np.int64)

    def timed(sweep: Sweep, step: Step) -> list[int]:
        """The chase's time, the whole read's, and then each hop's if the protocol times them."""
        blob = sweep.blob_bytes // WORD_BYTES
        producer, passes, delay_ns = kernels.WRITE_BLOB, 1, 0
        if isinstance(step, int):
            pollution = step // WORD_BYTES
            if sweep.arm == DELAY_ONLY:
                pollution, delay_ns = 0, step // POLLUTER_BYTES_PER_NS
        else:
            # A hit must come from the L2, so a little pollution pushes the reference out of the L1.
            pollution = {HIT: l2 // 8, MISS: FLUSH_L2S * l2}[step]
        if step == HIT:
            producer, passes = kernels.WRITE_SAMPLE, -(-4 * blob // l2)
        elif sweep.arm == CLEAN_BLOB:
            producer = kernels.READ_BLOB
        blob_at = int(rng.integers((pollution_pool_at - blob) // page)) * page
        pollution_at = (
            pollution_pool_at + int(rng.integers((POLLUTION_POOL_L2S * l2 - pollution) // page)) * page
        )
        # One line from each of HOPS equal parts: early lines are evicted first, so this halves the noise.
        parts = np.arange(HOPS + 1) * (blob // line) // HOPS
        hops = (blob_at + line * rng.permutation(rng.integers(parts[:-1], parts[1:]))) ^ stamp
        trial = kernels.CpuTrial(
            line,
            flush_at,
            CLEARING_L2S * l2,
            producer,
            blob_at,
            blob,
            pollution_at,
            pollution,
            # The references too, since a miss costs more when it must first write a dirty line back.
            sweep.arm == WRITES,
            delay_ns,
            passes,
        )
        return [*kernels.run_trial(trial, memory, hops, stamp, scratch, each_ns), *each_ns.tolist()]

    curves, controls = plan(protocol, cache.size_bytes)

    def one_repeat() -> dict[tuple[Sweep, Step], Reading]:
        tries = defaultdict(list)
        for _ in range(protocol.tries):
            for trial in shuffled(curves + controls, rng):
                tries[trial].append(timed(*trial))
        return {trial: _quick_tries(np.array(times)) for trial, times in tries.items()}

    return collect(protocol.repeats, one_repeat)


def _quick_tries(times: NDArray[np.int64]) -> Reading:
    """A trial is far shorter than a time slice, and other work can only slow it down. So the slow tries go."""
    chase_ns, whole_ns = np.sort(times[:, :2], axis=0)[len(times) // 4]
    if times.shape[1] == 2:
        return {CHASE_NS: chase_ns, WHOLE_NS: whole_ns}
    lines_ns = times[np.argsort(times[:, 0])[: (len(times) + 1) // 2], 2:].ravel()
    counts = np.bincount(np.minimum(lines_ns // CPU_BIN_NS, BINS - 1), minlength=BINS)
    return {LATENCY_COUNTS: counts, WHOLE_NS: whole_ns}
