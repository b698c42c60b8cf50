"""Who computes how many tokens in an engine's next step, by the rules of vLLM's scheduler.

A synchronous engine schedules a step when the last one ends. An asynchronous one does so when the last one
starts, so it sees arrivals and freed blocks one step late.
"""

from math import inf, isnan
from typing import NamedTuple

from cachecliff.simulator.kernel import batch
from cachecliff.simulator.kernel.caches.holds import Paged, PagedEngine, PagedRequest, PagedSim, memory_of
from cachecliff.simulator.kernel.caches.lanes import chunk_tokens, peak_bytes
from cachecliff.simulator.kernel.caches.paged import adopt_prefix, extend, free_bytes, longest_hit, release
from cachecliff.simulator.kernel.caches.tiers import copy_down
from cachecliff.simulator.kernel.queues import append, insert, remove
from cachecliff.simulator.kernel.state import NONE, Setup


def _preempt_last(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    request = sim.requests[engine.running.last]
    remove(sim.requests, engine.running, request)
    release(sim, engine, request, now_s)
    engine.preempted = True
    request.preemptions += 1
    if request.length == request.final:
        batch.leave(sim, engine, request, now_s)  # Its last token is under way already, and still arrives.
    else:
        insert(sim.requests, engine.waiting, request, engine.waiting.first)


def _still_needed(sim: PagedSim, request: PagedRequest) -> int:
    return max(
        peak_bytes(sim, request.computed, request.length) - request.held_bytes - request.loose_bytes, 0
    )


def _reserved_bytes(sim: PagedSim, engine: PagedEngine) -> int:
    """What the prefills under way and the loading requests have yet to take."""
    reserved = 0
    for queue in (engine.loading, engine.running):
        index = queue.first
        while index != NONE:
            request = sim.requests[index]
            if queue.first == engine.loading.first or request.computed < request.length - 1:
                reserved += _still_needed(sim, request)
            index = request.behind
    return reserved


def _next_admitted(sim: PagedSim, engine: PagedEngine, now_s: float) -> int:
    """The next request to run, with its prefix in HBM, or NONE. Those whose load has ended go first."""
    index = engine.loading.first
    while index != NONE:
        request = sim.requests[index]
        if request.loaded_s <= now_s:
            if _still_needed(sim, request) > free_bytes(sim, engine):
                return NONE
            remove(sim.requests, engine.loading, request)
            return index
        index = request.behind
    while engine.waiting.count and engine.loading.count < engine.max_seqs:
        request = sim.requests[engine.waiting.first]
        reserved = _reserved_bytes(sim, engine) if engine.depths > 1 else 0
        if not adopt_prefix(sim, engine, request, reserved, now_s):
            break
        remove(sim.requests, engine.waiting, request)
        if request.loaded_s <= now_s:
            return request.index
        append(sim.requests, engine.loading, request)
    return NONE


def _schedule(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    """Fill the engine's batch. Running requests go first, then the waiting in order."""
    batch.clear(engine.batch)
    engine.preempted, budget, index = False, engine.step_tokens, engine.running.first
    while budget:
        if index == NONE:
            if engine.preempted or engine.running.count == engine.max_seqs:
                return
            index = (
                _next_admitted(sim, engine, now_s) if engine.waiting.count + engine.loading.count else NONE
            )
            if index == NONE:
                return
            append(sim.requests, engine.running, sim.requests[index])
        request = sim.requests[index]
        if request.length < request.final:
            tokens = min(request.length - request.computed, budget)
            if request.computed + tokens > request.quiet_until:
                tokens = chunk_tokens(sim, request, tokens)
                while not extend(sim, engine, request, tokens, now_s):
                    alone = engine.running.last == index
                    _preempt_last(sim, engine, now_s)
                    if alone:
                        return
            batch.add(engine, request, tokens)
            budget -= tokens
        index = request.behind


def _note_tokens(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    index = engine.running.first
    while index != NONE:
        request = sim.requests[index]
        if isnan(request.first_token_s):
            copy_down(sim, engine, request, now_s, engine.busy_until_s)
        batch.deliver(sim, engine, request, engine.busy_until_s)
        index = request.behind


def _count_quiet_steps(sim: PagedSim, engine: PagedEngine) -> None:
    """After a step of decodes alone: how many more like it change nothing but the context lengths."""
    if engine.batch.decodes < engine.running.count or engine.finishing or engine.preempted:
        return
    if engine.loading.count or (engine.waiting.count and (engine.depths > 1 or sim.fleet[0].ttl_s < inf)):
        return
    steps, engine.quiet_near, index = 1 << 30, 0, engine.running.first
    while index != NONE:
        request = sim.requests[index]
        steps = min(steps, min(request.quiet_until + 0, request.final - 2) - request.computed)
        if request.computed < engine.clip_tokens:
            steps = min(steps, engine.clip_tokens - request.computed)
            engine.quiet_near += 1
        if steps <= 0 or request.computed < request.length - 1:
            return
        index = request.behind
    engine.quiet_steps = steps


def _retire(sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
    index = engine.running.first
    while index != NONE:
        request = sim.requests[index]
        index = request.behind
        if request.finish_s <= now_s:
            request.stored_blocks = 0
            copy_down(sim, engine, request, now_s, now_s)
            release(sim, engine, request, now_s)
            remove(sim.requests, engine.running, request)
            batch.leave(sim, engine, request, now_s)


class Vllm(NamedTuple):
    unused: bool = False

    def turn(self, sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
        index = engine.running.first if engine.skipped_steps else NONE
        while index != NONE:
            request = sim.requests[index]
            request.computed += engine.skipped_steps
            request.length += engine.skipped_steps
            index = request.behind
        engine.skipped_steps = 0
        if engine.finishing:
            _retire(sim, engine, now_s)
        _schedule(sim, engine, now_s)
        if engine.batch.prefills or engine.batch.decodes:
            batch.launch(sim, engine, now_s)
            if engine.batch.prefills or engine.batch.marks:
                _note_tokens(sim, engine, now_s)
            else:
                _count_quiet_steps(sim, engine)
        elif engine.busy_until_s > now_s:
            engine.wake_s = engine.busy_until_s
        elif not engine.preempted:
            engine.wake_s, index = inf, engine.loading.first
            while index != NONE:
                if sim.requests[index].loaded_s > now_s:
                    engine.wake_s = min(engine.wake_s, sim.requests[index].loaded_s)
                index = sim.requests[index].behind

    def retire(self, sim: PagedSim, engine: PagedEngine, now_s: float) -> None:
        _retire(sim, engine, now_s)

    def fits(self, sim: PagedSim, engine: PagedEngine, request: PagedRequest) -> bool:
        return peak_bytes(sim, 0, request.final - 1) <= sim.caches[engine.index].capacity

    def cached(
        self, sim: PagedSim, engine: PagedEngine, request: PagedRequest, now_s: float
    ) -> tuple[int, int]:
        hit, _, near = longest_hit(sim, engine, request, now_s)
        return near * sim.fleet[0].block_tokens, hit * sim.fleet[0].block_tokens


def start(setup: Setup) -> tuple[Vllm, Paged]:
    return Vllm(), memory_of(setup)
