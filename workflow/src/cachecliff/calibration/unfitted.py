"""Published runs that no fit uses, simulated: llm-d's load ladders, and four request logs."""

from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np

from cachecliff.calibration.records import Ladder, LoggedRun, Stage
from cachecliff.documents import Row, read_table
from cachecliff.hardware.calibration import Calibration
from cachecliff.hardware.specs import Tier
from cachecliff.serving.server import build_server
from cachecliff.simulator import Deployment, generated, simulate

SATURATED_TTFT_S = 10.0
"""A stage is saturated once its 90th percentile of TTFT passes this. Below saturation it is a few seconds."""
PROMPTS_PER_GROUP, BLOCK_TOKENS = 5, 64
DEFAULT_STAGE_S = 60.0
WARM_UP = (15.0, 50.0)
"""The rate and the seconds with which the routing ladders start."""
DRAIN_S = 2000.0
"""Between stages, so that each starts on an idle fleet with a warm cache."""
_ROUTERS = {
    "random": "random",
    "round-robin": "round-robin",
    "load-scheduling": "least-load",
    "estimated": "prefix-affinity",
}
"""Ours that is nearest to each of llm-d's. The others weigh the cached prefix against the load."""


@cache
def _p90s(
    deployment: Deployment,
    stages: tuple[tuple[float, float], ...],
    groups: int,
    prefix: int,
    tokens: int,
    outputs: int,
) -> list[float]:
    """For each stage of a rate and a duration. Several of the published ladders come to one simulation."""
    random, counts = np.random.default_rng(0), [round(rate * seconds) for rate, seconds in stages]
    times_s = [
        n * DRAIN_S + np.sort(random.uniform(0, stages[n][1], count)) for n, count in enumerate(counts)
    ]
    # We take the load generator to shuffle its prompts once, and each stage to go through them again and again.
    order = random.permutation(groups * PROMPTS_PER_GROUP)
    prompt = np.concatenate([np.resize(order, count) for count in counts])
    prefixes = ((prompt // PROMPTS_PER_GROUP, prefix), (prompt, tokens))
    workload = generated(
        np.full(len(prompt), tokens), outputs, np.concatenate(times_s), None, prefixes, BLOCK_TOKENS
    )
    run = simulate(deployment, workload)
    by_stage = np.split(run.first_token_s - run.arrival_s, np.cumsum(counts)[:-1])
    return [float(np.percentile(ttft_s, 90)) for ttft_s in by_stage]


def _ladder(rows: list[Row], seconds_at: dict[float, float], calibration: Calibration) -> Ladder:
    first = rows[0]
    rates = [row.number("rate_rps") for row in rows]
    routing_test = first.text("set") != "llmd-tier"
    stages = [WARM_UP] * routing_test + [
        (r, seconds_at[r] if routing_test else DEFAULT_STAGE_S) for r in rates
    ]
    router, offloads = first.cells["router"], first.text("offload") == "cpu"
    deployment = Deployment(
        build_server(
            first.text("model"), first.text("gpu"), int(first.number("tp")), calibration=calibration
        ),
        replicas=int(first.number("replicas")),
        routing=next((ours for word, ours in _ROUTERS.items() if word in router), "kv-aware"),
        tiers=(Tier.parse({"kind": "ddr", "capacity": "200 GiB"}, ""),) * offloads,
    )
    sizes = (
        int(first.number(name))
        for name in ("prefix_groups", "prefix_tokens", "input_tokens", "output_tokens")
    )
    simulated = _p90s(deployment, tuple(stages), *sizes)[-len(rows) :]
    measured = [row.number("ttft_p90_ms") / 1e3 for row in rows]
    theirs, ours = (
        next((n for n, p90_s in enumerate(each) if p90_s > SATURATED_TTFT_S), len(rows))
        for each in (measured, simulated)
    )
    return Ladder(
        source=first.text("set"),
        engine=first.text("engine"),
        router=router,
        routing=deployment.routing,
        cpu_tier=offloads,
        stages=tuple(map(Stage, rates, measured, simulated)),
        measured_saturates_at=[*rates, None][theirs],
        simulated_saturates_at=[*rates, None][ours],
        stages_apart=abs(theirs - ours),
    )


def simulate_ladders(path: Path, calibration: Calibration) -> tuple[Ladder, ...]:
    """A routing ladder that does not state how long its stages last is taken to match the one that does."""
    rows = read_table(path, ("set", "router", "offload", "rate_rps", "ttft_p90_ms"))
    seconds_at = {row.number("rate_rps"): row.number("duration_s") for row in rows if row.cells["duration_s"]}

    def name(row: Row) -> list[str]:
        return [row.cells[column] for column in ("set", "engine", "router", "offload")]

    return tuple(
        _ladder(list(stages), seconds_at, calibration) for _, stages in groupby(sorted(rows, key=name), name)
    )


def simulate_logs(runs: Path, requests: Path, calibration: Calibration) -> tuple[LoggedRun, ...]:
    """Each run has the scheduler's limits that its source states."""
    columns = ("run", "arrival_ms", "input_tokens", "output_tokens")
    log = np.array([[row.number(column) for column in columns] for row in read_table(requests, columns)])
    logged_runs = []
    for number, row in enumerate(read_table(runs, ("model", "gpu", "settings")), start=1):
        dp = 2 if "dp=2" in row.text("settings") else 1
        server = build_server(
            row.text("model"), row.text("gpu"), int(row.number("tp")), calibration=calibration, dp=dp
        )
        _, arrival_ms, prompts, outputs = log[log[:, 0] == number].T
        deployment = Deployment(
            server,
            max_num_batched_tokens=int(row.number("max_num_batched_tokens")),
            max_num_seqs=int(row.number("max_num_seqs")),
        )
        run = simulate(deployment, generated(prompts, outputs, arrival_ms / 1e3))
        ttft_s, tpot_s = (row.number(f"{name}_mean_ms") / 1e3 for name in ("ttft", "tpot"))
        logged_runs.append(LoggedRun(server.title, ttft_s, run.ttft_s.mean, tpot_s, run.tpot_s.mean))
    return tuple(logged_runs)
