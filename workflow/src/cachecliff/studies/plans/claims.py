"""A study's plan as it is stored, and what the report says of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from cachecliff.api.planning import Plan
from cachecliff.evidence import Claim, Evidence, Finding, Status
from cachecliff.files import six_digits
from cachecliff.records import Document, Json, always
from cachecliff.traces import SourceFile


@dataclass(frozen=True)
class Planned(Document):
    """`result` is what `cachecliff plan --json` prints. It is None if the log could not be had."""

    KIND = "planned"
    id: str
    title: str
    source: str | None
    keys: Json
    assumed_prices: bool
    result: Json | None = always(None)
    sources: tuple[SourceFile, ...] = ()

    def answered(self, plan: Plan, sources: tuple[SourceFile, ...]) -> Self:
        return replace(self, result=plan.as_dict(), sources=sources)


def claims_of(planned: Planned) -> Iterator[Claim]:
    """Figures of our own: no publication states them."""
    result = planned.result or {}
    evidence = Evidence(result.get("evidence", Evidence.MODELLED))
    note = "The prices are assumed." if planned.assumed_prices else ""
    plan, bare = result.get("plan") or {}, result.get("without_tier") or {}
    saving = 100 * result["saving_per_hour"] / bare["cost_per_hour"] if bare else 0
    for name, title, unit, figure in (
        ("gpus", "GPUs of the cheapest fleet", "GPUs", plan.get("gpus")),
        ("cost", "Cost of the cheapest fleet", "an hour", plan.get("cost_per_hour")),
        (
            "cost_without_tier",
            "Cost of the cheapest fleet with no tier",
            "an hour",
            bare.get("cost_per_hour"),
        ),
        ("saving", "What the tier saves", "%", six_digits(saving) if bare else None),
    ):
        value = None if not result else "no fleet" if figure is None else figure
        status = Status.ARITHMETIC_ONLY if result and evidence is not Evidence.SYNTHETIC else Status.NOT_RUN
        head = (f"plans.{planned.id}.{name}", f"{title} for {planned.title}", unit, None, value)
        yield Claim(*head, evidence, status, f"plans/{planned.id}/plan.json", note)


def finding_of(planned: Planned) -> Finding:
    assert planned.result
    answer = planned.result["answer"]
    sentences = [answer[0], *answer[2:3]] if planned.result["plan"] else answer[:2]
    prices = " The prices are assumed." if planned.assumed_prices else ""
    text = f"For {planned.title}: {' '.join(sentences)}{prices}"
    return Finding(
        text, Evidence(planned.result["evidence"]), tuple(claim.id for claim in claims_of(planned))
    )
