"""How vLLM and SGLang start on a GPU: their defaults, the memory left for KV, and what they refuse.

The rules are read from the versions in `VERSIONS`. docs/engines.md lists them, with the error of the cache's size.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from cachecliff.errors import InputError
from cachecliff.units import show_bytes

if TYPE_CHECKING:
    from cachecliff.hardware.specs import Gpu
    from cachecliff.serving.server import Server

Role = Literal["both", "prefill", "decode"]
VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}
TITLES = {"vllm": "vLLM", "sglang": "SGLang", "ideal": "the engine"}
MIB, GIB = 2**20, 2**30
LONGEST_TOKENS = 10**9

# What vLLM measures on each GPU for activations, CUDA graphs and buffers, from the pools of published runs.
RESERVE_SHARE, MOST_RESERVE_BYTES = 0.07, 6.5e9
RESERVE_ERROR = (-0.5, 0.65)
"""Real start-up logs kept this much less or more, as a share of our reserve."""
IDEAL_SHARE = 0.9
VLLM_CONNECTOR_SHARE = 0.92
"""vLLM's default where NIXL reads its cache, which then cannot grow after warm-up. It also leaves LMCache room."""
SGLANG_FREE_SHARE = 0.98
"""SGLang's share is of what is free before the weights load."""
SGLANG_STATE_RATIO = 0.9
"""With recurrent layers, the memory for their states beside that for KV."""
SGLANG_STATES_PER_REQUEST = 5
"""With a prefix cache. Without one a request has a single state."""
SGLANG_STORAGE_PAGE_TOKENS = 64
"""With storage, which keeps a file for each page."""
SGLANG_SPECULATING_REQUESTS = 48
SGLANG_MARGIN_TOKENS = 6
"""A prompt must be this much shorter than the context and the pool."""


@dataclass(frozen=True)
class Limits:
    """One scheduler's settings once its engine has started."""

    memory_share: float
    """vLLM's `--gpu-memory-utilization`, or SGLang's `--mem-fraction-static`."""
    step_tokens: int
    sequences: int
    pool_bytes: float | None = None
    """For KV, over the GPUs of one rank. None without a server, or where the cache's size was given."""
    longest_tokens: int | None = None
    """The longest request that this pool holds."""
    fitted: tuple[str, ...] = ()
    """A sentence for each default that would stop or hobble the engine, with the setting that mends it."""


def _step_defaults(engine: str, gpu: "Gpu | None") -> tuple[int, int]:
    """A step's tokens and sequences. With no GPU named, an H100's. SGLang's tokens are for all its ranks."""
    gib = gpu.memory_bytes / GIB if gpu else 80
    if engine == "sglang":
        return (2048 if gib < 20 else 4096 if gib < 60 else 8192 if gib < 160 else 16_384), 4096
    if gib >= 160:
        return 16_384, 1024
    return (8192, 1024) if gib >= 70 and not (gpu and "a100" in f"{gpu.like} {gpu.name}") else (2048, 256)


def _sglang_share(server: "Server", role: Role, step_tokens: int, sequences: int | None) -> float:
    """SGLang holds back an estimate, in MiB, for activations and for its CUDA graphs."""
    memory, dp = server.gpu.memory_bytes / MIB, server.dp
    small, large = (8, 8) if memory < 20 * 1024 else (128, 160) if memory < 60 * 1024 else (256, 512)
    batch = sequences or (large if server.gpus >= 4 or memory >= 160 * 1024 else small)
    reserve = 512 + 128 * server.gpus + 1.5 * max(2048, batch if role == "decode" else step_tokens * dp)
    if role != "prefill":
        reserve += batch * (2 + (dp > 1) * dp * (4.5 if batch > 300 else 3))
    if role != "decode":
        latent = any(group.latent for group in server.model.attention)
        reserve += 1536 if latent else 8 * (42 + step_tokens // 512)
    share = round(1 - max(reserve, 10 * 1024 * (memory > 60 * 1024)) / memory, 3)
    sees_images = role != "decode" and any(weights.part == "vision" for weights in server.weights)
    return round(share * 0.95, 3) if sees_images else share


def reserve_bytes(gpu: "Gpu") -> float:
    return min(RESERVE_SHARE * gpu.memory_bytes, MOST_RESERVE_BYTES)


def _room_bytes(server: "Server", memory_share: float) -> float:
    """What one GPU may give to weights and KV."""
    memory, reserve = server.gpu.memory_bytes, reserve_bytes(server.gpu)
    if server.engine == "ideal":
        return memory * memory_share
    if server.engine == "sglang":
        if memory * (1 - memory_share) < reserve / 2:
            raise InputError(
                f"with a memory share of {memory_share:g}, SGLang has no memory left for a step's activations. "
                f"Give --gpu-memory-share {int(100 - 50 * reserve / memory) / 100:g} or less, or leave it out."
            )
        return memory * SGLANG_FREE_SHARE * memory_share
    # Whatever the share, the driver's context is taken, and vLLM leaves a margin that grows with its activations.
    margin = GIB / 2 + max((3 if server.gpu.generation.startswith("cdna") else 1) * GIB, 0.3 * reserve)
    return min(memory * memory_share, memory - margin) - reserve


def pool_tokens(server: "Server", pool_bytes: float) -> int:
    """The size of the cache as the engine logs it."""
    return int(pool_bytes // server.storage.hbm_bytes_per_token)


def _longest_tokens(server: "Server", pool_bytes: float, step_tokens: int) -> int:
    storage = server.storage
    if server.engine == "sglang":
        return pool_tokens(server, pool_bytes)
    block = storage.block_tokens

    def needed_bytes(blocks: int) -> float:
        """Window layers also hold the two steps in flight. One block is the null block."""
        tokens = blocks * block
        windows = (
            lane for lane in storage.lanes if lane.kind == "window" and not storage.spare_bytes_per_token
        )
        flying = sum(
            lane.hbm_bytes * min(max(tokens - lane.reach_tokens, 0), 2 * step_tokens) for lane in windows
        )
        return float(storage.running_bytes(tokens)) + flying + block * storage.lanes[0].hbm_bytes

    return block * bisect_right(range(1, LONGEST_TOKENS // block), pool_bytes, key=needed_bytes)


def _check_split(server: "Server") -> None:
    """Weights that share a scale must stay on one GPU. Experts can be spread whole, but a dense layer cannot."""
    precision, title = server.model.precision, TITLES[server.engine]
    if server.engine != "ideal" and server.dtype == precision.dtype and precision.dense_blocks % server.tp:
        splits = [tp for tp in (1, 2, 4, 8, 16, 32) if not precision.dense_blocks % tp]
        raise InputError(
            f"{title} would not start: the {server.dtype} weights of {server.model.name} are scaled in blocks of "
            f"{precision.block}, and its feed-forward layers do not divide into whole blocks over {server.tp} GPUs. "
            f"Use a --tp of {', '.join(map(str, splits))}{', with --dp for more GPUs' * bool(server.model.experts)}."
        )


def _vllm_sequences(
    server: "Server", pool_bytes: float, asked: int | None, usual: int
) -> tuple[int, list[str]]:
    """A model with recurrent layers needs a block for every sequence that a step may have."""
    storage = server.storage
    page = storage.block_tokens * storage.lanes[0].hbm_bytes
    blocks = int(pool_bytes // page)
    # No more than these can run at once, so the lower limit costs nothing and is safe if the cache is smaller.
    most = max(1, int(pool_bytes // (page + storage.lanes[-1].hbm_bytes)))
    reason = (
        f"{server.model.name} has recurrent layers, so vLLM needs a cache block for each of --max-num-seqs"
    )
    if asked and asked > blocks:
        raise InputError(
            f"vLLM would not start: {reason}, and {server.title} has {blocks:,} blocks. "
            f"Give --max-num-seqs {most} or less, or leave it out."
        )
    if asked or usual <= most:
        return asked or usual, []
    return most, [f"{reason}. Start it with --max-num-seqs {most}, the most that its cache can run."]


def _vllm_context(server: "Server", longest_tokens: int, asked: int | None) -> list[str]:
    if longest_tokens >= (context := asked or server.model.context_tokens):
        return []
    reason = f"one request of {context:,} tokens must fit in its cache, which holds about {longest_tokens:,}"
    if asked:
        raise InputError(
            f"vLLM would not start on {server.gpus} × {server.gpu.name}: {reason}. Give --max-model-len "
            f"{longest_tokens} or less, or -1 to fit it, or make room with a higher --tp or --kv-dtype fp8."
        )
    return [f"vLLM would not start with the model's own context: {reason}. Start it with --max-model-len -1."]


def _sglang_states(server: "Server", pool_bytes: float, caching: bool) -> int:
    """The requests whose recurrent states fit."""
    states = int(pool_bytes * SGLANG_STATE_RATIO // server.storage.lanes[-1].hbm_bytes)
    each = SGLANG_STATES_PER_REQUEST if caching else 1
    if states < each:
        raise InputError(
            f"SGLang would not start: {server.title} has no room for the recurrent states of one request. "
            "Use a higher --tp or a larger GPU."
        )
    return states // each


def _default_share(
    server: "Server", role: Role, step_tokens: int, sequences: int | None, weight_bytes: float
) -> tuple[float, list[str]]:
    if server.engine != "sglang":
        return (
            IDEAL_SHARE if server.engine == "ideal" else 1.0 if role == "both" else VLLM_CONNECTOR_SHARE
        ), []
    share, memory = _sglang_share(server, role, step_tokens, sequences), server.gpu.memory_bytes
    raised = round(1 - 1.5 * reserve_bytes(server.gpu) / memory, 2)
    if share >= raised or _room_bytes(server, share) - weight_bytes >= GIB:
        return share, []
    reason = f"SGLang's own memory share here, {max(share, 0):g}, leaves no room for a cache"
    return raised, [f"{reason}. Start it with --mem-fraction-static {raised:g}."]


def start(
    engine: str,
    server: "Server | None",
    *,
    role: Role = "both",
    memory_share: float | None = None,
    step_tokens: int | None = None,
    sequences: int | None = None,
    context_tokens: int | None = None,
    cache_tokens: int | None = None,
    draft_bytes: float | None = None,
    lmcache: bool = False,
    caching: bool = True,
) -> Limits:
    """Fill in the settings that are None, and refuse those with which the engine would not start.

    A default that would stop the engine is fitted, as an operator would fit it, and `fitted` says so.
    `cache_tokens` is a cache whose size the user gave. `draft_bytes` is a drafter's weights on each GPU, and
    None without speculation.
    """
    usual_tokens, usual = _step_defaults(engine, server.gpu if server else None)
    tokens = step_tokens or max(1, usual_tokens // (server.dp if server and engine == "sglang" else 1))
    share, pool_bytes, longest, fitted = memory_share or 1.0, None, None, list[str]()
    if server:
        _check_split(server)
        weights = server.weight_bytes_per_gpu + (draft_bytes or 0)
        if lmcache and not memory_share:
            share = VLLM_CONNECTOR_SHARE
        elif not memory_share:
            share, fitted = _default_share(server, role, tokens, sequences, weights)
    if server and not cache_tokens:
        room = _room_bytes(server, share)
        pool_bytes = server.tp * (room - weights)
        if engine == "sglang" and server.model.recurrent:
            pool_bytes /= 1 + SGLANG_STATE_RATIO
        cache_tokens, longest = pool_tokens(server, pool_bytes), _longest_tokens(server, pool_bytes, tokens)
        if longest <= SGLANG_MARGIN_TOKENS:
            raise InputError(
                f"{server.model.name} does not fit on {server.gpus} × {server.gpu.name}: its weights take "
                f"{show_bytes(weights)} of each GPU at {server.dtype}, and with a memory share of {share:g} "
                f"{TITLES[engine]} has {show_bytes(max(room, 0))} for weights and KV. "
                "Use a higher --tp, a larger GPU or FP8."
            )
        if engine == "vllm":
            fitted += _vllm_context(server, longest, context_tokens)

    if engine == "sglang":
        if cache_tokens and (context := context_tokens or (server and server.model.context_tokens)):
            usual = min(max(512 * cache_tokens // context, 2048), usual)
        if draft_bytes is not None and not sequences:
            fitted.append(
                f"With speculation SGLang runs only {SGLANG_SPECULATING_REQUESTS} requests on a replica by default. "
                "Give --max-num-seqs for more."
            )
            usual = SGLANG_SPECULATING_REQUESTS // (server.dp if server else 1)
        sequences = max(1, min(sequences or usual, (cache_tokens or LONGEST_TOKENS) // 2))
        if server and server.model.recurrent and pool_bytes:
            sequences = min(sequences, _sglang_states(server, pool_bytes, caching))
    elif engine == "vllm" and server and sequences and sequences > tokens:
        raise InputError(
            f"vLLM would not start: a step of {tokens:,} tokens cannot serve {sequences:,} sequences. "
            "Raise --max-num-batched-tokens, or lower --max-num-seqs."
        )
    elif engine == "vllm" and server and server.model.recurrent and pool_bytes:
        sequences, notes = _vllm_sequences(server, pool_bytes, sequences, min(usual, tokens))
        fitted += notes
    return Limits(share, tokens, sequences or min(usual, tokens), pool_bytes, longest, tuple(fitted))
