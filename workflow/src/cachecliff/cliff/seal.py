"""What is fixed before held-out data: each law's prediction, the protocol and the rule's band."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from cachecliff.evidence import Evidence
from cachecliff.probe.protocol import Protocol
from cachecliff.receipts.ledger import Request
from cachecliff.records import Digest, Document, Json, decode

# How a blob's survival is read: by timing a sample of its lines, or by timing one read of all of it.
Estimator = Literal["sampled", "whole-read"]
# A refit on another machine may move the sixth digit of a prediction. That is no new prediction.
REFIT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Blob:
    bytes: int
    low_confidence: bool


@dataclass(frozen=True)
class Rule:
    band_share: float


@dataclass(frozen=True, kw_only=True)
class PredictedStep:
    """One case of the step-time experiment, named in full, so that a seal depends on no list in the code."""

    kind: str
    model: str
    new_tokens: int | None = None
    cached_tokens: int | None = None
    batch: int | None = None
    context_tokens: int | None = None
    ms: float


@dataclass(frozen=True)
class Seal(Document):
    """`predictions` has each law's half-survival point for each blob, and `evidence` its class.

    A seal that names no estimators scores every law by sampled lines.
    """

    KIND = "seal"
    test: str
    training: Mapping[str, Digest]
    protocol: Protocol
    blobs: tuple[Blob, ...]
    rule: Rule
    evidence: Mapping[str, Evidence]
    predictions: Mapping[str, tuple[float, ...]]
    estimators: Mapping[str, Estimator] = field(default_factory=dict)
    step_times: tuple[PredictedStep, ...] = ()

    @property
    def l2_bytes(self) -> int:
        return self.protocol.l2_bytes or 0

    @property
    def band_bytes(self) -> float:
        return float(self.rule.band_share * self.l2_bytes)

    def estimator(self, law: str) -> Estimator:
        return self.estimators.get(law, "sampled")

    def request(self, digest: Digest | None = None) -> Request:
        return Request(self.test, self.protocol.to_json(), digest)


@dataclass(frozen=True)
class Inconclusive(Document):
    """Stands for a file that a test could not make, and for those after it.

    Training that gives no prediction leaves it from the prediction on, and a failed job from the measurement on.
    """

    KIND = "inconclusive"
    test: str
    inconclusive: str


def is_inconclusive(stored: Json) -> bool:
    return bool(stored.get("format") == f"cachecliff.{Inconclusive.KIND}")


def seal_of(stored: Json, file: object) -> Seal | Inconclusive:
    return decode(Inconclusive, stored, file) if is_inconclusive(stored) else decode(Seal, stored, file)


def changed_parts(sealed: Seal, proposed: Seal) -> list[str]:
    """The parts in which a proposed seal is not the sealed one."""
    # A seal from before estimators were named keeps its meaning, and its test needs no amendment.
    proposed = proposed if sealed.estimators else replace(proposed, estimators={})
    changed = [one.name for one in fields(Seal) if getattr(sealed, one.name) != getattr(proposed, one.name)]
    return [] if changed == ["predictions"] and _same_predictions(sealed, proposed) else changed


def _same_predictions(sealed: Seal, proposed: Seal) -> bool:
    return sealed.predictions.keys() == proposed.predictions.keys() and all(
        math.isclose(old, new, abs_tol=REFIT_TOLERANCE * sealed.l2_bytes)
        for law, values in sealed.predictions.items()
        for old, new in zip(values, proposed.predictions[law], strict=True)
    )
