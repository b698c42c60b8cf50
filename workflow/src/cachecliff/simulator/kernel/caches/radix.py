"""SGLang's KV cache: a radix tree over a pool of tokens, and HiCache's host pool and storage below it.

The host pool is in the tree. Storage holds pages by their hash, and a prefetch brings them as far as host memory.
"""

from typing import NamedTuple

import numpy as np

from cachecliff.serving.engines import SGLANG_STATE_RATIO, SGLANG_STORAGE_PAGE_TOKENS
from cachecliff.simulator.kernel import transfer
from cachecliff.simulator.kernel.caches import tree
from cachecliff.simulator.kernel.caches.blocks import (
    SlotTable,
    create,
    discard,
    enlist,
    find,
    table_of,
    unlist,
)
from cachecliff.simulator.kernel.caches.tree import Forest, Node
from cachecliff.simulator.kernel.names import name_of
from cachecliff.simulator.kernel.state import NONE, Engine, Queue, Request, Setup, Sim, Small, Values, columns

LEAST_LOAD_TOKENS, LEAST_PREFETCH_TOKENS = 10, 256
PREFETCH_TIMEOUT_S, PREFETCH_TIMEOUT_S_PER_TOKEN = 1.0, 0.25 / 1024
STATES_PER_RUNNING = 3
"""The recurrent states that a running request keeps from the tree."""


class RadixRequest(Request):
    fetched_s: float
    """When its prefetch from storage ends, or its transfer from the prefill pool."""
    rank: int
    """What it is being sorted by."""
    freed_tokens: Small
    """In a projection of memory, what its end frees."""
    node: Small
    """The node that it has locked, or 0 if it holds nothing. Its tokens past that node are its own."""
    outputs: Small
    """Those whose step's result has been handled."""
    due: Small
    """A bit for each step under way that gives it a token."""
    prefilled: Small
    """The tokens that enter the tree with its next result."""
    stored_blocks: Small
    prefetch_start: Small
    prefetch_end: Small
    prefetch_depth: Small
    seen: bool
    """Storage has been asked for its prefix."""


class RadixEngine(Engine):
    capacity_tokens: int
    host_tokens: int
    first_storage: int
    """The depth of the first tier that is not its host pool."""
    first_copy: int = NONE
    last_copy: int
    """The ends of the queue of nodes for host memory, which is served before the next step is chosen."""
    own_tokens: int
    """Those that requests hold outside the tree."""
    state_slots: int
    """Of a model with recurrent layers: how many prefixes can keep the state that a hit needs."""
    states: int
    """How many it has saved."""

    chunked: int = NONE
    """The request whose prefill is part-way through."""
    is_full: bool
    """Nobody is tried until a request leaves the batch."""
    budget: int
    total_offset: float
    current_offset: int
    """While a prefill step is chosen: its tokens left, and the memory promised in the end and at once."""
    admitted: Queue
    """The requests of that step."""
    ratio: float
    first_ratio: float
    """The share of its allowed outputs that a running request is expected to use, now and when idle."""
    passes: int
    """Over the queue."""
    bit: int = 1
    """Of `due`, for the step being chosen."""
    recv_steps: int
    recv_step: int
    """While it only decodes it takes new requests every `recv_steps`, counted from this one."""
    prefilling: bool
    launched: bool
    """Whether the last turn launched a prefill step, and any step."""


class Radix(NamedTuple):
    forest: Forest
    """Tree `e` is engine `e`'s."""
    storage: SlotTable
    order: Values[int]
    """Room to sort an engine's requests."""


RadixSim = Sim[RadixRequest, RadixEngine, Radix]


def memory_of(setup: Setup) -> Radix:
    """Also sets each engine's capacities."""
    sim, deployment, engines = setup.sim, setup.deployment, columns(setup.sim.engines)
    server, layout = deployment.server, setup.layouts[0]
    block, tiers = layout.block_tokens, deployment.tiers
    recurrent = bool(server and server.model.recurrent)
    page = block if recurrent or deployment.block_tokens else server.storage.block_tokens if server else 1
    lanes, kept = columns(sim.lanes)[engines["first_lane"]], 1 / (1 + SGLANG_STATE_RATIO * recurrent)
    hbm_bytes = columns(sim.caches)["capacity"][: len(engines)]
    engines["capacity_tokens"] = np.minimum(hbm_bytes // lanes["hbm_bytes"], (1 << 40) // block) * block
    has_host = bool(tiers) and tiers[0].kind != "storage" and not tiers[0].shared
    host_bytes = layout.depths[1].capacity_bytes * (engines["depths"] > 1) if has_host else 0
    if len(tiers) > has_host and not deployment.block_tokens:
        page = max(page, SGLANG_STORAGE_PAGE_TOKENS)
    engines["first_storage"] = 1 + has_host
    engines["host_tokens"] = np.minimum(host_bytes * kept / lanes["tier_bytes"] * block, 1 << 40)
    if recurrent:
        state_bytes = columns(sim.lanes)["hbm_bytes"][engines["first_lane"] + len(layout.lanes) - 1]
        engines["state_slots"] = (hbm_bytes + host_bytes * kept) * SGLANG_STATE_RATIO // state_bytes + 1

    finals = columns(sim.requests)["final"].astype(np.int64)
    room = int(np.sum(engines["capacity_tokens"] + engines["host_tokens"])) // page
    nodes = min(room, 4 * int(np.sum(finals // engines["step_tokens"][0] + 8)))
    blocks, stored = int(np.sum(finals // block)), 0
    for depth in layout.depths[1 + has_host :]:
        each = depth.capacity_bytes // layout.lanes[0].tier_bytes
        stored += min(blocks, each if depth.shared else each * len(engines))
    order = np.zeros(min(int(engines["max_seqs"].max()), len(finals)) + 2, np.int64)
    return Radix(tree.forest_of(len(engines), page, nodes), table_of(sim.caches, stored), order)


def free_tokens(sim: RadixSim, engine: RadixEngine) -> int:
    return engine.capacity_tokens - engine.own_tokens - sim.memory.forest.trees[engine.index].device_tokens


def available_tokens(sim: RadixSim, engine: RadixEngine) -> int:
    """Free, or in the tree and not locked."""
    return engine.capacity_tokens - engine.own_tokens - sim.memory.forest.trees[engine.index].locked_tokens


def publish(sim: RadixSim, engine: RadixEngine) -> None:
    """Tell the samples and the routers how full the caches are."""
    held, lane, block = (
        sim.memory.forest.trees[engine.index],
        sim.lanes[engine.first_lane],
        sim.fleet[0].block_tokens,
    )
    hbm, size = sim.caches[engine.index], lane.hbm_bytes / block
    hbm.idle = int((held.device_tokens - held.locked_tokens) * size)
    hbm.empty = hbm.capacity - int((held.device_tokens + engine.own_tokens) * size)
    if engine.host_tokens:
        host = sim.caches[transfer.cache_of(sim, engine, 1)]
        host.empty = host.capacity - int(held.host_tokens * lane.tier_bytes / block)


def sizes(sim: RadixSim, engine: RadixEngine, tokens: int) -> tuple[int, int]:
    """The bytes of this many tokens in a tier, and on each GPU's link."""
    lane, block = sim.lanes[engine.first_lane], sim.fleet[0].block_tokens
    return tokens * lane.tier_bytes // block, tokens * lane.link_bytes // block


def _copy_to_host(sim: RadixSim, engine: RadixEngine, node: Node, now_s: float) -> bool:
    """Only host copies of what has left HBM can make room."""
    forest, tokens = sim.memory.forest, node.end - node.start
    held = forest.trees[engine.index]
    while held.host_tokens + tokens > engine.host_tokens:
        if not held.oldest_host:
            return False
        tree.evict(forest, held.oldest_host)
    held.host_tokens += tokens
    tier_bytes, link_bytes = sizes(sim, engine, tokens)
    node.on_host, node.ready_s = True, transfer.store(sim, engine, 1, tier_bytes, link_bytes, now_s, now_s)
    return True


def make_room(sim: RadixSim, engine: RadixEngine, tokens: int, now_s: float) -> bool:
    """Evict until this many tokens are free. With write-back, a node goes to host memory as it leaves."""
    forest = sim.memory.forest
    while free_tokens(sim, engine) < tokens:
        at = forest.trees[engine.index].oldest_device
        if not at:
            return False
        node = forest.nodes[at]
        if engine.host_tokens and sim.fleet[0].demoting and not node.on_host:
            _copy_to_host(sim, engine, node, now_s)
        engine.fence_s = max(engine.fence_s, node.ready_s)
        tree.evict(forest, at)
    return True


def _usable(sim: RadixSim, engine: RadixEngine, at: int, now_s: float) -> int:
    """The last node on the path at which a hit can end: it has not expired, and it has its recurrent state."""
    nodes, slots = sim.memory.forest.nodes, engine.state_slots - STATES_PER_RUNNING * engine.running.count
    while nodes[at].parent:
        node = nodes[at]
        has_state = not engine.state_slots or (node.state > 0 and engine.states - node.state < max(slots, 1))
        if has_state and (node.locks or now_s - node.used_s <= sim.fleet[0].ttl_s):
            break
        at = node.parent
    return at


def on_device(sim: RadixSim, at: int) -> int:
    """The last node of the path that is in HBM."""
    while not sim.memory.forest.nodes[at].on_device:
        at = sim.memory.forest.nodes[at].parent
    return at


def look_up(sim: RadixSim, engine: RadixEngine, request: RadixRequest, limit: int) -> int:
    """The node at which the request's first `limit` tokens leave the tree. It counts as a use."""
    forest = sim.memory.forest
    at, agreed = tree.match(sim, forest, engine.index, request, limit)
    at = tree.split(sim, forest, at, agreed)
    tree.touch(forest, on_device(sim, at))
    tree.touch(forest, at)
    return at


def hit_of(sim: RadixSim, engine: RadixEngine, found: int, now_s: float) -> int:
    """The node at which a hit ends, of those up to the one that `look_up` found."""
    nodes, at = sim.memory.forest.nodes, _usable(sim, engine, found, now_s)
    near = on_device(sim, at)
    return at if nodes[at].end - nodes[near].end >= LEAST_LOAD_TOKENS else _usable(sim, engine, near, now_s)


def _stored_end(
    sim: RadixSim, engine: RadixEngine, request: RadixRequest, start: int, now_s: float
) -> tuple[int, int]:
    """How far storage continues the request from `start`, and the deepest tier that it takes."""
    fleet, deepest = sim.fleet[0], 0
    block = start // fleet.block_tokens
    while (block + 1) * fleet.block_tokens < request.length and engine.first_storage < engine.depths:
        key, depth = name_of(fleet, sim.ids, request, block), engine.first_storage
        while depth < engine.depths and not find(
            sim.memory.storage, transfer.cache_of(sim, engine, depth), key, now_s
        ):
            depth += 1
        if depth == engine.depths:
            break
        block, deepest = block + 1, max(deepest, depth)
    end = block * fleet.block_tokens
    return (end if end - start >= LEAST_PREFETCH_TOKENS else start), deepest


def cached(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> tuple[int, int]:
    forest = sim.memory.forest
    at, agreed = tree.match(sim, forest, engine.index, request, request.length - 1)
    if engine.state_slots and agreed < forest.nodes[at].end:
        at = forest.nodes[at].parent
    at = _usable(sim, engine, at, now_s)
    near, hit = min(forest.nodes[on_device(sim, at)].end, agreed), min(forest.nodes[at].end, agreed)
    return near, _stored_end(sim, engine, request, hit, now_s)[0]


def prefetch(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> None:
    """Start to read what storage has past the tree. At the timeout the request goes on with what has come."""
    start = sim.memory.forest.nodes[
        hit_of(sim, engine, look_up(sim, engine, request, request.length - 1), now_s)
    ].end
    end, depth = _stored_end(sim, engine, request, start, now_s)
    request.seen, request.fetched_s = True, now_s
    if end > start:
        tier, block = sim.depths[depth], sim.fleet[0].block_tokens
        free_s = max(sim.caches[transfer.cache_of(sim, engine, depth)].busy_until_s, engine.reading_s, now_s)
        last_s = now_s + PREFETCH_TIMEOUT_S + PREFETCH_TIMEOUT_S_PER_TOKEN * (request.length - start)
        rate = min(tier.bytes_per_s, tier.engine_bytes_per_s)
        in_time = (last_s - free_s - tier.delay_s) * rate / sim.lanes[engine.first_lane].tier_bytes
        if in_time * block < end - start:
            end, request.fetched_s = start + max(int(in_time), 0) * block, last_s
        done_s = transfer.load(sim, engine, depth, sizes(sim, engine, end - start)[0], 0, now_s, now_s)
        request.fetched_s = min(max(request.fetched_s, done_s), last_s)
    request.prefetch_start, request.prefetch_end, request.prefetch_depth = start, end, depth


def _save_state(engine: RadixEngine, node: Node) -> None:
    engine.states += not node.state
    node.state = engine.states


def adopt(
    sim: RadixSim, engine: RadixEngine, request: RadixRequest, found: int, at: int, now_s: float
) -> None:
    """Give the request its hit, which ends in node `at` or where its prefetch does. The caller has locked HBM's part.

    The step that admits it waits for the load layer by layer, so it ends no sooner than the load.
    """
    forest, nodes = sim.memory.forest, sim.memory.forest.nodes
    near, end = on_device(sim, at), max(nodes[at].end, request.prefetch_end + 0)
    gpu, host, ready_s = nodes[near].end, nodes[at].end - nodes[near].end, now_s
    loaded = at
    while loaded != near:
        node = nodes[loaded]
        tree.to_device(forest, loaded)
        loaded, ready_s = node.parent, max(ready_s, node.ready_s)
    tree.lock(forest, at, 1, now_s)
    tree.lock(forest, near, -1, now_s)
    if host and sim.fleet[0].demoting:
        _queue_copy(sim, engine, at, now_s)
    if engine.state_slots:
        # A request that passes a branch saves the state there for the next.
        _save_state(engine, nodes[at])
        _save_state(engine, nodes[found])
    request.node, request.computed = at, end
    request.stored_blocks = nodes[at].end // sim.fleet[0].block_tokens
    engine.own_tokens += end - nodes[at].end
    if end > gpu:
        make_room(sim, engine, 0, now_s)
        tier_bytes, link_bytes = sizes(sim, engine, end - gpu)
        loaded_s = transfer.load(
            sim, engine, engine.first_storage - 1, tier_bytes, link_bytes, now_s, ready_s
        )
        engine.fence_s = max(engine.fence_s, loaded_s)
    if not request.preemptions:
        request.cached_tokens, request.admitted_s = end, now_s
        if request.counted:
            sim.depths[0].hit_tokens += gpu
            sim.depths[1 if host else 0].hit_tokens += host
            sim.depths[request.prefetch_depth].hit_tokens += end - gpu - host
    request.prefetch_start = request.prefetch_end = 0
    request.seen = False


def _queue_copy(sim: RadixSim, engine: RadixEngine, at: int, now_s: float) -> None:
    nodes = sim.memory.forest.nodes
    if nodes[at].next_copy or not nodes[at].parent:
        return
    tree.lock(sim.memory.forest, at, 1, now_s)
    if engine.first_copy == NONE:
        engine.first_copy = at
    else:
        nodes[engine.last_copy].next_copy = at
    nodes[at].next_copy, engine.last_copy = NONE, at


def settle_host(sim: RadixSim, engine: RadixEngine, now_s: float) -> None:
    """Copy the paths that have entered HBM to host memory, parents first, for as long as there is room.

    With write-back they give up their host copies instead, since those are the first that SGLang reclaims.
    """
    nodes = sim.memory.forest.nodes
    while engine.first_copy != NONE:
        at = top = engine.first_copy
        while sim.fleet[0].demoting and nodes[top].parent:
            sim.memory.forest.trees[engine.index].host_tokens -= nodes[top].on_host * (
                nodes[top].end - nodes[top].start
            )
            nodes[top].on_host, top = False, nodes[top].parent
        while not (sim.fleet[0].demoting or nodes[at].on_host):
            top = at
            while not nodes[nodes[top].parent].on_host:
                top = nodes[top].parent
            if not _copy_to_host(sim, engine, nodes[top], now_s):
                break
        engine.first_copy, nodes[at].next_copy = nodes[at].next_copy, 0
        tree.lock(sim.memory.forest, at, -1, now_s)


def _store(sim: RadixSim, engine: RadixEngine, request: RadixRequest, end: int, now_s: float) -> None:
    """Write the request's new pages to storage, and refresh those that it read there.

    Storage knows no prefixes and hears nothing of a hit in the tree. So it evicts a conversation's head first,
    and the pages after that are then of no use.
    """
    fleet, table, size = sim.fleet[0], sim.memory.storage, sim.lanes[engine.first_lane].tier_bytes
    first, blocks = request.stored_blocks + 0, end // fleet.block_tokens
    request.stored_blocks = blocks
    for depth in range(engine.first_storage, engine.depths):
        cache, written = transfer.cache_of(sim, engine, depth), 0
        room = sim.caches[cache]
        for block in range(first, blocks):
            key = name_of(fleet, sim.ids, request, block)
            at = find(table, cache, key, 0.0)
            if at:
                unlist(table, at)
            else:
                while room.empty < size and table.slots[cache].newer != cache:
                    discard(table, table.slots[cache].newer + 0)
                if room.empty < size or transfer.is_behind(sim, engine, depth, now_s):
                    break
                at, written = create(table, cache, key, 0, size), written + fleet.block_tokens
                room.empty -= size
            table.slots[at].used_s = now_s
            enlist(table, at, cache)
        tier_bytes, link_bytes = sizes(sim, engine, written)
        transfer.store(sim, engine, depth, tier_bytes, link_bytes, now_s, now_s)


def checkpoint(sim: RadixSim, engine: RadixEngine, request: RadixRequest, end: int, now_s: float) -> None:
    """Put the request's tokens up to `end` in the tree. Those that are there already are freed."""
    forest, before = sim.memory.forest, request.node + 0
    if not sim.fleet[0].caching or request.origin != NONE:
        return
    if forest.nodes[before].end < request.prompt < end:
        at = tree.insert(
            sim, forest, tree.insert(sim, forest, before, request, request.prompt + 0), request, end
        )
    else:
        at = tree.insert(sim, forest, before, request, end)
    tree.lock(forest, at, 1, now_s)
    tree.lock(forest, before, -1, now_s)
    request.node = at
    engine.own_tokens -= forest.nodes[at].end - forest.nodes[before].end
    if engine.state_slots:
        _save_state(engine, forest.nodes[at])
    if engine.host_tokens:
        _queue_copy(sim, engine, at, now_s)
    if engine.first_storage < engine.depths:
        _store(sim, engine, request, end, now_s)


def release(sim: RadixSim, engine: RadixEngine, request: RadixRequest, now_s: float) -> None:
    """Unlock the request's prefix, and free its own tokens."""
    forest = sim.memory.forest
    engine.own_tokens -= request.computed - forest.nodes[request.node].end
    tree.lock(forest, request.node + 0, -1, now_s)
    request.node = request.computed = request.due = request.prefilled = request.stored_blocks = 0
