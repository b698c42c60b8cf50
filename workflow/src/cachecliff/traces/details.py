"""What is needed, beside a trace, to say why its prompts miss. None of it is stored or converted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.traces.files.table import Place
from cachecliff.traces.options import SPLITS, ReadOptions
from cachecliff.traces.ragged import Ints
from cachecliff.traces.read import Paths, Progress, as_trace, read_log
from cachecliff.traces.requests import Chat
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockTree

if TYPE_CHECKING:
    from cachecliff.traces.formats.tokenizer import ChatTokenizer


@dataclass(frozen=True, eq=False)
class Labels:
    """A request's label is `names[codes[request]]`, and "" for a blank."""

    codes: Ints
    names: tuple[str, ...]

    @classmethod
    def of(cls, cells: NDArray[Any]) -> "Labels":
        index = {name: at for at, name in enumerate(sorted(set(cells)))}
        return cls(np.fromiter(map(index.__getitem__, cells), np.int64, len(cells)), tuple(index))


@dataclass(frozen=True, eq=False, repr=False)
class Details:
    """One entry for each request in file order, so index with `Trace.file_positions`."""

    groups: Labels | None
    # What the server says it read from its cache, or -1 where a row does not say.
    recorded_hit_tokens: Ints | None
    # The fields that keep blocks apart and take several values, by their names in the log. A salt's are secret.
    splits: Mapping[str, Labels]
    # The prompts' blocks as they would be if those fields kept nothing apart.
    unsplit: BlockTree | None
    scopes: Ints
    tokens: Sequence[NDArray[np.uint32]] | None
    # The messages and variables that the template was given.
    chats: Sequence[Chat] | None
    tokenizer: "ChatTokenizer | None"
    place: Place


def read_detailed(
    paths: Paths, *, by: str | None = None, progress: Progress | None = None, **options: Any
) -> tuple[Trace, Details]:
    """As `read_trace`. `by` is a role, `file`, or the name of any column."""
    log = read_log(paths, ReadOptions.of(**options), progress, detail=True, by=by)
    requests, reading, extras = log.requests, log.reading, log.requests.extras
    splits = {}
    for role in filter(extras.__contains__, SPLITS):
        if len((labels := Labels.of(extras[role])).names) > 1:
            splits[reading.split_names.get(role, role)] = (
                Labels(labels.codes, ()) if role == "salt" else labels
            )
    cached = extras.get("cached")
    details = Details(
        groups=Labels.of(extras["group"]) if by else None,
        recorded_hit_tokens=cached if cached is not None and (cached >= 0).any() else None,
        splits=splits,
        unsplit=requests.tree(reading, extras["space"]) if splits else None,
        scopes=requests.scopes,
        tokens=extras["tokens"].tolist() if "tokens" in extras else None,
        chats=extras["chat"].tolist() if "chat" in extras else None,
        tokenizer=reading.tokenizer if reading.options.tokenizer and "tokens" in extras else None,
        place=requests.place,
    )
    return as_trace(log), details
