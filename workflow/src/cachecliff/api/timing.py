"""`predict_ttft`."""

from dataclasses import dataclass
from typing import Any

from cachecliff import settings
from cachecliff.calibration.ranges import Interval
from cachecliff.closed_form.request import RequestTimes, first_token
from cachecliff.hardware.specs import Tier, tier_fields
from cachecliff.report.sizing.timing import Validation, validation_of
from cachecliff.serving.accuracy import server_ends, untested_of
from cachecliff.simulator.spec import Machine

__all__ = ["FirstToken", "predict_ttft"]


@dataclass(frozen=True)
class FirstToken(RequestTimes):
    """One request on an idle server."""

    range: dict[str, Interval]
    """Of `ttft_s` and `decode_step_s`."""
    untested: tuple[str, ...]
    validation: Validation


def predict_ttft(
    model: str,
    gpu: str,
    prompt_tokens: int | str,
    *,
    cached_tokens: int | str = 0,
    tier: str | None = None,
    **keys: Any,
) -> FirstToken:
    """Predict one request whose first `cached_tokens` are in `tier`. See `cachecliff ttft --help`."""
    settings.refuse_unknown(keys, Machine)
    server = settings.build(Machine, {"model": model, "gpu": gpu, **keys}).server()
    prompt, cached = settings.count(prompt_tokens), settings.count(cached_tokens)
    times = first_token(server, prompt, cached, tier)
    tiers = (
        [Tier.parse({"capacity": 0} | tier_fields(tier), "--tier")] if tier and times.tier != "hbm" else []
    )
    each = [times, *(first_token(end, prompt, cached, tier) for end in server_ends(server, prompt, tiers))]
    ranges = {
        key: Interval.around([getattr(one, key) for one in each]) for key in ("ttft_s", "decode_step_s")
    }
    untested = untested_of(server, prompt, tiers)
    return FirstToken(
        **vars(times), range=ranges, untested=untested, validation=validation_of(server, prompt, untested)
    )
