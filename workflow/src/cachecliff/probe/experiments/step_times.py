"""Step times: whole forward passes and loads from host memory on one GPU, in bf16, with no server around them."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median

from cachecliff.probe.experiments import INCONCLUSIVE, Experiment, Judgement
from cachecliff.probe.protocol import Protocol

RULE = (
    "Prefills, loads and decodes are judged apart. A case's time is the median of its replays, and a load's "
    "is that of the copy followed by the prefill. A case is scored if it has a prediction and three replays "
    "or more, and the median replay is within a tenth of the fastest. The predictions agree if the median of "
    "|predicted - measured| over measured is within the tolerance, and disagree if not. It is inconclusive "
    "if fewer than three cases, or under half of those predicted, are scored."
)
JUDGED = ("prefill", "load", "decode")


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int
    vocabulary: int
    experts: int = 0
    experts_per_token: int = 0


# A seal names a shape, so none may change. The mixture of experts runs last: it needs the newest PyTorch.
MODELS = {
    "llama-3.1-8b": ModelShape(32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.2-1b": ModelShape(16, 2048, 32, 8, 64, 8192, 128256),
    "qwen3-4b": ModelShape(36, 2560, 32, 8, 128, 9728, 151936),
    "qwen3-32b": ModelShape(64, 5120, 64, 8, 128, 25600, 151936),
    "qwen3-30b-a3b": ModelShape(48, 2048, 32, 4, 128, 768, 151936, 128, 8),
}


@dataclass(frozen=True)
class StepRow:
    """One case, with every timed replay in milliseconds, or the `error` that stopped it.

    A `load` is a prefill whose cached KV comes from pinned memory: all of it first (`serial`), or `layerwise`
    beside the pass. A `copy` moves `chunks` pieces of `chunk_bytes`, `to_gpu` or `to_host`.
    """

    kind: str
    model: str | None = None
    new_tokens: int | None = None
    cached_tokens: int | None = None
    batch: int | None = None
    context_tokens: int | None = None
    memory: str | None = None
    way: str | None = None
    chunk_bytes: int | None = None
    chunks: int | None = None
    ms: tuple[float, ...] = ()
    serial: tuple[float, ...] = ()
    layerwise: tuple[float, ...] = ()
    relative_error: float | None = None
    error: str | None = None

    @property
    def case(self) -> "StepRow":
        return replace(self, ms=(), serial=(), layerwise=(), error=None)

    @property
    def steady_ms(self) -> float | None:
        replays = self.ms or self.serial
        steady = len(replays) >= 3 and 0 < median(replays) <= 1.1 * min(replays)
        return median(replays) if steady else None


@dataclass(frozen=True)
class StepTimes:
    gpu: str
    torch: str
    cudnn: int | None
    rows: tuple[StepRow, ...]

    def why_inconclusive(self, _: Protocol) -> str | None:
        passes = [row for row in self.rows if row.kind in JUDGED]
        if any(row.steady_ms for row in passes):
            return None
        first = next((f" (the first error was {row.error})" for row in passes if row.error), "")
        return f"no forward pass was timed steadily{first}"


def cases(protocol: Protocol) -> tuple[StepRow, ...]:
    """What a seal predicts, in the order of its predictions."""
    rows = []
    for model in protocol.models:
        for new, cached in protocol.prefills:
            rows += [StepRow(kind, model, new, cached) for kind in ("prefill", "load")[: 2 if cached else 1]]
        rows += [
            StepRow("decode", model, batch=batch, context_tokens=held) for batch, held in protocol.decodes
        ]
    return tuple(rows)


def judge(
    protocol: Protocol, times: StepTimes | None, predicted_ms: Sequence[float | None]
) -> tuple[Judgement, ...]:
    measured = {row.case: row.steady_ms for row in times.rows} if times else {}
    predicted = {case: ms for case, ms in zip(cases(protocol), predicted_ms, strict=True) if ms is not None}

    def outcome(kind: str) -> str:
        due = [case for case in predicted if case.kind == kind]
        errors = [abs(predicted[case] / ms - 1) for case in due if (ms := measured.get(case))]
        if len(errors) < max(3, len(due) / 2):
            return INCONCLUSIVE
        return "agrees" if median(errors) <= (protocol.tolerance or 0) else "disagrees"

    return tuple(Judgement(kind, outcome(kind)) for kind in JUDGED)


def _fault(protocol: Protocol) -> str | None:
    if not set(protocol.models) <= MODELS.keys():
        return f"models must name some of {', '.join(MODELS)}"
    return (
        None if all(held for _, held in protocol.decodes) else "a decode needs a context of a token or more"
    )


def _lacks() -> str | None:
    if not (find_spec("torch") and find_spec("triton")):
        return "PyTorch for CUDA, with its Triton. Run it in an environment that has them"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if compiler else "a C compiler, with which Triton builds its launchers. Put gcc on the PATH"


_DEFAULTS = {
    "models": list(MODELS),
    # New and cached tokens; then the batch and each request's context.
    "prefills": [(new, 0) for new in (32, 128, 256, 512, 1024, 2048, 8192, 32768)]
    + [(256, 8192), (2048, 8192), (2048, 28672)],
    "decodes": [(batch, held) for batch in (1, 8, 32, 128, 256) for held in (1024, 8192)]
    + [(1, 32768), (8, 32768)],
    "repeats": 25,
    "time_limit_s": 270,
    "tolerance": 0.15,
}
EXPERIMENT = Experiment({"cuda": _DEFAULTS}, _fault, rule=RULE, wordings=("eabdd952701179b3",), lacks=_lacks)
