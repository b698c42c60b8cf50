"""Logs that give an id for each block: Mooncake, Qwen-Bailian, LMCache and WEKA, and what their ids mean."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.chain import RawIds
from cachecliff.traces.files.cells import is_blank, label, shown
from cachecliff.traces.files.table import Table, plain
from cachecliff.traces.formats.lengths import settle_turns
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints, batches
from cachecliff.traces.requests import LogFormat, Reading, Requests, within

_SAMPLE = 100_000
# Fewer ids than this can count up from 0 in two files by chance.
_CONVINCING_IDS = 100
MAX_NESTED_AGENTS = 50


def settle_block_size(requests: Requests, reading: Reading, *, usually_partial: bool) -> None:
    """A log gives an id either to every block or to full blocks only. The format's habit decides a tie."""
    tokens, counts = requests.prompt_tokens, requests.counts - requests.generated_counts
    fits = {partial: _fit(tokens, counts, partial) for partial in (usually_partial, not usually_partial)}
    inferred = _infer(fits)
    size = stated_block_size(requests, reading.options.block_tokens)
    if size and not any(size in sizes for sizes in fits.values()):
        row = max(_narrow(tokens, counts, partial, size, size)[2] for partial in fits)
        way_out = (
            f"The lengths show blocks of {inferred} tokens: use that. To count larger blocks, use --regroup."
            if inferred
            else "Check the row and the block size."
        )
        if not inferred and (counts * size < tokens - size).any():
            way_out += " If the ids cover only the start of each prompt, give --ids start."
        raise InputError(
            f"{requests.place(row)}: {tokens[row]:,} tokens with {counts[row]:,} ids contradict a block "
            f"size of {size}. {way_out}"
        )
    if not size and not inferred:
        raise _undecided(requests, counts, fits)
    reading.block_tokens = size or inferred
    reading.partial_blocks = next(partial for partial, sizes in fits.items() if reading.block_tokens in sizes)
    sizes = fits[reading.partial_blocks]
    if size:
        why = "as stated, and every row's length agrees"
    elif len(sizes) == 1:
        why = "the only size that fits every row's length and id count"
    else:
        why = (
            f"the only power of two among the {sizes[0]} to {sizes[-1]} that fit (--block-tokens changes it)"
        )
    last = "A partial last block has an id." if reading.partial_blocks else "Only full blocks have an id."
    reading.note(f"Blocks hold {reading.block_tokens} tokens, {why}. {last}")


def _fit(tokens: Ints, counts: Ints, partial: bool) -> range:
    low, high, agreeing = _narrow(tokens, counts, partial, 1, MAX_TOKENS)
    return range(low, high + 1) if agreeing == len(tokens) else range(0)


@compiled
def _narrow(tokens: Ints, counts: Ints, partial: bool, low: int, high: int) -> tuple[int, int, int]:
    """The block sizes from `low` to `high` that the first rows allow, and how many rows allow any."""
    for row in range(len(tokens)):
        # ceil(L / B) = n is floor((L − 1) / B) = n − 1. An empty prompt has no id either way.
        shift = 1 if partial and tokens[row] else 0
        length, full = tokens[row] - shift, counts[row] - shift
        if length < full * low or length >= (full + 1) * high:
            return low, high, row
        least = low if length < (full + 1) * low else length // (full + 1) + 1
        most = high if length >= full * high else length // full
        if least > most:
            return low, high, row
        low, high = least, most
    return low, high, len(tokens)


def _infer(fits: dict[bool, range]) -> int:
    for sizes in fits.values():
        powers = [1 << bits for bits in range(MAX_TOKENS.bit_length()) if 1 << bits in sizes]
        if len(powers) == 1:
            return powers[0]
        if len(sizes) == 1:
            return sizes[0]
        if sizes:
            break
    return 0


def stated_block_size(requests: Requests, asked: int | None) -> int:
    sizes = requests.extra("block_size")
    stating = np.flatnonzero(sizes > 0)
    if not len(stating):
        return asked or 0
    size = int(sizes[stating[0]])
    for row in stating[sizes[stating] != size][:1]:
        raise InputError(
            f"{requests.place(row)}: has blocks of {sizes[row]} tokens, but "
            f"{requests.place(stating[0])} has blocks of {size}. One cache has one size: read them apart."
        )
    if asked not in (None, size):
        raise InputError(
            f"{requests.place(stating[0])}: the log states blocks of {size} tokens, not {asked}. Leave out "
            "--block-tokens. To count larger blocks, use --regroup."
        )
    return size


def _undecided(requests: Requests, counts: Ints, fits: dict[bool, range]) -> InputError:
    for sizes in filter(None, fits.values()):
        upper = "more" if sizes[-1] == MAX_TOKENS else f"up to {sizes[-1]}"
        return InputError(
            f"{requests.place(0)} onwards: the lengths fit any block size of {sizes[0]} tokens or {upper}. "
            "Give it with --block-tokens."
        )
    # Blame the first row that leaves no size, under the reading that holds out longest.
    failures = (_narrow(requests.prompt_tokens, counts, partial, 1, MAX_TOKENS) for partial in fits)
    low, high, row = max(failures, key=lambda failure: failure[2])
    before = _infer({True: range(low, high + 1)})
    others = (
        f"the blocks of {before} tokens in the rows before" if before else "any block size that fits the log"
    )
    return InputError(
        f"{requests.place(row)}: {requests.prompt_tokens[row]:,} tokens with {counts[row]:,} ids contradict "
        f"{others}. Fix the row, or read logs with different block sizes apart. If the ids cover only "
        "the start of each prompt, give --ids start and --block-tokens."
    )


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
        for names in (requests.conversations, requests.extra("parent")):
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


def _read(table: Table, reading: Reading) -> Requests:
    if reading.options.cache_generated:
        raise InputError(
            f"{table.place(0)}: block ids do not show which tokens were generated. Leave out "
            "--cache-generated, or use a log of conversations or of token ids."
        )
    blocks = table.id_lists("hashes")
    if table.has("input") or not table.rows:
        tokens = table.token_counts("input")
    elif size := reading.options.block_tokens:
        tokens = blocks.counts * size
        reading.reconstructed()
        reading.warn(
            "Requests with no prompt length, each of which is taken to be just its blocks: {}.", table.rows
        )
    else:
        raise InputError(
            f"{table.place(0)}: has block ids but no prompt length. Name it with --column input=NAME, or give "
            "--block-tokens to take each prompt as just its blocks."
        )
    requests = Requests.of_table(table, reading, tokens, blocks)
    if table.has("block_size"):
        requests.extras["block_size"] = table.token_counts("block_size", required=False)
    if table.has("parent"):
        requests.extras["parent"] = table.labels("parent")
    return requests


def _finish_mooncake(requests: Requests, reading: Reading) -> None:
    separate_files(requests, reading)
    if reading.options.ids == "start":
        _cover_the_rest(requests, reading)
    settle_block_size(requests, reading, usually_partial=True)
    settle_turns(requests, reading)


def _cover_the_rest(requests: Requests, reading: Reading) -> None:
    if not (size := stated_block_size(requests, reading.options.block_tokens)):
        raise InputError(
            f"{requests.place(0)}: ids that cover a part cannot show their size. Give --block-tokens."
        )
    counts = -(-requests.prompt_tokens // size)
    if len(longer := np.flatnonzero(requests.counts > counts)):
        requests.extras["kept"] = np.minimum(requests.counts, counts)
        requests.extras["tip"][longer] = reading.logged.add(
            requests.logged_ids(reading, longer), counts[longer]
        )
        reading.warn(
            "Rows with more ids than their length needs, whose last ids were left out: {}.", len(longer)
        )
    _pad(requests, counts)
    reading.reconstructed()
    reading.note("The ids are taken to cover the start of each prompt, and the rest to be new.")


def _finish_lmcache(requests: Requests, reading: Reading) -> None:
    """For hybrid models LMCache looks up all but the last token, so a prompt of whole chunks lacks its last."""
    if size := stated_block_size(requests, reading.options.block_tokens):
        reserved = requests.prompt_tokens == (requests.counts + 1) * size
        if reserved.any():
            _pad(requests, requests.counts + reserved)
        reading.note(
            "Prompts whose last chunk has no id, because the last token is reserved: {}. "
            "Those chunks match no other.",
            reserved.sum(),
        )
    separate_files(requests, reading)
    settle_block_size(requests, reading, usually_partial=False)


def _pad(requests: Requests, counts: Ints) -> None:
    """The blocks that are added match no others."""
    requests.counts, requests.extras["fill"] = counts, requests.private_labels()


def _finish_bailian(requests: Requests, reading: Reading) -> None:
    separate_files(requests, reading, has_chat_ids=True)
    settle_block_size(requests, reading, usually_partial=True)
    # Each turn has its own chat_id. A conversation is named by the earliest of its turns in the log.
    row_of = {chat: row for row, chat in enumerate(requests.conversations.tolist()) if chat}
    roots = np.array(
        [row_of.get(parent, row) for row, parent in enumerate(requests.extra("parent").tolist())]
    )
    for _ in range(len(roots).bit_length()):
        roots = roots[roots]
    requests.conversations = requests.conversations[roots]


def _read_weka(table: Table, reading: Reading) -> Requests:
    records, indices, conversations, scopes = [], [], [], []
    columns = map(table.cells, ("requests", "block_size", "hash_id_scope", "id"))
    for row, (entries, block_size, scope, name) in enumerate(zip(*columns, strict=True)):
        scope = "local" if is_blank(scope) else str(scope).strip().lower()
        if scope not in ("local", "global"):
            raise table.refusal(row, "hash_id_scope", scope, "local or global")
        own = list(_flatten(entries, 0, table.place(row), 0))
        # The lengths keep apart two conversations from files of one name, converted on different days.
        conversation = label(table.place(row), name, [(entry.get("t"), entry.get("in")) for entry in own])
        records += [entry | {"block_size": block_size} for entry in own]
        indices += [(row, number) for number in range(1, len(own) + 1)]
        conversations += [conversation] * len(own)
        scopes += [conversation if scope == "local" else 0] * len(own)
        reading.note(
            "Conversations whose ids are local, and which therefore share no block: {}.", scope == "local"
        )
        reading.note("Conversations with no request: {}.", not own)
    reading.warn("Every conversation is timed from its own start, so in time order they all start together.")
    place = table.place
    flat = table.inner(records, lambda at: f"{place(indices[at][0])}, request {indices[at][1]}")
    flat.numbers = table.numbers[[row for row, _ in indices]]
    table.offer("conversation", "id", "file")
    reading.see(table)
    reading.see(flat)
    requests = _read(flat, reading)
    if reading.by and not flat.has(reading.by):
        requests.extras["group"] = table.texts(reading.by)[[row for row, _ in indices]]
    requests.conversations = np.array(conversations, np.int64)
    requests.confine(np.array(scopes, np.int64))
    return requests


def _flatten(entries: Any, start_s: float, place: str, depth: int) -> Iterator[dict[str, Any]]:
    """A sub-agent's requests take its place, timed from its own start."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{place}: requests must be a list of objects. Fix the file.")
    if depth > MAX_NESTED_AGENTS:
        raise InputError(f"{place}: agents are nested over {MAX_NESTED_AGENTS} deep. Flatten them.")
    for number, entry in enumerate(entries, 1):
        entry = {key.lower(): value for key, value in entry.items()}
        try:
            time_s = start_s + float(entry["t"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"{place}, entry {number}: t is {shown(entry.get('t'))} but must be a number of seconds. "
                "Fix it."
            ) from None
        if entry.get("requests") is not None:
            yield from _flatten(entry["requests"], time_s, f"{place}, entry {number}", depth + 1)
        else:
            yield entry | {"t": time_s}


_full_blocks = partial(settle_block_size, usually_partial=False)

MOONCAKE = LogFormat("mooncake", lambda table: table.has("hashes"), _read, _finish_mooncake, time_unit="ms")
BAILIAN = LogFormat(
    "bailian", lambda table: table.has("hashes", "parent"), _read, _finish_bailian, time_unit="s"
)
LMCACHE = LogFormat(
    "lmcache",
    lambda table: plain(table.name_of("hashes") or "") == "chunkhashes",
    _read,
    _finish_lmcache,
    time_unit="s",
)
WEKA = LogFormat(
    "weka", lambda table: table.has("requests", "block_size"), _read_weka, _full_blocks, time_unit="s"
)
