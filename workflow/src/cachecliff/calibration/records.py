"""What a check of the model finds. Pages and figures read these without loading the simulator or the solver."""

from dataclasses import dataclass

from cachecliff.hardware.calibration import LoadError
from cachecliff.records import Document


@dataclass(frozen=True)
class Prediction:
    """`held_out_s` comes from a fit that never saw this set-up."""

    setup: str
    path: str
    prompt_tokens: int
    measured_s: float
    predicted_s: float
    held_out_s: float | None = None


@dataclass(frozen=True)
class Gain:
    """The mean error of a `figure` (TTFT, TPOT or single) on `count` times that the fit lacked, before and after it."""

    figure: str
    left_out: str
    count: int
    before: float
    after: float


@dataclass(frozen=True)
class StageFigure:
    """One figure of one stage of a published run, as a fit that left the run out predicts it."""

    source: str
    arm: str
    stage: float
    figure: str
    measured: float
    predicted: float
    low: float
    high: float


@dataclass(frozen=True)
class Ladder:
    """A `saturates_at` is the rate of the first saturated stage, or None."""

    source: str
    arm: str
    measured_saturates_at: float | None
    simulated_saturates_at: float | None
    stages_apart: int


@dataclass(frozen=True)
class Coverage:
    """Of one figure of some runs that the fit left out: its mean error, and the share inside the range.

    The error of a gain is a difference, and any other is relative. `width` is the median of high ÷ low.
    """

    runs: str
    figure: str
    count: int
    error: float
    inside: float
    width: float | None


@dataclass(frozen=True)
class Scored:
    """Mean errors of some runs, with set-ups left out of the fit."""

    gpus: str
    runs: int
    ttft: float
    tpot: float


@dataclass(frozen=True)
class RunPoint:
    engine: str
    generation: str
    measured_ttft_s: float
    ttft_s: float
    measured_tpot_s: float
    tpot_s: float


@dataclass(frozen=True)
class ServersCheck(Document):
    """`kept` is without the rows that a rule sets aside, and `every_row` is with them.

    The errors are recomputed from the long fit's stored predictions. `resimulated` of those are simulated again,
    and `drift` is the most by which one then differs, as a share.
    """

    KIND = "server-validation"
    kept: tuple[Scored, ...]
    every_row: tuple[Scored, ...]
    split: Scored
    errors: tuple[LoadError, ...]
    set_aside: dict[str, int]
    unusable_rows: int
    resimulated: int
    drift: float
    coverage: tuple[Coverage, ...]
    ladders: tuple[Ladder, ...]
    stages: tuple[StageFigure, ...]
    points: tuple[RunPoint, ...]
