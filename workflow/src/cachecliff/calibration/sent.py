"""The load that a benchmark really sent, as the simulator takes it, and its prediction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cachecliff import settings
from cachecliff.calibration.benchmarks.benchmark import (
    Benchmark,
    Floats,
    Mask,
    SentRequests,
    drawn,
    figures_of,
)
from cachecliff.calibration.ranges import Interval, simulate_range
from cachecliff.calibration.verdict import Forecast, Joined, join
from cachecliff.errors import InputError
from cachecliff.settings import Keys
from cachecliff.simulator import Deployment, Load, Run, Workload, generated, simulate, workload_of
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import SERVERS, deployment_of
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import Trace

OTHER_SHARES = (0.9, 0.8, 0.6, 0.4, 0.2, 0.05)
"""Where times or lengths had to be drawn, the range also spans other draws, with lengths from these shares up."""
MAX_PROMPT_TOKENS = 2_000_000_000
_RECENT = 256


def require_usable(benchmark: Benchmark) -> None:
    sent = benchmark.sent
    if not sent.counted.any():
        raise InputError(
            "no request succeeded." + f" Most failed with: {sent.usual_error!r:.200}" * bool(sent.usual_error)
        )
    if (
        max(sent.prompt_tokens.max(), sent.output_tokens.max()) > MAX_TOKENS
        or sent.prompt_tokens.sum() > MAX_PROMPT_TOKENS
    ):
        raise InputError(
            f"it is too long. The limits are {MAX_TOKENS:,} tokens in a request, and {MAX_PROMPT_TOKENS:,} in "
            "all prompts. Check a shorter run."
        )


def deployment_for(benchmark: Benchmark, keys: Keys) -> Deployment:
    """What the result says of its server fills in for the settings that were not given."""
    given = settings.given(keys, *SERVERS)
    merged = dict(benchmark.server) | given
    if "step_time" in given and not {"model", "gpu"} & given.keys():
        merged = given
    elif missing := [f"--{key}" for key in ("model", "gpu") if key not in merged]:
        raise InputError(
            f"this result of {benchmark.tool} does not say what it ran on. Add {' and '.join(missing)}, and --tp, "
            "--dtype or --kv-dtype if the server had them."
        )
    deployment = deployment_of(merged)
    if "speculation" in benchmark.features and not deployment.draft_tokens:
        raise InputError("it was run with speculative decoding. Give --draft-tokens and --tokens-per-step.")
    return deployment


def _unshared(sent: SentRequests, block_tokens: int, first_id: int) -> tuple[Ints, NDArray[np.int32]]:
    """Where each prompt's blocks begin, and their ids. An id names its whole prefix, so one a prompt will do."""
    counts = sent.prompt_tokens // block_tokens
    return offsets_of(counts), np.repeat(np.arange(first_id, first_id + len(sent), dtype=np.int32), counts)


def _trace(sent: SentRequests, block_tokens: int, offsets: Ints, ids: NDArray[np.int32]) -> Trace:
    prompts, positions = np.maximum(sent.prompt_tokens, 1), np.arange(len(sent))
    return Trace(
        offsets,
        ids,
        block_tokens=block_tokens,
        partial_blocks=False,
        prompt_tokens=prompts,
        file_positions=positions,
    )


def _as_logged(sent: SentRequests, log: Trace, joined: Joined, rows: Ints) -> Trace:
    """The log's prefixes at the server's lengths. Another tokenizer stretches every block alike."""
    stretch = joined.length_ratio if abs(joined.length_ratio - 1) > 0.1 else 1
    taken = log.take(rows)
    whole = np.minimum(np.diff(taken.offsets), taken.prompt_tokens // log.block_tokens)
    block_tokens = max(round(log.block_tokens * stretch), 1)
    offsets, ids = _unshared(sent, block_tokens, log.block_count)
    for start, logged, count in zip(
        offsets, taken.offsets, np.minimum(whole, np.diff(offsets)), strict=False
    ):
        ids[start : start + count] = taken.blocks[logged : logged + count]
    return _trace(sent, block_tokens, offsets, ids)


def _as_reported(sent: SentRequests, cached_tokens: Floats, block_tokens: int) -> Trace:
    """Without a log, each request shares as much as it hit with the latest earlier one that can supply it."""
    offsets, ids = _unshared(sent, block_tokens, 0)
    counts, ready_s = np.diff(offsets), sent.start_s + sent.ttft_s
    wanted = np.minimum(np.round(cached_tokens / block_tokens), counts).astype(np.int64)
    for row in (np.flatnonzero(wanted[1:]) + 1).tolist():
        recent = np.arange(row - 1, max(row - _RECENT, 0) - 1, -1)
        supply = np.minimum(counts[recent], wanted[row])
        best = np.argmax(supply - 0.5 * (ready_s[recent] > sent.start_s[row]))
        ids[offsets[row] :][: supply[best]] = ids[offsets[recent[best]] :][: supply[best]]
    return _trace(sent, block_tokens, offsets, ids)


def _prompts(benchmark: Benchmark, sent: SentRequests, hit_rate: float | None, block_tokens: int) -> Trace:
    """In the engine's own blocks, which are then what --gpu-blocks counts."""
    if np.nansum(sent.cached_tokens):
        return _as_reported(sent, np.nan_to_num(sent.cached_tokens), block_tokens)
    if benchmark.shared_prefixes:
        groups, tokens = benchmark.shared_prefixes
        prefixes = [(np.random.default_rng(0).permutation(len(sent)) % groups, tokens)]
        return generated(
            sent.prompt_tokens, 1, concurrency=1, prefixes=prefixes, block_tokens=block_tokens
        ).trace
    if hit_rate := hit_rate or benchmark.hit_rate:
        return _as_reported(sent, np.asarray(hit_rate * sent.prompt_tokens, float), block_tokens)
    return generated(np.maximum(sent.prompt_tokens, 1), 1, concurrency=1).trace


def joined_with(benchmark: Benchmark, log: Trace) -> Joined:
    """`log` is in the order of replay."""
    outputs = np.ones(log.requests, np.int64) if log.output_tokens is None else log.output_tokens
    return join(benchmark.sent, log.prompt_tokens, outputs, log.times_s, log.conversations)


def follows_log(benchmark: Benchmark, log: Trace | None) -> bool:
    """Whether a run that kept no start times can be taken to have kept the log's."""
    if benchmark.clients or benchmark.sent.has_starts or log is None or log.times_s is None:
        return False
    span_s = log.times_s[: len(benchmark.sent)].max()
    return benchmark.span_s is None or bool(abs(span_s - benchmark.span_s) < 0.1 * benchmark.span_s)


def _starts_s(benchmark: Benchmark, log: Trace | None, joined: Joined | None, draw: int) -> Floats:
    if benchmark.sent.has_starts:
        return benchmark.sent.start_s
    if follows_log(benchmark, log) and log and log.times_s is not None and joined:
        return log.times_s[joined.rows]
    if "ramp" in benchmark.features:
        raise InputError("its rate ramps up, and it kept no start times. Run it again with --save-detailed.")
    if benchmark.span_s is None:
        raise InputError("it replayed a trace, and kept no start times. Give that trace as --log.")
    gaps = np.random.default_rng(draw).gamma(benchmark.burstiness, 1.0, len(benchmark.sent)) + 1e-12
    return np.asarray(np.cumsum(gaps) * benchmark.span_s / gaps.sum())


def sent_workload(
    deployment: Deployment,
    benchmark: Benchmark,
    log: Trace | None = None,
    joined: Joined | None = None,
    hit_rate: float | None = None,
    max_tokens: int | str | None = None,
    draw: int = 0,
) -> tuple[Workload, Ints]:
    """The requests that did not fail, and the place of each in `benchmark.sent`.

    A benchmark states each reply's length, so `max_tokens` is `exact` unless it is given.
    """
    places = np.flatnonzero(~benchmark.sent.failed)
    times_ns = None
    if not benchmark.clients:
        starts_s = _starts_s(benchmark, log, joined, draw)
        places = places[np.argsort(starts_s[places], kind="stable")]
        times_ns = np.rint((starts_s[places] - starts_s[places[0]]) * 1e9).astype(np.int64)
    sent = benchmark.sent.take(places)
    if log and joined and not sent.has_times:
        rows, mean = joined.rows[places], sent.prompt_tokens.mean()
        prompts = np.rint(log.prompt_tokens[rows] * (mean / log.prompt_tokens[rows].mean())).astype(np.int64)
        outputs = (
            sent.output_tokens
            if joined.other_replies or log.output_tokens is None
            else log.output_tokens[rows]
        )
        sent = replace(sent, prompt_tokens=prompts, output_tokens=outputs)
    if log and joined and log.block_count:
        trace = _as_logged(sent, log, joined, joined.rows[places])
    else:
        trace = _prompts(benchmark, sent, hit_rate, layout_of(deployment, None).block_tokens)
    trace = replace(trace, output_tokens=np.maximum(sent.output_tokens, 1), times_ns=times_ns)
    load = Load(concurrency=benchmark.clients, ties="keep", max_tokens=max_tokens or "exact")
    return workload_of(trace, load), places


def _figures(run: Run, counted: Mask) -> dict[str, float]:
    own = counted[run.source] & run.served
    duration_s = float(run.finish_s[own].max() - run.arrival_s[own].min()) if own.any() else 0.0
    return figures_of(
        (run.first_token_s - run.arrival_s)[own], run.each_tpot_s[own], run.output_tokens[own], duration_s
    )


def forecast_of(
    deployment: Deployment,
    workload: Workload,
    counted: Mask | None = None,
    other_draws: Sequence[tuple[Workload, Mask]] = (),
) -> Forecast:
    """Its arrays are in the workload's order."""
    counted = np.ones(workload.requests, bool) if counted is None else counted
    ranged = simulate_range(deployment, workload)
    run, central = ranged.run, _figures(ranged.run, counted)
    ends = [central, *(_figures(one, counted) for one in ranged.varied)]
    draws = [central, *(_figures(simulate(deployment, other), mask) for other, mask in other_draws)]
    figures = {}
    for key, value in central.items():
        low, high = Interval.around([one.get(key, value) for one in ends])
        least, most = Interval.around([one.get(key, value) / value for one in draws])
        figures[key] = (value, low * least, high * most)
    order, step = np.argsort(run.source), deployment.pools[0].step_time
    front_end_s = step.request_delay_s + step.prompt_token_delay_s * run.prompt_tokens
    return Forecast(
        figures,
        start_s=run.arrival_s[order],
        wait_s=np.maximum(run.admitted_s - run.arrival_s - front_end_s, 0).round(9)[order],
        ttft_s=(run.first_token_s - run.arrival_s)[order],
        tpot_s=run.each_tpot_s[order],
        prompt_tokens=run.prompt_tokens[order].astype(float),
        cached_tokens=run.cached_tokens[order].astype(float),
        refused=int((~run.served).sum()),
        preemptions=int(run.preemptions.sum()),
        # The pool of a model with window or recurrent layers has no one size in tokens.
        cache_tokens=run.layout.gpu_cache_tokens if len(run.layout.lanes) == 1 else None,
    )


def _spread(benchmark: Benchmark, shortest_share: float) -> Benchmark:
    """A summary hides how lengths varied, and clients that send equal ones fall into step."""
    sent = benchmark.sent
    if sent.has_times or np.ptp(sent.prompt_tokens):
        return benchmark
    return replace(
        benchmark, sent=drawn(len(sent), sent.prompt_tokens[0], sent.output_tokens[0], shortest_share)
    )


def predict_sent(
    deployment: Deployment,
    benchmark: Benchmark,
    log: Trace | None,
    joined: Joined | None,
    hit_rate: float | None = None,
    max_tokens: int | str | None = None,
) -> tuple[Forecast, Workload]:
    """The forecast's arrays are in the order of `benchmark.sent`."""
    is_known = benchmark.clients or benchmark.sent.has_starts or follows_log(benchmark, log)
    variants = (
        [] if is_known and benchmark.sent.has_times else [_spread(benchmark, one) for one in OTHER_SHARES]
    )
    (workload, places), *others = (
        sent_workload(deployment, one, log, joined, hit_rate, max_tokens, draw)
        for draw, one in enumerate([benchmark, *variants])
    )
    counted = benchmark.sent.counted
    found = forecast_of(deployment, workload, counted[places], [(one, counted[at]) for one, at in others])
    rows = np.full(len(benchmark.sent), -1)
    rows[places] = np.arange(len(places))
    return found.take(rows), workload
