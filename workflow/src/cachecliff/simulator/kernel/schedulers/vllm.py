"""Who computes how many tokens in an engine's next step, by the rules of vLLM 0.35's scheduler.

A synchronous engine chooses a step when the last one ends. An asynchronous one does so when the last one
starts, so it sees arrivals and freed blocks one step late. A step with no tokens counts too: it takes no time,
but it can carry a load, and its result reports the transfers that have ended.
"""

from math import inf
from typing import NamedTuple

from cachecliff.simulator.kernel import batch, transfer
from cachecliff.simulator.kernel.caches import paged, tiers
from cachecliff.simulator.kernel.caches.holds import (
    MAX_LOADS,
    Paged,
    PagedEngine,
    PagedRequest,
    PagedSim,
    memory_of,
)
from cachecliff.simulator.kernel.caches.lanes import chunk_tokens, footprint_bytes, peak_bytes
from cachecliff.simulator.kernel.queues import append, insert, remove
from cachecliff.simulator.kernel.state import NONE, Setup

RUNS, FETCHES, SKIPPED, NO_ROOM = range(4)


def _preempt(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
    remove(sim.requests, engine.running, request)
    paged.release(sim, engine, request, now_s)
    engine.preempted, engine.flush_s = True, max(engine.flush_s, request.moved_s)
    request.preemptions += 1
    request.drafted = False
    if request.length == request.final:
        batch.leave(sim, engine, request, now_s)  # Its last token is under way already, and still arrives.
    else:
        insert(sim.requests, engine.waiting, request, engine.waiting.first)


def _speculation_tokens(engine: PagedEngine) -> int:
    """The room that one step with drafts takes."""
    return 1 + engine.drafts + engine.lookahead_tokens if engine.drafts else 0


def _still_needed(sim: PagedSim, engine: PagedEngine, request: PagedRequest) -> int:
    need = peak_bytes(sim, engine, request.computed, request.length + _speculation_tokens(engine))
    return max(need - request.held_bytes - request.loose_bytes, 0)


def _reserved_bytes(sim: PagedSim, engine: PagedEngine) -> int:
    """What the fetching requests and the prefills under way have yet to take, and one step with drafts."""
    size = sim.fleet[0].block_tokens
    reserved = (_speculation_tokens(engine) + size - 1) // size * sim.lanes[engine.first_lane].hbm_bytes
    index = engine.running.first
    while index != NONE:
        request = sim.requests[index]
        if not request.drafted:
            reserved += _still_needed(sim, engine, request)
        index = request.behind
    return reserved + engine.reserved_bytes


def _reserve(engine: PagedEngine, request: PagedRequest, size: int) -> None:
    engine.reserved_bytes += size - request.reserved_bytes
    request.reserved_bytes = size


def _is_moving(engine: PagedEngine, request: PagedRequest, now_s: float) -> bool:
    """Whether no result has reported the end of its latest transfer."""
    if request.moved_s <= now_s and request.moved_step <= engine.reported:
        return False
    engine.retry_s = min(engine.retry_s, request.moved_s)
    return True


def _padding(engine: PagedEngine, tokens: int, cached: int) -> int:
    """A new request with one token to compute gets false drafts, so that the step can be one of decodes alone."""
    return engine.drafts if tokens == 1 and cached and not engine.prefilling else 0


def _first_bytes(sim: PagedSim, engine: PagedEngine, request: PagedRequest, cached: int) -> int:
    """The room without which a request does not start to run: for its whole prompt, and for its first step."""
    cached = min(cached, request.length - 1)
    end = min(request.length + _padding(engine, request.length - cached, cached), cached + engine.budget)
    return peak_bytes(sim, engine, cached, max(request.length, end + engine.lookahead_tokens))


def _admit(sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> int:
    """Look up a waiting request's prefix, and take it if the whole prompt fits."""
    if _is_moving(engine, request, now_s):
        return SKIPPED
    size, pulls = sim.fleet[0].block_tokens, request.origin != NONE and not request.preemptions
    local, near, hit, far = paged.look_up(sim, engine, request, now_s)
    request.local_blocks, request.local_full_blocks = local, min(near, hit)
    tokens, fetches = request.prompt if pulls else hit * size, pulls or hit > local
    until_s = paged.pending_until_s(sim, engine, request, hit, now_s) if hit > local else inf
    if until_s < inf:
        engine.retry_s = min(engine.retry_s, until_s)
        return SKIPPED
    need = _first_bytes(sim, engine, request, tokens)
    if fetches:
        need = peak_bytes(sim, engine, tokens, request.length + 0)
        need = max(need, footprint_bytes(sim, engine, tokens, tokens, tokens) + _reserved_bytes(sim, engine))
    if not paged.shares(sim, engine, request, tokens, need - paged.free_bytes(sim, engine), now_s):
        return NO_ROOM
    if fetches and engine.loading.count == MAX_LOADS:
        return NO_ROOM

    paged.adopt(sim, engine, request, tokens, now_s)
    request.junction = far if far > hit else 0
    if not request.preemptions:
        request.cached_tokens, request.admitted_s = min(hit * size, request.length - 1), now_s
        if request.counted and request.origin == NONE:
            sim.depths[0].hit_tokens += request.local_full_blocks * size
    if not fetches:
        return RUNS
    request.moved_s, request.moved_step, request.fetching = inf, engine.step + 1, True
    if pulls:
        request.moved_s = transfer.pull(sim, engine, request, paged.pulled_bytes(sim, engine, request), now_s)
    else:
        paged.claim_load(sim, engine, request, now_s)
    paged.take(sim, engine, request, tokens, tokens, now_s)
    _reserve(engine, request, _still_needed(sim, engine, request))
    return FETCHES


def _next_admitted(sim: PagedSim, engine: PagedEngine, now_s: float) -> int:
    """The next request to run, with its prefix in HBM, or NONE. Those that have fetched theirs go first."""
    while engine.next_loaded != NONE:
        request = sim.requests[engine.next_loaded]
        engine.next_loaded = request.behind
        if request.fetching:
            if _is_moving(engine, request, now_s):
                continue
            paged.receive(sim, engine, request, now_s)
            request.fetching = False
        need = (
            _first_bytes(sim, engine, request, request.computed + 0)
            - request.held_bytes
            - request.loose_bytes
        )
        if need > paged.free_bytes(sim, engine):
            return NONE
        _reserve(engine, request, 0)
        remove(sim.requests, engine.loading, request)
        return request.index
    while engine.next_waiting != NONE:
        request = sim.requests[engine.next_waiting]
        engine.next_waiting = request.behind
        outcome = _admit(sim, engine, request, now_s)
        if outcome == NO_ROOM:
            return NONE
        if outcome != SKIPPED:
            remove(sim.requests, engine.waiting, request)
            if outcome == RUNS:
                return request.index
            append(sim.requests, engine.loading, request)
    return NONE


def _find_room(sim: PagedSim, engine: PagedEngine, request: PagedRequest, tokens: int, now_s: float) -> bool:
    """Preempt from the back until the tokens have blocks. False if the request has to sit this step out."""
    while not paged.extend(sim, engine, request, tokens, now_s):
        last = sim.requests[engine.running.last]
        # A load could write to blocks that the step under way still uses, so an engine that loads waits for it.
        if engine.connected and last.last_step > engine.reported:
            return False
        _preempt(sim, engine, last, now_s)
        if last.index == request.index:
            return False
    return True


def _schedule(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """Fill the engine's batch. Running requests go first, then the waiting in order."""
    batch.clear(engine.batch)
    engine.preempted, engine.prefilling, engine.retry_s = False, False, inf
    engine.next_loaded, engine.next_waiting = engine.loading.first, engine.waiting.first
    engine.budget, index, admitting = engine.step_tokens - engine.draft_slots, engine.running.first + 0, False
    while engine.budget > 0:
        if index == NONE:
            if engine.preempted or engine.running.count == engine.max_seqs:
                return
            index, admitting = _next_admitted(sim, engine, now_s), True
            if index == NONE:
                return
            append(sim.requests, engine.running, sim.requests[index])
        request = sim.requests[index]
        length, tokens, drafts = request.length, request.length - request.computed, engine.drafts
        # Its last token is under way. With drafts, the scheduler counts on only one token from that step.
        if length == request.final and request.gained == 1:
            index = request.behind
            continue
        if not request.drafted:
            drafts = _padding(engine, tokens, request.computed + 0) * admitting
        tokens, drafts = min(tokens, engine.budget), min(drafts, engine.budget - 1)
        if request.computed + tokens + drafts > request.quiet_until:
            tokens = chunk_tokens(sim, request, tokens)
            if not _find_room(sim, engine, request, tokens + drafts, now_s):
                index = NONE
                continue
        engine.prefilling |= not (admitting or request.drafted)
        if drafts or length == request.final:
            batch.verify(sim, engine, request, drafts, drafts if request.drafted else 0)
        else:
            batch.add(engine, request, tokens)
        request.gained, request.rejected = request.length - length, tokens + drafts - request.last_chunk
        request.drafted, request.last_step = request.drafted or request.gained > 0, engine.step + 1
        engine.budget -= tokens + drafts + engine.draft_slots
        index = request.behind


def _launch(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """A step that reuses a block starts only once that block's store has ended."""
    free_s = max(now_s, engine.busy_until_s)
    engine.busy_until_s = max(free_s, engine.flush_s)
    if engine.batch.prefills or engine.batch.decodes:
        batch.launch(sim, engine, now_s)
    else:
        engine.busy_until_s = max(engine.busy_until_s, engine.fence_s)
        engine.step += 1
    engine.wake_s = free_s if engine.overlap else engine.busy_until_s


def _move(sim: PagedSim, engine: PagedEngine, now_s: float) -> bool:
    """Send the loads and stores of the step just launched. False if a store has to be tried again."""
    index, stored = engine.loading.last + 0, True
    first = NONE + 0
    while index != NONE and sim.requests[index].moved_step == engine.step:
        first, index = index, sim.requests[index].ahead
    while first != NONE:
        request = sim.requests[first]
        if request.moved_s == inf:
            request.moved_s = paged.send_load(sim, engine, request, now_s)
        engine.retry_s, first = min(engine.retry_s, request.moved_s), request.behind
    index = engine.running.first if engine.depths > 1 else NONE
    while index != NONE:
        request, size = sim.requests[index], sim.fleet[0].block_tokens
        index = request.behind
        if request.last_step == engine.step and (request.stored_blocks + 1) * size <= request.prompt:
            stored &= tiers.copy_down(sim, engine, request, request.computed + 0, now_s)
    while engine.finished.count:
        request = sim.requests[engine.finished.first]
        remove(sim.requests, engine.finished, request)
        tiers.copy_down(sim, engine, request, request.final - 1, now_s)
        tiers.refresh(sim, engine, request, now_s)
        if request.computed and not request.pinned:
            append(sim.requests, engine.freeing, request)
    return stored


def _count_quiet_steps(sim: PagedSim, engine: PagedEngine) -> None:
    """After a step of decodes alone: how many more like it change nothing but the context lengths."""
    if engine.batch.decodes < engine.running.count or engine.finishing or engine.preempted or engine.drafts:
        return
    if engine.waiting.count and sim.fleet[0].ttl_s < inf:
        return
    steps, engine.quiet_near, index = 1 << 30, 0, engine.running.first
    while index != NONE:
        request = sim.requests[index]
        steps = min(steps, min(request.quiet_until + 0, request.final - 2) - request.computed)
        if request.computed < engine.clip_tokens:
            steps = min(steps, engine.clip_tokens - request.computed)
            engine.quiet_near += 1
        if steps <= 0 or not request.drafted:
            return
        index = request.behind
    engine.quiet_steps, engine.quiet_until_s = steps, engine.retry_s


def _catch_up(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """Tell the requests of the quiet steps, and let those go whose last step has ended."""
    skipped, index = engine.skipped_steps, engine.running.first
    engine.skipped_steps = 0
    while index != NONE:
        request = sim.requests[index]
        index = request.behind
        if skipped:
            request.computed += skipped
            request.length += skipped
            request.last_step = engine.step
        elif request.finish_s <= now_s:
            remove(sim.requests, engine.running, request)
            request.pinned = engine.hands_over and not request.pulled
            if not (request.pinned or (engine.connected and request.last_step > engine.reported)):
                paged.release(sim, engine, request, now_s)
            if engine.connected:
                append(sim.requests, engine.finished, request)
            batch.leave(sim, engine, request, now_s)


class Vllm(NamedTuple):
    unused: bool = False
    """numba cannot call a method of an empty tuple."""

    def turn(self, sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
        engine.reported = engine.step - engine.overlap
        while engine.freeing.count:
            request = sim.requests[engine.freeing.first]
            remove(sim.requests, engine.freeing, request)
            paged.release(sim, engine, request, now_s)
        if engine.skipped_steps or engine.finishing:
            _catch_up(sim, engine, now_s)
        _schedule(sim, engine, now_s)
        _launch(sim, engine, now_s)
        stored = _move(sim, engine, now_s) if engine.connected else True
        index = engine.running.first if engine.batch.marks else NONE
        while index != NONE:
            batch.deliver(sim, engine, sim.requests[index], engine.busy_until_s)
            index = sim.requests[index].behind
        if engine.batch.decodes and not engine.batch.prefills and stored:
            _count_quiet_steps(sim, engine)
        elif engine.busy_until_s <= now_s < engine.retry_s and not (engine.preempted or engine.running.count):
            # Empty steps would follow each other until something happens, and their results would all be in.
            engine.wake_s = engine.retry_s
            engine.step += 1 + engine.overlap

    def fits(self, sim: PagedSim, engine: PagedEngine, request: PagedRequest) -> bool:
        tokens = request.final - 1 + 2 * _speculation_tokens(engine)
        return peak_bytes(sim, engine, 0, tokens) <= sim.caches[engine.index].capacity

    def cached(
        self, sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float
    ) -> tuple[int, int]:
        local, _, hit, _ = paged.look_up(sim, engine, request, now_s)
        return local * sim.fleet[0].block_tokens, min(hit * sim.fleet[0].block_tokens, request.length - 1)

    def unpin(self, sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float) -> None:
        request.pulled = True
        if request.pinned:
            paged.release(sim, engine, request, now_s)


def start(setup: Setup) -> tuple[Vllm, Paged]:
    return Vllm(), memory_of(setup)
