"""The programs whose logs are known. Each only says which rows are requests and where their fields are."""

from cachecliff.traces.exports.export import Export


def known_exports() -> tuple[Export, ...]:
    """In the order to try them. A log of block ids needs none, and starts sooner without them."""
    from cachecliff.traces.exports.agents import CLAUDE_CODE, CODEX
    from cachecliff.traces.exports.gateways import AIBRIX, AIPERF, LANGFUSE, LITELLM
    from cachecliff.traces.exports.spans import OPENTELEMETRY

    return CLAUDE_CODE, CODEX, OPENTELEMETRY, LITELLM, LANGFUSE, AIPERF, AIBRIX
