"""The files that `calibrate` takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachecliff.calibration.measurements import Measurements, Servers
from cachecliff.calibration.results import read_results
from cachecliff.calibration.tables import read_times
from cachecliff.errors import InputError

MAX_SETUPS, MAX_LOADS = 100, 500


def read_measurements(paths: Sequence[Path], **given: Any) -> Measurements:
    """Each file is a CSV, a result of `vllm bench serve`, or the probe's step times."""
    servers, found = (
        Servers({key: value for key, value in given.items() if value is not None}),
        Measurements(),
    )
    for path in paths:
        with path.open("rb") as file:
            is_json = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"{", b"[")
        read = read_results(path, servers) if is_json else read_times(path, servers)
        found.points.extend(read.points)
        found.loads.extend(read.loads)
    if (setups := len({point.setup for point in found.points})) > MAX_SETUPS:
        raise InputError(f"{setups} set-ups are too many, and the limit is {MAX_SETUPS}. Split the file.")
    if len(found.loads) > MAX_LOADS:
        raise InputError(f"{len(found.loads):,} runs under load are too many. Give at most {MAX_LOADS}.")
    return found
