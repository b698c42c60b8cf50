"""What the compiled simulator reads and writes.

An *engine* is one scheduler with its own KV cache: a replica, or one data-parallel rank of one. *Depth* 0 is
its HBM, and the tiers follow. A *lane* is the layers of one kind, whose blocks come and go together.
"""

from dataclasses import dataclass
from functools import cache
from math import inf, nan
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, Protocol, TypeVar, cast, get_type_hints

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from cachecliff.simulator.layout import Layout
    from cachecliff.simulator.spec import Deployment
    from cachecliff.simulator.workload import Workload

Small = Annotated[int, np.int32]
"""For the records of which there are millions."""
Tiny = Annotated[int, np.int16]
NONE = -1


class Record:
    """Declares the fields of an array's elements, with their first values if those are not 0."""


_Item = TypeVar("_Item")
_Record = TypeVar("_Record", bound=Record)
_RecordCo = TypeVar("_RecordCo", bound=Record, covariant=True)


class Records(Protocol[_RecordCo]):
    """A structured array, as compiled code sees it. An element is a view, so writing its fields lasts."""

    def __getitem__(self, index: int, /) -> _RecordCo: ...
    def __len__(self) -> int: ...


class Values(Protocol[_Item]):
    """An array of numbers, as compiled code sees it."""

    def __getitem__(self, index: int, /) -> _Item: ...
    def __setitem__(self, index: int, value: _Item, /) -> None: ...
    def __len__(self) -> int: ...


@cache
def _blank(kind: type) -> NDArray[Any]:
    """One record with its first values."""
    fields = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if isinstance(hint, type) and issubclass(hint, Record):
            fields[name] = _blank(cast(type, hint))
        else:
            dtype = {int: np.int64, float: np.float64, bool: np.bool_, Small: np.int32, Tiny: np.int16}[hint]
            fields[name] = np.array(getattr(kind, name, 0), dtype)
    layout = np.dtype([(name, first.dtype) for name, first in fields.items()], align=True)
    blank = np.zeros((), layout)
    for name, first in fields.items():
        blank[name] = first
    return blank


def records(kind: type[Record], count: int, /, **values: Any) -> Any:
    """An array of `kind`. If its first values are all 0, the system backs only the part that is touched."""
    blank = _blank(cast(type, kind))
    # The fields of an `np.record` are attributes in plain Python too.
    array = np.zeros(count, np.dtype((np.record, blank.dtype)))
    if any(raw := blank.tobytes()):
        array.view(np.uint8).reshape(count, len(raw))[:] = np.frombuffer(raw, np.uint8)
    for name, value in values.items():
        array[name] = value
    return array


def columns(array: object) -> NDArray[Any]:
    """Outside compiled code: the array itself, from which whole columns can be taken."""
    assert isinstance(array, np.ndarray)
    return array


class Fleet(Record):
    """The settings that every engine shares, and the progress of the run."""

    block_tokens: int
    log_block_tokens: int
    split: int
    """How many of the engine's blocks can end in one block of the log."""
    lanes: int
    checkpoints: bool = True
    """A hit must end where the window and recurrent lanes were kept."""
    caching: bool
    demoting: bool
    """A tier takes what the one above it evicts, and not a copy of every block."""
    ttl_s: float
    context_tokens: int
    """The longest prompt and reply, or 0 for no limit."""
    ignore_eos: bool
    closed: bool
    """Clients wait for replies, so a step can cause an arrival."""
    front_engines: int
    """The first so many engines take new requests. Any others only decode."""
    twins: int
    """In a split fleet, request `r` goes on in the decode pool as request `r + twins`. Otherwise 0."""
    first_counted: int
    end_counted: int
    """Only the requests that arrive from `first_counted` to before this are in the answer."""
    ttft_bound_s: float = inf
    allowed_misses: int
    tpot_bound_s: float = inf
    sample_every: int

    started: int
    """The openers that have been sent."""
    arrived: int
    last_arrived: int = NONE
    unjudged: int = NONE
    """The earliest request that has not been held against the bound on TTFT."""
    misses: int
    unfinished: int
    """Of the counted requests. A run that is to go on until the engines are idle starts with one too many."""
    tpots: int
    tpot_sum_s: float
    step_count: int
    events: int
    sample_count: int
    sampled_s: float


class Lane(Record):
    """The bytes are of one block."""

    hbm_bytes: int
    tier_bytes: int
    link_bytes: int
    """What each GPU sends over its host link."""
    reach_tokens: int
    """How far back the layers look, or 0 if to the start."""
    recurrent: bool


class Depth(Record):
    first_cache: int
    stride: int
    """Engine `e` uses cache `first_cache + e · stride`, so a shared tier has stride 0."""
    bytes_per_s: float
    write_bytes_per_s: float
    engine_bytes_per_s: float
    """The most that one engine moves in each direction."""
    delay_s: float
    """Added to each load."""
    freed_bytes: int
    """What a full tier evicts at once."""
    native: bool
    """It is the engine's own, and hears only of the blocks that a request stores or loads."""
    promotes: bool
    """It keeps what is loaded through it from below."""
    hit_tokens: int
    worked_s: float
    """The time spent on loads and stores, over all its caches."""


class Cache(Record):
    """One engine's HBM or tier, or a tier that all share. Cache `e` is the HBM of engine `e`."""

    capacity: int
    empty: int
    idle: int
    """The bytes that are cached and that no request uses."""
    ttl_s: float = inf
    busy_until_s: float
    clock: int
    offer: int
    """Like `clock`, which counts the ranks that a tier has given, a count of the offers to it."""
    free_slot: int
    slot_count: int
    """With `free_slot`, and only in cache 0: the allocator of a `blocks.SlotTable`."""


class Queue(Record):
    """Requests in order, linked through `Request.ahead` and `Request.behind`. A request is in one at most."""

    first: int = NONE
    last: int = NONE
    count: int


class Event(Record):
    time_s: float
    subject: int


class Request(Record):
    """A scheduler adds its own fields in a subclass."""

    first_id: int
    """Where its block ids begin in `Sim.ids`."""
    id_shift: int
    """Added to the ids of a copy of the log, past its `common_blocks`."""
    first_private: int
    """The first of the names of its blocks that the log does not name."""
    think_s: float
    """The client's pause between the reply to the turn before and this request."""
    arrival_s: float
    admitted_s: float = nan
    first_token_s: float = nan
    finish_s: float = nan
    """Like `first_token_s`, it is set when the step is launched, and so can lie ahead."""
    index: Small
    prompt: Small
    final: Small
    """The prompt and the whole reply."""
    max_tokens: Small
    common_blocks: Small
    named_tokens: Small
    """How far the log's ids reach. A logged reply follows its prompt."""
    next_turn: Small = NONE
    origin: Small = NONE
    """In a decode pool: the same request in the prefill pool."""
    order: Small = NONE
    """Its place among the arrivals."""
    next_arrived: Small = NONE
    engine: Small
    length: Small
    """The prompt and the outputs so far, with those of the steps under way."""
    computed: Small
    """The tokens that have KV, or will have once the steps under way end."""
    last_chunk: Small
    """The tokens of its latest step."""
    cached_tokens: Small
    preemptions: Small
    owed_tokens: Small
    """The prefill that the router expects of it. It counts against its engine until the first token."""
    held_tokens: Small
    """The room that the router expects it to take. It counts against its engine until the last token."""
    ahead: Small
    behind: Small
    refusal: Small
    further: bool
    """It is a further reply to the prompt of the request before it, and so is sent with that one."""
    counted: bool
    judged: bool
    """Whether it has met or missed the bound on TTFT."""


class Batch(Record):
    """The sums over a step's requests, as `step_time.SUMS` defines them."""

    prefills: int
    prefill_tokens: int
    prefill_pairs: float
    prefill_context: int
    decodes: int
    decode_context: int
    near_pairs: float
    near_prefill_context: int
    near_decode_context: int
    marks: int
    """The requests that get their first or last token."""


class Gauge(Record):
    """A quantity's latest value, and its integral over time since the last sample."""

    value: float
    area: float


class Engine(Record):
    """It starts with its pool's settings. A scheduler adds its own fields in a subclass."""

    index: int
    step_tokens: int
    max_seqs: int
    overlap: int
    """1 if a step is chosen while the one before it runs, and otherwise 0."""
    depths: int
    first_lane: int
    first_time: int
    """Where its pool's times begin in `Sim.times_s`: one for each of the sums, and then the table by tokens."""
    clip_tokens: int
    request_delay_s: float
    token_delay_s: float
    link_bytes_per_s: float
    """Of each GPU's host link, in each direction."""
    store_s_per_byte: float
    load_s_per_byte: float
    """Like `store_s_per_byte`, what a step loses for each byte on that link."""
    hands_over: bool
    """It is in a prefill pool. Its requests end with their first token, and a decode engine then pulls their KV."""
    gpus: int
    network_bytes_per_s: float
    """Of each GPU's link to the other pool."""
    network_delay_s: float
    drafts: int
    lookahead_tokens: int
    """The room that a drafter takes beyond a step's tokens."""
    draft_slots: int
    """What a drafter takes of a step's tokens, for each request."""
    acceptance: float
    """The chance that a draft is accepted, if those before it are."""
    first_draft_time: int
    """Where `Sim.times_s` has the time of a drafter's later passes, by the requests that decode."""

    waiting: Queue
    loading: Queue
    """Requests that have blocks and no running place, while their KV is fetched."""
    running: Queue
    batch: Batch
    step: int
    """How many steps it has launched."""
    wake_s: float = inf
    """When its scheduler next takes a turn. An arrival wakes it sooner if no step is under way."""
    busy_until_s: float
    """The end of the latest step."""
    fence_s: float
    """The next step waits until then, for a transfer."""
    inbound_s: float
    outbound_s: float
    """Until when the host links are taken, in each direction."""
    reading_s: float
    writing_s: float
    """Until when its threads for storage are taken."""
    network_s: float
    debt_s: float
    """The time that transfers take from the next step."""
    finishing: int
    """Requests whose last step is launched, and that have not left."""
    outstanding: int
    owed_tokens: int
    held_tokens: int
    """Like `owed_tokens`, the sum over its `outstanding` requests."""
    quiet_steps: int
    """How many more steps are the last one again with longer contexts. The loop takes them without a turn."""
    quiet_near: int
    """The requests in those whose context is still within `clip_tokens`."""
    quiet_until_s: float = inf
    """No quiet step is chosen from then on."""
    skipped_steps: int
    """Quiet steps that the requests have not been told of."""
    tallied_s: float
    waiting_gauge: Gauge
    running_gauge: Gauge
    used_gauge: Gauge


class Scheduler(Protocol):
    """An engine's rules: a named tuple with these methods. Only the one that a run uses is compiled."""

    def turn(self, sim: Any, engine: Any, now_s: float, /) -> None:
        """Take in what has ended, choose a step, `batch.launch` it if there is one, and set `engine.wake_s`."""

    def fits(self, sim: Any, engine: Any, request: Any, /) -> bool:
        """Whether the request could run to its end if it were alone."""

    def cached(self, sim: Any, engine: Any, request: Any, now_s: float, /) -> tuple[int, int]:
        """The tokens of the prompt that would hit in HBM, and with the tiers. It changes nothing."""

    def unpin(self, sim: Any, engine: Any, request: Any, now_s: float, /) -> None:
        """On a prefill engine: the decode pool has pulled the request's KV. It may not have left yet."""


_Request = TypeVar("_Request", bound=Request, covariant=True)
_Engine = TypeVar("_Engine", bound=Engine, covariant=True)
_Memory = TypeVar("_Memory", covariant=True)


class Sim(NamedTuple, Generic[_Request, _Engine, _Memory]):
    """All that a scheduler or a router can see. Each array is copied with every call, so there are few."""

    fleet: Records[Fleet]
    """It has one element."""
    requests: Records[_Request]
    engines: Records[_Engine]
    lanes: Records[Lane]
    depths: Records[Depth]
    caches: Records[Cache]
    ids: Values[int]
    times_s: Values[float]
    arrivals: Records[Event]
    notices: Records[Event]
    """What the router is yet to hear: 2 · a request for its first token, and 1 more for its last."""
    samples: Values[float]
    steps: Values[float]
    """Empty, unless steps are recorded."""
    scheduler: Scheduler
    memory: _Memory
    """The scheduler's own arrays."""


AnySim = Sim[Request, Engine, object]


@dataclass(frozen=True)
class Setup:
    """What a scheduler or a router is started from, outside compiled code."""

    deployment: "Deployment"
    workload: "Workload"
    layouts: "tuple[Layout, ...]"
    """One for each pool."""
    sim: AnySim
    """It has no `scheduler` and no `memory` yet."""
