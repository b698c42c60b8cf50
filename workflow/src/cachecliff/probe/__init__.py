"""The survival probe: a producer writes a blob, a polluter reads other memory, a consumer times the blob.

Importing this needs only the standard library. Measuring needs NumPy and the device's own back end.
"""

import platform
import time
from datetime import UTC, datetime
from typing import Any

from cachecliff import __version__
from cachecliff.errors import InputError
from cachecliff.probe.protocol import Protocol

__all__ = ["Protocol", "measure"]

_NEEDS = {
    "cpu": "numba: pip install numba",
    "cuda": "Linux and the cuda extra: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-ml-py",
}


def measure(protocol: Protocol, seal_sha256: str | None = None) -> dict[str, Any]:
    """Run a campaign and return the JSON of its measurement, which names the seal if there is one."""
    import numpy as np

    if protocol.kind == "set-conflict":
        raise InputError(
            "the set-conflict probe is a pre-registered protocol only: its kernel has not been written, "
            "so it cannot run. See docs/probe.md."
        )
    started, clock_s = datetime.now(UTC), time.monotonic()
    try:
        if protocol.device == "cpu":
            from cachecliff.probe.backends.cpu.campaign import measure_cpu

            measurement = measure_cpu(protocol)
        else:
            from cachecliff.probe.backends.cuda.campaign import measure_gpu

            measurement = measure_gpu(protocol)
    except ModuleNotFoundError as error:
        needs = _NEEDS[protocol.device]
        raise InputError(f"cannot import {error.name}. This probe needs {needs}.") from error
    measurement["seal"] = seal_sha256
    device = measurement["device"]
    device["libraries"] = {
        "cachecliff": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        **device.get("libraries", {}),
    }
    device["started"] = started.isoformat(timespec="seconds")
    device["duration_s"] = round(time.monotonic() - clock_s, 1)
    return measurement
