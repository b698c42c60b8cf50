"""The one codec between frozen dataclasses and stored JSON. Standard library only, for a bare GPU node.

Digests are taken of encoded records, so the encoding must outlive the code. A field with a default is left
out while it has that default, and so adding one changes no stored bytes. A field that a released format
already writes is declared with `always`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NewType, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from cachecliff.errors import CachecliffError, InputError

Json = dict[str, Any]
Digest = NewType("Digest", str)
"""A SHA-256 in lower-case hexadecimal."""
T = TypeVar("T")


class Document:
    """A record that is stored alone, under `"format": "cachecliff.KIND"` and a version."""

    KIND: ClassVar[str]
    UPGRADES: ClassVar[tuple[Callable[[Json], Json], ...]] = ()
    """The first turns version 1 into version 2, and so on. The current version follows the last."""


class RecordError(CachecliffError):
    """Stored JSON does not have the shape of its record."""


def always(default: T) -> T:
    """A default for a field that is written even while it has that value."""
    return field(default=default, metadata={"always": True})


def _default(one: Field[Any]) -> Any:
    return one.default if one.default_factory is MISSING else one.default_factory()


def document(kind: str, /, **held: Any) -> Json:
    """Version 1 of a document that has no record, because no code reads it back as one."""
    return {"format": f"cachecliff.{kind}", "version": 1, **held}


def encode(value: Any, every_field: bool = False) -> Any:
    """With `every_field`, for a result that a page reads as JSON and that identifies nothing."""
    if is_dataclass(value):
        head: Json = {}
        if isinstance(value, Document):
            head = {"format": f"cachecliff.{value.KIND}", "version": len(value.UPGRADES) + 1}
        values = ((one, getattr(value, one.name)) for one in fields(value))
        return head | {
            one.name: encode(held, every_field)
            for one, held in values
            if every_field or one.metadata.get("always") or held != _default(one)
        }
    if isinstance(value, Mapping):
        return {key: encode(child, every_field) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return [encode(child, every_field) for child in value]
    return value.value if isinstance(value, Enum) else value


def current(value: Any, kind: str, file: object, upgrades: tuple[Callable[[Json], Json], ...] = ()) -> Json:
    """A document's fields as the current version has them. Refuses another kind, or a later version."""
    if not isinstance(value, dict) or value.get("format") != f"cachecliff.{kind}":
        raise RecordError(f"{file}: not a cachecliff {kind}.")
    version = value.get("version")
    if type(version) is not int or version < 1:
        raise RecordError(f"{file}: {kind} version {version!r:.40} is no whole number from 1 up.")
    if version > len(upgrades) + 1:
        raise RecordError(f"{file}: {kind} version {version!r:.40} needs a newer cachecliff.")
    held = {key: child for key, child in value.items() if key not in ("format", "version")}
    for upgrade in upgrades[version - 1 :]:
        held = upgrade(held)
    return held


def decode(record: type[T], value: Any, file: object) -> T:
    """Check JSON against a record's annotations. An error names the file and the place in it."""
    return cast(T, _decode(record, value, file, ""))


def decode_input(record: type[T], value: Any, file: object) -> T:
    """As `decode`, for a file that a user or a job handed in."""
    try:
        return decode(record, value, file)
    except RecordError as error:
        raise InputError(str(error)) from None


_hints = cache(get_type_hints)


def _record(shape: Any, value: Json, file: object, place: str) -> Any:
    known, hints, at = {one.name: one for one in fields(shape)}, _hints(shape), place and f"{place}."
    for name, one in known.items():
        if name not in value and _default(one) is MISSING:
            raise RecordError(f"{file}: {at}{name} is missing.")
    if unknown := value.keys() - known.keys():
        raise RecordError(
            f"{file}: {at}{min(unknown):.80} is not known here. It may need a newer cachecliff."
        )
    return shape(**{name: _decode(hints[name], child, file, at + name) for name, child in value.items()})


def _decode(shape: Any, value: Any, file: object, place: str) -> Any:
    origin, parts = get_origin(shape), get_args(shape)
    # A whole number stays whole, so that a record encodes to the bytes that it was read from.
    if shape is Any or type(value) is shape or (shape is float and type(value) is int):
        return value
    if origin in (Union, UnionType):
        errors = []
        for part in (NoneType,) if value is None else (part for part in parts if part is not NoneType):
            try:
                if part in parts:
                    return _decode(part, value, file, place)
            except RecordError as error:
                errors.append(error)
        if errors:
            raise errors[0]
    elif origin is Literal:
        if any(value == part and type(value) is type(part) for part in parts):
            return value
    elif origin in (tuple, list) and isinstance(value, list | tuple):
        shapes = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        if len(shapes) == len(value):
            items = enumerate(zip(shapes, value, strict=True))
            return origin(_decode(part, child, file, f"{place}[{i}]") for i, (part, child) in items)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        return {key: _decode(parts[1], child, file, f"{place}.{key}") for key, child in value.items()}
    elif shape is Digest:
        if isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value):
            return value
    elif origin is None and issubclass(shape, Document):
        return _record(shape, current(value, shape.KIND, file, shape.UPGRADES), file, place)
    elif is_dataclass(shape) and isinstance(value, dict):
        return _record(shape, value, file, place)
    elif origin is None and issubclass(shape, Enum) and any(value == one.value for one in shape):
        return shape(value)
    raise RecordError(f"{file}: {place or 'the document'} cannot be {value!r:.80}.")
