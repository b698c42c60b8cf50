"""Merge the config's layers, and declare the keys that belong to no one study."""

import re
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field

from cachecliff.documents import read_yaml
from cachecliff.receipts.layout import NAME_PATTERN, PUBLISHED
from cachecliff.records import Json
from cachecliff.runner.dispatch.job import SLURM_NAMES
from cachecliff.runner.home import HOME
from cachecliff.sections import Section, parsed_by
from cachecliff.units import count


def matching(pattern: str, otherwise: str) -> Any:
    """A constraint on text. `otherwise` follows the refused value in the error."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r:.80} {otherwise}")
        return text

    return AfterValidator(check)


def about(description: str, default: Any = None, **limits: Any) -> Any:
    """A key that may be left out. The description goes into the generated schema."""
    return Field(default, description=description, **limits)


def _slurm(key: str) -> Any:
    return matching(SLURM_NAMES[key], "is not a Slurm name. It cannot hold spaces, quotes or line breaks.")


Id = Annotated[str, matching(NAME_PATTERN, "is not an id. Use up to 64 letters, digits, '-', '_' and '.'.")]
Positive = Annotated[int, Field(ge=1), parsed_by(count)]
Minutes = Annotated[int, Field(ge=1, le=1440), parsed_by(count)]


class Cluster(Section):
    """Where every job goes under `--profile slurm`. Put quotes round a name that is all digits."""

    partition: Annotated[str, _slurm("partition")] | None = about("A partition, or several joined by commas.")
    account: Annotated[str, _slurm("account")] | None = about("A Slurm account.")
    qos: Annotated[str, _slurm("qos")] | None = about("A Slurm quality of service.")


class JobSettings(Cluster):
    """Where a campaign's job runs, over `cluster`. None of it is sealed. docs/cluster.md explains each key."""

    gpu_type: Annotated[str, _slurm("gpu_type")] | None = about(
        "The TYPE in `gpu:TYPE:N`, from `sinfo -o %G`."
    )
    constraint: Annotated[str, _slurm("constraint")] | None = about("As for `sbatch --constraint`.")
    time_limit_min: Minutes | None = about("The job's time limit in whole minutes, 30 unless set.")
    setup: tuple[str, ...] | None = about('Shell lines run before the probe, or "#SBATCH " directives.')


_NO_SECRET = "must be an http or https address without a user name or a password: the receipts record it."


class Receipts(Section):
    timestamp_url: Annotated[str, matching(r"https?://[^\s/@]+(/\S*)?", _NO_SECRET)] | None = about(
        "An RFC 3161 authority, which timestamps each seal before its held-out step."
    )


Part = Literal["residency", "headroom", "tiers"]


def _parts(given: Any) -> Any:
    return get_args(Part) * given if isinstance(given, bool) else [given] if isinstance(given, str) else given


class RunConfig(Section):
    name: Id = about("The run's name. Its files go to results/<name> and receipts/<name>.", "local")
    publications: Annotated[tuple[Part, ...], parsed_by(_parts)] = about(
        "The parts of the default study, which checks three publications, to start from: `true`, `false` or a list.",
        get_args(Part),
    )
    strict: bool = about(
        "Make a source that cannot be had an error. The published run is always strict.", False
    )
    sources: str = about("The file that pins public traces by URL and SHA-256.", "resources/sources.yaml")
    mirrors: tuple[str, ...] = about(
        "Folders searched by hash before a download, with CACHECLIFF_MIRROR.", ()
    )
    download: bool = about("Whether a source that is in no cache or mirror may be downloaded.", True)
    cluster: Cluster | None = None
    receipts: Receipts | None = None


def merged(base: Json, overrides: Json) -> Json:
    """Mappings merge key by key; anything else replaces."""
    result = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_nulls(child) for key, child in value.items() if child is not None}


def load_layers(shape: type[RunConfig], root: Path, overrides: Json, source: str) -> Json:
    """The shipped defaults, then the study's own `config/config.yaml`, then `overrides`. Null removes an entry.

    The result is plain JSON with every default filled in, because rules pass it to steps and receipts store it.
    """
    own = root / "config" / "config.yaml"
    layers = [read_yaml(own) if own.exists() else {}, overrides]
    asked = _without_nulls({"publications": merged(*layers).get("publications")})
    kept, default = RunConfig.parse(asked, source).publications, read_yaml(HOME / "config" / "config.yaml")
    given = {key: value for key, value in default.items() if key in kept or key not in get_args(Part)}
    given = _without_nulls(reduce(merged, layers, given))
    config = merged(
        given, shape.parse(given, source).model_dump(mode="json", by_alias=True, exclude_none=True)
    )
    return config | {"strict": config["strict"] or config["name"] == PUBLISHED}
