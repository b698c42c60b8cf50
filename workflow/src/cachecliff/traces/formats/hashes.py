"""Logs that give an id for each block: Mooncake, Qwen-Bailian, LMCache and WEKA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import is_blank, label, shown
from cachecliff.traces.files.table import Table, plain
from cachecliff.traces.formats.block_size import settle_block_size, stated_block_size
from cachecliff.traces.formats.id_spaces import separate_files
from cachecliff.traces.formats.turns import settle_turns
from cachecliff.traces.ragged import Ints
from cachecliff.traces.requests import LogFormat, Reading, Requests

MAX_NESTED_AGENTS = 50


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
    requests.block_sizes = table.token_counts("block_size", required=False)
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
    roots = np.array([row_of.get(parent, row) for row, parent in enumerate(requests.parents.tolist())])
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
    flat = Table.of_records(records, lambda at: f"{place(indices[at][0])}, request {indices[at][1]}")
    flat.renamed, flat.numbers = table.renamed, table.numbers[[row for row, _ in indices]]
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
