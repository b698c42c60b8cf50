"""Whether a block id means the same in every file. Public traces are each numbered from 0 on their own."""

from itertools import pairwise

import numpy as np

from cachecliff.traces.chain import RawIds
from cachecliff.traces.ragged import Ints, batches
from cachecliff.traces.requests import Reading, Requests, within

_SAMPLE = 100_000
# Fewer ids than this can count up from 0 in two files by chance.
_CONVINCING_IDS = 100


def separate_files(requests: Requests, reading: Reading, *, has_chat_ids: bool = False) -> None:
    files, meaning = requests.extras["file"], reading.options.ids
    if files[0] == files[-1] or meaning == "shared":
        return
    spans = list(pairwise([*np.flatnonzero(np.diff(files, prepend=-1)), len(files)]))
    if meaning == "separate":
        spaces = np.arange(len(spans))
    elif has_chat_ids:
        spaces = _bailian_traces(requests, reading, spans)
    else:
        samples = (np.arange(a, b)[next(batches(requests.counts[a:b], _SAMPLE))] for a, b in spans)
        counted = np.array([_counted_from_zero(requests.logged_ids(reading, rows)) for rows in samples])
        is_own = (counted >= _CONVINCING_IDS).all()
        spaces = np.arange(len(spans)) * is_own
        if not is_own and counted.all():
            reading.warn(
                "Every file numbers its blocks from 0, but equal ids are taken as equal blocks. If the files are "
                "separate traces, give --ids separate."
            )
    if spaces.any():
        labels = np.repeat(spaces, [end - start for start, end in spans])
        requests.confine(labels)
        for names in (requests.conversations, requests.parents):
            names[:] = np.where(names == 0, 0, within(names, labels))
        say = reading.note if meaning else reading.warn
        say(
            "The files are separate traces, each with its own ids, and share no block: {}. If they are parts of "
            "one trace, give --ids shared.",
            int(spaces.max()) + 1,
        )
    elif has_chat_ids:
        reading.warn(
            "Each file goes on where another ends, so they are read as one trace. If they are separate traces, "
            "give --ids separate."
        )


def _counted_from_zero(ids: RawIds) -> int:
    """How many ids there are if each new one is the next number, and otherwise 0."""
    highest = np.maximum.accumulate(ids[:_SAMPLE])
    return int(highest[-1]) + 1 if len(ids) and ids[0] == 0 and (np.diff(highest) <= 1).all() else 0


def _bailian_traces(requests: Requests, reading: Reading, spans: list[tuple[int, int]]) -> Ints:
    """Files are parts of one trace if no chat id is in two of them, and each starts when the last has ended."""
    chats = [np.unique(requests.conversations[start:end]) for start, end in spans]
    in_turn = False
    if reading.times_ns is not None:
        periods = sorted((reading.times_ns[a:b].min(), reading.times_ns[a:b].max()) for a, b in spans)
        in_turn = all(
            earlier[1] <= later[0] and earlier[0] < later[0] for earlier, later in pairwise(periods)
        )
    is_one = in_turn and len(np.unique(np.concatenate(chats))) == sum(map(len, chats))
    return np.arange(len(spans)) * (not is_one)
