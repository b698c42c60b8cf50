"""Options that take a count, as people type or paste one: 131072, 131,072 or 30k."""

from typing import Any

import typer

from cachecliff.errors import InputError


def _count(text: str | int) -> int:
    if str(text).removeprefix("-").isdecimal():
        return int(text)
    from cachecliff.units import count

    try:
        return count(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def count_option(help: str) -> Any:
    return typer.Option(metavar="N", help=help, parser=_count)
