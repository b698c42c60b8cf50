"""What a sizing rests on, in sentences: its load, its assumptions, and the warnings that change its meaning."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from humanfriendly import format_timespan

from cachecliff.closed_form.demand import Demand
from cachecliff.planning.answer import ReusePoint, Sized
from cachecliff.planning.sizing import trace_of
from cachecliff.units import show_bytes, show_number, show_seconds
from cachecliff.wording import counted, that_hold

if TYPE_CHECKING:
    from cachecliff.closed_form.log_demand import LogDemand

BAND_TOLERANCE = 0.005


def name_of(sized: Sized) -> str:
    if not (sized.log and sized.log.files):
        return "scenario"
    first, others = Path(sized.log.files[0]["name"]).name, len(sized.log.files) - 1
    return f"{first} and {others:,} more" if others else first


def load_in_words(demand: Demand) -> str:
    scenario, rate = demand.scenario, f"{show_number(demand.requests_per_s or 0)} requests/s"
    if (trace := trace_of(demand)) is None:
        workload = scenario.workload
        assert workload is not None
        load = f"a closed batch of {workload.batch:,}" if workload.batch else rate
        return f"{load}, each with {workload.prompt_tokens:,} tokens in and {workload.output_tokens:,} out"
    parts = {
        f"{counted(trace.requests, 'request')} from a log": True,
        rate: demand.requests_per_s,
        f"a mean of {trace.prompt_tokens.mean():,.0f} tokens in and {demand.output_tokens:,.0f} out": True,
        f"over {scenario.replicas} replicas by {scenario.routing}": scenario.replicas > 1,
        f"a time-to-live of {format_timespan(scenario.ttl_s or 0)}": scenario.ttl_s,
    }
    return ", ".join(that_hold(parts))


def change_in_words(keys: dict[str, Any]) -> str:
    if "ttl_s" in keys:
        return f"a time-to-live of {format_timespan(keys['ttl_s'])}" if keys["ttl_s"] else "no time-to-live"
    forms = {"bound": "the {bound} bound", "placement": "tiers that {placement}"}
    return forms.get(next(iter(keys)), "{replicas} replicas, {routing}").format(**keys)


def band_in_words(curve: tuple[ReusePoint, ...]) -> str:
    def span(points: list[ReusePoint]) -> str:
        return (
            f"at sizes from {show_bytes(points[0].capacity_bytes)} to {show_bytes(points[-1].capacity_bytes)}"
        )

    words = []
    if above := [point for point in curve if (point.exact or 0) > point.oracle + BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band above the oracle bound {span(above)}: the bounds take every "
            "block to be equally likely to return, and here recent blocks return more often."
        )
    if below := [point for point in curve if (point.exact or 0) < point.random - BAND_TOLERANCE]:
        words.append(
            f"The log leaves the band below the random bound {span(below)}: LRU evicts blocks "
            "before they return, as in a cyclic scan."
        )
    return " ".join(words) or "The log's exact curve stays between the two bounds."


def _log_warnings(demand: "LogDemand") -> dict[str, object]:
    from cachecliff.report.load import log_warnings
    from cachecliff.simulator import starts_together

    trace, together = demand.trace, starts_together(demand.trace)
    return log_warnings(trace, spread=bool(demand.requests_per_s)) | {
        "The log's conversations all start at once, so its times are not arrivals and no waiting is counted. "
        "For the TTFT under load, run `cachecliff simulate` with --sessions N.": together,
        "The replay has no usable times, so it has no arrival rate and no waiting.": not (
            demand.requests_per_s or together
        ),
        "The log has no output lengths, so decoding takes no time or memory.": trace.output_tokens is None,
        f"{demand.oversized_requests:,} requests would not fit in HBM even alone, and an engine would reject them. "
        "The closed form times them as if they fitted.": demand.oversized_requests,
    }


def warnings_of(sized: Sized, demand: Demand) -> tuple[str, ...]:
    scenario, room_bytes = demand.scenario, demand.running.room_bytes
    tiers = " and ".join(f"{show_bytes(tier.capacity_bytes)} of {tier.kind}" for tier in scenario.tiers)
    rates = [tier.delivered_bytes_per_s or 0 for tier in sized.tiers[1:]]
    unpriced = [tier.kind for tier in scenario.tiers if tier.price_per_byte is None]
    notes = {
        f"No tiers were given, so this tries {tiers}. Give your own with --tier.": sized.default_tiers,
        f"There is no price for {' or '.join(unpriced)}, so the choice between tiers is not by cost. "
        "Add one, like --tier ddr=1TB,price=4/GB.": unpriced and sized.alternatives,
        "A tier is faster than one above it, and is held to that one's rate. List the fastest first.": (
            rates != sorted(rates, reverse=True)
        ),
        f"The GPU cache given is more than the {show_bytes(room_bytes)} left after the weights.": (
            (scenario.gpu_cache_bytes or 0) > room_bytes
        ),
        "The waiting times come from a closed form that leaves out the effect of decoding on the queue. "
        "`cachecliff simulate` includes it.": sized.requests_per_s and not sized.simulated,
    }
    return that_hold((_log_warnings(cast("LogDemand", demand)) if sized.log else {}) | notes)


def assumptions_of(demand: Demand) -> tuple[str, ...]:
    scenario = demand.scenario
    if (trace := trace_of(demand)) is None:
        notes: dict[str, object] = {
            f"With no log to count, the figures take the {scenario.bound} bound.": True,
            "The TTFT of a closed batch is the time until all of it has a first token.": not demand.requests_per_s,
        }
        return that_hold(notes)
    from cachecliff.report.headroom.replay import order_in_words

    notes = {
        order_in_words(trace): True,
        f"The log's clock ticks every {show_seconds(trace.tick_s or 0)}, so requests with the same time are spread "
        "over their tick, in their own order.": trace.tick_s and demand.requests_per_s,
        "The log takes the place of the scenario's workload.": scenario.workload,
    }
    return (*(note for note in trace.assumptions if note not in trace.warnings), *that_hold(notes))
