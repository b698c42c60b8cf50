"""Logs of text: requests to a chat API, WildChat and ShareGPT conversations, and plain prompts."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.cells import as_object, decoded, is_blank, label
from cachecliff.traces.chain import RawIds
from cachecliff.traces.columns import plain
from cachecliff.traces.formats.chats import (
    add_dates,
    add_kept_history,
    is_placeholder,
    lacks_text,
    read_chats,
)
from cachecliff.traces.formats.messages import chat_tools, system_message
from cachecliff.traces.formats.self_check import SLACK_TOKENS
from cachecliff.traces.formats.tokens import cut_into_blocks
from cachecliff.traces.options import COLUMN_NAMES, SPLITS
from cachecliff.traces.requests import Chat, Reading, Requests
from cachecliff.traces.table import Table

if TYPE_CHECKING:
    from cachecliff.traces.tokenizer import ChatTokenizer

_SEARCH_DEPTH = 3


def _tokenizer(table: Table, reading: Reading) -> "ChatTokenizer":
    if not reading.options.tokenizer:
        raise InputError(
            f"{table.place(0)}: the log holds text, whose blocks depend on the model. Give --tokenizer with "
            "the model's hub name or a folder that has its tokenizer.json."
        )
    return reading.tokenizer


def read_requests(table: Table, reading: Reading) -> Requests:
    tokenizer = _tokenizer(table, reading)
    _find_missed(table, reading)
    chats = read_chats(table, reading)
    lost = add_kept_history(table, chats, reading)
    chats = add_dates(chats, table, reading)
    for row, (messages, variables) in enumerate(chats):
        if not (messages or table.has("input")):
            raise table.refusal(row, "messages", None, "a list of at least one message")
        reading.warn(
            "Requests that end with a reply: {}. If each row is a whole conversation, give --format wildchat.",
            bool(messages)
            and messages[-1]["role"] == "assistant"
            and not variables.get("continue_final_message"),
        )
    if reading.options.ids == "turn":
        chats = list(_without_repeated_opening(chats, table, reading))
    lacking = [is_lost or lacks_text(messages) for is_lost, (messages, _) in zip(lost, chats, strict=True)]
    prompts = (tokenizer.render(*chat, table.place(row)) if chat[0] else "" for row, chat in enumerate(chats))
    requests = cut_into_blocks(table, ((prompt, None) for prompt in tokenizer.encode(prompts)), reading)
    requests.extras["lacks_text"] = np.array(lacking, np.int64)
    if reading.detail:
        requests.extras["chat"] = np.fromiter(chats, object)
    return requests


def _without_repeated_opening(chats: list[Chat], table: Table, reading: Reading) -> Iterator[Chat]:
    """aiperf writes the system prompt and tools with every turn, but sends them once."""
    for (messages, variables), session in zip(chats, table.labels("conversation").tolist(), strict=True):
        if session and ("session", session) in reading.links:
            yield [each for each in messages if each["role"] != "system"], variables | {"tools": None}
        else:
            reading.links["session", session] = True
            yield messages, variables


def _find_missed(table: Table, reading: Reading) -> None:
    """Take tools or a system prompt from anywhere in a row, if its stated count shows that they were sent."""
    if not table.has("input"):
        _find_unconfirmed_tools(table, reading)
        return
    stated = table.token_counts("input", required=False, lenient=True)
    for role in ("tools", "system"):
        if table.has(role) or role in table.renamed:
            continue
        for path in _paths_to(table, set(map(plain, COLUMN_NAMES[role].split()))):
            cells = table.first(path)
            row = next((row for row, cell in enumerate(cells) if cell and stated[row] >= 0), None)
            if row is not None and _explains(table.take([row]), role, cells[row], reading):
                table.offer(role, path)
                reading.note(
                    f"The {role} field was found at {path}, and the stated token counts show that it was sent."
                )
                break


def _find_unconfirmed_tools(table: Table, reading: Reading) -> None:
    """With no count to confirm them, tool definitions are still plain by their shape."""
    if table.has("tools") or "tools" in table.renamed:
        return
    for path in _paths_to(table, set(map(plain, COLUMN_NAMES["tools"].split()))):
        tools = decoded(next(filter(None, table.first(path)), None))
        if isinstance(tools, list) and any(
            isinstance(tool, dict) and tool["function"].keys() != {"name"} for tool in chat_tools(tools)
        ):
            table.offer("tools", path)
            reading.warn(f"The tools were found at {path}. If they were not sent, give --column tools=")
            return


def _paths_to(table: Table, keys: set[str]) -> list[str]:
    def inside(cell: Any, path: str, depth: int) -> Iterator[str]:
        for key, value in as_object(cell).items():
            if plain(key) in keys:
                yield f"{path}.{key}"
            elif depth < _SEARCH_DEPTH and len(key) < 40:
                yield from inside(value, f"{path}.{key}", depth + 1)

    names = [name for name in chain(*table.names.values()) if name != table.name_of("messages")]
    flattened = [name for name in names if plain(name.rpartition(".")[2]) in keys]
    nested = (path for name in names for cell in table.first(name)[:50] for path in inside(cell, name, 1))
    return list(dict.fromkeys(chain(flattened, nested)))


def _explains(row: Table, role: str, cell: Any, reading: Reading) -> bool:
    """Whether this cell brings the row's tokens clearly nearer to its stated count."""
    aside = Reading(reading.options, export=reading.export)
    ((messages, variables),) = read_chats(row, aside)
    if not messages or (role == "tools" and not isinstance(decoded(cell), list)):
        return False
    with_cell = (
        (messages, variables | {"tools": chat_tools(decoded(cell))})
        if role == "tools"
        else (system_message(cell, aside) + messages, variables)
    )
    texts = (
        reading.tokenizer.render(said, given, row.place(0))
        for said, given in ((messages, variables), with_cell)
    )
    without, within = map(len, reading.tokenizer.encode(texts))
    own, *cached = (
        max(int(row.token_counts(name, required=False, lenient=True)[0]), 0)
        for name in ("input", "cache_read", "cache_write")
    )
    errors = [min(abs(count - own), abs(count - own - sum(cached))) for count in (without, within)]
    return errors[1] + SLACK_TOKENS < errors[0]


def read_conversations(table: Table, reading: Reading) -> Requests:
    tokenizer, conversations = _tokenizer(table, reading), read_chats(table, reading)
    reading.note("Each reply is one request, whose prompt is the conversation before it.")
    replies, records = [], []
    times, columns = table.cells("time"), {role: table.cells(role) for role in SPLITS if table.has(role)}
    for row, (messages, _) in enumerate(conversations):
        own = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        reading.note("Opening replies, which have no prompt and so are no request: {}.", 0 in own)
        reading.note("Conversations with no reply, and so no request: {}.", not own)
        for at in filter(None, own):
            time = None if table.renamed.get("time") == "" else messages[at].get("timestamp")
            reading.warn(
                "Replies with only their conversation's time: {}. They run back to back, which flatters "
                "the GPU cache. --interleave N runs N conversations at once.",
                time is None and not is_blank(times[row]),
            )
            replies.append((row, at))
            splits = {COLUMN_NAMES[role].split()[0]: cells[row] for role, cells in columns.items()}
            records.append({"time": times[row] if time is None else time} | splits)
    place = table.place
    flat = Table.of_records(records, lambda at: place(replies[at][0]))
    # The history is cut when it is needed, so that a long conversation is not held once for each reply.
    dated = add_dates([conversations[row] for row, _ in replies], flat, reading)

    def chats() -> Iterator[Chat]:
        return (
            (messages[:at], variables) for (messages, variables), (_, at) in zip(dated, replies, strict=True)
        )

    def texts() -> Iterator[str]:
        for chat, (row, at) in zip(chats(), replies, strict=True):
            yield tokenizer.render(*chat, place(row))
            yield conversations[row][0][at]["content"]

    def turns() -> Iterator[tuple[RawIds, RawIds]]:
        tokens = tokenizer.encode(texts())
        for prompt in tokens:
            # One more token ends the reply. It has no KV, so its value does not matter.
            yield prompt, np.append(next(tokens), np.uint64(0))

    requests = cut_into_blocks(flat, turns(), reading)
    if reading.detail:
        requests.extras["chat"] = np.fromiter(chats(), object)
    # A row is a conversation. WildChat's own hash is shared by conversations that have equal text.
    names = [
        label(place(row), [each["content"] for each in chat[0][:2]]) for row, chat in enumerate(conversations)
    ]
    requests.conversations = np.array([names[row] for row, _ in replies], np.int64)
    if reading.by:
        # The column called conversation holds the text, which no answer may show.
        is_text = table.name_of(reading.by) == table.name_of("messages")
        groups = np.array(list(map(place, range(table.rows))), object) if is_text else table.texts(reading.by)
        requests.extras["group"] = groups[[row for row, _ in replies]]
    return requests


def read_prompts(table: Table, reading: Reading) -> Requests:
    tokenizer, prompts = _tokenizer(table, reading), table.cells("prompt")
    lacking = []
    for row, (prompt, system) in enumerate(zip(prompts, table.cells("system"), strict=True)):
        if isinstance(prompt, list) and len(prompt) == 1:
            prompt = prompts[row] = prompt[0]
        if is_blank(prompt) and table.has("input"):
            prompt = prompts[row] = ""
        if not isinstance(prompt, str):
            raise table.refusal(row, "prompt", prompt, "text")
        lacking.append(is_placeholder(prompt))
        if not is_blank(system):
            if not isinstance(system, str):
                raise table.refusal(row, "system", system, "text")
            reading.note("Prompts that were put after their system text and an empty line: {}.")
            prompts[row] = f"{system}\n\n{prompt}"
    reading.note("Each prompt is taken as the model's whole input, with no chat template.")
    requests = cut_into_blocks(table, ((tokens, None) for tokens in tokenizer.encode_plain(prompts)), reading)
    requests.extras["lacks_text"] = np.array(lacking, np.int64)
    return requests
