"""What a log states of its prompts' tokens, and the check of what was counted against it."""

import re
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import as_object, decoded, is_blank, whole_number
from cachecliff.traces.files.table import UNKNOWN, Table, plain
from cachecliff.traces.options import CONTENT_ROLES, MAX_TOKENS
from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.requests import Reading, Requests

_STRAY_SHARE = 0.1
Mask = NDArray[np.bool_]
# Tokenizers differ by less than a factor of 2, and templates by less than this many tokens.
GROSS_FACTOR, SLACK_TOKENS = 2, 32
DOUBTFUL_SHARE = 0.15
# Up to this share of the tokens may be in rows that are taken to have no reuse.
_UNKNOWN_SHARE = 0.1
_NO_COUNTS_INSIDE = {"role", "content", "parts", "tools", "tool_calls", "tool_call_id"}
_MISREAD_FACTOR, _SEARCH_DEPTH = 5, 7
_NO_COUNT = re.compile(
    "max|limit|window|budget|remaining|cost|price|cumul|totaltokenusage|totalusage|persec|time|ids?$"
)
_NEEDS_TOKENIZER = (
    "Its text is, so give --tokenizer with the model's hub name or a folder that has its tokenizer.json."
)
_CAUSES = "It may be redacted or cut short, or lack the tools, the system prompt, images or earlier turns."


def keep_usage(table: Table, requests: Requests, stated: Ints) -> None:
    """The counts are settled at the end, because one row can show the convention of all the others."""
    requests.extras["stated"] = stated
    if table.has("cache_read") or table.has("cache_write"):
        for name, role in (("cached", "cache_read"), ("written", "cache_write"), ("total", "total")):
            requests.extras[name] = table.token_counts(role, required=False, lenient=role == "total")
        requests.extras["adds_cached"] = np.full(table.rows, _convention(table))


def _convention(table: Table) -> int:
    """1 if columns of these names leave the cached tokens out of the input, 0 if they hold them."""
    name = table.name_of("input") or ""
    counted, cached = plain(name), plain(table.name_of("cache_read") or table.name_of("cache_write") or "")
    if "+" in name or "genai" in counted:
        return 0
    if "usagedetails" in counted or "uncached" in counted:
        return 1  # Langfuse counts every token under one key.
    if counted.endswith(("prompttokens", "prompttokencount")) or "details" in cached:
        return 0
    if cached.endswith(("cachedtokens", "cachedinputtokens")):
        return 0
    # Anthropic and Bedrock.
    return (
        1 if all(each.endswith(("inputtokens", "inputtokencount")) for each in (counted, cached)) else UNKNOWN
    )


def stated_lengths(requests: Requests, reading: Reading) -> Ints:
    """Each prompt's length by its row's own account, or UNKNOWN."""
    stated: Ints = requests.extra("stated")
    if "adds_cached" not in requests.extras:
        return stated
    read, written = (np.maximum(requests.extra(name), 0) for name in ("cached", "written"))
    cached = np.where(stated < 0, 0, read + written)
    convention, models = requests.extra("adds_cached"), dense(requests.scopes)

    def spread_over_model(rows: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """These rows, and all of a model's if they are too many of its cached rows to be a stray fault."""
        usual = np.bincount(models, rows) > _STRAY_SHARE * np.bincount(models, cached > 0)
        return np.logical_or(rows, usual[models])

    total = requests.extra("total")
    beyond_input = np.where(total < 0, UNKNOWN, total - np.maximum(requests.output_tokens, 0) - stated)
    too_small = (cached > 0) & (np.where(convention == 0, read, cached) > stated)
    total_adds = (cached > 0) & (beyond_input == cached)
    # Some programs give input + output as the total even where the input leaves the cached tokens out.
    total_holds = (cached > 0) & (beyond_input == 0) & ~spread_over_model(too_small & (beyond_input == 0))
    adds = total_adds | (~total_holds & ((convention == 1) | spread_over_model(too_small | total_adds)))
    # LiteLLM's prompt_tokens has, in some releases, held the tokens read from the cache but not those written.
    adds_written = ~adds & spread_over_model(~adds & (cached > stated) & (stated >= 0))
    lengths: Ints = stated + np.where(stated < 0, 0, np.where(adds, cached, written * adds_written))
    reading.note(
        "Rows whose input count leaves out the cached tokens, which were added: {}. If it does hold them, give "
        "--column cache_read= --column cache_write=",
        (lengths > stated).sum(),
    )
    held = (cached > 0) & (lengths == stated)
    unsure = held & (convention == UNKNOWN) & ~spread_over_model(total_holds)
    reading.note("Rows whose input count already holds the cached tokens: {}.", (held & ~unsure).sum())
    reading.warn(
        "Rows whose input count is taken to hold the cached tokens, though nothing in the log settles it: {}. If "
        "it leaves them out, name the sum: --column input=INPUT+READ+WRITE.",
        unsure.sum(),
    )
    for row in np.flatnonzero(lengths > MAX_TOKENS)[:1]:
        raise InputError(
            f"{requests.place(row)}: its counts add up to over {MAX_TOKENS:,} tokens. Fix the row."
        )
    return lengths


def note_stated_tokens(table: Table, keep: list[bool] | None, reading: Reading) -> None:
    """Add up the counts of prompt tokens that a file states anywhere, in rows whose own count was not found."""
    if table.has("hashes") or table.has("requests") or "input" in table.renamed or reading.recipe:
        return
    if keep is None and table.has("input") and not any(map(table.has, CONTENT_ROLES)):
        return
    # A known program's other rows may add up its calls. In any other file they may be the real calls.
    unread = [
        is_blank(count) and (is_kept or not reading.export)
        for is_kept, count in zip(keep or [True] * table.rows, table.cells("input"), strict=True)
    ]
    if any(unread):
        own = set(map(table.name_of, ("tokens", "output_ids", "prompt", "tools", "system")))
        names = [names[0] for names in table.names.values() if names[0] not in own]
        for cells in compress(zip(*map(table.first, names), strict=True), unread):
            count, path = _stated_in(dict(zip(names, cells, strict=True)), "", 0)
            reading.stated_elsewhere[path[1:]] += count


def _stated_in(cell: Any, path: str, depth: int, in_list: bool = False) -> tuple[int, str]:
    """The items of a list may each be a request. An object may state one request's tokens several times over."""
    if depth > _SEARCH_DEPTH:
        return 0, ""
    # In a list, text that is JSON is more likely a message's or a tool's than the log's own.
    cell = cell if in_list else decoded(cell)
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        if "key" not in cell[0]:
            objects = (each for each in cell if type(each) is dict and not each.keys() <= _NO_COUNTS_INSIDE)
            found = [_stated_in(each, path, depth + 1, True) for each in objects]
            return sum(count for count, _ in found), max(found, default=(0, ""))[1]
        cell = as_object(cell)
    if isinstance(cell, dict):
        keys = cell.keys() - _NO_COUNTS_INSIDE
        return max(
            (_stated_in(cell[key], f"{path}.{key}", depth + 1, in_list) for key in keys), default=(0, "")
        )
    count = (whole_number(cell) or 0) if _counts_a_prompt(path) else 0
    return (count, path) if 0 < count <= MAX_TOKENS else (0, "")


@lru_cache(1 << 12)
def _counts_a_prompt(path: str) -> bool:
    words = plain(path)
    is_named = bool(re.fullmatch(r"[\w.-]{1,100}", path) and re.search("token|usage", words))
    return (
        is_named
        and bool(re.search("input|prompt|context|cache|tokensin|intokens|tokenssent|senttokens", words))
        and not _NO_COUNT.search(words)
    )


def check_against_file(requests: Requests, reading: Reading) -> None:
    """A reader that has seen a small part of what the file states has misread it."""
    counted, stated = int(requests.prompt_tokens.sum()), reading.stated_elsewhere.total()
    if stated <= GROSS_FACTOR * counted + SLACK_TOKENS * len(requests.counts):
        return
    field = reading.stated_elsewhere.most_common(1)[0][0]
    found = f"prompts that were found come to {counted:,} tokens, but {field} states {stated:,}"
    if stated > _MISREAD_FACTOR * counted and "stated" not in requests.extras:
        raise InputError(
            f"{requests.place(0)} onwards: the {found}, so they are not what the model was sent. Export one row for "
            "each request, with its whole prompt or with its length and conversation. If that field counts something "
            "else, give --column input="
        )
    reading.reconstructed()
    reading.warn(f"The {found}. {_CAUSES}")


def check_against_stated(requests: Requests, reading: Reading) -> None:
    counted, stated = requests.prompt_tokens, stated_lengths(requests, reading)
    states, lacking = stated > 0, requests.extra("lacks_text") != 0
    unknown = lacking & ~states
    is_much = stated[lacking].sum() > _UNKNOWN_SHARE * counted.sum() and not reading.options.lengths_only
    if reading.recipe and (unknown.any() or is_much):
        way_out = _NEEDS_TOKENIZER if reading.has_unread_text else reading.recipe
        raise InputError(
            f"{requests.place(int(lacking.argmax()))}: the prompt's token ids are not in the log. {way_out}"
        )
    for row in np.flatnonzero(unknown)[:1]:
        raise InputError(
            f"{requests.place(row)}: the prompt is redacted, cut short or kept on the server "
            "(previous_response_id), and the row states no token count. Export whole prompts, or token counts "
            "with conversation ids."
        )
    if not states.any():
        return
    short = states & (lacking | (stated > GROSS_FACTOR * counted + SLACK_TOKENS))
    long = states & ~lacking & (counted > GROSS_FACTOR * stated + SLACK_TOKENS)
    if counted[long].sum() > _UNKNOWN_SHARE * counted.sum():
        row = int(long.argmax())
        raise InputError(
            f"{requests.place(row)}: has {counted[row]:,} tokens, but states {stated[row]:,}. Use the tokenizer "
            "of the model that served the log. If the stated count leaves out cached tokens, name them with "
            "--column cache_read=NAME. If it is not the prompt's length, ignore it with --column input="
        )
    compared = states & ~short
    ours, theirs = int(counted[compared].sum()), int(stated[compared].sum())
    if np.maximum(np.abs(counted - stated)[compared] - SLACK_TOKENS, 0).sum() > DOUBTFUL_SHARE * theirs:
        reading.reconstructed()
        reading.warn(
            f"The prompts come to {ours:,} tokens, but their rows state {theirs:,}. The tokenizer may not be the "
            "served model's, or the log may lack a part of each prompt."
        )
    elif theirs:
        reading.note(f"The prompts come to {ours:,} tokens, and their rows state {theirs:,}.")
    if short.any():
        _count_by_length(requests, reading, short, stated)


def _count_by_length(requests: Requests, reading: Reading, short: Mask, stated: Ints) -> None:
    """Blocks of text cannot be matched with blocks of lengths, so a conversation goes wholly one way."""
    counted, named = requests.prompt_tokens, requests.conversations != 0
    names = np.where(named, requests.conversations, requests.private_labels())
    if np.bincount(dense(names)).max() == 1:
        named[:] = False  # Gateways make up a session for each request that names none.
    by_length = np.isin(names, names[short]) & (stated > 0)
    lengths = np.where(by_length, stated, counted)
    if (
        lengths[by_length & ~named].sum() > _UNKNOWN_SHARE * lengths.sum()
        and not reading.options.lengths_only
    ):
        row = int((short & ~named).argmax())
        raise InputError(
            f"{requests.place(row)}: states {stated[row]:,} prompt tokens, but its text has {counted[row]:,}, so "
            f"the text is not the whole prompt. {_CAUSES} Export whole prompts, or name the conversations with "
            "--column conversation=NAME to count from the stated lengths."
        )
    reading.reconstructed()
    reading.warn(
        f"Requests whose text is not the whole prompt that the row states: {{}}. {_CAUSES} Their conversations "
        "were counted from the stated lengths, each prompt repeating the one before and sharing nothing else.",
        short.sum(),
    )
    counts = np.where(by_length, lengths // reading.block_tokens, requests.counts)
    requests.extras |= {"kept": np.where(by_length, 0, requests.extras["kept"]), "fill": names}
    requests.prompt_tokens, requests.counts = lengths, counts
    requests.generated_counts = np.where(by_length, 0, requests.generated_counts)
    if by_length.all():
        for name in ("tokens", "chat"):
            requests.extras.pop(name, None)
    elif "tokens" in requests.extras:
        # A token of the conversation's own, beyond any vocabulary, gives the same matches as its blocks.
        for row in np.flatnonzero(by_length).tolist():
            requests.extras["tokens"][row] = np.broadcast_to(
                np.uint32(2**31 + names[row] % 2**31), lengths[row]
            )
