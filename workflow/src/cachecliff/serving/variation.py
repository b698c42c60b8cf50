"""How far a real server may be from the modelled one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variation:
    """Factors on the model. Above 1, a time is longer and the cache is larger."""

    decode: float = 1.0
    """On the time of a step that only decodes."""
    prefill: float = 1.0
    """On the time that prompts add to a step."""
    front_end: float = 1.0
    cache: float = 1.0
    """On the HBM that is left for KV."""
    reserve: float = 1.0
    """On what an engine keeps for activations and CUDA graphs. The range folds it into `cache`."""
    transfer: float = 1.0
    """On the time of moving KV: to and from a tier, and between pools."""
    tier_step: float = 1.0
    """On what looking after a tier adds to every step."""

    @property
    def inverse(self) -> "Variation":
        return Variation(*(1 / factor for factor in vars(self).values()))
