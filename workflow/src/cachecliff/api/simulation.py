"""`simulate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachecliff import simulator as simulation
from cachecliff import units
from cachecliff.errors import InputError
from cachecliff.hardware.specs import Tier, tier_fields
from cachecliff.report.simulation.answer import Simulation
from cachecliff.reuse.controls import first_requests
from cachecliff.serving.server import build_server
from cachecliff.serving.step_time import read_step_time
from cachecliff.simulator import Deployment, Workload
from cachecliff.traces import Trace

if TYPE_CHECKING:
    from cachecliff.closed_form.scenario import Scenario

__all__ = ["Simulation", "simulate"]

_SERVER = ("model", "gpu", "tp", "dp", "dtype", "kv_dtype", "engine", "calibration")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _parsed(flag: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return None if value is None else parse(value)
    except InputError as error:
        raise InputError(f"--{flag.replace('_', '-')}: {error}") from None


def _count(flag: str, value: object) -> Any:
    return value if type(value) is int else _parsed(flag, units.count, value)


def _tier(tier: Tier | str | Mapping[str, Any]) -> Tier:
    if isinstance(tier, str):
        return Tier.parse(tier_fields(tier), f"--tier {tier}")
    return tier if isinstance(tier, Tier) else Tier.parse(tier, "tiers")


def deployment_of(scenario: "Scenario | None", flags: Mapping[str, Any]) -> Deployment:
    """`flags` are keywords of `simulate`. Those that are not None replace the scenario's keys."""
    keys = {name: getattr(scenario, name) for name in scenario.model_fields_set} if scenario else {}
    typed = dict(flags)
    typed["block_tokens"] = _count("block_size", typed.pop("block_size"))
    for name in (
        "tp",
        "dp",
        "replicas",
        "gpu_blocks",
        "max_num_batched_tokens",
        "max_num_seqs",
        "max_model_len",
    ):
        typed[name] = _count(name, flags[name])
    typed["ttl_s"] = _parsed("ttl", units.duration_s, flags["ttl"])
    typed["gpu_memory_share"] = _parsed("gpu_memory_share", units.share, flags["gpu_memory_share"])
    if (tiers := flags["tiers"]) is not None:
        typed["tiers"] = tuple(map(_tier, [tiers] if isinstance(tiers, str) else tiers))
    if flags["step_time"] is not None:
        typed["step_time"] = read_step_time(Path(flags["step_time"]))
    if flags["calibration"] is not None:
        typed["calibration"] = Path(flags["calibration"])
    keys |= _given(typed)
    named = {name: keys[name] for name in _SERVER if keys.get(name) is not None}
    if "model" in named and "gpu" in named:
        named["model"] = str(named["model"])
        keys["server"] = build_server(**named)
    elif named.keys() - {"engine"} or str(named.get("engine", "vllm")).lower() != "vllm":
        missing = " and ".join(f"--{name}" for name in ("model", "gpu") if name not in named)
        raise InputError(f"--{next(iter(named)).replace('_', '-')} needs {missing} as well.")
    return Deployment(**{one.name: keys[one.name] for one in fields(Deployment) if one.name in keys})


def _assumed(scenario: "Scenario", deployment: Deployment, load: dict[str, Any]) -> Workload:
    from cachecliff.simulator.assumed import assumed_workload

    if not (scenario.workload and deployment.server):
        raise InputError("the scenario has no `workload`. Add one, or give a request log as well.")
    for name in load.keys() - {"requests", "rate_scale"}:
        raise InputError(
            f"--{name.replace('_', '-')} is for a log. A scenario's `workload` sets its own load."
        )
    assumed = scenario.workload
    if (scale := load.get("rate_scale")) is not None:
        if not assumed.requests_per_s or not 1e-6 <= scale <= 1e6:
            raise InputError("--rate-scale needs a workload with an arrival_rate, and a figure above 0.")
        assumed = assumed.model_copy(update={"requests_per_s": assumed.requests_per_s * scale})
    return assumed_workload(assumed, deployment.server, deployment.replicas, load.get("requests"))


def simulation_of(
    deployment: Deployment, scenario: "Scenario | None", trace: Trace | None, flags: Mapping[str, Any]
) -> Simulation:
    counts = ("requests", "concurrency", "sessions", "repeat", "output_tokens", "warmup")
    load = _given(
        {name: _count(name, flags[name]) for name in counts} | {n: flags[n] for n in ("rate_scale", "ties")}
    )
    if trace is None:
        assert scenario is not None
        workload = _assumed(scenario, deployment, load)
    else:
        workload = simulation.workload_of(first_requests(trace, load.pop("requests", trace.requests)), **load)
    answer = Simulation.of(simulation.simulate(deployment, workload))
    if scenario and scenario.gpu_cache_bytes is not None:
        note = (
            "The scenario's gpu_cache is not used: here running requests and cached prefixes share one pool."
        )
        answer = replace(answer, warnings=(*answer.warnings, note))
    return answer


def simulate(
    source: "Trace | Scenario",
    trace: Trace | None = None,
    *,
    model: str | Path | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    dp: int | None = None,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    engine: str | None = None,
    calibration: str | Path | None = None,
    step_time: str | Path | None = None,
    replicas: int | None = None,
    routing: str | None = None,
    tiers: Sequence[str | Mapping[str, Any]] | None = None,
    placement: str | None = None,
    ttl: str | float | None = None,
    gpu_blocks: int | None = None,
    block_size: int | None = None,
    gpu_memory_share: str | float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    scheduling: str | None = None,
    prefix_caching: bool = True,
    requests: int | None = None,
    rate_scale: float | None = None,
    concurrency: int | None = None,
    sessions: int | None = None,
    repeat: int | None = None,
    ties: str | None = None,
    output_tokens: int | None = None,
    warmup: int | None = None,
) -> Simulation:
    """Run a trace, a scenario's workload, or a trace on a scenario's servers through vLLM's scheduler.

    Each keyword is the flag of its name, and replaces the scenario's key. A tier is written as its flag is:
    `simulate(read_trace(log), model="llama-3.1-70b", gpu="h100", tp=4, replicas=8, tiers=["ddr=512GB"])`.
    """
    flags = dict(locals())
    from cachecliff.closed_form.scenario import Scenario

    scenario, trace = (source, trace) if isinstance(source, Scenario) else (None, trace or source)
    if not isinstance(trace, Trace | None) or (not scenario and trace is not source):
        raise InputError(
            "simulate takes a Trace, a Scenario, or a Scenario and a Trace. Use read_trace(path)."
        )
    return simulation_of(deployment_of(scenario, flags), scenario, trace, flags)
