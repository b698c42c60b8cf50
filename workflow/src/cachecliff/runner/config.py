"""Merge the config's layers and check the result against the schemas."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from cachecliff.documents import read_yaml
from cachecliff.errors import InputError, unknown_name
from cachecliff.receipts.layout import PUBLISHED
from cachecliff.runner.home import HOME
from cachecliff.studies.residency.design import Plan

Config = dict[str, Any]


def merged(base: Config, overrides: Config) -> Config:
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


def _properties_with_defaults(
    validator: Any, properties: Config, instance: Any, schema: Config
) -> Iterator[ValidationError]:
    if isinstance(instance, dict):
        for key, child in properties.items():
            if isinstance(child, dict) and "default" in child:
                instance.setdefault(key, _without_nulls(child["default"]))
    yield from Draft202012Validator.VALIDATORS["properties"](validator, properties, instance, schema)


def _explained(error: ValidationError) -> str:
    place = ".".join(map(str, error.absolute_path)) or "the top level"
    if error.validator == "additionalProperties" and isinstance(error.schema, dict):
        known = error.schema.get("properties", {})
        if isinstance(error.instance, dict) and (
            extra := [key for key in error.instance if key not in known]
        ):
            return f"at {place}: {unknown_name('key', extra[0], known)}"
    about = error.schema.get("description", "") if isinstance(error.schema, dict) else ""
    return f"at {place}: {error.message}. {about}".strip()


def load_config(root: Path, overrides: Config, source: str = "the config") -> Config:
    """The shipped defaults, then the study's own `config/config.yaml`, then `overrides`. Null removes an entry."""
    own = root / "config" / "config.yaml"
    config = read_yaml(HOME / "config" / "config.yaml")
    if own.exists():
        config = merged(config, read_yaml(own))
    config = _without_nulls(merged(config, overrides))

    schemas = {path.name: read_yaml(path) for path in (HOME / "workflow" / "schemas").glob("*.yaml")}
    for schema in schemas.values():
        # A `$schema` key would switch back to the stock validator, which fills no defaults.
        schema.pop("$schema", None)
    registry = Registry().with_resources(
        (name, DRAFT202012.create_resource(s)) for name, s in schemas.items()
    )
    checker = validators.extend(Draft202012Validator, {"properties": _properties_with_defaults})  # type: ignore[no-untyped-call]
    errors = list(checker(schemas["config.schema.yaml"], registry=registry).iter_errors(config))
    # A misspelt key also makes the right one look missing, and the misspelling is the cause.
    if error := best_match([e for e in errors if e.validator == "additionalProperties"] or errors):
        raise InputError(f"{source}, {_explained(error)}")
    config["strict"] = config["strict"] or config["name"] == PUBLISHED
    if "residency" in config:
        Plan(config["residency"]).check()
    return dict(config)
