"""A deployment's memory as the simulator counts it: the block, its bytes, and each cache's size and speed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.errors import InputError
from cachecliff.serving import transfers
from cachecliff.simulator.spec import Deployment, Pool

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

UNLIMITED = 1 << 60
INSTANT_BYTES_PER_S = 1e14
"""No real link is this fast. It stands for an ideal one, whose transfers end within the step that carries them."""
LMCACHE_FULL, LMCACHE_FREED = 0.8, 0.2
"""LMCache evicts a fifth of what it holds on reaching four fifths of its size."""


@dataclass(frozen=True)
class LaneLayout:
    """One block of the layers of one kind. `link_bytes` is what each GPU sends of it."""

    hbm_bytes: int
    tier_bytes: int = 1
    link_bytes: int = 1
    reach_tokens: int = 0
    recurrent: bool = False


@dataclass(frozen=True)
class DepthLayout:
    """HBM or a tier, as one scheduler has it or as all share it."""

    name: str
    capacity_bytes: int
    bytes_per_s: float = math.inf
    delay_s: float = 0.0
    shared: bool = False
    write_bytes_per_s: float = math.inf
    lmcache: bool = False
    """LMCache keeps it, and not the engine itself."""
    engine_bytes_per_s: float = math.inf
    """The most that one scheduler moves to it, and from it."""

    @property
    def usable_bytes(self) -> int:
        return int(self.capacity_bytes * LMCACHE_FULL) if self.lmcache else self.capacity_bytes

    @property
    def freed_bytes(self) -> int:
        return int(self.usable_bytes * LMCACHE_FREED) if self.lmcache else 0


@dataclass(frozen=True)
class Layout:
    """Of one pool."""

    block_tokens: int
    lanes: tuple[LaneLayout, ...]
    depths: tuple[DepthLayout, ...]
    link_bytes_per_s: float = math.inf
    """Of each GPU's host link."""
    network_bytes_per_s: float = math.inf
    """Of each GPU's link to the other pool."""
    network_delay_s: float = 0.0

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


def _lanes(server: "Server", block_tokens: int, draft_share: float) -> tuple[LaneLayout, ...]:
    storage = server.storage

    def lane(hbm: float, tier: float, reach_tokens: int = 0, recurrent: bool = False) -> LaneLayout:
        each = 1 if recurrent else block_tokens * (1 if reach_tokens else 1 + draft_share)
        sizes = (math.ceil(size * each) for size in (hbm, tier, hbm / server.tp))
        return LaneLayout(next(sizes), next(sizes), next(sizes), reach_tokens, recurrent)

    if storage.spare_bytes_per_token or not storage.lanes[0].hbm_bytes:
        return (lane(storage.hbm_bytes_per_token, storage.tier_bytes_per_token),)
    # A query reads the window's other tokens, or the state after the one before it.
    return tuple(
        lane(
            one.hbm_bytes, one.tier_bytes, max(one.reach_tokens - 1, one.kind != "full"), one.kind == "state"
        )
        for one in storage.lanes
    )


def _rate(bytes_per_s: float) -> float:
    return bytes_per_s if bytes_per_s < INSTANT_BYTES_PER_S else math.inf


def _tiers(deployment: Deployment, server: "Server") -> Iterator[DepthLayout]:
    """The ranks of a replica divide its own tiers between them."""
    kinds, lmcache = [tier.kind for tier in deployment.tiers], deployment.uses_lmcache
    for place, tier in enumerate(deployment.tiers):
        ranks = 1 if tier.shared else server.dp
        channel = transfers.tier_channel(server, tier)
        yield DepthLayout(
            tier.kind + f" {kinds[: place + 1].count(tier.kind)}" * (kinds.count(tier.kind) > 1),
            min(tier.capacity_bytes // ranks, UNLIMITED),
            _rate(channel.read_bytes_per_s / ranks),
            channel.delay_s,
            tier.shared,
            _rate(channel.write_bytes_per_s / ranks),
            lmcache,
            channel.replica_bytes_per_s / server.dp,
        )


def _network(deployment: Deployment, server: "Server") -> tuple[float, float]:
    """Pools that fit in one domain of linked GPUs use those links, and any others the network."""
    gpus = {pool.server.gpu.name for pool in deployment.pools if pool.server}
    linked = len(gpus) == 1 and deployment.gpus <= server.gpu.domain_gpus
    own = server.gpu.gpu_link_bytes_per_s if linked else server.gpu.network_bytes_per_s
    if (nominal := _rate(deployment.kv_link_bytes_per_s or own)) == math.inf:
        return math.inf, 0.0
    channel = transfers.pool_channel(server, nominal)
    return channel.read_bytes_per_s, channel.delay_s


def _varied(pool_bytes: float, factor: float, lanes: tuple[LaneLayout, ...], blocks: int) -> float:
    """A server with less cache than predicted must still take the requests of `blocks` that the predicted one does."""
    longest = sum(lane.hbm_bytes * (8 if lane.recurrent else blocks + 4) for lane in lanes)
    return max(pool_bytes * factor, min(pool_bytes, longest))


def _layout(deployment: Deployment, pool: Pool, block_tokens: int, longest_tokens: int) -> Layout:
    server = pool.server
    if not server:
        blocks = deployment.gpu_blocks - 1 if deployment.gpu_blocks else UNLIMITED
        return Layout(block_tokens, (LaneLayout(1),), (DepthLayout("hbm", blocks),))
    lanes = _lanes(server, block_tokens, pool.speculation.kv_share if pool.speculation else 0)
    page, longest = lanes[0].hbm_bytes, (longest_tokens + 4 * deployment.draft_tokens) // block_tokens
    blocks = deployment.gpu_blocks or int(
        _varied(pool.limits.pool_bytes or 0, server.variation.cache, lanes, longest) // page
    )
    if blocks < 2:
        raise InputError(
            f"{server.title} has no room for blocks of {block_tokens:,} tokens. Use a higher tp or FP8."
        )
    hbm = DepthLayout("hbm", min((blocks - 1) * page, UNLIMITED))
    tiers = () if pool.role == "decode" else _tiers(deployment, server)
    link = _rate(transfers.host_link_bytes_per_s(server))
    return Layout(block_tokens, lanes, (hbm, *tiers), link, *_network(deployment, server))


def layouts_of(
    deployment: Deployment, log_block_tokens: int | None, longest_tokens: int = 0
) -> tuple[Layout, ...]:
    """One for each pool. `log_block_tokens` is None for requests that share no blocks."""
    block_tokens = _block_tokens(deployment, log_block_tokens)
    return tuple(_layout(deployment, pool, block_tokens, longest_tokens) for pool in deployment.pools)


def layout_of(deployment: Deployment, log_block_tokens: int | None) -> Layout:
    """Of the pool that takes new requests, and has the tiers."""
    return layouts_of(deployment, log_block_tokens)[0]
