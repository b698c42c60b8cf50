"""The requests in what vLLM and SGLang print, among all their other lines."""

import ast
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.decoding import JSON, is_cut_off, not_json
from cachecliff.errors import InputError
from cachecliff.traces.files.cells import as_object, decoded
from cachecliff.traces.files.json_tables import record_tables
from cachecliff.traces.files.streams import Stream
from cachecliff.traces.files.table import Column, IdLists, NotALogError, Table, numbered

VLLM_RECIPE = (
    "Start vLLM with --enable-log-requests --enable-log-outputs --log-level DEBUG and no --max-log-len."
)
SGLANG_RECIPE = "Start SGLang with --log-requests --log-requests-level 3 --log-requests-format json."
_VLLM_SIGN = re.compile(
    rb"(?m)^.{0,200}((INFO|DEBUG|WARNING)\S* \S*\d\d-\d\d \d\d:\d\d:\d\d\S* \S*\w+\.py:\d+\]|Avg prompt throughput"
    rb'|"name": ?"vllm[."])'
)
_SGLANG_SIGN = re.compile(
    rb'(?m)^.{0,200}(\] (server_args=|(Prefill|Decode) batch|\{\\?"timestamp)|(Receive|Finish): obj=\w+ReqInput\()'
)
# Docker's log driver and vLLM's own JSON formatter each wrap a line in an object.
_WRAPPED = re.compile(rb'\s*\{"(log|asctime)":')
# A line's prefix is shorter than this, and what comes later may be a prompt that quotes a log.
_PREFIX = 400
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_VLLM_LINE = re.compile(
    r"(?:Received request|Request|(?P<reply>Generated response)) (?P<id>\S+?)"
    r"(?: \(streaming (?P<stream>\w+)\))?(?: details)?: (?=prompt|params|output)"
)
_VLLM_TEXT = re.compile(rf"(?:prompt|output): ({_STRING}|None)")
_FULL_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?(Z|[-+]\d\d:?\d\d)?")
_YEARLESS_TIME = re.compile(r"(0[1-9]|1[0-2])-(\d\d) (\d\d):(\d\d):(\d\d(?:[.,]\d+)?)")
_SGLANG_LINE = re.compile(r'\{"timestamp"|(Receive|Finish): obj=GenerateReqInput\(')
# Requests wait for their replies until this many tokens have come after them, which is more than a server holds.
_HELD_TOKENS, _TABLE_TOKENS = 1 << 25, 1 << 20
_DAY_S = 86_400
_CUT_LINE = "is cut off or damaged, as when a log service shortens long lines. Fix or remove it."


def console_tables(stream: Stream, links: dict[Any, Any], *, is_json: bool) -> Iterator[Table] | None:
    """None for a file that no engine printed. `links` keeps the calendar from one file to the next."""
    if is_json and not _WRAPPED.match(stream.head):
        return None
    if _SGLANG_SIGN.search(stream.head):
        return _not_empty(record_tables(_sglang_records(stream)), stream.name, SGLANG_RECIPE)
    if _VLLM_SIGN.search(stream.head):
        return _not_empty(_vllm_tables(stream, links), stream.name, VLLM_RECIPE)
    return None


def _not_empty(tables: Iterator[Table], name: str, recipe: str) -> Iterator[Table]:
    if (first := next(tables, None)) is None:
        raise NotALogError(f"{name}: is a server's console log, but it shows no prompts. {recipe}")
    yield first
    yield from tables


def _lines(stream: Stream) -> Iterator[tuple[int, str]]:
    is_wrapped, start = _WRAPPED.match(stream.head), ""
    for number, line in enumerate(stream.lines(), 1):
        if is_wrapped and (wrapper := as_object(line)):
            text = str(wrapper.get("log", f"{wrapper.get('message')}\n"))
            # Docker cuts a long line into pieces, of which only the last has the line end.
            start = (start or f"{wrapper.get('time', wrapper.get('asctime'))} ") + text
            if text.endswith("\n"):
                yield number, start
                start = ""
        else:
            yield number, line


@dataclass(eq=False)
class _VllmRequest:
    name: str
    line: int
    time: str | float | None
    tokens: NDArray[np.uint32] | None = None
    text: str | None = None
    params: str = ""
    output_tokens: int | None = None
    is_finished: bool = False

    @property
    def size(self) -> int:
        return 100 + (len(self.text or "") // 4 if self.tokens is None else len(self.tokens))


def _vllm_tables(stream: Stream, links: dict[Any, Any]) -> Iterator[Table]:
    """A request's prompt, its parameters and each piece of its reply are lines of their own, under one id."""
    waiting: deque[_VllmRequest] = deque()
    by_id: dict[str, _VllmRequest] = {}
    held, cut_at = 0, Counter[int]()
    for number, line in _lines(stream):
        if not (head := _VLLM_LINE.search(line, 0, _PREFIX)):
            continue
        if not line.endswith(("\n", "\r")) and not line.endswith(".") and "finish_reason" not in line[-50:]:
            stream.cut_row = f"line {number}"
            break
        text = _VLLM_TEXT.match(line, head.end())
        if not text and line.startswith("prompt: ", head.end()):
            raise InputError(f"{stream.name}, line {number}: {_CUT_LINE}")
        rest, name = line[text.end() if text else head.end() :], head["id"]
        tokens = _ids_after(
            "output_token_ids: " if head["reply"] else "prompt_token_ids: ", rest, stream, number
        )
        if head["reply"]:
            # A completion's prompts are numbered, and its replies are not.
            if request := by_id.get(name) or by_id.get(f"{name}-0"):
                if tokens is not None:
                    request.output_tokens = (request.output_tokens or 0) + len(tokens)
                request.is_finished |= head["stream"] != "delta"
            continue
        if text:
            request = by_id[name] = _VllmRequest(name, number, _time(line[: head.start()], links), tokens)
            if text[1] != "None" and (tokens is None or len(text[1]) < 2 * len(tokens)):
                request.text = _unquoted(text[1], f"{stream.name}, line {number}")
            if tokens is not None and len(request.text or "") == len(tokens) >= max(cut_at, default=0):
                # No tokenizer gives as many tokens as characters, time after time, unless both were cut short.
                cut_at[len(tokens)] += 1
                if cut_at[len(tokens)] > 2:
                    raise InputError(
                        f"{stream.name}, line {number}: the prompts are cut short. {VLLM_RECIPE}"
                    )
            waiting.append(request)
            held += request.size
        if name in by_id and "params: " in rest:
            by_id[name].params = rest
        if held > _HELD_TOKENS:
            oldest = _take_oldest(waiting)
            held -= sum(each.size for each in oldest)
            yield _vllm_table(oldest, by_id, stream.name)
    while waiting:
        yield _vllm_table(_take_oldest(waiting), by_id, stream.name)


def _take_oldest(waiting: deque[_VllmRequest]) -> list[_VllmRequest]:
    taken, size = [], 0
    while waiting and size < _TABLE_TOKENS:
        taken.append(waiting.popleft())
        size += taken[-1].size
    return taken


def _vllm_table(requests: list[_VllmRequest], by_id: dict[str, _VllmRequest], file: str) -> Table:
    for request in requests:
        if by_id.get(request.name) is request:
            del by_id[request.name]

    def parameter(pattern: str) -> list[Any]:
        return [match and match[1] for match in (re.search(pattern, each.params) for each in requests)]

    prompts = [np.empty(0, np.uint32) if each.tokens is None else each.tokens for each in requests]
    columns: dict[str, Column] = {
        "vllm_request": [each.name for each in requests],
        "timestamp_s" if isinstance(requests[0].time, float) else "timestamp": [
            each.time for each in requests
        ],
        "prompt_token_ids": IdLists(
            np.concatenate(prompts, dtype=np.uint64), np.array(list(map(len, prompts)))
        ),
        "prompt": [each.text for each in requests],
        "output_tokens": [each.output_tokens if each.is_finished else None for each in requests],
        "num_choices": parameter(r"SamplingParams\(n=(\d+)"),
        "max_tokens": parameter(r"\bmax_tokens=(\d+)"),
        "lora_name": parameter(r"lora_name='([^']*)'"),
        "pooling": parameter(r"params: (PoolingParams)"),
    }
    place = numbered(f"{file}, line", [each.line for each in requests])
    return Table(len(requests), columns, columns.__getitem__, place)


def _ids_after(key: str, text: str, stream: Stream, number: int) -> NDArray[np.uint32] | None:
    if not (match := re.search(rf"{key}[\[(]([^\])]*)([\])]?)", text)):
        return None
    with suppress(ValueError, OverflowError, TypeError):
        if match[2]:
            return np.array(JSON.decode(f"[{match[1].rstrip(',')}]"), np.uint32)
    raise InputError(f"{stream.name}, line {number}: {_CUT_LINE}")


def _unquoted(literal: str, place: str) -> Any:
    try:
        return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        raise InputError(f"{place}: {_CUT_LINE}") from None


def _time(prefix: str, links: dict[Any, Any]) -> str | float | None:
    """vLLM prints no year, so unless a container adds one, this gives seconds in the year that is nearest."""
    if full := _FULL_TIME.search(prefix):
        return full[0]
    if not (match := _YEARLESS_TIME.search(prefix)):
        return None
    month, day, hour, minute = map(int, match.groups()[:4])
    links["leap day"] = has_leap_day = links.get("leap day") or (month, day) == (2, 29)
    days = date(2024, month, 1).timetuple().tm_yday + day - (month > 2 and not has_leap_day)
    seconds = (days + 365) * _DAY_S + 3600 * hour + 60 * minute + float(match[5].replace(",", "."))
    year_s = 365 * _DAY_S
    links["last time"] = seconds = seconds + year_s * round(
        (links.get("last time", seconds) - seconds) / year_s
    )
    return float(seconds)


def _sglang_records(stream: Stream) -> Iterator[tuple[Any, str, int]]:
    for number, line in _lines(stream):
        if not (head := _SGLANG_LINE.search(line, 0, _PREFIX)):
            continue
        place, is_whole = f"{stream.name}, line {number}", line.endswith(("\n", "\r"))
        if head[1] and (is_whole or line.endswith((")", "}"))):
            yield _sglang_text(line, head, place), place, len(line)
            continue
        try:
            yield JSON.raw_decode(line, head.start())[0], place, len(line)
        except (ValueError, RecursionError) as error:
            if is_whole or not (head[1] or is_cut_off(error)):
                raise not_json(place, error) from None
            stream.cut_row = f"line {number}"


def _sglang_text(line: str, head: re.Match[str], place: str) -> dict[str, Any]:
    """The default format prints Python objects. This gives what the JSON format would have."""
    text = re.search(rf"\btext=({_STRING})( \.\.\. ({_STRING}))?", line)
    request, _, reply = (line[: text.start()] + line[text.end() :] if text else line).partition(", out=")
    reply = reply[reply.rfind("'meta_info'") :]

    def values(source: str, *keys: str) -> dict[str, Any]:
        found = (
            (key, re.search(rf"\b{key}(?:=|': )('[^']*'|\[[\d, ]*\](?! \.)|\d[\d.e-]*)", source))
            for key in keys
        )
        # JSON's parser is much the faster for a long list of ids.
        return {
            key: decoded(match[1]) if match[1][0] == "[" else _unquoted(match[1], place)
            for key, match in found
            if match
        }

    time = _FULL_TIME.search(line, 0, head.start())
    fields = values(request, "rid", "input_ids", "lora_path", "extra_key")
    fields |= {"sampling_params": values(request, "max_new_tokens", "n")}
    meta = values(reply, "prompt_tokens", "completion_tokens", "cached_tokens", "e2e_latency")
    return {
        "timestamp": time and time[0],
        "event": "request.received" if head[1] == "Receive" else "request.finished",
        "rid": fields.get("rid"),
        "obj": fields | {"text": _unquoted(text[1], place) if text and not text[2] else None},
        "out": {"meta_info": meta | {"finish_reason": values(reply, "status_code")}},
    }
