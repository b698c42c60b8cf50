"""The programs whose logs are known. Each only says which rows are requests and where their fields are."""

from cachecliff.traces.formats.exports.agents import CLAUDE_CODE, CODEX, GEMINI_CLI, KIMI
from cachecliff.traces.formats.exports.engines import DYNAMO, SGLANG, VLLM
from cachecliff.traces.formats.exports.gateways import AIBRIX, AIPERF, LANGFUSE, LITELLM
from cachecliff.traces.formats.exports.spans import OPENTELEMETRY

# In the order to try them.
EXPORTS = (
    VLLM,
    SGLANG,
    DYNAMO,
    CLAUDE_CODE,
    CODEX,
    GEMINI_CLI,
    KIMI,
    OPENTELEMETRY,
    LITELLM,
    LANGFUSE,
    AIPERF,
    AIBRIX,
)
