"""The exports of LiteLLM and Langfuse, and the workloads of aiperf and AIBrix."""

from typing import Any

from cachecliff.traces.files.cells import as_object, decoded, is_true
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.exports.export import Export, File, words

_LITELLM_USAGE = (
    "metadata.usage_object",
    "hidden_params.usage_object",
    "metadata.additional_usage_values",
    "response.usage",
)
_TEXT_CALLS = ("completion", "messages", "responses", "generate_content", "pass_through", "passthrough")
_LANGFUSE_READS = (
    "cache_read_input_tokens",
    "input_cached_tokens",
    "input_cache_read",
    "cached_tokens",
    "cache_read",
)
_LANGFUSE_WRITES = (
    "cache_creation_input_tokens",
    "input_cache_creation",
    "input_cache_write",
    "cache_write_tokens",
)
_LANGFUSE_REASONING = ("usageDetails.output_reasoning_tokens", "usageDetails.output_reasoning")
_LANGFUSE_TIMED_WRITES = ("usageDetails.input_cache_creation_5m", "usageDetails.input_cache_creation_1h")


def _offer_messages(table: Table, *paths: str) -> None:
    """The first that holds messages or a text. An export writes {} where it stored none."""
    if held := list(filter(table.holds, paths)):
        rows = zip(*(map(decoded, table.first(path)) for path in held), strict=True)
        found = [next((cell for cell in row if cell and isinstance(cell, list | str)), None) for row in rows]
        if any(found):
            table.derive("messages", held[0], found)
            return
    table.derive("messages", "", [None] * table.rows)


def _litellm(table: Table, file: File) -> list[bool]:
    """The standard logging payload, or rows of the spend log."""
    _offer_messages(table, "proxy_server_request.messages", "proxy_server_request.input", "messages")
    for role, names in (
        ("cache_read", ("cache_read_input_tokens", "prompt_tokens_details.cached_tokens")),
        ("cache_write", ("cache_creation_input_tokens",)),
    ):
        table.offer(role, *names, *(f"{usage}.{name}" for usage in _LITELLM_USAGE for name in names))
    table.offer("time", "startTime")
    table.offer("request", "request_id", "id")
    table.offer(
        "conversation",
        "session_id",
        "litellm_session_id",
        "metadata.session_id",
        "conversation_id",
        "trace_id",
    )
    return [
        # A hit in LiteLLM's own cache of replies never reached a model.
        status != "failure" and not is_true(hit) and (not call or any(kind in call for kind in _TEXT_CALLS))
        for status, hit, call in zip(
            words(table, "status"), table.first("cache_hit"), words(table, "call_type"), strict=True
        )
    ]


def _langfuse(table: Table, file: File) -> list[bool]:
    """Observations, from the API, the UI or blob storage. Only a generation is a call to a model."""
    _offer_messages(table, "input.messages", "input.contents", "input.input", "input.prompt", "input")
    table.offer(
        "system",
        "input.system",
        "input.instructions",
        "input.system_instruction",
        "input.config.system_instruction",
    )
    table.offer(
        "tools", "input.tools", "input.functions", "input.config.tools", "modelParameters.tools", "tools"
    )
    if not table.has("tools") and table.holds("tool_definitions"):
        table.derive("tools", "tool_definitions", list(map(_listed_tools, table.first("tool_definitions"))))
    table.offer("input", "usageDetails.input", "usageDetails.input_tokens")
    if not table.has("input"):
        table.offer("input", "usageDetails.prompt_tokens", "usage.input", "inputUsage")
    table.offer("output", "usageDetails.output", "usageDetails.output_tokens", "usage.output", "outputUsage")
    if table.name_of("output") == "usageDetails.output":
        table.offer_sum("output", "usageDetails.output", *_LANGFUSE_REASONING)
    table.offer("total", "usageDetails.total")
    table.offer("cache_read", *(f"usageDetails.{name}" for name in _LANGFUSE_READS))
    table.offer("cache_write", *(f"usageDetails.{name}" for name in _LANGFUSE_WRITES))
    if not table.has("cache_write"):
        table.offer_sum("cache_write", *_LANGFUSE_TIMED_WRITES)
    table.offer("model", "model", "provided_model_name")
    table.offer("time", "startTime")
    table.offer("request", "id")
    # The rows of a file of traces or scores have no type, and no usage.
    kinds = words(table, "type") if table.holds("type") else ["generation" * table.has("input")] * table.rows
    return [kind == "generation" for kind in kinds]


def _listed_tools(definitions: Any) -> list[Any]:
    return [{"name": name} | as_object(tool) for name, tool in as_object(definitions).items()]


def _is_langfuse(table: Table) -> bool:
    if table.holds("usageDetails") or table.holds("usageDetails.input") or table.holds("bookmarked"):
        return True
    return table.holds("traceId") and "generation" in words(table, "type")


def _aiperf(table: Table, file: File) -> list[bool]:
    if not table.has("output") and (name := table.name_of("max_tokens")):
        limits = zip(table.cells("max_tokens"), table.first("n"), strict=True)
        table.derive(
            "output", name, [each * n if type(each) is type(n) is int else each for each, n in limits]
        )
    return [True] * table.rows


LITELLM = Export(
    "LiteLLM",
    lambda table: (
        table.holds("startTime")
        and any(
            map(
                table.holds,
                ("call_type", "model_group", "proxy_server_request", "response_cost", "hidden_params"),
            )
        )
    ),
    _litellm,
    is_gateway=True,
)
LANGFUSE = Export("Langfuse", _is_langfuse, _langfuse, is_gateway=True)
AIPERF = Export("aiperf", lambda table: table.listed_under == "payloads", _aiperf)
AIBRIX = Export(
    "AIBrix",
    lambda table: table.listed_under == "requests" and table.holds("prompt") and table.holds("Prompt Length"),
    lambda table, file: [True] * table.rows,
    time_unit="ms",
)
