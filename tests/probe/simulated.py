"""A simulated cache with a known cliff, which yields measurements as the probes do."""

from dataclasses import replace

import numpy as np

from cachecliff.evidence import Evidence
from cachecliff.probe.experiments.step_times import StepRow, StepTimes, cases
from cachecliff.probe.measurement import Stored, judged, with_curves
from cachecliff.probe.sweeps import BINS, plan

LINES = 2048


def logistic(pollution, half, width):
    """An S-curve that is 1 with no pollution and exactly 0.5 at the half point."""
    return 1 / (1 + np.expm1(pollution / width) / np.expm1(half / width))


def simulated_measurement(
    protocol, name, half_points, *, l2_bytes=None, seal=None, noise=0.02, width=0.1, seed=0, arms=None
):
    """The JSON of a whole synthetic measurement.

    `half_points` gives each blob's true half-survival point as a share of the L2, in the order of
    `protocol.blobs` or as a dict by blob share; None is a blob that never falls. `noise` is the standard
    deviation of one repeat's survival and `width` the logistic scale of the cliff, as a share of the L2.
    `arms` maps an arm to the factor by which its half points differ.
    """
    l2_bytes = l2_bytes or protocol.l2_bytes or {"cpu": 2**20, "cuda": 96 * 2**20}[protocol.device]
    if not isinstance(half_points, dict):
        half_points = dict(zip(protocol.blobs, half_points, strict=True))

    def survival(sweep, pollution_bytes):
        half = half_points[sweep.blob]
        if half is None or sweep.arm in ("protected", "delay-only"):
            return 1.0
        return logistic(pollution_bytes / l2_bytes, half * (arms or {}).get(sweep.arm, 1), width)

    readings = simulated_readings(protocol, l2_bytes, survival, noise, seed)
    device = {"name": name, "l2_bytes": l2_bytes}
    if protocol.device == "cuda":
        device["compute_capability"] = "8.9"
    return assemble(protocol, device, readings) | {"seal": seal}


def assemble(protocol, device, readings):
    return judged(replace(with_curves(protocol, device, readings), evidence=Evidence.SYNTHETIC))


def simulated_readings(protocol, l2_bytes, survival, noise=0.02, seed=0):
    """Raw columns for a cache in which `survival(sweep, pollution_bytes)` of the blob is left."""
    rng = np.random.default_rng(seed)

    def columns(share):
        missed = 1 - share + rng.normal(0, noise, (2, protocol.repeats))
        whole_ns = (20_000 + 30_000 * missed[0]).clip(1).astype(np.int64)
        if protocol.device == "cpu" and protocol.timing == "chase":
            return {"chase_ns": (4_000 + 8_000 * missed[1]).clip(1).astype(np.int64), "whole_ns": whole_ns}
        # The references are not pure, as on a GPU whose far hits are about as slow as its near misses.
        slow = (LINES * (0.1 + 0.8 * missed[1])).clip(0, LINES).astype(np.int64)
        counts = np.zeros((protocol.repeats, BINS), np.int64)
        counts[:, 17], counts[:, 40 if protocol.device == "cuda" else 23] = LINES - slow, slow
        return {"latency_counts": counts, "whole_ns": whole_ns}

    return {
        sweep: {level: columns(survival(sweep, level)) for level in sweep.pollution_bytes}
        | {"hit": columns(1), "miss": columns(0)}
        for part in plan(protocol, l2_bytes)
        for sweep in part
    }


def simulated_step_times(protocol, name, case_ms, *, seal=None, spread=0.01):
    """The JSON of synthetic step times. `case_ms` has the time of each of `cases(protocol)`, or None if it failed."""

    def replays(ms):
        return ms * (1 - spread), ms, ms * (1 + spread)

    def timed(case, ms):
        if ms is None:
            return replace(case, error="OutOfMemoryError")
        if case.kind == "load":
            return replace(case, serial=replays(ms), layerwise=replays(0.75 * ms))
        return replace(case, ms=replays(ms))

    copy = StepRow(
        "copy", memory="pinned", way="to_gpu", chunk_bytes=2**28, chunks=4, ms=replays(2**30 / 50e6)
    )
    times = StepTimes(name, "0.test", None, (copy, *map(timed, cases(protocol), case_ms)))
    device = {"name": name, "l2_bytes": protocol.l2_bytes or 50 * 2**20, "compute_capability": "9.0"}
    return judged(
        Stored(Evidence.SYNTHETIC, seal, protocol, device, times.why_inconclusive(protocol), step_times=times)
    )
