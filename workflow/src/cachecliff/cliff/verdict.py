"""A verdict as the ledger keeps it, and as the results show it. Both follow from the seal and the ledger."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cachecliff.cliff import rule
from cachecliff.cliff.laws import LAWS, rmse
from cachecliff.cliff.rule import ObservedHalf, Outcome
from cachecliff.cliff.seal import Estimator, Inconclusive, Seal, is_inconclusive
from cachecliff.evidence import Evidence, weakest
from cachecliff.probe.protocol import Protocol
from cachecliff.receipts import ledger
from cachecliff.receipts.ledger import AmendmentEntry, Entry, MeasurementEntry, VerdictEntry
from cachecliff.receipts.seal import is_exploratory
from cachecliff.records import Digest, Document, Json, decode

Load = Callable[[str], Json]
"""Reads a stored object by its digest."""


@dataclass(frozen=True, kw_only=True)
class Verdict(Document):
    """`first_seen` is the test or campaign under whose id the same data had entered the ledger before."""

    KIND = "verdict"
    test: str
    seal: Digest
    measurement: Digest
    exploratory: bool
    outcomes: Mapping[str, Outcome]
    judgements: Mapping[str, str] = field(default_factory=dict)
    first_seen: str | None = None


@dataclass(frozen=True)
class LawScore:
    law: str
    title: str
    predicted_bytes: tuple[float, ...]
    rmse_bytes: int | None
    outcome: Outcome
    evidence: Evidence
    estimator: Estimator = "sampled"


@dataclass(frozen=True, kw_only=True)
class ShownVerdict(Verdict):
    """`replay` is the stored name for "on reported figures, so not blind".

    `observations` are by sampled lines, or as reported. `whole_read` is there if a law is about that.
    """

    evidence: Evidence
    replay: bool
    inconclusive: str | None
    protocol: Protocol
    band_bytes: int
    observations: tuple[ObservedHalf, ...]
    whole_read: tuple[ObservedHalf, ...] = ()
    laws: tuple[LawScore, ...]
    byte_true: str | None = None
    amendments: tuple[str, ...]
    other_verdicts: tuple[Verdict, ...]

    def observed(self, law: LawScore) -> tuple[ObservedHalf, ...]:
        return self.observations if law.estimator == "sampled" else self.whole_read


def verdict_of(stored: Json, file: object) -> ShownVerdict | Inconclusive:
    return (
        decode(Inconclusive, stored, file) if is_inconclusive(stored) else decode(ShownVerdict, stored, file)
    )


def data_of(measured: Json) -> list[object]:
    """A measurement's data, in the parts that could be carried into another file, less its seal and sidecar."""
    device = measured["device"]["name"]
    if rule.is_reported(measured):
        points = [(curve["blob_bytes"], curve["half_survival_bytes"]) for curve in measured["curves"]]
        # A figure is the same one if it is copied to another device's table, and if it is read off anew.
        return [*points, *((device, blob_bytes) for blob_bytes, _ in points)]
    others = [(device, measured[key]) for key in ("set_conflict", "step_times") if measured.get(key)]
    return [*(curve["cells"] for curve in measured["curves"]), *others]


def shares_data(one: Json, other: Json) -> bool:
    theirs = data_of(other)
    return any(part in theirs for part in data_of(one))


def _first_seen(entries: list[Entry], test: str, digest: str, load: Load) -> str | None:
    for entry in ledger.select(entries, MeasurementEntry, study=""):
        if (entry.subject, entry.measurement) == (test, digest):
            break
        if entry.subject != test and shares_data(load(digest), load(entry.measurement)):
            return entry.subject
    return None


def latest_measurement(entries: list[Entry], sealed: Seal) -> Digest | None:
    """The data that a seal is judged on. Only an inconclusive measurement is ever followed by another."""
    found = ledger.select(entries, MeasurementEntry, request=sealed.request().digest)
    return found[-1].measurement if found else None


def give(entries: list[Entry], seal: Digest, measurement: Digest, load: Load) -> Verdict:
    sealed, measured = decode(Seal, load(seal), f"seal {seal[:12]}"), load(measurement)
    first_seen = _first_seen(entries, sealed.test, measurement, load)
    return Verdict(
        test=sealed.test,
        seal=seal,
        measurement=measurement,
        exploratory=bool(first_seen) or is_exploratory(entries, sealed.test, seal),
        outcomes=rule.outcomes(sealed, measured),
        judgements=rule.judgements(sealed, measured),
        first_seen=first_seen,
    )


def _score(law: str, sealed: Seal, measured: Json, outcome: Outcome) -> LawScore:
    halves = [seen.half_survival_bytes for seen in rule.observations_for(law, sealed, measured)]
    error = rmse(sealed.predictions[law], halves)
    return LawScore(
        law,
        LAWS[law].title if law in LAWS else law,
        sealed.predictions[law],
        None if error is None else round(error),
        outcome,
        weakest([sealed.evidence[law], measured["evidence"]]),
        sealed.estimator(law),
    )


def show(verdict: Verdict, entries: list[Entry], load: Load) -> ShownVerdict:
    """Add what a reader needs beside the verdict: its figures, and the test's amendments and other verdicts."""
    sealed, measured = (
        decode(Seal, load(verdict.seal), f"seal {verdict.seal[:12]}"),
        load(verdict.measurement),
    )
    given = [
        decode(Verdict, load(entry.verdict), f"verdict {entry.verdict[:12]}")
        for entry in ledger.select(entries, VerdictEntry, subject=verdict.test)
    ]
    about_whole_read = "whole-read" in sealed.estimators.values()
    return ShownVerdict(
        **vars(verdict),
        evidence=Evidence(measured["evidence"]),
        replay=rule.is_reported(measured),
        inconclusive=measured["inconclusive"],
        protocol=sealed.protocol,
        band_bytes=round(sealed.band_bytes),
        observations=rule.observations(sealed, measured),
        whole_read=rule.observations(sealed, measured, "whole-read") if about_whole_read else (),
        laws=tuple(_score(law, sealed, measured, verdict.outcomes[law]) for law in sealed.predictions),
        byte_true=_byte_true(verdict, measured) if sealed.protocol.kind == "byte-true" else None,
        amendments=tuple(one.reason for one in ledger.select(entries, AmendmentEntry, subject=verdict.test)),
        other_verdicts=tuple(other for other in given if other != verdict),
    )


def _byte_true(verdict: Verdict, measured: Json) -> str | None:
    if "whole-read" in verdict.judgements:
        return verdict.judgements["whole-read"]
    # Release 0.1.0 stored no judgement in the file.
    from cachecliff.probe.measurement import parse_measurement

    return parse_measurement(measured).byte_true_verdict


def set_aside(entries: list[Entry], judged: list[str], load: Load) -> dict[Digest, Evidence]:
    """Each verdict, with its class, whose test has been amended or is no longer among those judged."""
    amended = {entry.subject: entry.index for entry in ledger.select(entries, AmendmentEntry)}
    return {
        entry.verdict: weakest([load(entry.measurement)["evidence"], *load(entry.seal)["evidence"].values()])
        for entry in ledger.select(entries, VerdictEntry, study="")
        if entry.subject not in judged or entry.index < amended.get(entry.subject, 0)
    }
