"""A prediction beside a real run: the join of their requests, the verdict, and where a miss lies.

`verify` gives sealed verdicts again by this code. So the rule's numbers are sealed, and its logic must not change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cachecliff.calibration.benchmarks.benchmark import Benchmark, Floats, Ints, Mask, SentRequests
from cachecliff.calibration.benchmarks.prometheus import Scraped
from cachecliff.records import always

Outcome = Literal["agrees", "disagrees", "inconclusive"]
Position = Literal["inside", "near", "outside", "not judged"]
Doubt = Literal["failures", "other traffic", "lengths", "few requests", "hits", "near"]
OF_THE_PREDICTION = {"hits", "near"}
"""The other doubts are faults of the run, which may then be made again."""
PartName = Literal["cache", "prefill", "decode", "queue"]
PER_REQUEST = ("start_s", "wait_s", "ttft_s", "tpot_s", "prompt_tokens", "cached_tokens")
# A part is off by this factor in time, or by this share of the prompt tokens in hits.
OFF_FACTOR, OFF_HITS = 1.3, 0.05
_TIED_S, _LEAST_ALONE = 0.005, 3


@dataclass(frozen=True)
class Tolerances:
    """All but the counts are shares."""

    rounding: float = always(0.02)
    """A figure this far outside its range is still inside."""
    chance: tuple[float, float] = always((0.05, 0.5))
    """One that is further out by up to two standard errors, held within these bounds, is near."""
    failures: float = always(0.02)
    hits: float = always(0.15)
    """Of the prompt tokens. A hit rate this far off refutes, if the mean TTFT moves with it by as much."""
    length: float = always(0.1)
    """A prompt has another length than the log's if it differs by this, and by more than a chat template adds."""
    template_tokens: int = always(48)
    other_lengths: float = always(0.2)
    least_requests: int = always(5)
    least_for_p99: int = always(100)


@dataclass(frozen=True, eq=False)
class Forecast:
    """`figures` has the predicted, the low and the high value of each key. The arrays have one value a request."""

    figures: Mapping[str, tuple[float, float, float]]
    start_s: Floats
    wait_s: Floats
    ttft_s: Floats
    tpot_s: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    refused: int
    preemptions: int
    cache_tokens: int | None

    def take(self, rows: Ints) -> "Forecast":
        """A row of -1 gives NaN."""
        taken: dict[str, Any] = {name: np.append(getattr(self, name), np.nan)[rows] for name in PER_REQUEST}
        return replace(self, **taken)


@dataclass(frozen=True, eq=False)
class Joined:
    """`rows` has the log's row of each request that was sent."""

    rows: Ints
    logged_requests: int
    length_ratio: float
    """The median, of the server's prompt tokens to the log's."""
    other_prompts: int
    other_replies: int


@dataclass(frozen=True)
class Metric:
    predicted: float
    low: float
    high: float
    measured: float
    position: Position


@dataclass(frozen=True)
class RunPart:
    """Mean seconds, or for the cache the share of prompt tokens that hit."""

    name: PartName
    predicted: float
    measured: float
    off: bool


@dataclass(frozen=True, eq=False)
class RunCheck:
    """The forecast's arrays are in the order of `benchmark.sent`. `misses` has the likeliest cause first."""

    benchmark: Benchmark
    forecast: Forecast
    joined: Joined | None
    scraped: Scraped | None
    verdict: Outcome
    metrics: Mapping[str, Metric]
    doubts: tuple[Doubt, ...]
    parts: tuple[RunPart, ...]
    misses: tuple[PartName, ...]


def _ranks(labels: Ints) -> Ints:
    """A number for each label, in the order of their first appearance."""
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[inverse])


def _rows_by_turn(sent: SentRequests, conversations: Ints) -> Ints | None:
    """Sessions start in the log's order, but their later turns go out as replies come in."""
    sessions, logged = _ranks(sent.session), _ranks(conversations)
    turns, available = np.bincount(sessions), np.bincount(logged)
    if len(turns) > len(available) or (turns > available[: len(turns)]).any():
        return None
    rows, firsts = np.empty(len(sent), np.int64), (np.cumsum(available) - available)[: len(turns)]
    places = np.arange(len(sent)) + np.repeat(firsts - (np.cumsum(turns) - turns), turns)
    rows[np.argsort(sessions, kind="stable")] = np.argsort(logged, kind="stable")[places]
    return rows


def _untied(sent: SentRequests, rows: Ints, prompts: Ints, times_s: Floats) -> Ints:
    """Requests of one instant may leave in any order. Their lengths tell them apart."""
    known = np.flatnonzero(sent.counted)
    groups = np.cumsum(np.abs(np.diff(times_s[rows], prepend=0)) > _TIED_S)[known]
    paired = rows.copy()
    paired[known[np.lexsort((sent.prompt_tokens[known], groups))]] = rows[known][
        np.lexsort((prompts[rows[known]], groups))
    ]
    before, after = (
        np.bincount(groups, np.abs(sent.prompt_tokens - prompts[one])[known]) for one in (rows, paired)
    )
    # Sorting always lowers the difference a little, even among requests that were in order.
    better = known[(after < before / 2)[groups]]
    rows[better] = paired[better]
    return rows


def join(
    sent: SentRequests,
    prompts: Ints,
    outputs: Ints,
    times_s: Floats | None,
    conversations: Ints | None = None,
    rule: Tolerances = Tolerances(),
) -> Joined:
    """The log's arrays are in the order of replay. A tool that runs out of rows starts the log again."""
    has_turns = conversations is not None and len(np.unique(sent.session)) < len(sent)
    rows = _rows_by_turn(sent, conversations) if has_turns and conversations is not None else None
    if rows is None:
        rows = np.arange(len(sent)) % len(prompts)
        if times_s is not None and sent.has_times:
            rows = _untied(sent, rows, prompts, times_s)
    real, logged = sent.prompt_tokens[sent.counted], np.maximum(prompts[rows][sent.counted], 1)
    replies, wanted = sent.output_tokens[sent.counted], np.maximum(outputs[rows][sent.counted], 1)
    if not sent.has_times:
        # A summary has only the mean lengths.
        real, replies = logged * real.mean() / logged.mean(), wanted * replies.mean() / wanted.mean()
    differs = np.abs(real - logged) > np.maximum(rule.length * logged, rule.template_tokens)
    return Joined(
        rows,
        len(prompts),
        float(np.median(real / logged)) if differs.any() else 1.0,
        int(differs.sum()),
        int(np.sum(np.abs(replies - wanted) > np.maximum(rule.length * wanted, 1))),
    )


def _position(
    key: str, value: float, low: float, high: float, counted: SentRequests, rule: Tolerances
) -> Position:
    if key == "ttft_p99_s" and len(counted) < rule.least_for_p99:
        return "not judged"
    beyond = max(value / high, low / value) - 1
    each = counted.ttft_s if key.startswith("ttft") else counted.tpot_s
    each = each[each > 0]
    # Where a summary hides the spread, it is taken to be what is usual for that figure.
    spread = each.std() / each.mean() if len(each) else 1.0 if key.startswith("ttft") else 0.3
    samples = len(counted) / (10 if key == "ttft_p99_s" else 1)
    chance = float(np.clip(2 * spread / math.sqrt(samples), *rule.chance))
    return "inside" if beyond <= rule.rounding else "near" if beyond <= rule.rounding + chance else "outside"


def _alone(start_s: Floats, ttft_s: Floats) -> Mask:
    """The requests that awaited their first token while no other did."""
    known = np.isfinite(start_s + ttft_s)
    starts_s, ends_s = np.sort(start_s[known]), np.sort((start_s + ttft_s)[known])
    return np.asarray(
        known & (np.searchsorted(starts_s, start_s + ttft_s) - np.searchsorted(ends_s, start_s, "right") == 1)
    )


def _is_off(predicted: float, measured: float) -> bool:
    return not predicted / OFF_FACTOR <= measured <= predicted * OFF_FACTOR


def _cache(benchmark: Benchmark, forecast: Forecast, scraped: Scraped | None) -> list[RunPart]:
    sent = benchmark.sent
    known = sent.counted & np.isfinite(forecast.ttft_s)
    measured = benchmark.hit_rate if scraped is None or scraped.hit_rate is None else scraped.hit_rate
    if np.isfinite(sent.cached_tokens[known]).any():
        # A server may leave the count out where it is 0.
        counted = float(np.nansum(sent.cached_tokens[known]) / sent.prompt_tokens[known].sum())
        measured = counted if counted or measured is None else measured
    if measured is None or not known.any():
        return []
    predicted = float(forecast.cached_tokens[known].sum() / forecast.prompt_tokens[known].sum())
    return [RunPart("cache", predicted, measured, abs(measured - predicted) > OFF_HITS)]


def _first_token(
    sent: SentRequests, forecast: Forecast, ttft: Metric, scraped: Scraped | None
) -> list[RunPart]:
    """The time to the first token is a wait and a prefill. Requests that met no queue show the prefill alone."""
    wait_s = float(np.nanmean(forecast.wait_s[sent.counted]))
    prefill_s = max(ttft.predicted - wait_s, 1e-9)
    alone = sent.counted & _alone(sent.start_s, sent.ttft_s) & _alone(forecast.start_s, forecast.ttft_s)
    alone &= ~(np.abs(sent.cached_tokens - forecast.cached_tokens) > 0.1 * sent.prompt_tokens)
    if scraped and scraped.queue_mean_s is not None:
        measured_s = max(ttft.measured - scraped.queue_mean_s, 0)
    elif alone.sum() >= _LEAST_ALONE:
        factor = np.median(sent.ttft_s[alone] / forecast.ttft_s[alone])
        measured_s = min(prefill_s * float(factor), ttft.measured)
    else:
        return []
    waited_s = ttft.measured - measured_s
    matters = abs(waited_s - wait_s) > (OFF_FACTOR - 1) * max(ttft.predicted, ttft.measured)
    return [
        RunPart("prefill", prefill_s, measured_s, _is_off(prefill_s, measured_s)),
        RunPart("queue", wait_s, waited_s, matters and _is_off(wait_s, waited_s)),
    ]


def _misses(parts: list[RunPart], metrics: Mapping[str, Metric], forecast: Forecast) -> tuple[PartName, ...]:
    """Fewer hits and slower steps lengthen the queue, so the queue comes last."""
    named = {part.name: part for part in parts}
    off: set[PartName] = {name for name, part in named.items() if part.off and name != "cache"}
    missed = (one for key, one in metrics.items() if "ttft" in key and one.position in ("near", "outside"))
    if ttft := next(missed, None):
        slower, explained = ttft.measured / ttft.predicted, 1.0
        if (cache := named.get("cache")) and cache.off and (cache.measured < cache.predicted) == (slower > 1):
            off.add("cache")
            explained = max(1 - cache.measured, 0.01) / max(1 - cache.predicted, 0.01)
            off -= {"queue"} if "prefill" not in off else set()
        # A queue magnifies what the cache adds to the work, but not without bound.
        if not off & {"prefill", "queue"} and abs(math.log(slower)) > 3 * abs(math.log(explained)):
            split = [part for part in parts if part.name in ("prefill", "queue")]
            if split:
                off.add(max(split, key=lambda part: abs(part.measured - part.predicted)).name)
            else:
                queued = np.nanmean(forecast.wait_s) > np.nanmean(forecast.ttft_s) / 2
                off |= {"queue"} if queued else {"prefill", "queue"}
    order: tuple[PartName, ...] = ("cache", "prefill", "decode", "queue")
    return tuple(name for name in order if name in off)


def doubts_of(
    benchmark: Benchmark, joined: Joined | None, scraped: Scraped | None, rule: Tolerances, sealed: bool
) -> tuple[Doubt, ...]:
    """What is wrong with a run, whatever was predicted."""
    counted, failures = int(benchmark.sent.counted.sum()), benchmark.failures
    differing = max(joined.other_prompts, joined.other_replies * sealed) if joined else 0
    holds: dict[Doubt, bool] = {
        "failures": failures > rule.failures * (counted + failures),
        "other traffic": bool(
            scraped and (scraped.requests or 0) > 1.1 * (len(benchmark.sent) + failures) + 10
        ),
        "lengths": differing > rule.other_lengths * counted,
        "few requests": counted < rule.least_requests,
    }
    return tuple(doubt for doubt, found in holds.items() if found)


def compare(
    benchmark: Benchmark,
    forecast: Forecast,
    joined: Joined | None = None,
    scraped: Scraped | None = None,
    rule: Tolerances = Tolerances(),
    sealed: bool = False,
) -> RunCheck:
    """A `sealed` forecast was made for the log's lengths, and so a run of other lengths cannot refute it."""
    counted = benchmark.sent.take(benchmark.sent.counted)
    metrics = {
        key: Metric(predicted, low, high, value, _position(key, value, low, high, counted, rule))
        for key, (predicted, low, high) in forecast.figures.items()
        if (value := benchmark.figures.get(key))
    }
    positions = {one.position for one in metrics.values()}
    parts = _cache(benchmark, forecast, scraped) if joined or benchmark.shared_prefixes else []
    lost_hits = sum(part.predicted - part.measured for part in parts)
    if ttft := metrics.get("ttft_mean_s"):
        parts += _first_token(benchmark.sent, forecast, ttft, scraped)
    if tpot := metrics.get("tpot_mean_s"):
        parts.append(RunPart("decode", tpot.predicted, tpot.measured, tpot.position != "inside"))
    misses = _misses(parts, metrics, forecast) if positions & {"near", "outside"} else ()

    doubts = doubts_of(benchmark, joined, scraped, rule, sealed)
    unknown_load = {"failures", "other traffic", *["lengths"] * sealed} & set(doubts)
    refuted = "outside" in positions or forecast.refused > rule.failures * len(benchmark.sent)
    if abs(lost_hits) > rule.hits and not (doubts or refuted):
        # A server may report no hits though it has some, so the times must bear the count out.
        slower = ttft.measured / ttft.predicted if ttft else 1
        refuted = (slower if lost_hits > 0 else 1 / slower) > 1 + rule.hits
        doubts += ("hits",)
        misses = ("cache",) if refuted else misses
    doubts += ("near",) if "near" in positions and not refuted else ()
    verdict: Outcome = "inconclusive" if doubts or not metrics else "agrees"
    verdict = "disagrees" if refuted and not unknown_load else verdict
    return RunCheck(benchmark, forecast, joined, scraped, verdict, metrics, doubts, tuple(parts), misses)
