"""The probe: experiments on a CPU's or a GPU's L2, each of which can be sealed before it runs.

Importing this needs only the standard library. Measuring needs NumPy and the device's own back end.
"""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from cachecliff import __version__
from cachecliff.errors import InputError
from cachecliff.probe.experiments import experiment
from cachecliff.probe.protocol import Protocol
from cachecliff.records import Digest, Json

__all__ = ["Protocol", "measure"]

_NEEDS = {
    "cpu": "numba: pip install numba",
    "cuda": "Linux and the cuda extra: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-ml-py",
}


@contextmanager
def back_end(device: str) -> Iterator[None]:
    """Turn a failed import into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {error.name}. This probe needs {_NEEDS[device]}.") from error


def measure(protocol: Protocol, seal_sha256: Digest | None = None) -> Json:
    """Run an experiment and return the JSON of its measurement, which names the seal if there is one."""
    import numpy as np

    from cachecliff.probe.measurement import judged

    design = experiment(protocol.kind)
    if lacking := design.lacks():
        raise InputError(f"the {protocol.kind} experiment needs {lacking}.")
    started, clock_s = datetime.now(UTC), time.monotonic()
    with back_end(protocol.device):
        stored = design.run(protocol)
    libraries = {"cachecliff": __version__, "python": platform.python_version(), "numpy": np.__version__}
    device = stored.device | {
        "libraries": libraries | stored.device.get("libraries", {}),
        "started": started.isoformat(timespec="seconds"),
        "duration_s": round(time.monotonic() - clock_s, 1),
    }
    return judged(replace(stored, seal=seal_sha256, device=device))
