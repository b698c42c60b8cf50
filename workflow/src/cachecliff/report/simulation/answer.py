"""A simulation as a user gets it: the figures, with what they rest on."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.evidence import Evidence, weakest
from cachecliff.report.simulation import notes
from cachecliff.serving.accuracy import ExpectedError, error_of
from cachecliff.simulator import Latency, Run

if TYPE_CHECKING:
    import pandas

ROWS_AT_ONCE = 50_000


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
    expected_error: ExpectedError | None
    """None if the step times were the user's own."""
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    _run: Run

    @classmethod
    def of(cls, run: Run) -> "Simulation":
        server = None if run.deployment.step_time else run.deployment.server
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
            error_of(server) if server else None,
            notes.warnings(run),
            notes.assumptions(run),
            run,
        )

    def __repr__(self) -> str:
        return (
            "\n".join((f"<Simulation: {notes.headline(self._run)} [{self.evidence}]", *self.warnings)) + ">"
        )

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints. A latency that no request has is None."""
        run, deployment, workload = self._run, self._run.deployment, self._run.workload
        figures = {name: value for name, value in vars(self).items() if name != "_run"}
        for name in ("ttft_s", "tpot_s", "e2e_s"):
            figures[name] = {
                key: None if math.isnan(value) else value for key, value in vars(figures[name]).items()
            }
        limits = (
            "replicas",
            "routing",
            "placement",
            "ttl_s",
            "scheduling",
            "max_num_batched_tokens",
            "max_num_seqs",
        )
        load = ("rate_scale", "concurrency", "sessions", "repeat", "ties", "warmup")
        return {
            "format": "cachecliff.simulation",
            "version": 1,
            **figures,
            "expected_error": self.expected_error and asdict(self.expected_error),
            "server": deployment.server and deployment.server.title,
            "engine": deployment.server.engine if deployment.server else "vllm",
            "scheduler": "vllm",
            "block_tokens": run.layout.block_tokens,
            "gpu_cache_tokens": run.layout.gpu_cache_tokens,
            "tier_busy_shares": dict(list(zip(self.hit_shares, run.busy_shares, strict=True))[1:]),
            **{
                name: getattr(deployment.pools[-1] if "max_" in name else deployment, name) for name in limits
            },
            **{name: getattr(workload.load, name) for name in load},
            "sources": [asdict(source) for source in workload.trace.sources],
        }

    def _columns(self) -> dict[str, Any]:
        names = (
            "arrival_s first_token_s finish_s cached_tokens preemptions replica prompt_tokens output_tokens"
        )
        return {
            "request": np.arange(self.requests),
            **{name: getattr(self._run, name) for name in names.split()},
        }

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each request, in order of arrival. One that was refused has no times, and replica −1."""
        import pandas

        frame = pandas.DataFrame(self._columns())
        return frame.assign(
            ttft_s=frame["first_token_s"] - frame["arrival_s"],
            tpot_s=self._run.each_tpot_s,
            e2e_s=frame["finish_s"] - frame["arrival_s"],
        )


def per_request_csv(simulation: Simulation) -> Iterator[str]:
    """In pieces, so that a million rows take little memory."""
    columns = simulation._columns()
    row = ",".join("%.6f" if name.endswith("_s") else "%d" for name in columns) + "\n"
    yield ",".join(columns) + "\n"
    for start in range(0, simulation.requests, ROWS_AT_ONCE):
        part = (column[start : start + ROWS_AT_ONCE].tolist() for column in columns.values())
        yield "".join(row % values for values in zip(*part, strict=True)).replace("nan", "")
