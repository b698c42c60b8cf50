"""The messages and tools of any chat API, in the one shape that vLLM hands to a text model's template."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import decoded, label, shown
from cachecliff.traces.files.table import plain
from cachecliff.traces.requests import Message, Reading

# What stands in a message's text for an image, or any other part that is not text: a private character and a digest.
MEDIA = re.compile("\ue000([0-9a-f]{8})([0-9a-f]{8})")
_MEDIA_KINDS = re.compile("image|audio|video|file|document|blob|uri|inline|media|screenshot")
_USUAL_ROLES = ("user", "assistant", "system", "tool")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("observation", "function"), "tool"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call", "ai"), "assistant"),
}
# These tell a provider how to cache or route a request. The model never sees them.
_TRANSPORT = {"cachecontrol", "cachepoint", "provideroptions", "providermetadata", "promptcachebreakpoint"}
_BILLING_HEADER = "x-anthropic-billing-header"
# Bedrock and Gemini name a part's kind by its only key.
_KEYED_KINDS = (
    *("toolUse", "toolResult", "reasoningContent", "cachePoint"),
    *("functionCall", "functionResponse", "function_call", "function_response"),
)
_PART_KINDS = (
    *("text", "document", "inputfile", "searchresult", "toolreference"),
    *("image", "imageurl", "screenshot", "audio"),
)
_TEXT_KEYS = (
    "title",
    "context",
    "text",
    "refusal",
    "thinking",
    "content",
    "value",
    "reasoningText",
    "transcript",
)
_MAX_DEPTH = 20


@dataclass(eq=False, repr=False)
class _Parts:
    """One message's parts, sorted by where a template takes them."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def chat_messages(given: list[Message], place: str, reading: Reading) -> list[Message]:
    messages: list[Message] = []
    for each in given:
        if "lc" in each and isinstance(each.get("kwargs"), dict):  # A message as LangChain serialises it.
            each = each["kwargs"]
        # A long conversation repeats its messages in every request, and most need nothing done.
        if len(each) == 2 and type(each.get("content")) is str and each.get("role") in _USUAL_ROLES:
            messages.append(dict(each))
            continue
        message = {key.lower(): value for key, value in each.items() if value is not None}
        kind = plain(str(message.get("type", "")))
        if "role" in message or "from" in message or not kind or _ROLES.get(kind, kind) in _USUAL_ROLES:
            has_content = bool(
                {"content", "value", "parts", "tool_calls", "function_call", "refusal"}
                & set(map(str.lower, each))
            )
            _add(messages, _from_message(message, has_content, place, reading), merges=kind == "message")
        else:
            # In the Responses API a call, its result and a thought are items beside the messages.
            parts = _sorted_parts([each])
            _add(messages, _as_messages({"role": "assistant"}, parts), merges=True)
    return messages


def system_message(system: Any, reading: Reading) -> list[Message]:
    """vLLM joins the blocks of Anthropic's `system` with nothing between them."""
    parts = decoded(system)
    if isinstance(parts, dict) and isinstance(parts.get("parts"), list):  # Gemini
        system = parts = parts["parts"]
    is_parts = isinstance(system, list) or (isinstance(parts, list) and all(map(_is_part, parts)))
    texts = _sorted_parts(parts if is_parts else [system]).texts
    text = "".join(_without_billing(texts, reading) if is_parts else texts)
    return [{"role": "system", "content": text}] if text else []


def chat_tools(tools: list[Any]) -> list[Any]:
    """OpenAI's nested shape, with its keys in vLLM's order. A provider's built-in tools have no name."""
    found = []
    for tool in tools:
        if not isinstance(tool, dict):
            found.append(tool)
        elif isinstance(
            inner := _first(tool, "tools", "functionDeclarations", "function_declarations"), list
        ):
            found += chat_tools(inner)
        else:
            spec = next(
                (tool[key] for key in ("function", "custom", "toolSpec") if isinstance(tool.get(key), dict)),
                tool,
            )
            schema = _first(spec, "parameters", "input_schema", "inputSchema", "parameters_json_schema")
            function = {
                "name": spec.get("name"),
                "description": spec.get("description"),
                "parameters": decoded(schema),
            }
            function |= {key: spec.get(key) for key in ("strict", "defer_loading")}
            if function["name"]:
                found.append(
                    {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
                )
    return found


def _is_part(item: Any) -> bool:
    """Text that happens to be JSON, such as a tool's list of records, must stay text."""
    if not isinstance(item, dict):
        return False
    kind = plain(str(item.get("type", "")))
    is_keyed = len(item) == 1 and any(isinstance(item.get(key), dict) for key in ("image", "document"))
    return is_keyed or item.keys() <= {"text", "cachePoint"} or kind.endswith(_PART_KINDS)


def _first(part: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := part.get(key)) is not None:
            return value
    return None


def _add(messages: list[Message], new: list[Message], *, merges: bool) -> None:
    """The items of one reply make one message."""
    for message in new:
        last = messages[-1] if messages else {}
        is_same_reply = merges and last.get("role") == message["role"] == "assistant"
        if is_same_reply and not any(last.get(key) and message.get(key) for key in ("content", "reasoning")):
            calls = [*last.get("tool_calls", []), *message.get("tool_calls", [])]
            last |= {key: value for key, value in message.items() if value} | (
                {"tool_calls": calls} if calls else {}
            )
        else:
            messages.append(message)


def _from_message(message: Message, has_content: bool, place: str, reading: Reading) -> list[Message]:
    role, content = (
        _first(message, "role", "from", "type"),
        _first(message, "content", "value", "parts", "refusal"),
    )
    if role is None and "parts" in message:
        role = "user"  # Gemini's default.
    if not isinstance(role, str):
        raise InputError(f"{place}: a message's role is {shown(role)} but must be a name. Fix the row.")
    if not has_content or not isinstance(content, str | list | dict | None):
        raise InputError(f"{place}: a message's content must be text or a list of parts. Fix the row.")
    role = role.strip().lower()
    message["role"] = _ROLES.get(role, role)
    if isinstance(content, dict):
        content = [content] if "text" in content else _json(content)
    parts = _sorted_parts(content) if isinstance(content, list) else _Parts([content or ""])
    if role == "system" and isinstance(content, list):
        parts.texts = _without_billing(parts.texts, reading)
    calls = decoded(message.pop("tool_calls", None)) or [message.get("function_call")]
    parts.calls += (
        [_call(call) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    )
    thought = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")
    parts.thoughts = parts.thoughts or list(_texts(thought or message.get("thinking_blocks"), 0))
    for key in ("cache_control", "parts"):
        message.pop(key, None)
    return _as_messages(message, parts)


def _as_messages(message: Message, parts: _Parts) -> list[Message]:
    """Tool results are messages of their own, before what else their message holds."""
    if parts.results and not (parts.texts or parts.calls or parts.thoughts):
        return parts.results
    message["content"] = "\n".join(parts.texts)
    if parts.calls:
        message["tool_calls"] = parts.calls
    if thought := "".join(parts.thoughts):
        message |= dict.fromkeys(("thinking", "reasoning", "reasoning_content"), thought)
    return [message, *parts.results] if parts.calls else [*parts.results, message]


def _sorted_parts(content: list[Any]) -> _Parts:
    parts = _Parts()
    for part in content:
        if not isinstance(part, dict):
            parts.texts.append(part if isinstance(part, str) else _json(part))
            continue
        keyed = (
            None
            if "type" in part
            else next((key for key in _KEYED_KINDS if isinstance(part.get(key), dict)), None)
        )
        kind, part = plain(keyed or str(part.get("type", ""))), part[keyed] if keyed else part
        if kind.endswith(("toolresult", "callresponse", "calloutput", "functionresponse", "searchoutput")):
            result = _first(part, "content", "output", "response", "result", "tools")
            parts.results.append(_result_message(part, result))
        elif kind.endswith(("tooluse", "call")):
            parts.calls.append(_call(part))
            # A tool that the provider ran has its result in the same item.
            if result := _first(part, "output", "outputs", "results", "error"):
                parts.results.append(_result_message(part, result))
        elif kind in ("thinking", "reasoning", "reasoningcontent") or part.get("thought") is True:
            parts.thoughts += list(_texts(part, 0)) or _texts(part.get("summary"), 0)
        elif kind not in ("redactedthinking", "cachepoint") and (text := _text(part)):
            parts.texts.append(text)
    return parts


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    # Templates expect arguments as an object. Those that are not JSON stay as the model wrote them.
    arguments = decoded(_first(function, "arguments", "input", "args", "action", "code", "queries")) or {}
    name = _first(function, "name", "toolName", "type") or ""
    known = _first(call, "call_id", "id", "toolCallId", "toolUseId")
    return ({"id": known} if known else {}) | {
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _result_message(part: dict[str, Any], result: Any) -> Message:
    call = _first(part, "tool_use_id", "call_id", "toolCallId", "toolUseId", "id")
    return {"role": "tool", "tool_call_id": call or "", "content": _result(result)}


def _result(result: Any) -> str:
    """A tool gives text, parts, or any JSON."""
    if isinstance(result, dict) and result.keys() == {"type", "value"}:
        result = result["value"]
    if result is None or isinstance(result, str):
        return result or ""
    if isinstance(result, dict) and "type" in result and _is_part(result):
        result = [result]  # A computer's screenshot.
    if isinstance(result, list) and all(map(_is_part, result)):
        return "\n".join(_text(part) for part in result)
    return _json(result)


def _text(part: dict[str, Any]) -> str:
    is_media = part.get("type") == "image" or (
        part.get("type") in ("blob", "uri", "file") and "modality" in part
    )
    if not is_media and (texts := list(_texts(part, 0))):
        return "\n".join(texts)
    content = {
        key: value for key, value in part.items() if plain(key) not in _TRANSPORT and value is not None
    }
    is_sized = _MEDIA_KINDS.search(str(part.get("type") or list(content)))
    return f"\ue000{label(content):016x}" if is_sized else f"[{label(content):016x}]"


def _texts(part: Any, depth: int) -> Iterator[str]:
    """All the text in a part, such as that of a document or a search result."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, list) and depth < _MAX_DEPTH:
        for each in part:
            yield from _texts(each, depth + 1)
    elif isinstance(part, dict) and depth < _MAX_DEPTH:
        source = part.get("source")
        if isinstance(source, dict) and source.get("type") not in ("text", "content"):
            return
        for key in filter(part.get, _TEXT_KEYS) if part.get("text") != "" else ["text"]:
            yield from _texts(part[key], depth + 1)
        if isinstance(source, dict):
            yield from _texts(_first(source, "data", "content"), depth + 1)


def _without_billing(texts: list[str], reading: Reading) -> list[str]:
    kept = [text for text in texts if not text.startswith(_BILLING_HEADER)]
    reading.warn(
        "Requests whose Claude Code billing header was left out, as vLLM does: {}. It changes with every request, "
        "so an engine that keeps it reuses nothing after it.",
        len(kept) < len(texts),
    )
    return kept


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
