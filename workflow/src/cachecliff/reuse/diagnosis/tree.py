"""Every prompt so far, as a tree of shared prefixes, with an index of where any stretch of text last stood."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecliff.jit import compiled
from cachecliff.reuse.diagnosis.alignment import Tokens, common_length
from cachecliff.traces.chain import GOLDEN_RATIO, scramble
from cachecliff.traces.ragged import Ints
from cachecliff.traces.spool import Spool

SLACK = 8
"""A prompt's last tokens open the reply, and a template may spell them differently in the next turn."""
# An anchor is a stretch of _ANCHOR_TOKENS whose hash happens to start with three zero bits: one in eight.
_ANCHOR_TOKENS, ANCHOR_SPACING = 16, 8
# The index remembers the latest 30 million new tokens or so, and more in a log of very many requests.
_USUAL_SLOTS, _MOST_SLOTS = 1 << 22, 1 << 27
_LEAVING = pow(GOLDEN_RATIO, _ANCHOR_TOKENS, 2**64)
Anchors = NDArray[np.uint64]


class Match(NamedTuple):
    """A prompt follows the tree for `length` tokens, into `node`. Its first `extended` are a whole prompt."""

    node: int
    length: int
    extended: int


@dataclass(frozen=True, eq=False)
class Branch:
    """One earlier prompt. Its tokens from `starts[k]` on were first seen in request `nodes[k]`."""

    tokens: Tokens
    nodes: list[int]
    starts: list[int]
    # Where still earlier prompts, which this one extends, ended.
    ends: list[int]

    def owner(self, position: int) -> int:
        return self.nodes[max(bisect_right(self.starts, position) - 1, 0)]


class PromptTree:
    """A node is a request, and holds only the tokens that it added. Each scope has a root below zero."""

    def __init__(self, scopes: Ints, new_tokens: int) -> None:
        self.scopes: list[int] = scopes.tolist()
        self.parents: list[int] = []
        self.starts: list[int] = []
        self.sizes: list[int] = []
        self.spool, self._added = Spool(), list[int]()
        # The last request that passed through each node.
        self.latest: list[int] = []
        self._children: dict[tuple[int, int, int], int] = {}
        self._forked: set[int] = set()
        # A later anchor takes the slot of an earlier one, so the index never grows.
        slots = min(2 * new_tokens // ANCHOR_SPACING, max(_USUAL_SLOTS, 32 * len(scopes)), _MOST_SLOTS)
        self._index = np.zeros(1 << max(slots - 1, 4096).bit_length(), np.uint64)

    def added(self, node: int) -> Tokens:
        return np.frombuffer(bytearray(self.spool.get(self._added[node])), np.uint32)

    def match(self, request: int, tokens: Tokens) -> Match:
        node, length, extended = -1 - self.scopes[request], 0, 0
        while (
            length < len(tokens)
            and (child := self._children.get((node, length, tokens.item(length)), -1)) >= 0
        ):
            node, shared = child, common_length(tokens[length:], self.added(child))
            length += shared
            if self.sizes[child] - shared <= SLACK:
                extended = length
        return Match(node, length, extended)

    def is_tip(self, match: Match) -> bool:
        """Whether the prompt extends one that nothing else has extended, so that it cannot have left any."""
        node = match.node
        return node >= 0 and node not in self._forked and match.length == self.starts[node] + self.sizes[node]

    def add(self, match: Match, added: Tokens) -> None:
        request = len(self.parents)
        self.parents.append(match.node)
        self.starts.append(match.length)
        self.sizes.append(len(added))
        self._added.append(self.spool.put(added.tobytes()))
        self.latest.append(request)
        node = match.node
        while node >= 0:
            self.latest[node], node = request, self.parents[node]
        if len(added):
            self._children[match.node, match.length, added.item(0)] = request
            self._forked.add(match.node)
            _enter(anchors_of(added), request, self.scopes[request], self._index)

    def likest(self, request: int, tokens: Tokens) -> list[int]:
        """The earlier requests that hold most of this text, best first."""
        anchors = anchors_of(tokens)
        found = np.empty((len(anchors), 2), np.int64)
        scores: dict[int, int] = {}
        for node, count in found[: _look_up(anchors, self.scopes[request], self._index, found)].tolist():
            scores[node] = scores.get(node, 0) + count
        # A request also holds what the turns before it added.
        for node in sorted(scores):
            above = self.parents[node]
            for _ in range(4):
                if above < 0 or above in scores:
                    break
                above = self.parents[above]
            scores[node] += scores.get(above, 0)
        return sorted(scores, key=lambda node: (-scores[node], -node))

    def branch(self, node: int) -> Branch:
        pieces, nodes, starts, ends = [], [], [], []
        end = self.starts[node] + self.sizes[node]
        while node >= 0:
            start, added = self.starts[node], self.added(node)
            if start + len(added) - end <= SLACK:
                ends.append(end)
            pieces.append(added[: end - start])
            nodes.append(node)
            starts.append(start)
            node, end = self.parents[node], start
        return Branch(np.concatenate(pieces[::-1]), nodes[::-1], starts[::-1], ends[::-1])

    def span(self, node: int, start: int, end: int) -> list[Tokens]:
        """Those tokens of a node's prompt, in pieces."""
        pieces = []
        while end > start:
            if (first := self.starts[node]) < end:
                pieces.append(self.added(node)[max(start - first, 0) : end - first])
                end = first
            node = self.parents[node]
        return pieces[::-1]

    def above(self, node: int, length: int) -> int:
        """The node in which the first `length` tokens of a node's prompt end."""
        while node >= 0 and self.starts[node] >= length:
            node = self.parents[node]
        return node

    def sharing(self, node: int, length: int) -> NDArray[np.bool_]:
        """Which requests start with the first `length` tokens of a node's prompt."""
        top, inside = self.above(node, length), [False] * len(self.parents)
        for request, (parent, start) in enumerate(zip(self.parents, self.starts, strict=True)):
            inside[request] = (
                start >= length if parent == top else request == top or (parent >= 0 and inside[parent])
            )
        return np.array(inside)


def anchors_of(tokens: Tokens) -> Anchors:
    """Samples of a text that are the same wherever in a prompt it stands."""
    anchors = np.empty(len(tokens), np.uint64)
    return anchors[: _sample(tokens, anchors)]


@compiled
def _sample(tokens: Tokens, anchors: Anchors) -> int:
    rolling, count = np.uint64(0), 0
    for at in range(len(tokens)):
        rolling = rolling * np.uint64(GOLDEN_RATIO) + np.uint64(tokens[at])
        if at >= _ANCHOR_TOKENS:
            rolling -= np.uint64(tokens[at - _ANCHOR_TOKENS]) * np.uint64(_LEAVING)
        anchors[count] = scramble(rolling)
        count += at >= _ANCHOR_TOKENS - 1 and anchors[count] >> np.uint64(61) == 0
    return count


@compiled
def _enter(anchors: Anchors, request: int, scope: int, index: Anchors) -> None:
    # A slot holds the upper half of the key as a check, and the request in the lower half.
    for anchor in anchors:
        key = scramble(anchor + np.uint64(scope))
        index[key & np.uint64(len(index) - 1)] = key >> np.uint64(32) << np.uint64(32) | np.uint64(
            request + 1
        )


@compiled
def _look_up(anchors: Anchors, scope: int, index: Anchors, found: Ints) -> int:
    """Fills `found` with a request and how many anchors in a row were last seen in it."""
    count = 0
    for anchor in anchors:
        key = scramble(anchor + np.uint64(scope))
        held = index[key & np.uint64(len(index) - 1)]
        if held and held >> np.uint64(32) == key >> np.uint64(32):
            request = np.int64(held & np.uint64(2**32 - 1)) - 1
            if not count or found[count - 1, 0] != request:
                found[count, 0], found[count, 1] = request, 0
                count += 1
            found[count - 1, 1] += 1
    return count
