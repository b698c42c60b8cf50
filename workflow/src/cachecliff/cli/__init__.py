"""The command line. Each command is a module with a function of its name."""

import ast
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cachecliff import CachecliffError, __version__
from cachecliff.errors import print_failure, unknown_name
from cachecliff.process import tune, use_utf8

GROUPS = {
    "Understand a request log": ("headroom", "diagnose", "convert", "fetch"),
    "Decide what to buy": ("ttft", "size", "simulate", "compare", "plan"),
    "Test a prediction on your own server": ("check", "calibrate"),
    "Run a study, or measure a device": ("run", "init", "probe", "status", "retry", "amend"),
    "Audit a study": ("verify", "explain", "sign", "bundle"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]


def _summary(name: str) -> str:
    """From the command's source, since importing every command would make `--help` slow."""
    module = ast.parse(Path(__file__).with_name(f"{name}.py").read_bytes())
    command = next(one for one in module.body if isinstance(one, ast.FunctionDef) and one.name == name)
    return (ast.get_docstring(command) or "").partition("\n")[0]


@cache
def _command(name: str) -> Any:
    from cachecliff.cli._flags import with_flags

    one = typer.Typer(add_completion=False, rich_markup_mode=None)
    one.command(name)(with_flags(getattr(import_module(f"cachecliff.cli.{name}"), name)))
    return typer.main.get_command(one)


class _Commands(TyperGroup):
    """Loads only the command that is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            raise unknown_name("command", cmd_name, COMMANDS)
        return _command(cmd_name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, _summary(name)) for name in names])


app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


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
    use_utf8()
    tune()
    try:
        _parser()(prog_name="cachecliff")
    except MemoryError:
        sys.exit(print_failure(CachecliffError("out of memory. Use a part of the log, or larger blocks.")))
    except (CachecliffError, OSError) as error:
        sys.exit(print_failure(error))
