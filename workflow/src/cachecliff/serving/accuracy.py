"""How far real servers have been from the model, and what no measurement covers."""

from collections.abc import Sequence
from dataclasses import replace

from cachecliff.hardware.calibration import LENGTH_REACH, LoadError, shipped_calibration
from cachecliff.hardware.kernels import has_table
from cachecliff.hardware.specs import Tier
from cachecliff.serving.engines import TITLES
from cachecliff.serving.server import Server
from cachecliff.serving.variation import Variation

GENERATION_GPUS = {"hopper": "H100 and H200", "blackwell": "B200 and B300"}
FAMILIES = {
    "dense": "dense models",
    "moe": "mixtures of experts",
    "mla": "latent-attention models",
    "hybrid": "hybrid models",
    "sparse": "sparse-attention models",
}
_UNTESTED_TIERS = {"storage": "your disk or storage tier", "cxl": "a CXL tier", "lpddr": "an LPDDR tier"}
"""One NVMe array under SGLang set the rate of storage, and so cannot test it."""
SERVED_GPUS = ("h100", "h200", "b200", "b300", "gb200", "gb300")
LONGEST_MEASURED_TOKENS = 36_864
"""Of a prompt in any published run under load."""
SMALLEST_MEASURED_PARAMS = 6e9

# The range's ends, in multiples of the mean errors on runs that the fit left out. docs/step-time.md has how many
# such runs they hold.
DECODE_WIDTH, PREFILL_WIDTH, FRONT_END_WIDTH = 1.8, 1.0, 12.0
LEAST_ERRORS, MOST_ERRORS = (0.13, 0.05), (0.6, 0.2)
MOST_PREFILL_ERROR = 0.22
"""Real prefill is nearer than this. A larger error in TTFT is of delays before and after it."""
NEW_MODEL_WIDENING = 1.25
"""Errors are about this much larger with a whole model left out than with a set-up."""
SLOW_MEMORY = Variation(cache=0.96, reserve=1.65, transfer=1.6, tier_step=4.0)
UNTESTED_WIDENING = 1.6
OWN_RUNS_WORTH = 3
"""A calibration's own error outweighs the shipped one once it rests on more runs than this."""


def _engine(server: Server) -> str:
    return "sglang" if server.engine == "sglang" else "vllm"


def _nearest_error(server: Server, family: str) -> LoadError | None:
    """With set-ups left out: on the server's generation and engine, or else on the nearest that has the family."""
    own = [
        one for one in shipped_calibration().load_errors if (one.family, one.left_out) == (family, "set-up")
    ]
    generation = "blackwell" if server.gpu.generation == "blackwell" else "hopper"
    return max(
        own, key=lambda one: (one.engine == _engine(server), one.generation == generation), default=None
    )


def _own_runs(server: Server, prompt_tokens: float) -> LoadError | None:
    """The error of a user's calibration, if it was tested under load on such a server and such prompts."""
    fitted = server.fitted(prompt_tokens)
    return fitted.load_errors[0] if fitted.kernel_curves and fitted.scopes and fitted.load_errors else None


def errors_of(server: Server, prompt_tokens: float, split: bool = False) -> tuple[float, float]:
    """Of mean TTFT and TPOT, on the nearest runs that a fit left out."""
    families = [server.family, *["split"] * split, *["data-parallel"] * (server.dp > 1)]
    known = [(one.ttft, one.tpot) for family in families if (one := _nearest_error(server, family))]
    seen = any(server.model.name in one.names for one in shipped_calibration().load_errors)
    ttft, tpot = (
        min(max(each) * (1 if seen else NEW_MODEL_WIDENING), most)
        for most, *each in zip(MOST_ERRORS, LEAST_ERRORS, *known, strict=True)
    )
    if own := _own_runs(server, prompt_tokens):
        share = own.points / (own.points + OWN_RUNS_WORTH)
        return share * own.ttft + (1 - share) * ttft, share * own.tpot + (1 - share) * tpot
    return ttft, tpot


def _untested_steps(server: Server, prompt_tokens: float) -> list[str]:
    if _own_runs(server, prompt_tokens):
        return []
    gpu, engine = server.gpu.name, _engine(server)
    measured = {one.family for one in shipped_calibration().load_errors if one.engine == engine}
    found = {
        f"the {gpu} under load" if has_table(server.gpu) else f"the {gpu}": gpu not in SERVED_GPUS,
        f"{FAMILIES[server.family]} under {TITLES[engine]}": server.family not in measured,
        "models under 6B": server.model.params < SMALLEST_MEASURED_PARAMS,
        f"prompts of {prompt_tokens:,.0f} tokens": prompt_tokens > LENGTH_REACH * LONGEST_MEASURED_TOKENS,
        "a calibration that does not say which servers it timed": not server.fitted().kernel_curves,
    }
    return [phrase for phrase, holds in found.items() if holds]


def _untested_tiers(tiers: Sequence[Tier]) -> list[str]:
    return [_UNTESTED_TIERS[tier.kind] for tier in tiers if tier.kind in _UNTESTED_TIERS]


def untested_of(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[str, ...]:
    """As phrases that can follow "No measurement covers"."""
    return tuple(dict.fromkeys(_untested_steps(server, prompt_tokens) + _untested_tiers(tiers)))


def slow_end(
    server: Server | None,
    prompt_tokens: float,
    tiers: Sequence[Tier] = (),
    untested: bool = False,
    split: bool = False,
) -> Variation:
    """The fast end is its inverse. `untested` says that no measurement covers something else about the steps."""
    ttft, tpot = errors_of(server, prompt_tokens, split) if server else LEAST_ERRORS
    wider = UNTESTED_WIDENING if untested or not server or _untested_steps(server, prompt_tokens) else 1
    return replace(
        SLOW_MEMORY,
        decode=1 + wider * DECODE_WIDTH * tpot,
        prefill=1 + wider * PREFILL_WIDTH * min(ttft, MOST_PREFILL_ERROR),
        front_end=1 + (FRONT_END_WIDTH * ttft) ** 1.5,
        transfer=SLOW_MEMORY.transfer ** (UNTESTED_WIDENING if _untested_tiers(tiers) else 1),
    )


def server_ends(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[Server, Server]:
    """The slow and the fast end of the range, for answers that need no simulation."""
    slow = slow_end(server, prompt_tokens, tiers)
    return replace(server, variation=slow), replace(server, variation=slow.inverse)
