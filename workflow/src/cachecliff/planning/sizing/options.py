"""The figures of a sizing. Capacities are per replica, and shares are of prompt tokens."""

from dataclasses import dataclass

from cachecliff.calibration.ranges import Interval
from cachecliff.evidence import Evidence
from cachecliff.planning.figures import Figures
from cachecliff.traces import SourceFile


@dataclass(frozen=True)
class Outcome:
    """How one set of tiers serves the load. A load that it cannot sustain has no `ttft_s`."""

    reuse: float
    hit_shares: tuple[float, ...]
    """HBM first, then each tier."""
    recomputed_share: float
    """Cached, but faster to recompute than to load. An engine always loads, so for a log it is 0."""
    sustainable: bool
    ttft_s: float | None
    ttft_p99_s: float | None
    unqueued_ttft_s: float
    max_requests_per_s: float | None
    max_output_tokens_per_s: float | None
    """For a log these two take a simulation of their own, which the sizes that were only tried do not get."""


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


@dataclass(frozen=True)
class TierTarget:
    """With none `given`, it is most of the reuse that an unlimited tier allows."""

    reuse: float | None
    ttft_s: float | None
    ttft_p99_s: float | None
    given: bool

    @property
    def timed(self) -> bool:
        return bool(self.ttft_s or self.ttft_p99_s)

    def met_by(self, seen: Figures) -> bool:
        """The times alone."""
        pairs = ((seen.worst_ttft_mean_s, self.ttft_s), (seen.worst_ttft_p99_s, self.ttft_p99_s))
        return not (seen.rejected or seen.overloaded) and all(not most or got <= most for got, most in pairs)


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
    """For a log, `exact` is the hit rate of one LRU cache as large as all the replicas' together."""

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
class TierOption:
    """One size for each tier, with every figure that depends on them."""

    sizes_bytes: tuple[int, ...]
    """HBM's free part first. A tier that is left out has 0."""
    tiers: tuple[Purchase, ...]
    cost: float | None
    """For one replica. None unless every tier in it has a price."""
    meets: bool
    outcome: Outcome
    simulated: Figures | None
    """An assumed workload is simulated only to confirm a latency target."""
    bounds: ReusePoint
    collapse: Collapse | None


@dataclass(frozen=True)
class LogFacts:
    files: tuple[SourceFile, ...]
    requests: int
    prompt_tokens: int
    block_tokens: int
    replicas: int
    routing: str
    ttl_s: float | None
    hit_tokens: tuple[int, ...]
    """By the exact curve, with the given tiers: HBM first, then each tier."""
    queued: bool
    """False if nothing says when the requests arrive, so that they ran one at a time."""
    past_context: int
    band: str = ""
    """Where the exact curve lies against the two bounds."""


@dataclass(frozen=True)
class Sized:
    """`given` has the scenario's tiers, `gpu_only` has no tier, and `unlimited` has an unlimited first tier."""

    server: str
    placement: str
    requests_per_s: float | None
    weight_bytes: int
    running_requests: float
    max_running_requests: int
    running_bytes: int
    workload_reuse: float
    working_set_bytes: dict[str, int]
    target: TierTarget
    worthwhile: bool
    """Whether a tier could cut the TTFT enough to matter, or sustain a load that HBM alone cannot."""
    given: TierOption
    gpu_only: Outcome
    unlimited: Outcome
    tiers: tuple[TierSizing, ...]
    log: LogFacts | None
    recommended: TierOption | None
    """The cheapest sizes that meet the target and sustain the load. With no tiers, nothing need be bought."""
    alternatives: tuple[TierOption, ...]
    """Each other tier that would do it alone."""
    simulated: Figures | None
    """Of the recommended tiers, or of the fastest unlimited ones if there are none."""
    default_tiers: bool
    reuse_evidence: Evidence
    time_evidence: Evidence
    range: dict[str, Interval] | None
    """That of `simulated`."""
    untested: tuple[str, ...]
    reuse_curve: tuple[ReusePoint, ...]
    concurrency_curve: tuple[ConcurrencyPoint, ...]
    """Empty for a log."""
    capacity_bandwidth_map: tuple[MapCell, ...]

    @property
    def shown(self) -> TierOption:
        """The setting that the answer is about."""
        return self.recommended or self.given

    @property
    def outcome(self) -> Outcome:
        return self.given.outcome

    @property
    def bounds(self) -> ReusePoint:
        return self.given.bounds

    @property
    def collapse(self) -> Collapse | None:
        return self.given.collapse
