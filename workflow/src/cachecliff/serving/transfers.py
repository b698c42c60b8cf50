"""What moving KV really costs: to and from a tier, and from a prefill pool to a decode pool."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.hardware.specs import STORAGE_WRITE_SHARE, Tier

if TYPE_CHECKING:
    from cachecliff.serving.server import Server


@dataclass(frozen=True)
class Channel:
    """The rates that are achieved. A read ends `delay_s` after its last byte has moved."""

    read_bytes_per_s: float
    write_bytes_per_s: float
    delay_s: float
    replica_bytes_per_s: float = math.inf
    """The most that one replica's software moves in each direction, however fast the tier is."""


def tier_channel(server: "Server", tier: Tier) -> Channel:
    """An engine's software limits its use of storage, unless the tier states its own `efficiency`."""
    constants, slower, storage = server.constants, server.variation.transfer, tier.kind == "storage"
    each = constants.storage_bytes_per_s * (storage and not tier.efficiency) or math.inf
    writes = tier.write_bytes_per_s or tier.bandwidth_bytes_per_s * (STORAGE_WRITE_SHARE if storage else 1)
    share = tier.efficiency or constants.transfer
    read, write = (rate * share / slower for rate in (tier.bandwidth_bytes_per_s, writes))
    return Channel(
        read, write, constants.load_latency_s * slower + tier.latency_s, each * server.gpus / slower
    )


def is_held_back(server: "Server", tier: Tier) -> bool:
    """Whether the engine, and not the tier, sets the rate at which a replica reads it."""
    channel = tier_channel(server, tier)
    return channel.replica_bytes_per_s < channel.read_bytes_per_s


def host_link_bytes_per_s(server: "Server") -> float:
    """What one GPU achieves in each direction."""
    return server.gpu.host_link_bytes_per_s * server.constants.transfer / server.variation.transfer


def copy_s_per_byte(server: "Server") -> tuple[float, float]:
    """The time that a step loses for each byte that one GPU stores to a tier, and for each that it loads."""
    stall_s = server.constants.copy_stall * server.variation.transfer / server.gpu.host_link_bytes_per_s
    return stall_s, stall_s


def pool_channel(server: "Server", nominal_bytes_per_s: float) -> Channel:
    """The link from a prefill pool. Mooncake's 200 GB/s of Ethernet moved 165 GB/s, after 1.8 ms."""
    rate = nominal_bytes_per_s * 0.83 / server.variation.transfer
    return Channel(rate, rate, 0.0018 * server.variation.transfer)
