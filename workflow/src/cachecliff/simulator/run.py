"""Set up the arrays of one simulation, and run it."""

import math
from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from cachecliff.errors import InputError
from cachecliff.simulator.kernel import clock, routing, state
from cachecliff.simulator.kernel.state import Memory, Records, Servers, Traffic
from cachecliff.simulator.layout import Layout, layout_of
from cachecliff.simulator.result import STEP_COLUMNS, Run, run_of
from cachecliff.simulator.spec import Deployment
from cachecliff.simulator.workload import Workload
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockIds

MAX_SLOTS = 400_000_000
SAMPLES = 2000
# Between slices Python can see Ctrl-C.
SLICE_STEPS, SLICE_EVENTS = 5_000_000, 200_000


def _named_blocks(trace: Trace) -> tuple[BlockIds, Ints, Ints]:
    """The ids, where each request's begin, and the tokens that they name. A logged reply follows its prompt."""
    counts = np.diff(trace.offsets)
    if trace.generated_offsets is None or trace.generated_blocks is None:
        return trace.blocks, trace.offsets[:-1], np.minimum(counts * trace.block_tokens, trace.prompt_tokens)
    full = np.minimum(trace.prompt_tokens // trace.block_tokens, counts)
    replies = np.diff(trace.generated_offsets)
    prompts = np.delete(trace.blocks, (trace.offsets[1:] - 1)[counts > full])
    ids = np.insert(prompts, np.repeat(np.cumsum(full), replies), trace.generated_blocks)
    return ids, offsets_of(full + replies)[:-1], (full + replies) * trace.block_tokens


def _requests(workload: Workload, block_tokens: int, split: int) -> tuple[Records, BlockIds]:
    trace, rows = workload.trace, workload.rows
    ids, first_ids, named_tokens = _named_blocks(trace)
    requests = np.zeros(workload.requests, state.REQUEST)
    prompts = np.maximum(workload.prompt_tokens, 1)
    requests["prompt"] = requests["length"] = prompts
    requests["final"] = prompts + workload.output_tokens
    requests["first_id"], requests["id_shift"] = first_ids[rows], workload.copies * trace.block_count
    requests["named_tokens"] = named_tokens[rows]
    requests["storable_tokens"] = np.maximum(named_tokens[rows], prompts)
    requests["next_turn"], requests["think_s"], requests["order"] = workload.next_turns, workload.think_s, -1
    requests["admitted_s"] = requests["first_token_s"] = requests["finish_s"] = np.nan
    requests["counted"][workload.warmup :] = True
    names = (int(workload.copies.max()) + 1) * trace.block_count * split
    requests["first_private"] = names + offsets_of(requests["final"] // block_tokens + 1)[:-1]
    return requests, ids


def _memory(fleet: Records, layout: Layout, engines: int, requests: Records, ids: BlockIds) -> Memory:
    """The arrays are as long as a run could need. The system backs only the part that it touches."""
    lanes = np.array([astuple(lane) for lane in layout.lanes], state.LANE)
    counts = np.array([1 if depth.shared else engines for depth in layout.depths])
    depths = np.zeros(len(counts), state.DEPTH)
    depths["first_cache"] = offsets_of(counts)[:-1]
    depths["stride"] = (counts == engines) | (np.arange(len(counts)) == 0)
    depths["bytes_per_s"] = [depth.bytes_per_s for depth in layout.depths]
    depths["delay_s"] = [depth.delay_s for depth in layout.depths]
    caches = np.zeros(counts.sum(), state.CACHE)
    caches["capacity"] = caches["empty"] = np.repeat(
        [depth.capacity_bytes for depth in layout.depths], counts
    )

    blocks = requests["final"] // layout.block_tokens + 1
    total, longest = int(blocks.sum()) * len(lanes), int(blocks.max()) * len(lanes)
    # Duplicates outlast their request only where preemption can make them, and a tier has none.
    in_hbm = layout.depths[0].capacity_bytes // int(lanes["hbm_bytes"].min())
    never_full = layout.depths[0].capacity_bytes >= total * int(lanes["hbm_bytes"].max())
    count = len(caches) + (total if never_full else engines * (in_hbm + longest))
    for depth, copies in zip(layout.depths[1:], counts[1:].tolist(), strict=True):
        count += min(
            total, copies * (depth.capacity_bytes // int(lanes["tier_bytes"].min()) + in_hbm + longest)
        )
    held = 1 + min(total, engines * 2 * int(fleet["max_seqs"][0]) * longest)
    if max(count, held) > MAX_SLOTS:
        raise InputError(
            f"the caches could come to {max(count, held):,} blocks, and at most {MAX_SLOTS:,} are simulated. "
            "Use a larger --block-size or fewer --requests."
        )
    slots = np.zeros(count, state.SLOT)
    slots["older"][: len(caches)] = slots["newer"][: len(caches)] = np.arange(len(caches))
    fleet["slot_count"], fleet["hold_count"] = len(caches), 1
    buckets = np.zeros(2 << min(count, total).bit_length(), np.int32)
    return Memory(
        fleet,
        lanes,
        depths,
        caches,
        slots,
        buckets,
        np.zeros(held, state.HOLD),
        np.require(ids, None, ["C", "W"]),
    )


def _traffic(workload: Workload, engines: int, depths: int) -> Traffic:
    openers, starts_s = workload.openers, workload.starts_s
    # Times in order are a heap already. An open load has one arrival in it, which then adds the next.
    first_s = starts_s if workload.clients else starts_s[:1]
    arrivals = np.zeros(workload.requests + 3, state.EVENT)
    arrivals["subject"][0] = len(first_s)
    arrivals["subject"][1 : len(first_s) + 1] = clock.NEXT_OPENER
    arrivals["time_s"][1 : len(first_s) + 1] = first_s
    wakes = np.zeros(workload.requests + engines + 2, state.EVENT)
    return Traffic(openers, starts_s, arrivals, wakes, np.zeros((SAMPLES + 1) * (4 + depths)))


def _routing(deployment: Deployment, workload: Workload, engines: int, requests: Records) -> int:
    if deployment.routing == "random":
        requests["engine"] = np.random.default_rng(0).integers(engines, size=len(requests))
    elif deployment.routing == "prefix-affinity":
        requests["engine"] = (workload.affinities(engines)[workload.rows] + workload.copies) % engines
    codes = {
        "round-robin": routing.ROUND_ROBIN,
        "least-load": routing.LEAST_LOAD,
        "kv-aware": routing.KV_AWARE,
    }
    return codes.get(deployment.routing, routing.GIVEN)


def prepare(
    deployment: Deployment, workload: Workload, layout: Layout, ttft_bound_s: float, allowed_misses: int
) -> tuple[Memory, Servers, Traffic]:
    pool = deployment.pools[-1]
    step = pool.step_time
    count, log_block_tokens = deployment.replicas * deployment.ranks, workload.trace.block_tokens
    split = math.ceil(log_block_tokens / layout.block_tokens)
    requests, ids = _requests(workload, layout.block_tokens, split)
    max_seqs = min(pool.max_num_seqs, len(requests))
    settings = {
        "block_tokens": layout.block_tokens,
        "log_block_tokens": log_block_tokens,
        "split": split,
        "caching": deployment.prefix_caching,
        "demoting": deployment.placement == "add",
        "budget": pool.max_num_batched_tokens,
        "max_seqs": max_seqs,
        "lookahead": deployment.scheduling == "async",
        "clip_tokens": step.clip_tokens,
        "context_tokens": deployment.context_tokens,
        "routing": _routing(deployment, workload, count, requests),
        "closed": bool(workload.clients),
        "allowed_misses": allowed_misses,
        "sample_every": math.ceil(2 * len(requests) / SAMPLES),
        "ttl_s": deployment.ttl_s or math.inf,
        "request_delay_s": step.request_delay_s,
        "token_delay_s": step.prompt_token_delay_s,
        "ttft_bound_s": ttft_bound_s,
        "missed_weight": routing.MISSED_WEIGHT,
        "loaded_weight": routing.LOADED_WEIGHT,
        "held_weight": routing.HELD_WEIGHT,
        "link_bytes_per_s": layout.link_bytes_per_s,
    }
    fleet, engines = np.zeros(1, state.FLEET), np.zeros(count, state.ENGINE)
    for name, value in settings.items():
        fleet[name] = value
    engines["index"], engines["wake_s"] = np.arange(count), math.inf
    engines["first_place"] = engines["index"] * max_seqs
    times = (np.array(one, np.float64) for one in (step.table(pool.max_num_batched_tokens), step.per_sum))
    running, no_steps = np.zeros(count * max_seqs, np.int32), np.zeros(0)
    servers = Servers(requests, engines, running, next(times), next(times), no_steps)
    return (
        _memory(fleet, layout, count, requests, ids),
        servers,
        _traffic(workload, count, len(layout.depths)),
    )


def simulate(
    deployment: Deployment,
    workload: Workload,
    *,
    ttft_bound_s: float = math.inf,
    allowed_misses: int = 0,
    record_steps: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Stops early once more than `allowed_misses` requests have passed `ttft_bound_s` or found no room.

    Other threads run meanwhile. `progress` is told the requests that have arrived, and their total.
    """
    trace = workload.trace
    layout = layout_of(deployment, trace.block_tokens if len(trace.blocks) else None)
    memory, servers, traffic = prepare(deployment, workload, layout, ttft_bound_s, allowed_misses)
    fleet, status = memory.fleet[0], clock.PAUSED
    while status == clock.PAUSED:
        most_steps = int(fleet["step_count"]) + SLICE_STEPS
        if record_steps:
            if fleet["step_count"] * STEP_COLUMNS == len(servers.steps):
                more = np.zeros(len(servers.steps) + 16_384 * STEP_COLUMNS)
                servers = servers._replace(steps=np.concatenate((servers.steps, more)))
            most_steps = len(servers.steps) // STEP_COLUMNS
        status = clock.advance(memory, servers, traffic, most_steps, SLICE_EVENTS)
        if progress:
            progress(int(fleet["arrived"]), workload.requests)
    return run_of(deployment, workload, layout, memory, servers, traffic, status == clock.MISSED)
