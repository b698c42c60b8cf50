"""What one simulation gave: each request's times, and their summaries."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cachecliff.simulator.kernel.batch import STEP_COLUMNS
from cachecliff.simulator.kernel.loop import NO_ROOM, PAST_CONTEXT
from cachecliff.simulator.kernel.samples import SAMPLE_COLUMNS
from cachecliff.simulator.kernel.state import AnySim, columns
from cachecliff.simulator.layout import Layout
from cachecliff.simulator.spec import Deployment
from cachecliff.simulator.workload import Floats, Workload
from cachecliff.traces.ragged import Ints

# A backlog grows if the median wait rises through the run, by this share of the time that passes, and ends
# this many times above the time that a request needs once it is admitted.
OVERLOAD_SLOPE = 0.01
OVERLOAD_WAITS = 5


@dataclass(frozen=True)
class Latency:
    """In seconds, over the requests that were served. NaN if there are none."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Floats) -> "Latency":
        known = seconds[np.isfinite(seconds)]
        if not len(known):
            return cls(np.nan, np.nan, np.nan, np.nan)
        return cls(float(known.mean()), *np.percentile(known, (50, 90, 99)).tolist())


def mean_of(seconds: Floats) -> float:
    """A `Latency`'s mean alone, which needs no sorting."""
    known = seconds[np.isfinite(seconds)]
    return float(known.mean()) if len(known) else np.nan


@dataclass(frozen=True, eq=False)
class Handover:
    """How each request of a split fleet went from the prefill pool to the decode pool."""

    prefill_replica: Ints
    prefilled_s: Floats
    pulled_from_s: Floats
    """When the decode engine found room for it, and began to read."""
    decode_cached_tokens: Ints
    """The decode engine's own hit, which did not have to cross the link."""


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The arrays have one value a counted request, in order of arrival. Times are NaN for one that was not served."""

    deployment: Deployment
    workload: Workload
    layouts: tuple[Layout, ...]
    """One for each pool."""
    source: Ints
    """The request's place in the workload."""
    prompt_tokens: Ints
    output_tokens: Ints
    arrival_s: Floats
    admitted_s: Floats
    first_token_s: Floats
    finish_s: Floats
    cached_tokens: Ints
    """The hit at first admission, from HBM and the tiers."""
    preemptions: Ints
    replica: Ints
    """-1 for a request that was refused. In a split fleet it is the one that decoded."""
    handover: Handover | None
    rejected: int
    """Requests that could not fit in HBM even alone."""
    past_context: int
    stopped_early: bool
    hit_tokens: tuple[int, ...]
    """By depth."""
    busy_shares: tuple[float, ...]
    """By depth: the share of the run that a tier spent on loads and stores. It is 0 for HBM."""
    step_count: int
    steps: Floats
    """If recorded: each step's scheduler, start and time, and then its `SUMS`."""
    samples: Floats
    """Over the fleet: the time, the means since the row before of the requests waiting, the requests running and
    the HBM bytes in use, and then each depth's filled bytes."""

    def __repr__(self) -> str:
        return f"<Run of {self.requests:,} requests: hit rate {self.hit_rate:.1%}, TTFT {self.ttft_s}>"

    @property
    def layout(self) -> Layout:
        """Of the pool that takes new requests, and has the tiers."""
        return self.layouts[0]

    @property
    def requests(self) -> int:
        return len(self.source)

    @cached_property
    def served(self) -> NDArray[np.bool_]:
        return np.isfinite(self.finish_s)

    @cached_property
    def ttft_s(self) -> Latency:
        return Latency.of(self.first_token_s - self.arrival_s)

    @cached_property
    def each_tpot_s(self) -> Floats:
        """NaN for a reply of one token."""
        gaps = np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)
        return (self.finish_s - self.first_token_s) / gaps

    @cached_property
    def tpot_s(self) -> Latency:
        return Latency.of(self.each_tpot_s)

    @cached_property
    def e2e_s(self) -> Latency:
        return Latency.of(self.finish_s - self.arrival_s)

    @cached_property
    def hit_shares(self) -> dict[str, float]:
        """Of the prompt tokens that were admitted, the share that came from HBM and from each tier."""
        admitted = max(int(self.prompt_tokens[np.isfinite(self.admitted_s)].sum()), 1)
        return {
            depth.name: hits / admitted
            for depth, hits in zip(self.layout.depths, self.hit_tokens, strict=True)
        }

    @property
    def hit_rate(self) -> float:
        return sum(self.hit_shares.values())

    @property
    def duration_s(self) -> float:
        """From the first arrival to the last finish, or in a steady state to the last arrival."""
        if self.workload.counted and self.requests:
            return float(self.arrival_s[-1] - self.arrival_s[0])
        return float(self.finish_s[self.served].max() - self.arrival_s[0]) if self.served.any() else 0.0

    @property
    def output_tokens_per_s(self) -> float:
        return int(self.output_tokens[self.served].sum()) / self.duration_s if self.duration_s else 0.0

    @cached_property
    def overloaded(self) -> bool:
        """Whether the backlog grows while requests arrive. That of a closed load cannot."""
        begun = np.isfinite(self.first_token_s)
        if self.workload.clients or begun.sum() < 8:
            return False
        arrival_s, admitted_s = self.arrival_s[begun], self.admitted_s[begun]
        if self.handover:  # Any time after the prefill may be a wait for the link or for the decode pool.
            admitted_s = admitted_s + (self.first_token_s - self.handover.prefilled_s)[begun]
        waits_s = [float(np.median(part)) for part in np.array_split(admitted_s - arrival_s, 4)]
        times_s = [float(np.median(part)) for part in np.array_split(arrival_s, 4)]
        rising = waits_s[3] > max(waits_s[:3]) and waits_s[2] > waits_s[0]
        steep = waits_s[3] - waits_s[1] > OVERLOAD_SLOPE * (times_s[3] - times_s[1]) > 0
        prefill_s = float(np.mean(self.first_token_s[begun] - admitted_s))
        return rising and steep and waits_s[3] > OVERLOAD_WAITS * prefill_s


def run_of(
    deployment: Deployment, workload: Workload, layouts: tuple[Layout, ...], sim: AnySim, stopped_early: bool
) -> Run:
    requests, fleet, depths = columns(sim.requests), sim.fleet[0], columns(sim.depths)
    source = np.flatnonzero(((requests["order"] >= 0) & requests["counted"])[: workload.requests])
    source = source[np.argsort(requests["order"][source])]
    ending, refusals = source + fleet.twins, requests["refusal"][source]
    copies = np.diff(depths["first_cache"], append=len(sim.caches))
    end_s = float(columns(sim.engines)["busy_until_s"].max()) or 1.0

    def whole(name: str, rows: Ints = source) -> Ints:
        return np.asarray(requests[name][rows], np.int64)

    def replicas(rows: Ints, first: int, pool: int) -> Ints:
        return np.where(
            refusals, -1, np.maximum(whole("engine", rows) - first, -1) // deployment.pools[pool].ranks
        )

    preemptions, handover = whole("preemptions"), None
    if fleet.twins:
        preemptions += whole("preemptions", ending)
        times_s = (requests["finish_s"][source], requests["admitted_s"][ending])
        handover = Handover(replicas(source, 0, 0), *times_s, whole("cached_tokens", ending))
    return Run(
        deployment,
        workload,
        layouts,
        source,
        prompt_tokens=whole("prompt"),
        output_tokens=whole("final", ending) - whole("prompt"),
        arrival_s=requests["arrival_s"][source],
        admitted_s=requests["admitted_s"][source],
        first_token_s=requests["first_token_s"][ending],
        finish_s=requests["finish_s"][ending],
        cached_tokens=whole("cached_tokens"),
        preemptions=preemptions,
        replica=replicas(ending, fleet.front_engines if fleet.twins else 0, -1),
        handover=handover,
        rejected=int(np.sum(refusals == NO_ROOM)),
        past_context=int(np.sum(refusals == PAST_CONTEXT)),
        stopped_early=stopped_early,
        hit_tokens=tuple(depths["hit_tokens"].tolist()),
        busy_shares=tuple((depths["worked_s"] / copies / end_s).tolist()),
        step_count=int(fleet.step_count),
        steps=columns(sim.steps).reshape(-1, STEP_COLUMNS)[: fleet.step_count],
        samples=columns(sim.samples).reshape(-1, SAMPLE_COLUMNS + len(depths))[: fleet.sample_count],
    )
