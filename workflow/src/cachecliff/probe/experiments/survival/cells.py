"""How curves are stored: every raw timing, and a summary that the timings must give again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.probe.experiments.survival.curves import HalfPoint, SurvivalCurve, analyse, why_inconclusive
from cachecliff.probe.experiments.survival.sweeps import (
    BINS,
    CHASE_NS,
    DRAM_READ_BYTES,
    HIT,
    LATENCY_COUNTS,
    MISS,
    WHOLE_NS,
    Columns,
    Readings,
    Step,
    Sweep,
)
from cachecliff.probe.protocol import SAMPLED, UNPROTECTED, WHOLE_READ, Protocol


@dataclass(frozen=True)
class Cell:
    """Raw columns, with an entry for each repeat. A reference has no `pollution_bytes`."""

    pollution_bytes: int | None = None
    chase_ns: tuple[int, ...] = ()
    # Rows of counts. A million of them are too many for the codec to check one by one.
    latency_counts: tuple[Any, ...] = ()
    whole_ns: tuple[int, ...] = ()
    sm: tuple[int, ...] = ()
    dram_read_bytes: tuple[int, ...] = ()


@dataclass(frozen=True)
class References:
    hit: Cell
    miss: Cell


@dataclass(frozen=True)
class StoredCurve:
    """The three fields after `blob_bytes` are the sampled lines' half point. Released files lack `whole_read`."""

    arm: str
    blob_bytes: int
    half_survival_bytes: int | None
    interval_bytes: tuple[int, int | None]
    low_confidence: bool
    references: References
    cells: tuple[Cell, ...]
    whole_read: HalfPoint | None = None


def damaged(place: str, fault: str) -> InputError:
    return InputError(f"{place} {fault}. Use the file as the probe wrote it, or measure again.")


def derive(
    protocol: Protocol, planned: tuple[list[Sweep], list[Sweep]], readings: Readings
) -> tuple[list[SurvivalCurve], list[SurvivalCurve], str | None]:
    """The curves, the controls, and the reason to score none of them."""
    curves, controls = ([analyse(sweep, readings[sweep], protocol) for sweep in part] for part in planned)
    if noise := why_inconclusive(protocol, curves, controls):
        # So that a reader of the stored summary alone scores none of them.
        curves = [
            replace(
                one,
                low_confidence_reason=one.low_confidence_reason or noise,
                whole_read_half=replace(one.whole_read_half, low_confidence=True),
            )
            for one in curves
        ]
    return curves, controls, noise


def store(curve: SurvivalCurve, readings: dict[Step, Columns]) -> StoredCurve:
    def cell(step: Step) -> Cell:
        columns = {name: tuple(column.tolist()) for name, column in readings[step].items()}
        return Cell(step if isinstance(step, int) else None, **columns)

    return StoredCurve(
        curve.arm,
        curve.blob_bytes,
        **vars(curve.half(SAMPLED)),
        references=References(cell(HIT), cell(MISS)),
        cells=tuple(map(cell, curve.pollution_bytes)),
        whole_read=curve.half(WHOLE_READ),
    )


def load(stored: StoredCurve, sweep: Sweep, protocol: Protocol, place: str) -> dict[Step, Columns]:
    if (stored.arm, stored.blob_bytes) != (sweep.arm, sweep.blob_bytes):
        raise damaged(place, f"is not the {sweep.arm} curve of {sweep.blob_bytes:,} bytes")
    if tuple(cell.pollution_bytes for cell in stored.cells) != sweep.pollution_bytes:
        raise damaged(f"{place}.cells", f"does not hold the protocol's {len(sweep.pollution_bytes)} levels")
    timed = (WHOLE_NS, CHASE_NS if protocol.device == "cpu" else LATENCY_COUNTS)
    counted = (DRAM_READ_BYTES,) if (protocol.kind, sweep.arm) == ("byte-true", UNPROTECTED) else ()
    readings: dict[Step, Columns] = {
        level: _columns(stored.cells[index], timed + counted, protocol, f"{place}.cells[{index}].")
        for index, level in enumerate(sweep.pollution_bytes)
    }
    for step, reference in vars(stored.references).items():
        readings[step] = _columns(reference, timed, protocol, f"{place}.references.{step}.")
    return readings


def _columns(cell: Cell, names: tuple[str, ...], protocol: Protocol, place: str) -> Columns:
    columns = {}
    for name in names:
        values = rows = getattr(cell, name)
        if len(rows) != protocol.repeats:
            raise damaged(place + name, f"has {len(rows)} repeats of the protocol's {protocol.repeats}")
        if name == LATENCY_COUNTS:
            if not all(isinstance(row, list) and len(row) == BINS and any(row) for row in rows):
                raise damaged(place + name, f"has a repeat that is not {BINS} counts")
            values = [count for row in rows for count in row]
        if not all(type(value) is int and 0 <= value < 2**40 for value in values):
            raise damaged(place + name, "holds something that is not a count")
        columns[name] = np.array(rows, np.int64)
    return columns


def check_summary(stored: StoredCurve, curve: SurvivalCurve, place: str) -> None:
    for prefix, held, estimator in (("", stored, SAMPLED), ("whole_read.", stored.whole_read, WHOLE_READ)):
        for name, value in vars(curve.half(estimator)).items():
            if held and not _same(getattr(held, name), value):
                raise damaged(f"{place}.{prefix}{name}", f"is not {value}, as its cells give")


def _same(stored: Any, derived: Any) -> bool:
    if isinstance(derived, tuple):
        return all(map(_same, stored, derived))
    # Another machine's logarithm may round a size to the next byte.
    return bool(abs(stored - derived) <= 1 if type(stored) is type(derived) is int else stored == derived)
