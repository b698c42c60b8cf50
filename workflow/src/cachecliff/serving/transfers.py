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


def _most_bytes_per_s(server: "Server", tier: Tier, replicas: int) -> float:
    """An engine reads storage no faster than its software allows, unless the tier states its own `efficiency`."""
    each = server.constants.storage_bytes_per_s * (tier.kind == "storage" and not tier.efficiency)
    return each * server.gpus * (replicas if tier.shared else 1) or math.inf


def is_held_back(server: "Server", tier: Tier, replicas: int = 1) -> bool:
    """Whether the engine, and not the tier, sets the rate of reading it."""
    return _most_bytes_per_s(server, tier, replicas) < tier.bandwidth_bytes_per_s * server.constants.transfer


def tier_channel(server: "Server", tier: Tier, replicas: int = 1) -> Channel:
    """Of the whole tier, in a fleet of this many `replicas`."""
    constants, slower, storage = server.constants, server.variation.transfer, tier.kind == "storage"
    most = _most_bytes_per_s(server, tier, replicas)
    writes = tier.write_bytes_per_s or tier.bandwidth_bytes_per_s * (STORAGE_WRITE_SHARE if storage else 1)
    share = tier.efficiency or constants.transfer
    read, write = (min(rate * share, most) / slower for rate in (tier.bandwidth_bytes_per_s, writes))
    return Channel(read, write, constants.load_latency_s * slower + tier.latency_s)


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
