"""The event loop: requests arrive, engines take steps, and a reply lets its client send again.

A synchronous engine schedules a step when the last one ends. An asynchronous one does so when the last one
starts, so it sees arrivals and freed blocks one step late.
"""

from math import inf, isnan

from cachecliff.jit import by_reference, part, program
from cachecliff.simulator.kernel.allocation import free_bytes, release
from cachecliff.simulator.kernel.heap import next_s, pop, push
from cachecliff.simulator.kernel.lanes import peak_bytes
from cachecliff.simulator.kernel.routing import route
from cachecliff.simulator.kernel.scheduler import enqueue, schedule
from cachecliff.simulator.kernel.state import Memory, Record, Servers, Traffic
from cachecliff.simulator.kernel.tiers import copy_down

NEXT_OPENER = -1
"""An arrival of whichever request is next. Subject 2r is request r's arrival, and 2r + 1 its queueing."""
NO_ROOM, PAST_CONTEXT = 1, 2
PAUSED, DONE, MISSED = range(3)


@part
def _send_next(memory: Memory, servers: Servers, traffic: Traffic, request: Record, time_s: float) -> None:
    if request.next_turn >= 0:
        push(traffic.arrivals, time_s + servers.requests[request.next_turn].think_s, 2 * request.next_turn)
    elif memory.fleet[0].closed:
        push(traffic.arrivals, time_s, NEXT_OPENER)


@part
def _sample(memory: Memory, servers: Servers, traffic: Traffic, now_s: float) -> None:
    """At every so many arrivals and finishes, the columns that `Run.samples` names."""
    fleet, samples = memory.fleet[0], traffic.samples
    fleet.events += 1
    if fleet.events % fleet.sample_every:
        return
    row = fleet.sample_count * (4 + len(memory.depths))
    fleet.sample_count += 1
    samples[row] = now_s
    for index in range(len(servers.engines)):
        engine = servers.engines[index]
        samples[row + 1] += engine.waiting + engine.loading
        samples[row + 2] += engine.running
        samples[row + 3] += memory.caches[index].capacity - free_bytes(memory, engine)
    depth = 0
    for index in range(len(memory.caches)):
        if depth + 1 < len(memory.depths) and index == memory.depths[depth + 1].first_cache:
            depth += 1
        samples[row + 4 + depth] += memory.caches[index].capacity - memory.caches[index].empty


@part
def _retire(memory: Memory, servers: Servers, traffic: Traffic, engine: Record, now_s: float) -> None:
    """Free the requests whose last step has ended."""
    kept, count = 0, engine.running
    for place in range(count):
        index = servers.running[engine.first_place + place]
        request = servers.requests[index]
        if not request.finish_s <= now_s:
            servers.running[engine.first_place + kept] = index
            kept += 1
            continue
        request.stored_blocks = 0
        copy_down(memory, engine, request, now_s, now_s)
        release(memory, engine, request, now_s)
        engine.running -= 1
        engine.finishing -= 1
        engine.outstanding -= 1
        engine.held_tokens -= request.prompt
        _sample(memory, servers, traffic, now_s)


@part
def _arrive(memory: Memory, servers: Servers, traffic: Traffic, now_s: float) -> None:
    fleet, subject = memory.fleet[0], pop(traffic.arrivals)
    if subject == NEXT_OPENER:
        if fleet.started == len(traffic.openers):
            return
        subject = 2 * traffic.openers[fleet.started]
        fleet.started += 1
        if not fleet.closed and fleet.started < len(traffic.openers):
            push(traffic.arrivals, traffic.times_s[fleet.started], NEXT_OPENER)
    request = servers.requests[subject // 2]
    if subject % 2 == 0:
        request.arrival_s, request.order = now_s, fleet.arrived
        fleet.arrived += 1
        if 0 < fleet.context_tokens < request.final:
            request.refusal = PAST_CONTEXT
        elif peak_bytes(memory, 0, request.final - 1) > memory.caches[0].capacity:
            request.refusal = NO_ROOM
            fleet.misses += request.counted * (fleet.ttft_bound_s < inf)
        if request.refusal:
            _send_next(memory, servers, traffic, request, now_s)
            return
        # The router must not count a request that finishes at this very moment.
        for index in range(len(servers.engines)):
            if servers.engines[index].finishing and servers.engines[index].wake_s <= now_s:
                _retire(memory, servers, traffic, servers.engines[index], now_s)
        route(memory, servers.engines, request, now_s)
        engine = servers.engines[request.engine]
        engine.outstanding += 1
        engine.owed_tokens += request.owed_tokens
        engine.held_tokens += request.prompt
        _sample(memory, servers, traffic, now_s)
        delay_s = fleet.request_delay_s + fleet.token_delay_s * request.prompt
        if delay_s:
            push(traffic.arrivals, now_s + delay_s, subject + 1)
            return
    engine = servers.engines[request.engine]
    enqueue(servers.requests, engine, subject // 2)
    engine.quiet_steps = 0
    if engine.busy_until_s <= now_s < engine.wake_s:
        engine.wake_s = now_s
        push(traffic.wakes, now_s, engine.index)


@part
def _take_step(servers: Servers, fleet: Record, engine: Record, now_s: float) -> None:
    """Time the step that the engine's sums describe. They are in the order of `step_time.SUMS`."""
    sums = (
        float(engine.prefills),
        float(engine.prefill_tokens),
        engine.prefill_pairs,
        float(engine.prefill_context),
        float(engine.decodes),
        float(engine.decode_context),
        engine.near_pairs,
        float(engine.near_prefill_context),
        float(engine.near_decode_context),
    )
    took_s = servers.by_tokens_s[engine.prefill_tokens + engine.decodes]
    for index in range(len(sums)):
        took_s += servers.per_sum_s[index] * sums[index]
    start_s = max(now_s, engine.busy_until_s)
    engine.busy_until_s = max(start_s + took_s, engine.fence_s)
    engine.wake_s = start_s if fleet.lookahead else engine.busy_until_s
    if len(servers.steps):
        row = fleet.step_count * (3 + len(sums))
        servers.steps[row], servers.steps[row + 1], servers.steps[row + 2] = engine.index, start_s, took_s
        for index in range(len(sums)):
            servers.steps[row + 3 + index] = sums[index]
    fleet.step_count += 1


@part
def _note_tokens(memory: Memory, servers: Servers, traffic: Traffic, engine: Record, now_s: float) -> None:
    """Now that the step's end is known, so is the time of each first and last token in it."""
    fleet, end_s = memory.fleet[0], engine.busy_until_s
    for place in range(engine.running):
        request = servers.requests[servers.running[engine.first_place + place]]
        if isnan(request.first_token_s):
            copy_down(memory, engine, request, now_s, end_s)
            paid = max(request.owed_tokens - (request.prompt - request.computed), 0)
            request.owed_tokens -= paid
            engine.owed_tokens -= paid
            if request.length > request.prompt:
                request.first_token_s = end_s
                fleet.misses += request.counted * (end_s - request.arrival_s > fleet.ttft_bound_s)
        if request.length == request.final and isnan(request.finish_s):
            request.finish_s = end_s
            engine.finishing += 1
            _send_next(memory, servers, traffic, request, end_s)


@part
def _count_quiet_steps(memory: Memory, servers: Servers, engine: Record) -> None:
    """After a step of decodes alone: how many more like it change nothing but the context lengths."""
    fleet = memory.fleet[0]
    if engine.decodes < engine.running or engine.finishing or engine.preempted or engine.loading:
        return
    if engine.waiting and (len(memory.depths) > 1 or fleet.ttl_s < inf):
        return
    steps, engine.quiet_near = 1 << 30, 0
    for place in range(engine.running):
        request = servers.requests[servers.running[engine.first_place + place]]
        steps = min(steps, min(request.quiet_until + 0, request.final - 2) - request.computed)
        if request.computed < fleet.clip_tokens:
            steps = min(steps, fleet.clip_tokens - request.computed)
            engine.quiet_near += 1
        if steps <= 0 or request.computed < request.length - 1:
            return
    engine.quiet_steps = steps


@part
def _turn(memory: Memory, servers: Servers, traffic: Traffic, engine: Record, now_s: float) -> None:
    if engine.skipped_steps:
        for place in range(engine.running):
            request = servers.requests[servers.running[engine.first_place + place]]
            request.computed += engine.skipped_steps
            request.length += engine.skipped_steps
        engine.skipped_steps = 0
    if engine.finishing:
        _retire(memory, servers, traffic, engine, now_s)
    schedule(memory, servers, engine, now_s)
    if engine.prefills or engine.decodes:
        _take_step(servers, memory.fleet[0], engine, now_s)
        if engine.prefills or engine.marks:
            _note_tokens(memory, servers, traffic, engine, now_s)
        else:
            _count_quiet_steps(memory, servers, engine)
    elif engine.busy_until_s > now_s:
        engine.wake_s = engine.busy_until_s
    elif not engine.preempted:
        engine.wake_s, index = inf, engine.first_loading
        for _ in range(engine.loading):
            if servers.requests[index].loaded_s > now_s:
                engine.wake_s = min(engine.wake_s, servers.requests[index].loaded_s)
            index = servers.requests[index].behind


@program
def advance(memory_: Memory, servers_: Servers, traffic_: Traffic, most_steps: int, most_events: int) -> int:
    """Run until the end, or pause at either limit. All state is in the arrays, so it can be called again."""
    memory, servers, traffic = by_reference(memory_), by_reference(servers_), by_reference(traffic_)
    fleet = memory.fleet[0]
    for _ in range(most_events):
        if fleet.misses > fleet.allowed_misses:
            return MISSED
        if fleet.step_count >= most_steps:
            break
        now_s = next_s(traffic.wakes)
        if traffic.arrivals[0].subject and next_s(traffic.arrivals) <= now_s:
            _arrive(memory, servers, traffic, next_s(traffic.arrivals))
            continue
        if now_s == inf:
            return DONE
        engine = servers.engines[pop(traffic.wakes)]
        if engine.wake_s != now_s:
            continue  # An arrival woke it sooner.
        if not engine.quiet_steps:
            _turn(memory, servers, traffic, engine, now_s)
        # Quiet steps touch nothing that is shared, so they may run ahead as long as nothing can arrive.
        until_s = min(next_s(traffic.arrivals), next_s(traffic.wakes) if fleet.closed else inf)
        while engine.quiet_steps and fleet.step_count < most_steps:
            if engine.wake_s >= until_s and engine.wake_s > now_s:
                break
            engine.quiet_steps -= 1
            engine.skipped_steps += 1
            engine.decode_context += engine.decodes
            engine.near_decode_context += engine.quiet_near
            _take_step(servers, fleet, engine, engine.wake_s)
        if engine.wake_s < inf:
            push(traffic.wakes, engine.wake_s, engine.index)
    return PAUSED
