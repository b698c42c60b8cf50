"""A diagnosis in words: where each break is, the change to make, and the terminal's answer. It draws nothing."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from cachecliff.report.headroom.replay import fine_print, replay_assumptions
from cachecliff.report.terminal import WIDTH, Table, blocks, columns, paragraphs
from cachecliff.reuse.diagnosis.breaks import Break, Moment
from cachecliff.reuse.diagnosis.causes import Account, Tally
from cachecliff.reuse.diagnosis.faults import Kind
from cachecliff.reuse.diagnosis.gate import Gate
from cachecliff.reuse.diagnosis.places import Part, Place
from cachecliff.reuse.diagnosis.recorded import Explanation, Recorded
from cachecliff.traces import Trace
from cachecliff.units import show_seconds
from cachecliff.wording import counted

if TYPE_CHECKING:
    from cachecliff.api.diagnosis import Diagnosis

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
# What is at the place, and what to do about it.
KINDS = {
    Kind.CLOCK: ("a clock", "Remove the date or time from {}, or move it to the end of the last message."),
    Kind.ID: (
        "an id or a counter",
        "Remove the changing id from {}, or move it to the end of the last message.",
    ),
    Kind.REORDERED_TOOLS: (
        "reordered tools",
        "Send the tools in one fixed order, such as by name, each with its keys in a fixed order.",
    ),
    Kind.REORDERED_KEYS: ("reordered JSON keys", "Write the JSON in {} with its keys in one fixed order."),
    Kind.REORDERED_TEXT: ("reordered text", "Put the items in {} in one fixed order, such as sorted."),
    Kind.CHANGED_TOOLS: (
        "a changing set of tools",
        "Send the same tools with every request, and narrow the choice with tool_choice.",
    ),
    Kind.EDITED_HISTORY: (
        "edited history",
        "Send earlier messages exactly as they were first sent, and add corrections at the end. If old content "
        "must go, drop it rarely and in large steps.",
    ),
    Kind.TRUNCATED_HISTORY: (
        "truncated history",
        "Keep the whole conversation, or cut it rarely and in large steps: every cut recomputes all that is left.",
    ),
    Kind.CHANGING_TEXT: (
        "changing text",
        "In {}, move the text that changes behind the text that stays the same.",
    ),
    Kind.DROPPED_OPENING: (
        "the loss",
        "Keep {} in every request of a conversation, also in one that asks for a summary or hands over to "
        "another agent. Put its instruction in a last message, and turn tools off with tool_choice.",
    ),
    Kind.PASTED_HISTORY: (
        "pasted history",
        "To summarise or judge a conversation, send it as it was, with its system prompt and tools, and add the "
        "instruction as a last message. Do not paste it into one message.",
    ),
    Kind.RETOKENISED_REPLY: (
        "other tokens",
        "Send each reply back as the token ids that the model generated, and not as text that is tokenised again.",
    ),
}
# A cause with a smaller share of the prompt tokens is not worth a change.
_WORTH = 0.02


def explained(account: Account, trace: Trace) -> Account:
    """With each break in words, and the assumptions of the replay."""
    breaks = tuple(
        replace(each, since=moment_in_words(each.first), where=place_in_words(each.place), fix=_fix(each))
        for each in account.breaks
    )
    assumptions = *account.assumptions, *replay_assumptions(trace), *_assumptions(account)
    return replace(account, breaks=breaks, assumptions=assumptions)


def moment_in_words(moment: Moment) -> str:
    if moment.unix_ns is not None:
        return datetime.fromtimestamp(moment.unix_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"request {moment.request:,}" if moment.seconds is None else f"{moment.seconds:,.0f} s"


def _part_in_words(place: Place) -> str:
    if place.role is None:
        return {Part.TOOLS: "the tool list", Part.REPLY: "the last reply"}.get(
            place.part, f"the {place.part}"
        )
    message = f"{place.role} messages" if place.message is None else f"message {place.message} ({place.role})"
    around = {Part.TOOL_CALLS: "the tool calls of ", Part.TEMPLATE: "the chat template's own text before "}
    return around.get(place.part, "") + message


def place_in_words(place: Place) -> str:
    if place.character is not None:
        return f"{_part_in_words(place)} at character {place.character:,}"
    varies = place.message is None and place.role is not None
    return f"{_part_in_words(place)} {'from' if varies else 'at'} token {place.token:,}"


def _fix(found: Break) -> str:
    if found.kind is Kind.CLOCK and found.place.part is Part.TEMPLATE:
        return (
            "The chat template writes the date. Pass it a fixed one, or serve a template that leaves it out."
        )
    if found.kind is Kind.EDITED_HISTORY and found.place.part is Part.TEMPLATE:
        return (
            "The messages are sent unchanged, but the chat template writes earlier turns differently, as when it "
            "drops their reasoning. Pass it the option that keeps them, or serve a template that does."
        )
    if found.drops_images:
        return (
            "Keep earlier images in the history. If they must go, drop many at once and rarely, and not the oldest "
            "at every turn: each drop recomputes all that follows it."
        )
    return KINDS[found.kind][1].format(_part_in_words(found.place))


def _named(found: Break) -> str:
    return f"{KINDS[found.kind][0]} {'of' if found.kind is Kind.DROPPED_OPENING else 'in'} {found.where}"


def by_fault(breaks: Sequence[Break]) -> list[list[Break]]:
    """The breaks that share a fix, worst first."""
    faults: dict[int, list[Break]] = {}
    for each in breaks:
        faults.setdefault(each.fault, []).append(each)
    return [faults[number] for number in sorted(faults)]


def group_name(name: str | None) -> str:
    """A log's own value, cut to a table's width and without what would steer a terminal."""
    plain = "".join(each if each.isprintable() else "?" for each in name or "(blank)")
    return plain if len(plain) <= 40 else f"{plain[:19]}…{plain[-20:]}"


def groups_in_words(breaks: Sequence[Break], by: str | None) -> str:
    names = list(dict.fromkeys(group_name(each.group) for each in breaks))
    more = f" and {len(names) - 3:,} more" * (len(names) > 3)
    return "" if by is None else f"{by} {', '.join(names[:3])}{more}"


def advice(diagnosis: Account, has_size: bool) -> Iterator[str]:
    """The changes, with the one that saves most first. Without the server's size, none says to buy cache."""
    missed, total, recorded = diagnosis.missed_tokens, diagnosis.prompt_tokens, diagnosis.recorded
    changes: dict[str, int] = {}
    for fix in dict.fromkeys(each.fix for each in diagnosis.breaks):
        own = [each for each in diagnosis.breaks if each.fix == fix]
        groups = groups_in_words(own, diagnosis.by)
        changes[f"For {groups}: {fix}" if groups else fix] = sum(each.recoverable_tokens for each in own)
    explanation = recorded.explanation if recorded else None
    # What the server recorded outranks a replay at a size that may not be the server's.
    if missed.evicted >= _WORTH * total and explanation in (
        Explanation.NO_SHORTFALL,
        Explanation.ABOVE_CEILING,
    ):
        changes[
            "Add no cache. The server keeps what this replay evicts: give its size with --gpu-tokens."
        ] = 0
    elif missed.evicted >= _WORTH * total and not has_size:
        changes[
            "Give your server's cache size with --gpu-tokens, since this replay's is only a default. Add cache if it "
            f"is under {diagnosis.capacity_tokens:,} tokens, which would keep 90% of what was evicted here."
        ] = missed.evicted
    elif missed.evicted >= _WORTH * total:
        changes[
            f"Add cache, on the GPU or as an offload tier: {diagnosis.capacity_tokens:,} tokens in all would keep "
            "90% of what was evicted. "
            + (
                "Fixing the breaks changes that figure."
                if changes
                else "The size command turns that into hardware."
            )
        ] = missed.evicted
        explanation = None if explanation is Explanation.CAPACITY else explanation
    if missed.split_cache >= _WORTH * total:
        changes[
            f"Requests that differ in {' or '.join(diagnosis.split_by)} share no block. If they need not be kept "
            "apart, send those with a common prefix with one value."
        ] = missed.split_cache
    if missed.partial_block >= 5 * _WORTH * total and diagnosis.block_tokens > 16:
        changes[f"Use smaller blocks: {diagnosis.block_tokens} tokens is much for prompts this short."] = 0
    if recorded and explanation and (change := _SERVER_CHANGES.get(explanation)):
        if explanation in (Explanation.CAPACITY, Explanation.EXPIRY) and not recorded.shows_prompts:
            change += " First log the prompts, to rule out that they change."
        changes[change] = recorded.reachable_tokens - recorded.recorded_hit_tokens
    yield from sorted(changes, key=lambda change: -changes[change])
    if not changes:
        seen = "No break was found" if diagnosis.has_tokens else "This log cannot show a break"
        yield f"Nothing. {seen}, and a larger cache would serve under {_WORTH:.0%} more of the prompt tokens."


_SERVER_CHANGES = {
    Explanation.NOTHING_CACHED: "Turn on the server's prefix caching, or its reporting of cached tokens.",
    Explanation.CAPACITY: "Give the server more cache. It misses as a cache that is too small does.",
    Explanation.EXPIRY: "Keep cached prefixes for longer, or send a conversation's turns closer together.",
    Explanation.UNSETTLED: "Log the prompts, as text, token ids or block ids, and diagnose those. Look for a clock or "
    "another change near the start of the prompt before you change the server.",
    Explanation.OTHER: "Send the turns of a conversation to one replica, and check the server for restarts.",
}


def recorded_in_words(recorded: Recorded, requests: int) -> str:
    total = max(recorded.prompt_tokens, 1)
    some = "" if recorded.requests == requests else f" in the {recorded.requests:,} requests that say"
    why = {
        Explanation.NO_SHORTFALL: "So the server finds about all that repeats, and capacity is not the problem.",
        Explanation.ABOVE_CEILING: "So capacity is not the problem. The server finds more than the log shows: it "
        "also keeps replies, and may hold prefixes from before the log or from traffic outside it.",
        Explanation.NOTHING_CACHED: "Its prefix caching is off, or it does not report it.",
        Explanation.CAPACITY: "Capacity explains the gap: request by request, the server hits like a cache of "
        f"about {recorded.capacity_tokens or 0:,} tokens.",
        Explanation.EXPIRY: "Expiry explains the gap better than capacity: the server misses prefixes that were "
        f"idle for over {show_seconds(recorded.expiry_s or 0)}.",
        Explanation.OTHER: "Capacity does not explain the gap, since the server also misses prefixes that were "
        "just used. Routing over several replicas, restarts or missing cache marks would do that.",
        Explanation.UNSETTLED: "Lengths cannot say why. A prompt that changes, as with a clock in it, would look the "
        "same as expiry, a small cache or routing, and neither of the first two fits every request.",
    }[recorded.explanation]
    if recorded.explanation in (Explanation.CAPACITY, Explanation.EXPIRY) and not recorded.shows_prompts:
        why += (
            " The log has only lengths, and a prompt that changed at just those requests would look the same."
        )
    return (
        f"The server recorded {recorded.recorded_hit_tokens / total:.1%} of prompt tokens as cached{some}. The "
        f"replay gives {recorded.hit_tokens / total:.1%}, and {recorded.reachable_tokens / total:.1%} with no "
        f"size limit. {why}"
    )


def unseen_in_words(diagnosis: Account) -> str:
    """What this kind of log cannot show."""
    if diagnosis.has_tokens:
        guessed = any(each.kind in (Kind.CLOCK, Kind.ID, Kind.REORDERED_TEXT) for each in diagnosis.breaks)
        hint = "Without text, each kind is inferred from how the tokens change. --tokenizer would confirm it."
        return hint if guessed and not diagnosis.has_text else ""
    words = "This log has no text or token ids, so a broken prefix counts as new content."
    if departures := diagnosis.departures:
        words += (
            f" {departures.requests:,} of its requests changed or dropped a part of their conversation's previous "
            f"prompt, which cost at most {departures.most_tokens:,} tokens "
            f"({departures.most_tokens / diagnosis.prompt_tokens:.1%})."
        )
    return words


def _assumptions(diagnosis: Account) -> Iterator[str]:
    if diagnosis.breaks:
        yield (
            "A break is priced by replaying the log with the earlier text put back. Text that is still needed, "
            "such as a clock, is moved to the end of its prompt. The price is how many fewer tokens are computed."
        )
    if any(each.kind is Kind.RETOKENISED_REPLY for each in diagnosis.breaks):
        yield "A retokenised reply is priced for an engine that keeps what it generates, as vLLM and SGLang do."
    if diagnosis.split_by:
        yield f"A split cache is what would repeat if {' and '.join(diagnosis.split_by)} kept nothing apart."


def verdict(diagnosis: Account) -> str:
    total, missed = diagnosis.prompt_tokens, vars(diagnosis.missed_tokens)
    largest = max(missed, key=missed.__getitem__)
    words = (
        f"{diagnosis.hit_rate:.1%} of prompt tokens hit a cache of {diagnosis.gpu_blocks * diagnosis.block_tokens:,} "
        f"tokens. The largest cause of misses is {CAUSES[largest][0]}, with "
        f"{missed[largest] / total:.1%} of prompt tokens."
    )
    if faults := by_fault(diagnosis.breaks):
        worst = _named(faults[0][0])
        what = f"the break, {worst}," if len(faults) == 1 else f"all {len(faults)} breaks"
        words += f" Fixing {what} would raise the hit rate to {diagnosis.mended_hit_tokens / total:.1%}."
        return words + (f" The worst is {worst}." if len(faults) > 1 else "")
    return words + " No broken prefix was found." * diagnosis.has_tokens


def setting(diagnosis: Account) -> str:
    return (
        f"{diagnosis.requests:,} requests in the {diagnosis.log_format} format, in blocks of "
        f"{diagnosis.block_tokens} tokens. Evidence: {diagnosis.evidence}."
    )


def cause_rows(diagnosis: Account) -> Table:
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


def group_rows(diagnosis: Account, most: int) -> Table:
    return tally_rows(
        diagnosis.by or "", [(group_name(each.group), each) for each in diagnosis.groups[:most]]
    )


def period_rows(diagnosis: Account) -> Table:
    return tally_rows("From", [(moment_in_words(each.start), each) for each in diagnosis.periods])


def break_in_words(breaks: Sequence[Break], diagnosis: Account) -> str:
    """The breaks of one fault."""
    worst, first = breaks[0], min(breaks, key=lambda each: each.first.request)
    saved, unlimited, hits, requests = (
        sum(getattr(each, name) for each in breaks)
        for name in ("recoverable_tokens", "unlimited_tokens", "added_hit_tokens", "requests")
    )
    what, groups = _named(worst), groups_in_words(breaks, diagnosis.by)
    words = (
        f"{what[0].upper()}{what[1:]}: {counted(requests, 'request')}"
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


def failures(gate: Gate, diagnosis: Account) -> Iterator[str]:
    rate = f"The hit rate is {diagnosis.hit_rate:.2%}"
    if gate.is_below_minimum:
        yield f"{rate}, below the minimum of {gate.min_hit_rate or 0:.2%}."
    if gate.has_fallen:
        yield f"{rate}, and has fallen from the baseline's {gate.baseline_hit_rate or 0:.2%}."
    for breaks in by_fault([diagnosis.breaks[at] for at in gate.new_breaks]):
        groups = groups_in_words(breaks, diagnosis.by)
        yield f"A new break: {_named(breaks[0])}{groups and f' with {groups}'}. {breaks[0].fix}"


def gate_in_words(gate: Gate) -> str:
    if gate.passed:
        return "The gate passed."
    return "The gate failed.\n" + _listed(gate.failures, ["- "] * len(gate.failures))


def _over_time(diagnosis: Account) -> str:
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


def _breaks(diagnosis: Account, verbose: bool) -> str:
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


def in_words(diagnosis: "Diagnosis", verbose: bool = False) -> str:
    most = len(diagnosis.groups) if verbose else _SHOWN_GROUPS
    more = len(diagnosis.groups[most:])
    causes = (row for row in cause_rows(diagnosis) if verbose or row[1] != "0" or row[0] == "Hit")
    digits = len(f"{diagnosis.prompt_tokens:,}")
    table = (
        f"{name:<13}  {tokens:>{digits}}  {share:>6}  {why}".rstrip() for name, tokens, share, why in causes
    )
    recorded = diagnosis.recorded and recorded_in_words(diagnosis.recorded, diagnosis.requests)
    return blocks(
        gate_in_words(diagnosis.gate) if diagnosis.gate else "",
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
