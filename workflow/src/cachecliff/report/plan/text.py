"""A decision in plain words: what to buy, what it saves, how sure that is, and what binds if nothing will do."""

from pathlib import PurePath

from cachecliff.planning.fleet.candidates import Exclusion, Fleet, Trial
from cachecliff.planning.fleet.plan import GROWTH, Decision, is_one_burst
from cachecliff.planning.fleet.space import Space
from cachecliff.report.load import block_warnings, log_warnings
from cachecliff.report.servers import caveats_of
from cachecliff.report.terminal import Table
from cachecliff.simulator.layout import layout_of
from cachecliff.units import show_bytes, show_seconds
from cachecliff.wording import counted, that_hold

_FOR_SPEED = "Try a looser target, a faster GPU, FP8 weights, or more GPUs in a replica with --tp."
_FOR_MEMORY = "Try a GPU with more memory, an FP8 --dtype or --kv-dtype, or more GPUs in a replica with --tp."


def gpu_name(typed: str) -> str:
    """A GPU's file is named without its folder, because the answer also goes on pages that are shared."""
    return PurePath(typed).name


def _split(tp: int, dp: int) -> str:
    return f"TP {tp}" + (f", DP {dp}" if dp > 1 else "")


def _tiers(fleet: Fleet) -> str:
    return " and ".join(
        f"{show_bytes(tier.capacity_bytes)} of {tier.kind}"
        + ("" if fleet.replicas == 1 else " shared by all" if tier.shared else " for each")
        for tier in fleet.tiers
    )


def fleet_in_words(fleet: Fleet) -> str:
    replicas = f"{counted(fleet.replicas, 'replica')} at {_split(fleet.tp, fleet.dp)}"
    routing = f" and {fleet.routing} routing" if fleet.replicas * fleet.dp > 1 else ""
    return f"{fleet.gpus} × {gpu_name(fleet.gpu)} as {replicas}, with {_tiers(fleet) or 'no tier'}{routing}"


def _latency(trial: Trial) -> str:
    assert trial.latency
    tpot = f" and a mean TPOT of {show_seconds(trial.latency.tpot_s)}" if trial.latency.tpot_s else ""
    return f"a p99 TTFT of {show_seconds(trial.latency.ttft_p99_s)}{tpot}"


def _target(space: Space) -> str:
    keys = space.question
    tpot = f" and a mean TPOT of {show_seconds(keys.target_tpot)}" if keys.target_tpot else ""
    return f"a p99 TTFT of {show_seconds(keys.target_p99)}{tpot}"


def saving_per_hour(decision: Decision) -> float | None:
    if not (decision.best and decision.without_tier):
        return None
    return round(decision.without_tier.fleet.cost_per_hour - decision.best.fleet.cost_per_hour, 6)


def tier_verdict(decision: Decision, space: Space) -> str:
    """Whether a tier pays. Empty if none was on offer, or if there is no plan."""
    if not (space.tiers and decision.best):
        return ""
    if not space.workload.trace.block_count:
        return "Whether a tier would pay cannot be said from this log."
    if not decision.best.fleet.tiers:
        return "No tier pays: none of those on offer makes the fleet cheaper."
    if not decision.without_tier:
        return f"The tier is needed: no fleet of up to {space.question.max_gpus} GPUs meets the target without one."
    other, saving = decision.without_tier.fleet, saving_per_hour(decision) or 0
    return (
        f"The tier pays: it saves {saving:,.2f} an hour ({saving / other.cost_per_hour:.0%}) against the best fleet "
        f"with no tier, which is {other.gpus} × {gpu_name(other.gpu)} at {_split(other.tp, other.dp)}."
    )


def _excluded(one: Exclusion, space: Space) -> str:
    where = f"{gpu_name(one.shape.gpu)} at {_split(one.shape.tp, one.shape.dp)}"
    idle = show_seconds(one.idle_s or 0)
    return {
        "weights": f"The weights of {space.model.name} do not fit on {where}.",
        "memory": f"The longest request, of {one.prompt_tokens or 0:,} tokens, does not fit beside the weights "
        f"on {where}.",
        "ttft": f"A prompt of {one.prompt_tokens or 0:,} tokens takes {idle} on an idle {where}, with all that it can "
        "reuse already cached, and 1% of the prompts are slower still. More replicas cannot help.",
        "tpot": f"Each output token takes {idle} on an idle {where}. More replicas cannot help.",
    }[one.binds]


def _what_binds(decision: Decision, space: Space) -> list[str]:
    """The cause, and then the way out."""
    if closest := decision.closest:
        rejects = f" It rejects {closest.rejected:,} requests for lack of memory." if closest.rejected else ""
        return [
            f"The closest within --max-gpus {space.question.max_gpus} is {fleet_in_words(closest.fleet)}. "
            f"It gives {_latency(closest)}.{rejects}",
            _FOR_MEMORY if closest.rejected else f"{_FOR_SPEED} If requests queue, raise --max-gpus.",
        ]
    if len(decision.excluded) < len(space.servers):
        return ["No replica that was tried has room for a single one of the requests.", _FOR_MEMORY]
    # The shape that came nearest says most: it passed the tests that the others failed.
    order = ("tpot", "ttft", "memory", "weights")
    nearest = min(decision.excluded, key=lambda one: (order.index(one.binds), one.idle_s or 0, -one.shape.tp))
    return [_excluded(nearest, space), _FOR_SPEED if nearest.idle_s else _FOR_MEMORY]


def _margin(decision: Decision, space: Space) -> str:
    limits, keys = decision.limits, space.question
    tpot = f" and {limits.tpot_margin:.0%} on TPOT" if keys.target_tpot else ""
    why = ", which is the model's validated error" if keys.margin is None else ""
    return f"a margin of {limits.ttft_margin:.0%} on TTFT{tpot}{why}"


def answer_in_words(decision: Decision, space: Space) -> list[str]:
    if not (best := decision.best):
        return [
            f"No fleet meets {_target(space)} with {_margin(decision, space)}.",
            *_what_binds(decision, space),
        ]
    return [
        f"Buy {fleet_in_words(best.fleet)}. It costs {best.fleet.cost_per_hour:,.2f} an hour.",
        f"Simulated on the log, it gives {_latency(best)} [{decision.evidence}]. "
        f"That meets {_target(space)} with {_margin(decision, space)}.",
        *filter(None, [tier_verdict(decision, space)]),
    ]


def growth_in_words(decision: Decision) -> str:
    if (holds := decision.holds_traffic) is None:
        return ""
    room = (
        f"It holds less than {GROWTH[0] - 1:.0%} more traffic."
        if holds == 1
        else f"It holds {'at least ' * (holds == GROWTH[-1])}{holds - 1:.0%} more traffic."
    )
    if not decision.for_twice:
        return f"{room} No fleet of this kind within --max-gpus holds twice the traffic."
    twice = decision.for_twice.fleet
    if decision.best and twice == decision.best.fleet:
        return room if holds >= 2 else f"{room} The same fleet serves twice the traffic."
    return f"{room} Twice the traffic takes {fleet_in_words(twice)}, for {twice.cost_per_hour:,.2f} an hour."


def warnings_of(decision: Decision, space: Space) -> tuple[str, ...]:
    keys, workload, error = space.question, space.workload, decision.error
    notes: dict[str, object] = {
        "The log's conversations all start at once, so this sizes for one burst and not for a steady load. Give "
        f"{'--concurrency' if workload.trace.conversations is None else '--sessions'} N to keep N of them "
        "running.": is_one_burst(workload),
        **log_warnings(workload.trace, spread=not workload.clients and workload.load.ties == "spread"),
        f"{decision.past_context:,} of the {decision.requests:,} requests are past {space.model.name}'s context of "
        f"{space.model.context_tokens:,} tokens. A server refuses them, so no fleet here serves them.": (
            decision.past_context
        ),
        f"The log has fewer than {workload.clients:,} clients' worth of work, so the load is lighter than asked. "
        "Add copies with --repeat N.": workload.clients > len(workload.openers),
    }
    if decision.best and (seen := decision.best.latency):
        ttft_spare = keys.target_p99 / seen.ttft_p99_s - 1
        tpot_spare = keys.target_tpot / seen.tpot_s - 1 if keys.target_tpot and seen.tpot_s else error.tpot
        deployment, trace = space.deployment(decision.best.fleet), workload.trace
        if trace.block_count:
            notes |= block_warnings(trace, deployment.server, layout_of(deployment, trace.block_tokens))
        notes |= {
            f"The margin is thin: the TTFT has {ttft_spare:.0%} to spare, and the model's error is {error.ttft:.0%}.": (
                ttft_spare < error.ttft
            ),
            f"The margin is thin: the TPOT has {tpot_spare:.0%} to spare, and the model's error is {error.tpot:.0%}.": (
                tpot_spare < error.tpot
            ),
            f"The room for traffic is thin: a server that is {error.tpot:.0%} slower than modelled, which is the "
            "model's error, could miss the target.": (decision.holds_traffic or GROWTH[-1]) - 1 < error.tpot,
            "The queue grows through the log, so a longer one would miss the target.": seen.overloaded,
            "No reply in the log has a second token, so there is no TPOT and decoding takes no "
            "time. Give a typical length with --output-tokens N.": seen.tpot_s is None,
            "No --target-tpot was given, so the fleet may stream its replies slowly.": not keys.target_tpot,
        }
    return that_hold(notes)


def notes_of(decision: Decision, space: Space) -> list[str]:
    """What was ruled out, and what the plan assumes of its server and of the log."""
    trace = space.workload.trace
    return [
        *(_excluded(one, space) for one in decision.excluded),
        *(caveats_of(space.servers[decision.best.fleet.shape]) if decision.best else ()),
        *(note for note in trace.assumptions if note not in trace.warnings),
    ]


def fleet_table(trials: list[Trial]) -> Table:
    """The columns that decide come first, so that a phone shows them."""
    rows = [["Fleet", "Cost/h", "p99 TTFT", "TPOT", "Tiers", "Hit rate", "Routing"]]
    for trial in trials:
        fleet, seen = trial.fleet, trial.latency
        assert seen
        tiers = [f"{show_bytes(t.capacity_bytes)} {t.kind}{' shared' * t.shared}" for t in fleet.tiers]
        name = f"{fleet.gpus} × {gpu_name(fleet.gpu)}, {_split(fleet.tp, fleet.dp)}"
        times = [show_seconds(seen.ttft_p99_s), show_seconds(seen.tpot_s) if seen.tpot_s else "–"]
        rows.append([name, f"{fleet.cost_per_hour:,.2f}", *times, ", ".join(tiers) or "none"])
        rows[-1] += [f"{seen.hit_rate:.1%}", fleet.routing]
    return rows
