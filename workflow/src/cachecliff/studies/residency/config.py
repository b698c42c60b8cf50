"""The `residency` section of the config. `design.Plan.check` holds the ids to each other."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from cachecliff.runner.config import Id, JobSettings, about
from cachecliff.sections import Section


def _each_once(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("a name is given twice.")
    return names


Names = Annotated[tuple[str, ...], AfterValidator(_each_once)]


class CampaignEntry(Section):
    role: Literal["training", "held-out"] = Field(
        description="A training campaign may feed a fit. A held-out one starts only behind a seal."
    )
    protocol: dict[str, Any] = Field(description="What to measure, and where. docs/probe.md lists the keys.")
    measurement: str | None = about("A file written by `cachecliff probe`, taken in place of a live job.")
    reported: str | None = about("A CSV of a publication's half-survival points, in place of a live job.")
    seal_only: bool = about("Seal the prediction and stop, to measure later or elsewhere.", False)
    job: JobSettings | None = None


class SealedTest(Section):
    training: Names = Field(description="`anchors`, and ids of training campaigns.", min_length=1)
    held_out: str = Field(description="The id of a held-out campaign.")
    laws: Names = about(
        "The laws to seal. docs/residency.md describes them.",
        ("ratio", "bytes", "capacity", "effective-capacity"),
    )
    band: float = about("A prediction's half-width, as a share of the held-out cache.", 0.1, gt=0, le=0.5)


class ResidencyConfig(Section):
    anchors: str = Field(description="The frozen training anchors, as CSV.")
    replay: str = Field(description="The test on the publication's reported figures, which is not blind.")
    campaigns: dict[Id, CampaignEntry]
    tests: dict[Id, SealedTest]
