"""The predictions of published runs by fits that left them out, and their errors."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from cachecliff.calibration.published import ClosedLoop
from cachecliff.calibration.records import StageFigure
from cachecliff.documents import read_table
from cachecliff.hardware.calibration import Constants, LoadError
from cachecliff.records import Document
from cachecliff.serving.server import Server

LEFT_OUT: dict[str, Callable[[Server], str]] = {
    # Engine versions and splits of the experts are one set-up, because the model tells none of them apart.
    "set-up": lambda server: (
        f"{server.model.params} {server.dtype} {server.gpu.name} {server.tp} {server.dp}"
    ),
    "model": lambda server: str(server.model.params),
}
"""What a fit can leave out, and the name that is equal for all that it leaves out together."""
_ENDS = ("ttft_low_ms", "ttft_high_ms", "tpot_low_ms", "tpot_high_ms")
_COLUMNS = ("place", "left_out", "ttft_ms", "tpot_ms", *_ENDS)


@dataclass(frozen=True)
class Fold:
    """The constants of a fit that left out the set-up of this run."""

    place: str
    constants: Constants


@dataclass(frozen=True)
class Folds(Document):
    KIND = "left-out-fits"
    folds: tuple[Fold, ...]
    single_requests_s: tuple[float, ...]
    """The prediction of each recomputed single request, by a fit that left out its set-up."""
    measurements_sha256: str = ""
    """Of the file of single requests that was fitted."""


@dataclass(frozen=True, eq=False)
class Predicted:
    loop: ClosedLoop
    left_out: str
    ttft_s: float
    tpot_s: float
    ends_s: tuple[float, ...] = ()
    """The range's low and high for TTFT, and then for TPOT. Only a run that the fit could use has them."""

    @property
    def errors(self) -> tuple[float, float]:
        return self.ttft_s / self.loop.load.ttft_s - 1, self.tpot_s / self.loop.load.tpot_s - 1


def predicted_csv(rows: Iterable[Predicted]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in sorted(rows, key=lambda row: (row.loop.place, row.left_out)):
        times = (f"{1e3 * one:.5g}" for one in (row.ttft_s, row.tpot_s, *row.ends_s))
        writer.writerow([row.loop.place, row.left_out, *times, *[""] * (len(_ENDS) - len(row.ends_s))])
    return text.getvalue().encode()


def stages_csv(rows: Iterable[StageFigure]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(one.name for one in fields(StageFigure))
    writer.writerows([x if isinstance(x, str) else f"{x:.4g}" for x in astuple(row)] for row in rows)
    return text.getvalue().encode()


def read_stages(path: Path) -> list[StageFigure]:
    names = [one.name for one in fields(StageFigure)]
    return [
        StageFigure(
            row.text("source"),
            row.text("arm"),
            row.number("stage"),
            row.text("figure"),
            *map(row.number, names[4:]),
        )
        for row in read_table(path, names)
    ]


def read_predicted(path: Path, loops: Sequence[ClosedLoop]) -> list[Predicted]:
    by_place, found = {loop.place: loop for loop in loops}, []
    for row in read_table(path, _COLUMNS):
        if loop := by_place.get(row.text("place")):
            ttft_s, tpot_s, *ends_s = (
                row.number(column) / 1e3 for column in _COLUMNS[2:] if row.cells[column]
            )
            found.append(Predicted(loop, row.text("left_out"), ttft_s, tpot_s, tuple(ends_s)))
    return found


def mean_errors(rows: Sequence[Predicted]) -> tuple[float, float]:
    ttft, tpot = np.abs([row.errors for row in rows]).mean(axis=0).round(4).tolist()
    return ttft, tpot


def load_errors(rows: Iterable[Predicted]) -> tuple[LoadError, ...]:
    """Of the rows that no rule sets aside. Split fleets and data-parallel ranks are families of their own."""
    groups: dict[tuple[str, str, str, str], list[Predicted]] = defaultdict(list)
    for row in rows:
        loop, server = row.loop, row.loop.load.server
        families = ["split"] if loop.split else ["data-parallel"] * (server.dp > 1)
        if families or not loop.set_aside:
            for family in families or ("", server.family):
                groups[server.engine, server.gpu.generation, family, row.left_out].append(row)

    def models(group: list[Predicted]) -> tuple[str, ...]:
        return tuple(sorted({row.loop.load.server.model.name for row in group}))

    return tuple(
        LoadError(*key, len(group), *mean_errors(group), models(group) * (key[3] == "model"))
        for key, group in sorted(groups.items())
    )
