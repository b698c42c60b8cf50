"""The pieces of English that messages and reports share."""

import re
from collections.abc import Mapping, Sequence


def counted(count: int, noun: str) -> str:
    plural = re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def listed(words: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def that_hold(notes: Mapping[str, object]) -> tuple[str, ...]:
    """Each note is written beside its condition."""
    return tuple(note for note, holds in notes.items() if holds)
