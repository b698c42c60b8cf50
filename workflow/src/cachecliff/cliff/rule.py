"""The sealed rule, applied to a measurement's stored summary. It needs no NumPy, which keeps `verify` quick.

That the summary follows from the raw timings is checked when a file is read, and by `verify --recompute`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cachecliff.cliff.seal import Estimator, PredictedStep, Seal
from cachecliff.errors import CachecliffError
from cachecliff.probe.experiments import Judgement, step_times
from cachecliff.probe.protocol import UNPROTECTED
from cachecliff.records import Json, decode, encode

Outcome = Literal["consistent", "falsified", "inconclusive"]
# The probe rounds a blob to whole cache lines or pages.
BLOB_TOLERANCE = 0.01


@dataclass(frozen=True)
class ObservedHalf:
    """Where one blob was half gone. An interval without an upper end means that it never was."""

    blob_bytes: int
    half_survival_bytes: float | None
    low_bytes: float | None
    high_bytes: float | None
    scored: bool


def is_reported(measured: Json) -> bool:
    return bool(measured["format"] == "cachecliff.reported")


def _points(measured: Json, estimator: Estimator) -> list[Json]:
    curves = [curve for curve in measured["curves"] if curve["arm"] == UNPROTECTED]
    if estimator == "sampled" or is_reported(measured):
        return curves
    if all("whole_read" in curve for curve in curves):
        return [curve | curve["whole_read"] for curve in curves]
    # Release 0.1.0 stored the whole read's timings, but no summary of them.
    from cachecliff.probe.measurement import parse_measurement

    parsed = parse_measurement(measured).unprotected
    return [curve | encode(raw.half(estimator)) for curve, raw in zip(curves, parsed, strict=True)]


def observations(seal: Seal, measured: Json, estimator: Estimator = "sampled") -> tuple[ObservedHalf, ...]:
    """One for each sealed blob. None if the measurement was inconclusive, or its experiment draws no curves."""
    if measured["inconclusive"] or UNPROTECTED not in seal.protocol.arms:
        return ()
    found, points = [], _points(measured, estimator)
    for blob in seal.blobs:
        near = [point for point in points if abs(point["blob_bytes"] / blob.bytes - 1) <= BLOB_TOLERANCE]
        if not near:
            raise CachecliffError(
                f"test {seal.test!r}: the sealed blob of {blob.bytes:,} bytes has no curve."
            )
        point = min(near, key=lambda point: abs(point["blob_bytes"] - blob.bytes))
        low, high = point["interval_bytes"] or (None, None)
        scored = low is not None and not (blob.low_confidence or point["low_confidence"])
        found.append(ObservedHalf(point["blob_bytes"], point["half_survival_bytes"], low, high, scored))
    return tuple(found)


def observations_for(law: str, seal: Seal, measured: Json) -> tuple[ObservedHalf, ...]:
    """Reported figures are whole reads, so they cannot score a law that its seal says is about sampled lines."""
    if is_reported(measured) and seal.estimators.get(law) == "sampled":
        return ()
    return observations(seal, measured, seal.estimator(law))


def judge(predicted_bytes: Sequence[float], band_bytes: float, observed: Sequence[ObservedHalf]) -> Outcome:
    """Falsified if an interval misses its band; consistent if each overlaps its band and is no wider."""
    narrow = []
    for centre, seen in zip(predicted_bytes, observed, strict=False):
        if not seen.scored or seen.low_bytes is None:
            continue
        high_bytes = float("inf") if seen.high_bytes is None else seen.high_bytes
        if seen.low_bytes > centre + band_bytes or high_bytes < centre - band_bytes:
            return "falsified"
        narrow.append(high_bytes - seen.low_bytes <= 2 * band_bytes)
    return "consistent" if narrow and all(narrow) else "inconclusive"


def outcomes(seal: Seal, measured: Json) -> dict[str, Outcome]:
    return {
        law: judge(values, seal.band_bytes, observations_for(law, seal, measured))
        for law, values in seal.predictions.items()
    }


def case_of(step: PredictedStep | step_times.StepRow) -> tuple[object, ...]:
    return step.kind, step.model, step.new_tokens, step.cached_tokens, step.batch, step.context_tokens


def judgements(seal: Seal, measured: Json) -> dict[str, str]:
    """The answer to each question that the experiment asks under a rule of its own."""
    found = decode(tuple[Judgement, ...], measured.get("judgements", ()), "the measurement")
    if seal.step_times and measured.get("step_times"):
        timed = decode(step_times.StepTimes, measured["step_times"], "the measurement")
        sealed_ms = {case_of(step): step.ms for step in seal.step_times}
        predicted_ms = [sealed_ms.get(case_of(row)) for row in step_times.cases(seal.protocol)]
        found += step_times.judge(seal.protocol, timed, predicted_ms)
    return {one.question: one.outcome for one in found}
