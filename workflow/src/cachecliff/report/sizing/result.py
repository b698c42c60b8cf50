"""A sizing joined to its sentences: what `cachecliff.size` returns."""

from dataclasses import InitVar, asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cachecliff.closed_form.demand import Demand
from cachecliff.closed_form.scenario import Scenario
from cachecliff.planning.answer import LogFacts, Outcome, Sized
from cachecliff.planning.sizing import size_demand, trace_of
from cachecliff.planning.variants import variants_of
from cachecliff.records import document
from cachecliff.report.sizing import notes
from cachecliff.report.sizing.advice import recommend
from cachecliff.report.sizing.timing import stated

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Variant:
    """The scenario with one thing changed."""

    label: str
    outcome: Outcome


@dataclass(frozen=True)
class DescribedLog(LogFacts):
    band: str
    """Where the exact curve lies against the two bounds."""


@dataclass(frozen=True, repr=False)
class Sizing(Sized):
    """The tiers to buy, and the figures behind that advice. docs/sizing.md explains each field."""

    log: DescribedLog | None
    name: str
    load: str
    recommendation: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """The assumptions, and then the warnings."""
    demand: InitVar[Demand | None] = None

    def __post_init__(self, demand: Demand | None) -> None:
        vars(self)["_demand"] = demand

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """Each replays the log again, so none is computed until it is asked for."""
        found = variants_of(demand) if (demand := vars(self)["_demand"]) else ()
        return tuple(Variant(notes.change_in_words(keys), outcome) for keys, outcome in found)

    def as_dict(self) -> dict[str, Any]:
        variants = tuple(map(asdict, self.variants))
        return document("sizing", **asdict(self), variants=variants)

    def to_frame(self) -> "pd.DataFrame":
        """The reuse at each capacity: the two bounds and, for a log, the exact figure."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.reuse_curve))

    def __repr__(self) -> str:
        return f"<Sizing of {self.name} for {self.server}\n {self.recommendation}>"


def sizing_of(scenario: Scenario, demand: Demand) -> Sizing:
    sized = size_demand(scenario, demand)
    log = sized.log and DescribedLog(**vars(sized.log), band=notes.band_in_words(sized.reuse_curve))
    warnings = notes.warnings_of(sized, demand)
    trace, workload = trace_of(demand), scenario.workload
    prompts = (
        (workload.prompt_tokens if workload else None) if trace is None else trace.prompt_tokens.astype(float)
    )
    return Sizing(
        **vars(replace(sized, log=log, validation=stated(sized.validation, demand.server, prompts))),
        name=scenario.name or notes.name_of(sized),
        load=notes.load_in_words(demand),
        recommendation=recommend(sized, demand),
        warnings=warnings,
        notes=(*notes.assumptions_of(demand), *warnings),
        demand=demand,
    )
