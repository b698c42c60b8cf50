"""The scenario file: a model on its GPUs, a memory hierarchy, a workload and a target."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cachecliff.documents import read_yaml
from cachecliff.hardware.specs import Gpu, Tier, find_gpu, tier_fields
from cachecliff.models.dtypes import dtype_named, kv_dtype_named
from cachecliff.sections import Bytes, Count, Rate, Seconds, Section, Share, parsed_by
from cachecliff.serving.server import MAX_TOKENS, Server, build_server
from cachecliff.serving.storage import engine_named

MAX_CONCURRENCY = 100_000_000
MAX_REPLICAS = 256
MAX_TIERS = 8

_LOWER = BeforeValidator(lambda value: str(value).strip().lower().replace("_", "-"))
Bound = Annotated[Literal["random", "oracle"], _LOWER]
Routing = Annotated[Literal["round-robin", "prefix-affinity"], _LOWER]


class _Population(Section):
    tokens: Count = Field(gt=0)
    reuse: Share
    """The share of requests whose prefix an earlier request brought."""
    working_set_bytes: Bytes | None = Field(None, alias="working_set", gt=0)
    """Replaces the computed working set."""


class SystemPrompt(_Population):
    """The prefix that sessions share. Its working set is request rate × window × its KV."""

    window_s: Seconds | None = Field(None, alias="window", gt=0)


class Session(_Population):
    """A conversation's history, after the system prompt. Its working set is concurrency × the KV of both."""

    concurrency: Count | None = Field(None, gt=0, le=MAX_CONCURRENCY)
    """Live conversations. In a closed load it is the batch unless given."""


class Workload(Section):
    """What one replica is asked to do. The load is a closed `batch` or an `arrival_rate`."""

    prompt_tokens: Count = Field(gt=0, le=MAX_TOKENS)
    output_tokens: Count = Field(le=MAX_TOKENS)
    batch: Count | None = Field(None, gt=0, le=MAX_CONCURRENCY)
    requests_per_s: Rate | None = Field(None, alias="arrival_rate")
    system_prompt: SystemPrompt | None = None
    session: Session | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        system, session = self.system_prompt, self.session
        if (self.batch is None) == (self.requests_per_s is None):
            raise ValueError("give either `batch` or `arrival_rate`.")
        if (prefix := sum(part.tokens for part in (system, session) if part)) > self.prompt_tokens:
            raise ValueError(
                f"the system prompt and session come to {prefix:,} tokens, more than prompt_tokens."
            )
        if system and not system.working_set_bytes and not (system.window_s and self.requests_per_s):
            raise ValueError("system_prompt needs a `working_set`, or a `window` and an arrival_rate.")
        if session and not (session.concurrency or self.batch):
            raise ValueError("with an arrival_rate, session needs a `concurrency`: the live conversations.")
        return self


class TargetKeys(Section):
    """Every one given must be met. With none, the target is 95% of the reuse that an unlimited tier gives."""

    reuse: Share | None = None
    """Cached tokens as a share of prompt tokens."""
    ttft_s: Seconds | None = Field(None, alias="ttft", gt=0)
    ttft_p99_s: Seconds | None = Field(None, alias="ttft_p99", gt=0)
    """Only for a log."""


def _preset_or_figures(gpu: object) -> object:
    return {"like": str(gpu)} if isinstance(gpu, str | int) else gpu


def _tiers_as_typed(tiers: object) -> object:
    """A tier may be written as its flag is: `ddr=1TB`."""
    tiers = [tiers] if isinstance(tiers, str) else tiers
    if not isinstance(tiers, list | tuple):
        return tiers
    return [tier_fields(tier) if isinstance(tier, str) else tier for tier in tiers]


def _version(value: object) -> object:
    if str(value) != "1":
        raise ValueError(f"this release reads version 1, not {value!r}. Upgrade cachecliff.")
    return 1


class Scenario(Section):
    """Capacities and the workload are per replica. A log takes the place of `workload`."""

    format: Literal["cachecliff.scenario"] = "cachecliff.scenario"
    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    name: str | None = Field(None, coerce_numbers_to_str=True)
    model: Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]
    """A preset, or the path of a Hugging Face config.json."""
    gpu: Annotated[Gpu, BeforeValidator(_preset_or_figures)]
    tp: Count = Field(1, gt=0)
    dp: Count = Field(1, gt=0)
    """Data-parallel ranks of `tp` GPUs each, which share the experts."""
    engine: Annotated[str, parsed_by(engine_named)] = "vllm"
    dtype: Annotated[str, parsed_by(dtype_named)] | None = None
    kv_dtype: Annotated[str, parsed_by(kv_dtype_named)] | None = None
    """Left out, each type is the checkpoint's."""
    calibration: Path | None = None
    gpu_memory_share: Share = Field(0.9, gt=0)
    """The HBM that the engine may use for weights and KV."""
    gpu_cache_bytes: Bytes | None = Field(None, alias="gpu_cache")
    """The HBM that holds cached prefixes. Left out, it is what the running requests leave."""
    tiers: Annotated[tuple[Tier, ...], parsed_by(_tiers_as_typed)] = Field((), max_length=MAX_TIERS)
    """Below HBM, fastest first."""
    placement: Annotated[Literal["copy", "add"], _LOWER] = "copy"
    workload: Workload | None = None
    bound: Bound = "random"
    """The bound that the headline figures of a workload take."""
    target: TargetKeys = Field(default_factory=lambda: TargetKeys.model_validate({}))
    ttl_s: Seconds | None = Field(None, alias="ttl", gt=0)
    """For a log: a block expires when unused for this long."""
    replicas: Count = Field(1, gt=0, le=MAX_REPLICAS)
    routing: Routing = "prefix-affinity"

    def server(self) -> Server:
        names = (self.model, self.gpu, self.tp, self.dtype, self.kv_dtype, self.calibration)
        return build_server(*names, engine=self.engine, dp=self.dp)


def load_scenario(path: Path | str | None = None, **overrides: Any) -> Scenario:
    """Read a scenario file, if one is given. Keywords are keys as a file writes them, and replace its own."""
    fields: dict[str, Any] = {}
    folder = Path(path or "").parent
    if path is not None:
        fields = {"name": Path(path).stem} | read_yaml(Path(path))
        # A file's paths start at its own folder.
        for key in ("model", "gpu", "calibration"):
            if isinstance(name := fields.get(key), str) and (folder / name).exists():
                fields[key] = str(folder / name)
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
        fields[key] = {**fields[key], **value} if both else value
    if isinstance(gpu := fields.get("gpu"), str) and gpu.lower().endswith((".yaml", ".yml")):
        fields["gpu"] = find_gpu(gpu)
    return Scenario.parse(fields, str(path or ""), overrides)
