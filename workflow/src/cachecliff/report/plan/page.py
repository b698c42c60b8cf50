"""The page that `cachecliff plan --report` writes: the frontier, on which any fleet can be picked."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.planning.commands import shared_line, shared_words
from cachecliff.planning.fleet.decision import Allowance, JudgedFleet
from cachecliff.report.charts import Axis, Chart, Colour, Mark, Series
from cachecliff.report.page import render
from cachecliff.report.plan import text
from cachecliff.units import show_number, show_seconds

if TYPE_CHECKING:
    from cachecliff.api.planning import Plan

_COLOURS: dict[str, Colour] = {"the plan": "blue", "meets the target": "green", "misses the target": "red"}
_ROLES = {
    "plan": "the plan",
    "one more": "one more replica",
    "no tier": "the cheapest with no tier",
    "fp8 kv": "changes the output",
}


@dataclass(frozen=True)
class Choice:
    """One choice on a page: its row in the table, and what is shown when it is picked."""

    id: str
    row: Sequence[str]
    title: str
    verdict: str
    tiles: Sequence[tuple[str, str, str]]
    settings: str
    check: str


def commands_of(settings: Sequence[str], simulate: Sequence[str]) -> tuple[str, str]:
    """The lines that start the servers and the command that checks them, with no path of this machine."""
    return "\n".join(map(shared_line, settings)), shlex.join(["cachecliff", *shared_words(simulate)])


def _verdict(fleet: JudgedFleet, limits: Allowance) -> str:
    if not fleet.misses:
        return f"It meets the target{' across its range' if limits.margin is None else ', with the margin'}."
    at_an_end, seen = " at the slow end of its range", fleet.latency
    said = {
        "memory": "some requests do not fit in its cache" + at_an_end * (not seen.rejected),
        "overloaded": "its queue grows without end" + at_an_end * (not seen.overloaded),
    }
    for miss, time in text.times_of(fleet, limits).items():
        if time.limit_s:
            slow_end = show_seconds(time.high_s) + at_an_end
            found = show_seconds(time.value_s) if time.value_s > time.limit_s else slow_end
            said[miss] = f"its {miss.upper()} is {found}, against a limit of {show_seconds(time.limit_s)}"
    start = "Only its range misses the target" if fleet.only_range else "It misses the target"
    return f"{start}: {'; '.join(said[miss] for miss in fleet.misses)}."


def _card(at: int, fleet: JudgedFleet, plan: "Plan") -> Choice:
    cost = f"{fleet.cost_per_hour:,.2f}"
    times = [
        (
            one.label,
            show_seconds(one.value_s),
            f"Range: {show_seconds(one.low_s)} to {show_seconds(one.high_s)}",
        )
        for one in text.times_of(fleet, plan.limits).values()
    ]
    tiles = [
        ("Cost an hour", cost, f"{fleet.cost_per_million_tokens:.3g} a million tokens"),
        *times,
        ("Hit rate", f"{fleet.latency.hit_rate:.1%}", ""),
    ]
    beneath = ", ".join(filter(None, (text.tiers_of(fleet), _ROLES.get(fleet.role, fleet.role))))
    ttft, tpot, *_ = [*(shown for _, shown, _ in times), "–"]
    row = [text.short_name(fleet, plan.plan), beneath, cost, ttft, tpot]
    row.append(text.verdict_in_words(fleet.misses, fleet.only_range))
    words = text.fleet_in_words(fleet), _verdict(fleet, plan.limits)
    return Choice(f"fleet-{at}", row, *words, tiles, *commands_of(fleet.settings, fleet.simulate))


def _chart(plan: "Plan", miss: str) -> Chart | None:
    """Only a fleet that meets every limit has a filled mark."""
    fleets = plan.frontier
    times = {
        at: one for at, fleet in enumerate(fleets) if (one := text.times_of(fleet, plan.limits).get(miss))
    }
    if not times:
        return None
    groups: dict[str, list[int]] = {}
    for at in times:
        groups.setdefault(text.standing(fleets[at]), []).append(at)
    series = [
        Series(
            name,
            [fleets[at].cost_per_hour for at in own],
            [times[at].value_s for at in own],
            "rings" if fleets[own[0]].misses else "points",
            _COLOURS[name],
            [(times[at].low_s, times[at].high_s) for at in own],
            [text.fleet_in_words(fleets[at]) for at in own],
            [f"fleet-{at}" for at in own],
        )
        for name, own in groups.items()
    ]
    costs, (label, *_, limit_s) = [fleet.cost_per_hour for fleet in fleets], times[min(times)]
    room = 0.08 * (max(costs) - min(costs) or max(costs))
    across = Axis("Cost an hour", show_number, ends=(max(min(costs) - room, 0), max(costs) + room))
    upward = Axis(f"{label} in the worst window", show_seconds, None)
    marks = [Mark(f"limit, {show_seconds(limit_s)}", y=limit_s)] if limit_s else []
    return Chart(f"{label} against cost", across, upward, series, marks)


def plan_page(plan: "Plan") -> bytes:
    fleets = [*plan.frontier, *filter(None, [plan.with_fp8_kv])]
    cards = [_card(at, fleet, plan) for at, fleet in enumerate(fleets)]
    first = next((at for at, fleet in enumerate(plan.frontier) if fleet.role == "plan"), 0)
    charts = [chart for miss in ("ttft", "tpot") if (chart := _chart(plan, miss))]
    return render("plan.html.j2", plan=plan, cards=cards, first=first, charts=charts)
