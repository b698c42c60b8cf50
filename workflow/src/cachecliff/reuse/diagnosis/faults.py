"""Group edits into faults, each with one kind and one place, and leave out repeats that are only chance."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from statistics import fmean

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Tokens, common_length
from cachecliff.reuse.diagnosis.edits import Edit, Shape
from cachecliff.reuse.diagnosis.fields import Difference, FieldReader
from cachecliff.reuse.diagnosis.places import Part, Place, have_other_tools, place_of
from cachecliff.reuse.diagnosis.prompts import BEYOND_VOCABULARY, Prompts
from cachecliff.reuse.diagnosis.tree import PromptTree
from cachecliff.traces.ragged import Ints

# The heaviest sites are examined one by one. The rest, mostly one for each conversation, are judged in pools.
_EXAMINED_SITES, _SAMPLES, _NEAR_TOKENS = 16, 5, 16
# In a template's own fault, much of its traffic has the edit. Documents from a pool meet again only by chance.
_LEAST_SHARE, _LEAST_PEERS = 0.3, 20


class Kind(StrEnum):
    CLOCK = "clock"
    ID = "id"
    REORDERED_TOOLS = "reordered tools"
    REORDERED_KEYS = "reordered keys"
    REORDERED_TEXT = "reordered text"
    CHANGED_TOOLS = "changed tools"
    EDITED_HISTORY = "edited history"
    TRUNCATED_HISTORY = "truncated history"
    CHANGING_TEXT = "changing text"
    DROPPED_OPENING = "dropped system prompt or tools"
    PASTED_HISTORY = "pasted history"
    RETOKENISED_REPLY = "retokenised reply"


_SURE_KINDS = {
    Shape.OPENING: Kind.DROPPED_OPENING,
    **dict.fromkeys((Shape.LEAD, Shape.PASTED), Kind.PASTED_HISTORY),
}
_TOOL_KINDS = {"order": Kind.REORDERED_TOOLS, "keys": Kind.REORDERED_KEYS, "set": Kind.CHANGED_TOOLS}


@dataclass(frozen=True, eq=False)
class Fault:
    kind: Kind
    edits: list[Edit]
    # In what the application or the chat template writes, and not in a user's input.
    in_template: bool

    @property
    def weight(self) -> int:
        return _weight(self.edits)


def _weight(edits: Sequence[Edit]) -> int:
    return sum(edit.repeat_tokens for edit in edits if edit.fresh)


def _sample(edits: Sequence[Edit], count: int) -> list[Edit]:
    fresh = [edit for edit in edits if edit.fresh and edit.shape is not Shape.LEAD] or edits
    return list(dict.fromkeys(fresh[(2 * at + 1) * len(fresh) // (2 * count)] for at in range(count)))


def _in_conversation(edits: Sequence[Edit]) -> bool:
    return 2 * sum(edit.in_conversation for edit in edits if edit.fresh) >= sum(edit.fresh for edit in edits)


def _in_template(place: Place) -> bool:
    return place.part in (Part.TEMPLATE, Part.TOOLS) or place.role in ("system", "developer")


def _sites(edits: Sequence[Edit]) -> Iterator[list[Edit]]:
    """Edits of one shape that replace the same text, give or take a few tokens."""
    by_text = defaultdict(list)
    for edit in edits:
        owner = -1 if edit.shape in (Shape.FIELD, Shape.CUT) else edit.owner
        by_text[edit.shape, edit.label, edit.in_opening, owner].append(edit)
    for (shape, *_), own in by_text.items():
        site: list[Edit] = []
        end = 0
        for edit in sorted(own, key=lambda edit: edit.old_start):
            if site and edit.old_start > end + _NEAR_TOKENS and shape not in (Shape.CUT, Shape.TOOLS):
                yield _in_order(site)
                site = []
            site.append(edit)
            end = max(end, edit.old_end)
        yield _in_order(site)


def _in_order(edits: list[Edit]) -> list[Edit]:
    return sorted(edits, key=lambda edit: (edit.request, edit.start))


class Examiner:
    def __init__(self, prompts: Prompts, tree: PromptTree, groups: Ints) -> None:
        self._prompts, self._tree, self._groups = prompts, tree, groups
        self._fields = FieldReader(prompts.decode) if prompts.decode else None
        self._places: dict[Edit, Place] = {}

    def faults(self, edits: Sequence[Edit]) -> list[Fault]:
        """Heaviest first."""
        sites = sorted(_sites(edits), key=_weight, reverse=True)
        pools: dict[object, list[Edit]] = defaultdict(list)
        for site in sites[_EXAMINED_SITES:]:
            pools[site[0].shape, site[0].label, site[0].in_opening, _in_conversation(site)] += site
        pooled = sorted(map(_in_order, pools.values()), key=_weight, reverse=True)[:_EXAMINED_SITES]
        merged: dict[tuple[Kind, object], list[Edit]] = defaultdict(list)
        for number, site in enumerate(sites[:_EXAMINED_SITES] + pooled):
            is_pool = number >= _EXAMINED_SITES
            found = [self._kind(site, edit) for edit in _sample(site, _SAMPLES if is_pool else 1)]
            (kind, is_sure, where), _ = Counter(found).most_common(1)[0]
            if is_sure or _in_conversation(site) or (not is_pool and self._is_habit(site)):
                merged[kind, where] += site
        faults = (
            Fault(kind, _in_order(own), _in_template(self._place(_sample(own, 1)[0])))
            for (kind, _), own in merged.items()
        )
        return sorted(faults, key=lambda fault: -fault.weight)

    def place(self, edits: Sequence[Edit], samples: int = _SAMPLES) -> Place:
        """The usual place of these edits. Its message and character are None if they vary."""
        places = [self._place(edit) for edit in _sample(edits, samples)]
        usual, _ = Counter((place.part, place.role) for place in places).most_common(1)[0]
        places = [place for place in places if (place.part, place.role) == usual]
        place = min(places, key=lambda place: (place.message or 0, place.character or 0))
        place = replace(place, token=min(edit.start for edit in edits))
        if 2 * sum(each.message == place.message for each in places) <= len(places):
            return replace(place, message=None, character=None)
        return place

    def texts(self, edit: Edit) -> tuple[Tokens, Tokens]:
        """What the request has, and what stood there first."""
        new = self._prompts.tokens[edit.request][edit.start : edit.end]
        return new, np.concatenate([new[:0], *edit.old_pieces(self._tree)])

    def drops_images(self, edit: Edit) -> bool:
        new, old = (np.count_nonzero(tokens >= BEYOND_VOCABULARY) for tokens in self.texts(edit))
        return self._prompts.tokenizer is not None and bool(new < old)

    def _difference(self, edit: Edit) -> Difference | None:
        if self._fields is None or edit.shape not in (Shape.CLOCK, Shape.ID, Shape.SHORT_TEXT):
            return None
        return self._fields.difference(
            self._prompts.tokens[edit.request], edit.start, edit.end, self.texts(edit)[1]
        )

    def _place(self, edit: Edit) -> Place:
        if edit.shape in (Shape.OPENING, Shape.REPLY):
            return Place(Part(edit.label or Part.REPLY), edit.start)
        if edit.shape is Shape.TOOLS:
            return Place(Part.TOOLS, edit.start)
        if edit not in self._places:
            differs = self._difference(edit)
            self._places[edit] = place_of(
                self._prompts, edit.request, edit.start, differs.lead_characters if differs else 0
            )
            if not edit.in_opening and self._prompts.only_appends(edit.request, edit.owner):
                self._places[edit] = replace(self._places[edit], part=Part.TEMPLATE, character=None)
        return self._places[edit]

    def _kind(self, site: Sequence[Edit], edit: Edit) -> tuple[Kind, bool, object]:
        """The kind, whether it is a fault however rarely it is seen, and what tells it from others of the kind."""
        shape, place = edit.shape, self._place(edit)
        part = place.part, place.role
        if shape is Shape.TOOLS:
            return _TOOL_KINDS[edit.label], True, Part.TOOLS
        if shape in _SURE_KINDS:
            return _SURE_KINDS[shape], True, edit.label
        earlier = self._tree.above(edit.owner, edit.old_start + 1)
        is_field = shape in (Shape.CLOCK, Shape.ID)
        if (
            place.part is Part.TOOLS
            and not is_field
            and have_other_tools(self._prompts, edit.request, earlier)
        ):
            return Kind.CHANGED_TOOLS, False, Part.TOOLS
        if is_field:
            return (
                Kind.CLOCK if shape is Shape.CLOCK else Kind.ID,
                True,
                (*part, edit.label * _in_template(place)),
            )
        if shape is Shape.REORDERED:
            kind = self._reordering(edit)
            return kind, kind is not Kind.REORDERED_TEXT, part
        in_template = _in_template(place) and (edit.in_opening or place.part is not Part.TEMPLATE)
        if shape is Shape.CUT and not (_in_template(place) and edit.in_opening):
            return Kind.TRUNCATED_HISTORY, True, None
        # Without messages, history is what changes once, and a template's field is what changes again and again.
        fresh = [each for each in site if each.fresh]
        changes_again = len(fresh) >= 1.5 * len(
            {(each.owner, each.old_end // (2 * _NEAR_TOKENS)) for each in fresh}
        )
        is_field = place.part is Part.PROMPT and changes_again and not self._is_private(fresh)
        if _in_conversation(site) and not in_template and not is_field:
            return Kind.EDITED_HISTORY, True, None
        if shape is Shape.FIELD:
            return Kind.CLOCK if self._ticks(site) else Kind.ID, False, site[0].old_start
        if shape is Shape.SHORT_TEXT and self._fields is None and self._ticks(site):
            return Kind.CLOCK, False, site[0].old_start
        differences = [self._difference(each) for each in _sample(site, _SAMPLES)]
        for field, kind in (("clock", Kind.CLOCK), ("id", Kind.ID), ("number", Kind.ID)):
            showing = [
                each
                for each in differences
                if each and field in each.fields and (each.alone or field != "number")
            ]
            if len(showing) > 0.7 * len(differences):
                return kind, False, (*part, showing[0].label * in_template)
        return Kind.CHANGING_TEXT, False, part

    def _reordering(self, edit: Edit) -> Kind:
        """An application may write its tools or its JSON into a message itself."""
        if (decode := self._prompts.decode) is None:
            return Kind.REORDERED_TEXT
        tokens = self._prompts.tokens[edit.request]
        left, right = tokens[max(edit.start - 24, 0) : edit.start], tokens[edit.end : edit.end + 24]
        new, old = (decode(np.concatenate((left, own, right))) for own in self.texts(edit))
        names, old_names = (re.findall(r"""["']name["']: ?["']([^"']+)""", text) for text in (new, old))
        if names != old_names and re.search(r"""["'](parameters|input_schema|description)["']:""", new):
            return Kind.REORDERED_TOOLS
        return Kind.REORDERED_KEYS if re.search(r"""["']: ?\S""", new) else Kind.REORDERED_TEXT

    def _ticks(self, site: Sequence[Edit]) -> bool:
        """Without text, a clock shows in its values: none comes back, and each is like the one before."""
        start = min(edit.start for edit in site)
        values = [self._prompts.tokens[edit.request][start : edit.end] for edit in site]
        changes = [values[0], *(now for last, now in pairwise(values) if not np.array_equal(last, now))]
        if len({value.tobytes() for value in changes}) < 0.9 * len(changes):
            return False
        if len(changes) < 0.8 * len(values) or len(changes) < 4:
            return len(changes) < len(values)
        near, far = (fmean(map(common_length, changes, changes[step:])) for step in (1, len(changes) // 2))
        return near > far + 0.3

    def _is_private(self, edits: Sequence[Edit]) -> bool:
        """Whether each conversation has the edits behind text of its own, and not behind a template that they share."""
        owners = list({edit.owner for edit in edits})
        peers = self._tree.sharing(edits[0].owner, max(edits[0].old_start - _NEAR_TOKENS, 0))
        return not edits[0].in_opening or (len(owners) > 1 and peers[owners].sum() == 1)

    def _is_habit(self, site: Sequence[Edit]) -> bool:
        """Whether, of the requests that came the same way in those groups and at that time, enough have the edit."""
        requests = np.unique([edit.request for edit in site])
        first = min(site, key=lambda edit: edit.old_start)
        peers = self._tree.sharing(first.owner, max(first.old_start - _NEAR_TOKENS, 0))
        peers &= np.isin(self._groups, self._groups[requests])
        meanwhile = max(peers[requests[0] : requests[-1] + 1].sum(), min(peers.sum(), _LEAST_PEERS))
        return bool(
            sum(edit.fresh for edit in site) >= 2 and len(requests) >= max(_LEAST_SHARE * meanwhile, 3)
        )
