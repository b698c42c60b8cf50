"""Search each family of a plan, decide among them, and sum up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cachecliff.api.planning import Plan
from cachecliff.errors import naming
from cachecliff.evidence import Claim, Evidence, Finding, Status, Summary
from cachecliff.files import read_as, rounded_json_bytes, six_digits
from cachecliff.planning.fleet.decision import coarse_copy
from cachecliff.planning.fleet.fleets import Trial
from cachecliff.planning.fleet.question import Question
from cachecliff.planning.fleet.search import Search
from cachecliff.planning.fleet.space import Space
from cachecliff.records import Document, Json, always, encode
from cachecliff.runner.sources import how_to_supply, read_pins
from cachecliff.simulator import workload_of
from cachecliff.studies.inputs import read_logs
from cachecliff.traces import SourceFile

FAMILY_EFFORT = 0.25
"""A family's job simulates ahead what the whole search is likely to ask for. It changes no answer."""


@dataclass(frozen=True)
class Family(Document):
    KIND = "plan-family"
    sources: tuple[SourceFile, ...]
    trials: tuple[Trial, ...]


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


@dataclass(frozen=True)
class PlansSummary(Summary):
    shown: list[str]


@contextmanager
def _space(name: str, keys: Json, read: Json, logs: list[Path]) -> Iterator[Space]:
    with naming(f"tiers.plans.{name}"):
        question = Question.of(keys)
        yield Space(question, workload_of(read_logs(logs, read | {"lengths_only": True}), question.load))


def search_family(
    *, name: str, keys: Json, read: Json, files: list[Path], logs: list[Path], family: Path
) -> None:
    """`logs` is empty if the source could not be had. `keys` names the `files`."""
    found = Family((), ())
    if logs:
        with _space(name, keys, read, logs) as space:
            search = Search(coarse_copy(space), space.ends[:1])
            if space.can_plan:
                search.run(FAMILY_EFFORT)
            found = Family(space.workload.trace.sources, search.every_trial)
    family.write_bytes(rounded_json_bytes(encode(found)))


def decide_plan(
    *,
    name: str,
    entry: Json,
    files: list[Path],
    logs: list[Path],
    families: list[Path],
    plan: Path,
    figure: list[Path],
) -> None:
    from cachecliff.report.figures import not_run_figure
    from cachecliff.report.plan.figure import cost_figure

    planned = Planned(
        name, entry.get("title", name), entry.get("source"), entry["with"], entry["assumed_prices"]
    )
    picture = None
    if logs:
        known = [trial for path in families for trial in read_as(Family, path).trials]
        with _space(name, entry["with"], entry["read"], logs) as space:
            (coarse := coarse_copy(space)).recall(known)
            found = Plan.of(space, coarse)
        planned = planned.answered(found, space.workload.trace.sources)
        picture = cost_figure(found)
    plan.write_bytes(rounded_json_bytes(encode(planned)))
    (picture or not_run_figure()).write(figure)


def _claims(planned: Planned) -> Iterator[Claim]:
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


def _finding(planned: Planned) -> Finding:
    assert planned.result
    answer = planned.result["answer"]
    sentences = [answer[0], *answer[2:3]] if planned.result["plan"] else answer[:2]
    prices = " The prices are assumed." if planned.assumed_prices else ""
    text = f"For {planned.title}: {' '.join(sentences)}{prices}"
    return Finding(text, Evidence(planned.result["evidence"]), tuple(claim.id for claim in _claims(planned)))


def summarise(*, plans: list[Path], pins: list[Path], summary: Path) -> None:
    results = [read_as(Planned, path) for path in plans]
    content = PlansSummary(
        findings=tuple(_finding(one) for one in results if one.result),
        not_run=tuple(
            f"The plan for {one.title} was not run. {how_to_supply(one.source, read_pins(pins[0])[one.source])}"
            for one in results
            if one.source and not one.result
        ),
        claims=tuple(claim for one in results for claim in _claims(one)),
        shown=[one.id for one in results if one.result],
    )
    summary.write_bytes(rounded_json_bytes(encode(content)))
