"""Runs under load: simulate one, and reduce its steps to the few numbers that a fit needs."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cachecliff.calibration.least_squares import Observation, Predictor
from cachecliff.errors import InputError
from cachecliff.hardware.calibration import Calibration, Constants
from cachecliff.serving.server import Server
from cachecliff.serving.step_time import SUMS, Floats
from cachecliff.simulator import Deployment, Run, Workload, simulate

REQUESTS_PER_CLIENT = 10
MAX_REQUESTS, MAX_OUTPUT_TOKENS = 100_000, 200_000_000
_TOKEN_GRID = np.round(2 ** np.arange(0, 24, 0.5))


def fitted_as(deployment: Deployment, calibration: Calibration) -> Deployment:
    return deployment.with_servers(lambda server: replace(server, calibration=calibration))


def calibration_of(constants: Constants) -> Calibration:
    """These constants on the kernel curves, for every server."""
    return Calibration(constants, 0, 0, None, None, 0, 0.0, kernel_curves=True)


@dataclass(frozen=True, eq=False)
class LoadRun:
    """The measured means of one run. `place` says where they were read."""

    deployment: Deployment
    workload: Workload
    place: str
    ttft_s: float
    tpot_s: float

    def __post_init__(self) -> None:
        prompts, outputs = self.workload.prompt_tokens, self.workload.output_tokens
        longest, context = int((prompts + outputs).max()), self.deployment.context_tokens
        if outputs.max() < 2:
            raise InputError("a run under load needs replies of several tokens, to give a TPOT.")
        if 0 < context < longest:
            raise InputError(f"a request of {longest:,} tokens is past the model's context of {context:,}.")

    @property
    def server(self) -> Server:
        assert self.deployment.server
        return self.deployment.server

    def simulated(self, constants: Constants, record_steps: bool = False) -> Run:
        deployment = fitted_as(self.deployment, calibration_of(constants))
        run = simulate(deployment, self.workload, record_steps=record_steps)
        if run.rejected:
            raise InputError(
                f"{self.place}: {run.rejected:,} requests do not fit in the KV cache of {self.server.title}. "
                "Check the tp and the types."
            )
        return run

    def errors(self, run: Run) -> tuple[float, float]:
        return run.ttft_s.mean / self.ttft_s - 1, run.tpot_s.mean / self.tpot_s - 1


def check_size(requests: int, output_tokens: int) -> None:
    if requests > MAX_REQUESTS or output_tokens > MAX_OUTPUT_TOKENS:
        raise InputError(
            f"a run of {requests:,} requests and {output_tokens:,} output tokens is too long to fit. The limits "
            f"are {MAX_REQUESTS:,} and {MAX_OUTPUT_TOKENS:,}."
        )


def drawn_lengths(longest: tuple[int, int], requests: int, shortest_share: float) -> NDArray[np.int64]:
    """Prompt and output lengths, each uniform from a share of the longest up to it. Always the same draw."""
    check_size(requests, requests * longest[1])
    shares = np.random.default_rng(0).uniform(shortest_share, 1, (2, requests))
    return np.asarray(np.maximum(np.round(shares * np.array(longest)[:, None]), 1), np.int64)


def _step_weights(start_s: Floats, seconds: Floats, begin_s: Floats, end_s: Floats, shares: Floats) -> Floats:
    """How much of each step lies inside the intervals, each counted by its share. One scheduler's steps."""
    edges = np.concatenate([begin_s, end_s])
    order = np.argsort(edges)
    open_shares = np.cumsum(np.concatenate([shares, -shares])[order])
    covered = np.append(0, np.cumsum(open_shares[:-1] * np.diff(edges[order])))
    before, after = (np.interp(at, edges[order], covered) for at in (start_s, start_s + seconds))
    return np.asarray((after - before) / seconds)


def _observation(run: Run, begin_s: Floats, end_s: Floats, shares: Floats, measured_s: float) -> Observation:
    steps, weights = run.steps, np.zeros(len(run.steps))
    *front, ranks = (pool.ranks for pool in run.deployment.pools)
    first = sum(front) * run.deployment.prefill_replicas
    for scheduler in np.unique(steps[:, 0]):
        # A run does not say which rank served a request, so each rank's steps count for a share of them all.
        own, served = steps[:, 0] == scheduler, (run.replica == (scheduler - first) // ranks) & (shares > 0)
        if served.any():
            times_s = steps[:, 1][own], steps[:, 2][own], begin_s[served], end_s[served]
            weights[own] = _step_weights(*times_s, shares[served] / ranks)
    sums = steps[:, 3:]
    tokens = (sums[:, SUMS.index("prefill_tokens")] + sums[:, SUMS.index("decodes")]).astype(np.int64)
    by_tokens = np.bincount(tokens, weights)
    # A step between two sizes of the grid counts as a part of each.
    server = run.deployment.server
    assert server
    grid = np.union1d(_TOKEN_GRID, [server.graph_tokens, server.graph_tokens + 1]).astype(np.float64)
    place = np.interp(np.arange(len(by_tokens)), grid, np.arange(len(grid)))
    below, size = place.astype(int), len(grid) + 1
    counts = np.bincount(below, by_tokens * (1 - place % 1), size)
    counts += np.bincount(below + 1, by_tokens * (place % 1), size)
    used = np.flatnonzero(counts > 1e-9)
    work = replace(server.work, synchronous=float(run.deployment.scheduling == "sync"))
    return Observation(work, measured_s, grid[used], counts[used].astype(float), weights @ sums)


def observed_in(
    run: Run, counted: NDArray[np.bool_], ttft_s: float, tpot_s: float
) -> tuple[Observation, Observation]:
    """The mean TTFT and TPOT of some requests, as sums of the steps that the run recorded.

    Other constants would schedule slightly other steps, so a fit simulates again until they settle.
    """
    assert run.deployment.server
    constants, served = run.deployment.server.constants, run.served & counted
    delay_s = max(constants.request_overhead_s, constants.front_end_s)
    queued_s = run.arrival_s + delay_s + constants.front_end_token_s * run.prompt_tokens
    first = _observation(run, queued_s, run.first_token_s, served / served.sum(), ttft_s)
    first = replace(first, delay="front end", prompt_tokens=float(np.mean(run.prompt_tokens[served])))
    decoded = served & (run.output_tokens > 1)
    shares = decoded / decoded.sum() / np.maximum(run.output_tokens - 1, 1)
    later = _observation(run, run.first_token_s, run.finish_s, shares, tpot_s)
    first_s, later_s = Predictor([first, later])(constants)
    # The steps of a decode pool say nothing of the time to the first token.
    weight = 0.0 if run.deployment.prefill_replicas else 1.0
    return (
        replace(
            first, rest_s=float(np.mean((run.first_token_s - run.arrival_s)[served])) - first_s, weight=weight
        ),
        replace(later, rest_s=float(np.mean(run.each_tpot_s[decoded])) - later_s),
    )


def observed(load: LoadRun, constants: Constants) -> tuple[Observation, Observation, Run]:
    run = load.simulated(constants, record_steps=True)
    return *observed_in(run, run.served, load.ttft_s, load.tpot_s), run
