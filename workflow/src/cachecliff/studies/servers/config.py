"""An entry of `servers` in the config, and the jobs that it calls for. The rules import this."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from cachecliff import settings
from cachecliff.errors import InputError
from cachecliff.records import Json
from cachecliff.runner.config import Id, JobSettings, Positive, about, matching
from cachecliff.sections import Section, parsed_by
from cachecliff.studies.headroom.config import ReadKeys
from cachecliff.units import size_bytes

HELD_OUT = "held-out"
_ADDRESS = matching(
    r"https?://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(:\d{1,5})?(/[\w.~/-]*)?",
    "must be an http or https address with no user name, password or query: the receipts record it.",
)
_VARIABLE = matching(
    r"[A-Z_][A-Z0-9_]{0,63}", "must be the name of a variable in capitals, and never the key itself."
)
Seconds = Annotated[float, Field(gt=0), parsed_by(settings.seconds)]


class ServerJob(JobSettings):
    gpus: int | None = about(
        "The job's GPUs. By default those of `with` if it has `start` lines, else none.", ge=0
    )
    cpus: Positive | None = about("Its cores. By default 4, and 4 more for each GPU.")
    memory: Annotated[int, parsed_by(size_bytes)] | None = about(
        "By default 8GB, and 32GB more for each GPU."
    )


class ServerTest(Section):
    """docs/checking.md explains each key."""

    title: str | None = about("The name on the page. By default, the id.")
    logs: tuple[str, ...] = Field(description="Your request logs, as files or folders.", min_length=1)
    read: ReadKeys = Field(default_factory=ReadKeys)
    keys: dict[str, Any] = Field(
        alias="with", description="The server, in the keywords of `cachecliff.simulate`."
    )
    training: dict[Id, dict[str, Any]] = about("The loads that calibrate, each written as `held_out` is.", {})
    held_out: dict[str, Any] = Field(
        description="The load to predict, in the keywords of `cachecliff.convert`, such as `window` and `users`."
    )
    seal_only: bool = about("Seal the prediction and stop, to measure the held-out load later.", False)
    endpoint: Annotated[str, _ADDRESS] = Field(description="The server's address. There is no default.")
    served_model: str | None = about(
        "The model's name in requests. By default, the one that the server lists."
    )
    tokenizer: str | None = about(
        "The server's tokenizer, as a hub name or a folder. By default, the served model's."
    )
    key_variable: Annotated[str, _VARIABLE] | None = about(
        "The environment variable that holds the server's key."
    )
    start: tuple[str, ...] = about(
        "Shell lines that start the server for each load. It is stopped afterwards.", ()
    )
    start_timeout: Seconds = about("How long the server may take to start.", 1800.0)
    request_timeout: Seconds = about("How long a request may take before it counts as failed.", 600.0)
    job: ServerJob | None = None

    @model_validator(mode="after")
    def _sound(self) -> Self:
        from cachecliff.calibration.replay import Portion
        from cachecliff.simulator.spec import SERVERS

        if HELD_OUT in self.training:
            raise ValueError(f"a training load cannot be called {HELD_OUT}.")
        if self.training and "step_time" in self.keys:
            raise ValueError("`step_time` replaces what training would calibrate. Leave out one of the two.")
        place = "with"
        try:
            settings.refuse_unknown(self.keys, *SERVERS)
            for place, keys in (self.training | {"held_out": self.held_out}).items():  # noqa: B007
                settings.refuse_unknown(keys, Portion)
                settings.build(Portion, keys)
        except InputError as error:
            raise ValueError(f"{place}: {error}") from None
        return self


def subject_of(test: str, load: str = HELD_OUT) -> str:
    """In the ledger, and for `retry` and `amend`."""
    return f"server/{test}" if load == HELD_OUT else f"server/{test}/{load}"


def loads_of(entry: Json) -> dict[str, Json]:
    return {**entry["training"], HELD_OUT: entry["held_out"]}


def job_of(entry: Json, cluster: Json | None) -> Json:
    """The settings of each of a test's jobs, as dispatch takes them."""
    from cachecliff.simulator.spec import deployment_of

    job = {**(cluster or {}), **entry.get("job", {})}
    gpus = job.pop("gpus", None)
    if gpus is None:
        gpus = deployment_of(entry["with"]).gpus if entry["start"] else 0
    memory_mb = job.pop("memory", (8 + 32 * gpus) * 10**9) // 10**6
    connection: Json = {
        key: entry[key]
        for key in ("endpoint", "start", "served_model", "tokenizer", "key_variable")
        if key in entry
    }
    connection |= {f"{key}_s": entry[key] for key in ("start_timeout", "request_timeout")}
    return {"cpus": 4 + 4 * gpus, **job, "gpus": gpus, "memory_mb": memory_mb, "instrument": connection}
