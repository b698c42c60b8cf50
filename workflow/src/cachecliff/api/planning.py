"""`plan`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from cachecliff import units
from cachecliff.planning.fleet.plan import decide, space_of
from cachecliff.planning.fleet.question import Question
from cachecliff.planning.fleet.search import Progress
from cachecliff.report.plan.commands import log_arguments
from cachecliff.report.plan.result import Plan, plan_of
from cachecliff.reuse import arrange
from cachecliff.traces import Trace, read_trace

__all__ = ["Plan", "plan"]


def plan(
    log: Trace | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    model: str | os.PathLike[str],
    gpus: str | Sequence[str] | Mapping[str, str],
    target_p99: str,
    *,
    requests: int | str | None = None,
    progress: Progress | None = None,
    **keys: Any,
) -> Plan:
    """The cheapest fleet that holds a p99 TTFT on this log, confirmed by simulation.

    The other keywords are the flags of `cachecliff plan`, in its spellings: `gpus=["h100=2.50/h"]`,
    `tiers=["ddr=1TB,price=4/GB"]`, `target_tpot="50ms"`, `sessions=64`.
    """
    question = Question.parse({"model": str(model), "gpus": gpus, "target_p99": target_p99, **keys}, "")
    trace = log if isinstance(log, Trace) else read_trace(log, lengths_only=True)
    requests = units.count(requests) if isinstance(requests, str) else requests
    space = space_of(question, arrange(trace, requests=requests))
    files = log_arguments([one.name for one in trace.sources] or ["LOG"], requests=requests)
    return plan_of(decide(space, progress=progress), space, files)
