"""Find the cheapest fleet that meets the target, with few simulations.

Fleets that differ only in replicas and tier sizes form a line. A fleet that meets the target rules out every
dearer one, and a clear miss rules out those on its line that have no more of anything. The others are
simulated. All lines take one step in each round, so the answer does not depend on the number of cores.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from cachecliff.planning.fleet.candidates import Fleet, Trial
from cachecliff.planning.fleet.space import Line, Space

# A line can hover just past the target however large it grows. It is given up after this many near misses, or
# after as many as simulate this many prompt tokens if that is more.
NEAR_MISSES, NEAR_MISS_TOKENS = 8, 200_000_000

Progress = Callable[[int, float], None]
"""Takes the number of fleets simulated, and the least cost so far."""


def cheapest(trials: Iterable[Trial]) -> Trial | None:
    met = [trial for trial in trials if trial.meets]
    return min(met, key=lambda trial: trial.fleet.cost_per_hour, default=None)


def _least_cost(trials: Iterable[Trial]) -> float:
    return best.fleet.cost_per_hour if (best := cheapest(trials)) else math.inf


def _has_no_more(fleet: Fleet, other: Fleet) -> bool:
    sizes = zip(fleet.tiers, other.tiers, strict=True)
    return fleet.replicas <= other.replicas and all(a.capacity_bytes <= b.capacity_bytes for a, b in sizes)


def _next_fleet(line: Line, bound: float, tried: dict[Fleet, Trial], patience: int) -> Fleet | None:
    """The replicas are settled first, with the largest tiers. Then the tiers shrink."""
    if sum(not (trial.meets or trial.clear_miss) for trial in tried.values()) >= patience:
        return None
    misses = [fleet for fleet, trial in tried.items() if trial.clear_miss]
    too_few = max([0, *(fleet.replicas for fleet in misses if fleet.tiers == line.largest)])
    counts = [
        replicas
        for replicas in line.replicas
        if replicas > too_few and line.fleet(replicas, line.smallest).cost_per_hour < bound
    ]
    if untried := [replicas for replicas in counts if line.fleet(replicas, line.largest) not in tried]:
        if cheapest(tried.values()):
            replicas = untried[len(untried) // 2]
        elif math.isfinite(bound):
            replicas = untried[-1]
        else:
            wanted = max([line.likely_replicas, *(math.ceil(1.6 * fleet.replicas) for fleet in tried)])
            replicas = next((replicas for replicas in untried if replicas >= wanted), untried[-1])
        return line.fleet(replicas, line.largest)
    for replicas in counts:
        fleets = [
            fleet
            for fleet in (line.fleet(replicas, tiers) for tiers in line.tier_choices)
            if fleet.cost_per_hour < bound
            and fleet not in tried
            and not any(_has_no_more(fleet, miss) for miss in misses)
        ]
        if fleets:
            return sorted(fleets, key=lambda fleet: fleet.cost_per_hour)[len(fleets) // 2]
    return None


def in_parallel(function: Callable[..., Trial], *arguments: Sequence[object]) -> list[Trial]:
    """Threads are enough, because a simulation releases the interpreter's lock."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        return list(pool.map(function, *arguments))
    finally:
        pool.shutdown(cancel_futures=True)


class Search:
    def __init__(self, space: Space, known: Iterable[Trial] = (), progress: Progress | None = None) -> None:
        self.space, self._progress = space, progress
        self.trials = list(known)
        tokens = int(space.workload.prompt_tokens.sum())
        self._patience = max(NEAR_MISSES, NEAR_MISS_TOKENS // max(tokens, 1))

    def explore(self, lines: Sequence[Line], rivals: Callable[[Line, Fleet], bool]) -> None:
        """Go on until no fleet on these lines could be cheaper than the cheapest of the line's rivals."""
        while lines:
            steps = {}
            # Whether a request fits in a replica does not depend on the rest of the fleet.
            too_small = {trial.fleet.shape for trial in self.trials if trial.rejected}
            for line in (line for line in lines if line.shape not in too_small):
                bound = _least_cost(trial for trial in self.trials if rivals(line, trial.fleet))
                tried = {trial.fleet: trial for trial in self.trials if line.holds(trial.fleet)}
                if fleet := _next_fleet(line, bound, tried, self._patience):
                    steps[line] = fleet
            lines = list(steps)
            self.trials += in_parallel(self.space.evaluate, list(steps.values()))
            if self._progress:
                self._progress(len(self.trials), _least_cost(self.trials))

    def run(self) -> list[Trial]:
        """Settles the cheapest fleet, and the cheapest with no tier. The first router sets the bar for the rest."""
        lines, first = self.space.lines(), self.space.routings[0]
        bare, tiered = ([line for line in lines if bool(line.largest) is has] for has in (False, True))
        self.explore(
            [line for line in bare if line.routing == first],
            lambda line, fleet: fleet.shape == line.shape and not fleet.tiers,
        )
        self.explore(bare, lambda _, fleet: not fleet.tiers)
        self.explore([line for line in tiered if line.routing == first], lambda *_: True)
        self.explore(tiered, lambda *_: True)
        return self.trials
