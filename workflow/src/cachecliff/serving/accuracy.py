"""How far real servers have been from the model, and what no measurement covers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
SERVED_GPUS = ("h100", "h200", "b200", "b300", "gb200", "gb300")
LONGEST_MEASURED_TOKENS = 36_864
"""Of a prompt in any published run under load."""
SMALLEST_MEASURED_PARAMS = 6e9

# The range's ends, in multiples of the mean errors on runs that the fit left out. docs/step-time.md has how many
# such runs they hold.
DECODE_WIDTH, PREFILL_WIDTH, FRONT_END_WIDTH = 1.6, 0.85, 7.0
LEAST_ERRORS, MOST_ERRORS = (0.12, 0.045), (0.35, 0.2)
SLOW_MEMORY = Variation(cache=0.96, reserve=1.65, transfer=1.6)
UNTESTED_WIDENING = 1.6
OWN_RUNS_WORTH = 3
"""A calibration's own error outweighs the shipped one once it rests on more runs than this."""


def _engine(server: Server) -> str:
    return "sglang" if server.engine == "sglang" else "vllm"


def _shipped_error(server: Server, family: str, left_out: str) -> LoadError | None:
    generation = server.gpu.generation if server.gpu.generation in GENERATION_GPUS else "hopper"
    key = (_engine(server), generation, family, left_out)
    errors = shipped_calibration().load_errors
    return next((e for e in errors if (e.engine, e.generation, e.family, e.left_out) == key), None)


def _own_runs(server: Server, prompt_tokens: float) -> LoadError | None:
    """The error of a user's calibration, if it was tested under load on such a server and such prompts."""
    fitted = server.fitted(prompt_tokens)
    return fitted.load_errors[0] if fitted.kernel_curves and fitted.scopes and fitted.load_errors else None


def errors_of(server: Server, prompt_tokens: float) -> tuple[float, float]:
    """Of mean TTFT and TPOT on the nearest runs that a fit left out, with their model if this one is new."""
    bearing = [_shipped_error(server, family, "set-up") for family in ("", server.family)]
    if (models := _shipped_error(server, "", "model")) and server.model.name not in models.names:
        bearing.append(models)
    if server.dp > 1:
        bearing.append(_shipped_error(server, "data-parallel", "set-up"))
    known = [(one.ttft, one.tpot) for one in bearing if one] or [MOST_ERRORS]
    ttft, tpot = (
        min(max(least, *each), most)
        for least, most, *each in zip(LEAST_ERRORS, MOST_ERRORS, *known, strict=True)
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
    return [f"a {tier.kind} tier" for tier in tiers if tier.kind != "ddr"]


def untested_of(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[str, ...]:
    """As phrases that can follow "No measurement covers"."""
    return tuple(dict.fromkeys(_untested_steps(server, prompt_tokens) + _untested_tiers(tiers)))


def slow_end(
    server: Server | None, prompt_tokens: float, tiers: Sequence[Tier] = (), untested: bool = False
) -> Variation:
    """The fast end is its inverse. `untested` says that no measurement covers something else about the steps."""
    ttft, tpot = errors_of(server, prompt_tokens) if server else LEAST_ERRORS
    wider = UNTESTED_WIDENING if untested or not server or _untested_steps(server, prompt_tokens) else 1
    return replace(
        SLOW_MEMORY,
        decode=1 + wider * DECODE_WIDTH * tpot,
        prefill=1 + wider * PREFILL_WIDTH * ttft,
        front_end=1 + FRONT_END_WIDTH * ttft,
        transfer=SLOW_MEMORY.transfer ** (UNTESTED_WIDENING if _untested_tiers(tiers) else 1),
    )


def server_ends(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[Server, Server]:
    """The slow and the fast end of the range, for answers that need no simulation."""
    slow = slow_end(server, prompt_tokens, tiers)
    return replace(server, variation=slow), replace(server, variation=slow.inverse)


@dataclass(frozen=True)
class ExpectedError:
    ttft: float
    tpot: float
    basis: str
    points: int


def error_of(server: Server) -> ExpectedError:
    return ExpectedError(*errors_of(server, 1000), "the nearest runs that the fit left out", 0)
