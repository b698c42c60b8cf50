"""The answer of `compare` in words and a table."""

import math
import shlex
from typing import TYPE_CHECKING

from cachecliff.calibration.ranges import Change
from cachecliff.planning.changes import USERS
from cachecliff.planning.commands import shared_words
from cachecliff.report.plan.text import goal_in_words, verdict_in_words, with_range
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.units import show_seconds
from cachecliff.wording import listed, that_hold

if TYPE_CHECKING:
    from cachecliff.api.comparison import Compared, Comparison

NOTICEABLE = 0.02
_TIMES = {"ttft_p99_s": "the p99 TTFT", "ttft_mean_s": "the mean TTFT", "tpot_mean_s": "the mean TPOT"}


def _share(change: float) -> str:
    return f"×{1 + change:,.0f}" if change >= 9 else f"{round(100 * change):+}%".replace("+0%", "0%")


def change_in_words(change: Change) -> str:
    return (
        "–"
        if math.isnan(change.value)
        else f"{_share(change.value)} ({_share(change.low)} to {_share(change.high)})"
    )


def users_in_words(held: float | None) -> str:
    if held is None:
        return "–"
    return f"under ×{USERS[0]:g}" if not held else f"×{held:g}{' or more' * (held == USERS[-1])}"


def label(option: "Compared") -> str:
    return shlex.join(shared_words(option.changed)) or "as it is"


def _helps(option: "Compared", base: "Compared") -> bool:
    """It holds more users, or it is faster across the range and holds no fewer."""
    assert option.change
    more = (option.users_held or 0) - (base.users_held or 0)
    changes = [option.change[key] for key in _TIMES]
    faster = any(one.high < 0 and one.value < -NOTICEABLE for one in changes)
    return option.simulation.rejected <= base.simulation.rejected and (more > 0 or (more == 0 and faster))


def _best(comparison: "Comparison") -> "Compared | None":
    """A change to the model's output is never the advice, unless it was asked about."""
    helping = (one for one in comparison.options if _helps(one, comparison.base))
    return next((one for one in helping if one.lever != "FP8 KV"), None)


def _gain(option: "Compared", base: "Compared") -> str:
    assert option.change
    moved = [
        f"{name} by {change_in_words(option.change[key])}"
        for key, name in _TIMES.items()
        if abs(option.change[key].value) >= NOTICEABLE
    ]
    after, before = users_in_words(option.users_held), users_in_words(base.users_held)
    held = f" The fleet then holds {after} the users, against {before} today."
    return f"It changes {listed(moved) or 'no time by much'}.{held * (option.users_held is not None)}"


def answer_in_words(comparison: "Comparison") -> tuple[str, ...]:
    base, goal, seen = comparison.base, comparison.goal, comparison.base.simulation
    given = any(option.lever == "given" for option in comparison.options)
    if best := _best(comparison):
        first = f"{'The best of these is' if given else 'Change to'} {label(best)}. {_gain(best, base)}"
        if best.misses is not None:
            first += f" It {'misses' if best.misses else 'meets'} the target."
    else:
        first = f"Keep the fleet as it is. {'None of these' if given else 'No change'} is clearly better."
    fp8 = any(option.lever == "FP8 KV" and _helps(option, base) for option in comparison.options)
    tpot = "" if math.isnan(seen.tpot_s.mean) else f" and the mean TPOT is {show_seconds(seen.tpot_s.mean)}"
    today = (
        f"Today {'it is overloaded: ' * seen.overloaded}the p99 TTFT is {show_seconds(seen.ttft_s.p99)}{tpot}"
    )
    if base.misses is None:
        held = "With no target given, users are held while the times stay within 10% of today's."
    else:
        met = "misses" if base.misses else "meets"
        held = f"The target is {goal_in_words(goal)}, in the worst window. Today's fleet {met} it."
    lines = (
        first,
        f"{today} [{seen.evidence}]. {held}",
        "FP8 KV helps, but changes the model's output." * fp8,
    )
    return tuple(filter(None, lines))


def comparison_table(comparison: "Comparison") -> Table:
    """The base's own times, and then each option's change in them."""
    base, seen = comparison.base, comparison.base.simulation
    assert seen.range
    tpot_s = None if math.isnan(seen.tpot_s.mean) else seen.tpot_s.mean
    times = [
        with_range(seen.ttft_s.p99, seen.range["ttft_p99_s"]),
        with_range(tpot_s, seen.range["tpot_mean_s"]),
    ]
    rows = [["Change", "p99 TTFT", "Mean TPOT", "Users", "Target", "Flags"]]
    for number, one in enumerate((base, *comparison.options)):
        if one.change:
            times = [change_in_words(one.change[key]) for key in ("ttft_p99_s", "tpot_mean_s")]
        name = {"base": "today", "given": f"option {number}"}.get(one.lever, one.lever)
        state = that_hold({"memory": one.simulation.rejected, "overloaded": one.simulation.overloaded})
        verdict = verdict_in_words(one.misses or state, False) if state or one.misses is not None else ""
        rows.append([name, *times, users_in_words(one.users_held), verdict, label(one) * bool(one.changed)])
    return rows if any(row[4] for row in rows[1:]) else [[*row[:4], row[5]] for row in rows]


def comparison_in_words(comparison: "Comparison", verbose: bool = False) -> str:
    base, sides = comparison.base.simulation, (comparison.base, *comparison.options)
    untested = dict.fromkeys(phrase for one in sides for phrase in one.simulation.untested)
    uncovered = f"No measurement covers {listed(list(untested))}." * bool(untested)
    best = _best(comparison)
    commands = [*best.settings, "# To check it:", shlex.join(["cachecliff", *best.simulate])] if best else []
    return blocks(
        paragraphs(comparison.answer),
        columns(comparison_table(comparison)),
        paragraphs([comparison.load_line, *base.warnings, uncovered]),
        "\n".join(commands if verbose else commands[-2:]),
        paragraphs(base.assumptions) if verbose else "",
    )
