"""Choose the sizes of the tiers for a load, and gather the figures behind that choice."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.hardware.specs import Tier
from cachecliff.planning.figures import in_parallel
from cachecliff.planning.sizing.assumed import WorkloadSizer
from cachecliff.planning.sizing.least_cost import round_steps
from cachecliff.planning.sizing.logged import LogSizer
from cachecliff.planning.sizing.options import Sized, TierOption, TierSizing, TierTarget
from cachecliff.planning.sizing.sizer import Sizer
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.scenario import Scenario
from cachecliff.simulator.spec import deployment_of
from cachecliff.units import round_up

DEFAULT_TARGET_SHARE = 0.95
WORTHWHILE_GAIN = 0.05
"""Without a target, a tier is worth buying if it cuts the TTFT by this share."""
GRID_POINTS = {True: 36, False: 150}
"""By whether each takes a simulation."""
NEAR_THE_ADVICE = (0.5, 2, 0.9, 1.1, 0.75, 1.25, 0.25, 4)


def with_default_tiers(scenario: Scenario) -> Scenario:
    """Storage is left out where LMCache, which keeps it, would leave the engine too little memory to start."""
    if scenario.tiers:
        return scenario
    sizes = {"ddr": f"{256 * scenario.server().tp} GB", "storage": "16 TB"}
    tiers = tuple(Tier.parse({"kind": kind, "capacity": size}, "") for kind, size in sizes.items())
    try:
        layout_of(deployment_of(scenario.keys | {"tiers": tiers}), None)
    except InputError:
        tiers = tiers[:1]
    return scenario.model_copy(update={"tiers": tiers})


def _tier(sizer: Sizer, target: TierTarget, depth: int) -> TierSizing:
    """Depth 0 is HBM."""
    search, given = sizer.search(target, sizer.given[:depth]), sizer.given[depth]
    sizes = search.alone(sizer.given[depth:], sizer.everything_bytes, 0)
    smallest = sizes[0] if sizes else None
    if not depth:
        return TierSizing("hbm", given, None, None, None, None, smallest)
    tier, effective = sizer.deployment.tiers[depth - 1], sizer.hierarchy(sizer.given).tiers[depth - 1]
    return TierSizing(
        kind=tier.kind,
        capacity_bytes=given,
        delivered_bytes_per_s=float(effective.delivered_bytes_per_s),
        delay_s=effective.delay_s,
        price=None if tier.price_per_byte is None else tier.price_per_byte * given,
        binds=sizer.binds(depth, given),
        smallest_bytes=smallest,
    )


def _bar(target: TierTarget, worthwhile: bool) -> TierTarget:
    """The default target asks for reuse only where a tier is worth buying."""
    return target if target.given or worthwhile else replace(target, reuse=None)


def size_tiers(sizer: Sizer, default_tiers: bool) -> Sized:
    deployment, running, free = sizer.deployment, sizer.running, sizer.given[0]
    most = sizer.down_to(1, sizer.everything_bytes)
    gpu_only, unlimited = in_parallel(sizer.outcome, (sizer.down_to(0, free), most))
    keys = sizer.scenario.target
    given = any(value is not None for value in keys.model_dump().values())
    reuse = keys.reuse if given else DEFAULT_TARGET_SHARE * (unlimited.reuse - unlimited.recomputed_share)
    target = TierTarget(reuse, keys.ttft_s, keys.ttft_p99_s, given)
    before_s, after_s = (
        (one.ttft_s or np.inf) if sizer.is_log else one.unqueued_ttft_s for one in (gpu_only, unlimited)
    )
    worthwhile = unlimited.sustainable > gpu_only.sustainable or after_s < (1 - WORTHWHILE_GAIN) * before_s
    bar = _bar(target, worthwhile)
    own, *found = in_parallel(partial(sizer.option, target=bar), [sizer.given, *sizer.ways(bar)])
    shown = (found[0] if found else own).sizes_bytes
    judged = shown if found else most
    simulated = sizer.simulated(judged) if sizer.is_log or target.timed else None
    top = max(sum(sizer.working_set_bytes.values()), 1e6)
    assumed = sizer if isinstance(sizer, WorkloadSizer) else None
    return Sized(
        server=sizer.server.title,
        placement=deployment.placement,
        requests_per_s=sizer.requests_per_s,
        weight_bytes=sizer.server.weight_bytes,
        running_requests=running.requests,
        max_running_requests=running.max_requests,
        running_bytes=round(running.requests * running.request_bytes),
        workload_reuse=sizer.workload_reuse,
        working_set_bytes=sizer.working_set_bytes,
        target=target,
        worthwhile=worthwhile,
        given=own,
        gpu_only=gpu_only,
        unlimited=unlimited,
        tiers=tuple(in_parallel(partial(_tier, sizer, target), range(len(sizer.given)))),
        log=sizer.facts() if isinstance(sizer, LogSizer) else None,
        recommended=found[0] if found else None,
        alternatives=tuple(found[1:]),
        simulated=simulated,
        default_tiers=default_tiers,
        reuse_evidence=sizer.evidence,
        time_evidence=weakest([sizer.evidence, Evidence.MODELLED]),
        range=sizer.range_at(judged) if simulated else None,
        untested=sizer.untested(shown),
        reuse_curve=tuple(sizer.reuse_at(round(size)) for size in top * 2 ** (np.arange(-36, 5) / 4)),
        concurrency_curve=assumed.concurrency_curve(shown) if assumed else (),
        capacity_bandwidth_map=sizer.capacity_bandwidth_map(),
    )


def grid_of(sized: Sized, sizer: Sizer) -> tuple[TierOption, ...]:
    """Every combination of a few sizes for each tier, in the order of `itertools.product`."""
    target = _bar(sized.target, sized.worthwhile)
    count = max(2, int(GRID_POINTS[sizer.simulates] ** (1 / len(sizer.deployment.tiers))))
    steps, stops = round_steps(sizer.everything_bytes / 100, sizer.everything_bytes)[-2::-1], []
    for depth, shown in list(enumerate(sized.shown.sizes_bytes))[1:]:
        alone = max([0, *(way.sizes_bytes[depth] for way in sized.alternatives)])
        near = shown or alone or sizer.given[depth]
        closer = [round_up(round(near * share)) for share in NEAR_THE_ADVICE]
        wanted = dict.fromkeys(
            [shown, 0, sizer.given[depth], near, *closer[:2], steps[0], *closer[2:], *steps]
        )
        stops.append(sorted(list(wanted)[: min(count, 16)]))
    return tuple(
        in_parallel(partial(sizer.option, target=target, in_full=False), product(sizer.given[:1], *stops))
    )
