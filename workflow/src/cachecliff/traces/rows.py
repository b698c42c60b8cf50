"""In a log of no known make: what `input` holds, which rows continue which, and which are no request."""

from typing import Any

from cachecliff.traces.cells import decoded, is_blank, name_in, significant_digits, whole_number
from cachecliff.traces.exports.export import File, words
from cachecliff.traces.options import CONTENT_ROLES
from cachecliff.traces.table import Table

RESPONSE_IDS = ("response.id", "response_id", "id")
_RESPONSES_FIELDS = ("instructions", "previous_response_id", "max_output_tokens", "reasoning.effort", "store")
# Data sets such as Alpaca and LongBench keep the rest of the prompt in these.
_REST_OF_PROMPT = ("instruction", "context")
_OTHER_ENDPOINTS = ("embeddings", "moderations", "count_tokens", "rerank")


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
    elif (
        file.state.get("responses")
        or any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in given)
        or any(map(table.holds, _RESPONSES_FIELDS))
        or any(url.endswith("responses") for url in words(table, "url", "path", "endpoint"))
    ):
        file.state["responses"] = True
        table.derive("messages", "input", table.first("messages", "input"))
    elif not any(map(table.holds, ("messages", *_REST_OF_PROMPT))) and not table.has("prompt"):
        table.offer("prompt", "input")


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
        ("type", "event", "event_type", "kind", "role", "message.role"),
        ("error", "status", "status_code"),
    )
    if not any(map(table.holds, (*marks[0], *marks[1], "url"))) or not isinstance(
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
        for error, status in zip(table.first("error"), words(table, "status", "status_code"), strict=True)
    ]
    return [
        not url.endswith(_OTHER_ENDPOINTS) and (has or (kind in usual and not failure))
        for has, kind, failure, url in zip(has_prompt, kinds, failed, words(table, "url"), strict=True)
    ]
