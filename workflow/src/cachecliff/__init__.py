"""Measure cache reuse in LLM inference, with a receipt for every number.

These names are the public API. Each part loads on first use, so the probe and `verify` need none of the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cachecliff.errors import CachecliffError, InputError

if TYPE_CHECKING:
    from cachecliff.api.calibration import Calibrated, calibrate
    from cachecliff.api.checking import Checked, check
    from cachecliff.api.comparison import Comparison, compare
    from cachecliff.api.conversion import Conversion, convert
    from cachecliff.api.diagnosis import Diagnosis, diagnose
    from cachecliff.api.headroom import Headroom, headroom
    from cachecliff.api.planning import Plan, plan
    from cachecliff.api.simulation import Simulation, simulate
    from cachecliff.api.sizing import Sizing, size, sweep_ttft
    from cachecliff.api.timing import FirstToken, predict_ttft
    from cachecliff.simulator.scenario import Scenario, load_scenario
    from cachecliff.traces import Trace, read_trace

__version__ = "0.2.0"
__all__ = [
    "CachecliffError",
    "Calibrated",
    "Checked",
    "Comparison",
    "Conversion",
    "Diagnosis",
    "FirstToken",
    "Headroom",
    "InputError",
    "Plan",
    "Scenario",
    "Simulation",
    "Sizing",
    "Trace",
    "calibrate",
    "check",
    "compare",
    "convert",
    "diagnose",
    "headroom",
    "load_scenario",
    "plan",
    "predict_ttft",
    "read_trace",
    "simulate",
    "size",
    "sweep_ttft",
]
_NAMES = {
    "api.calibration": ("Calibrated", "calibrate"),
    "api.diagnosis": ("Diagnosis", "diagnose"),
    "api.headroom": ("Headroom", "headroom"),
    "api.checking": ("Checked", "check"),
    "api.conversion": ("Conversion", "convert"),
    "api.comparison": ("Comparison", "compare"),
    "api.planning": ("Plan", "plan"),
    "api.simulation": ("Simulation", "simulate"),
    "api.sizing": ("Sizing", "size", "sweep_ttft"),
    "api.timing": ("FirstToken", "predict_ttft"),
    "simulator.scenario": ("Scenario", "load_scenario"),
    "traces": ("Trace", "read_trace"),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"cachecliff.{module}"), name)
    raise AttributeError(f"module 'cachecliff' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
