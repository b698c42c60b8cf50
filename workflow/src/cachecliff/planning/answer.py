"""The figures of a sizing, with no words. Capacities are per replica, and shares are of prompt tokens."""

from dataclasses import dataclass
from typing import Any

from cachecliff.closed_form.request import Validation
from cachecliff.evidence import Evidence


@dataclass(frozen=True)
class Outcome:
    """How one hierarchy serves the load. A load that it cannot sustain has no `ttft_s`."""

    reuse: float
    hit_shares: tuple[float, ...]
    """HBM first, then each tier."""
    recomputed_share: float
    """Cached, but faster to recompute than to load."""
    sustainable: bool
    ttft_s: float | None
    ttft_p99_s: float | None
    unqueued_ttft_s: float
    max_requests_per_s: float
    max_output_tokens_per_s: float


@dataclass(frozen=True)
class TierSizing:
    """`smallest_bytes` meets the target with the tiers above it and none below. None if no size does."""

    kind: str
    capacity_bytes: int
    delivered_bytes_per_s: float | None
    delay_s: float | None
    price: float | None
    binds: str | None
    """`capacity` or `bandwidth`, whichever would cut the TTFT more if unlimited; or `both`, or `neither`."""
    smallest_bytes: int | None
    smallest_price: float | None
    at_smallest: Outcome | None


@dataclass(frozen=True)
class Target:
    """With none `given`, it is most of the reuse that an unlimited tier allows."""

    reuse: float | None
    ttft_s: float | None
    ttft_p99_s: float | None
    given: bool


@dataclass(frozen=True)
class Collapse:
    """Reuse keeps 99% of the workload's up to `holds_to`, and is under half of it from `collapses_at`.

    For a workload the unit is live conversations. For a log it is multiples of its traffic, taken to
    divide the cache between them.
    """

    unit: str
    holds_to: float | None
    collapses_at: float | None


@dataclass(frozen=True)
class ReusePoint:
    capacity_bytes: int
    random: float
    oracle: float
    exact: float | None


@dataclass(frozen=True)
class ConcurrencyPoint:
    concurrency: int
    reuse: float
    ttft_s: float | None


@dataclass(frozen=True)
class MapCell:
    """The first tier at this capacity and delivered bandwidth, with none below it."""

    capacity_bytes: int
    delivered_bytes_per_s: float
    unqueued_ttft_s: float
    binds: str


@dataclass(frozen=True)
class Purchase:
    """`depth` is the tier's place in the sizing's `tiers`, where HBM is 0."""

    kind: str
    capacity_bytes: int
    cost: float | None
    depth: int


@dataclass(frozen=True)
class Simulated:
    """The same set-up under the same load, step by step. The closed form leaves out what decoding does to it."""

    ttft_s: float
    ttft_p99_s: float
    tpot_s: float | None
    hit_rate: float
    rejected: int
    overloaded: bool

    def meets(self, target: Target) -> bool:
        pairs = ((self.ttft_s, target.ttft_s), (self.ttft_p99_s, target.ttft_p99_s))
        return not self.rejected and all(wanted is None or got <= wanted for got, wanted in pairs)


@dataclass(frozen=True)
class Recommended:
    """The tiers that meet the target for the least cost. None at all means that nothing need be bought."""

    tiers: tuple[Purchase, ...]
    cost: float | None
    """For one replica. None unless every tier in it has a price."""
    outcome: Outcome


@dataclass(frozen=True)
class Percentiles:
    p50_s: float
    p95_s: float
    p99_s: float


@dataclass(frozen=True)
class LogFacts:
    files: tuple[dict[str, Any], ...]
    requests: int
    prompt_tokens: int
    block_tokens: int
    replicas: int
    routing: str
    ttl_s: float | None
    hit_tokens: tuple[int, ...]
    """HBM first, then each tier."""
    ttft: Percentiles | None
    unqueued_ttft: Percentiles


@dataclass(frozen=True)
class Sized:
    """`outcome` is with the scenario's tiers, `gpu_only` has no tier, and `unlimited` has an unlimited first tier."""

    server: str
    placement: str
    requests_per_s: float | None
    weight_bytes: int
    running_requests: float
    max_running_requests: int
    running_bytes: int
    workload_reuse: float
    working_set_bytes: dict[str, int]
    target: Target
    outcome: Outcome
    gpu_only: Outcome
    unlimited: Outcome
    bounds: ReusePoint
    tiers: tuple[TierSizing, ...]
    collapse: Collapse | None
    log: LogFacts | None
    recommended: Recommended | None
    """None if no tiers meet the target and sustain the load."""
    alternatives: tuple[Recommended, ...]
    """Each other tier that would do it alone."""
    simulated: Simulated | None
    """For a log with arrival times: the recommended tiers, or unlimited ones if there are none."""
    closed_form_target: Target | None
    """What the closed form must reach for the simulation to meet the target. None if nothing can be said to."""
    default_tiers: bool
    reuse_evidence: Evidence
    time_evidence: Evidence
    validation: Validation
    reuse_curve: tuple[ReusePoint, ...]
    concurrency_curve: tuple[ConcurrencyPoint, ...]
    capacity_bandwidth_map: tuple[MapCell, ...]
