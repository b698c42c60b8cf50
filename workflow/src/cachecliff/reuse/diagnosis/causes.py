"""One cause for every missed token, by group and over time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from cachecliff.evidence import Evidence
from cachecliff.reuse.curves import curve_of
from cachecliff.reuse.diagnosis.breaks import Break, Misses, Moment, find_breaks
from cachecliff.reuse.diagnosis.prompts import Prompts
from cachecliff.reuse.diagnosis.recorded import Recorded, compare_recorded
from cachecliff.reuse.distances import engine_stretches, reusable_blocks
from cachecliff.reuse.offload import Oversized, oversized_prompts, rates_at
from cachecliff.traces.details import Details, Labels
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import SourceFile, Trace

PERIODS = 24


@dataclass(frozen=True)
class Causes:
    """Missed tokens. With the hits, they add up to the prompt tokens."""

    new_content: int
    evicted: int
    broken_prefix: int
    split_cache: int
    partial_block: int


@dataclass(frozen=True)
class Tally:
    requests: int
    prompt_tokens: int
    hit_tokens: int
    missed_tokens: Causes

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / max(self.prompt_tokens, 1)


@dataclass(frozen=True)
class Group(Tally):
    group: str


@dataclass(frozen=True)
class Period(Tally):
    """An equal share of the log's time, or of its requests if it has no times. `start` is its first request."""

    start: Moment


@dataclass(frozen=True)
class Departures:
    """In a log of block ids, requests that did not keep all of their conversation's previous prompt."""

    requests: int
    # What they would gain if all that follows the change had been the same, which ids cannot show.
    most_tokens: int


@dataclass(frozen=True, repr=False)
class Account(Tally):
    """`mended_hit_tokens` counts what the fixes of all breaks save as hits. `by` is the field of the groups."""

    breaks: tuple[Break, ...]
    mended_hit_tokens: int
    by: str | None
    groups: tuple[Group, ...]
    periods: tuple[Period, ...]
    # The smallest cache that would have kept 90% of the evicted tokens.
    capacity_tokens: int
    split_by: tuple[str, ...]
    departures: Departures | None
    recorded: Recorded | None
    oversized: Oversized | None
    # What the log holds: text, tokens or neither.
    has_tokens: bool
    has_text: bool
    block_tokens: int
    gpu_blocks: int
    log_format: str
    evidence: Evidence
    sources: tuple[SourceFile, ...]
    assumptions: tuple[str, ...]


def account_of(
    trace: Trace, details: Details | None, gpu_blocks: int, by: str | None, excerpts: bool
) -> Account:
    """`trace` is the log that `details` are of, or some of it. Without details, only block ids are known."""
    size, rows = trace.block_tokens, trace.file_positions
    stretches = engine_stretches(trace)
    misses = mended = Misses.of(trace, gpu_blocks, stretches)
    groups = Labels(details.groups.codes[rows], details.groups.names) if details and details.groups else None
    prompts = details and Prompts.of(trace, details)
    breaks: list[Break] = []
    if prompts:
        breaks, mended = find_breaks(trace, prompts, groups, misses, gpu_blocks, excerpts)
    split = np.zeros(trace.requests, np.int64)
    if details and details.unsplit:
        unsplit = replace(trace, tree=details.unsplit.take(rows))
        split = misses.unlimited - Misses.of(unsplit, gpu_blocks).unlimited
    partial = trace.prompt_tokens - reusable_blocks(trace) * size
    # A fix shifts the blocks of a prompt, which gains or loses a few tokens that were never broken.
    gained = misses.unlimited - mended.unlimited
    broken = np.where(gained >= size, np.minimum(gained, misses.unlimited - partial - split), 0)
    causes = {
        "new_content": misses.unlimited - partial - split - broken,
        "evicted": misses.gpu - misses.unlimited,
        "broken_prefix": broken,
        "split_cache": split,
        "partial_block": partial,
    }
    ((_, total),) = _tallies(trace, causes, np.zeros(trace.requests, np.int64))
    recorded = None if details is None else details.recorded_hit_tokens
    rates = rates_at(curve_of(stretches, size, total.prompt_tokens), gpu_blocks, size)
    return Account(
        **vars(total),
        breaks=tuple(breaks),
        mended_hit_tokens=total.hit_tokens + max(int((misses.gpu - mended.gpu).sum()), 0),
        by=by,
        groups=_groups(trace, causes, groups) if groups else (),
        periods=tuple(
            Period(**vars(tally), start=Moment.of(trace, first))
            for first, tally in _tallies(trace, causes, _periods(trace))
        ),
        capacity_tokens=rates.captures[1].total_tokens,
        split_by=details.splits if details else (),
        departures=None if prompts or details is None else _departures(trace, details.scopes[rows], misses),
        recorded=None if recorded is None else compare_recorded(trace, recorded[rows], misses, stretches),
        oversized=oversized_prompts(trace.prompt_tokens, gpu_blocks * size),
        has_tokens=bool(prompts),
        has_text=bool(prompts and prompts.decode),
        block_tokens=size,
        gpu_blocks=gpu_blocks,
        log_format=trace.format,
        evidence=trace.evidence,
        sources=trace.sources,
        assumptions=trace.assumptions,
    )


def _tallies(trace: Trace, causes: Mapping[str, Ints], codes: Ints) -> Iterator[tuple[int, Tally]]:
    """For each code, its first request and its counts."""
    order = np.argsort(codes, kind="stable")
    _, starts, requests = np.unique(codes[order], return_index=True, return_counts=True)
    sums = np.add.reduceat(np.stack([trace.prompt_tokens, *causes.values()], axis=1)[order], starts)
    for first, count, (tokens, *missed) in zip(
        order[starts].tolist(), requests.tolist(), sums.tolist(), strict=True
    ):
        yield (
            first,
            Tally(count, tokens, tokens - sum(missed), Causes(**dict(zip(causes, missed, strict=True)))),
        )


def _groups(trace: Trace, causes: Mapping[str, Ints], labels: Labels) -> tuple[Group, ...]:
    """Those that miss most come first."""
    tallies = _tallies(trace, causes, labels.codes)
    groups = (Group(**vars(tally), group=labels.names[labels.codes[first]]) for first, tally in tallies)
    return tuple(sorted(groups, key=lambda group: group.hit_tokens - group.prompt_tokens))


def _periods(trace: Trace) -> Ints:
    times = trace.times_s if trace.order == "time" else None
    clock = times if times is not None and times.any() else np.arange(trace.requests)
    return np.minimum(clock * PERIODS / max(clock.max(), 1e-9), PERIODS - 1).astype(np.int64)


def _departures(trace: Trace, scopes: Ints, misses: Misses) -> Departures | None:
    if trace.conversations is None:
        return None
    order = np.lexsort((scopes, trace.conversations))
    earlier, later = order[:-1], order[1:]
    same = (trace.conversations[earlier] == trace.conversations[later]) & (scopes[earlier] == scopes[later])
    kept = np.minimum(reusable_blocks(trace)[earlier], reusable_blocks(trace)[later]) * trace.block_tokens
    lost = (kept - (trace.prompt_tokens - misses.unlimited)[later])[same]
    # A template may spell the end of a prompt differently in the next turn, which can cost its last block.
    lost = lost[lost > trace.block_tokens]
    return Departures(len(lost), int(lost.sum())) if len(lost) else None
