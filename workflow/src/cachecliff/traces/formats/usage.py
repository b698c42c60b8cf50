"""A prompt's whole length, from an input count that holds its cached tokens in some conventions and not in others."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.files.table import UNKNOWN, Table, plain
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.requests import Reading, Requests

_STRAY_SHARE = 0.1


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
