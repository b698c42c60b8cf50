"""Flags that come from the settings of a record, so that no command declares them again."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any, get_args

import typer

from cachecliff.settings import Setting, settings_of, switch


class Flags:
    """Marks a command's parameter: `keys: Annotated[Keys, Flags(Load)]` gets those flags that were given, as typed.

    The flags of the `repeated` keys may be given several times, and come as lists.
    """

    def __init__(
        self,
        *records: type,
        only: Collection[str] = (),
        but: Collection[str] = (),
        repeated: Collection[str] = (),
    ) -> None:
        self.settings = {
            key: one
            for key, one in settings_of(*records).items()
            if key not in but and (not only or key in only)
        }
        self._repeated = repeated

    def parameters(self) -> list[inspect.Parameter]:
        return [_parameter(one, key in self._repeated) for key, one in self.settings.items()]


def _parameter(one: Setting, repeated: bool) -> inspect.Parameter:
    help, flag = one.help + " Repeat it to try several." * repeated, one.flag
    kind: Any = list[str] | None if one.repeated or repeated else str | None
    if one.parse is switch:
        kind, flag = bool | None, flag + f"/--no-{flag[2:]}" * (one.default is True)
    elif one.default and not repeated and "[default" not in help:
        help += (
            f" [default: {one.default:g}]" if isinstance(one.default, float) else f" [default: {one.default}]"
        )
    option = typer.Option(
        flag, help=help, metavar=None if one.parse is switch else one.metavar, show_default=False
    )
    return inspect.Parameter(
        one.key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it: with one parameter for each setting."""
    groups: dict[str, Flags] = {}
    parameters = []
    for one in inspect.signature(command).parameters.values():
        if flags := next((mark for mark in get_args(one.annotation) if isinstance(mark, Flags)), None):
            groups[one.name] = flags
        parameters += flags.parameters() if flags else [one.replace(kind=inspect.Parameter.KEYWORD_ONLY)]

    @wraps(command)
    def call(**values: Any) -> None:
        typed = {name: {key: values.pop(key) for key in flags.settings} for name, flags in groups.items()}
        given = {name: {k: v for k, v in keys.items() if v not in (None, [])} for name, keys in typed.items()}
        command(**values, **given)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {one.name: one.annotation for one in parameters}
    return call


def keys_in(words: list[str], flags: Flags) -> dict[str, Any]:
    """The settings in some further arguments, such as those of `--vs`."""
    found: dict[str, Any] = {}

    def collect(keys: Annotated[dict[str, Any], flags]) -> None:
        found.update(keys)

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_flags(collect))
    typer.main.get_command(app).main(words, standalone_mode=False)
    return found
