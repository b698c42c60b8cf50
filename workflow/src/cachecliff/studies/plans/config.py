"""An entry of `tiers.plans` in the config, and the jobs that it calls for. The rules import this."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from cachecliff.planning.fleet.question import listed
from cachecliff.records import Json
from cachecliff.runner.config import about
from cachecliff.sections import Section
from cachecliff.studies.headroom.config import ReadKeys
from cachecliff.studies.inputs import gpu_name


class PlanEntry(Section):
    title: str | None = about("The name on the page. By default, the id.")
    source: str | None = about("A pinned public trace, by its name in the list of sources.")
    logs: tuple[str, ...] | None = about("Your own request logs, as files or folders.", min_length=1)
    read: ReadKeys = Field(default_factory=ReadKeys)
    keys: dict[str, Any] = Field(
        alias="with", description="The keywords of `cachecliff.plan`. See docs/planning.md."
    )
    assumed_prices: bool = about(
        "Whether the prices are examples, not quotes. The report then says so.", False
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.logs is None) == (self.source is None):
            raise ValueError("a plan has either `logs` or `source`.")
        if not isinstance(listed(self.keys.get("gpus")), list) or not self.keys["gpus"]:
            raise ValueError("`with` needs `gpus`, a list such as [h100=2.50/h].")
        return self


def families(keys: Json) -> dict[str, Json]:
    """The keys of each job, by its id: one GPU type and, where the plan lists them, one tp."""
    found = {}
    for index, offer in enumerate(listed(keys["gpus"])):
        name = re.sub(r"[^\w-]", "-", Path(gpu_name(offer)).stem, flags=re.ASCII)
        for tp in listed(keys.get("tp")) or [None]:
            suffix = "" if tp is None else re.sub(r"\W", "-", f"-tp{tp}", flags=re.ASCII)
            found[f"{index + 1}-{name}{suffix}"] = keys | {"gpus": [offer], "tp": tp}
    return found
