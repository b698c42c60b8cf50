"""The experiments. Each one's module holds its protocol, result and judge, with the standard library alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cachecliff.probe.protocol import Protocol

INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Judgement:
    question: str
    outcome: str


@dataclass(frozen=True)
class Experiment:
    """`defaults` has, for each device that it runs on, every protocol key that it reads.

    `rule` says in words how it is judged, and goes into each new seal. `wordings` lists the first 16 digits
    of the SHA-256 of every wording that it has had, so that a seal outlives a rewording. A rule that decides
    differently is a new experiment. `lacks` says what this node must install first, if anything.
    """

    defaults: Mapping[str, Mapping[str, Any]]
    fault: Callable[[Protocol], str | None]
    rule: str | None = None
    wordings: tuple[str, ...] = ()
    lacks: Callable[[], str | None] = lambda: None
