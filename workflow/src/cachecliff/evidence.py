"""Where a number came from, and how a recomputed figure stands to a published one."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from cachecliff.records import Document, always


class Evidence(StrEnum):
    """Strongest first."""

    MEASURED = "measured"
    REPORTED = "reported"
    RECONSTRUCTED = "reconstructed"
    MODELLED = "modelled"
    SYNTHETIC = "synthetic"


def weakest(classes: Iterable[str]) -> Evidence:
    """The class of a number derived from inputs of these classes."""
    return max(map(Evidence, classes), key=list(Evidence).index)


class Status(StrEnum):
    REPRODUCED = "reproduced"
    DIFFERS = "differs"
    ARITHMETIC_ONLY = "arithmetic only"
    NOT_RUN = "not run"


class Standing(StrEnum):
    """A claim's status, with our own figures set apart, and a difference split by whether we had the input."""

    REPRODUCED = "reproduced"
    ARITHMETIC_ONLY = "arithmetic only"
    DISAGREES = "disagrees"
    OTHER_INPUTS = "other inputs"
    NOT_RUN = "not run"
    OURS = "our own"


@dataclass(frozen=True)
class Claim:
    """One published figure beside ours.

    A control that the publication did not run has no `published` value of its own. A claim that was not run
    has no `reproduced` value. `source` is the result file, relative to `results/<run>/`, that holds the figure.
    """

    id: str
    title: str
    unit: str
    published: float | str | None
    reproduced: float | str | None
    evidence: Evidence
    status: Status
    source: str
    note: str = always("")
    tests_us: bool = False
    """The published value is someone's measurement that tests our model, not a claim that we test."""

    @property
    def standing(self) -> Standing:
        if self.published is None or self.tests_us:
            return Standing.OURS
        if self.status is not Status.DIFFERS:
            return Standing(self.status)
        had_the_input = self.evidence in (Evidence.MEASURED, Evidence.REPORTED)
        return Standing.DISAGREES if had_the_input else Standing.OTHER_INPUTS


@dataclass(frozen=True)
class Finding:
    """A result in words. `claims` are the ids of the claims that hold its numbers."""

    text: str
    evidence: Evidence
    claims: tuple[str, ...] = ()


@dataclass(frozen=True)
class Summary(Document):
    """What every part of the study hands to the report. A part adds the fields that its own section needs."""

    KIND = "summary"
    findings: tuple[Finding, ...]
    not_run: tuple[str, ...]
    claims: tuple[Claim, ...]


def status_of(
    published: float | str, reproduced: float | str | None, evidence: Evidence, tolerance: float = 0.0
) -> Status:
    """Judge a recomputed figure. `tolerance` is the publication's stated error, or half its last digit."""
    if reproduced is None or evidence is Evidence.SYNTHETIC:
        return Status.NOT_RUN
    if isinstance(published, str) or isinstance(reproduced, str):
        agrees = published == reproduced
    else:
        agrees = abs(published - reproduced) <= tolerance * (1 + 1e-9)
    if not agrees:
        return Status.DIFFERS
    return Status.REPRODUCED if evidence is Evidence.MEASURED else Status.ARITHMETIC_ONLY
