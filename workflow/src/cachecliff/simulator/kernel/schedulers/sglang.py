"""Who computes how many tokens in an engine's next step, by the rules of SGLang's scheduler.

A step is all prefill or all decode, and prefill goes first. With overlap, a step is chosen before the result of the
one before it is handled. So a request's `outputs` lag its `length`, and a retraction loses the token under way.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from cachecliff.serving.engines import SGLANG_MARGIN_TOKENS
from cachecliff.simulator.kernel import batch, transfer
from cachecliff.simulator.kernel.caches import radix, tree
from cachecliff.simulator.kernel.caches.radix import Radix, RadixEngine, RadixRequest, RadixSim
from cachecliff.simulator.kernel.queues import append, insert, remove
from cachecliff.simulator.kernel.state import NONE, Queue, Setup, columns

MOST_EXPECTED_TOKENS = 4096
"""No more of a request's outputs are planned for."""
FIRST_RATIO, DP_RATIO_FACTOR, LAST_RATIO_FACTOR, RATIO_STEPS = 0.7, 0.3, 0.14, 600
RETRACT_STEPS = 20
RESERVED_DECODE_TOKENS = 512
"""What a decode engine of a split fleet keeps free for each request."""
REFRESH_PASSES, REFRESH_REQUESTS = 32, 128


def _allowed(sim: RadixSim, engine: RadixEngine, request: RadixRequest) -> int:
    """The request's `max_new_tokens`, cut to the context and the pool."""
    longest = min(sim.fleet[0].context_tokens or engine.capacity_tokens, engine.capacity_tokens - 2)
    return max(min(request.max_tokens + 0, longest - request.prompt), request.final - request.prompt)


def _sort(sim: RadixSim, count: int) -> None:
    """Shell's sort of the first requests of `order`, by `rank`."""
    order, gap = sim.memory.order, count
    while gap > 1:
        gap = (gap + 2) // 3
        for end in range(gap, count):
            index, at = order[end], end
            while at >= gap and sim.requests[order[at - gap]].rank > sim.requests[index].rank:
                order[at] = order[at - gap]
                at -= gap
            order[at] = index


def _list(sim: RadixSim, queue: Queue, count: int) -> int:
    """Add the queue's requests to the `count` in `order`."""
    index = queue.first
    while index != NONE:
        sim.memory.order[count], count = index, count + 1
        index = sim.requests[index].behind
    return count


def _peak_tokens(sim: RadixSim, engine: RadixEngine, request: RadixRequest, node: int, room: int) -> int:
    """The most that the batch and this request will add to the pool on their way to their known ends."""
    order, nodes = sim.memory.order, sim.memory.forest.nodes
    count = _list(sim, engine.admitted, _list(sim, engine.running, 0)) + 1
    order[count - 1], at_once = request.index, 0
    for place in range(count):
        one = sim.requests[order[place]]
        one.rank = one.final - one.prompt - one.outputs + 1
        at_once += one.rank
    if at_once < room:
        return at_once
    _sort(sim, count)
    nodes[0].mark += 1
    # A shared node is freed by the last of its requests to end.
    for place in range(count - 1, -1, -1):
        one = sim.requests[order[place]]
        at = node if one.index == request.index else one.node + 0
        while nodes[at].parent and nodes[at].mark != nodes[0].mark:
            nodes[at].mark, at = nodes[0].mark, nodes[at].parent
        one.freed_tokens = one.prompt + one.outputs - nodes[at].end
    peak = freed = 0
    for place in range(count):
        one = sim.requests[order[place]]
        peak = max(peak, one.rank * (count - place) - freed)
        freed += one.freed_tokens
    return peak


def _has_room(sim: RadixSim, engine: RadixEngine, request: RadixRequest, node: int) -> bool:
    """Whether the request can join, with its prefix up to `node` locked in HBM."""
    available = radix.available_tokens(sim, engine)
    needed = request.length - sim.memory.forest.nodes[node].end + 1
    if not sim.fleet[0].ignore_eos:
        expected = min(_allowed(sim, engine, request) - request.outputs, MOST_EXPECTED_TOKENS)
        return needed + expected < available - engine.total_offset
    if engine.chunked != NONE:
        needed += sim.requests[engine.chunked].length - sim.requests[engine.chunked].computed
    room = available - engine.current_offset - needed
    return _peak_tokens(sim, engine, request, node, room) < room


def _add_chunk(sim: RadixSim, engine: RadixEngine, request: RadixRequest, tokens: int) -> None:
    is_last = request.computed + tokens == request.length
    engine.budget -= tokens
    engine.current_offset += tokens + 1
    engine.total_offset += tokens + 1 + is_last * min(_allowed(sim, engine, request), MOST_EXPECTED_TOKENS)
    batch.add(engine, request, tokens)
    append(sim.requests, engine.admitted, request)
    if is_last:
        request.due, request.prefilled = engine.bit, request.computed
    if not is_last or engine.chunked == request.index:
        engine.chunked = NONE if is_last else request.index + 0


def _has_capacity(sim: RadixSim, engine: RadixEngine) -> bool:
    return radix.available_tokens(sim, engine) > max(engine.total_offset, engine.current_offset)


def _admit(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> bool:
    """Try the request, and say whether to go on to the next."""
    forest = sim.memory.forest
    found = radix.look_up(sim, engine, request, request.length - 1)
    hit = radix.hit_of(sim, engine, found, now_s)
    if forest.nodes[hit].end < request.prefetch_start < request.prefetch_end:
        radix.prefetch(sim, engine, request, now_s)  # What lay before its prefetch has been evicted.
        if request.fetched_s > now_s:
            return True
    near = radix.on_device(sim, hit)
    tree.lock(forest, near, 1, now_s)
    tokens = request.length - max(forest.nodes[hit].end, request.prefetch_end + 0)
    if not _has_room(sim, engine, request, near):
        engine.is_full = engine.admitted.count + engine.running.count > 0
    elif tokens <= engine.budget or (engine.chunked == NONE and engine.budget > 0):
        remove(sim.requests, engine.waiting, request)
        radix.adopt(sim, engine, request, found, hit, now_s)
        _add_chunk(sim, engine, request, min(tokens, engine.budget))
        engine.is_full = not _has_capacity(sim, engine)
        return not engine.is_full
    tree.lock(forest, near, -1, now_s)
    return False


def _refresh_waiting(sim: RadixSim, engine: RadixEngine) -> None:
    """Now and then the prefixes at the front of the queue count as used, the head's last."""
    engine.passes += 1
    if (engine.passes - 1) % REFRESH_PASSES:
        return
    index = engine.waiting.first
    for _ in range(min(engine.waiting.count, REFRESH_REQUESTS) - 1):
        index = sim.requests[index].behind
    while index != NONE:
        radix.look_up(sim, engine, sim.requests[index], sim.requests[index].length + 0)
        index = sim.requests[index].ahead


def _expected_tokens(sim: RadixSim, engine: RadixEngine) -> float:
    """What the running requests are expected to add."""
    total, ratio, index = 0.0, 1.0 if sim.fleet[0].ignore_eos else engine.ratio, engine.running.first
    while index != NONE:
        request = sim.requests[index]
        total += min(_allowed(sim, engine, request) - request.outputs, MOST_EXPECTED_TOKENS) * ratio
        index = request.behind
    return total


def _choose_prefill(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    engine.is_full = engine.is_full and engine.running.count > 0
    places = engine.max_seqs - engine.running.count
    if engine.chunked == NONE:
        if engine.is_full or not engine.waiting.count:
            return
        if places <= 0:
            engine.is_full = True
            return
    if engine.waiting.count:
        _refresh_waiting(sim, engine)
    engine.budget, engine.total_offset, engine.current_offset = (
        engine.step_tokens,
        _expected_tokens(sim, engine),
        0,
    )
    if engine.chunked != NONE:
        request = sim.requests[engine.chunked]
        tokens = min(engine.budget, int(radix.available_tokens(sim, engine) - engine.total_offset))
        if tokens <= 0:
            return
        _add_chunk(sim, engine, request, min(tokens, request.length - request.computed))
    index = engine.waiting.first
    while index != NONE and (engine.budget > 0 or not _has_capacity(sim, engine)):
        request = sim.requests[index]
        index = request.behind
        engine.is_full = engine.is_full or engine.admitted.count >= places
        if engine.is_full or (request.fetched_s <= now_s and not _admit(sim, engine, request, now_s)):
            break

    tokens = engine.batch.prefill_tokens + engine.batch.decodes
    radix.make_room(sim, engine, tokens, now_s)
    engine.own_tokens += tokens
    # An empty batch is replaced by the new one, and its flag with it.
    engine.is_full = engine.is_full and engine.running.count > 0
    while engine.admitted.count:
        request = sim.requests[engine.admitted.first]
        remove(sim.requests, engine.admitted, request)
        if request.index != engine.chunked:
            append(sim.requests, engine.running, request)


def _pull(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> float:
    """SGLang sends each chunk while it computes the next, so much of the transfer has happened already."""
    origin, last_lane = sim.requests[request.origin], sim.lanes[engine.first_lane + sim.fleet[0].lanes - 1]
    link_bytes = radix.sizes(sim, engine, request.prompt + 0)[1]
    earlier_s = (origin.finish_s - origin.admitted_s) * (
        1 - origin.last_chunk / (origin.prompt - origin.cached_tokens)
    )
    earlier_s = min(
        earlier_s, link_bytes * (1 - origin.last_chunk / origin.prompt) / engine.network_bytes_per_s
    )
    link_bytes += last_lane.link_bytes * last_lane.recurrent
    return max(now_s, transfer.pull(sim, engine, request, link_bytes, now_s - earlier_s))


def _receive(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """On a decode engine, which has no tree. A request takes room for its prompt and waits for the transfer, and
    then gives the prefill's token. One that was retracted comes back from host memory, and goes first."""
    while engine.waiting.count:
        request, active = sim.requests[engine.waiting.first], engine.running.count + engine.loading.count
        tokens = max(request.length - 1, request.prompt + 0)
        engine.is_full = active > 0 and tokens + RESERVED_DECODE_TOKENS * (active + 1) > radix.free_tokens(
            sim, engine
        )
        if engine.is_full:
            break
        remove(sim.requests, engine.waiting, request)
        append(sim.requests, engine.loading, request)
        request.node, request.computed = engine.index + 1, tokens
        engine.own_tokens += tokens
        if not request.preemptions:
            request.admitted_s, request.fetched_s = now_s, _pull(sim, engine, request, now_s)
    index = engine.loading.first
    while index != NONE and engine.running.count < engine.max_seqs:
        request = sim.requests[index]
        index = request.behind
        if request.fetched_s <= now_s:
            remove(sim.requests, engine.loading, request)
            append(sim.requests, engine.running, request)
            if not request.outputs:
                request.length, request.outputs = request.length + 1, 1
                _take_tokens(sim, engine, request, now_s)


def _step_room(engine: RadixEngine) -> int:
    """The tokens that must be free for each request to decode. Drafts get room for two steps."""
    return 2 * (engine.drafts + 1) if engine.drafts else 1


def _retract(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """Send requests to the queue's back until the rest can decode: those with the fewest outputs and, of equals,
    the longest prompt. The batch keeps that order."""
    order, count = sim.memory.order, _list(sim, engine.running, 0)
    for by_outputs in range(2):
        for place in range(count):
            request = sim.requests[order[place]]
            request.rank = (-request.outputs if by_outputs else request.prompt + 0) * count + place
        _sort(sim, count)
    for place in range(count):
        remove(sim.requests, engine.running, sim.requests[order[place]])
    while True:
        count -= 1
        request = sim.requests[order[count]]
        radix.release(sim, engine, request, now_s)
        radix.make_room(sim, engine, count * RETRACT_STEPS, now_s)
        request.length = request.prompt + request.outputs
        request.preemptions += 1
        insert(
            sim.requests, engine.waiting, request, NONE if request.origin == NONE else engine.waiting.first
        )
        if radix.make_room(sim, engine, count * _step_room(engine), now_s):
            break
    outputs = allowed = 0
    for place in range(count):
        request = sim.requests[order[place]]
        append(sim.requests, engine.running, request)
        outputs, allowed = outputs + request.outputs, allowed + _allowed(sim, engine, request)
    engine.ratio, engine.is_full = min(1.0, (outputs + RETRACT_STEPS * count) / (allowed + 1)), False


def _is_ending(sim: RadixSim, engine: RadixEngine, request: RadixRequest) -> bool:
    """Whether its step under way gives the last token that it is allowed. One that will stop by itself runs on."""
    return request.length >= request.final and request.outputs + 1 >= _allowed(sim, engine, request)


def _decay_ratio(engine: RadixEngine, steps: int) -> None:
    least = engine.first_ratio * LAST_RATIO_FACTOR
    for _ in range(steps):
        engine.ratio = max(engine.ratio - (engine.first_ratio - least) / RATIO_STEPS, least)
        if engine.ratio == least:
            break


def _choose_decode(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    count, index = 0, engine.running.first
    while index != NONE:
        count += not _is_ending(sim, engine, sim.requests[index])
        index = sim.requests[index].behind
    if not count:
        return
    if radix.make_room(sim, engine, count * _step_room(engine), now_s):
        _decay_ratio(engine, 1)
    elif count < engine.running.count:
        return  # Those that are ending will make room.
    else:
        _retract(sim, engine, now_s)
    index = engine.running.first
    while index != NONE:
        request = sim.requests[index]
        if not _is_ending(sim, engine, request):
            if engine.drafts:
                batch.verify(sim, engine, request, engine.drafts, engine.drafts)
            else:
                batch.add(engine, request, 1)
            request.due |= engine.bit
            engine.own_tokens += request.last_chunk
        index = request.behind


def _take_tokens(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> None:
    """A request's prefill has ended, or its reply. A prefill engine keeps it until the decode pool has its KV."""
    length, request.length = request.length, request.prompt + request.outputs
    batch.deliver(sim, engine, request, now_s)
    has_ended, request.length = request.length == request.final, length
    end = min(request.computed, request.final) if has_ended else request.prefilled
    radix.checkpoint(sim, engine, request, end + 0, now_s)
    request.prefilled = 0
    if has_ended:
        if not engine.hands_over:
            radix.release(sim, engine, request, now_s)
        remove(sim.requests, engine.running, request)
        batch.leave(sim, engine, request, now_s)
        engine.is_full = False


def _handle_result(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """Take in the tokens of the step that has just ended, and of any quiet steps before it."""
    index, skipped = engine.running.first, engine.skipped_steps
    engine.own_tokens += skipped * engine.running.count
    engine.skipped_steps = 0
    _decay_ratio(engine, skipped)
    while index != NONE:
        request = sim.requests[index]
        index = request.behind
        request.computed += skipped
        request.length += skipped
        request.outputs += skipped
        if request.due & engine.bit:
            request.due -= engine.bit
            # Most results change nothing but this count.
            request.outputs = request.length - request.prompt - (request.last_chunk if request.due else 0)
            if request.prefilled or request.prompt + request.outputs == request.final:
                _take_tokens(sim, engine, request, now_s)


def _count_quiet_steps(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """After a step of decodes: how many more like it change nothing but the lengths and the ratio."""
    if engine.drafts or engine.chunked != NONE or (engine.waiting.count and not engine.is_full):
        return
    steps, engine.quiet_near = radix.free_tokens(sim, engine) // engine.running.count, 0
    index = engine.running.first
    while index != NONE:
        request = sim.requests[index]
        steps = min(steps, request.final - request.length)
        if request.computed < engine.clip_tokens:
            steps = min(steps, engine.clip_tokens - request.computed)
            engine.quiet_near += 1
        if steps <= 0 or request.prefilled or request.due != 1 + 2 * engine.overlap:
            return
        index = request.behind
    engine.quiet_steps, engine.quiet_until_s = steps, _next_fetch_s(sim, engine.loading, now_s)


def _next_fetch_s(sim: RadixSim, queue: Queue, now_s: float) -> float:
    wake_s, index = inf, queue.first
    while index != NONE:
        if sim.requests[index].fetched_s > now_s:
            wake_s = min(wake_s, sim.requests[index].fetched_s)
        index = sim.requests[index].behind
    return wake_s


def _ask_storage(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """For those that have joined the queue since the last turn, in their order."""
    index, first = engine.waiting.last, NONE
    while index != NONE and not sim.requests[index].seen:
        first, index = index, sim.requests[index].ahead + 0
    while first != NONE:
        radix.prefetch(sim, engine, sim.requests[first], now_s)
        first = sim.requests[first].behind + 0


class Sglang(NamedTuple):
    margin_tokens: int = SGLANG_MARGIN_TOKENS
    """A prompt must be this much shorter than the pool."""

    def turn(self, sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
        if engine.overlap:
            engine.bit = 3 - engine.bit
        _handle_result(sim, engine, now_s)
        radix.settle_host(sim, engine, now_s)
        if engine.chunked != NONE and engine.prefilling:
            chunked = sim.requests[engine.chunked]
            radix.checkpoint(sim, engine, chunked, chunked.computed + 0, now_s)
            engine.is_full = False
        if engine.first_storage < engine.depths:
            _ask_storage(sim, engine, now_s)
        batch.clear(engine.batch)
        only_decodes = engine.index >= sim.fleet[0].front_engines
        if engine.prefilling or not engine.running.count:
            engine.recv_step = engine.step
        if only_decodes:
            _receive(sim, engine, now_s)
        elif engine.chunked != NONE or not (engine.step - engine.recv_step) % engine.recv_steps:
            _choose_prefill(sim, engine, now_s)
        engine.prefilling = engine.batch.prefills + engine.batch.decodes > 0
        had_running = engine.running.count > 0
        if had_running and not engine.prefilling:
            _choose_decode(sim, engine, now_s)
        radix.publish(sim, engine)

        under_way, engine.launched = (
            engine.overlap and engine.launched,
            engine.batch.prefills + engine.batch.decodes > 0,
        )
        if engine.launched:
            batch.launch(sim, engine, now_s)
            if not engine.prefilling:
                _count_quiet_steps(sim, engine, now_s)
        elif under_way or had_running or (only_decodes and engine.waiting.count and not engine.is_full):
            engine.wake_s = max(engine.busy_until_s, now_s)
        else:
            engine.wake_s = _next_fetch_s(sim, engine.loading if only_decodes else engine.waiting, now_s)
            if not engine.waiting.count:
                engine.ratio = engine.first_ratio

    def unpin(self, sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> None:
        radix.release(sim, engine, request, now_s)
        radix.publish(sim, engine)
        engine.is_full = False

    def fits(self, sim: RadixSim, engine: RadixEngine, request: RadixRequest) -> bool:
        return (
            max(request.prompt + self.margin_tokens, request.final + 2 + _step_room(engine))
            <= engine.capacity_tokens
        )

    def cached(
        self, sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float
    ) -> tuple[int, int]:
        return radix.cached(sim, engine, request, now_s)


def start(setup: Setup) -> tuple[Sglang, Radix]:
    engines, pools = columns(setup.sim.engines), setup.deployment.pools
    ratios = [FIRST_RATIO * (DP_RATIO_FACTOR if pool.ranks > 1 else 1) for pool in pools]
    engines["ratio"] = engines["first_ratio"] = np.repeat(
        ratios, [pool.replicas * pool.ranks for pool in pools]
    )
    engines["recv_steps"] = setup.deployment.scheduler_recv_interval
    return Sglang(), radix.memory_of(setup)
