"""The sentences that go with a simulation: what was run, what changes its meaning, and what it assumes."""

import math

from cachecliff.report.servers import caveats_of
from cachecliff.serving.server import Server
from cachecliff.simulator import Run, starts_together
from cachecliff.simulator.layout import Depth, Layout
from cachecliff.traces import Trace
from cachecliff.units import show_bytes, show_number, show_seconds
from cachecliff.wording import counted, that_hold

BUSY_SHARE = 0.7
SHORT_SHARE = 0.1
HIDING_BLOCKS = 10
COARSE_TICK_S = 10


def headline(run: Run) -> str:
    if not run.served.any():
        return "No request was served."
    tpot = "" if math.isnan(run.tpot_s.mean) else f"the mean TPOT is {show_seconds(run.tpot_s.mean)}, "
    return (
        f"{'The servers are overloaded. ' * run.overloaded}TTFT is {show_seconds(run.ttft_s.p50)} at the median "
        f"and {show_seconds(run.ttft_s.p99)} at p99, {tpot}and {run.hit_rate:.1%} of prompt tokens hit."
    )


def tier_size(run: Run, depth: Depth) -> str:
    if depth.shared:
        return f"{show_bytes(depth.capacity_bytes)}, shared"
    return f"{show_bytes(depth.capacity_bytes * run.deployment.ranks)} a replica"


def setting(run: Run) -> str:
    deployment, workload = run.deployment, run.workload
    server = f" of {deployment.server.title}" if deployment.server else ""
    router = f", {deployment.routing} routing" if deployment.replicas * deployment.ranks > 1 else ""
    span_s = float(run.arrival_s[-1] - run.arrival_s[0])
    if workload.clients:
        load = f"from {counted(len(workload.starts_s), 'session' if workload.load.sessions else 'client')} at a time"
    elif span_s:
        scale = f" ({workload.load.rate_scale:g} times the rate given)" * (workload.load.rate_scale != 1)
        load = f"at {show_number((run.requests - 1) / span_s)} a second{scale}"
    else:
        load = "all at once"
    return (
        f"{counted(run.requests, 'request')} {load}, on {counted(deployment.replicas, 'replica')}{server}, with "
        f"vLLM's {deployment.scheduling} scheduler{router}."
    )


def _load_warnings(run: Run) -> dict[str, object]:
    workload, trace = run.workload, run.workload.trace
    available = len(workload.openers)
    copies = math.ceil(workload.clients * workload.load.repeat / available)
    return {
        "The backlog grows for as long as requests arrive, so these latencies depend on the length of the run. "
        "Add replicas, or let `cachecliff plan` find how many.": run.overloaded,
        "Every conversation in this log starts at the same moment, which is one burst and no steady load. Use "
        "--sessions N to run N of them at a time.": not workload.clients and starts_together(trace),
        f"The log has only {counted(available, 'conversation' if workload.load.sessions else 'request')}, so no more "
        f"ran at once. --repeat {copies} would play enough copies for {workload.clients:,}.": (
            workload.clients > available
        ),
        "The log has lengths alone, so no request hits. A server that finds shared prefixes would do better.": (
            not trace.block_count and not any("lengths alone" in note for note in trace.warnings)
        ),
    }


def log_warnings(trace: Trace, spread: bool) -> dict[str, object]:
    """The reader's own, but for that about a common start: each command says that where it matters, with a way out."""
    return {note: not note.endswith("start together.") for note in trace.warnings} | {
        f"The log's clock ticks only every {trace.tick_s:g} s, so requests with one time are spread over the tick. "
        "Real bursts within it would raise the p99.": spread and trace.tick_s >= COARSE_TICK_S
    }


def block_warnings(trace: Trace, server: Server | None, layout: Layout) -> dict[str, object]:
    short = int((trace.prompt_tokens <= layout.block_tokens).sum())
    return {
        f"This model's block is {layout.block_tokens:,} tokens, and a hit is a whole number of blocks. "
        f"{short:,} of {trace.requests:,} prompts are no longer than that, and never hit.": (
            server and server.storage.hit_tokens > 1 and short > SHORT_SHARE * trace.requests
        ),
        f"Window and recurrent layers resume only at a prompt's last whole block of {layout.block_tokens:,} tokens, "
        f"which this log's blocks of {trace.block_tokens:,} can hide. The real hit rate may be well above this.": (
            len(layout.lanes) > 1
            and trace.block_count
            and layout.block_tokens % trace.block_tokens
            and layout.block_tokens < HIDING_BLOCKS * trace.block_tokens
        ),
    }


def warnings(run: Run) -> tuple[str, ...]:
    deployment, layout, server = run.deployment, run.layout, run.deployment.server
    trace, workload = run.workload.trace, run.workload
    left_out = "They are left out of every figure."
    said = {
        f"Rejected: {run.rejected:,} of {run.requests:,} requests cannot fit in a replica's KV cache even alone. "
        f"{left_out} Use a higher --tp, an FP8 --kv-dtype or more --gpu-blocks.": run.rejected,
        f"Refused: {run.past_context:,} of {run.requests:,} requests pass the context of "
        f"{deployment.context_tokens:,} tokens. {left_out} If you extend the context, give --max-model-len.": (
            run.past_context
        ),
        **_load_warnings(run),
        **block_warnings(trace, server, layout),
        "The KV cache has no limit. Give one with --gpu-blocks, or with --model and --gpu.": (
            layout.gpu_cache_tokens is None
        ),
        f"The scheduler and the eviction are vLLM's. --engine {server and server.engine} sets only the size of "
        "what is stored.": server and server.engine != "vllm",
    }
    in_hbm = layout.depths[0].capacity_bytes / layout.lanes[0].hbm_bytes * layout.lanes[0].tier_bytes
    for depth, busy in list(zip(layout.depths, run.busy_shares, strict=True))[1:]:
        schedulers = deployment.replicas * deployment.ranks if depth.shared else 1
        said[
            f"The {depth.name} tier was busy {min(busy, 1):.0%} of the time, so loads queued behind stores. It needs "
            "more bandwidth."
        ] = busy > BUSY_SHARE
        said[
            f"The {depth.name} tier is smaller than the HBM above it ({show_bytes(in_hbm * schedulers)} of KV) and "
            "holds a copy of that, so it adds little. Make it larger, or use --placement add."
        ] = deployment.placement == "copy" and depth.capacity_bytes < in_hbm * schedulers
    said |= log_warnings(trace, spread=not workload.clients and workload.load.ties == "spread")
    return that_hold(said)


def assumptions(run: Run) -> tuple[str, ...]:
    deployment, workload, layout = run.deployment, run.workload, run.layout
    trace, server, size = workload.trace, deployment.server, layout.block_tokens
    pool = deployment.pools[-1]
    reused = bool(trace.block_count)
    timed = trace.think_s is not None or trace.durations_s is not None
    said = {
        f"A step has at most {pool.max_num_batched_tokens:,} tokens and {pool.max_num_seqs:,} "
        f"requests, and a block has {counted(size, 'token')}.": True,
        "Caches start empty.": not workload.warmup,
        f"The first {workload.warmup:,} requests warm the caches and are not counted.": workload.warmup,
        "The block is the log's, not the engine's smaller one, because the log cannot show where prompts part "
        "inside a block. --block-size sets another.": (
            server and reused and size == trace.block_tokens > server.storage.block_tokens
        ),
        "The log cannot show where prompts part inside one of its blocks, so hits may be a little too low.": (
            reused and size % trace.block_tokens
        ),
        "As in vLLM, window and recurrent layers are kept for reuse only at the end of a prompt and where "
        "requests have parted before.": len(layout.lanes) > 1,
        "Every layer has a window, and is counted as if it kept the whole context. More requests may fit.": (
            server and all(group.kind == "window" for group in server.model.attention)
        ),
        f"The log's clock ticks every {trace.tick_s:g} s. Requests with one time arrive evenly over the tick, "
        "unless you give --ties keep.": not workload.clients
        and workload.load.ties == "spread"
        and trace.tick_s,
        "A higher rate brings the same requests closer together. More users would also need more cache.": (
            workload.load.rate_scale > 1
        ),
        "A conversation sends one request at a time, its sub-agents' included, and then waits for the logged "
        "think time.": workload.load.sessions and timed,
        "The think time is the gap between a conversation's requests, which includes the logged server's own "
        "time.": workload.load.sessions and not timed and trace.times_s is not None,
        "The log has no times, so each conversation answers a reply at once.": (
            workload.load.sessions and trace.times_s is None and trace.sources
        ),
        "Throughput is the mean over the whole run, including the end, when few clients are left.": workload.clients,
        "Each data-parallel rank schedules on its own, with an equal part of its replica's tiers.": (
            deployment.ranks > 1
        ),
        "A request always loads what a tier holds, as vLLM does, even if computing it would be faster.": (
            deployment.tiers
        ),
        "A shared tier is reached as fast as its bandwidth and each GPU's host link allow. Give the network's "
        "figure as bandwidth= if that is lower.": any(depth.shared for depth in layout.depths),
    }
    return (
        *that_hold(said),
        *(caveats_of(server) if server else ()),
        *(note for note in trace.assumptions if note not in trace.warnings),
    )
