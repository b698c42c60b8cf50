"""In a log of no known make: what `input` holds, which rows continue which, and which are no request."""

import re
from typing import Any

from cachecliff.traces.files.cells import decoded, is_blank, name_in, significant_digits, whole_number
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.exports.export import File, offer_sum, words
from cachecliff.traces.options import CONTENT_ROLES

RESPONSE_IDS = ("response.id", "response_id", "id")
_RESPONSES_FIELDS = ("instructions", "previous_response_id", "max_output_tokens", "reasoning.effort", "store")
# Data sets such as Alpaca and LongBench keep the rest of the prompt in these.
_REST_OF_PROMPT = ("instruction", "context")
_STATUSES = ("status", "status_code", "http_status", "response.status_code", "response.status")
_URLS = ("url", "path", "endpoint")
_TURNED_AWAY = ("400", "401", "403", "404", "413", "422", "429", "529")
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


def offer_cached(table: Table) -> None:
    if not any("cache" in name for name in table.names):
        return
    if not table.has("cache_write") and any(map(table.holds, _TIMED_WRITES)):
        offer_sum(table, "cache_write", *_TIMED_WRITES)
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
    marks = (
        ("type", "event", "event_type", "kind", "role", "message.role", "object"),
        ("error", *_STATUSES),
    )
    if not any(map(table.holds, (*marks[0], *marks[1], *_URLS))) or not isinstance(
        table.column("hashes"), list
    ):
        return None
    # Where a request and its reply are two rows, the one with the prompt is the request.
    shown = [
        role
        for role in filter(table.has, CONTENT_ROLES)
        if table.name_of(role) != table.name_of("conversation")
    ]
    roles = shown or list(filter(table.has, ["input"]))
    cells: Any = zip(*map(table.cells, roles), strict=True) if roles else [()] * table.rows
    has_prompt = [not all(map(is_blank, row)) for row in cells]
    kinds = list(zip(*(words(table, mark) for mark in marks[0]), strict=True))
    usual = file.state.setdefault("kinds", set())
    usual.update(kind for kind, has in zip(kinds, has_prompt, strict=True) if has)
    if not usual:
        return None
    failed = [
        name_in(error).lower() not in ("", "false") or status.startswith(("4", "5", "fail", "err"))
        for error, status in zip(table.first("error"), words(table, *_STATUSES), strict=True)
    ]
    # A gateway logs a call that it turned away with its text or with no tokens, and then logs the client's retry.
    has_ids = table.has("hashes")
    unserved = [
        failure and not has_ids and (status in _TURNED_AWAY or name_in(count) == "0")
        for failure, status, count in zip(failed, words(table, *_STATUSES), table.cells("input"), strict=True)
    ]
    return [
        not (url.endswith(_OTHER_ENDPOINTS) or refused)
        # Of a streamed reply's chunks, only the last has the usage.
        and (has or (kind in usual and not failure and not kind[-1].endswith("chunk")))
        for has, kind, failure, refused, url in zip(
            has_prompt, kinds, failed, unserved, _endpoints(table), strict=True
        )
    ]
