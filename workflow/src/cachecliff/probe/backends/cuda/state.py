"""The card's clocks, modes and other users, for the sidecar. It only reads."""

from collections.abc import Callable
from typing import Any

import pynvml

# The second is no NVMLError. It comes from a driver older than the Python package, if that is new enough.
_REFUSALS = pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError)


def card_state(uuid: str, own_processes: int) -> dict[str, Any] | None:
    """None if NVML is absent. A fact that it withholds, as it does in containers and under MIG, is None."""
    try:
        pynvml.nvmlInit()
    except _REFUSALS:
        return None
    try:
        whole = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        handle = whole or _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")
        state = {"driver": _ask(pynvml.nvmlSystemGetDriverVersion)}
        if not handle:
            return state
        mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
        computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
        others = None if computing is None else max(len(computing) - own_processes, 0) + len(drawing)
        return state | {
            "sm_clock_mhz": _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": _ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            "mig": not whole or bool(mig_mode and mig_mode[0]),
            "other_processes": others,
        }
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except _REFUSALS:
        return None
