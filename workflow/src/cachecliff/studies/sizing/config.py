"""The `tiers` section of the config. docs/sizing.md explains the model and the keys of a scenario."""

from typing import Any, Self

from pydantic import Field, model_validator

from cachecliff.runner.config import Id, about
from cachecliff.sections import Section
from cachecliff.studies.headroom.config import ReadKeys
from cachecliff.studies.plans.config import PlanEntry


class ScenarioEntry(Section):
    file: str | None = about("A scenario file.")
    keys: dict[str, Any] = about("Keys of a scenario, which replace those of the file.", {}, alias="with")
    source: str | None = about("A pinned public trace, by its name in the list of sources.")
    logs: tuple[str, ...] | None = about("Your own request logs, as files or folders.", min_length=1)
    read: ReadKeys = Field(default_factory=ReadKeys)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.logs and self.source:
            raise ValueError("a scenario takes its log from `source` or from `logs`, not both.")
        return self


class TiersConfig(Section):
    measurements: str = about(
        "A CSV of measured times. The shipped constants are refitted to any other, and every scenario uses them.",
        "resources/ttft-measurements.csv",
    )
    further_points: str = about(
        "A CSV of measured times that are only predicted, never fitted.",
        "resources/reported/tiers.further-points.csv",
    )
    scenarios: dict[Id, ScenarioEntry] = about("The sizings to run, by id.", {})
    plans: dict[Id, PlanEntry] = about("The fleets to plan, by id.", {})
