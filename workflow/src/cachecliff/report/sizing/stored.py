"""The results that the tier study stores, and its report reads."""

from dataclasses import dataclass, field

from cachecliff.calibration.records import Prediction
from cachecliff.hardware.calibration import Calibration
from cachecliff.planning.talk import TalkCheck
from cachecliff.records import Document, Json


@dataclass(frozen=True)
class ErrorAtLength:
    prompt_tokens: int
    error: float


@dataclass(frozen=True)
class TierValidation(Document):
    """`shipped` says that the calibration was not fitted again, and `reported` holds the talk's own figures."""

    KIND = "tier-validation"
    calibration: Calibration
    shipped: bool
    constants: list[list[str]]
    never_validated: tuple[str, ...]
    points: list[Prediction]
    further_points: list[Prediction]
    further_errors: list[ErrorAtLength]
    reported: Json
    talk: TalkCheck


@dataclass(frozen=True)
class SizedScenario(Document):
    """`sizing` is what `cachecliff size --json` prints. It is None if the log could not be had."""

    KIND = "tier-scenario"
    id: str
    source: str | None
    sizing: Json | None
    words: Json = field(default_factory=dict)
