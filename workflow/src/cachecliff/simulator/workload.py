"""What is asked of the servers: copies of a log's requests, and the rule by which they arrive."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.reuse.controls import first_requests
from cachecliff.simulator.spec import Load
from cachecliff.traces.demand import Demand, demand_of
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints, gather, offsets_of
from cachecliff.traces.trace import Trace

Floats = NDArray[np.float64]
MAX_REQUESTS = 50_000_000
TOGETHER_S = 1.0
SHIFT_S = 300.0
"""Copies of a log are shifted by up to this: enough to part their bursts, and too little to flatten a day's peak."""
MANY_CONVERSATIONS = 10
STEADY_TURNS = (8, 32)
"""Each session warms up for a mean conversation's turns, within these bounds, and is then counted for as many."""
LEAST_COUNTED = 5000
TYPICAL_TOKEN_S = 0.02
"""Only to choose where the first sessions join their conversations. The warm-up outlasts the guess."""


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """The arrays have one value for each request to be sent, unless they say otherwise."""

    demand: Demand
    load: Load
    rows: Ints
    """Which of the trace's requests this is."""
    copies: Ints
    """Which copy of it. Copies share only the `common_blocks`."""
    next_turns: Ints
    """The request that follows this one's reply, or -1. A further reply to the same prompt does not wait for it."""
    think_s: Floats
    """The wait before this request, from the reply to the one before."""
    openers: Ints
    """In order, the requests that follow no other. A client that has finished takes the next."""
    starts_s: Floats
    """When each opener arrives, or each client starts."""
    common_blocks: Ints
    """For each request of the trace: how many of its leading blocks are the same in every copy."""
    counted: range | None = None
    """In a steady state only these arrivals count, and the run ends with them."""

    def __post_init__(self) -> None:
        if self.warmup >= self.requests:
            raise InputError(
                f"a --warmup of {self.warmup:,} must leave some of {self.requests:,} requests to count."
            )

    @property
    def trace(self) -> Trace:
        return self.demand.trace

    @property
    def requests(self) -> int:
        return len(self.rows)

    @cached_property
    def typical_prompt_tokens(self) -> float:
        """The length of the prompt that the median prompt token is in."""
        lengths = np.sort(self.prompt_tokens[:: 1 + self.requests // 100_000])
        total = np.cumsum(lengths)
        return float(lengths[np.searchsorted(total, total[-1] / 2)])

    @property
    def clients(self) -> int:
        return self.load.clients

    @property
    def warmup(self) -> int:
        """The first requests, which fill the caches and are left out of the answer."""
        return self.load.warmup or 0

    @property
    def counted_requests(self) -> int:
        return len(self.counted) if self.counted else self.requests - self.warmup

    @property
    def prompt_tokens(self) -> Ints:
        return self.trace.prompt_tokens[self.rows]

    @cached_property
    def output_tokens(self) -> Ints:
        return _output_tokens(self.trace, self.load)[self.rows]

    @property
    def ignore_eos(self) -> bool:
        return self.load.max_tokens == "exact"

    @property
    def max_tokens(self) -> Ints:
        """What each client asks for, which is never less than it gets. One that states no limit has `MAX_TOKENS`."""
        if self.ignore_eos:
            return self.output_tokens
        if self.load.max_tokens or self.trace.max_tokens is None:
            return np.maximum(self.load.max_tokens or MAX_TOKENS, self.output_tokens)
        logged = self.trace.max_tokens[self.rows]
        return np.where(logged > 0, np.maximum(logged, self.output_tokens), MAX_TOKENS)

    @cached_property
    def conversations(self) -> Ints | None:
        if (logged := self.trace.conversations) is None:
            return None
        return logged[self.rows] + self.copies * (int(logged.max()) + 1)

    def scaled(self, factor: float) -> "Workload":
        """This many times the users. A closed load from cold gets enough copies of the log for them."""
        load = replace(self.load, users=self.load.users * factor)
        if load.clients and not load.steady:
            load = replace(load, repeat=math.ceil(load.repeat * factor))
        return _arranged(self.demand, load)


def starts_together(trace: Trace) -> bool:
    """Whether each conversation has a clock of its own, so that by the log's times all of them start at once."""
    if trace.times_s is None or trace.conversations is None:
        return False
    early = trace.conversations[trace.times_s <= min(TOGETHER_S, trace.times_s.max() / 100)]
    count = len(np.unique(trace.conversations))
    return 1 < count < trace.requests and len(np.unique(early)) >= 0.9 * count


def _output_tokens(trace: Trace, load: Load) -> Ints:
    """For each request of the trace. A reply has at least one token."""
    if load.output_tokens or trace.output_tokens is None:
        return np.full(trace.requests, load.output_tokens)
    return np.maximum(trace.output_tokens, 1)


def _refuse_above_limit(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise InputError(
            f"this load comes to {requests:,.0f} requests, and at most {MAX_REQUESTS:,} are simulated. Use a part "
            "of the log with --requests, or a part of the users on as large a part of the fleet."
        )


def common_blocks(trace: Trace) -> Ints:
    """For each request, its leading blocks that many conversations have, as they have a system prompt.

    Where the log names no conversations, each prompt that no other extends stands for the end of one.
    """
    offsets, blocks = trace.offsets, trace.blocks
    counts = np.diff(offsets)
    if not trace.block_count:
        return counts
    holders = np.zeros(trace.block_count, np.int64)
    if trace.conversations is not None:
        order = np.argsort(trace.conversations, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(trace.conversations[order])) + 1)
        for group in groups:
            holders[gather(blocks, offsets[group], counts[group])] += 1  # A repeated index adds once.
        conversations = len(groups)
    else:
        whole = np.minimum(counts, trace.prompt_tokens // trace.block_tokens)
        extended = np.zeros(trace.block_count, bool)
        extended[gather(blocks, offsets[:-1], np.maximum(whole - 1, 0))] = True
        long_enough = np.flatnonzero(whole)
        lasts, firsts = np.unique(blocks[offsets[long_enough] + whole[long_enough] - 1], return_index=True)
        ends = long_enough[firsts[~extended[lasts]]]
        holders += np.bincount(gather(blocks, offsets[ends], whole[ends]), minlength=trace.block_count)
        conversations = len(ends)
    common = np.flatnonzero((holders >= max(2, min(MANY_CONVERSATIONS, conversations / 2)))[blocks])
    return np.diff(np.searchsorted(common, offsets))


def _users_of(trace: Trace, common: Ints) -> Ints:
    """A number for each request's conversation. Without names, requests that share a private block are one."""
    if trace.conversations is not None:
        return trace.conversations
    users = trace.block_count + np.arange(trace.requests)
    private = np.flatnonzero(np.diff(trace.offsets) > common)
    users[private] = trace.blocks[trace.offsets[private] + common[private]]
    return users


def _open(demand: Demand, load: Load) -> Workload:
    """Each copy is shifted a little further, and what passes the log's end comes in at its start.

    A fraction of a copy is a seeded draw of whole conversations.
    """
    trace = demand.trace
    times_s = trace.spread_times_s if load.ties == "spread" else trace.times_s
    assert times_s is not None
    rows = np.arange(trace.requests)
    copies, common = np.zeros_like(rows), np.zeros_like(rows)
    if load.users != 1:
        _refuse_above_limit(load.users * trace.requests)
        common, whole = common_blocks(trace), math.floor(load.users)
        users = np.unique(_users_of(trace, common), return_inverse=True)[1]
        ranks = np.random.default_rng(0).permutation(users.max() + 1)
        drawn = rows[ranks[users] < math.ceil((load.users - whole) * len(ranks) - 1e-9)]
        copies = np.concatenate((np.repeat(np.arange(whole), len(rows)), np.full(len(drawn), whole)))
        rows = np.concatenate((np.tile(rows, whole), drawn))
        period_s = float(times_s.max()) * trace.requests / max(trace.requests - 1, 1)
        times_s = times_s[rows] + copies * (min(SHIFT_S, period_s) / math.ceil(load.users))
        times_s = np.where(times_s >= period_s, times_s - period_s, times_s)
        order = np.argsort(times_s, kind="stable")
        rows, copies, times_s = rows[order], copies[order], times_s[order]
    alone, at_once = np.full(len(rows), -1), np.zeros(len(rows))
    return Workload(
        demand, load, rows, copies, alone, at_once, np.arange(len(rows)), times_s / load.rate_scale, common
    )


def _turns(trace: Trace) -> tuple[Ints, Ints, Floats]:
    """The requests, conversation after conversation. Then each conversation's length, and the wait before each."""
    assert trace.conversations is not None
    _, firsts, names = np.unique(trace.conversations, return_index=True, return_inverse=True)
    rows = np.argsort(firsts[names], kind="stable")
    before, after, times_s = rows[:-1], rows[1:], trace.times_s
    gap_s = np.full(len(after), np.nan) if times_s is None else times_s[after] - times_s[before]
    waits_s = gap_s if trace.durations_s is None else gap_s - np.nan_to_num(trace.durations_s[before])
    if trace.think_s is not None:
        # A logged think time can be stale, but is never longer than the gap between the two requests.
        waits_s = np.where(np.isnan(trace.think_s[after]), waits_s, np.fmin(trace.think_s[after], gap_s))
    waits_s = np.where(names[before] == names[after], np.maximum(np.nan_to_num(waits_s), 0), 0)
    return rows, np.bincount(names)[np.argsort(firsts)], np.concatenate(([0.0], waits_s))


def _from_cold(demand: Demand, load: Load) -> Workload:
    """Exactly `repeat` copies that share nothing. Sessions start over one mean think time."""
    trace, count = demand.trace, demand.trace.requests
    _refuse_above_limit(count * load.repeat)
    openers, following, think_s = np.flatnonzero(~demand.further), np.full(count, -1), np.zeros(count)
    following[np.flatnonzero(demand.further) - 1] = np.flatnonzero(demand.further)
    if load.sessions:
        order, lengths, waits_s = _turns(trace)
        ends = np.cumsum(lengths)
        following[order[:-1]], think_s[order] = order[1:], waits_s
        following[order[ends - 1]], openers = -1, order[ends - lengths]
    shifts = count * np.arange(load.repeat)[:, None]
    clients = min(load.clients, len(openers) * load.repeat)
    over_s = float(think_s.sum() / max(count - len(openers), 1)) * (load.ties == "spread")
    return Workload(
        demand,
        load,
        rows=np.tile(np.arange(count), load.repeat),
        copies=np.repeat(np.arange(load.repeat), count),
        next_turns=np.where(following < 0, -1, following + shifts).reshape(-1),
        think_s=np.tile(think_s, load.repeat),
        openers=(openers + shifts).reshape(-1),
        starts_s=np.arange(clients, dtype=np.float64) * (over_s / clients),
        common_blocks=np.zeros(count, np.int64),
    )


def _steady(demand: Demand, load: Load) -> Workload:
    """The first sessions join conversations part of the way through, as at any moment of a running service.

    So the mix of short and long prompts is steady from the start, and only the caches and queues need warming.
    Whole conversations follow, in a fixed shuffled order, and each pass over the log is a fresh copy.
    """
    trace = demand.trace
    order, lengths, waits_s = _turns(trace)
    clients, ends, rng = load.clients, np.cumsum(lengths), np.random.default_rng(0)
    turns = int(np.clip(lengths.mean(), *STEADY_TURNS))
    counted = max(clients * turns, LEAST_COUNTED, trace.requests * load.repeat)
    warmup = max(clients * turns, LEAST_COUNTED // 5)
    # What the sessions have yet to send when the last counted request arrives.
    unsent = 2 * clients * float(lengths @ lengths) / trace.requests
    _refuse_above_limit(warmup + counted + unsent)

    # Laid end to end, each turn lasts until the next one. The sessions join at evenly spaced moments.
    lasts_s = _output_tokens(trace, load)[order] * TYPICAL_TOKEN_S + np.roll(waits_s, -1)
    until_s = np.cumsum(lasts_s)
    moments_s = rng.permutation(np.arange(clients) + 0.5) * (until_s[-1] / clients)
    joined = np.searchsorted(until_s, moments_s)
    passes, later = np.divmod(
        np.arange(math.ceil((warmup + counted + unsent) / lengths.mean())), len(lengths)
    )
    later = rng.permutation(len(lengths))[later]

    firsts = np.concatenate((joined, (ends - lengths)[later]))
    sizes = np.concatenate((ends[np.searchsorted(ends, joined, "right")] - joined, lengths[later]))
    bounds = offsets_of(sizes)
    places = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], sizes)
    next_turns, think_s = np.arange(1, len(places) + 1), waits_s[places]
    next_turns[bounds[1:] - 1], think_s[bounds[:-1]] = -1, 0
    going = np.flatnonzero(sizes[:clients] > 1)
    think_s[bounds[going] + 1] = np.minimum(think_s[bounds[going] + 1], (until_s[joined] - moments_s)[going])
    copies = np.repeat(np.concatenate((np.arange(clients), clients + passes)), sizes)
    # Each first request misses, so they are spread over as long as the warm-up allows.
    starts_s = np.arange(clients, dtype=np.float64) * (turns * float(waits_s.mean()) / clients)
    common, counting = common_blocks(trace), range(warmup, warmup + counted)
    return Workload(
        demand, load, order[places], copies, next_turns, think_s, bounds[:-1], starts_s, common, counting
    )


def _arranged(demand: Demand, load: Load) -> Workload:
    return (_steady if load.steady else _from_cold if load.clients else _open)(demand, load)


def workload_of(trace: Trace, load: Load | None = None, **changes: Any) -> Workload:
    """`changes` are fields of `Load`."""
    load = replace(load or Load(), **changes)
    trace = first_requests(trace, load.requests or trace.requests)
    if trace.times_ns is not None and (np.diff(trace.times_ns) < 0).any() and not load.concurrency:
        trace = trace.in_time_order()
    if trace.times_ns is None and not load.clients:
        raise InputError(
            "the log has no times, so it does not say when requests arrive. Give --concurrency N for N clients "
            "that each wait for their reply, --sessions N, or --column time=NAME."
        )
    if load.sessions and trace.conversations is None:
        raise InputError(
            "--sessions needs conversations, and the log names none. Give --column conversation=NAME, or use "
            "--users or --concurrency."
        )
    if load.output_tokens is None and trace.output_tokens is None:
        raise InputError(
            "the log has no output lengths, and decoding sets much of the load. Give a typical one with "
            "--output-tokens N, or name the column with --column output=NAME."
        )
    if load.output_tokens:
        trace = replace(trace, blank_outputs=None)
    timed = not load.concurrency and not (load.sessions and trace.think_s is not None)
    return _arranged(demand_of(trace, needs_times=timed), load)
