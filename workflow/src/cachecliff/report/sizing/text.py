"""The answer of `size` in words and tables, for the terminal and the pages."""

from collections.abc import Sequence
from dataclasses import asdict

from cachecliff.closed_form.demand import Demand
from cachecliff.planning.answer import Outcome, Percentiles
from cachecliff.report.sizing.advice import has_no_arrivals, plan_command, target_in_words, under_ttl
from cachecliff.report.sizing.result import Sizing
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.units import show_bytes, show_number, show_seconds

BURSTY_RATIO = 10
_PLACEMENTS = {
    "copy": "Each tier also holds a copy of what the tiers above it hold.",
    "add": "Each tier holds only what the tiers above it evicted.",
}


def ttft_in_words(seconds: float | None) -> str:
    return "overloaded" if seconds is None else show_seconds(seconds)


def throughput_in_words(outcome: Outcome) -> str:
    return f"{outcome.max_requests_per_s:,.2f} requests/s"


def outcome_table(sizing: Sizing, variants: bool = True) -> Table:
    """By the closed form. A column that the load cannot give is left out."""
    cases = [
        *(
            [("recommended", sizing.recommended.outcome)]
            if sizing.recommended and sizing.recommended.tiers
            else []
        ),
        ("HBM alone", sizing.gpu_only),
        ("default tiers" if sizing.default_tiers else "as given", sizing.outcome),
        (f"unlimited {sizing.tiers[1].kind}", sizing.unlimited),
        *((variant.label, variant.outcome) for variant in (sizing.variants if variants else ())),
    ]
    waits = not has_no_arrivals(sizing)
    rows = [
        {"Case": label, "Reuse": f"{one.reuse:.1%}"}
        | ({"p99 TTFT": ttft_in_words(one.ttft_p99_s)} if waits and sizing.log else {})
        | ({"Mean TTFT": ttft_in_words(one.ttft_s)} if waits else {})
        | {"Without waiting": show_seconds(one.unqueued_ttft_s), "Most throughput": throughput_in_words(one)}
        for label, one in cases
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def tier_table(sizing: Sizing) -> Table:
    rows = [["Tier", "Capacity", "Delivers", "Hits", "Limited by", "Smallest for the target", "Price"]]
    for tier, hits in zip(sizing.tiers, sizing.outcome.hit_shares, strict=True):
        smallest = {None: "out of reach", 0: "not needed"}.get(tier.smallest_bytes) or show_bytes(
            tier.smallest_bytes or 0
        )
        delivers = f"{show_bytes(tier.delivered_bytes_per_s)}/s" if tier.delivered_bytes_per_s else "–"
        price = "–" if tier.price is None else f"{tier.price:,.0f}"
        rows.append(
            [
                tier.kind,
                show_bytes(tier.capacity_bytes),
                delivers,
                f"{hits:.1%}",
                tier.binds or "–",
                smallest,
                price,
            ]
        )
    return rows if any(tier.price is not None for tier in sizing.tiers) else [row[:-1] for row in rows]


def memory_in_words(sizing: Sizing) -> str:
    return (
        f"In HBM the weights take {show_bytes(sizing.weight_bytes)}, and "
        f"{show_number(sizing.running_requests)} running requests (at most {sizing.max_running_requests:,}) "
        f"take {show_bytes(sizing.running_bytes)}. The target is "
        f"{target_in_words(sizing.target)}. Each smallest size keeps the tiers above it and drops those below. "
        + _PLACEMENTS[sizing.placement]
    )


def reuse_in_words(sizing: Sizing) -> str:
    sets = " and ".join(
        f"{show_bytes(size)} of {name.replace('_', ' ')}"
        for name, size in sizing.working_set_bytes.items()
        if size
    )
    point, slower = sizing.bounds, sizing.outcome.recomputed_share
    exact = "" if point.exact is None else f" The log's exact figure is {point.exact:.1%}."
    recomputed = (
        f" {slower:.1%} of prompt tokens are cached but faster to recompute." if slower >= 0.0005 else ""
    )
    return (
        f"The traffic allows {sizing.workload_reuse:.1%} reuse{under_ttl(sizing)}"
        f"{sets and f', from a working set of {sets}'}. "
        f"With {show_bytes(point.capacity_bytes)} of cache the random bound is {point.random:.1%} "
        f"and the oracle bound {point.oracle:.1%}.{exact}{recomputed}"
    )


def collapse_in_words(sizing: Sizing) -> str:
    if (collapse := sizing.collapse) is None:
        return ""

    def amount(value: float) -> str:
        return f"{show_number(value)} {collapse.unit}"

    holds = f"holds up to {amount(collapse.holds_to)}" if collapse.holds_to else "is never all realised"
    if collapse.collapses_at is None:
        return "Reuse does not collapse at any concurrency within reach."
    return f"Reuse {holds}, and collapses to half at {amount(collapse.collapses_at)}."


def tail_in_words(sizing: Sizing) -> str:
    def listed(seconds: Percentiles) -> str:
        return ", ".join(f"{name[:-2]} {show_seconds(value)}" for name, value in asdict(seconds).items())

    if (log := sizing.log) is None:
        return ""
    queued = (
        f"TTFT over the log's requests: {listed(log.ttft)}. " if log.ttft and sizing.requests_per_s else ""
    )
    bursty = (sizing.outcome.ttft_s or 0) > BURSTY_RATIO * sizing.outcome.unqueued_ttft_s
    bursts = " The log's mean rate can be sustained, but its bursts build long queues." if bursty else ""
    return f"{queued}Before any waiting: {listed(log.unqueued_ttft)}.{bursts}"


def needs_a_fleet(sizing: Sizing) -> bool:
    """Whether more GPUs, or another load, could do what no tier can."""
    if sizing.recommended:
        return bool(sizing.simulated and sizing.simulated.overloaded)
    return bool(sizing.target.ttft_s or sizing.target.ttft_p99_s or not sizing.unlimited.sustainable)


def sizing_in_words(sizing: Sizing, demand: Demand, files: Sequence[str], verbose: bool = False) -> str:
    """`files` are the logs as they were typed, and the flags that read them."""
    evidence = (
        f"The reuse is {'counted from the log' if sizing.log else 'assumed'} [{sizing.reuse_evidence}], "
        f"and the times come from a model [{sizing.time_evidence}]."
    )
    answer = [
        paragraphs([sizing.recommendation]),
        f"  {plan_command(demand, files, demand.scenario.model)}" if needs_a_fleet(sizing) else "",
        paragraphs([f"{sizing.name}: {sizing.server}, with {sizing.load}. By the closed form:"]),
        columns(outcome_table(sizing, variants=verbose)),
    ]
    if not verbose:
        last = f"{evidence} Add -v for each tier, the assumptions and the model's error."
        return blocks(*answer, paragraphs([*sizing.warnings, *sizing.validation.caveats, last]))
    band = sizing.log.band if sizing.log else ""
    return blocks(
        *answer,
        columns(tier_table(sizing)),
        paragraphs([memory_in_words(sizing)]),
        paragraphs([tail_in_words(sizing), reuse_in_words(sizing), band, collapse_in_words(sizing)]),
        paragraphs([*sizing.notes, *sizing.validation.caveats, f"{evidence} {sizing.validation.statement}"]),
    )
