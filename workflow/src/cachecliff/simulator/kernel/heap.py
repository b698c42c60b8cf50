"""Events in order of time, then of subject. Entry 0 holds their count, and entry 1 is the next."""

from math import inf

from cachecliff.jit import part
from cachecliff.simulator.kernel.state import Records


@part
def next_s(heap: Records) -> float:
    return heap[1].time_s if heap[0].subject else inf


@part
def _is_before(heap: Records, at: int, time_s: float, subject: int) -> bool:
    before: bool = heap[at].time_s < time_s or (heap[at].time_s == time_s and heap[at].subject < subject)
    return before


@part
def push(heap: Records, time_s: float, subject: int) -> None:
    heap[0].subject += 1
    at = heap[0].subject
    while at > 1 and not _is_before(heap, at // 2, time_s, subject):
        heap[at] = heap[at // 2]
        at //= 2
    heap[at].time_s, heap[at].subject = time_s, subject


@part
def pop(heap: Records) -> int:
    first: int = heap[1].subject
    last, at = heap[0].subject, 1
    time_s, subject = heap[last].time_s, heap[last].subject
    heap[0].subject -= 1
    while 2 * at < last:
        child = 2 * at
        if child + 1 < last and _is_before(heap, child + 1, heap[child].time_s, heap[child].subject):
            child += 1
        if not _is_before(heap, child, time_s, subject):
            break
        heap[at] = heap[child]
        at = child
    heap[at].time_s, heap[at].subject = time_s, subject
    return first
