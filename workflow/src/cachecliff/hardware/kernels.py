"""How fast each kind of kernel runs on a GPU: small curves, fitted to NVIDIA's measured tables."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

from cachecliff.hardware.specs import Gpu

SHIPPED_CURVES = Path(__file__).with_name("presets") / "kernels.csv"
PCIE_BYTES_PER_S = 64e9
_TABLES = {"ampere": "a100", "ada": "l40s", "blackwell": "b200", "blackwell-rtx": "rtx-pro-6000"}


@dataclass(frozen=True)
class KernelCurve:
    """A kernel takes `launch_s`, its arithmetic and its reads joined by `overlap`, and `extra` × some side work.

    `compute` and `read` are shares of the GPU's nominal rates. docs/step-time.md names each kind's side work.
    """

    launch_s: float
    compute: float
    read: float
    overlap: float
    extra: float = 0.0


Curves = Mapping[str, KernelCurve]
"""By an operator and its variant, such as `gemm fp8`."""


class _Nominal(dict[str, KernelCurve]):
    """Kernels that reach the GPU's nominal rates, but for the scan of a recurrent layer, which reaches a tenth."""

    def __missing__(self, name: str) -> KernelCurve:
        return KernelCurve(
            0.0, 0.1 if name == "scan" else 1.0, math.inf if name.startswith("prefill") else 1.0, 1.0
        )


NOMINAL_CURVES: Curves = _Nominal()


@cache
def _shipped() -> dict[tuple[str, str], dict[str, KernelCurve]]:
    tables: dict[tuple[str, str], dict[str, KernelCurve]] = {}
    with SHIPPED_CURVES.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            curve = KernelCurve(*(float(row[one.name]) for one in fields(KernelCurve)))
            tables.setdefault((row["gpu"], row["engine"]), {})[row["kernel"]] = curve
    return tables


def table_of(gpu: Gpu) -> str:
    """The measured GPU whose curves this one takes."""
    return gpu.kernels or _TABLES.get(gpu.generation, "h100")


def has_table(gpu: Gpu) -> bool:
    return (gpu.name, "vllm") in _shipped()


@cache
def _curves(table: str, engine: str, over_pcie: bool) -> Curves:
    """A kernel that an engine was not timed with is the other engine's, and failing that an H100's or a B200's."""
    tables, other = _shipped(), "vllm" if engine == "sglang" else "sglang"
    curves: dict[str, KernelCurve] = {}
    for gpu in ("h100", "b200", table) if "b" in table else ("b200", "h100", table):
        curves |= tables.get((gpu, other), {}) | tables.get((gpu, engine), {})
    if over_pcie and table != "rtx-pro-6000":
        curves |= {name: one for name, one in tables["l40s", engine].items() if name.startswith("all-reduce")}
    # No table has a dense layer whose weights are widened, but the experts' kernel is of the same family.
    experts, dense = curves["experts widened"], curves["gemm 16bit"]
    widened = KernelCurve(2 * dense.launch_s, experts.compute, experts.read, experts.overlap, dense.extra)
    return (
        curves
        | dict.fromkeys(("gemm widened", "gemm mxfp4"), widened)
        | {"gemm mxfp4-fp8": curves["gemm fp8"]}
    )


def shipped_curves(gpu: Gpu, engine: str) -> Curves:
    over_pcie = gpu.gpu_link_bytes_per_s <= PCIE_BYTES_PER_S
    return _curves(table_of(gpu), "sglang" if engine == "sglang" else "vllm", over_pcie)
