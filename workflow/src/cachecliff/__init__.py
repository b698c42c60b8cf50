"""Measure cache reuse in LLM inference, with a receipt for every number.

These names are the public API. Each part loads on first use, so the probe and `verify` need none of the rest.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cachecliff.errors import CachecliffError, InputError

if TYPE_CHECKING:
    from cachecliff.api.sizing import size, sweep_ttft
    from cachecliff.reuse import Headroom, headroom
    from cachecliff.serving.analytic.request import predict_ttft
    from cachecliff.serving.scenario import load_scenario
    from cachecliff.traces import Conversion, Trace, convert, read_trace

__version__ = "0.1.0"
__all__ = [
    "CachecliffError",
    "Conversion",
    "Headroom",
    "InputError",
    "Trace",
    "convert",
    "headroom",
    "load_scenario",
    "predict_ttft",
    "read_trace",
    "size",
    "sweep_ttft",
]
_MODULES = {
    **dict.fromkeys(("Conversion", "Trace", "convert", "read_trace"), "traces"),
    **dict.fromkeys(("Headroom", "headroom"), "reuse"),
    **dict.fromkeys(("size", "sweep_ttft"), "api.sizing"),
    "load_scenario": "serving.scenario",
    "predict_ttft": "serving.analytic.request",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'cachecliff' has no attribute {name!r}")
    return getattr(import_module(f"cachecliff.{_MODULES[name]}"), name)
