"""The answer of `size` in words and tables. A sentence is about the sizes that it is given, or names its own."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from humanfriendly import format_timespan

from cachecliff.hardware.specs import Tier, find_gpu
from cachecliff.planning.figures import Figures
from cachecliff.planning.sizing.choice import WORTHWHILE_GAIN
from cachecliff.planning.sizing.options import Outcome, ReusePoint, Sized, TierOption, TierTarget
from cachecliff.planning.sizing.sizer import Sizer
from cachecliff.report.load import load_assumptions, load_warnings
from cachecliff.report.servers import storage_warnings
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.settings import as_flags
from cachecliff.simulator import starts_together
from cachecliff.simulator.spec import SERVERS
from cachecliff.units import show_bytes, show_number, show_seconds, typed_bytes
from cachecliff.wording import that_hold

if TYPE_CHECKING:
    from cachecliff.api.sizing import Sizing

BAND_TOLERANCE = 0.005
FIND_A_FLEET = "`cachecliff plan` finds the cheapest fleet that holds a target."
_FOR_A_PLAN = (
    *("dtype", "kv_dtype", "engine", "calibration", "max_model_len", "placement", "ttl"),
    *("moe_backend", "max_cudagraph_capture_size", "scheduler_recv_interval"),
)
_PLACEMENTS = {
    "copy": "Each tier also holds a copy of what the tiers above it hold.",
    "add": "Each tier holds only what the tiers above it evicted.",
}


def name_of(sized: Sized) -> str:
    if not (sized.log and sized.log.files):
        return "scenario"
    first, others = PurePath(sized.log.files[0].name).name, len(sized.log.files) - 1
    return f"{first} and {others:,} more" if others else first


def target_in_words(target: TierTarget) -> str:
    parts = [
        target.reuse is not None and f"{target.reuse:.1%} reuse",
        target.ttft_s and f"a mean TTFT of {show_seconds(target.ttft_s)}",
        target.ttft_p99_s and f"a p99 TTFT of {show_seconds(target.ttft_p99_s)}",
    ]
    words = " and ".join(part for part in parts if isinstance(part, str))
    return words if target.given else f"{words} (95% of the most that more memory can give)"


def tiers_in_words(option: TierOption) -> str:
    words = " plus ".join(f"{show_bytes(tier.capacity_bytes)} of {tier.kind}" for tier in option.tiers)
    return words or "HBM alone"


def shown_as(sized: Sized) -> str:
    """Why the answer is about the sizes that it shows."""
    return "recommended" if sized.recommended else "default" if sized.default_tiers else "as given"


def _offer(option: TierOption) -> str:
    return tiers_in_words(option) + ("" if option.cost is None else f" (cost {option.cost:,.0f})")


def _is_unqueued(sized: Sized) -> bool:
    return bool(sized.log and not sized.log.queued)


def _simulated(seen: Figures, target: TierTarget) -> str:
    words = f"the mean TTFT is {show_seconds(seen.ttft_mean_s)} and the p99 {show_seconds(seen.ttft_p99_s)}"
    name, whole_s, worst_s = (
        ("p99", seen.ttft_p99_s, seen.worst_ttft_p99_s)
        if target.ttft_p99_s
        else ("mean", seen.ttft_mean_s, seen.worst_ttft_mean_s)
    )
    worst = f", with a {name} of {show_seconds(worst_s)} in the worst window"
    return words + worst * (target.timed and worst_s != whole_s)


def _latency(sized: Sized, outcome: Outcome) -> str:
    """For the recommendation, or for unlimited tiers if there is none."""
    if sized.log and sized.simulated:
        return _simulated(sized.simulated, sized.target)
    words = (
        f"the mean TTFT is {show_seconds(outcome.ttft_s or 0)}{' before any waiting' * _is_unqueued(sized)}"
    )
    seen = sized.simulated
    return f"{words} by the closed form and {show_seconds(seen.ttft_mean_s)} in simulation" if seen else words


def _nothing_to_gain(sized: Sized) -> str:
    best, now, first = sized.unlimited, sized.gpu_only, sized.tiers[1].kind
    ttl = " with this time-to-live" if sized.log and sized.log.ttl_s else ""
    if best.reuse < WORTHWHILE_GAIN:
        return f"Only {best.reuse:.1%} of the prompt tokens can be reused{ttl}."
    headroom = best.reuse - now.reuse
    before_s, after_s = ((one.ttft_s or 0) if sized.log else one.unqueued_ttft_s for one in (now, best))
    if headroom >= WORTHWHILE_GAIN and (best.recomputed_share > headroom / 2 or after_s > before_s):
        return f"Recomputing a prefix is faster than loading it from {first}."
    gain = 1 - after_s / before_s
    cut = f"cut TTFT by only {gain:.1%}" if gain >= 0.0005 else "not cut TTFT"
    return f"HBM gives {now.reuse:.1%} reuse of a possible {best.reuse:.1%}{ttl}, and unlimited {first} would {cut}."


def _no_purchase(sized: Sized) -> str:
    target, best, seen = sized.target, sized.unlimited, sized.simulated
    start = f"No amount of these tiers reaches {target_in_words(target)}"
    if not best.sustainable:
        return (
            f"This server is overloaded. It cannot sustain {show_number(sized.requests_per_s or 0)} requests/s: even "
            f"with unlimited {sized.tiers[1].kind}, the most is {show_number(best.max_requests_per_s or 0)}. "
            f"It needs more GPUs. {FIND_A_FLEET}"
        )
    if (target.reuse or 0) > best.reuse:
        return f"{start}: the traffic allows {best.reuse:.1%}{' on these servers' * bool(sized.log)}."
    if (target.reuse or 0) > (usable := best.reuse - best.recomputed_share):
        return f"{start}: past {usable:.1%}, recomputing is faster than loading."
    if seen and seen.rejected:
        return (
            f"{seen.rejected:,} requests do not fit in this server's HBM, whatever the tiers. {FIND_A_FLEET}"
        )
    if _is_unqueued(sized):
        return (
            f"Whether any tier reaches {target_in_words(target)} cannot be said. The TTFT depends on waiting, and "
            "these requests have no arrival times to wait by. Give a load with --sessions N or --concurrency N."
        )
    return (
        f"{start}: with unlimited {sized.tiers[1].kind}, {_latency(sized, best)}. "
        f"It takes more GPUs or a faster tier. {FIND_A_FLEET}"
    )


def _slow_end(sized: Sized) -> str:
    """The sizes are the least that meet the target, so a slower server may miss it."""
    limits = {
        "p99": ("worst_ttft_p99_s", sized.target.ttft_p99_s),
        "mean": ("worst_ttft_mean_s", sized.target.ttft_s),
    }
    for name, (key, most_s) in limits.items():
        if sized.range and most_s and (high_s := sized.range[key].high) > most_s:
            return f" At the slow end of the range the {name} is {show_seconds(high_s)}, which misses the target."
    return ""


def recommendation(sized: Sized) -> str:
    """Whatever rules a purchase out is said first."""
    if (way := sized.recommended) is None:
        return _no_purchase(sized)
    target, before, latency = target_in_words(sized.target), sized.gpu_only, _latency(sized, way.outcome)
    if not (way.tiers or sized.target.given or sized.worthwhile):
        return f"Buy nothing. {_nothing_to_gain(sized)}"
    if not way.tiers:
        return f"Buy nothing. HBM alone reaches {target}: {latency}.{_slow_end(sized)}"
    verb = "Give each replica" if sized.log and sized.log.replicas > 1 else "Use"
    alone = (
        f"the mean is {show_seconds(before.ttft_s)}"
        if before.ttft_s
        else "the server cannot sustain the load"
    )
    others = "".join(f" The target is also met by {_offer(other)}." for other in sized.alternatives)
    return (
        f"{verb} {_offer(way)}. That meets the target of {target}. With this, {latency}.{_slow_end(sized)} "
        f"With HBM alone, {alone}.{others}"
    )


def load_in_words(sizer: Sizer) -> str:
    deployment, rate = sizer.deployment, f"{show_number(sizer.requests_per_s or 0)} requests/s"
    if not (sizer.is_log and (workload := sizer.workload)):
        assumed = sizer.scenario.workload
        assert assumed is not None
        load = f"a closed batch of {assumed.batch:,}" if assumed.batch else rate
        return f"{load}, each with {assumed.prompt_tokens:,} tokens in and {assumed.output_tokens:,} out"
    parts = {
        f"a mean of {workload.prompt_tokens.mean():,.0f} tokens in and {workload.output_tokens.mean():,.0f} out": True,
        f"over {deployment.replicas} replicas by {deployment.routing} routing": deployment.replicas > 1,
        f"a time-to-live of {format_timespan(deployment.ttl_s or 0)}": deployment.ttl_s,
    }
    return ", ".join(that_hold(parts))


def change_in_words(keys: dict[str, Any]) -> str:
    if "ttl_s" in keys:
        return f"a time-to-live of {format_timespan(keys['ttl_s'])}" if keys["ttl_s"] else "no time-to-live"
    forms = {"bound": "the {bound} bound", "placement": "tiers that {placement}"}
    return forms.get(next(iter(keys)), "{replicas} replicas, {routing}").format(**keys)


def band_in_words(curve: tuple[ReusePoint, ...]) -> str:
    def span(points: list[ReusePoint]) -> str:
        return (
            f"at sizes from {show_bytes(points[0].capacity_bytes)} to {show_bytes(points[-1].capacity_bytes)}"
        )

    words = []
    if above := [point for point in curve if (point.exact or 0) > point.oracle + BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band above the oracle bound {span(above)}: the bounds take every "
            "block to be equally likely to return, and here recent blocks return more often."
        )
    if below := [point for point in curve if (point.exact or 0) < point.random - BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band below the random bound {span(below)}: LRU evicts blocks "
            "before they return, as in a cyclic scan."
        )
    return " ".join(words) or "The log's exact curve stays between the two bounds."


def _log_warnings(sized: Sized, sizer: Sizer) -> dict[str, object]:
    if not (sized.log and sizer.workload):
        return {}
    trace, unqueued = sizer.workload.trace, not sized.log.queued
    why = (
        "The log's conversations all start at once"
        if starts_together(trace)
        else "The log has no usable times"
    )
    return {
        f"{sized.log.past_context:,} requests pass the context of {sizer.deployment.context_tokens:,} tokens, so an "
        "engine refuses them. If you extend it, give --max-model-len.": sized.log.past_context,
        **load_warnings(sizer.workload),
        f"{why}, so its requests ran one at a time and never waited. For a load, give "
        f"{'--concurrency' if trace.conversations is None else '--sessions'} N.": unqueued,
        "The log has no output lengths, so decoding takes no time or memory. Give a typical one with "
        "--output-tokens N.": trace.output_tokens is None and sizer.workload.load.output_tokens == 1,
    }


def warnings_of(sized: Sized, sizer: Sizer) -> tuple[str, ...]:
    tiers, room_bytes = sizer.deployment.tiers, sizer.running.room_bytes
    rates = [tier.delivered_bytes_per_s or 0 for tier in sized.tiers[1:]]
    unpriced = [tier.kind for tier in tiers if tier.price_per_byte is None]
    notes = {
        f"No tiers were given, so this tries {' and '.join(tier.kind for tier in tiers)}. Give your own with "
        "--tier.": sized.default_tiers,
        f"There is no price for {' or '.join(unpriced)}, so the choice between tiers is not by cost. "
        "Add one, like --tier ddr=1TB,price=4/GB.": unpriced and sized.alternatives,
        "A tier is faster than one above it, and is held to that one's rate. List the fastest first.": (
            rates != sorted(rates, reverse=True)
        ),
        f"The GPU cache given is more than the {show_bytes(room_bytes)} left after the weights.": (
            (sizer.scenario.gpu_cache_bytes or 0) > room_bytes
        ),
        "This workload is too large to simulate, so only the closed form says whether the target is met. It "
        "leaves out what decoding does to the queue.": sized.target.timed and not sizer.workload,
    }
    return that_hold(_log_warnings(sized, sizer) | notes | storage_warnings(sizer.server, tiers))


def assumptions_of(sizer: Sizer) -> tuple[str, ...]:
    scenario = sizer.scenario
    if not (sizer.is_log and sizer.workload):
        notes: dict[str, object] = {
            f"With no log to count, the figures take the {scenario.bound} bound.": True,
            "The TTFT of a closed batch is the time until all of it has a first token.": not sizer.requests_per_s,
        }
        return that_hold(notes)
    from cachecliff.report.headroom.replay import order_in_words

    trace = sizer.workload.trace
    notes = {
        order_in_words(trace): True,
        "The log takes the place of the scenario's workload.": scenario.workload,
        "The simulated pool is the GPU cache given plus what running requests take.": (
            scenario.gpu_cache_bytes is not None
        ),
    }
    return (*load_assumptions(sizer.workload), *that_hold(notes))


def plan_arguments(sizer: Sizer, log: Sequence[str]) -> list[str]:
    """`log` is the files, and the flags that read and send them. Words in capitals are for the reader to fill in."""
    scenario = sizer.scenario
    gpu = (
        scenario.gpu.like if scenario.gpu.like and find_gpu(scenario.gpu.like) == scenario.gpu else "GPU.yaml"
    )
    kept = {key: value for key, value in scenario.others.items() if key in _FOR_A_PLAN}
    words = ["plan", *log, "--model", scenario.model, "--gpu", f"{gpu}=PRICE/h", *as_flags(kept, *SERVERS)]
    others: dict[str, object] = {}
    if sizer.is_log and sizer.workload:
        trace = sizer.workload.trace
        others["--concurrency" if trace.conversations is None else "--sessions"] = (
            not sizer.requests_per_s and "N"
        )
        others["--output-tokens"] = trace.output_tokens is None and "--output-tokens" not in log and "N"
    words += [word for flag, value in others.items() if value for word in (flag, str(value))]
    for tier in sizer.deployment.tiers:
        price = "PRICE" if tier.price_per_byte is None else f"{tier.price_per_byte * 1e9:.6g}"
        usual = Tier.parse({"kind": tier.kind, "capacity": "1 GB"}, "")
        figures = {
            f"{tier.kind}={typed_bytes(tier.capacity_bytes)}": True,
            f"bandwidth={typed_bytes(tier.bandwidth_bytes_per_s)}/s": (
                tier.bandwidth_bytes_per_s != usual.bandwidth_bytes_per_s
            ),
            f"latency={tier.latency_s * 1e3:g}ms": tier.latency_s != usual.latency_s,
            f"efficiency={100 * (tier.efficiency or 0):g}%": tier.efficiency != usual.efficiency,
            f"price={price}/GB": True,
            "shared": tier.shared,
        }
        words += ["--tier", ",".join(that_hold(figures))]
    p99_s = scenario.target.ttft_p99_s
    return [*words, "--target-p99", f"{p99_s:g}s" if p99_s else "TIME"]


def ttft_in_words(seconds: float | None) -> str:
    return "overloaded" if seconds is None else show_seconds(seconds)


def outcome_table(sizing: "Sizing", variants: bool = True) -> Table:
    """A column that the load cannot give is left out."""
    cases = [
        *(
            [(f"recommended: {tiers_in_words(way)}", way.outcome)]
            if (way := sizing.recommended) and way.tiers
            else []
        ),
        ("HBM alone", sizing.gpu_only),
        (
            f"{'default' if sizing.default_tiers else 'as given'}: {tiers_in_words(sizing.given)}",
            sizing.outcome,
        ),
        (f"unlimited {sizing.tiers[1].kind}", sizing.unlimited),
    ]
    cases += [
        (f"{shown_as(sizing)}, but {one.label}", one.outcome) for one in (sizing.variants if variants else ())
    ]
    waits = not _is_unqueued(sizing)
    rows = [
        {"Case": label, "Reuse": f"{one.reuse:.1%}"}
        | ({"p99 TTFT": ttft_in_words(one.ttft_p99_s)} if waits and sizing.log else {})
        | ({"Mean TTFT": ttft_in_words(one.ttft_s)} if waits else {})
        | ({} if waits and sizing.log else {"Without waiting": show_seconds(one.unqueued_ttft_s)})
        | {"Most requests/s": f"{one.max_requests_per_s:,.2f}" if one.max_requests_per_s else "–"}
        for label, one in cases
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def tier_table(sized: Sized, option: TierOption) -> Table:
    costs = {one.depth: f"{one.cost:,.0f}" for one in option.tiers if one.cost is not None}
    rows = [["Tier", "Capacity", "Delivers", "Hits", "Price"]]
    for depth, (tier, size) in enumerate(zip(sized.tiers, option.sizes_bytes, strict=True)):
        delivers = f"{show_bytes(tier.delivered_bytes_per_s)}/s" if tier.delivered_bytes_per_s else "–"
        hits = f"{option.outcome.hit_shares[depth]:.1%}"
        rows.append([tier.kind, show_bytes(size) if size else "none", delivers, hits, costs.get(depth, "–")])
    return rows if costs else [row[:-1] for row in rows]


def memory_in_words(sized: Sized) -> str:
    return (
        f"In HBM the weights take {show_bytes(sized.weight_bytes)}, and {show_number(sized.running_requests)} "
        f"running requests (at most {sized.max_running_requests:,}) take {show_bytes(sized.running_bytes)}. "
        + _PLACEMENTS[sized.placement]
    )


def limits_in_words(sized: Sized) -> str:
    limits = {"both": "capacity and bandwidth together", "neither": "neither capacity nor bandwidth"}
    return " ".join(
        f"At {show_bytes(tier.capacity_bytes)}, the {tier.kind} tier is limited by "
        f"{limits.get(tier.binds, tier.binds)}."
        for tier in sized.tiers
        if tier.binds
    )


def reuse_in_words(sized: Sized, option: TierOption) -> str:
    sets = " and ".join(
        f"{show_bytes(size)} of {name.replace('_', ' ')}"
        for name, size in sized.working_set_bytes.items()
        if size
    )
    point, slower = option.bounds, option.outcome.recomputed_share
    routed = ", with ideal routing" * bool(sized.log and sized.log.replicas > 1)
    exact = "" if point.exact is None else f" The log's exact curve gives {point.exact:.1%}{routed}."
    recomputed = f" {slower:.1%} of prompt tokens are cached but faster to recompute." * (slower >= 0.0005)
    return (
        f"The traffic allows {sized.workload_reuse:.1%} reuse{sets and f', from a working set of {sets}'}. "
        f"With {show_bytes(point.capacity_bytes)} of cache the random bound is {point.random:.1%} "
        f"and the oracle bound {point.oracle:.1%}.{exact}{recomputed}"
    )


def collapse_in_words(option: TierOption) -> str:
    if (collapse := option.collapse) is None:
        return ""
    start = f"With {tiers_in_words(option)}, reuse"
    if collapse.collapses_at is None:
        return f"{start} does not collapse at any concurrency within reach."
    holds = f"is whole up to {show_number(collapse.holds_to or 0)} {collapse.unit}"
    half = f"collapses to half at {show_number(collapse.collapses_at)} {collapse.unit}"
    return f"{start} {holds if collapse.holds_to else 'is never whole'}, and {half}."


def sizing_in_words(sizing: "Sizing", verbose: bool = False) -> str:
    evidence = (
        f"The reuse is {'counted from the log' if sizing.log else 'assumed'} [{sizing.reuse_evidence}], "
        f"and the times come from a model [{sizing.time_evidence}]."
    )
    how = "In simulation" if sizing.log else "By the closed form"
    answer = [
        paragraphs([sizing.recommendation]),
        f"  cachecliff {shlex.join(sizing.next_command)}" if sizing.next_command else "",
        paragraphs([f"{sizing.name}: {sizing.server}, with {sizing.load}.", sizing.load_line, f"{how}:"]),
        columns(outcome_table(sizing, variants=verbose)),
    ]
    if not verbose:
        last = f"{evidence} Add -v for each tier, the assumptions and the model's error."
        return blocks(*answer, paragraphs([*sizing.warnings, *sizing.validation.caveats, last]))
    shown, band = sizing.shown, sizing.log.band if sizing.log else ""
    return blocks(
        *answer,
        columns(tier_table(sizing, shown)),
        paragraphs([memory_in_words(sizing), limits_in_words(sizing)]),
        paragraphs([reuse_in_words(sizing, shown), band, collapse_in_words(shown)]),
        paragraphs([*sizing.notes, *sizing.validation.caveats, f"{evidence} {sizing.validation.statement}"]),
    )
