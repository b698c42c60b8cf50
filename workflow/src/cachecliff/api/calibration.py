"""`calibrate`: fit the model to a user's own times."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff import settings
from cachecliff.api.checking import as_replayed
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.calibration.files import read_measurements
from cachecliff.calibration.measurements import Measurements
from cachecliff.calibration.own import checked_on, fit_calibration, starting_constants
from cachecliff.calibration.points import mean_error, predictions
from cachecliff.calibration.records import Gain
from cachecliff.errors import InputError
from cachecliff.hardware.calibration import KERNELS_ALONE, Calibration, Constants
from cachecliff.report import calibration as words
from cachecliff.simulator import Load
from cachecliff.simulator.spec import SERVERS

__all__ = ["Calibrated", "calibrate"]
File = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Calibrated:
    """Save `calibration.to_json()`, and give that file as `calibration`."""

    calibration: Calibration
    start: Constants
    gains: tuple[Gain, ...]
    """The error before and after, on times that the fit left out."""

    def __repr__(self) -> str:
        return self.in_words()

    def in_words(self, verbose: bool = False) -> str:
        return words.calibration_in_words(self.calibration, self.start, self.gains, verbose)


def _load_errors(measured: Measurements, constants: Constants) -> list[float]:
    return list(
        np.abs([load.errors(load.simulated(constants)) for load in measured.loads]).mean(axis=0).tolist()
    )


def _gains(
    fitted: Calibration, start: Constants, measured: Measurements, further: Measurements | None
) -> list[Gain]:
    gains = []
    for after in fitted.load_errors:
        pairs = zip(("TTFT", "TPOT"), _load_errors(measured, start), (after.ttft, after.tpot), strict=True)
        gains += [Gain(figure, after.left_out, after.points, *errors) for figure, *errors in pairs]
    if fitted.held_out_error is not None:
        recomputed = [one for one in measured.points if one.path == "recompute"]
        used = [
            one
            for one in recomputed
            if not any(hit.startswith(f"{one.place} (") for hit in fitted.cache_hits)
        ]
        gains.append(
            Gain("single", "set-up", len(used), mean_error(predictions(used, start)), fitted.held_out_error)
        )
    if further and further.loads:
        pairs = zip(
            ("TTFT", "TPOT"), *(_load_errors(further, one) for one in (start, fitted.constants)), strict=True
        )
        gains += [Gain(figure, "check", len(further.loads), *errors) for figure, *errors in pairs]
    if further and further.points:
        before, now = (mean_error(predictions(further.points, one)) for one in (start, fitted.constants))
        gains.append(Gain("single", "check", len(further.points), before, now))
    return gains


def calibrate(
    times: File | Sequence[File],
    log: "Log | None" = None,
    *,
    check: File | None = None,
    from_scratch: bool = False,
    **keys: Any,
) -> Calibrated:
    """Fit the model's constants to the results that `check` reads, to tables of times, or to the probe's step times.

    `log` is the trace that the benchmarks replayed, and `check` holds more times, which only test the fit. The other
    keywords describe the server, as for `simulate`, and replace what the files say of it.
    """
    server = without_reading(keys)
    settings.refuse_unknown(server, *SERVERS)
    for key in {"calibration", "step_time"} & settings.given(server, *SERVERS).keys():
        raise InputError(f"a fit starts from the shipped constants. Leave out `{key}`.")
    replayed = None if log is None else as_replayed(read_log(log, keys), Load())
    paths = [Path(one) for one in ([times] if isinstance(times, str | os.PathLike) else times)]
    measured = read_measurements(paths, replayed, **server)
    further = read_measurements([Path(check)], replayed, **server) if check else None
    start = KERNELS_ALONE if from_scratch else starting_constants(measured)
    fitted, _ = fit_calibration(measured, start)
    if further:
        fitted, _ = checked_on(fitted, further)
    return Calibrated(fitted, start, tuple(_gains(fitted, start, measured, further)))
