"""The event loop: requests arrive and are routed, engines take turns, and a reply lets its client send again."""

from math import inf
from typing import NamedTuple

from cachecliff.jit import program
from cachecliff.simulator.kernel.batch import ARRIVES, EVENTS, NEXT_OPENER, PULLED, QUEUES, launch, reply
from cachecliff.simulator.kernel.queues import append, next_s, pop, push
from cachecliff.simulator.kernel.routers import Router
from cachecliff.simulator.kernel.samples import note_load, sample
from cachecliff.simulator.kernel.state import NONE, AnySim, Engine, Event, Records, Request, Values

NO_ROOM, PAST_CONTEXT = 1, 2
PAUSED, DONE, MISSED = range(3)
TPOT_REQUESTS = 1000
"""The mean TPOT is held against its bound once it is of this many requests."""


class Traffic(NamedTuple):
    openers: Values[int]
    """The first request of each session. Without sessions, every request."""
    starts_s: Values[float]
    wakes: Records[Event]


def _enter(sim: AnySim, request: Request, now_s: float) -> None:
    """Number a new request, and refuse it if it could never be served."""
    fleet = sim.fleet[0]
    request.arrival_s, request.order = now_s, fleet.arrived
    request.counted = request.counted and fleet.first_counted <= fleet.arrived < fleet.end_counted
    fleet.arrived += 1
    whole, last = sim.requests[request.index + fleet.twins], sim.engines[len(sim.engines) - 1]
    if 0 < fleet.context_tokens < whole.final:
        request.refusal = PAST_CONTEXT
    elif not (sim.scheduler.fits(sim, sim.engines[0], request) and sim.scheduler.fits(sim, last, whole)):
        request.refusal = NO_ROOM
        fleet.misses += request.counted and fleet.ttft_bound_s < inf
    request.judged = request.refusal > 0
    whole.arrival_s, whole.order, whole.counted = now_s, request.order, request.counted

    # A request that is still waiting at its bound has missed it, however long it goes on to wait.
    if fleet.unjudged == NONE:
        fleet.unjudged = request.index
    else:
        sim.requests[fleet.last_arrived].next_arrived = request.index
    fleet.last_arrived = request.index
    while now_s - sim.requests[fleet.unjudged].arrival_s > fleet.ttft_bound_s:
        late = sim.requests[fleet.unjudged]
        fleet.misses += late.counted and not late.judged
        late.judged, fleet.unjudged = True, late.next_arrived


def _route(sim: AnySim, router: Router, request: Request, now_s: float) -> Engine:
    while next_s(sim.notices) <= now_s:
        subject = pop(sim.notices)
        known, finished = sim.requests[subject // 2], subject % 2 == 1
        engine = sim.engines[known.engine]
        if finished:
            engine.outstanding -= 1
            engine.held_tokens -= known.held_tokens
        else:
            engine.owed_tokens -= known.owed_tokens
        router.hear(sim, known, finished)
    front = sim.fleet[0].front_engines
    first, count = (0, front) if request.origin == NONE else (front, len(sim.engines) - front)
    request.held_tokens = request.prompt
    request.engine = router.pick(sim, request, first, count, now_s)
    engine = sim.engines[request.engine]
    engine.outstanding += 1
    engine.owed_tokens += request.owed_tokens
    engine.held_tokens += request.held_tokens
    sample(sim, now_s)
    return engine


def _happen(sim: AnySim, traffic: Traffic, router: Router, now_s: float) -> None:
    fleet, subject = sim.fleet[0], pop(sim.arrivals)
    if subject == NEXT_OPENER:
        if fleet.started == len(traffic.openers):
            return
        subject = EVENTS * traffic.openers[fleet.started] + ARRIVES
        fleet.started += 1
        if not fleet.closed and fleet.started < len(traffic.openers):
            push(sim.arrivals, traffic.starts_s[fleet.started], NEXT_OPENER + 0)
    request, kind = sim.requests[subject // EVENTS], subject % EVENTS
    if kind == ARRIVES:
        if request.origin == NONE:
            _enter(sim, request, now_s)
            if request.next_turn != NONE and sim.requests[request.next_turn].further:
                push(sim.arrivals, now_s, EVENTS * request.next_turn + ARRIVES)
        if request.refusal:
            reply(sim, request, now_s)
            return
        engine = _route(sim, router, request, now_s)
        delay_s = engine.request_delay_s + engine.token_delay_s * request.prompt
        if delay_s:
            push(sim.arrivals, now_s + delay_s, subject + QUEUES)
            return
    engine = sim.engines[request.engine]
    if kind == PULLED:
        sim.scheduler.unpin(sim, engine, request, now_s)
    else:
        append(sim.requests, engine.waiting, request)
    note_load(engine, sim.caches[engine.index], now_s)
    engine.quiet_steps = 0
    if engine.busy_until_s <= now_s < engine.wake_s:
        engine.wake_s = now_s
        push(traffic.wakes, now_s, engine.index)


@program
def advance(sim: AnySim, traffic: Traffic, router: Router, most_steps: int, most_events: int) -> int:
    """Run until the end, or pause at either limit. All state is in the arrays, so it can be called again."""
    fleet, arrivals, wakes = sim.fleet[0], sim.arrivals, traffic.wakes
    for _ in range(most_events):
        if fleet.misses > fleet.allowed_misses:
            return MISSED
        if fleet.tpots >= TPOT_REQUESTS and fleet.tpot_sum_s > fleet.tpots * fleet.tpot_bound_s:
            return MISSED
        if not fleet.unfinished:
            return DONE
        if fleet.step_count >= most_steps:
            break
        now_s = next_s(wakes)
        if arrivals[0].subject and next_s(arrivals) <= now_s:
            _happen(sim, traffic, router, next_s(arrivals))
            continue
        if now_s == inf:
            return DONE
        engine = sim.engines[pop(wakes)]
        if engine.wake_s != now_s:
            continue  # An arrival woke it sooner.
        if not engine.quiet_steps or now_s >= engine.quiet_until_s:
            engine.quiet_steps = 0
            sim.scheduler.turn(sim, engine, now_s)
            note_load(engine, sim.caches[engine.index], now_s)
        # Quiet steps touch nothing that is shared, so they may run ahead as long as nothing can arrive.
        until_s = min(next_s(arrivals), next_s(wakes) if fleet.closed or fleet.twins else inf)
        while engine.quiet_steps and fleet.step_count < most_steps and engine.wake_s < engine.quiet_until_s:
            if engine.wake_s >= until_s and engine.wake_s > now_s:
                break
            engine.quiet_steps -= 1
            engine.skipped_steps += 1
            engine.batch.decode_context += engine.batch.decodes
            engine.batch.near_decode_context += engine.quiet_near
            launch(sim, engine, engine.wake_s)
        if engine.wake_s < inf:
            push(wakes, engine.wake_s, engine.index)
    return PAUSED
