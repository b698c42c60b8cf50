"""Logs of text: OpenAI requests, WildChat and ShareGPT conversations, and plain prompts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.cells import is_blank, label, shown
from cachecliff.traces.chain import RawIds
from cachecliff.traces.formats.tokens import cut_into_blocks
from cachecliff.traces.requests import Format, Reading, Requests
from cachecliff.traces.table import Table, plain

if TYPE_CHECKING:
    from cachecliff.traces.tokenizer import ChatTokenizer

Message = dict[str, Any]
_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
}


def _tokenizer(table: Table, reading: Reading) -> "ChatTokenizer":
    if not reading.options.tokenizer:
        raise InputError(
            f"{table.place(0)}: the log holds text, whose blocks depend on the model. Give --tokenizer with "
            "the model's hub name or a folder that has its tokenizer.json."
        )
    return reading.tokenizer


def _chats(table: Table, reading: Reading) -> list[tuple[list[Message], dict[str, Any]]]:
    """Each row's messages and its other template variables, as vLLM hands them to a text model's template."""
    chats = []
    columns = map(table.nested, ("messages", "tools", "chat_template_kwargs"))
    for row, (messages, tools, extra, system) in enumerate(zip(*columns, table.cells("system"), strict=True)):
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise table.refusal(row, "messages", messages, "a list of objects with a role and content")
        if not is_blank(tools) and not isinstance(tools, list):
            raise table.refusal(row, "tools", tools, "a list")
        if not is_blank(system):
            reading.note(f"Rows whose {table.name_of('system')} is taken as the system prompt: {{}}.")
            messages = [{"role": "system", "content": system}, *messages]
        place = table.place(row)
        variables = (extra if isinstance(extra, dict) else {}) | {"tools": tools or None}
        chats.append(([_message(message, place, reading) for message in messages], variables))
    return chats


def _message(given: Message, place: str, reading: Reading) -> Message:
    message = {key.lower(): value for key, value in given.items() if value is not None}
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value", ""))
    if not isinstance(role, str):
        raise InputError(f"{place}: a message's role is {shown(role)} but must be a name. Fix the row.")
    if isinstance(content, list):
        content = "\n".join(_part(part, reading) for part in content)
    has_content = {"content", "value", "tool_calls", "function_call"} & set(map(str.lower, given))
    if not isinstance(content, str) or not has_content:
        raise InputError(f"{place}: a message's content must be text or a list of parts. Fix the row.")
    for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else ():
        # Templates expect arguments as an object. Those that are not JSON stay as the model wrote them.
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if thought := message.get("reasoning_content") or message.get("thinking") or message.get("reasoning"):
        message = {"thinking": thought, **message, "reasoning_content": thought}
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": content}


def _part(part: Any, reading: Reading) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text
    reading.note(
        "Parts that are not text: {}. Each stands as a short digest, so its real tokens are not counted."
    )
    return f"[{label(part):016x}]"


def _read_requests(table: Table, reading: Reading) -> Requests:
    tokenizer, chats = _tokenizer(table, reading), _chats(table, reading)
    for row, (messages, _) in enumerate(chats):
        if not messages:
            raise table.refusal(row, "messages", None, "a list of at least one message")
        reading.note(
            "Requests that end with a reply: {}. If each row is a whole conversation, give --format "
            "wildchat.",
            messages[-1]["role"] == "assistant",
        )
    prompts = (tokenizer.render(*chat, table.place(row)) for row, chat in enumerate(chats))
    requests = cut_into_blocks(table, ((prompt, None) for prompt in tokenizer.encode(prompts)), reading)
    if reading.detail:
        requests.extras["chat"] = np.fromiter(chats, object)
    return requests


def _read_conversations(table: Table, reading: Reading) -> Requests:
    tokenizer, chats = _tokenizer(table, reading), _chats(table, reading)
    reading.note("Each reply is one request, whose prompt is the conversation before it.")
    replies, records = [], []
    times, models, salts = map(table.cells, ("time", "model", "salt"))
    for row, (messages, _) in enumerate(chats):
        own = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        reading.note("Opening replies, which have no prompt and so are no request: {}.", 0 in own)
        reading.note("Conversations with no reply, and so no request: {}.", not own)
        for at in filter(None, own):
            time = None if table.renamed.get("time") == "" else messages[at].get("timestamp")
            reading.note(
                "Replies with only their conversation's time: {}. They run back to back, which flatters "
                "the GPU cache. --interleave N runs N conversations at once.",
                time is None and not is_blank(times[row]),
            )
            replies.append((row, at))
            records.append(
                {"time": times[row] if time is None else time, "model": models[row], "cache_salt": salts[row]}
            )

    def texts() -> Iterator[str]:
        for row, at in replies:
            messages, variables = chats[row]
            yield tokenizer.render(messages[:at], variables, place(row))
            yield messages[at]["content"]

    def turns() -> Iterator[tuple[RawIds, RawIds]]:
        tokens = tokenizer.encode(texts())
        for prompt in tokens:
            # One more token ends the reply. It has no KV, so its value does not matter.
            yield prompt, np.append(next(tokens), np.uint64(0))

    place = table.place
    requests = cut_into_blocks(Table.of_records(records, lambda at: place(replies[at][0])), turns(), reading)
    if reading.detail:
        requests.extras["chat"] = np.fromiter(
            ((chats[row][0][:at], chats[row][1]) for row, at in replies), object
        )
    if reading.by:
        requests.extras["group"] = table.texts(reading.by)[[row for row, _ in replies]]
    # A row is a conversation. WildChat's own hash is shared by conversations that have equal text.
    names = [
        label(place(row), [message["content"] for message in chat[0][:2]]) for row, chat in enumerate(chats)
    ]
    requests.conversations = np.array([names[row] for row, _ in replies], np.int64)
    return requests


def _read_prompts(table: Table, reading: Reading) -> Requests:
    tokenizer, prompts = _tokenizer(table, reading), table.cells("prompt")
    for row, (prompt, system) in enumerate(zip(prompts, table.cells("system"), strict=True)):
        if not isinstance(prompt, str):
            raise table.refusal(row, "prompt", prompt, "text")
        if not is_blank(system):
            if not isinstance(system, str):
                raise table.refusal(row, "system", system, "text")
            reading.note("Prompts that were put after their system text and an empty line: {}.")
            prompts[row] = f"{system}\n\n{prompt}"
    reading.note("Each prompt is taken as the model's whole input, with no chat template.")
    return cut_into_blocks(table, ((tokens, None) for tokens in tokenizer.encode_plain(prompts)), reading)


def _has_messages(table: Table, name: str | None = None) -> bool:
    """In a log of lengths, a column called conversation holds an id."""
    found = table.name_of("messages")
    if found is None or name not in (None, plain(found)):
        return False
    return any(
        isinstance(cell, list) or str(cell).lstrip().startswith("[") for cell in table.cells("messages")
    )


SHAREGPT = Format("sharegpt", lambda table: _has_messages(table, "conversations"), _read_conversations)
WILDCHAT = Format("wildchat", lambda table: _has_messages(table, "conversation"), _read_conversations)
OPENAI = Format("openai", _has_messages, _read_requests)
PROMPTS = Format(
    "prompts", lambda table: table.has("prompt") and not table.has("input", "conversation"), _read_prompts
)
