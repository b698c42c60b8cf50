"""How logs of text are recognised. Their readers load on first use, so that a log of block ids starts sooner."""

from collections.abc import Callable
from importlib import import_module

from cachecliff.traces.columns import plain
from cachecliff.traces.formats.tokens import finish_tokens
from cachecliff.traces.requests import Format, Reading, Requests
from cachecliff.traces.table import Table


def _reader(name: str) -> Callable[[Table, Reading], Requests]:
    return lambda table, reading: getattr(import_module("cachecliff.traces.formats.chat"), name)(
        table, reading
    )


def _has_messages(table: Table, name: str | None = None) -> bool:
    """In a log of lengths, a column called conversation holds an id."""
    found = table.name_of("messages")
    if not found or name not in (None, plain(found)):
        return False
    return plain(found).endswith("input") or any(
        isinstance(cell, list) or str(cell).lstrip().startswith("[") for cell in table.cells("messages")
    )


SHAREGPT = Format(
    "sharegpt", lambda table: _has_messages(table, "conversations"), _reader("read_conversations")
)
WILDCHAT = Format(
    "wildchat", lambda table: _has_messages(table, "conversation"), _reader("read_conversations")
)
OPENAI = Format("openai", _has_messages, _reader("read_requests"), finish_tokens)
PROMPTS = Format("prompts", lambda table: table.has("prompt"), _reader("read_prompts"), finish_tokens)
