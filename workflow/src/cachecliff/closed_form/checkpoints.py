"""Replay a log through a cache that keeps windows and recurrent states only at checkpoints, as vLLM does.

A checkpoint is left where a prompt ends, and where its full-attention hit ended if no checkpoint was there. That
depends on what the cache held, so each capacity takes a replay of its own.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cachecliff.closed_form.replay import Replay
from cachecliff.jit import compiled
from cachecliff.reuse.distances import engine_touches, reusable_blocks
from cachecliff.serving.storage import Storage
from cachecliff.traces import Trace
from cachecliff.traces.ragged import Ints

Ids = NDArray[np.int32]
CHUNK_TOKENS = 8192


@compiled
def _use(older: Ids, newer: Ids, node: int) -> int:
    """Make a node the most recent in a ring whose last slot is its head. Gives 1 if it was not in the ring."""
    head, is_new = len(older) - 1, older[node] < 0
    if not is_new:
        newer[older[node]], older[newer[node]] = newer[node], older[node]
    older[node], newer[node] = older[head], head
    newer[older[head]] = node
    older[head] = node
    return int(is_new)


@compiled
def _boundary(tokens: int, hit_tokens: int, block_tokens: int) -> int:
    """The log's blocks up to the last place within `tokens` where a hit can end."""
    return tokens // hit_tokens * hit_tokens // block_tokens


@compiled
def _replay(
    touches: Ids,
    ends: Ints,
    shapes: Ints,
    sizes: NDArray[np.float64],
    geometry: Ints,
    older: Ids,
    newer: Ids,
    hits: Ints,
) -> float:
    # Node 2b is block b in the full-attention layers, and node 2b + 1 is that block in the others.
    block_tokens, hit_tokens, reach, recurrent = geometry
    head, used = len(older) - 1, 0.0
    older[head] = newer[head] = head
    for request in range(len(hits)):
        first, (prompt, length, limit) = ends[request] - 1, shapes[request]
        matched = 0
        while matched < limit and older[2 * touches[first - matched]] >= 0:
            matched += 1
        hit = run = 0
        for block in range(matched - 1, -1, -1):
            ends_here = _boundary((block + 2) * block_tokens - 1, hit_tokens, block_tokens) == block + 1
            if older[2 * touches[first - block] + 1] < 0:
                hit = run = 0
            elif run or ends_here:
                hit, run = hit or block + 1, run + 1
                if run == reach:
                    break
        hits[request] = hit
        parting = _boundary(matched * block_tokens, hit_tokens, block_tokens)
        last = _boundary(max(prompt - 1, 0), hit_tokens, block_tokens)
        whole = _boundary(prompt, hit_tokens, block_tokens)
        reply = max(whole, _boundary(length * block_tokens, hit_tokens, block_tokens))
        for end in (hit, parting, reply * recurrent, whole, last):
            for block in range(end - 1, max(end - reach, 0) - 1, -1):
                used += sizes[1] * _use(older, newer, 2 * touches[first - block] + 1)
        for block in range(reply - 1, -1, -1):
            used += sizes[0] * _use(older, newer, 2 * touches[first - block])
        # While a chunk of the prompt is computed, the window layers hold all of it.
        room = sizes[3] - sizes[2] * min(prompt - hit * block_tokens, CHUNK_TOKENS)
        while used > room and newer[head] != head:
            oldest = newer[head]
            newer[head], older[newer[oldest]], older[oldest] = newer[oldest], head, -1
            used -= sizes[oldest % 2]
    return used


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """Sizes are of one copy."""

    _parts: tuple[tuple[Ids, Ints, Ints], ...]
    _sizes: tuple[float, ...]
    """A block in the full-attention layers, a block of a checkpoint, and a token in the window layers."""
    _geometry: Ints

    @classmethod
    def of(cls, trace: Trace, replay: Replay, storage: Storage) -> "Checkpoints":
        """`replay` gives each request's cache, and the most that it can find before a time-to-live ends."""
        limits, parts = replay.held_blocks(np.inf), []
        for start, end in pairwise(replay.bounds):
            part = trace.take(replay.requests[start:end])
            touches, offsets = engine_touches(part)
            if len(replay.bounds) > 2:  # Each cache's ring needs slots for its own blocks only.
                touches = np.unique(touches, return_inverse=True)[1].astype(np.int32)
            most = np.minimum(limits[start:end], reusable_blocks(part))
            parts.append(
                (touches, offsets[1:], np.column_stack([part.prompt_tokens, np.diff(offsets), most]))
            )
        full, *others = storage.lanes
        size, own = trace.block_tokens, storage.block_tokens
        reach = max(1, *(math.ceil((lane.reach_tokens - 1) / size) for lane in others))
        # A window is kept in whole blocks of the engine's, and a checkpoint's bytes are spread over the log's.
        checkpoint_bytes = sum(
            lane.hbm_bytes * (own * math.ceil((lane.reach_tokens - 1) / own) if lane.reach_tokens else 1)
            for lane in others
        )
        window_bytes = sum(lane.hbm_bytes for lane in others if lane.kind == "window")
        recurrent = storage.running_snapshots > 1
        return cls(
            tuple(parts),
            tuple(
                each / storage.hbm_copies
                for each in (full.hbm_bytes * size, checkpoint_bytes / reach, window_bytes)
            ),
            np.array([size, storage.hit_tokens, reach, recurrent], np.int64),
        )

    def replay(self, capacity_bytes: float) -> tuple[Ints, float]:
        """The blocks that each request finds, and the room that the fullest cache needs at the end."""
        sizes, found, fullest = np.array([*self._sizes, capacity_bytes]), [], 0.0
        for touches, ends, shapes in self._parts:
            older, hits = (
                np.full(2 * int(touches.max(initial=0)) + 3, -1, np.int32),
                np.zeros(len(ends), np.int64),
            )
            used = _replay(touches, ends, shapes, sizes, self._geometry, older, np.empty_like(older), hits)
            found.append(hits)
            fullest = max(fullest, used)
        return np.concatenate(found), fullest + sizes[2] * CHUNK_TOKENS
