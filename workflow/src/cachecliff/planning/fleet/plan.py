"""From a search to a decision: the fleet, its rivals, its room to grow, and what binds if there is none."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from cachecliff import settings
from cachecliff.evidence import Evidence, weakest
from cachecliff.planning.fleet.candidates import Exclusion, Fleet, Limits, Shape, Trial
from cachecliff.planning.fleet.question import Question
from cachecliff.planning.fleet.search import Progress, Search, cheapest, in_parallel
from cachecliff.planning.fleet.space import Line, Space
from cachecliff.serving.accuracy import ExpectedError, error_of
from cachecliff.simulator import Workload, starts_together, workload_of
from cachecliff.simulator.spec import Load
from cachecliff.simulator.workload import MAX_REQUESTS
from cachecliff.traces import Trace

GROWTH = (1.05, 1.1, 1.2, 1.35, 1.5, 2.0, 3.0)
RUNNERS_UP = 3


@dataclass(frozen=True)
class Decision:
    """Every fleet here was simulated. `best` is None if none met the target."""

    best: Trial | None
    without_tier: Trial | None
    runners_up: tuple[Trial, ...]
    """The cheapest that was found for each of the next best shapes."""
    holds_traffic: float | None
    """The largest multiple of the traffic, among `GROWTH`, up to which the best fleet keeps the target.

    None also if the load is one burst, which has no rate to multiply.
    """
    for_twice: Trial | None
    """The cheapest fleet of the same shape and router for twice the traffic."""
    closest: Trial | None
    """If nothing met the target: the lowest p99 among the largest fleets."""
    limits: Limits
    error: ExpectedError
    excluded: tuple[Exclusion, ...]
    trials: tuple[Trial, ...]
    requests: int
    past_context: int
    evidence: Evidence


def space_of(question: Question, trace: Trace) -> Space:
    return Space(question, workload_of(trace, settings.build(Load, dict(question), warmup=0)))


def _best_of_each_shape(trials: Iterable[Trial]) -> list[Trial]:
    met = sorted((trial for trial in trials if trial.meets), key=lambda trial: trial.fleet.cost_per_hour)
    firsts: dict[Shape, Trial] = {}
    for trial in met:
        firsts.setdefault(trial.fleet.shape, trial)
    return list(firsts.values())


def _like(lines: list[Line], fleet: Fleet) -> list[Line]:
    """The lines with this fleet's router, and with its tiers or none."""
    kinds = [(tier.kind, tier.shared) for tier in fleet.tiers]
    return [
        line
        for line in lines
        if line.routing == fleet.routing
        and [(tier.kind, tier.shared) for tier in line.largest] in ([], kinds)
    ]


def is_one_burst(workload: Workload) -> bool:
    return not workload.clients and (starts_together(workload.trace) or not workload.starts_s.max())


def _holds_traffic(space: Space, fleet: Fleet) -> float:
    """Clients come whole, so their number is rounded up."""
    clients = len(space.workload.starts_s) if space.workload.clients else 0
    factors = [math.ceil(round(clients * more, 6)) / clients if clients else more for more in GROWTH]
    grown = in_parallel(space.evaluate, [fleet] * len(factors), factors)
    return (1.0, *GROWTH)[len(list(takewhile(lambda trial: trial.meets, grown)))]


def _for_twice(space: Space, fleet: Fleet) -> Trial | None:
    keys = {"tp": (fleet.tp,), "dp": (fleet.dp,), "routing": (fleet.routing,)}
    keys |= {"gpus": (space.question.gpus[list(space.gpus).index(fleet.gpu)],)}
    return cheapest(Search(Space(space.question.model_copy(update=keys), space.workload.scaled(2))).run())


def _closest(space: Space) -> Trial | None:
    """Each shape's largest fleet, with every tier and with none."""
    lines = [line for line in space.lines() if line.routing == space.routings[0]]
    most = max((len(line.largest) for line in lines), default=0)
    fleets = [
        line.fleet(line.replicas.stop - 1, line.largest) for line in lines if len(line.largest) in (0, most)
    ]
    trials = in_parallel(lambda fleet: space.evaluate(fleet, to_the_end=True), fleets)
    ranked = [
        (trial.rejected, trial.latency.ttft_p99_s, n) for n, trial in enumerate(trials) if trial.latency
    ]
    return trials[min(ranked)[-1]] if ranked else None


def decide(space: Space, known: Iterable[Trial] = (), progress: Progress | None = None) -> Decision:
    """`known` are the trials of earlier searches over parts of this space."""
    search = Search(space, known, progress)
    holds_traffic = for_twice = None
    closest = None if cheapest(search.run()) else _closest(space)
    if closest and closest.meets:
        # The search gave its line up after many near misses, but the largest fleet on it gets there.
        search.trials.append(closest)
        search.run()
        closest = None
    if best := cheapest(search.trials):
        # The runners-up were searched with no tier, so the nearest two are given the winner's tiers too.
        near = {trial.fleet.shape for trial in _best_of_each_shape(search.trials)[1:3]}
        lines = [line for line in _like(space.lines(), best.fleet) if line.shape in near]
        search.explore(lines, lambda line, fleet: fleet.shape == line.shape)
        best = cheapest(search.trials) or best
        if not is_one_burst(space.workload) and space.workload.requests * GROWTH[-1] <= MAX_REQUESTS:
            holds_traffic, for_twice = _holds_traffic(space, best.fleet), _for_twice(space, best.fleet)
    shape = shown.fleet.shape if (shown := best or closest) else list(space.servers)[-1]
    return Decision(
        best=best,
        without_tier=cheapest(trial for trial in search.trials if not trial.fleet.tiers),
        runners_up=tuple(_best_of_each_shape(search.trials)[1 : 1 + RUNNERS_UP]),
        holds_traffic=holds_traffic,
        for_twice=for_twice,
        closest=closest,
        limits=space.limits(shape),
        error=error_of(space.servers[shape]),
        excluded=tuple(space.excluded.values()),
        trials=tuple(search.trials),
        requests=space.workload.requests,
        past_context=space.past_context,
        evidence=weakest([space.workload.trace.evidence, Evidence.MODELLED]),
    )
