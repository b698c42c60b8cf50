"""A CSV of measured times: single requests, and closed loops of several clients."""

import re
from pathlib import Path
from typing import cast, get_args

from cachecliff.calibration.loads import REQUESTS_PER_CLIENT, LoadRun, drawn_lengths
from cachecliff.calibration.measurements import Described, Measurements
from cachecliff.calibration.points import Route, request_point
from cachecliff.documents import Row, read_table
from cachecliff.errors import InputError, unknown_name
from cachecliff.serving.server import MAX_TOKENS
from cachecliff.simulator import Deployment, generated

MAX_ROWS = 20_000
_PATHS = tuple(route for route in get_args(Route) if route != "decode")
# Passing over a column like these would fit the times as something that they are not.
_MEANINGFUL_COLUMN = re.compile(
    "parallel|^tp_|^dp_|_dp_|^pp$|^pp_|gpus$|gpu_count|concurren|clients|batch|cached|precision|quant|^qps$|rps$|"
    "request_rate"
)
_ONE_IS_HARMLESS = ("pp", "pp_size", "attention_dp_size")


def _whole(row: Row, column: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", row.text(column)):
        raise row.error(f"{column} {row.text(column)!r} is ambiguous. Write it with no digit grouping.")
    grouped = row.separator == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", row.text(column))
    value = float(row.text(column).replace(",", "")) if grouped else row.number(column)
    if not 1 <= value <= MAX_TOKENS or value % 1:
        raise row.error(f"{column} is {row.text(column)}. Write a whole number from 1 to {MAX_TOKENS:,}.")
    return int(value)


def _seconds(row: Row, column: str) -> float:
    if (milliseconds := row.number(column)) <= 0:
        raise row.error(f"{column} is {milliseconds:g}. Write the measured time, above zero.")
    return milliseconds / 1e3


def _check_columns(path: Path, rows: list[Row]) -> None:
    for column in filter(_MEANINGFUL_COLUMN.search, {column: None for row in rows for column in row.cells}):
        cells = {row.cells.get(column, "") for row in rows}
        if column != "concurrency" and not (column in _ONE_IS_HARMLESS and cells <= {"", "1", "1.0"}):
            raise InputError(
                f"{path}: the column {column} is not read, and may matter. Rename it to tp, dp, dtype, path or "
                "concurrency if it is one of those. Otherwise keep only the rows that it does not affect, and "
                "remove it."
            )


def _closed_loop(row: Row, deployment: Deployment, place: str, clients: int) -> LoadRun:
    if missing := [column for column in ("output_tokens", "tpot_ms") if not row.cells.get(column)]:
        raise row.error(f"a run of {clients:,} clients also needs {' and '.join(missing)}.")
    requests = _whole(row, "requests") if row.cells.get("requests") else REQUESTS_PER_CLIENT * clients
    share = row.number("shortest_share") if row.cells.get("shortest_share") else 1.0
    if not 0 < share <= 1:
        raise row.error(f"shortest_share is {share:g}. Write a share of the lengths, such as 0.8.")
    longest = _whole(row, "input_tokens"), _whole(row, "output_tokens")
    times = _seconds(row, "ttft_ms"), _seconds(row, "tpot_ms")
    try:
        prompts, outputs = drawn_lengths(longest, requests, share)
        return LoadRun(
            deployment, generated(prompts, outputs, None, clients, max_tokens="exact"), place, *times
        )
    except InputError as error:
        raise row.error(str(error)) from None


def read_times(path: Path, servers: Described) -> Measurements:
    """A row with a `concurrency` above 1 is a closed loop, whose times are means."""
    rows = read_table(path, (*servers.unnamed, "input_tokens", "ttft_ms"))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path}: {len(rows):,} points, and the limit is {MAX_ROWS:,}. Average the repeats.")
    _check_columns(path, rows)
    table = Measurements()
    for row in rows:
        tokens, ttft_s = _whole(row, "input_tokens"), _seconds(row, "ttft_ms")
        counts = {
            column: _whole(row, column) for column in ("tp", "dp", "concurrency") if column in row.cells
        }
        names = {column: row.text(column) for column in ("model", "gpu") if column in row.cells}
        types = {column: row.cells[column] for column in ("dtype", "kv_dtype") if row.cells.get(column)}
        if "sglang" in row.cells.get("engine", "").lower():
            types["engine"] = "sglang"
        route, clients = (row.cells.get("path") or "recompute").lower(), counts.pop("concurrency", 1)
        try:
            if route not in _PATHS:
                raise unknown_name("path", route, _PATHS)
            server = servers.named(path.parent, **names, **counts, **types)
            server.kv_room_bytes(tokens)
        except InputError as error:
            raise row.error(str(error)) from None
        place, engine = f"{path.name}, line {row.line}", " ".join(row.cells.get("engine", "").split())
        if clients == 1:
            table.points.append(request_point(server, engine, place, cast(Route, route), tokens, ttft_s))
        elif route == "recompute":
            table.loads.append(_closed_loop(row, servers.deployed(server), place, clients))
        else:
            raise row.error("a cpu_load row is one request alone. Give it a concurrency of 1.")
    return table
