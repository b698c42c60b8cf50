"""The fleet's queues and caches over time, in the columns that `Run.samples` names."""

from cachecliff.simulator.kernel.state import AnySim, Cache, Engine, Gauge

SAMPLE_COLUMNS = 4
"""One more follows for each depth."""


def _update(gauge: Gauge, span_s: float, value: int) -> None:
    gauge.area += span_s * gauge.value
    gauge.value = value


def note_load(engine: Engine, hbm: Cache, now_s: float) -> None:
    """The loop calls this after whatever may have changed the engine's queues or cache."""
    span_s, engine.tallied_s = now_s - engine.tallied_s, now_s
    _update(engine.waiting_gauge, span_s, engine.waiting.count + engine.loading.count)
    _update(engine.running_gauge, span_s, engine.running.count)
    _update(engine.used_gauge, span_s, hbm.capacity - hbm.empty - hbm.idle)


def sample(sim: AnySim, now_s: float) -> None:
    """Write a row at every so many arrivals and finishes. It has means since the row before, so that no
    request can pass unseen between two."""
    fleet, samples, caches = sim.fleet[0], sim.samples, sim.caches
    fleet.events += 1
    if fleet.events < fleet.sample_every or now_s == fleet.sampled_s:
        return
    row, span_s = fleet.sample_count * (SAMPLE_COLUMNS + len(sim.depths)), now_s - fleet.sampled_s
    fleet.events, fleet.sampled_s = 0, now_s
    fleet.sample_count += 1
    samples[row] = now_s
    for index in range(len(sim.engines)):
        engine = sim.engines[index]
        note_load(engine, caches[index], now_s)
        samples[row + 1] += engine.waiting_gauge.area / span_s
        samples[row + 2] += engine.running_gauge.area / span_s
        samples[row + 3] += engine.used_gauge.area / span_s
        engine.waiting_gauge.area = engine.running_gauge.area = engine.used_gauge.area = 0.0
    depth = 0
    for index in range(len(caches)):
        if depth + 1 < len(sim.depths) and index == sim.depths[depth + 1].first_cache:
            depth += 1
        samples[row + SAMPLE_COLUMNS + depth] += caches[index].capacity - caches[index].empty
