"""`simulate`, and its answer."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cachecliff import settings
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.calibration.ranges import Interval, Ranged, simulate_range, untested
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.records import document
from cachecliff.report.simulation import text
from cachecliff.sections import Section
from cachecliff.settings import Keys
from cachecliff.simulator import Deployment, Latency, Load, Run, Workload, workload_of
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import SERVERS, deployment_of
from cachecliff.simulator.windows import Given, Peak, Window, peak_of, worst_windows
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.read import as_paths

if TYPE_CHECKING:
    import pandas

    from cachecliff.simulator.scenario import Scenario

__all__ = ["Simulation", "simulate"]
ROWS_AT_ONCE = 50_000


def _ttft_parts_s(run: Run) -> dict[str, float] | None:
    if not run.handover:
        return None
    moments_s = (run.arrival_s, run.handover.prefilled_s, run.handover.pulled_from_s, run.first_token_s)
    parts = zip(("prefill", "waiting", "transfer"), np.diff(moments_s, axis=0), strict=True)
    return {name: Latency.of(seconds).mean for name, seconds in parts}


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Latencies, hits and throughput are those of the requests that were served."""

    requests: int
    rejected: int
    """Requests that could not fit in HBM even alone."""
    past_context: int
    """Requests that the engine refuses, because prompt and reply pass the model's context."""
    overloaded: bool
    hit_rate: float
    hit_shares: dict[str, float]
    """The share of prompt tokens that came from HBM and from each tier."""
    preemptions: int
    duration_s: float
    output_tokens_per_s: float
    ttft_s: Latency
    tpot_s: Latency
    e2e_s: Latency
    evidence: Evidence
    range: dict[str, Interval] | None
    """The low and high end of the mean and p99 TTFT, the mean TPOT and the throughput. None if not asked for."""
    gpu_cache_tokens_range: Interval | None
    """An engine's own buffers differ between versions, so the cache that is left is uncertain too."""
    untested: tuple[str, ...]
    """What no measurement covers in this set-up."""
    worst_window: Peak
    worst_tpot_window: Window
    load: Given
    ttft_parts_s: dict[str, float] | None
    """In a split fleet: the mean time in the prefill pool, waiting for the decode pool, and in the transfer."""
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    run: Run
    """Every request's times, and the deployment and workload."""

    @classmethod
    def of(cls, ranged: Ranged) -> "Simulation":
        run = ranged.run
        by_ttft, by_tpot = worst_windows(run)
        caches = [tokens for one in ranged.varied if (tokens := one.layout.gpu_cache_tokens)]
        return cls(
            run.requests,
            run.rejected,
            run.past_context,
            run.overloaded,
            run.hit_rate,
            run.hit_shares,
            int(run.preemptions.sum()),
            run.duration_s,
            run.output_tokens_per_s,
            run.ttft_s,
            run.tpot_s,
            run.e2e_s,
            weakest((run.workload.trace.evidence, Evidence.MODELLED)),
            ranged.range if ranged.varied else None,
            Interval(min(caches), max(caches)) if caches else None,
            untested(run.deployment, run.workload),
            peak_of(run, by_ttft),
            by_tpot,
            Given.of(run),
            _ttft_parts_s(run),
            text.warnings(run),
            text.assumptions(run),
            run,
        )

    def __repr__(self) -> str:
        return "\n".join((f"<Simulation: {text.headline(self.run)} [{self.evidence}]", *self.warnings)) + ">"

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints. A figure that no request has is None."""
        run, deployment, pool = self.run, self.run.deployment, self.run.deployment.pools[-1]
        fleet = "engine replicas prefill_replicas gpus routing placement ttl_s scheduling draft_tokens"
        load = "users rate_scale concurrency sessions repeat ties"
        workload = run.workload
        answer = {
            **{name: value for name, value in vars(self).items() if name != "run"},
            "server": deployment.server and deployment.server.title,
            "scheduler": "sglang" if deployment.engine == "sglang" else "vllm",
            "block_tokens": run.layout.block_tokens,
            "gpu_cache_tokens": run.layout.gpu_cache_tokens,
            "tier_busy_shares": dict(list(zip(self.hit_shares, run.busy_shares, strict=True))[1:]),
            "max_num_batched_tokens": pool.max_num_batched_tokens,
            "max_num_seqs": pool.max_num_seqs,
            **{name: getattr(deployment, name) for name in fleet.split()},
            **{name: getattr(workload.load, name) for name in load.split()},
            "warmup": workload.counted.start if workload.counted else workload.warmup,
            "sources": workload.trace.sources,
        }
        plain = json.loads(json.dumps(answer, default=asdict), parse_constant=lambda _: None)
        return document("simulation", **plain)

    def _columns(self) -> dict[str, Any]:
        names = (
            "arrival_s first_token_s finish_s cached_tokens preemptions replica prompt_tokens output_tokens"
        )
        trace = self.run.workload.trace
        rows = trace.file_positions if trace.rows is None else trace.rows
        return {
            "request": np.arange(self.requests),
            **{name: getattr(self.run, name) for name in names.split()},
            "row": rows[self.run.workload.rows[self.run.source]],
            **({"prefill_replica": self.run.handover.prefill_replica} if self.run.handover else {}),
        }

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each request, in order of arrival. One that was refused has no times, and replica −1."""
        import pandas

        frame = pandas.DataFrame(self._columns())
        return frame.assign(
            ttft_s=frame["first_token_s"] - frame["arrival_s"],
            tpot_s=self.run.each_tpot_s,
            e2e_s=frame["finish_s"] - frame["arrival_s"],
        )

    def csv_pieces(self) -> Iterator[str]:
        """What `--per-request` writes, in pieces, so that a million rows take little memory."""
        columns = self._columns()
        row = ",".join("%.6f" if name.endswith("_s") else "%d" for name in columns) + "\n"
        yield ",".join(columns) + "\n"
        for start in range(0, self.requests, ROWS_AT_ONCE):
            part = (column[start : start + ROWS_AT_ONCE].tolist() for column in columns.values())
            yield "".join(row % values for values in zip(*part, strict=True)).replace("nan", "")


def _scenario_and_log(source: Any, log: "Log | None") -> "tuple[Scenario | None, Log | None]":
    """Among paths, a YAML file is the scenario. Its code is imported only then, since start-up is most of a run."""
    if isinstance(source, Section):
        return cast("Scenario", source), log
    paths = as_paths(source) if isinstance(source, str | os.PathLike | list | tuple) else []
    scenarios = [path for path in paths if path.suffix.lower() in (".yaml", ".yml")]
    logs = [path for path in paths if path not in scenarios]
    if len(scenarios) > 1:
        raise InputError("give one scenario at a time.")
    if log is not None and (logs or not scenarios):
        raise InputError("simulate takes a log, a scenario, or a scenario and then a log.")
    if not scenarios:
        return None, source
    from cachecliff.simulator.scenario import load_scenario

    return load_scenario(scenarios[0]), logs or log


def refuse_keys_of_a_log(keys: Keys, *records: type) -> None:
    """For a scenario that is answered with no log, which would otherwise pass them over."""
    for key in sorted(settings.given(keys, *records)):
        flag = settings.settings_of(*records)[key].flag
        raise InputError(f"{flag} is for a log. A scenario's `workload` sets its own load.")


def _assumed(scenario: "Scenario", deployment: Deployment, keys: Keys) -> Workload:
    from cachecliff.simulator.assumed import assumed_workload

    if not (scenario.workload and deployment.server):
        raise InputError("the scenario has no `workload`. Add one, or give a request log as well.")
    usable = ("requests", "rate_scale", "window", "max_tokens")
    refuse_keys_of_a_log({**keys, **dict.fromkeys(usable)}, Load, ReadOptions)
    assumed, load = scenario.workload, settings.build(Load, keys)
    if assumed.requests_per_s:
        assumed = assumed.model_copy(update={"requests_per_s": assumed.requests_per_s * load.rate_scale})
    elif load.rate_scale != 1:
        raise InputError("--rate-scale needs a workload with an arrival_rate.")
    workload = assumed_workload(assumed, deployment.server, deployment.replicas, load.requests)
    return workload_of(workload.trace, workload.load, window_s=load.window_s, max_tokens=load.max_tokens)


def simulate(
    source: "Log | Scenario", trace: "Log | None" = None, *, range: bool = True, **keys: Any
) -> Simulation:
    """Run a log, a scenario's workload, or a log on a scenario's servers, step by step.

    Each keyword is the flag of its name, and replaces the scenario's key. A tier is written as its flag is:
    `simulate(log, model="llama-3.1-70b", gpu="h100", tp=4, replicas=8, tiers=["ddr=512GB"])`.
    """
    settings.refuse_unknown(without_reading(keys), *SERVERS, Load)
    scenario, log = _scenario_and_log(source, trace)
    if scenario:
        keys = scenario.keys | {key: value for key, value in keys.items() if value is not None}
    deployment, load = deployment_of(keys), settings.build(Load, keys)
    layout_of(deployment, None)  # Refuses a model that does not fit before a long log is read.
    if log is None:
        assert scenario
        workload = _assumed(scenario, deployment, keys)
    else:
        workload = workload_of(read_log(log, keys), load)
    answer = Simulation.of(simulate_range(deployment, workload, None if range else ()))
    if scenario and scenario.gpu_cache_bytes is not None:
        note = (
            "The scenario's gpu_cache is not used: here running requests and cached prefixes share one pool."
        )
        answer = replace(answer, warnings=(*answer.warnings, note))
    return answer
