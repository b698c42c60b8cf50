"""Hit curves, headroom and its controls."""

from cachecliff.reuse.controls import arrange
from cachecliff.reuse.curves import Curve, engine_curve, flat_curve
from cachecliff.reuse.distances import NEVER, engine_distances, hit_tokens
from cachecliff.reuse.offload import Offload, headroom

__all__ = [
    "NEVER",
    "Curve",
    "Offload",
    "arrange",
    "engine_curve",
    "engine_distances",
    "flat_curve",
    "headroom",
    "hit_tokens",
]
