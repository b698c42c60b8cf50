"""Compare two prompts token by token: where they differ, and what they share afterwards."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.traces.chain import GOLDEN_RATIO, scramble
from cachecliff.traces.ragged import Ints
from cachecliff.traces.spool import Tokens as Tokens

# Every shared run of _GRAM + _STRIDE - 1 tokens is found, and a shorter one than _SHORTEST_RUN never counts.
_GRAM, _STRIDE, _SHORTEST_RUN = 10, 3, 12
_MOST_RUNS = 1024
# A shorter run between two larger differences is taken for chance: role markers, or a common phrase.
_SURE_RUN = 64
_SHORTEST_MOVE = 8
# Two reorderings with less than this between them are one, such as the keys of neighbouring tools.
_BETWEEN_MOVES = 256
_TRIES, _MOST_JOINED, _MOST_UNLIKENESS = 4, 256, 0.3


class Gap(NamedTuple):
    """`new[start:end]` stands where `old[old_start:old_end]` stood, and the next `run` tokens agree."""

    start: int
    end: int
    old_start: int
    old_end: int
    run: int
    reordered: bool = False

    @property
    def added(self) -> int:
        return self.end - self.start

    @property
    def removed(self) -> int:
        return self.old_end - self.old_start

    def through(self, later: "Gap") -> "Gap":
        return Gap(self.start, later.end, self.old_start, later.old_end, later.run)


def gaps_between(new: Tokens, old: Tokens, shared: int, reorders: bool = True) -> list[Gap]:
    """The differences after the first `shared` tokens, in order. One that nothing shared follows is left out."""
    if not reorders:
        return _aligned(new, old, shared, shared)
    gaps: list[Gap] = []
    at = old_at = shared
    while True:
        # Text in another order has no alignment that runs forward, so it is looked for first.
        length = _reordered_length(new[at:], old[old_at:])
        if length:
            run = common_length(new[at + length :], old[old_at + length :])
            gaps.append(Gap(at, at + length, old_at, old_at + length, run, True))
            at, old_at = at + length + run, old_at + length + run
        plain = _aligned(new, old, at, old_at)
        for count, gap in enumerate(plain[:_TRIES], 1):
            at, old_at = gap.end + gap.run, gap.old_end + gap.run
            if len(gaps) < _TRIES and _reordered_length(new[at:], old[old_at:]):
                gaps += plain[:count]
                break
        else:
            return _with_near_reorderings(new, old, gaps + plain)


def recurring(new: Tokens, old: Tokens, gram: int) -> NDArray[np.bool_]:
    """For each stretch of `gram` tokens in `new`, whether it is anywhere in `old`."""

    def grams(tokens: Tokens) -> NDArray[np.uint64]:
        digests = np.zeros(max(len(tokens) - gram + 1, 0), np.uint64)
        for at in range(gram):
            digests = (digests + tokens[at : at + len(digests)]) * np.uint64(GOLDEN_RATIO)
        return digests

    return np.isin(grams(new), grams(old))


def _aligned(new: Tokens, old: Tokens, at: int, old_at: int) -> list[Gap]:
    if min(len(new) - at, len(old) - old_at) < _SHORTEST_RUN:
        return []
    runs = np.empty((_MOST_RUNS, 3), np.int64)
    slots = np.zeros(1 << (len(old) - old_at).bit_length(), np.int32)
    runs = runs[: _find_runs(new[at:], old[old_at:], slots, runs)]
    chain = runs[_best_chain(runs, np.empty((len(runs), 2), np.int64)) :]
    gaps: list[Gap] = []
    origin, old_origin = at, old_at
    for start, old_start, length in chain.tolist():
        start, old_start = start + origin, old_start + old_origin
        gap = _trimmed(Gap(at, start, old_at, old_start, length))
        while gaps and gaps[-1].run < min(_SURE_RUN, _size(gaps[-1]), _size(gap)):
            gap = _trimmed(gaps.pop().through(Gap(at, start, old_at, old_start, length)))
        gaps.append(gap)
        at, old_at = start + length, old_start + length
    return gaps


def _size(gap: Gap) -> int:
    return max(gap.added, gap.removed)


def _trimmed(gap: Gap) -> Gap:
    """Runs are found at their full length, so one may begin inside the run before it."""
    overlap = max(0, -gap.added, -gap.removed)
    return Gap(gap.start, gap.end + overlap, gap.old_start, gap.old_end + overlap, gap.run - overlap)


def _with_near_reorderings(new: Tokens, old: Tokens, gaps: list[Gap]) -> list[Gap]:
    """Moving text changes the tokens at its edges, so neighbouring gaps may hold only nearly the same tokens."""
    joined: list[Gap] = []
    first = failures = 0
    while first < len(gaps):
        gap, last = gaps[first], first
        if failures < 2 * _TRIES and not gap.reordered and _size(gap) >= _SHORTEST_MOVE:
            for end in _balanced_ends(gaps, first):
                own = [each for each in gaps[first : end + 1] if not each.reordered]
                ours = np.concatenate([new[each.start : each.end] for each in own])
                theirs = np.concatenate([old[each.old_start : each.old_end] for each in own])
                if _unlikeness(ours, theirs, np.zeros((2, 4096), np.int32)) < _MOST_UNLIKENESS:
                    gap, last = gap.through(gaps[end])._replace(reordered=True), end
                    break
                failures += 1
        joined.append(gap)
        first = last + 1
    return joined


def _balanced_ends(gaps: list[Gap], first: int) -> list[int]:
    """The last and the first gap up to which as much was added as removed."""
    ends, added, removed = [], 0, 0
    for end in range(first, min(first + _MOST_JOINED, len(gaps))):
        added, removed = added + gaps[end].added, removed + gaps[end].removed
        if abs(added - removed) <= 2 + added // 12 and not gaps[end].reordered:
            ends.append(end)
        if gaps[end].run > _BETWEEN_MOVES and ends:
            break
    return list(dict.fromkeys(ends[-1:] + ends[:1]))


@compiled
def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    for at in range(length):
        if first[at] != second[at]:
            return at
    return length


@compiled
def _slot(tokens: Tokens, start: int, slots: int) -> int:
    digest = np.uint64(0)
    for at in range(start, start + _GRAM):
        digest = (digest + np.uint64(tokens[at])) * np.uint64(GOLDEN_RATIO)
    return int(np.int64(digest >> np.uint64(32)) & (slots - 1))


@compiled
def _find_runs(new: Tokens, old: Tokens, slots: NDArray[np.int32], runs: Ints) -> int:
    """Fills `runs` with start, old start and length, in the order of their ends, and gives their number."""
    for old_at in range(0, len(old) - _GRAM + 1, _STRIDE):
        slot = _slot(old, old_at, len(slots))
        if not slots[slot]:
            slots[slot] = old_at + 1
    at = count = 0
    while at <= len(new) - _GRAM and count < len(runs):
        old_at = slots[_slot(new, at, len(slots))] - 1
        ahead = common_length(new[at:], old[old_at:]) if old_at >= 0 else 0
        if ahead < _GRAM:
            at += 1
            continue
        back = 0
        while back < min(at, old_at) and new[at - back - 1] == old[old_at - back - 1]:
            back += 1
        # Once the table is half full, only runs that are no chance earn a row.
        if back + ahead >= (_SHORTEST_RUN if 2 * count < len(runs) else _SURE_RUN):
            runs[count, 0], runs[count, 1], runs[count, 2] = at - back, old_at - back, back + ahead
            count += 1
        at += ahead - _GRAM + 1
    return count


@compiled
def _best_chain(runs: Ints, best: Ints) -> int:
    """Moves the runs that share most while going forward in both prompts to the end, and gives the first."""
    last = -1
    for run in range(len(runs)):
        best[run, 0], best[run, 1] = runs[run, 2], -1
        for before in range(run):
            overlap = max(
                0, runs[before, 2] + max(runs[before, 0] - runs[run, 0], runs[before, 1] - runs[run, 1])
            )
            gain = runs[run, 2] - overlap - _SHORTEST_RUN + 1
            if gain > 0 and best[before, 0] + gain > best[run, 0]:
                best[run, 0], best[run, 1] = best[before, 0] + gain, before
        if last < 0 or best[run, 0] > best[last, 0]:
            last = run
    first = len(runs)
    while last >= 0:
        first -= 1
        for column in range(3):
            runs[first, column] = runs[last, column]
        last = best[last, 1]
    return first


@compiled
def _reordered_length(new: Tokens, old: Tokens) -> int:
    """How far both hold the same tokens in another order. A sum of hashes is blind to order."""
    balance, moved, length = np.uint64(0), 0, 0
    for at in range(min(len(new), len(old))):
        if new[at] != old[at]:
            balance += scramble(np.uint64(new[at]) + np.uint64(1)) - scramble(
                np.uint64(old[at]) + np.uint64(1)
            )
            moved += 1
            if not balance and moved >= _SHORTEST_MOVE // 2:
                length = at + 1
        elif not balance and at - length > _BETWEEN_MOVES:
            break
    return length if length >= _SHORTEST_MOVE else 0


@compiled
def _unlikeness(new: Tokens, old: Tokens, counts: NDArray[np.int32]) -> float:
    """Chi-squared for each kind of token: 0 for a reordering, and about 1 for two texts of one language."""
    for token in new:
        counts[0, token % counts.shape[1]] += 1
    for token in old:
        counts[1, token % counts.shape[1]] += 1
    total, kinds = 0.0, 0
    for kind in range(counts.shape[1]):
        ours, theirs = np.float64(counts[0, kind]), np.float64(counts[1, kind])
        if ours + theirs > 0:
            total += (ours - theirs) * (ours - theirs) / (ours + theirs)
            kinds += 1
    # With few kinds, as in bytes, chance alone can give a low figure.
    return total / kinds * (2 if kinds < 40 else 1)
