"""Mend a log one request at a time: find where each prompt leaves an earlier one and then repeats it.

Each prompt is compared with the earlier prompts as mended, so every edit leads back to the first version of its
text. Any subset of the edits can then be applied to the log, which is how one fault is priced among several.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Gap, Tokens, common_length, gaps_between, recurring
from cachecliff.reuse.diagnosis.fields import FieldReader
from cachecliff.reuse.diagnosis.prompts import BEYOND_VOCABULARY, Prompts
from cachecliff.reuse.diagnosis.tools import ToolChange, ToolLists
from cachecliff.reuse.diagnosis.tree import ANCHOR_SPACING, SLACK, Branch, Match, PromptTree, anchors_of

# What must repeat after a clock, an id or a reordering, and after any other text. A template's own words, such
# as "Answer from the documents above", follow every prompt's new text and are no fault.
LEAST_REPEAT, LEAST_FIXED = 48, 256
_FIELD_TOKENS, _SMALL_TOKENS = 40, 128
_ROUNDS, _MOST_HOLDERS = 4, 32
_PASTED_GRAM, _PASTED_WINDOW = 8, 48
# A window that never slid would make prompts ever longer, and their replay quadratic.
_MOST_GROWTH = 16


class Shape(Enum):
    """What a difference looks like by itself. `faults` settles its kind from the whole log."""

    CLOCK = auto()
    ID = auto()
    # Without text, a short stretch that is replaced by one as long.
    FIELD = auto()
    # The label says what changed in the tool list: its order, its keys or its set.
    TOOLS = auto()
    REORDERED = auto()
    CUT = auto()
    SHORT_TEXT = auto()
    LONG_TEXT = auto()
    # The label says what a conversation's request lacks: its system prompt, its tools or both.
    OPENING = auto()
    # History that is quoted in one message, and the instruction that stands before it.
    PASTED = auto()
    LEAD = auto()
    REPLY = auto()


_PLAIN = (Shape.CLOCK, Shape.ID, Shape.FIELD, Shape.REORDERED)


class _Look(NamedTuple):
    shape: Shape
    label: str = ""
    in_conversation: bool = False
    in_opening: bool = True


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """A request's tokens from `start` to `end` stand where those of request `owner`, as mended, stood."""

    request: int
    start: int
    end: int
    owner: int
    old_start: int
    old_end: int
    shape: Shape
    label: str
    # Whether what repeats is an earlier turn of the same conversation.
    in_conversation: bool
    # Whether it lies within the conversation's first prompt, as the system message and the tools do.
    in_opening: bool
    # Whether no request had this text here before.
    fresh: bool
    repeat_tokens: int
    # For the tool list and a reply, which have no owner: the old tokens' name in the tree's spool.
    old: int | None = None

    def old_pieces(self, tree: PromptTree) -> list[Tokens]:
        return (
            tree.span(self.owner, self.old_start, self.old_end)
            if self.old is None
            else [tree.spool.tokens(self.old)]
        )


def find_edits(prompts: Prompts) -> tuple[list[Edit], PromptTree]:
    """The edits in the order of requests and positions, and the tree of the prompts with all of them undone."""
    search = _Search(prompts, frozenset())
    if fixed := _fixed_text(search.tree):
        del search
        search = _Search(prompts, fixed)
    return search.edits, search.tree


def _fixed_text(tree: PromptTree) -> frozenset[int]:
    """The anchors of long text that nearly all prompts of one template hold, behind text of their own."""
    templates = defaultdict(list)
    for request, (parent, start) in enumerate(zip(tree.parents, tree.starts, strict=True)):
        if tree.sizes[request] > LEAST_FIXED:
            # Prompts that part at one place agree by chance for a few tokens more.
            length = max(start - 16, 0) // 32 * 32
            templates[tree.above(parent, length), length].append(request)
    fixed: set[int] = set()
    for requests in templates.values():
        if len(requests) >= 5:
            sample = requests[:: max(len(requests) // 16, 1)]
            counts = Counter(
                each for request in sample for each in set(anchors_of(tree.added(request)).tolist())
            )
            common = {anchor for anchor, count in counts.items() if count >= 0.9 * len(sample)}
            if len(common) >= LEAST_FIXED // ANCHOR_SPACING // 2:
                fixed |= common
    return frozenset(fixed)


@dataclass(eq=False, repr=False)
class _Stretch:
    start: int
    end: int
    # The requests that differ here, and those of them that plainly hold the same text in another order.
    differing: set[int] = field(default_factory=set)
    reordered: set[int] = field(default_factory=set)

    @property
    def is_shuffled(self) -> bool:
        """Documents from a small pool also meet in another order, but only now and then."""
        return len(self.reordered) >= max(2, len(self.differing) / 2)


class _Shuffles:
    """For each request that owns some text, the stretch of it that later prompts hold in another order.

    Moving a few keys changes too many of their tokens to show as a reordering, but where it happens shows it.
    """

    def __init__(self) -> None:
        self._stretches: dict[int, _Stretch] = {}

    def marked(self, request: int, gap: Gap, branch: Branch) -> Gap:
        owner = branch.owner(gap.old_end)
        if gap.reordered:
            stretch = self._stretches.setdefault(owner, _Stretch(gap.old_start, gap.old_end))
            if stretch.start - _SMALL_TOKENS <= gap.old_end and gap.old_start <= stretch.end + _SMALL_TOKENS:
                stretch.start, stretch.end = min(stretch.start, gap.old_start), max(stretch.end, gap.old_end)
                stretch.differing.add(request)
                stretch.reordered.add(request)
        elif (known := self._stretches.get(owner)) and known.start - SLACK <= gap.old_start < known.end:
            known.differing.add(request)
            return gap._replace(reordered=known.is_shuffled and gap.old_end < known.end + SLACK)
        return gap


class _Search:
    def __init__(self, prompts: Prompts, fixed: frozenset[int]) -> None:
        self._prompts, self._fixed = prompts, fixed
        self._fields = FieldReader(prompts.decode) if prompts.decode else None
        # Text that was at a place before is the same fault again, whatever follows it this time.
        self._seen: dict[tuple[int, int, int], _Look] = {}
        self._shuffles = _Shuffles()
        self.tree = PromptTree(prompts.scopes, prompts.new_tokens)
        self.edits: list[Edit] = []
        lists = ToolLists(prompts)
        for request, tokens in enumerate(prompts.tokens):
            tools = lists.undo(request)
            edits = self._mend(request, tools.tokens if tools else tokens)
            self.edits += _with_tools(request, tools, edits, self.tree) if tools else edits

    def _candidates(
        self, request: int, tokens: Tokens, match: Match, may_paste: bool
    ) -> list[tuple[int, bool]]:
        """The earlier requests that this one may repeat, likeliest first, and whether it pastes them."""
        likest, last_turn = (
            self.tree.likest(request, tokens[match.length :]),
            self._prompts.last_turns[request],
        )
        if self._prompts.is_redacted(request) or (not likest and last_turn < 0):
            return []
        # A name is sure. Two conversations may have one last message, and more rarely one whole first prompt.
        named = -1 if self._prompts.conversations is None else last_turn
        nearest = self.tree.latest[match.node] if match.extended else -1
        nodes = dict.fromkeys((named, nearest, last_turn, *likest[:2], match.node))
        holders = (each for node in likest[:_MOST_HOLDERS] for each in (node, self.tree.latest[node]))
        pasted = self._prompts.pasted_from(request, (last_turn, *holders)) if may_paste else None
        return [
            *([] if pasted is None else [(pasted, True)]),
            *((node, False) for node in nodes if node >= 0),
        ]

    def _mend(self, request: int, own: Tokens) -> list[Edit]:
        tree, tokens, settled = self.tree, own, 0
        edits: list[Edit] = []
        match = tree.match(request, tokens)
        # After a clock is undone, the prompt may turn out to continue another than the one that showed it.
        for rounds_left in reversed(range(_ROUNDS)):
            if len(tokens) - match.length < LEAST_REPEAT or tree.is_tip(match):
                break
            for node, is_pasted in self._candidates(request, tokens, match, not edits):
                branch = tree.branch(node)
                found = (
                    _pasted(tokens, branch)
                    if is_pasted
                    else self._compare(request, tokens, branch, match, settled, rounds_left > 0)
                )
                if found:
                    break
            else:
                break
            last, shift = found[-1][0], len(own) - len(tokens)
            if last.old_end + len(tokens) - last.end > _MOST_GROWTH * len(own):
                break
            for gap, look in found:
                key = _key(gap, tokens, branch)
                # Each request that leaves its conversation's form does so afresh, though in the same words.
                leaves = look.shape is Shape.OPENING and self._prompts.dropped_opening(request, node)
                fresh = key not in self._seen or is_pasted or bool(leaves)
                look = look if is_pasted else self._seen.setdefault(key, look)
                where = gap.start + shift, gap.end + shift, key[0], gap.old_start, gap.old_end
                edits.append(Edit(request, *where, *look, fresh, gap.run + gap.reordered * gap.added))
            tokens = np.concatenate((branch.tokens[: last.old_end], tokens[last.end :]))
            settled = last.old_end
            match = tree.match(request, tokens)
            if is_pasted:
                break
        tree.add(match, own[len(own) - len(tokens) + match.length :])
        return edits

    def _compare(
        self, request: int, tokens: Tokens, branch: Branch, match: Match, settled: int, in_steps: bool
    ) -> list[tuple[Gap, _Look]]:
        """The leading differences from one earlier prompt that are faults, and not simply other content."""
        shared = common_length(tokens, branch.tokens)
        if shared < settled or len(branch.tokens) - shared < LEAST_REPEAT // 2:
            return []
        # A prompt that holds the whole of another is its next turn, whatever else resembles it.
        is_next_turn = shared < match.extended - SLACK
        if is_next_turn and not (self._fields and match.extended - shared < _SMALL_TOKENS):
            return []
        gaps = gaps_between(tokens, branch.tokens, shared)
        continues = bool(gaps) and self._prompts.continues(request, branch.nodes[-1])
        # Marks that leave the old turns and turn up in the new one, such as empty reasoning, are no reordering.
        if (continues or len(branch.ends) > 1) and any(
            gap.reordered and _crosses(gap, branch) for gap in gaps
        ):
            gaps = gaps_between(tokens, branch.tokens, shared, reorders=False)
        if not gaps:
            return []
        if not self._fields:
            gaps = [self._shuffles.marked(request, gap, branch) for gap in gaps]
        if (
            continues
            and gaps[-1].end + gaps[-1].run >= len(tokens) - SLACK
            and gaps[-1].added > gaps[-1].removed
        ):
            gaps.pop()  # A reminder that closes every prompt has only moved behind the new turn.
        if not gaps:
            return []
        last = gaps[-1]
        continues |= last.old_end + last.run >= len(branch.tokens) - SLACK and (
            last.run >= LEAST_REPEAT and last.end + last.run < len(tokens) - SLACK
        )
        found: list[tuple[Gap, _Look]] = []
        taken = repeat = added = need = 0
        for gap in gaps:
            known = self._seen.get(_key(gap, tokens, branch))
            parts = [(gap, known)] if known else self._looks(request, gap, tokens, branch, continues)
            shape = parts[0][1].shape
            if is_next_turn and not found and shape is not Shape.CLOCK:
                return []
            if shape not in _PLAIN and taken and in_steps:
                return found[:taken]
            if shape in (Shape.CUT, Shape.LONG_TEXT) and not (continues or known):
                return found[:taken] or self._before_fixed_text(gaps, tokens)
            found += parts
            repeat += gap.run + gap.reordered * gap.added
            added += 0 if shape in _PLAIN else gap.added
            need = max(need, LEAST_REPEAT if shape in _PLAIN else LEAST_FIXED, 2 * added)
            if repeat >= need and (shape in _PLAIN or not continues):
                taken, repeat, added, need = len(found), 0, 0, 0
        is_history = repeat >= LEAST_REPEAT or self._prompts.repeats_last_message(request, branch.nodes[-1])
        return found if continues and is_history else found[:taken]

    def _before_fixed_text(self, gaps: Sequence[Gap], tokens: Tokens) -> list[tuple[Gap, _Look]]:
        for gap in gaps if self._fixed else ():
            anchors = anchors_of(tokens[gap.end : gap.end + gap.run]).tolist()
            if gap.run >= LEAST_FIXED and 2 * sum(map(self._fixed.__contains__, anchors)) > len(anchors):
                return [(gaps[0].through(gap), _Look(Shape.LONG_TEXT))]
        return []

    def _looks(
        self, request: int, gap: Gap, tokens: Tokens, branch: Branch, continues: bool
    ) -> list[tuple[Gap, _Look]]:
        """One look for the gap, or one for each field if a clock and an id stand side by side in it."""
        old = branch.tokens[gap.old_start : gap.old_end]
        in_opening = gap.old_end < branch.ends[0] - SLACK
        is_small = max(gap.added, gap.removed) <= _SMALL_TOKENS
        shape, label = Shape.SHORT_TEXT if is_small else Shape.LONG_TEXT, ""
        differs = (
            self._fields.difference(tokens, gap.start, gap.end, old) if self._fields and is_small else None
        )
        if differs and differs.alone and differs.fields:
            if len(differs.fields) > 1 and (halves := _halves(gap, tokens[gap.start : gap.end], old)):
                return [
                    part for half in halves for part in self._looks(request, half, tokens, branch, continues)
                ]
            shape = {"clock": Shape.CLOCK, "id": Shape.ID}.get(differs.fields[0], shape)
            label = differs.label if in_opening else ""
        elif continues and self._fields and 2 * np.count_nonzero(old >= BEYOND_VOCABULARY) > len(old):
            # An image that goes is an edit of its message, and no cut of the history.
            shape = Shape.LONG_TEXT
        elif continues and in_opening and (label := self._prompts.dropped_opening(request, branch.nodes[-1])):
            shape = Shape.OPENING
        elif continues and not in_opening and self._prompts.lost_messages(request, branch.nodes[-1]):
            shape = Shape.CUT
        elif gap.reordered:
            shape = Shape.REORDERED
        elif continues and _is_cut(gap, branch):
            shape = Shape.CUT
        elif (
            not self._fields
            and max(gap.added, gap.removed) <= _FIELD_TOKENS
            and abs(gap.added - gap.removed) <= 6
            # What only a closing instruction follows is the question, though two may be equally long.
            and (continues or gap.end + gap.run < len(tokens) - SLACK)
        ):
            shape = Shape.FIELD
        return [(gap, _Look(shape, label, continues, in_opening))]


def _pasted(tokens: Tokens, branch: Branch) -> list[tuple[Gap, _Look]]:
    """A transcript may shorten, escape or label the messages, so it is found as where their text lies thick."""
    shared = common_length(tokens, branch.tokens)
    found = recurring(tokens[shared:], branch.tokens[shared:], _PASTED_GRAM)
    if found.sum() < LEAST_REPEAT:
        return []
    window = np.ones(_PASTED_WINDOW)
    inside = shared + np.flatnonzero(found & (2 * np.convolve(found, window, "same") >= _PASTED_WINDOW))
    if len(inside) < LEAST_REPEAT:
        return []
    start, end = int(inside[0]), int(inside[-1]) + _PASTED_GRAM
    return [
        (Gap(shared, start, shared, shared, 0), _Look(Shape.LEAD, "", True)),
        (Gap(start, end, shared, len(branch.tokens), len(inside)), _Look(Shape.PASTED, "", True)),
    ]


def _crosses(gap: Gap, branch: Branch) -> bool:
    """Whether it reaches from one turn into the next."""
    return any(gap.old_start < end - SLACK <= gap.old_end for end in branch.ends)


def _is_cut(gap: Gap, branch: Branch) -> bool:
    """Whether the start of the conversation or whole turns are gone, rather than a part of one message."""
    if gap.added > SLACK or gap.removed < 2 * gap.added + SLACK:
        return False
    return gap.old_end <= branch.ends[0] + SLACK or any(
        gap.old_start < end < gap.old_end - SLACK for end in branch.ends
    )


def _with_tools(request: int, tools: ToolChange, edits: Sequence[Edit], tree: PromptTree) -> list[Edit]:
    """The edit of the tools among the others, which were found with it undone."""
    start, old_end = tools.start, tools.start + len(tools.old)
    shift, look = tools.end - old_end, _Look(Shape.TOOLS, tools.what, tools.what == "set")
    repeat, old = len(tools.tokens) - start, tree.spool.put_tokens(tools.old)
    own = Edit(request, start, tools.end, -1, start, old_end, *look, tools.fresh, repeat, old)
    after = (
        replace(edit, start=edit.start + shift, end=edit.end + shift)
        for edit in edits
        if edit.start >= old_end
    )
    return [*(edit for edit in edits if edit.end <= start), own, *after]


def _key(gap: Gap, tokens: Tokens, branch: Branch) -> tuple[int, int, int]:
    return branch.owner(gap.old_end), gap.old_end, hash(tokens[gap.start : gap.end].tobytes())


def _halves(gap: Gap, new: Tokens, old: Tokens) -> tuple[Gap, ...]:
    at, old_at, length = SequenceMatcher(
        None, new.tolist(), old.tolist(), autojunk=False
    ).find_longest_match()
    first = Gap(gap.start, gap.start + at, gap.old_start, gap.old_start + old_at, length)
    return (first, gap._replace(start=first.end + length, old_start=first.old_end + length)) if length else ()
