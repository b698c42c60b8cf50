"""From a search to a decision: the plan, the fleets around it, whether a tier pays, and the room to grow."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from cachecliff.calibration.ranges import Interval, untested, variations, varied
from cachecliff.evidence import Evidence, weakest
from cachecliff.planning import deploy
from cachecliff.planning.figures import Figures, coarse_block_tokens, in_parallel, is_one_burst, range_of
from cachecliff.planning.fleet.fleets import Exclusion, FleetSpec, ReplicaShape, Trial
from cachecliff.planning.fleet.search import Found, Search, any_kind, has_no_tier
from cachecliff.planning.fleet.space import FleetKind, Space
from cachecliff.planning.goal import users_held, with_users
from cachecliff.serving.server import MAX_GPUS
from cachecliff.settings import as_flags
from cachecliff.simulator import Load
from cachecliff.simulator.spec import SERVERS
from cachecliff.simulator.workload import MAX_REQUESTS

GROWTH = (1.05, 1.1, 1.2, 1.35, 1.5, 2.0, 3.0)
RUNNERS_UP = 2
COARSE_EFFORT = 0.5
"""The rest of the time goes to the true blocks."""
SIDE_EFFORT_S = 1.0
"""For each further question, beyond the kinds of fleet that answered the first."""
CHANCE = 7.0
"""Between draws of n requests, a fleet's times differ by up to about this ÷ √n, as a share."""
LONG_REQUESTS, LONG_WORK_S = 30_000, 6.0
"""A simulation that counts this many requests, or takes this much work, is not doubled."""


@dataclass(frozen=True)
class JudgedFleet(FleetSpec):
    """A fleet that was simulated to the end on each server of the range. `latency` is the prediction."""

    role: str
    """`plan`, `one more`, `cheaper`, `no tier`, `runner-up`, `closest`, `fp8 kv` or `twice the users`."""
    latency: Figures
    range: dict[str, Interval]
    misses: tuple[str, ...]
    """Of `memory`, `overloaded`, `ttft` and `tpot`. It is empty if the fleet meets the target."""
    only_range: bool
    """Whether the prediction meets the target, and only an end of the range does not."""
    cost_per_million_tokens: float
    cost_per_million_output_tokens: float
    flags: list[str]
    simulate: list[str]
    """The arguments of `cachecliff` that give these figures again: the log, the `flags` and the load."""
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Allowance:
    """What a prediction must not pass: each target, less the margin if one was given."""

    ttft_p99_s: float
    tpot_s: float | None
    margin: float | None


@dataclass(frozen=True, kw_only=True)
class Decision:
    plan: JudgedFleet | None = None
    frontier: tuple[JudgedFleet, ...] = ()
    """The plan and the fleets around it, cheapest first."""
    limits: Allowance
    requests: int
    past_context: int
    evidence: Evidence
    offers: dict[str, tuple[str, ...]]
    """The `gpus` and `tiers` with their prices, as they were typed."""
    alternatives: tuple[JudgedFleet, ...] = ()
    without_tier: JudgedFleet | None = None
    saving_per_hour: float | None = None
    tier_verdict: str | None = None
    """`pays`, `needed`, `does not pay` or `too close to call`. None if no tier could be tried."""
    saving_range_per_hour: Interval | None = None
    with_fp8_kv: JudgedFleet | None = None
    """The cheapest that was found with FP8 KV, unless that was on offer."""
    holds_traffic: float | None = None
    """The largest of `GROWTH` times the users that the plan holds, or 1. None if the load is one burst."""
    for_twice: JudgedFleet | None = None
    untested: tuple[str, ...] = ()
    excluded: tuple[Exclusion, ...] = ()
    kinds: int = 0
    kinds_searched: int = 0
    coarse_block_tokens: int | None = None
    """Set if the kinds of fleet were compared with blocks this large, and only the best with the true ones."""
    candidates: tuple[Trial, ...] = ()


def _run_in_full(space: Space, fleets: Iterable[FleetSpec]) -> list[Trial]:
    return space.trials(product(fleets, ("predicted", "slow", "fast")), to_the_end=True)


def _judged(space: Space, fleet: FleetSpec, role: str) -> JudgedFleet:
    trials = _run_in_full(space, [fleet])
    runs = [trial.latency for trial in trials if trial.latency]
    misses, keys = space.goal.misses(runs[: len(space.ends)]), space.keys(fleet)
    if not all(trial.latency for trial in trials[: len(space.ends)]):
        misses = ("memory",)  # On one of them no request fits.
    flags, model = as_flags(keys, *SERVERS), str(keys["model"])
    return JudgedFleet(
        **vars(fleet),
        role=role,
        latency=runs[0],
        range=range_of(runs),
        misses=misses,
        only_range=bool(misses) and trials[0].meets,
        cost_per_million_tokens=fleet.cost_per_hour / runs[0].tokens_per_s / 3600 * 1e6,
        cost_per_million_output_tokens=fleet.cost_per_hour / runs[0].output_tokens_per_s / 3600 * 1e6,
        flags=flags,
        simulate=["simulate", *space.question.log, *flags, *as_flags(keys, Load)],
        settings=tuple(deploy.settings(space.deployment(fleet), space.workload, model)),
    )


def coarse_copy(space: Space) -> Space:
    """The space itself, unless larger blocks would make it much quicker to search."""
    block_tokens = coarse_block_tokens(space.workload, space.servers.values())
    return space.changed(block_size=block_tokens) if block_tokens and not space.block_tokens else space


def _refined(space: Space, guide: Search) -> Search:
    """The best kind with no tier and the best with one, searched again from where the guide ended."""
    hints = {kind: best[1] for kind in guide.trials if (best := guide.cheapest(kind.__eq__))}
    search = Search(space, hints=hints)
    by_cost = sorted(hints, key=lambda kind: hints[kind].cost_per_hour)
    bare, tiered = ([kind for kind in by_cost if bool(kind.tiers) is has] for has in (False, True))
    # Each step waits for the last, so the likely ones are taken ahead, side by side.
    ahead = [hints[kind] for kind in (*bare[:1], *tiered[:1])]
    ahead += [fleet for kind in bare[:1] for _, fleet in _with_less(space, kind, hints[kind])]
    space.trials(product(ahead, space.ends[:1]))
    for kinds, among in ((bare, has_no_tier), (tiered, any_kind)):
        for kind in kinds:
            search.settle([kind], among)
            if search.cheapest(among):
                break
    # The guide tried tiers only below the cost of its own best. If the true blocks cost more, a tier may yet pay.
    best = search.cheapest()
    if bare and not tiered and (not best or best[1].cost_per_hour > hints[bare[0]].cost_per_hour):
        search.settle([kind for kind in guide.like(best[0] if best else bare[0]) if kind.tiers], any_kind)
    return search


def _with_less(space: Space, kind: FleetKind, fleet: FleetSpec) -> Iterator[Found]:
    """One server fewer, and the next smaller tiers."""
    if fleet.servers > 1 + bool(fleet.prefill):
        yield kind, space.fleet(kind, fleet.servers - 1, fleet.tiers)
    others = (space.fleet(kind, fleet.servers, tiers) for tiers in space.choices(kind.shape, kind.tiers))
    if cheaper := [other for other in others if other.cost_per_hour < fleet.cost_per_hour]:
        yield kind, max(cheaper, key=lambda other: other.cost_per_hour)
    elif fleet.tiers:
        yield (bare := replace(kind, tiers=())), space.fleet(bare, fleet.servers, ())


def _cheaper(search: Search, most: int, hopeful: Found | None) -> list[FleetSpec]:
    """Those with a little less than the plan or the best with no tier, and the `hopeful` if it costs less.

    One that passes takes its place.
    """
    space, best = search.space, search.cheapest()
    leaders = filter(None, (best, search.cheapest(has_no_tier)))
    near = list(dict.fromkeys(less for one in leaders for less in _with_less(space, *one)))[:most]
    if hopeful and (not best or hopeful[1].cost_per_hour < best[1].cost_per_hour):
        near.append(hopeful)
    _run_in_full(space, dict.fromkeys(fleet for _, fleet in near))
    for kind, fleet in near:
        if all(space.trial(fleet, end).meets for end in space.ends):
            search.note(kind, space.trial(fleet, space.ends[0]))
            return _cheaper(search, most, hopeful)
    return [fleet for _, fleet in near]


def _longer(search: Search, cheaper: list[FleetSpec]) -> Space | None:
    """The space with a longer load, if that would change whether one of the deciding fleets meets the target.

    Sessions are drawn at random, so a fleet near its limit can pass or miss by chance. The time is doubled for
    such fleets until they are clear of it, or a simulation is too long.
    """
    space = search.space
    leaders = [fleet for _, fleet in filter(None, (search.cheapest(), search.cheapest(has_no_tier)))]
    each = ([space.trial(fleet, end) for end in space.ends] for fleet in dict.fromkeys(leaders + cheaper))
    trials = [max(ends, key=lambda trial: trial.excess) for ends in each]
    met = {trial.fleet: trial.meets for trial in trials}
    while space.workload.load.steady and space.work_s() < LONG_WORK_S * space.market.effort:
        workload, counted = space.workload, space.workload.counted_requests
        near = [trial for trial in trials if abs(trial.excess - 1) < CHANCE / math.sqrt(counted)]
        if not near or counted >= LONG_REQUESTS * space.market.effort:
            break
        load = replace(workload.load, repeat=math.ceil(2 * counted / workload.trace.requests))
        space = space.changed(replace(workload, load=load).scaled(1), repeat=load.repeat)
        trials = space.trials([(trial.fleet, trial.end) for trial in near])
        if any(trial.meets != met[trial.fleet] for trial in trials):
            return space
    return None


def _again(search: Search, guide: Search, end: str) -> Search:
    """The same question on another server of the range, from the kinds that answered it."""
    hints = dict(filter(None, (search.cheapest(has_no_tier), search.cheapest())))
    again = Search(guide.space, (end,), hints)
    kinds = dict.fromkeys([*(other for kind in hints for other in search.like(kind)), *guide.trials])
    for tiered, among in ((False, has_no_tier), (True, any_kind)):
        again.settle([kind for kind in hints if bool(kind.tiers) is tiered], among)
        again.settle(
            guide.ordered(kind for kind in kinds if bool(kind.tiers) is tiered), among, SIDE_EFFORT_S
        )
    return again


def _saving(search: Search) -> float:
    best, bare = search.cheapest(), search.cheapest(has_no_tier)
    return round((bare[1].cost_per_hour if bare else math.inf) - best[1].cost_per_hour, 6) if best else 0.0


def _verdict(savings: list[float]) -> str:
    if min(savings) > 0:
        return "needed" if math.isinf(min(savings)) else "pays"
    return "too close to call" if max(savings) > 0 else "does not pay"


def _side_plan(
    space: Space, first: dict[FleetKind, FleetSpec], others: list[FleetKind], role: str
) -> JudgedFleet | None:
    """The cheapest in another space, beginning with a guess."""
    search, known = Search(space, hints=first), {kind for _, kind in space.kinds}
    search.settle([kind for kind in first if kind in known], any_kind)
    search.settle([kind for kind in others if kind in known], any_kind, SIDE_EFFORT_S)
    return (best := search.cheapest()) and _judged(space, best[1], role)


def _with_fp8_kv(guide: Search, best: Found | None) -> JudgedFleet | None:
    space = guide.space
    if any(shape.kv_dtype == "fp8" for shape in space.servers):
        return None
    question = replace(space.question, market=replace(space.market, kv_dtype=("fp8",)))
    smaller = Space(question, space.workload, space.tell)

    def in_fp8(kind: FleetKind) -> FleetKind:
        prefill = kind.prefill and (replace(kind.prefill[0], kv_dtype="fp8"), kind.prefill[1])
        return replace(kind, shape=replace(kind.shape, kv_dtype="fp8"), prefill=prefill)

    usual = [in_fp8(kind) for kind in guide.ordered(kind for n, kind in space.kinds if not n)]
    others = [*usual, *(kind for n, kind in smaller.kinds if not n and kind not in usual)]
    return _side_plan(smaller, {in_fp8(best[0]): best[1]} if best else {}, others, "fp8 kv")


def _growth(guide: Search, kind: FleetKind, fleet: FleetSpec) -> tuple[float | None, JudgedFleet | None]:
    space, workload = guide.space, guide.space.workload
    if is_one_burst(workload) or (GROWTH[-1] + 1) * workload.requests > MAX_REQUESTS:
        return None, None
    deployment = space.deployment(fleet)
    if space.goal.margin is None:
        deployment = varied(deployment, variations(workload, deployment)[0])
    twice = workload.scaled(2)
    larger = space.changed(
        twice, users=twice.load.users, repeat=twice.load.repeat if twice.load.repeat > 1 else None
    )
    guess = {kind: space.fleet(kind, 2 * fleet.servers, fleet.tiers)}
    held = users_held(deployment, partial(with_users, workload), space.goal, GROWTH)
    return max(1.0, held), _side_plan(larger, guess, guide.ordered(guide.like(kind))[:3], "twice the users")


def _runners_up(search: Search) -> list[FleetSpec]:
    """For each of the next most promising shapes, its own cheapest fleet, tuned as the plan is or as usual."""
    if not (best := search.cheapest()):
        return []
    plan = best[0]
    others = [
        kind
        for departures, kind in reversed(search.space.kinds)
        if kind.shape != plan.shape and kind.tiers in (plan.tiers, ())
        if not departures or kind.tuning == plan.tuning
    ]
    found = []
    for shape in list(dict.fromkeys(kind.shape for kind in search.ordered(others)))[:RUNNERS_UP]:
        among = partial(_has_shape, shape)
        search.settle(list(filter(among, others)), among)
        found += [own[1]] if (own := search.cheapest(among)) else []
    return found


def _has_shape(shape: ReplicaShape, kind: FleetKind) -> bool:
    return kind.shape == shape


def _closest(guide: Search, hopeful: Found | None) -> FleetSpec | None:
    """The cheapest fleet that only the range fails, or else the cheapest of those that miss by least."""
    if hopeful:
        return hopeful[1]
    least = min((trial.excess for trial in guide.every_trial), default=0)
    near = (trial.fleet for trial in guide.every_trial if trial.excess <= 1.05 * least)
    return min(near, key=lambda fleet: fleet.cost_per_hour, default=None)


def _frontier(space: Space, roles: dict[FleetSpec, str]) -> dict[FleetSpec, JudgedFleet]:
    """Cheapest first, without any that serves no request."""
    predicted = (trial for trial in _run_in_full(space, roles) if trial.end == "predicted" and trial.latency)
    fleets = sorted((trial.fleet for trial in predicted), key=lambda fleet: fleet.cost_per_hour)
    return {fleet: _judged(space, fleet, roles[fleet]) for fleet in fleets}


def _without_a_plan(space: Space) -> Decision:
    goal, market, workload = space.goal, space.market, space.workload
    return Decision(
        limits=Allowance(goal.ttft_limit_s, goal.target_tpot and goal.tpot_limit_s, goal.margin),
        requests=workload.counted_requests,
        past_context=space.past_context,
        evidence=weakest([workload.trace.evidence, Evidence.MODELLED]),
        offers={"gpus": market.gpus, "tiers": market.tiers},
    )


def decide(space: Space, coarse: Space | None = None) -> tuple[Decision, Space]:
    """Also gives the space that settled it, whose load may be longer. `coarse` is the caller's `coarse_copy`."""
    if not space.can_plan:
        return _without_a_plan(space), space
    space.refuse_what_cannot_start()
    coarse = coarse or coarse_copy(space)
    exact = coarse is space
    guide = Search(coarse, space.ends if exact else space.ends[:1])
    guide.run(1 if exact else COARSE_EFFORT)
    search = guide if exact else _refined(space, guide)
    runners_up = _runners_up(search) if exact else []
    predicted = _again(search, guide, "predicted") if space.goal.margin is None else search
    # With true blocks that are slow to simulate, fewer fleets are shown beside the plan.
    hopeful = predicted.cheapest() if exact or not search.cheapest() else None
    cheaper = _cheaper(search, 4 if exact else 1, hopeful)
    if longer := _longer(search, cheaper):
        return decide(longer)
    searched = replace(
        _without_a_plan(space),
        excluded=tuple(why[0] for why in space.excluded.values() if why),
        kinds=len(coarse.kinds),
        kinds_searched=sum(kind in guide.trials for _, kind in coarse.kinds),
        coarse_block_tokens=None if exact else coarse.block_tokens,
        candidates=tuple({one.fleet: one for one in (*guide.every_trial, *search.every_trial)}.values()),
    )
    if not (best := search.cheapest()):
        closest = _closest(guide, hopeful)
        frontier = _frontier(space, {closest: "closest"} if closest else {})
        return replace(searched, frontier=(*frontier.values(),), with_fp8_kv=_with_fp8_kv(guide, None)), space

    (kind, fleet), bare = best, search.cheapest(has_no_tier)
    missed = (trial for trial in search.every_trial if trial.fleet.cost_per_hour < fleet.cost_per_hour)
    if exact and (nearest := min(missed, key=lambda trial: trial.excess, default=None)):
        cheaper.append(nearest.fleet)
    roles = dict.fromkeys(cheaper, "cheaper") | dict.fromkeys(runners_up, "runner-up")
    roles[space.fleet(kind, min(fleet.servers + 1, MAX_GPUS), fleet.tiers)] = "one more"
    if bare:
        roles[bare[1]] = "no tier"
    frontier = _frontier(space, roles | {fleet: "plan"})

    tiers, savings = any(kind.tiers for _, kind in space.kinds), [_saving(search), _saving(predicted)]
    questions: list[Callable[[], Any]] = [partial(_growth, guide, *best), partial(_with_fp8_kv, guide, best)]
    if tiers and _verdict(savings) != "too close to call":
        questions.append(partial(_again, search, guide, "unkind" if fleet.tiers else "kind"))
    (holds_traffic, for_twice), with_fp8_kv, *far_end = in_parallel(lambda ask: ask(), questions)
    savings += map(_saving, far_end)
    decision = replace(
        searched,
        plan=frontier[fleet],
        frontier=tuple(frontier.values()),
        alternatives=tuple(one for one in frontier.values() if one.role in ("runner-up", "no tier")),
        without_tier=bare and frontier[bare[1]],
        saving_per_hour=bare and savings[0],
        tier_verdict=_verdict(savings) if tiers else None,
        saving_range_per_hour=Interval.around(savings) if tiers and math.isfinite(max(savings)) else None,
        with_fp8_kv=with_fp8_kv,
        holds_traffic=holds_traffic,
        for_twice=for_twice,
        untested=untested(space.deployment(fleet), space.workload),
    )
    return decision, space
