"""Set up the arrays of one simulation, and run it."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from cachecliff.serving.transfers import copy_s_per_byte
from cachecliff.simulator.kernel import loop, state
from cachecliff.simulator.kernel.batch import NEXT_OPENER, STEP_COLUMNS
from cachecliff.simulator.kernel.routers import Router, router_of
from cachecliff.simulator.kernel.samples import SAMPLE_COLUMNS
from cachecliff.simulator.kernel.schedulers import SCHEDULERS
from cachecliff.simulator.kernel.state import AnySim, Setup, Sim, records
from cachecliff.simulator.layout import Layout, layouts_of
from cachecliff.simulator.result import Run, run_of
from cachecliff.simulator.spec import Deployment, Pool
from cachecliff.simulator.workload import Floats, Workload
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockIds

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


def _requests(kind: type[state.Request], workload: Workload, fleet: state.Fleet) -> tuple[Any, BlockIds]:
    trace, rows = workload.trace, workload.rows
    ids, first_ids, named_tokens = _named_blocks(trace)
    prompts = np.maximum(workload.prompt_tokens, 1)
    finals, index = prompts + workload.output_tokens, np.arange(workload.requests)
    names = (int(workload.copies.max()) + 1) * trace.block_count * fleet.split
    values = {
        "prompt": prompts,
        "length": prompts,
        "final": finals,
        "max_tokens": workload.max_tokens,
        "first_id": first_ids[rows],
        "id_shift": workload.copies * trace.block_count,
        "common_blocks": workload.common_blocks[rows],
        "named_tokens": named_tokens[rows],
        "first_private": names + offsets_of(finals // fleet.block_tokens + 1)[:-1],
        "next_turn": workload.next_turns,
        "think_s": workload.think_s,
        "further": workload.demand.further[rows],
        "counted": index >= workload.warmup,
    }
    requests = records(kind, workload.requests + fleet.twins)
    for name, value in values.items():
        requests.reshape(-1, workload.requests)[name] = value
    requests["index"] = np.arange(len(requests))
    if fleet.twins:
        prefills, decodes = requests.reshape(2, -1)
        prefills["final"], prefills["max_tokens"], decodes["origin"] = prompts + 1, 1, index
    return requests, np.require(ids, None, ["C", "W"])


def _pool(kind: type[state.Engine], deployment: Deployment, pool: Pool, layout: Layout) -> tuple[Any, Floats]:
    """A pool's engines, and the times that they look up."""
    step, speculation, server = pool.step_time, pool.speculation, pool.server
    # Given step times are the whole of a step's time.
    copy_s = copy_s_per_byte(server) if server and not deployment.step_time else (0.0, 0.0)
    engines = records(
        kind,
        pool.replicas * pool.ranks,
        step_tokens=pool.max_num_batched_tokens,
        max_seqs=pool.max_num_seqs,
        overlap=deployment.scheduling == "async",
        depths=len(layout.depths),
        clip_tokens=step.clip_tokens,
        request_delay_s=step.request_delay_s,
        token_delay_s=step.prompt_token_delay_s,
        link_bytes_per_s=layout.link_bytes_per_s,
        store_s_per_byte=copy_s[0],
        load_s_per_byte=copy_s[1],
        hands_over=pool.role == "prefill",
        gpus=server.tp if server else 1,
        network_bytes_per_s=layout.network_bytes_per_s,
        network_delay_s=layout.network_delay_s,
    )
    # SGLang's limit on a step's tokens does not bind its decodes.
    decodes = pool.max_num_seqs * (1 + deployment.draft_tokens) * (deployment.engine == "sglang")
    most_tokens = max(pool.max_num_batched_tokens, decodes)
    if not speculation:
        return engines, np.concatenate((step.per_sum, step.table(most_tokens)))
    step = speculation.with_drafting(step)
    times_s = np.concatenate((step.per_sum, step.table(most_tokens)))
    engines["drafts"], engines["acceptance"] = speculation.drafts, speculation.acceptance
    engines["lookahead_tokens"], engines["draft_slots"] = speculation.lookahead_tokens, speculation.slots
    engines["first_draft_time"] = len(times_s)
    return engines, np.concatenate((times_s, speculation.later_passes_s(pool.max_num_seqs)))


def _engines(
    kind: type[state.Engine], deployment: Deployment, layouts: tuple[Layout, ...]
) -> tuple[Any, Floats]:
    pools, times_s = [], np.zeros(0)
    for place, (pool, layout) in enumerate(zip(deployment.pools, layouts, strict=True)):
        engines, own_s = _pool(kind, deployment, pool, layout)
        engines["first_lane"], engines["first_time"] = place * len(layout.lanes), len(times_s)
        engines["first_draft_time"] += len(times_s)
        pools.append(engines)
        times_s = np.concatenate((times_s, own_s))
    engines = np.concatenate(pools, dtype=pools[0].dtype)
    engines["index"] = np.arange(len(engines))
    return engines, times_s


def _columns(items: Any, *names: str) -> dict[str, list[Any]]:
    return {name: [getattr(item, name) for item in items] for name in names}


def _caches(deployment: Deployment, layouts: tuple[Layout, ...]) -> tuple[Any, Any]:
    """Every engine's HBM, and then the tiers, which belong to the first pool. Also gives the depths."""
    engines = [pool.replicas * pool.ranks for pool in deployment.pools]
    depths = layouts[0].depths
    counts = [1 if tier.shared else engines[0] for tier in depths[1:]]
    sizes = [one.usable_bytes for one in (*(layout.depths[0] for layout in layouts), *depths[1:])]
    capacity = np.repeat(sizes, engines + counts)
    ttl_s = deployment.ttl_s or math.inf
    return records(state.Cache, len(capacity), capacity=capacity, empty=capacity, ttl_s=ttl_s), records(
        state.Depth,
        len(depths),
        first_cache=offsets_of(np.array([sum(engines), *counts]))[:-1],
        stride=[not depth.shared or engines[0] == 1 for depth in depths],
        native=[deployment.engine == "vllm" and not depth.lmcache for depth in depths],
        promotes=[not depth.lmcache for depth in depths],
        **_columns(
            depths, "bytes_per_s", "write_bytes_per_s", "engine_bytes_per_s", "delay_s", "freed_bytes"
        ),
    )


def _arrivals(workload: Workload, requests: int) -> Any:
    """Times in order are a heap already. An open load has one arrival in it, which then adds the next."""
    first_s = workload.starts_s if workload.clients else workload.starts_s[:1]
    arrivals = records(state.Event, requests + 3)
    arrivals["subject"][0] = len(first_s)
    arrivals["subject"][1 : len(first_s) + 1] = NEXT_OPENER
    arrivals["time_s"][1 : len(first_s) + 1] = first_s
    return arrivals


def prepare(
    deployment: Deployment, workload: Workload, layouts: tuple[Layout, ...], **bounds: float
) -> tuple[AnySim, loop.Traffic, Router]:
    """The first arguments of `loop.advance`. The `bounds` are those of `simulate`."""
    rules, first, counted = SCHEDULERS[deployment.engine], deployment.pools[0], workload.counted
    log_block_tokens, block_tokens = workload.trace.block_tokens, layouts[0].block_tokens
    fleet = records(
        state.Fleet,
        1,
        block_tokens=block_tokens,
        log_block_tokens=log_block_tokens,
        split=math.ceil(log_block_tokens / block_tokens),
        lanes=len(layouts[0].lanes),
        caching=deployment.prefix_caching,
        demoting=deployment.placement == "add",
        ttl_s=deployment.ttl_s or math.inf,
        context_tokens=deployment.context_tokens,
        ignore_eos=workload.ignore_eos,
        closed=bool(workload.clients),
        front_engines=first.replicas * first.ranks,
        twins=workload.requests * (len(layouts) - 1),
        checkpoints=deployment.engine != "ideal",
        first_counted=counted.start if counted else 0,
        end_counted=counted.stop if counted else workload.requests,
        unfinished=len(counted) if counted else workload.requests + 1,
        sample_every=math.ceil(2 * len(layouts) * (counted.stop if counted else workload.requests) / SAMPLES),
        **bounds,
    )
    requests, ids = _requests(rules.request, workload, fleet[0])
    engines, times_s = _engines(rules.engine, deployment, layouts)
    caches, depths = _caches(deployment, layouts)
    lanes = [lane for layout in layouts for lane in layout.lanes]
    unstarted: Any = None
    sim: AnySim = Sim(
        fleet=fleet,
        requests=requests,
        engines=engines,
        lanes=records(state.Lane, len(lanes), **_columns(lanes, *asdict(lanes[0]))),
        depths=depths,
        caches=caches,
        ids=ids,
        times_s=times_s,
        arrivals=_arrivals(workload, len(requests)),
        notices=records(state.Event, 2 * len(requests) + 2),
        samples=np.zeros((2 * len(requests) // fleet[0].sample_every + 1) * (SAMPLE_COLUMNS + len(depths))),
        steps=np.zeros(0),
        scheduler=unstarted,
        memory=None,
    )
    setup = Setup(deployment, workload, layouts, sim)
    scheduler, memory = rules.start(setup)
    wakes = records(state.Event, 2 * len(requests) + len(engines) + 2)
    traffic = loop.Traffic(
        np.array(workload.openers, np.int64), np.array(workload.starts_s, np.float64), wakes
    )
    return sim._replace(scheduler=scheduler, memory=memory), traffic, router_of(setup)


def simulate(
    deployment: Deployment,
    workload: Workload,
    *,
    ttft_bound_s: float = math.inf,
    allowed_misses: int = 0,
    tpot_bound_s: float = math.inf,
    record_steps: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Stops early once more than `allowed_misses` requests have passed `ttft_bound_s` or found no room, or once
    the mean TPOT of a thousand or more has passed `tpot_bound_s`.

    Other threads run meanwhile. `progress` is told the requests that have arrived, and their total.
    """
    deployment = deployment.with_servers(lambda server: server.at(workload.typical_prompt_tokens))
    trace = workload.trace
    longest = int(np.max(workload.prompt_tokens + workload.output_tokens))
    layouts = layouts_of(deployment, trace.block_tokens if trace.block_count else None, longest)
    bounds = {"ttft_bound_s": ttft_bound_s, "allowed_misses": allowed_misses, "tpot_bound_s": tpot_bound_s}
    sim, traffic, router = prepare(deployment, workload, layouts, **bounds)
    fleet, status, steps = sim.fleet[0], loop.PAUSED, np.zeros(0)
    while status == loop.PAUSED:
        most_steps = int(fleet.step_count) + SLICE_STEPS
        if record_steps:
            if fleet.step_count * STEP_COLUMNS == len(steps):
                steps = np.concatenate((steps, np.zeros(len(steps) + 16_384 * STEP_COLUMNS)))
            most_steps = len(steps) // STEP_COLUMNS
        sim = sim._replace(steps=steps)
        status = loop.advance(sim, traffic, router, most_steps, SLICE_EVENTS)
        if progress:
            progress(int(min(fleet.arrived, fleet.end_counted)), int(fleet.end_counted))
    return run_of(deployment, workload, layouts, sim, status == loop.MISSED)
