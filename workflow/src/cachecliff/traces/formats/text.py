"""Logs of text: requests to a chat API, WildChat and ShareGPT conversations, and plain prompts."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.chain import RawIds
from cachecliff.traces.files.cells import as_object, decoded, is_blank, is_true, label, name_in
from cachecliff.traces.files.table import Table, plain
from cachecliff.traces.formats.messages import chat_messages, chat_tools, system_message
from cachecliff.traces.formats.rows import RESPONSE_IDS
from cachecliff.traces.formats.tokens import cut_into_blocks, finish_tokens
from cachecliff.traces.formats.usage import SLACK_TOKENS, keep_usage, stated_lengths
from cachecliff.traces.options import COLUMN_NAMES, SPLITS
from cachecliff.traces.requests import Chat, LogFormat, Message, Reading, Requests
from cachecliff.traces.times import UNIX_2001_NS, parse_date, parse_number, resolve_times

if TYPE_CHECKING:
    from cachecliff.traces.formats.tokenizer import ChatTokenizer

_SEARCH_DEPTH = 3
# A screenshot takes about the first in most models. Past the second, more than an image is missing.
_USUAL_MEDIA_TOKENS, _MAX_MEDIA_TOKENS = 1_000, 20_000
_PLACEHOLDER = re.compile(
    r"\s*(redacted[\w -]*|[\[<(*_]+ ?(redacted|masked|hidden|omitted|truncated)[^\n]{0,60})\s*", re.I
)
_CUT_SHORT = ("(litellm_truncated skipped ", "...truncated by litellm")
_EFFORTS = ("reasoning_effort", "reasoning.effort", "output_config.effort")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
# A log that is timed from its own start must still be given some date.
_ANY_DAY = datetime(2025, 1, 1, tzinfo=UTC)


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
        if messages and messages[-1]["role"] == "assistant" and not variables.get("continue_final_message"):
            reading.warn(
                "Requests that end with a reply: {}. If each row is a whole conversation, give --format wildchat."
            )
            if not table.has("input"):
                reading.reconstructed()
    if reading.options.ids == "turn":
        chats = list(_without_repeated_opening(chats, table, reading))
    lacking = [is_lost or lacks_text(messages) for is_lost, (messages, _) in zip(lost, chats, strict=True)]
    prompts = (tokenizer.render(*chat, table.place(row)) if chat[0] else "" for row, chat in enumerate(chats))
    tokens = _with_media(tokenizer.encode_bare(prompts), table, reading)
    requests = cut_into_blocks(table, ((prompt, None) for prompt in tokens), reading)
    requests.extras["lacks_text"] = np.array(lacking, np.int64)
    if reading.detail:
        requests.extras["chat"] = np.fromiter(chats, object)
    return requests


def _with_media(prompts: Iterable[RawIds], table: Table | None, reading: Reading) -> Iterator[RawIds]:
    """An image takes what its first row states beyond its text and its known images, and keeps that size."""
    tokenizer, stated = reading.tokenizer, None
    sizes = tokenizer.media_tokens
    for row, prompt in enumerate(prompts):
        media = tokenizer.media_in(prompt)
        if new := [each for each in media if each not in sizes]:
            if stated is None and table and table.has("input"):
                aside = Reading(reading.options)
                rows = Requests.of_table(table, aside, np.zeros(table.rows, np.int64))
                keep_usage(table, rows, table.token_counts("input", required=False, lenient=True))
                stated = stated_lengths(rows, aside)
            rest = (
                -1 if stated is None else int(stated[row]) - len(tokenizer.with_media(prompt)) + 2 * len(new)
            )
            if stated is not None and stated[row] > 0 and rest <= _MAX_MEDIA_TOKENS * len(new):
                sizes |= {each: max(2, (rest + at) // len(new)) for at, each in enumerate(new)}
                reading.note(
                    "Images and other parts that are not text were sized from their rows' stated tokens."
                )
            else:
                sizes |= dict.fromkeys(new, _USUAL_MEDIA_TOKENS)
                reading.reconstructed()
                reading.warn(
                    "No stated count shows the size of some images or other parts that are not text. Each is taken as "
                    f"{_USUAL_MEDIA_TOKENS:,} tokens. Log each request's prompt_tokens to count them."
                )
        yield tokenizer.with_media(prompt) if media else prompt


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
    if name := table.name_of("input"):
        stated = table.token_counts("input", required=False, lenient=True)
        reading.stated_elsewhere[name] += int(stated[stated > 0].sum())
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
    flat.numbers = table.numbers[[row for row, _ in replies]]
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
        tokens = _with_media(tokenizer.encode_bare(texts()), None, reading)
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
        groups = np.char.mod("row %d", table.numbers).astype(object) if is_text else table.texts(reading.by)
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
        times_ns, *_ = resolve_times(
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


def _has_messages(table: Table, name: str | None = None) -> bool:
    """In a log of lengths, a column called conversation holds an id."""
    found = table.name_of("messages")
    if not found or name not in (None, plain(found)):
        return False
    return plain(found).endswith("input") or any(
        isinstance(cell, list) or str(cell).lstrip().startswith("[") for cell in table.cells("messages")
    )


SHAREGPT = LogFormat("sharegpt", lambda table: _has_messages(table, "conversations"), read_conversations)
WILDCHAT = LogFormat("wildchat", lambda table: _has_messages(table, "conversation"), read_conversations)
OPENAI = LogFormat("openai", _has_messages, read_requests, finish_tokens)
PROMPTS = LogFormat("prompts", lambda table: table.has("prompt"), read_prompts, finish_tokens)
