"""`plan`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.planning.commands import log_arguments, shared_document
from cachecliff.planning.fleet.decision import Decision, JudgedFleet, decide
from cachecliff.planning.fleet.fleets import Trial
from cachecliff.planning.fleet.question import Question
from cachecliff.planning.fleet.space import Space
from cachecliff.records import document
from cachecliff.report.load import load_line
from cachecliff.report.plan import text
from cachecliff.report.terminal import Table
from cachecliff.simulator import workload_of

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Plan", "plan"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan(Decision):
    """The cheapest fleet that holds the target, and those around it. docs/planning.md explains each field."""

    model: str
    error: dict[str, float] | None
    """How far the slow end of the range is above the predicted mean `ttft` and `tpot`, as shares."""
    answer: tuple[str, ...]
    growth: str
    table: Table
    load_line: str
    on_offer: str
    settings: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, space: Space, coarse: Space | None = None) -> "Plan":
        decision, space = decide(space, coarse)
        shown = decision.plan or next(iter(decision.frontier), None)
        run = space.run_of(shown) if shown else None
        return cls(
            **vars(decision),
            model=space.model.name,
            error=_error(shown) if shown else None,
            answer=text.answer_in_words(decision, space),
            growth=text.growth_in_words(decision),
            table=text.fleet_table(decision.frontier),
            load_line=load_line(run) if run else "",
            on_offer=text.offers_in_words(space),
            settings=decision.plan.settings if decision.plan else (),
            warnings=text.warnings_of(decision, space, run),
            notes=text.notes_of(decision, space),
        )

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints. Its commands hold no absolute path."""
        return document("plan", **shared_document(asdict(self)))

    def to_frame(self) -> "pd.DataFrame":
        """Every fleet that the search simulated. One that was stopped early has no latency."""
        import pandas as pd

        return pd.DataFrame(map(_row, self.candidates))

    def __repr__(self) -> str:
        return "<Plan: " + "\n ".join((*self.answer, *self.warnings)) + ">"


def _error(fleet: JudgedFleet) -> dict[str, float]:
    means = {"ttft": fleet.latency.ttft_mean_s, "tpot": fleet.latency.tpot_s}
    return {name: fleet.range[f"{name}_mean_s"].high / mean_s - 1 for name, mean_s in means.items() if mean_s}


def _row(trial: Trial) -> dict[str, Any]:
    fleet = {key: value for key, value in vars(trial.fleet).items() if key not in ("tiers", "prefill")}
    if trial.fleet.prefill:
        fleet |= {f"prefill_{key}": value for key, value in vars(trial.fleet.prefill).items()}
    sizes = {f"{'shared_' * t.shared}{t.kind}_bytes": t.capacity_bytes for t in trial.fleet.tiers}
    return (
        fleet
        | {"end": trial.end, "meets": trial.meets}
        | (vars(trial.latency) if trial.latency else {})
        | sizes
    )


def plan(
    log: Log,
    model: str | os.PathLike[str],
    gpus: str | Sequence[str] | Mapping[str, str],
    target_p99: str,
    *,
    on_trial: Callable[[Trial], None] | None = None,
    **keys: Any,
) -> Plan:
    """The cheapest fleet that holds a p99 TTFT on this log, confirmed by simulation.

    The other keywords are the flags of `cachecliff plan`, in its spellings: `gpus=["h100=2.50/h"]`,
    `tiers=["ddr=1TB,price=4/GB"]`, `target_tpot="50ms"`, `sessions=64`. `on_trial` is told of each simulation.
    """
    question = Question.of({"model": model, "gpus": gpus, "target_p99": target_p99} | without_reading(keys))
    trace = read_log(log, keys)
    space = Space(replace(question, log=log_arguments(trace)), workload_of(trace, question.load), on_trial)
    return Plan.of(space)
