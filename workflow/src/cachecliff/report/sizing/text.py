"""The answers of `ttft`, `calibrate` and `size` in words and tables. The size page uses the same ones."""

from collections.abc import Sequence
from dataclasses import asdict
from textwrap import fill

from cachecliff.hardware.calibration import Calibration, Constants
from cachecliff.planning.answer import Outcome, Percentiles, Sizing
from cachecliff.report.sizing.advice import goal_in_words, under_ttl
from cachecliff.serving.analytic.request import FirstToken
from cachecliff.units import show_bytes, show_number, show_seconds

Table = list[list[str]]
"""The first row is the headings."""
WIDTH = 100
BURSTY_RATIO = 10
_OPERATORS = {
    "gemm_s": "GEMM",
    "attention_s": "attention",
    "communication_s": "all-reduce",
    "memory_s": "HBM traffic",
    "overhead_s": "overhead",
    "load_s": "loading",
}
_PLACEMENTS = {
    "copy": "Each tier also holds a copy of what the tiers above it hold.",
    "add": "Each tier holds only what the tiers above it evicted.",
}


def _columns(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _paragraphs(texts: Sequence[str]) -> str:
    return "\n".join(fill(text, WIDTH, break_on_hyphens=False) for text in texts if text)


def _blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def first_token_in_words(answer: FirstToken) -> str:
    cached = f"{answer.cached_tokens:,} cached tokens"
    against = f"against {show_seconds(answer.recompute_s)} to recompute"
    how = {
        "hbm": f"with {cached} in HBM, {against}",
        "load": f"loading {cached} from {answer.tier}, {against}",
        "recompute": f"recomputing, which is faster than loading from {answer.tier}"
        if answer.cached_tokens and answer.tier != "hbm"
        else "with nothing cached",
    }[answer.path]
    parts = [f"{_OPERATORS[key]} {show_seconds(s)}" for key, s in answer.breakdown.items() if s > 1e-9]
    rows = [
        ["TTFT", f"{show_seconds(answer.ttft_s)} {how} [{answer.evidence}]"],
        ["Of which", ", ".join(parts)],
        ["Then", f"{show_seconds(answer.decode_step_s)} an output token"],
        ["KV cache", f"{show_bytes(answer.kv_bytes)} ({answer.kv_bytes:,} bytes)"],
        ["Weights", show_bytes(answer.weight_bytes)],
    ]
    notes = _paragraphs([answer.validation.statement, *answer.validation.caveats])
    return _blocks(f"{answer.server}, {answer.prompt_tokens:,} prompt tokens", _columns(rows), notes)


def calibration_in_words(fitted: Calibration, start: Constants) -> str:
    rows = [["Constant", "Start", "Fitted"]]
    for (name, before), after in zip(asdict(start).items(), asdict(fitted.constants).values(), strict=True):
        rows.append(
            [name, *(show_seconds(x) if name.endswith("_s") else f"{x:.1%}" for x in (before, after))]
        )
    at_limit = [
        name for name, value in asdict(fitted.constants).items() if value == 1 and not name.endswith("_s")
    ]
    notes = [
        f"Fitted to {fitted.points} recompute and {fitted.load_points} load points, with a mean error of "
        f"{fitted.fit_error:.1%}. A constant that no point depends on keeps its starting value.",
        fitted.accuracy,
        *(
            f"{name} is at the nominal rate. Check the GPU's name and that nothing was cached."
            for name in at_limit
        ),
    ]
    return _blocks(_columns(rows), _paragraphs(notes))


def ttft_in_words(outcome: Outcome) -> str:
    return "not sustainable" if outcome.ttft_s is None else show_seconds(outcome.ttft_s)


def throughput_in_words(outcome: Outcome) -> str:
    return f"{outcome.max_requests_per_s:,.2f} requests/s"


def outcome_table(sizing: Sizing) -> Table:
    cases = [
        ("as given", sizing.outcome),
        ("HBM alone", sizing.gpu_only),
        (f"unlimited {sizing.tiers[1].kind}", sizing.unlimited),
        *((variant.label, variant.outcome) for variant in sizing.variants),
    ]
    return [["Case", "Reuse", "TTFT", "Unqueued", "Most throughput"]] + [
        [label, f"{o.reuse:.1%}", ttft_in_words(o), show_seconds(o.unqueued_ttft_s), throughput_in_words(o)]
        for label, o in cases
    ]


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
        f"{goal_in_words(sizing.target)}. Each smallest size keeps the tiers above it and drops those below. "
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


def sizing_in_words(sizing: Sizing) -> str:
    evidence = (
        f"The reuse is {'counted from the log' if sizing.log else 'assumed'} [{sizing.reuse_evidence}], "
        f"and the times come from a model [{sizing.time_evidence}]."
    )
    return _blocks(
        _paragraphs([f"{sizing.name}: {sizing.server}", f"Load: {sizing.load}."]),
        _columns(tier_table(sizing)),
        _paragraphs([memory_in_words(sizing)]),
        _columns(outcome_table(sizing)),
        _paragraphs(
            [
                tail_in_words(sizing),
                reuse_in_words(sizing),
                sizing.log.band if sizing.log else "",
                collapse_in_words(sizing),
            ]
        ),
        _paragraphs([*sizing.notes, *sizing.validation.caveats, f"{evidence} {sizing.validation.statement}"]),
        _paragraphs([f"Recommendation: {sizing.recommendation}"]),
    )
