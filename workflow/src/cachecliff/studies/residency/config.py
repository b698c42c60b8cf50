"""The `residency` section of the config. `design.Design.check` holds the ids to each other."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from cachecliff.errors import unknown_name
from cachecliff.probe.protocol import KINDS
from cachecliff.runner.config import Id, JobSettings, Positive, about
from cachecliff.sections import Section, parsed_by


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
    estimator: Literal["own", "sampled"] = about(
        "Score each law with the estimator that it is about, or all of them by sampled lines.", "own"
    )
    steps_of: str | None = about("For the step-time experiment, this GPU's name in the `step_times` file.")


def _kinds(given: Any) -> Any:
    if isinstance(given, bool):
        return KINDS if given else ()
    named = [given] if isinstance(given, str) else given
    for kind in named if isinstance(named, list | tuple | dict) else ():
        if kind not in KINDS:
            raise unknown_name("experiment", str(kind), KINDS)
    return named


def _experiments(given: Any) -> Any:
    named = _kinds(given)
    return {kind: {} for kind in named} if isinstance(named, list | tuple) else named


class DeviceEntry(Section):
    """A GPU for which each experiment is sealed, as a test with the id DEVICE-EXPERIMENT."""

    model: str = Field(description="Its name, as `nvidia-smi --query-gpu=name --format=csv` prints it.")
    l2_bytes: Positive = Field(description="The size of its L2.")
    experiments: Annotated[dict[str, dict[str, Any]], parsed_by(_experiments)] = about(
        "Each experiment, with the keys in which its protocol is not the default one.",
        {kind: {} for kind in KINDS if kind != "step-times"},
    )
    steps_of: str | None = about("For the step-time experiment, this GPU's name in the `step_times` file.")
    measure: Annotated[Names, parsed_by(_kinds)] = about(
        "Run what is sealed for it, here or on Slurm: `true`, or a list of experiments.", ()
    )
    job: JobSettings | None = None


class ResidencyConfig(Section):
    anchors: str = Field(description="The frozen training anchors, as CSV.")
    replay: str = Field(description="The test on the publication's reported figures, which is not blind.")
    campaigns: dict[Id, CampaignEntry]
    tests: dict[Id, SealedTest]
    devices: dict[Id, DeviceEntry] = about("The GPUs for which every experiment is sealed.", {})
    measured: Annotated[Names, parsed_by(lambda given: [given] if isinstance(given, str) else given)] = about(
        "Folders written by `cachecliff probe --all`. Every result in them is imported.", ()
    )
    step_times: str = about(
        "The frozen predictions of the step-time experiment.", "resources/serving/step-time-predictions.json"
    )
