"""The page that `cachecliff plan --report` writes: the frontier, on which any fleet can be picked."""

import math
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
from cachecliff.wording import listed

if TYPE_CHECKING:
    from cachecliff.api.planning import Plan

_CHOSEN: tuple[str, Colour] = ("the plan", "blue")
_MET: tuple[str, Colour] = ("meets the target", "green")
_MISSED: tuple[str, Colour] = ("misses the target", "red")
_ROLES = {
    "plan": "the plan",
    "one more": "one more replica",
    "no tier": "the cheapest with no tier",
    "fp8 kv": "with FP8 KV, which changes the output",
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


def _times(
    fleet: JudgedFleet, limits: Allowance
) -> dict[str, tuple[str, float, tuple[float, float], float | None]]:
    """By the name of its miss: each time's label, value, range and limit."""
    seen, ends = fleet.latency, fleet.range
    times = {"ttft": ("p99 TTFT", seen.worst_ttft_p99_s, ends["worst_ttft_p99_s"], limits.ttft_p99_s)}
    if seen.worst_tpot_s is None:
        return {**times}
    return {**times, "tpot": ("mean TPOT", seen.worst_tpot_s, ends["worst_tpot_s"], limits.tpot_s)}


def _verdict(fleet: JudgedFleet, limits: Allowance) -> str:
    if not fleet.misses:
        return "It meets the target" + (
            " across its range." if limits.margin is None else ", with the margin."
        )
    said = {"memory": "some requests do not fit in its cache", "overloaded": "its queue grows without end"}
    for miss, (label, value, (_, high), limit) in _times(fleet, limits).items():
        if limit:
            at = (
                f"{show_seconds(value)}"
                if value > limit
                else f"{show_seconds(high)} at the slow end of its range"
            )
            said[miss] = f"its {label} is {at}, against a limit of {show_seconds(limit)}"
    start = (
        "The prediction meets the target, but its range does not"
        if fleet.only_range
        else "It misses the target"
    )
    return f"{start}: {listed([said[miss] for miss in fleet.misses])}."


def _card(at: int, fleet: JudgedFleet, limits: Allowance, beside: JudgedFleet | None) -> Choice:
    times, role = _times(fleet, limits).values(), _ROLES.get(fleet.role, fleet.role)
    tiles = [
        (
            "Cost an hour",
            f"{fleet.cost_per_hour:,.2f}",
            f"{fleet.cost_per_million_tokens:.3g} a million tokens",
        ),
        *(
            (
                label.replace("mean", "Mean"),
                show_seconds(value),
                f"{show_seconds(low)} to {show_seconds(high)}",
            )
            for label, value, (low, high), _ in times
        ),
        ("Hit rate", f"{fleet.latency.hit_rate:.1%}", ""),
    ]
    outcome = text.verdict_in_words(fleet.misses, fleet.only_range)
    row = [
        text.short_name(fleet, beside),
        role,
        tiles[0][1],
        tiles[1][1],
        tiles[2][1] if len(times) > 1 else "–",
        outcome,
    ]
    commands = commands_of(fleet.settings, fleet.simulate)
    return Choice(f"fleet-{at}", row, text.fleet_in_words(fleet), _verdict(fleet, limits), tiles, *commands)


def _chart(plan: "Plan", miss: str) -> Chart | None:
    """Only a fleet that meets every limit has a filled mark."""
    known = {
        at: one for at, fleet in enumerate(plan.frontier) if (one := _times(fleet, plan.limits).get(miss))
    }
    if not known:
        return None
    fleets, (label, *_, limit) = plan.frontier, next(iter(known.values()))
    groups: dict[tuple[str, Colour], list[int]] = {}
    for at in known:
        missed, chosen = fleets[at].misses, fleets[at].role == "plan"
        groups.setdefault(_MISSED if missed else _CHOSEN if chosen else _MET, []).append(at)
    series = [
        Series(
            name,
            [fleets[at].cost_per_hour for at in own],
            [known[at][1] for at in own],
            "rings" if (name, colour) == _MISSED else "points",
            colour,
            [known[at][2] for at in own],
            [text.fleet_in_words(fleets[at]) for at in own],
            [f"fleet-{at}" for at in own],
        )
        for (name, colour), own in groups.items()
    ]
    costs = [fleet.cost_per_hour for fleet in fleets]
    room = 0.08 * (max(costs) - min(costs) or max(costs))
    across = Axis("Cost an hour", show_number, ends=(max(min(costs) - room, 0), max(costs) + room))
    marks = [Mark(f"limit, {show_seconds(limit)}", y=limit)] if limit and math.isfinite(limit) else []
    return Chart(
        f"Cost against {label}",
        across,
        Axis(f"{label} in the worst window", show_seconds, None),
        series,
        marks,
    )


def plan_page(plan: "Plan") -> bytes:
    others = [fleet for fleet in (plan.with_fp8_kv,) if fleet]
    cards = [_card(at, fleet, plan.limits, plan.plan) for at, fleet in enumerate((*plan.frontier, *others))]
    first = next((at for at, fleet in enumerate(plan.frontier) if fleet.role == "plan"), 0)
    charts = [chart for miss in ("ttft", "tpot") if (chart := _chart(plan, miss))]
    return render("plan.html.j2", plan=plan, cards=cards, first=first, charts=charts)
