"""Find the cheapest fleet that meets the target, with few simulations.

A fleet that meets it rules out every dearer one, and a clear miss rules out those of its kind that have no more of
anything. The others are simulated, the most promising kinds first, until none is left or the effort is spent. Effort
is counted and not timed, and the kinds step in rounds of a fixed width, so the answer is the same on any machine.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations, product

from cachecliff.planning.fleet.fleets import FleetSpec, ReplicaShape, Trial
from cachecliff.planning.fleet.space import FleetKind, Space

EFFORT_S = 9.0
"""The work that tuning may take, for the fleets with no tier and again for those with one."""
NOISE_S = 0.4
"""A near miss may be chance, so it rules nothing out until near misses of its kind have taken this much work."""
NEAR_TPOT_MISS = 1.05
HEAVY_S = 0.25
Found = tuple[FleetKind, FleetSpec]


def _has_no_more(fleet: FleetSpec, other: FleetSpec) -> bool:
    sizes = zip(fleet.tiers, other.tiers, strict=True)
    return fleet.servers <= other.servers and all(a.capacity_bytes <= b.capacity_bytes for a, b in sizes)


class Search:
    """A fleet must meet the target on each of the `ends`. Only the cheapest so far is tried on any but the first."""

    def __init__(
        self, space: Space, ends: Sequence[str] = (), hints: Mapping[FleetKind, FleetSpec] | None = None
    ) -> None:
        self.space, self.ends, self._hints = space, ends or space.ends, hints or {}
        self.trials: dict[FleetKind, dict[FleetSpec, Trial]] = defaultdict(dict)
        """A kind that is here was searched, even if it took no simulation."""
        self._too_slow: set[ReplicaShape] = set()
        self._met: dict[FleetSpec, FleetKind] = {}
        self._width = 2 if space.work_s() > HEAVY_S else 8

    def cheapest(self, among: Callable[[FleetKind], object] = lambda _: True) -> Found | None:
        """Of two that cost the same, the one with no tier, and then the one that was found first."""
        met = ((kind, fleet) for fleet, kind in self._met.items() if among(kind))
        return min(met, key=lambda pair: (pair[1].cost_per_hour, bool(pair[1].tiers)), default=None)

    @property
    def every_trial(self) -> tuple[Trial, ...]:
        return tuple(trial for trials in self.trials.values() for trial in trials.values())

    def note(self, kind: FleetKind, trial: Trial) -> None:
        self.trials[kind][trial.fleet] = trial
        self._met.pop(trial.fleet, None)
        if trial.too_slow:
            self._too_slow.add(kind.shape)
        if trial.meets:
            self._met[trial.fleet] = kind

    def _clear_misses(self, kind: FleetKind) -> list[FleetSpec]:
        missed = [trial for trial in self.trials[kind].values() if not trial.meets]
        limit_s = self.space.goal.tpot_limit_s
        near = [t for t in missed if t.latency and (t.latency.worst_tpot_s or 0) <= NEAR_TPOT_MISS * limit_s]
        patient = sum(trial.work_s for trial in near) < NOISE_S
        return [trial.fleet for trial in missed if not (patient and trial in near)]

    def _is_hopeless(self, kind: FleetKind, clear_misses: list[FleetSpec]) -> bool:
        """A request does not fit in a replica, or many more servers no longer bring the times nearer the target."""
        if (kind.prefill[0] if kind.prefill else kind.shape) in self._too_slow:
            return True
        ended = [trial for trial in self.trials[kind].values() if trial.latency]
        missed = [trial for trial in ended if trial.fleet in clear_misses and trial.excess > 1.1]
        level = any(
            more.fleet.servers >= 1.5 * fewer.fleet.servers and 1.05 > more.excess / fewer.excess > 0.95
            for fewer, more in permutations(missed, 2)
            if fewer.latency and fewer.latency.worst_ttft_p99_s > self.space.goal.ttft_limit_s
        )
        fits = not any(trial.latency and trial.latency.rejected for trial in ended)
        return not fits or (level and not any(trial.meets for trial in ended))

    def _next_count(self, kind: FleetKind, counts: list[int], bound: float) -> int | None:
        """The number of servers to try next with the largest tiers. None once that is settled."""
        tried, hint = self.trials[kind], self._hints.get(kind)
        largest = self.space.choices(kind.shape, kind.tiers)[-1]
        met = [one.servers for one, trial in tried.items() if trial.meets]
        settled = {one.servers for one, trial in tried.items() if trial.meets or one.tiers == largest}
        untried = [count for count in counts if count not in settled and count < min(met, default=math.inf)]
        if not untried:
            return None
        # A hint is near the answer, so the steps away from it start small.
        if met:
            step = 2 ** (len(met) - 1) if hint else len(untried)
            return untried[max(len(untried) // 2, len(untried) - step)]
        most = max((one.servers for one in tried if one.tiers == largest), default=0)
        alike = (
            trials for other, trials in self.trials.items() if other.shape == kind.shape and other != kind
        )
        if hint:
            wanted = max(hint.servers, most + 2 ** max(0, len(settled) - 1))
        elif math.isinf(bound) and (self._met or not any(alike)):
            wanted = max(self.space.likely_servers(kind.shape), math.ceil(1.6 * most))
        else:
            # Most kinds fail, and the largest fleet that could be of use shows that in one simulation.
            wanted = counts[-1]
        return next((count for count in untried if count >= wanted), untried[-1])

    def _next(self, kind: FleetKind, bound: float) -> FleetSpec | None:
        """The number of servers is settled first, with the largest tiers. Then the tiers shrink."""
        space, tried, misses = self.space, self.trials[kind], self._clear_misses(kind)
        if self._is_hopeless(kind, misses):
            return None
        choices, hint = space.choices(kind.shape, kind.tiers), self._hints.get(kind)
        fleet, largest = partial(space.fleet, kind), choices[-1]
        too_few = max([0, *(miss.servers for miss in misses if miss.tiers == largest)])
        counts = []
        for servers in (servers for servers in space.counts(kind) if servers > too_few):
            if fleet(servers, choices[0]).cost_per_hour >= bound:
                break
            counts.append(servers)
        if hint and not tried and hint.servers in counts and hint.tiers in choices:
            return fleet(hint.servers, hint.tiers)
        if count := self._next_count(kind, counts, bound):
            return fleet(count, largest)
        for servers in counts:
            fleets = [
                one
                for one in (fleet(servers, tiers) for tiers in choices)
                if one.cost_per_hour < bound and one not in tried
                if not any(_has_no_more(one, miss) for miss in misses)
            ]
            if fleets:
                return sorted(fleets, key=lambda one: one.cost_per_hour)[-1 if hint else len(fleets) // 2]
        return None

    def _confirm(self, among: Callable[[FleetKind], object]) -> bool:
        """Whether the cheapest fleet meets the target on the other ends too. If not, it becomes a miss."""
        if not (best := self.cheapest(among)):
            return True
        for trial in self.space.trials(product([best[1]], self.ends[1:])):
            if not trial.meets:
                self.note(best[0], trial)
                return False
        return True

    def settle(
        self, kinds: Sequence[FleetKind], among: Callable[[FleetKind], object], effort_s: float = math.inf
    ) -> float:
        """Go on until none of these kinds could have a fleet that is cheaper than the cheapest `among` all.

        A kind is begun only while effort is left. Returns what is left of it.
        """
        waiting, active = iter(kinds), list[FleetKind]()
        while True:
            best = self.cheapest(among)
            bound = best[1].cost_per_hour if best else math.inf
            # Until some fleet gives a bound, each kind would look for its own from far above.
            steps = {kind: fleet for kind in active if (fleet := self._next(kind, bound))}
            while len(steps) < (self._width if best and effort_s > HEAVY_S * self._width else 2) and (
                kind := next(waiting, None)
            ):
                if effort_s > 0 or kind in self.trials:
                    steps |= {kind: fleet} if (fleet := self._next(kind, bound)) else {}
            if not (active := list(steps)):
                if self._confirm(among):
                    return effort_s
                waiting = iter(kinds)
            trials = self.space.trials(product(steps.values(), self.ends[:1]))
            for kind, trial in zip(steps, trials, strict=True):
                self.note(kind, trial)
                # Giving up with no fleet at all is the worse mistake, so until there is one the effort lasts longer.
                effort_s -= trial.work_s / (1 if best else 3)

    def promise(self, kind: FleetKind) -> float:
        """About what a fleet of this kind would cost that met the target."""
        costs = (
            trial.fleet.cost_per_hour * max(trial.excess, 1) for trial in self.trials.get(kind, {}).values()
        )
        return min(costs, default=math.inf)

    def ordered(self, kinds: Iterable[FleetKind]) -> list[FleetKind]:
        """By the best that was seen of the same shape and tiers. Failing that, a quick shape soon gives a bound."""
        space, seen = self.space, defaultdict[object, float](lambda: math.inf)
        for kind in self.trials:
            for key in ((kind.shape, kind.tiers), kind.shape):
                seen[key] = min(seen[key], self.promise(kind))

        def rank(kind: FleetKind) -> tuple[float, ...]:
            guess = (
                space.likely_servers(kind.shape)
                * space.fleet(replace(kind, prefill=None), 1, ()).cost_per_hour
            )
            return seen[kind.shape, kind.tiers], seen[kind.shape], len(kind.tiers), -kind.shape.tp, guess

        return sorted(kinds, key=rank)

    def run(self, effort: float = 1.0) -> None:
        """Settles the cheapest fleet with no tier and then the cheapest of all, with the same effort for each."""
        space = self.space
        for tiered, among in ((False, has_no_tier), (True, any_kind)):
            effort_s, done = EFFORT_S * space.market.effort * effort, list[FleetKind]()
            for departures in range(3):
                kinds = (kind for n, kind in space.kinds if n == departures and bool(kind.tiers) is tiered)
                done += self.ordered(kinds)
                # Every shape and tier is tried with the usual settings, whatever that takes.
                left_s = self.settle(done, among, effort_s if departures else math.inf)
                effort_s = left_s if departures else effort_s
        self.cross()

    def cross(self) -> None:
        """The best router and budget are tried on every shape, with and without tiers, whatever that takes."""
        for source, among in ((any_kind, has_no_tier), (has_no_tier, any_kind), (any_kind, any_kind)):
            if best := self.cheapest(source):
                tuning = replace(best[0], prefill=None).tuning
                alike = (kind for _, kind in self.space.kinds if kind.tuning == tuning)
                kinds = dict.fromkeys((*self.like(best[0]), *self.ordered(alike)))
                self.settle([kind for kind in kinds if among(kind)], among)

    def like(self, kind: FleetKind) -> list[FleetKind]:
        """The kinds that differ from this one only in their tiers."""
        return [one for _, one in self.space.kinds if (one.shape, one.tuning) == (kind.shape, kind.tuning)]


def any_kind(kind: FleetKind) -> bool:
    return True


def has_no_tier(kind: FleetKind) -> bool:
    return not kind.tiers
