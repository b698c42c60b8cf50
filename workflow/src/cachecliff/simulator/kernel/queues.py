"""The two kinds of queue: requests in a line, and events in order of time."""

from math import inf

from cachecliff.simulator.kernel.state import NONE, Event, Queue, Records, Request


def insert(requests: Records[Request], queue: Queue, request: Request, behind: int) -> None:
    """Put the request just ahead of request `behind`, or last if that is NONE."""
    ahead = queue.last if behind == NONE else requests[behind].ahead
    request.ahead, request.behind = ahead, behind
    if ahead == NONE:
        queue.first = request.index
    else:
        requests[ahead].behind = request.index
    if behind == NONE:
        queue.last = request.index
    else:
        requests[behind].ahead = request.index
    queue.count += 1


def append(requests: Records[Request], queue: Queue, request: Request) -> None:
    insert(requests, queue, request, NONE + 0)


def remove(requests: Records[Request], queue: Queue, request: Request) -> None:
    if request.ahead == NONE:
        queue.first = request.behind
    else:
        requests[request.ahead].behind = request.behind
    if request.behind == NONE:
        queue.last = request.ahead
    else:
        requests[request.behind].ahead = request.ahead
    queue.count -= 1


def next_s(heap: Records[Event]) -> float:
    """A heap orders events by time, and then by subject. Entry 0 holds their count, and entry 1 is the next."""
    return heap[1].time_s if heap[0].subject else inf


def _is_before(event: Event, time_s: float, subject: int) -> bool:
    return event.time_s < time_s or (event.time_s == time_s and event.subject < subject)


def push(heap: Records[Event], time_s: float, subject: int) -> None:
    heap[0].subject += 1
    at = heap[0].subject
    while at > 1 and not _is_before(heap[at // 2], time_s, subject):
        heap[at].time_s, heap[at].subject = heap[at // 2].time_s, heap[at // 2].subject
        at //= 2
    heap[at].time_s, heap[at].subject = time_s, subject


def pop(heap: Records[Event]) -> int:
    first, last, at = heap[1].subject, heap[0].subject, 1
    time_s, subject = heap[last].time_s, heap[last].subject
    heap[0].subject -= 1
    while 2 * at < last:
        child = 2 * at
        if child + 1 < last and _is_before(heap[child + 1], heap[child].time_s, heap[child].subject):
            child += 1
        if not _is_before(heap[child], time_s, subject):
            break
        heap[at].time_s, heap[at].subject = heap[child].time_s, heap[child].subject
        at = child
    heap[at].time_s, heap[at].subject = time_s, subject
    return first
