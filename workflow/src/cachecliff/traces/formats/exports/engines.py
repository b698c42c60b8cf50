"""What vLLM, SGLang and Dynamo log of their own requests."""

from datetime import timedelta

from cachecliff.traces.files.cells import as_object, decoded, name_in, whole_number
from cachecliff.traces.files.console import SGLANG_RECIPE, VLLM_RECIPE
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.exports.export import Export, File, words
from cachecliff.traces.times import parse_date, parse_number

_SGLANG_EVENTS = ("request.received", "request.finished")
_SGLANG_ROLES = {"time": "timestamp", "tokens": "obj.input_ids", "prompt": "obj.text"}
_SGLANG_ROLES |= {"input": "prompt_tokens", "output": "completion_tokens", "cache_read": "cached_tokens"}
_SGLANG_ROLES |= {"replies": "out", "status": "status_code"}
# SGLang's default level keeps this many characters of a prompt, and three dots.
_SGLANG_CUT_TEXT = 2048 + 3


def _sglang(table: Table, file: File) -> list[bool]:
    """A request is logged when it is received and again when it finishes. Its id joins the two."""
    received = file.state.setdefault("received", set())
    columns = [
        table.first(path) for path in ("timestamp", "obj.input_ids", "obj.text", "obj.sampling_params", "out")
    ]
    rows, keep = [], []
    for event, name, (time, ids, text, params, out) in zip(
        words(table, "event"), map(decoded, table.first("rid")), zip(*columns, strict=True), strict=True
    ):
        ids, params, out = decoded(ids), as_object(params), decoded(out)
        ids = ids if isinstance(ids, list) and "..." not in ids[len(ids) // 2 :][:1] else []
        text = text if isinstance(text, str) and len(text) != _SGLANG_CUT_TEXT else None
        replies = [
            as_object(as_object(each).get("meta_info")) for each in (out if isinstance(out, list) else [out])
        ]
        first = replies[0] if replies else {}
        # A batch, or n replies, is received as one row and finishes as one row for each part. The first of n is
        # only sent to fill the cache.
        is_single = not isinstance(name, list) and not (ids and isinstance(ids[0], list))
        is_primer = params.get("max_new_tokens") == 0 and params.get("n", 1) != 1
        keep.append(is_single and not is_primer and not name_in(name).startswith("HEALTH_CHECK"))
        if event == "request.received" and keep[-1] and ids:
            received.add(name_in(name))
        elif event != "request.finished":
            keep[-1] = False
        elif name_in(name) in received:
            received.remove(name_in(name))
        elif (moment := parse_date(str(time), False)) and 0 < (
            took := parse_number(first.get("e2e_latency")) or 0
        ) < 1e6:
            time = (moment - timedelta(seconds=took)).isoformat()
        counts = [whole_number(each.get("completion_tokens")) for each in replies]
        output = None if None in counts or not counts else sum(filter(None, counts))
        # It also gives up on requests that it has begun to answer.
        status = None if output else as_object(first.get("finish_reason")).get("status_code")
        lengths = first.get("prompt_tokens"), output, first.get("cached_tokens")
        rows.append((time, ids, text, *lengths, len(replies), status))
    table.derive_rows(_SGLANG_ROLES, rows)
    table.offer("request", "rid")
    table.offer("max_tokens", "obj.sampling_params.max_new_tokens")
    table.offer("adapter", "obj.lora_path")
    table.offer("salt", "obj.extra_key", "obj.cache_salt")
    table.offer("conversation", "obj.session_id", "obj.session_params.id", "obj.conversation_id")
    return keep


def _dynamo(table: Table, file: File) -> list[bool]:
    """A file sink wraps each record in `event`, under its own time of writing."""

    def paths(*names: str) -> list[str]:
        return [f"{wrapper}{name}" for name in names for wrapper in ("event.", "")]

    for role, names in {
        "time": ("request.request_received_ms", "event_time_unix_ms"),
        "hashes": ("request.replay.input_sequence_hashes",),
        "block_size": ("request.replay.trace_block_size",),
        "input": ("request.replay.input_length", "request.input_tokens"),
        "output": ("request.output_tokens",),
        "cache_read": ("request.cached_tokens",),
        "model": ("request.model",),
        "request": ("request.request_id",),
        "conversation": (
            "agent_context.trajectory_id",
            "agent_context.program_id",
            "agent_context.session_id",
        ),
    }.items():
        table.offer(role, *paths(*names))
    shown = table.cells("hashes" if table.has("hashes") else "input")
    return [
        kind == "request_end" and bool(cell)
        for kind, cell in zip(words(table, *paths("event_type")), shown, strict=True)
    ]


VLLM = Export(
    "vLLM",
    lambda table: table.holds("vllm_request"),
    lambda table, file: [not each for each in table.first("pooling")],
    recipe=VLLM_RECIPE,
)
SGLANG = Export(
    "SGLang",
    lambda table: (
        table.holds("event") and any(each.startswith(_SGLANG_EVENTS) for each in words(table, "event"))
    ),
    _sglang,
    recipe=SGLANG_RECIPE,
)
DYNAMO = Export(
    "Dynamo",
    lambda table: any(each.startswith("dynamo.") for each in words(table, "event.schema", "schema")),
    _dynamo,
    opens_objects=False,
)
