"""Fit the kernel curves to NVIDIA's tables in the `aisimulate` wheel, each of which times one kernel alone.

`python -m cachecliff.calibration.kernel_tables WHEEL` writes them.
"""

import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from cachecliff.files import write_whole
from cachecliff.hardware.kernels import SHIPPED_CURVES, KernelCurve
from cachecliff.hardware.specs import Gpu, find_gpu
from cachecliff.serving.work import MID_MESSAGE_S, head_class, overlapped

FOLDERS = {
    "a100": "a100_sxm",
    "l40s": "l40s",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "gb300": "gb300",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
FIRST_RELEASES = {"vllm": (0, 24, 0), "sglang": (0, 5, 14)}
MOST_ROWS, FEWEST_ROWS, MOST_ERROR = 1200, 10, 0.35
# Our name for each of the tables' types, the units that multiply it, and its bytes with the scales.
_GEMMS = {
    "bfloat16": ("16bit", "16bit", 2.0),
    "fp8": ("fp8", "fp8", 1.0),
    "fp8_block": ("fp8-block", "fp8", 1.0),
    "nvfp4": ("fp4", "fp4", 4.5 / 8),
}
_EXPERTS = {name: kind for name, kind in _GEMMS.items() if name != "fp8"} | {
    "int4_wo": ("widened", "16bit", 4.5 / 8),
    "w4a16_mxfp4": ("mxfp4", "16bit", 4.25 / 8),
    "w4a8_mxfp4_mxfp8": ("mxfp4-fp8", "fp8", 4.25 / 8),
}
_KV = {"bfloat16": ("16bit", 2), "fp8": ("fp8", 1)}

Table = Callable[[str], pd.DataFrame]
Samples = Iterator[tuple[str, pd.DataFrame]]


def _rows(
    table: pd.DataFrame, gpu: Gpu, flop: Any, read: Any, units: Any = "16bit", **more: Any
) -> pd.DataFrame:
    """Nominal seconds beside the measured ones. `side` is the side work, and other columns are of other kernels."""
    nominal = {"compute": flop / gpu.flop_per_s(units), "read": read / gpu.memory_bytes_per_s}
    return pd.DataFrame({"measured": table.latency / 1e3, **nominal, "side": 0.0} | more)


def _typed(table: pd.DataFrame, column: str, kinds: dict[str, Any]) -> Iterator[tuple[Any, pd.DataFrame]]:
    return ((kinds[str(name)], rows) for name, rows in table.groupby(column) if name in kinds)


def _gemms(read: Table, gpu: Gpu) -> Samples:
    """The side work is one pass over the inputs, which a narrow type quantises first."""
    table = read("gemm").query(
        "1024 <= n <= 32768 and 1024 <= k <= 16384 and 6e6 <= n * k <= 3e8 and m <= 16384"
    )
    table = table[(table.m <= 8) | (table.m % 8 == 0)]  # As a CUDA graph pads a step, and as a full step is.
    for (kind, units, size), t in _typed(table, "gemm_dtype", _GEMMS):
        inputs_s = 2 * t.m * t.k / gpu.memory_bytes_per_s
        yield f"gemm {kind}", _rows(t, gpu, 2 * t.m * t.n * t.k, size * t.n * t.k, units, side=inputs_s)


def _experts(read: Table, gpu: Gpu) -> Samples:
    """Only under balanced routing is it known how many experts a batch reads. Past 16 tokens an expert, all are."""
    table = read("moe").query("moe_tp_size <= 8 and moe_ep_size == 1 and hidden_size >= 2048")
    busy = table.num_tokens * table.topk >= 16 * table.num_experts
    table = table[table.distribution == np.where(busy, "power_law_1.01", "balanced")]
    for (kind, units, size), t in _typed(table, "moe_dtype", _EXPERTS):
        # Marlin has the curve of the `widened` experts. This one is of gpt-oss's own kernel, if the GPU has one.
        if kind == "mxfp4" and (own := ~t.kernel_source.str.contains("marlin")).any():
            t = t[own]
        copies, params = t.num_tokens * t.topk, 3 * t.hidden_size * t.inter_size / t.moe_tp_size
        dispatch_s = 2 * copies * t.hidden_size / gpu.memory_bytes_per_s
        touched = np.minimum(copies, t.num_experts)
        rows = _rows(t, gpu, 2 * copies * params, size * touched * params, units, side=dispatch_s)
        yield f"experts {kind}", rows


def _by_head(table: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    table = table.query("num_heads >= 4 and head_dim <= 256 and not window_size > 0")
    for head, rows in table.groupby(table.head_dim.map(head_class)):
        yield from ((f"{head} {kind}", size, t) for (kind, size), t in _typed(rows, "kv_cache_dtype", _KV))


def _prefill(t: pd.DataFrame, gpu: Gpu, flop_per_pair: Any) -> pd.DataFrame:
    """The side work is the arithmetic of one more pair for each query: a tile of keys that is part empty."""
    queries = t.batch_size * t.isl * flop_per_pair
    rows = _rows(t, gpu, queries * (t.isl + 1) / 2, 0.0, side=queries / gpu.flop_per_s_16bit)
    return rows[(t.isl >= 256) & (t.batch_size * t.isl).between(1024, 65_536)]


def _decode(t: pd.DataFrame, gpu: Gpu, flop_per_pair: Any, entry_bytes: Any) -> pd.DataFrame:
    """The side work is the read of one more entry for each request."""
    pairs, entry_s = t.batch_size * t.step, entry_bytes / gpu.memory_bytes_per_s
    rows = _rows(t, gpu, pairs * flop_per_pair, pairs * entry_bytes, side=t.batch_size * entry_s)
    return rows[(t.step >= 127) & (t.batch_size <= 512)]


def _attention(read: Table, gpu: Gpu) -> Samples:
    for kind, _, t in _by_head(read("context_attention")):
        yield f"prefill {kind}", _prefill(t, gpu, 4 * t.num_heads * t.head_dim)
    for kind, size, t in _by_head(read("generation_attention")):
        entry_bytes = 2 * size * t.num_key_value_heads * t.head_dim
        yield f"decode {kind}", _decode(t, gpu, 4 * t.num_heads * t.head_dim, entry_bytes)


def _beside_projections(t: pd.DataFrame) -> dict[str, Any]:
    """The tables of latent attention time its whole module, whose matrices grow with these."""
    tokens = t.batch_size * t.isl
    return {"tokens": tokens, "heads": t.num_heads, "projections": tokens * t.num_heads}


def _latent(read: Table, gpu: Gpu) -> Samples:
    """DeepSeek-V3's shapes. A prefill expands the keys and values, and a decode attends the latent itself."""
    for (kind, _), t in _typed(read("mla_context_module").query("num_heads >= 8"), "kv_cache_dtype", _KV):
        t = t[(t.isl >= 1024) & (t.batch_size * t.isl).between(16_384, 65_536)]
        flop = 640.0 * t.num_heads * t.batch_size * t.isl * (t.step + t.isl / 2)
        yield f"prefill latent {kind}", _rows(t, gpu, flop, 0.0, **_beside_projections(t))
    for (kind, size), t in _typed(
        read("mla_generation_module").query("num_heads >= 8"), "kv_cache_dtype", _KV
    ):
        t, pairs = t[t.step >= 127], (t.batch_size * t.step)[t.step >= 127]
        flop, cached = pairs * 2176.0 * t.num_heads, pairs * 576.0 * size
        yield f"decode latent {kind}", _rows(t, gpu, flop, cached, **_beside_projections(t))


def _sparse(read: Table, gpu: Gpu) -> Samples:
    """DeepSeek-V3.2's whole attention module, so each of its kernels is fitted beside the others' work."""
    for phase, name in (("prefill", "dsa_context_module"), ("decode", "dsa_generation_module")):
        table = read(name)
        table = table[(table.op_name == name) & table.model.str.contains("V3.2") & (table.num_heads >= 8)]
        table = table[(table.isl + table.step >= 1024) & (table.batch_size * table.isl <= 32_768)]
        table = table[(table.isl >= 1024) | (phase == "decode")]
        for (kind, _), t in _typed(table, "kv_cache_dtype", _KV):
            tokens, end = t.batch_size * t.isl, t.isl + t.step
            inside = np.clip(2048 - t.step, 0, t.isl)
            near = t.batch_size * (inside * (t.step + inside / 2) + (t.isl - inside) * 2048)
            far = tokens * (end - t.isl / 2)
            work = {
                "sparse": (near * 2176 * t.num_heads, near * (656 if kind == "fp8" else 1152)),
                "indexer": (far * 16_384, far * 132),
            }
            for own, other in (("sparse", "indexer"), ("indexer", "sparse")):
                rest = dict(zip(("other flop", "other bytes"), work[other], strict=True))
                flop, moved = work[own]
                yield f"{phase} {own} {kind}", _rows(t, gpu, flop, moved, **_beside_projections(t), **rest)


def _linear(read: Table, gpu: Gpu) -> Samples:
    table = read("gdn").query("num_v_heads >= 4")
    table = table.assign(state=table.num_v_heads * table.head_k_dim * table.head_v_dim)
    t = table[
        table.kernel_source.str.startswith("chunk") & (table.seq_len >= 256) & (table.num_tokens <= 16_384)
    ]
    yield "scan", _rows(t, gpu, 6.0 * t.num_tokens * t.state, 0.0)
    t = table[(table.phase == "generation") & table.kernel_source.str.contains("delta_rule")]
    yield "state", _rows(t, gpu, 0.0, 8.0 * t.batch_size * t.state)


def _all_reduces(read: Table, gpu: Gpu) -> Samples:
    """A node of an NVL72 has four GPUs. Its tables fall back on NCCL past them, which servers do not."""
    most = 4 if gpu.domain_gpus > 8 else 8
    table = read("custom_allreduce").query(f"4096 <= message_size <= 2 ** 27 and num_gpus <= {most}")
    for gpus, t in table[table.backend.str.endswith("graph")].groupby("num_gpus"):
        link_s = 4 * t.message_size * (1 - 1 / t.num_gpus) / gpu.gpu_link_bytes_per_s
        side_s = np.sqrt(link_s * MID_MESSAGE_S)
        yield f"all-reduce {gpus}", _rows(t, gpu, 0.0, 0.0, side=side_s).assign(read=link_s)


def fit_curve(rows: pd.DataFrame, fastest: float = 1.0) -> tuple[KernelCurve, float]:
    """Fitted to every other row. The error is the median of |predicted ÷ measured − 1| on the rest."""
    values = rows.sample(min(len(rows), 2 * MOST_ROWS), random_state=0).to_numpy(np.float64).T
    measured_s, compute_s, read_s, linear = *values[:3], np.vstack([np.ones(values.shape[1]), values[3:]])
    # Each linear term is counted in units of a twentieth of the time of the row where it matters most.
    units = 0.05 / np.maximum((linear / measured_s).max(axis=1), 1e-30) * linear.any(axis=1)

    def errors(point: Any, part: slice) -> Any:
        compute, read, overlap = np.exp(point[:3])
        joined_s = overlapped(compute_s[part] / compute, read_s[part] / read, overlap)
        return np.log((joined_s + (point[3:] * units) @ linear[:, part]) / measured_s[part])

    start = np.array([*np.log([0.6, 0.8, 2.0]), *np.full(len(linear), 2.0)])
    pull = np.array([0.03] * 3 + [1e-4] * len(linear))
    lowest = [-7, -7, 0] + [0] * len(linear)
    # A kernel that gathers the same entries for many queries reads them from the L2 cache.
    highest = [np.log(fastest), np.log(100 if len(linear) > 5 else 1), np.log(8)] + [np.inf] * len(linear)
    found = least_squares(
        lambda point: np.append(errors(point, slice(0, None, 2)), pull * (point - start)),
        start,
        bounds=(lowest, highest),
        loss="soft_l1",
        f_scale=0.1,
        ftol=1e-6,
    ).x
    (compute, read, overlap), (launch_s, extra) = (
        np.exp(found[:3]),
        (found[3:] * units * (found[3:] > 0.01))[:2],
    )
    curve = KernelCurve(*(float(f"{x:.3g}") for x in (launch_s, compute, read, overlap, extra)))
    return curve, round(float(np.median(np.abs(np.expm1(errors(found, slice(1, None, 2)))))), 3)


def _fastest(kernel: str) -> float:
    """Attention's arithmetic is counted at the 16-bit rate, and may run in FP8."""
    return 2.0 if re.match("(prefill|decode) (.* fp8|indexer)", kernel) else 1.0


def _table(files: zipfile.ZipFile, gpu: str, engine: str, name: str) -> pd.DataFrame:
    """Releases before `FIRST_RELEASES` have other kernels, and count only where no later one was timed."""
    pattern = re.compile(
        rf"aisimulate_core/systems/data/{FOLDERS[gpu]}/\w+/{engine}/([\d.]+)/{name}_perf.parquet"
    )
    releases = {
        found[0]: tuple(map(int, found[1].split(".")))
        for found in map(pattern.fullmatch, files.namelist())
        if found
    }
    if not releases:
        raise FileNotFoundError(name)
    first = min(FIRST_RELEASES[engine], max(releases.values()))
    tables = [pd.read_parquet(files.open(path)) for path in sorted(releases) if releases[path] >= first]
    rows = pd.concat(tables, ignore_index=True)
    return rows.assign(window_size=rows.get("window_size", 0))[rows.latency > 0]


def fit_curves(wheel: Path) -> pd.DataFrame:
    found = []
    operators = (_gemms, _experts, _attention, _latent, _sparse, _linear, _all_reduces)
    with zipfile.ZipFile(wheel) as files:
        for gpu, engine, samples in product(FOLDERS, FIRST_RELEASES, operators):
            try:
                each = list(samples(partial(_table, files, gpu, engine), find_gpu(gpu)))
            except FileNotFoundError:
                continue  # Not every kernel was timed on every GPU.
            for kernel, rows in each:
                curve, error = fit_curve(rows, _fastest(kernel)) if len(rows) >= FEWEST_ROWS else (None, 1.0)
                # Some tables time the host's launch of a matrix product, which a CUDA graph does not pay.
                if curve and error <= MOST_ERROR and not ("gemm" in kernel and curve.launch_s > 50e-6):
                    key = {"gpu": gpu, "engine": engine, "kernel": kernel}
                    found.append(key | asdict(curve) | {"rows": len(rows), "error": error})
    return pd.DataFrame(found)


if __name__ == "__main__":
    write_whole(
        SHIPPED_CURVES, fit_curves(Path(sys.argv[1])).to_csv(index=False, lineterminator="\n").encode()
    )
