"""`simulate`."""

import os
from dataclasses import replace
from typing import Any, TypeAlias

from cachecliff import settings
from cachecliff.closed_form.scenario import Scenario, load_scenario
from cachecliff.errors import InputError
from cachecliff.report.simulation.answer import Simulation
from cachecliff.settings import Keys
from cachecliff.simulator import Deployment, Load, Workload, workload_of
from cachecliff.simulator import simulate as run_once
from cachecliff.simulator.assumed import assumed_workload
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import SERVERS, deployment_of
from cachecliff.traces import Trace, read_trace
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.read import Paths, Progress, as_paths

__all__ = ["Simulation", "simulate"]
Log: TypeAlias = "Paths | Trace"


def scenario_and_log(source: "Log | Scenario", log: "Log | None") -> "tuple[Scenario | None, Log | None]":
    """Among paths, a YAML file is the scenario."""
    if isinstance(source, Scenario):
        return source, log
    paths = as_paths(source) if isinstance(source, str | os.PathLike | list | tuple) else []
    scenarios = [path for path in paths if path.suffix.lower() in (".yaml", ".yml")]
    logs = [path for path in paths if path not in scenarios]
    if len(scenarios) > 1:
        raise InputError("give one scenario at a time.")
    if log is not None and (logs or not scenarios):
        raise InputError("simulate takes a log, a scenario, or a scenario and then a log.")
    return (load_scenario(scenarios[0]), logs or log) if scenarios else (None, source)


def _assumed(scenario: Scenario, deployment: Deployment, keys: Keys) -> Workload:
    if not (scenario.workload and deployment.server):
        raise InputError("the scenario has no `workload`. Add one, or give a request log as well.")
    for key in settings.given(keys, Load).keys() - {"requests", "rate_scale", "window", "max_tokens"}:
        flag = settings.settings_of(Load)[key].flag
        raise InputError(f"{flag} is for a log. A scenario's `workload` sets its own load.")
    assumed, load = scenario.workload, settings.build(Load, keys)
    if assumed.requests_per_s:
        assumed = assumed.model_copy(update={"requests_per_s": assumed.requests_per_s * load.rate_scale})
    elif load.rate_scale != 1:
        raise InputError("--rate-scale needs a workload with an arrival_rate.")
    workload = assumed_workload(assumed, deployment.server, deployment.replicas, load.requests)
    return workload_of(workload.trace, workload.load, window_s=load.window_s, max_tokens=load.max_tokens)


def simulate(
    source: "Log | Scenario",
    trace: "Log | None" = None,
    *,
    progress: Progress | None = None,
    **keys: Any,
) -> Simulation:
    """Run a log, a scenario's workload, or a log on a scenario's servers, step by step.

    Each keyword is the flag of its name, and replaces the scenario's key. A tier is written as its flag is:
    `simulate(log, model="llama-3.1-70b", gpu="h100", tp=4, replicas=8, tiers=["ddr=512GB"])`.
    """
    reading = {key: keys.pop(key) for key in ReadOptions.__dataclass_fields__.keys() & keys.keys()}
    settings.refuse_unknown(keys, *SERVERS, Load)
    scenario, log = scenario_and_log(source, trace)
    if scenario:
        fields = Scenario.model_fields
        stated = {fields[name].alias or name: getattr(scenario, name) for name in scenario.model_fields_set}
        keys = stated | settings.given(keys, *SERVERS, Load)
    deployment, load = deployment_of(keys), settings.build(Load, keys)
    layout_of(deployment, None)  # Refuses a model that does not fit before a long log is read.
    if log is None:
        assert scenario
        workload = _assumed(scenario, deployment, keys)
    else:
        read = (
            log
            if isinstance(log, Trace)
            else read_trace(log, progress=progress, lengths_only=True, **reading)
        )
        workload = workload_of(read, load)
    answer = Simulation.of(run_once(deployment, workload))
    if scenario and scenario.gpu_cache_bytes is not None:
        note = (
            "The scenario's gpu_cache is not used: here running requests and cached prefixes share one pool."
        )
        answer = replace(answer, warnings=(*answer.warnings, note))
    return answer
