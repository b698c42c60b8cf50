"""What the chat template is given for each row: its messages, and every field of the request that reaches it."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from cachecliff.traces.cells import as_object, decoded, is_blank, is_true, name_in
from cachecliff.traces.columns import plain
from cachecliff.traces.formats.messages import chat_messages, chat_tools, system_message
from cachecliff.traces.requests import Chat, Message, Reading
from cachecliff.traces.rows import RESPONSE_IDS
from cachecliff.traces.table import Table
from cachecliff.traces.ticks import UNIX_2001_NS
from cachecliff.traces.times import parse_date, parse_number, resolve_times

_PLACEHOLDER = re.compile(
    r"\s*(redacted[\w -]*|[\[<(*_]+ ?(redacted|masked|hidden|omitted|truncated)[^\n]{0,60})\s*", re.I
)
_CUT_SHORT = ("(litellm_truncated skipped ", "...truncated by litellm")
_EFFORTS = ("reasoning_effort", "reasoning.effort", "output_config.effort")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
# A log that is timed from its own start must still be given some date.
_ANY_DAY = datetime(2025, 1, 1, tzinfo=UTC)


def read_chats(table: Table, reading: Reading) -> list[Chat]:
    """A row whose messages are not in the log has none."""
    chats = []
    takes_text = bool(reading.export) or plain(table.name_of("messages") or "").endswith("input")
    columns = table.cells("messages"), table.cells("system"), _variables(table)
    for row, (cell, system, variables) in enumerate(zip(*columns, strict=True)):
        given = decoded(cell)
        if isinstance(given, list) and len(given) == 1 and isinstance(given[0], list):
            given = given[0]  # LangChain logs a batch of one.
        if isinstance(given, str) and takes_text and not re.match(r'\s*\[\s*\{"', given) and given.strip():
            given = [{"role": "user", "content": given}]
        if not (isinstance(given, list) and all(isinstance(message, dict) for message in given)):
            if not (table.has("input") or reading.export):
                raise table.refusal(row, "messages", cell, "a list of objects with a role and content")
            given = []
        if tools := [each["content"] for each in given if _is_definition(each)]:
            given = [each for each in given if not _is_definition(each)]
            variables["tools"] = variables["tools"] or chat_tools(tools)
        messages = chat_messages(given, table.place(row), reading)
        if messages and not is_blank(system):
            opening = system_message(system, reading)
            # A gateway may log the system text both ways.
            if messages[0]["role"] != "system" or not reading.export:
                reading.note(f"Rows whose {table.name_of('system')} is taken as the system prompt: {{}}.")
                messages = opening + messages
        chats.append((messages, variables))
    return chats


def _is_definition(message: Message) -> bool:
    """Langfuse's LangChain handler logs each tool that was offered as one more message."""
    content = message.get("content")
    return (
        isinstance(content, dict)
        and message.keys() == {"role", "content"}
        and message["role"] == "tool"
        and not content.keys().isdisjoint({"function", "input_schema", "parameters"})
    )


def _variables(table: Table) -> Iterator[dict[str, Any]]:
    """As vLLM builds them: a request's own fields win over its chat_template_kwargs."""
    switches = {name: table.cells(name) for name in _SWITCHES if table.has(name)}
    others = {name: table.nested(name) for name in ("documents",) if table.has(name)}
    others |= {name: table.cells(name) for name in ("chat_template",) if table.has(name)}
    columns = (
        table.nested("tools"),
        table.cells("chat_template_kwargs"),
        table.first(*_EFFORTS),
        table.first("thinking.type"),
    )
    for row, (tools, extra, effort, thinking) in enumerate(zip(*columns, strict=True)):
        if not is_blank(tools) and not isinstance(tools, list):
            raise table.refusal(row, "tools", tools, "a list")
        variables = as_object(extra) | {"tools": chat_tools(tools or []) or None}
        if effort := "none" if thinking == "disabled" else None if is_blank(effort) else effort:
            variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}
        variables |= {
            name: is_true(cells[row]) for name, cells in switches.items() if not is_blank(cells[row])
        }
        yield variables | {name: cells[row] for name, cells in others.items() if not is_blank(cells[row])}


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text)) or any(mark in text for mark in _CUT_SHORT)


def lacks_text(messages: list[Message]) -> bool:
    texts = [message["content"] for message in messages if message["content"] and message["role"] != "system"]
    is_redacted = bool(texts) and all(map(_PLACEHOLDER.fullmatch, texts))
    return (
        not messages
        or is_redacted
        or any(mark in message["content"] for message in messages for mark in _CUT_SHORT)
    )


def add_kept_history(table: Table, chats: list[Chat], reading: Reading) -> list[bool]:
    """A Responses request may name an earlier reply in place of its history. Says where that is not in the log."""
    if not plain(table.name_of("messages") or "").endswith("input"):
        return [False] * table.rows
    lost = []
    earlier, names = table.texts("previous_response_id"), map(name_in, table.first(*RESPONSE_IDS))
    columns = earlier, names, table.first("response.output", "output"), table.first("conversation")
    for row, (previous, name, reply, stored) in enumerate(zip(*columns, strict=True)):
        messages, variables = chats[row]
        history = reading.links.get(("history", previous)) if previous else []
        if history:
            opening = messages[:1] if messages[:1] and messages[0]["role"] == "system" else []
            chats[row] = [*opening, *history, *messages[len(opening) :]], variables
        items = decoded(reply)
        whole = None
        if history is not None and isinstance(items, list) and all(isinstance(item, dict) for item in items):
            # Instructions are not carried over to the next request.
            said = [message for message in chats[row][0] if message["role"] != "system"]
            whole = said + chat_messages(items, table.place(row), reading)
        if name:
            reading.links["history", name] = whole
        lost.append(history is None or name_in(stored).startswith("conv_"))
    return lost


def add_dates(chats: list[Chat], table: Table, reading: Reading) -> list[Chat]:
    """A template that prints the date prints the request's own, in the zone that the log gives."""
    if not reading.tokenizer.prints_date or not chats:
        return chats
    cells, options = table.cells("time"), reading.options
    times_ns = None
    if not any(map(is_blank, cells)):
        unit = options.time_unit or reading.named_time_unit or None
        times_ns, _ = resolve_times(
            [cells], table.place, reading.usual_time_unit or "s", unit, options.day_first
        )
    if times_ns is None or times_ns.min() < UNIX_2001_NS:
        reading.warn(
            "The template prints the date, but the log has none, so its prompts are taken to start on one day."
        )
        start, times = _ANY_DAY, [0] * len(chats) if times_ns is None else times_ns.tolist()
    else:
        reading.note(
            "The template prints the date. Each request's own was used, in the log's zone or else in UTC."
        )
        start, times = datetime.fromtimestamp(0, UTC), times_ns.tolist()
    dated = []
    for (messages, variables), time_ns, cell in zip(chats, times, cells, strict=True):
        spelt = (
            None if is_blank(cell) or parse_number(cell) is not None else parse_date(str(cell).strip(), False)
        )
        moment = (start + timedelta(microseconds=time_ns // 1000)).astimezone((spelt and spelt.tzinfo) or UTC)
        dated.append((messages, variables | {"strftime_now": moment.strftime}))
    return dated
