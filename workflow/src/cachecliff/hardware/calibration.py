"""The constants that were fitted to whole servers, what they were fitted to, and the error that they showed."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cachecliff.errors import InputError
from cachecliff.files import json_bytes, read_json
from cachecliff.sections import Section

FORMAT, VERSION = "cachecliff.calibration", 3
SHIPPED = Path(__file__).with_name("presets") / "calibration.json"
MOST_FACTOR = 1.4
"""A server may beat the curves of its kernels, but not by more than their distance from the nominal rates."""
LENGTH_REACH = 2.0
"""A calibration holds for prompts from half its shortest to twice its longest."""

_Share = Annotated[float, Field(gt=0, le=1)]
_Factor = Annotated[float, Field(gt=0, le=10)]
_Delay = Annotated[float, Field(ge=0, le=3600)]


@dataclass(frozen=True)
class Constants:
    """A factor is the share of its kernels' own speed that a server achieves. None belongs to a model.

    A version 1 file has only the first seven. The defaults of the others give the model that it was fitted with.
    """

    gemm_16bit: _Factor = 0.5
    gemm_fp8: _Factor = 0.5
    attention: _Factor = 0.5
    all_reduce: _Factor = 0.5
    request_overhead_s: _Delay = 0.0
    transfer: _Share = 0.5
    load_latency_s: _Delay = 0.0
    gemm_fp4: _Factor = 0.5
    widened_gemm: _Factor = 1.0
    expert_gemm: _Factor = 1.0
    weight_read: _Factor = 0.8
    expert_read: _Factor = 0.8
    widened_read: _Factor = 1.0
    fp4_read: _Factor = 1.0
    kv_read: _Factor = 0.8
    fp8_kv_read: _Factor = 1.0
    activation_traffic: _Factor = 0.8
    overlap: _Factor = 1.0
    routing_spread: _Share = 1.0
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
    kernel_launch: _Factor = 1.0
    launch_expert_layer_s: _Delay = 0.0
    recurrent_layer_s: _Delay = 0.0
    wide_norm_s: _Delay = 0.0
    host_step_s: _Delay = 0.0
    host_sequence_s: _Delay = 0.0
    decode_pool: _Factor = 1.0
    storage_bytes_per_s: Annotated[float, Field(ge=0)] = 0.0
    """For each GPU. Zero is no limit."""
    copy_stall: Annotated[float, Field(ge=0, le=10)] = 0.0
    tier_step: Annotated[float, Field(ge=0, le=10)] = 0.0


KERNELS_ALONE = Constants(
    **dict.fromkeys(("gemm_16bit", "gemm_fp8", "gemm_fp4", "attention", "all_reduce"), 1.0),
    **dict.fromkeys(("weight_read", "expert_read", "kv_read", "activation_traffic"), 1.0),
    layer_s=0.0,
    collective_s=0.0,
)
"""A server that takes just the sum of its kernels' curves."""


@dataclass(frozen=True)
class Generation:
    """GPUs, or an engine on them, with constants of their own. An empty `name` stands for the other GPUs."""

    name: str
    constants: Constants
    engine: str = "vllm"


@dataclass(frozen=True)
class Scope:
    """Servers that were measured. An empty name stands for any, and `gpu` may name a generation."""

    gpu: str
    engine: str
    family: str
    shortest_tokens: int = 0
    longest_tokens: int = 0
    """Of the prompts. Zero if they are not known."""

    def holds(self, gpus: tuple[str, ...], engine: str, family: str, prompt_tokens: float | None) -> bool:
        near = (
            prompt_tokens is None
            or not self.longest_tokens
            or self.shortest_tokens / LENGTH_REACH <= prompt_tokens <= self.longest_tokens * LENGTH_REACH
        )
        return (
            near and self.gpu in ("", *gpus) and self.engine in ("", engine) and self.family in ("", family)
        )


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
    kernel_curves: bool = False
    """Whether the factors apply to the kernel curves. Before version 3 they applied to the GPU's nominal rates."""
    scopes: tuple[Scope, ...] = ()
    """Where it applies. With none, it applies everywhere."""

    def constants_for(self, generation: str, engine: str = "vllm") -> Constants:
        own = {(one.name, one.engine): one.constants for one in self.generations}
        nearest = ((generation, engine), ("", engine), (generation, "vllm"))
        return next((own[key] for key in nearest if key in own), self.constants)

    def to_json(self) -> bytes:
        return json_bytes({"format": FORMAT, "version": VERSION, "calibration": asdict(self)})


class _File(Section):
    format: Literal["cachecliff.calibration"]
    version: Literal[1, 2, 3]
    calibration: Calibration


def _scopes_of_version_2(calibration: Calibration) -> tuple[Scope, ...]:
    """It does not name its servers. But its runs were fitted under vLLM's rules, and it keeps a constant that no
    fit of a user's moved, and that only the Blackwell GPUs' starting set had."""
    engine = "vllm" if calibration.runs else ""
    if calibration.generations or not calibration.constants.latent_layer_s:
        return (Scope("", engine, ""),)
    if calibration.constants.quantised_layer_s:
        return (Scope("blackwell", engine, ""),)
    return (Scope("not blackwell", engine, ""),)


def read_calibration(path: Path) -> Calibration:
    saved = read_json(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise InputError(f"{path}: not a calibration. Make one with `cachecliff calibrate`.")
    if saved.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path}: version {saved.get('version')!r} is unknown here. Upgrade cachecliff.")
    file = _File.parse(saved, str(path))
    if file.version == 2:
        return replace(file.calibration, scopes=_scopes_of_version_2(file.calibration))
    return file.calibration


@cache
def shipped_calibration() -> Calibration:
    return read_calibration(SHIPPED)
