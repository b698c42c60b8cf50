"""A decision joined to its sentences and commands: what `cachecliff.plan` returns."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from cachecliff.evidence import Evidence
from cachecliff.planning.fleet.candidates import Fleet, Latency, Limits, Trial
from cachecliff.planning.fleet.plan import Decision
from cachecliff.planning.fleet.space import Space
from cachecliff.report.plan import text
from cachecliff.report.plan.commands import settings, simulate_arguments
from cachecliff.report.sizing.timing import error_in_words
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.serving.accuracy import ExpectedError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Option(Fleet):
    """A fleet that met the target in simulation. `simulate` is the command's arguments that show it again."""

    latency: Latency
    simulate: list[str]


@dataclass(frozen=True, repr=False)
class Plan:
    """The cheapest fleet that holds the target, and its rivals. docs/planning.md explains each field."""

    plan: Option | None
    alternatives: tuple[Option, ...]
    without_tier: Option | None
    saving_per_hour: float | None
    holds_traffic: float | None
    for_twice: Option | None
    limits: Limits
    error: ExpectedError
    requests: int
    past_context: int
    evidence: Evidence
    answer: tuple[str, ...]
    growth: str
    table: Table
    settings: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    candidates: tuple[Trial, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"format": "cachecliff.plan", "version": 1, **asdict(self)}

    def to_frame(self) -> "pd.DataFrame":
        """Every fleet that was simulated. One that was stopped early has no latency."""
        import pandas as pd

        return pd.DataFrame(map(candidate_row, self.candidates))

    def __repr__(self) -> str:
        return "<Plan: " + "\n ".join((*self.answer, *self.warnings)) + ">"


def candidate_row(trial: Trial) -> dict[str, Any]:
    sizes = {f"{'shared_' * t.shared}{t.kind}_bytes": t.capacity_bytes for t in trial.fleet.tiers}
    fleet = {key: value for key, value in vars(trial.fleet).items() if key != "tiers"}
    return fleet | {"meets": trial.meets} | (vars(trial.latency) if trial.latency else {}) | sizes


def plan_of(decision: Decision, space: Space, log: Sequence[str]) -> Plan:
    """`log` is the log's files and the flags that read them, for the `simulate` commands."""

    def option(trial: Trial, traffic: float = 1.0) -> Option:
        assert trial.latency
        workload = space.workload if traffic == 1 else space.workload.scaled(traffic)
        arguments = simulate_arguments(space, trial.fleet, log, workload)
        return Option(**vars(trial.fleet), latency=trial.latency, simulate=arguments)

    best, bare = decision.best, decision.without_tier
    rivals = dict.fromkeys(trial for trial in (*decision.runners_up, bare) if trial and trial != best)
    others = sorted(rivals, key=lambda trial: trial.fleet.cost_per_hour)
    searched = f"{len(decision.trials):,} fleets were simulated. {error_in_words(decision.error)}"
    return Plan(
        plan=option(best) if best else None,
        alternatives=tuple(map(option, others)),
        without_tier=option(bare) if bare else None,
        saving_per_hour=text.saving_per_hour(decision),
        holds_traffic=decision.holds_traffic,
        for_twice=option(decision.for_twice, 2) if decision.for_twice else None,
        limits=decision.limits,
        error=decision.error,
        requests=decision.requests,
        past_context=decision.past_context,
        evidence=decision.evidence,
        answer=tuple(text.answer_in_words(decision, space)),
        growth=text.growth_in_words(decision),
        table=text.fleet_table([best, *others]) if best else [],
        settings=tuple(settings(space, best.fleet)) if best else (),
        warnings=text.warnings_of(decision, space),
        notes=(searched, *text.notes_of(decision, space)),
        candidates=decision.trials,
    )


def plan_in_words(plan: Plan, verbose: bool = False) -> str:
    check = plan.plan and f"# To check it:\n{shlex.join(['cachecliff', *plan.plan.simulate])}"
    return blocks(
        paragraphs([*plan.answer, *plan.warnings]),
        columns(plan.table) if plan.table else "",
        paragraphs([plan.growth]),
        "\n".join([*plan.settings, check or ""]).strip(),
        paragraphs(plan.notes) if verbose else "",
    )
