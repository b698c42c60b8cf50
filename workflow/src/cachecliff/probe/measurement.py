"""The measurement file of every experiment: raw readings and their summary, read back with every check."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachecliff.errors import InputError, naming
from cachecliff.evidence import Evidence
from cachecliff.files import write_whole
from cachecliff.probe.curves import StoredCurve, SurvivalCurve, check_summary, damaged, derive, load, store
from cachecliff.probe.experiments import Judgement, byte_true, pollution, set_conflict
from cachecliff.probe.experiments.set_conflict import SetConflict
from cachecliff.probe.experiments.step_times import StepTimes
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.protocol import UNPROTECTED, Protocol, read_document
from cachecliff.probe.sweeps import Readings, plan
from cachecliff.records import Digest, Document, Json, always, decode_input, encode

Sidecar = dict[str, Any]
"""What a back end says of its device. Only `name`, `l2_bytes` and `test_driver` bear on a result."""


@dataclass(frozen=True)
class Stored(Document):
    """The file. It has curves, or the result that is named after its experiment."""

    KIND = "measurement"
    evidence: Evidence
    seal: Digest | None
    protocol: Protocol
    device: Sidecar
    inconclusive: str | None
    protected_unavailable: str | None = always(None)
    curves: tuple[StoredCurve, ...] = always(())
    controls: tuple[StoredCurve, ...] = always(())
    set_conflict: SetConflict | None = None
    step_times: StepTimes | None = None
    judgements: tuple[Judgement, ...] = ()


@dataclass(frozen=True, repr=False)
class Measurement:
    """What follows from a file's raw readings.

    If `inconclusive` gives a reason, there are no curves or all of them are low-confidence.
    `protected_unavailable` says why the device could not run the protected arm.
    """

    evidence: Evidence
    seal: str | None
    protocol: Protocol
    device: Sidecar
    inconclusive: str | None
    protected_unavailable: str | None
    curves: tuple[SurvivalCurve, ...]
    controls: tuple[SurvivalCurve, ...]
    set_conflict: SetConflict | None = None
    step_times: StepTimes | None = None
    judgements: tuple[Judgement, ...] = ()
    """The outcomes of the protocol's own rule."""

    def __repr__(self) -> str:
        return f"<{self.evidence} {self.protocol.kind} measurement of {self.name}>"

    @property
    def name(self) -> str:
        return str(self.device["name"])

    @property
    def l2_bytes(self) -> int | None:
        size: int | None = self.device["l2_bytes"]
        return size

    @property
    def unprotected(self) -> tuple[SurvivalCurve, ...]:
        """The curves under plain reads, which laws are fitted to."""
        return tuple(curve for curve in self.curves if curve.arm == UNPROTECTED)

    @property
    def byte_true_verdict(self) -> str | None:
        return self.judgements[0].outcome if self.protocol.kind == "byte-true" else None


def evidence_of(device: Sidecar) -> Evidence:
    return Evidence.SYNTHETIC if device.get("test_driver") else Evidence.MEASURED


def with_curves(
    protocol: Protocol, device: Sidecar, readings: Readings, protected_unavailable: str | None = None
) -> Stored:
    planned = plan(protocol, device["l2_bytes"], not protected_unavailable)
    *derived, noise = derive(protocol, planned, readings)
    curves, controls = (
        tuple(store(curve, readings[sweep]) for sweep, curve in zip(sweeps, part, strict=True))
        for sweeps, part in zip(planned, derived, strict=True)
    )
    return Stored(evidence_of(device), None, protocol, device, noise, protected_unavailable, curves, controls)


def judged(stored: Stored) -> Json:
    """The JSON of a run's result, with the outcomes of its rule."""
    judgements = _derive(stored).judgements if stored.protocol.decision_rule else ()
    document: Json = encode(replace(stored, judgements=judgements))
    return document


def write_measurement(path: Path, measurement: Json) -> None:
    """Write it whole or not at all. Indenting would put every timing on a line of its own."""
    write_whole(path, json.dumps(measurement, separators=(",", ":"), allow_nan=False).encode() + b"\n")


def read_measurement(path: Path) -> Measurement:
    return parse_measurement(read_document(path)[0], path)


def parse_measurement(document: Any, file: object = "the measurement") -> Measurement:
    """Check a measurement's JSON, and derive its curves and outcomes again from the raw readings."""
    stored = decode_input(Stored, document, file)
    with naming(file):
        measurement = _derive(replace(stored, protocol=parse_protocol(document["protocol"])))
        if stored.judgements and stored.judgements != measurement.judgements:
            raise damaged("judgements", "are not those that the readings give")
    return measurement


def read_step_times(path: Path) -> tuple[StepTimes, Evidence]:
    """The step times in a measurement, or in a file that holds them alone."""
    document, _ = read_document(path)
    if isinstance(document, dict) and "format" not in document:
        return decode_input(StepTimes, document, path), Evidence.MEASURED
    measurement = parse_measurement(document, path)
    if measurement.step_times is None:
        raise InputError(f"{path}: this {measurement.protocol.kind} measurement holds no step times.")
    return measurement.step_times, measurement.evidence


def _check_device(stored: Stored) -> None:
    device = stored.device
    if stored.evidence not in (Evidence.MEASURED, Evidence.SYNTHETIC):
        raise damaged("evidence", "is neither measured nor synthetic")
    if device.get("test_driver") and stored.evidence == Evidence.MEASURED:
        raise damaged("evidence", "is measured, but the test driver answered")
    for key in ("name", "compute_capability")[: 2 if stored.protocol.device == "cuda" else 1]:
        if not isinstance(device.get(key), str):
            raise damaged(f"device.{key}", "is missing")
    size = device.get("l2_bytes", "missing")
    unknown = size is None and stored.inconclusive and not (stored.curves or stored.controls)
    if not unknown and not (type(size) is int and 2**16 <= size <= 2**32):
        raise damaged("device.l2_bytes", "is not a cache size")
    stored.protocol.require_device(device["name"], size)


def _derive(stored: Stored) -> Measurement:
    _check_device(stored)
    protocol, noise = stored.protocol, stored.inconclusive
    held = {"set-conflict": stored.set_conflict, "step-times": stored.step_times}
    result, has_curves = held.get(protocol.kind), bool(stored.curves or stored.controls)
    if any(one is not None and one is not result for one in held.values()) or (
        has_curves and protocol.kind in held
    ):
        raise damaged("the result", f"is not that of a {protocol.kind} protocol")
    if stored.set_conflict and not stored.set_conflict.fits(protocol):
        raise damaged("set_conflict", "does not hold the protocol's set-asides and tries")
    curves: list[SurvivalCurve] = []
    controls: list[SurvivalCurve] = []
    if protocol.kind in held:
        noise = result.why_inconclusive(protocol) if result else noise or "no result"
    elif has_curves or not noise:
        planned = plan(protocol, stored.device["l2_bytes"], not stored.protected_unavailable)
        places, readings = {}, {}
        for key, sweeps in zip(("curves", "controls"), planned, strict=True):
            if len(entries := getattr(stored, key)) != len(sweeps):
                raise damaged(key, f"has {len(entries)} entries where the protocol calls for {len(sweeps)}")
            for index, sweep in enumerate(sweeps):
                places[place := f"{key}[{index}]"] = entries[index]
                readings[sweep] = load(entries[index], sweep, protocol, place)
        curves, controls, noise = derive(protocol, planned, readings)
        for (place, entry), curve in zip(places.items(), curves + controls, strict=True):
            check_summary(entry, curve, place)
    if bool(noise) != bool(stored.inconclusive):
        raise damaged("inconclusive", f"disagrees with the cells, which give {noise or 'no such reason'}")
    judgements: tuple[Judgement, ...] = ()
    if protocol.kind == "pollution":
        judgements = pollution.judge(protocol, curves, stored.device["l2_bytes"] or 0)
    elif protocol.kind == "set-conflict":
        judgements = set_conflict.judge(protocol, stored.set_conflict, stored.device["l2_bytes"] or 0)
    elif protocol.kind == "byte-true":
        judgements = (Judgement("whole-read", byte_true.outcome(protocol, curves, bool(noise))),)
    head = stored.evidence, stored.seal, protocol, stored.device, stored.inconclusive
    results = tuple(curves), tuple(controls), stored.set_conflict, stored.step_times
    return Measurement(*head, stored.protected_unavailable, *results, judgements)
