"""One step of an engine: its requests, its time, and the tokens that it gives.

A scheduler calls `clear`, `add` or `verify` for each request, and `launch`. The step's end is then known, so it can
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
ARRIVES, QUEUES, PULLED, EVENTS = range(4)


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


def _draw(row: int, position: int) -> float:
    """From 0 to 1, and the same for the same token of the same request on any fleet."""
    mixed = (row * 1_000_003 + position) % 2_147_483_647
    for _ in range(3):
        mixed = (mixed * mixed + 1_234_567_891) % 2_147_483_647 * 48_271 % 2_147_483_647
        mixed ^= mixed >> 15
    return mixed / 2_147_483_648


def verify(sim: AnySim, engine: Engine, request: Request, drafts: int, real: int) -> None:
    """A decode with `drafts` more tokens, of which `real` are not padding. It gains those that are accepted.

    The context is read once for all of them. A request whose last token is under way gains nothing.
    """
    batch, clip, tokens = engine.batch, engine.clip_tokens, 1 + drafts
    end = request.computed + tokens
    batch.decodes += 1
    batch.decode_context += end
    batch.near_decode_context += min(end, clip)
    batch.prefill_tokens += drafts
    batch.prefill_pairs += drafts * (end - 1 - drafts / 2)
    batch.near_pairs += drafts * min(end, clip)
    row = request.index if request.origin == NONE else request.origin
    gained, chance, drawn = 1, engine.acceptance, _draw(int(row), int(request.length))
    while gained <= real and drawn < chance:
        gained, chance = gained + 1, chance * engine.acceptance
    gained = min(gained, request.final - request.length)
    batch.marks += request.length == request.prompt or request.length + gained == request.final
    request.computed, request.length, request.last_chunk = (
        request.computed + gained,
        request.length + gained,
        gained,
    )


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
    if engine.drafts:
        took_s += sim.times_s[engine.first_draft_time + batch.decodes]
    start_s = max(now_s, engine.busy_until_s)
    engine.busy_until_s = max(start_s + took_s + engine.debt_s, engine.fence_s)
    engine.debt_s = 0.0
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
        if not following.further:
            push(sim.arrivals, time_s + following.think_s, EVENTS * following.index + ARRIVES)
    elif fleet.closed:
        push(sim.arrivals, time_s, NEXT_OPENER + 0)


def deliver(sim: AnySim, engine: Engine, request: Request, end_s: float) -> None:
    """Note the time of a first or last token that the request has gained. Only a batch with `marks` has any."""
    fleet = sim.fleet[0]
    if request.length > request.prompt and isnan(request.first_token_s):
        request.first_token_s = end_s
        push(sim.notices, end_s, 2 * request.index)
        arrival = request if request.origin == NONE else sim.requests[request.origin]
        if not (arrival.judged or engine.hands_over):
            arrival.judged = True
            fleet.misses += request.counted and end_s - request.arrival_s > fleet.ttft_bound_s
    if request.length == request.final and isnan(request.finish_s):
        request.finish_s = end_s
        push(sim.notices, end_s, 2 * request.index + 1)
        engine.finishing += 1
        if engine.hands_over:
            push(sim.arrivals, end_s, EVENTS * (request.index + fleet.twins) + ARRIVES)
            return
        if request.counted and request.final > request.prompt + 1:
            fleet.tpots += 1
            fleet.tpot_sum_s += (end_s - request.first_token_s) / (request.final - request.prompt - 1)
        reply(sim, request, end_s)


def leave(sim: AnySim, engine: Engine, request: Request, now_s: float) -> None:
    """The engine learns that the request has finished."""
    engine.finishing -= 1
    sample(sim, now_s)
