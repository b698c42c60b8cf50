"""The command line. Each command is a module with a function of its name, which imports heavy parts itself."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cachecliff import CachecliffError, __version__
from cachecliff.errors import print_failure
from cachecliff.process import tune

GROUPS = {
    "Understand a request log": ("headroom", "diagnose", "convert", "fetch"),
    "Decide what to buy": ("ttft", "size", "simulate", "plan", "calibrate"),
    "Run a study, or measure a device": ("run", "init", "probe", "status", "retry", "amend"),
    "Audit a study": ("verify", "explain", "sign", "bundle"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, self.commands[name].short_help) for name in names])


app = typer.Typer(cls=_Grouped, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in COMMANDS:
    _command = getattr(import_module(f"cachecliff.cli.{_name}"), _name)
    # Left to itself, the list of commands cuts a summary short instead of wrapping it.
    app.command(_name, short_help=_command.__doc__.splitlines()[0])(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cachecliff {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure cache reuse in LLM inference, with a receipt for every number."""


@cache
def _parser() -> Callable[..., None]:
    return typer.main.get_command(app)


def main() -> None:
    tune()
    try:
        _parser()(prog_name="cachecliff")
    except (CachecliffError, OSError) as error:
        sys.exit(print_failure(error))
