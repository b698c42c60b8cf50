"""Files that look like a request log but cannot give an answer: what each is, and what to export instead."""

import re
from itertools import chain

from cachecliff.traces.files.cells import decoded
from cachecliff.traces.files.table import NotALogError, Table

_INSTEAD = (
    "Export one row for each request instead, with its messages, its token ids or its block ids, or with its "
    "prompt length and conversation id."
)
_EVENTS = (
    "is a stream of KV cache events. It reports the blocks that were stored or removed and omits those that "
    "were reused, so it cannot show a hit rate."
)
_METRICS = (
    "holds Prometheus or OpenTelemetry metrics. They are totals, which do not show what requests share."
)
_BENCHMARK = "is a benchmark's result, which has timings (for `cachecliff calibrate`) but no prompts."
_BATCH = "is a batch's results, which hold no prompts. The batch's input file does."
_USAGE = "is a usage report, in which a row adds up many requests."
_IN_ANY_FILE = {
    rb'"(BlockStored|BlockRemoved|AllBlocksCleared)"|"stored": ?\{\s*"parent_hash"': _EVENTS,
    rb'"resultType": ?"(matrix|vector)"|"resource_?[mM]etrics":': _METRICS,
}
_IN_PLAIN_TEXT = {
    rb"(?m)\A\s*# (HELP|TYPE) \w|\A\s*(vllm|sglang|lmcache):\w+[{ ]": _METRICS,
    rb"\A.{0,200}Block(Stored|Removed)\(": _EVENTS,
}
# The fields that give each away.
_TABLES = {
    ("parent_block_hash",): _EVENTS,
    ("input_lens", "ttfts"): _BENCHMARK,
    ("custom_id", "result.type"): _BATCH,
    ("custom_id", "response.status_code"): _BATCH,
    ("num_model_requests",): _USAGE,
    ("api_requests", "spend"): _USAGE,
}


def refuse_other_text(start: bytes, name: str, *, is_json: bool) -> None:
    """By a file's first bytes. Inside a JSON string a quote is escaped, so no prompt can look like these."""
    for pattern, what in (_IN_ANY_FILE if is_json else _IN_PLAIN_TEXT).items():
        if re.search(pattern, start[:8192]):
            raise NotALogError(f"{name}: {what} {_INSTEAD}")


def refuse_other_table(table: Table) -> None:
    for fields, what in _TABLES.items():
        if all(map(table.holds, fields)) and not table.has("messages"):
            raise NotALogError(f"{table.place(0)}: {what} {_INSTEAD}")
    column = table.column("hashes")
    first = decoded(column[0]) if isinstance(column, list) else None
    flattened = any(name.lower().startswith("hash_ids.") for name in chain(*table.names.values()))
    if flattened or (isinstance(first, dict) and first):
        raise NotALogError(
            f"{table.place(0)}: the ids are in groups, and name chunks of varying length, such as passages, not "
            "blocks of one size. Without each chunk's length and place they cannot show how many tokens repeat. "
            "Export each request's token ids or text instead."
        )
