"""A log, or a part of it, as a trace with no text that aiperf sends to a real server."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cachecliff import settings
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.settings import count, number, seconds, setting, switch
from cachecliff.simulator import Load, Workload, workload_of
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.trace import Trace


def _offset_s(value: object) -> float:
    return 0.0 if re.fullmatch(r"0+\s*[a-z]*", str(value)) else seconds(value)


@dataclass(frozen=True)
class Portion:
    """Which of a log's requests a server is sent."""

    window_s: float | None = setting(
        None,
        seconds,
        "Keep only the busiest stretch of this length, such as 10min. [default: the whole log]",
        key="window",
        within=(1e-3, math.inf),
    )
    start_s: float | None = setting(
        None,
        _offset_s,
        "Start this long after the log's first request instead.",
        key="start",
        metavar="TIME",
        within=(0, math.inf),
    )
    replicas: int = setting(
        1, count, "Keep the conversations of one replica in a fleet of this many.", within=(1, 1000)
    )
    users: float = setting(1.0, number, "X times as many users, as for `simulate`.", within=(1e-3, 1e6))
    rate_scale: float = setting(1.0, number, "Send the same requests X times as fast.", within=(1e-6, 1e6))
    output_tokens: int | None = setting(
        None, count, "Give every reply N tokens. [default: as logged]", within=(1, math.inf)
    )

    def __post_init__(self) -> None:
        settings.check(self)


@dataclass(frozen=True)
class Pacing:
    turns: bool = setting(
        False,
        switch,
        "Send each later turn of a conversation one think time after the reply, and not at its logged time.",
    )


def as_trace(workload: Workload, chosen: Ints | None = None) -> Trace:
    """An open load's requests as a log of their own, in which each copy of the log has its own blocks."""
    chosen = np.arange(workload.requests) if chosen is None else chosen
    rows, copies = workload.rows[chosen], workload.copies[chosen]
    taken = workload.trace.take(rows)
    counts = np.diff(taken.offsets)
    depths = np.arange(counts.sum()) - np.repeat(taken.offsets[:-1], counts)
    shifts = np.repeat(copies, counts) * (depths >= np.repeat(workload.common_blocks[rows], counts))
    starts_s = workload.starts_s[chosen]
    return Trace(
        offsets=taken.offsets,
        blocks=taken.blocks + shifts * workload.trace.block_count,
        block_tokens=taken.block_tokens,
        partial_blocks=taken.partial_blocks,
        prompt_tokens=np.maximum(taken.prompt_tokens, 1),
        file_positions=np.arange(len(rows)),
        output_tokens=workload.output_tokens[chosen],
        times_ns=np.rint((starts_s - starts_s[0]) * 1e9).astype(np.int64),
        conversations=None if workload.conversations is None else workload.conversations[chosen],
        evidence=taken.evidence,
        sources=taken.sources,
        think_s=taken.think_s,
        durations_s=taken.durations_s,
    )


def excerpt_of(log: Trace, wanted: Portion) -> Trace:
    """A log without times gets none, and is sent by a fixed number of clients."""
    timed = log.times_ns is not None
    if not timed and (wanted.window_s or wanted.start_s or wanted.rate_scale != 1):
        raise InputError("the log has no times. Leave out --window, --start and --rate-scale.")
    load = Load(
        max(wanted.users / wanted.replicas, 1e-3), wanted.rate_scale, output_tokens=wanted.output_tokens
    )
    workload = workload_of(log if timed else replace(log, times_ns=np.arange(log.requests) * 1001), load)
    times_s, window_s = workload.starts_s * wanted.rate_scale, wanted.window_s or math.inf
    if (start_s := wanted.start_s) is None:
        tokens = offsets_of(workload.prompt_tokens + workload.output_tokens)
        start_s = times_s[np.argmax(tokens[np.searchsorted(times_s, times_s + window_s)] - tokens[:-1])]
    if not len(chosen := np.flatnonzero((times_s >= start_s) & (times_s < start_s + window_s))):
        raise InputError(
            f"no request lies in this window. The last comes {times_s[-1]:,.0f} s after the first."
        )
    found = as_trace(workload, chosen)
    return found if timed else replace(found, times_ns=None)


def _earlier_turns(trace: Trace) -> Ints:
    """The request before each in its conversation, or -1."""
    earlier = np.full(trace.requests, -1)
    if trace.conversations is not None:
        order = np.argsort(trace.conversations, kind="stable")
        follows = trace.conversations[order[1:]] == trace.conversations[order[:-1]]
        earlier[order[1:][follows]] = order[:-1][follows]
    return earlier


def _think_s(trace: Trace, row: int, before: int) -> float:
    if trace.think_s is not None and np.isfinite(trace.think_s[row]):
        return max(float(trace.think_s[row]), 0)
    took_s = 0 if trace.durations_s is None else np.nan_to_num(trace.durations_s[before])
    gap_s = 0 if trace.times_ns is None else (trace.times_ns[row] - trace.times_ns[before]) / 1e9
    return max(float(gap_s - took_s), 0)


def mooncake_lines(trace: Trace, turns: bool = False) -> Iterator[str]:
    """aiperf takes rows of one `session_id` to be new turns, and puts the history before each itself.

    So a whole prompt names its conversation by another key. With `turns`, a request that extends the one before it
    is written as such a turn, and any other starts a session.
    """
    assert trace.output_tokens is not None
    size, offsets, blocks, times_s = trace.block_tokens, trace.offsets, trace.blocks, trace.times_s
    prompts, outputs = trace.prompt_tokens.tolist(), trace.output_tokens.tolist()
    numbers: dict[object, int] = {}
    sessions: list[int] = []
    names: dict[int, int] = {}
    for row, before in enumerate(_earlier_turns(trace).tolist()):
        ids, tokens = blocks[offsets[row] : offsets[row + 1]].tolist(), prompts[row]
        if len(ids) * size > tokens:
            # aiperf gives an id one length, and a log may use the id of a part of a block for a longer part too.
            ids[-1] = (ids[-1], tokens % size)
        line: dict[str, object] = {} if times_s is None else {"timestamp": round(1e3 * times_s[row], 3)}
        if turns:
            new = tokens - prompts[before] - outputs[before]
            whole = min(prompts[before] // size, offsets[before + 1] - offsets[before])
            kept = not whole or ids[whole - 1 : whole] == [blocks[offsets[before] + whole - 1]]
            if extends := before >= 0 and new > 0 and kept:
                line, tokens = {"delay": round(1e3 * _think_s(trace, row, before), 3)}, new
                ids = [
                    (row, "turn", at) for at in range(new // size + bool(trace.partial_blocks and new % size))
                ]
            sessions.append(sessions[before] if extends else row)
            line["session_id"] = f"s{sessions[row]}"
        elif trace.conversations is not None:
            line["conversation_id"] = f"c{names.setdefault(int(trace.conversations[row]), len(names))}"
            if before >= 0 and (trace.think_s is not None or trace.durations_s is not None):
                line["think_time_s"] = round(_think_s(trace, row, before), 6)
        line |= {"input_length": tokens, "output_length": outputs[row]}
        if trace.block_count:
            line |= {"block_size": size, "hash_ids": [numbers.setdefault(one, len(numbers)) for one in ids]}
        if trace.evidence is Evidence.SYNTHETIC:
            line["synthetic"] = True
        yield json.dumps(line, separators=(",", ":")) + "\n"
