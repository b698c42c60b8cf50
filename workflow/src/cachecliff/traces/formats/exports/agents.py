"""The session files of coding agents. They lack the system prompt and tools, so their counts are used."""

from typing import Any

from cachecliff.traces.files.cells import is_true, name_in, whole_number
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.exports.export import Export, File, has_prompt, words

_CLAUDE_CODE_FIELDS = ("isSidechain", "parentUuid", "leafUuid", "isSnapshotUpdate")
_KIMI_USAGE = ("usage", "message.payload.token_usage")
_CODEX_ROWS = {"session_meta", "event_msg", "response_item", "turn_context"}
_CODEX_ROLES = {
    "input": "last_token_usage.input_tokens",
    "cache_read": "last_token_usage.cached_input_tokens",
    "output": "last_token_usage.output_tokens",
    "request": "total_token_usage",
    "conversation": "payload.id",
    "agent": "compacted",
    "model": "model",
}


def _claude_code(table: Table, file: File) -> list[bool]:
    for role, name in (
        ("input", "input_tokens"),
        ("cache_read", "cache_read_input_tokens"),
        ("cache_write", "cache_creation_input_tokens"),
        ("output", "output_tokens"),
    ):
        table.derive(role, f"message.usage.{name}", table.first(f"message.usage.{name}"))
    table.offer("model", "message.model")
    table.offer("request", "message.id", "requestId")
    if not table.has("conversation") and any(map(table.holds, _CLAUDE_CODE_FIELDS)):
        table.derive("conversation", "file", [file.name] * table.rows)
    threads = []
    for session, agent, aside, own, parent, subtype in zip(
        table.texts("conversation"),
        words(table, "agentId", "parent_tool_use_id"),
        map(is_true, table.first("isSidechain")),
        words(table, "uuid"),
        words(table, "parentUuid"),
        words(table, "subtype"),
        strict=True,
    ):
        if aside and not agent:
            # Older releases name no sub-agent, but each has its own chain of rows.
            is_first = own and not parent and table.holds("parentUuid")
            agent = file.state[own] = (
                own if is_first else file.state.get(parent, "sub-agent") if parent else "sub-agent"
            )
        # Compaction replaces the history, so what follows is a new conversation to a cache.
        compactions = file.state[session, agent] = file.state.get((session, agent), 0) + (
            subtype == "compact_boundary"
        )
        threads.append(f"{agent} {compactions}" if compactions else agent)
    table.derive("agent", "agentId", threads)
    return has_prompt(table)


def _codex(table: Table, file: File) -> list[bool]:
    names = ("input_tokens", "cached_input_tokens", "output_tokens")
    last, total = (
        zip(*(table.first(f"payload.info.{usage}.{name}") for name in names), strict=True)
        for usage in ("last_token_usage", "total_token_usage")
    )
    state = file.state
    rows: list[tuple[Any, ...]] = []
    for kind, name, origin, model, counts, totals in zip(
        words(table, "type"),
        words(table, "payload.id"),
        words(table, "payload.forked_from_id"),
        table.first("payload.model"),
        last,
        total,
        strict=True,
    ):
        # A fork's file repeats its ancestors' session_meta after its own.
        if kind == "session_meta" and name and "session" not in state:
            state["session"] = name
            state["family"] = file.links[name] = file.links.get(origin, origin) or name
        if kind == "turn_context" and name_in(model):
            state["model"] = model
        state["compactions"] = state.get("compactions", 0) + (kind == "compacted")
        request = None
        if name_in(totals[0]):
            # An event is sent again with each change of rate limits, and copied into forks. Its totals name it.
            so_far = [whole_number(count) or 0 for count in totals]
            request = f"{state.get('family', file.name)} {so_far}"
            if not name_in(counts[0]):
                counts = tuple(
                    max(now - before, 0)
                    for now, before in zip(so_far, state.get("so far", (0, 0, 0)), strict=True)
                )
            state["so far"] = so_far
        session = state.get("session", file.name)
        rows.append((*counts, request, session, state["compactions"] or None, state.get("model")))
    table.derive_rows(_CODEX_ROLES, rows)
    return has_prompt(table)


def _gemini_cli(table: Table, file: File) -> list[bool]:
    """Each reply states its request's tokens. `input` holds the cached ones, and `output` lacks the thoughts."""
    table.derive("input", "tokens.input", table.first("tokens.input"))
    table.derive("cache_read", "tokens.cached_tokens", table.first("tokens.cached"))
    table.offer_sum("output", "tokens.output", "tokens.thoughts")
    table.offer("request", "id")
    return _in_one_session(table, file)


def _kimi(table: Table, file: File) -> list[bool]:
    def counts(*keys: str) -> list[Any]:
        return table.summed(*(f"{usage}.{key}" for usage in _KIMI_USAGE for key in keys))

    table.derive(
        "input", "inputOther+inputCacheRead", counts("inputOther", "inputCacheRead", "inputCacheCreation")
    )
    table.derive("cache_read", "inputCacheRead", counts("inputCacheRead"))
    table.derive("output", "output", counts("output"))
    # Other rows repeat a step's usage, or add up a session's.
    kinds = zip(words(table, "message.type", "type"), words(table, "usageScope"), strict=True)
    calls = [kind in ("usage.record", "statusupdate") and scope in ("", "turn") for kind, scope in kinds]
    return [call and counted for call, counted in zip(calls, _in_one_session(table, file), strict=True)]


def _in_one_session(table: Table, file: File) -> list[bool]:
    """For a file that is one conversation unless its rows name several, and whose text is not the prompt."""
    table.derive("conversation", "file", [name or file.name for name in table.texts("conversation")])
    for role in ("messages", "prompt"):
        table.derive(role, "", [None] * table.rows)
    return has_prompt(table)


CLAUDE_CODE = Export(
    "Claude Code",
    lambda table: (
        table.holds("message.usage.input_tokens")
        or (
            (table.holds("type") and any(map(table.holds, _CLAUDE_CODE_FIELDS)) and not table.has("input"))
            and not table.holds("usageMetadata")
        )
    ),
    _claude_code,
    opens_objects=False,
)
CODEX = Export(
    "Codex",
    lambda table: (
        table.holds("payload.info.last_token_usage.input_tokens")
        or (table.holds("payload") and not _CODEX_ROWS.isdisjoint(words(table, "type")))
    ),
    _codex,
    opens_objects=False,
)
GEMINI_CLI = Export(
    "Gemini CLI",
    lambda table: table.holds("projectHash") or (table.holds("tokens") and "gemini" in words(table, "type")),
    _gemini_cli,
    opens_objects=False,
)
KIMI = Export(
    "Kimi",
    lambda table: (
        any(table.holds(f"{usage}.inputOther") for usage in _KIMI_USAGE)
        or (table.holds("protocol_version") and "metadata" in words(table, "type"))
    ),
    _kimi,
    opens_objects=False,
)
