"""A decision in plain words: what to buy, what is next to it, how sure that is, and what binds if nothing will do."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from cachecliff.calibration.ranges import Interval
from cachecliff.planning.fleet.decision import GROWTH, Allowance, Decision, JudgedFleet
from cachecliff.planning.fleet.fleets import Exclusion, FleetSpec
from cachecliff.planning.fleet.space import Space
from cachecliff.planning.goal import Goal
from cachecliff.report.load import block_warnings, load_assumptions, load_warnings
from cachecliff.report.servers import caveats_of, storage_warnings
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.simulator import Run
from cachecliff.units import show_bytes, show_number, show_seconds
from cachecliff.wording import counted, listed, that_hold

if TYPE_CHECKING:
    from cachecliff.api.planning import Plan

_FOR_SPEED = "Try a looser target, a faster GPU, FP8 weights, or more GPUs in a replica with --tp."
_FOR_MEMORY = "Try a GPU with more memory, an FP8 --dtype or --kv-dtype, or more GPUs in a replica with --tp."
_STATES = {"memory": "rejects requests", "overloaded": "overloaded"}


class Time(NamedTuple):
    """One of a fleet's times in its worst window, with its range."""

    label: str
    value_s: float
    low_s: float
    high_s: float
    limit_s: float | None


def times_of(fleet: JudgedFleet, limits: Allowance) -> dict[str, Time]:
    """By the name of the miss. A log without replies has no TPOT."""
    seen, ends = fleet.latency, fleet.range
    times = {"ttft": Time("p99 TTFT", seen.worst_ttft_p99_s, *ends["worst_ttft_p99_s"], limits.ttft_p99_s)}
    if seen.worst_tpot_s is not None:
        times["tpot"] = Time("Mean TPOT", seen.worst_tpot_s, *ends["worst_tpot_s"], limits.tpot_s)
    return times


def standing(fleet: JudgedFleet) -> str:
    return "misses the target" if fleet.misses else "the plan" if fleet.role == "plan" else "meets the target"


def gpu_name(typed: str) -> str:
    """A GPU's file is named without its folder, because the answer also goes on pages that are shared."""
    return PurePath(typed).name


def _split(tp: int, dp: int) -> str:
    return f"TP {tp}" + (f", DP {dp}" if dp > 1 else "")


def fleet_in_words(fleet: FleetSpec) -> str:
    noun = "decode replica" if fleet.prefill else "replica"
    replicas = f"{counted(fleet.replicas, noun)} at {_split(fleet.tp, fleet.dp)}"
    if pool := fleet.prefill:
        replicas = f"{counted(pool.replicas, 'prefill replica')} at {_split(pool.tp, pool.dp)} and {replicas}"
    each = " for each prefill replica" if pool else " for each" * (fleet.replicas > 1)
    tiers = [
        f"{show_bytes(t.capacity_bytes)} of {t.kind}{' shared by all' if t.shared else each}"
        for t in fleet.tiers
    ]
    parts = [*(tiers or ["no tier"]), *["FP8 KV"] * (fleet.kv_dtype == "fp8")]
    parts += [f"{fleet.routing} routing"] * (fleet.servers * fleet.dp > 1)
    parts += [f"{fleet.max_num_batched_tokens:,} tokens a step"]
    return f"{fleet.gpus} × {gpu_name(fleet.gpu)} as {replicas}, with {listed(parts)}"


def tiers_of(fleet: FleetSpec) -> str:
    return ", ".join(f"{show_bytes(t.capacity_bytes)} {t.kind}{' shared' * t.shared}" for t in fleet.tiers)


def short_name(fleet: FleetSpec, beside: FleetSpec | None = None) -> str:
    """With the router, budget and KV type too, where they are not those of the fleet `beside` it."""
    pool, other = fleet.prefill, beside or fleet
    first = f"{pool.replicas} prefill at {_split(pool.tp, pool.dp)} + {fleet.replicas} at " if pool else ""
    differences = {
        fleet.routing: fleet.routing != other.routing,
        f"{fleet.max_num_batched_tokens:,} a step": fleet.max_num_batched_tokens
        != other.max_num_batched_tokens,
        f"{fleet.kv_dtype} KV": fleet.kv_dtype != other.kv_dtype,
    }
    return ", ".join(
        [f"{fleet.gpus} × {gpu_name(fleet.gpu)}", first + _split(fleet.tp, fleet.dp), *that_hold(differences)]
    )


def with_range(seconds: float | None, ends: Interval) -> str:
    if seconds is None:
        return "–"
    shown, low, high = map(show_seconds, (seconds, *ends))
    return f"{shown} ({low.removesuffix(high[high.index(' ') :])}–{high})"


def _latency(fleet: JudgedFleet) -> str:
    seen = fleet.latency
    tpot = f" and a mean TPOT of {with_range(seen.worst_tpot_s, fleet.range['worst_tpot_s'])}" * bool(
        seen.tpot_s
    )
    whole = f" Over the whole load the p99 is {show_seconds(seen.ttft_p99_s)}." * (
        seen.ttft_p99_s != seen.worst_ttft_p99_s
    )
    where = "In its worst window it" if whole else "It"
    ttft = with_range(seen.worst_ttft_p99_s, fleet.range["worst_ttft_p99_s"])
    return f"{where} gives a p99 TTFT of {ttft}{tpot}.{whole}"


def goal_in_words(goal: Goal) -> str:
    times = [
        f"a {name} of {show_seconds(s)}"
        for name, s in (("p99 TTFT", goal.target_p99), ("mean TPOT", goal.target_tpot))
        if s
    ]
    return f"{listed(times)} " + (
        "across the range" if goal.margin is None else f"with a margin of {goal.margin:.0%}"
    )


def verdict_in_words(misses: Sequence[str], only_range: bool) -> str:
    if not misses:
        return "met"
    words = _STATES.get(misses[0]) or f"misses {listed([miss.upper() for miss in misses])}"
    return words + " (range)" * only_range


def _tier_verdict(decision: Decision, space: Space) -> str:
    """Empty if no tier was on offer."""
    bare, saving, ends = decision.without_tier, decision.saving_per_hour, decision.saving_range_per_hour
    if decision.tier_verdict is None:
        unknown = space.market.tiers and not space.workload.trace.block_count
        return "Whether a tier would pay cannot be said from this log." * bool(unknown)
    if decision.tier_verdict == "does not pay":
        return "No tier pays: none of those on offer makes the fleet cheaper, anywhere in the range."
    none = f"no fleet of up to {space.max_gpus} GPUs meets the target without one"
    if decision.tier_verdict == "needed":
        return f"The tier is needed: {none}."
    spread = f" Across the range it saves {ends.low:,.2f} to {ends.high:,.2f} an hour." if ends else ""
    if bare and saving:
        fact = f"it saves {saving:,.2f} an hour ({saving / bare.cost_per_hour:.0%}) against the best fleet with no tier"
    else:
        fact = (
            "the plan needs none, but on some servers of the range one is cheaper"
            if bare
            else f"at the slow end, {none}"
        )
    verdict = (
        "The tier pays" if decision.tier_verdict == "pays" else "Whether a tier pays is too close to call"
    )
    return f"{verdict}: {fact}.{spread}"


def _only_range(decision: Decision) -> str:
    assert decision.plan
    cheaper = (
        one for one in decision.frontier if one.only_range and one.cost_per_hour < decision.plan.cost_per_hour
    )
    if not (fleet := next(cheaper, None)):
        return ""
    return (
        f"Only the range fails {short_name(fleet, decision.plan)} with {tiers_of(fleet) or 'no tier'}, at "
        f"{fleet.cost_per_hour:,.2f} an hour. `cachecliff calibrate` narrows the range."
    )


def _fp8(decision: Decision, space: Space) -> str:
    if any(shape.kv_dtype == "fp8" for shape in space.servers):
        return ""
    plan, other = decision.plan, decision.with_fp8_kv
    if not other or (plan and other.cost_per_hour >= plan.cost_per_hour):
        return "FP8 KV would save nothing." if plan else ""
    gain = f"save {plan.cost_per_hour - other.cost_per_hour:,.2f} an hour" if plan else "meet the target"
    return f"FP8 KV would {gain}, on {short_name(other)}. It changes the output: ask with --kv-dtype fp8."


def _excluded(one: Exclusion) -> str:
    where = f"{gpu_name(one.shape.gpu)} at {_split(one.shape.tp, one.shape.dp)}"
    idle = show_seconds(one.idle_s or 0)
    return {
        "start": one.reason,
        "memory": f"The longest request, of {one.prompt_tokens or 0:,} tokens, does not fit in the cache of {where}.",
        "ttft": f"A prompt of {one.prompt_tokens or 0:,} tokens can take {idle} on an idle {where}, with "
        "all that it can reuse already cached, and 1% of the prompts are slower still. More replicas cannot help.",
        "tpot": f"Each output token can take {idle} on an idle {where}. More replicas cannot help.",
    }[one.binds]


def _what_binds(decision: Decision, space: Space) -> list[str]:
    """The cause, and then the way out."""
    if decision.frontier:
        closest = decision.frontier[0]
        why = verdict_in_words(closest.misses, False)
        return [
            f"The closest within --max-gpus {space.max_gpus} is {fleet_in_words(closest)}, at "
            f"{closest.cost_per_hour:,.2f} an hour: {why}. "
            f"{_latency(closest)}",
            "Only the range fails it. Narrow that with `cachecliff calibrate`, or set your own --margin."
            if closest.only_range
            else _FOR_MEMORY
            if closest.latency.rejected
            else f"{_FOR_SPEED} If requests queue, raise --max-gpus.",
        ]
    if len(decision.excluded) < len(space.servers):
        return [
            f"{counted(space.max_gpus, 'GPU')} cannot even compute the prompts in time.",
            "Raise --max-gpus.",
        ]
    # The shape that came nearest says most: it passed the tests that the others failed.
    order = ("tpot", "ttft", "memory", "start")
    nearest = min(
        decision.excluded, key=lambda one: (order.index(one.binds), one.idle_s or 0, -one.shape.gpus)
    )
    way_out = _FOR_SPEED if nearest.idle_s else _FOR_MEMORY
    if nearest.idle_s and space.goal.margin is None:
        way_out += " That time is at the slow end of the range, and --margin sets your own."
    return [_excluded(nearest), *[way_out] * (nearest.binds != "start")]


def answer_in_words(decision: Decision, space: Space) -> tuple[str, ...]:
    if not space.can_plan:
        return (
            f"{decision.past_context:,} of the log's {space.workload.trace.requests:,} requests are past the context "
            f"of {space.context_tokens:,} tokens. A server refuses them, so there is no plan.",
            f"If you will extend the context, give --max-model-len {space.longest_tokens}. To plan without those "
            "requests, give --drop-past-context.",
        )
    if not (plan := decision.plan):
        lines = [f"No fleet meets {goal_in_words(space.goal)}.", *_what_binds(decision, space)]
    else:
        lines = [
            f"Buy {fleet_in_words(plan)}. It costs {plan.cost_per_hour:,.2f} an hour, which is "
            f"{show_number(plan.cost_per_million_tokens)} for a million tokens in and out.",
            f"{_latency(plan)} That meets {goal_in_words(space.goal)} [{decision.evidence}].",
            _tier_verdict(decision, space),
            _only_range(decision),
        ]
    return tuple(filter(None, [*lines, _fp8(decision, space)]))


def growth_in_words(decision: Decision) -> str:
    if (holds := decision.holds_traffic) is None:
        return ""
    room = (
        f"The plan holds less than {GROWTH[0] - 1:.0%} more users."
        if holds == 1
        else f"The plan holds {'at least ' * (holds == GROWTH[-1])}{holds - 1:.0%} more users."
    )
    if holds >= 2:
        return room
    if not (twice := decision.for_twice):
        return f"{room} No fleet of this kind within --max-gpus holds twice as many."
    return f"{room} Twice as many take {fleet_in_words(twice)}, for {twice.cost_per_hour:,.2f} an hour."


def offers_in_words(space: Space) -> str:
    gpus = (
        f"{gpu_name(name)} at {offer.cost_per_hour:,.2f}" for name, offer in space.market.gpu_offers.items()
    )
    tiers = (
        f"up to {show_bytes(offer.tier.capacity_bytes)} of {kind} at {offer.cost_per_byte_hour * 1e12:.3g} a TB"
        for kind, offer in space.market.tier_offers.items()
    )
    return f"On offer, by the hour: {listed([*gpus, *tiers, *['no tier'] * (not space.market.tiers)])}."


def warnings_of(decision: Decision, space: Space, run: Run | None) -> tuple[str, ...]:
    """`run` is the plan's, or the closest fleet's."""
    notes: dict[str, object] = {
        f"{decision.past_context:,} of the log's requests are past the context, and no fleet here serves them.": (
            decision.past_context and run
        ),
        **load_warnings(space.workload),
    }
    if decision.plan and run:
        notes |= block_warnings(space.workload.trace, run.deployment.server, run.layout) | {
            f"No measurement covers {listed(decision.untested)}, so the range is wider.": decision.untested,
            "With one more replica the target is missed, so the plan meets it partly by chance: a few requests set "
            "the p99. A tighter target gives a sturdier plan.": any(
                one.role == "one more" and "ttft" in one.misses for one in decision.frontier
            ),
            "Replies stream at under ten tokens a second. Give --target-tpot to prevent that.": (
                not space.goal.target_tpot and (decision.plan.latency.worst_tpot_s or 0) > 0.1
            ),
            "No reply in the log has a second token, so there is no TPOT and decoding takes no "
            "time. Give a typical length with --output-tokens N.": decision.plan.latency.tpot_s is None,
        }
        notes |= storage_warnings(
            run.deployment.server, [offer.tier for offer in space.market.tier_offers.values()]
        )
    return that_hold(notes)


def notes_of(decision: Decision, space: Space) -> tuple[str, ...]:
    """How much was searched, what was ruled out, and what the plan assumes of its server and of the load."""
    simulated = counted(len(decision.candidates), "fleet") + " with the true blocks" * bool(
        decision.coarse_block_tokens
    )
    search = {
        f"The search covered {decision.kinds_searched:,} of the {decision.kinds:,} kinds of fleet, and simulated "
        f"{simulated}. A kind is a GPU, a split, a router, a token budget and a set of tiers.": True,
        "The rest looked the least promising, and --effort 10 tries more.": decision.kinds_searched
        < decision.kinds,
        f"Kinds were compared with blocks of {decision.coarse_block_tokens or 0:,} tokens, and so were FP8 KV, more "
        "users and the tier's range. The table's fleets have the true blocks.": decision.coarse_block_tokens,
    }
    return (
        " ".join(that_hold(search)),
        *dict.fromkeys(map(_excluded, decision.excluded)),
        *(caveats_of(space.servers[decision.plan.shape]) if decision.plan else ()),
        *load_assumptions(space.workload),
    )


def fleet_table(fleets: Sequence[JudgedFleet]) -> Table:
    """The columns that decide come first, so that a phone shows them. The times are the worst window's."""
    plan = next((fleet for fleet in fleets if fleet.role == "plan"), None)
    rows = [["Fleet", "Cost/h", "p99 TTFT", "TPOT", "Target", "Tiers"]]
    for fleet in fleets:
        seen = fleet.latency
        rows.append(
            [
                short_name(fleet, plan),
                f"{fleet.cost_per_hour:,.2f}",
                with_range(seen.worst_ttft_p99_s, fleet.range["worst_ttft_p99_s"]),
                with_range(seen.worst_tpot_s, fleet.range["worst_tpot_s"]),
                "met: the plan" if fleet.role == "plan" else verdict_in_words(fleet.misses, fleet.only_range),
                tiers_of(fleet) or "none",
            ]
        )
    return rows


def plan_in_words(plan: "Plan", verbose: bool = False) -> str:
    check = plan.plan and f"# To check it:\n{shlex.join(['cachecliff', *plan.plan.simulate])}"
    return blocks(
        paragraphs([*plan.answer, plan.growth]),
        columns(plan.table) if plan.plan else "",
        paragraphs([plan.load_line, plan.on_offer, *plan.warnings]),
        "\n".join([*plan.settings, check or ""]).strip(),
        paragraphs(plan.notes) if verbose else "",
    )
