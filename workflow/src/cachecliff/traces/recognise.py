"""From a file's first rows: where its requests and their fields are, and which format they make."""

import re
from collections.abc import Iterable, Iterator

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.traces.clock import find_clock
from cachecliff.traces.formats import FORMATS
from cachecliff.traces.formats.lengths import lengths_alone
from cachecliff.traces.requests import Format, Reading
from cachecliff.traces.table import Table, numbered

_WRAPPERS = ("data", "requests", "records", "rows", "results", "items", "entries", "logs")
_USUAL_OBJECTS = ("request", "usage")
_PROMPT_ROLES = ("messages", "prompt", "tokens", "hashes", "input")


def recognised(tables: Iterable[Table], reading: Reading) -> Iterator[tuple[Format, Table]]:
    """One file's tables, ready for their format to read."""
    columns = reading.options.columns
    # What stands beside a prompt, such as its model or system text, belongs to the same request.
    beside = [columns[role].rpartition(".")[0] for role in _PROMPT_ROLES if "." in columns.get(role, "")]
    format = None
    for table in tables:
        table = table if format else _unwrapped(table)
        table.renamed = columns
        for name in (*beside, *_USUAL_OBJECTS):
            table.open_object(name)
        if format is None:
            format = _format_of(table, reading)
            # A WEKA record is a whole conversation, and its times are further in.
            if "time" not in columns and format.name != "weka" and (clock := find_clock(table)):
                columns = table.renamed = {**columns, "time": clock}
            _note_times(table, reading)
            if table.has("synthetic") and table.cells("synthetic")[0] in (True, "true"):
                reading.evidence = Evidence.SYNTHETIC
        yield format, table


def _unwrapped(table: Table) -> Table:
    """An export may be one object that holds the list of all requests."""
    if table.rows > 1 or table.has("hash_id_scope") or any(each.matches(table) for each in FORMATS.values()):
        return table
    for rows in (table.cells(name)[0] for name in _WRAPPERS):
        if isinstance(rows, list) and rows:
            return Table.of_records(rows, numbered(f"{table.place(0)}, item", range(1, len(rows) + 1)))
    return table


def _format_of(table: Table, reading: Reading) -> Format:
    # A key or a header cell could be prose, so only those that look like names are shown.
    names = [names[0] for names in table.names.values() if re.fullmatch(r"[\w.-]{1,40}", names[0])]
    fields = f"Its fields are: {', '.join(names[:30]) or 'none'}."
    options = reading.options
    format = FORMATS.get(options.format or "") or next(
        (f for f in FORMATS.values() if f.matches(table)), None
    )
    for role, name in options.columns.items():
        if name and not table.has(role) and not table.has("requests"):
            raise InputError(f"{table.place(0)}: has no column {name!r} to use as {role}. {fields}")
    if format is None and table.has("input"):
        if options.lengths_only:
            return FORMATS["lengths"]
        raise lengths_alone(table.place(0))
    if format is None:
        raise InputError(
            f"{table.place(0)}: the log is in no known format. {fields} Say which holds the block ids, "
            "token ids or messages, with --column hashes=NAME, tokens=NAME or messages=NAME. If it has only "
            "prompt lengths, give --column input=NAME and --column conversation=NAME."
        )
    return format


def _note_times(table: Table, reading: Reading) -> None:
    if not (name := table.name_of("time")):
        return
    reading.note(f"Times come from the column {name}.", name != "timestamp")
    # One unit holds for the whole log, so one file's column name must not set it for another's.
    unit = "".join(re.findall(r"[^a-z](s|ms|us|ns)\W*$", name.lower()))
    if reading.named_time_unit not in (None, unit):
        here, earlier = (named or "an unnamed unit" for named in (unit, reading.named_time_unit))
        raise InputError(
            f"{table.place(0)}: times are in {here} here, and earlier in {earlier}. "
            "Use one unit and one column name in every file."
        )
    reading.named_time_unit = unit
