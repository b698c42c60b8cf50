"""Tell a coarse clock from a burst, and spread the requests that such a clock made tie."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.traces.ragged import Ints

_SECOND = 10**9
_CALENDAR_TICKS = (86_400 * _SECOND, 3_600 * _SECOND, 60 * _SECOND)
UNIX_2001_NS = 10**18
# A logger that samples a timer is a little early or late: Mooncake's ticks are 2,998 to 3,002 ms apart.
_JITTER = 0.02


def find_tick_ns(times_ns: Ints, conversations: Ints | None) -> int:
    """The tick that explains the ties, or 0 if there are none or the clock is too fine to have made them."""
    instants, counts = np.unique(times_ns, return_counts=True)
    tied = int((counts[1:] > 1).sum())
    if not tied or _start_together(times_ns, conversations):
        return 0
    gaps = np.diff(instants)
    # Evenly spaced requests also fit a grid. Only ties all along the log show that the grid is the clock's.
    if tied >= max(3, len(instants) / 5):
        step = int(np.median(gaps[gaps < 1.5 * gaps.min()]))
        off_grid = np.abs(gaps / step - np.rint(gaps / step))
        if step >= _SECOND // 10 and np.mean(off_grid <= _JITTER) >= 0.95:
            return step
    usual = (*(_CALENDAR_TICKS if instants[0] >= UNIX_2001_NS else ()), _SECOND)
    return next((tick for tick in usual if not (instants % tick).any()), 0)


def _start_together(times_ns: Ints, conversations: Ints | None) -> bool:
    """Sessions that are each timed from their own start tie by design."""
    if conversations is None or times_ns.min() != 0:
        return False
    return 1 < len(np.unique(conversations[times_ns == 0])) == len(np.unique(conversations))


def spread_s(times_ns: Ints, tick_ns: int) -> NDArray[np.float64]:
    """Seconds since the first request, with each tie's requests evenly over its tick in the order given."""
    order = np.argsort(times_ns, kind="stable")
    instants, firsts, counts = np.unique(times_ns[order], return_index=True, return_counts=True)
    widths = np.minimum(np.diff(instants, append=instants[-1] + tick_ns), tick_ns)
    ranks = np.arange(len(order)) - np.repeat(firsts, counts)
    spread = np.empty(len(order))
    spread[order] = (times_ns[order] - instants[0] + ranks * np.repeat(widths / counts, counts)) / 1e9
    return spread
