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
    """A set of tools is known by the first request that had it."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._sets: list[int] = []
        self._respelt: dict[int, bool] = {}
        # Sets that replace each other within a conversation lead, step by step, to the earliest of them.
        self._replaces: dict[int, int] = {}
        self._changes: set[int] = set()
        firsts: dict[int, int] = {}
        spellings: dict[int, int] = {}
        turns: dict[int, tuple[int, ...]] = {}
        for request, (messages, variables) in enumerate(prompts.chats or ()):
            if not (tools := variables.get("tools")) or prompts.is_redacted(request):
                self._sets.append(-1)
                continue
            scope = prompts.scopes.item(request)
            spelt = spellings.setdefault(hash((scope, json.dumps(tools, default=str))), request)
            if spelt == request:
                members = frozenset(json.dumps(tool, sort_keys=True, default=str) for tool in tools)
                own = firsts.setdefault(hash((scope, members)), request)
            else:
                own = self._sets[spelt]
            self._sets.append(own)
            if spelt != own:
                self._respelt[request] = spelt == request
            counts = range(len(messages) - 2, max(len(messages) - _MOST_NEW_MESSAGES, 0), -1)
            before = next(
                filter(None, (turns.get(_turn(scope, messages, count)) for count in counts)), (own,)
            )
            # With the same names only a description changed, perhaps by a clock, and the tokens will show how.
            if own not in before and self._names(own) != self._names(max(before)):
                earliest, later = sorted(map(self._earliest, (own, max(before))))
                self._replaces[later] = earliest
                self._changes.add(request)
            if own not in turns.get(turn := _turn(scope, messages, len(messages)), ()):
                turns[turn] = (*turns.get(turn, ()), own)

    def _tools(self, request: int) -> list[Any]:
        assert self._prompts.chats
        return list(self._prompts.chats[request][1]["tools"])

    def _names(self, request: int) -> set[str]:
        return set(map(tool_name, self._tools(request)))

    def _earliest(self, own: int) -> int:
        while (earlier := self._replaces.get(own, own)) != own:
            own = earlier
        return own

    def undo(self, request: int) -> ToolChange | None:
        own = self._sets[request] if self._sets else -1
        first = self._earliest(own)
        if first == own and request not in self._respelt:
            return None
        given, tokens = self._prompts.tokens[request], self._prompts.with_tools(request, self._tools(first))
        start = common_length(given, tokens)
        if start == len(given):  # The template prints no tools, or sorts them itself.
            return None
        after = common_length(given[start:][::-1].copy(), tokens[start:][::-1].copy())
        where = tokens, start, len(given) - after, tokens[start : len(tokens) - after]
        if first != own:
            return ToolChange(*where, "set", request in self._changes)
        what: Literal["keys", "order"] = "keys" if self._tools(first) == self._tools(request) else "order"
        return ToolChange(*where, what, self._respelt[request])


def _turn(scope: int, messages: Sequence[dict[str, Any]], count: int) -> int:
    """Names the first `count` messages, whatever the system message says."""
    said = [
        message for message in messages[: min(count, 3)] if message["role"] not in ("system", "developer")
    ]
    return hash((scope, count, *(message.get("content") for message in (*said, messages[count - 1]))))
