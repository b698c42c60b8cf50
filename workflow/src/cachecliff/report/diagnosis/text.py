"""A diagnosis on the terminal, and the sentences and tables that the page shares. Imports nothing that draws."""

import textwrap
from collections.abc import Sequence

from cachecliff.report.diagnosis.advice import (
    KINDS,
    by_fault,
    group_name,
    groups_in_words,
    moment_in_words,
    recorded_in_words,
    unseen_in_words,
)
from cachecliff.report.headroom.replay import fine_print
from cachecliff.report.terminal import WIDTH, Table, blocks, columns, paragraphs
from cachecliff.reuse.diagnosis.answer import Diagnosis, Tally
from cachecliff.reuse.diagnosis.breaks import Break
from cachecliff.wording import counted

# For each field of Causes: its name, a heading, and what it means.
CAUSES = {
    "broken_prefix": ("a broken prefix", "Broken prefix", "repeats earlier text, but behind a change"),
    "evicted": ("eviction", "Evicted", "a larger cache would have kept it"),
    "split_cache": ("a split cache", "Split cache", "cached under another model, adapter or salt"),
    "new_content": ("new content", "New content", "no earlier prompt starts this way"),
    "partial_block": ("partial blocks", "Partial block", "each prompt's last block is always computed"),
}
_SHOWN_FAULTS, _SHOWN_GROUPS = 4, 6
_BARS = " ▁▂▃▄▅▆▇█"


def verdict(diagnosis: Diagnosis) -> str:
    total, missed = diagnosis.prompt_tokens, vars(diagnosis.missed_tokens)
    largest = max(missed, key=missed.__getitem__)
    words = (
        f"{diagnosis.hit_rate:.1%} of prompt tokens hit a cache of {diagnosis.gpu_blocks * diagnosis.block_tokens:,} "
        f"tokens. The largest cause of misses is {CAUSES[largest][0]}, with "
        f"{missed[largest] / total:.1%} of prompt tokens."
    )
    if faults := by_fault(diagnosis.breaks):
        worst = f"{KINDS[faults[0][0].kind][0]} in {faults[0][0].where}"
        what = f"the break, {worst}," if len(faults) == 1 else f"all {len(faults)} breaks"
        words += f" Fixing {what} would raise the hit rate to {diagnosis.mended_hit_tokens / total:.1%}."
        return words + (f" The worst is {worst}." if len(faults) > 1 else "")
    return words + " No broken prefix was found." * diagnosis.has_tokens


def setting(diagnosis: Diagnosis) -> str:
    return (
        f"{diagnosis.requests:,} requests in the {diagnosis.log_format} format, in blocks of "
        f"{diagnosis.block_tokens} tokens. Evidence: {diagnosis.evidence}."
    )


def cause_rows(diagnosis: Diagnosis) -> Table:
    rows = [("Hit", diagnosis.hit_tokens, "")]
    rows += [
        (heading, getattr(diagnosis.missed_tokens, cause), why) for cause, (_, heading, why) in CAUSES.items()
    ]
    return [
        [heading, f"{tokens:,}", f"{tokens / diagnosis.prompt_tokens:.1%}", why]
        for heading, tokens, why in rows
    ]


def tally_rows(heading: str, named: Sequence[tuple[str, Tally]]) -> Table:
    """Each cause as a share of the row's own prompt tokens. A cause that no row has is left out."""
    causes = [cause for cause in CAUSES if any(getattr(tally.missed_tokens, cause) for _, tally in named)]
    table = [[heading, "Hit", *(CAUSES[cause][1].split()[0] for cause in causes), "Tokens"]]
    for name, tally in named:
        counts = tally.hit_tokens, *(getattr(tally.missed_tokens, cause) for cause in causes)
        shares = (f"{count / max(tally.prompt_tokens, 1):.1%}" for count in counts)
        table.append([name, *shares, f"{tally.prompt_tokens:,}"])
    return table


def group_rows(diagnosis: Diagnosis, most: int) -> Table:
    return tally_rows(
        diagnosis.by or "", [(group_name(each.group), each) for each in diagnosis.groups[:most]]
    )


def period_rows(diagnosis: Diagnosis) -> Table:
    return tally_rows("From", [(moment_in_words(each.start), each) for each in diagnosis.periods])


def break_in_words(breaks: Sequence[Break], diagnosis: Diagnosis) -> str:
    """The breaks of one fault."""
    worst, first = breaks[0], min(breaks, key=lambda each: each.first.request)
    saved, unlimited, hits, requests = (
        sum(getattr(each, name) for each in breaks)
        for name in ("recoverable_tokens", "unlimited_tokens", "added_hit_tokens", "requests")
    )
    what, groups = KINDS[worst.kind][0], groups_in_words(breaks, diagnosis.by)
    words = (
        f"{what[0].upper()}{what[1:]} in {worst.where}: {counted(requests, 'request')}"
        f"{groups and f' with {groups}'}, since {first.since}. A fix recovers {saved:,} tokens "
        f"({saved / diagnosis.prompt_tokens:.1%})"
    )
    if worst.after:
        words += f" after the fix of {' and '.join(map(str, worst.after))}"
    if unlimited > 1.1 * saved:
        words += f", or {unlimited:,} in a cache with no size limit"
    if hits > 1.1 * saved:
        words += f". The prompts grow, so {hits:,} more tokens hit"
    return words + "."


def _over_time(diagnosis: Diagnosis) -> str:
    periods = diagnosis.periods
    if len(periods) < 4:
        return ""
    rates = [period.hit_rate for period in periods]
    bars = "".join(_BARS[max(round(rate * 8), 1)] for rate in rates)
    return f"Hit rate over time: {bars}  {min(rates):.0%} to {max(rates):.0%}"


def _listed(items: Sequence[str], marks: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(
            item, WIDTH, initial_indent=mark, subsequent_indent=" " * len(mark), break_on_hyphens=False
        )
        for item, mark in zip(items, marks, strict=True)
    )


def _breaks(diagnosis: Diagnosis, verbose: bool) -> str:
    faults = by_fault(diagnosis.breaks)
    lines = []
    for breaks in faults if verbose else faults[:_SHOWN_FAULTS]:
        lines.append(_listed([break_in_words(breaks, diagnosis)], [f"{breaks[0].fault}. "]))
        if excerpt := breaks[0].excerpt:
            for name, own in (("was", excerpt.old), ("now", excerpt.new)):
                own = own if len(own) <= 40 else f"{own[:39]}…"
                lines.append(f"   {name}: {excerpt.before[-28:] + '«' + own + '»' + excerpt.after[:16]!r}")
    if not verbose and (more := len(faults[_SHOWN_FAULTS:])):
        lines.append(f"-v lists {more} more.")
    return "\n".join(lines)


def in_words(diagnosis: Diagnosis, verbose: bool = False) -> str:
    most = len(diagnosis.groups) if verbose else _SHOWN_GROUPS
    more = len(diagnosis.groups[most:])
    causes = (row for row in cause_rows(diagnosis) if verbose or row[1] != "0" or row[0] == "Hit")
    digits = len(f"{diagnosis.prompt_tokens:,}")
    table = (
        f"{name:<13}  {tokens:>{digits}}  {share:>6}  {why}".rstrip() for name, tokens, share, why in causes
    )
    recorded = diagnosis.recorded and recorded_in_words(diagnosis.recorded, diagnosis.requests)
    return blocks(
        paragraphs([verdict(diagnosis)]),
        paragraphs(f"Warning: {warning}" for warning in diagnosis.warnings),
        "\n".join(filter(None, (paragraphs([setting(diagnosis)]), *table, _over_time(diagnosis)))),
        columns(group_rows(diagnosis, most)) + f"\nand {more:,} more, which -v lists" * bool(more)
        if diagnosis.groups
        else "",
        _breaks(diagnosis, verbose),
        paragraphs([recorded or "", unseen_in_words(diagnosis)]),
        *(
            (columns(period_rows(diagnosis)), *fine_print(diagnosis.assumptions, diagnosis.sources))
            if verbose
            else ()
        ),
        "What to change\n" + _listed(diagnosis.advice, ["- "] * len(diagnosis.advice)),
    )
