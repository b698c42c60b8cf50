"""From a file's tables: which rows are requests, where their fields are, and which format they make."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.traces.files.cells import as_object, decoded, is_blank
from cachecliff.traces.files.streams import COMPRESSED_SUFFIXES
from cachecliff.traces.files.table import NotALogError, Table
from cachecliff.traces.formats import FORMATS
from cachecliff.traces.formats.dead_ends import refuse_other_table
from cachecliff.traces.formats.exports import EXPORTS
from cachecliff.traces.formats.exports.engines import VLLM
from cachecliff.traces.formats.exports.export import Export, File, has_prompt
from cachecliff.traces.formats.lengths import lengths_alone
from cachecliff.traces.formats.rows import (
    offer_chat_prompts,
    offer_counts,
    offer_input,
    offer_replies,
    offer_threads,
    rejected_rows,
    request_rows,
)
from cachecliff.traces.formats.usage import note_stated_tokens
from cachecliff.traces.options import CONTENT_ROLES, SPLITS
from cachecliff.traces.requests import NO_PROMPT, LogFormat, Reading, Requests
from cachecliff.traces.times import find_clock, unit_in

# Objects that hold a request's own fields or its usage. An outer one comes before those that it may hold.
_USUAL_OBJECTS = (
    *("request", "request_body", "body", "params", "payload", "proxy_server_request"),
    *("inputs", "input_body_json", "kwargs", "parameters"),
    *("model_parameters", "optional_params", "invocation_params", "extra_body", "extra"),
    *("sampling_params", "generation_config", "config", "inference_config"),
    *("usage", "usage_metadata", "response.usage", "response.body.usage", "message.usage"),
    *("meta_info", "tokens", "token_usage"),
)
# The traces of BurstGPT and Vidur.
_TIMED_IN_SECONDS = (("Request tokens", "Response tokens", "Log Type"), ("arrived_at", "num_prefill_tokens"))
_LONGEST_LABEL = 256
_LISTS = (
    *("resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans", "observations"),
    *("payloads", "data", "requests", "records", "rows", "results", "items", "entries", "logs"),
    *("events", "logEvents", "hits.hits"),
)
# A log service keeps the row that it was sent under one of these.
_ENVELOPES = ("message", "log", "_source", "jsonPayload", "textPayload")
MAX_DEPTH = 8


def read_tables(tables: Iterable[Table], name: str, reading: Reading) -> Iterator[tuple[str, Requests]]:
    """The requests of one file's tables, each with its format's name. Those with no prompt show no format."""
    columns = reading.options.columns
    if any(map(columns.get, CONTENT_ROLES)):
        columns = dict.fromkeys(CONTENT_ROLES, "") | dict(columns)
    file = File(reduce(str.removesuffix, COMPRESSED_SUFFIXES, name), reading.links)
    format, export = None, None
    for number, table in enumerate(tables):
        table.renamed = columns
        table = unnested(table, reading.by)
        table.numbers, reading.rows = table.numbers + reading.rows, reading.rows + table.rows
        if not number:
            refuse_other_table(table)
            export = _export_of(table, reading)
        table, promptless = _requests_in(table, export, file, reading)
        if table.rows and format is None:
            format = _format_of(table, export, reading)
            # A WEKA record is a whole conversation, and its times are further in.
            if "time" not in columns and format.name != "weka" and (clock := find_clock(table)):
                columns = table.renamed = {**columns, "time": clock}
            _note_times(table, format, reading)
            if table.has("synthetic") and table.cells("synthetic")[0] in (True, "true", "TRUE", "True"):
                reading.evidence = Evidence.SYNTHETIC
        if table.rows and format:
            if reading.by:
                _refuse_grouping_by_text(table, reading.by)
            if format.name != "weka":
                reading.see(table)
            yield format.name, format.read(table, reading)
        if promptless:
            promptless.renamed = columns
            yield "", Requests.of_table(promptless, reading, np.zeros(promptless.rows, np.int64))


def _export_of(table: Table, reading: Reading) -> Export | None:
    is_plain = table.has("hashes") or table.has("tokens") or table.has("requests", "block_size")
    export = next((each for each in EXPORTS if (each is VLLM or not is_plain) and each.matches(table)), None)
    reading.export = export.name if export else ""
    if export:
        reading.exports.add(export.name)
        reading.usual_time_unit, reading.recipe = export.time_unit, export.recipe
        reading.note(f"Files read as written by {export.name}: {{}}.")
    return export


def _requests_in(
    table: Table, export: Export | None, file: File, reading: Reading
) -> tuple[Table, Table | None]:
    """The requests that show their prompt, and those that were turned away and do not."""
    table.add_column("file", [file.name] * table.rows)
    keep = export.map(table, file) if export else None
    # What stands beside a prompt, such as its model or system text, belongs to the same request.
    named = (table.renamed.get(role, "") for role in (*CONTENT_ROLES, "input"))
    beside = [name.split("+")[0].rpartition(".")[0] for name in named if "." in name]
    for name in (*beside, *(_USUAL_OBJECTS if not export or export.opens_objects else ())):
        table.open_object(name)
    offer_chat_prompts(table)
    if not export or (not table.has("messages") and export.name == "aiperf"):
        offer_input(table, file)
        offer_counts(table)
        offer_threads(table, file)
        keep = request_rows(table, file)
    offer_replies(table, reading)
    note_stated_tokens(table, keep, reading)
    rejected = table.rejected = rejected_rows(table, reading)
    is_gateway = export and export.is_gateway
    if rejected is None:
        if keep is None or (all(keep) and not is_gateway):
            return table, None
        rejected = np.zeros(table.rows, np.int64)
    bare = rejected == NO_PROMPT
    kept = (np.array(True if keep is None else keep) | (rejected > 0)) & ~bare
    skipped = int((~kept & ~bare).sum())
    reading.note("Rows that are no request to a model, and were skipped: {}.", skipped)
    reading.left_out["failed or unrelated row"] += 0 if reading.recipe else skipped
    if is_gateway:
        blank = kept & (rejected == 0) & np.logical_not(has_prompt(table))
        reading.warn(
            "Calls to a model that show neither tokens nor messages, and were left out: {}.", blank.sum()
        )
        reading.left_out["uncounted call"] += int(blank.sum())
        kept &= ~blank
    promptless = table.take(np.flatnonzero(bare).tolist()) if bare.any() else None
    return table.take(np.flatnonzero(kept).tolist()), promptless


def _format_of(table: Table, export: Export | None, reading: Reading) -> LogFormat:
    options = reading.options
    format = FORMATS.get(options.format or "") or next(
        (f for f in FORMATS.values() if f.matches(table)), None
    )
    for role, name in options.columns.items():
        if (
            name
            and role in (*CONTENT_ROLES, "input", "time")
            and not table.has(role)
            and not table.has("requests")
        ):
            raise InputError(f"{table.place(0)}: has no column {name!r} to use as {role}. {table.fields()}")
    if options.format or (export and export.recipe):
        return FORMATS[options.format or "tokens"]
    # A gateway's format must not depend on whether its first rows have text.
    is_gateway = bool(export and export.is_gateway)
    has_text = bool(format and format.name in ("openai", "prompts")) or (is_gateway and table.has("messages"))
    if is_gateway and options.tokenizer and not table.has("prompt"):
        return FORMATS["openai"]
    can_count = table.has("input") and (table.has("conversation") or is_gateway or options.lengths_only)
    if can_count and has_text:
        can_count = not options.tokenizer and not any(map(is_blank, table.cells("input")))
    if can_count and (format is None or has_text):
        reading.has_unread_text |= has_text
        return FORMATS["lengths"]
    if format is None and has_text:
        return FORMATS["openai"]
    if format is None and table.has("input"):
        reading.see(table)
        reading.refuse_unseen()
        raise lengths_alone(
            table.place(0), reading, has_outputs=not any(map(is_blank, table.cells("output")))
        )
    if format is None:
        raise NotALogError(
            f"{table.place(0)}: the log is in no known format. {table.fields()} Say which holds the block ids, "
            "token ids, messages or plain text, with --column hashes=NAME, tokens=NAME, messages=NAME or "
            "prompt=NAME. If it has only prompt lengths, give --column input=NAME and --column conversation=NAME."
        )
    return format


def _refuse_grouping_by_text(table: Table, by: str) -> None:
    """A group's name goes into the answer, where no prompt may."""
    name, cells = table.name_of(by), table.cells(by)
    # In WildChat `conversation` holds the text, and its reader names the groups by their rows.
    if not name or name == table.name_of("conversation"):
        return
    is_prompt = any(
        name == table.name_of(role)
        or (any(cells) and role not in ("hashes", "tokens") and cells == table.cells(role))
        for role in (*CONTENT_ROLES, "system", "tools")
    )
    if is_prompt or any(as_object(cell) or len(str(cell)) > _LONGEST_LABEL for cell in cells):
        raise InputError(
            f"--by {by}: this field is a part of the prompt, or may hold one. Group by a label, such as model or "
            "a user. NAME.KEY reaches a label inside an object."
        )


def _note_times(table: Table, format: LogFormat, reading: Reading) -> None:
    if not (name := table.name_of("time")):
        return
    reading.note(f"Times come from the column {name}.", name != "timestamp")
    # One unit holds for the whole log, so one file's column name must not set it for another's.
    unit = unit_in(name)
    if reading.named_time_unit not in (None, unit):
        here, earlier = (named or "an unnamed unit" for named in (unit, reading.named_time_unit))
        raise InputError(
            f"{table.place(0)}: times are in {here} here, and earlier in {earlier}. "
            "Use one unit and one column name in every file."
        )
    reading.named_time_unit = unit
    if any(all(map(table.holds, fields)) for fields in _TIMED_IN_SECONDS):
        reading.usual_time_unit = "s"
    elif format.name == "mooncake" and (reading.options.format or table.holds("hash_ids")):
        # Any log of block ids reads as Mooncake's, but only one with its field's name has its unit too.
        reading.usual_time_unit = format.time_unit


def unnested(table: Table, by: str | None) -> Table:
    """The innermost rows. They take the time, conversation and model of the record round them if they lack them."""
    for _ in range(MAX_DEPTH):
        name = next((name for name in _LISTS if _lists_requests(table, name)), None)
        if name := name or ("messages" if _is_transcript(table) else None):
            table = _items(table, name, by)
            table.listed_under = name
        elif inner := _unwrapped(table):
            table = inner
        else:
            break
    return table


def _is_transcript(table: Table) -> bool:
    """Gemini CLI keeps a session's messages once each, and every reply states the tokens of its own request."""
    return table.holds("projectHash") and any(isinstance(cell, list) for cell in table.first("messages"))


def _unwrapped(table: Table) -> Table | None:
    held = [name for name in _ENVELOPES if table.holds(name)]
    if (
        not held
        or any(map(table.has, (*CONTENT_ROLES, "input")))
        or any(each.matches(table) for each in EXPORTS)
    ):
        return None
    records, rows, place = [], [], table.place
    for row, cell in enumerate(table.first(*held)):
        if isinstance(cell, dict) and "role" in cell:
            continue  # A chat's message.
        if isinstance(record := decoded(cell), dict):
            records.append(record)
            rows.append(row)
        elif isinstance(record, str) and record.startswith('{"'):
            raise InputError(
                f"{place(row)}: the record in its {held[0]} is cut off or damaged, as when a log service "
                "splits a long line. Join its pieces, or export the log that the program itself wrote."
            )
    return _hand_down(table, table.inner(records, lambda at: place(rows[at])), rows, "time") if rows else None


def _lists_requests(table: Table, name: str) -> bool:
    # A span lists its own logs and events.
    if not table.holds(name) or (
        name in ("logs", "events") and (table.holds("spanId") or table.holds("attributes"))
    ):
        return False
    # A WEKA record is a whole conversation, which its format takes apart. An agent's events have a type.
    is_own = table.has("hash_id_scope") or table.has("requests", "block_size") or table.has("type", "uuid")
    if is_own or any(map(table.has, CONTENT_ROLES)) or table.has("input", "conversation"):
        return False
    lists = [cell for cell in map(decoded, table.cells(name)) if isinstance(cell, list) and cell]
    return bool(lists) and all(isinstance(cell[0], dict) for cell in lists)


def _items(table: Table, name: str, by: str | None) -> Table:
    records: list[Any] = []
    rows: list[int] = []
    items: list[int] = []
    for row, cell in enumerate(map(decoded, table.cells(name))):
        if cell and not isinstance(cell, list):
            raise InputError(f"{table.place(row)}: {name} must be a list, as in the other rows. Fix the row.")
        records += cell or []
        rows += [row] * len(cell or [])
        items += range(1, len(cell or []) + 1)
    place = table.place  # Places outlive their tables, and must not keep them in memory.
    inner = table.inner(records, lambda at: f"{place(rows[at])}, item {items[at]}")
    if table.has("time") and not inner.has("time") and not find_clock(inner):
        _hand_down(table, inner, rows, "time")
    return _hand_down(table, inner, rows, "conversation", *SPLITS, "synthetic", *([by] if by else []))


def _hand_down(outer: Table, inner: Table, rows: list[int], *roles: str) -> Table:
    """For each of the roles that it lacks, an inner row takes the cell of the row that it stood in."""
    for role in roles:
        if (name := outer.name_of(role)) and not inner.has(role):
            inner.add_column(name, list(map(outer.cells(role).__getitem__, rows)))
    return inner
