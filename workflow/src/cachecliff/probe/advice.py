"""A measurement in words. This prose is not in `report/`, because a bare GPU node prints it too."""

from collections.abc import Callable, Iterator
from math import ceil, floor, log10
from statistics import median

from cachecliff.probe.curves import SurvivalCurve
from cachecliff.probe.experiments import INCONCLUSIVE
from cachecliff.probe.experiments.set_conflict import GLOBAL_QUOTA, WAY_PARTITION, SetConflict
from cachecliff.probe.experiments.step_times import JUDGED, StepTimes
from cachecliff.probe.measurement import Measurement
from cachecliff.probe.protocol import CHASE, EVICT_FIRST, PROTECTED, SHARED_READS, WRITES

_TRAFFIC = {
    WRITES: "Writes",
    SHARED_READS: "Reads that several blocks share",
    EVICT_FIRST: "Reads marked evict-first",
}
_COMPARISONS = {
    "same": "{} push a blob out about as fast as plain reads do.",
    "gentler": "{} push a blob out more slowly than plain reads do.",
    "harsher": "{} push a blob out faster than plain reads do.",
    INCONCLUSIVE: "{} could not be placed against plain reads. More repeats or closer levels may do it.",
}
_HINTS = {
    "gentler": " So mark what is read once, such as weights, evict-first to keep the activations.",
    "same": " So the hint does not help here.",
    "harsher": " So do not use the hint here.",
}
_WHOLE_READ = {
    "agrees": "Timing a whole read agrees with the profiler's count of bytes, so it can stand in for one.",
    "disagrees": "Timing a whole read disagrees with the profiler's count of bytes. Do not rely on it here.",
    INCONCLUSIVE: "The profiler's count of bytes could not be compared with the time of a whole read.",
}


def summary(measurement: Measurement) -> str:
    l2_bytes = measurement.l2_bytes
    size = f"{l2_bytes:,} bytes" if l2_bytes else "unknown size"
    sealed = f"seal {measurement.seal[:12]}" if measurement.seal else "unsealed"
    lines = [f"{measurement.name}, L2 of {size} ({measurement.evidence}, {sealed})"]
    if l2_bytes and measurement.curves:
        lines += [
            "",
            "Sizes are shares of the L2. Half of the blob is gone after the pollution under 'half'.",
            f"{'arm or control':<16}{'blob':>5}{'unpolluted':>12}{'half':>7}  95% interval",
            *(_row(curve, l2_bytes) for curve in (*measurement.curves, *measurement.controls)),
        ]
    if measurement.protected_unavailable:
        lines.append(f"protected arm unavailable: {measurement.protected_unavailable}")
    lines += [f"{one.question}: {one.outcome}" for one in measurement.judgements]
    if measurement.inconclusive:
        lines.append(f"inconclusive: {measurement.inconclusive}")
    return "\n".join([*lines, "", *advice(measurement)])


def _row(curve: SurvivalCurve, l2_bytes: int) -> str:
    low, high = curve.interval_bytes
    initial = f"{curve.sampled.absolute[0]:.0%}" if curve.sampled else "-"
    half = "none" if curve.half_survival_bytes is None else f"{curve.half_survival_bytes / l2_bytes:.2f}"
    interval = f"{low / l2_bytes:.2f} " + ("or more" if high is None else f"to {high / l2_bytes:.2f}")
    flag = f"  low confidence: {curve.low_confidence_reason}" if curve.low_confidence else ""
    return f"{curve.arm:<16}{curve.blob:>5.2f}{initial:>12}{half:>7}  {interval}{flag}"


def advice(measurement: Measurement) -> list[str]:
    """What a kernel writer or a buyer can take from it, a sentence or two at a time."""
    if measurement.inconclusive:
        return ["No advice follows from an inconclusive measurement. Remove its cause and measure again."]
    outcomes = {one.question: one.outcome for one in measurement.judgements}
    lines = [_outlives(curve) for curve in measurement.unprotected]
    if (measurement.protocol.device, measurement.protocol.timing) == ("cpu", CHASE):
        lines = [
            'This protocol times one chase, which a busy L3 distorts. For advice, use "timing": "lines".'
        ]
    lines += _set_aside(measurement)
    for arm, outcome in outcomes.items():
        if arm in _TRAFFIC:
            hint = _HINTS.get(outcome, "") if arm == EVICT_FIRST else ""
            lines.append(_COMPARISONS[outcome].format(_TRAFFIC[arm]) + hint)
    if measurement.byte_true_verdict:
        lines.append(_WHOLE_READ[measurement.byte_true_verdict])
    if measurement.set_conflict:
        lines += _protection(measurement.set_conflict, outcomes)
    if measurement.step_times:
        lines += _steps(measurement.step_times)
    return lines


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:.3g} MiB" if size_bytes >= 2**20 else f"{size_bytes / 2**10:.0f} KiB"


def _bound(size_bytes: float, rounding: Callable[[float], int]) -> str:
    """An interval's end to two digits, rounded outwards."""
    unit, size = ("MiB", size_bytes / 2**20) if size_bytes >= 2**20 else ("KiB", size_bytes / 2**10)
    step = 10.0 ** (floor(log10(size)) - 1) if size else 1
    return f"{rounding(size / step) * step:g} {unit}"


def _outlives(curve: SurvivalCurve) -> str:
    blob = f"a {_size(curve.blob_bytes)} blob"
    if curve.low_confidence or not curve.sampled:
        return f"There is no advice for {blob}, whose curve is in doubt ({curve.low_confidence_reason})."
    initial = curve.sampled.absolute[0]
    part = (
        f"Half of {blob}"
        if initial >= 0.9
        else f"Only {initial:.0%} of {blob} is in the L2 at first. Half of that"
    )
    low, high = curve.interval_bytes
    span = f"{_bound(low, floor)} to {_bound(high, ceil)}" if high else f"at least {_bound(low, floor)}"
    losses = (at for at, left in enumerate(curve.sampled.normalised) if left < 0.9)
    safe_bytes = min(curve.pollution_bytes[next(losses, 0) - 1], low)
    safe = f" About nine tenths outlive {_bound(safe_bytes, floor)}." if safe_bytes and high else ""
    return f"{part} outlives {span} of other reads.{safe}"


def _set_aside(measurement: Measurement) -> Iterator[str]:
    protected = [curve for curve in measurement.curves if curve.arm == PROTECTED]
    kept = [
        (one.blob_bytes, one.sampled.absolute[-1], plain.sampled.absolute[-1])
        for one, plain in zip(protected, measurement.unprotected, strict=False)
        if one.sampled and plain.sampled and not (one.low_confidence or plain.low_confidence)
    ]
    if not kept:
        return
    traffic = _size(protected[0].pollution_bytes[-1])
    gains = [f"{min(share, 1):.0%} of {_size(size)}" for size, share, plain in kept if share - plain > 0.1]
    if gains:
        yield f"A set-aside with a persisting window helps. After {traffic} it still keeps {', '.join(gains)}."
    else:
        yield f"After {traffic} of reads, a set-aside with a persisting window keeps no more than the plain L2."


def _protection(found: SetConflict, outcomes: dict[str, str]) -> Iterator[str]:
    caps = ", ".join(
        f"{cap:g} at {_size(size)}" for cap, size in zip(found.caps, found.granted_bytes, strict=True)
    )
    yield f"A cache set holds {found.ways:g} lines. The number that can persist, by set-aside, is {caps}."
    yield {
        WAY_PARTITION: "A set-aside reserves ways in every set, so keep protected data contiguous. Scattered "
        "lines crowd some sets and are lost before the set-aside is full.",
        GLOBAL_QUOTA: "A set-aside is one quota for the whole L2, so only the amount of protected data matters.",
        INCONCLUSIVE: "That fits neither reserved ways nor one quota. Contiguous data is safe under both.",
    }[outcomes["protection"]]
    if {WAY_PARTITION, GLOBAL_QUOTA} <= set(outcomes.values()):
        yield "The three tests disagree, so treat this with care. Only the first is sealed."


def _steps(times: StepTimes) -> Iterator[str]:
    passes = [row for row in times.rows if row.kind in JUDGED]
    timed = {row.case: row for row in passes if row.steady_ms}
    yield f"{len(timed)} of {len(passes)} forward passes were timed steadily."
    copies = [row for row in times.rows if (row.memory, row.way) == ("pinned", "to_gpu")]
    if speeds := [(r.chunk_bytes or 0) * (r.chunks or 0) / ms / 1e6 for r in copies if (ms := r.steady_ms)]:
        yield f"Pinned host memory reaches the GPU at up to {max(speeds):.0f} GB/s."
    if loads := [median(row.layerwise) / median(row.serial) for row in timed.values() if row.layerwise]:
        yield f"A prefill whose KV loads layer by layer beside it takes {median(loads):.0%} of the serial time."
    yield "Give this file to `cachecliff calibrate` to use these times in predictions."
