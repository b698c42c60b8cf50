"""A fleet that could be bought, and how it fared in simulation."""

from dataclasses import dataclass

from cachecliff.planning.figures import Figures


@dataclass(frozen=True)
class ReplicaShape:
    """One replica: `tp` × `dp` GPUs of one type."""

    gpu: str
    tp: int
    dp: int
    kv_dtype: str

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    @property
    def parts(self) -> tuple[str, int, int, str]:
        """The first fields of a `FleetSpec`."""
        return self.gpu, self.tp, self.dp, self.kv_dtype


@dataclass(frozen=True)
class BoughtTier:
    """The capacity is each replica's, or the whole fleet's if it is shared."""

    kind: str
    capacity_bytes: int
    shared: bool


@dataclass(frozen=True)
class PrefillPool:
    """Servers of the same GPU that only prefill."""

    tp: int
    dp: int
    replicas: int


@dataclass(frozen=True)
class FleetSpec:
    """With a `prefill` pool, `tp`, `dp` and `replicas` describe the servers that decode."""

    gpu: str
    tp: int
    dp: int
    kv_dtype: str
    replicas: int
    routing: str
    max_num_batched_tokens: int
    prefill: PrefillPool | None
    tiers: tuple[BoughtTier, ...]
    gpus: int
    cost_per_hour: float

    @property
    def shape(self) -> ReplicaShape:
        return ReplicaShape(self.gpu, self.tp, self.dp, self.kv_dtype)

    @property
    def servers(self) -> int:
        return self.replicas + (self.prefill.replicas if self.prefill else 0)


@dataclass(frozen=True)
class Trial:
    """One simulation. `latency` is None if it was stopped because too many requests were already late."""

    fleet: FleetSpec
    end: str
    """Which server of the range it ran on: `slow`, `predicted` or `fast`, or one that is kind or unkind to tiers."""
    latency: Figures | None
    meets: bool
    excess: float
    """Its times as a multiple of their limits. For one that was stopped, the load as a multiple of what it bore."""
    work_s: float
    """About how long it takes on one core, counted from its steps and blocks so that no clock is read."""
    too_slow: bool = False
    """Whether even an idle server of this shape would miss the p99 on the requests that were counted."""


@dataclass(frozen=True)
class Exclusion:
    """A shape that no number of replicas can save.

    `binds` is `start` (the engine's refusal is the `reason`), `memory` (for the longest request), or `ttft` or
    `tpot` (on an idle server).
    """

    shape: ReplicaShape
    binds: str
    idle_s: float | None = None
    prompt_tokens: int | None = None
    reason: str = ""
