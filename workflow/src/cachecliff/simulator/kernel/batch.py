"""One step of an engine: its requests, its time, and the tokens that it gives.

A scheduler calls `clear`, `add` for each request, and `launch`. The step's end is then known, so it can
`deliver` the tokens at once. A request that has finished must `leave` when its engine learns of that.
"""

from math import isnan

from cachecliff.simulator.kernel.queues import push
from cachecliff.simulator.kernel.samples import sample
from cachecliff.simulator.kernel.state import NONE, AnySim, Batch, Engine, Request

SUM_COUNT = 9
STEP_COLUMNS = 3 + SUM_COUNT
NEXT_OPENER = -1
"""An arrival of whichever request is next. Any other event's subject is `EVENTS` · its request + its kind."""
ARRIVES, QUEUES, EVENTS = range(3)


def clear(batch: Batch) -> None:
    batch.prefills = batch.prefill_tokens = batch.prefill_context = batch.near_prefill_context = 0
    batch.decodes = batch.decode_context = batch.near_decode_context = batch.marks = 0
    batch.prefill_pairs = batch.near_pairs = 0.0


def _near_pairs(tokens: int, clip: int) -> float:
    inside = min(tokens, clip)
    return inside * (tokens - inside / 2)


def add(engine: Engine, request: Request, tokens: int) -> None:
    """A chunk or a decode of the request's next `tokens`. If they are its last so far, it gains an output."""
    batch, clip, end = engine.batch, engine.clip_tokens, request.computed + tokens
    if tokens == 1 and end > request.prompt:
        batch.decodes += 1
        batch.decode_context += end
        batch.near_decode_context += min(end, clip)
    else:
        batch.prefills += 1
        batch.prefill_tokens += tokens
        batch.prefill_pairs += tokens * (end - tokens / 2)
        batch.prefill_context += end
        if clip:
            batch.near_pairs += _near_pairs(end, clip) - _near_pairs(end - tokens, clip)
            batch.near_prefill_context += min(end, clip + tokens - 1)
    request.computed, request.last_chunk = end, tokens
    if end == request.length:
        request.length += 1
        batch.marks += request.length == request.final or end == request.prompt


def launch(sim: AnySim, engine: Engine, now_s: float) -> None:
    """Time the batch. With overlap the engine wakes when this step starts, and otherwise when it ends."""
    batch, fleet, first = engine.batch, sim.fleet[0], engine.first_time
    sums = (
        float(batch.prefills),
        float(batch.prefill_tokens),
        batch.prefill_pairs,
        float(batch.prefill_context),
        float(batch.decodes),
        float(batch.decode_context),
        batch.near_pairs,
        float(batch.near_prefill_context),
        float(batch.near_decode_context),
    )
    took_s = sim.times_s[first + SUM_COUNT + batch.prefill_tokens + batch.decodes]
    for index in range(SUM_COUNT):
        took_s += sim.times_s[first + index] * sums[index]
    start_s = max(now_s, engine.busy_until_s)
    engine.busy_until_s = max(start_s + took_s, engine.fence_s)
    engine.wake_s = start_s if engine.overlap else engine.busy_until_s
    steps, row = sim.steps, fleet.step_count * STEP_COLUMNS
    if len(steps):
        steps[row], steps[row + 1], steps[row + 2] = engine.index, start_s, took_s
        for index in range(SUM_COUNT):
            steps[row + 3 + index] = sums[index]
    engine.step += 1
    fleet.step_count += 1


def reply(sim: AnySim, request: Request, time_s: float) -> None:
    """The client has its whole reply or a refusal, and may send again."""
    fleet = sim.fleet[0]
    fleet.unfinished -= request.counted
    if request.next_turn != NONE:
        following = sim.requests[request.next_turn]
        push(sim.arrivals, time_s + following.think_s, EVENTS * following.index + ARRIVES)
    elif fleet.closed:
        push(sim.arrivals, time_s, NEXT_OPENER + 0)


def deliver(sim: AnySim, engine: Engine, request: Request, end_s: float) -> None:
    """Note the time of a first or last token that the request has gained. Only a batch with `marks` has any."""
    fleet = sim.fleet[0]
    if request.length > request.prompt and isnan(request.first_token_s):
        request.first_token_s = end_s
        push(sim.notices, end_s, 2 * request.index)
        engine.owed_tokens -= request.owed_tokens
        request.owed_tokens = 0
        if not request.judged:
            request.judged = True
            fleet.misses += request.counted and end_s - request.arrival_s > fleet.ttft_bound_s
    if request.length == request.final and isnan(request.finish_s):
        request.finish_s = end_s
        push(sim.notices, end_s, 2 * request.index + 1)
        engine.finishing += 1
        if request.counted and request.final > request.prompt + 1:
            fleet.tpots += 1
            fleet.tpot_sum_s += (end_s - request.first_token_s) / (request.final - request.prompt - 1)
        reply(sim, request, end_s)


def leave(sim: AnySim, engine: Engine, request: Request, now_s: float) -> None:
    """The router learns that the request has finished."""
    engine.finishing -= 1
    engine.outstanding -= 1
    engine.held_tokens -= request.held_tokens
    sample(sim, now_s)
