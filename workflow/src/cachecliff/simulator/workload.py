"""What is asked of the servers: a log's requests, and the rule by which they arrive."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError, unknown_name
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints
from cachecliff.traces.trace import Trace

Floats = NDArray[np.float64]
MAX_CLIENTS = 10_000_000
MAX_REQUESTS = 50_000_000
RATE_SCALES = (1e-6, 1e6)
TOGETHER_S = 1.0


@dataclass(frozen=True, eq=False)
class Workload:
    """An open load keeps the log's times. `concurrency` or `sessions` closes it: clients wait for replies."""

    trace: Trace
    output_tokens: Ints = field(repr=False)
    times_s: Floats | None = field(repr=False)
    """At the log's own rate."""
    rate_scale: float = 1.0
    concurrency: int | None = None
    sessions: int | None = None
    repeat: int = 1
    """Copies of the log that share no blocks, one after another."""
    ties: str = "spread"
    warmup: int = 0
    """The first requests, which fill the caches and are left out of the answer."""
    _affinities: dict[int, Ints] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in ("concurrency", "sessions", "repeat"):
            if (value := getattr(self, name)) is not None and not 1 <= value <= MAX_CLIENTS:
                raise InputError(f"--{name} must be from 1 to {MAX_CLIENTS:,}, not {value:,}.")
        if not RATE_SCALES[0] <= self.rate_scale <= RATE_SCALES[1]:
            raise InputError(f"--rate-scale must be from 0.000001 to 1,000,000, not {self.rate_scale}.")
        if self.repeat > 1 and not self.clients:
            raise InputError(
                "--repeat needs --sessions or --concurrency. For the log's times, use --rate-scale."
            )
        if not 0 <= self.warmup < self.requests:
            raise InputError(
                f"a --warmup of {self.warmup:,} must leave some of {self.requests:,} requests to count."
            )
        if self.requests > MAX_REQUESTS:
            raise InputError(f"{self.requests:,} requests are too many. Simulate at most {MAX_REQUESTS:,}.")

    @property
    def requests(self) -> int:
        return self.trace.requests * self.repeat

    @property
    def clients(self) -> int:
        """Those of a closed load, or 0."""
        return self.concurrency or self.sessions or 0

    @cached_property
    def turns(self) -> tuple[Ints, Ints, Floats]:
        """In one copy: the first request of each session, and each request's next turn (or -1) and think time."""
        trace = self.trace
        following, think_s = np.full(trace.requests, -1), np.zeros(trace.requests)
        if not self.sessions or trace.conversations is None:
            return np.arange(trace.requests), following, think_s
        order = np.argsort(trace.conversations, kind="stable")
        continues = trace.conversations[order[1:]] == trace.conversations[order[:-1]]
        before, after = order[:-1][continues], order[1:][continues]
        following[before] = after
        gap_s = (
            np.full(len(after), np.nan)
            if self.times_s is None
            else self.times_s[after] - self.times_s[before]
        )
        waits_s = gap_s if trace.durations_s is None else gap_s - np.nan_to_num(trace.durations_s[before])
        if trace.think_s is not None:
            # A logged think time can be stale, but is never longer than the gap between the two requests.
            waits_s = np.where(np.isnan(trace.think_s[after]), waits_s, np.fmin(trace.think_s[after], gap_s))
        think_s[after] = np.maximum(np.nan_to_num(waits_s), 0)
        return np.sort(order[np.concatenate(([True], ~continues))]), following, think_s

    @property
    def starts_s(self) -> Floats:
        """When each request arrives, or each client starts. Sessions start over one mean think time."""
        if not self.clients:
            assert self.times_s is not None
            return self.times_s / self.rate_scale
        openers, following, think_s = self.turns
        clients = min(self.clients, len(openers) * self.repeat)
        over_s = think_s.sum() / max(np.sum(following >= 0), 1) if self.ties == "spread" else 0.0
        return np.arange(clients, dtype=np.float64) * (float(over_s) / clients)

    def scaled(self, factor: float) -> "Workload":
        """This many times the rate or the clients. The log is repeated if it has too few for them."""
        if not self.clients:
            return replace(self, rate_scale=self.rate_scale * factor)
        available = len(self.turns[0])
        clients = max(1, round(min(self.clients, available * self.repeat) * factor))
        repeat = max(self.repeat, math.ceil(clients / available))
        if self.sessions:
            return replace(self, sessions=clients, repeat=repeat)
        return replace(self, concurrency=clients, repeat=repeat)

    def affinities(self, engines: int) -> Ints:
        """Where the prefix affinity of `size` sends each request of one copy."""
        from cachecliff.closed_form.replay import route

        if engines not in self._affinities:
            routing = "prefix-affinity" if len(self.trace.blocks) else "round-robin"
            self._affinities[engines] = route(self.trace, engines, routing)
        return self._affinities[engines]


def starts_together(trace: Trace) -> bool:
    """Whether each conversation has a clock of its own, so that by the log's times all of them start at once."""
    if trace.times_s is None or trace.conversations is None:
        return False
    early = trace.conversations[trace.times_s <= min(TOGETHER_S, trace.times_s.max() / 100)]
    count = len(np.unique(trace.conversations))
    return 1 < count < trace.requests and len(np.unique(early)) >= 0.9 * count


def workload_of(
    trace: Trace,
    rate_scale: float | None = None,
    concurrency: int | None = None,
    sessions: int | None = None,
    ties: str = "spread",
    output_tokens: int | None = None,
    repeat: int = 1,
    warmup: int = 0,
) -> Workload:
    """`output_tokens` gives every reply that length. A reply has at least one token."""
    loads = {"--rate-scale": rate_scale, "--concurrency": concurrency, "--sessions": sessions}
    if len(given := [flag for flag, value in loads.items() if value is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each set the load. Give one of them.")
    if (ties := ties.strip().lower()) not in ("spread", "keep"):
        raise unknown_name("--ties", ties, ("spread", "keep"))
    if trace.times_ns is not None and (np.diff(trace.times_ns) < 0).any() and concurrency is None:
        trace = trace.in_time_order()
    if trace.times_ns is None and concurrency is None and sessions is None:
        raise InputError(
            "the log has no times, so it does not say when requests arrive. Give --concurrency N for N clients "
            "that each wait for their reply, --sessions N, or --column time=NAME."
        )
    if sessions is not None and trace.conversations is None:
        raise InputError(
            "--sessions needs conversations, and the log names none. Give --column conversation=NAME, or use "
            "--concurrency or --rate-scale."
        )
    if output_tokens is None and trace.output_tokens is None:
        raise InputError(
            "the log has no output lengths, and decoding sets much of the load. Give a typical one with "
            "--output-tokens N, or name the column with --column output=NAME."
        )
    if output_tokens is not None and not 1 <= output_tokens <= MAX_TOKENS:
        raise InputError(f"--output-tokens must be from 1 to {MAX_TOKENS:,}, not {output_tokens:,}.")
    if output_tokens or trace.output_tokens is None:
        outputs = np.full(trace.requests, output_tokens)
    else:
        outputs = np.maximum(trace.output_tokens, 1)
    times_s = trace.spread_times_s if ties == "spread" and sessions is None else trace.times_s
    scale = 1.0 if rate_scale is None else rate_scale
    return Workload(trace, outputs, times_s, scale, concurrency, sessions, repeat, ties, warmup)
