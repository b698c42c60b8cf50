"""What to buy, in plain words. Whatever rules a purchase out is said first."""

import shlex
from collections.abc import Sequence

from cachecliff.closed_form.demand import Demand
from cachecliff.hardware.specs import Tier, find_gpu
from cachecliff.planning.answer import Outcome, Recommended, Sized, Target
from cachecliff.planning.sizing import WORTHWHILE_GAIN, trace_of, worthwhile
from cachecliff.serving.accuracy import error_of
from cachecliff.units import show_bytes, show_number, show_seconds, typed_bytes

EDGE = 1.25
"""Within this multiple of the closed form's throughput, the simulation says whether a server is overloaded."""
FIND_A_FLEET = "`cachecliff plan` finds the cheapest fleet that holds a target."


def target_in_words(target: Target) -> str:
    parts = [
        target.reuse is not None and f"{target.reuse:.1%} reuse",
        target.ttft_s and f"a mean TTFT of {show_seconds(target.ttft_s)}",
        target.ttft_p99_s and f"a p99 TTFT of {show_seconds(target.ttft_p99_s)}",
    ]
    words = " and ".join(part for part in parts if isinstance(part, str))
    return words if target.given else f"{words} (95% of the most that more memory can give)"


def under_ttl(sized: Sized) -> str:
    """With a time-to-live, the most reuse is no longer the traffic's own."""
    return " with this time-to-live" if sized.log and sized.log.ttl_s else ""


def has_no_arrivals(sized: Sized) -> bool:
    return bool(sized.log and not sized.requests_per_s)


def _latency(sized: Sized, outcome: Outcome) -> str:
    """The times that the target is about, with the simulator's figures where there are any."""
    times = sized.simulated or outcome
    tail = f" and the p99 {show_seconds(times.ttft_p99_s)}" if times.ttft_p99_s else ""
    where = "in simulation " if sized.simulated else ""
    return f"{where}the mean TTFT is {show_seconds(times.ttft_s or 0)}{tail}"


def _change(sized: Sized, after: Outcome) -> str:
    before = sized.gpu_only
    if not before.sustainable:
        return f"HBM alone cannot sustain the load. With this, {_latency(sized, after)}."
    if sized.simulated or has_no_arrivals(sized):
        change = (
            f"Before any waiting, the mean TTFT goes from {show_seconds(before.unqueued_ttft_s)} with HBM alone "
            f"to {show_seconds(after.unqueued_ttft_s)}."
        )
        return f"{change} Under the log's load, {_latency(sized, after)}." if sized.simulated else change
    return f"With this, {_latency(sized, after)}, against a mean of {show_seconds(before.ttft_s or 0)} with HBM alone."


def _nothing_to_gain(sized: Sized) -> str:
    if sized.workload_reuse < WORTHWHILE_GAIN:
        return f"Only {sized.workload_reuse:.1%} of the prompt tokens can be reused{under_ttl(sized)}."
    headroom = sized.unlimited.reuse - sized.gpu_only.reuse
    if headroom >= WORTHWHILE_GAIN and sized.unlimited.recomputed_share > headroom / 2:
        return f"Recomputing a prefix is faster than loading it from {sized.tiers[1].kind}."
    gain = 1 - sized.unlimited.unqueued_ttft_s / sized.gpu_only.unqueued_ttft_s
    cut = f"cut TTFT by only {gain:.1%}" if gain >= 0.0005 else "not cut TTFT"
    return (
        f"HBM gives {sized.gpu_only.reuse:.1%} reuse of a possible {sized.workload_reuse:.1%}"
        f"{under_ttl(sized)}, and unlimited {sized.tiers[1].kind} would {cut}."
    )


def _no_purchase(sized: Sized) -> str:
    target, best = sized.target, sized.unlimited
    seen = sized.simulated
    at_the_edge = (
        seen and not seen.overloaded and (sized.requests_per_s or 0) < EDGE * best.max_requests_per_s
    )
    if not (best.sustainable or at_the_edge):
        return (
            f"This server is overloaded. It cannot sustain {show_number(sized.requests_per_s or 0)} requests/s: even "
            f"with unlimited {sized.tiers[1].kind}, the most is {show_number(best.max_requests_per_s)}. "
            f"It needs more GPUs. {FIND_A_FLEET}"
        )
    start = f"No amount of these tiers reaches {target_in_words(target)}"
    if (target.reuse or 0) > sized.workload_reuse:
        return f"{start}: the traffic allows {sized.workload_reuse:.1%}{under_ttl(sized)}."
    if (target.reuse or 0) > (usable := best.reuse - best.recomputed_share):
        return f"{start}: past {usable:.1%}, recomputing is faster than loading."
    if seen and seen.rejected:
        return (
            f"{seen.rejected:,} requests do not fit in this server's HBM, whatever the tiers. {FIND_A_FLEET}"
        )
    if seen and seen.meets(target):
        return (
            f"This server is too close to its limit for the closed form to size its tiers. With unlimited ones, "
            f"{_latency(sized, best)}. {FIND_A_FLEET}"
        )
    if has_no_arrivals(sized):
        return (
            f"Whether any tier reaches {target_in_words(target)} cannot be said. The TTFT depends on waiting, and "
            "these requests have no arrival times to wait by. Give `cachecliff plan` a load with --sessions N "
            "or --concurrency N."
        )
    return (
        f"{start}: with unlimited tiers, {_latency(sized, best)}. "
        f"It takes more GPUs or a faster tier. {FIND_A_FLEET}"
    )


def _offer(way: Recommended) -> str:
    words = " plus ".join(f"{show_bytes(tier.capacity_bytes)} of {tier.kind}" for tier in way.tiers)
    return words if way.cost is None else f"{words} (cost {way.cost:,.0f})"


def _margin(sized: Sized, outcome: Outcome, demand: Demand) -> str:
    times, target, error = sized.simulated or outcome, sized.target, error_of(demand.server).ttft
    pairs = [(target.ttft_s, times.ttft_s), (target.ttft_p99_s, times.ttft_p99_s)]
    spare = min((wanted / got - 1 for wanted, got in pairs if wanted and got), default=error)
    if spare >= error:
        return ""
    return f"The margin is thin: {spare:.0%} to spare, where the model's error is {error:.0%}."


def _purchase(sized: Sized, way: Recommended) -> str:
    if way.tiers:
        verb = "Give each replica" if sized.log and sized.log.replicas > 1 else "Use"
        others = "".join(f" The target is also met by {_offer(other)}." for other in sized.alternatives)
        met = f"That meets the target of {target_in_words(sized.target)}."
        return f"{verb} {_offer(way)}. {met} {_change(sized, way.outcome)}{others}"
    if not (sized.target.given or worthwhile(sized.gpu_only, sized.unlimited)):
        return f"Buy nothing. {_nothing_to_gain(sized)}"
    latency = "" if has_no_arrivals(sized) else f": {_latency(sized, way.outcome)}"
    return f"Buy nothing. HBM alone reaches {target_in_words(sized.target)}{latency}."


def recommend(sized: Sized, demand: Demand) -> str:
    if (way := sized.recommended) is None:
        return _no_purchase(sized)
    words = f"{_purchase(sized, way)} {_margin(sized, way.outcome, demand)}".rstrip()
    if sized.simulated and sized.simulated.overloaded:
        return (
            f"This server is overloaded: its queue keeps growing, and {_latency(sized, way.outcome)} even with "
            f"{_offer(way) or 'every reusable prefix cached'}. {FIND_A_FLEET}"
        )
    return words


def plan_command(demand: Demand, logs: Sequence[str], model: str) -> str:
    """`logs` are the files and the flags that read them. The words in capitals are for the reader to fill in."""
    scenario, trace = demand.scenario, trace_of(demand)
    gpu = (
        scenario.gpu.like if scenario.gpu.like and find_gpu(scenario.gpu.like) == scenario.gpu else "GPU.yaml"
    )
    words = ["cachecliff", "plan", *logs, "--model", model, "--gpu", f"{gpu}=PRICE/h"]
    others = {
        "--dtype": scenario.dtype,
        "--kv-dtype": scenario.kv_dtype,
        "--engine": scenario.engine != "vllm" and scenario.engine,
        "--calibration": scenario.calibration and "CALIBRATION.json",
    }
    if trace is not None:
        others["--concurrency" if trace.conversations is None else "--sessions"] = (
            not demand.requests_per_s and "N"
        )
        others["--output-tokens"] = trace.output_tokens is None and "N"
    words += [word for flag, value in others.items() if value for word in (flag, str(value))]
    for tier in scenario.tiers:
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
        words += ["--tier", ",".join(figure for figure, differs in figures.items() if differs)]
    p99_s = scenario.target.ttft_p99_s
    return shlex.join([*words, "--target-p99", f"{p99_s:g}s" if p99_s else "TIME"])
