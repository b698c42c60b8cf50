"""OpenTelemetry's GenAI spans, as OTLP JSON or one flat record each."""

from collections.abc import Callable, Iterator
from itertools import chain, compress, count, takewhile
from typing import Any

from cachecliff.traces.files.cells import as_object, decoded, name_in
from cachecliff.traces.files.table import Table, plain
from cachecliff.traces.formats.exports.export import Export, File, has_prompt, words
from cachecliff.traces.times import parse_date, parse_number

_HOLDERS = ("", "attributes.", "SpanAttributes.", "tags.")
# Today's name first, then those of earlier conventions, of OpenLLMetry and of OpenInference.
_ATTRIBUTES = {
    "input": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
    "output": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion",
    "total": "gen_ai.usage.total_tokens llm.usage.total_tokens",
    "cache_read": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.input_tokens.cached gen_ai.usage.cached_tokens "
    "llm.token_count.prompt_details.cache_read",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens gen_ai.usage.cache_write.input_tokens "
    "llm.token_count.prompt_details.cache_write",
    "model": "gen_ai.request.model gen_ai.response.model llm.model_name",
    "conversation": "gen_ai.conversation.id session.id langfuse.session.id",
    "agent": "gen_ai.agent.id gen_ai.agent.name",
    "messages": "gen_ai.input.messages gen_ai.prompt",
    "system": "gen_ai.system_instructions",
    "tools": "gen_ai.tool.definitions",
}
_CALLS = ("chat", "text_completion", "generate_content")
# An agent's span may add up the tokens of the calls inside it.
_NO_CALLS = ("invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "embeddings", "retrieval")
_MAX_ANCESTORS = 100


def _paths(*attributes: str) -> Iterator[str]:
    return (holder + name for name in chain(*map(str.split, attributes)) for holder in _HOLDERS)


def _spans(table: Table, file: File) -> list[bool]:
    for role, attributes in _ATTRIBUTES.items():
        table.offer(role, *_paths(attributes))
    if not table.has("messages") and any(numbered := _numbered_messages(table)):
        table.derive("messages", "gen_ai.prompt", numbered)
    table.offer("time", "startTimeUnixNano", "start_time")
    if name := table.name_of("time"):
        table.derive("time", name, list(map(_in_one_number, table.cells("time"))))
    if table.holds("references") and not table.holds("parentSpanId"):  # Jaeger
        listed = (decoded(cell) or [{}] for cell in table.first("references"))
        table.derive("parentSpanId", "references", [as_object(each[0]).get("spanID") for each in listed])
    else:
        table.offer("parentSpanId", "parentSpanId", "parent_id")
    traces = words(table, "traceId", "context.trace_id")
    spans, parents = (
        [
            f"{trace} {name.lower()}" if name else ""
            for trace, name in zip(traces, map(name_in, cells), strict=True)
        ]
        for cells in (table.first("spanId", "context.span_id", "id"), table.cells("parentSpanId"))
    )
    if any(spans):
        table.derive("request", "spanId", spans)
    row_of = {span: row for row, span in enumerate(spans) if span}

    def ancestors(row: int) -> Iterator[int]:
        for _ in range(_MAX_ANCESTORS):
            if (row := row_of.get(parents[row], -1)) < 0:
                return
            yield row

    # A call often has its conversation and its agent only on a span round it.
    for role in filter(table.has, ("conversation", "agent")):
        cells = table.cells(role)
        lines = ((cells[at] for at in chain([row], ancestors(row))) for row in range(table.rows))
        table.derive(role, table.name_of(role) or role, [next(filter(name_in, line), None) for line in lines])
    operations = words(table, *_paths("gen_ai.operation.name"), "name", "SpanName", "operationName")
    calls = [
        prompt and not name.startswith(_NO_CALLS) and kind in ("", "llm")
        for prompt, name, kind in zip(
            has_prompt(table), operations, words(table, *_paths("openinference.span.kind")), strict=True
        )
    ]
    # A framework and the client under it may each make a span of one call. The inner one counts.
    encloses = _enclosure(table)
    outer = {
        above
        for row in compress(count(), calls)
        for above in ancestors(row)
        if calls[above] and encloses(above, row)
    }
    above_calls = {above for row in compress(count(), calls) for above in ancestors(row)}

    def is_bare_call(row: int) -> bool:
        """One with no tokens and no messages, unless another span stands for it."""
        return row not in above_calls and not any(calls[above] for above in ancestors(row))

    stated = words(table, *_paths("gen_ai.operation.name"))
    return [
        row not in outer if is_call else stated[row] in _CALLS and is_bare_call(row)
        for row, is_call in enumerate(calls)
    ]


def _in_one_number(time: Any) -> Any:
    """The JavaScript SDK writes seconds and nanoseconds."""
    pair = decoded(time)
    return (
        pair[0] * 10**9 + pair[1] if isinstance(pair, list) and list(map(type, pair)) == [int, int] else time
    )


def _enclosure(table: Table) -> Callable[[int, int], bool]:
    """Some programs make each turn the parent of the next. Such a parent has ended, and is a call of its own."""
    starts, lengths = table.cells("time"), table.first("duration")
    ends, replies = table.first("endTimeUnixNano", "end_time"), words(table, *_paths("gen_ai.response.id"))
    counts = table.token_counts("input", required=False, lenient=True).tolist()

    def moment(cell: Any) -> Any:
        number = parse_number(_in_one_number(cell))
        return number if number is not None else (date := parse_date(str(cell), False)) and date.timestamp()

    def encloses(outer: int, inner: int) -> bool:
        end, start, length = moment(ends[outer]), parse_number(starts[outer]), parse_number(lengths[outer])
        if not end and start and length:
            end = start + length
        if end and (inner_start := moment(starts[inner])) and end != moment(starts[outer]):
            return bool(inner_start < end)
        if replies[outer] and replies[inner]:
            return replies[outer] == replies[inner]
        # A span round a call states that call's tokens or a sum of them, and an earlier turn states fewer.
        return not 0 < counts[outer] < counts[inner]

    return encloses


def _numbered_messages(table: Table) -> list[Any]:
    """OpenLLMetry writes gen_ai.prompt.0.role, gen_ai.prompt.0.tool_calls.0.name and so on."""

    def numbers(prefix: str, key: str) -> Iterator[str]:
        items = (f"{prefix}.{number}" for number in count())
        return takewhile(lambda item: any(map(table.holds, _paths(f"{item}.{key}"))), items)

    def objects(item: str, *keys: str) -> Iterator[dict[str, Any]]:
        rows = zip(*(table.first(*_paths(f"{item}.{key}")) for key in keys), strict=True)
        return (dict(zip(keys, cells, strict=True)) for cells in rows)

    chats: list[list[Any]] = [[] for _ in range(table.rows)]
    for item in numbers("gen_ai.prompt", "role"):
        messages = list(objects(item, "role", "content", "tool_call_id"))
        for call_item in numbers(f"{item}.tool_calls", "name"):
            for message, call in zip(messages, objects(call_item, "id", "name", "arguments"), strict=True):
                if call["name"]:
                    message.setdefault("tool_calls", []).append(call)
        for chat, message in zip(chats, messages, strict=True):
            parts = decoded(message["content"])
            is_parts = isinstance(parts, list) and all(
                isinstance(part, dict) and "type" in part for part in parts
            )
            chat += [message | ({"content": parts} if is_parts and parts else {})] if message["role"] else []
    return chats


def _is_spans(table: Table) -> bool:
    signs = _ATTRIBUTES["input"], "gen_ai.input.messages gen_ai.prompt.0.role gen_ai.operation.name"
    is_span = table.holds("attributes") and (table.holds("spanId") or table.holds("context.span_id"))
    return (
        plain(table.listed_under) == "spans"
        or any(map(table.holds, _paths(*signs)))
        or (is_span and not table.has("input"))
    )


OPENTELEMETRY = Export("OpenTelemetry", _is_spans, _spans, is_gateway=True)
