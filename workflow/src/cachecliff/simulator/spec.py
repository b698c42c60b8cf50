"""The one description of what is simulated: the servers, and the load that they are given.

Each field that is a `setting` is also a flag, a keyword, and a key of a scenario or a study.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cachecliff import settings
from cachecliff.errors import InputError
from cachecliff.hardware.specs import Gpu, Tier, tier_fields
from cachecliff.models.dtypes import dtype_named, kv_dtype_named
from cachecliff.serving.engines import Limits, Role, start
from cachecliff.serving.server import MAX_GPUS, Server, build_server
from cachecliff.serving.speculation import Speculation, speculation_of
from cachecliff.serving.step_time import StepTime, read_step_time, step_time_of
from cachecliff.serving.storage import VLLM_BLOCK_TOKENS, engine_named
from cachecliff.settings import Keys, bandwidth, count, number, seconds, setting, switch, word
from cachecliff.simulator.kernel.routers import ROUTERS
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.units import share

ROUTINGS = tuple(ROUTERS)
MAX_TIERS = 8
MAX_CLIENTS = 10_000_000
_GPUS, _CLIENTS, _POSITIVE = (1, MAX_GPUS), (1, MAX_CLIENTS), (1e-9, math.inf)


def _gpu(gpu: Any) -> str | Gpu:
    return gpu if isinstance(gpu, Gpu) else Gpu.parse(gpu, "") if isinstance(gpu, dict) else str(gpu)


def _context(tokens: Any) -> int | None:
    """vLLM's -1 fits the context to the cache, as leaving it out does here."""
    return None if str(tokens).strip().lower() in ("-1", "auto") else count(tokens)


def _tiers(tiers: Any) -> tuple[Tier, ...]:
    return tuple(
        Tier.parse(tier_fields(one), f"--tier {one}") if isinstance(one, str) else Tier.parse(one, "")
        for one in tiers
    )


@dataclass(frozen=True)
class Machine:
    """The names from which a `Server` is built."""

    model: str | None = setting(
        None, str, "A preset such as llama-3.1-8b, or a Hugging Face config.", metavar="NAME|config.json"
    )
    gpu: str | Gpu | None = setting(
        None, _gpu, "A preset such as a100, h100 or l40s, or a YAML file of figures."
    )
    tp: int = setting(1, count, "GPUs that share the model.", within=_GPUS)
    dp: int = setting(
        1,
        count,
        "Data-parallel ranks of --tp GPUs each, with the experts spread over all of them.",
        within=_GPUS,
    )
    dtype: str | None = setting(
        None,
        dtype_named,
        "The weights' type: bf16, fp16, fp8, int8, nvfp4, mxfp4 or int4. [default: the checkpoint's]",
        metavar="TYPE",
    )
    kv_dtype: str | None = setting(
        None,
        kv_dtype_named,
        "The KV cache's type. [default: the checkpoint's, or bf16]",
        metavar="bf16|fp16|fp8",
    )
    engine: str = setting("vllm", engine_named, "Whose rules to follow.", metavar="vllm|sglang|ideal")
    moe_backend: str = setting(
        "auto", word, "vLLM's kernel for quantised experts.", choices=("auto", "marlin")
    )
    max_cudagraph_capture_size: int | None = setting(
        None,
        count,
        "The most tokens in a step that vLLM replays as a CUDA graph. [default: its own]",
        within=(1, 10**7),
    )
    calibration: Path | None = setting(None, Path, "Your own constants, from `cachecliff calibrate`.")

    def __post_init__(self) -> None:
        settings.check(self)

    def server(self) -> Server:
        if self.model is None or self.gpu is None:
            missing = (f"--{name}" for name in ("model", "gpu") if getattr(self, name) is None)
            raise InputError(f"give {' and '.join(missing)} as well.")
        return build_server(**vars(self))


@dataclass(frozen=True)
class PrefillMachine:
    """How the servers of a prefill pool differ from those that decode."""

    prefill_gpu: str | Gpu | None = setting(None, _gpu, "The prefill pool's GPU. [default: --gpu]")
    prefill_tp: int | None = setting(None, count, "The prefill pool's --tp. [default: --tp]", within=_GPUS)
    prefill_dp: int | None = setting(None, count, "The prefill pool's --dp. [default: --dp]", within=_GPUS)

    def __post_init__(self) -> None:
        settings.check(self)


@dataclass(frozen=True)
class Pool:
    """Replicas of one server, with every default settled. The limits are each scheduler's."""

    role: Role
    server: Server | None
    step_time: StepTime
    replicas: int
    limits: Limits
    speculation: Speculation | None = None

    @property
    def gpu_memory_share(self) -> float:
        return self.limits.memory_share

    @property
    def max_num_batched_tokens(self) -> int:
        return self.limits.step_tokens

    @property
    def max_num_seqs(self) -> int:
        return self.limits.sequences

    @property
    def ranks(self) -> int:
        """The schedulers of one replica."""
        return self.server.dp if self.server else 1

    @property
    def gpus(self) -> int:
        return self.replicas * self.server.gpus if self.server else 0


@dataclass(frozen=True)
class Deployment:
    """A fleet as its owner describes it. It needs a `server`, a `step_time`, or both."""

    server: Server | None = None
    step_time: StepTime | None = setting(
        None,
        lambda path: read_step_time(Path(path)),
        "Your own step times, in place of the model's.",
        metavar="FILE",
    )
    engine: str = "vllm"
    """With a server, it is the server's."""
    replicas: int = setting(1, count, "Copies of the server.", within=(1, 1024))
    routing: str = setting("kv-aware", word, "The router. kv-aware is Dynamo's.", choices=ROUTINGS)
    tiers: tuple[Tier, ...] = setting(
        (),
        _tiers,
        "A tier below HBM, fastest first: ddr=512GB for each replica, or nvme=16TB,shared,bandwidth=50GB/s for all "
        "of them. Repeat as needed.",
        flag="--tier",
        metavar="KIND=SIZE",
        repeated=True,
    )
    placement: str = setting(
        "copy", word, "Whether a tier also holds what those above it hold.", choices=("copy", "add")
    )
    ttl_s: float | None = setting(
        None, seconds, "Expire idle blocks, such as 5min.", key="ttl", within=_POSITIVE
    )
    gpu_blocks: int | None = setting(
        None,
        count,
        "A replica's KV blocks, with the null block. [default: what the weights leave]",
        within=(2, 10**9),
    )
    block_tokens: int | None = setting(
        None,
        count,
        "Tokens in the engine's block. [default: its own, or the log's if larger]",
        key="block_size",
        within=(1, 10**6),
    )
    gpu_memory_share: float | None = setting(
        None, share, "The HBM that the engine takes. [default: the engine's]", within=(0.01, 1)
    )
    max_num_batched_tokens: int | None = setting(
        None, count, "Tokens in a step. [default: the engine's, for the GPU]", within=(1, 10**7)
    )
    max_num_seqs: int | None = setting(
        None, count, "Running requests. [default: the engine's, for the GPU]", within=(1, 10**6)
    )
    max_model_len: int | None = setting(
        None, _context, "Refuse a longer prompt and reply. [default: the model's context]", within=(2, 10**9)
    )
    scheduling: str = setting(
        "async", word, "Whether a step is scheduled while the last runs.", choices=("async", "sync")
    )
    scheduler_recv_interval: int = setting(
        1, count, "SGLang takes new requests only after this many decode steps.", within=(1, 1000)
    )
    prefix_caching: bool = setting(True, switch, "Whether prompts can hit.")
    prefill_replicas: int = setting(
        0,
        count,
        "Servers that only prefill. The other flags then describe those that decode.",
        within=(0, 1024),
    )
    prefill_server: Server | None = None
    """Left out, the prefill pool has the `server`."""
    kv_link_bytes_per_s: float | None = setting(
        None,
        bandwidth,
        "Each GPU's link to the other pool, such as 400Gbit/s. [default: the GPUs' own]",
        key="kv_link",
    )
    draft_tokens: int = setting(0, count, "Speculate this many tokens ahead.", metavar="K", within=(0, 64))
    tokens_per_step: float | None = setting(
        None,
        number,
        "With --draft-tokens: the mean tokens that a step gives, from 1 to K + 1. [default: as published]",
        metavar="A",
    )
    drafter: str | None = setting(
        None,
        str,
        "What drafts: mtp, eagle, dflash, ngram, a published drafter or a small model. [default: the model's, or mtp]",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        settings.check(self)
        if not (self.server or self.step_time):
            raise InputError("give --model and --gpu, or the step's times with --step-time FILE.")
        if self.server:
            object.__setattr__(self, "engine", self.server.engine)
        if self.scheduler_recv_interval > 1 and self.engine != "sglang":
            raise InputError("--scheduler-recv-interval is SGLang's. Give --engine sglang, or leave it out.")
        if len(self.tiers) > MAX_TIERS:
            raise InputError(f"{len(self.tiers)} tiers are too many. Give at most {MAX_TIERS}.")
        if self.tiers and not self.server:
            raise InputError(
                "a tier needs the bytes of a token and the GPU's host link. Give --model and --gpu as well: "
                "--step-time still sets the times."
            )
        if self.tiers and not self.prefix_caching:
            raise InputError("without prefix caching a tier would hold nothing. Leave out one of the two.")
        if self.kv_link_bytes_per_s and not self.server:
            raise InputError(
                "--kv-link needs the bytes of a token. Give --model and --gpu as well as --step-time."
            )

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """One that does both, or the prefill pool and then the decode pool."""
        if not self.prefill_replicas:
            return (self._pool("both", self.server, self.replicas),)
        prefill = self._pool("prefill", self.prefill_server or self.server, self.prefill_replicas)
        return prefill, self._pool("decode", self.server, self.replicas)

    def _pool(self, role: Role, server: Server | None, replicas: int) -> Pool:
        step_time = self.step_time
        if step_time is None:
            assert server
            step_time = step_time_of(server, self.scheduling, bool(self.tiers), role)
        speculation = speculation_of(server, self.draft_tokens, self.tokens_per_step, self.drafter)
        if speculation and self.step_time:  # Given step times include the drafter's.
            speculation = replace(speculation, one_pass=None)
        limits = start(
            self.engine,
            server,
            role=role,
            memory_share=self.gpu_memory_share,
            step_tokens=self.max_num_batched_tokens,
            sequences=self.max_num_seqs,
            context_tokens=self.max_model_len,
            cache_tokens=self.gpu_blocks and (self.gpu_blocks - 1) * (self.block_tokens or VLLM_BLOCK_TOKENS),
            draft_bytes=speculation.weight_bytes_per_gpu if speculation else None,
            lmcache=self.uses_lmcache,
            caching=self.prefix_caching,
        )
        return Pool(role, server, step_time, replicas, limits, speculation)

    @property
    def ranks(self) -> int:
        """The schedulers of one replica."""
        return self.server.dp if self.server else 1

    def with_servers(self, change: Callable[[Server], Server]) -> "Deployment":
        server, prefill = (one and change(one) for one in (self.server, self.prefill_server))
        same = server is self.server and prefill is self.prefill_server
        return self if same else replace(self, server=server, prefill_server=prefill)

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @property
    def uses_lmcache(self) -> bool:
        """vLLM keeps one tier in a host's memory by itself. Any other needs LMCache."""
        others = (place or tier.shared or tier.kind == "storage" for place, tier in enumerate(self.tiers))
        return self.engine == "vllm" and any(others)

    @property
    def context_tokens(self) -> int:
        """The most that a prompt and its reply may come to, or 0 for no limit."""
        return self.max_model_len or (self.server.model.context_tokens if self.server else 0)


SERVERS = (Machine, Deployment, PrefillMachine)
"""The records whose settings describe a fleet."""


def deployment_of(keys: Keys) -> Deployment:
    """From settings as a user gave them. Keys of other records are passed over."""
    machine, named = settings.build(Machine, keys), settings.given(keys, Machine).keys() - {"engine"}
    prefill = settings.build(PrefillMachine, keys)
    changed = {name.removeprefix("prefill_"): value for name, value in vars(prefill).items() if value}
    deployment = settings.build(
        Deployment,
        keys,
        engine=machine.engine,
        server=machine.server() if named else None,
        prefill_server=Machine(**vars(machine) | changed).server() if changed else None,
    )
    if not deployment.prefill_replicas and (changed or deployment.kv_link_bytes_per_s):
        raise InputError("--prefill-gpu, --prefill-tp, --prefill-dp and --kv-link need --prefill-replicas N.")
    return deployment


def _max_tokens(value: Any) -> int | str:
    if word(value) == "exact":
        return "exact"
    if not 1 <= (tokens := count(value)) <= MAX_TOKENS:
        raise InputError(f"give `exact`, or a count from 1 to {MAX_TOKENS:,}.")
    return tokens


def _window(value: Any) -> float:
    return math.inf if word(value) == "all" else seconds(value)


@dataclass(frozen=True)
class Load:
    """How a log's requests arrive. They keep the log's times unless `concurrency` or `sessions` is given."""

    users: float = setting(
        1.0,
        number,
        "X times as many users: copies of the log that share only common prefixes.",
        within=(1e-3, 1e6),
    )
    rate_scale: float = setting(1.0, number, "Send the same requests X times as fast.", within=(1e-6, 1e6))
    concurrency: int | None = setting(
        None,
        count,
        "Ignore the log's times: N clients each send the next request on a reply.",
        within=_CLIENTS,
    )
    sessions: int | None = setting(
        None,
        count,
        "Keep N conversations going, each with its think times, in a steady state.",
        within=_CLIENTS,
    )
    repeat: int = setting(
        1, count, "With --sessions or --concurrency: count at least N copies of the log.", within=_CLIENTS
    )
    warmup: int | None = setting(
        None,
        count,
        "Start cold, and leave out the first N requests. [default: 0, but --sessions warms up by itself]",
        within=(0, math.inf),
    )
    window_s: float | None = setting(
        None,
        _window,
        "Find the worst window of this length, or judge the log as a whole. [default: 5min or more]",
        key="window",
        metavar="TIME|all",
        within=_POSITIVE,
    )
    requests: int | None = setting(None, count, "Use only the log's first N requests.", within=(1, math.inf))
    ties: str = setting(
        "spread",
        word,
        "Spread requests that a coarse clock gave one time over its tick.",
        choices=("spread", "keep"),
    )
    output_tokens: int | None = setting(
        None, count, "Give every reply N tokens. [default: as logged]", within=(1, MAX_TOKENS)
    )
    max_tokens: int | str | None = setting(
        None,
        _max_tokens,
        "What clients ask for. With exact, each states its true length. [default: as logged, or no limit]",
        metavar="N|exact",
    )

    def __post_init__(self) -> None:
        settings.check(self)
        loads = {
            "--rate-scale": self.rate_scale != 1,
            "--concurrency": self.concurrency,
            "--sessions": self.sessions,
        }
        if len(given := [flag for flag, value in loads.items() if value]) > 1:
            raise InputError(f"{' and '.join(given)} each set the load. Give one of them.")
        if self.repeat > 1 and not self.clients:
            raise InputError("--repeat needs --sessions or --concurrency. For the log's times, use --users.")

    @property
    def clients(self) -> int:
        """Those of a closed load, or 0."""
        clients = self.concurrency or self.sessions
        return max(1, round(clients * self.users)) if clients else 0

    @property
    def steady(self) -> bool:
        """Whether finished conversations are replaced, and the cold start and the drain left out."""
        return self.sessions is not None and self.warmup is None
