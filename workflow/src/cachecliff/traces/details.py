"""What is needed, beside a trace, to say why its prompts miss. None of it is stored or converted."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.traces.gathered import Gathered
from cachecliff.traces.options import SPLITS, ReadOptions
from cachecliff.traces.ragged import Ints
from cachecliff.traces.read import Paths, Progress, as_trace, read_log
from cachecliff.traces.requests import Chat, Reading, Requests
from cachecliff.traces.spool import Spool, Spooled, Tokens
from cachecliff.traces.trace import Trace
from cachecliff.traces.tree import BlockTree

if TYPE_CHECKING:
    from cachecliff.traces.formats.tokenizer import ChatTokenizer

_SECRET_FIELD = re.compile(r"secret|passw|salt|cookie|credential", re.IGNORECASE)
_KEY_FIELD = re.compile(r"(key|token|auth|authorization|bearer|jwt|key_?hash)s?$", re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z]{0,13}([-_ .][A-Za-z][a-z]{0,13}){0,4}[-_ ]?\d{0,3}")
_LIKE_A_SECRET = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:sk|pk|rk|xai|gsk|hf|gh[opsu]|xox[abp]|nvapi|pplx)[-_]\w{4}"
    r"|(?i:bearer|basic) \S*\d|(?:AKIA|ASIA|AIza|eyJ)\w{8})"
    r"|://[^/\s:]+:[^/\s]+@|(?i:key|token|secret|password)=\S"
    r"|(?=[A-Za-z+/]*\d)(?=[\d+/]*[A-Za-z])[A-Za-z0-9+]{20}"
)
# Providers list a key by its last four characters, which give away nothing of one that is this long.
_LONG_SECRET = 20


@dataclass(frozen=True, eq=False)
class Labels:
    """A request's label is `names[codes[request]]`, and "" for a blank."""

    codes: Ints
    names: tuple[str, ...]

    @classmethod
    def of(cls, cells: NDArray[Any], field: str) -> "Labels":
        """Labels go into answers that are shared, so those that look like secrets are masked."""
        index = {name: at for at, name in enumerate(sorted(set(cells)))}
        return cls(np.fromiter(map(index.__getitem__, cells), np.int64, len(cells)), masked(index, field))


def masked(values: Iterable[str], field: str) -> tuple[str, ...]:
    """Values that differ still do."""
    names, seen = [], Counter[str]()
    for value in values:
        is_key = _KEY_FIELD.search(field) and not _PLAIN_WORDS.fullmatch(value)
        name = value
        if (
            value
            and field != "file"
            and (is_key or _SECRET_FIELD.search(field) or _LIKE_A_SECRET.search(value))
        ):
            name = "****" + value[-4:] * (len(value) >= _LONG_SECRET)
        seen[name] += 1
        names.append(name + f" ({seen[name]})" * (seen[name] > 1))
    return tuple(names)


@dataclass(frozen=True, eq=False, repr=False)
class Details:
    """One entry for each request in file order, so index with `Trace.file_positions`."""

    groups: Labels | None
    # What the server says it read from its cache, or -1 where a row does not say.
    recorded_hit_tokens: Ints | None
    # The fields that keep blocks apart and take several values, by their names in the log.
    splits: tuple[str, ...]
    # The prompts' blocks as they would be if those fields kept nothing apart.
    unsplit: BlockTree | None
    scopes: Ints
    tokens: Spooled[Tokens] | None
    # The messages and variables that the template was given.
    chats: Spooled[Chat] | None
    # The tokens that the model generated, where the log has their ids.
    replies: Spooled[Tokens | None] | None
    tokenizer: "ChatTokenizer | None"


class _Spooling(Gathered):
    """Moves each table's prompts out of memory as soon as it has been read."""

    def __init__(self, spool: Spool, reading: Reading) -> None:
        super().__init__(reading)
        self._spool = spool

    def add(self, format: str, part: Requests, name: str) -> None:
        for key in filter(part.extras.__contains__, ("tokens", "reply", "chat")):
            put: Callable[[Any], int] = self._spool.put_chat if key == "chat" else self._spool.put_tokens
            own = (None if each is None else put(each) for each in part.extras[key])
            part.extras[key] = np.fromiter(own, object, len(part.counts))
        super().add(format, part, name)


def read_detailed(
    paths: Paths, *, by: str | None = None, progress: Progress | None = None, **options: Any
) -> tuple[Trace, Details]:
    """As `read_trace`. `by` is a role, `file`, or the name of any column."""
    spool = Spool()
    gathering = partial(_Spooling, spool)
    log = read_log(paths, ReadOptions.of(**options), progress, detail=True, by=by, gathering=gathering)
    requests, reading, extras = log.requests, log.reading, log.requests.extras
    splits = [role for role in SPLITS if role in extras and (extras[role] != extras[role][0]).any()]
    cached, has_tokens = extras.get("cached"), "tokens" in extras
    details = Details(
        groups=Labels.of(extras["group"], by) if by else None,
        recorded_hit_tokens=cached if cached is not None and (cached >= 0).any() else None,
        splits=tuple(reading.split_names.get(role, role) for role in splits),
        unsplit=requests.tree(reading, extras["space"]) if splits else None,
        scopes=requests.scopes,
        tokens=Spooled(extras["tokens"].tolist(), spool.tokens) if has_tokens else None,
        chats=Spooled(extras["chat"].tolist(), spool.chat) if "chat" in extras else None,
        replies=Spooled(extras["reply"].tolist(), spool.tokens) if has_tokens and "reply" in extras else None,
        tokenizer=reading.tokenizer if reading.options.tokenizer and has_tokens else None,
    )
    return as_trace(log), details
