"""The three validations of Micron's talk, predicted with constants that were fitted to none of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from cachecliff.closed_form.working_sets import WorkingSets
from cachecliff.errors import InputError
from cachecliff.planning.sizing.assumed import outcome_of
from cachecliff.planning.sizing.options import Outcome
from cachecliff.planning.sizing.sizer import COLLAPSED_SHARE, HOLDS_SHARE
from cachecliff.report.sizing.stored import Bar, Capacity, Concurrency, MissRate, TalkCheck
from cachecliff.sections import Section
from cachecliff.simulator.scenario import Scenario

GB = 1e9
FLAT_WITHIN = 0.02
CLIMBS_PAST_S = 1.0
"""Slide 13's TTFT leaves the hundreds of milliseconds."""


class _Slide11(Section):
    reuse: list[float]
    ttft_s: list[float]
    model_ttft_s: list[float]


class _Slide12(Section):
    capacity_gb: list[float]
    ttft_s: list[float]
    reuse_flat_from_gb: float
    ttft_flat_from_gb: float


class _Slide13(Section):
    concurrency: list[int]
    reuse_holds_to: int
    reuse_dips_at: int
    reuse_collapses_at: int
    ttft_climbs_from: int


class Slides(Section):
    """What the talk reports."""

    requests_per_s: float
    slide_11: _Slide11
    slide_12: _Slide12
    slide_13: _Slide13

    @model_validator(mode="after")
    def _paired(self) -> Self:
        first, second = self.slide_11, self.slide_12
        if len(first.reuse) != len(first.ttft_s) or len(second.capacity_gb) != len(second.ttft_s):
            raise ValueError("a slide needs one ttft_s for each of its points.")
        return self


def changed(scenario: Scenario, session: Mapping[str, Any], **keys: Any) -> Scenario:
    """With other keys in its workload, and in that workload's session."""
    assert scenario.workload and scenario.workload.session
    keys["session"] = scenario.workload.session.model_copy(update=session)
    return scenario.model_copy(update={"workload": scenario.workload.model_copy(update=keys)})


def _demand(scenario: Scenario, **session: Any) -> WorkingSets:
    workload = scenario.workload
    if not (workload and workload.session and workload.batch and scenario.tiers):
        raise InputError("the talk's scenario needs a tier, a batch and a session.")
    return WorkingSets(changed(scenario, session), scenario.server())


def _as_given(demand: WorkingSets) -> Outcome:
    return outcome_of(demand, demand.hierarchy)


def _error(ours: Sequence[float], measured: Sequence[float]) -> float:
    return float(np.mean([abs(one / other - 1) for one, other in zip(ours, measured, strict=False)]))


def _miss_rate(scenario: Scenario, slide: _Slide11) -> MissRate:
    outcomes = [_as_given(_demand(scenario, reuse=reuse)) for reuse in slide.reuse]
    ours = [outcome.ttft_s or 0.0 for outcome in outcomes]
    covered, batch = slide.ttft_s[: len(slide.model_ttft_s)], _demand(scenario).workload.batch or 1
    prefills = {
        "the batch's prefills in a row, with no wait for HBM": batch,
        "the mean over the batch": (batch + 1) / 2,
        "one request alone": 1,
    }
    return MissRate(
        bars=tuple(map(Bar, slide.reuse, [outcome.reuse for outcome in outcomes], ours, slide.ttft_s)),
        micron_ttft_s=tuple(slide.model_ttft_s),
        micron_error=_error(slide.model_ttft_s, covered),
        error=_error(ours, covered),
        last_point_error=_error(ours[-1:], slide.ttft_s[-1:]),
        other_readings={
            reading: _error([count * outcome.unqueued_ttft_s for outcome in outcomes], covered)
            for reading, count in prefills.items()
        },
    )


def _flat_from(settings: Sequence[float], values: Sequence[float]) -> float:
    return next(
        x for x, value in zip(settings, values, strict=True) if abs(value / values[-1] - 1) < FLAT_WITHIN
    )


def shape_of(ttft_s: Sequence[float]) -> str:
    falls = bool(np.all(np.diff(ttft_s) <= 0)) and ttft_s[0] > 2 * ttft_s[-1]
    flat = abs(ttft_s[-2] / ttft_s[-1] - 1) < FLAT_WITHIN
    return "falls, then flat" if falls and flat else "no threshold"


def _capacity(scenario: Scenario, slide: _Slide12) -> Capacity:
    def bars(demand: WorkingSets) -> tuple[Bar, ...]:
        outcomes = [
            outcome_of(demand, demand.hierarchy.down_to(1, capacity_bytes=gb * GB))
            for gb in slide.capacity_gb
        ]
        return tuple(
            Bar(gb, outcome.reuse, outcome.ttft_s or 0.0, reported)
            for gb, outcome, reported in zip(slide.capacity_gb, outcomes, slide.ttft_s, strict=True)
        )

    def misfit(working_set_gb: float) -> float:
        # The slides disagree on the level, so only the shape is fitted: the scale is free.
        ours = np.array(
            [bar.ttft_s for bar in bars(_demand(scenario, working_set_bytes=working_set_gb * GB))]
        )
        return float(np.sum((ours * (ours @ slide.ttft_s) / (ours @ ours) - slide.ttft_s) ** 2))

    fitted_gb = min(np.arange(slide.capacity_gb[0], 2 * slide.capacity_gb[-1], 25.0).tolist(), key=misfit)
    fitted, formula = bars(_demand(scenario, working_set_bytes=fitted_gb * GB)), _demand(scenario)
    return Capacity(
        fitted_working_set_gb=fitted_gb,
        formula_working_set_gb=formula.working_set_bytes / GB,
        bars=fitted,
        formula_bars=bars(formula),
        shape=shape_of([bar.ttft_s for bar in fitted]),
        reuse_flat_from_gb=_flat_from(slide.capacity_gb, [bar.reuse for bar in fitted]),
        ttft_flat_from_gb=_flat_from(slide.capacity_gb, [bar.ttft_s for bar in fitted]),
        error=float(
            np.mean([abs(bar.ttft_s / bar.reported_ttft_s - 1) for bar in fitted if bar.reported_ttft_s])
        ),
    )


def _concurrency(scenario: Scenario, slide: _Slide13, working_set_gb: float) -> Concurrency:
    def bars(demand: WorkingSets) -> tuple[Bar, ...]:
        outcomes = {count: _as_given(demand.at_concurrency(count)) for count in slide.concurrency}
        return tuple(Bar(count, outcome.reuse, outcome.ttft_s or 0.0) for count, outcome in outcomes.items())

    fitted = bars(_demand(scenario, working_set_bytes=working_set_gb * GB))
    return Concurrency(
        bars=fitted,
        formula_bars=bars(_demand(scenario)),
        reuse_holds_to=max((bar.setting for bar in fitted if bar.reuse >= HOLDS_SHARE), default=None),
        reuse_dips_at=next((bar.setting for bar in fitted if bar.reuse < HOLDS_SHARE), None),
        reuse_collapses_at=next((bar.setting for bar in fitted if bar.reuse < COLLAPSED_SHARE), None),
        ttft_climbs_from=next((bar.setting for bar in fitted if bar.ttft_s > CLIMBS_PAST_S), None),
    )


def check_talk(scenario: Scenario, slides: Slides) -> TalkCheck:
    capacity, demand = _capacity(scenario, slides.slide_12), _demand(scenario, reuse=1.0)
    hit, miss = _as_given(demand), _as_given(_demand(scenario, reuse=0.0))
    return TalkCheck(
        slide_11=_miss_rate(scenario, slides.slide_11),
        slide_12=capacity,
        slide_13=_concurrency(scenario, slides.slide_13, capacity.fitted_working_set_gb),
        requests_in_hbm=demand.running.room_bytes / demand.running.request_bytes,
        max_requests_per_s=1
        / (hit.unqueued_ttft_s + demand.output_tokens * demand.running.decode_s_per_token),
        reuse_needed_for_rate=(miss.unqueued_ttft_s - 1 / slides.requests_per_s)
        / (miss.unqueued_ttft_s - hit.unqueued_ttft_s),
    )
