"""The `headroom` section of the config."""

from collections.abc import Collection
from typing import Annotated, Any, Self, get_type_hints

from pydantic import Field, create_model, model_validator

from cachecliff.reuse.controls import Replay
from cachecliff.runner.config import Id, Positive, about
from cachecliff.sections import Section, parsed_by
from cachecliff.settings import Setting, settings_of
from cachecliff.traces.options import ReadOptions

CONTROLS = ("order", "interleave", "requests", "regroup")


def _section(record: type, only: Collection[str] = ()) -> Any:
    """A record's settings as keys of the config, each with its own parser, check and help."""

    def field(one: Setting) -> Any:
        def parse(given: Any) -> Any:
            one.check(value := one.read(given))
            return value

        limits = {"json_schema_extra": {"enum": list(one.choices)}} if one.choices else {}
        return Annotated[get_type_hints(record)[one.name] | None, parsed_by(parse)], about(one.help, **limits)

    keys = {key: field(one) for key, one in settings_of(record).items() if key in only or not only}
    return create_model(record.__name__, __base__=Section, **keys)


class ReadKeys(_section(ReadOptions)):  # type: ignore[misc]
    """How to read a log. A trace takes these keys, and so does `read` in a scenario, a plan or a server test."""


class TraceEntry(ReadKeys, _section(Replay, CONTROLS)):  # type: ignore[misc]
    title: str | None = about("The name in figures and on the page. By default, the id.")
    logs: tuple[str, ...] | None = about("Files or folders, read as one log.", min_length=1)
    source: str | None = about("A public trace that the `sources` file pins.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.logs is None) == (self.source is None):
            raise ValueError("a trace has either `logs` or `source`.")
        return self


class HeadroomConfig(Section):
    gpu_tokens: Positive = about("The GPU cache in tokens. The publication's claims use its own.", 65_536)
    traces: dict[Id, TraceEntry] = Field(
        description="The request logs, by id. Each is one job.", min_length=1
    )


def read_keys(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key in ReadKeys.model_fields}
