"""The settings of a replay. Its controls change one thing about a trace, to see how much is owed to that thing."""

import heapq
from dataclasses import dataclass, replace

import numpy as np

from cachecliff.errors import InputError, unknown_name
from cachecliff.settings import check, count, setting, switch, word
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import offsets_of
from cachecliff.traces.trace import Trace

ORDERS = ("time", "file")
GPU_TOKENS = 65_536
_SIZES = (0, 10**18)


@dataclass(frozen=True)
class Replay:
    gpu_tokens: int | None = setting(
        None, count, f"The GPU cache in tokens. [default: {GPU_TOKENS}]", within=_SIZES
    )
    gpu_blocks: int | None = setting(None, count, "The GPU cache in blocks.", within=_SIZES)
    tier_tokens: int | None = setting(
        None, count, "Also give the hit rate with a tier that adds N tokens.", within=_SIZES
    )
    optimal: bool = setting(False, switch, "Also give Belady's optimum for the GPU cache.")
    warmup: int = setting(0, count, "Let the first N requests fill the cache, uncounted.", within=_SIZES)
    order: str | None = setting(None, word, "The order of the replay. [default: time]", choices=ORDERS)
    interleave: int | None = setting(None, count, "Let N conversations take turns.")
    requests: int | None = setting(None, count, "Replay only the first N requests.")
    regroup: int | None = setting(None, count, "Regroup into larger blocks of B tokens.", metavar="B")

    def __post_init__(self) -> None:
        check(self)
        if self.gpu_tokens is not None and self.gpu_blocks is not None:
            raise InputError("give the GPU cache as --gpu-tokens or as --gpu-blocks, not both.")

    def of(self, trace: Trace) -> Trace:
        """What is replayed of a log. A request that was turned away touched no cache."""
        controls = {name: getattr(self, name) for name in ("order", "interleave", "requests", "regroup")}
        return arrange(trace.served(), **controls)

    def blocks(self, trace: Trace) -> int:
        """The size of the GPU cache."""
        tokens = GPU_TOKENS if self.gpu_tokens is None else self.gpu_tokens
        return tokens // trace.block_tokens if self.gpu_blocks is None else self.gpu_blocks


def arrange(
    trace: Trace,
    *,
    order: str | None = None,
    interleave: int | None = None,
    requests: int | None = None,
    regroup: int | None = None,
) -> Trace:
    """Put the requests in order, keep the first of them, then regroup their blocks. None changes nothing."""
    if order is not None:
        if order not in ORDERS:
            raise unknown_name("order", order, ORDERS)
        trace = trace.in_time_order() if order == "time" else trace.in_file_order()
    if interleave is not None:
        trace = interleaved(trace, interleave)
    if requests is not None:
        trace = first_requests(trace, requests)
    return trace if regroup is None else regrouped(trace, regroup)


def first_requests(trace: Trace, requests: int) -> Trace:
    if requests < 1:
        raise InputError(f"--requests must be at least 1, not {requests}.")
    if requests >= trace.requests:
        return trace
    note = f"Only the first {requests:,} of {trace.requests:,} requests were replayed."
    return replace(trace.take(np.arange(requests)), assumptions=(*trace.assumptions, note))


def regrouped(trace: Trace, block_tokens: int) -> Trace:
    group, left_over = divmod(block_tokens, trace.block_tokens)
    if left_over or not 1 <= block_tokens <= MAX_TOKENS:
        raise InputError(
            f"blocks of {trace.block_tokens} tokens cannot be regrouped to {block_tokens}. Give --regroup a "
            f"multiple of {trace.block_tokens}, up to {MAX_TOKENS:,}."
        )
    if group == 1:
        return trace
    return replace(
        trace,
        tree=trace.tree.regrouped(group, trace.partial_blocks),
        block_tokens=block_tokens,
        assumptions=(
            *trace.assumptions,
            f"Blocks were regrouped from {trace.block_tokens} to {block_tokens} tokens.",
        ),
    )


def interleaved(trace: Trace, at_once: int) -> Trace:
    """Conversations take turns, one request each. When one ends, the next to have begun takes its place."""
    if at_once < 1:
        raise InputError(f"--interleave must be at least 1, not {at_once}.")
    if trace.conversations is None:
        raise InputError("this log names no conversations to interleave. Give --column conversation=NAME.")
    _, firsts, conversations, lengths = np.unique(
        trace.conversations, return_index=True, return_inverse=True, return_counts=True
    )
    at_once = min(at_once, len(firsts))
    # A moment is a round times `at_once`, plus a place in the round.
    free = list(range(at_once))
    starts = np.empty(len(firsts), np.int64)
    for conversation in np.argsort(firsts).tolist():
        starts[conversation] = heapq.heapreplace(free, free[0] + int(lengths[conversation]) * at_once)
    turns = np.empty(trace.requests, np.int64)
    turns[np.argsort(conversations, kind="stable")] = np.arange(trace.requests) - np.repeat(
        offsets_of(lengths)[:-1], lengths
    )
    mixed = trace.take(np.argsort(starts[conversations] + turns * at_once))
    return replace(mixed, times_ns=None, order=f"{at_once} interleaved")
