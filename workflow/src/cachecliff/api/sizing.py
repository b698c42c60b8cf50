"""`size` and `sweep_ttft`."""

import shlex
from dataclasses import InitVar, asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cachecliff import settings
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.api.simulation import refuse_keys_of_a_log
from cachecliff.closed_form.retrieval import effective_tier
from cachecliff.closed_form.working_sets import WorkingSets
from cachecliff.errors import InputError
from cachecliff.planning.commands import log_arguments, shared_words
from cachecliff.planning.sizing.assumed import WorkloadSizer
from cachecliff.planning.sizing.choice import grid_of, size_tiers, with_default_tiers
from cachecliff.planning.sizing.logged import LogSizer
from cachecliff.planning.sizing.options import Outcome, Sized, TierOption
from cachecliff.planning.sizing.sizer import Sizer
from cachecliff.records import document
from cachecliff.report.load import load_line
from cachecliff.report.sizing import text
from cachecliff.report.sizing.timing import Validation, validation_of
from cachecliff.reuse import arrange
from cachecliff.reuse.controls import Replay
from cachecliff.simulator import Load
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.scenario import Scenario
from cachecliff.simulator.spec import deployment_of
from cachecliff.traces.options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Sizing", "size", "sweep_ttft"]


@dataclass(frozen=True)
class Variant:
    """The sizes that are shown, with one other thing changed."""

    label: str
    outcome: Outcome


@dataclass(frozen=True, repr=False)
class Sizing(Sized):
    """The tiers to buy, and the figures behind that advice. docs/sizing.md explains each field."""

    validation: Validation
    name: str
    load: str
    load_line: str
    """For a log: its requests, span and rate, and what was left out."""
    recommendation: str
    next_command: list[str]
    """The arguments of a `plan`, if more GPUs or another load could do what no tier can."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """The assumptions, and then the warnings."""
    sizer: InitVar[Sizer]

    def __post_init__(self, sizer: Sizer) -> None:
        vars(self)["_sizer"] = sizer

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """For a log each is a simulation, so this and `grid` are computed when first read."""
        found = vars(self)["_sizer"].variants(self.shown.sizes_bytes)
        return tuple(Variant(text.change_in_words(keys), outcome) for keys, outcome in found)

    @cached_property
    def grid(self) -> tuple[TierOption, ...]:
        """Every combination of a few sizes for each tier, the last tier's changing fastest. `shown` is among them."""
        return grid_of(self, vars(self)["_sizer"])

    @property
    def shared_command(self) -> str:
        return shlex.join(["cachecliff", *shared_words(self.next_command)]) if self.next_command else ""

    def as_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = asdict(self) | {"next_command": shared_words(self.next_command)}
        fields |= {key: fields["given"][key] for key in ("outcome", "bounds", "collapse")}
        if self.simulated:
            fields["simulated"]["ttft_s"] = self.simulated.ttft_mean_s
        return document("sizing", **fields, variants=tuple(map(asdict, self.variants)))

    def to_frame(self) -> "pd.DataFrame":
        """The reuse at each capacity: the two bounds and, for a log, the exact figure."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.reuse_curve))

    def __repr__(self) -> str:
        return f"<Sizing of {self.name} for {self.server}\n {self.recommendation}>"


def size(scenario: Scenario, trace: "Log | None" = None, **keys: Any) -> Sizing:
    """Size a scenario's tiers. A log takes the place of its workload, and is answered by simulation.

    The keywords are the flags that read a log, arrange it and set its load, such as `sessions=64`.
    """
    arranging = {key: keys.pop(key, None) for key in ("interleave", "regroup")}
    settings.refuse_unknown(without_reading(keys), Load)
    filled = with_default_tiers(scenario)
    deployment = deployment_of(filled.keys)
    layout_of(deployment, None)  # Refuses a model that does not fit before a long log is read.
    sizer: Sizer
    if trace is None:
        refuse_keys_of_a_log(keys | arranging, Load, ReadOptions, Replay)
        sizer, log = WorkloadSizer(filled, deployment), ["LOG"]
        prompts: Any = sizer.sets.workload.prompt_tokens
    else:
        load, replay = settings.build(Load, keys), settings.build(Replay, arranging)
        read = read_log(trace, keys, lengths_only=False)
        arranged = arrange(
            read, order="time", interleave=replay.interleave, requests=load.requests, regroup=replay.regroup
        )
        sizer, prompts = LogSizer(filled, deployment, arranged, load), arranged.prompt_tokens.astype(float)
        log = [*log_arguments(read), *settings.as_flags(keys, Load)]
    sized = size_tiers(sizer, default_tiers=not scenario.tiers)
    sized = replace(sized, log=sized.log and replace(sized.log, band=text.band_in_words(sized.reuse_curve)))
    needs_gpus = not sized.recommended and (sized.target.timed or not sized.unlimited.sustainable)
    warnings = text.warnings_of(sized, sizer)
    return Sizing(
        **vars(sized),
        validation=validation_of(
            sizer.server, None if sized.log and sized.log.past_context else prompts, sized.untested
        ),
        name=scenario.name or text.name_of(sized),
        load=text.load_in_words(sizer),
        load_line=load_line(sizer.first_run) if isinstance(sizer, LogSizer) else "",
        recommendation=text.recommendation(sized),
        next_command=text.plan_arguments(sizer, log) if needs_gpus else [],
        warnings=warnings,
        notes=(*text.assumptions_of(sizer), *warnings),
        sizer=sizer,
    )


def sweep_ttft(
    scenario: Scenario, capacity_bytes: ArrayLike, bandwidth_bytes_per_s: ArrayLike
) -> NDArray[np.float64]:
    """The workload's TTFT in seconds as the first tier's capacity and nominal bandwidth vary.

    The two broadcast. The TTFT is infinite where the load cannot be sustained.
    """
    capacities, bandwidths = np.broadcast_arrays(
        np.asarray(capacity_bytes, float), np.asarray(bandwidth_bytes_per_s, float)
    )
    if not (np.all(capacities >= 0) and np.all(bandwidths > 0)):
        raise InputError("a sweep needs capacities of zero or more, and bandwidths above zero.")
    sets = WorkingSets(filled := with_default_tiers(scenario), scenario.server())
    first = replace(effective_tier(sets.server, filled.tiers[0], bandwidths), capacity_bytes=capacities)
    return np.asarray(sets.measure(replace(sets.hierarchy, tiers=(first, *sets.hierarchy.tiers[1:]))).ttft_s)
