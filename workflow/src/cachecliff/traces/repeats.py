"""Count a request once, though its row or its whole file is there twice, or a row of totals counts it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.streams import COMPRESSED_SUFFIXES
from cachecliff.traces.ragged import dense
from cachecliff.traces.requests import Reading, Requests, within
from cachecliff.traces.times import Times, joined_cells

# With fewer rows than these, with output lengths and without, one could be the sum of the others by chance.
_ROWS_WITH_A_TOTAL, _PROMPTS_WITH_A_TOTAL = 4, 8


def merge_repeated_rows(requests: Requests, reading: Reading) -> None:
    """Agents write a row for each part of a reply, and copy their history into a resumed or forked session."""
    if "id" not in requests.extras or not requests.extras["id"].any():
        return
    # A request that was turned away may be tried again under its id, which rejections.py sees to.
    # An engine's id names one try, whose first row cannot know how it will end.
    rejected = requests.extra("rejected")
    keys = ids = np.where((rejected > 0) & (not reading.recipe), 0, requests.extras["id"])
    if not reading.exports:
        # An id of unknown make may be used again, so the rest of the request must agree as well.
        for column in (
            requests.prompt_tokens,
            requests.scopes,
            requests.conversations,
            requests.extras["tip"],
        ):
            keys = within(keys, column)
    groups = dense(np.where(ids == 0, -1 - np.arange(len(keys)), keys))
    if groups.max() + 1 == len(groups):
        return
    # The fullest row stands for the rest. Of copies, the one in the longer conversation does: that one goes on.
    conversations = dense(requests.conversations)
    fullness = (
        np.bincount(conversations)[conversations],
        requests.output_tokens,
        requests.extra("stated"),
        rejected,
    )
    order = np.lexsort((-np.arange(len(keys)), *fullness, groups))
    kept = np.sort(order[np.diff(groups[order], append=-1) != 0])
    if reading.times_ns is not None:
        earliest = np.full(len(kept), reading.times_ns.max())
        np.minimum.at(earliest, groups, reading.times_ns)
        reading.times_ns = earliest[groups[kept]]
    say = reading.note if reading.exports else reading.warn
    say(
        "Rows that repeat another's request id, and were counted with it: {} (--column request= counts each).",
        len(keys) - len(kept),
    )
    reading.left_out["repeated row"] += (len(keys) - len(kept)) * (not reading.exports)
    requests.keep(kept)


def drop_totals(requests: Requests, times: list[Times], reading: Reading) -> list[Times]:
    """A sheet or an agent may add a row with the sums of a conversation or a file. Gives the other rows' times."""
    # Only lengths can be summed, and the reader of a known program's log knows its totals.
    if requests.counts.any() or reading.exports:
        return times
    for by_conversation in (True, False):
        files, outputs = requests.extra("file"), np.maximum(requests.output_tokens, 0)
        groups = dense(within(files, requests.conversations * by_conversation))
        rows = np.bincount(groups)[groups]
        # Among many conversations, some prompt is the sum of its others by chance.
        by_prompt = (rows >= _PROMPTS_WITH_A_TOTAL) & (not by_conversation)
        is_total = (requests.prompt_tokens > 0) & np.where(outputs > 0, rows >= _ROWS_WITH_A_TOTAL, by_prompt)
        for counts in (requests.prompt_tokens, outputs, requests.extra("cached"), requests.extra("written")):
            tokens = np.maximum(counts, 0)
            is_total &= 2 * tokens == np.bincount(groups, tokens)[groups]
        if totals := int(is_total.sum()):
            reading.warn(
                "Rows whose tokens are the sums of the others, and were left out as totals: {}.", totals
            )
            reading.left_out["summary row"] += totals
            times = [list(compress(joined_cells(times), ~is_total))]
            requests.keep(np.flatnonzero(~is_total))
    return times


@dataclass(frozen=True, eq=False, repr=False)
class _ReadFile:
    path: Path
    sha256: str
    first_request: object
    content: int


class Copies:
    """Finds a file that holds the requests of an earlier one, such as a log beside its compressed copy."""

    def __init__(self, named: Sequence[Path]) -> None:
        self._named = set(named)
        self._by_content: dict[int, list[_ReadFile]] = {}
        self._by_name: dict[Path, _ReadFile] = {}

    def original_of(self, path: Path, sha256: str, parts: Sequence[Requests]) -> Path | None:
        times = joined_cells(part.times for part in parts)
        lengths = np.concatenate([part.prompt_tokens for part in parts])
        # Without ids, only their conversations tell two files of equal lengths apart.
        has_ids = any(part.counts.any() for part in parts)
        names = np.concatenate([part.extras["tip"] if has_ids else part.conversations for part in parts])
        content = hash((lengths.tobytes(), names.tobytes(), *map(str, times[:: len(times) // 64 + 1])))
        file = _ReadFile(path, sha256, (lengths[0], *map(str, times[:1])), content)
        for other in self._by_content.setdefault(content, []):
            if self._is_copy(file, other):
                return other.path
        twin = self._by_name.setdefault(_unpacked(path), file)
        if twin.path != path and twin.first_request == file.first_request:
            raise InputError(
                f"{path}: starts as {twin.path} does, but differs later, so one is an older copy of the other. "
                "Name only the one to read."
            )
        self._by_content[content].append(file)
        return None

    def _is_copy(self, file: _ReadFile, other: _ReadFile) -> bool:
        """Equal requests could be chance in tiny files, and naming a file twice is the user's own choice."""
        if file.sha256 == other.sha256:
            return not {file.path, other.path} <= self._named
        one_name = _unpacked(file.path).with_suffix("") == _unpacked(other.path).with_suffix("")
        return one_name or (
            file.path.suffix.lower() != other.path.suffix.lower()
            and (_unpacked(file.path) != file.path or _unpacked(other.path) != other.path)
        )


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
