"""Put a request's tools as they were first sent. The template then shows exactly which tokens that changes."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cachecliff.reuse.diagnosis.alignment import Tokens, common_length
from cachecliff.reuse.diagnosis.places import tool_name
from cachecliff.reuse.diagnosis.prompts import Prompts

# A turn adds a reply and the results of its tool calls, so the turn before is this many messages back at most.
_MOST_NEW_MESSAGES = 16


class ToolChange(NamedTuple):
    """`tokens` are the whole prompt with `old` in the place of its own from `start` to `end`."""

    tokens: Tokens
    start: int
    end: int
    old: Tokens
    what: Literal["order", "keys", "set"]
    fresh: bool


class ToolLists:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        # Each spelling of a list, in a scope, leads to the first list that had the same tools.
        self._first: dict[tuple[int, frozenset[str]], list[Any]] = {}
        self._spellings: dict[tuple[int, str], tuple[list[Any], bool]] = {}
        # For each turn, by the identity of the lists that it was sent with: the list that its conversation began with.
        self._turns: dict[object, dict[int, list[Any]]] = {}

    def undo(self, request: int) -> ToolChange | None:
        prompts = self._prompts
        if prompts.chats is None or prompts.is_redacted(request):
            return None
        messages, variables = prompts.chats[request]
        if not (tools := variables.get("tools")):
            return None
        scope = prompts.scopes.item(request)
        spelling = scope, json.dumps(tools, default=str)
        if fresh := spelling not in self._spellings:
            members = frozenset(json.dumps(tool, sort_keys=True, default=str) for tool in tools)
            first = self._first.setdefault((scope, members), tools)
            self._spellings[spelling] = first, first is tools
        first, is_first = self._spellings[spelling]
        before = self._turn_before(scope, messages)
        instead = before.get(id(first)) or next(reversed(before.values()), first)
        if instead is not first and set(map(tool_name, instead)) == set(map(tool_name, first)):
            instead = first  # A description changed, perhaps by a clock, and the tokens will show how.
        self._turns.setdefault(_turn(scope, messages, len(messages)), {})[id(first)] = instead
        if instead is first and is_first:
            return None
        own, tokens = prompts.tokens[request], prompts.with_tools(request, instead)
        start = common_length(own, tokens)
        if start == len(own):  # The template prints no tools, or sorts them itself.
            return None
        after = common_length(own[start:][::-1].copy(), tokens[start:][::-1].copy())
        where = tokens, start, len(own) - after, tokens[start : len(tokens) - after].copy()
        if instead is not first:
            return ToolChange(*where, "set", id(first) not in before)
        return ToolChange(*where, "keys" if instead == tools else "order", fresh)

    def _turn_before(self, scope: int, messages: Sequence[dict[str, Any]]) -> dict[int, list[Any]]:
        for count in range(len(messages) - 2, max(len(messages) - _MOST_NEW_MESSAGES, 0), -1):
            if found := self._turns.get(_turn(scope, messages, count)):
                return found
        return {}


def _turn(scope: int, messages: Sequence[dict[str, Any]], count: int) -> object:
    """Names the first `count` messages, whatever the system message says."""
    said = [
        message for message in messages[: min(count, 3)] if message["role"] not in ("system", "developer")
    ]
    return scope, count, *(hash(message.get("content")) for message in (*said, messages[count - 1]))
