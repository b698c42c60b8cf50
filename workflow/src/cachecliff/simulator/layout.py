"""A deployment's memory as the simulator counts it: the block, its bytes, and each cache's size and speed."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.errors import InputError
from cachecliff.simulator.spec import Deployment

if TYPE_CHECKING:
    from cachecliff.hardware.specs import Tier
    from cachecliff.serving.server import Server

UNLIMITED = 1 << 60


@dataclass(frozen=True)
class Lane:
    """One block of the layers of one kind. `link_bytes` is what each GPU sends of it."""

    hbm_bytes: int
    tier_bytes: int = 1
    link_bytes: int = 1
    reach_tokens: int = 0
    recurrent: bool = False


@dataclass(frozen=True)
class Depth:
    """HBM or a tier, as one scheduler has it or as all share it."""

    name: str
    capacity_bytes: int
    bytes_per_s: float = math.inf
    delay_s: float = 0.0
    shared: bool = False


@dataclass(frozen=True)
class Layout:
    block_tokens: int
    lanes: tuple[Lane, ...]
    depths: tuple[Depth, ...]
    link_bytes_per_s: float = math.inf

    @property
    def gpu_cache_tokens(self) -> int | None:
        """What one scheduler's HBM holds of full attention alone. None if it has no limit."""
        capacity = self.depths[0].capacity_bytes
        return None if capacity == UNLIMITED else capacity // self.lanes[0].hbm_bytes * self.block_tokens


def _block_tokens(deployment: Deployment, log_block_tokens: int | None) -> int:
    """A log cannot show where prompts part inside one of its blocks, so a smaller block would add no hit."""
    server = deployment.server
    if deployment.block_tokens or not server or (deployment.gpu_blocks and log_block_tokens):
        return deployment.block_tokens or log_block_tokens or 16
    own = max(server.storage.block_tokens, server.storage.hit_tokens)
    logged = log_block_tokens or 16
    return own if server.storage.hit_tokens > 1 and logged % own else max(own, logged)


def _lanes(server: "Server", block_tokens: int) -> tuple[Lane, ...]:
    storage = server.storage

    def lane(hbm: float, tier: float, reach_tokens: int = 0, recurrent: bool = False) -> Lane:
        hbm, tier = (size * (1 if recurrent else block_tokens) for size in (hbm, tier))
        return Lane(math.ceil(hbm), math.ceil(tier), math.ceil(hbm / server.tp), reach_tokens, recurrent)

    if storage.spare_bytes_per_token or not storage.lanes[0].hbm_bytes:
        return (lane(storage.hbm_bytes_per_token, storage.tier_bytes_per_token),)
    # A query reads the window's other tokens, or the state after the one before it.
    return tuple(
        lane(
            one.hbm_bytes, one.tier_bytes, max(one.reach_tokens - 1, one.kind != "full"), one.kind == "state"
        )
        for one in storage.lanes
    )


def _depth(server: "Server", tier: "Tier", name: str) -> Depth:
    """The ranks of a replica divide its own tiers between them."""
    constants, shared = server.constants, tier.shared
    ranks = 1 if shared else server.dp
    rate = tier.bandwidth_bytes_per_s * (tier.efficiency or constants.transfer) / ranks
    capacity = min(tier.capacity_bytes // ranks, UNLIMITED)
    return Depth(name, capacity, rate, constants.load_latency_s + tier.latency_s, shared)


def layout_of(deployment: Deployment, log_block_tokens: int | None) -> Layout:
    """`log_block_tokens` is None for requests that share no blocks."""
    server, block_tokens = deployment.server, _block_tokens(deployment, log_block_tokens)
    if not server:
        blocks = deployment.gpu_blocks - 1 if deployment.gpu_blocks else UNLIMITED
        return Layout(block_tokens, (Lane(1),), (Depth("hbm", blocks),))
    lanes = _lanes(server, block_tokens)
    page = lanes[0].hbm_bytes
    blocks = deployment.gpu_blocks or int((deployment.pools[-1].limits.pool_bytes or 0) // page)
    if blocks < 2:
        raise InputError(
            f"{server.title} has no room for blocks of {block_tokens:,} tokens. Use a higher tp or FP8."
        )
    kinds = [tier.kind for tier in deployment.tiers]
    names = [
        kind if kinds.count(kind) == 1 else f"{kind} {kinds[: i + 1].count(kind)}"
        for i, kind in enumerate(kinds)
    ]
    tiers = (_depth(server, tier, name) for tier, name in zip(deployment.tiers, names, strict=True))
    link = server.gpu.host_link_bytes_per_s * server.constants.transfer
    return Layout(block_tokens, lanes, (Depth("hbm", min((blocks - 1) * page, UNLIMITED)), *tiers), link)
