"""The programs whose logs are known. Each only says which rows are requests and where their fields are."""

from cachecliff.traces.exports.agents import CLAUDE_CODE, CODEX
from cachecliff.traces.exports.gateways import AIBRIX, AIPERF, LANGFUSE, LITELLM
from cachecliff.traces.exports.spans import OPENTELEMETRY

EXPORTS = (CLAUDE_CODE, CODEX, OPENTELEMETRY, LITELLM, LANGFUSE, AIPERF, AIBRIX)
