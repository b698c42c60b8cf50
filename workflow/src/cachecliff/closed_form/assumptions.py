"""What the closed form is told: an assumed workload, and the memory that serves it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cachecliff.hardware.specs import Tier, tier_fields
from cachecliff.sections import Bytes, Count, Rate, Seconds, Section, Share, parsed_by
from cachecliff.serving.server import MAX_TOKENS

MAX_CONCURRENCY = 100_000_000

_LOWER = BeforeValidator(lambda value: str(value).strip().lower().replace("_", "-"))
Bound = Annotated[Literal["random", "oracle"], _LOWER]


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


class AssumedWorkload(Section):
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


def _tiers_as_typed(tiers: object) -> object:
    """A tier may be written as its flag is: `ddr=1TB`."""
    tiers = [tiers] if isinstance(tiers, str) else tiers
    if not isinstance(tiers, list | tuple):
        return tiers
    return [tier_fields(tier) if isinstance(tier, str) else tier for tier in tiers]


class Assumptions(Section):
    """Capacities and the workload are per replica."""

    gpu_memory_share: Share = Field(0.9, gt=0)
    """The HBM for weights and KV. Unless it is given, a simulation has the engine's own."""
    gpu_cache_bytes: Bytes | None = Field(None, alias="gpu_cache")
    """The HBM that holds cached prefixes. Left out, it is what the running requests leave."""
    tiers: Annotated[tuple[Tier, ...], parsed_by(_tiers_as_typed)] = ()
    """Below HBM, fastest first."""
    placement: Annotated[Literal["copy", "add"], _LOWER] = "copy"
    workload: AssumedWorkload | None = None
    bound: Bound = "random"
    """The bound that the headline figures of a workload take."""
