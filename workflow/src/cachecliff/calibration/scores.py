"""The error of the left-out predictions of the published closed loops, by GPU and family of models."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cachecliff.calibration.published import ClosedLoop
from cachecliff.documents import read_table
from cachecliff.hardware.calibration import Constants, LoadError
from cachecliff.records import Document
from cachecliff.serving.accuracy import family_of
from cachecliff.serving.server import Server

LEFT_OUT: dict[str, Callable[[Server], str]] = {
    # Engine versions and splits of the experts are one set-up, because the model tells none of them apart.
    "set-up": lambda server: (
        f"{server.model.params} {server.dtype} {server.gpu.name} {server.tp} {server.dp}"
    ),
    "model": lambda server: str(server.model.params),
    "gpu": lambda server: server.gpu.name,
}
"""What a fit can leave out, and the name that is equal for all that it leaves out together."""
_COLUMNS = ("line", "left_out", "ttft_ms", "tpot_ms")


@dataclass(frozen=True)
class Fold:
    """The constants of a fit that left out the set-up of this line of the table."""

    line: int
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

    @property
    def errors(self) -> tuple[float, float]:
        return self.ttft_s / self.loop.load.ttft_s - 1, self.tpot_s / self.loop.load.tpot_s - 1


def predicted_csv(rows: Iterable[Predicted]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in sorted(rows, key=lambda row: (row.loop.line, row.left_out)):
        writer.writerow([row.loop.line, row.left_out, f"{1e3 * row.ttft_s:.5g}", f"{1e3 * row.tpot_s:.5g}"])
    return text.getvalue().encode()


def read_predicted(path: Path, loops: Sequence[ClosedLoop]) -> list[Predicted]:
    by_line = {loop.line: loop for loop in loops}
    return [
        Predicted(
            by_line[line], row.text("left_out"), row.number("ttft_ms") / 1e3, row.number("tpot_ms") / 1e3
        )
        for row in read_table(path, _COLUMNS)
        if (line := int(row.number("line"))) in by_line
    ]


def mean_errors(rows: Sequence[Predicted]) -> tuple[float, float]:
    ttft, tpot = np.abs([row.errors for row in rows]).mean(axis=0).round(4).tolist()
    return ttft, tpot


def load_errors(rows: Iterable[Predicted]) -> tuple[LoadError, ...]:
    """Of the rows that no rule sets aside. Data-parallel attention has only rows whose layout is in doubt."""
    groups: dict[tuple[str, str, str, str], list[Predicted]] = defaultdict(list)
    for row in rows:
        loop, family = row.loop, family_of(row.loop.load.server)
        generation = loop.load.server.gpu.generation
        if family == "data-parallel" or (loop.engine != "vllm" and not loop.set_aside):
            groups[loop.engine, "", family, row.left_out].append(row)
        if not loop.set_aside:
            for each in ("", family)[: 2 if loop.engine == "vllm" else 1]:
                groups[loop.engine, generation, each, row.left_out].append(row)

    def names(left_out: str, group: list[Predicted]) -> tuple[str, ...]:
        servers = [row.loop.load.server for row in group]
        found = {"model": {one.model.name for one in servers}, "gpu": {one.gpu.name for one in servers}}
        return tuple(sorted(found.get(left_out, ())))

    return tuple(
        LoadError(*key, len(group), *mean_errors(group), names(key[3], group))
        for key, group in sorted(groups.items())
    )
