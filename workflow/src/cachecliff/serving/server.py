"""One model on its GPUs under an engine: its weights, the room left for KV, and the work of a step."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cachecliff.errors import InputError
from cachecliff.hardware.calibration import Calibration, Constants, read_calibration, shipped_calibration
from cachecliff.hardware.kernels import NOMINAL_CURVES, shipped_curves
from cachecliff.hardware.specs import Arithmetic, Gpu, find_gpu
from cachecliff.models.architecture import Architecture, Numbers, Weights
from cachecliff.models.catalog import find_model
from cachecliff.models.dtypes import resolved_dtype, resolved_kv_dtype, weights_at
from cachecliff.serving import step_time
from cachecliff.serving.storage import Storage, engine_named, storage_of
from cachecliff.serving.variation import Variation
from cachecliff.serving.work import Work, work_of
from cachecliff.units import show_bytes

MAX_TOKENS = 100_000_000
MAX_GPUS = 1024
GRAPH_TOKENS = 512
"""The largest step that is usually replayed as a CUDA graph."""


def valid_tps(model: Architecture) -> list[int]:
    """Query heads must divide over the GPUs. Key-value heads must too, or be copied evenly."""
    kv_heads = {group.kv_heads for group in model.attention}
    return [n for n in range(1, 129) if not model.heads % n and not any(k % n and n % k for k in kv_heads)]


@dataclass(frozen=True)
class Server:
    """One replica: `dp` ranks of `tp` GPUs each. `dtype` is the weights' type.

    A rank has its own requests and KV cache, and a copy of all weights but the routed experts. Those are spread
    over every GPU.
    """

    model: Architecture
    gpu: Gpu
    tp: int
    dtype: str
    kv_dtype: str
    calibration: Calibration = field(repr=False)
    engine: str = "vllm"
    dp: int = 1
    max_cudagraph_capture_size: int | None = None
    moe_backend: str = "auto"
    variation: Variation = field(default=Variation(), repr=False)

    def __post_init__(self) -> None:
        model = self.model
        if self.tp not in (splits := valid_tps(model)):
            raise InputError(
                f"{model.name} cannot be split over {self.tp} GPUs: it has {model.heads} attention heads and "
                f"{model.kv_heads} key-value heads. Use a tp of {', '.join(map(str, splits))}."
            )
        if not 1 <= self.gpus <= MAX_GPUS:
            raise InputError(f"tp × dp comes to {self.gpus:,} GPUs. Give 1 to {MAX_GPUS:,}.")
        if self.dp > 1 and not model.experts:
            raise InputError(
                f"{model.name} has no experts to spread, so its data-parallel ranks are whole replicas. "
                "Leave out dp, and give replicas."
            )
        if self.engine == "sglang" and (self.moe_backend != "auto" or self.max_cudagraph_capture_size):
            raise InputError(
                "--moe-backend and --max-cudagraph-capture-size are vLLM's. Leave them out for SGLang."
            )
        if self.moe_backend == "marlin" and not any(
            w.part == "experts" and w.bits < 16 for w in self.weights
        ):
            raise InputError(
                f"Marlin multiplies quantised experts, and {model.name} has none at {self.dtype}. "
                "Leave out --moe-backend."
            )
        if self.dtype == "fp8" and self.gpu.flop_per_s_fp8 is None:
            raise InputError(f"{self.gpu.name} has no FP8 units. Use dtype bf16, or a GPU that has them.")

    @property
    def family(self) -> str:
        """The kind of model, as far as its times go."""
        groups = self.model.attention
        traits = {
            "hybrid": self.model.recurrent,
            "sparse": any(group.kind in ("sparse", "compressed") for group in groups),
            "mla": any(group.latent for group in groups),
            "moe": self.model.experts,
        }
        return next((family for family, holds in traits.items() if holds), "dense")

    def fitted(self, prompt_tokens: float | None = None) -> Calibration:
        """The server's calibration if that measured such a server and such prompts, and else the shipped one."""
        gpus = self.gpu.name, "blackwell" if self.gpu.generation == "blackwell" else "not blackwell"
        holds = [one.holds(gpus, self.engine, self.family, prompt_tokens) for one in self.calibration.scopes]
        return self.calibration if any(holds) or not holds else shipped_calibration()

    def at(self, prompt_tokens: float) -> "Server":
        """This server as it is timed for prompts of about this length."""
        fitted = self.fitted(prompt_tokens)
        return self if fitted is self.fitted() else replace(self, calibration=fitted)

    @cached_property
    def constants(self) -> Constants:
        return self.fitted().constants_for(self.gpu.generation, self.engine)

    @property
    def graph_tokens(self) -> int:
        """The largest step that is replayed as a CUDA graph. A calibration without kernel curves knew only one size."""
        usual = GRAPH_TOKENS
        if self.engine == "vllm" and self.fitted().kernel_curves:
            usual = 8192 if self.gpu.generation == "blackwell" else 1024 if self.model.is_gpt_oss else usual
        return self.max_cudagraph_capture_size or usual

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    @property
    def title(self) -> str:
        ranks = f" (tp {self.tp}, dp {self.dp})" if self.dp > 1 else ""
        return f"{self.model.name} ({self.dtype}) on {self.gpus} × {self.gpu.name}{ranks}"

    @cached_property
    def weights(self) -> tuple[Weights, ...]:
        return weights_at(self.model, self.dtype)

    def arithmetic(self, weights: Weights) -> Arithmetic:
        """The units that multiply these weights. Without units for their type, they are widened to 16 bits."""
        if weights.part == "experts" and self.moe_backend == "marlin":
            return "16bit"
        if weights.activation_bits == 4 and self.gpu.flop_per_s_fp4:
            return "fp4"
        has_units = self.gpu.flop_per_s_fp8 if weights.bits >= 8 else self.gpu.flop_per_s_fp4
        return "fp8" if weights.activation_bits == 8 and has_units else "16bit"

    @property
    def weight_bytes(self) -> int:
        """One copy."""
        return round(sum(weights.total_bytes for weights in self.weights))

    @cached_property
    def weight_bytes_per_gpu(self) -> float:
        return sum(w.total_bytes / (self.gpus if w.part == "experts" else self.tp) for w in self.weights)

    @property
    def state_bytes_per_gpu(self) -> float:
        """The recurrent state of one sequence."""
        return self.model.state_bytes / self.tp

    @cached_property
    def storage(self) -> Storage:
        return storage_of(self.model, self.engine, self.tp, self.kv_dtype)

    @property
    def kv_copies(self) -> int:
        """With more GPUs than key-value heads, several GPUs of a rank hold each head."""
        return self.storage.hbm_copies

    def kv_bytes(self, tokens: Numbers) -> Numbers:
        """One copy of a sequence's cache, with no padding. `storage` has what an engine keeps."""
        return self.model.kv_bytes(tokens, self.kv_dtype)

    def kv_room_bytes(self, tokens: float, memory_share: float = 1.0) -> float:
        """The HBM that the weights leave on one rank. Refuses if one sequence of this length does not fit."""
        usable = self.tp * self.gpu.memory_bytes * memory_share
        weights, sequence = self.tp * self.weight_bytes_per_gpu, float(self.storage.running_bytes(tokens))
        if weights + sequence > usable:
            share = f"{memory_share:.0%} of " if memory_share < 1 else ""
            raise InputError(
                f"{self.model.name} does not fit on {self.gpus} × {self.gpu.name}: "
                f"{'on each rank ' * (self.dp > 1)}its weights take "
                f"{show_bytes(weights)} at {self.dtype} and {tokens:,.0f} tokens of KV take "
                f"{show_bytes(sequence)}, but {share}the GPU memory is {show_bytes(usable)}. "
                "Use a higher tp, a larger GPU, FP8 or a shorter prompt."
            )
        return usable - weights

    @cached_property
    def work(self) -> Work:
        curves = shipped_curves(self.gpu, self.engine) if self.fitted().kernel_curves else NOMINAL_CURVES
        return work_of(self, curves)

    def prefill(self, prompt_tokens: Numbers, cached_tokens: Numbers = 0.0) -> step_time.OperatorTimes:
        """The first `cached_tokens` are in HBM already. The last token is always computed."""
        return step_time.prefill(self.at(float(np.mean(prompt_tokens))), prompt_tokens, cached_tokens)

    def decode(self, batch: Numbers, context_tokens: float) -> step_time.OperatorTimes:
        """One step, which gives each request of the batch one token."""
        return step_time.decode(self.at(float(np.mean(context_tokens))), batch, context_tokens)


def build_server(
    model: str,
    gpu: str | Gpu,
    tp: int = 1,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    calibration: Calibration | Path | None = None,
    folder: Path = Path(),
    *,
    engine: str = "vllm",
    dp: int = 1,
    moe_backend: str = "auto",
    max_cudagraph_capture_size: int | None = None,
) -> Server:
    """Look up the names. A type that is left out is the checkpoint's."""
    architecture = find_model(model, folder)
    if isinstance(calibration, Path):
        calibration = read_calibration(folder / calibration)
    return Server(
        model=architecture,
        gpu=find_gpu(gpu, folder) if isinstance(gpu, str) else gpu,
        tp=tp,
        dtype=resolved_dtype(architecture, dtype),
        kv_dtype=resolved_kv_dtype(architecture, kv_dtype),
        calibration=calibration or shipped_calibration(),
        engine=engine_named(engine),
        dp=dp,
        max_cudagraph_capture_size=max_cudagraph_capture_size,
        moe_backend=moe_backend,
    )
