"""What every answer about times says of its load: one line on what it was given, and what may mislead."""

import math

from cachecliff.serving.server import Server
from cachecliff.simulator import Run, Workload, starts_together
from cachecliff.simulator.layout import Layout
from cachecliff.simulator.windows import Given, Window
from cachecliff.traces import Trace
from cachecliff.units import show_number, show_span
from cachecliff.wording import counted, listed, that_hold

SHORT_SHARE = 0.1
HIDING_BLOCKS = 10
COARSE_TICK_S = 10


def load_line(run: Run) -> str:
    given, workload, load = Given.of(run), run.workload, run.workload.load
    rate = given.requests_per_s
    line = f"Load: {counted(given.requests, 'request')} "
    line += f"over {show_span(given.span_s)}, {show_number(rate)} a second" if rate else "all at once"
    if load.clients:
        line += (
            f", from {counted(len(workload.starts_s), 'session' if load.sessions else 'client')} at a time"
        )
    elif load.users != 1:
        line += f", from {load.users:g} times the log's users"
    if load.rate_scale != 1:
        line += f", at {load.rate_scale:g} times its rate"
    if given.turned_away:
        line += f", with the {given.turned_away:,} that the logged server turned away"
    left_out = listed([counted(count, noun) for noun, count in given.left_out.items()])
    return f"{line}. Left out: {left_out or 'nothing'}."


def window_in_words(window: Window) -> str:
    return f"from {show_span(window.start_s)} to {show_span(window.end_s)}"


def load_warnings(workload: Workload) -> dict[str, object]:
    trace, load, available = workload.trace, workload.load, len(workload.openers)
    copies = math.ceil(load.clients * load.repeat / available)
    return {
        "Every conversation in this log starts at the same moment, which is one burst and no steady load. Use "
        "--sessions N to run N of them at a time.": not load.clients and starts_together(trace),
        f"The log has only {counted(available, 'conversation' if load.sessions else 'request')}, so no more ran at "
        f"once. --repeat {copies} would play enough copies for {load.clients:,}.": load.clients > available,
        "The log has lengths alone, so no request hits. A server that finds shared prefixes would do better.": (
            not trace.block_count and not any("lengths alone" in note for note in trace.warnings)
        ),
        **log_warnings(trace, spread=not load.clients and load.ties == "spread"),
    }


def log_warnings(trace: Trace, spread: bool) -> dict[str, object]:
    """The reader's own, but for that about a common start: each command says that where it matters, with a way out."""
    return {note: not note.endswith("start together.") for note in trace.warnings} | {
        f"The log's clock ticks only every {trace.tick_s:g} s, so requests with one time are spread over the tick. "
        "Real bursts within it would raise the p99.": spread and trace.tick_s >= COARSE_TICK_S
    }


def block_warnings(trace: Trace, server: Server | None, layout: Layout) -> dict[str, object]:
    short = int((trace.prompt_tokens <= layout.block_tokens).sum())
    return {
        f"This model's block is {layout.block_tokens:,} tokens, and a hit is a whole number of blocks. "
        f"{short:,} of {trace.requests:,} prompts are no longer than that, and never hit.": (
            server and server.storage.hit_tokens > 1 and short > SHORT_SHARE * trace.requests
        ),
        f"Window and recurrent layers resume only at a prompt's last whole block of {layout.block_tokens:,} tokens, "
        f"which this log's blocks of {trace.block_tokens:,} can hide. The real hit rate may be well above this.": (
            len(layout.lanes) > 1
            and trace.block_count
            and layout.block_tokens % trace.block_tokens
            and layout.block_tokens < HIDING_BLOCKS * trace.block_tokens
        ),
    }


def load_assumptions(workload: Workload) -> tuple[str, ...]:
    trace, load = workload.trace, workload.load
    timed = trace.think_s is not None or trace.durations_s is not None
    said = {
        "Caches start empty.": not (workload.warmup or load.steady),
        "A finished conversation is replaced by a fresh copy, and the cold start and the drain are not counted.": (
            load.steady
        ),
        "Copies of the log share only the prefixes that many of its conversations have.": (
            load.steady or (load.users != 1 and not load.clients)
        ),
        f"The log's clock ticks every {trace.tick_s:g} s. Requests with one time arrive evenly over the tick, "
        "unless you give --ties keep.": not load.clients and load.ties == "spread" and trace.tick_s,
        "A higher rate brings the same requests closer together. More users need more cache too: see --users.": (
            load.rate_scale > 1
        ),
        "A conversation sends one request at a time, its sub-agents' included, and then waits for the logged "
        "think time.": load.sessions and timed,
        "The think time is the gap between a conversation's requests, which includes the logged server's own "
        "time.": load.sessions and not timed and trace.times_ns is not None,
        "The log has no times, so each conversation answers a reply at once.": (
            load.sessions and trace.times_ns is None and trace.sources
        ),
        "Throughput is the mean over the whole run, including the end, when few clients are left.": (
            load.clients and not load.steady
        ),
    }
    return (*that_hold(said), *(note for note in trace.assumptions if note not in trace.warnings))
