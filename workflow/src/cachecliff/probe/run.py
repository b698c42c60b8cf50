"""Run an experiment on its back end, which is imported only then."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from cachecliff import __version__
from cachecliff.errors import InputError
from cachecliff.probe.kinds import EXPERIMENTS
from cachecliff.probe.protocol import Protocol
from cachecliff.records import Digest, Json

if TYPE_CHECKING:
    from cachecliff.probe.measurement import Stored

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


def _run(protocol: Protocol) -> "Stored":
    if protocol.device == "cpu":
        from cachecliff.probe.cpu.campaign import measure_cpu

        return measure_cpu(protocol)
    if protocol.kind == "step-times":
        from cachecliff.probe.cuda import passes

        return passes.run(protocol)
    from cachecliff.probe.cuda import campaign, conflicts

    return conflicts.run(protocol) if protocol.kind == "set-conflict" else campaign.measure_gpu(protocol)


def measure(protocol: Protocol, seal_sha256: Digest | None = None) -> Json:
    """Run an experiment and return the JSON of its measurement, which names the seal if there is one."""
    import numpy as np

    from cachecliff.probe.measurement import judged

    if lacking := EXPERIMENTS[protocol.kind].lacks():
        raise InputError(f"the {protocol.kind} experiment needs {lacking}.")
    started, clock_s = datetime.now(UTC), time.monotonic()
    with back_end(protocol.device):
        stored = _run(protocol)
    libraries = {"cachecliff": __version__, "python": platform.python_version(), "numpy": np.__version__}
    device = stored.device | {
        "libraries": libraries | stored.device.get("libraries", {}),
        "started": started.isoformat(timespec="seconds"),
        "duration_s": round(time.monotonic() - clock_s, 1),
    }
    return judged(replace(stored, seal=seal_sha256, device=device))
