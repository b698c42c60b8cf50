"""The whole config: the run's keys and a section for each study. Run as a module, it prints the schema."""

from pathlib import Path

import yaml

from cachecliff.errors import InputError
from cachecliff.records import Json
from cachecliff.runner.config import Id, RunConfig, load_layers
from cachecliff.studies.headroom.config import HeadroomConfig
from cachecliff.studies.residency.config import ResidencyConfig
from cachecliff.studies.residency.design import Design
from cachecliff.studies.servers.config import ServerTest
from cachecliff.studies.sizing.config import TiersConfig


class Config(RunConfig):
    """A cachecliff study, once its layers are merged. See config/README.md."""

    residency: ResidencyConfig | None = None
    headroom: HeadroomConfig | None = None
    tiers: TiersConfig | None = None
    servers: dict[Id, ServerTest] | None = None


def load_config(root: Path, overrides: Json, source: str = "the config") -> Json:
    config = load_layers(Config, root, overrides, source)
    if not config.keys() - RunConfig.model_fields.keys() and not config["publications"]:
        raise InputError(
            f"{source}: this study is empty. Add a plan or a trace, or set `publications: true`."
        )
    if "residency" in config:
        Design(config["residency"]).check()
    return config


def schema() -> str:
    from pydantic.json_schema import GenerateJsonSchema

    class Brief(GenerateJsonSchema):
        """Nulls are removed before the check, and a title would only repeat its key."""

        def nullable_schema(self, schema: Json) -> Json:  # type: ignore[override]
            return self.generate_inner(schema["schema"])

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    found = Config.model_json_schema(schema_generator=Brief)
    text = yaml.safe_dump(found, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
    return f"# Written by `make schema` from the config.py of each study.\n{text}"


if __name__ == "__main__":
    print(schema(), end="")
