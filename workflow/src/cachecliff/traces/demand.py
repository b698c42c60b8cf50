"""What a log's clients asked for, which is more than its server answered. Every answer about times starts here."""

from dataclasses import dataclass, replace

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.traces.trace import Flags, Trace
from cachecliff.wording import that_hold

# Blank output lengths are drawn only from at least this many rows, or from over half of the log.
MIN_KNOWN_OUTPUTS = 30
_MIN_KNOWN_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Demand:
    """`trace` has one request for each reply that was asked for, and its `warnings` tell what was supplied."""

    trace: Trace
    # Those of its prompts that the logged server turned away at first.
    rejected: int
    # A singular noun phrase and a count, such as ("repeated try", 12).
    left_out: tuple[tuple[str, int], ...]
    # Which requests are a further reply to the prompt of the one before.
    further: Flags


def demand_of(trace: Trace, *, needs_times: bool = True) -> Demand:
    """The requests to run. Without `needs_times` the log's own arrival times will not be used."""
    if needs_times and trace.time_unit_guessed:
        again = "Convert the log again with" if trace.format == "converted" else "Give"
        raise InputError(
            f"{_name(trace)}: its times are numbers whose unit nothing in the log settles, and the load depends on "
            f"it. {again} --time-unit s, ms, us or ns."
        )
    if trace.retries is not None and (retries := _count(trace.retries)):
        trace = trace.take(np.flatnonzero(~trace.retries))
        trace = replace(trace, left_out=(("repeated try", retries), *trace.left_out))
    rejected, drawn, requests = _count(trace.rejected), _count(trace.blank_outputs), trace.requests
    trace = _with_outputs(trace)
    empty = 0 if trace.output_tokens is None else int((trace.output_tokens == 0).sum())
    prompts = np.arange(requests)
    if trace.replies is not None:
        trace = trace.take(prompts := np.repeat(prompts, trace.replies))
    extra = trace.requests - requests
    said = {
        f"Requests that the logged server turned away, which are demand and so were run: {rejected:,}.": rejected,
        f"Requests with no output length, which was drawn from those of the others: {drawn:,}.": drawn,
        f"Requests whose output length is 0, which were run as one token: {empty:,}. If that means unknown, leave "
        "them blank.": empty > requests / 10,
    }
    warnings = tuple(each for each in that_hold(said) if each not in trace.warnings)
    further = [f"Further replies to one prompt (n), each run as a request beside the first: {extra:,}."]
    settled = replace(
        trace,
        rejected=None,
        retries=None,
        blank_outputs=None,
        replies=None,
        assumptions=(*trace.assumptions, *warnings, *(further if extra else ())),
        warnings=(*trace.warnings, *warnings),
    )
    return Demand(settled, rejected, trace.left_out, np.diff(prompts, prepend=-1) == 0)


def _with_outputs(trace: Trace) -> Trace:
    blank = trace.blank_outputs
    if blank is None or trace.output_tokens is None or not blank.any():
        return trace
    known, wanted = np.sort(trace.output_tokens[~blank]), int(blank.sum())
    if len(known) < min(wanted, max(MIN_KNOWN_OUTPUTS, _MIN_KNOWN_SHARE * trace.requests)):
        raise InputError(
            f"{_name(trace)}: {wanted:,} of {trace.requests:,} requests have a blank output length, and the other "
            f"{len(known):,} are too few to draw from. Name the right column with --column output=NAME, or "
            "ignore it with --column output="
        )
    # Evenly spaced quantiles keep the mean of the known lengths, which a random draw would miss.
    drawn = np.random.default_rng(0).permutation(
        known[(2 * np.arange(wanted) + 1) * len(known) // (2 * wanted)]
    )
    if trace.max_tokens is not None:
        drawn = np.where(trace.max_tokens[blank] > 0, np.minimum(drawn, trace.max_tokens[blank]), drawn)
    outputs = trace.output_tokens.copy()
    outputs[blank] = drawn
    return replace(trace, output_tokens=outputs, evidence=weakest([trace.evidence, Evidence.RECONSTRUCTED]))


def _count(flags: Flags | None) -> int:
    return 0 if flags is None else int(flags.sum())


def _name(trace: Trace) -> str:
    return trace.sources[0].name if trace.sources else "the log"
