"""What a buyer asks: the keys of `cachecliff.plan`, of the command's flags, and of a plan in a study's config."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from cachecliff import units
from cachecliff.errors import InputError
from cachecliff.planning.fleet.offers import gpu_offer, tier_offer
from cachecliff.sections import Count, Seconds, Section, Share, parsed_by

ROUTINGS = ("kv-aware", "prefix-affinity", "least-load", "round-robin")


def listed(value: Any) -> Any:
    """One value stands for a list of one, and `{"h100": "2.5/h"}` for `["h100=2.5/h"]`."""
    if isinstance(value, dict):
        return [f"{name}={price}" for name, price in value.items()]
    return [value] if isinstance(value, str | int) else value


_LISTED = BeforeValidator(listed)


class Question(Section):
    model: str = Field(description="A preset, or the path of a Hugging Face config.json.")
    gpus: Annotated[tuple[str, ...], _LISTED] = Field(
        min_length=1, max_length=16, description="Each GPU on offer with its price, like h100=2.50/h."
    )
    tiers: Annotated[tuple[str, ...], _LISTED] = Field(
        (), max_length=3, description="Each tier on offer, fastest first, like ddr=1TB,price=4/GB."
    )
    target_p99: Seconds = Field(gt=0, description="The 99th percentile of the TTFT.")
    target_tpot: Seconds | None = Field(None, gt=0, description="The mean time for each output token.")
    margin: Share | None = Field(
        None, description="Added to each prediction. The default is the model's error."
    )
    amortise: Annotated[float, parsed_by(units.long_duration_s)] = Field(
        3 * 365 * 86400.0, description="The time over which a purchase is spread. The default is three years."
    )
    tp: Annotated[tuple[Count, ...], _LISTED] = Field((), description="Try only these tensor-parallel sizes.")
    dp: Annotated[tuple[Count, ...], _LISTED] = Field((), description="Try only these data-parallel sizes.")
    routing: Annotated[tuple[str, ...], _LISTED] = Field(
        ROUTINGS, min_length=1, description="The routers to try."
    )
    max_gpus: Count = Field(256, gt=0, le=1024, description="The largest fleet to try.")
    dtype: str | None = None
    kv_dtype: str | None = None
    engine: str = "vllm"
    calibration: Path | None = None
    rate_scale: float | None = Field(None, description="Multiplies the log's rate.")
    concurrency: Count | None = Field(None, description="Clients that each wait for their reply.")
    sessions: Count | None = Field(
        None, description="Conversations that run at once, with their think times."
    )
    repeat: Count = Field(1, description="Copies of the log, for a closed load.")
    ties: str = "spread"
    output_tokens: Count | None = Field(None, description="For a log without output lengths.")

    @model_validator(mode="after")
    def _offers_can_be_read(self) -> Self:
        """Before a long log is."""
        try:
            gpus = [gpu_offer(text, self.amortise).name for text in self.gpus]
            kinds = [tier_offer(text, self.amortise).tier.kind for text in self.tiers]
        except InputError as error:
            raise ValueError(str(error)) from None
        for flag, names in (("--gpu", gpus), ("--tier", kinds)):
            if twice := {name for name in names if names.count(name) > 1}:
                raise ValueError(f"{flag} names {min(twice)} twice. Give each once.")
        return self
