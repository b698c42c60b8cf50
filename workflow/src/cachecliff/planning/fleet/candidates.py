"""A fleet that could be bought, and how it fared in simulation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """One replica: `tp` × `dp` GPUs of one type."""

    gpu: str
    tp: int
    dp: int


@dataclass(frozen=True)
class BoughtTier:
    """The capacity is each replica's, or the whole fleet's if it is shared."""

    kind: str
    capacity_bytes: int
    shared: bool


@dataclass(frozen=True)
class Fleet:
    gpu: str
    tp: int
    dp: int
    replicas: int
    routing: str
    tiers: tuple[BoughtTier, ...]
    cost_per_hour: float

    @property
    def shape(self) -> Shape:
        return Shape(self.gpu, self.tp, self.dp)

    @property
    def gpus(self) -> int:
        return self.tp * self.dp * self.replicas


@dataclass(frozen=True)
class Latency:
    """`tpot_s` is the mean. It is None if no request has a second token."""

    ttft_mean_s: float
    ttft_p99_s: float
    tpot_s: float | None
    hit_rate: float
    overloaded: bool


@dataclass(frozen=True)
class Trial:
    """`latency` is None if the simulation was stopped because too many requests were already late."""

    fleet: Fleet
    latency: Latency | None
    rejected: int
    meets: bool
    clear_miss: bool
    """It misses by more than chance explains, so a fleet with less of everything is taken to miss too."""


@dataclass(frozen=True)
class Limits:
    """What a server's predictions must not pass: each target, less its margin."""

    ttft_p99_s: float
    tpot_s: float | None
    ttft_margin: float
    tpot_margin: float


@dataclass(frozen=True)
class Exclusion:
    """A shape that no number of replicas can save, by the closed form.

    `binds` is `weights`, `memory` (for the longest request), `ttft` or `tpot` (on an idle server).
    """

    shape: Shape
    binds: str
    idle_s: float | None = None
    prompt_tokens: int | None = None
