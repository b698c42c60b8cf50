"""The commands in an answer. On a terminal they keep the user's paths, and in a page or JSON they do not."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

from cachecliff.traces import Trace


def log_arguments(trace: Trace) -> tuple[str, ...]:
    """The files, and the flags that read them."""
    return trace.arguments or ("LOG",)


def _shared(word: str) -> str:
    path, equals, price = word.partition("=")
    if not path.startswith(("/", "~")) or path.startswith(("/dev/", "/mnt/kv")):
        return word
    here = Path.cwd()
    inside = PurePath(path).is_relative_to(here) and len(here.parts) > 1
    return (str(PurePath(path).relative_to(here)) if inside else PurePath(path).name) + equals + price


def shared_words(words: Sequence[str]) -> list[str]:
    """A file is named from the current folder if it is below that, and otherwise by its name alone."""
    return [_shared(word) for word in words]


def shared_line(line: str) -> str:
    """The same for a line of shell."""

    def shared(found: re.Match[str]) -> str:
        word = shlex.split(found[0])[0]
        return found[0] if _shared(word) == word or not Path(word).exists() else shlex.quote(_shared(word))

    return re.sub(r"""(?<= )(/[^\s'"]+|'/(?:[^']|'"'"')*')(?=\s|$)""", shared, line)


def shared_document(value: Any, mask: Callable[[str], str] = str) -> Any:
    """For JSON, whose commands are lists of words under `flags` and `simulate`, and lines under `settings`.

    NaN becomes None.
    """
    if isinstance(value, list | tuple):
        return [shared_document(one, mask) for one in value]
    if not isinstance(value, dict):
        return mask(value) if type(value) is str else None if value != value else value
    masks = dict.fromkeys(("flags", "changed", "simulate", "gpus", "gpu"), _shared) | {
        "settings": shared_line
    }
    return {key: shared_document(one, masks.get(key, str)) for key, one in value.items()}
