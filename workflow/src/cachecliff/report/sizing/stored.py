"""The results that the tier study stores, and its report reads."""

from dataclasses import dataclass, field

from cachecliff.calibration.records import Prediction
from cachecliff.hardware.calibration import Calibration
from cachecliff.records import Document, Json


@dataclass(frozen=True)
class Bar:
    """One setting of a slide: a reuse, a capacity in GB or a concurrency."""

    setting: float
    reuse: float
    ttft_s: float
    reported_ttft_s: float | None = None


@dataclass(frozen=True)
class MissRate:
    """Slide 11. Errors are means over the points that Micron's model covers."""

    bars: tuple[Bar, ...]
    micron_ttft_s: tuple[float, ...]
    micron_error: float
    error: float
    last_point_error: float
    other_readings: dict[str, float]


@dataclass(frozen=True)
class Capacity:
    """Slide 12, with the working set fitted, and with the talk's own formula for it."""

    fitted_working_set_gb: float
    formula_working_set_gb: float
    bars: tuple[Bar, ...]
    formula_bars: tuple[Bar, ...]
    shape: str
    reuse_flat_from_gb: float
    ttft_flat_from_gb: float
    error: float
    """Of TTFT, with the fitted working set."""


@dataclass(frozen=True)
class Concurrency:
    """Slide 13, with slide 12's fitted working set."""

    bars: tuple[Bar, ...]
    formula_bars: tuple[Bar, ...]
    reuse_holds_to: float | None
    reuse_dips_at: float | None
    reuse_collapses_at: float | None
    ttft_climbs_from: float | None


@dataclass(frozen=True)
class TalkCheck:
    slide_11: MissRate
    slide_12: Capacity
    slide_13: Concurrency
    requests_in_hbm: float
    max_requests_per_s: float
    """At full reuse, with decoding."""
    reuse_needed_for_rate: float
    """For prefill alone to keep up with the talk's rate."""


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
