"""How the study's claims are presented: what each one's standing means, and the links to them from the findings."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from markupsafe import Markup, escape

from cachecliff.evidence import Claim, Evidence, Finding, Standing, Status
from cachecliff.files import six_digits

MEANINGS = {
    Standing.REPRODUCED: "we got the published figure from the real input",
    Standing.ARITHMETIC_ONLY: "we got the published figure from other published figures or from a model",
    Standing.DISAGREES: "we had the real input, and it gives another figure",
    Standing.OTHER_INPUTS: "the input is not public, and the one that we rebuilt gives another figure",
    Standing.NOT_RUN: "it needs hardware or a file that this run did not have",
}
_TALLY = {
    Standing.REPRODUCED: "reproduced from the real input",
    Standing.ARITHMETIC_ONLY: "matched by arithmetic or a model",
    Standing.DISAGREES: "contradicted by the real input",
    Standing.OTHER_INPUTS: "not matched from rebuilt inputs",
    Standing.NOT_RUN: "not run",
}
HEADLINES = {
    "headroom.mooncake.headroom": "Hit rate that offload can add, on the publication's slice of a chat log",
    "headroom.mooncake.whole": "The same on the whole log, with the smaller GPU cache that the publication states",
    "residency.ratio_verdict": "The published law of L2 eviction, on a GPU that it had not seen",
    "residency.test.cpu-lru.lru": "The law that a CPU's L2 evicts its least recently used line, by sampled lines",
    "residency.test.cpu-lru.lru-whole": "The same law, by a read of all the data",
    "tiers.load.hopper.tpot_error": "Our error in the time for each token, on left-out vLLM runs on H100 and H200",
    "tiers.load.hopper.ttft_error": "The same, in the time to the first token",
    "tiers.range.ttft_inside": "Left-out runs of every kind whose time to the first token is inside our range",
}
_OTHER_UNITS = {"GB": (1e-3,), "MB": (1e-3,), "s": (1e3,), "ms": (1e-3,), "tokens": (1e-3, 1e-6), "": (100,)}
# Not the digits of a name, such as H100 or llama-3.1.
_NUMBER = re.compile(r"(?<![\w.\-])\d+(?:,\d{3})*(?:\.\d+)?(?![\w\-]|\.\d)")


def own_claim(
    id: str, title: str, unit: str, value: float | None, evidence: str, source: str, note: str = ""
) -> Claim:
    """A figure that no publication gives, so there is nothing to match."""
    status = Status.NOT_RUN if value is None else Status.ARITHMETIC_ONLY
    return Claim(id, title, unit, None, value and six_digits(value), Evidence(evidence), status, source, note)


def tally(claims: Sequence[Claim]) -> str:
    counts = Counter(claim.standing for claim in claims)
    theirs = ", ".join(f"{counts[standing]} {words}" for standing, words in _TALLY.items())
    own = counts[Standing.OURS]
    return (
        f"Of the publications' {len(claims) - own} claims: {theirs}. The study adds {own} figures of its own."
    )


def shown_value(value: float | str | None) -> str:
    """As the table of claims has it."""
    if value is None or isinstance(value, str):
        return value or "–"
    digits = 5 if abs(value) >= 10 else 4
    return f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:,.{digits}g}"


def rounds_to(value: float | str | None, written: str) -> bool:
    """Whether a number, to as many places as it is written with, is this value."""
    if value is None or isinstance(value, str):
        return False
    places = len(written.partition(".")[2])
    return abs(value - float(written.replace(",", ""))) <= 0.5001 / 10.0**places


def states(claim: Claim, value: float | str | None, written: str) -> bool:
    """Whether a number on the page is this value, in the claim's unit or in one that the page puts in its place."""
    if value is None or isinstance(value, str):
        return False
    scaled = [value * scale for scale in _OTHER_UNITS.get(claim.unit, ()) if value * scale >= 1]
    return any(rounds_to(one, written) for one in (value, *scaled))


def numbers_in(text: str) -> list[str]:
    return _NUMBER.findall(text)


def prose(text: str) -> Markup:
    """Text whose `commands` are set as code, and whose [class of evidence] as a tag."""
    coded = re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    return Markup(re.sub(rf"\[({'|'.join(Evidence)})]", r'<span class="tag \1">\1</span>', coded))


def first_sentence(finding: Finding) -> tuple[Finding, Finding]:
    """The finding's first sentence, and the rest, which the page folds away."""
    first, *rest = re.split(r"(?<=[a-z0-9%)]\.) (?=[A-Z])", finding.text, maxsplit=1)
    return replace(finding, text=first), replace(finding, text="".join(rest))


def leading(finding: Finding, claims: Mapping[str, Claim]) -> list[Claim]:
    """The figures with which a finding opens."""
    return [claims[name] for name in finding.claims if name in claims and claims[name].reproduced is not None]


def linked(finding: Finding, claims: Sequence[Claim]) -> Markup:
    """Each number that is the value of one of the finding's claims becomes a link to it."""
    own = [claim for name in finding.claims for claim in claims if claim.id == name]
    parts, end = [], 0
    for number in _NUMBER.finditer(finding.text):
        values = [(claim, claim.reproduced) for claim in own] + [(claim, claim.published) for claim in own]
        if claim := next((claim for claim, value in values if states(claim, value, number[0])), None):
            link = Markup('<a href="#{}">{}</a>').format(claim.id, number[0])
            parts += [prose(finding.text[end : number.start()]), link]
            end = number.end()
            own.append(own.pop(own.index(claim)))  # Of two that round alike, the next number is the other's.
    return Markup("").join([*parts, prose(finding.text[end:])])
