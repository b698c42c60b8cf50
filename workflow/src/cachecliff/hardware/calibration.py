"""The fitted constants of the latency model, with the error that they were shown to have."""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cachecliff.errors import InputError
from cachecliff.files import json_bytes, read_json
from cachecliff.sections import Section

FORMAT, VERSION = "cachecliff.calibration", 2
SHIPPED = Path(__file__).with_name("presets") / "calibration.json"

_Efficiency = Annotated[float, Field(gt=0, le=1)]
_Factor = Annotated[float, Field(gt=0, le=10)]
_Delay = Annotated[float, Field(ge=0, le=3600)]


@dataclass(frozen=True)
class Constants:
    """An efficiency is the share of a nominal rate that is achieved. None belongs to a model.

    A version 1 file has only the first seven. The defaults of the others give the model that it was fitted with.
    """

    gemm_16bit: _Efficiency = 0.5
    gemm_fp8: _Efficiency = 0.5
    attention: _Efficiency = 0.5
    all_reduce: _Efficiency = 0.5
    request_overhead_s: _Delay = 0.0
    transfer: _Efficiency = 0.5
    load_latency_s: _Delay = 0.0
    gemm_fp4: _Efficiency = 0.5
    widened_gemm: _Efficiency = 1.0
    expert_gemm: _Efficiency = 1.0
    weight_read: _Efficiency = 0.8
    expert_read: _Efficiency = 0.8
    widened_read: _Efficiency = 1.0
    fp4_read: _Efficiency = 1.0
    kv_read: _Efficiency = 0.8
    fp8_kv_read: _Efficiency = 1.0
    activation_traffic: _Factor = 0.8
    overlap: Annotated[float, Field(ge=1, le=10)] = 1.0
    routing_spread: _Efficiency = 1.0
    dispatch_passes: Annotated[float, Field(ge=0, le=100)] = 0.0
    layer_s: _Delay = 48e-6
    expert_layer_s: _Delay = 0.0
    latent_layer_s: _Delay = 0.0
    quantised_layer_s: _Delay = 0.0
    launch_layer_s: _Delay = 0.0
    sequence_s: _Delay = 0.0
    collective_s: _Delay = 10e-6
    hop_s: _Delay = 0.0
    front_end_s: _Delay = 0.0
    front_end_token_s: _Delay = 0.0


@dataclass(frozen=True)
class Generation:
    """GPUs whose kernels differ enough to need constants of their own."""

    name: str
    constants: Constants


@dataclass(frozen=True)
class LoadError:
    """The error of mean TTFT and TPOT over `points` runs under load, each predicted by a fit that lacked it.

    `left_out` is what the fit lacked with it: its `run`, `set-up`, `model`, `gpu` or `generation`. `names` are
    the models or GPUs that were left out in turn. An empty `generation` or `family` stands for all of them.
    """

    engine: str
    generation: str
    family: str
    left_out: str
    points: int
    ttft: float
    tpot: float
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Calibration:
    """Errors are means of |predicted ÷ measured − 1|.

    `held_out_error` is over the recompute points, each predicted by a fit that left out its set-up, so
    it needs two set-ups. `check_error` is over further points that no fit used.
    """

    constants: Constants
    points: int
    setups: int
    held_out_error: float | None
    worst_held_out_error: float | None
    load_points: int
    fit_error: float
    check_points: int = 0
    check_error: float | None = None
    generations: tuple[Generation, ...] = ()
    decode_points: int = 0
    runs: int = 0
    """Runs under load."""
    load_errors: tuple[LoadError, ...] = ()
    cache_hits: tuple[str, ...] = ()
    """Where the times stand that were left out, because only a cache hit explains them."""

    def constants_for(self, generation: str) -> Constants:
        return next((own.constants for own in self.generations if own.name == generation), self.constants)

    def to_json(self) -> bytes:
        return json_bytes({"format": FORMAT, "version": VERSION, "calibration": asdict(self)})


class _File(Section):
    format: Literal["cachecliff.calibration"]
    version: Literal[1, 2]
    calibration: Calibration


def read_calibration(path: Path) -> Calibration:
    saved = read_json(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise InputError(f"{path}: not a calibration. Make one with `cachecliff calibrate`.")
    if saved.get("version") not in (1, VERSION):
        raise InputError(f"{path}: version {saved.get('version')!r} is unknown here. Upgrade cachecliff.")
    return _File.parse(saved, str(path)).calibration


@cache
def shipped_calibration() -> Calibration:
    return read_calibration(SHIPPED)
