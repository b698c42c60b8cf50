"""Stage 1: the time of each operator, and the room left for KV, of one model on its GPUs."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cachecliff.errors import InputError, unknown_name
from cachecliff.hardware.calibration import Calibration, Constants, read_calibration, shipped_calibration
from cachecliff.hardware.specs import Gpu, find_gpu
from cachecliff.models.architecture import Architecture, Numbers
from cachecliff.models.catalog import find_model
from cachecliff.units import show_bytes

# Not fitted. The first three are rules of thumb in NVIDIA's aiconfigurator. The counts are our estimates.
MEMORY_EFFICIENCY = 0.8
KERNEL_LATENCY_S = 3e-6
ALL_REDUCE_LATENCY_S = 10e-6
KERNELS_PER_LAYER = 16
HIDDEN_PASSES_PER_LAYER = 8  # Two norms, each reading and writing both the stream and the residual.

MAX_TOKENS = 100_000_000
GPUS_PER_NODE = 8
MXFP4_BYTES = 4.25 / 8
_DTYPES = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "fp8": "fp8",
}


def dtype_named(name: object) -> str:
    if (dtype := _DTYPES.get(str(name).strip().lower())) is None:
        raise unknown_name("dtype", str(name), set(_DTYPES.values()))
    return dtype


@dataclass(frozen=True)
class OperatorTimes:
    """One forward pass. Operators are taken not to overlap."""

    gemm_s: Numbers
    attention_s: Numbers
    communication_s: Numbers
    memory_s: Numbers
    overhead_s: Numbers

    @property
    def total_s(self) -> Numbers:
        return self.gemm_s + self.attention_s + self.communication_s + self.memory_s + self.overhead_s


@dataclass(frozen=True)
class Server:
    """One replica: a model spread over `tp` GPUs. `dtype` is the weights' type."""

    model: Architecture
    gpu: Gpu
    tp: int
    dtype: str
    kv_dtype: str
    calibration: Calibration = field(repr=False)

    def __post_init__(self) -> None:
        heads, kv_heads = self.model.heads, self.model.kv_heads
        splits = [n for n in range(1, 129) if not heads % n and not (kv_heads % n and n % kv_heads)]
        if self.tp not in splits:
            raise InputError(
                f"{self.model.name} cannot be split over {self.tp} GPUs: it has {heads} attention heads and "
                f"{kv_heads} key-value heads. Use a tp of {', '.join(map(str, splits))}."
            )
        if self.dtype == "fp8" and self.gpu.flop_per_s_fp8 is None:
            raise InputError(f"{self.gpu.name} has no FP8 units. Use dtype bf16, or a GPU that has them.")

    @property
    def constants(self) -> Constants:
        return self.calibration.constants

    @property
    def title(self) -> str:
        return f"{self.model.name} ({self.dtype}) on {self.tp} × {self.gpu.name}"

    @property
    def kv_copies(self) -> int:
        """With more GPUs than key-value heads, several GPUs hold each head."""
        return max(1, self.tp // self.model.kv_heads)

    def kv_bytes(self, tokens: Numbers) -> Numbers:
        """One copy, as a tier stores it. HBM holds `kv_copies` of them."""
        return self.model.kv_bytes(tokens, 1 if self.kv_dtype == "fp8" else 2)

    def _weight_bytes(self, expert_share: Numbers) -> Numbers:
        """What a pass reads. The output head stays at 16 bits."""
        each = 1 if self.dtype == "fp8" else 2
        each_expert = MXFP4_BYTES if self.model.quantization == "mxfp4" else each
        experts = self.model.expert_params * expert_share * each_expert
        return self.model.dense_params * each + experts + self.model.head_params * 2

    @property
    def weight_bytes(self) -> int:
        return round(float(self._weight_bytes(1.0))) + self.model.embedding_params * 2

    def kv_room_bytes(self, tokens: float, memory_share: float = 1.0) -> float:
        """HBM left after the weights, over all GPUs. Refuses if one sequence of this length does not fit."""
        usable = self.tp * self.gpu.memory_bytes * memory_share
        sequence = float(self.kv_bytes(tokens)) * self.kv_copies
        if self.weight_bytes + sequence > usable:
            share = f"{memory_share:.0%} of " if memory_share < 1 else ""
            raise InputError(
                f"{self.model.name} does not fit on {self.tp} × {self.gpu.name}: its weights take "
                f"{show_bytes(self.weight_bytes)} at {self.dtype} and {tokens:,.0f} tokens of KV take "
                f"{show_bytes(sequence)}, but {share}the GPU memory is {show_bytes(usable)}. "
                "Use a higher tp, a larger GPU, FP8 or a shorter prompt."
            )
        return usable - self.weight_bytes

    def _forward(
        self, tokens: Numbers, attention_flop: Numbers, kv_read: Numbers, extra_s: float
    ) -> OperatorTimes:
        model, gpu, tp, constants = self.model, self.gpu, self.tp, self.constants
        gemm_rate = gpu.flop_per_s_16bit * constants.gemm_16bit
        if self.dtype == "fp8" and gpu.flop_per_s_fp8:
            gemm_rate = gpu.flop_per_s_fp8 * constants.gemm_fp8
        # Tokens pick experts independently, so a long prompt reads them all.
        weights = self._weight_bytes(1 - (1 - model.active_expert_share) ** tokens)
        # Every GPU passes over the whole hidden state, but only its share of the MLP's.
        activations = HIDDEN_PASSES_PER_LAYER * model.layers * model.hidden_size + model.mlp_activations / tp
        moved = (weights + kv_read * self.kv_copies) / tp + 2 * activations * tokens
        all_reduces = 2 * model.layers if tp > 1 else 0
        ring_bytes = 2 * model.hidden_size * tokens * 2 * (tp - 1) / tp
        ring_s = ring_bytes / (gpu.gpu_link_bytes_per_s * constants.all_reduce)
        return OperatorTimes(
            gemm_s=2 * model.active_params * tokens / (tp * gemm_rate),
            attention_s=attention_flop / (tp * gpu.flop_per_s_16bit * constants.attention),
            communication_s=all_reduces * (ring_s + ALL_REDUCE_LATENCY_S),
            memory_s=moved / (gpu.memory_bytes_per_s * MEMORY_EFFICIENCY),
            overhead_s=model.layers * KERNELS_PER_LAYER * KERNEL_LATENCY_S + extra_s,
        )

    def prefill(self, prompt_tokens: Numbers, cached_tokens: Numbers = 0.0) -> OperatorTimes:
        """The first `cached_tokens` are in HBM already. The last token is always computed."""
        cached = np.minimum(cached_tokens, prompt_tokens - 1)
        flop = self.model.attention_flop(prompt_tokens) - self.model.attention_flop(cached)
        kv_read = self.kv_bytes(prompt_tokens)
        return self._forward(prompt_tokens - cached, flop, kv_read, self.constants.request_overhead_s)

    def decode(self, batch: Numbers, context_tokens: float) -> OperatorTimes:
        """One step, which gives each request of the batch one token."""
        flop = self.model.attention_flop(context_tokens + 1) - self.model.attention_flop(context_tokens)
        return self._forward(batch, batch * flop, batch * self.kv_bytes(context_tokens), 0.0)

    def caveats(self) -> tuple[str, ...]:
        """What about this set-up lies outside the measured points."""
        model = self.model
        notes = {
            "This is a mixture of experts, whose times were never validated.": model.expert_params,
            "The scan of the recurrent layers is not timed; their weights and state are.": model.state_bytes,
            "The experts stay in the checkpoint's 4-bit format.": model.quantization == "mxfp4",
            f"With more GPUs than key-value heads, HBM holds {self.kv_copies} copies of the KV.": (
                self.kv_copies > 1
            ),
            f"More than {GPUS_PER_NODE} GPUs are taken to share one fast link, which few nodes have.": (
                self.tp > GPUS_PER_NODE
            ),
            "Your calibration holds for the set-ups that it measured, but is applied to every GPU and tier. "
            "Give a tier its own efficiency to set it apart.": self.calibration != shipped_calibration(),
        }
        return model.assumptions + tuple(note for note, holds in notes.items() if holds)


def build_server(
    model: str,
    gpu: str | Gpu,
    tp: int = 1,
    dtype: str | None = None,
    kv_dtype: str = "bf16",
    calibration: Calibration | Path | None = None,
    folder: Path = Path(),
) -> Server:
    """Look up the names. Without a `dtype`, the weights are as the checkpoint stores them."""
    architecture = find_model(model, folder)
    stored = {"": "bf16", "mxfp4": "bf16", "fp8": "fp8", "fbgemm_fp8": "fp8"}.get(architecture.quantization)
    if not (dtype or stored):
        raise InputError(
            f"{model}: weights quantised with {architecture.quantization!r} cannot be sized. "
            "Set the dtype to bf16 or fp8 to size the model at that precision."
        )
    if isinstance(calibration, Path):
        calibration = read_calibration(folder / calibration)
    return Server(
        model=architecture,
        gpu=find_gpu(gpu, folder) if isinstance(gpu, str) else gpu,
        tp=tp,
        dtype=dtype_named(dtype or stored),
        kv_dtype=dtype_named(kv_dtype),
        calibration=calibration or shipped_calibration(),
    )
