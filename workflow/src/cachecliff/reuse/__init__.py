"""Hit curves, headroom and its controls."""

from cachecliff.reuse.answer import Headroom, headroom
from cachecliff.reuse.controls import arrange
from cachecliff.reuse.curves import Curve, engine_curve, flat_curve
from cachecliff.reuse.distances import NEVER, engine_distances, hit_tokens

__all__ = [
    "NEVER",
    "Curve",
    "Headroom",
    "arrange",
    "engine_curve",
    "engine_distances",
    "flat_curve",
    "headroom",
    "hit_tokens",
]
