"""The recommendation, in plain words."""

import math
from dataclasses import replace

from cachecliff.planning.answer import Goal, Outcome, Sizing, TierSizing
from cachecliff.units import show_bytes, show_number, show_seconds

WORTHWHILE_GAIN = 0.05
"""Without a target, a tier is worth buying if it cuts the TTFT by this share."""


def goal_in_words(goal: Goal) -> str:
    parts = [
        goal.reuse is not None and f"{goal.reuse:.1%} reuse",
        goal.ttft_s and f"a TTFT of {show_seconds(goal.ttft_s)}",
        goal.ttft_p99_s and f"a p99 TTFT of {show_seconds(goal.ttft_p99_s)}",
    ]
    words = " and ".join(part for part in parts if isinstance(part, str))
    return words if goal.given else f"{words} (95% of the most that more memory can give)"


def _change(before: Outcome, after: Outcome) -> str:
    if before.ttft_s and after.ttft_s:
        return f"TTFT goes from {show_seconds(before.ttft_s)} with HBM alone to {show_seconds(after.ttft_s)}."
    if after.ttft_s:
        return f"HBM alone cannot sustain the load; with the tier, TTFT is {show_seconds(after.ttft_s)}."
    return (
        f"Before any waiting, TTFT goes from {show_seconds(before.unqueued_ttft_s)} with HBM alone to "
        f"{show_seconds(after.unqueued_ttft_s)}."
    )


def under_ttl(sizing: Sizing) -> str:
    """With a time-to-live, the most reuse is no longer the traffic's own."""
    return " with this time-to-live" if sizing.log and sizing.log.ttl_s else ""


def _nothing_to_gain(sizing: Sizing) -> str:
    if sizing.workload_reuse < WORTHWHILE_GAIN:
        return f"Only {sizing.workload_reuse:.1%} of the prompt tokens can be reused{under_ttl(sizing)}."
    headroom = sizing.unlimited.reuse - sizing.gpu_only.reuse
    if headroom >= WORTHWHILE_GAIN and sizing.unlimited.recomputed_share > headroom / 2:
        return f"Recomputing a prefix is faster than loading it from {sizing.tiers[1].kind}."
    gain = 1 - sizing.unlimited.unqueued_ttft_s / sizing.gpu_only.unqueued_ttft_s
    cut = f"cut TTFT by only {gain:.1%}" if gain >= 0.0005 else "not cut TTFT"
    return (
        f"HBM gives {sizing.gpu_only.reuse:.1%} reuse of a possible {sizing.workload_reuse:.1%}"
        f"{under_ttl(sizing)}, and unlimited {sizing.tiers[1].kind} would {cut}."
    )


def _out_of_reach(sizing: Sizing) -> str:
    start = f"No amount of these tiers reaches {goal_in_words(sizing.target)}"
    best = sizing.unlimited
    if (sizing.target.reuse or 0) > sizing.workload_reuse:
        return f"{start}: the traffic allows {sizing.workload_reuse:.1%}{under_ttl(sizing)}."
    if (sizing.target.reuse or 0) > best.reuse - best.recomputed_share:
        usable = best.reuse - best.recomputed_share
        return (
            f"{start}: past {usable:.1%}, recomputing is faster than loading. With unlimited "
            f"{sizing.tiers[1].kind}: {_change(sizing.gpu_only, best)}"
        )
    if best.ttft_s is None:
        return f"{start}."
    tail = f" (p99 {show_seconds(best.ttft_p99_s)})" if best.ttft_p99_s else ""
    floor = f"unlimited {sizing.tiers[1].kind} gives {show_seconds(best.ttft_s)}{tail}"
    return f"{start}: {floor}. It takes more GPUs or a faster tier."


def _offer(tier: TierSizing, tiers: list[TierSizing]) -> str:
    """All that the option takes: the tiers above this one as given, and its own smallest size."""
    above = tiers[: tiers.index(tier)]
    parts = [f"{show_bytes(one.capacity_bytes)} of {one.kind}" for one in above if one.capacity_bytes]
    words = " plus ".join([*parts, f"{show_bytes(tier.smallest_bytes or 0)} of {tier.kind}"])
    price = _price(tier, tiers)
    return words if price is None else f"{words} (cost {price:,.0f})"


def _price(tier: TierSizing, tiers: list[TierSizing]) -> float | None:
    prices = [tier.smallest_price, *(one.price for one in tiers[: tiers.index(tier)] if one.capacity_bytes)]
    return None if None in prices else sum(price or 0 for price in prices)


def _choose(sizing: Sizing) -> tuple[str, Outcome]:
    goal, (_, *below) = sizing.target, sizing.tiers
    # A tier that needs no capacity at all is one whose faster tiers do the job.
    options = [(tier, tier.at_smallest) for tier in below if tier.smallest_bytes and tier.at_smallest]
    gain = 1 - sizing.unlimited.unqueued_ttft_s / sizing.gpu_only.unqueued_ttft_s
    rescues = sizing.unlimited.sustainable and not sizing.gpu_only.sustainable
    already_met = below[0].smallest_bytes == 0
    if gain < WORTHWHILE_GAIN and not rescues and not (goal.given and options):
        missed = f" {_out_of_reach(sizing)}" if goal.given and not already_met else ""
        return f"Buy nothing. {_nothing_to_gain(sizing)}{missed}", sizing.gpu_only
    if already_met:
        return f"Buy nothing. HBM alone reaches {goal_in_words(goal)}.", sizing.gpu_only
    if not options:
        return _out_of_reach(sizing), sizing.unlimited
    if all(_price(tier, below) is not None for tier, _ in options):
        options.sort(key=lambda option: _price(option[0], below) or 0)
    else:
        options.sort(key=lambda option: (option[0].smallest_bytes or 0) > option[0].capacity_bytes)
    (best, outcome), *others = options
    each = "Give each replica" if sizing.log and sizing.log.replicas > 1 else "Use"
    words = f"{each} {_offer(best, below)}. That meets the target of {goal_in_words(goal)}. "
    words += _change(sizing.gpu_only, outcome)
    return words + "".join(
        f" The target is also met by {_offer(tier, below)}." for tier, _ in others
    ), outcome


def recommend(sizing: Sizing) -> str:
    words, outcome = _choose(sizing)
    if outcome.sustainable or not sizing.requests_per_s:
        return words
    rate, replicas = sizing.requests_per_s, sizing.log.replicas if sizing.log else 1
    most = show_number(outcome.max_requests_per_s)
    words += f" This set-up cannot sustain the load of {show_number(rate)} requests/s: the most is {most}."
    if sizing.unlimited.sustainable:
        return f"{words} A larger tier can: set a TTFT target to size it."
    needed = max(replicas + 1, math.ceil(replicas * rate / sizing.unlimited.max_requests_per_s))
    return (
        f"{words} Memory alone cannot fix that: plan on at least {needed} replicas, and size the tiers again."
    )


def advised(sizing: Sizing) -> Sizing:
    return replace(sizing, recommendation=recommend(sizing))
