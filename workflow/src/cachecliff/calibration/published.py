"""The published closed loops in resources/serving/: how each row is read, and which rows are set aside."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cachecliff.calibration.loads import REQUESTS_PER_CLIENT, LoadRun, drawn_lengths
from cachecliff.documents import Row, read_table
from cachecliff.errors import InputError
from cachecliff.hardware.specs import find_gpu
from cachecliff.serving.server import GRAPH_TOKENS, Server, build_server
from cachecliff.simulator import Deployment, Workload, generated
from cachecliff.simulator.layout import layouts_of

SHORTEST_SHARE = 0.8
"""InferenceX, the source of most rows, draws each length from 80 to 100% of the stated one."""
VLLM_MEMORY_SHARE = 0.9
"""The default of the releases that were measured."""
SPLIT_TOKENS = 3_000_000

REPEAT, LAYOUT, SWEEP = "repeat", "layout", "sweep"
RULES = (REPEAT, LAYOUT, SWEEP)
"""A row is set aside if it repeats an earlier row's times, if its columns disagree on the number of GPUs, or if
it is from the sweep whose lengths are round thousands, which behaves as no closed loop of a tuned server does."""


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    """`set_aside` names one of the `RULES`, or is empty."""

    load: LoadRun
    longest_tokens: tuple[int, int]
    set_aside: str

    @property
    def place(self) -> str:
        return self.load.place

    @property
    def split(self) -> bool:
        return bool(self.load.deployment.prefill_replicas)

    @property
    def fitted(self) -> bool:
        return not (self.set_aside or self.split)

    @property
    def request(self) -> tuple[object, ...]:
        """Equal for rows that one simulation answers."""
        deployment, server = self.load.deployment, self.load.server
        pools = (
            f"{pool.server and pool.server.title} {pool.replicas} {pool.limits}" for pool in deployment.pools
        )
        flags = server.engine, server.graph_tokens, deployment.scheduler_recv_interval
        return *pools, *flags, self.longest_tokens, self.load.workload.clients


@cache
def _server(model: str, gpu: str, dtype: str, tp: int, dp: int, engine: str, **flags: Any) -> Server:
    """The table gives no KV type. The rows' capacities fit FP8 for quantised models on Blackwell, and no others."""
    narrow = dtype in ("fp8", "fp4") and find_gpu(gpu).generation == "blackwell"
    return build_server(model, gpu, tp, dtype, "fp8" if narrow else "bf16", dp=dp, engine=engine, **flags)


@cache
def _workload(
    longest: tuple[int, int], clients: int, shortest_share: float, each: int = REQUESTS_PER_CLIENT
) -> Workload:
    prompts, outputs = drawn_lengths(longest, each * clients, shortest_share)
    return generated(prompts, outputs, None, clients, max_tokens="exact")


def _launch_flags(row: Row, prompt_tokens: int, clients: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's settings for its server and its deployment. The table omits them.

    They are from the scripts that started InferenceX's servers (SemiAnalysisAI/InferenceX `80b284aa`,
    `benchmarks/single_node`, and `7215f1f8` for the older releases of vLLM).
    """
    model, version, dtype = row.text("model"), row.cells["engine_version"], row.cells["dtype"]
    blackwell = row.text("gpu").startswith("b")
    if row.text("engine") == "sglang":
        if not blackwell or "GLM" in model:
            return {}, {}
        fixed = dtype == "fp8" and (
            row.number("tp") == 4 if "DeepSeek" in model else version.startswith("0.5.10")
        )
        return {}, {"scheduler_recv_interval": 10 if fixed or clients < 16 else 30}
    share, graphs = {"gpu_memory_share": VLLM_MEMORY_SHARE}, {"max_cudagraph_capture_size": 2048}
    if "gpt-oss" in model:
        kernel = "auto" if blackwell else "marlin"
        return graphs | {"moe_backend": kernel}, share | {"max_num_batched_tokens": 8192}
    if "70B" in model:
        return {}, share | {"max_num_batched_tokens": 8192}
    if "MiniMax" in model and blackwell and version != "0.17.0":
        return graphs, share | {"max_num_batched_tokens": 2 * prompt_tokens}
    if dtype == "int4" or ("MiniMax" in model and blackwell):
        return {}, {"gpu_memory_share": 0.95}
    return {}, share


def _load(row: Row, tp: int, dp: int, longest: tuple[int, int], clients: int) -> tuple[Deployment, Workload]:
    """Rows of Qwen3 and of the sweep are NVIDIA's own, with exactly the stated lengths and older engines.

    Their vLLM 0.12 schedules synchronously. They state no budget for a step. Of four that were tried, each
    set-up's TTFTs and TPOTs fit best with one prompt beside the other clients' decodes.
    """
    model, engine = row.text("model"), row.text("engine")
    own = "Qwen3-" in model or longest[0] % 1000 == 0
    kernels, limits = ({}, {}) if own else _launch_flags(row, longest[0], clients)
    if own and engine == "vllm":
        limits = {
            "gpu_memory_share": VLLM_MEMORY_SHARE,
            "scheduling": "sync",
            "max_num_batched_tokens": longest[0] + clients,
        }
    if engine == "vllm":
        # As in the releases that were measured.
        kernels.setdefault("max_cudagraph_capture_size", GRAPH_TOKENS)
    server = _server(model, row.text("gpu"), row.cells["dtype"] or "bf16", tp, dp, engine, **kernels)
    deployment = Deployment(server, prefix_caching=False, **limits)
    layouts_of(deployment, None)  # Refuses a server with no room for KV.
    return deployment, _workload(longest, clients, 1.0 if own else SHORTEST_SHARE)


def _layout(row: Row) -> tuple[int, int, bool]:
    """The tp, the dp and whether the columns agree. Where they do not, the table has multiplied two of them."""
    tp, moe_tp, moe_ep = (int(row.number(column)) for column in ("tp", "moe_tp_size", "moe_ep_size"))
    if (dp := int(row.cells["attention_dp_size"] or 1)) > 1:
        return 1, dp, False
    if min(moe_tp, moe_ep) > 1:
        return moe_tp, 1, False
    return max(tp, moe_tp, moe_ep), 1, moe_tp * moe_ep <= tp


def read_closed_loops(path: Path) -> tuple[list[ClosedLoop], int]:
    """The rows, and the number of others that state no concurrency or whose server cannot be built."""
    loops, unusable, seen = [], 0, set()
    for row in read_table(path, ("engine", "model", "gpu", "concurrency", "ttft_ms", "tpot_ms")):
        tp, dp, agreed = _layout(row)
        longest = int(row.number("input_tokens")), int(row.number("output_tokens"))
        try:
            clients = int(row.number("concurrency"))
            simulated = _load(row, tp, dp, longest, clients)
        except InputError:
            unusable += 1
            continue
        times = row.number("ttft_ms") / 1e3, row.number("tpot_ms") / 1e3
        load = LoadRun(*simulated, f"{path.stem}:{row.line:04}", *times)
        key = (load.server.title, longest, clients, round(times[0], 3), round(times[1], 4))
        broken = {REPEAT: key in seen, LAYOUT: not agreed, SWEEP: longest[0] % 1000 == 0}
        seen.add(key)
        rule = next((rule for rule in RULES if broken[rule]), "")
        loops.append(ClosedLoop(load, longest, rule))
    return loops, unusable


def read_split_loops(path: Path) -> tuple[list[ClosedLoop], int]:
    """Fleets with prefill and decode on separate GPUs. They ran SGLang and TensorRT-LLM, and get vLLM's rules.

    The largest have thousands of clients, and are cut to `SPLIT_TOKENS` of output, or two requests a client.
    """
    loops, unusable = [], 0
    for row in read_table(path, ("engine", "model", "gpu", "concurrency", "ttft_mean_ms", "tpot_mean_ms")):
        longest, clients = (
            (int(row.number("input_tokens")), int(row.number("output_tokens"))),
            int(row.number("concurrency")),
        )
        names = [row.text(name) for name in ("model", "gpu", "dtype")]
        try:
            prefill, decode = (_server(*names, *_split(row, pool), "vllm") for pool in ("prefill", "decode"))
            deployment = Deployment(
                decode,
                replicas=int(row.number("decode_num_workers")),
                routing="least-load",
                prefix_caching=False,
                prefill_replicas=int(row.number("prefill_num_workers")),
                prefill_server=prefill,
            )
            layouts_of(deployment, None)  # Refuses a server with no room for KV.
        except InputError:
            unusable += 1
            continue
        each = min(max(SPLIT_TOKENS // (clients * longest[1]), 2), REQUESTS_PER_CLIENT)
        workload = _workload(longest, clients, SHORTEST_SHARE, each)
        times = row.number("ttft_mean_ms") / 1e3, row.number("tpot_mean_ms") / 1e3
        loops.append(
            ClosedLoop(LoadRun(deployment, workload, f"{path.stem}:{row.line:04}", *times), longest, "")
        )
    return loops, unusable


def _split(row: Row, pool: str) -> tuple[int, int]:
    """Where a row gives both, its tp counts all the GPUs of its data-parallel ranks."""
    tp, dp = (int(row.number(f"{pool}_{name}_size")) for name in ("tp", "attention_dp"))
    return max(tp // dp, 1), dp
