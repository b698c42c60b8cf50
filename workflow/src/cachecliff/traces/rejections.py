"""Requests that a server turned away for want of capacity, and the retries that followed them."""

from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.requests import NO_PROMPT, Reading, Requests, within

# Clients give up sooner than this, so what comes later or more often is a new request.
MAX_WAIT_NS = 300 * 10**9
MAX_TRIES = 12


def finish_with_rejected(
    requests: Requests, reading: Reading, finish: Callable[[Requests, Reading], None]
) -> None:
    """Let a format `finish` the requests that say what their prompt was, and give each of the others one of those.

    A request that was tried again takes the prompt and reply of its last try. One whose prompt is not in the log at
    all takes the lengths of another request, and shares no block.
    """
    if not (rejected := requests.extra("rejected")).any():
        finish(requests, reading)
        return
    rows, last = np.arange(len(rejected)), _next_tries(requests, reading)
    is_retry = np.isin(rows, last[last != rows])
    for _ in range(len(rows).bit_length()):
        last = last[last]
    own = {name: requests.extra(name) for name in ("row", "file")}
    own |= {"rejected": (rejected > 0).astype(np.int64), "retry": is_retry.astype(np.int64)}
    times_ns, finished = reading.times_ns, np.flatnonzero((last == rows) & (rejected != NO_PROMPT))
    requests.keep(finished)
    reading.times_ns = None if times_ns is None else times_ns[finished]
    finish(requests, reading)
    drawn = rejected[last] == NO_PROMPT
    sources = np.searchsorted(finished, last)
    sources[drawn] = np.random.default_rng(0).integers(len(finished), size=len(rows))[last[drawn]]
    shows_reuse = requests.counts.any()
    requests.keep(sources)
    requests.extras |= own
    reading.times_ns = times_ns
    labels, none = requests.private_labels()[last], np.zeros_like(rows)
    for name, value in (("tip", none - 1), ("kept", none), ("fill", labels), ("reply_fill", labels)):
        requests.extras[name] = np.where(drawn, value, requests.extra(name))
    requests.conversations = np.where(drawn & (requests.conversations != 0), labels, requests.conversations)
    reading.note("Requests that were turned away, and so touched no cache: {}.", (rejected > 0).sum())
    reading.note(
        "Of those, the ones whose prompt is not in the log, and which are given another request's lengths"
        f"{' and no reuse' * bool(shows_reuse)}: {{}}.",
        drawn.sum(),
    )


def _next_tries(requests: Requests, reading: Reading) -> Ints:
    """For a request that was turned away, the row that tried it again. Every other row gives itself."""
    rejected, lengths, names = requests.extras["rejected"], requests.prompt_tokens, requests.conversations
    rows = np.arange(len(rejected))
    times = np.zeros_like(rows) if reading.times_ns is None else reading.times_ns
    tries, attempts = rows.copy(), requests.extra("attempt")
    may_be_retry = attempts != 0

    def link(keys: Ints, may_lead: Ints) -> None:
        """Each such row to the next of its key, which is 0 for none."""
        order = np.flatnonzero(np.isin(keys, keys[(may_lead > 0) & (keys != 0)]))
        order = order[np.lexsort((times[order], keys[order]))]
        first, then = order[:-1], order[1:]
        found = (keys[first] == keys[then]) & (may_lead[first] > 0) & (tries[first] == first)
        found &= may_be_retry[then] & (times[then] - times[first] <= MAX_WAIT_NS)
        tries[first[found]], may_be_retry[then[found]] = then[found], False

    link(requests.extra("id"), rejected)
    # Lengths alone tell nothing, and nor does a prompt that many clients send.
    prompts = within(within(within(requests.scopes, names), lengths), requests.extras["tip"].astype(np.int64))
    groups = dense(prompts)
    is_usual = (np.bincount(groups, rejected == 0) > 1) | (np.bincount(groups) > MAX_TRIES)
    tells = (rejected != NO_PROMPT) & ((names != 0) | (requests.extras["kept"] > 0))
    link(np.where(tells & ~is_usual[groups], prompts, 0), rejected)
    # A conversation waits for each reply. An id under which one prompt is served twice is no such conversation.
    link(np.where(np.isin(names, names[tells & is_usual[groups]]), 0, names), rejected // NO_PROMPT)
    waiting: dict[int, deque[int]] = defaultdict(deque)
    marked = np.flatnonzero((rejected > 0) | (attempts > 0)) if (attempts > 0).any() else rows[:0]
    for row in marked[np.argsort(times[marked], kind="stable")].tolist():
        # A row that says that it is a retry follows the longest wait for a prompt of its length.
        for queue in (waiting[lengths[row]], waiting[0]):
            while queue and times[row] - times[queue[0]] > MAX_WAIT_NS:
                queue.popleft()
            if queue and attempts[row] > 0 and may_be_retry[row]:
                tries[queue.popleft()], may_be_retry[row] = row, False
        if rejected[row] and tries[row] == row:
            waiting[lengths[row]].append(row)
    return tries
