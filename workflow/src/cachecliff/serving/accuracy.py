"""Which of the measured errors applies to a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cachecliff.hardware.calibration import LoadError, shipped_calibration
from cachecliff.hardware.specs import Tier
from cachecliff.serving.server import Server
from cachecliff.serving.variation import Variation

GENERATION_GPUS = {"hopper": "H100 and H200", "blackwell": "B200 and B300"}
_FAMILIES = {
    "dense": "dense models",
    "moe": "mixtures of experts",
    "mla": "latent-attention models",
    "hybrid": "hybrid models",
    "sparse": "sparse-attention models",
    "data-parallel": "data-parallel attention",
}
_LEFT_OUT = {
    "run": "each left out of the fit",
    "set-up": "each with its set-up left out of the fit",
    "model": "each with its model left out of the fit",
    "gpu": "each with its GPU left out of the fit",
    "generation": "predicted with the constants of another generation of GPUs, as this GPU is",
}


@dataclass(frozen=True)
class ExpectedError:
    """Means of |predicted ÷ measured − 1| for mean TTFT and TPOT, over `points` runs that the fit left out."""

    ttft: float
    tpot: float
    basis: str
    points: int


def family_of(server: Server) -> str:
    model = server.model
    traits = {
        "data-parallel": server.dp > 1,
        "hybrid": model.recurrent,
        "sparse": any(group.kind in ("sparse", "compressed") for group in model.attention),
        "mla": any(group.latent for group in model.attention),
        "moe": model.experts,
    }
    return next((family for family, holds in traits.items() if holds), "dense")


def _applies(error: LoadError, server: Server, errors: tuple[LoadError, ...]) -> bool:
    family, generation = family_of(server), server.gpu.generation
    if error.left_out == "generation":
        return generation not in GENERATION_GPUS and not error.family
    # A GPU of no measured generation has Hopper's constants, so Hopper's errors are the least to expect.
    if error.family != family or error.generation not in (
        generation if generation in GENERATION_GPUS else "hopper",
        "",
    ):
        return False
    if error.engine != "vllm":
        return server.engine == error.engine or not any(
            (e.engine, e.family) == ("vllm", family) for e in errors
        )
    own = {"model": server.model.name, "gpu": server.gpu.name}.get(error.left_out)
    return own not in error.names


def error_of(server: Server) -> ExpectedError:
    """The largest of the errors that bear on this model, GPU and engine.

    A calibration of the user's own has an error only if it was fitted to several runs under load. Otherwise the
    shipped constants' stands in.
    """
    shipped = shipped_calibration()
    if server.calibration != shipped and server.calibration.load_errors:
        own = server.calibration.load_errors[0]
        return ExpectedError(
            own.ttft, own.tpot, f"your own server, {_LEFT_OUT.get(own.left_out, own.left_out)}", own.points
        )
    bearing = [error for error in shipped.load_errors if _applies(error, server, shipped.load_errors)]
    worst = max(bearing, key=lambda error: error.ttft + error.tpot)
    engine, how = (
        ("vLLM", _LEFT_OUT[worst.left_out]) if worst.engine == "vllm" else ("SGLang", "none of them fitted")
    )
    models = f"{_FAMILIES[worst.family]} under " if worst.family else ""
    basis = f"{models}{engine} on {GENERATION_GPUS.get(worst.generation, 'H100 to B300')}, {how}"
    if server.calibration != shipped:
        basis += ", with the shipped constants rather than yours"
    return ExpectedError(worst.ttft, worst.tpot, basis, worst.points)


SLOW = Variation(decode=1.12, prefill=1.15, front_end=2.0, cache=0.93, transfer=1.5)
LONGEST_MEASURED_TOKENS = 40_000
UNTESTED_WIDENING = 1.5


def untested_of(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[str, ...]:
    """What no measurement covers, as phrases that can follow "No measurement covers"."""
    found = {
        f"the {server.gpu.name}": server.gpu.generation not in GENERATION_GPUS,
        f"prompts of {prompt_tokens:,.0f} tokens": prompt_tokens > 2 * LONGEST_MEASURED_TOKENS,
        **{f"a {tier.kind} tier": tier.kind != "ddr" for tier in tiers},
    }
    return tuple(phrase for phrase, holds in found.items() if holds)


def slow_end(server: Server | None, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> Variation:
    power = UNTESTED_WIDENING if not server or untested_of(server, prompt_tokens, tiers) else 1
    return Variation(*(factor**power for factor in vars(SLOW).values()))


def server_ends(server: Server, prompt_tokens: float, tiers: Sequence[Tier] = ()) -> tuple[Server, Server]:
    """The slow and the fast end of the range, for answers that need no simulation."""
    slow = slow_end(server, prompt_tokens, tiers)
    return replace(server, variation=slow), replace(server, variation=slow.inverse)
