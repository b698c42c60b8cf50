"""Hit curves, headroom and its controls."""

from cachecliff.reuse.controls import arrange
from cachecliff.reuse.curves import Curve, engine_curve, flat_curve
from cachecliff.reuse.distances import hit_tokens

__all__ = ["Curve", "arrange", "engine_curve", "flat_curve", "hit_tokens"]
