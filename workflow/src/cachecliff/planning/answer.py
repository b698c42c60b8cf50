"""The result of a sizing. Capacities are per replica, and shares are of prompt tokens."""

from dataclasses import asdict, dataclass
from typing import Any

from cachecliff.evidence import Evidence
from cachecliff.serving.analytic.request import Validation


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
class Goal:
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
class Variant:
    """The scenario with one thing changed."""

    label: str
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
    band: str
    """Where the exact curve lies against the two bounds."""


@dataclass(frozen=True)
class Sizing:
    """`outcome` is as given, `gpu_only` has no tier, and `unlimited` has an unlimited first tier."""

    name: str
    server: str
    load: str
    placement: str
    requests_per_s: float | None
    weight_bytes: int
    running_requests: float
    max_running_requests: int
    running_bytes: int
    workload_reuse: float
    working_set_bytes: dict[str, int]
    target: Goal
    outcome: Outcome
    gpu_only: Outcome
    unlimited: Outcome
    bounds: ReusePoint
    tiers: tuple[TierSizing, ...]
    collapse: Collapse | None
    variants: tuple[Variant, ...]
    log: LogFacts | None
    recommendation: str
    reuse_evidence: Evidence
    time_evidence: Evidence
    validation: Validation
    notes: tuple[str, ...]
    reuse_curve: tuple[ReusePoint, ...]
    concurrency_curve: tuple[ConcurrencyPoint, ...]
    capacity_bandwidth_map: tuple[MapCell, ...]

    def as_dict(self) -> dict[str, Any]:
        return {"format": "cachecliff.sizing", "version": 1, **asdict(self)}
