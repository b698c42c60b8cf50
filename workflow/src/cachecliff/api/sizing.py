"""`size` and `sweep_ttft`."""

from typing import TYPE_CHECKING

from cachecliff.closed_form.scenario import Scenario
from cachecliff.planning.sizing import demand_of, sweep_ttft
from cachecliff.report.sizing.result import Sizing, sizing_of

if TYPE_CHECKING:
    from cachecliff.traces import Trace

__all__ = ["Sizing", "size", "sweep_ttft"]


def size(scenario: Scenario, trace: "Trace | None" = None) -> Sizing:
    """Size a scenario's tiers. A trace takes the place of its workload, and its reuse is counted exactly."""
    return sizing_of(scenario, demand_of(scenario, trace))
