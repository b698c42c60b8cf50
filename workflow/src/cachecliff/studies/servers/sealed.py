"""A server test's seal and verdict, as the ledger keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cachecliff.calibration.verdict import (
    PER_REQUEST,
    Doubt,
    Forecast,
    Metric,
    Outcome,
    RunCheck,
    Tolerances,
    compare,
    join,
)
from cachecliff.evidence import Evidence
from cachecliff.files import six_digits
from cachecliff.receipts import ledger
from cachecliff.receipts.ledger import Entry, MeasurementEntry, Request
from cachecliff.receipts.seal import is_exploratory
from cachecliff.records import Digest, Document, Json
from cachecliff.runner.dispatch.server import ServerMeasurement, read_export


@dataclass(frozen=True)
class ServerSeal(Document):
    """`training` has the digest of each measurement and file that the prediction rests on.

    `requests` has a column for each of a forecast's arrays, and `output_tokens`. None stands for NaN.
    """

    KIND = "seal"
    test: str
    protocol: Json
    training: Mapping[str, Digest]
    rule: Tolerances
    evidence: Evidence
    basis: str
    """Where the model's constants came from, as a sentence."""
    untested: tuple[str, ...]
    figures: Mapping[str, tuple[float, float, float]]
    refused: int
    preemptions: int
    cache_tokens: int | None
    requests: Mapping[str, tuple[float | None, ...]]

    def column(self, name: str) -> Any:
        return np.array(self.requests[name], np.float64)

    @property
    def forecast(self) -> Forecast:
        arrays = {name: self.column(name) for name in PER_REQUEST}
        return Forecast(
            self.figures,
            refused=self.refused,
            preemptions=self.preemptions,
            cache_tokens=self.cache_tokens,
            **arrays,
        )


@dataclass(frozen=True)
class ServerVerdict(Document):
    """It is `exploratory` if its load was first sought under another seal, or had been measured under another id."""

    KIND = "server-verdict"
    test: str
    seal: Digest
    measurement: Digest
    exploratory: bool
    verdict: Outcome
    doubts: tuple[Doubt, ...]
    metrics: Mapping[str, Metric]


def judged(sealed: ServerSeal, measured: ServerMeasurement, export: bytes) -> RunCheck:
    benchmark = read_export(export.decode())
    prompts, outputs = (sealed.column(name).astype(np.int64) for name in ("prompt_tokens", "output_tokens"))
    joined = join(benchmark.sent, prompts, outputs, sealed.column("start_s"), rule=sealed.rule)
    return compare(
        benchmark, sealed.forecast.take(joined.rows), joined, measured.scraped, sealed.rule, sealed=True
    )


def verdict_of(
    earlier: list[Entry], sealed: ServerSeal, seal: Digest, measurement: Digest, found: RunCheck
) -> ServerVerdict:
    """`earlier` is the ledger up to the verdict."""
    taken = ledger.select(earlier, MeasurementEntry)
    own = next(entry.index for entry in taken if entry.measurement == measurement)
    seen = any(
        entry.index < own
        and entry.subject != sealed.test
        and entry.request == Request(entry.subject, sealed.protocol).digest
        for entry in taken
    )
    metrics = {key: replace(one, measured=six_digits(one.measured)) for key, one in found.metrics.items()}
    exploratory = seen or is_exploratory(earlier, sealed.test, seal)
    return ServerVerdict(sealed.test, seal, measurement, exploratory, found.verdict, found.doubts, metrics)
