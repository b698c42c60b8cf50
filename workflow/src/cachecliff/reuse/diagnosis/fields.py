"""Recognise a clock or an id in the few words where two prompts differ."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Tokens

_CONTEXT_TOKENS = 40
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_MOMENT = "|".join(
    (
        r"(?:19|20)\d\d[-/.]\d\d?[-/.]\d\d?(?:[T _]\d\d(?:[-:.]?\d\d){0,2}(?:[.,]\d+)?h?(?!\w{2}))?",
        r"\d\d?[-/.]\d\d?[-/.](?:19|20)\d\d|\d\d?/\d\d?/\d\d",
        r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp]\.?[Mm]\b)?|\d\d? ?(?:[AaPp][Mm]|o'clock)\b",
        rf"{_MONTH} +\d\d?(?:st|nd|rd|th)?\b(?:,? \d{{4}})?|\d\d?(?:st|nd|rd|th)?[- ]{_MONTH}(?:[-, ]+\d{{4}})?",
        rf"{_MONTH} \d{{4}}",
        r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:day|sday|nesday|rsday|urday)?\b",
        r"\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]|\d\d?[时時](?:\d\d?分)?(?:\d\d?秒)?",
        # Seconds since 1970 or a fraction of them, and a date without separators.
        r"1[5-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?(?![\w-])|20\d\d[01]\d[0-3]\d(?:[T_-]?\d{4,6})?(?![\dA-Ya-z])",
    )
)
_FIELD = re.compile(
    # Most words have neither a digit nor a capital, and are passed over at once.
    r"(?<![0-9A-Za-z])(?=[a-z_-]*[\dA-Z])"
    rf"(?:(?P<clock>(?:{_MOMENT})(?:(?:,? |,? at |T)(?:{_MOMENT}))*)"
    # A word with a digit in it, or one whose capitals come too often for a name.
    r"|(?P<id>[A-Za-z_-]*\d[0-9A-Za-z_-]*|(?:[a-z_-]*[A-Z]){5}[A-Za-z_-]*(?<=[A-Za-z]{12})))"
)
_SHORTEST_ID = 6


class Difference(NamedTuple):
    """`fields` are the kinds that differ: clock, id or number. `alone` if nothing else does."""

    fields: tuple[str, ...]
    alone: bool
    # The characters before the first field, which tell one clock from another, and how far it reaches back.
    label: str
    lead_characters: int


class FieldReader:
    def __init__(self, decode: Callable[[Tokens], str]) -> None:
        @cache
        def piece(token: int) -> str:
            # Alone, a token may lose the space before it. After itself, it keeps it.
            twice = np.full(2, token, np.uint32)
            return decode(twice)[len(decode(twice[:1])) :]

        self._piece, self._decode = piece, decode

    def _text(self, tokens: Tokens) -> str:
        text = "".join(map(self._piece, tokens.tolist()))
        # A token may hold only a part of a character.
        return text if text.isascii() else self._decode(tokens)

    def difference(self, new: Tokens, start: int, end: int, old: Tokens) -> Difference:
        """Of `new[start:end]` from `old`, the tokens that stood there before."""
        left, right = (
            self._text(new[max(start - _CONTEXT_TOKENS, 0) : start]),
            self._text(new[end : end + 24]),
        )
        # A field is at most a few words long, and the search is the slow part.
        left, right = left[-48:], right[:32]
        middle = self._text(new[start:end])
        (ours, masked), (theirs, old_masked) = (
            _fields(left, middle, right),
            _fields(left, self._text(old), right),
        )
        texts, old_texts = {field[0] for field in ours}, {field[0] for field in theirs}
        changed = [field for field in (*ours, *theirs) if field[0] not in texts & old_texts]
        first = min((field.start() for field in ours if field in changed), default=len(left))
        return Difference(
            fields=tuple(dict.fromkeys(map(_kind, changed))),
            alone=masked == old_masked,
            label=re.sub(r"\d", "0", (left + middle)[:first][-8:].rpartition("\n")[2]),
            lead_characters=len(left) - first,
        )


def _kind(field: re.Match[str]) -> str:
    return "clock" if field.lastgroup == "clock" else "id" if len(field[0]) >= _SHORTEST_ID else "number"


def _fields(left: str, middle: str, right: str) -> tuple[list[re.Match[str]], str]:
    """The fields that touch the middle, and the text without them."""
    text = left + middle + right
    fields = [
        field
        for field in _FIELD.finditer(text)
        if field.end() >= len(left) and field.start() <= len(left) + len(middle)
    ]
    for field in reversed(fields):
        text = text[: field.start()] + text[field.end() :]
    return fields, text
