"""A log's prompts as tokens, in the order of the replay, with what else is known of each."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Tokens
from cachecliff.traces.details import Details
from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.requests import Chat
from cachecliff.traces.spool import Spooled
from cachecliff.traces.trace import Trace

if TYPE_CHECKING:
    from cachecliff.traces.formats.tokenizer import ChatTokenizer

# "Continue" is in many conversations. A message this long that two prompts hold ties them to one.
_TELLING_CHARACTERS = 30
BEYOND_VOCABULARY = 2**31
"""From here on, a token stands for a part of an image, or for text that the log lacks."""
# Words that read the same in a transcript that is JSON or XML.
_QUOTABLE = re.compile(r"[^\s\"'\\<>&][^\n\t\r\"'\\<>&]{19,59}")
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True, eq=False, repr=False)
class Prompts:
    tokens: Spooled[Tokens]
    scopes: Ints
    conversations: Ints | None
    chats: Spooled[Chat] | None
    replies: Spooled[Tokens | None] | None
    tokenizer: "ChatTokenizer | None"
    # At most this many tokens are in no earlier prompt's prefix.
    new_tokens: int

    @classmethod
    def of(cls, trace: Trace, details: Details) -> "Prompts | None":
        if details.tokens is None:
            return None
        rows = trace.file_positions.tolist()
        return cls(
            tokens=details.tokens.take(rows),
            scopes=dense(details.scopes[trace.file_positions]),
            conversations=trace.conversations,
            chats=None if details.chats is None else details.chats.take(rows),
            replies=None if details.replies is None else details.replies.take(rows),
            tokenizer=details.tokenizer,
            new_tokens=(trace.block_count + trace.requests) * trace.block_tokens,
        )

    @property
    def decode(self) -> Callable[[Tokens], str] | None:
        return self.tokenizer.decode if self.tokenizer else None

    def is_redacted(self, request: int) -> bool:
        """The reader fills a row that has only a length with one token from beyond any vocabulary."""
        tokens = self.tokens[request]
        return self.tokenizer is not None and len(tokens) > 0 and tokens.item(0) >= BEYOND_VOCABULARY

    def with_tools(self, request: int, tools: list[Any]) -> Tokens:
        assert self.chats and self.tokenizer
        messages, variables = self.chats[request]
        text = self.tokenizer.render(messages, variables | {"tools": tools}, f"request {request}")
        return next(self.tokenizer.encode([text])).astype(np.uint32)

    @cached_property
    def last_turns(self) -> list[int]:
        """For each request, the last one of its conversation, or -1. Without names, its last message shows it."""
        turns, latest = [], dict[object, int]()
        for request, scope in enumerate(self.scopes.tolist()):
            own: object = None if self.conversations is None else self.conversations.item(request)
            before = own
            if own is None and self.chats and (messages := self.chats[request][0]):
                replied = _last_reply(messages)
                own, before = hash(_telling(messages[-1])), replied and _telling(messages[replied - 1])
                before = hash(before) if before else None
            turns.append(-1 if before is None else latest.get((scope, before), -1))
            latest[scope, own] = request
        return turns

    def repeats_last_message(self, request: int, earlier: int) -> bool:
        if self.chats is None or earlier != self.last_turns[request]:
            return False
        messages, said = self.chats[request][0], _telling(self.chats[earlier][0][-1])
        return said is not None and said in map(_telling, messages[: _last_reply(messages)])

    def continues(self, request: int, earlier: int) -> bool:
        """Whether the log itself shows that a request is a later turn of an earlier one's conversation."""
        is_named = (
            self.conversations is not None and self.conversations[request] == self.conversations[earlier]
        )
        if self.chats is None:
            return bool(is_named)
        messages = self.chats[request][0]
        replied = _last_reply(messages)
        # One session may also ask many questions that each stand alone.
        if is_named and replied:
            return True
        # The last message may have been rewritten, as when retrieved documents are dropped from it.
        for back, message in enumerate(self.chats[earlier][0][:-3:-1]):
            said = _telling(message)
            if said and any(_telling(later) == said for later in messages[: max(replied - back, 0)]):
                return True
        return False

    def only_appends(self, request: int, earlier: int) -> bool:
        """Whether a request starts with all of an earlier one's messages, so that only the template can differ."""
        if self.chats is None or earlier < 0:
            return False
        history = self.chats[earlier][0]
        return self.chats[request][0][: len(history)] == history

    def dropped_opening(self, request: int, earlier: int) -> str:
        """Which of the earlier request's system prompt and tools this one has none of, in words."""
        if self.chats is None:
            return ""
        (messages, variables), (old_messages, old_variables) = self.chats[request], self.chats[earlier]
        system, old = _system_text(messages), _system_text(old_messages)
        stretches = (old[at : at + _TELLING_CHARACTERS] for at in range(0, len(old), len(old) // 8 + 1))
        dropped = {
            "system prompt": old and sum(each in system for each in stretches) < 2,
            "tools": old_variables.get("tools") and not variables.get("tools"),
        }
        return " and ".join(filter(dropped.__getitem__, dropped))

    @cached_property
    def has_replies(self) -> list[bool]:
        return [bool(_last_reply(messages)) for messages, _ in self.chats or ()]

    def pasted_from(self, request: int, earlier: Iterable[int]) -> int | None:
        """Of these requests, the one whose conversation a request quotes most of in one message, as a transcript."""
        if self.chats is None or self.has_replies[request]:
            return None
        quoted = {
            each: self._quoted(request, each) for each in earlier if each >= 0 and self.has_replies[each]
        }
        best = max(quoted, key=quoted.__getitem__, default=None)
        return best if best is not None and quoted[best] > 1 else None

    def _quoted(self, request: int, earlier: int) -> int:
        assert self.chats is not None
        messages = self.chats[request][0]
        own = {message.get("content") for message in messages}
        text = max((each or "" for each in own), key=len, default="")
        # Many agents read the same file, so the results of tools alone do not show whose history it is.
        roles = [
            message["role"]
            for message in self.chats[earlier][0]
            if message["role"] not in _INSTRUCTING
            and message.get("content") not in own
            and (words := _QUOTABLE.search(message.get("content") or ""))
            and words[0] in text
        ]
        return len(roles) * (set(roles) != {"tool"})

    def lost_messages(self, request: int, earlier: int) -> bool:
        """A turn adds at least a reply and a message."""
        return self.chats is not None and 2 < len(self.chats[earlier][0]) > len(self.chats[request][0]) - 2


def _system_text(messages: Sequence[dict[str, Any]]) -> str:
    return "".join(each.get("content") or "" for each in messages if each["role"] in _INSTRUCTING)


def _last_reply(messages: Sequence[dict[str, Any]]) -> int:
    return next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), 0)


def _telling(message: dict[str, Any]) -> tuple[str, str] | None:
    """Many agents read the same file, so a tool's result tells only with the id of its call."""
    content, call = message.get("content") or "", str(message.get("tool_call_id") or "")
    is_own = message["role"] in ("user", "assistant") or call
    return (call, content) if is_own and len(content) >= _TELLING_CHARACTERS else None
