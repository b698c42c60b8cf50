"""Find which part of a request a token belongs to."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from cachecliff.reuse.diagnosis.prompts import Prompts

# A tool's name comes this many characters after its start at most, unless its keys are in an unusual order.
_TOOL_OPENING = 80


class Part(StrEnum):
    MESSAGE = "message"
    TOOLS = "tools"
    TOOL_CALLS = "tool calls"
    # Of a request that lacks what its conversation had before its first message.
    SYSTEM_PROMPT = "system prompt"
    OPENING = "system prompt and tools"
    REPLY = "reply"
    # What the chat template writes between messages, such as the date.
    TEMPLATE = "template"
    # The log has no messages.
    PROMPT = "prompt"


@dataclass(frozen=True)
class Place:
    """All count from 0. `character` is within the message, or within the prompt if the log has no messages."""

    part: Part
    token: int
    message: int | None = None
    role: str | None = None
    character: int | None = None


def place_of(prompts: Prompts, request: int, token: int, lead_characters: int = 0) -> Place:
    """The place `lead_characters` before a token. The text is decoded, so it is what the template wrote."""
    tokens = prompts.tokens[request]
    if prompts.decode is None:
        return Place(Part.PROMPT, token)
    at = max(len(prompts.decode(tokens[:token])) - lead_characters, 0)
    if prompts.chats is None:
        return Place(Part.PROMPT, token, character=at)
    (messages, variables), text = prompts.chats[request], prompts.decode(tokens)
    before, after, following, calling = 0, len(text), len(messages) - 1, None
    for index, message in enumerate(messages):
        start, end = _span(text, message.get("content") or "", before)
        if start > at:
            after, following = start, index
            break
        if start >= 0:
            if at <= end:
                return Place(Part.MESSAGE, token, index, message["role"], at - start)
            before, calling = end, None
        if message.get("tool_calls"):
            calling = index
    if before == 0 and after == len(text):  # The tokenizer does not give the text back as it was.
        return Place(Part.PROMPT, token)
    names = [text.find(name, before, after) for name in map(tool_name, variables.get("tools") or ())]
    if calling is not None and after - at > _TOOL_OPENING // 4:
        return Place(Part.TOOL_CALLS, token, calling, messages[calling]["role"])
    if names and min(names) >= 0 and (at >= min(names) - _TOOL_OPENING or "{" in text[before:at]):
        return Place(Part.TOOLS, token)
    # Within a role's marker, the prompts already differ in which message comes next.
    if following and after - at <= _TOOL_OPENING // 2:
        return Place(Part.MESSAGE, token, following, messages[following]["role"], 0)
    return Place(Part.TEMPLATE, token, following, messages[following]["role"])


def _span(text: str, content: str, start: int) -> tuple[int, int]:
    """Where a message stands. A template may trim it, drop its reasoning or quote it, so its ends may do."""
    bare = content.strip()
    if (at := text.find(bare, start) if bare else -1) >= 0:
        return max(at - (len(content) - len(content.lstrip())), start), at + len(bare) + content[-1].isspace()
    head, tail = (text.find(end, start) if len(bare) > 20 else -1 for end in (bare[:20], bare[-20:]))
    return (-1, -1) if max(head, tail) < 0 else (head if head >= 0 else tail, max(head, tail) + 20)


def tool_name(tool: Any) -> str:
    inner = tool.get("function") or tool if isinstance(tool, dict) else {}
    return str(inner.get("name", "")) if isinstance(inner, dict) else ""


def have_other_tools(prompts: Prompts, request: int, earlier: int) -> bool:
    chats = prompts.chats
    return chats is not None and chats[request][1].get("tools") != chats[earlier][1].get("tools")
