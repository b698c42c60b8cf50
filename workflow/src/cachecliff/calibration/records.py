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
class Stage:
    requests_per_s: float
    measured_p90_s: float
    simulated_p90_s: float


@dataclass(frozen=True)
class Ladder:
    """A `saturates_at` is the rate of the first saturated stage, or None."""

    source: str
    engine: str
    router: str
    routing: str
    cpu_tier: bool
    stages: tuple[Stage, ...]
    measured_saturates_at: float | None
    simulated_saturates_at: float | None
    stages_apart: int


@dataclass(frozen=True)
class LoggedRun:
    """The means of one log of requests."""

    server: str
    measured_ttft_s: float
    simulated_ttft_s: float
    measured_tpot_s: float
    simulated_tpot_s: float


@dataclass(frozen=True)
class Scored:
    """Mean errors of vLLM's runs on some GPUs, with set-ups left out of the fit."""

    gpus: str
    runs: int
    ttft: float
    tpot: float


@dataclass(frozen=True)
class RunPoint:
    generation: str
    family: str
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
    errors: tuple[LoadError, ...]
    set_aside: dict[str, int]
    unusable_rows: int
    resimulated: int
    drift: float
    ladders: tuple[Ladder, ...]
    logged_runs: tuple[LoggedRun, ...]
    points: tuple[RunPoint, ...]
