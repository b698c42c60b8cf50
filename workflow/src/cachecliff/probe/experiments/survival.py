"""Survival: a producer writes a blob, a polluter reads other memory, and a consumer times the blob.

It has no rule of its own. The laws in a seal are judged on its half-survival points.
"""

from typing import Any

from cachecliff.probe.experiments import Experiment
from cachecliff.probe.protocol import PROTECTED, UNPROTECTED, Protocol

MAX_TRIALS = 30_000
CPU: dict[str, Any] = {
    "blobs": [0.26, 0.5, 1.0],
    "levels": [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2],
    "repeats": 21,
    "tries": 7,
    "arms": [UNPROTECTED],
    "low_confidence": [],
}
CUDA: dict[str, Any] = {
    "blobs": [0.25, 0.5, 1.0],
    # Whole MiB on an L40S. The publication names 8, 12, 48, 64 and 96 of its fourteen.
    "levels": [round(mib / 96, 7) for mib in (0, 4, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192)],
    "repeats": 20,
    "tries": 1,
    "arms": [UNPROTECTED, PROTECTED],
    "low_confidence": [0.25],
}


def fault(protocol: Protocol, arms: tuple[str, ...]) -> str | None:
    """What is wrong with a grid of blobs and levels that may have these arms."""
    trials = len(protocol.arms) * len(protocol.blobs) * len(protocol.levels) * protocol.repeats
    if not protocol.blobs:
        return "blobs is empty; give at least one share of the L2"
    if len(protocol.levels) < 3 or protocol.levels[0] != 0:
        return "levels needs at least three shares of the L2, one of them 0, where survival is normalised"
    if not set(protocol.low_confidence) <= set(protocol.blobs):
        return "low_confidence names a share that is not in blobs"
    if others := [arm for arm in protocol.arms if arm not in arms]:
        known = ", ".join(arms)
        return f"a {protocol.kind} protocol on {protocol.device} has no arm {others[0]!r:.40}, only {known}"
    if UNPROTECTED not in protocol.arms:
        return "arms must include unprotected, which gives the half-survival point"
    if protocol.device == "cuda" and protocol.tries != 1:
        return "tries must be 1 on a GPU; raise repeats instead"
    if trials > MAX_TRIALS:
        return f"arms × blobs × levels × repeats is {trials:,}; the most is {MAX_TRIALS:,}, so split it"
    return None


_DEFAULTS = {"cpu": CPU, "cuda": CUDA}
EXPERIMENT = Experiment(_DEFAULTS, lambda protocol: fault(protocol, _DEFAULTS[protocol.device]["arms"]))
