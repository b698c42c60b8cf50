"""How long KV takes to move: to and from a tier, and from a prefill pool to a decode pool.

A link moves one job at a time in each direction. A tier's reads and writes take turns, each at its own rate.
An engine has one thread that reads storage and one that writes it, which may be slower than the tier.
"""

from cachecliff.simulator.kernel.batch import EVENTS, PULLED
from cachecliff.simulator.kernel.queues import push
from cachecliff.simulator.kernel.state import AnySim, Engine, Request

MAX_BACKLOG_S = 5.0
"""Storage takes no write while it, or the engine's writer, is this far behind."""


def cache_of(sim: AnySim, engine: Engine, depth: int) -> int:
    return sim.depths[depth].first_cache + engine.index * sim.depths[depth].stride


def is_behind(sim: AnySim, engine: Engine, depth: int, now_s: float) -> bool:
    return (
        max(sim.caches[cache_of(sim, engine, depth)].busy_until_s, engine.writing_s) > now_s + MAX_BACKLOG_S
    )


def _occupy(sim: AnySim, engine: Engine, depth: int, took_s: float, now_s: float, start_s: float) -> float:
    """The tier is booked from now on, so that a job which starts later leaves no gap in its queue."""
    cache = sim.caches[cache_of(sim, engine, depth)]
    cache.busy_until_s = max(cache.busy_until_s, now_s) + took_s
    sim.depths[depth].worked_s += took_s
    return max(cache.busy_until_s, start_s + took_s)


def load(
    sim: AnySim, engine: Engine, depth: int, tier_bytes: int, link_bytes: int, now_s: float, start_s: float
) -> float:
    """When a read that starts at `start_s` has reached HBM, through the tiers above its own."""
    engine.inbound_s = max(engine.inbound_s, start_s) + link_bytes / engine.link_bytes_per_s
    engine.debt_s += link_bytes * engine.load_s_per_byte
    end_s, reading_s = engine.inbound_s, tier_bytes / sim.depths[depth].engine_bytes_per_s
    if reading_s:
        engine.reading_s = max(engine.reading_s, start_s) + reading_s
        end_s = max(end_s, engine.reading_s)
    for above in range(1, depth + 1):
        end_s = max(
            end_s, _occupy(sim, engine, above, tier_bytes / sim.depths[above].bytes_per_s, now_s, start_s)
        )
    return end_s + sim.depths[depth].delay_s


def store(
    sim: AnySim, engine: Engine, depth: int, tier_bytes: int, link_bytes: int, now_s: float, start_s: float
) -> float:
    """When a write that starts at `start_s` ends. Only one to the first tier crosses the host link."""
    end_s = _occupy(sim, engine, depth, tier_bytes / sim.depths[depth].write_bytes_per_s, now_s, start_s)
    writing_s = tier_bytes / sim.depths[depth].engine_bytes_per_s
    if writing_s:
        engine.writing_s = max(engine.writing_s, start_s) + writing_s
        end_s = max(end_s, engine.writing_s)
    if depth > 1:
        return end_s
    engine.outbound_s = max(engine.outbound_s, start_s) + link_bytes / engine.link_bytes_per_s
    engine.debt_s += link_bytes * engine.store_s_per_byte
    return max(end_s, engine.outbound_s)


def pull(sim: AnySim, engine: Engine, request: Request, link_bytes: int, start_s: float) -> float:
    """When each GPU of a decode engine has read its `link_bytes` of a prompt. The prefill engine then frees it."""
    sender = sim.engines[sim.requests[request.origin].engine]
    engine.network_s = max(engine.network_s, start_s) + link_bytes / engine.network_bytes_per_s
    sent_bytes = link_bytes * engine.gpus / sender.gpus
    sender.network_s = max(sender.network_s, start_s) + sent_bytes / sender.network_bytes_per_s
    end_s = max(engine.network_s, sender.network_s) + engine.network_delay_s
    push(sim.arrivals, end_s, EVENTS * request.origin + PULLED)
    return end_s
