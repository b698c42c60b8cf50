"""`predict_ttft`."""

from dataclasses import dataclass
from typing import Any

from cachecliff import settings
from cachecliff.calibration.ranges import Interval
from cachecliff.closed_form.request import Prompt, RequestTimes, first_token
from cachecliff.hardware.specs import Tier, tier_fields
from cachecliff.report.servers import storage_warnings
from cachecliff.report.sizing.timing import Validation, validation_of
from cachecliff.serving.accuracy import server_ends, untested_of
from cachecliff.simulator.spec import Machine
from cachecliff.wording import that_hold

__all__ = ["FirstToken", "predict_ttft"]


@dataclass(frozen=True)
class FirstToken(RequestTimes):
    """One request on an idle server."""

    range: dict[str, Interval]
    """Of `ttft_s` and `decode_step_s`."""
    untested: tuple[str, ...]
    validation: Validation


def predict_ttft(model: str, gpu: str, prompt_tokens: int | str, **keys: Any) -> FirstToken:
    """Predict one request. The keywords are the flags of `cachecliff ttft`, such as `cached_tokens` and `tier`."""
    settings.refuse_unknown(keys, Machine, Prompt)
    keys |= {"model": model, "gpu": gpu, "prompt_tokens": prompt_tokens}
    server, asked = settings.build(Machine, keys).server(), settings.build(Prompt, keys)
    times, prompt, tiers = first_token(server, asked), asked.prompt_tokens, []
    if asked.tier and times.tier != "hbm":
        tiers.append(Tier.parse({"capacity": 0} | tier_fields(asked.tier), "--tier"))
    each = [times, *(first_token(end, asked) for end in server_ends(server, prompt, tiers))]
    ranges = {
        key: Interval.around([getattr(one, key) for one in each]) for key in ("ttft_s", "decode_step_s")
    }
    untested = untested_of(server, prompt, tiers)
    validation = validation_of(server, prompt, untested, that_hold(storage_warnings(server, tiers)))
    return FirstToken(**vars(times), range=ranges, untested=untested, validation=validation)
