"""What moving KV really costs: to and from a tier, and from a prefill pool to a decode pool."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.hardware.specs import Tier

if TYPE_CHECKING:
    from cachecliff.serving.server import Server


@dataclass(frozen=True)
class Channel:
    """The rates that are achieved. A read ends `delay_s` after its last byte has moved."""

    read_bytes_per_s: float
    write_bytes_per_s: float
    delay_s: float


def tier_channel(server: "Server", tier: Tier) -> Channel:
    """Of the whole tier, before ranks or replicas share it."""
    constants, slower = server.constants, server.variation.transfer
    share = (tier.efficiency or constants.transfer) / slower
    return Channel(
        tier.bandwidth_bytes_per_s * share,
        tier.bandwidth_bytes_per_s * share,
        constants.load_latency_s * slower + tier.latency_s,
    )


def host_link_bytes_per_s(server: "Server") -> float:
    """What one GPU achieves in each direction."""
    return server.gpu.host_link_bytes_per_s * server.constants.transfer / server.variation.transfer


def copy_s_per_byte(server: "Server") -> tuple[float, float]:
    """The time that a step loses for each byte that one GPU stores to a tier, and for each that it loads."""
    return 0.0, 0.0


def pool_channel(server: "Server", nominal_bytes_per_s: float) -> Channel:
    """The link from a prefill pool. Mooncake's 200 GB/s of Ethernet moved 165 GB/s, after 1.8 ms."""
    rate = nominal_bytes_per_s * 0.83 / server.variation.transfer
    return Channel(rate, rate, 0.0018 * server.variation.transfer)
