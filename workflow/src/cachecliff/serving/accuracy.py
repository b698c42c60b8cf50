"""Which of the measured errors applies to a server."""

from dataclasses import dataclass

from cachecliff.hardware.calibration import LoadError, shipped_calibration
from cachecliff.serving.server import Server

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
