"""Stage 4: what it costs to fetch a cached prefix from each tier, and when recomputing is faster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from cachecliff.hardware.specs import Tier
from cachecliff.models.architecture import Numbers
from cachecliff.serving.server import Server
from cachecliff.serving.transfers import host_link_bytes_per_s, tier_channel

Placement = Literal["copy", "add"]


@dataclass(frozen=True)
class EffectiveTier:
    """A tier as the sums see it: the rate and delay that a load really gets."""

    capacity_bytes: Numbers
    delivered_bytes_per_s: Numbers
    delay_s: float


def effective_tier(server: Server, tier: Tier, bandwidth_bytes_per_s: Numbers | None = None) -> EffectiveTier:
    """Every GPU that holds a head in HBM loads it over its own host link, whatever the tier stores."""
    channel = tier_channel(server, tier)
    faster = 1 if bandwidth_bytes_per_s is None else bandwidth_bytes_per_s / tier.bandwidth_bytes_per_s
    links = host_link_bytes_per_s(server) * server.tp * server.storage.tier_copies / server.kv_copies
    delivered = np.minimum(channel.read_bytes_per_s * faster, min(channel.replica_bytes_per_s, links))
    return EffectiveTier(float(tier.capacity_bytes), delivered, channel.delay_s)


@dataclass(frozen=True)
class Hierarchy:
    """`gpu_cache_bytes` is the HBM that running requests leave free.

    Tiers that `copy` also hold what the tiers above them hold. Tiers that `add` hold only what those evicted.
    """

    gpu_cache_bytes: Numbers
    tiers: tuple[EffectiveTier, ...]
    placement: Placement
    tier_copies: float = 1.0
    """The bytes that the engine keeps in a tier for each byte of distinct KV."""

    def reach_bytes(self, kv_copies: float) -> list[Numbers]:
        """The distinct KV held by HBM, then by HBM and the first tier, and so on."""
        sizes = [
            self.gpu_cache_bytes / kv_copies,
            *(tier.capacity_bytes / self.tier_copies for tier in self.tiers),
        ]
        combine: Any = np.maximum if self.placement == "copy" else np.add
        return list(accumulate(sizes, combine))

    def down_to(self, depth: int, **changes: Any) -> "Hierarchy":
        """Without the tiers below `depth`, and with changes to the one there. Depth 0 is HBM."""
        if depth == 0:
            return replace(
                self, gpu_cache_bytes=changes.get("capacity_bytes", self.gpu_cache_bytes), tiers=()
            )
        return replace(self, tiers=(*self.tiers[: depth - 1], replace(self.tiers[depth - 1], **changes)))


@dataclass(frozen=True)
class Service:
    """The time from a request's turn to its first token, and the cached tokens that it used."""

    seconds: Numbers
    reused_tokens: Numbers


@dataclass(frozen=True)
class Prefix:
    """The cached start of a prompt, and the time to compute the rest."""

    tokens: Numbers
    kv_bytes: Numbers
    prefill_s: Numbers

    @classmethod
    def of(cls, server: Server, prompt_tokens: Numbers, tokens: Numbers) -> "Prefix":
        return cls(tokens, server.storage.load_bytes(tokens), server.prefill(prompt_tokens, tokens).total_s)


def serve(held: Sequence[Prefix], tiers: Sequence[EffectiveTier]) -> Service:
    """`held[d]` is the prefix held down to depth `d`. The request loads it as far as loading pays.

    A load passes through the tiers above its own, so it is no faster than any of them, and delays overlap.
    That is also why more capacity or bandwidth can never slow a request down.
    """
    best, reused = held[0].prefill_s, held[0].tokens
    transfer_s: Numbers = 0.0
    rate: Numbers = np.inf
    delay_s = 0.0
    for tier, (above, prefix) in zip(tiers, pairwise(held), strict=True):
        rate, delay_s = np.minimum(rate, tier.delivered_bytes_per_s), max(delay_s, tier.delay_s)
        transfer_s = transfer_s + (prefix.kv_bytes - above.kv_bytes) / rate
        seconds = delay_s + transfer_s + prefix.prefill_s
        best, reused = np.minimum(best, seconds), np.where(seconds < best, prefix.tokens, reused)
    return Service(best, reused)
