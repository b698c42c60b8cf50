"""What an assumed workload and a log have in common: each can say how any sizes of the tiers would serve it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from cachecliff.calibration.ranges import Interval, simulate_range, untested
from cachecliff.closed_form.retrieval import Hierarchy, effective_tier
from cachecliff.closed_form.working_sets import Running
from cachecliff.evidence import Evidence
from cachecliff.planning.figures import Figures, in_parallel, range_of
from cachecliff.planning.sizing.least_cost import Sizes, SizeSearch, round_steps
from cachecliff.planning.sizing.options import (
    Collapse,
    MapCell,
    Outcome,
    Purchase,
    ReusePoint,
    TierOption,
    TierTarget,
)
from cachecliff.serving.accuracy import untested_of
from cachecliff.simulator import Deployment, Run, Workload, simulate
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.scenario import Scenario

HOLDS_SHARE, COLLAPSED_SHARE = 0.99, 0.5
MAP_BYTES_PER_S = (1e9, 3e9, 1e10, 3e10, 1e11, 3e11, 1e12)
UNLIMITED_BYTES_PER_S = 1e18
BINDING_GAIN = 0.02
"""Capacity or bandwidth binds if lifting it cuts the TTFT by this share."""
LEAST_TIER_BYTES = 32 * 10**9
"""One module of a server's memory. Less of it above a drive would help only as a buffer for writes."""


class Sizer(ABC):
    """Sizes here start with the HBM that running requests leave free, and go on with each tier's."""

    workload: Workload | None
    """None if it is too large to simulate."""
    running: Running
    workload_reuse: float
    """γ: the reuse with no limit on capacity."""
    working_set_bytes: dict[str, int]
    everything_bytes: int
    """A size at which any tier, or HBM, holds all that is ever cached."""
    requests_per_s: float | None
    evidence: Evidence
    is_log = False
    simulates = False
    """Whether each size that is tried takes a simulation."""

    def __init__(self, scenario: Scenario, deployment: Deployment) -> None:
        pool = deployment.pools[0]  # Of a split fleet, the prefill pool has the tiers.
        assert pool.server
        self.scenario, self.deployment = scenario, deployment
        self.server, self.replicas = pool.server, pool.replicas
        self.collapse, self._service_s = cache(self._collapse), cache(self._unqueued_ttft_s)

    @abstractmethod
    def outcome(self, sizes: Sizes, with_throughput: bool = True) -> Outcome: ...

    @abstractmethod
    def simulated(self, sizes: Sizes) -> Figures | None: ...

    @abstractmethod
    def reuse_at(self, cache_bytes: int) -> ReusePoint: ...

    @abstractmethod
    def _collapse(self, sizes: Sizes) -> Collapse | None: ...

    @abstractmethod
    def _unqueued_ttft_s(self, depth: int, capacity_bytes: int, delivered_bytes_per_s: float | None) -> float:
        """With this tier changed, and none below it. None keeps its own rate."""

    @abstractmethod
    def variants(self, sizes: Sizes) -> Iterator[tuple[dict[str, Any], Outcome]]:
        """The outcome with one thing changed, after the keys that change it."""

    @property
    def given(self) -> Sizes:
        stated = self.scenario.gpu_cache_bytes
        free = self.running.free_bytes if stated is None else stated
        return (round(free), *(tier.capacity_bytes for tier in self.deployment.tiers))

    def down_to(self, depth: int, size: int) -> Sizes:
        """The given sizes above this depth, `size` at it, and nothing below."""
        return (*self.given[:depth], size, *(0,) * (len(self.given) - depth - 1))

    def hierarchy(self, sizes: Sizes) -> Hierarchy:
        """As one replica has it, so a shared tier is divided between them."""
        tiers = tuple(
            replace(
                effective_tier(self.server, tier),
                capacity_bytes=size / (self.replicas if tier.shared else 1),
            )
            for tier, size in zip(self.deployment.tiers, sizes[1:], strict=True)
        )
        return Hierarchy(float(sizes[0]), tiers, self.scenario.placement, self.server.storage.tier_copies)

    def reach_bytes(self, sizes: Sizes) -> list[int]:
        return [round(float(size)) for size in self.hierarchy(sizes).reach_bytes(self.server.kv_copies)]

    def deployment_at(self, sizes: Sizes) -> Deployment:
        """An engine has one pool in HBM, so a GPU cache of another size adds to what running requests take."""
        assert self.workload
        bought = zip(self.deployment.tiers, sizes[1:], strict=True)
        tiers = tuple(tier.model_copy(update={"capacity_bytes": size}) for tier, size in bought if size)
        if sizes[0] == round(self.running.free_bytes) and self.scenario.gpu_cache_bytes is None:
            return replace(self.deployment, tiers=tiers)
        trace, running, ranks = self.workload.trace, self.running, self.server.dp
        layout = layout_of(self.deployment, trace.block_tokens)
        longest = np.max(self.workload.prompt_tokens + self.workload.output_tokens) + layout.block_tokens
        pinned = max(
            running.requests * running.request_bytes / ranks, self.server.storage.running_bytes(longest)
        )
        blocks = math.ceil((sizes[0] / ranks + pinned) / layout.lanes[0].hbm_bytes) + 1
        return replace(self.deployment, tiers=tiers, gpu_blocks=blocks, block_tokens=layout.block_tokens)

    def run(self, sizes: Sizes, **changes: Any) -> Run:
        assert self.workload
        return simulate(replace(self.deployment_at(sizes), **changes), self.workload)

    def binds(self, depth: int, size: int, rate: float | None = None) -> str:
        sizes, rates = (size, self.everything_bytes), (rate, UNLIMITED_BYTES_PER_S)
        now_s, faster_s, larger_s, both_s = (self._service_s(depth, *pair) for pair in product(sizes, rates))
        if min(larger_s, faster_s) <= now_s * (1 - BINDING_GAIN):
            return "capacity" if larger_s < faster_s else "bandwidth"
        return "both" if both_s <= now_s * (1 - 2 * BINDING_GAIN) else "neither"

    def capacity_bandwidth_map(self) -> tuple[MapCell, ...]:
        """For a log each cell is a simulation, so it has fewer."""
        top, stride = max(sum(self.working_set_bytes.values()), 1e6), 3 if self.is_log else 1
        sizes, rates = round_steps(top / 100, top)[::stride], MAP_BYTES_PER_S[::stride]

        def cell(pair: tuple[int, float]) -> MapCell:
            return MapCell(*pair, self._service_s(1, *pair), self.binds(1, *pair))

        return tuple(in_parallel(cell, product(sizes, rates)))

    def range_at(self, sizes: Sizes) -> dict[str, Interval]:
        assert self.workload
        ranged = simulate_range(self.deployment_at(sizes), self.workload)
        return range_of([Figures.of(run) for run in (ranged.run, *ranged.varied)])

    def untested(self, sizes: Sizes) -> tuple[str, ...]:
        if self.is_log and self.workload:
            return untested(self.deployment_at(sizes), self.workload)
        assert self.scenario.workload
        bought = [tier for tier, size in zip(self.deployment.tiers, sizes[1:], strict=True) if size]
        return untested_of(self.server, self.scenario.workload.prompt_tokens, bought)

    def meets(self, sizes: Sizes, target: TierTarget) -> bool:
        """Reuse counts only if loading it beats recomputing it."""
        one = self.outcome(sizes, with_throughput=False)
        reused = one.reuse - one.recomputed_share >= (target.reuse or 0) - 1e-12
        return one.sustainable and reused and (not target.timed or self._is_timely(sizes, target))

    @abstractmethod
    def _is_timely(self, sizes: Sizes, target: TierTarget) -> bool: ...

    def search(self, target: TierTarget, above: Sizes = ()) -> SizeSearch:
        """One that simulates each size stops within 2% for a log, and 5% for an assumed workload.

        `above` are the sizes that stay as they are. With none, the search is for HBM's.
        """

        def enough(sizes: Sizes) -> bool:
            return self.meets((*above, *sizes), target)

        if not self.simulates:
            return SizeSearch(enough)
        tolerance, most_boxes = (0.04, 16) if self.is_log else (0.1, 4)
        return SizeSearch(enough, tolerance, most_boxes, LEAST_TIER_BYTES if above else 0)

    def ways(self, target: TierTarget) -> list[Sizes]:
        """The cheapest sizes that meet the target, and then each other tier that would alone."""
        found = self.search(target, self.given[:1]).ways(self.deployment.tiers, self.everything_bytes)
        return [(self.given[0], *way) for way in found]

    def option(self, sizes: Sizes, target: TierTarget, in_full: bool = True) -> TierOption:
        tiers, replicas = self.deployment.tiers, self.replicas
        bought = tuple(
            Purchase(
                tier.kind, size, None if tier.price_per_byte is None else tier.price_per_byte * size, depth
            )
            for depth, (tier, size) in enumerate(zip(tiers, sizes[1:], strict=True), 1)
            if size
        )
        shares = ((one.cost or 0) / (replicas if tiers[one.depth - 1].shared else 1) for one in bought)
        meets = self.meets(sizes, target)
        seen = self.simulated(sizes) if self.is_log or (target.timed and meets and in_full) else None
        return TierOption(
            sizes_bytes=sizes,
            tiers=bought,
            cost=None if any(one.cost is None for one in bought) else float(sum(shares)),
            meets=meets and not (seen and target.timed and not target.met_by(seen)),
            outcome=self.outcome(sizes, in_full),
            simulated=seen,
            bounds=self.reuse_at(self.reach_bytes(sizes)[-1]),
            collapse=self.collapse(sizes),
        )
