"""The field types that scenarios and hardware are written in, and their errors in plain words."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from cachecliff import units
from cachecliff.errors import InputError, unknown_name


def parsed_by(parse: Callable[[Any], Any]) -> BeforeValidator:
    """pydantic adds a field's place only to a ValueError."""

    def validate(value: Any) -> Any:
        try:
            return parse(value)
        except InputError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


Bytes = Annotated[int, parsed_by(units.size_bytes)]
Bandwidth = Annotated[float, parsed_by(units.bandwidth_bytes_per_s)]
Seconds = Annotated[float, parsed_by(units.duration_s)]
Rate = Annotated[float, parsed_by(units.rate_per_s)]
Compute = Annotated[float, parsed_by(units.flop_per_s)]
Price = Annotated[float, parsed_by(units.price_per_byte)]
Count = Annotated[int, parsed_by(units.count)]
Share = Annotated[float, parsed_by(units.share)]


class Section(BaseModel):
    """A block of keys. An unknown key is an error, and an empty one is absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def _with_preset(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields

    @classmethod
    def _further_keys(cls) -> Collection[str]:
        """Keys that are no fields, and that `_with_preset` gathers into one."""
        return ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        known = [*(field.alias or name for name, field in cls.model_fields.items()), *cls._further_keys()]
        try:
            for key in fields.keys() - set(known):
                if isinstance(key, int) or str(key).isdigit():
                    raise InputError(
                        f"inside {{ }} a comma ends a value, so {key} reads as a key. Write 1500, not 1,500."
                    )
                raise unknown_name("key", str(key), known)
            return cls._with_preset({key: value for key, value in fields.items() if value is not None})
        except InputError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def parse(cls, fields: object, place: str, given_elsewhere: Collection[str] = ()) -> Self:
        """`place` names the file or the flag in errors, except for the keys that did not come from it."""
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors()[0]
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
            place = "" if error["loc"] and error["loc"][0] in given_elsewhere else place
            causes = {
                "missing": "this key is missing. Add it.",
                "model_type": "expected `key: value` lines here.",
                "tuple_type": "expected a list here, with `- ` before each item.",
            }
            cause = causes.get(error["type"], error["msg"].removeprefix("Value error, "))
            raise InputError(": ".join(filter(None, (place, key.lstrip("."), cause)))) from None
