"""What the compiled simulator reads and writes: arrays of records, so that a run needs no Python object.

An *engine* is one scheduler with its own KV cache: a replica, or one data-parallel rank of one. *Depth* 0 is
its HBM, and the tiers follow. A *lane* is the layers of one kind, whose blocks come and go together.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Record = Any
Records = NDArray[Any]


def _record(ints: str = "", floats: str = "", small: str = "") -> np.dtype[np.void]:
    kinds = ((ints, np.int64), (floats, np.float64), (small, np.int32))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


FLEET = _record(
    # Settings.
    "block_tokens log_block_tokens split caching demoting budget max_seqs lookahead clip_tokens context_tokens "
    "routing closed allowed_misses sample_every "
    # Progress.
    "started arrived events misses step_count sample_count free_slot slot_count free_hold hold_count",
    "ttl_s request_delay_s token_delay_s ttft_bound_s link_bytes_per_s missed_weight loaded_weight held_weight",
)
LANE = _record("hbm_bytes tier_bytes link_bytes reach_tokens recurrent")
"""The bytes are of one block. `reach_tokens` is how far back the layers look, and 0 if to the start."""
DEPTH = _record("first_cache stride hit_tokens", "bytes_per_s delay_s worked_s")
"""Engine `e` uses cache `first_cache + e · stride`, so a shared tier has stride 0."""
CACHE = _record("capacity empty idle", "busy_until_s")
"""In bytes. `idle` is cached and used by no request."""
SLOT = _record("key bytes", "used_s ready_s busy_until_s", "cache lane users older newer chained")
"""A block that can be looked up. Slot `c` is the sentinel of cache `c`'s list, and 0 also means none."""
HOLD = _record(small="slot block earlier")
ENGINE = _record(
    "index first_place running waiting first_waiting last_waiting loading first_loading last_loading finishing "
    "outstanding owed_tokens held_tokens quiet_steps skipped_steps quiet_near "
    "budget marks preempted prefills prefill_tokens prefill_context decodes decode_context "
    "near_prefill_context near_decode_context",
    "prefill_pairs near_pairs wake_s busy_until_s fence_s inbound_s outbound_s",
)
REQUEST = _record(
    "first_id id_shift first_private held_bytes loose_bytes",
    "think_s arrival_s admitted_s loaded_s first_token_s finish_s",
    "prompt final named_tokens storable_tokens next_turn engine order counted refusal cached_tokens preemptions "
    "length computed last_chunk quiet_until cached_blocks stored_blocks junction owed_tokens "
    "full_holds sparse_holds behind",
)
"""`length` is the prompt and the outputs so far, and `final` its last value. `loose_bytes` are the blocks
that it has in HBM and that nobody can look up."""
EVENT = _record("subject", "time_s")


class Memory(NamedTuple):
    fleet: Records
    lanes: Records
    depths: Records
    caches: Records
    slots: Records
    buckets: NDArray[np.int32]
    holds: Records
    ids: NDArray[np.int32]


class Servers(NamedTuple):
    requests: Records
    engines: Records
    running: NDArray[np.int32]
    """Each engine's running requests in order of admission, from its `first_place` on."""
    by_tokens_s: NDArray[np.float64]
    per_sum_s: NDArray[np.float64]
    steps: NDArray[np.float64]


class Traffic(NamedTuple):
    openers: NDArray[np.int64]
    """The first request of each session. Without sessions, every request."""
    times_s: NDArray[np.float64]
    arrivals: Records
    wakes: Records
    samples: NDArray[np.float64]
