"""The `headroom` section of the config."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from cachecliff.runner.config import Id, Positive, about
from cachecliff.sections import Section


class ReadKeys(Section):
    """How to read a log. A trace takes these keys, and so does `read` in a scenario of the tiers."""

    format: str | None = about("As --format. By default it is recognised from the fields.")
    block_tokens: Positive | None = about("As --block-tokens.")
    tokenizer: str | None = about("As --tokenizer, a model's hub name or a folder.")
    columns: dict[str, str] | None = about("As --column, a mapping from role to column name.")
    time_unit: Literal["days", "s", "ms", "us", "ns"] | None = about("As --time-unit.")
    day_first: bool | None = about("True as --day-first, false as --month-first.")
    cache_generated: bool | None = about("As --cache-generated.")
    ids: Literal["whole", "turn", "start", "shared", "separate"] | None = about("As --ids.")


class TraceEntry(ReadKeys):
    title: str | None = about("The name in figures and on the page. By default, the id.")
    logs: tuple[str, ...] | None = about("Files or folders, read as one log.", min_length=1)
    source: str | None = about("A public trace that the `sources` file pins.")
    order: Literal["time", "file"] | None = about("As --order.")
    interleave: Positive | None = about("As --interleave.")
    requests: Positive | None = about("As --requests.")
    regroup: Positive | None = about("As --regroup.")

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
