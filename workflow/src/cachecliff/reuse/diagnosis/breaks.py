"""Price each fault by replaying the log without it, and keep those that cost enough to be worth a change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cachecliff.reuse.diagnosis.edits import LEAST_FIXED, LEAST_REPEAT, Edit, Shape, find_edits
from cachecliff.reuse.diagnosis.faults import Examiner, Fault, Kind
from cachecliff.reuse.diagnosis.places import Place
from cachecliff.reuse.diagnosis.prompts import Prompts
from cachecliff.reuse.diagnosis.replies import reply_edits
from cachecliff.reuse.diagnosis.tree import SLACK, PromptTree
from cachecliff.reuse.distances import Stretches, engine_stretches
from cachecliff.traces.chain import IdTree, chain
from cachecliff.traces.details import Labels
from cachecliff.traces.formats.tokens import hash_blocks
from cachecliff.traces.ragged import Ints, batches
from cachecliff.traces.trace import Trace

MOST_FAULTS, MOST_BREAKS = 12, 200
# The new text of these is still needed, and a fix moves it to the end of the prompt.
_MOVED = (Kind.CLOCK, Kind.ID, Kind.CHANGING_TEXT, Kind.DROPPED_OPENING)
_HISTORY = (Kind.TRUNCATED_HISTORY, Kind.EDITED_HISTORY, Kind.PASTED_HISTORY, Kind.RETOKENISED_REPLY)
_VAGUE = (Kind.CHANGING_TEXT, Kind.CHANGED_TOOLS, Kind.REORDERED_TEXT)
_EXCERPT_TOKENS = 24
_LEAST_CLOSING_SHARE = 0.3


@dataclass(frozen=True)
class Moment:
    """A request by its number in the replay, from 0, and its time if the log has times."""

    request: int
    seconds: float | None
    unix_ns: int | None

    @classmethod
    def of(cls, trace: Trace, request: int) -> "Moment":
        if trace.times_ns is None:
            return cls(request, None, None)
        time_ns = int(trace.times_ns[request])
        return cls(request, (time_ns - int(trace.times_ns.min())) / 1e9, time_ns if trace.is_dated else None)


@dataclass(frozen=True)
class Excerpt:
    """Prompt text, which is only read on request: `new` stands where `old` stood."""

    before: str
    old: str
    new: str
    after: str


@dataclass(frozen=True)
class Break:
    """One fault in one group. Breaks with the same `fault` share a fix.

    `recoverable_tokens` is how many fewer tokens are computed with the fix, once the faults in `after`, which
    come earlier in the same prompts, are fixed too. `alone_tokens` is the same without those.
    `added_hit_tokens` is how many more tokens hit, which is larger where a fix restores history to the prompts.
    """

    fault: int
    kind: Kind
    group: str | None
    place: Place
    first: Moment
    last: Moment
    requests: int
    recoverable_tokens: int
    unlimited_tokens: int
    alone_tokens: int
    added_hit_tokens: int
    after: tuple[int, ...]
    drops_images: bool
    excerpt: Excerpt | None = field(default=None, repr=False)
    # In words, which the report adds.
    since: str = ""
    where: str = ""
    fix: str = ""


@dataclass(frozen=True, eq=False)
class Misses:
    """The tokens that each request computes, in the GPU cache and in a cache with no size limit."""

    gpu: Ints
    unlimited: Ints
    prompt_tokens: Ints

    @property
    def hits(self) -> Ints:
        return self.prompt_tokens - self.gpu

    def with_replies(self, edits: Iterable[Edit], block_tokens: int) -> "Misses":
        """A reply that is sent back as it was is found wherever the prompt before it is."""
        gpu, unlimited = self.gpu.copy(), self.unlimited.copy()
        for edit in edits:
            for missed in (gpu, unlimited):
                if missed[edit.request] < edit.old_end + 2 * block_tokens:
                    missed[edit.request] -= min(edit.repeat_tokens, missed[edit.request] - 1)
        return Misses(gpu, unlimited, self.prompt_tokens)

    @classmethod
    def of(cls, trace: Trace, gpu_blocks: int, stretches: Stretches | None = None) -> "Misses":
        found = stretches or engine_stretches(trace)
        gpu, unlimited = (
            trace.prompt_tokens
            - found.by_request(found.found_blocks(size), trace.requests) * trace.block_tokens
            for size in (gpu_blocks, None)
        )
        return cls(gpu, unlimited, trace.prompt_tokens)


@dataclass(frozen=True, eq=False)
class _Priced:
    fault: Fault
    earlier: frozenset[int]
    before: Misses
    after: Misses


def find_breaks(
    trace: Trace, prompts: Prompts, groups: Labels | None, misses: Misses, gpu_blocks: int, excerpts: bool
) -> tuple[list[Break], Misses]:
    """The breaks, worst first, and the misses of the log with all of them mended."""
    codes = np.zeros(trace.requests, np.int64) if groups is None else groups.codes
    edits, tree = find_edits(prompts)
    examiner = Examiner(prompts, tree, codes)
    faults = [fault for fault in examiner.faults(edits) if _changes(fault) >= _least_changes(fault)][
        :MOST_FAULTS
    ]
    if replies := list(reply_edits(prompts, tree, trace.block_tokens)):
        faults.append(Fault(Kind.RETOKENISED_REPLY, replies, False))
    if not faults:
        return [], misses
    replays = {frozenset[int](): misses}

    def without(numbers: frozenset[int]) -> Misses:
        if numbers in replays:
            return replays[numbers]
        if faults[last := max(numbers)].kind is Kind.RETOKENISED_REPLY:
            replays[numbers] = without(numbers - {last}).with_replies(replies, trace.block_tokens)
        else:
            own = [(faults[number].kind, edit) for number in numbers for edit in faults[number].edits]
            moved = (edit for kind, edit in own if kind in _MOVED or edit.shape is Shape.LEAD)
            mended = _mended_trace(trace, prompts, tree, (edit for _, edit in own), moved)
            replays[numbers] = Misses.of(mended, gpu_blocks)
        return replays[numbers]

    def before(earlier: frozenset[int]) -> Misses:
        """A fix that does harm by itself must not make the next one look the better for it."""
        return min(without(earlier), misses, key=lambda each: each.unlimited.sum())

    priced = [
        _Priced(fault, earlier, before(earlier), without(earlier | {number}))
        for number, (fault, earlier) in enumerate(zip(faults, _earlier_faults(faults), strict=True))
    ]
    kept = {number for number, each in enumerate(priced) if _is_costly(each, codes, trace.block_tokens)}
    kept = kept.union(*(priced[number].earlier for number in kept))
    ranked = sorted(
        kept, key=lambda number: _saved(priced[number].before, priced[number].after), reverse=True
    )
    rank = {number: at for at, number in enumerate(ranked, 1)}
    rows = [
        (*row, number)
        for number in ranked
        for row in _by_group(priced[number], misses, without(frozenset({number})), codes, trace.block_tokens)
    ]
    # Fixes that save the same tokens would together recover more than was missed.
    gpu_share, unlimited_share = (
        min(missed.sum() / max(sum(row[0][column] for row in rows), 1), 1)
        for column, missed in enumerate((misses.gpu, misses.unlimited))
    )
    breaks = []
    for at, (tokens, requests, own, number) in enumerate(
        sorted(rows, key=lambda row: row[0], reverse=True)[:MOST_BREAKS]
    ):
        # A set of tools is only a fault from when a conversation first changes it.
        first = next((edit for edit in own if edit.fresh or edit.shape is not Shape.TOOLS), own[0])
        found = Break(
            rank[number],
            faults[number].kind,
            None if groups is None else groups.names[codes[own[0].request]],
            examiner.place(own) if at < MOST_FAULTS else examiner.place(faults[number].edits),
            Moment.of(trace, first.request),
            Moment.of(trace, max(edit.request for edit in own if edit.fresh or edit is first)),
            requests,
            int(tokens[0] * gpu_share),
            int(tokens[1] * unlimited_share),
            *tokens[2:],
            tuple(sorted(rank[earlier] for earlier in priced[number].earlier if earlier in rank)),
            faults[number].kind is Kind.EDITED_HISTORY and examiner.drops_images(first),
        )
        breaks.append(replace(found, excerpt=_excerpt(prompts, examiner, first)) if excerpts else found)
    return breaks, without(frozenset(kept))


def _mended_trace(
    trace: Trace, prompts: Prompts, tree: PromptTree, undone: Iterable[Edit], moved: Iterable[Edit]
) -> Trace:
    """The trace with these edits undone. The new text of a `moved` edit is still needed, so it goes to the end."""
    edits, needed = defaultdict(list), {edit for edit in moved if edit.fresh}
    for edit in sorted(undone, key=lambda edit: (edit.start, edit.end)):
        edits[edit.request].append(edit)
    logged, size = IdTree(), trace.block_tokens
    tips, lengths = np.empty(trace.requests, np.int32), trace.prompt_tokens.copy()
    for rows in batches(trace.prompt_tokens):
        blocks = []
        for request in range(rows.start, rows.stop):
            own, at = prompts.tokens[request], 0
            pieces, tail = [], []
            for edit in edits.get(request, ()):
                pieces += [own[at : edit.start], *edit.old_pieces(tree)]
                if edit in needed:
                    tail.append(own[edit.start : edit.end])
                at = edit.end
            mended = np.concatenate([*pieces, own[at:], *tail]) if pieces else own
            blocks.append(np.empty(len(mended) // size, np.uint64))
            hash_blocks(mended, size, blocks[-1])
            lengths[request] = len(mended)
        tips[rows] = logged.add(np.concatenate(blocks), lengths[rows] // size)
    return replace(trace, tree=chain(logged, tips, lengths // size, prompts.scopes), prompt_tokens=lengths)


def _changes(fault: Fault) -> int:
    return len({edit.request for edit in fault.edits if edit.fresh})


def _least_changes(fault: Fault) -> int:
    """Two versions of a prompt, as in a trial or after a release, are no fault."""
    return 3 if _is_vague(fault) else 2 if fault.kind is Kind.ID else 1


def _is_vague(fault: Fault) -> bool:
    """Other text in another request is usually just another request, unless both are of one conversation."""
    return fault.kind in _VAGUE and not any(edit.in_conversation for edit in fault.edits if edit.fresh)


def _earlier_faults(faults: Sequence[Fault]) -> Iterator[frozenset[int]]:
    """For each fault, those that hide it, by breaking the same prompts nearer their start."""
    starts = [{edit.request: edit.start for edit in reversed(fault.edits)} for fault in faults]

    def ahead(first: int, second: int) -> int:
        return sum(starts[first].get(request, start) < start for request, start in starts[second].items())

    for number in range(len(faults)):
        least = len(starts[number]) // 20
        others = (other for other in range(len(faults)) if other != number)
        yield frozenset(other for other in others if ahead(other, number) > max(least, ahead(number, other)))


def _saved(before: Misses, after: Misses) -> tuple[int, int]:
    return max(int((before.gpu - after.gpu).sum()), 0), max(
        int((before.unlimited - after.unlimited).sum()), 0
    )


def _is_costly(priced: _Priced, groups: Ints, block_tokens: int) -> bool:
    """Judged in a cache with no size limit, so that a small cache hides no fault."""
    fault, missed = priced.fault, priced.before.unlimited
    gains = missed - priced.after.unlimited
    hurt, saved = gains >= block_tokens, int(gains.sum())
    if not hurt.any():
        return False
    each, share = saved / hurt.sum(), saved / missed[hurt].sum()
    if fault.kind in _HISTORY:
        matters = each >= LEAST_FIXED or (each >= LEAST_REPEAT // 2 and share >= 0.03)
    elif _is_vague(fault) and fault.kind is not Kind.REORDERED_TEXT:
        is_long = any(edit.shape is Shape.LONG_TEXT for edit in fault.edits)
        matters = each >= LEAST_FIXED and share >= (0.25 if is_long else 0.05)
        lengths = priced.before.prompt_tokens
        closing = sum(edit.end + edit.repeat_tokens >= lengths[edit.request] - SLACK for edit in fault.edits)
        # An instruction is put behind the question on purpose. It is a fault only if it is much of the prompt.
        if 2 * closing > len(fault.edits) and not fault.in_template:
            matters &= saved >= _LEAST_CLOSING_SHARE * lengths[hurt].sum()
    else:
        # The fields of a record differ too, but little text follows each.
        fields = sum(edit.fresh and not edit.in_conversation for edit in fault.edits if fault.kind in _MOVED)
        least = LEAST_REPEAT * (1 if fault.in_template or not fields else 2)
        matters = (each >= LEAST_FIXED or share >= 0.15) and saved >= least * max(fields, hurt.sum())
    of_groups = missed[np.isin(groups, groups[hurt])].sum()
    return bool(matters and saved >= (0.02 if _is_vague(fault) else 0.003) * of_groups)


def _by_group(
    priced: _Priced, misses: Misses, alone: Misses, groups: Ints, block_tokens: int
) -> Iterator[tuple[tuple[int, int, int, int], int, list[Edit]]]:
    """A fix also frees room for other groups, so the whole saving is shared among the groups that have the fault."""
    edits = defaultdict(list)
    for edit in priced.fault.edits:
        edits[int(groups[edit.request])].append(edit)
    own = list(edits)
    unlimited = priced.before.unlimited - priced.after.unlimited

    def shares(gains: Ints) -> list[int]:
        weights = np.maximum(np.bincount(groups, gains)[own], 0) + 1e-6
        return [int(tokens) for tokens in np.rint(max(gains.sum(), 0) * weights / weights.sum())]

    hurt = np.bincount(groups, unlimited >= block_tokens)
    before, after = priced.before, priced.after
    columns = map(
        shares, (before.gpu - after.gpu, unlimited, misses.gpu - alone.gpu, after.hits - before.hits)
    )
    for group, (gpu, no_limit, by_itself, hits) in zip(own, zip(*columns, strict=True), strict=True):
        # A fault that only hides another gains nothing by itself, and is still there.
        if hurt[group] or not hurt.any():
            requests = int(hurt[group]) or len({edit.request for edit in edits[group]})
            yield (gpu, no_limit, by_itself, hits), requests, edits[group]


def _excerpt(prompts: Prompts, examiner: Examiner, edit: Edit) -> Excerpt:
    tokens = prompts.tokens[edit.request]
    new, old = examiner.texts(edit)
    before, after = (
        tokens[max(edit.start - _EXCERPT_TOKENS, 0) : edit.start],
        tokens[edit.end :][:_EXCERPT_TOKENS],
    )
    decode = prompts.decode or (lambda own: " ".join(map(str, own[:8].tolist())) + " ")
    return Excerpt(*map(decode, (before if prompts.decode else before[-4:], old[:200], new[:200], after)))
