"""In a log of no known make: what `input` holds, which rows continue which, and which are no request."""

import re
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from cachecliff.traces.files.cells import (
    as_object,
    decoded,
    is_blank,
    name_in,
    significant_digits,
    whole_number,
)
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.exports.export import File, words
from cachecliff.traces.options import CONTENT_ROLES
from cachecliff.traces.ragged import Ints
from cachecliff.traces.requests import FAILED, NO_PROMPT, Reading

RESPONSE_IDS = ("response.id", "response_id", "id")
_RESPONSES_FIELDS = ("instructions", "previous_response_id", "max_output_tokens", "reasoning.effort", "store")
# Data sets such as Alpaca and LongBench keep the rest of the prompt in these.
_REST_OF_PROMPT = ("instruction", "context")
_URLS = ("url", "path", "endpoint")
_INVALID = ("400", "401", "403", "404", "413", "422")
_BUSY = re.compile(
    r"(^|(code|status|http|error)\W{0,4})(429|503|529)\b|rate.?limit|too.?many.?requests|overloaded|throttl"
    r"|resource.?exhausted|service.?unavailable|queue is full|^rejected$"
)
_ERRORS = (
    *("error", "error_code", "error_type", "error_str", "error_information", "metadata.error_information"),
    *("error.type", "attributes.error.type", "tags.error.type", "error.code", "statusMessage"),
    *("apiErrorStatus", "error_message", "exception", "outcome", "finish_reason"),
)
# What shows that a row is a call to an API, in which `n` can only be the number of replies.
_API_FIELDS = ("temperature", "top_p", "completion_tokens", "sampling_params", "choices")
_CHOICES = ("choices", "response.choices", "response.body.choices")
_OTHER_ENDPOINTS = ("embeddings", "moderations", "count_tokens", "rerank")
# Every program has its own name for these counts, and an input count without them can be a hundredth of the prompt.
_CACHE_COUNT = r"(num|usage)?(prompt|input|tokens)?(w|with)?cache{}(input|prompt)?(tokens?)?(count)?"
_CACHE_COUNTS = {
    "cache_read": _CACHE_COUNT.format("(reads?|hit(?=.*token)|d(?=.*token))"),
    "cache_write": _CACHE_COUNT.format("(writes?|creation|created?)"),
}
_TIMED_WRITES = ("cache_creation.ephemeral_5m_input_tokens", "cache_creation.ephemeral_1h_input_tokens")


def offer_input(table: Table, file: File) -> None:
    """`input` is a length, token ids, a plain prompt, or the items of OpenAI's Responses API."""
    if not table.holds("input"):
        return
    cells = list(map(decoded, table.first("input")))
    given = [cell for cell in cells if not is_blank(cell)]
    if all(whole_number(cell) is not None or significant_digits(cell) for cell in given):
        if not table.has("input"):
            table.offer("input", "input")
            if not table.has("output"):
                table.offer("output", "output")
    elif all(isinstance(cell, list) and cell and type(cell[0]) is int for cell in given):
        table.offer("tokens", "input")
    elif any(isinstance(cell, dict) for cell in given):
        table.open_object("input")
        table.open_object("input_body_json")
    elif (
        file.state.get("responses")
        or any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in given)
        or any(map(table.holds, _RESPONSES_FIELDS))
        or any(url.endswith("responses") for url in _endpoints(table))
    ):
        file.state["responses"] = True
        table.derive("messages", "input", table.first("messages", "input"))
    elif not any(map(table.holds, ("messages", *_REST_OF_PROMPT))) and not table.has("prompt"):
        table.offer("prompt", "input")


def _endpoints(table: Table) -> list[str]:
    return [url.partition("?")[0].rstrip("/") for url in words(table, *_URLS)]


def offer_chat_prompts(table: Table) -> None:
    """AIBrix and many data sets put a list of messages under `prompt`."""
    if table.has("prompt") and not table.has("messages") and "prompt" not in table.renamed:
        cells = table.cells("prompt")
        first = decoded(next(filter(None, cells), None))
        if (
            isinstance(first, list)
            and first
            and all(isinstance(each, dict) and "role" in each for each in first)
        ):
            table.derive("messages", "prompt", cells)


def offer_counts(table: Table) -> None:
    if table.holds("thoughts_token_count"):  # Gemini's count of a reply leaves them out.
        table.offer_sum("output", "candidates_token_count", "thoughts_token_count")
    if not table.has("status") and table.holds("code"):
        codes = (whole_number(cell) or 0 for cell in table.first("code") if not is_blank(cell))
        if all(100 <= code < 600 for code in codes):
            table.offer("status", "code")
    if not any("cache" in name for name in table.names):
        return
    if not table.has("cache_write"):
        table.offer_sum("cache_write", *_TIMED_WRITES)
    for role, pattern in _CACHE_COUNTS.items():
        names = [spelt[0] for name, spelt in table.names.items() if re.fullmatch(pattern, name)]
        counts = [name for name in names if any(whole_number(cell) is not None for cell in table.first(name))]
        if not table.has(role):
            table.offer(role, *counts)


def offer_threads(table: Table, file: File) -> None:
    """In the Responses API a conversation is a chain of replies, which an export may list in any order."""
    if table.has("conversation") or not table.holds("previous_response_id"):
        return
    names = list(map(name_in, table.first(*RESPONSE_IDS)))
    earlier = file.links.setdefault("earlier responses", {})
    earlier.update(link for link in zip(names, table.texts("previous_response_id"), strict=True) if all(link))
    threads = []
    for name in names:
        passed = set()
        while name in earlier and name not in passed:
            passed.add(name)
            name = earlier[name]
        earlier.update(dict.fromkeys(passed - {name}, name))
        threads.append(name)
    table.derive("conversation", "previous_response_id", threads)


def request_rows(table: Table, file: File) -> list[bool] | None:
    """A row with no prompt is a fault, unless the log marks it as another kind of row or as a failure."""
    marks = ("type", "event", "event_type", "kind", "role", "message.role", "object")
    if not (table.has("status") or any(map(table.holds, (*marks, "error", *_URLS)))):
        return None
    if not isinstance(table.column("hashes"), list):
        return None
    # Where a request and its reply are two rows, the one with the prompt is the request.
    roles = _prompt_roles(table) or list(filter(table.has, ["input"]))
    cells: Any = zip(*map(table.cells, roles), strict=True) if roles else [()] * table.rows
    has_prompt = [not all(map(is_blank, row)) for row in cells]
    kinds = list(zip(*(words(table, mark) for mark in marks), strict=True))
    usual = file.state.setdefault("kinds", set())
    usual.update(kind for kind, has in zip(kinds, has_prompt, strict=True) if has)
    if not usual:
        return None
    statuses = _statuses(table)
    failed = [
        name_in(error).lower() not in ("", "false") or status.startswith(FAILED)
        for error, status in zip(table.first("error"), statuses, strict=True)
    ]
    # A gateway logs a call that it refused with its text or with no tokens.
    has_ids = table.has("hashes")
    unserved = [
        failure and not has_ids and (status.startswith(_INVALID) or name_in(count) == "0")
        for failure, status, count in zip(failed, statuses, table.cells("input"), strict=True)
    ]
    return [
        not refused
        # Of a streamed reply's chunks, only the last has the usage.
        and (has or (kind in usual and not failure and not kind[-1].endswith("chunk")))
        and not elsewhere
        for has, kind, failure, refused, elsewhere in zip(
            has_prompt, kinds, failed, unserved, _is_elsewhere(table), strict=True
        )
    ]


def _prompt_roles(table: Table) -> list[str]:
    return [
        role
        for role in filter(table.has, CONTENT_ROLES)
        if table.name_of(role) != table.name_of("conversation")
    ]


def _statuses(table: Table) -> list[str]:
    return [name_in(cell).lower() for cell in table.cells("status")]


def _is_elsewhere(table: Table) -> list[bool]:
    return [url.endswith(_OTHER_ENDPOINTS) for url in _endpoints(table)]


def rejected_rows(table: Table, reading: Reading) -> Ints | None:
    """1 for a call that was turned away for want of capacity, or NO_PROMPT if the row does not say what it asked."""
    errors = [] if table.renamed.get("status") == "" else list(filter(table.holds, _ERRORS))
    if not (errors or table.has("status")):
        return None
    statuses = _statuses(table)
    is_busy = cache(lambda text: bool(_BUSY.search(text)))
    busy = np.array(list(map(is_busy, statuses)))
    for path in errors:
        busy |= [
            not status.startswith(("2", "succ", "ok")) and is_busy(error[:300])
            for status, error in zip(statuses, words(table, path), strict=True)
        ]
    if not busy.any():
        return None
    busy &= np.logical_not(_is_elsewhere(table))
    busy &= [
        not kind.endswith(("embedding", "span", "event", "tool"))
        for kind in words(table, "call_type", "type")
    ]
    # Text that will not be counted says nothing.
    roles = ["tokens"] if reading.recipe else _prompt_roles(table)
    if table.has("input") and not (reading.options.tokenizer or {"hashes", "tokens"}.intersection(roles)):
        roles = ["input"]
    cells = zip(*map(table.cells, roles or ["input"]), strict=True)
    has_prompt = [any(cell and name_in(cell) not in ("", "0", "[]", "{}") for cell in row) for row in cells]
    return np.where(busy, np.where(has_prompt, 1, NO_PROMPT), 0)


def offer_replies(table: Table, reading: Reading) -> None:
    """`n` may as well number the rows or the turns."""
    if table.has("replies") or "replies" in table.renamed:
        return
    if not table.holds("n"):
        # A question may list its choices too, but only a reply's are numbered.
        if table.has("output") and any(map(table.holds, _CHOICES)):
            lists = map(decoded, table.first(*_CHOICES))
            table.derive(
                "replies",
                "choices",
                [
                    sum("index" in as_object(each) for each in cell) if isinstance(cell, list) else 1
                    for cell in lists
                ],
            )
        return
    is_call = any(map(table.has, (*CONTENT_ROLES, "max_tokens"))) or any(map(table.holds, _API_FIELDS))
    given = [whole_number(cell) or 0 for cell in table.first("n") if name_in(cell)]
    counts = set(given)
    counts_up = sum(after == before + 1 for before, after in pairwise(given)) > max(1, table.rows / 2)
    if counts <= set(range(1, 129)) and not counts_up and (is_call or len(counts) == 1):
        table.offer("replies", "n")
    elif counts - {1}:
        reading.warn(
            "The column n was not taken as the number of replies. If it is, give --column replies=n."
        )
