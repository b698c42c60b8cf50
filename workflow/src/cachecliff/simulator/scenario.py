"""The scenario file: a model on its GPUs, a memory hierarchy, a workload and a target."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cachecliff import settings
from cachecliff.closed_form.assumptions import Assumptions
from cachecliff.documents import read_yaml
from cachecliff.hardware.specs import Gpu, find_gpu
from cachecliff.sections import Seconds, Section, Share
from cachecliff.serving.server import Server
from cachecliff.simulator.spec import SERVERS, Machine


class TargetKeys(Section):
    """Every one given must be met. With none, the target is 95% of the reuse that an unlimited tier gives."""

    reuse: Share | None = None
    """Cached tokens as a share of prompt tokens."""
    ttft_s: Seconds | None = Field(None, alias="ttft", gt=0)
    ttft_p99_s: Seconds | None = Field(None, alias="ttft_p99", gt=0)
    """Only for a log."""


def _preset_or_figures(gpu: object) -> object:
    return {"like": str(gpu)} if isinstance(gpu, str | int) else gpu


def _as_typed(value: object) -> object:
    """In a file a bare number is no time and no rate, as on the command line."""
    return str(value) if type(value) in (int, float) else value


def _version(value: object) -> object:
    if str(value) != "1":
        raise ValueError(f"this release reads version 1, not {value!r}. Upgrade cachecliff.")
    return 1


class Scenario(Assumptions):
    """A log takes the place of `workload`."""

    format: Literal["cachecliff.scenario"] = "cachecliff.scenario"
    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    name: str | None = Field(None, coerce_numbers_to_str=True)
    model: Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]
    """A preset, or the path of a Hugging Face config.json."""
    gpu: Annotated[Gpu, BeforeValidator(_preset_or_figures)]
    target: TargetKeys = Field(default_factory=lambda: TargetKeys.model_validate({}))
    others: dict[str, Any] = Field(default_factory=dict, alias="settings")
    """Every other key is a setting of the servers, as `simulate` takes it."""

    @classmethod
    def _with_preset(cls, fields: dict[str, Any]) -> dict[str, Any]:
        others = {key: _as_typed(fields[key]) for key in fields.keys() & cls._further_keys()}
        for key, value in others.items():
            declared = settings.settings_of(*SERVERS)[key]
            declared.check(declared.read(value))
        return {key: value for key, value in fields.items() if key not in others} | {"settings": others}

    @classmethod
    def _further_keys(cls) -> Collection[str]:
        return settings.settings_of(*SERVERS).keys() - cls.model_fields.keys()

    @property
    def keys(self) -> dict[str, Any]:
        """For `deployment_of`."""
        stated = self.model_fields_set & settings.settings_of(*SERVERS).keys()
        return {key: getattr(self, key) for key in stated} | self.others

    def server(self) -> Server:
        return settings.build(Machine, self.keys).server()


def load_scenario(path: Path | str | None = None, **overrides: Any) -> Scenario:
    """Read a scenario file, if one is given. Keywords are keys as a file writes them, and replace its own."""
    fields: dict[str, Any] = {}
    folder = Path(path or "").parent
    if path is not None:
        fields = {"name": Path(path).stem} | read_yaml(Path(path))
        # A file's paths start at its own folder.
        for key in ("model", "gpu", "prefill_gpu", "calibration", "step_time"):
            if isinstance(name := fields.get(key), str) and (folder / name).exists():
                fields[key] = str(folder / name)
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
        fields[key] = {**fields[key], **value} if both else value
    if isinstance(gpu := fields.get("gpu"), str) and gpu.lower().endswith((".yaml", ".yml")):
        fields["gpu"] = find_gpu(gpu)
    return Scenario.parse(fields, str(path or ""), overrides)
