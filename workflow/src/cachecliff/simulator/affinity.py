"""Where the prefix-affinity router sends each request of a log."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.reuse.distances import engine_touches, reusable_blocks
from cachecliff.traces import Trace
from cachecliff.traces.ragged import Ints

# Prefix affinity follows a prefix only if it is this much of the prompt, so that one system prompt does
# not draw every request to one replica. It stops when a replica is this far past an even share of requests.
AFFINITY_SHARE = 0.25
AFFINITY_OVERLOAD = 1.25
AFFINITY_SLACK_REQUESTS = 8


@compiled
def _note_users(
    blocks: NDArray[np.int32],
    offsets: Ints,
    reusable: Ints,
    touches: NDArray[np.int32],
    touch_offsets: Ints,
    last: NDArray[np.int32],
    users: NDArray[np.int32],
) -> None:
    for request in range(len(reusable)):
        for at in range(offsets[request], offsets[request] + reusable[request]):
            users[at] = last[blocks[at]]
        for at in range(touch_offsets[request], touch_offsets[request + 1]):
            last[touches[at]] = request


def _last_users(trace: Trace) -> NDArray[np.int32]:
    """For each lookup that could hit, the last request to use its block. Otherwise -1."""
    users, last = np.full(len(trace.blocks), -1, np.int32), np.full(trace.block_count, -1, np.int32)
    _note_users(trace.blocks, trace.offsets, reusable_blocks(trace), *engine_touches(trace), last, users)
    return users


def route(trace: Trace, replicas: int, routing: str) -> Ints:
    """The replica of each request.

    Prefix affinity picks the replica that last served the longest prefix seen before, whether or not it is
    still cached there, as a router that cannot see into the caches does. Failing that, it picks the one with
    the fewest prompt tokens so far.
    """
    if replicas == 1 or routing == "round-robin":
        return np.arange(trace.requests) % replicas
    users = _last_users(trace)
    known = np.diff(np.searchsorted(np.flatnonzero(users >= 0), trace.offsets))
    follows = (known > 0) & (known * trace.block_tokens >= AFFINITY_SHARE * trace.prompt_tokens)
    leaders = np.full(trace.requests, -1)
    leaders[follows] = users[(trace.offsets[:-1] + known - 1)[follows]]
    chosen: list[int] = []
    counts, tokens = [0] * replicas, [0] * replicas
    for leader, prompt in zip(leaders.tolist(), trace.prompt_tokens.tolist(), strict=True):
        limit = AFFINITY_OVERLOAD * len(chosen) / replicas + AFFINITY_SLACK_REQUESTS
        replica = (
            chosen[leader] if leader >= 0 and counts[chosen[leader]] < limit else tokens.index(min(tokens))
        )
        chosen.append(replica)
        counts[replica] += 1
        tokens[replica] += prompt
    return np.array(chosen, np.int64)
