"""Who computes how many tokens in an engine's next step, by the rules of vLLM's scheduler."""

from cachecliff.jit import part
from cachecliff.simulator.kernel.allocation import adopt_prefix, extend, free_bytes, release
from cachecliff.simulator.kernel.lanes import chunk_tokens, peak_bytes
from cachecliff.simulator.kernel.state import Memory, Record, Records, Servers


@part
def enqueue(requests: Records, engine: Record, index: int) -> None:
    if engine.waiting:
        requests[engine.last_waiting].behind = index
    else:
        engine.first_waiting = index
    engine.last_waiting = index
    engine.waiting += 1


@part
def _near_pairs(tokens: int, clip: int) -> float:
    inside = min(tokens, clip)
    return inside * (tokens - inside / 2)


@part
def _compute(engine: Record, request: Record, tokens: int, clip: int) -> None:
    """Add a chunk or a decode to the step."""
    end = request.computed + tokens
    if tokens == 1 and end > request.prompt:
        engine.decodes += 1
        engine.decode_context += end
        engine.near_decode_context += min(end, clip)
    else:
        engine.prefills += 1
        engine.prefill_tokens += tokens
        engine.prefill_pairs += tokens * (end - tokens / 2)
        engine.prefill_context += end
        if clip:
            engine.near_pairs += _near_pairs(end, clip) - _near_pairs(end - tokens, clip)
            engine.near_prefill_context += min(end, clip + tokens - 1)
    engine.budget -= tokens
    request.computed, request.last_chunk = end, tokens
    if end == request.length:
        request.length += 1
        engine.marks += request.length == request.final


@part
def _preempt_last(memory: Memory, servers: Servers, engine: Record, now_s: float) -> None:
    engine.running -= 1
    index = servers.running[engine.first_place + engine.running]
    request = servers.requests[index]
    release(memory, engine, request, now_s)
    engine.preempted = 1
    request.preemptions += 1
    if request.length == request.final:
        # Its last token is under way already, and still arrives.
        engine.finishing -= 1
        engine.outstanding -= 1
        engine.held_tokens -= request.prompt
        return
    if not engine.waiting:
        engine.last_waiting = index
    request.behind, engine.first_waiting = engine.first_waiting, index
    engine.waiting += 1


@part
def _still_needed(memory: Memory, request: Record) -> int:
    need: int = (
        peak_bytes(memory, request.computed, request.length) - request.held_bytes - request.loose_bytes
    )
    return max(need, 0)


@part
def _reserved_bytes(memory: Memory, servers: Servers, engine: Record) -> int:
    """What the prefills under way and the loading requests have yet to take."""
    reserved, index = 0, engine.first_loading
    for _ in range(engine.loading):
        reserved += _still_needed(memory, servers.requests[index])
        index = servers.requests[index].behind
    for place in range(engine.running):
        request = servers.requests[servers.running[engine.first_place + place]]
        if request.computed < request.length - 1:
            reserved += _still_needed(memory, request)
    return reserved


@part
def _next_admitted(memory: Memory, servers: Servers, engine: Record, now_s: float) -> int:
    """The next request to run, with its prefix in HBM, or -1. Those whose load has ended go first."""
    requests = servers.requests
    before, index = -1, engine.first_loading
    for _ in range(engine.loading):
        request = requests[index]
        if request.loaded_s <= now_s:
            if _still_needed(memory, request) > free_bytes(memory, engine):
                return -1
            if before < 0:
                engine.first_loading = request.behind
            else:
                requests[before].behind = request.behind
            if index == engine.last_loading:
                engine.last_loading = before
            engine.loading -= 1
            return int(index)
        before, index = index, request.behind
    while engine.waiting and engine.loading < memory.fleet[0].max_seqs:
        index = engine.first_waiting
        request = requests[index]
        reserved = _reserved_bytes(memory, servers, engine) if len(memory.depths) > 1 else 0
        if not adopt_prefix(memory, engine, request, reserved, now_s):
            break
        engine.first_waiting = request.behind
        engine.waiting -= 1
        if request.loaded_s <= now_s:
            return int(index)
        if engine.loading:
            requests[engine.last_loading].behind = index
        else:
            engine.first_loading = index
        engine.last_loading = index
        engine.loading += 1
    return -1


@part
def schedule(memory: Memory, servers: Servers, engine: Record, now_s: float) -> None:
    """Fill the engine's sums with its next step. Running requests go first, then the waiting in order."""
    fleet = memory.fleet[0]
    engine.budget = fleet.budget
    engine.marks = engine.preempted = engine.prefills = engine.prefill_tokens = engine.prefill_context = 0
    engine.decodes = engine.decode_context = engine.near_prefill_context = engine.near_decode_context = 0
    engine.prefill_pairs = engine.near_pairs = 0.0
    place = 0
    while engine.budget:
        if place == engine.running:
            if engine.preempted or place == fleet.max_seqs or not engine.waiting + engine.loading:
                return
            index = _next_admitted(memory, servers, engine, now_s)
            if index < 0:
                return
            servers.running[engine.first_place + place] = index
            engine.running += 1
        request = servers.requests[servers.running[engine.first_place + place]]
        place += 1
        if request.length == request.final:
            continue
        tokens = min(request.length - request.computed, engine.budget)
        if request.computed + tokens > request.quiet_until:
            tokens = chunk_tokens(memory, request, tokens)
            while not extend(memory, engine, request, tokens, now_s):
                _preempt_last(memory, servers, engine, now_s)
                if place > engine.running:
                    return
        _compute(engine, request, tokens, fleet.clip_tokens)
