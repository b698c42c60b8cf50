"""From raw timings to survival curves and half-survival points, and how both are stored. Pure and seeded.

A measurement stores what this module derives and is refused if it derives something else, so the
constants here are part of the format.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.probe.protocol import LINES, SAMPLED, UNPROTECTED, WHOLE_READ, Protocol
from cachecliff.probe.sweeps import (
    BIN_CYCLES,
    BINS,
    CHASE_NS,
    CPU_BIN_NS,
    DELAY_ONLY,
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

Floats = NDArray[np.float64]

RESAMPLES = 1000
# The publication distrusted a curve that swung between 0.79 and 1.
MAX_RISE = 0.15
MIN_INITIAL_SURVIVAL = 0.1
MAX_STANDARD_ERROR = 0.075
MIN_SURVIVAL_WHEN_IDLE = 0.75
# The share of lines by which the best latency threshold must separate hits from misses.
MIN_SEPARATION = 0.5
# On a CPU, a line that takes this much longer than a quick miss came from beyond the next cache.
FAR_NS = 30


@dataclass(frozen=True)
class Survival:
    """One estimator's value at each level. `normalised` is 1 with no pollution."""

    absolute: tuple[float, ...]
    normalised: tuple[float, ...]


@dataclass(frozen=True)
class HalfPoint:
    half_survival_bytes: int | None
    interval_bytes: tuple[int, int | None]
    low_confidence: bool


@dataclass(frozen=True)
class SurvivalCurve:
    """One blob in one arm. `blob` is its share of the L2.

    The half-survival point and its 95% interval come from `sampled.normalised`. The point is None if the
    curve never falls to one half, and the interval's top is None if it is open. An estimator is None if
    its references do not tell a hit from a miss or nothing survives without pollution.
    `byte_true` is None outside the byte-true check.
    `noise` says why the machine, rather than the cache, shaped the curve.
    """

    arm: str
    blob: float
    blob_bytes: int
    pollution_bytes: tuple[int, ...]
    sampled: Survival | None
    whole_read: Survival | None
    byte_true: Survival | None
    half_survival_bytes: int | None
    interval_bytes: tuple[int, int | None]
    low_confidence_reason: str | None
    noise: str | None
    threshold_cycles: int | None
    whole_read_half: HalfPoint

    @property
    def low_confidence(self) -> bool:
        return self.low_confidence_reason is not None

    def half(self, estimator: str) -> HalfPoint:
        sampled = HalfPoint(self.half_survival_bytes, self.interval_bytes, self.low_confidence)
        return {SAMPLED: sampled, WHOLE_READ: self.whole_read_half}[estimator]


def analyse(sweep: Sweep, readings: dict[Step, Columns], protocol: Protocol) -> SurvivalCurve:
    steps = [readings[step] for step in sweep.steps]
    cost, threshold_cycles = (
        (_missed_share(steps), None) if protocol.timing == LINES else _sampled_cost(steps)
    )
    overlap = _references_overlap(cost[-2], cost[-1], per_line=threshold_cycles is not None)
    sampled = None if overlap else _survival(_absolute(cost))
    half, doubt, noise = _half_point(sweep, protocol, cost, sampled, overlap)

    whole_ns = np.array([columns[WHOLE_NS] for columns in steps], float)
    whole_read = _survival(_absolute(whole_ns))
    # A launch adds the same microseconds to both references, so their ratio says nothing.
    blurred = bool(np.quantile(whole_ns[-1], 0.2) <= np.quantile(whole_ns[-2], 0.8))
    return SurvivalCurve(
        **vars(sweep),
        sampled=sampled,
        whole_read=whole_read,
        byte_true=_byte_true(sweep, steps[:-2]),
        half_survival_bytes=half.half_survival_bytes,
        interval_bytes=half.interval_bytes,
        low_confidence_reason=doubt,
        noise=noise,
        threshold_cycles=threshold_cycles,
        whole_read_half=_half_point(sweep, protocol, whole_ns, whole_read, blurred)[0],
    )


def _half_point(
    sweep: Sweep, protocol: Protocol, cost: Floats, survival: Survival | None, overlap: bool
) -> tuple[HalfPoint, str | None, str | None]:
    """One estimator's point, the reason to doubt it, and the part of that reason which is noise."""
    if overlap or survival is None:
        noise = "the hit and miss references overlap" if overlap else None
        return (
            HalfPoint(None, (0, None), True),
            noise or "almost nothing survives even without pollution",
            noise,
        )
    # Whole repeats are resampled, since the trials of one share its moment's noise. RandomState is the
    # generator whose stream NumPy promises never to change.
    picks = np.random.RandomState(protocol.seed).randint(protocol.repeats, size=(RESAMPLES, protocol.repeats))
    # Sorting such short rows finds their medians in half of np.median's time.
    ordered = np.sort(cost.take(picks, axis=1))
    medians = (ordered[..., (protocol.repeats - 1) // 2] + ordered[..., protocol.repeats // 2]) / 2
    resampled = _absolute(medians[..., None]).T
    error = float(np.median(resampled.std(axis=0)))
    noise = (
        f"survival is uncertain by ±{error:.2f} at a typical level" if error > MAX_STANDARD_ERROR else None
    )
    levels, normalised = np.array(sweep.pollution_bytes, float), np.array(survival.normalised)
    rise = float(np.max(normalised - np.minimum.accumulate(normalised)))
    reasons = [
        "declared in advance" if sweep.blob in protocol.low_confidence else None,
        noise,
        f"it oscillates: survival rises by {rise:.2f} as pollution grows" if rise > MAX_RISE else None,
    ]
    doubt = "; ".join(filter(None, reasons)) or None
    half = _whole_bytes(_crossings(levels, normalised[None])[0, 0])
    return HalfPoint(half, _interval(levels, resampled), bool(doubt)), doubt, noise


def why_inconclusive(
    protocol: Protocol, curves: list[SurvivalCurve], controls: list[SurvivalCurve]
) -> str | None:
    """The reason to score nothing from this campaign, if there is one."""
    for curve in curves:
        if curve.arm == UNPROTECTED and curve.noise and curve.blob not in protocol.low_confidence:
            return f"too noisy to measure: for the blob of {curve.blob:g} × L2, {curve.noise}"
    for control in controls:
        if control.arm == DELAY_ONLY and control.sampled:
            left = float(np.mean(control.sampled.normalised[-2:]))
            if left < MIN_SURVIVAL_WHEN_IDLE:
                return f"something else is using the cache: {left:.0%} of a blob survives an idle wait"
    return None


def _byte_true(sweep: Sweep, cells: list[Columns]) -> Survival | None:
    if DRAM_READ_BYTES not in cells[0]:
        return None
    return _survival(1 - np.median([cell[DRAM_READ_BYTES] for cell in cells], axis=1) / sweep.blob_bytes)


def _sampled_cost(steps: list[Columns]) -> tuple[Floats, int | None]:
    """A number that grows linearly with the misses, for each step and repeat, and the threshold if any."""
    if CHASE_NS in steps[0]:
        return np.array([columns[CHASE_NS] for columns in steps], float), None
    under = np.cumsum([columns[LATENCY_COUNTS] for columns in steps], axis=2)
    hit, miss = under[-2].sum(axis=0), under[-1].sum(axis=0)
    separation = hit / hit[-1] - miss / miss[-1]
    # The middle of the valley between the two, which is furthest from both.
    valley = np.flatnonzero(separation >= separation.max() - 0.001)
    best = int(valley[len(valley) // 2])
    return 1 - under[..., best] / under[..., -1], (best + 1) * BIN_CYCLES


def _missed_share(steps: list[Columns]) -> Floats:
    """From a CPU's lines, timed one by one. Each miss weighs the same, whether the L3 or DRAM served it.

    A clock may tick too coarsely to tell an L2 hit from an L3 hit, but the mean of many lines does.
    """
    counts = np.array([columns[LATENCY_COUNTS] for columns in steps], float)
    misses = counts[-1].sum(axis=0)
    far_from = int(np.searchsorted(misses.cumsum(), 0.15 * misses.sum())) + FAR_NS // CPU_BIN_NS
    latency = np.arange(len(misses), dtype=float)
    latency[far_from:] = miss = np.average(latency[:far_from], weights=misses[:far_from])
    means = counts @ latency / counts.sum(axis=2)
    hit = np.median(means[-2])
    return np.asarray((means - hit) / (miss - hit) if (miss - hit) * CPU_BIN_NS >= 1 else 0 * means)


def _references_overlap(hit: Floats, miss: Floats, per_line: bool) -> bool:
    if per_line and np.median(miss) - np.median(hit) < MIN_SEPARATION:
        return True
    return bool(np.quantile(miss, 0.2) <= 1.2 * np.quantile(hit, 0.8))


def _absolute(cost: Floats) -> Floats:
    """The implied hit fraction. The first axis is the levels, then hit, then miss; the last is repeats."""
    typical = np.median(cost, axis=-1)
    contrast = typical[-1] - typical[-2]
    return np.asarray((typical[-1] - typical[:-2]) / np.where(contrast > 0, contrast, np.inf))


def _survival(absolute: Floats) -> Survival | None:
    if absolute[0] < MIN_INITIAL_SURVIVAL:
        return None
    return Survival(tuple(absolute.round(6).tolist()), tuple((absolute / absolute[0]).round(6).tolist()))


def _crossings(levels: Floats, normalised: Floats) -> Floats:
    """For each row, where it first falls to one half: the estimate, the least and the most it could be.

    The estimate joins two levels by a straight line. The shape between them was not measured, so the other
    two also allow for an S-curve. A level that is off the slope says nothing about where the slope begins or
    ends, so the bound then reaches to the other level. All three are infinite if a row never falls so far.
    """
    fallen = normalised <= 0.5
    after = np.maximum(fallen.argmax(axis=1), 1)
    rows = np.arange(len(normalised))
    ends = np.array([normalised[rows, after - 1], normalised[rows, after]])
    clipped = ends.clip(0.005, 0.995)
    log_odds = np.log(clipped / (1 - clipped))
    with np.errstate(all="ignore"):
        straight = (ends[0] - 0.5) / (ends[0] - ends[1])
        curved = log_odds[0] / (log_odds[0] - log_odds[1])
        least = np.where(ends[1] < 0.1, 0, np.minimum(straight, curved))
        most = np.where(ends[0] > 0.9, 1, np.maximum(straight, curved))
        places = levels[after - 1] + np.array([straight, least, most]) * np.diff(levels)[after - 1]
    return np.where(fallen.any(axis=1), places, np.inf)


def _interval(levels: Floats, resampled: Floats) -> tuple[int, int | None]:
    usable = resampled[:, 0] > 0
    _, least, most = _crossings(levels, resampled / np.where(usable, resampled[:, 0], 1)[:, None])
    tail = RESAMPLES // 40
    low = np.sort(np.where(usable, least, 0))[tail - 1]
    high = np.sort(np.where(usable, most, np.inf))[-tail]
    return round(min(low, levels[-1])), _whole_bytes(high)


def _whole_bytes(value: float) -> int | None:
    return round(value) if np.isfinite(value) else None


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
    timed = (WHOLE_NS, CHASE_NS if protocol.device == "cpu" and protocol.timing != LINES else LATENCY_COUNTS)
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
