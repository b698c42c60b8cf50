"""One run of a load generator, whichever tool made it. A measuring job imports this, so it needs numpy alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
MAX_REQUESTS = 1_000_000
# A client that waits for its reply sends the next request within this time, or this share of a request's.
_TURNAROUND_S, _TURNAROUND_SHARE = 0.02, 0.05


@dataclass(frozen=True, eq=False)
class SentRequests:
    """One value for each request, in the order of sending. NaN stands for what the tool did not record."""

    place: Ints
    """In the file, from 1."""
    prompt_tokens: Ints
    output_tokens: Ints
    start_s: Floats
    ttft_s: Floats
    tpot_s: Floats
    cached_tokens: Floats
    errors: NDArray[np.object_]
    """Why it failed, or empty."""
    counted: Mask
    """False for one that failed, warmed up, or was cut off when the run ended."""
    session: Ints
    """Requests with one number are the turns of a session."""

    @classmethod
    def of(
        cls, prompt_tokens: Floats, output_tokens: Floats, order: Any = None, **known: Any
    ) -> "SentRequests":
        """`order` is any key that rises with the order of sending. By default it is the start."""
        count = len(prompt_tokens)
        if not 0 < count <= MAX_REQUESTS:
            raise InputError(f"it has {count:,} requests. A run can have from 1 to {MAX_REQUESTS:,}.")
        columns: dict[str, Any] = dict.fromkeys(
            ("start_s", "ttft_s", "tpot_s", "cached_tokens"), [np.nan] * count
        )
        columns |= {"errors": [""] * count, "counted": [True] * count, "session": np.arange(count)}
        columns |= {name: value for name, value in known.items() if value is not None}
        columns["errors"] = np.array(
            [" ".join(str(one or "").split()) for one in columns["errors"]], np.object_
        )
        counted = columns["counted"] = np.asarray(columns["counted"], bool) & (columns["errors"] == "")
        if np.isnan(prompt_tokens[counted] + output_tokens[counted]).any():
            raise InputError(
                "it lacks the lengths of some prompts or replies. Have the server report its usage, or let the "
                "tool count the tokens."
            )
        prompts, outputs = (
            np.minimum(np.nan_to_num(one), 1e12).astype(np.int64) for one in (prompt_tokens, output_tokens)
        )
        arrays = {name: np.asarray(column) for name, column in columns.items()}
        found = cls(np.arange(1, count + 1), prompts, outputs, **arrays)
        return found.take(np.argsort(found.start_s if order is None else order, kind="stable"))

    def __len__(self) -> int:
        return len(self.place)

    def take(self, chosen: Ints | Mask) -> "SentRequests":
        return replace(self, **{one.name: getattr(self, one.name)[chosen] for one in fields(self)})

    @property
    def failed(self) -> Mask:
        return np.asarray(self.errors != "")

    @property
    def usual_error(self) -> str:
        return "".join(error for error, _ in Counter(self.errors[self.failed]).most_common(1))

    @property
    def finish_s(self) -> Floats:
        return self.start_s + self.ttft_s + np.nan_to_num(self.tpot_s) * np.maximum(self.output_tokens - 1, 0)

    @property
    def figures(self) -> dict[str, float]:
        own = self.take(self.counted)
        duration_s = float(own.finish_s.max() - own.start_s.min()) if len(own) else 0.0
        return figures_of(own.ttft_s, own.tpot_s, own.output_tokens, duration_s)

    @property
    def has_starts(self) -> bool:
        return bool(np.isfinite(self.start_s[~self.failed]).all())

    @property
    def has_times(self) -> bool:
        return bool(np.isfinite(self.ttft_s[self.counted]).all())


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A summary says only how many requests there were and how long, so its `sent` are drawn to match."""

    tool: str
    place: str
    sent: SentRequests
    figures: Mapping[str, float]
    """What was measured, by the keys of a prediction's range."""
    clients: int | None = None
    """Those of a closed loop, which each wait for their reply."""
    span_s: float | None = None
    """Over how long an open load arrived, if the tool kept no start times."""
    burstiness: float = 1.0
    """The shape of the gamma distribution of its gaps."""
    failures: int = 0
    hit_rate: float | None = None
    shared_prefixes: tuple[int, int] | None = None
    """The groups of requests that start alike, and the tokens of that start."""
    server: Mapping[str, Any] = field(default_factory=dict)
    """What the file says of the server, as settings."""
    features: tuple[str, ...] = ()
    """`speculation` if the server speculated, `ramp` if the rate rose, `sglang` if it has SGLang's own API."""

    def after(self, warmup: int) -> "Benchmark":
        """With the first requests left out of its figures."""
        sent = replace(self.sent, counted=self.sent.counted & (np.arange(len(self.sent)) >= warmup))
        if not (sent.counted.any() and self.sent.has_times):
            raise InputError(
                "--warmup needs a result that has each request, and more of them than it leaves out."
            )
        return replace(self, sent=sent, figures=sent.figures)


def figures_of(ttft_s: Floats, tpot_s: Floats, output_tokens: Ints, duration_s: float) -> dict[str, float]:
    """The one definition of the four figures, for measured and for simulated requests."""
    ttft_s, tpot_s = ttft_s[np.isfinite(ttft_s)], tpot_s[np.isfinite(tpot_s)]
    found = {"ttft_mean_s": ttft_s.mean(), "ttft_p99_s": np.percentile(ttft_s, 99)} if len(ttft_s) else {}
    found |= {"tpot_mean_s": tpot_s.mean()} if len(tpot_s) else {}
    found |= {"output_tokens_per_s": output_tokens.sum() / duration_s} if duration_s > 0 else {}
    return {key: float(value) for key, value in found.items() if value > 0}


def of_requests(
    tool: str, place: str, sent: SentRequests, most_clients: int | None, unpaced: bool, **more: Any
) -> Benchmark:
    """A run whose every request was recorded with its start. An `unpaced` one states that only its clients limit it."""
    if not (sent.has_starts and sent.has_times):
        raise InputError("some requests have no time of their first token. Run it again with streaming on.")
    clients = closed_loop(sent, most_clients) if sent.counted.any() else None
    if unpaced and most_clients and len(np.unique(sent.session)) == len(sent):
        clients = min(most_clients, len(sent))
    return Benchmark(tool, place, sent, sent.figures, clients, failures=int(sent.failed.sum()), **more)


def closed_loop(sent: SentRequests, most_clients: int | None) -> int | None:
    """The clients, if most requests were sent when an earlier one ended.

    Such a load follows the server's speed, so a faster or slower server must not be given its times.
    """
    served = sent.take(~sent.failed & np.isfinite(sent.finish_s))
    starts_s, ends_s = np.sort(served.start_s), np.sort(served.finish_s)
    in_flight = np.arange(1, len(served) + 1) - np.searchsorted(ends_s, starts_s + 1e-4, "right")
    clients = min(most_clients or max(int(in_flight.max()), 1), len(served))
    slack_s = max(_TURNAROUND_S, _TURNAROUND_SHARE * float(np.median(served.finish_s - served.start_s)))
    if clients == len(served):
        return clients if most_clients and np.ptp(starts_s) <= slack_s else None
    following = float(np.mean(starts_s[clients:] - ends_s[:-clients] <= slack_s))
    if most_clients:
        return clients if following >= 0.5 else None
    # A steady rate can keep pace with the replies by chance. Clients also start together.
    together = starts_s[clients - 1] - starts_s[0] <= 0.25 * (clients - 1) * np.ptp(starts_s) / len(served)
    return clients if together and following >= 0.9 else None


def numbers(values: Sequence[Any], name: str) -> Floats:
    """A missing value is NaN."""
    if not all(one is None or (type(one) in (int, float) and 0 <= one < 1e20) for one in values):
        raise InputError(f"{name} is not made of numbers from 0 up.")
    return np.array(values, np.float64)


def positive(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise InputError(f"{name} {'is missing' if value is None else 'must be one number above 0'}.")
    return float(value)


def at(value: Any, *keys: str | int) -> Any:
    """What lies under these keys in nested JSON, or None."""
    for key in keys:
        if isinstance(key, int):
            value = value[key] if isinstance(value, list) and key < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def drawn(
    requests: float, prompt_tokens: float, output_tokens: float, shortest_share: float = 1.0
) -> SentRequests:
    """Requests with these mean lengths, spread evenly from a share of the longest up to it."""
    if requests > MAX_REQUESTS:
        raise InputError(f"it has {requests:,.0f} requests. A run can have from 1 to {MAX_REQUESTS:,}.")
    shares = np.random.default_rng(0).uniform(shortest_share, 1, (2, math.ceil(requests)))
    lengths = shares / shares.mean(axis=1, keepdims=True) * np.array([[prompt_tokens], [output_tokens]])
    return SentRequests.of(*np.maximum(np.round(lengths), 1))
