"""Search each family of a plan, decide among them, and sum up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cachecliff.api.planning import Plan
from cachecliff.errors import InputError
from cachecliff.evidence import Summary
from cachecliff.files import read_as, rounded_json_bytes
from cachecliff.planning.fleet.decision import coarse_copy, decide
from cachecliff.planning.fleet.fleets import Trial
from cachecliff.planning.fleet.question import Question
from cachecliff.planning.fleet.search import Search
from cachecliff.planning.fleet.space import Space
from cachecliff.records import Document, Json, encode
from cachecliff.runner.sources import how_to_supply, read_pins
from cachecliff.simulator import workload_of
from cachecliff.studies.headroom.logs import read_logs
from cachecliff.studies.plans.claims import Planned, claims_of, finding_of
from cachecliff.traces import SourceFile

FAMILY_EFFORT = 0.25
"""A family's job simulates ahead what the whole search is likely to ask for. It changes no answer."""


@dataclass(frozen=True)
class Family(Document):
    KIND = "plan-family"
    sources: tuple[SourceFile, ...]
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class PlansSummary(Summary):
    shown: list[str]


@contextmanager
def _space(name: str, keys: Json, read: Json, logs: list[Path]) -> Iterator[Space]:
    try:
        question = Question.of(keys)
        yield Space(question, workload_of(read_logs(logs, read | {"lengths_only": True}), question.load))
    except InputError as error:
        raise InputError(f"tiers.plans.{name}: {error}") from None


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
            found = Plan.of(decide(space, coarse), space)
        planned = planned.answered(found, space.workload.trace.sources)
        picture = cost_figure(found) if found.frontier else None
    plan.write_bytes(rounded_json_bytes(encode(planned)))
    (picture or not_run_figure()).write(figure)


def summarise(*, plans: list[Path], pins: list[Path], summary: Path) -> None:
    results = [read_as(Planned, path) for path in plans]
    content = PlansSummary(
        findings=tuple(finding_of(one) for one in results if one.result),
        not_run=tuple(
            f"The plan for {one.title} was not run. {how_to_supply(one.source, read_pins(pins[0])[one.source])}"
            for one in results
            if one.source and not one.result
        ),
        claims=tuple(claim for one in results for claim in claims_of(one)),
        shown=[one.id for one in results if one.result],
    )
    summary.write_bytes(rounded_json_bytes(encode(content)))
