"""A setting is declared once, as a field of a frozen record. Its flag, its keyword and its key in a file follow.

    replicas: int = setting(1, count, "Copies of the server.", within=(1, 1024))

gives `--replicas N`, `replicas=` and `replicas:`, with one parser, one default, one help and one check.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from cachecliff import units
from cachecliff.errors import InputError, unknown_name

Keys = Mapping[str, Any]
"""Settings as a user gave them, by key. One that is None was not given."""
_Value = TypeVar("_Value")
_Record = TypeVar("_Record")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def count(value: Any) -> int:
    """A negative one is left to the setting's range, whose message says more."""
    return int(value) if str(value).removeprefix("-").isdecimal() else units.count(value)


def number(value: Any) -> float:
    return float(value) if _is_number(value) else units.factor(value)


def seconds(value: Any) -> float:
    """Typed text needs its unit. A number from a program is in seconds."""
    return float(value) if _is_number(value) else units.duration_s(value)


def bandwidth(value: Any) -> float:
    return float(value) if _is_number(value) else units.bandwidth_bytes_per_s(value)


def word(value: Any) -> str:
    return str(value).strip().lower().replace("_", "-")


def switch(value: Any) -> bool:
    if (said := word(value)) not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError(f"{value!r} is neither true nor false.")
    return said in ("true", "yes", "on", "1")


_METAVARS: dict[object, str] = {
    count: "N",
    number: "X",
    seconds: "TIME",
    bandwidth: "RATE",
    units.share: "SHARE",
    units.size_bytes: "SIZE",
    Path: "FILE",
}


@dataclass(frozen=True)
class Setting:
    default: Any
    parse: Callable[[Any], Any]
    help: str
    key: str = ""
    """The keyword, and the key in a file. By default it is the field's name."""
    flag: str = ""
    """By default it is the key, with dashes. A switch may name both of its sides: `--day-first/--month-first`."""
    metavar: str = ""
    choices: Collection[str] = ()
    within: tuple[float, float] | None = None
    repeated: bool = False
    """The flag may be given several times, and the keyword is a list. `parse` gets that list."""
    name: str = ""

    def read(self, value: Any) -> Any:
        if self.repeated and isinstance(value, str | int):
            value = [value]
        try:
            return self.parse(value)
        except InputError as error:
            raise InputError(str(error) if self.flag in str(error) else f"{self.flag}: {error}") from None

    def check(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise unknown_name(self.key, str(value), self.choices)
        if self.within and not self.within[0] <= value <= self.within[1]:
            least, most, given = (f"{one:,.12g}" for one in (*self.within, value))
            bounds = f"at least {least}" if self.within[1] == math.inf else f"from {least} to {most}"
            raise InputError(f"{self.flag} must be {bounds}, not {given}.")

    def words(self, value: Any) -> list[str]:
        """The arguments that give this value on a command line."""
        if self.parse is switch:
            on, _, off = self.flag.partition("/")
            return [on if switch(value) else off or f"--no-{on[2:]}"] * (switch(value) != self.default)
        if isinstance(value, Mapping):
            value = [f"{name}={one}" for name, one in value.items()]
        unit = {"TIME": "s", "RATE": "B/s"}.get(self.metavar[:4], "")
        values = value if isinstance(value, list | tuple) else [value]
        typed = (f"{one:.15g}{unit}" if _is_number(one) else str(one) for one in values)
        return [part for one in typed for part in (self.flag, one)]


def setting(default: _Value, parse: Callable[[Any], Any], help: str, **more: Any) -> _Value:
    """A field of a record. `more` are those of `Setting`."""
    metadata = {"setting": Setting(default, parse, help, **more)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def settings_of(*records: Any) -> Mapping[str, Setting]:
    """By key, in the order of their declarations."""
    return _declared_in(records)


@cache
def _declared_in(records: tuple[Any, ...]) -> Mapping[str, Setting]:
    found = {}
    for one in (one for record in records for one in fields(record) if "setting" in one.metadata):
        declared: Setting = one.metadata["setting"]
        key = declared.key or one.name
        found[key] = replace(
            declared,
            name=one.name,
            key=key,
            flag=declared.flag or "--" + key.replace("_", "-"),
            metavar=declared.metavar or "|".join(declared.choices) or _METAVARS.get(declared.parse, "NAME"),
        )
    return found


def check(record: Any) -> None:
    """For `__post_init__`, so that a record that a program builds is held to the same ranges and choices."""
    for one in settings_of(type(record)).values():
        if (value := getattr(record, one.name)) is not None:
            one.check(value)


def given(keys: Keys, *records: type) -> dict[str, Any]:
    """Those of the keys that these records declare."""
    return {key: keys[key] for key in settings_of(*records) if keys.get(key) is not None}


def refuse_unknown(keys: Keys, *records: type) -> None:
    for key in sorted(keys.keys() - settings_of(*records).keys(), key=str):
        raise unknown_name("setting", str(key), settings_of(*records))


def build(record: type[_Record], keys: Keys, **others: Any) -> _Record:
    """The record, from the keys that it declares. `others` are its fields that are no settings."""
    declared = settings_of(record)
    read = {declared[key].name: declared[key].read(value) for key, value in given(keys, record).items()}
    return record(**(read | others))


def as_flags(keys: Keys, *records: type) -> list[str]:
    """The command-line arguments that mean the same as these keys."""
    declared = settings_of(*records)
    return [part for key, value in given(keys, *records).items() for part in declared[key].words(value)]
