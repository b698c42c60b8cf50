"""What `cachecliff simulate` says, on the terminal and on its page."""

import math
from typing import TYPE_CHECKING

from cachecliff.report.load import block_warnings, load_assumptions, load_line, load_warnings, window_in_words
from cachecliff.report.servers import caveats_of, storage_warnings
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.simulator import Deployment, Run
from cachecliff.simulator.layout import DepthLayout
from cachecliff.units import show_bytes, show_number, show_seconds
from cachecliff.wording import counted, listed, that_hold

if TYPE_CHECKING:
    from cachecliff.api.simulation import Simulation

BUSY_SHARE = 0.7
NOTABLE_RATIO = 1.15


def _seconds(seconds: float) -> str:
    return "–" if math.isnan(seconds) else show_seconds(seconds)


def headline(run: Run) -> str:
    if not run.served.any():
        return "No request was served."
    tpot = "" if math.isnan(run.tpot_s.mean) else f"the mean TPOT is {show_seconds(run.tpot_s.mean)}, "
    return (
        f"{'The servers are overloaded. ' * run.overloaded}TTFT is {show_seconds(run.ttft_s.p50)} at the median "
        f"and {show_seconds(run.ttft_s.p99)} at p99, {tpot}and {run.hit_rate:.1%} of prompt tokens hit."
    )


def tier_size(run: Run, depth: DepthLayout) -> str:
    if depth.shared:
        return f"{show_bytes(depth.capacity_bytes)}, shared"
    return f"{show_bytes(depth.capacity_bytes * run.deployment.ranks)} a replica"


def fleet_in_words(deployment: Deployment) -> str:
    roles = {"both": "replica", "prefill": "prefill replica", "decode": "decode replica"}
    pools = [
        counted(pool.replicas, roles[pool.role])
        + (f" of {pool.server.title}{' each' * (pool.replicas > 1)}" if pool.server else "")
        for pool in deployment.pools
    ]
    engine = "SGLang" if deployment.engine == "sglang" else "vLLM"
    parts = {
        f"{engine}'s {deployment.scheduling} scheduler": True,
        f"{deployment.routing} routing": any(pool.replicas * pool.ranks > 1 for pool in deployment.pools),
        f"{counted(deployment.draft_tokens, 'draft token')} a step": deployment.draft_tokens,
    }
    return f"Fleet: {listed(pools)}, with {listed(that_hold(parts))}."


def latency_table(simulation: "Simulation") -> Table:
    rows = {"TTFT": simulation.ttft_s, "TPOT": simulation.tpot_s, "End to end": simulation.e2e_s}
    table = [[name, *map(_seconds, vars(latency).values())] for name, latency in rows.items()]
    return [["Latency", "Mean", "p50", "p90", "p99"], *table]


def cache_table(simulation: "Simulation") -> Table:
    run = simulation.run
    tokens, each = run.layout.gpu_cache_tokens, "rank" if run.deployment.ranks > 1 else "replica"
    ends = simulation.gpu_cache_tokens_range
    spread = f" ({ends.low:,} to {ends.high:,})" if ends and ends.low < ends.high else ""
    sizes = [
        "no limit" if tokens is None else f"{tokens:,} tokens a {each}{spread}",
        *(tier_size(run, depth) for depth in run.layout.depths[1:]),
    ]
    rows = zip(simulation.hit_shares.items(), sizes, run.busy_shares, strict=True)
    table = [["Cache", "Size", "Hits", "Busy"]]
    table += [
        [name, size, f"{hits:.1%}", f"{min(busy, 1):.0%}" * (name != "hbm")]
        for (name, hits), size, busy in rows
    ]
    if (handover := run.handover) and (decoding := run.layouts[-1].gpu_cache_tokens):
        hits = handover.decode_cached_tokens.sum() / run.prompt_tokens.sum()
        table.append(["hbm, decode pool", f"{decoding:,} tokens a {each}", f"{hits:.1%}", ""])
    return table if len(sizes) > 1 else [row[:3] for row in table]


def throughput(simulation: "Simulation") -> str:
    return (
        f"The run took {show_seconds(simulation.duration_s)} and gave {show_number(simulation.output_tokens_per_s)} "
        f"output tokens a second, with {counted(simulation.preemptions, 'preemption')}."
    )


def handover_in_words(simulation: "Simulation") -> str:
    if not (parts := simulation.ttft_parts_s):
        return ""
    prefill, waiting, transfer = map(_seconds, parts.values())
    return (
        f"Of the mean TTFT, {prefill} is in the prefill pool, {waiting} waits for room in the decode pool, and "
        f"{transfer} is the transfer and the first step."
    )


def range_in_words(simulation: "Simulation") -> str:
    if not simulation.range:
        return "No range was asked for."
    figures = {
        "ttft_mean_s": ("a mean TTFT of {}", _seconds),
        "ttft_p99_s": ("a p99 TTFT of {}", _seconds),
        "tpot_mean_s": ("a mean TPOT of {}", _seconds),
        "output_tokens_per_s": ("{} output tokens a second", show_number),
    }
    said = [
        words.format(" to ".join(dict.fromkeys(map(show, simulation.range[key]))))
        for key, (words, show) in figures.items()
        if not math.isnan(simulation.range[key].low)
    ]
    return f"Range: on servers as much faster and slower as real ones have been, {listed(said)}." * bool(said)


def untested_in_words(untested: tuple[str, ...]) -> str:
    return f"No measurement covers {listed(untested)}, so the range is wider, and is a guess." * bool(
        untested
    )


def peak_in_words(simulation: "Simulation") -> str:
    """When latency was worst, and why."""
    peak = simulation.worst_window
    if math.isnan(peak.ttft_p99_s):
        return ""
    part = peak.requests < simulation.requests
    causes = {
        f"requests came {peak.rate_ratio:.1f} times as fast as on average": peak.rate_ratio > NOTABLE_RATIO,
        f"there was {peak.uncached_ratio:.1f} times the usual prefill": peak.uncached_ratio > NOTABLE_RATIO,
        f"only {peak.hit_rate:.0%} of prompt tokens hit": peak.hit_rate * NOTABLE_RATIO < simulation.hit_rate,
        f"a full cache caused {counted(peak.preemptions, 'preemption')}": peak.preemptions,
    }
    when = f"Latency was worst {window_in_words(peak)}, with a p99 TTFT of {show_seconds(peak.ttft_p99_s)}. "
    then = f"In that window {listed(that_hold(causes))}. " * any(causes.values())
    slowest = f"The slowest requests spent {peak.waiting_share:.0%} of their TTFT in the queue"
    if peak.slow_prompt_ratio > 2:
        slowest += (
            f", and had {show_number(round(peak.slow_prompt_ratio, 1))} times the usual tokens to compute"
        )
    return f"{(when + then) * part}{slowest}."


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
        "The backlog grows for as long as requests arrive, so these latencies depend on the length of the run. "
        "Add replicas, or let `cachecliff plan` find how many.": run.overloaded,
        **dict.fromkeys((note for pool in deployment.pools for note in pool.limits.fitted), True),
        **block_warnings(trace, server, layout),
        "The KV cache has no limit. Give one with --gpu-blocks, or with --model and --gpu.": (
            layout.gpu_cache_tokens is None
        ),
    }
    if (drafting := deployment.pools[-1].speculation) and drafting.source:
        said[
            f"A step is taken to give {drafting.tokens_per_step:.3g} tokens, as published for {drafting.source}. Give "
            "your own rate with --tokens-per-step."
        ] = True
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
    return that_hold(said | storage_warnings(server, deployment.tiers) | load_warnings(workload))


def assumptions(run: Run) -> tuple[str, ...]:
    deployment, layout, pool = run.deployment, run.layout, run.deployment.pools[-1]
    trace, server, size = run.workload.trace, deployment.server, layout.block_tokens
    reused = bool(trace.block_count)
    said = {
        f"A step has at most {pool.max_num_batched_tokens:,} tokens and {pool.max_num_seqs:,} requests, and a block "
        f"has {counted(size, 'token')}.": True,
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
        "Each data-parallel rank schedules on its own, with an equal part of its replica's tiers.": (
            deployment.ranks > 1
        ),
        "A request always loads what a tier holds, as vLLM does, even if computing it would be faster.": (
            deployment.tiers
        ),
        "LMCache evicts early, so its tiers hold 64 to 80% of their size.": any(
            one.lmcache for one in layout.depths
        ),
        "The drafter's cost is assumed, not measured.": pool.speculation,
        "A shared tier is reached as fast as its bandwidth and each GPU's host link allow. Give the network's "
        "figure as bandwidth= if that is lower.": any(depth.shared for depth in layout.depths),
    }
    return (*that_hold(said), *(caveats_of(server) if server else ()), *load_assumptions(run.workload))


def in_words(simulation: "Simulation", verbose: bool = False) -> str:
    run = simulation.run
    sources = (f"{source.name}: SHA-256 {source.sha256}" for source in run.workload.trace.sources)
    certainty = f"{range_in_words(simulation)} {untested_in_words(simulation.untested)}".strip()
    return blocks(
        paragraphs([f"{headline(run)} [{simulation.evidence}]", certainty, *simulation.warnings]),
        columns(latency_table(simulation)),
        columns(cache_table(simulation)),
        paragraphs(
            [
                load_line(run),
                fleet_in_words(run.deployment),
                throughput(simulation),
                handover_in_words(simulation),
                peak_in_words(simulation),
            ]
        ),
        paragraphs([*simulation.assumptions, *sources] if verbose else ["-v gives the assumptions."]),
    )
