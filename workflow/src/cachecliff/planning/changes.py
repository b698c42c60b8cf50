"""What to change on a fleet that one owns: the changes that need no new GPU, and what each one gains."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

from cachecliff import settings
from cachecliff.calibration.ranges import Change, Ranged, changes, variations, varied
from cachecliff.errors import InputError
from cachecliff.hardware.specs import tier_fields
from cachecliff.planning.figures import Figures, coarse_block_tokens, in_parallel, is_one_burst
from cachecliff.planning.fleet.question import HOST_MEMORY, listed
from cachecliff.planning.fleet.space import BUDGETS, PREFILL_SHARES, SPLITS, routers_to_try
from cachecliff.planning.goal import Goal, users_held, with_users
from cachecliff.serving.storage import NODE_GPUS
from cachecliff.serving.variation import Variation
from cachecliff.settings import Keys
from cachecliff.simulator import Deployment, Load, Run, Workload, simulate, workload_of
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import deployment_of
from cachecliff.simulator.workload import MAX_REQUESTS
from cachecliff.traces import Trace
from cachecliff.units import typed_bytes

USERS = (0.25, 0.5, 0.65, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5, 4.0)
HOST_BYTES_PER_GPU = 128 * 10**9
"""Half of what a node of eight data-centre GPUs usually has."""
TODAY_SLACK = 1.1
"""Without a target, a fleet holds the users that keep its times within this multiple of today's."""
WORTH_KEEPING = 0.98
Choices = dict[object, dict[str, Any]]
"""The settings that each choice changes."""


def _tiers(keys: Keys, now: Deployment, factor: float = 1, kinds: Sequence[str] = ()) -> list[str]:
    """As typed, with each replica's own tiers resized: all of them, or those of these kinds."""
    resized = []
    for tier, typed in zip(now.tiers, listed(keys.get("tiers") or []), strict=True):
        fields = tier_fields(typed) if isinstance(typed, str) else dict(typed)
        stays = tier.shared or (kinds and tier.kind not in kinds)
        size = typed_bytes(round(tier.capacity_bytes * (1 if stays else factor)))
        figures = (f"{key}={value}" for key, value in fields.items() if key not in ("kind", "capacity"))
        resized.append(",".join([f"{tier.kind}={size}", *figures]))
    return resized


def _routers(keys: Keys, now: Deployment) -> Choices:
    names = routers_to_try(now) if now.replicas * now.ranks > 1 or now.prefill_replicas > 1 else ()
    return {name: {"routing": name} for name in names if name != now.routing}


def _splits(keys: Keys, now: Deployment) -> Choices:
    """The same GPUs, and the same host memory for each of them."""
    if not (server := now.server) or now.gpu_blocks:
        return {}
    gpus, found = server.gpus * now.replicas, Choices()
    for tp, dp in product(SPLITS, SPLITS if server.model.experts else (1,)):
        size = tp * dp
        if (tp, dp) == (server.tp, server.dp) or size > max(NODE_GPUS, server.gpus) or gpus % size:
            continue
        changed = found.setdefault((tp, dp), {"tp": tp, "replicas": gpus // size})
        if dp != server.dp:
            changed["dp"] = dp
        if now.prefill_replicas:
            prefill = now.prefill_server or server
            changed |= {"prefill_tp": prefill.tp, "prefill_dp": prefill.dp}
        elif now.tiers:
            changed["tiers"] = _tiers(keys, now, size / server.gpus)
    return found


def _budgets(keys: Keys, now: Deployment) -> Choices:
    own = now.pools[0].max_num_batched_tokens
    return {budget: {"max_num_batched_tokens": budget} for budget in (4096, *BUDGETS) if budget != own}


def _memory_shares(keys: Keys, now: Deployment) -> Choices:
    own = now.pools[-1].gpu_memory_share if now.server and not now.gpu_blocks else 1
    return {share: {"gpu_memory_share": share} for share in (0.9, 0.95) if share > own}


def _host_memory(keys: Keys, now: Deployment) -> Choices:
    if not now.server:
        return {}
    if any(tier.kind in HOST_MEMORY and not tier.shared for tier in now.tiers):
        return {"twice": {"tiers": _tiers(keys, now, 2, HOST_MEMORY)}}
    size = typed_bytes(HOST_BYTES_PER_GPU * (now.prefill_server or now.server).gpus)
    return {"some": {"tiers": [f"ddr={size}", *_tiers(keys, now)]}}


def _fp8_kv(keys: Keys, now: Deployment) -> Choices:
    return {"fp8": {"kv_dtype": "fp8"}} if now.server and now.server.kv_dtype != "fp8" else {}


def _prefill_pools(keys: Keys, now: Deployment) -> Choices:
    if now.prefill_server and now.prefill_server != now.server:
        return {}
    servers = now.replicas + now.prefill_replicas
    counts = {share: min(math.floor(share * servers + 0.5), servers - 1) for share in (0, *PREFILL_SHARES)}
    return {
        share: {"prefill_replicas": count, "replicas": servers - count}
        for count, share in {count: share for share, count in counts.items()}.items()
        if count != now.prefill_replicas
    }


LEVERS: dict[str, Callable[[Keys, Deployment], Choices]] = {
    "router": _routers,
    "split": _splits,
    "token budget": _budgets,
    "memory share": _memory_shares,
    "host memory": _host_memory,
    "FP8 KV": _fp8_kv,
    "split prefill": _prefill_pools,
}


@dataclass(frozen=True, eq=False)
class Side:
    """One deployment of a comparison. `changed` are the settings in which it differs from the base."""

    lever: str
    """A key of `LEVERS`, or `together`, `given` or `base`."""
    changed: Keys
    keys: Keys
    ranged: Ranged
    change: dict[str, Change] | None
    users_held: float | None
    """As a multiple of the load's. It is 0 if a quarter are too many, and None if the load is one burst."""
    misses: tuple[str, ...] | None
    """Of the target, if there is one."""


def merged(keys: Keys, changed: Keys) -> dict[str, Any]:
    """`--tier none` takes the tiers away, and `--prefill-replicas 0` all that describes the prefill pool."""
    both = {**keys, **changed}
    if [str(tier).lower() for tier in listed(both.get("tiers") or [])] == ["none"]:
        del both["tiers"]
    if str(changed.get("prefill_replicas")) == "0":
        return {key: value for key, value in both.items() if not key.startswith(("prefill_", "kv_link"))}
    return both


class Comparer:
    """Runs deployments on one log, each at most once."""

    def __init__(
        self, trace: Trace, keys: Keys, goal: Goal, tell: Callable[[Keys], None] | None = None
    ) -> None:
        self._trace, self._keys, self.goal, self._tell = trace, keys, goal, tell
        self._workload = cache(partial(workload_of, trace))
        self._runs: dict[tuple[str, Variation | None], Run] = {}
        self._more_users = cache(with_users)
        deployment, workload = self._parts({})
        coarse = (
            None if "block_size" in keys else coarse_block_tokens(workload, filter(None, [deployment.server]))
        )
        self._rough = {"block_size": coarse} if coarse and not deployment.gpu_blocks else {}
        self.has_target = bool(goal.target_p99 or goal.target_tpot)
        if not (today := self._run(self._rough)).served.any():
            raise InputError("this fleet serves none of the requests. `cachecliff simulate` says why.")
        if not self.has_target:
            seen = Figures.of(today)
            self.goal = Goal(
                seen.worst_ttft_p99_s * TODAY_SLACK, seen.worst_tpot_s and seen.worst_tpot_s * TODAY_SLACK, 0
            )

    def _parts(self, changed: Keys) -> tuple[Deployment, Workload]:
        keys = merged(self._keys, changed)
        return deployment_of(keys), self._workload(settings.build(Load, keys))

    def _run(self, changed: Keys, by: Variation | None = None) -> Run:
        if (key := (repr(changed), by)) not in self._runs:
            deployment, workload = self._parts(changed)
            self._runs[key] = simulate(varied(deployment, by) if by else deployment, workload)
            if self._tell:
                self._tell(changed)
        return self._runs[key]

    def _ranged(self, changed: Keys, by: Sequence[Variation]) -> Ranged:
        run, *others = in_parallel(partial(self._run, changed), (None, *by))
        return Ranged(run, tuple(others))

    def _judged_on(self, changed: Keys) -> Variation | None:
        """The server of the range on which the goal must hold: the slow end, unless there is a margin."""
        deployment, workload = self._parts(changed)
        return variations(workload, deployment)[0] if self.goal.margin is None else None

    def _score(self, changed: Keys) -> tuple[float, float]:
        """Lower is better: the requests that were not served, and then a geometric mean of the times."""
        run = self._run(changed, self._judged_on(changed))
        if not run.served.any():
            return run.requests, math.inf
        seen = Figures.of(run)
        mean_s = (seen.worst_ttft_p99_s * seen.ttft_mean_s * (seen.tpot_s or 1) ** 2) ** 0.25
        return run.rejected + run.past_context, mean_s * (self.goal.excess(seen) if self.has_target else 1)

    def _tried(self, changed: Keys) -> tuple[float, float]:
        """A change with which the engine would not start is no choice."""
        with suppress(InputError):
            layout_of(self._parts(changed)[0], None)
            return self._score({**changed, **self._rough})
        return math.inf, math.inf

    def _users_held(self, changed: Keys) -> float | None:
        deployment, workload = self._parts({**self._rough, **changed})
        if is_one_burst(workload):
            return None
        if by := self._judged_on(changed):
            deployment = varied(deployment, by)
        steps = [step for step in USERS if (step + 1) * workload.requests < MAX_REQUESTS]
        return users_held(deployment, partial(self._more_users, workload), self.goal, steps)

    def _side(self, lever: str, changed: Keys, held: float | None) -> Side:
        """Both sides of a change run on the same servers."""
        base, (deployment, workload) = self._parts({})[0], self._parts(changed)
        own, change = self._ranged(changed, variations(workload, deployment)), None
        if changed:
            moves_kv = any(one.tiers or one.prefill_replicas for one in (base, deployment))
            by = variations(workload, base, deployment, crossed=moves_kv)
            change = changes(self._ranged({}, by), self._ranged(changed, by))
        runs = (own.run, *own.varied) if self.goal.margin is None else (own.run,)
        misses = self.goal.misses([Figures.of(run) for run in runs]) if self.has_target else None
        return Side(lever, changed, merged(self._keys, changed), own, change, held, misses)

    def sides(self, options: Sequence[tuple[str, Keys]]) -> list[Side]:
        """The base, and then the options, best first."""
        everything = [("base", {}), *options]
        held = in_parallel(self._users_held, [changed for _, changed in everything])
        base, *others = (self._side(*option, users) for option, users in zip(everything, held, strict=True))

        def rank(side: Side) -> tuple[float, ...]:
            unserved, times = self._score(side.changed)
            return unserved, -(side.users_held or 0), times

        return [base, *sorted(others, key=rank)]

    def best_changes(self) -> list[tuple[str, Keys]]:
        """The best choice for each lever, and then those that help taken together. FP8 KV is left to be asked for."""
        now = self._parts({})[0]
        choices = [
            (lever, *choice) for lever, find in LEVERS.items() for choice in find(self._keys, now).items()
        ]
        scores = in_parallel(self._tried, [changed for _, _, changed in choices])
        best: dict[str, tuple[object, Keys]] = {}
        for place in sorted(range(len(choices)), key=scores.__getitem__):
            score, (lever, label, changed) = scores[place], choices[place]
            if math.isfinite(score[1]):
                best.setdefault(lever, (label, changed))
        together, least, kept = dict[str, Any](), self._tried({}), 0
        for lever, (label, _) in best.items():
            more = LEVERS[lever](merged(self._keys, together), self._parts(together)[0]).get(label)
            if not more or lever == "FP8 KV":
                continue
            if (score := self._tried(together | more)) < (least[0], least[1] * WORTH_KEEPING):
                together, least, kept = together | more, score, kept + 1
        options = [(lever, changed) for lever, (_, changed) in best.items()]
        return [*options, ("together", together)] if kept > 1 else options
